"""Entries sorted into runs, and their MTTKRP on several threads. `kernels` explains runs, heads and leaves."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tensorly_stream._compiled.lanes import HALF, aligned_zeros
from tensorly_stream._compiled.variants import strips
from tensorly_stream._core.threads import in_parallel, n_threads_for
from tensorly_stream.models.packing import (
    index_type,
    is_sorted,
    narrowed,
    sorted_cells,
    starts_of_runs,
)
from tensorly_stream.models.squared import kernels

# Entries per run from which a further head mode pays for the mispredicted branch that ends each run.
_SHORTEST_RUN = 16
# Adding a number that another core wrote takes as long as this many multiply-adds.
_COST_OF_ADDING = 10
# A thread gets its own copy of a mode's rows only for this many entries a row.
_ENTRIES_PER_COPIED_ROW = 16
# The rows of a factor of over this size are fetched this many entries early. For a smaller one that only costs time.
_FAR_BYTES = 2**22
_FAR_ROWS_AHEAD = 48
# Entries from which it pays to compile kernels that leave out the padding, or read narrow values.
_ENTRIES_FOR_VARIANTS = 2**18
_FLOAT32 = np.finfo(np.float32)

#: ``task(out, first, last)`` adds runs ``first:last`` to `out`.
RunTask = Callable[[np.ndarray, int, int], None]


class RunLayout(NamedTuple):
    """The modes in which a run's entries agree, and the others. A head costs once a run, and a leaf once an entry."""

    heads: list[int]
    leaves: list[int]


