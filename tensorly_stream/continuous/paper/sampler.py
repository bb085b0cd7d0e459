"""The samples of SNSrnd and SNS+rnd (Algorithms 4 and 5)."""

import numpy as np

from tensorly_stream._compiled.state import IntMatrix, Keys, State, compiled, expanded
from tensorly_stream._numerics.products import Entries
from tensorly_stream._numerics.randomness import Random, draw
from tensorly_stream.continuous.window.cells import fingerprint, stir
from tensorly_stream.continuous.window.events import Window


class Sampler(State):
    """Draws cells of a slice evenly, empty ones included. `seen` is a hash set of this `round`'s draws."""

    keys: Keys
    kept: Keys
    seen: IntMatrix
    round: int
    random: Random

    def __init__(self, n_samples: int, random: Random) -> None:
        self.keys, self.random = np.zeros(n_samples, np.uint64), random
        self.kept = np.zeros(2 * n_samples, np.uint64)
        self.seen = np.zeros((32 << n_samples.bit_length(), 2), np.int64)

    @compiled
    def sample(self, window: Window, mode: int, row: int, out: Entries, start: int) -> int:
        """Write cells of a row's slice, drawn without replacement, to `out` from `start` on. Returns the end.

        Draws that hit the cells of the current event are dropped, as in the paper.
        """
        ids, keys, change = out.ids, self.keys, window.change.ids
        left, entered = fingerprint(change, window.first_change), fingerprint(change, window.last_change - 1)
        self.round += 1
        n_missing, stop = len(keys), start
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
                    self.kept[np.uint64(stop - start)] = key
                    stop += 1
        window.cells.look_up(self.kept, stop - start, out.values, start)
        return stop

    @expanded
    def propose(self, window: Window, mode: int, row: int, ids: np.ndarray, first: int, n_cells: int) -> None:
        """Write cells of a slice, drawn with replacement, to `ids` from `first` on, and their hashes to `keys`."""
        keys, roster, position = self.keys, window.roster, self.random.position
        for i in range(n_cells):
            keys[i] = 0
        for n in range(ids.shape[1]):
            if n == mode:
                for i in range(n_cells):
                    ids[np.uint64(first + i), n], keys[i] = row, stir(keys[i], row)
                continue
            size, choices = roster.sizes[n], roster.ids[n]
            for i in range(n_cells):
                position, index = draw(position, size)
                pick = choices[index]
                ids[np.uint64(first + i), n], keys[i] = pick, stir(keys[i], pick)
        self.random.position = position

    @expanded
    def is_repeat(self, key: np.uint64) -> bool:
        seen, size = self.seen, np.uint64(len(self.seen))
        slot = (key >> np.uint64(32)) * size >> np.uint64(32)
        while seen[slot, 0] == self.round:
            if seen[slot, 1] == np.int64(key):
                return True
            slot = slot + np.uint64(1) & size - np.uint64(1)
        seen[slot, 0], seen[slot, 1] = self.round, np.int64(key)
        return False
