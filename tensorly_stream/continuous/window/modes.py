"""Which factor rows exist, and which of them the window uses."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._compiled.state import IdMatrix, Ints, Record, State, expanded, resized

_LONG_AGO = -(2**62)


class Usage(Record):
    """What the window makes of one id."""

    #: The stream's rows in the window that name it.
    support: int
    #: Its position among the live ids of its mode, plus one; or 0.
    place: int
    #: The clock when the last of them arrived.
    lap: int
    phase: int


class Modes(State):
    """Gives each index of each mode an id, its row in the solver's one factor array.

    The periods are ids ``0 .. n_periods - 1``; the other modes get blocks of ids as they grow. No result depends
    on an id's value. ``sizes[mode]`` counts the indices that have arrived so far.

    ``live[mode, :n_live[mode]]`` lists the ids whose rows may be non-zero, so that upkeep follows the window and not
    every label ever seen. An id joins when an event names it; the solver retires it once it has no support and its
    row is zero.
    """

    ids: IdMatrix
    sizes: Ints
    live: IdMatrix
    n_live: Ints
    usage: Annotated[np.ndarray, Usage.table()]

    def __init__(self, n_modes: int, n_periods: int) -> None:
        self.ids = np.tile(np.arange(n_periods, dtype=np.uint32), (n_modes + 1, 1))
        self.live = self.ids.copy()
        self.sizes = np.array([0] * n_modes + [n_periods], np.int64)
        self.n_live = self.sizes.copy()
        self.usage = np.ones(n_periods, Usage.dtype)
        self.usage["place"] += np.arange(n_periods)
        self.allotted: list[int] = self.sizes.tolist()

    def allot(self, sizes: Sequence[int]) -> None:
        """Make sure that the first ``sizes[mode]`` indices of each mode have ids."""
        for mode, size in enumerate(sizes):
            old = self.allotted[mode]
            n_ids = sum(self.allotted)
            if size <= old:
                continue
            new = max(size, old + old // 4 + 16)
            ids = self.ids
            live = self.live
            usage = self.usage
            if new > ids.shape[1]:
                ids, live = (np.pad(array, ((0, 0), (0, new - ids.shape[1]))) for array in (ids, live))
            if n_ids + new - old > len(usage):
                usage = resized(usage, max(n_ids + new - old, len(usage) * 3 // 2))
            ids[mode, old:new] = np.arange(n_ids, n_ids + new - old)
            usage["lap"][n_ids : n_ids + new - old] = _LONG_AGO
            self.ids = ids
            self.live = live
            self.usage = usage
            self.allotted[mode] = new

    def grown(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with one for each id. Only live ones are copied, so the cost follows the window."""
        if len(rows) == len(self.usage):
            return rows
        new = aligned_zeros((len(self.usage), *rows.shape[1:]), rows.dtype)
        live = np.flatnonzero(self.usage["place"][: len(rows)])
        for block in np.array_split(live, len(live) // 1024 + 1):
            new[block] = rows[block]
        return new

    def of_mode(self, mode: int) -> np.ndarray:
        """Return the ids of a mode, by index. They rise."""
        return self.ids[mode, : self.sizes[mode]]

    def live_of(self, mode: int) -> np.ndarray:
        """Return the live ids of a mode."""
        return self.live[mode, : self.n_live[mode]]

    def last_seen(self, ids: np.ndarray) -> np.ndarray:
        """Return the clock when each id last had an arrival, as (lap, phase)."""
        return np.column_stack([self.usage["lap"][ids], self.usage["phase"][ids]])

    def to_indices(self, ids: np.ndarray) -> np.ndarray:
        """Translate ids, one column for each of the first modes, to indices. An id of another mode gives any."""
        indices = np.empty(ids.shape, np.int64)
        for mode in range(ids.shape[1]):
            indices[:, mode] = self.to_indices_of(mode, ids[:, mode])
        return indices

    def to_indices_of(self, mode: int, ids: np.ndarray) -> np.ndarray:
        """Translate ids of one mode to indices."""
        own = self.of_mode(mode)
        if len(ids) < len(self.usage) // 16:
            return np.searchsorted(own, ids).astype(np.uint32)
        index_of = np.zeros(len(self.usage), np.uint32)
        index_of[own] = np.arange(len(own))
        return index_of.take(ids)

    def to_ids(self, indices: np.ndarray) -> np.ndarray:
        """Translate indices, one column for each of the first modes, to ids."""
        return np.ascontiguousarray(self.ids[np.arange(indices.shape[1]), indices])

    def enlist(self, mode: int, ids: np.ndarray) -> None:
        """Make distinct ids live."""
        ids = ids[self.usage["place"][ids] == 0]
        self.usage["place"][ids] = self.n_live[mode] + 1 + np.arange(len(ids))
        self.live[mode, self.n_live[mode] : self.n_live[mode] + len(ids)] = ids
        self.n_live[mode] += len(ids)

    @expanded
    def enter(self, mode: int, index: int, lap: int, phase: int) -> int:
        """Count an arrival at an index, and return its id."""
        own = np.uint64(mode)
        row = self.ids[own, np.uint64(index)]
        usage = self.usage[row]
        usage.support += 1
        usage.lap = lap
        usage.phase = phase
        if not usage.place:
            usage.place = self.n_live[own] + 1
            self.sizes[own] = max(self.sizes[own], index + 1)
            self.live[own, self.n_live[own]] = row
            self.n_live[own] += 1
        return row

    @expanded
    def retire(self, mode: int, position: int) -> None:
        """Take an id off the live list; the last one takes its position."""
        self.n_live[mode] -= 1
        last = self.live[mode, self.n_live[mode]]
        self.usage[last].place = position + 1
        self.usage[self.live[mode, position]].place = 0
        self.live[mode, position] = last
