"""Solving ``row @ system = rhs`` for one factor row."""

from typing import Any

import numpy as np

from tensorly_stream._core.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._core.state import Floats, Matrix, State, compiled, expanded
from tensorly_stream.continuous.products import add_product, by_blocks

# Rows of `RowSolver.rows`.
RHS, OLD, NEW, ZERO = range(4)
# A pivot below this share of its diagonal entry is rounding error.
_DEPENDENT = 1e-12


@by_blocks
def _eliminate(args: tuple[Any, ...], column: int, lanes: int) -> float:
    system, scaled, k = args
    row = load(system, k, column, lanes)
    for r in range(k):
        row -= scaled[r, k] * load(system, r, column, lanes)
    store(system, k, column, row)
    return 0.0


class RowSolver(State):
    """Takes ``rows[RHS]`` and ``rows[OLD]`` to ``rows[NEW]``, for a positive semi-definite `system`."""

    system: Matrix
    rows: Matrix
    scaled: Matrix
    inverse_pivots: Floats
    rank: int

    def __init__(self, rank: int, width: int) -> None:
        self.system, self.scaled = aligned_zeros((width, width)), aligned_zeros((width, width))
        self.rows = aligned_zeros((4, width))
        self.inverse_pivots = np.zeros(width)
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

    @compiled
    def factorize(self) -> None:
        """Overwrite `system` with its LDL' factors, leaving out components that depend on earlier ones."""
        system, scaled = self.system, self.scaled
        for k in range(self.rank):
            diagonal = system[k, k]
            _eliminate(system.shape[1], (system, scaled, k))
            inverse = 1.0 / system[k, k] if system[k, k] > _DEPENDENT * diagonal > 0 else 0.0
            self.inverse_pivots[k] = inverse
            for column in range(k - k % LANES, system.shape[1], LANES):
                store(scaled, k, column, inverse * load(system, k, column, LANES))

    @compiled
    def substitute(self) -> None:
        """Solve exactly, after `factorize`. This is the pseudo-inverse's fit, also of a singular system."""
        rows, scaled, rank = self.rows, self.scaled, self.rank
        for k in range(rank):
            value = rows[RHS, k]
            for r in range(k):
                value -= scaled[r, k] * rows[RHS, r]
            rows[RHS, k] = value
        for k in range(rank - 1, -1, -1):
            value = rows[RHS, np.uint64(k)] * self.inverse_pivots[np.uint64(k)]
            for r in range(rank - 1, k, -1):
                value -= scaled[np.uint64(k), np.uint64(r)] * rows[NEW, np.uint64(r)]
            rows[NEW, np.uint64(k)] = value

    @compiled
    def descend(self, lower: float, upper: float) -> None:
        """Make one pass of clipped coordinate descent (Eq. 21-23)."""
        rows, system, width = self.rows, self.system, self.rows.shape[1]
        add_product(rows, RHS, -1.0, rows, OLD, system, self.rank)
        gradient = rows[RHS, 0]
        for k in range(self.rank):
            inverse = 1.0 / system[k, k] if system[k, k] > 1e-300 else 0.0
            rows[NEW, k] = min(max(rows[OLD, k] + gradient * inverse, lower), upper)
            step = rows[NEW, k] - rows[OLD, k]
            # The next coordinate is taken apart, so that it need not wait for the vectors.
            following = np.uint64(min(k + 1, width - 1))
            gradient = rows[RHS, following] - step * system[k, following]
            for column in range(k - k % LANES, width, LANES):
                store(rows, RHS, column, load(rows, RHS, column, LANES) - step * load(system, k, column, LANES))
