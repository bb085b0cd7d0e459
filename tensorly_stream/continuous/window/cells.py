"""The non-empty cells of the window."""

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.state import (
    Floats,
    IdMatrix,
    Ids,
    Keys,
    Matrix,
    State,
    capacity_for,
    compiled,
    expanded,
    resized,
)
from tensorly_stream._numerics.products import Entries
from tensorly_stream._numerics.randomness import MULTIPLIER

# Columns of `Cells.links`.
_NEXT, COUNT = 0, 1


@inlined
def stir(key: np.uint64, row: int) -> np.uint64:
    """Extend the hash of a cell's first ids by the next. The high bits are the well-mixed ones."""
    return (key + np.uint64(row)) * MULTIPLIER


@inlined
def fingerprint(ids: np.ndarray, row: int) -> np.uint64:
    """Hash the cell ``ids[row]``."""
    key = np.uint64(0)
    for mode in range(ids.shape[1]):
        key = stir(key, ids[np.uint64(row), mode])
    return key


@inlined
def two_sum(high: float, low: float, term: float) -> tuple[float, float]:
    """Add to a sum kept as ``high + low``, so that a huge term leaves no trace once it is taken out again."""
    rough = high + term
    share = rough - high
    low += (high - (rough - share)) + (term - share)
    high = rough + low
    return high, low - (high - rough)


