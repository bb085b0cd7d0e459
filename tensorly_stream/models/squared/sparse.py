"""A sparse tensor, packed once for the MTTKRP kernels."""

import copy
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream.models.algebra import contracted, khatri_rao
from tensorly_stream.models.packing import flat_index, largest_of, peak_of, renumber_modes
from tensorly_stream.models.squared.fibres import Fibres, best_leaf
from tensorly_stream.models.squared.memo import Memo
from tensorly_stream.models.squared.runs import Runs, by_largest_mode

# Dense arithmetic on a factor row is worth it if the row stands for this many entries.
_ENTRIES_PER_ROW = 64
# Rows of a factor that stay in a core's own cache.
_CACHED_ROWS = 4096


class SparseTensor:
    """Small neighbouring modes are stored as one, whose factor is the Khatri-Rao product of theirs.

    An entry then costs one row for the whole group, and one pass over the entries serves all modes of the group, as
    in a dimension tree. See `loop.Tensor` for the members.
    """

    def __init__(self, indices: Sequence[np.ndarray], values: np.ndarray, shape: Sequence[int]) -> None:
        if not values.all():
            kept = np.flatnonzero(values)
            indices = [index[kept] for index in indices]
            values = values[kept]
        used, local = renumber_modes(indices, shape)
        self.used = used
        sizes = [len(rows) for rows in used]
        leaf = best_leaf(local, sizes)
        self._groups = _grouped(sizes, len(values)) if leaf is None else [[mode] for mode in range(len(used))]
        self._shapes = [[sizes[mode] for mode in group] for group in self._groups]
        indices = [flat_index([local[m] for m in group], [sizes[m] for m in group]) for group in self._groups]
        del local
        sizes = list(map(math.prod, self._shapes))
        self._runs = (
            Runs(indices, values, sizes, by_largest_mode(sizes, len(values)))
            if leaf is None
            else Fibres(indices, values, sizes, leaf)
        )
        self.squared_norm = self._runs.squared_norm
        #: The MTTKRP of the group that was last asked for.
        self._memo = Memo()

    def reaches_into(self, block: Sequence[int]) -> bool:
        return self.has_entry_among([used < size for used, size in zip(self.used, block, strict=True)])

    def has_entry_among(self, chosen: Sequence[np.ndarray]) -> bool:
        """Tell whether some entry lies in a chosen slice of every mode, given a flag for each of `used`."""
        return all(flags.any() for flags in chosen) and self._runs.has_entry_among(
            [reduce(np.outer, [chosen[mode] for mode in group]).ravel() for group in self._groups]
        )

    def peak(self) -> float:
        return peak_of(self._runs.values)

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        entries = largest_of(self._runs.values)
        return self._cells(entries), self._runs.values[entries].astype(np.float64)

    def without(self, cells: np.ndarray) -> "SparseTensor":
        entries = largest_of(self._runs.values)
        is_gone = (self._cells(entries)[:, None] == cells).all(axis=2).any(axis=1)
        return self._with_runs(self._runs.without(entries[is_gone]))

    @property
    def n_entries(self) -> int:
        """The number of cells that are stored."""
        return len(self._runs.values)

    def in_float32(self, scale: float) -> "SparseTensor":
        """Return the tensor times `scale`, for factors of float32."""
        return self._with_runs(self._runs.in_float32(scale))

    def _with_runs(self, runs: Runs) -> "SparseTensor":
        other = copy.copy(self)
        other._runs = runs
        other.squared_norm = runs.squared_norm
        other._memo = Memo()
        return other

    def _cells(self, entries: np.ndarray) -> np.ndarray:
        cells = np.empty((len(entries), len(self.used)), np.intp)
        for group, shape, flat in zip(
            self._groups, self._shapes, self._runs.indices_of(entries), strict=True
        ):
            for mode, index in zip(group, np.unravel_index(flat, shape), strict=True):
                cells[:, mode] = self.used[mode][index]
        return cells

    def add_mttkrp(
        self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int, threaded: bool = True
    ) -> None:
        if len(self._groups) == len(factors):
            self._runs.add_mttkrp(out, factors, mode, threaded)
            return
        rows = [factor[: len(used)] for factor, used in zip(factors, self.used, strict=True)]
        own = next(group for group in self._groups if mode in group)
        if len(own) == 1:
            self._add_for_group(out, rows, own, threaded)
            return
        others = {other: part for other, part in enumerate(rows) if other not in own}
        if not self._memo.is_for(others):
            product = aligned_zeros((math.prod(len(rows[member]) for member in own), out.shape[1]), out.dtype)
            self._add_for_group(product, rows, own, threaded)
            is_worth_copies = sum(map(len, others.values())) * _ENTRIES_PER_ROW <= self.n_entries
            self._memo.keep(product, others if is_worth_copies else None)
        members = [rows[member] for member in own]
        out[: len(rows[mode])] += contracted(self._memo.product, members, own.index(mode))

    def _add_for_group(self, out: np.ndarray, rows: list[np.ndarray], own: list[int], threaded: bool) -> None:
        factors = [
            out if group is own else khatri_rao([rows[mode] for mode in group]) for group in self._groups
        ]
        self._runs.add_mttkrp(out, factors, self._groups.index(own), threaded)


def _grouped(sizes: Sequence[int], n_entries: int) -> list[list[int]]:
    """Join modes that ALS solves one after the other, smallest first, while the rows read at random stay cached."""
    groups = [[mode] for mode in range(len(sizes))]
    while len(groups) > 2:
        n_rows = [math.prod(sizes[mode] for mode in group) for group in groups]
        # Joining the last mode to the first comes last among equals, as entries in order would need sorting.
        pairs = [(n_rows[at - 1] * n_rows[at], at) for at in (*range(1, len(groups)), 0)]
        joined, second = min(pairs, key=lambda pair: pair[0])
        largest_other = max((n_rows[second:] + n_rows[:second])[1:-1])
        if not 0 < joined * _ENTRIES_PER_ROW <= n_entries or min(joined, largest_other) > _CACHED_ROWS:
            break
        groups[second - 1] += groups[second]
        del groups[second]
    return groups