class Runs:
    """One copy of the entries serves every mode. Those of one cell add up.

    Attributes
    ----------
    indices : dict
        For each head mode an index per run, and for each leaf mode one per entry.
    starts : ndarray
        Run ``r`` has the entries ``starts[r]:starts[r + 1]``.
    """

    def __init__(
        self, indices: Sequence[np.ndarray], values: np.ndarray, sizes: Sequence[int], layout: RunLayout
    ) -> None:
        self.sizes = sizes
        self.heads, self.leaves = layout
        modes = self.heads + sorted(self.leaves)
        n_heads = len(self.heads)
        n_keys = n_heads if is_sorted(indices) else None
        columns, values = sorted_cells([indices[m] for m in modes], values, [sizes[m] for m in modes], n_keys)
        starts = np.flatnonzero(starts_of_runs(columns[:n_heads]))
        leaf_type = index_type(max(sizes[leaf] for leaf in self.leaves))
        self.indices = {
            mode: column[starts].astype(np.uint32) if at < n_heads else column.astype(leaf_type, copy=False)
            for at, (mode, column) in enumerate(zip(modes, columns, strict=True))
        }
        self.starts = np.append(starts, len(values)).astype(np.uint64)
        self.squared_norm = _squared_norm(values)
        self.values = narrowed(values) if len(values) >= _ENTRIES_FOR_VARIANTS else values
        #: The mode of whose rows each thread has its own, if there is one.
        self._root: int | None = self.heads[0]
        self._blank = np.empty(0)
        self._cuts: dict[int, list[int]] = {}

    def has_entry_among(self, chosen: Sequence[np.ndarray]) -> bool:
        """Tell whether some entry lies in a chosen slice of every mode, given a flag for each slice."""
        runs = np.logical_and.reduce([chosen[head][self.indices[head]] for head in self.heads])
        entries = np.repeat(runs, np.diff(self.starts).astype(np.intp))
        for leaf in self.leaves:
            entries &= chosen[leaf][self.indices[leaf]]
        return bool(self.values[entries].any())

    def indices_of(self, entries: np.ndarray) -> list[np.ndarray]:
        """Return, for each mode, the indices of the entries at these positions of `values`."""
        runs = np.searchsorted(self.starts, entries.astype(np.uint64), "right") - 1
        return [self.indices[m][runs if m in self.heads else entries] for m in range(len(self.sizes))]

    def without(self, entries: np.ndarray) -> Self:
        """Return a copy in which these positions of `values` are zero."""
        values = self.values.copy()
        values[entries] = 0.0
        return self._with_values(values, _squared_norm(values))

    def in_float32(self, scale: float) -> Self:
        """Return a copy for factors of float32, with the values times `scale`, a power of 2."""
        values = np.empty(len(self.values), np.float32)
        is_narrow = self.values.dtype == np.float32 and float(_FLOAT32.tiny) < scale < float(_FLOAT32.max)
        np.multiply(self.values, np.float32(scale) if is_narrow else np.float64(scale), out=values)
        return self._with_values(values, self.squared_norm * scale**2)

    def _with_values(self, values: np.ndarray, squared_norm: float) -> Self:
        other = copy.copy(self)
        other.values = values
        other.squared_norm = squared_norm
        return other

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int, threaded: bool) -> None:
        """See `loop.Tensor.add_mttkrp`."""
        heads, head_factors = self._arguments(self.heads, factors, mode)
        leaves, leaf_factors = self._arguments(self.leaves, factors, mode)
        is_head = mode in self.heads
        kernel = kernels.gather if is_head else kernels.scatter
        large = [leaf for leaf, rows in enumerate(leaf_factors) if rows.nbytes > _FAR_BYTES]
        ahead = _FAR_ROWS_AHEAD if large else 0
        far = large or [0]
        far_indices = tuple(leaves[leaf] for leaf in far)
        n_columns = out.shape[1]
        if len(self.values) >= _ENTRIES_FOR_VARIANTS and out.dtype == np.float64:
            read = leaf_factors if is_head else head_factors + leaf_factors[1:]
            if not min(read, key=len)[:, -HALF:].any():
                n_columns -= HALF
        arguments = self.starts, self.values, heads, head_factors, leaves, leaf_factors, far_indices

        def task(own: np.ndarray, first: int, last: int) -> None:
            far_factors = tuple(leaf_factors[leaf] if is_head or leaf else own for leaf in far)
            for column, width in strips(n_columns):
                kernel(width, ahead)(own, column, first, last, *arguments, far_factors)

        self._run(task, out, mode, len(self.values), threaded)

    def _arguments(
        self, modes: list[int], factors: Sequence[np.ndarray], first: int
    ) -> tuple[kernels.ByMode, kernels.ByMode]:
        """Return the indices and the factors of `modes`, as kernels take them: mode `first` leads."""
        modes = sorted(modes, key=first.__ne__)
        return tuple([self.indices[mode] for mode in modes]), tuple([factors[mode] for mode in modes])

    def _run(self, task: RunTask, out: np.ndarray, mode: int, n_terms: int, threaded: bool) -> None:
        """Run `task` on all runs; if `threaded`, with as many threads as `n_terms` products of rows keep busy."""
        n_rows = self.sizes[mode]
        n_threads = self._n_threads(n_terms, out) if threaded else 1
        if mode != self._root:
            n_threads = min(n_threads, n_terms // (_ENTRIES_PER_COPIED_ROW * n_rows))
        if n_threads <= 1:
            task(out, 0, len(self.starts) - 1)
            return
        copies = [] if mode == self._root else self._blanks(n_threads - 1, out[:n_rows])
        outs = [out, *copies] if copies else [out] * n_threads
        cuts = self._cuts_for(n_threads)
        in_parallel(lambda thread: task(outs[thread], cuts[thread], cuts[thread + 1]), range(n_threads))
        if copies:
            n_parts = n_threads_for(_COST_OF_ADDING * copies[0].size * len(copies))
            ends = [n_rows * part // n_parts for part in range(n_parts + 1)]
            in_parallel(partial(_drain, out, copies), list(map(slice, ends, ends[1:])))

    def _n_threads(self, n_terms: int, out: np.ndarray) -> int:
        return n_threads_for(n_terms * out.shape[1])

    def _blanks(self, count: int, like: np.ndarray) -> list[np.ndarray]:
        """Return matrices of zeros, which the caller must leave so. Fresh memory would cost a page fault per page."""
        if len(self._blank) < count * like.size or self._blank.dtype != like.dtype:
            self._blank = aligned_zeros(count * like.size, like.dtype)
        return list(self._blank[: count * like.size].reshape(count, *like.shape))

    def _cuts_for(self, n_parts: int) -> list[int]:
        if n_parts not in self._cuts:
            self._cuts[n_parts] = [*self._first_runs(n_parts).tolist(), len(self.starts) - 1]
        return self._cuts[n_parts]

    def _first_runs(self, n_parts: int) -> np.ndarray:
        """Return where to cut the runs into parts of like size that share no row of the first head mode."""
        root = self.indices[self.heads[0]]
        entries = np.arange(n_parts, dtype=np.uint64) * np.uint64(len(self.values) // n_parts)
        return np.searchsorted(root, root[np.searchsorted(self.starts, entries, "right") - 1])


def by_largest_mode(sizes: Sequence[int], n_entries: int) -> RunLayout:
    """Return the layout in which the largest factor is read in order, and only the smaller ones at random."""
    largest, *leaves = sorted(range(len(sizes)), key=lambda mode: -sizes[mode])
    heads = [largest]
    n_runs = sizes[largest]
    while len(leaves) > 1:
        smallest = min(leaves, key=sizes.__getitem__)
        n_runs *= sizes[smallest]
        if not 0 < n_runs * _SHORTEST_RUN <= n_entries:
            break
        heads.append(smallest)
        leaves.remove(smallest)
    return RunLayout(heads, leaves)


def _drain(out: np.ndarray, copies: Sequence[np.ndarray], rows: slice) -> None:
    for part in copies:
        out[rows] += part[rows]
        part[rows] = 0.0


def _squared_norm(values: np.ndarray) -> float:
    return float(np.einsum("i,i", values, values, dtype=np.float64))
