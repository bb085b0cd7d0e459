"""The table of series. A series is a cell, the total of one label, or the stream's total, which is series 0."""

import numpy as np

from tensorly_stream._compiled.jit import entry, signed
from tensorly_stream._compiled.state import IdMatrix, Ids, State, compiled, expanded

#: In place of an index: the series sums over the mode, or stands for labels there that have been forgotten.
ALL = 2**32 - 1
FORGOTTEN = 2**32 - 2
#: The kind of a cell. That of a label is 1 + its mode, and the stream's is the last.
CELL = 0

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Series(State):
    """Series in the order of their first rows, under a hash table with linear probing.

    Kernels only fill it. Python makes room at `limit`. A series is known by its *position* in it.
    """

    n_modes: int
    size: int
    limit: int
    #: Shape (capacity, n_modes): each series' index in each mode.
    indices: IdMatrix
    #: Shape (capacity, n_totals): the totals that a cell counts in. Those of its labels come first, unless there is
    #: only one mode, and the stream's is last.
    totals: IdMatrix
    kinds: Ids
    #: One more than the position of the series in each bucket, or 0.
    buckets: Ids

    def __init__(self, n_modes: int, limit: int) -> None:
        self.n_modes = n_modes
        self.limit = limit
        self.indices = np.zeros((limit + 1, n_modes), np.uint32)  # The last row is for `add_cell`.
        self.totals = np.zeros((limit, n_modes + (n_modes > 1)), np.uint32)
        self.kinds = np.zeros(limit, np.uint32)
        self.buckets = np.zeros(1 << (2 * limit - 1).bit_length(), np.uint32)

    @classmethod
    def of(cls, indices: np.ndarray, totals: np.ndarray, limit: int) -> "Series":
        """Return a table of these series."""
        size, n_modes = indices.shape
        series = cls(n_modes, limit)
        series.size = size
        series.indices[:size] = indices
        series.totals[:size] = totals
        is_named = indices != ALL
        n_named = is_named.sum(axis=1)
        series.kinds[:size] = np.select(
            [n_named == n_modes, n_named == 0], [CELL, n_modes + 1], 1 + is_named.argmax(1)
        )
        _index(series)
        return series

    def adopt(self, longer: "Series") -> None:
        """Take the arrays of a longer table of the same series."""
        for name in "indices", "totals", "kinds", "buckets", "limit":
            setattr(self, name, getattr(longer, name))

    def find(self, indices: np.ndarray) -> np.ndarray:
        """Return the positions of series, with -1 for those that are not remembered."""
        positions = np.empty(len(indices), np.int64)
        _find(self, np.ascontiguousarray(indices, np.uint32), positions)
        return positions

    def cells(self) -> np.ndarray:
        return np.flatnonzero(self.kinds[: self.size] == CELL)

    @expanded
    def bucket(self, indices: np.ndarray) -> np.uint64:
        key = np.uint64(0)
        for mode in range(self.n_modes):
            key = (key + np.uint64(indices[np.uint64(mode)])) * _MULTIPLIER
        return (key ^ key >> np.uint64(32)) * _MULTIPLIER >> np.uint64(32) & np.uint64(len(self.buckets) - 1)

    @compiled
    def probe(self, indices: np.ndarray) -> int:
        """Return the bucket of the series with these indices, or the empty one where it would go."""
        at = self.bucket(indices)
        while self.buckets[at]:
            own = self.indices[self.buckets[at] - np.uint64(1)]
            mode = 0
            while own[np.uint64(mode)] == indices[np.uint64(mode)]:
                mode += 1
                if mode == self.n_modes:
                    return signed(at)
            at = (at + np.uint64(1)) & np.uint64(len(self.buckets) - 1)
        return signed(at)

    @compiled
    def add(self, indices: np.ndarray, kind: int) -> int:
        """Return the position of a series, after adding it if it is new."""
        at = self.probe(indices)
        if not self.buckets[at]:
            for mode in range(self.n_modes):
                self.indices[self.size, mode] = indices[mode]
            self.kinds[self.size] = kind
            self.size += 1
            self.buckets[at] = self.size
        return signed(self.buckets[at]) - 1

    @compiled
    def add_cell(self, indices: np.ndarray) -> int:
        """Add a cell, and those of its labels that are new. Return its position."""
        cell = self.add(indices, CELL)
        label = self.indices[self.limit]
        for mode in range(self.totals.shape[1] - 1):
            for other in range(self.n_modes):
                label[other] = indices[other] if other == mode else ALL
            self.totals[cell, mode] = self.add(label, 1 + mode)
        return cell


@entry
def _index(series: Series) -> None:
    for position in range(series.size):
        series.buckets[series.probe(series.indices[position])] = position + 1


@entry
def _find(series: Series, indices: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(indices)):
        positions[row] = signed(series.buckets[series.probe(indices[row])]) - 1
