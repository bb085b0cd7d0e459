"""The continuous tensor model: Algorithm 1 of SliceNStitch."""

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.state import (
    Floats,
    IdMatrix,
    IntMatrix,
    State,
    capacity_for,
    compiled,
    expanded,
)
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream.continuous.window.cells import WindowCells
from tensorly_stream.continuous.window.modes import Modes
from tensorly_stream.continuous.window.schedule import Move, Moves, Schedule, earlier

#: Rows of `Window.change`: the cell that an event takes from, and the cell that it adds to.
LEFT = 0
ENTERED = 1
# The cells of a move are fetched this many moves early, and its tile twice as many.
_MOVES_AHEAD = 10
# Arrivals are read too slowly for the processor to see a stream in them, so they are fetched this many early.
_ROWS_AHEAD = 16
# So many cells fit in the processor's cache.
_N_CACHED = 4096


class Arrivals(State):
    """Rows of a stream, which name their cells by index. The first `n_done` of `size` are in the window."""

    times: IntMatrix
    indices: IdMatrix
    values: Floats
    size: int
    n_done: int

    def __init__(self, times: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        self.times = times
        self.indices = indices
        self.values = values
        self.size = len(values)


class Window(State):
    """The tensor window at the time ``(lap, phase)``.

    The current event changes the cells ``change[first_change:last_change]``: an arrival enters a cell, an expiry
    leaves one, and a shift does both.
    """

    cells: WindowCells
    schedule: Schedule
    modes: Modes
    n_periods: int
    lap: int
    phase: int
    n_events: int
    n_arrivals: int

    change: IdEntries
    first_change: int
    last_change: int
    #: The cell of a later arrival.
    coming: IdMatrix

    def __init__(self, n_modes: int, n_periods: int) -> None:
        self.modes = Modes(n_modes, n_periods)
        self.n_periods = n_periods
        self.change = IdEntries(2, n_modes + 1)
        self.coming = np.full((1, n_modes + 1), n_periods - 1, np.uint32)
        self.cells = WindowCells(n_modes + 1, n_periods, 0)
        self.schedule = Schedule()
        self.schedule.ring = Moves(0)
        self.schedule.late = Moves(0)
        self.make_room()

    def make_room(self, n_rows: int = 0, n_cells: int = 0) -> None:
        """Fit the storage to the window and a few more events, or this many more rows and cells.

        Each part is built whole before it takes the place of the old one, so a failure changes nothing.
        """
        schedule = self.schedule
        old = self.cells
        for name, n_more in ("ring", n_rows), ("late", 0):
            moves = getattr(schedule, name)
            if (capacity := capacity_for(moves.size + n_more, len(moves.table))) != len(moves.table):
                setattr(schedule, name, moves.resized(capacity))
        if (capacity := capacity_for(old.size + n_cells, len(old.books))) == len(old.books):
            return
        new = WindowCells(len(self.modes.sizes), self.n_periods, capacity)
        new.add_empty(old.entries.ids[: old.size])
        new.entries.values[: old.size] = old.entries.values[: old.size]
        for field in "residue", "n_rows":
            new.books[field][: old.size] = old.books[field][: old.size]
        renumbered = np.zeros(old.n_tiles + 1, np.uint32)
        renumbered[old.books["tile"][: old.size]] = new.books["tile"][: old.size]
        ring_tiles = renumbered[schedule.ring.table["tile"]]
        late_tiles = renumbered[schedule.late.table["tile"]]
        self.cells = new
        schedule.ring.table["tile"] = ring_tiles
        schedule.late.table["tile"] = late_tiles

    def load(self, rows: Arrivals, n_late: int = 0) -> None:
        """Put rows into an empty window, in the order of their next moves but for the last `n_late`, a heap."""
        while rows.n_done < rows.size:
            self.make_room(rows.size - rows.n_done)
            _load(self, rows)
        ring = self.schedule.ring
        ring.front = rows.size - n_late
        ring.size = n_late
        self.schedule.late = ring.resized(capacity_for(n_late, 0))
        ring.front = 0
        ring.size = rows.size - n_late

    def has_moves_due(self) -> bool:
        """Tell whether a call was cut short among the moves at the clock."""
        firsts = [
            moves.table[moves.front] for moves in (self.schedule.ring, self.schedule.late) if moves.size
        ]
        return any((first["lap"], first["phase"]) <= (self.lap, self.phase) for first in firsts)

    def latest_rows_are_on_clock(self) -> bool:
        """Tell whether the latest period has rows, and all of them lie on its end."""
        parts = self.schedule.ring.parts() + self.schedule.late.parts()
        phases = np.concatenate([part["phase"][part["period"] == self.n_periods - 1] for part in parts])
        return len(phases) > 0 and bool((phases == self.phase).all())

    def rows(self, since: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times, indices and values of the rows from a period on, in the order that `load` takes."""
        parts = self.schedule.ring.parts() + self.schedule.late.parts()
        if since:
            parts = [part.take(np.flatnonzero(part["period"] >= since)) for part in parts]
        laps, phases, tiles, periods, values = (
            np.concatenate([part[name] for part in parts]) for name in Move._fields
        )
        times = np.column_stack([laps + periods - self.n_periods, phases])
        return times, self.modes.to_indices(self.cells.labels(tiles)).astype(np.uint32), values

    @expanded
    def is_shift(self) -> bool:
        """Tell whether the current event takes a row from one period to the one before."""
        return self.last_change - self.first_change == 2

    @compiled
    def take_arrival(self, rows: Arrivals) -> Move:
        """Make the next of `rows` the current event, and return its first move. It may be late, but not expired."""
        change = self.change
        row = np.uint64(rows.n_done)
        last = rows.indices.shape[1]
        lap, phase = rows.times[row, LAP], rows.times[row, PHASE]
        if earlier(self.lap, self.phase, lap, phase):
            self.lap, self.phase = lap, phase
        age = self.lap - lap - (phase > self.phase)
        for mode in range(last):
            keep_rolled()
            index = rows.indices[row, np.uint64(mode)]
            change.ids[ENTERED, np.uint64(mode)] = self.modes.enter(mode, index, self.lap, self.phase)
        period = change.ids[ENTERED, np.uint64(last)] = self.n_periods - 1 - age
        value = change.values[ENTERED] = rows.values[row]
        self.first_change = ENTERED
        self.last_change = 2
        rows.n_done += 1
        self.n_arrivals += 1
        prefetch(rows.times, rows.n_done + _ROWS_AHEAD, 0)
        prefetch(rows.indices, rows.n_done + _ROWS_AHEAD, 0)
        prefetch(rows.values, rows.n_done + _ROWS_AHEAD, 0)
        if (self.cells.size > _N_CACHED) & (rows.n_done + 1 < rows.size):
            self.fetch_arrival(rows)
        return Move(lap + age + 1, phase, self.cells.tile_for(change.ids, ENTERED), period, value)

    @expanded
    def take_move(self) -> Move:
        """Make the next shift or expiry the current event, and return the row as it was scheduled."""
        change = self.change
        last = self.change.ids.shape[1] - 1
        move = self.schedule.pop()
        self.lap, self.phase, tile, period, value = move
        for mode in range(last):
            keep_rolled()
            row = self.cells.label(tile, mode)
            change.ids[LEFT, np.uint64(mode)] = change.ids[ENTERED, np.uint64(mode)] = row
            if not period:
                self.modes.usage[row].support -= 1
        change.ids[LEFT, np.uint64(last)] = period
        change.ids[ENTERED, np.uint64(last)] = period - 1
        change.values[LEFT] = -value
        change.values[ENTERED] = value
        self.first_change = LEFT
        self.last_change = 1 + (period > 0)
        self.fetch_ahead()
        return move

    @expanded
    def make_move(self, move: Move) -> None:
        """Make the ring's first move, within its tile, as an event of which no solver is told."""
        ring = self.schedule.ring
        cells = self.cells
        self.lap, self.phase = move.lap, move.phase
        ring.drop_first()
        if move.period:
            ring.append(Move(move.lap + 1, move.phase, move.tile, move.period - 1, move.value))
        else:
            for mode in range(len(self.modes.sizes) - 1):
                keep_rolled()
                self.modes.usage[cells.label(move.tile, mode)].support -= 1
        cells.move(move.tile, move.period, move.value)
        if cells.size > _N_CACHED:
            self.fetch_ahead()

    @expanded
    def fetch_arrival(self, rows: Arrivals) -> None:
        """Start loading the tile of the next row, and the bucket of the one after that."""
        ids = self.coming
        last = rows.indices.shape[1]
        for mode in range(np.uint64(last)):
            keep_rolled()
            ids[0, mode] = self.modes.ids[mode, rows.indices[np.uint64(rows.n_done + 1), mode]]
            prefetch(self.modes.usage, ids[0, mode], 0)
        self.cells.fetch(ids)

    @expanded
    def fetch_ahead(self) -> None:
        """Start loading what the coming moves will need, which in a large window is not in the cache."""
        ring = self.schedule.ring
        cells = self.cells
        prefetch(cells.tiles, ring.get(2 * _MOVES_AHEAD).tile, 0)
        move = ring.get(_MOVES_AHEAD)
        for cell in cells.at(move.tile, move.period), cells.at(move.tile, max(move.period - 1, 0)):
            prefetch(cells.books, cell, 0)
            prefetch(cells.entries.values, cell, 0)
            prefetch(cells.entries.ids, cell, 0)


@entry
def _load(window: Window, rows: Arrivals) -> None:
    cells = window.cells
    while rows.n_done < rows.size and cells.size < len(cells.books):
        move = window.take_arrival(rows)
        cell = cells.at(move.tile, move.period)
        cells.add(cell if cell >= 0 else cells.create(move.tile, move.period), move.value, 1)
        window.schedule.push(move, False)
        window.n_events += 1
