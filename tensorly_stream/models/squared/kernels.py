"""The MTTKRP over runs of entries.

The MTTKRP of mode n is ``out[i_n] += value * prod(A_m[i_m] for m != n)``, over all entries ``(i_1, ..., i_N)``.

Entries are stored in runs that share their indices in the *head* modes; the other modes are the *leaves*.
A kernel takes the indices and the factors of each group as two tuples, the mode that it computes first.
Unlike in `_numerics.products`, whose entries come and go, the order and the strip width are constants to the
compiler, and a run's shared rows stay in registers.
Rows of the leaves in `far` are fetched `ahead` entries early, unless that is 0.
"""

from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.lanes import load_as_stored, store, zeros_as_stored
from tensorly_stream._compiled.variants import Kernel, entry_for

#: An array for each of some modes.
ByMode = tuple[np.ndarray, ...]


@inlined
def _fetch_rows(factors: ByMode, indices: ByMode, at: Any, column: int, width: int) -> None:
    position = min(at, np.uint64(len(indices[0]) - 1))
    for mode in range(len(factors)):
        for line in range(0, width, 64 // factors[mode].itemsize):
            prefetch(factors[mode], indices[mode][position], column + line)


@cache
def gather(width: int, ahead: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first head mode."""

    @entry_for(width, ahead)
    def gather(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: ByMode,
        head_factors: ByMode,
        leaves: ByMode,
        leaf_factors: ByMode,
        far: ByMode,
        far_factors: ByMode,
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

    @entry_for(width, ahead)
    def scatter(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: ByMode,
        head_factors: ByMode,
        leaves: ByMode,
        leaf_factors: ByMode,
        far: ByMode,
        far_factors: ByMode,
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

    @entry_for(width)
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

    @entry_for(width)
    def spread_sums(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        sums: np.ndarray,
        heads: ByMode,
        head_factors: ByMode,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            row = load_as_stored(sums, run, column, width)
            for mode in range(1, len(heads)):
                row *= load_as_stored(head_factors[mode], heads[mode][run], column, width)
            store(out, heads[0][run], column, load_as_stored(out, heads[0][run], column, width) + row)

    return spread_sums
