"""The bounded tables of series, of their visits, and of what each did in each slot.

A series is a cell, the total of one label, or the stream's total, which is series 0. A visit is a series in a step
in which it has rows. Tables only fill in kernels; Python makes room by building new ones.
"""

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros
from tensorly_stream._compiled.state import (
    IdMatrix,
    Ids,
    Ints,
    Keys,
    Matrix,
    SingleMatrix,
    State,
    compiled,
    expanded,
)
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream.continuous.scoring import delays, track

#: In place of an index: the series sums over the mode, or its label there has been forgotten.
ALL, FORGOTTEN = 2**32 - 1, 2**32 - 2
#: Sources of a series' usual share of the stream, after its level: low-rank, each cycle, and the last turn.
N_SOURCES = MAX_CYCLES + 2

#: Pools of each kind of series; see `pools.band_of`.
N_POOLS = 8

# Columns of a series.
#: A number that no other series ever has, and the tick as of which the rest is faded.
SERIAL, TICK = range(2)
#: Faded rows; recent rows, and what they are divided by to give a share; the stream's recent rows, as they were.
MASS, RECENT, EXPOSURE, STREAM_RECENT = range(2, 6)
#: The most ticks that it has lately gone without a row; its latest visits in a row that were past their BOUND;
#: the faded number of its visits that were far from its usual count.
PAUSE, RUN, AWAY = range(6, 9)
#: Faded sums for the excess variance near and far and for the share of rows in a burst, each with its divisor.
#: Pools have the same five.
SCATTER = 9
NEAR_EXCESS, FAR_EXCESS, EXCESS_WEIGHT, BUNCHED, BUNCHED_WEIGHT, N_SCATTER = range(6)
#: The `moments.WALL` of its first row, and the stream's faded rows from before that. These are negative until the
#: series has shown that it joined then, and was not merely quiet.
BIRTH, BEFORE = range(SCATTER + N_SCATTER, SCATTER + N_SCATTER + 2)
WIDTH = 2 * LANES

# Columns of a visit.
#: Its rows that no finer series explains, those of them that were on time, and those learnt.
COUNT, SEEN, LEARNT = range(3)
#: The part of the step with its last row, its rows there and in the part before, and the most in two parts.
PART, IN_PART, IN_PART_BEFORE, BURST = range(3, 7)
#: The position of its last row; its highest score, with that row's reason, kind and position.
LAST, PEAK, PEAK_REASON, PEAK_KIND, PEAK_POSITION = range(7, 12)
#: The step of its last late row, and the late rows there; the sum of its values' errors.
LATE_STEP, LATE_SEEN, ERRORS, N_TALLIES = range(12, 16)
#: The position of its first row; the count past which it is flagged, and the most rows that are learnt.
FIRST, BOUND, QUOTA = range(N_TALLIES, 18)
#: What an excess is measured against, in the step and in a burst: a count, and its variance over that count.
USUAL, DISPERSION, BURST_USUAL, BURST_DISPERSION = range(18, 22)
#: The rows expected, the value expected of each, and the tail of the count.
EXPECTED, EXPECTED_VALUE, TAIL = 22, 23, 24
#: How EXPECTED came about: its pool; its usual share, and the part of it that newcomers have left; its recent
#: share over that, and how sure that is; and the share by each source, or -1.
POOL, USUAL_SHARE, ROOM, RATIO, SIGNIFICANCE, SOURCES = range(25, 31)
VISIT_WIDTH = SOURCES + N_SOURCES

