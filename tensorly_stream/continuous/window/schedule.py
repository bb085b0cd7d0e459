"""When each row in the window next moves.

A time is a pair ``(lap, phase)``: whole periods, and the remainder. A row moves whenever the clock passes its
phase, so rows come due in a fixed rotation and one first-in, first-out ring keeps them in order at constant
cost. A late row does not fit at the back of the ring; it waits in a heap until its first move.
"""

from typing import Annotated, NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.state import Id, Record, State, compiled, expanded


class Move(NamedTuple):
    """A row in the window: when it next moves, the tile and period where it is until then, and its value."""

    lap: int
    phase: int
    tile: int
    period: int
    value: float


class StoredMove(Record):
    """A `Move` in a table."""

    lap: int
    phase: int
    tile: Id
    period: Id
    value: float


@inlined
def earlier(lap: int, phase: int, other_lap: int, other_phase: int) -> bool:
    """Return whether the first time is strictly before the second."""
    return (lap < other_lap) | ((lap == other_lap) & (phase < other_phase))


class Moves(State):
    """Holds `size` moves from position `front` on, and around the end. The capacity is a power of two."""

    table: Annotated[np.ndarray, StoredMove.table()]
    front: int
    size: int

    def __init__(self, capacity: int) -> None:
        self.table = StoredMove.zeros(capacity)

    def parts(self) -> list[np.ndarray]:
        """Return the moves before the end of the table, and those after it."""
        first = self.table[self.front : self.front + self.size]
        return [first, self.table[: self.size - len(first)]]

    def resized(self, capacity: int) -> "Moves":
        """Return a copy with another capacity."""
        new = Moves(capacity)
        np.concatenate(
            [part.view(np.uint8) for part in self.parts()], out=new.table[: self.size].view(np.uint8)
        )
        new.size = self.size
        return new

    @expanded
    def position(self, number: int) -> np.uint64:
        return np.uint64((self.front + number) & (len(self.table) - 1))

    @expanded
    def get(self, number: int) -> Move:
        stored = self.table[self.position(number)]
        return Move(stored.lap, stored.phase, signed(stored.tile), signed(stored.period), stored.value)

    @expanded
    def put(self, number: int, move: Move) -> None:
        stored = self.table[self.position(number)]
        stored.lap, stored.phase, stored.tile, stored.period, stored.value = move

    @expanded
    def append(self, move: Move) -> None:
        self.put(self.size, move)
        self.size += 1

    @expanded
    def drop_first(self) -> None:
        self.front = signed(self.position(1))
        self.size -= 1


@inlined
def _before(move: Move, other: Move) -> bool:
    return earlier(move.lap, move.phase, other.lap, other.phase)


class Schedule(State):
    """Every row in the window, by the time of its next move."""

    ring: Moves
    late: Moves

    @expanded
    def n_rows(self) -> int:
        return self.ring.size + self.late.size

    @expanded
    def get(self, number: int) -> Move:
        """Return one of the `n_rows`, counted in any fixed order."""
        return self.ring.get(number) if number < self.ring.size else self.late.get(number - self.ring.size)

    @expanded
    def has_room(self) -> bool:
        return (self.ring.size < len(self.ring.table)) & (self.late.size < len(self.late.table))

    @expanded
    def is_due(self, lap: int, phase: int) -> bool:
        """Return whether any row moves at or before a time."""
        first = self.ring.get(0)
        if self.ring.size and not earlier(lap, phase, first.lap, first.phase):
            return True
        return self.late.size > 0 and not earlier(
            lap, phase, self.late.table[0].lap, self.late.table[0].phase
        )

    @expanded
    def push(self, move: Move, may_be_late: bool) -> None:
        """Schedule a row. Only one that has just arrived can be late."""
        ring = self.ring
        if may_be_late and ring.size and _before(move, ring.get(ring.size - 1)):
            self.push_late(move)
        else:
            ring.append(move)

    @expanded
    def pop(self) -> Move:
        """Take out the row that moves first."""
        ring = self.ring
        move = ring.get(0)
        if self.late.size and (ring.size == 0 or _before(self.late.get(0), move)):
            return self.pop_late()
        ring.drop_first()
        return move

    @compiled
    def push_late(self, move: Move) -> None:
        heap = self.late
        hole = self.late.size
        heap.size += 1
        while hole and _before(move, heap.get((hole - 1) >> 1)):
            heap.put(hole, heap.get((hole - 1) >> 1))
            hole = (hole - 1) >> 1
        heap.put(hole, move)

    @compiled
    def pop_late(self) -> Move:
        heap = self.late
        hole = 0
        heap.size -= 1
        first = heap.get(0)
        last = heap.get(heap.size)
        while 2 * hole + 1 < heap.size:
            child = 2 * hole + 1
            child += child + 1 < heap.size and _before(heap.get(child + 1), heap.get(child))
            if not _before(heap.get(child), last):
                break
            heap.put(hole, heap.get(child))
            hole = child
        heap.put(hole, last)
        return first
