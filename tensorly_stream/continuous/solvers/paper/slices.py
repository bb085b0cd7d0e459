"""The cells of each slice of the window, for solvers that work on one factor row at a time."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.state import IdMatrix, Ids, Record, State, compiled, expanded, resized
from tensorly_stream.continuous.window.cells import WindowCells
from tensorly_stream.continuous.window.window import Window

_LEAST_ROOM = 4


class Segment(Record):
    """The part of the pool that belongs to one factor row: `size` cells from `start` on, with `room` for more."""

    start: int
    size: int
    room: int


class Slices(State):
    """For each factor row, a segment of `pool` that lists its cells; ``places[cell, mode]`` points back.

    A full segment moves to the `top` of the pool with twice the room. `repack` reclaims what was left behind.
    """

    pool: Ids
    top: int
    n_cells: int
    segments: Annotated[np.ndarray, Segment.table()]
    places: IdMatrix

    def __init__(self, order: int) -> None:
        self.pool = np.zeros(0, np.uint32)
        self.segments = Segment.zeros(0)
        self.places = np.zeros((0, order), np.uint32)

    def make_room(self, window: Window) -> None:
        """Follow the capacity of the cells and the number of factor rows."""
        capacity = len(window.cells.books)
        if capacity != len(self.places) or not self.has_room(window):
            self.repack(window, resized(self.places, capacity, window.cells.size), self.n_cells)

    def arrange(self, window: Window, priorities: np.ndarray) -> None:
        """Index the cells from scratch, ordering each slice by `priorities`, one column per mode."""
        cells = window.cells
        places = np.zeros_like(self.places)
        for mode in range(places.shape[1]):
            ids = cells.entries.ids[: cells.size, mode]
            order = np.lexsort((priorities[:, mode], ids))
            places[order, mode] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        self.repack(window, places, cells.size)

    def repack(self, window: Window, places: np.ndarray, n_cells: int) -> None:
        """Lay the segments of the first cells out afresh, each in the order of `places`."""
        ids = window.cells.entries.ids[:n_cells].ravel()
        order = places.shape[1]
        sizes = np.bincount(ids, minlength=len(window.modes.usage))
        rooms = sizes + sizes // 2
        starts = np.cumsum(rooms) - rooms
        top = int(rooms.sum())
        pool = np.zeros(top + 3 * order * len(places) + len(sizes), np.uint32)
        pool[starts[ids] + places[:n_cells].ravel()] = np.arange(len(ids)) // order
        segments = Segment.zeros(len(sizes))
        segments["start"] = starts
        segments["size"] = sizes
        segments["room"] = rooms
        self.pool = pool
        self.segments = segments
        self.places = places
        self.top = top
        self.n_cells = n_cells

    @expanded
    def has_room(self, window: Window) -> bool:
        n_cells = window.cells.size
        (capacity, order) = self.places.shape
        has_ids = len(self.segments) == len(window.modes.usage)
        return (
            has_ids
            & (n_cells < capacity)
            & (self.top + order * (2 * n_cells + _LEAST_ROOM) <= len(self.pool))
        )

    @compiled
    def insert(self, cells: WindowCells, cell: int) -> None:
        pool = self.pool
        segments = self.segments
        self.n_cells += 1
        for mode in range(self.places.shape[1]):
            row = cells.entries.ids[cell, mode]
            start = segments[row].start
            size = segments[row].size
            if size == segments[row].room:
                for place in range(size):
                    pool[self.top + place] = pool[start + place]
                start = segments[row].start = self.top
                segments[row].room = max(2 * size, _LEAST_ROOM)
                self.top += segments[row].room
            pool[start + size] = cell
            self.places[cell, mode] = size
            segments[row].size = size + 1

    @compiled
    def remove(self, cells: WindowCells, cell: int) -> None:
        """Forget a cell that is about to be deleted, and follow the last cell to its position."""
        pool = self.pool
        segments = self.segments
        places = self.places
        ids = cells.entries.ids
        last = self.n_cells = cells.size - 1
        for mode in range(places.shape[1]):
            row = ids[cell, mode]
            segments[row].size -= 1
            filler = pool[segments[row].start + segments[row].size]
            pool[segments[row].start + places[cell, mode]] = filler
            places[filler, mode] = places[cell, mode]
            if cell != last:
                places[cell, mode] = places[last, mode]
                pool[segments[ids[last, mode]].start + places[cell, mode]] = cell
