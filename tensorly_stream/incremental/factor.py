"""A factor matrix whose update costs no more than the rows that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.lanes import aligned_zeros, padded
from tensorly_stream.als.algebra import multiply, pad

# Forgotten rows shrink for ever, and arithmetic on subnormal numbers is slow.
_NEGLIGIBLE = 1e-100


@dataclass(frozen=True)
class Factor:
    """Row ``i`` is ``stored[i] @ transforms[generation[i]]``.

    An update sets some rows and multiplies all others by one matrix. That only changes `transforms`, and
    the rows that are set form a new generation. Generations of like size merge, like the digits of a
    binary counter, so there are few of them and a row is rewritten only a logarithmic number of times.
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

    def take(self, rows: np.ndarray, mix: np.ndarray | None = None) -> np.ndarray:
        """Return some rows, times `mix` if given. Rows past the end are zero."""
        transforms = self.transforms if mix is None else self.transforms @ mix
        out = aligned_zeros((len(rows), transforms.shape[2]))
        if self.size:
            generation = self.generation.take(rows, mode="clip") * (rows < self.size)
            for number in range(1, len(transforms)):
                if len(at := np.flatnonzero(generation == number)):
                    out[at] = multiply(self.stored.take(rows[at], axis=0), transforms[number])
        return out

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
        kept, count = len(self.counts), len(rows)
        while kept > 1 and self.counts[kept - 1].bit_length() <= count.bit_length():
            kept -= 1
            count += self.counts[kept]
        merged = np.concatenate(
            [rows[:0], *(self._still_in(number) for number in range(kept, len(self.counts)))]
        )
        merged = np.sort(merged[~np.isin(merged, rows, assume_unique=True)])
        writes = [(rows, values), (merged, _flushed(self.take(merged, mix)))]
        transforms = np.concatenate([_flushed(self.transforms[:kept] @ (mix * scale)), np.diag(scale)[None]])
        members = [*self.members[:kept], np.concatenate([rows, merged])]
        counts = [*self.counts[:kept], len(members[-1])]
        return Change(Factor(size, gram, *self._with_room(size), transforms, counts, members), writes)

    def grown(self, size: int) -> "Change":
        """Plan to add rows of zeros."""
        return Change(
            Factor(size, self.gram, *self._with_room(size), self.transforms, self.counts, self.members), []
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
        if not 1 <= len(counts) <= 64:
            raise ValueError(f"a factor has {len(counts)} generations")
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

    def _still_in(self, number: int) -> np.ndarray:
        members = self.members[number]
        return members[self.generation[members] == number]

    def _with_room(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        if size <= len(self.stored):
            return self.stored, self.generation
        room = size + size // 4
        stored, generation = aligned_zeros((room, self.stored.shape[1])), np.zeros(room, np.uint8)
        stored[: self.size], generation[: self.size] = self.stored[: self.size], self.generation[: self.size]
        return stored, generation


@dataclass(frozen=True)
class Change:
    """The next factor, and the rows to write before it is valid. Writing them spoils the one before."""

    factor: Factor
    writes: list[tuple[np.ndarray, np.ndarray]]

    def apply(self) -> None:
        """Write the rows. Doing so twice does no harm."""
        for rows, values in self.writes:
            self.factor.stored[rows] = values
            self.factor.generation[rows] = len(self.factor.counts) - 1


def _flushed(array: np.ndarray) -> np.ndarray:
    """Zero, in place, what is negligible beside the largest number."""
    size = np.abs(array)
    array[size < _NEGLIGIBLE * min(size.max(initial=0.0), 1.0)] = 0.0
    return array
