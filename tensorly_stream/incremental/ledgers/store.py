"""The latest entries of a growing Poisson or missing-cells model, kept so that they can be fitted again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tensorly_stream._core.archive import require, take_array
from tensorly_stream.models.cells import PackedCells

# An entry is dropped once forgetting has left less than this share of it.
_LEAST_LEFT = 1e-3


class Chunk(NamedTuple):
    """Entries, the oldest first."""

    #: A row of indices for each.
    indices: np.ndarray
    values: np.ndarray
    #: The model's age when each came. Forgetting has left ``exp(its age - the model's)`` of it.
    ages: np.ndarray

    def part(self, chosen: slice) -> "Chunk":
        """Return a copy of some entries."""
        return Chunk(*(array[chosen].copy() for array in self))


class EntryStore(NamedTuple):
    """Chunks, the oldest first. Adding one copies none of the others."""

    chunks: tuple[Chunk, ...]
    n_entries: int

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        """Return the store that holds one chunk."""
        return cls((chunk,), len(chunk.values))

    @classmethod
    def empty(cls, order: int) -> Self:
        """Return a store without entries."""
        return cls.of(Chunk(np.zeros((0, order), np.uint32), np.zeros(0), np.zeros(0)))

    def plus(self, cells: PackedCells, age: float) -> "EntryStore":
        """Return this store with new cells."""
        indices = np.concatenate(cells.used).astype(np.uint32)[cells.ids]
        chunk = Chunk(indices, cells.values.copy(), np.full(len(indices), age))
        return EntryStore((*self.chunks, chunk), self.n_entries + len(indices))

    def whole(self) -> Chunk:
        """Return all entries as one chunk."""
        return Chunk(*map(np.concatenate, zip(*self.chunks, strict=True)))

    def without_faded(self, age: float) -> "EntryStore":
        """Return the entries that still count at a model's `age`."""
        whole = self.whole()
        n_faded = int(np.searchsorted(whole.ages, age + math.log(_LEAST_LEFT)))
        return EntryStore.of(whole.part(slice(n_faded, None)) if n_faded else whole)

    def split(self, n_latest: int) -> tuple["EntryStore", "EntryStore"]:
        """Return the entries before the `n_latest`, and those."""
        whole = self.whole()
        cut = max(self.n_entries - n_latest, 0)
        return EntryStore.of(whole.part(slice(cut))), EntryStore.of(whole.part(slice(cut, None)))

    def cells(self, shape: Sequence[int], average: bool, age: float) -> PackedCells:
        """Return the entries as cells, as forgetting has left them at a model's `age`."""
        indices, values, ages = self.whole()
        weights = np.exp(ages - age) if ages[0] < age else None
        return PackedCells(list(indices.T), values, shape, average, weights)

    def export(self) -> dict[str, np.ndarray]:
        """Return what to save."""
        return {f"entry_{name}": array for name, array in self.whole()._asdict().items()}

    @classmethod
    def restore(
        cls, arrays: Mapping[str, np.ndarray], shape: Sequence[int], least: float | None, age: float
    ) -> Self:
        """Rebuild an exported store, trusting none of it. No value may be below `least`."""
        sizes: Any = shape
        indices = take_array(arrays, "entry_indices", np.uint32, (None, len(shape)), 0, sizes)
        values = take_array(arrays, "entry_values", np.float64, (len(indices),), least)
        ages = take_array(arrays, "entry_ages", np.float64, (len(indices),), 0, np.nextafter(age, np.inf))
        require((np.diff(ages) >= 0).all(), "the entries are not in the order of their ages")
        return cls.of(Chunk(indices, values, ages))
