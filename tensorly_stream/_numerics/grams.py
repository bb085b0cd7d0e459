"""The Gram matrices of the factors, and the normal equations that they give."""

from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._compiled.state import Matrix, State, compiled, expanded
from tensorly_stream._numerics.products import by_blocks


@by_blocks
def _multiply(args: tuple[Any, ...], column: int, lanes: int) -> float:
    so_far, start, stack, second, third, rank, out = args
    for k in range(rank):
        row = load(so_far, start + k, column, lanes) * load(stack, second + k, column, lanes)
        store(out, k, column, row * load(stack, third + k, column, lanes) if third >= 0 else row)
    return 0.0


@by_blocks
def _add_outer(args: tuple[Any, ...], column: int, lanes: int) -> float:
    stack, target, source, rank, rows, left, new, old = args
    added = load(rows, new, column, lanes)
    removed = load(rows, old, column, lanes)
    for k in range(rank):
        row = load(stack, source + k, column, lanes) + rows[np.uint64(left), k] * added
        store(stack, target + k, column, row - rows[np.uint64(old), k] * removed)
    return 0.0


@by_blocks
def _add_four(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Add to four rows of a Gram matrix from the diagonal on, so that each factor row is loaded once for all."""
    stack, start, k, rows, version, ids = args
    column += k & -LANES
    a = load(stack, start + k, column, lanes)
    b = load(stack, start + k + 1, column, lanes)
    c = load(stack, start + k + 2, column, lanes)
    d = load(stack, start + k + 3, column, lanes)
    first = np.uint64(version + k)
    for i in ids:
        row = load(rows, i, version + column, lanes)
        a += rows[i, first] * row
        b += rows[i, first + np.uint64(1)] * row
        c += rows[i, first + np.uint64(2)] * row
        d += rows[i, first + np.uint64(3)] * row
    store(stack, start + k, column, a)
    store(stack, start + k + 1, column, b)
    store(stack, start + k + 2, column, c)
    store(stack, start + k + 3, column, d)
    return 0.0


class Grams(State):
    """Square matrices, `width` wide, stacked in one array. The first `order` are the Gram matrices.

    Only the first `rank` rows of each are in use; the rest is padding.
    """

    stack: Matrix
    order: int
    rank: int

    def __init__(self, order: int, rank: int, width: int, n_matrices: int) -> None:
        self.stack = aligned_zeros(((n_matrices + 1) * width, width))
        self.stack[-width:] = 1.0
        self.order = order
        self.rank = rank

    def assign(self, mode: int, factor: np.ndarray) -> None:
        """Set a mode's Gram matrix from its factor, which is `width` wide."""
        width = self.stack.shape[1]
        self.stack[mode * width : (mode + 1) * width] = factor.T @ factor

    @expanded
    def start(self, matrix: int) -> int:
        """Return the first row of a matrix in the stack."""
        return matrix * self.stack.shape[1]

    @expanded
    def square(self, mode: int, k: int) -> float:
        """Return the squared norm of column `k` of a mode's factor."""
        return self.stack[np.uint64(self.start(mode) + k), np.uint64(k)]

    @compiled
    def clear(self, mode: int) -> None:
        for k in range(self.start(mode), self.start(mode) + self.rank):
            for column in range(0, self.stack.shape[1], LANES):
                store(self.stack, k, column, splat(0.0, LANES))

    @compiled
    def add_rows(self, mode: int, rows: np.ndarray, version: int, ids: np.ndarray) -> None:
        """Add the factor rows ``rows[ids, version:]`` to the blocks on and above the diagonal."""
        for k in range(0, self.rank, 4):
            _add_four(
                self.stack.shape[1] - (k & -LANES), (self.stack, self.start(mode), k, rows, version, ids)
            )

    @compiled
    def mirror(self, mode: int) -> None:
        """Complete a matrix after `add_rows`."""
        start = self.start(mode)
        for k in range(LANES, self.rank):
            for r in range(k & -LANES):
                self.stack[np.uint64(start + k), np.uint64(r)] = self.stack[
                    np.uint64(start + r), np.uint64(k)
                ]

    @compiled
    def product(self, mode: int, n_crossed: int, out: np.ndarray) -> None:
        """Write the Hadamard product of all Gram matrices but that of `mode` to `out`.

        Counting the time mode first, the first `n_crossed` modes use matrix ``order + n`` in place of ``n``.
        """
        n_terms = self.order - (mode >= 0)
        so_far = self.stack
        start = self.term(0, mode, n_crossed)
        n_done = 1
        if n_terms == 1:  # Multiply by the matrix of ones at the end of the stack.
            start = len(self.stack) - self.stack.shape[1]
            n_done = 0
        for number in range(n_done, n_terms, 2):
            second = self.term(number, mode, n_crossed)
            third = self.term(number + 1, mode, n_crossed) if number + 1 < n_terms else -1
            _multiply(out.shape[1], (so_far, start, self.stack, second, third, self.rank, out))
            so_far = out
            start = 0

    @expanded
    def term(self, number: int, mode: int, n_crossed: int) -> int:
        """Return where a term of `product` starts in the stack."""
        n = number + (0 <= mode <= number)
        return self.start(n + self.order if (0 if n == self.order - 1 else n + 1) < n_crossed else n)

    @compiled
    def exchange(self, target: int, source: int, rows: np.ndarray, left: int, new: int, old: int) -> None:
        """Set matrix `target` to ``source + outer(left, new) - outer(old, old)``, of those rows of `rows`."""
        args = self.stack, self.start(target), self.start(source), self.rank, rows, left, new, old
        _add_outer(rows.shape[1], args)
