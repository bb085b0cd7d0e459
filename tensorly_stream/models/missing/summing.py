"""The sums of each mode's rows in a sweep over fixed cells, by way of fibres where those are long.

What rows send is closed under products, so a fibre sends the product of what its head rows do, and a cell of the leaf
mode reads one row only. In turn, a fibre has sums over its cells as a row has, and those serve all head modes::

    G = sum(G_fibre * sent triangle)        b = sum(b_fibre * sent line)        over a row's fibres

Here `sent` is the product over the fibre's other heads. A sweep then passes over the cells twice, whatever the order.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, aligned_empty, load, store
from tensorly_stream._core.threads import Result
from tensorly_stream.models.cells import Cells, PackedCells
from tensorly_stream.models.groups import GroupedFibres, RowGroups, over_groups
from tensorly_stream.models.missing.posterior import Posterior
from tensorly_stream.models.missing.sums import (
    ERROR,
    LEAD_MEAN,
    LEAD_VARIANCE,
    LEVEL,
    N_CELLS,
    diagonal_at,
    group_sums,
    lead_product,
    line_start,
)
from tensorly_stream.models.products import cell_product

# Fibres are used only if their rows take at most this many bytes for each cell.
_MOST_BYTES_PER_CELL = 256


class Summing:
    """Makes sums for one `posterior`. After a change to what rows send, outside their own turn, call `forget`."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior
        self._task = partial(group_sums, posterior.means.shape[1])
        #: A row for each fibre: what it sends or, if `_summed` is those fibres, its sums at the `_anchors`.
        self._by_fibre = np.empty((0, 0))
        self._anchors = np.empty(0)
        self._summed: GroupedFibres | None = None

    def forget(self) -> None:
        """Take no sums of fibres for known."""
        self._summed = None

    def by_row(self, cells: Cells, mode: int, consume: Callable[[int, np.ndarray], Result]) -> list[Result]:
        """Return ``consume(first, sums)`` for ranges of a mode's rows, in order. Threads may call it."""
        sent = self._posterior.sent
        fibres = cells.fibres if isinstance(cells, PackedCells) else None
        if fibres is None or len(fibres.heads) * sent[0].nbytes > _MOST_BYTES_PER_CELL * len(
            fibres.by_leaf.values
        ):
            return cells.by_row(self._task, sent, mode, consume)
        if len(self._by_fibre) != len(fibres.heads):
            self._by_fibre = aligned_empty((len(fibres.heads), sent.shape[1]))
            self._anchors = np.empty(len(fibres.heads))
        if mode == fibres.leaf:
            self.forget()
            _multiply_heads(self._by_fibre, fibres.heads, sent)
            return over_groups(fibres.by_leaf, self._leaf_sums, sent, consume, threaded=True)
        if self._summed is not fibres:
            _multiply_means(self._anchors, fibres.heads, sent)
            over_groups(fibres.by_fibre, self._sum_fibres, sent, lambda first, sums: None, threaded=True)
            self._summed = fibres
        return over_groups(fibres.by_head[mode], self._head_sums, sent, consume, threaded=True)

    def _leaf_sums(self, groups: RowGroups, sent: np.ndarray) -> np.ndarray:
        return self._task(groups, self._by_fibre, sent[groups.rows, LEAD_MEAN])

    def _sum_fibres(self, groups: RowGroups, sent: np.ndarray) -> np.ndarray:
        own = slice(groups.rows[0], groups.rows[-1] + 1)
        return self._task(groups, sent, self._anchors[own], self._by_fibre[own])

    def _head_sums(self, groups: RowGroups, sent: np.ndarray) -> np.ndarray:
        posterior = self._posterior
        sums = np.zeros((len(groups.rows), sent.shape[1]))
        arguments = groups.rows, groups.starts, groups.ids, self._by_fibre, self._anchors, sent
        _add_fibres(sums, *arguments, posterior.means.shape[1], posterior.lead)
        return sums


@entry
def _multiply_heads(out: np.ndarray, heads: np.ndarray, sent: np.ndarray) -> None:
    """Write what each fibre sends."""
    length = sent.shape[1]
    n_heads = heads.shape[1]
    for fibre in range(np.uint64(len(heads))):
        for column in range(0, length - LANES, LANES):
            store(out, fibre, column, cell_product(sent, heads, fibre, n_heads, column, LANES))
        level, mean, variance = lead_product(sent, heads, fibre, n_heads)
        out[fibre, length + LEVEL] = level
        out[fibre, length + LEAD_MEAN] = mean
        out[fibre, length + LEAD_VARIANCE] = variance


@entry
def _multiply_means(out: np.ndarray, heads: np.ndarray, sent: np.ndarray) -> None:
    """Write each fibre's mean in the lead lane."""
    for fibre in range(np.uint64(len(heads))):
        out[fibre] = lead_product(sent, heads, fibre, heads.shape[1])[1]


@entry
def _add_fibres(
    sums: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    fibre_sums: np.ndarray,
    fibre_anchors: np.ndarray,
    sent: np.ndarray,
    width: int,
    lead: int,
) -> None:
    """Add to each of `rows` the sums of its fibres. `width` is a line's.

    A fibre's error is at its own anchor. Heads have moved since, and the error is quadratic in the anchor.
    """
    length = sent.shape[1]
    n_others = ids.shape[1] - 1
    lead_square = diagonal_at(lead)
    lead_target = line_start(sent, width) + lead
    for at in range(len(rows)):
        anchor = sent[rows[at], length + LEAD_MEAN]
        error = count = 0.0
        for member in range(np.uint64(starts[at]), np.uint64(starts[at + 1])):
            fibre = ids[member, n_others]
            for column in range(0, length - LANES, LANES):
                term = load(fibre_sums, fibre, column, LANES) * cell_product(
                    sent, ids, member, n_others, column, LANES
                )
                store(sums, at, column, load(sums, at, column, LANES) + term)
            level, mean, variance = lead_product(sent, ids, member, n_others)
            square = fibre_sums[fibre, lead_square]
            step = anchor * mean - fibre_anchors[fibre]
            slope = fibre_sums[fibre, lead_target] - fibre_anchors[fibre] * square
            moved = fibre_sums[fibre, length + ERROR] + step * (step * square - 2 * slope)
            error += level * (max(moved, 0.0) + anchor**2 * variance * square)
            count += fibre_sums[fibre, length + N_CELLS]
        sums[at, length + ERROR] = error
        sums[at, length + N_CELLS] = count
