"""Coordinate descent on many factor rows at once.

One row's descent is a chain of dependent steps. Transposed, a block of rows takes each step together in
vector lanes, at about a tenth of the cost per row.
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, flush, load, maximum, splat, store
from tensorly_stream._compiled.state import Floats, Ids, Matrix, State, compiled
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import by_blocks, load_transposed

BLOCK = 32


@by_blocks
def _add_gram(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Add four rows of the Gram matrix at a time, so that each factor row is loaded once for all four."""
    stack, start, turned, rows, chosen, n_rows, target = args
    for k in range(0, column + lanes, 4):
        a, b = load(stack, start + k, column, lanes), load(stack, start + k + 1, column, lanes)
        c, d = load(stack, start + k + 2, column, lanes), load(stack, start + k + 3, column, lanes)
        first = np.uint64(k)
        for i in range(n_rows):
            row = load(rows, chosen[i], target + column, lanes)
            a += turned[first, i] * row
            b += turned[first + np.uint64(1), i] * row
            c += turned[first + np.uint64(2), i] * row
            d += turned[first + np.uint64(3), i] * row
        store(stack, start + k, column, a)
        store(stack, start + k + 1, column, b)
        store(stack, start + k + 2, column, c)
        store(stack, start + k + 3, column, d)
    return 0.0


class BlockSolver(State):
    """Improves the rows in `chosen`, given their right-hand sides.

    Component ``k`` of a row starts at ``warm[k]`` times its old value. A step sets it to
    ``gains[k] * rhs[k] + coupling[k] @ row``, at least `lower`. Rows whose lane in `kept` is zero become zero.
    """

    coupling: Matrix
    gains: Floats
    warm: Floats
    lower: float
    floor: float

    chosen: Ids
    kept: Matrix
    counting: Ids
    turned: Matrix
    turned_rhs: Matrix

    def __init__(self, width: int, non_negative: bool) -> None:
        self.coupling, self.gains, self.warm = aligned_zeros((width, width)), np.zeros(width), np.zeros(width)
        self.lower = 0.0 if non_negative else -np.inf
        self.chosen, self.kept = np.zeros(BLOCK, np.uint32), aligned_zeros((1, BLOCK))
        self.counting = np.arange(width, dtype=np.uint32)
        self.turned, self.turned_rhs = aligned_zeros((width, BLOCK)), aligned_zeros((width, BLOCK))

    @compiled
    def turn_in(self, rows: np.ndarray, n_rows: int, source: int, turned: np.ndarray) -> None:
        for i in range(0, n_rows, LANES):
            for k in range(0, len(turned), LANES):
                tile = load_transposed(rows, self.chosen, i, source + k)
                for j in range(LANES):
                    store(turned, k + j, i, tile[j])

    @compiled
    def solve(self, rows: np.ndarray, n_rows: int, rhs: int, old: int, new: int, n_passes: int) -> None:
        """Solve the first `n_rows` chosen rows. `rhs`, `old` and `new` are the columns where versions start."""
        turned, coupling, width = self.turned, self.coupling, len(self.turned)
        for i in range(n_rows, BLOCK):
            self.chosen[i], self.kept[0, i] = self.chosen[0], self.kept[0, 0]
        self.turn_in(rows, n_rows, rhs, self.turned_rhs)
        self.turn_in(rows, n_rows, old, turned)
        # Lanes past the rows just turned hold leftovers, which must not grow from block to block.
        for i in range(-(-n_rows // LANES) * LANES, BLOCK):
            self.kept[0, i] = 0.0
        kept = load(self.kept, 0, 0, BLOCK)
        for k in range(width):
            store(turned, k, 0, self.warm[k] * load(turned, k, 0, BLOCK))
        for _ in range(n_passes):
            for k in range(width):
                even, odd = self.gains[k] * load(self.turned_rhs, k, 0, BLOCK), splat(0.0, BLOCK)
                for r in range(0, width, 2):
                    even += coupling[k, np.uint64(r)] * load(turned, r, 0, BLOCK)
                    odd += coupling[k, np.uint64(r + 1)] * load(turned, r + 1, 0, BLOCK)
                # Unused entries decay from sweep to sweep, and subnormal numbers are slow.
                store(turned, k, 0, flush(kept * maximum(even + odd, self.lower), self.floor))
        for i in range(0, n_rows, LANES):
            for k in range(0, width, LANES):
                tile = load_transposed(turned, self.counting, k, i)
                for j in range(LANES):
                    store(rows, self.chosen[np.uint64(i + j)], new + k, tile[j])

    @compiled
    def add_gram(self, grams: Grams, mode: int, rows: np.ndarray, n_rows: int, new: int) -> None:
        """Add the rows just solved to the upper triangle of a Gram matrix."""
        _add_gram(
            len(self.turned), (grams.stack, grams.start(mode), self.turned, rows, self.chosen, n_rows, new)
        )
