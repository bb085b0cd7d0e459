"""The products of ALS: an MTTKRP over runs of entries, and tall matrices times small ones.

The MTTKRP of mode n is ``out[i_n] += value * prod(A_m[i_m] for m != n)``, over all entries ``(i_1, ..., i_N)``.

Entries are stored in runs that share their indices in the *head* modes; the other modes are the *leaves*.
A kernel takes the indices and the factors of each group as two tuples, the mode that it computes first.
Unlike in `_numerics.products`, whose entries come and go, the order and the strip width are constants to the
compiler, and a run's shared rows stay in registers.
Rows of the leaves in `far` are fetched `ahead` entries early, unless that is 0.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import HAS_AVX512, entry, inlined, signed
from tensorly_stream._compiled.lanes import LANES, flush, load, load_as_stored, store, zeros_as_stored
from tensorly_stream._numerics.products import copy_rows, four_products

Arrays = tuple[np.ndarray, ...]
Kernel = Callable[..., Any]

#: The widest strip of a kernel that holds four rows at once: they must fit the vector registers.
TILE = 32 if HAS_AVX512 else LANES
#: The rows of a tall matrix that are worked on together, while they are in the nearest cache.
ROWS_AT_ONCE = 48
_LONGEST_ROW = 2048


@cache
def strips(width: int, widest: int = 32) -> list[tuple[int, int]]:
    """Cut rows into ``(column, width)`` strips, so that a few compiled widths serve every rank."""
    parts = np.array_split(np.arange(0, width, LANES), -(-width // widest))
    return [(int(part[0]), min(LANES * len(part), width - int(part[0]))) for part in parts]


def _entry_for(*constants: int) -> Callable[[Kernel], Kernel]:
    def compile_(function: Kernel) -> Kernel:
        function.__qualname__ = "_".join(map(str, [function.__name__, *constants]))
        return entry(function)

    return compile_


@inlined
def _fetch_rows(factors: Arrays, indices: Arrays, at: Any, column: int, width: int) -> None:
    position = min(at, np.uint64(len(indices[0]) - 1))
    for mode in range(len(factors)):
        for line in range(0, width, 64 // factors[mode].itemsize):
            prefetch(factors[mode], indices[mode][position], column + line)


@cache
def gather(width: int, ahead: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first head mode."""

    @_entry_for(width, ahead)
    def gather(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: Arrays,
        head_factors: Arrays,
        leaves: Arrays,
        leaf_factors: Arrays,
        far: Arrays,
        far_factors: Arrays,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            # Two sums take turns, so that a term need not wait for the one before it.
            row = other = zeros_as_stored(out, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                keep_rolled()
                if ahead:
                    _fetch_rows(far_factors, far, at + np.uint64(ahead), column, width)
                term = load_as_stored(leaf_factors[0], leaves[0][at], column, width)
                for mode in range(1, len(leaves)):
                    term *= load_as_stored(leaf_factors[mode], leaves[mode][at], column, width)
                row, other = other, row + term * values[at]
            row += other
            for mode in range(1, len(heads)):
                row *= load_as_stored(head_factors[mode], heads[mode][run], column, width)
            store(out, heads[0][run], column, load_as_stored(out, heads[0][run], column, width) + row)

    return gather


@cache
def scatter(width: int, ahead: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first leaf mode."""

    @_entry_for(width, ahead)
    def scatter(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: Arrays,
        head_factors: Arrays,
        leaves: Arrays,
        leaf_factors: Arrays,
        far: Arrays,
        far_factors: Arrays,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            shared = load_as_stored(head_factors[0], heads[0][run], column, width)
            for mode in range(1, len(heads)):
                shared *= load_as_stored(head_factors[mode], heads[mode][run], column, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                keep_rolled()
                if ahead:
                    _fetch_rows(far_factors, far, at + np.uint64(ahead), column, width)
                term = shared
                for mode in range(1, len(leaves)):
                    term *= load_as_stored(leaf_factors[mode], leaves[mode][at], column, width)
                row = leaves[0][at]
                store(out, row, column, load_as_stored(out, row, column, width) + term * values[at])

    return scatter


@inlined
def _two_terms(
    values: np.ndarray, leaves: np.ndarray, factor: np.ndarray, at: Any, column: int, width: int
) -> Any:
    first = load_as_stored(factor, leaves[at], column, width) * values[at]
    return (
        first + load_as_stored(factor, leaves[at + np.uint64(1)], column, width) * values[at + np.uint64(1)]
    )


@cache
def sum_fibres(width: int) -> Kernel:
    """Return the kernel that sets rows ``first:last`` of `sums` to those runs times the factor of their one leaf."""

    @_entry_for(width)
    def sum_fibres(
        sums: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        leaves: np.ndarray,
        factor: np.ndarray,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            row = zeros_as_stored(sums, width)
            at = starts[run]
            end = starts[run + np.uint64(1)]
            # Four terms at once, or each would wait for the sum of those before it.
            while at + np.uint64(4) <= end:
                keep_rolled()
                terms = _two_terms(values, leaves, factor, at, column, width)
                row += terms + _two_terms(values, leaves, factor, at + np.uint64(2), column, width)
                at += np.uint64(4)
            while at < end:
                keep_rolled()
                row += load_as_stored(factor, leaves[at], column, width) * values[at]
                at += np.uint64(1)
            store(sums, run, column, row)

    return sum_fibres


@cache
def spread_sums(width: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first head mode, given their `sums`."""

    @_entry_for(width)
    def spread_sums(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        sums: np.ndarray,
        heads: Arrays,
        head_factors: Arrays,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            row = load_as_stored(sums, run, column, width)
            for mode in range(1, len(heads)):
                row *= load_as_stored(head_factors[mode], heads[mode][run], column, width)
            store(out, heads[0][run], column, load_as_stored(out, heads[0][run], column, width) + row)

    return spread_sums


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
        a, b = load(out, i, column, width), load(out, j, column, width)
        c, d = load(out, k, column, width), load(out, n, column, width)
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

    @_entry_for(width)
    def multiply(out: np.ndarray, column: int, left: np.ndarray, matrix: np.ndarray, depth: int) -> None:
        _multiply_strip(out, column, left, matrix, depth, len(out), width)

    return multiply


@cache
def inner(width: int) -> Kernel:
    """Return the kernel for a strip of ``out += left.T @ right``, which uses `depth` columns of `left`."""

    @_entry_for(width)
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

    @_entry_for(width)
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
