"""The time factor of the published model, which is solved when it is needed from sums that are always exact.

Its rows ``T`` (periods x width) solve ``T @ H = M``: ``H`` is the element-wise product of the label modes' Gram
matrices, and an event adds its value times the product of its labels' rows to a row of ``M``.
"""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import compact_entry, inlined, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, multiply_add, splat, store, total
from tensorly_stream._compiled.state import Matrix, State, compiled, expanded
from tensorly_stream._numerics.block_solver import BLOCK, SEEN, BlockSolver
from tensorly_stream._numerics.products import Factors, add_product, by_blocks, copy_rows, others, row_product
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.solvers.refresh.constants import N_PASSES, SETTLED
from tensorly_stream.continuous.solvers.refresh.sweep import Sweep, keep_solver
from tensorly_stream.continuous.window.schedule import Move
from tensorly_stream.continuous.window.window import Window


@inlined
def _add(factors: Factors, period: int, column: int, value: float, product: Any, lanes: int) -> None:
    at = 2 * factors.width + column
    store(factors.rows, period, at, multiply_add(value, product, load(factors.rows, period, at, lanes)))


@by_blocks
def _add_change(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, change, start, stop = args
    time = change.ids.shape[1] - 1
    product = row_product(others(factors, time, column), change.ids, np.uint64(start), lanes)
    for side in range(np.uint64(start), np.uint64(stop)):
        keep_rolled()
        _add(factors, signed(change.ids[side, np.uint64(time)]), column, change.values[side], product, lanes)
    return 0.0


@by_blocks
def _add_move(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Give the same bits as `_add_change`, since where calls end decides which of the two takes a move."""
    factors, cells, move = args
    front = factors.starts[0] + column
    product = load(factors.rows, cells.label(move.tile, 0), front, lanes)
    for mode in range(1, len(factors.starts) - 1):
        keep_rolled()
        product *= load(factors.rows, cells.label(move.tile, mode), front, lanes)
    _add(factors, move.period, column, -move.value, product, lanes)
    if move.period:
        _add(factors, move.period - 1, column, move.value, product, lanes)
    return 0.0


class Periods(State):
    """The third version of each time row is its MTTKRP against the published `factors`, and `system` is theirs."""

    factors: Factors
    solver: BlockSolver
    system: Matrix
    scratch: Matrix
    n_periods: int

    def __init__(self, factors: Factors, n_periods: int, non_negative: bool) -> None:
        width = factors.width
        self.factors = factors
        self.solver = BlockSolver(width, non_negative)
        self.n_periods = n_periods
        self.system = aligned_zeros((width, width))
        self.scratch = aligned_zeros((2, width))

    def keep(self, cache: Cache) -> None:
        keep_solver(cache, "periods", self.solver)
        cache.array("periods.system", self.system)

    def current(self, n_passes: int) -> np.ndarray:
        """Return the time factor for the window as it is now. This changes nothing."""
        rows = np.empty((self.n_periods, self.factors.width))
        _refit(self, rows, n_passes)
        return rows

    @expanded
    def follow(self, window: Window) -> None:
        """Add the current event to the sums."""
        _add_change(
            self.factors.width, (self.factors, window.change, window.first_change, window.last_change)
        )

    @expanded
    def follow_move(self, window: Window, move: Move) -> None:
        """Add a move that is about to be made to the sums."""
        _add_move(self.factors.width, (self.factors, window.cells, move))

    @compiled
    def recount(self, window: Window) -> float:
        """Compute the sums afresh, without the rounding error of values that have left. Returns the energy."""
        factors = self.factors
        cells = window.cells
        for period in range(self.n_periods):
            for column in range(2 * factors.width, 3 * factors.width, LANES):
                store(factors.rows, period, column, splat(0.0, LANES))
        return factors.scatter(cells.entries, 0, cells.size, len(factors.starts) - 1, 2 * factors.width)

    @compiled
    def prepare(self, sweep: Sweep) -> None:
        """Turn to the model that a sweep has published."""
        solver = self.solver
        time = len(self.factors.starts) - 1
        for mode in range(time + 1):
            self.factors.starts[mode] = sweep.front
        for k in range(self.factors.width):
            solver.order[k] = sweep.solver.order[k]
            solver.terms[SEEN, k] = sweep.solver.terms[SEEN, k]
        solver.floor = ROUNDING**2 * math.sqrt(max(sweep.energy, 0.0))
        sweep.grams.product(time, 0, self.system)
        solver.prepare(self.system)

    @compiled
    def refit(self, out: np.ndarray, start: int, n_passes: int) -> float:
        """Write better time rows to ``out[:, start:]``, and return the energy that the model then explains.

        After coordinate descent each row gets its best scale, so that no period does worse than zero. With no passes,
        the rows must be in `out` already.
        """
        solver = self.solver
        rows = self.factors.rows
        width = self.factors.width
        scratch = self.scratch
        for first in range(0, self.n_periods if n_passes else 0, BLOCK):
            n_rows = solver.choose(first, self.n_periods)
            solver.read(n_rows, rows, self.factors.starts[-1], rows, 2 * width)
            solver.descend(n_passes, SETTLED if n_passes > N_PASSES else 0.0)
            solver.write(n_rows, out, start)
        explained = 0.0
        for period in range(self.n_periods):
            for column in range(0, width, LANES):
                seen = load(solver.terms, SEEN, column, LANES) * load(out, period, start + column, LANES)
                store(scratch, 0, column, seen)
                store(scratch, 1, column, splat(0.0, LANES))
            add_product(scratch, 1, 1.0, scratch, 0, self.system, width)
            overlap = size = 0.0
            for column in range(0, width, LANES):
                seen = load(scratch, 0, column, LANES)
                overlap += total(seen * load(rows, period, 2 * width + column, LANES))
                size += total(seen * load(scratch, 1, column, LANES))
            scale = max(overlap, 0.0) / size if size > 0 else 0.0
            for column in range(start, start + width, LANES):
                store(out, period, column, scale * load(out, period, column, LANES))
            explained += scale * overlap
        return explained

    @compiled
    def update(self, window: Window, sweep: Sweep, n_passes: int) -> float:
        """Refit the published time rows in place, and return the energy that the model then explains."""
        rows = self.factors.rows
        grams = sweep.grams
        time = sweep.grams.order - 1
        explained = self.refit(rows, sweep.front, n_passes)
        grams.clear(time)
        grams.add_rows(time, rows, sweep.front, window.modes.live[time, : self.n_periods])
        grams.mirror(time)
        return explained

    @compiled
    def take_sums(self, sweep: Sweep) -> None:
        """Take over the MTTKRP that a sweep has just gathered for the time mode."""
        rows = self.factors.rows
        width = self.factors.width
        copy_rows(rows, 0, 2 * width, rows, 0, sweep.back, (self.n_periods, width))


@compact_entry
def _refit(periods: Periods, out: np.ndarray, n_passes: int) -> None:
    periods.refit(out, 0, n_passes)
