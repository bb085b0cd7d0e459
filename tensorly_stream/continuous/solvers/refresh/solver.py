"""The default solver: a little exact bookkeeping on every event, and a sweep of ALS whenever enough has changed.

It serves the last finished `Sweep`. Until the next, `Periods` keeps the time factor exact and `Steps` moves the rows
of arrivals. `Pace` says when to sweep, unless `Instants` tells that the window is torn. `Scouts` find new patterns, and
`Positions` keeps old ones in their places.
"""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import padded
from tensorly_stream._compiled.state import State, compiled, expanded
from tensorly_stream._numerics.products import Factors
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.scans import row_products
from tensorly_stream._numerics.tolerances import ROUNDING, TIE, VANISHED
from tensorly_stream.continuous.solvers.cache import ANY, FLAG, Cache
from tensorly_stream.continuous.solvers.protocol import CLEAR, GATHER, IDLE, SOLVE
from tensorly_stream.continuous.solvers.refresh.constants import (
    CALM,
    CROWD,
    LEAST_SCOUTS,
    MANY_PASSES,
    MOST_OWED,
    N_PASSES,
    OVERSHOOT,
    SAME,
    SLICE,
)
from tensorly_stream.continuous.solvers.refresh.instants import Instants
from tensorly_stream.continuous.solvers.refresh.pace import Pace
from tensorly_stream.continuous.solvers.refresh.periods import Periods
from tensorly_stream.continuous.solvers.refresh.positions import Positions
from tensorly_stream.continuous.solvers.refresh.scouts import Scouts
from tensorly_stream.continuous.solvers.refresh.steps import Steps
from tensorly_stream.continuous.solvers.refresh.sweep import Sweep
from tensorly_stream.continuous.window.cells import SPAN
from tensorly_stream.continuous.window.schedule import earlier
from tensorly_stream.continuous.window.window import ENTERED, Window


@inlined
def _unexplained(explained: float, energy: float) -> float:
    return min(max(1.0 - explained / max(energy, VANISHED), 0.0), 1.0)


