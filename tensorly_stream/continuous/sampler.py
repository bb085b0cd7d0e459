"""The samples of SNSrnd and SNS+rnd (Algorithms 4 and 5)."""

import numpy as np

from tensorly_stream._core.lanes import LANES, load, store
from tensorly_stream._core.state import IntMatrix, State, compiled, expanded
from tensorly_stream.continuous.cells import fingerprint
from tensorly_stream.continuous.products import Entries, Factors
from tensorly_stream.continuous.randomness import Random
from tensorly_stream.continuous.window import Window


class Sampler(State):
    """Draws cells of a slice, empty ones included, and finds the model's error on each before the event.

    The last ``order + 1`` rows of the factors hold the old versions of the rows that the event touches: one for
    each mode but time, then one for each side of the change. `seen` is a hash set of this `round`'s draws.
    """

    samples: Entries
    before: Entries
    seen: IntMatrix
    round: int
    random: Random

    def __init__(self, n_samples: int, order: int, random: Random) -> None:
        # The change itself is appended to the samples.
        self.samples, self.before = Entries(n_samples + 2, order), Entries(n_samples + 2, order)
        self.seen = np.zeros((16 << n_samples.bit_length(), 2), np.int64)
        self.random = random

    @compiled
    def remember(self, window: Window, factors: Factors) -> None:
        """Copy the rows that the current event is about to change."""
        rows, ids, last = factors.rows, window.change.ids, window.change.ids.shape[1] - 1
        for slot in range(last + 2):
            row = ids[window.first_change, slot] if slot < last else ids[slot - last, last]
            for column in range(0, factors.width, LANES):
                store(rows, len(rows) - last - 2 + slot, column, load(rows, row, column, LANES))

    @expanded
    def is_repeat(self, key: np.uint64) -> bool:
        seen, mask = self.seen, np.uint64(len(self.seen) - 1)
        slot = key >> np.uint64(36) & mask
        while seen[slot, 0] == self.round:
            if seen[slot, 1] == np.int64(key):
                return True
            slot = slot + np.uint64(1) & mask
        seen[slot, 0], seen[slot, 1] = self.round, np.int64(key)
        return False

    @compiled
    def draw(self, window: Window, factors: Factors, mode: int, row: int) -> int:
        """Fill `samples` from the slice of a row, without replacement, and return how many were kept.

        Draws that hit the changed cells are dropped, as in the paper.
        """
        ids, before, change = self.samples.ids, self.before.ids, window.change.ids
        roster, cells, last = window.roster, window.cells, ids.shape[1] - 1
        first, final = np.uint64(window.first_change), np.uint64(window.last_change - 1)
        spare = len(factors.rows) - last - 2
        left, entered = fingerprint(change, np.int64(first)), fingerprint(change, np.int64(final))
        self.round += 1
        n_drawn, n_kept = 0, 0
        while n_drawn < len(ids) - 2:
            slot = np.uint64(n_kept)
            for n in range(last + 1):
                pick = row if n == mode else np.int64(roster.ids[n, np.uint64(self.random.below(roster.sizes[n]))])
                old = spare + n if pick == change[first, n] else pick
                if n == last:
                    old = spare + n + np.int64(first) if pick == change[first, n] else pick
                    old = spare + n + np.int64(final) if pick == change[final, n] else old
                ids[slot, n], before[slot, n] = pick, old
            key = fingerprint(ids, n_kept)
            if self.is_repeat(key):
                continue
            n_drawn += 1
            if key != left and key != entered:
                cell = cells.find(ids, n_kept, key)
                self.samples.values[slot] = cells.entries.values[np.uint64(cell)] if cell >= 0 else 0.0
                n_kept += 1
        for sample in range(n_kept):
            self.samples.values[sample] -= factors.value(self.before, sample, factors.rows, before[sample, last])
        return n_kept
