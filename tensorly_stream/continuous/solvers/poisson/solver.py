"""The solver for ``loss="poisson"``. The model is each row's sums, which follow every event: see `models.poisson`."""

from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, minimum, padded, splat, store
from tensorly_stream._compiled.state import Floats, Matrix, compiled, expanded
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.scans import row_products
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.continuous.solvers.cache import FLAG, NATURAL, Cache
from tensorly_stream.continuous.solvers.passes import Passes
from tensorly_stream.continuous.solvers.poisson.splits import Splits
from tensorly_stream.continuous.solvers.protocol import CLEAR, GATHER, IDLE, SOLVE
from tensorly_stream.continuous.window.window import ENTERED, LEFT, Window
from tensorly_stream.models.poisson.shares import (
    LEAST_RATE,
    START_STRENGTH,
    Scales,
    add_cell,
    momentum_at,
    next_strength,
    owed_to_prior,
    row_total,
    solve_row,
)

# The sweeps between two regroupings of the components.
_CYCLE = 14
# Multiply-adds for each row of the stream and each lane, and the most sweeps while the window's rows change once.
_BUDGET = 2000.0
_TOP_PACE = 350.0


class PoissonSolver(Passes):
    """See `Solver` for the methods that have no description.

    Of `even` and `odd`, one holds the sums that are served and the other the *draft*, and a sweep ends by exchanging
    them. Its `CLEAR` solves the rows that `GATHER` then shares all cells by. Every so many sweeps, `SOLVE` comes first:
    a survey of the sums, from which the strengths are learnt and the `splits` regroup the components.
    """

    even: Matrix
    odd: Matrix
    solved: Matrix
    ahead: Matrix
    #: `odd` is served while this is odd. Kernels can neither exchange nor return arrays, so each picks for itself.
    n_sweeps: int
    weights: Matrix
    strengths: Floats
    owed: Floats
    #: Those of the served sums, and those that `solved` is made with.
    scales: Scales
    next_scales: Scales
    splits: Splits
    is_regrouping: int
    #: The current event's count, and its shares.
    value: float
    shares: Matrix

    def __init__(self, window: Window, rank: int, effort: float, random: Random) -> None:
        order = len(window.modes.sizes)
        self.rank = rank
        width = padded(rank + max(rank // 5, 2))
        super().__init__(effort, _BUDGET * width, _TOP_PACE)
        self.even = self.odd = self.solved = self.ahead = aligned_zeros((0, width))
        self.weights = aligned_zeros((1, width))
        self.shares = aligned_zeros((1, width))
        self.strengths = np.full(order, START_STRENGTH)
        self.owed = np.zeros(order)
        self.scales = Scales(order, width)
        self.next_scales = Scales(order, width)
        self.splits = Splits(order, rank, width, random)
        self.make_room(window)

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        totals = [factor.sum(axis=0) for factor in factors]
        self.weights[0, : self.rank] = weights = weights * np.prod(totals, axis=0)
        for mode, (factor, total) in enumerate(zip(factors, totals, strict=True)):
            used = np.flatnonzero(factor.any(axis=1))
            ids = window.modes.of_mode(mode)[used]
            self.even[ids, : self.rank] = factor[used] * (weights / np.where(total > 0, total, 1.0))
            window.modes.enlist(mode, ids)
        # These sums have their prior in them already.
        self.scales = Scales.of(self.weights[0], np.zeros(len(factors)))

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        return self._rows_of(mode, (self.odd if self.n_sweeps & 1 else self.even)[ids])

    def products(self, mode: int, ids: np.ndarray, vector: np.ndarray) -> np.ndarray:
        by_lane = (
            self._rows_of(mode, np.eye(self.weights.shape[1])) @ vector
        )  # Rows are linear in their sums.
        return row_products(self.odd if self.n_sweeps & 1 else self.even, ids, by_lane)

    def _rows_of(self, mode: int, sums: np.ndarray) -> np.ndarray:
        weights = self.splits.joined(self.weights)[0]
        return Scales.of(weights, self.scales.strengths).rows(mode, self.splits.joined(sums))

    def blank(self, mode: int) -> float:
        return 0.0

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        return self.rows(-1, np.arange(window.n_periods)[periods])

    def forget(self, ids: np.ndarray) -> None:
        self.even[ids] = self.odd[ids] = self.solved[ids] = self.ahead[ids] = 0.0

    def make_room(self, window: Window) -> None:
        arrays = self.even, self.odd, self.solved, self.ahead
        self.even, self.odd, self.solved, self.ahead = [*map(window.modes.grown, arrays)]

    def keep(self, cache: Cache) -> None:
        super().keep(cache)
        cache.numbers("counts", self, n_sweeps=NATURAL, is_regrouping=FLAG)
        for name in "even", "odd", "solved", "ahead":
            cache.by_id(f"counts.{name}", getattr(self, name))
        for name in "weights", "strengths", "owed":
            cache.array(f"counts.{name}", getattr(self, name))
        for name in "scales", "next_scales":
            for part in "strengths", "priors", "columns":
                cache.array(f"counts.{name}.{part}", getattr(getattr(self, name), part))
        self.splits.keep(cache)

    @expanded
    def has_room(self, window: Window) -> bool:
        return len(self.ahead) == len(window.modes.usage)

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        if side == window.first_change:
            self.follow(window)
        if self.stage == GATHER and cell < self.cursor:
            self.add(window.change.ids, window.change.values, side, side + 1)

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        entries = window.cells.entries
        last = window.cells.size - 1
        if self.stage == GATHER and cell < self.cursor <= last:
            self.add(entries.ids, entries.values, last, last + 1)

    @expanded
    def react(self, window: Window, learns: bool) -> float:
        if not window.schedule.n_rows():
            for lane in range(self.weights.shape[1]):
                self.weights[0, lane] = 0.0
        if learns:
            weight = self.value * window.schedule.n_rows() / (row_total(self.weights, 0) + self.value)
            self.count(window, weight if weight > 1.0 else 1.0)
        return 0.0

    @compiled
    def follow(self, window: Window) -> None:
        """Share out the current event's count as the served model would, and move the shares."""
        side = window.first_change
        sums = self.odd if self.n_sweeps & 1 else self.even
        shares = self.shares
        scales = self.scales
        ids = window.change.ids
        time = len(self.strengths) - 1
        width = shares.shape[1]
        value = self.value = abs(window.change.values[np.uint64(side)])
        for mode in range(time + 1):
            row = ids[np.uint64(side), np.uint64(mode)]
            extra = max(scales.priors[mode], ROUNDING) * (row_total(sums, row) + value)
            for column in range(0, width, LANES):
                part = (load(sums, row, column, LANES) + extra) * load(scales.columns, mode, column, LANES)
                store(shares, 0, column, part * load(shares, 0, column, LANES) if mode else part)
        rate = row_total(shares, 0)
        if not rate > LEAST_RATE:
            shares[0, 0] = rate = 1.0
        ratio = value / rate
        is_shift = window.is_shift()
        for column in range(0, width, LANES):
            part = load(shares, 0, column, LANES) * ratio
            if is_shift:
                source = ids[LEFT, np.uint64(time)]
                target = ids[ENTERED, np.uint64(time)]
                part = minimum(part, load(sums, source, column, LANES))
                store(sums, source, column, load(sums, source, column, LANES) - part)
                store(sums, target, column, load(sums, target, column, LANES) + part)
                continue
            part = part * (1.0 if side == ENTERED else -1.0)
            store(self.weights, 0, column, maximum(load(self.weights, 0, column, LANES) + part, 0.0))
            for mode in range(time + 1):
                row = ids[np.uint64(side), np.uint64(mode)]
                store(sums, row, column, maximum(load(sums, row, column, LANES) + part, 0.0))
        if side == ENTERED and (self.stage == CLEAR or self.stage == GATHER):
            for mode in range(time):
                if not row_total(self.solved, ids[ENTERED, mode]):
                    self.solve(mode, ids[ENTERED, mode])

    @compiled
    def add(self, ids: np.ndarray, values: np.ndarray, first: int, last: int) -> None:
        """Add cells to the draft."""
        draft = self.even if self.n_sweeps & 1 else self.odd
        order = ids.shape[1]
        width = self.weights.shape[1]
        for cell in range(np.uint64(first), np.uint64(last)):
            add_cell(draft, self.ahead, ids, cell, values[cell], order, width)

    @expanded
    def gather(self, window: Window, first: int, last: int) -> float:
        self.add(window.cells.entries.ids, window.cells.entries.values, first, last)
        return 3.0 * (last - first) * self.scales.columns.size

    @compiled
    def solve(self, mode: int, row: int) -> None:
        """Solve for a row from its sums, and clear its draft. A row with no sums is made an average one."""
        sums = self.odd if self.n_sweeps & 1 else self.even
        draft = self.even if self.n_sweeps & 1 else self.odd
        width = self.weights.shape[1]
        is_blank = not row_total(sums, row) > 0.0
        for column in range(0, width, LANES):
            seed = load(self.weights, 0, column, LANES) * ROUNDING
            store(draft, row, column, seed if is_blank else maximum(load(sums, row, column, LANES), 0.0))
        if self.is_regrouping:
            self.splits.apply(draft, row, True)
        # A period's last step says nothing of its next, since the counts move on.
        momentum = momentum_at(self.n_sweeps % _CYCLE) if mode < len(self.strengths) - 1 else 0.0
        solve_row(self.solved, self.ahead, draft, row, self.next_scales, mode, momentum)
        for column in range(0, width, LANES):
            store(draft, row, column, splat(0.0, LANES))

    @expanded
    def visit(self, row: int) -> float:
        width = self.weights.shape[1]
        mode = self.mode
        if self.stage == CLEAR:
            self.solve(mode, row)
            return 12.0 * width
        sums = self.odd if self.n_sweeps & 1 else self.even
        self.splits.survey(mode, sums, row)
        self.owed[mode] += owed_to_prior(sums, row, self.next_scales.priors[mode] * row_total(sums, row))
        return width * (width + 64.0)

    @expanded
    def drop(self, row: int) -> None:
        for lane in range(self.weights.shape[1]):
            self.even[row, lane] = self.odd[row, lane] = self.solved[row, lane] = self.ahead[row, lane] = 0.0

    @compiled
    def next_pass(self, window: Window) -> None:
        order = len(self.strengths)
        weights = self.weights
        if self.stage == IDLE:
            self.is_regrouping = self.n_sweeps % _CYCLE == 0
            self.stage = SOLVE if self.is_regrouping else CLEAR
            self.next_scales.set(weights, self.strengths)
        elif self.stage == GATHER:
            self.publish(window)
        elif self.mode < order - 1:
            self.mode += 1
        elif self.stage == CLEAR:
            self.stage = GATHER
            self.mode = 0
        else:
            for mode in range(order):
                if self.owed[mode] > 0.0 and row_total(weights, 0) > 0.0:
                    self.strengths[mode] = next_strength(self.strengths[mode], self.owed[mode], weights)
                self.owed[mode] = 0.0
            self.splits.plan(weights)
            for lane in range(weights.shape[1]):
                self.shares[0, lane] = weights[0, lane]
            self.splits.apply(self.shares, 0, False)
            self.next_scales.set(self.shares, self.strengths)
            self.stage = CLEAR
            self.mode = 0

    @compiled
    def publish(self, window: Window) -> None:
        """Serve the draft."""
        self.n_sweeps += 1
        sums = self.odd if self.n_sweeps & 1 else self.even
        self.stage = IDLE
        if self.is_regrouping:
            self.splits.commit()
        for column in range(0, sums.shape[1], LANES):
            weights = splat(0.0, LANES)
            for period in range(window.n_periods):
                store(sums, period, column, maximum(load(sums, period, column, LANES), 0.0))
                weights += load(sums, period, column, LANES)
            store(self.weights, 0, column, weights)
        self.scales.set(self.weights, self.strengths)
