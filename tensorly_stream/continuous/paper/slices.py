"""The cells of each slice of the window, for solvers that work on one factor row at a time."""

import numpy as np

from tensorly_stream._compiled.state import IdMatrix, Ids, IntMatrix, State, compiled, expanded, resized
from tensorly_stream.continuous.window.cells import Cells

# Columns of `Slices.segments`.
START, SIZE, _ROOM = range(3)
_LEAST_ROOM = 4


class Slices(State):
    """For each factor row, a segment of `pool` that lists its cells; ``places[cell, mode]`` points back.

    A full segment moves to the `top` of the pool with twice the room. `repack` reclaims what was left behind.
    """

    pool: Ids
    top: int
    segments: IntMatrix
    places: IdMatrix

    def __init__(self, order: int) -> None:
        self.pool = np.zeros(0, np.uint32)
        self.segments = np.zeros((0, 3), np.int64)
        self.places = np.zeros((0, order), np.uint32)

    def make_room(self, cells: Cells, n_ids: int) -> None:
        """Follow the capacity of the cells and the number of factor rows."""
        if n_ids != len(self.segments):
            self.segments = resized(self.segments, n_ids)
        is_resized = len(cells.residues) != len(self.places)
        if is_resized:
            self.places = resized(self.places, len(cells.residues), cells.size)
        if is_resized or not self.has_room(cells):
            self.repack(cells)

    def repack(self, cells: Cells) -> None:
        """Lay all segments out afresh, each in the order of `places`."""
        ids, places = cells.entries.ids[: cells.size].ravel(), self.places[: cells.size].ravel()
        sizes = np.bincount(ids, minlength=len(self.segments))
        rooms = sizes + sizes // 2
        starts = np.cumsum(rooms) - rooms
        order = self.places.shape[1]
        self.top = int(rooms.sum())
        pool = np.zeros(self.top + 3 * order * len(self.places) + len(sizes), np.uint32)
        pool[starts[ids] + places] = np.arange(len(ids)) // order
        self.pool, self.segments = pool, np.column_stack([starts, sizes, rooms])

    def arrange(self, cells: Cells, priorities: np.ndarray) -> None:
        """Index the cells from scratch, ordering each slice by `priorities`, one column per mode."""
        for mode in range(self.places.shape[1]):
            ids = cells.entries.ids[: cells.size, mode]
            order = np.lexsort((priorities[:, mode], ids))
            self.places[order, mode] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        self.repack(cells)

    @expanded
    def has_room(self, cells: Cells) -> bool:
        return self.top + self.places.shape[1] * (2 * cells.size + _LEAST_ROOM) <= len(self.pool)

    @compiled
    def insert(self, cells: Cells, cell: int) -> None:
        pool, segments = self.pool, self.segments
        for mode in range(self.places.shape[1]):
            row = cells.entries.ids[cell, mode]
            start, size = segments[row, START], segments[row, SIZE]
            if size == segments[row, _ROOM]:
                for place in range(size):
                    pool[self.top + place] = pool[start + place]
                start = segments[row, START] = self.top
                segments[row, _ROOM] = max(2 * size, _LEAST_ROOM)
                self.top += segments[row, _ROOM]
            pool[start + size], self.places[cell, mode] = cell, size
            segments[row, SIZE] = size + 1

    @compiled
    def remove(self, cells: Cells, cell: int) -> None:
        """Forget a cell that is about to be deleted, and follow the last cell to its position."""
        pool, segments, places, ids = self.pool, self.segments, self.places, cells.entries.ids
        last = cells.size - 1
        for mode in range(places.shape[1]):
            row = ids[cell, mode]
            segments[row, SIZE] -= 1
            filler = pool[segments[row, START] + segments[row, SIZE]]
            pool[segments[row, START] + places[cell, mode]] = filler
            places[filler, mode] = places[cell, mode]
            if cell != last:
                places[cell, mode] = places[last, mode]
                pool[segments[ids[last, mode], START] + places[cell, mode]] = cell
