"""One row into the engine and the monitor with a single call of compiled code.

A row costs a few hundred nanoseconds, as much as a dozen lines of Python. So `Shortcut.take` does the least that
it can, and the kernel decides whether the row is a usual one.
"""

import struct
import weakref
from collections.abc import Callable, Sequence
from operator import getitem, itemgetter
from typing import Any

import numpy as np

from tensorly_stream._compiled.calls import address_of, brief_entry, call, state_at
from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import State
from tensorly_stream._core.limits import MAX_VALUE
from tensorly_stream._inputs.tables import Problem
from tensorly_stream._inputs.times import LAP, MAX_LAP, PHASE
from tensorly_stream._numerics.tolerances import TIE
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.solvers import loop
from tensorly_stream.continuous.window.window import Arrivals, Window
from tensorly_stream.events.clock import Time
from tensorly_stream.events.intake import Intake
from tensorly_stream.monitoring import scorer as scoring
from tensorly_stream.monitoring.monitor import Monitor, NoMonitor

#: Returns the score of a usual row with known labels, as the user gave it. Any other it leaves alone, with None.
Take = Callable[[Any, Any, Any], float | None]
# What the kernel returns in place of a score, which is never negative.
_REFUSED = -1.0
_UNFINISHED = -2.0
_VALUE_TYPES = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])


class Shortcut(State):
    """Serves one solver and one monitor, and only while the monitor has no rows on offer.

    A row is *usual* if it is clearly within the window or `max_gap` periods after the clock, and before `held_lap`; if
    its value is at least `lowest`, and 1 unless the monitor follows values; if it comes before arrival number `review`;
    and, where a mode `has_spare_rows`, if none of its labels is idle. Its owner keeps these up to date.
    """

    _address: int
    window: Window
    #: Not set without a monitor, and `scorer_loop` is then 0.
    scorer: scoring.Scorer
    task: loop.Task
    solver_address: int
    engine_loop: int
    scorer_loop: int

    period: float
    #: The period again, or 0 if times are numbers.
    nanoseconds: int
    max_gap: float
    held_lap: int
    lowest: float
    review: int
    has_spare_rows: int
    is_forced: int

    #: Whether the kernel has begun a row and not finished it, how many came before that, and where the engine stopped.
    is_unfinished: int
    n_before: int
    status: int

    def __init__(self, intake: Intake, engine: Engine, monitor: Monitor | NoMonitor) -> None:
        n_modes = len(intake.layout.modes)
        self._engine = engine
        self._solver = engine.solver
        self._monitor = monitor
        self._pack = struct.Struct(f"qqd{n_modes}I").pack_into
        self._row = bytearray(24 + 4 * n_modes)
        times = np.frombuffer(self._row, np.int64, 2)
        values = np.frombuffer(self._row, np.float64, 1, 16)
        indices = np.frombuffer(self._row, np.uint32, n_modes, 24)
        self.task = loop.Task(Arrivals(times[None], indices[None], values))
        self.period = intake.timeline.period
        self.nanoseconds = 0 if intake.timeline.numeric else intake.timeline.period
        self.window = engine.window
        solver: Any = engine.solver
        self.solver_address = solver._address
        self.engine_loop = address_of(loop.run, self.window, solver, self.task)
        if isinstance(monitor, Monitor):
            self.scorer = monitor.scorer
            self.scorer_loop = address_of(scoring.run, self.scorer)
        self._run = _run.compile("(int64,)")  # type: ignore[attr-defined]
        self.take = self._taker(intake)

    def serves(self, engine: Engine, monitor: Monitor | NoMonitor) -> bool:
        return self._solver is engine.solver and self._monitor is monitor

    def force(self, time: Time, indices: Sequence[int], value: float) -> float:
        """Return the score of a checked row, usual or not."""
        self._pack(self._row, 0, *time, value, *indices)
        try:
            self.is_forced = 1
            score = self._run(self._address)
            return self._finish() if score == _UNFINISHED else score
        except BaseException:
            self._abandon()
            raise

    def _taker(self, intake: Intake) -> Take:
        row = self._row
        run = self._run
        address = self._address
        this = weakref.proxy(self)
        split = intake.timeline.splitter()
        in_order = intake.in_order
        rows = intake.indices_by_label
        n_modes = len(intake.layout.modes)
        n_labelled = len(rows)
        by_name = itemgetter(*intake.layout.modes)
        pack = struct.Struct(f"q{'d' if intake.timeline.numeric else 'q'}d{n_modes}I").pack_into
        first, second, third = (rows * 3)[:3] or [{}] * 3

        def take(labels: Any, time: Any, value: Any) -> float | None:
            if type(value) is not float and type(value) not in _VALUE_TYPES:
                return None
            try:
                lap, phase = split(time)
                if type(labels) is not tuple or len(labels) != n_modes:
                    labels = by_name(labels) if type(labels) is dict and n_modes > 1 else in_order(labels)
                # Spelling out the commonest cases saves a quarter of all the time in Python.
                if n_labelled == 2:
                    a, b = labels
                    pack(row, 0, lap, phase, value, first[a], second[b])
                elif n_labelled == 3:
                    a, b, c = labels
                    pack(row, 0, lap, phase, value, first[a], second[b], third[c])
                else:
                    pack(row, 0, lap, phase, value, *(map(getitem, rows, labels) if rows else labels))
            except (KeyError, TypeError, ValueError, OverflowError, Problem, struct.error):
                return None
            try:
                score = run(address)
                return score if not score < 0.0 else None if score == _REFUSED else this._finish()
            except BaseException:
                this._abandon()
                raise

        return take

    def _finish(self) -> float:
        """Go on with a row that needs storage, or is long enough to let Python answer signals."""
        self._offer()
        self._engine.drive(self.task, status=self.status)
        return self._monitor.catch_up(self._engine.n_arrivals)

    def _abandon(self) -> None:
        self.is_forced = self.review = 0
        if self.is_unfinished:
            self._offer()
        self._engine.abandon()

    def _offer(self) -> None:
        row = self.task.rows
        self._monitor.offer(
            self.n_before, row.times.copy(), row.indices.copy(), row.values.copy(), np.zeros(1)
        )
        self.is_unfinished = 0


