"""When each row in the window next moves.

A time is a pair ``(lap, phase)``: whole periods, and the remainder. A row moves whenever the clock passes its
phase, so rows come due in a fixed rotation and one first-in, first-out ring keeps them in order at constant
cost. A late row does not fit at the back of the ring; it waits in a heap until its first move.
"""

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import (
    Floats,
    IdMatrix,
    IntMatrix,
    State,
    capacity_for,
    compiled,
    expanded,
    resized,
)


@inlined
def earlier(lap: int, phase: int, other_lap: int, other_phase: int) -> bool:
    """Return whether the first time is strictly before the second."""
    return (lap < other_lap) | ((lap == other_lap) & (phase < other_phase))


class Records(State):
    """Rows of a stream: a time, a cell and a value each. `size` of them are in use."""

    times: IntMatrix
    ids: IdMatrix
    values: Floats
    size: int

    def __init__(self, length: int, order: int) -> None:
        self.times = np.zeros((length, 2), np.int64)
        self.ids = np.zeros((length, order), np.uint32)
        self.values = np.zeros(length)

    @classmethod
    def of(cls, times: np.ndarray, ids: np.ndarray, values: np.ndarray) -> "Records":
        """Wrap arrays, without copying them."""
        records = cls.__new__(cls)
        records.times, records.ids, records.values, records.size = times, ids, values, len(values)
        return records

    def make_room(self, n_records: int, first: int = 0) -> bool:
        """Size the storage for `n_records` and a few more. If it changes, record `first` becomes record 0."""
        capacity = capacity_for(n_records, len(self.values))
        if capacity == len(self.values):
            return False
        for name in "times", "ids", "values":
            old = getattr(self, name)
            front = old[first : first + self.size]
            new = resized(front, capacity)
            new[len(front) : self.size] = old[: self.size - len(front)]
            setattr(self, name, new)
        return True

    @expanded
    def put(self, position: int, source: "Records", source_position: int) -> None:
        here, there = np.uint64(position), np.uint64(source_position)
        self.times[here, 0], self.times[here, 1] = source.times[there, 0], source.times[there, 1]
        self.values[here] = source.values[there]
        for mode in range(self.ids.shape[1]):
            self.ids[here, mode] = source.ids[there, mode]

    @expanded
    def before(self, position: int, other: "Records", other_position: int) -> bool:
        here, there = np.uint64(position), np.uint64(other_position)
        return earlier(self.times[here, 0], self.times[here, 1], other.times[there, 0], other.times[there, 1])


class Schedule(State):
    """Every row in the window, by the time of its next move."""

    ring: Records
    front: int
    late: Records

    def __init__(self, order: int) -> None:
        self.ring, self.late = Records(0, order), Records(0, order)
        self.make_room(0)

    def make_room(self, n_more: int) -> None:
        """Size the storage for the rows there are, `n_more` on time, and a few of either kind."""
        if self.ring.make_room(self.ring.size + n_more, self.front):
            self.front = 0
        self.late.make_room(self.late.size)

    @expanded
    def n_rows(self) -> int:
        return self.ring.size + self.late.size

    @expanded
    def has_room(self) -> bool:
        return (self.ring.size < len(self.ring.values)) & (self.late.size < len(self.late.values))

    @expanded
    def push(self, row: Records) -> None:
        """Schedule the first record of `row`."""
        ring = self.ring
        back, mask = self.front + ring.size, len(ring.values) - 1
        if ring.size and row.before(0, ring, (back - 1) & mask):
            self.push_late(row)
        else:
            ring.put(back & mask, row, 0)
            ring.size += 1

    @expanded
    def is_due(self, lap: int, phase: int) -> bool:
        """Return whether any row moves at or before a time."""
        ring, late, front = self.ring, self.late, np.uint64(self.front)
        if ring.size and not earlier(lap, phase, ring.times[front, 0], ring.times[front, 1]):
            return True
        return late.size > 0 and not earlier(lap, phase, late.times[0, 0], late.times[0, 1])

    @expanded
    def pop(self, row: Records) -> None:
        """Take out the row that moves first, into the first record of `row`."""
        ring = self.ring
        if self.late.size and (ring.size == 0 or self.late.before(0, ring, self.front)):
            self.pop_late(row)
        else:
            row.put(0, ring, self.front)
            self.front = (self.front + 1) & (len(ring.values) - 1)
            ring.size -= 1

    @compiled
    def push_late(self, row: Records) -> None:
        heap = self.late
        hole = heap.size
        heap.size += 1
        while hole and row.before(0, heap, (hole - 1) >> 1):
            heap.put(hole, heap, (hole - 1) >> 1)
            hole = (hole - 1) >> 1
        heap.put(hole, row, 0)

    @compiled
    def pop_late(self, row: Records) -> None:
        heap = self.late
        row.put(0, heap, 0)
        heap.size -= 1
        hole = 0
        while 2 * hole + 1 < heap.size:
            child = 2 * hole + 1
            if child + 1 < heap.size and heap.before(child + 1, heap, child):
                child += 1
            if not heap.before(child, heap, heap.size):
                break
            heap.put(hole, heap, child)
            hole = child
        heap.put(hole, heap, heap.size)
