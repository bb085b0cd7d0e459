"""Kernels for products of tall matrices, such as factors, with small ones and with each other.

Each works on a strip of columns of constant `width`, and on four rows at once. `algebra` calls them.
"""

from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import HAS_AVX512, inlined, signed
from tensorly_stream._compiled.lanes import LANES, flush, load, store
from tensorly_stream._compiled.variants import Kernel, entry_for
from tensorly_stream._numerics.products import copy_rows, four_products

#: The widest strip of a kernel that holds four rows at once: they must fit the vector registers.
TILE = 32 if HAS_AVX512 else LANES
#: The rows of a tall matrix that are worked on together, while they are in the nearest cache.
ROWS_AT_ONCE = 48
_LONGEST_ROW = 2048


@inlined
def four_from(first: int, stop: int) -> tuple[Any, Any, Any, Any]:
    """Return four indices in a row. Those past the end repeat the last."""
    last = stop - 1
    second = min(first + 1, last)
    third = min(first + 2, last)
    fourth = min(first + 3, last)
    return np.uint64(first), np.uint64(second), np.uint64(third), np.uint64(fourth)


@inlined
def _multiply_strip(
    out: np.ndarray, column: int, left: np.ndarray, matrix: np.ndarray, depth: int, n_rows: int, width: int
) -> None:
    for top in range(0, n_rows, 4):
        i, j, k, n = four_from(top, n_rows)
        a, b, c, d = four_products(left, (i, j, k, n), matrix, depth, column, width)
        store(out, i, column, a)
        store(out, j, column, b)
        store(out, k, column, c)
        store(out, n, column, d)


@inlined
def _add_inner_strip(
    out: np.ndarray, column: int, left: np.ndarray, right: np.ndarray, depth: int, rows: Any, width: int
) -> None:
    first, stop = rows
    length = left.shape[1]
    for top in range(0, depth, 4):
        i, j, k, n = four_from(top, depth)
        a = load(out, i, column, width)
        b = load(out, j, column, width)
        c = load(out, k, column, width)
        d = load(out, n, column, width)
        # A block is read down its columns, which the processor does not foresee. So the next block is fetched in
        # order or, if the cache cannot hold one, what comes next in each row.
        ahead = (
            (stop * length + top * ROWS_AT_ONCE - 4 * first) if length <= _LONGEST_ROW else top + 4 * LANES
        )
        stride = 4 if length <= _LONGEST_ROW else length
        for at in range(np.uint64(first), np.uint64(stop)):
            prefetch(left, 0, ahead + stride * signed(at))
            row = load(right, at, column, width)
            a += row * left[at, i]
            b += row * left[at, j]
            c += row * left[at, k]
            d += row * left[at, n]
        store(out, i, column, a)
        store(out, j, column, b)
        store(out, k, column, c)
        store(out, n, column, d)


@cache
def multiply(width: int) -> Kernel:
    """Return the kernel for a strip of ``out = left @ matrix``, which uses `depth` columns of `left`."""

    @entry_for(width)
    def multiply(out: np.ndarray, column: int, left: np.ndarray, matrix: np.ndarray, depth: int) -> None:
        _multiply_strip(out, column, left, matrix, depth, len(out), width)

    return multiply


@cache
def inner(width: int) -> Kernel:
    """Return the kernel for a strip of ``out += left.T @ right``, which uses `depth` columns of `left`."""

    @entry_for(width)
    def inner(out: np.ndarray, column: int, left: np.ndarray, right: np.ndarray, depth: int) -> None:
        for first in range(0, len(left), ROWS_AT_ONCE):
            _add_inner_strip(
                out, column, left, right, depth, (first, min(first + ROWS_AT_ONCE, len(left))), width
            )

    return inner


@cache
def renew(width: int) -> Kernel:
    """Return the kernel for ``rows = target @ matrix + keep * rows`` and ``gram += rows.T @ rows``, in one pass.

    `width` divides the length of a row. Entries up to `floor` become zero. `given` and `new` are room for a block.
    """

    @entry_for(width)
    def renew(
        rows: np.ndarray,
        target: np.ndarray,
        matrix: np.ndarray,
        depth: int,
        keep: float,
        floor: float,
        gram: np.ndarray,
        given: np.ndarray,
        new: np.ndarray,
    ) -> None:
        n_columns = rows.shape[1]
        for first in range(0, len(rows), ROWS_AT_ONCE):
            n_rows = min(ROWS_AT_ONCE, len(rows) - first)
            copy_rows(given, 0, 0, target, first, 0, (n_rows, n_columns))
            for column in range(0, n_columns, width):
                _multiply_strip(new, column, given, matrix, depth, n_rows, width)
                for at in range(n_rows):
                    row = load(new, at, column, width) + keep * load(rows, first + at, column, width)
                    row = flush(row, floor)
                    store(new, at, column, row)
                    store(rows, first + at, column, row)
            for column in range(0, n_columns, width):
                _add_inner_strip(gram, column, new, new, depth, (0, n_rows), width)

    return renew
