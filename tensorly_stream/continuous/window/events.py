"""The continuous tensor model (Algorithm 1 of SliceNStitch), and the loop that drives a solver with it."""

from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.state import Floats, State, compiled, expanded
from tensorly_stream._numerics.products import Entries
from tensorly_stream.continuous.window.cells import Cells, fingerprint
from tensorly_stream.continuous.window.roster import Roster
from tensorly_stream.continuous.window.schedule import Records, Schedule, earlier
from tensorly_stream.continuous.window.scorer import Scorer

# Why `run` returned.
DONE, PAUSED, FULL, DIVERGED = range(4)
# Rows of `Window.change`: the cell that an event takes from, and the cell that it adds to.
LEFT, ENTERED = 0, 1
# Work is counted in rough nanoseconds. A call returns after this much, so that Python can answer Ctrl-C.
_WORK_PER_CALL = 3e7
_WORK_PER_EVENT = 50.0


class Window(State):
    """The tensor window at the time ``(lap, phase)``.

    Work is given as `batch`, rows in time order that name their cells by index, of which the first `n_done` are
    in, and a time ``(end_lap, end_phase)`` to advance to afterwards. The current event changes the cells
    ``change[first_change:last_change]``: an arrival enters a cell, an expiry leaves one, and a shift does both.
    """

    cells: Cells
    schedule: Schedule
    roster: Roster
    scorer: Scorer
    n_periods: int
    lap: int
    phase: int
    n_events: int
    n_arrivals: int

    batch: Records
    scores: Floats
    n_done: int
    end_lap: int
    end_phase: int
    learning: int

    row: Records
    change: Entries
    first_change: int
    last_change: int

    def __init__(self, n_modes: int, n_periods: int, scorer: Scorer) -> None:
        order = n_modes + 1
        self.cells, self.schedule, self.roster = Cells(order), Schedule(order), Roster(n_modes, n_periods)
        self.n_periods, self.scorer = n_periods, scorer
        self.batch, self.scores = Records(1, n_modes), np.zeros(1)
        self.row, self.change = Records(1, order), Entries(2, order)
        self.learning = 1

    @compiled
    def take_next_row(self) -> None:
        """Make the arrival of the batch's next row the current event. It may be late, but not expired."""
        batch, row, change, n = self.batch, self.row, self.change, self.n_done
        lap, phase = batch.times[n, 0], batch.times[n, 1]
        if earlier(self.lap, self.phase, lap, phase):
            self.lap, self.phase = lap, phase
        age = self.lap - lap - (phase > self.phase)
        last = batch.ids.shape[1]
        for mode in range(last):
            row.ids[0, mode] = change.ids[ENTERED, mode] = self.roster.enter(mode, batch.ids[n, mode])
            self.roster.last_times[row.ids[0, mode], 0] = self.lap
            self.roster.last_times[row.ids[0, mode], 1] = self.phase
        row.ids[0, last] = change.ids[ENTERED, last] = self.n_periods - 1 - age
        row.values[0] = change.values[ENTERED] = batch.values[n]
        row.times[0, 0], row.times[0, 1] = lap + age + 1, phase
        self.first_change, self.last_change = ENTERED, 2
        self.n_done += 1
        self.n_arrivals += 1

    @expanded
    def take_due_row(self) -> None:
        """Make the next shift or expiry the current event."""
        row, change = self.row, self.change
        self.schedule.pop(row)
        self.lap, self.phase = row.times[0, 0], row.times[0, 1]
        last = row.ids.shape[1] - 1
        for mode in range(last + 1):
            change.ids[LEFT, mode] = change.ids[ENTERED, mode] = row.ids[0, mode]
        change.values[LEFT], change.values[ENTERED] = -row.values[0], row.values[0]
        self.first_change = LEFT
        if row.ids[0, last]:
            row.ids[0, last] = change.ids[ENTERED, last] = row.ids[0, last] - 1
            row.times[0, 0] += 1
            self.last_change = 2
        else:
            for mode in range(last):
                self.roster.support[row.ids[0, mode]] -= 1
            self.last_change = 1

    @expanded
    def apply(self, solver: Any) -> None:
        """Carry out the current event, telling the solver about each cell as it changes."""
        cells, change = self.cells, self.change
        for side in range(self.first_change, self.last_change):
            key = fingerprint(change.ids, side)
            cell = cells.find(change.ids, side, key)
            is_new = cell < 0
            if is_new:
                cell = cells.create(change.ids, side, key)
            before = cells.entries.values[np.uint64(cell)]
            n_contributors = cells.add(cell, change.values[np.uint64(side)], 2 * side - 1)
            if self.first_change == ENTERED:
                self.score(solver, cell, key)
            solver.cell_changed(self, cell, side, before, is_new)
            if n_contributors == 0:
                solver.cell_leaves(self, cell)
                cells.delete(cell, key)
        if self.last_change == 2:
            self.schedule.push(self.row)
        self.n_events += 1

    @compiled
    def score(self, solver: Any, cell: int, key: np.uint64) -> None:
        """Show the current arrival to the scorer, and write its score if there are `scores` to fill."""
        scorer, value = self.scorer, self.row.values[0]
        is_latest = self.row.ids[0, -1] == self.n_periods - 1
        pace = scorer.quicken(self, cell, value) if is_latest else value
        if len(self.scores):
            self.scores[self.n_done - 1] = scorer.appraise(self, solver, cell, key, value, pace)
        scorer.observe(self, value)


@entry
def run(window: Window, solver: Any) -> int:
    """Process events until the work is `DONE` or Python is needed. Calling again carries on.

    At any one time, shifts and expiries come before arrivals.
    """
    batch, schedule, cells = window.batch, window.schedule, window.cells
    work = 0.0
    while work < _WORK_PER_CALL:
        if solver.is_behind(window):
            work += solver.catch_up(window)
            continue
        has_rows = window.n_done < batch.size
        lap, phase = window.end_lap, window.end_phase
        if has_rows:
            lap, phase = batch.times[np.uint64(window.n_done), 0], batch.times[np.uint64(window.n_done), 1]
        is_due = schedule.is_due(lap, phase)
        if not (is_due or has_rows):
            if earlier(window.lap, window.phase, lap, phase):
                window.lap, window.phase = lap, phase
            return DONE
        if not (schedule.has_room() & (cells.size < len(cells.residues)) & solver.has_room(window)):
            return FULL
        if is_due:
            window.take_due_row()
        else:
            window.take_next_row()
        if solver.is_startled(window):
            work += solver.catch_up(window)
            solver.brace(window)
        window.apply(solver)
        spent = solver.react(window)
        if spent < 0:
            return DIVERGED
        work += spent + _WORK_PER_EVENT
    return PAUSED
