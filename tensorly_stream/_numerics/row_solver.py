"""Solving ``row @ system = rhs`` for one factor row."""

from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._compiled.state import Ids, Matrix, State, compiled, expanded
from tensorly_stream._numerics.products import add_product, by_blocks, load_transposed
from tensorly_stream._numerics.tolerances import ROUNDING, VANISHED

# Rows of `RowSolver.rows`.
RHS, OLD, NEW, ZERO, SPARE = range(5)
_PANEL = 4
# Rows of `RowSolver.masks`: ones before a column, at it, and outside the panel that starts at it.
_BEFORE_COLUMN, _AT_COLUMN, _OUTSIDE_PANEL = range(3)


@cache
def _masks(width: int) -> np.ndarray:
    offsets = np.arange(-width, width)
    return np.array([offsets < 0, offsets == 0, (offsets < 0) | (offsets >= _PANEL)], np.float64)


@inlined
def _mask(solver: "RowSolver", kind: int, k: int, column: int, lanes: int) -> Any:
    return load(solver.masks, kind, len(solver.system) - k + column, lanes)


@by_blocks
def _reduce_panel(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Eliminate within the four rows from `k` on, with the identity standing in their own four columns."""
    solver, source, k, (m10, m20, m21, m30, m31, m32) = args
    inverses = solver.inverse_pivots
    done = _mask(solver, _BEFORE_COLUMN, k + _PANEL, column, lanes)
    others = _mask(solver, _OUTSIDE_PANEL, k, column, lanes)
    row0 = others * load(source, k, column, lanes) + _mask(solver, _AT_COLUMN, k, column, lanes)
    row1 = (
        others * load(source, k + 1, column, lanes)
        + _mask(solver, _AT_COLUMN, k + 1, column, lanes)
        - m10 * row0
    )
    row2 = (
        others * load(source, k + 2, column, lanes)
        + _mask(solver, _AT_COLUMN, k + 2, column, lanes)
        - m20 * row0
    )
    row3 = (
        others * load(source, k + 3, column, lanes)
        + _mask(solver, _AT_COLUMN, k + 3, column, lanes)
        - m30 * row0
    )
    row2 -= m21 * row1
    row3 = row3 - m31 * row1 - m32 * row2
    for j, row in enumerate((row0, row1, row2, row3)):
        store(solver.panel, j, column, row)
        store(solver.panel, _PANEL + j, column, inverses[0, np.uint64(k + j)] * row)
        store(solver.lower, k + j, column, done * row)
    return 0.0


@by_blocks
def _reduce_rest(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Take multiples of the panel from the rows below it."""
    solver, source, k = args
    panel = solver.panel
    others = _mask(solver, _OUTSIDE_PANEL, k, column, lanes)
    row0 = load(panel, 0, column, lanes)
    row1 = load(panel, 1, column, lanes)
    row2 = load(panel, 2, column, lanes)
    row3 = load(panel, 3, column, lanes)
    for r in range(np.uint64(k + _PANEL), np.uint64(solver.rank)):
        row = others * load(source, r, column, lanes) - panel[4, r] * row0 - panel[5, r] * row1
        store(solver.lower, r, column, row - panel[6, r] * row2 - panel[7, r] * row3)
    return 0.0


class RowSolver(State):
    """Takes ``rows[RHS]`` and ``rows[OLD]`` to ``rows[NEW]``, for a positive semi-definite `system`."""

    system: Matrix
    rows: Matrix
    lower: Matrix
    upper: Matrix
    inverse_pivots: Matrix
    panel: Matrix
    masks: Matrix
    counting: Ids
    rank: int

    def __init__(self, rank: int, width: int) -> None:
        self.system, self.lower, self.upper = aligned_zeros((3, width, width))
        self.rows = aligned_zeros((5, width))
        self.panel = aligned_zeros((2 * _PANEL, width))
        self.inverse_pivots = aligned_zeros((1, width))
        self.masks = _masks(width)
        self.counting = np.arange(width, dtype=np.uint32)
        self.rank = rank

    @expanded
    def begin(self, factors: np.ndarray, row: int) -> None:
        """Start on a factor row, with a zero right-hand side."""
        for column in range(0, self.rows.shape[1], LANES):
            old = load(factors, row, column, LANES)
            store(self.rows, OLD, column, old)
            store(self.rows, NEW, column, old)
            store(self.rows, RHS, column, splat(0.0, LANES))

    @expanded
    def finish(self, factors: np.ndarray, row: int) -> None:
        """Write the solution to a factor row."""
        for column in range(0, self.rows.shape[1], LANES):
            store(factors, row, column, load(self.rows, NEW, column, LANES))

    @expanded
    def invert_pivot(self, k: int, pivot: float) -> float:
        is_sound = pivot > max(ROUNDING * self.system[np.uint64(k), np.uint64(k)], VANISHED)
        inverse = self.inverse_pivots[0, np.uint64(k)] = 1.0 / pivot if is_sound else 0.0
        return inverse

    @compiled
    def factorize(self) -> None:
        """Write the inverse of `system` as ``upper @ diag(inverse_pivots) @ lower``.

        This is Gaussian elimination, four rows at a time, with the inverse's rows built in the columns already
        eliminated. Components that depend on earlier ones are left out.
        """
        source = self.system
        width = len(self.system)
        for k in range(0, self.rank, _PANEL):
            a, b, c, d = np.uint64(k), np.uint64(k + 1), np.uint64(k + 2), np.uint64(k + 3)
            inverse = self.invert_pivot(k, source[a, a])
            m10 = inverse * source[a, b]
            m20 = inverse * source[a, c]
            m30 = inverse * source[a, d]
            inverse = self.invert_pivot(k + 1, source[b, b] - m10 * source[a, b])
            bc = source[b, c] - m10 * source[a, c]
            bd = source[b, d] - m10 * source[a, d]
            m21 = inverse * bc
            m31 = inverse * bd
            cd = source[c, d] - m20 * source[a, d] - m21 * bd
            m32 = self.invert_pivot(k + 2, source[c, c] - m20 * source[a, c] - m21 * bc) * cd
            self.invert_pivot(k + 3, source[d, d] - m30 * source[a, d] - m31 * bd - m32 * cd)
            _reduce_panel(width, (self, source, k, (m10, m20, m21, m30, m31, m32)))
            _reduce_rest(width, (self, source, k))
            source = self.lower
        for first in range(0, width, LANES):
            for column in range(0, first + 1, LANES):
                tile = load_transposed(self.lower, self.counting, first, column)
                for k in range(LANES):
                    store(self.upper, column + k, first, tile[k])

    @compiled
    def invert(self, out: np.ndarray) -> None:
        """Write the inverse of `system` to `out`, with zeros for components that depend on earlier ones."""
        self.factorize()
        for k in range(self.rank):
            for column in range(0, len(out), LANES):
                pivots = load(self.inverse_pivots, 0, column, LANES)
                store(self.rows, SPARE, column, load(self.upper, k, column, LANES) * pivots)
                store(out, k, column, splat(0.0, LANES))
            add_product(out, k, 1.0, self.rows, SPARE, self.lower, self.rank)

    @compiled
    def substitute(self) -> None:
        """Solve exactly, after `factorize`. This is the pseudo-inverse's fit, also of a singular system."""
        rows = self.rows
        for column in range(0, rows.shape[1], LANES):
            store(rows, SPARE, column, splat(0.0, LANES))
            store(rows, NEW, column, splat(0.0, LANES))
        add_product(rows, SPARE, 1.0, rows, RHS, self.upper, self.rank)
        for column in range(0, rows.shape[1], LANES):
            store(
                rows,
                SPARE,
                column,
                load(rows, SPARE, column, LANES) * load(self.inverse_pivots, 0, column, LANES),
            )
        add_product(rows, NEW, 1.0, rows, SPARE, self.lower, self.rank)

    @compiled
    def descend(self, lower: float, upper: float) -> None:
        """Make one pass of clipped coordinate descent (Eq. 21-23)."""
        add_product(self.rows, RHS, -1.0, self.rows, OLD, self.system, self.rank)
        self.follow(lower, upper)

    @compiled
    def follow(self, lower: float, upper: float) -> None:
        """Like `descend`, where ``rows[RHS]`` is already less ``rows[OLD] @ system``."""
        rows = self.rows
        system = self.system
        width = self.rows.shape[1]
        gradient = rows[RHS, 0]
        for k in range(self.rank):
            inverse = 1.0 / system[k, k] if system[k, k] > VANISHED else 0.0
            rows[NEW, k] = min(max(rows[OLD, k] + gradient * inverse, lower), upper)
            step = rows[NEW, k] - rows[OLD, k]
            # The next coordinate is taken apart, so that it need not wait for the vectors.
            following = np.uint64(min(k + 1, width - 1))
            gradient = rows[RHS, following] - step * system[k, following]
            for column in range(k & -LANES, width, LANES):
                store(
                    rows, RHS, column, load(rows, RHS, column, LANES) - step * load(system, k, column, LANES)
                )


@entry
def factorize(solver: RowSolver) -> None:
    """Run `RowSolver.factorize` from Python."""
    solver.factorize()
