"""What a row sends to the rows that it shares cells with, and the sums that those make of it.

Both are a row of three parts, each of whole vectors. For `n` lanes:

========== ======================== ============================ ================================
Part       Numbers                  Sent                         Sums
========== ======================== ============================ ================================
triangle   ``n * (n + 1) / 2``      ``t * (C + outer(m, m))``    ``G``, its lower triangle by lines
line       ``n``                    ``t * m``                    ``b``
tail       a few                    `LEVEL`, `LEAD_MEAN`, ...    `ERROR` and `N_CELLS`
========== ======================== ============================ ================================

A row's expected squared residual is ``sum(w * x**2) - 2 * b @ m + ...``. If the values have a large offset, those
terms cancel and leave only rounding. So one lane, the *lead*, is taken off each cell first: `ERROR` is the expected
squared residual of a row that is zero but for a number in that lane, its *anchor*. The rest follows from `G` and `b`.
"""

from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import entry, inlined, kernel
from tensorly_stream._compiled.lanes import LANES, load, padded, splat, store
from tensorly_stream._compiled.variants import Kernel, entry_for
from tensorly_stream._numerics.products import by_blocks
from tensorly_stream.models.groups import RowGroups
from tensorly_stream.models.products import cell_product

# The fields of the tail, counted from the row's end.
#: Sent: the row's level.
LEVEL = -8
#: Sent: its mean in the lead lane.
LEAD_MEAN = -7
#: Sent: its variance there.
LEAD_VARIANCE = -6
#: Summed: the expected squared residual at the anchor.
ERROR = -5
#: Summed: the cells' total weight.
N_CELLS = -4

# Cells that are taken through all parts before the next ones, so that their rows stay in the cache.
_CELLS_AT_ONCE = 64
# Rows up to this length, which are those of 16 lanes, get a kernel of their own from this many cells on.
_LONGEST_SHORT_ROW = 160
_MANY_CELLS = 2**11


def n_pairs(n_lanes: int) -> int:
    """Return the length of a triangle."""
    return n_lanes * (n_lanes + 1) // 2


def row_length(n_lanes: int) -> int:
    """Return the length of what a row sends, and of its sums."""
    return padded(n_pairs(n_lanes)) + padded(n_lanes) + LANES


def line_of(n_lanes: int) -> slice:
    """Return where the line lies in such a row."""
    start = padded(n_pairs(n_lanes))
    return slice(start, start + n_lanes)


@inlined
def line_start(rows: np.ndarray, width: int) -> int:
    """Return the column at which the line of such `rows` begins, given its padded `width`."""
    return rows.shape[1] - LANES - width


@inlined
def diagonal_at(lane: int) -> int:
    """Return where in a triangle a lane's square lies."""
    return lane * (lane + 3) // 2


def pair_weights(n_lanes: int) -> np.ndarray:
    """Return how often each number of a triangle stands in its symmetric matrix."""
    return 2.0 - np.equal(*np.tril_indices(n_lanes))


@kernel
def unpack(matrix: np.ndarray, triangles: np.ndarray, row: int, n_lanes: int) -> None:
    """Write the triangle at the start of ``triangles[row]`` out as a symmetric matrix."""
    pair = np.uint64(0)
    for i in range(np.uint64(n_lanes)):
        for j in range(i + np.uint64(1)):
            matrix[i, j] = matrix[j, i] = triangles[np.uint64(row), pair]
            pair += np.uint64(1)


@inlined
def lead_product(sent: np.ndarray, ids: np.ndarray, cell: Any, n_others: int) -> tuple[float, float, float]:
    """Return the level of the product of a cell's rows, and its mean and variance in the lead lane."""
    length = sent.shape[1]
    level_at = np.uint64(length + LEVEL)
    mean_at = np.uint64(length + LEAD_MEAN)
    variance_at = np.uint64(length + LEAD_VARIANCE)
    level = sent[ids[cell, 0], level_at]
    mean = sent[ids[cell, 0], mean_at]
    variance = sent[ids[cell, 0], variance_at]
    for other in range(1, n_others):
        its_mean = sent[ids[cell, other], mean_at]
        its_variance = sent[ids[cell, other], variance_at]
        variance = variance * its_mean**2 + (variance + mean**2) * its_variance
        mean *= its_mean
        level *= sent[ids[cell, other], level_at]
    return level, mean, variance


@inlined
def _error_at(
    anchor: float, value: float, sent: np.ndarray, ids: np.ndarray, cell: Any, n_others: int
) -> float:
    """Return what a cell adds to `ERROR`."""
    level, mean, variance = lead_product(sent, ids, cell, n_others)
    return level * ((value - anchor * mean) ** 2 + anchor**2 * variance)


