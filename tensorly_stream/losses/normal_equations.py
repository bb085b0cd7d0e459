"""The sums of ``absent="missing"``: each row's own normal equations.

What a row *sends* to the sums of others is two halves of `width` numbers, ``padded(rank + 1)``. With `t` its noise
precision, they are ``sqrt(t) * [mean, 1]`` and ``[t * (mean**2 + variance), 1]``. For a cell of value `x`, multiply
what its other rows send, and the last number of the first half by `x`: that gives `h` and `g`. A row's *sums* are the
lower triangle of the sum of ``outer(h, h)``, line by line, and then the sum of `g`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, padded, splat, store
from tensorly_stream.losses.cells import Groups

#: Cells whose products are held at once.
BLOCK = 48
# How many cells early a row is fetched.
_AHEAD = 6


def n_sums(rank: int) -> int:
    """Return the length of a row's sums."""
    return (rank + 1) * (rank + 4) // 2


def new_scratch(rank: int) -> np.ndarray:
    """Return the room that `add_cells` works in."""
    width = padded(rank + 1)
    return aligned_zeros((width + 1 + BLOCK, width))


@inlined
def add_cells(
    sums: np.ndarray,
    row: int,
    sent: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    first: int,
    last: int,
    rank: int,
    n_others: int,
    width: int,
    scratch: np.ndarray,
) -> None:
    """Add cells ``first:last`` to ``sums[row]``, given their ids in the `n_others` other modes."""
    squares, block = np.uint64(width), np.uint64(width + 1)
    for line in range(width + 1):
        for column in range(0, min(line + 1, width), LANES):
            store(scratch, line, column, splat(0.0, LANES))
    for start in range(first, last, BLOCK):
        n_cells = np.uint64(min(BLOCK, last - start))
        for at in range(n_cells):
            cell = np.uint64(start) + at
            coming = min(cell + np.uint64(_AHEAD), np.uint64(len(values) - 1))
            for other in range(n_others):
                for column in range(0, 2 * width, LANES):
                    prefetch(sent, ids[coming, other], column)
            for column in range(0, width, LANES):
                h = load(sent, ids[cell, 0], column, LANES)
                g = load(sent, ids[cell, 0], width + column, LANES)
                for other in range(1, n_others):
                    h *= load(sent, ids[cell, other], column, LANES)
                    g *= load(sent, ids[cell, other], width + column, LANES)
                store(scratch, block + at, column, h)
                store(scratch, squares, column, load(scratch, squares, column, LANES) + g)
        for at in range(n_cells):
            scratch[block + at, np.uint64(rank)] *= values[np.uint64(start) + at]
        for top in range(0, width, LANES):
            for column in range(0, top + 1, LANES):
                add_tile(scratch, np.uint64(top), column, scratch, block, block + n_cells)
    at = 0
    for line in range(rank + 2):
        source, length = (line, line + 1) if line <= rank else (width, line)
        for column in range(length):
            sums[row, np.uint64(at + column)] += scratch[source, np.uint64(column)]
        at += length


@inlined
def add_tile(out: np.ndarray, top: Any, column: int, lines: np.ndarray, first: Any, last: Any) -> None:
    """Add the outer products of ``lines[first:last]`` to one square of eight by eight."""
    i, j, k, m = top, top + np.uint64(1), top + np.uint64(2), top + np.uint64(3)
    n, o, p, q = top + np.uint64(4), top + np.uint64(5), top + np.uint64(6), top + np.uint64(7)
    a, b = load(out, i, column, LANES), load(out, j, column, LANES)
    c, d = load(out, k, column, LANES), load(out, m, column, LANES)
    e, f = load(out, n, column, LANES), load(out, o, column, LANES)
    g, h = load(out, p, column, LANES), load(out, q, column, LANES)
    for at in range(first, last):
        part = load(lines, at, column, LANES)
        a += part * lines[at, i]
        b += part * lines[at, j]
        c += part * lines[at, k]
        d += part * lines[at, m]
        e += part * lines[at, n]
        f += part * lines[at, o]
        g += part * lines[at, p]
        h += part * lines[at, q]
    store(out, i, column, a)
    store(out, j, column, b)
    store(out, k, column, c)
    store(out, m, column, d)
    store(out, n, column, e)
    store(out, o, column, f)
    store(out, p, column, g)
    store(out, q, column, h)


def group_sums(rank: int, groups: Groups, sent: np.ndarray) -> np.ndarray:
    """Return the sums of each group's row."""
    sums = np.zeros((len(groups.starts) - 1, n_sums(rank)))
    _add_groups(groups.ids.shape[1], sent.shape[1] // 2)(sums, sent, *groups, rank, new_scratch(rank))
    return sums


@cache
def _add_groups(n_others: int, width: int) -> Callable[..., None]:
    def add_groups(
        sums: np.ndarray,
        sent: np.ndarray,
        starts: np.ndarray,
        ids: np.ndarray,
        values: np.ndarray,
        rank: int,
        scratch: np.ndarray,
    ) -> None:
        for row in range(len(sums)):
            add_cells(
                sums, row, sent, ids, values, starts[row], starts[row + 1], rank, n_others, width, scratch
            )

    add_groups.__qualname__ = f"add_groups_{n_others}_{width}"
    return entry(add_groups)
