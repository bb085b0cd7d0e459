"""The cells of each period, so that all of them or a random sample can be read without a search of the window."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.state import Id, Record, State, compiled, expanded
from tensorly_stream._numerics.randomness import MULTIPLIER
from tensorly_stream.continuous.window.window import Window

# A period's first chain has half of its cells, the second a quarter, and so on. The last has the rest.
_N_CHAINS = 12


class Chain(Record):
    first: Id
    size: Id


class Links(Record):
    previous: Id
    following: Id


@inlined
def _chain_of(cell: int) -> int:
    """Return the number of leading zeros in a hash of a cell's position."""
    bits = np.uint64(cell + 1) * MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(32))) * MULTIPLIER
    number = 0
    while number < _N_CHAINS - 1 and signed(bits << np.uint64(number)) >= 0:
        number += 1
    return number


class PeriodChains(State):
    """Doubly linked lists of cells, by period and number. A link is a cell's position plus one, or 0 at an end."""

    chains: Annotated[np.ndarray, Chain.table(2)]
    #: Those of each cell, in the row that a link to it names. Row 0 takes what is written beyond an end.
    links: Annotated[np.ndarray, Links.table()]

    def __init__(self, window: Window) -> None:
        self.chains = Chain.zeros(window.n_periods, _N_CHAINS)
        self.links = Links.zeros(len(window.cells.books) + 1)
        if window.cells.size:
            _add_all(self, window)

    def sizes(self, periods: np.ndarray) -> np.ndarray:
        """Return the number of cells in each of some periods."""
        return self.chains["size"][periods].sum(axis=1)

    def sample(self, period: int, n_most: int) -> np.ndarray:
        """Return the positions of all of a period's cells, or else of about half of `n_most` to all of that.

        They are sorted, so the order within a chain plays no part.
        """
        shortest_first = self.chains[period, ::-1]
        sizes = shortest_first["size"].cumsum()
        n_chains = max(int(sizes.searchsorted(n_most, "right")), 1)
        positions = np.empty(sizes[n_chains - 1], np.uint32)
        _follow(self, shortest_first["first"][:n_chains].copy(), positions)
        positions.sort()
        return positions

    @compiled
    def add(self, period: int, cell: int) -> None:
        """Take in a cell."""
        chain = self.chains[period, _chain_of(cell)]
        self.links[cell + 1].previous = 0
        self.links[cell + 1].following = chain.first
        self.links[chain.first].previous = cell + 1
        chain.first = cell + 1
        chain.size += 1

    @expanded
    def remove(self, window: Window, cell: int) -> None:
        """Let a cell go, and follow the last one, which is about to take its position."""
        ids = window.cells.entries.ids
        last = window.cells.size - 1
        self._unlink(ids[cell, -1], cell)
        if last != cell:
            self._unlink(ids[last, -1], last)
            self.add(ids[last, -1], cell)

    @compiled
    def _unlink(self, period: int, cell: int) -> None:
        chain = self.chains[period, _chain_of(cell)]
        own = self.links[cell + 1]
        self.links[own.previous].following = own.following
        self.links[own.following].previous = own.previous
        if not own.previous:
            chain.first = own.following
        chain.size -= 1


@entry
def _add_all(chains: PeriodChains, window: Window) -> None:
    for cell in range(window.cells.size):
        chains.add(window.cells.entries.ids[cell, -1], cell)


@entry
def _follow(chains: PeriodChains, firsts: np.ndarray, positions: np.ndarray) -> None:
    at = 0
    for link in firsts:
        while link:
            positions[at] = link - 1
            link = chains.links[link].following
            at += 1