@by_blocks
def _add_part(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Add the products of what cells' rows send, each times its number in `scales`, from column `start` on."""
    sums, row, sent, ids, first, last, n_others, start, scales = args
    part = load(sums, row, start + column, lanes)
    other = splat(0.0, lanes)
    for cell in range(first, last):
        term = cell_product(sent, ids, cell, n_others, start + column, lanes) * scales[cell - first]
        # Two sums take turns, so that a term need not wait for the one before it.
        part, other = other, part + term
    store(sums, row, start + column, part + other)
    return 0.0


def new_scratch() -> np.ndarray:
    """Return the room that `add_cells` works in."""
    return np.zeros((2, _CELLS_AT_ONCE))


@inlined
def add_cells(
    sums: np.ndarray,
    row: int,
    anchor: float,
    sent: np.ndarray,
    cells: tuple[np.ndarray, np.ndarray, np.ndarray],
    first: int,
    last: int,
    n_others: int,
    width: int,
    scratch: np.ndarray,
) -> None:
    """Add cells ``first:last`` to ``sums[row]``. `cells` is their ids, values and weights, as in `RowGroups`."""
    ids, values, weights = cells
    length = sent.shape[1]
    line = line_start(sent, width)
    is_weighted = np.uint64(len(weights) > 1)
    for start in range(first, last, _CELLS_AT_ONCE):
        begin = np.uint64(start)
        end = np.uint64(min(start + _CELLS_AT_ONCE, last))
        error = count = 0.0
        # The first vector of each part goes along with the numbers, so that low ranks need no further loop.
        gram = load(sums, row, 0, LANES)
        target = load(sums, row, line, LANES)
        for cell in range(begin, end):
            weight = weights[cell * is_weighted]
            error += weight * _error_at(anchor, values[cell], sent, ids, cell, n_others)
            count += weight
            scratch[0, cell - begin] = weight
            scratch[1, cell - begin] = weight * values[cell]
            gram += cell_product(sent, ids, cell, n_others, 0, LANES) * weight
            target += cell_product(sent, ids, cell, n_others, line, LANES) * (weight * values[cell])
        store(sums, row, 0, gram)
        store(sums, row, line, target)
        sums[row, length + ERROR] += error
        sums[row, length + N_CELLS] += count
        _add_part(line - LANES, (sums, row, sent, ids, begin, end, n_others, LANES, scratch[0]))
        _add_part(width - LANES, (sums, row, sent, ids, begin, end, n_others, line + LANES, scratch[1]))


def group_sums(
    width: int,
    groups: RowGroups,
    sent: np.ndarray,
    anchors: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the sums of each group's row. `width` is a line's. By default, a row's anchor is its lead mean."""
    if anchors is None:
        anchors = sent[groups.rows, LEAD_MEAN]
    sums = np.empty((len(groups.rows), sent.shape[1])) if out is None else out
    n_others = groups.ids.shape[1]
    if sent.shape[1] <= _LONGEST_SHORT_ROW and len(groups.values) >= _MANY_CELLS:
        _sum_short_rows(n_others, sent.shape[1] - LANES - width, width)(sums, sent, anchors, *groups[1:])
    else:
        _sum_rows(sums, sent, anchors, *groups[1:], width, new_scratch())
    return sums


@entry
def _sum_rows(
    sums: np.ndarray,
    sent: np.ndarray,
    anchors: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    width: int,
    scratch: np.ndarray,
) -> None:
    cells = ids, values, weights
    for at, anchor in enumerate(anchors):
        for column in range(0, sums.shape[1], LANES):
            store(sums, at, column, splat(0.0, LANES))
        add_cells(sums, at, anchor, sent, cells, starts[at], starts[at + 1], ids.shape[1], width, scratch)


@cache
def _sum_short_rows(n_others: int, triangle: int, width: int) -> Kernel:
    """Return `_sum_rows` for parts of these lengths. All of a row's sums stay in registers."""
    length = triangle + width + LANES

    @entry_for(n_others, triangle, width)
    def sum_short_rows(
        sums: np.ndarray,
        sent: np.ndarray,
        anchors: np.ndarray,
        starts: np.ndarray,
        ids: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        is_weighted = np.uint64(len(weights) > 1)
        for at in range(len(anchors)):
            gram = splat(0.0, triangle)
            target = splat(0.0, width)
            error = count = 0.0
            for cell in range(np.uint64(starts[at]), np.uint64(starts[at + 1])):
                keep_rolled()
                weight = weights[cell * is_weighted]
                gram += cell_product(sent, ids, cell, n_others, 0, triangle) * weight
                target += cell_product(sent, ids, cell, n_others, triangle, width) * (weight * values[cell])
                error += weight * _error_at(anchors[at], values[cell], sent, ids, cell, n_others)
                count += weight
            store(sums, at, 0, gram)
            store(sums, at, triangle, target)
            store(sums, at, length - LANES, splat(0.0, LANES))
            sums[at, length + ERROR] = error
            sums[at, length + N_CELLS] = count

    return sum_short_rows
