"""The loop that drives a solver with the window's events. It is compiled once for each class of solver."""

import numpy as np

from tensorly_stream._compiled.jit import compact_entry, inlined
from tensorly_stream._compiled.state import State, is_oversized
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream.continuous.solvers.protocol import Solver
from tensorly_stream.continuous.window.cells import SPAN
from tensorly_stream.continuous.window.schedule import Move, earlier
from tensorly_stream.continuous.window.window import ENTERED, LEFT, Arrivals, Window

#: Why `run` returned. `FULL` also stands for storage that is mostly idle.
DONE, PAUSED, FULL, DIVERGED = range(4)
# A call returns after this much work, some 30 ms, so that Python can answer Ctrl-C.
_WORK_PER_CALL = 4e8
_WORK_PER_EVENT = 1e3
_is_oversized = inlined(is_oversized)


class Task(State):
    """What `run` is to do: take in `rows`, and then let time pass until ``(lap, phase)``."""

    rows: Arrivals
    lap: int
    phase: int
    learns: int

    def __init__(self, rows: Arrivals, *, learns: bool = True) -> None:
        self.rows = rows
        self.lap = -(2**63)
        self.learns = learns


@inlined
def _enter(window: Window, solver: Solver, tile: int, period: int, value: float) -> None:
    cell = window.cells.at(tile, period)
    is_new = cell < 0
    if is_new:
        cell = window.cells.create(tile, period)
    solver.cell_changed(window, cell, ENTERED, window.cells.add(cell, value, 1), is_new)


@inlined
def _leave(window: Window, solver: Solver, tile: int, period: int, value: float) -> None:
    cell = window.cells.at(tile, period)
    solver.cell_changed(window, cell, LEFT, window.cells.add(cell, -value, -1), False)
    if window.cells.is_empty(cell):
        solver.cell_leaves(window, cell)
        window.cells.delete(cell)


@compact_entry
def run(window: Window, solver: Solver, task: Task) -> int:
    """Process events until the task is `DONE` or Python is needed. Calling again carries on.

    At any one time, shifts and expiries come before arrivals.
    """
    rows = task.rows
    schedule = window.schedule
    cells = window.cells
    learns = task.learns != 0
    work = 0.0
    while work < _WORK_PER_CALL:
        if learns and solver.is_behind(window):
            work += solver.catch_up(window)
            continue
        has_rows = rows.n_done < rows.size
        lap = task.lap
        phase = task.phase
        if has_rows:
            lap, phase = rows.times[np.uint64(rows.n_done), LAP], rows.times[np.uint64(rows.n_done), PHASE]
        # A late row has an earlier time than the moves that an abandoned call has left.
        if earlier(lap, phase, window.lap, window.phase):
            lap, phase = window.lap, window.phase
        is_move = schedule.is_due(lap, phase)
        if not (is_move or has_rows):
            window.lap, window.phase = lap, phase
            return FULL if _is_oversized(schedule.ring.size, len(schedule.ring.table)) else DONE
        if not (schedule.has_room() & (cells.size < len(cells.books)) & solver.has_room(window)):
            return FULL
        n_moves = solver.make_moves(window, lap, phase) if is_move and learns else 0
        if n_moves:
            work += n_moves * _WORK_PER_EVENT
            continue
        lap, phase, tile, period, value = window.take_move() if is_move else window.take_arrival(rows)
        if window.last_change > ENTERED:
            target = tile if period % SPAN or not is_move else cells.tile_for(window.change.ids, ENTERED)
            _enter(window, solver, target, period - is_move, value)
            schedule.push(Move(lap + is_move, phase, target, period - is_move, value), not is_move)
        if is_move:
            _leave(window, solver, tile, period, value)
        window.n_events += 1
        spent = solver.react(window, learns)
        if spent < 0:
            return DIVERGED
        work += spent + _WORK_PER_EVENT
    return PAUSED
