"""Cells in the order of the rows that they add to, so that each row's sums are made in one go, on any thread."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import entry
from tensorly_stream._core.threads import Result, in_parallel, n_threads_for
from tensorly_stream.models.packing import flat_index, renumber

#: The weights of cells that all count fully.
UNWEIGHTED = np.ones(1)
#: Cells between two chances for Ctrl-C.
MOST_CELLS_AT_ONCE = 2**20
# Numbers in a block of sums that stays in a core's own cache until it is solved.
_CACHED_SUMS = 2**17
# Solving a row costs about as much as adding this many cells to it.
_CELLS_PER_ROW = 64
# Cells per fibre from which fibres save more than they cost.
_SHORTEST_FIBRE = 6


class RowGroups(NamedTuple):
    """Cells in the order of one mode's rows. Those of the row with id ``rows[i]`` are ``starts[i]:starts[i + 1]``."""

    rows: np.ndarray
    starts: np.ndarray
    #: Each cell's ids in the other modes.
    ids: np.ndarray
    values: np.ndarray
    #: One for each cell, or one for all.
    weights: np.ndarray


class GroupedFibres(NamedTuple):
    """Cells that agree in all modes but the `leaf` form a fibre. Those other modes are the heads."""

    leaf: int
    #: Each fibre's ids in the head modes.
    heads: np.ndarray
    #: The cells of each fibre, with their ids in the leaf mode; and those of each leaf row, with their fibres.
    by_fibre: RowGroups
    by_leaf: RowGroups
    #: For each head mode, the fibres of each row: their ids in the other head modes, and last their own number.
    by_head: dict[int, RowGroups]


#: ``task(groups, rows)`` returns a row of sums for each group.
GroupTask = Callable[[RowGroups, np.ndarray], np.ndarray]


def grouped(ids: np.ndarray, values: np.ndarray, weights: np.ndarray, column: int, span: slice) -> RowGroups:
    """Group cells by one column of their `ids`, whose numbers lie in `span`."""
    groups = RowGroups(
        rows=np.arange(span.start, span.stop),
        starts=np.zeros(span.stop - span.start + 1, np.int64),
        ids=np.empty((len(ids), ids.shape[1] - 1), np.uint32),
        values=np.empty(len(ids)),
        weights=weights.copy(),
    )
    _group(*groups[1:], span.start, ids, values, weights, column)
    return groups


def grouped_fibres(
    ids: np.ndarray, values: np.ndarray, weights: np.ndarray, spans: Sequence[slice]
) -> GroupedFibres | None:
    """Return the fibres along the largest mode, or None if they are short.

    The cells must be in the order of that mode's rows. `spans` has each mode's range of ids.
    """
    sizes = [span.stop - span.start for span in spans]
    leaf = int(np.argmax(sizes))
    modes = [mode for mode in range(len(sizes)) if mode != leaf]
    shape = [sizes[mode] for mode in modes]
    if len(modes) < 2 or not 0 < math.prod(shape) <= len(ids):
        return None
    flat = flat_index([ids[:, mode] - np.uint32(spans[mode].start) for mode in modes], shape)
    places, numbers = renumber(flat, math.prod(shape))
    n_fibres = len(places)
    if n_fibres * _SHORTEST_FIBRE > len(ids):
        return None
    pairs = np.empty((len(ids), 2), np.uint32)
    pairs[:, 0] = ids[:, leaf]
    pairs[:, 1] = numbers
    leaf_rows = np.arange(spans[leaf].start, spans[leaf].stop)
    leaf_starts = np.append(pairs[:, 0].searchsorted(leaf_rows.astype(np.uint32)), len(ids))
    columns = [
        index + spans[mode].start for mode, index in zip(modes, np.unravel_index(places, shape), strict=True)
    ]
    fibres = np.stack([*columns, np.arange(n_fibres)], axis=1).astype(np.uint32)
    return GroupedFibres(
        leaf=leaf,
        heads=np.ascontiguousarray(fibres[:, :-1]),
        by_fibre=grouped(pairs, values, weights, 1, slice(0, n_fibres)),
        by_leaf=RowGroups(leaf_rows, leaf_starts, numbers.astype(np.uint32)[:, None], values, weights),
        by_head={
            mode: grouped(fibres, np.zeros(n_fibres), UNWEIGHTED, column, spans[mode])
            for column, mode in enumerate(modes)
        },
    )


def over_groups(
    groups: RowGroups,
    task: GroupTask,
    rows: np.ndarray,
    consume: Callable[[int, np.ndarray], Result],
    threaded: bool,
) -> list[Result]:
    """Return ``consume(first, sums)`` for blocks of the groups, in order. Threads share the blocks."""
    starts = groups.starts
    n_cells = len(groups.values)
    row_size = rows.shape[1]
    n_threads = n_threads_for((n_cells + len(starts) * _CELLS_PER_ROW) * row_size) if threaded else 1
    most = max(len(starts) * row_size // _CACHED_SUMS, n_cells // MOST_CELLS_AT_ONCE)
    n_parts = n_threads * (1 + most // n_threads)
    if n_parts == 1:
        return [consume(0, task(groups, rows))]
    costs = starts + np.arange(len(starts)) * _CELLS_PER_ROW
    cuts = sorted(set(np.searchsorted(costs, np.arange(n_parts + 1) * costs[-1] // n_parts).tolist()))
    results: dict[int, Result] = {}
    blocks = iter(list(pairwise(cuts)))

    def work(_: int) -> None:
        try:
            for first, last in blocks:
                block = groups._replace(rows=groups.rows[first:last], starts=starts[first : last + 1])
                results[first] = consume(first, task(block, rows))
        finally:  # After Ctrl-C, leave nothing for the other threads.
            list(blocks)

    in_parallel(work, range(n_threads))
    return [results[first] for first in cuts[:-1]]


@entry
def _group(
    starts: np.ndarray,
    out_ids: np.ndarray,
    out_values: np.ndarray,
    out_weights: np.ndarray,
    first_id: int,
    ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    mode: int,
) -> None:
    """Sort cells by counting. Each row's are filled in from its end, which leaves `starts` at their beginning."""
    for number in range(np.uint64(len(values))):
        starts[np.uint64(ids[number, mode] - first_id)] += 1
    for row in range(1, len(starts)):
        starts[row] += starts[row - 1]
    for behind in range(np.uint64(len(values))):
        cell = np.uint64(len(values) - 1) - behind
        own = np.uint64(ids[cell, mode] - first_id)
        starts[own] -= 1
        at = np.uint64(starts[own])
        out_values[at] = values[cell]
        if len(weights) > 1:
            out_weights[at] = weights[cell]
        for other in range(out_ids.shape[1]):
            keep_rolled()
            out_ids[at, other] = ids[cell, np.uint64(other + (other >= mode))]