class Cells(State):
    """A packed list of cells with a chained hash table over it.

    A cell exists while at least one row contributes to it. Deleting one moves the last into its place, so the
    order depends only on the events, never on the capacity. `paces` belongs to the scorer.
    Chains hold ``cell + 1``, and end with 0.
    """

    entries: Entries
    residues: Floats
    paces: Matrix
    keys: Keys
    links: IdMatrix
    heads: Ids
    size: int

    def __init__(self, order: int) -> None:
        self.entries = Entries(0, order)
        self.residues, self.keys = np.zeros(0), np.zeros(0, np.uint64)
        self.links, self.paces = np.zeros((0, 2), np.uint32), np.zeros((0, 2))
        self.make_room(0)

    def make_room(self, n_cells: int) -> None:
        """Size the storage for `n_cells` and a few more."""
        capacity = capacity_for(n_cells, len(self.links))
        if capacity != len(self.links):
            self.entries.ids = resized(self.entries.ids, capacity, self.size)
            self.entries.values = resized(self.entries.values, capacity, self.size)
            self.residues = resized(self.residues, capacity, self.size)
            self.links = resized(self.links, capacity, self.size)
            self.paces = resized(self.paces, capacity, self.size)
            self.keys, self.heads = np.zeros(capacity, np.uint64), np.zeros(4 * capacity, np.uint32)
            if self.size:
                _rehash(self, self.entries.ids[:0])

    def recount(self, rows: np.ndarray) -> bool:
        """Index cells that were written in directly, given the cell of each of their contributors.

        Returns whether every contributor has a cell and every cell a contributor.
        """
        return _rehash(self, rows) and bool(self.links[: self.size, COUNT].all())

    @expanded
    def bucket(self, key: np.uint64) -> np.uint64:
        return (key >> np.uint64(32)) * np.uint64(len(self.heads)) >> np.uint64(32)

    @expanded
    def find(self, ids: np.ndarray, row: int, key: np.uint64) -> int:
        """Return the position of the cell ``ids[row]``, whose fingerprint is `key`, or -1."""
        own = self.entries.ids
        link = self.heads[self.bucket(key)]
        while link:
            cell = np.uint64(link) - np.uint64(1)
            if self.keys[cell] == key:
                mode = 0
                while own[cell, np.uint64(mode)] == ids[np.uint64(row), np.uint64(mode)]:
                    mode += 1
                    if mode == own.shape[1]:
                        return signed(cell)
            link = self.links[cell, _NEXT]
        return -1

    @expanded
    def peek(self, key: np.uint64) -> int:
        """Return the position of a cell with this fingerprint, or -1. That is exact enough for a statistic."""
        link = self.heads[self.bucket(key)]
        while link and self.keys[link - 1] != key:
            link = self.links[link - 1, _NEXT]
        return link - 1

    @expanded
    def look_up(self, keys: np.ndarray, n_keys: int, values: np.ndarray, start: int) -> None:
        """Write the values of cells, most of them empty, to `values` from `start` on. Overwrites `keys`."""
        # Sifting takes no branches, so its trips to memory overlap.
        n_likely = 0
        for i in range(n_keys):
            key, likely = keys[i], np.uint64(n_likely)
            values[np.uint64(start + i)], keys[likely], keys[likely + np.uint64(n_keys)] = 0.0, key, start + i
            n_likely += self.heads[self.bucket(key)] != 0
        for i in range(n_likely):
            cell = self.peek(keys[i])
            values[keys[np.uint64(n_keys + i)]] = self.entries.values[max(cell, 0)] * (cell >= 0)

    @expanded
    def link(self, cell: int, key: np.uint64) -> None:
        bucket = self.bucket(key)
        self.keys[np.uint64(cell)], self.links[np.uint64(cell), _NEXT] = key, self.heads[bucket]
        self.heads[bucket] = cell + 1

    @expanded
    def relink(self, cell: int, key: np.uint64, link: int) -> None:
        """Make whatever points at `cell` hold `link` instead."""
        bucket = self.bucket(key)
        before = self.heads[bucket]
        if before == cell + 1:
            self.heads[bucket] = link
            return
        while self.links[before - 1, _NEXT] != cell + 1:
            before = self.links[before - 1, _NEXT]
        self.links[before - 1, _NEXT] = link

    @expanded
    def create(self, ids: np.ndarray, row: int, key: np.uint64) -> int:
        """Append the cell ``ids[row]``, with no contributors yet, and return its position."""
        cell = np.uint64(self.size)
        self.size += 1
        for mode in range(ids.shape[1]):
            self.entries.ids[cell, mode] = ids[np.uint64(row), mode]
        self.entries.values[cell] = self.residues[cell] = self.paces[cell, 0] = self.paces[cell, 1] = 0.0
        self.links[cell, COUNT] = 0
        self.link(signed(cell), key)
        return signed(cell)

    @expanded
    def add(self, position: int, value: float, n_rows: int) -> int:
        """Add `value` and `n_rows` contributors to a cell, and return how many it has."""
        cell, values = np.uint64(position), self.entries.values
        values[cell], self.residues[cell] = two_sum(values[cell], self.residues[cell], value)
        count = self.links[cell, COUNT] + n_rows
        self.links[cell, COUNT] = count
        return count

    @compiled
    def delete(self, position: int, key: np.uint64) -> None:
        """Remove a cell, whose fingerprint is `key`."""
        ids, links = self.entries.ids, self.links
        self.size -= 1
        cell, last = np.uint64(position), np.uint64(self.size)
        self.relink(position, key, links[cell, _NEXT])
        if cell != last:
            self.relink(self.size, self.keys[last], position + 1)
            self.keys[cell] = self.keys[last]
            self.paces[cell, 0], self.paces[cell, 1] = self.paces[last, 0], self.paces[last, 1]
            for mode in range(ids.shape[1]):
                ids[cell, mode] = ids[last, mode]
            self.entries.values[cell], self.residues[cell] = self.entries.values[last], self.residues[last]
            links[cell, _NEXT], links[cell, COUNT] = links[last, _NEXT], links[last, COUNT]


@entry
def _rehash(cells: Cells, rows: np.ndarray) -> bool:
    for cell in range(cells.size):
        cells.link(cell, fingerprint(cells.entries.ids, cell))
    for row in range(len(rows)):
        cell = cells.find(rows, row, fingerprint(rows, row))
        if cell < 0:
            return False
        cells.links[cell, COUNT] += 1
    return True