class Refresh(State):
    """See the module, and `Solver` for the methods that have no description."""

    factors: Factors
    sweep: Sweep
    periods: Periods
    steps: Steps
    pace: Pace
    instants: Instants
    scouts: Scouts
    positions: Positions
    #: The energy that the published model explained when the current sweep began.
    explained: float
    #: The share of the energy that the last sweep left, and the squared value from which an event is an outlier.
    unexplained: float
    threshold: float
    is_due: int
    #: Whether sweeps wait for the end of a crowded instant, and how many are still to be made up for after one.
    is_waiting: int
    n_owed: int
    #: The number of events at `adopt`. Until the next, the time factor is served as it was given.
    adopted_at: int
    cell_value: float

    def __init__(self, window: Window, rank: int, effort: float, non_negative: bool, random: Random) -> None:
        order = len(window.modes.sizes)
        width = padded(rank + LEAST_SCOUTS)
        self.rank = rank
        self.pace = Pace(effort, rank)
        self.factors = Factors(order, width, 3)
        self.sweep = Sweep(order, rank, width, non_negative)
        self.periods = Periods(self.factors, window.n_periods, non_negative)
        self.steps = Steps(self.factors, self.sweep.solver.lower)
        self.scouts = Scouts(order, rank, width, random)
        self.positions = Positions(order, rank, width)
        self.instants = Instants()
        self.make_room(window)

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        versions = self._versions()
        time_factor = factors[-1] * weights
        for mode, factor in enumerate([*factors[:-1], time_factor]):
            used = np.flatnonzero(factor.any(axis=1))
            ids = window.modes.of_mode(mode)[used]
            versions[ids, 1, : self.rank] = factor[used]
            self.sweep.grams.assign(mode, versions[ids, 1])
            window.modes.enlist(mode, ids)
        self.factors.starts[:] = self.sweep.back
        self.scouts.energies[: self.rank] = weights**2
        self.adopted_at = window.n_events
        self.instants.adopt(window)
        _adopt(self, window)
        versions[: window.n_periods, 1, : self.rank] = time_factor

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        is_moved = self.steps.stamps[ids] == self.steps.generation
        version = np.where(is_moved, 2, self.sweep.front // self.factors.width)
        return self._versions()[ids, version].take(self.scouts.lanes, axis=1)

    def products(self, mode: int, ids: np.ndarray, vector: np.ndarray) -> np.ndarray:
        by_lane = np.zeros(self.factors.width)
        by_lane[self.scouts.lanes] = vector
        products = row_products(self.factors.rows, ids, by_lane, self.sweep.front)
        moved = np.flatnonzero(self.steps.stamps == self.steps.generation)
        positions = ids.searchsorted(moved.astype(ids.dtype))
        positions = positions[positions < len(ids)]
        products[positions] = self.rows(mode, ids[positions]) @ vector
        return products

    def blank(self, mode: int) -> float:
        return 0.0

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        if window.n_events == self.adopted_at:
            return self.factors.rows[: window.n_periods, self.sweep.front + self.scouts.lanes][periods]
        rows = self.periods.current(MANY_PASSES if self.is_waiting else N_PASSES)
        return rows[periods].take(self.scouts.lanes, axis=1)

    def forget(self, ids: np.ndarray) -> None:
        self.factors.rows[ids] = 0.0

    def make_room(self, window: Window) -> None:
        rows = window.modes.grown(self.factors.rows)
        stamps = window.modes.grown(self.steps.stamps)
        self.factors.rows = rows
        self.sweep.factors.rows = rows
        self.steps.stamps = stamps
        self.sweep.pairs.make_room(window)

    def keep(self, cache: Cache) -> None:
        cache.numbers(
            "refresh",
            self,
            explained=ANY,
            unexplained=ANY,
            threshold=ANY,
            is_due=FLAG,
            adopted_at=ANY,
            n_owed=(0, MOST_OWED + 1),
            is_waiting=FLAG,
        )
        cache.by_id("refresh.rows", self.factors.rows)
        for part in (
            self.sweep,
            self.periods,
            self.steps,
            self.pace,
            self.instants,
            self.scouts,
            self.positions,
        ):
            part.keep(cache)
        self.factors.starts[:] = self.sweep.front

    def _versions(self) -> np.ndarray:
        """Return a view of the factor rows, by id, version and lane."""
        return self.factors.rows.reshape(-1, 3, self.factors.width)

    @expanded
    def has_room(self, window: Window) -> bool:
        return (len(self.steps.stamps) == len(window.modes.usage)) & self.sweep.pairs.has_room(window)

    @compiled
    def make_moves(self, window: Window, lap: int, phase: int) -> int:
        """Between sweeps, most moves only add to the sums and to the pace. That needs a fifth of the instructions."""
        ring = window.schedule.ring
        late = window.schedule.late
        pace = self.pace
        if (self.sweep.stage != IDLE) | self.is_waiting | self.instants.may_be_crowded(pace.per_row):
            return 0
        if late.size and earlier(late.table[0].lap, late.table[0].phase, lap, phase):
            lap, phase = late.table[0].lap, late.table[0].phase
        # The moves must not empty the window, and each may create a cell.
        n_most = min(ring.size - 1, len(window.cells.books) - window.cells.size)
        threshold = self.threshold
        n_moves = 0
        while n_moves < n_most:
            move = ring.get(0)
            leaves_tile = (move.period > 0) & (move.period % SPAN == 0)
            is_outlier = move.value * move.value > threshold
            if (
                earlier(lap, phase, move.lap, move.phase)
                | leaves_tile
                | is_outlier
                | pace.ends(move.period > 0)
            ):
                break
            pace.count(move.period > 0)
            self.periods.follow_move(window, move)
            window.make_move(move)
            n_moves += 1
        if n_moves:
            window.n_events += n_moves
            self.instants.count(window, False)
        return n_moves

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        if self.sweep.stage >= GATHER:
            self.sweep.amend(window, cell, side, before)
        self.cell_value = window.cells.entries.values[np.uint64(cell)]

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        self.sweep.follow_last(window, cell)

    @expanded
    def react(self, window: Window, learns: bool) -> float:
        self.periods.follow(window)
        is_first = self.instants.count(window, window.first_change == ENTERED)
        if not window.schedule.n_rows():
            self.periods.recount(window)
            self.pace.per_row = self.pace.pace
            self.threshold = 0.0
        elif learns:
            self.is_due = self.pace.count(window.is_shift()) | (self.sweep.stage != IDLE)
            if self.is_waiting | (self.instants.n_expected >= CROWD):
                self.wait_or_resume(window, is_first)
            if window.first_change == ENTERED and not (self.is_waiting | self.n_owed):
                self.scouts.notice(window, self.periods, self.cell_value)
                self.steps.take(window)
            if window.change.values[ENTERED] ** 2 > self.threshold and self.pace.allowance > TIE:
                return self.isolate(window)
        return 0.0

    @compiled
    def wait_or_resume(self, window: Window, is_first: int) -> None:
        """Put sweeps off in a crowded instant. Make up for them once it has all its rows, or the next has begun."""
        instants = self.instants
        is_crowded = instants.n_expected >= CROWD and instants.n_expected * self.pace.per_row > TIE
        is_torn = is_crowded and instants.n_now < instants.n_expected
        if self.is_waiting and (is_first or not is_torn) and self.pace.due > TIE:
            self.sweep.end(False)
            self.periods.update(window, self.sweep, MANY_PASSES)
            self.n_owed = int(min(self.pace.due, MOST_OWED))
        self.is_waiting = is_torn
        self.is_due = self.n_owed > 0 or (self.is_due and not is_torn)

    @expanded
    def is_behind(self, window: Window) -> bool:
        return self.is_due != 0

    @expanded
    def catch_up(self, window: Window) -> float:
        work = self.proceed(window, SLICE)
        if self.n_owed:
            self.n_owed -= self.sweep.stage == IDLE
            self.is_due = self.n_owed > 0
        return work

    @compiled
    def proceed(self, window: Window, budget: float) -> float:
        """Begin a sweep or go on with it, until it is published or the budget is spent. Returns the multiply-adds."""
        sweep = self.sweep
        time = self.sweep.grams.order - 1
        work = 0.0
        self.is_due = 0
        if sweep.stage == IDLE:
            self.explained = self.periods.update(window, sweep, N_PASSES)
            sweep.stage = CLEAR
            self.pace.due = 0.0
        while work < budget and sweep.stage != IDLE:
            if sweep.stage == CLEAR:
                work += sweep.clear(window, self.scouts.kept, budget - work)
                if sweep.stage == GATHER:
                    self.scouts.seed(window, sweep)
            elif sweep.stage == GATHER:
                work += sweep.gather(window, budget - work)
            elif sweep.mode < time:
                work += sweep.solve(window, self.unexplained, budget - work)
            # The time mode is solved as soon as it is gathered, so that no event falls in between.
            if sweep.stage == SOLVE and sweep.mode == time:
                self.periods.take_sums(sweep)
                work += sweep.solve(window, 0.0, math.inf)
                self.scouts.review(sweep)
                self.publish(window)
                self.positions.settle(window, sweep, self.scouts.lanes, self.steps.generation)
        return 2.0 * work * self.factors.width**2

    @compiled
    def publish(self, window: Window) -> None:
        """Serve the finished sweep, and set the pace for the next."""
        sweep = self.sweep
        energies = self.scouts.energies
        n_products = 2 * self.factors.width * sweep.cost(window)
        sweep.end(True)
        sweep.sort(energies)
        self.periods.prepare(sweep)
        self.unexplained = _unexplained(self.periods.update(window, sweep, 0), sweep.energy)
        self.steps.prepare(sweep)
        fitness = 1.0 - math.sqrt(self.unexplained)
        gain = max(fitness - 1.0 + math.sqrt(_unexplained(self.explained, sweep.energy)), 0.0)
        gain = gain / fitness if fitness > ROUNDING else 0.0
        self.pace.adjust(gain, n_products, window.schedule.n_rows(), window.n_periods)
        sweep.overshoot = OVERSHOOT * CALM / (CALM + self.pace.decay)
        weakest = energies[sweep.solver.order[len(self.scouts.lanes) - 1]]
        self.threshold = TIE * (self.unexplained * sweep.energy + weakest)

    @compiled
    def isolate(self, window: Window) -> float:
        """Give the labels of an outlier a component of their own, and sweep at once.

        A value that outweighs all that is unexplained would draw every component to itself, and they would lose
        their patterns. It takes the component that is its own already, or else the weakest.
        """
        sweep = self.sweep
        scouts = self.scouts
        change = window.change
        side = window.first_change
        lane = sweep.solver.order[len(scouts.lanes) - 1]
        for k in scouts.lanes:
            loading = 1.0
            for mode in range(sweep.grams.order - 1):
                loading *= self.factors.rows[change.ids[side, mode], sweep.front + k]
            if loading * loading > SAME * self.periods.system[k, k] > VANISHED:
                lane = k
        self.pace.allowance -= 1.0
        sweep.end(False)
        scouts.kept[0, lane] = 0.0
        sweep.stage = CLEAR
        while sweep.stage == CLEAR:
            sweep.clear(window, scouts.kept, math.inf)
        for mode in range(sweep.grams.order - 1):  # An expiry may have taken a label's last row.
            side = side if window.modes.usage[change.ids[window.first_change, mode]].support else -1
        sweep.plant(change, side, lane, 0.0)
        scouts.kept[0, lane] = 1.0
        sweep.stage = IDLE
        sweep.mode = 0
        energy = sweep.energy
        sweep.energy = self.periods.recount(window)
        scouts.energies[lane] = 2.0 * (energy + sweep.energy)
        self.unexplained *= min(energy / max(sweep.energy, VANISHED), 1.0)
        sweep.sort(scouts.energies)
        self.periods.prepare(sweep)
        return self.proceed(window, math.inf)


@entry
def _adopt(solver: Refresh, window: Window) -> None:
    solver.explained = solver.sweep.energy = solver.periods.recount(window)
    solver.publish(window)
