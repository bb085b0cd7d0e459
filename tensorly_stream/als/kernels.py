"""The compiled loops of ALS.

Entries are stored in runs that share their indices in the *head* modes; the other modes are the *leaves*.
A kernel takes the indices and the factors of each group as two tuples, the mode that it computes first.
Tuple lengths and the strip width are constants to the compiler, so a row stays in registers.
Rows of the largest leaf, `far`, are fetched `ahead` entries early, unless that is 0.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import HAS_AVX512, entry, inlined
from tensorly_stream._compiled.lanes import LANES, flush, load, splat, store, total

Arrays = tuple[np.ndarray, ...]
Kernel = Callable[..., Any]

#: Forgotten rows shrink for ever, and arithmetic on subnormal numbers is slow.
NEGLIGIBLE = 1e-140
#: A column whose squared norm is at most this counts as zero, since its inverse could overflow.
VANISHED = NEGLIGIBLE**2
#: The widest strip of a kernel that holds four rows at once: they must fit the vector registers.
TILE = 32 if HAS_AVX512 else LANES


@cache
def strips(width: int, widest: int = 32) -> list[tuple[int, int]]:
    """Cut padded rows into ``(column, width)`` strips, so that four compiled widths serve every rank."""
    parts = np.array_split(np.arange(0, width, LANES), -(-width // widest))
    return [(int(part[0]), LANES * len(part)) for part in parts]


def _entry_for(*constants: int) -> Callable[[Kernel], Kernel]:
    def compile_(function: Kernel) -> Kernel:
        function.__qualname__ = "_".join(map(str, [function.__name__, *constants]))
        return entry(function)

    return compile_


@inlined
def _fetch_row(factor: np.ndarray, row: int, column: int, width: int) -> None:
    for line in range(0, width, LANES):
        prefetch(factor, row, column + line)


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
        far: np.ndarray,
        far_factor: np.ndarray,
    ) -> None:
        final = np.uint64(len(values) - 1)
        for run in range(np.uint64(first), np.uint64(last)):
            row = splat(0.0, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                keep_rolled()
                if ahead:
                    _fetch_row(far_factor, far[min(at + np.uint64(ahead), final)], column, width)
                term = splat(values[at], width)
                for mode in range(1, len(leaves)):
                    term *= load(leaf_factors[mode], leaves[mode][at], column, width)
                row += term * load(leaf_factors[0], leaves[0][at], column, width)
            for mode in range(1, len(heads)):
                row *= load(head_factors[mode], heads[mode][run], column, width)
            store(out, heads[0][run], column, load(out, heads[0][run], column, width) + row)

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
        far: np.ndarray,
        far_factor: np.ndarray,
    ) -> None:
        final = np.uint64(len(values) - 1)
        for run in range(np.uint64(first), np.uint64(last)):
            shared = load(head_factors[0], heads[0][run], column, width)
            for mode in range(1, len(heads)):
                shared *= load(head_factors[mode], heads[mode][run], column, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                keep_rolled()
                if ahead:
                    _fetch_row(far_factor, far[min(at + np.uint64(ahead), final)], column, width)
                term = shared
                for mode in range(1, len(leaves)):
                    term *= load(leaf_factors[mode], leaves[mode][at], column, width)
                row = leaves[0][at]
                store(out, row, column, load(out, row, column, width) + term * values[at])

    return scatter


@cache
def multiply(width: int) -> Kernel:
    """Return the kernel for a strip of ``out = left @ matrix``, which uses `depth` columns of `left`."""

    @_entry_for(width)
    def multiply(out: np.ndarray, column: int, left: np.ndarray, matrix: np.ndarray, depth: int) -> None:
        last = np.uint64(len(out) - 1)
        for top in range(0, len(out), 4):
            i = np.uint64(top)
            j, k, n = min(i + np.uint64(1), last), min(i + np.uint64(2), last), min(i + np.uint64(3), last)
            a = b = c = d = splat(0.0, width)
            for inner in range(np.uint64(depth)):
                row = load(matrix, inner, column, width)
                a += row * left[i, inner]
                b += row * left[j, inner]
                c += row * left[k, inner]
                d += row * left[n, inner]
            store(out, i, column, a)
            store(out, j, column, b)
            store(out, k, column, c)
            store(out, n, column, d)

    return multiply


@cache
def inner(width: int) -> Kernel:
    """Return the kernel for a strip of ``out += left.T @ right``, which uses `depth` columns of `left`."""

    @_entry_for(width)
    def inner(out: np.ndarray, column: int, left: np.ndarray, right: np.ndarray, depth: int) -> None:
        for first in range(0, len(left), 48):
            for top in range(0, depth, 4):
                i = np.uint64(top)
                j, k, n = i + np.uint64(1), i + np.uint64(2), i + np.uint64(3)
                a, b = load(out, i, column, width), load(out, j, column, width)
                c, d = load(out, k, column, width), load(out, n, column, width)
                for at in range(np.uint64(first), np.uint64(min(first + 48, len(left)))):
                    row = load(right, at, column, width)
                    a += row * left[at, i]
                    b += row * left[at, j]
                    c += row * left[at, k]
                    d += row * left[at, n]
                store(out, i, column, a)
                store(out, j, column, b)
                store(out, k, column, c)
                store(out, n, column, d)

    return inner


@cache
def take(width: int) -> Kernel:
    """Return the kernel for a strip of ``out[i] = stored[rows[i]] @ matrices[choice[i]]``.

    The matrices are stacked, one below the other. Where `choice` is 0, `out` is left alone.
    """

    @_entry_for(width)
    def take(
        out: np.ndarray,
        column: int,
        stored: np.ndarray,
        rows: np.ndarray,
        matrices: np.ndarray,
        choice: np.ndarray,
    ) -> None:
        depth = np.uint64(stored.shape[1])
        for at in range(len(rows)):
            if choice[at]:
                row, top = np.uint64(rows[at]), np.uint64(choice[at]) * depth
                even = odd = splat(0.0, width)
                for pair in range(depth // np.uint64(2)):
                    i, j = np.uint64(2 * pair), np.uint64(2 * pair + 1)
                    even += load(matrices, top + i, column, width) * stored[row, i]
                    odd += load(matrices, top + j, column, width) * stored[row, j]
                store(out, at, column, flush(even + odd, NEGLIGIBLE))

    return take


@entry
def invert(out: np.ndarray, gram: np.ndarray) -> bool:
    """Invert a Gram matrix, leaving out its zero columns. Return False if it is close to singular."""
    width = len(gram)
    for row in range(width):
        for column in range(0, width, LANES):
            store(out, row, column, load(gram, row, column, LANES))
    for pivot in range(width):
        if gram[pivot, pivot] > VANISHED:
            if not out[pivot, pivot] > 1e-10 * gram[pivot, pivot]:
                return False
            scale = 1.0 / out[pivot, pivot]
            out[pivot, pivot] = 1.0
            for column in range(0, width, LANES):
                store(out, pivot, column, load(out, pivot, column, LANES) * scale)
            for row in range(width):
                if row != pivot:
                    times, out[row, pivot] = out[row, pivot], 0.0
                    for column in range(0, width, LANES):
                        step = load(out, pivot, column, LANES) * times
                        store(out, row, column, load(out, row, column, LANES) - step)
    for pivot in range(width):  # noqa: SIM110
        if not out[pivot, pivot] * gram[pivot, pivot] < 1e10:
            return False
    return True


@entry
def descend_mix(
    mix: np.ndarray, excess: np.ndarray, basis: np.ndarray, gram: np.ndarray, slope: np.ndarray, n_passes: int
) -> None:
    """Run `descend` on rows that are fixed rows, of Gram matrix `basis`, times a non-negative `mix`.

    `excess` starts as ``mix @ gram - target`` and is kept so. `slope` is one row of scratch.
    """
    size, width = mix.shape
    for _ in range(n_passes):
        for component in range(width):
            if gram[component, component] > VANISHED:
                for row in range(size):
                    slope[0, row] = excess[row, component]
                for row in range(size):
                    if basis[row, row] > VANISHED:
                        pull = splat(0.0, LANES)
                        for column in range(0, size, LANES):
                            pull += load(basis, row, column, LANES) * load(slope, 0, column, LANES)
                        step = total(pull) / (basis[row, row] * gram[component, component])
                        step = min(step, mix[row, component])
                        if step != 0.0:
                            mix[row, component] -= step
                            slope[0, row] -= step * gram[component, component]
                            for column in range(0, width, LANES):
                                change = load(gram, component, column, LANES) * step
                                store(excess, row, column, load(excess, row, column, LANES) - change)


@entry
def descend(rows: np.ndarray, target: np.ndarray, gram: np.ndarray, n_passes: int, tol: float) -> None:
    """Move `rows` towards the non-negative solution of ``rows @ gram = target`` by coordinate descent.

    Rows are left once a pass moves them by less than `tol`, in relative squared norm.
    """
    n_rows, width = rows.shape
    # A row's steps depend on each other, so a block of rows takes each step together.
    for first in range(0, n_rows, 32):
        for _ in range(n_passes):
            moved = size = 0.0
            for component in range(width):
                if gram[component, component] > VANISHED:
                    step = 1.0 / gram[component, component]
                    for row in range(first, min(first + 32, n_rows)):
                        fitted = splat(0.0, LANES)
                        for column in range(0, width, LANES):
                            fitted += load(rows, row, column, LANES) * load(gram, component, column, LANES)
                        old = rows[row, component]
                        new = max(old + (target[row, component] - total(fitted)) * step, 0.0)
                        rows[row, component] = new
                        moved += (new - old) ** 2 * gram[component, component]
                        size += new**2 * gram[component, component]
            if moved <= tol * size:
                break
