"""The samples of SNSrnd and SNS+rnd (Algorithms 4 and 5)."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.state import IdMatrix, Keys, Record, State, compiled, expanded
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream._numerics.randomness import Random, draw
from tensorly_stream.continuous.window.cells import WindowCells, stir
from tensorly_stream.continuous.window.window import Window


@inlined
def _fingerprint(ids: np.ndarray, row: int) -> np.uint64:
    """Hash the cell ``ids[row]``."""
    key = np.uint64(0)
    for mode in range(ids.shape[1]):
        key = stir(key, ids[np.uint64(row), mode])
    return key


class _Draw(Record):
    """The hash of a cell, and the round in which it was drawn."""

    round: int
    key: int


class Sampler(State):
    """Draws cells of a slice evenly, empty ones included. `seen` is a hash set of this `round`'s draws."""

    keys: Keys
    likely: IdMatrix
    seen: Annotated[np.ndarray, _Draw.table()]
    round: int
    random: Random

    def __init__(self, n_samples: int, random: Random) -> None:
        self.keys = np.zeros(n_samples, np.uint64)
        self.random = random
        self.likely = np.zeros((n_samples, 2), np.uint32)
        self.seen = _Draw.zeros(32 << n_samples.bit_length())

    @compiled
    def sample(self, window: Window, mode: int, row: int, out: IdEntries, start: int) -> int:
        """Write cells of a row's slice, drawn without replacement, to `out` from `start` on. Returns the end.

        Draws that hit the cells of the current event are dropped, as in the paper.
        """
        ids = out.ids
        keys = self.keys
        change = window.change.ids
        left = _fingerprint(change, window.first_change)
        entered = _fingerprint(change, window.last_change - 1)
        self.round += 1
        n_missing = len(keys)
        stop = start
        while n_missing:
            self.propose(window, mode, row, ids, stop, n_missing)
            first = stop
            for proposal in range(n_missing):
                key = keys[proposal]
                if self.is_repeat(key):
                    continue
                n_missing -= 1
                if key != left and key != entered:
                    if stop != first + proposal:
                        for n in range(ids.shape[1]):
                            ids[stop, n] = ids[first + proposal, n]
                    stop += 1
        self.look_up(window.cells, out, start, stop)
        return stop

    @expanded
    def look_up(self, cells: WindowCells, out: IdEntries, start: int, stop: int) -> None:
        """Write the values of a range of `out`, most of whose cells are empty."""
        # Sifting takes no branches, so its trips to memory overlap.
        n_likely = 0
        for entry in range(start, stop):
            link = cells.heads[cells.bucket(out.ids, entry)]
            slot = np.uint64(n_likely)
            out.values[np.uint64(entry)] = 0.0
            self.likely[slot, 0] = entry
            self.likely[slot, 1] = link
            n_likely += link != 0
        for i in range(n_likely):
            entry = signed(self.likely[i, 0])
            tile = cells.search(out.ids, entry, self.likely[i, 1])
            cell = cells.at(tile, out.ids[entry, -1]) if tile >= 0 else -1
            out.values[entry] = cells.entries.values[max(cell, 0)] * (cell >= 0)

    @expanded
    def propose(self, window: Window, mode: int, row: int, ids: np.ndarray, first: int, n_cells: int) -> None:
        """Write cells of a slice, drawn with replacement, to `ids` from `first` on, and their hashes to `keys`."""
        keys = self.keys
        modes = window.modes
        position = self.random.position
        for i in range(n_cells):
            keys[i] = 0
        for n in range(ids.shape[1]):
            if n == mode:
                for i in range(n_cells):
                    ids[np.uint64(first + i), n] = row
                    keys[i] = stir(keys[i], row)
                continue
            size = modes.sizes[n]
            choices = modes.ids[n]
            for i in range(n_cells):
                position, index = draw(position, size)
                pick = choices[index]
                ids[np.uint64(first + i), n] = pick
                keys[i] = stir(keys[i], pick)
        self.random.position = position

    @expanded
    def is_repeat(self, key: np.uint64) -> bool:
        seen = self.seen
        size = np.uint64(len(self.seen))
        slot = (key >> np.uint64(32)) * size >> np.uint64(32)
        while seen[slot].round == self.round:
            if seen[slot].key == np.int64(key):
                return True
            slot = slot + np.uint64(1) & size - np.uint64(1)
        seen[slot].round = self.round
        seen[slot].key = np.int64(key)
        return False