@inlined
def _share(shortcut: Shortcut, phase: int) -> float:
    """Do as `Timeline.share`."""
    return float(phase if shortcut.nanoseconds else np.int64(phase).view(np.float64)) / shortcut.period


@inlined
def _is_usual(shortcut: Shortcut) -> bool:
    window = shortcut.window
    row = shortcut.task.rows
    lap = row.times[0, LAP]
    modes = window.modes
    for mode in range(row.indices.shape[1]):
        keep_rolled()
        index = row.indices[0, mode]
        if index >= modes.sizes[mode]:
            return False
        if shortcut.has_spare_rows and not modes.usage[modes.ids[mode, index]].support:
            return False
    ahead = lap - window.lap + (_share(shortcut, row.times[0, PHASE]) - _share(shortcut, window.phase))
    return (
        -MAX_LAP < lap < shortcut.held_lap
        and -window.n_periods < TIE * ahead < shortcut.max_gap
        and shortcut.lowest <= row.values[0] <= MAX_VALUE
        and (row.values[0] == 1 or not shortcut.scorer_loop or shortcut.scorer.has_values != 0)
        and window.n_arrivals + 1 < shortcut.review
    )


_SHORTCUT = Shortcut._numba_type_


@brief_entry
def _run(address: int) -> float:
    shortcut = state_at(address, _SHORTCUT)
    window = shortcut.window
    task = shortcut.task
    row = task.rows
    if shortcut.nanoseconds:
        laps, row.times[0, PHASE] = divmod(row.times[0, PHASE], shortcut.nanoseconds)
        row.times[0, LAP] += laps
    if not (shortcut.is_forced or _is_usual(shortcut)):
        return _REFUSED
    shortcut.is_forced = 0
    shortcut.is_unfinished = 1
    shortcut.n_before = window.n_arrivals
    row.n_done = 0
    shortcut.status = call(shortcut.engine_loop, (window, shortcut.solver_address, task))
    if shortcut.status != loop.DONE:
        return _UNFINISHED
    if not shortcut.scorer_loop:
        shortcut.is_unfinished = 0
        return np.nan
    scorer = shortcut.scorer
    copy = scorer.offer
    copy.times[0, LAP] = row.times[0, LAP]
    copy.times[0, PHASE] = row.times[0, PHASE]
    copy.values[0] = row.values[0]
    for mode in range(row.indices.shape[1]):
        keep_rolled()
        copy.indices[0, mode] = row.indices[0, mode]
    copy.n_done = 0
    copy.size = 1
    if call(shortcut.scorer_loop, (scorer,)) != scoring.DONE:
        return _UNFINISHED
    shortcut.is_unfinished = 0
    return scorer.finding.score
