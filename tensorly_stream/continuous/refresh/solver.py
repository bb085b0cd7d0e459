"""The default solver: exact bookkeeping on every event, and ALS sweeps that the events pay for."""

import math

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import (
    LANES,
    aligned_zeros,
    load,
    maximum,
    minimum,
    padded,
    splat,
    store,
    total,
)
from tensorly_stream._compiled.state import Ints, Matrix, State, compiled, expanded, resized
from tensorly_stream._numerics.products import Factors
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.continuous.refresh import shocks
from tensorly_stream.continuous.refresh.claims import Claims
from tensorly_stream.continuous.refresh.draft import CLEAR, GATHER, RIDGE, Draft
from tensorly_stream.continuous.refresh.scouts import Scouts
from tensorly_stream.continuous.window.events import ENTERED, Window

_LEAST_SCOUTS = 2
# Sweeps per period at effort 1. Not a round number, so that counts never earn exactly a sweep's credit.
_SWEEPS_PER_PERIOD = 10 * math.pi
# A sweep of up to this much work is made in one go, and no event earns more for the size of its value.
_LUMP = 1e5
# A longer sweep proceeds in steps of this much work.
_STEP = 2e4
# Without cancelling, a component's share of the energy times the unexplained share is at most half of this.
_RUNAWAY = 0.5
# How far arrivals may move an entry of a unit column between two sweeps.
_REACH = 0.1


