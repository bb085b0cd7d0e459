"""The cells of each period, so that one period can be read without a search of the window."""

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.state import IdMatrix, Ids, State, expanded
from tensorly_stream.continuous.window.window import Window

_NEXT, _PREVIOUS = range(2)


class PeriodChains(State):
    """A doubly linked list of cells for each period. A link is a cell's position plus one, or 0 at an end."""

    firsts: Ids
    sizes: Ids
    #: The two links of each cell, in the row that a link to it names. Row 0 takes what is written beyond an end.
    links: IdMatrix

    def __init__(self, window: Window) -> None:
        self.firsts = np.zeros(window.n_periods, np.uint32)
        self.sizes = np.zeros(window.n_periods, np.uint32)
        self.links = np.zeros((len(window.cells.books) + 1, 2), np.uint32)
        if window.cells.size:
            _add_all(self, window)

    def cells_of(self, period: int) -> np.ndarray:
        """Return the positions of a period's cells. They are sorted, so the order of a chain plays no part."""
        positions = np.empty(self.sizes[period], np.uint32)
        _follow(self, period, positions)
        positions.sort()
        return positions

    @expanded
    def add(self, window: Window, cell: int) -> None:
        """Take in a new cell."""
        period = window.cells.entries.ids[cell, -1]
        first = self.firsts[period]
        self.links[cell + 1, _NEXT] = first
        self.links[cell + 1, _PREVIOUS] = 0
        self.links[first, _PREVIOUS] = self.firsts[period] = cell + 1
        self.sizes[period] += 1

    @expanded
    def remove(self, window: Window, cell: int) -> None:
        """Let a cell go, and follow the last one, which is about to take its position."""
        ids = window.cells.entries.ids
        links = self.links
        last = window.cells.size - 1
        following = links[cell + 1, _NEXT]
        self._bridge(ids[cell, -1], links[cell + 1, _PREVIOUS], following)
        self.sizes[ids[cell, -1]] -= 1
        if last != cell:
            following = links[last + 1, _NEXT]
            self._bridge(ids[last, -1], links[last + 1, _PREVIOUS], cell + 1)
            self._bridge(ids[last, -1], cell + 1, following)

    @expanded
    def _bridge(self, period: int, previous: int, following: int) -> None:
        self.links[previous, _NEXT] = following
        self.links[following, _PREVIOUS] = previous
        if not previous:
            self.firsts[period] = following


@entry
def _add_all(chains: PeriodChains, window: Window) -> None:
    for cell in range(window.cells.size):
        chains.add(window, cell)


@entry
def _follow(chains: PeriodChains, period: int, positions: np.ndarray) -> None:
    link = chains.firsts[period]
    for at in range(len(positions)):
        positions[at] = link - 1
        link = chains.links[link, _NEXT]
