"""A factor matrix whose update costs no more than the rows that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, flush, load, padded, store
from tensorly_stream._core.archive import require, take_array
from tensorly_stream._numerics.products import add_product
from tensorly_stream._numerics.scans import row_products
from tensorly_stream._numerics.tolerances import NEGLIGIBLE
from tensorly_stream.incremental.rows import with_room, zero_rows
from tensorly_stream.models.algebra import pad


@dataclass(frozen=True)
class Factor:
    """Row ``i`` is ``stored[i] @ transforms[generation[i]]``.

    An update sets some rows and multiplies all others by one matrix. That only changes `transforms`, and
    the rows that are set form a new generation. Generations of like size merge, like the digits of a
    counter in base 4, so there are few of them and a row is rewritten only a logarithmic number of times.
    Generation 0 holds the rows that were never set, which are zero.

    `stored` and `generation` have room to grow, and are shared with the factor that follows this one.
    """

    size: int
    gram: np.ndarray
    stored: np.ndarray
    generation: np.ndarray
    transforms: np.ndarray
    #: For each generation, how many rows it began with, and a list that includes those it still has.
    counts: list[int]
    members: list[np.ndarray]

    @classmethod
    def empty(cls, width: int) -> Self:
        """Return a factor without rows."""
        zeros = np.zeros((width, width))
        return cls(
            0, zeros, aligned_zeros((0, width)), np.zeros(0, np.uint8), zeros[None], [0], [np.arange(0)]
        )

    @classmethod
    def of_rows(cls, rows: np.ndarray, values: np.ndarray, scale: np.ndarray, gram: np.ndarray) -> Self:
        """Return the factor ``values * scale``, whose `rows` are all of its indices in any order."""
        size, width = values.shape
        stored = zero_rows(size, width)
        generation = np.empty(size, np.uint8)
        _put(stored, generation, rows, values, scale[None])
        return cls(size, gram, stored, generation, _first_transforms(width), [0, size], [rows[:0], rows])

    def take(self, rows: np.ndarray, mix: np.ndarray | None = None) -> np.ndarray:
        """Return some rows, times `mix` if given. Rows past the end are zero."""
        transforms = self.transforms if mix is None else self.transforms @ mix
        out = zero_rows(len(rows), transforms.shape[2])
        _take(out, self.stored, self.generation, self.size, rows, transforms)
        return out

    def products(self, vector: np.ndarray) -> np.ndarray:
        """Return the factor times a vector."""
        rows = np.arange(self.size, dtype=np.uint32)
        return row_products(self.stored, rows, self.transforms @ vector, choice=self.generation[: self.size])

    def changed(
        self,
        size: int,
        rows: np.ndarray,
        values: np.ndarray,
        mix: np.ndarray,
        scale: np.ndarray,
        gram: np.ndarray,
    ) -> "Change":
        """Plan to set `rows` to `values`, multiply the others by `mix`, and then scale all columns."""
        if len(rows) == size:
            return Change(self.of_rows(rows, values, scale, gram), [])
        writes = [(rows, values)]
        kept = self._n_kept(len(rows))
        if kept < len(self.counts):
            merged = np.concatenate([self._still_in(number) for number in range(kept, len(self.counts))])
            merged = np.sort(merged[~np.isin(merged, rows, assume_unique=True)])
            writes.append((merged, self.take(merged, mix)))
        transforms = np.concatenate([self.transforms[:kept] @ (mix * scale), np.diag(scale)[None]])
        transforms[np.abs(transforms) < NEGLIGIBLE] = 0.0
        members = [*self.members[:kept], np.concatenate([written for written, _ in writes])]
        counts = [*self.counts[:kept], len(members[-1])]
        return Change(Factor(size, gram, *self._with_room(size), transforms, counts, members), writes)

    def grown(self, size: int) -> "Change":
        """Plan to add rows of zeros."""
        return Change(
            Factor(size, self.gram, *self._with_room(size), self.transforms, self.counts, self.members), []
        )

    def copy(self) -> Self:
        """Return a factor that shares no rows with this one."""
        return replace(self, stored=pad(self.stored), generation=self.generation.copy())

    def widened(self, width: int) -> Self:
        """Return a `copy` with further columns of zeros."""
        margin = 0, width - len(self.gram)
        return replace(
            self,
            gram=np.pad(self.gram, margin),
            stored=pad(self.stored, width),
            generation=self.generation.copy(),
            transforms=np.pad(self.transforms, [(0, 0), margin, margin]),
        )

    def export(self, rank: int) -> dict[str, np.ndarray]:
        """Return the arrays to save, without their padding."""
        return {
            "gram": self.gram[:rank, :rank],
            "stored": self.stored[: self.size, :rank],
            "generation": self.generation[: self.size],
            "transforms": self.transforms[:, :rank, :rank],
            "counts": np.array(self.counts, np.int64),
        }

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], prefix: str, rank: int) -> Self:
        """Rebuild a factor from the exported arrays whose names begin with `prefix`."""
        counts = take_array(arrays, prefix + "counts", np.int64, (None,), 0).tolist()
        require(1 <= len(counts) <= 255, f"a factor has {len(counts)} generations")
        generation = take_array(arrays, prefix + "generation", np.uint8, (None,), 0, len(counts))
        stored = take_array(arrays, prefix + "stored", np.float64, (len(generation), rank))
        transforms = take_array(arrays, prefix + "transforms", np.float64, (len(counts), rank, rank))
        gram = take_array(arrays, prefix + "gram", np.float64, (rank, rank), -2, 2)
        margin = (0, padded(rank) - rank)
        members = [np.arange(0), *(np.flatnonzero(generation == number) for number in range(1, len(counts)))]
        transforms = np.pad(transforms, [(0, 0), margin, margin])
        return cls(
            len(generation), np.pad(gram, margin), pad(stored), generation, transforms, counts, members
        )

    def _n_kept(self, count: int) -> int:
        """Return how many generations stay apart when one of `count` rows joins them."""
        levels = [size.bit_length() // 2 for size in self.counts[1:]]
        kept = len(levels)
        while kept and (level := count.bit_length() // 2) >= levels[kept - 1]:
            if level == levels[kept - 1] and levels[max(kept - 3, 0) : kept].count(level) < 3:
                break
            stay = kept - (3 if level == levels[kept - 1] else 1)
            count += sum(self.counts[stay + 1 : kept + 1])
            kept = stay
        return kept + 1

    def _still_in(self, number: int) -> np.ndarray:
        members = self.members[number]
        return members[self.generation[members] == number]

    def _with_room(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        return with_room(self.stored, size), with_room(self.generation, size)


@dataclass(frozen=True)
class Change:
    """The next factor, and the rows to write before it is valid. Writing them spoils the one before."""

    factor: Factor
    writes: list[tuple[np.ndarray, np.ndarray]]

    def apply(self) -> None:
        """Write the rows."""
        for rows, values in self.writes:
            self.factor.stored[rows] = values
            self.factor.generation[rows] = len(self.factor.counts) - 1

    def applied_to_copy(self) -> Factor:
        """Return the next factor, and leave the one before valid."""
        change = Change(self.factor.copy(), self.writes)
        change.apply()
        return change.factor

    def undoing(self) -> Callable[[], None]:
        """Return a call that takes back all or part of a later `apply`, with memory that is set aside now."""
        stored = self.factor.stored
        generation = self.factor.generation
        before = [(rows, stored.take(rows, axis=0), generation[rows]) for rows, _ in self.writes]

        def undo() -> None:
            for rows, values, numbers in before:
                stored[rows] = values
                generation[rows] = numbers

        return undo


@cache
def _first_transforms(width: int) -> np.ndarray:
    """Return those of a factor whose rows have all just been set. Factors share them."""
    return np.array([np.zeros((width, width)), np.eye(width)])


@entry
def _put(
    stored: np.ndarray, generation: np.ndarray, rows: np.ndarray, values: np.ndarray, scale: np.ndarray
) -> None:
    """Set `rows` to ``values * scale``, as generation 1."""
    for at in range(len(rows)):
        generation[rows[at]] = 1
        for column in range(0, stored.shape[1], LANES):
            row = load(values, at, column, LANES) * load(scale, 0, column, LANES)
            store(stored, rows[at], column, flush(row, NEGLIGIBLE))


@entry
def _take(
    out: np.ndarray,
    stored: np.ndarray,
    generation: np.ndarray,
    size: int,
    rows: np.ndarray,
    matrices: np.ndarray,
) -> None:
    """Add ``stored[row] @ matrices[generation[row]]`` to `out`, for those of `rows` that exist and have been set."""
    for at in range(len(rows)):
        row = rows[at]
        if row < size and generation[row]:
            add_product(out, at, 1.0, stored, row, matrices[generation[row]], stored.shape[1])
            for column in range(0, out.shape[1], LANES):
                store(out, at, column, flush(load(out, at, column, LANES), NEGLIGIBLE))
