"""The one way from checked rows into the engine and the monitor, and the forgetting of idle labels."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_size
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._core.threads import n_threads
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream.continuous.backlog import LEAST_PART_SIZE, PART_SIZE, Backlog, Part
from tensorly_stream.continuous.engine import DivergenceError, Engine
from tensorly_stream.continuous.history import History
from tensorly_stream.continuous.shortcut import Shortcut, Take
from tensorly_stream.events.clock import Time, count_through, time_at
from tensorly_stream.events.intake import Batch, Intake
from tensorly_stream.monitoring.calendar import check_season
from tensorly_stream.monitoring.findings import unscored
from tensorly_stream.monitoring.held import score_held
from tensorly_stream.monitoring.monitor import Monitor, NoMonitor
from tensorly_stream.monitoring.outlook import place_of

# A review of idle labels looks at every label. So that its cost per row is bounded, and also how far a mode can
# overshoot, it comes at least this often in as many rows as there are labels.
_REVIEWS_PER_TURNOVER = 4
_MIN_ROWS_PER_REVIEW = 16

NOT_MONITORED = (
    "{} needs forecasts and scores, which monitor=False turns off. Set monitor=True, and feed the model or call "
    "advance_to."
)

Report = Callable[[int], object] | None


class Feeder:
    """Gives labels their indices and feeds the engine and the monitor. After any exception, all three agree."""

    def __init__(self, intake: Intake, engine: Engine) -> None:
        self.intake = intake
        self.engine = engine
        self.monitor = self._new_monitor()
        self.history = History(intake, engine)
        self._backlog = Backlog(self.history)
        self._last_shortcut: Shortcut | None = None
        self._n_reviewed = engine.n_arrivals
        self.plan_reviews()

    def count_from(self, n_arrivals: int) -> None:
        """Count so many rows as having come in another way, so that no review of labels is owed for them."""
        self.engine.n_arrivals = self._n_reviewed = n_arrivals

    def watching(self, call: str = "This call") -> Monitor:
        """Return the predictive model, level with the engine."""
        if not isinstance(self.monitor, Monitor):
            raise ValueError(NOT_MONITORED.format(call))
        self.level()
        return self.monitor

    def level(self) -> None:
        """Bring the monitor level with the engine."""
        self._backlog.finish(self.monitor, self.engine.n_arrivals)

    def restart_monitor(self) -> None:
        """Begin forecasts and scores anew, from the rows of the window."""
        self.level()
        monitor = self._new_monitor()
        if isinstance(monitor, Monitor):
            self.learn_window(monitor)
        self.monitor = monitor

    def learn_window(self, monitor: Monitor) -> None:
        """Give a monitor the rows of the window."""
        times, indices, values = self.engine.records()
        if not monitor.scorer.has_values and (values != 1).any():
            monitor.take_values()
        order = np.lexsort(times.T[::-1])
        if monitor.settled.is_started:  # It has learnt the step in which the window starts.
            order = order[
                bisect_left(
                    order, monitor.settled.step, key=lambda row: place_of(monitor, time_at(times, row)).step
                ) :
            ]
        monitor.learn(times[order], indices[order], values[order])

    def expect_value(self, value: float) -> None:
        """Make the monitor follow values once one is not 1, as `update` allows without a value column."""
        if value != 1 and isinstance(self.monitor, Monitor) and not self.watching().scorer.has_values:
            self.monitor.take_values()

    def learn_history(self, history: Batch, rows: slice) -> None:
        """Give the monitor some rows of a detached history, whose last window is in the engine.

        Of the labels that are not in the window, the model takes on the latest, as many as may be idle.
        """
        intake = self.intake
        indices = history.indices[rows]
        unknown = {}
        if history.names:
            indices = indices.copy()
        for mode, names in history.names.items():
            labels = intake.labels[mode]
            latest_first = pd.unique(indices[::-1, mode])
            kept = latest_first[: len(labels) + intake.policy.max_idle][::-1]
            of_code = np.zeros(len(names), np.uint32)
            of_code[kept] = labels.assign([names[code] for code in kept.tolist()])
            of_code[latest_first[len(kept) :]] = unknown[mode] = np.arange(len(kept), len(latest_first))
            indices[:, mode] = of_code[indices[:, mode]]
        check_size(intake.sizes(), intake.layout.rank)
        self.engine.widen(intake.sizes())
        self.plan_reviews()
        if isinstance(self.monitor, Monitor):
            self.monitor.learn(history.times[rows], indices, history.values[rows])
        for mode, passing in unknown.items():
            self.monitor.forget(mode, passing)

    def plan_reviews(self) -> None:
        """Set after how many rows idle labels are reviewed.

        It is a power of two that only grows, so reviews fall on the same rows however the stream is cut.
        """
        size = max(self.intake.policy.max_idle, *self.intake.sizes())
        self._interval = 1 << max(size // _REVIEWS_PER_TURNOVER, _MIN_ROWS_PER_REVIEW).bit_length() - 1
        self._has_spare_rows = any(map(attrgetter("spare"), self.intake.labels))

    def prepare(self, batch: Batch, *, is_whole: bool, n_others: int) -> None:
        """Make a batch ready for `enter`, whole and alone or else in parts and among up to `n_others` rows.

        The planned indices hold only if all of it enters and no label is forgotten meanwhile.
        """
        intake = self.intake
        for mode, (labels, new) in enumerate(zip(intake.labels, batch.new_labels, strict=True)):
            may_forget = labels.spare or len(labels) + len(new) + n_others > intake.policy.max_idle
            if may_forget or (new and not is_whole):
                intake.detach(batch, mode)
            elif new and mode not in batch.names:
                labels.extend(new)
                self.engine.allot(intake.sizes())

    def enter(
        self, batch: Batch, rows: slice, scores: np.ndarray | None, report: Report, *, overlaps_until: int = 0
    ) -> None:
        """Feed some rows, reporting how far it has got.

        `scores` is from `unscored`, with a place for each row of the batch. If it `overlaps_until` a row of the
        batch, the monitor works on another thread. Call `level` before the first such call, and at that row.
        """
        engine = self.engine
        offset = rows.start - engine.n_arrivals
        clock = engine.clock
        try:
            self._enter(batch, rows.start, rows.stop, scores, report, overlaps_until)
        except BaseException:
            # Once some rows are in or the clock has moved, all up to the clock are in, as `partial_fit` promises.
            reached = engine.n_arrivals + offset
            if reached > rows.start or engine.clock > clock:
                stop = min(rows.stop, count_through(batch.times, engine.clock))
                with suppress(MemoryError, DivergenceError):
                    self._forget()
                    self._enter(batch, reached, stop, None, None, 0)
            raise

    def can_overlap(self, n_rows: int) -> bool:
        """Tell whether so many rows are worth a second thread."""
        return n_rows >= 2 * LEAST_PART_SIZE and isinstance(self.monitor, Monitor) and n_threads() > 1

    def _enter(
        self,
        batch: Batch,
        start: int,
        stop: int,
        scores: np.ndarray | None,
        report: Report,
        overlaps_until: int,
    ) -> None:
        intake = self.intake
        engine = self.engine
        overlaps = overlaps_until > 0
        if not overlaps:
            self.level()
        while start < stop:
            next_review = start + self._interval - engine.n_arrivals % self._interval
            end_of_part = start + _part_size(overlaps_until - start) if overlaps else stop
            rows = slice(start, min(stop, next_review, end_of_part))
            indices = intake.attach(batch, rows)
            if batch.names:
                engine.allot(intake.sizes())
            entering = batch.times[rows], indices, batch.values[rows]
            part = Part(engine.n_arrivals, *entering, None if scores is None else scores[rows])
            if overlaps:
                self._backlog.add(part)
            else:
                self.monitor.offer(*part)
            engine.feed(*entering, report=report and (lambda n_done, start=start: report(start + n_done)))  # type: ignore[misc]
            if overlaps:
                self._backlog.hand_over(self.monitor, engine.n_arrivals)
            else:
                self.monitor.catch_up(engine.n_arrivals)
            start = rows.stop
            if start == next_review:
                self._forget()

    def enter_one(
        self, time: Time, labels: Sequence[Any], value: float, indices: list[int] | None = None
    ) -> float:
        """Feed one row, and return its score. Its `indices` may be given if all its labels have them."""
        intake = self.intake
        engine = self.engine
        if indices is None or self._has_spare_rows:
            indices = intake.assign(labels)
            engine.allot(intake.sizes())
        score = self._shortcut().force(time, indices, value)
        if not engine.n_arrivals % self._interval:
            self._forget()
        return score

    def shortcut(self, held_lap: int, lowest: float) -> Take:
        """Return the way for usual rows, which holds until the feeder or its engine is next used in another."""
        shortcut = self._shortcut()
        n_arrivals = self.engine.n_arrivals
        shortcut.max_gap = self.intake.max_gap
        shortcut.held_lap = held_lap
        shortcut.lowest = lowest
        shortcut.review = n_arrivals + self._interval - n_arrivals % self._interval
        if n_arrivals < self.history.due_arrivals:
            shortcut.review = min(shortcut.review, self.history.due_arrivals)
        else:
            shortcut.held_lap = min(held_lap, self.history.due_lap)
        shortcut.has_spare_rows = self._has_spare_rows
        return shortcut.take

    def advance(self, time: Time) -> None:
        """Let time pass."""
        self.level()
        self.engine.advance(time)

    def score_held(self, time: Time, labels: Sequence[Any], value: float, count: int) -> np.ndarray:
        """Return the explained score of a row ahead of the clock, the last of `count` like it. Nothing changes."""
        if not isinstance(self.monitor, Monitor):
            return unscored(1, True)
        by_label = self.intake.indices_by_label
        indices = list(map(dict.get, by_label, labels) if by_label else labels)
        return score_held(self.watching().scorer, time, indices, value, count)

    def mend(self) -> None:
        """Drop the labels of rows that a call never reached, and end its review. Call this after any exception."""
        with uninterrupted():
            for labels, size in zip(self.intake.labels, self.engine.shape, strict=False):
                labels.truncate(size)
        with suppress(MemoryError):
            self.level()
            self._forget()

    def _shortcut(self) -> Shortcut:
        self.level()
        if self._last_shortcut is None or not self._last_shortcut.serves(self.engine, self.monitor):
            self._last_shortcut = Shortcut(self.intake, self.engine, self.monitor)
        return self._last_shortcut

    def _new_monitor(self) -> Monitor | NoMonitor:
        layout = self.intake.layout
        timeline = self.intake.timeline
        if not self.intake.policy.monitor:
            return NoMonitor()
        cycles = check_season(self.intake.policy.season, timeline)
        return Monitor(
            timeline, cycles, len(layout.modes), layout.n_periods, layout.has_values, layout.kind == MISSING
        )

    def _forget(self) -> None:
        """If a review is due, free the rows of the labels that have been idle longest in modes with too many."""
        self.plan_reviews()
        n_arrivals = self.engine.n_arrivals
        if n_arrivals % self._interval or n_arrivals == self._n_reviewed:
            return
        max_idle = self.intake.policy.max_idle
        for mode, labels in enumerate(self.intake.labels):
            if len(labels) - len(labels.spare) > max_idle:
                indices, times = self.engine.idle(mode)
                if len(indices) > max_idle:
                    self._release(mode, indices[_earliest(times, len(indices) - max_idle)])
        self._n_reviewed = n_arrivals

    def _release(self, mode: int, indices: np.ndarray) -> None:
        self.level()
        with uninterrupted():
            # The engine comes first: if memory runs out, a label that has lost only its factor row learns it again.
            self.engine.forget(mode, indices)
            self.monitor.forget(mode, indices)
            self.history.forget(mode, indices)
            self._has_spare_rows = True
            self.intake.labels[mode].release(indices.tolist())


def _part_size(n_left: int) -> int:
    """Return how many rows to hand to the monitor at once, when so many are left."""
    return min(max(n_left // 3, LEAST_PART_SIZE), PART_SIZE)


def _earliest(times: np.ndarray, n: int) -> np.ndarray:
    """Return the positions of the `n` earliest times, in their order."""
    laps = times[:, LAP]
    near = np.flatnonzero(laps <= np.partition(laps, n - 1)[n - 1])
    return near[np.lexsort((times[near, PHASE], laps[near]))[:n]]
