"""Entries sorted into fibres: runs that agree in all modes but one, such as all the days of one route.

With the leaf's factor ``C``, a fibre ``(i, j)`` has the sum ``y = sum(x[i, j, k] * C[k] for k)``. The MTTKRPs of the
other modes are then ``out[i] += y * B[j]`` and ``out[j] += y * A[i]``, which cost by the fibre and not by the entry. So
a sweep passes over the entries only twice, and reads one row for each.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import aligned_empty
from tensorly_stream._compiled.variants import strips
from tensorly_stream._core.threads import n_threads_for
from tensorly_stream.models.squared import kernels
from tensorly_stream.models.squared.memo import Memo
from tensorly_stream.models.squared.runs import RunLayout, Runs

# A fibre costs about as much as this many entries, so shorter ones save nothing.
_COST_OF_FIBRE = 3
# The sums of more fibres than this no longer stay in the cache, and each then costs this many entries.
_CACHED_FIBRES = 2**18
_COST_OF_FAR_FIBRE = 12
# With fewer entries, no layout matters beside the solves.
_LEAST_ENTRIES = 2**14
# Fibres are counted among a share of them that holds about this many entries.
_SAMPLED_ENTRIES = 2**13
# Fibres from this length on need not be in order.
_LONG_FIBRE = 64
# The sums are kept only if they take at most this many bytes for each entry.
_MOST_BYTES_PER_ENTRY = 96
# Comparing a leaf's row with its copy costs as much as this many entries.
_COST_OF_COMPARING = 16
# The bytes of rows that these kernels read in the time of one multiply-add of the general ones.
_BYTES_PER_WORK = 12


class Fibres(Runs):
    """Fibres lie in order of their length, so that the processor foresees where each one ends."""

    def __init__(
        self, indices: Sequence[np.ndarray], values: np.ndarray, sizes: Sequence[int], leaf: int
    ) -> None:
        heads = [mode for mode in range(len(sizes)) if mode != leaf]
        super().__init__(indices, values, sizes, RunLayout(heads, [leaf]))
        lengths = np.diff(self.starts)
        order = np.argsort(np.minimum(lengths, _LONG_FIBRE).astype(np.uint8), kind="stable")
        sources = self.starts[order]
        self.starts[1:] = np.cumsum(lengths[order])
        for head in heads:
            self.indices[head] = self.indices[head][order]
        values = np.empty_like(self.values)
        leaves = np.empty_like(self.indices[leaf])
        _move_fibres(values, leaves, self.starts, self.values, self.indices[leaf], sources)
        self.values = values
        self.indices[leaf] = leaves
        self._root = None
        self._sums = Memo()

    def _with_values(self, values: np.ndarray, squared_norm: float) -> Self:
        other = super()._with_values(values, squared_norm)
        other._sums = Memo()
        return other

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int, threaded: bool) -> None:
        (leaf,) = self.leaves
        n_entries = len(self.values)
        shape = len(self.starts) - 1, out.shape[1]
        if mode == leaf or math.prod(shape) * out.itemsize > _MOST_BYTES_PER_ENTRY * n_entries:
            super().add_mttkrp(out, factors, mode, threaded)
            return
        applied = {leaf: factors[leaf][: self.sizes[leaf]]}
        are_known = self._sums.is_for(applied)
        sums = self._sums.product
        if not are_known:
            if sums.shape != shape or sums.dtype != out.dtype:
                sums = aligned_empty(shape, out.dtype)
            self._sums.keep(sums, None)  # Ctrl-C may leave them half done.
        heads, head_factors = self._arguments(self.heads, factors, mode)
        entries = self.starts, self.values, self.indices[leaf], factors[leaf]

        def task(own: np.ndarray, first: int, last: int) -> None:
            for column, width in strips(shape[1]):
                if not are_known:
                    kernels.sum_fibres(width)(sums, column, first, last, *entries)
                kernels.spread_sums(width)(own, column, first, last, sums, heads, head_factors)

        self._run(task, out, mode, _COST_OF_FIBRE * len(sums) if are_known else n_entries, threaded)
        if not are_known and _is_worth_a_memo(self.sizes[leaf], n_entries):
            self._sums.keep(sums, applied)

    def _n_threads(self, n_terms: int, out: np.ndarray) -> int:
        return n_threads_for(n_terms * out.shape[1] * out.itemsize / _BYTES_PER_WORK)

    def _first_runs(self, n_parts: int) -> np.ndarray:
        costs = self.starts.view(np.int64) + _COST_OF_FIBRE * np.arange(len(self.starts))
        return np.searchsorted(costs, np.arange(n_parts) * (costs[-1] // n_parts))


def best_leaf(indices: Sequence[np.ndarray], sizes: Sequence[int]) -> int | None:
    """Return the mode along which fibres cost least, or None if fibres are not worth it.

    A hash of a fibre's indices decides whether it is counted, so that a fibre is in the sample wholly or not at all.
    """
    n_entries = len(indices[0])
    if len(indices) < 3 or n_entries < _LEAST_ENTRIES:
        return None
    # Sums of odd multiples: in 16 bits to choose the sample, which is quick, and in 64 to tell its fibres apart.
    multipliers = np.random.default_rng(0).integers(2**63, size=len(indices), dtype=np.uint64) | np.uint64(1)
    hashes = [
        index.astype(np.uint16, copy=False) * multiplier
        for index, multiplier in zip(indices, multipliers.astype(np.uint16), strict=True)
    ]
    total = sum(hashes[1:], hashes[0])
    bound = math.ceil(2**16 * _SAMPLED_ENTRIES / n_entries)
    costs = {}
    for leaf, own in enumerate(hashes):
        sample = np.flatnonzero(total - own < bound)
        keys = sum(index[sample] * multipliers[mode] for mode, index in enumerate(indices) if mode != leaf)
        n_fibres = np.count_nonzero(np.diff(np.sort(keys))) * 2**16 / bound
        cost = n_fibres * (_COST_OF_FIBRE if n_fibres <= _CACHED_FIBRES else _COST_OF_FAR_FIBRE)
        if cost <= n_entries:
            costs[leaf] = cost + (0 if _is_worth_a_memo(sizes[leaf], n_entries) else n_entries)
    return min(costs, key=costs.__getitem__, default=None)


def _is_worth_a_memo(n_leaf_rows: int, n_entries: int) -> bool:
    """Tell whether it is quicker to compare the leaf's factor with a copy than to sum the fibres again."""
    return n_leaf_rows * _COST_OF_COMPARING <= n_entries


@entry
def _move_fibres(
    new_values: np.ndarray,
    new_leaves: np.ndarray,
    new_starts: np.ndarray,
    values: np.ndarray,
    leaves: np.ndarray,
    sources: np.ndarray,
) -> None:
    """Fill each fibre's new place with the entries from its position in `sources` on."""
    for fibre in range(len(sources)):
        source = sources[fibre]
        for at in range(new_starts[fibre], new_starts[fibre + 1]):
            keep_rolled()
            new_values[at] = values[source]
            new_leaves[at] = leaves[source]
            source += np.uint64(1)