class Refresh(State):
    """Serves the last finished sweep, brought up to date in two ways.

    The third version of each time row holds that period's exact MTTKRP against the published factors, and
    `system` is their normal matrix, so a reader can solve for the best time factor at any moment. The third
    version of another row holds it as moved by arrivals, and counts while its stamp equals `n_sweeps`.
    """

    draft: Draft
    scouts: Scouts
    claims: Claims
    factors: Factors
    system: Matrix
    activity: Matrix
    steps: Matrix
    moved: Matrix
    stamps: Ints
    n_sweeps: int
    is_untouched: int

    effort: float
    credit: float
    cost: float
    price: float
    energy: float
    impact: float
    error: float
    is_due: int
    is_shocked: int

    def __init__(self, window: Window, rank: int, effort: float, non_negative: bool, random: Random) -> None:
        order, width = len(window.roster.sizes), padded(rank + _LEAST_SCOUTS)
        self.rank, self.effort, self.random = rank, effort, random
        self.draft, self.scouts = Draft(order, rank, width, non_negative), Scouts(order, rank, width, random)
        self.factors, self.claims = Factors(order, width, 3), Claims(order, rank, width)
        self.system, self.activity = aligned_zeros((width, width)), aligned_zeros((window.n_periods, width))
        self.steps, self.moved = aligned_zeros((order, width)), aligned_zeros((order + 1, width))
        self.stamps, self.n_sweeps = np.zeros(0, np.int64), 1
        self.make_room(window)

    def make_room(self, window: Window) -> None:
        """Follow the window's capacity."""
        self.draft.make_room()
        n_ids = len(window.roster.listed)
        if len(self.stamps) != n_ids:
            self.draft.factors.rows = self.factors.rows = window.roster.grown(self.factors.rows)
            self.stamps = resized(self.stamps, n_ids)

    def versions(self) -> np.ndarray:
        """Return a view of the factor rows, by id, version and lane."""
        return self.factors.rows.reshape(-1, 3, self.factors.width)

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        """Go on from a decomposition with unit columns. Only a new solver may adopt one."""
        draft, versions = self.draft, self.versions()
        for mode, factor in enumerate([*factors[:-1], factors[-1] * weights]):
            used = np.flatnonzero(factor.any(axis=1))
            ids = window.roster.of_mode(mode)[used]
            versions[ids, 1, : self.rank] = factor[used]
            draft.grams.assign(mode, versions[ids, 1])
            window.roster.enlist(mode, ids)
        _adopt(self, window)
        self.is_untouched = 1

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the factor rows with these ids, none of them a period's."""
        version = np.where(self.stamps[ids] == self.n_sweeps, 2, self.draft.front // self.factors.width)
        return self.versions()[ids, version].take(self.scouts.lanes, axis=1)

    def periods(self, window: Window) -> np.ndarray:
        """Return the factor of the time mode."""
        lanes = self.scouts.lanes
        if self.is_untouched:
            return self.activity[:, lanes]
        rows = self.activity.copy()
        _settle_periods(self, rows)
        return rows[:, lanes]

    @expanded
    def has_room(self, window: Window) -> bool:
        return self.draft.has_room()

    @expanded
    def is_behind(self, window: Window) -> bool:
        return self.is_due != 0

    is_startled, brace = expanded(shocks.foresee), compiled(shocks.absorb)

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        after = window.cells.entries.values[np.uint64(cell)]
        self.draft.amend(window, cell, side)
        self.impact = max(self.impact, abs(after - before) * max(abs(after), abs(before)))
        self.error = after

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        self.draft.follow_last(window, cell)

    @expanded
    def react(self, window: Window) -> float:
        """Learn from the current event, and return the work done."""
        draft, change, n_rows = self.draft, window.change, window.schedule.n_rows()
        width, time = self.factors.width, draft.grams.order - 1
        self.factors.scatter(change, window.first_change, window.last_change, time, 2 * width)
        self.is_untouched = 0
        impact, is_absorbed, self.impact, self.is_shocked = self.impact, self.is_shocked, 0.0, 0
        if n_rows == 0 or (is_absorbed and window.last_change == ENTERED):
            self.recount(window)
        if n_rows == 0 or not window.learning:
            return 0.0
        if window.first_change == ENTERED and not is_absorbed:
            self.nudge(window)
        # A sweep is due each time that a fixed share of the window has changed, by rows or by energy.
        by_energy = min(self.price * (impact / (self.energy + impact)), _LUMP) if impact > 0 else 0.0
        self.credit += min(max(self.price / n_rows, by_energy), 1.5 * self.cost)
        self.is_due = self.credit >= (self.cost if self.cost < _LUMP else _STEP)
        return float(width)

    @compiled
    def recount(self, window: Window) -> None:
        """Compute the periods' sums and the energy afresh, without the rounding error of values that have left."""
        rows, width, cells = self.factors.rows, self.factors.width, window.cells
        for period in range(window.n_periods):
            for column in range(0, width, LANES):
                store(rows, period, 2 * width + column, splat(0.0, LANES))
        self.energy = self.factors.scatter(
            cells.entries, 0, cells.size, self.draft.grams.order - 1, 2 * width
        )

    @compiled
    def nudge(self, window: Window) -> None:
        """Move the rows of an arrival, time first, each by a safe gradient step on what is left of its value."""
        rows, moved, ids = self.factors.rows, self.moved, window.change.ids
        width, order, front = self.factors.width, ids.shape[1], self.draft.front
        lower, period = self.draft.solver.lower, ids[ENTERED, order - 1]
        error = self.error - self.factors.value(window.change, ENTERED, self.activity, period)
        self.scouts.notice(window, abs(max(error, lower)))
        for mode in range(order):
            row = ids[ENTERED, mode]
            source = 2 * width if mode < order - 1 and self.stamps[row] == self.n_sweeps else front
            for column in range(0, width, LANES):
                store(moved, mode, column, load(rows, row, source + column, LANES))
        left = window.change.values[ENTERED]
        for step in range(order):
            mode = step - 1 if step else order - 1
            row, explained = ids[ENTERED, mode], splat(0.0, LANES)
            for column in range(0, width, LANES):
                others = splat(1.0, LANES)
                for other in range(order):
                    if other != mode:
                        others *= load(moved, other, column, LANES)
                direction = others * load(self.steps, mode, column, LANES)
                explained += direction * others
                new = maximum(load(moved, mode, column, LANES) + left * direction, lower)
                if step:
                    published = load(rows, row, front + column, LANES)
                    new = minimum(maximum(new, published - _REACH), published + _REACH)
                    store(rows, row, 2 * width + column, new)
                store(moved, mode, column, new)
            self.stamps[row] = self.n_sweeps
            left *= 1.0 - min(total(explained), 0.5)

    @compiled
    def catch_up(self, window: Window) -> float:
        """Work on the draft until the credit is used up or, before a shock, until no sweep is under way.

        Returns the work done.
        """
        draft, granted, self.is_due = self.draft, self.credit, 0
        rows, width, time = self.factors.rows, self.factors.width, self.draft.grams.order - 1
        self.cost = draft.cost(window)
        # Sweeps that are cheap for the number of rows come more often, and dear ones less.
        cheapness = math.sqrt(draft.cost_of_entry() * window.schedule.n_rows() / self.cost)
        self.price = self.effort * _SWEEPS_PER_PERIOD * self.cost * min(max(cheapness, 0.65), 3.0)
        slack = _LUMP if self.cost < _LUMP else 0.0
        while draft.stage != CLEAR if self.is_shocked else self.credit + slack > 0:
            budget = 1e15 if self.is_shocked else self.credit + slack
            if draft.stage == CLEAR:
                self.credit -= draft.clear(window, self.scouts.kept, budget)
                if draft.stage == GATHER:
                    self.begin(window)
            elif draft.stage == GATHER:
                self.credit -= draft.gather(window, budget)
            elif draft.mode < time:
                self.credit -= draft.solve(window, budget)
            # The time mode is solved as soon as it is gathered, so that no event falls in between.
            if draft.stage > GATHER and draft.mode == time:
                _copy(rows, draft.back, rows, 2 * width, window.n_periods, width)
                draft.grams.product(time, 0, draft.system)
                draft.solve_periods(window.n_periods, draft.back, draft.front, draft.back, 2, time)
                self.scouts.review(window, draft)
                self.publish()
                self.serve(window)
                self.drop_runaways(window)
                self.claims.settle(window, draft, self.scouts.lanes, self.scouts.evenness, self.n_sweeps)
                self.credit -= (window.n_periods + 32) * draft.cost_of_row()
                if slack:
                    break
        work, self.credit = granted - self.credit, min(self.credit, self.cost, _LUMP)
        return work

    @compiled
    def begin(self, window: Window) -> None:
        """Start a sweep from the time factor of now, not that of the last sweep, and with fresh scouts."""
        draft, width = self.draft, self.factors.width
        _copy(self.system, 0, draft.system, 0, width, width)
        for k in range(width):
            draft.system[k, k] *= self.scouts.kept[0, k]
        draft.solve_periods(window.n_periods, 2 * width, draft.front, draft.front, 1, -1)
        self.note_activity(window)
        self.scouts.seed(window, draft, self.factors, self.activity)
        draft.energy = 0.0

    @compiled
    def publish(self) -> None:
        """Make the finished draft the published model."""
        self.draft.flip()
        self.energy = self.draft.energy
        for mode in range(self.draft.grams.order):
            self.factors.starts[mode] = self.draft.front

    @compiled
    def serve(self, window: Window) -> None:
        """Derive what events and readers need from the published model, and forget the moves since the last."""
        draft, grams, width = self.draft, self.draft.grams, self.factors.width
        self.n_sweeps += 1
        self.note_activity(window)
        for mode in range(grams.order):
            # The time mode comes last, and its matrix stays.
            grams.product(mode, 0, self.system)
            self.set_steps(mode)
        explained = 0.0
        for period in range(window.n_periods):
            for column in range(0, width, LANES):
                sums = load(self.factors.rows, period, 2 * width + column, LANES)
                explained += total(load(self.activity, period, column, LANES) * sums)
        draft.ridge = RIDGE * min(max(1.0 - explained / self.energy, 0.0), 1.0) if self.energy > 0 else 0.0

    @compiled
    def drop_runaways(self, window: Window) -> None:
        """Start those components again that cancel each other to no purpose.

        A huge value draws them all to its cell. Once it has left, descent would take many windows to part them.
        """
        draft, system = self.draft, self.system
        for k in self.scouts.lanes:
            energy = draft.grams.square(draft.grams.order - 1, k) * system[k, k]
            if energy * (draft.ridge / RIDGE) > _RUNAWAY * self.energy:
                self.scouts.kept[0, k] = 0.0
                for other in range(len(system)):
                    system[k, other] = system[other, k] = 0.0
                for period in range(window.n_periods):
                    self.activity[period, k] = self.factors.rows[period, draft.front + k] = 0.0

    @compiled
    def set_steps(self, mode: int) -> None:
        """Bound the curvature of `system` by a diagonal (Gershgorin), so that no step can overshoot."""
        system, scales, width = self.system, self.draft.scales, len(self.system)
        for k in range(width):
            scales[0, k] = (
                self.draft.serving[0, k] / math.sqrt(system[k, k]) if system[k, k] > 1e-280 else 0.0
            )
            # `_REACH` would not restrain a column that has just collapsed.
            if mode < self.draft.grams.order - 1 and self.draft.grams.square(mode, k) < 0.25:
                scales[0, k] = 0.0
        for column in range(0, width, LANES):
            sums = splat(0.0, LANES)
            for k in range(width):
                term = scales[0, k] * load(system, k, column, LANES)
                sums += maximum(term, -1.0 * term)
            store(self.steps, mode, column, sums)
        for k in range(width):
            self.steps[mode, k] = scales[0, k] / self.steps[mode, k] if scales[0, k] else 0.0

    @compiled
    def note_activity(self, window: Window) -> None:
        """Copy the published time rows, less the scouts, to `activity`."""
        for period in range(window.n_periods):
            for column in range(0, self.factors.width, LANES):
                row = load(self.factors.rows, period, self.draft.front + column, LANES)
                store(self.activity, period, column, load(self.draft.serving, 0, column, LANES) * row)


@inlined
def _copy(
    source: np.ndarray, start: int, target: np.ndarray, target_start: int, n_rows: int, width: int
) -> None:
    for row in range(n_rows):
        for column in range(0, width, LANES):
            store(target, row, target_start + column, load(source, row, start + column, LANES))


@entry
def _adopt(solver: Refresh, window: Window) -> None:
    solver.publish()
    solver.recount(window)
    solver.serve(window)


@entry
def _settle_periods(solver: Refresh, activity: np.ndarray) -> None:
    """Improve time rows against their exact sums, then give each its best scale, so none does worse than zero."""
    system, rows, width = solver.system, solver.factors.rows, len(solver.system)
    for period in range(len(activity)):
        fit, size = 0.0, 0.0
        for n_left in range(4, -1, -1):
            for k in solver.scouts.lanes:
                modelled = 0.0
                for column in range(0, width, LANES):
                    modelled += total(load(system, k, column, LANES) * load(activity, period, column, LANES))
                if n_left == 0:
                    fit += activity[period, k] * rows[period, 2 * width + k]
                    size += activity[period, k] * modelled
                elif system[k, k] > 1e-280:
                    step = (rows[period, 2 * width + k] - modelled) / system[k, k]
                    activity[period, k] = max(activity[period, k] + step, solver.draft.solver.lower)
        for k in range(width):
            activity[period, k] *= max(fit, 0.0) / size if size > 0 else 0.0
