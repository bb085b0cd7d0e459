"""The bounded tables of series, and of what each did in each slot.

A series is a cell, the total of one label, or the stream's total, which is series 0. Tables only grow in kernels.
Python makes room by building new ones, without what has faded.
"""

from typing import Annotated

import numpy as np
from numba import types

from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros
from tensorly_stream._compiled.state import IdMatrix, Ids, Keys, Matrix, State, compiled, expanded
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream.continuous.scoring import track, values

#: In place of an index: the series sums over the mode, or its label there has been forgotten.
ALL, FORGOTTEN = 2**32 - 1, 2**32 - 2
#: Sources of a series' usual share of the stream, after its level: low-rank, each cycle, and the last turn.
N_SOURCES = MAX_CYCLES + 2

# Columns of a series. Those from SERIAL to POOL last; the others matter only for two steps.
#: The number of the moment in which it last had a row. Its rows there: those not explained by a finer series,
#: those of them that were on time, and those learnt. Then the count past which it is flagged.
OPENED, COUNT, SEEN, LEARNT, BOUND = range(5)
#: What an excess is measured against, in the step and in a burst: a count, and its variance over that count.
USUAL, DISPERSION, BURST_USUAL, BURST_DISPERSION = range(5, 9)
#: The part of the step with its last row, its rows there and in the part before, and the most in two parts.
PART, IN_PART, IN_PART_BEFORE, BURST = range(9, 13)
#: The positions of its first and last rows in the step; the step of its last late row, and the late rows there.
FIRST, LAST, LATE_STEP, LATE_SEEN = range(13, 17)
#: The rows expected, and the highest score with its reason and position. Then the same for the step with rows before.
EXPECTED, PEAK, PEAK_REASON, PEAK_POSITION, OPENED_BEFORE = range(17, 22)
BEFORE = OPENED_BEFORE + 1 - EXPECTED
#: A number that no other series ever has, the tick as of which the rest is faded, and steps in a row past BOUND.
SERIAL, TICK, RUN = range(26, 29)
#: Faded rows; recent rows, and what they are divided by to give a share; two sums of the stream's, as they were.
MASS, RECENT, EXPOSURE, STREAM_RECENT, STREAM_SQUARES = range(29, 34)
#: The most ticks that it has lately gone without a row.
PAUSE = 34
#: Faded sums for the excess variance near and far and for the share of rows in a burst, each with its divisor.
#: Pools have the same five.
SCATTER = 35
NEAR_EXCESS, FAR_EXCESS, EXCESS_WEIGHT, BUNCHED, BUNCHED_WEIGHT, N_SCATTER = range(6)
#: How EXPECTED came about: its pool; its usual share; its recent share over that, and how sure that is; and
#: the share by each source, or -1.
POOL, USUAL_SHARE, RATIO, SIGNIFICANCE, SOURCES = range(40, 45)
WIDTH = SOURCES + N_SOURCES

# Columns of a slot's entry: the visit as of which MASS is faded; the rows of that turn, as learnt and as they came;
# and the positions of the first and last.
VISIT, SLOT_MASS, TURN_MASS, TURN_RAW, TURN_FIRST, TURN_LAST, SLOT_WIDTH = range(7)
#: A slot's key is its series' SERIAL shifted by this many bits, plus the slot.
SLOT_BITS = 13

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_Singles = Annotated[np.ndarray, types.float32[:, ::1]]


@inlined
def _bucket(key: np.uint64, heads: np.ndarray) -> np.uint64:
    return (key * _MULTIPLIER >> np.uint64(32)) * np.uint64(len(heads)) >> np.uint64(32)


class Series(State):
    """Series in the order of their first rows, under a hash table with linear probing.

    A row of `ids` has the index in each mode and then, for a cell, the position of each label's total, which
    is the cell itself if there is one mode.
    Only labels use `loadings`, and only cells `tracks`, which has no columns if rows have no values.
    """

    n_modes: int
    size: int
    #: The size at which room is made.
    limit: int
    ids: IdMatrix
    rows: Matrix
    loadings: Matrix
    tracks: Matrix
    heads: Ids
    #: The series with rows in the open step.
    opened: Ids
    n_opened: int

    def __init__(self, n_modes: int, has_values: bool, capacity: int) -> None:
        self.n_modes, self.ids = n_modes, np.zeros((capacity, 2 * n_modes), np.uint32)
        self.rows, self.loadings = aligned_zeros((capacity, WIDTH)), aligned_zeros((capacity, LANES))
        self.tracks = aligned_zeros((capacity, values.WIDTH * has_values))
        self.heads, self.opened = np.zeros(2 * capacity, np.uint32), np.zeros(capacity, np.uint32)

    @compiled
    def probe(self, indices: np.ndarray) -> int:
        """Return the place in `heads` of the series with these indices, or the empty one where it would go."""
        key = np.uint64(0)
        for mode in range(self.n_modes):
            key = (key ^ key >> np.uint64(29)) * _MULTIPLIER + np.uint64(indices[np.uint64(mode)])
        at = _bucket(key ^ key >> np.uint64(29), self.heads)
        while self.heads[at]:
            own, mode = self.ids[self.heads[at] - np.uint64(1)], 0
            while own[np.uint64(mode)] == indices[np.uint64(mode)]:
                mode += 1
                if mode == self.n_modes:
                    return signed(at)
            at = (at + np.uint64(1)) & np.uint64(len(self.heads) - 1)
        return signed(at)

    @expanded
    def find(self, indices: np.ndarray) -> int:
        """Return the position of a series, or -1."""
        return signed(self.heads[np.uint64(self.probe(indices))]) - 1


class Slots(State):
    """What each series did in each slot in which it had rows. `means` are the slots of the tracks of values."""

    size: int
    limit: int
    keys: Keys
    entries: _Singles
    means: Matrix
    heads: Ids

    def __init__(self, has_values: bool, capacity: int) -> None:
        self.keys, self.heads = np.zeros(capacity, np.uint64), np.zeros(2 * capacity, np.uint32)
        self.entries = np.zeros((capacity, SLOT_WIDTH), np.float32)
        self.means = np.zeros((capacity, track.SLOT_WIDTH * has_values))

    @compiled
    def find(self, serial: float, slot: float, create: int) -> int:
        """Return the position of an entry. If there is none, return -1 or `create` it."""
        key = np.uint64(signed(serial) << SLOT_BITS | signed(slot))
        at = _bucket(key, self.heads)
        while self.heads[at]:
            if self.keys[self.heads[at] - np.uint64(1)] == key:
                return signed(self.heads[at]) - 1
            at = (at + np.uint64(1)) & np.uint64(len(self.heads) - 1)
        if not create:
            return -1
        self.keys[np.uint64(self.size)] = key
        self.size += 1
        self.heads[at] = self.size
        return self.size - 1


@entry
def rehash(series: Series, slots: Slots, n_series: int, n_slots: int) -> None:
    """Index the first rows of new tables, which Python has filled."""
    for position in range(n_series):
        series.heads[series.probe(series.ids[position])] = position + 1
    for position in range(n_slots):
        key = signed(slots.keys[position])
        slots.find(float(key >> SLOT_BITS), float(key & (1 << SLOT_BITS) - 1), 1)
