"""Which factor rows exist, and which of them the window uses."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._compiled.state import IdMatrix, Ids, IntMatrix, Ints, State, expanded, resized


class Roster(State):
    """Gives each index of each mode an id, its row in the solver's one factor array.

    The periods are ids ``0 .. n_periods - 1``; the other modes get blocks of ids as they grow. No result depends
    on an id's value. ``sizes[mode]`` counts the indices that have arrived so far.

    ``live[mode, :n_live[mode]]`` lists the rows that may be non-zero, so that upkeep follows the window and not
    every label ever seen. A row joins when an event names it; the solver retires it once it has no `support`
    (rows of the stream in the window) and is zero.
    """

    ids: IdMatrix
    sizes: Ints
    live: IdMatrix
    n_live: Ints
    listed: Ids
    support: Ids
    last_times: IntMatrix

    def __init__(self, n_modes: int, n_periods: int) -> None:
        self.ids = np.tile(np.arange(n_periods, dtype=np.uint32), (n_modes + 1, 1))
        self.live = self.ids.copy()
        self.sizes = np.array([0] * n_modes + [n_periods], np.int64)
        self.n_live = self.sizes.copy()
        self.listed, self.support = np.ones(n_periods, np.uint32), np.ones(n_periods, np.uint32)
        self.last_times = np.zeros((n_periods, 2), np.int64)
        self.allotted: list[int] = self.sizes.tolist()
        self.n_ids = n_periods

    def allot(self, sizes: Sequence[int]) -> None:
        """Make sure that the first ``sizes[mode]`` indices of each mode have ids."""
        for mode, size in enumerate(sizes):
            old = self.allotted[mode]
            if size <= old:
                continue
            new = max(size, old + old // 4 + 16)
            if new > self.ids.shape[1]:
                padding = (0, 0), (0, new - self.ids.shape[1])
                self.ids, self.live = np.pad(self.ids, padding), np.pad(self.live, padding)
            self.ids[mode, old:new] = np.arange(self.n_ids, self.n_ids + new - old)
            self.allotted[mode] = new
            self.n_ids += new - old
        if self.n_ids > len(self.listed):
            capacity = max(self.n_ids, len(self.listed) * 3 // 2)
            self.listed, self.support = resized(self.listed, capacity), resized(self.support, capacity)
            self.last_times = resized(self.last_times, capacity)

    def grown(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with one for each id. Only live ones are copied, so the cost follows the window."""
        new = aligned_zeros((len(self.listed), *rows.shape[1:]), rows.dtype)
        live = np.flatnonzero(self.listed[: len(rows)])
        for block in np.array_split(live, len(live) // 1024 + 1):
            new[block] = rows[block]
        return new

    def of_mode(self, mode: int) -> np.ndarray:
        """Return the ids of a mode, by index."""
        return self.ids[mode, : self.sizes[mode]]

    def to_indices(self, ids: np.ndarray) -> np.ndarray:
        """Translate ids, one column per mode, to indices."""
        indices = np.empty(ids.shape, np.int64)
        for mode in range(ids.shape[1]):
            own = self.of_mode(mode)
            if len(ids) < len(own) // 16:
                indices[:, mode] = np.searchsorted(own, ids[:, mode])
            else:
                index_of = np.empty(self.n_ids, np.uint32)
                index_of[own] = np.arange(len(own))
                indices[:, mode] = index_of[ids[:, mode]]
        return indices

    def to_ids(self, indices: np.ndarray) -> np.ndarray:
        """Translate indices, one column per mode, to ids."""
        return np.ascontiguousarray(self.ids[np.arange(indices.shape[1]), indices])

    def enlist(self, mode: int, ids: np.ndarray) -> None:
        """Add distinct rows to the live ones."""
        ids = ids[self.listed[ids] == 0]
        self.listed[ids] = 1
        self.live[mode, self.n_live[mode] : self.n_live[mode] + len(ids)] = ids
        self.n_live[mode] += len(ids)

    @expanded
    def enter(self, mode: int, index: int) -> int:
        """Count an arrival at an index, and return its id."""
        row = self.ids[mode, index]
        self.sizes[mode] = max(self.sizes[mode], index + 1)
        self.support[row] += 1
        if not self.listed[row]:
            self.listed[row] = 1
            self.live[mode, self.n_live[mode]] = row
            self.n_live[mode] += 1
        return row

    @expanded
    def retire(self, mode: int, position: int) -> None:
        """Take a row off the live list; the last one takes its position."""
        self.listed[self.live[mode, position]] = 0
        self.n_live[mode] -= 1
        self.live[mode, position] = self.live[mode, self.n_live[mode]]
