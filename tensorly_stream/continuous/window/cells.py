"""The non-empty cells of the window."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream._compiled.state import Id, IdMatrix, Ids, Record, State, compiled, expanded
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream._numerics.randomness import MULTIPLIER

#: The most periods in a tile, so that a long, thin window does not pay for its empty ones.
SPAN = 16
# Columns of `WindowCells.tiles`. The ids of the labels and the first period follow, and then the slots.
_NEXT, _N_FILLED, _KEY = range(3)


@inlined
def stir(key: np.uint64, number: int) -> np.uint64:
    """Extend a hash by a number. The high bits are the well-mixed ones."""
    return (key + np.uint64(number)) * MULTIPLIER


@inlined
def two_sum(high: float, low: float, term: float) -> tuple[float, float]:
    """Add to a sum kept as ``high + low``, so that a huge term leaves no trace once it is taken out again."""
    rough = high + term
    share = rough - high
    low += (high - (rough - share)) + (term - share)
    high = rough + low
    return high, low - (high - rough)


class Book(Record):
    """What a cell holds beside its value."""

    #: What rounding has left out of the value.
    residue: float
    n_rows: Id
    tile: Id


class WindowCells(State):
    """A packed list of cells, for sweeps, and an index to it by labels, for events.

    A cell exists while at least one row lies in it. Deleting one moves the last into its place, so the order
    depends only on the events, never on the capacity.

    The index has a *tile* for each tuple of labels, with a slot for each of up to `SPAN` periods side by side. A
    row remembers its tile, so a shift finds both of its cells there, and only an arrival needs the hash table
    `heads`. Slots and chains hold a position plus one, or 0. Unused tiles are chained from `free`.
    """

    entries: IdEntries
    books: Annotated[np.ndarray, Book.table()]
    size: int
    tiles: IdMatrix
    heads: Ids
    n_tiles: int
    free: int
    #: The bucket that `fetch` last asked for.
    fetched: int

    def __init__(self, order: int, n_periods: int, capacity: int) -> None:
        self.entries = IdEntries(capacity, order)
        self.books = Book.zeros(capacity)
        self.tiles = aligned_zeros((capacity, padded(_KEY + order + min(n_periods, SPAN))), np.uint32)
        self.heads = np.zeros(2 * capacity, np.uint32)

    def add_empty(self, ids: np.ndarray) -> bool:
        """Create cells in this order. Returns whether they were distinct."""
        return not len(ids) or _add_empty(self, ids)

    def labels(self, tiles: np.ndarray) -> np.ndarray:
        """Return the ids of these tiles in the modes other than time."""
        own = self.tiles[: self.n_tiles, _KEY : _KEY + self.entries.ids.shape[1] - 1]
        return np.ascontiguousarray(own).take(tiles, axis=0)

    @expanded
    def label(self, tile: int, mode: int) -> int:
        """Return a tile's id in a mode other than time."""
        return self.tiles[np.uint64(tile), np.uint64(_KEY + mode)]

    @expanded
    def slot(self, period: int) -> np.uint64:
        """Return the column of a period in its tile."""
        return np.uint64(_KEY + self.entries.ids.shape[1] + (period & (SPAN - 1)))

    @expanded
    def at(self, tile: int, period: int) -> int:
        """Return the position of a tile's cell, or -1."""
        return signed(self.tiles[np.uint64(tile), self.slot(period)]) - 1

    @expanded
    def bucket(self, ids: np.ndarray, row: int) -> np.uint64:
        """Hash the tile of the cell ``ids[row]``."""
        last = ids.shape[1] - 1
        key = np.uint64(ids[np.uint64(row), np.uint64(last)] & -SPAN) << np.uint64(32)
        for mode in range(last):
            keep_rolled()
            key = stir(key, ids[np.uint64(row), np.uint64(mode)])
        return (key >> np.uint64(32)) * np.uint64(len(self.heads)) >> np.uint64(32)

    @expanded
    def search(self, ids: np.ndarray, row: int, link: int) -> int:
        """Return the tile of the cell ``ids[row]`` from the chain that starts with `link`, or -1."""
        last = ids.shape[1] - 1
        while link:
            difference = self.label(link - 1, last) ^ (ids[np.uint64(row), np.uint64(last)] & -SPAN)
            for mode in range(last):
                keep_rolled()
                difference |= self.label(link - 1, mode) ^ ids[np.uint64(row), np.uint64(mode)]
            if not difference:
                break
            link = self.tiles[np.uint64(link - 1), _NEXT]
        return link - 1

    @expanded
    def fetch(self, ids: np.ndarray) -> None:
        """Start loading the bucket of the cell ``ids[0]``, and the first tile in that of the call before."""
        prefetch(self.tiles, signed(self.heads[np.uint64(self.fetched)]) - 1, 0)
        self.fetched = signed(self.bucket(ids, 0))
        prefetch(self.heads, self.fetched, 0)

    @compiled
    def find(self, ids: np.ndarray, row: int) -> int:
        """Return the position of the cell ``ids[row]``, or -1."""
        tile = self.search(ids, row, self.heads[self.bucket(ids, row)])
        return self.at(tile, ids[np.uint64(row), -1]) if tile >= 0 else -1

    @compiled
    def tile_for(self, ids: np.ndarray, row: int) -> int:
        """Return the tile of the cell ``ids[row]``, which is made if there is none."""
        tiles = self.tiles
        bucket = self.bucket(ids, row)
        last = ids.shape[1] - 1
        tile = self.search(ids, row, self.heads[bucket])
        if tile >= 0:
            return tile
        new = np.uint64(self.free - 1 if self.free else self.n_tiles)
        self.n_tiles += not self.free
        self.free = tiles[new, _NEXT]
        tiles[new, _NEXT] = self.heads[bucket]
        self.heads[bucket] = new + 1
        for mode in range(last):
            keep_rolled()
            tiles[new, np.uint64(_KEY + mode)] = ids[np.uint64(row), np.uint64(mode)]
        tiles[new, np.uint64(_KEY + last)] = ids[np.uint64(row), np.uint64(last)] & -SPAN
        return signed(new)

    @expanded
    def create(self, tile: int, period: int) -> int:
        """Append a cell with no rows yet, and return its position."""
        cell = np.uint64(self.size)
        ids = self.entries.ids
        last = ids.shape[1] - 1
        for mode in range(last):
            keep_rolled()
            ids[cell, np.uint64(mode)] = self.label(tile, mode)
        ids[cell, np.uint64(last)] = period
        self.entries.values[cell] = 0.0
        book = self.books[cell]
        book.residue = 0.0
        book.n_rows = 0
        book.tile = tile
        self.size += 1
        self.tiles[np.uint64(tile), self.slot(period)] = self.size
        self.tiles[np.uint64(tile), _N_FILLED] += 1
        return signed(cell)

    @expanded
    def add(self, position: int, value: float, n_rows: int) -> float:
        """Add `value` and `n_rows` rows to a cell, and return its value before."""
        cell = np.uint64(position)
        values = self.entries.values
        book = self.books[cell]
        before = values[cell]
        values[cell], book.residue = two_sum(before, book.residue, value)
        book.n_rows += n_rows
        return before

    @expanded
    def is_empty(self, position: int) -> bool:
        return self.books[np.uint64(position)].n_rows == 0

    @expanded
    def move(self, tile: int, period: int, value: float) -> None:
        """Take a row out of its cell, and into that of the period before. That must be in the same tile, if any."""
        source = self.at(tile, period)
        if period:
            target = self.at(tile, period - 1)
            if (target < 0) & (self.books[np.uint64(source)].n_rows == 1):
                self.rename(source, tile, period, value)
                return
            self.add(target if target >= 0 else self.create(tile, period - 1), value, 1)
        self.add(source, -value, -1)
        if self.is_empty(source):
            self.delete(source)

    @expanded
    def rename(self, position: int, tile: int, period: int, value: float) -> None:
        """Give a cell with one row to the period before, where `create` and `delete` would put its successor."""
        cell = np.uint64(position)
        ids = self.entries.ids
        ids[cell, np.uint64(ids.shape[1] - 1)] = period - 1
        self.entries.values[cell] = value + 0.0  # As a sum does, this turns -0.0 into 0.0.
        self.books[cell].residue = 0.0
        self.tiles[np.uint64(tile), self.slot(period)] = 0
        self.tiles[np.uint64(tile), self.slot(period - 1)] = position + 1

    @expanded
    def delete(self, position: int) -> None:
        """Remove a cell, and its tile if that has no other."""
        ids = self.entries.ids
        values = self.entries.values
        books = self.books
        tiles = self.tiles
        self.size -= 1
        cell = np.uint64(position)
        last = np.uint64(self.size)
        time = np.uint64(ids.shape[1] - 1)
        tile = books[cell].tile
        tiles[books[last].tile, self.slot(ids[last, time])] = position + 1
        tiles[tile, self.slot(ids[cell, time])] = 0
        tiles[tile, _N_FILLED] -= 1
        if not tiles[tile, _N_FILLED]:
            self.release(tile, self.bucket(ids, position))
        for mode in range(ids.shape[1]):
            keep_rolled()
            ids[cell, np.uint64(mode)] = ids[last, np.uint64(mode)]
        values[cell] = values[last]
        books[cell] = books[last]

    @compiled
    def release(self, tile: int, bucket: np.uint64) -> None:
        """Move an empty tile from its bucket to the unused ones."""
        tiles = self.tiles
        before = self.heads[bucket]
        if before == tile + 1:
            self.heads[bucket] = tiles[tile, _NEXT]
        else:
            while tiles[before - 1, _NEXT] != tile + 1:
                before = tiles[before - 1, _NEXT]
            tiles[before - 1, _NEXT] = tiles[tile, _NEXT]
        tiles[tile, _NEXT] = self.free
        self.free = tile + 1


@entry
def _add_empty(cells: WindowCells, ids: np.ndarray) -> bool:
    for row in range(len(ids)):
        tile = cells.tile_for(ids, row)
        if cells.at(tile, ids[row, -1]) >= 0:
            return False
        cells.create(tile, ids[row, -1])
    return True