# Columns of a slot's entry, after its key: the slot's number of turns with rows, as of which SLOT_MASS is faded; the
# rows of that turn, as learnt and as they came; and the positions of the first and last.
TURN, SLOT_MASS, TURN_MASS, TURN_RAW, TURN_FIRST, TURN_LAST, SLOT_WIDTH = range(2, 9)
#: A slot's key is its series' SERIAL shifted by this many bits, plus the slot.
SLOT_BITS = 13
#: Added to a SERIAL for the entries that have only the series' late rows, in the shortest cycle.
LATE_SERIAL = 1
_WORDS = SLOT_WIDTH // 2

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _bucket(key: np.uint64, n_buckets: int) -> np.uint64:
    mixed = key * _MULTIPLIER
    return ((mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER >> np.uint64(32)) * np.uint64(
        n_buckets
    ) >> np.uint64(32)


class Series(State):
    """Series in the order of their first rows, under a hash table with linear probing.

    A row of `ids` has the index in each mode; then the position of each label's total, which for a label or with one
    mode is the series itself; then its place among each half of the `Visits`, which may be stale. Only labels use
    `loadings`, which has no columns without a season, and only cells `tracks`, which has none if rows have no values.
    Room is made at `limit`.
    """

    n_modes: int
    size: int
    limit: int
    ids: IdMatrix
    rows: Matrix
    loadings: Matrix
    tracks: Matrix
    delays: Matrix
    heads: Ids
    #: `heads` as one column.
    head_rows: IdMatrix

    def __init__(self, n_modes: int, track_width: int, n_components: int, capacity: int) -> None:
        self.n_modes, self.ids = n_modes, np.zeros((capacity, 2 * n_modes + 2), np.uint32)
        self.rows, self.loadings = aligned_zeros((capacity, WIDTH)), aligned_zeros((capacity, n_components))
        self.tracks, self.heads = aligned_zeros((capacity, track_width)), np.zeros(2 * capacity, np.uint32)
        self.head_rows, self.delays = self.heads.reshape(-1, 1), np.zeros((capacity, delays.WIDTH))

    @expanded
    def bucket(self, indices: np.ndarray) -> np.uint64:
        key = np.uint64(0)
        for mode in range(self.n_modes):
            key = key * _MULTIPLIER + np.uint64(indices[np.uint64(mode)])
        return _bucket(key, len(self.heads))

    @compiled
    def probe(self, indices: np.ndarray) -> int:
        """Return the place in `heads` of the series with these indices, or the empty one where it would go."""
        at = self.bucket(indices)
        while self.heads[at]:
            own, mode = self.ids[self.heads[at] - np.uint64(1)], 0
            while own[np.uint64(mode)] == indices[np.uint64(mode)]:
                mode += 1
                if mode == self.n_modes:
                    return signed(at)
            at = (at + np.uint64(1)) & np.uint64(len(self.heads) - 1)
        return signed(at)

    @expanded
    def member(self, cell: int, kind: int) -> int:
        """Return the position of a cell for kind 0, of its label's total for ``1 + mode``, and else the stream's."""
        if kind > self.n_modes:
            return 0
        return signed(self.ids[np.uint64(cell), np.uint64(self.n_modes + kind - 1)]) if kind else cell


class Visits(State):
    """The visits of the latest two moments, each in its half. `owners` has the position of each one's series."""

    capacity: int
    sizes: Ints
    owners: IdMatrix
    rows: Matrix

    def __init__(self, capacity: int) -> None:
        self.capacity, self.sizes = capacity, np.zeros(2, np.int64)
        self.owners, self.rows = (
            np.zeros((2, capacity), np.uint32),
            aligned_zeros((2 * capacity, VISIT_WIDTH)),
        )

    @expanded
    def find(self, series: Series, position: int, half: int) -> int:
        """Return the row of a series' visit, or -1."""
        own = np.uint64(half)
        place = series.ids[np.uint64(position), np.uint64(2 * series.n_modes + half)]
        is_there = place < self.sizes[own] and self.owners[own, place] == position
        return half * self.capacity + place if is_there else -1

    @expanded
    def add(self, series: Series, position: int, half: int) -> int:
        place = self.sizes[half]
        series.ids[position, 2 * series.n_modes + half], self.owners[half, place] = place, position
        self.sizes[half] = place + 1
        return half * self.capacity + place


class Slots(State):
    """What each series did in each slot in which it had rows: a hash table with linear probing.

    `words` is `entries` seen as keys, so that a look-up touches one cache line. `means` are the slots of the tracks
    of values. Room is made at `limit`.
    """

    size: int
    limit: int
    entries: SingleMatrix
    words: Keys
    means: Matrix

    def __init__(self, has_values: bool, capacity: int) -> None:
        self.entries = aligned_zeros((capacity, SLOT_WIDTH), np.float32)
        self.words = self.entries.view(np.uint64).reshape(-1)
        self.means = np.zeros((capacity, track.SLOT_WIDTH * has_values))

    def keys(self) -> np.ndarray:
        """Return the key in each place, which is 0 if it is empty."""
        return self.words[::_WORDS].view(np.int64)

    @expanded
    def key(self, serial: float, slot: float) -> np.uint64:
        return np.uint64(signed(serial) << SLOT_BITS | signed(slot))

    @expanded
    def fetch(self, serial: float, slot: float) -> None:
        """Start fetching an entry from memory."""
        at = _bucket(self.key(serial, slot), len(self.entries))
        prefetch(self.entries, at, 0)
        prefetch(self.means, at, 0)

    @compiled
    def find(self, serial: float, slot: float, create: int) -> int:
        """Return the place of an entry. If there is none, return -1 or `create` it."""
        key = self.key(serial, slot)
        at = _bucket(key, len(self.entries))
        while self.words[at * np.uint64(_WORDS)] != key:
            if not self.words[at * np.uint64(_WORDS)]:
                if not create:
                    return -1
                self.words[at * np.uint64(_WORDS)] = key
                self.size += 1
                break
            at = (at + np.uint64(1)) & np.uint64(len(self.entries) - 1)
        return signed(at)


@entry
def index_series(series: Series) -> None:
    """Index a new table, which Python has filled."""
    for position in range(series.size):
        series.heads[series.probe(series.ids[position])] = position + 1


@entry
def copy_slots(slots: Slots, keys: np.ndarray, entries: np.ndarray, means: np.ndarray) -> None:
    """Put entries into a new table."""
    for row in range(len(keys)):
        place = slots.find(keys[row] >> SLOT_BITS, keys[row] & (1 << SLOT_BITS) - 1, 1)
        for column in range(TURN, SLOT_WIDTH):
            slots.entries[place, column] = entries[row, column - TURN]
        for column in range(means.shape[1]):
            slots.means[place, column] = means[row, column]


@entry
def find_series(series: Series, indices: np.ndarray, positions: np.ndarray) -> None:
    """Write the position of each series, or -1."""
    for row in range(len(indices)):
        positions[row] = signed(series.heads[series.probe(indices[row])]) - 1
