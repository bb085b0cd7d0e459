"""The cells that a sweep works on, which stay as they were when it began."""

import numpy as np

from tensorly_stream._compiled.state import Floats, IdMatrix, Ids, State, compiled, expanded, resized
from tensorly_stream._core.archive import require
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.solvers.passes import RUN
from tensorly_stream.continuous.window.window import Window


class CellCopy(State):
    """A copy of the window's first `size` cells, each with its mean, and a chain through those of each factor row.

    A cell's `links`, one for each mode, and a row's head are the position of a cell plus one, or 0.
    """

    ids: IdMatrix
    values: Floats
    links: IdMatrix
    heads: Ids
    size: int
    #: The next cell of the row that is being read, and the last ones that were, without that row's mode.
    link: int
    run: IdEntries

    def __init__(self, order: int) -> None:
        self.ids = self.links = np.zeros((0, order), np.uint32)
        self.values = np.zeros(0)
        self.heads = np.zeros(0, np.uint32)
        self.run = IdEntries(RUN, order - 1)

    def make_room(self, window: Window) -> None:
        capacity = max(len(window.cells.books), self.size)
        if capacity != len(self.values):
            arrays = [resized(array, capacity, self.size) for array in (self.ids, self.values, self.links)]
            self.ids, self.values, self.links = arrays
        self.heads = window.modes.grown(self.heads)

    def keep(self, cache: Cache, has_heads: bool) -> None:
        cache.numbers("copy", self, size=(0, 2**32))
        size = self.size
        if cache.saved is not None:
            require(
                len(cache.saved.get("cache.copy.values", ())) == size, "the copy of the cells is cut short"
            )
            self.make_room(cache.window)
        cache.numbers("copy", self, link=(0, size + 1))
        cache.ids("copy.ids", self.ids[:size], np.ones(size, bool))
        cache.array("copy.values", self.values[:size])
        cache.array("copy.links", self.links[:size], (0, np.arange(1, size + 1)[:, None]))
        if has_heads:
            cache.by_id("copy.heads", self.heads)
        require(not cache.is_reading or self.heads.max() <= size, "a row names a cell that is not there")

    @expanded
    def has_room(self, window: Window) -> bool:
        return (len(self.values) >= len(window.cells.books)) & (len(self.heads) == len(window.modes.usage))

    @expanded
    def append(self, window: Window, cell: int) -> float:
        """Copy the next cell, and return its mean."""
        cells = window.cells
        at = np.uint64(cell)
        value = self.values[at] = cells.entries.values[at] / cells.books[at].n_rows
        for mode in range(self.ids.shape[1]):
            row = self.ids[at, mode] = cells.entries.ids[at, mode]
            self.links[at, mode] = self.heads[row]
            self.heads[row] = cell + 1
        self.size = cell + 1
        return value

    @compiled
    def take_run(self, mode: int) -> int:
        """Copy the next cells of a row of this mode to `run`, and return their number."""
        run = self.run
        link = self.link
        n_cells = 0
        while link and n_cells < RUN:
            for other in range(run.ids.shape[1]):
                run.ids[n_cells, other] = self.ids[link - 1, other + (other >= mode)]
            run.values[n_cells] = self.values[link - 1]
            link = self.links[link - 1, mode]
            n_cells += 1
        self.link = link
        return n_cells
