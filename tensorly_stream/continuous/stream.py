"""A running model, and what becomes of each row that it is given: it enters, is dropped or is held."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_random_state, check_size, show, warn
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING, POISSON
from tensorly_stream._core.limits import MAX_VALUE
from tensorly_stream._inputs.times import MAX_LAP
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.als.algebra import normalize
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.feeder import Feeder, Report
from tensorly_stream.continuous.fitting import start_for
from tensorly_stream.continuous.intake import Batch, Intake, Row, Time, count_before, count_through, time_at
from tensorly_stream.continuous.scoring.scorer import Scorer
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.shortcut import Take
from tensorly_stream.continuous.strays import QUORUM, Holding, Trial


class Stream:
    """Takes the rows of each call in time order, so that after any exception a first part of them is taken."""

    def __init__(self, intake: Intake, engine: Engine, n_dropped: int = 0) -> None:
        self.intake, self.engine, self.feeder = intake, engine, Feeder(intake, engine)
        self.n_dropped, self.holding = n_dropped, Holding()
        self.trial: Trial | None = None
        #: Takes usual rows after an `update`. Whatever else changes the model must first set it to None.
        self.shortcut: Take | None = None
        #: The rows that the call under way has gone on without, and the number of the last that a warning named.
        self._left_behind: list[Row] = []
        self._reported = -1

    @classmethod
    def start(cls, intake: Intake, method: Method, clock: Time) -> "Stream":
        """Begin with an empty window."""
        if not isinstance(intake.policy.init, str) and intake.layout.shape is None:
            raise ValueError(
                "A CPTensor as init needs rows that are known at the start: give shape, or call fit."
            )
        stream = cls(intake, _new_engine(intake, method, clock))
        stream.trial = Trial(None)
        return stream

    @classmethod
    def from_history(
        cls, intake: Intake, engine: Engine, history: Batch, decompose: Callable[[], None]
    ) -> "Stream":
        """Fill a new engine with the last window of a history, `decompose` that, and hold the strays after it."""
        times, n_rows = history.times, len(history.times)

        def first_in_window(stop: int) -> int:
            return count_through(times, intake.edge(time_at(times, stop - 1)))

        gaps = intake.last_gaps(times, time_at(times, 0), QUORUM - 1)
        stop = next((gap for gap in gaps if n_rows - gap < gap - first_in_window(gap)), n_rows)
        stream, rows = cls(intake, engine), slice(first_in_window(stop), stop)
        check_scale(history.values[rows])
        for mode in range(len(intake.labels)):
            intake.detach(history, mode)
        indices = intake.attach(history, rows)
        check_size(intake.sizes(), intake.layout.rank)
        engine.allot(intake.sizes())
        engine.clock = time_at(times, stop - 1)
        engine.fill(times[rows], indices, history.values[rows])
        engine.n_arrivals = stop
        decompose()
        stream.feeder.learn_history(history, stop)
        if engine.n_rows < QUORUM:
            stream.trial = Trial(None)
            stream._note(intake.rows(history, max(stop - Trial.LENGTH - 1, 0), stop, 0))
        if held := intake.rows(history, stop, n_rows, 0):
            stream._hold(held)
            stream._left_behind = held
        return stream

    @property
    def time(self) -> Any:
        """The clock, in the kind of time that the user gave."""
        return self.intake.timeline.time(*self.engine.clock)

    @property
    def averages(self) -> bool:
        """Whether cells and totals are means of what was observed, so that no row is no observation."""
        return self.intake.layout.kind == MISSING

    @property
    def n_seen(self) -> int:
        """The number of rows taken so far."""
        return self.engine.n_arrivals + self.n_dropped + len(self.holding.rows)

    def feed(self, batch: Batch, scores: np.ndarray | None = None, *, verbose: bool = False) -> None:
        """Take a batch, and write the score of each of its rows that enters."""
        self.shortcut = None
        try:
            if not verbose:
                self._take(batch, scores, None)
            else:
                with tqdm(total=len(batch.times), unit="row", unit_scale=True) as bar:
                    self._take(batch, scores, lambda n_done: bar.update(n_done - bar.n))
                    bar.update(bar.total - bar.n)
        except BaseException:
            self.feeder.mend()
            raise
        self.report()

    def update(self, time: Time, labels: tuple[Any, ...], value: float, indices: list[int] | None) -> float:
        """Take one row as `Intake.read_one` gave it, and return its score."""
        holding, self.shortcut = self.holding, None
        self.feeder.expect_value(value)
        try:
            if (
                self._is_near(time)
                and not holding.waiting
                and (not holding.rows or time < holding.rows[0].time)
            ):
                score = self.feeder.enter_one(time, labels, value, indices)
                if self.trial is not None:
                    self._note([Row(time, self.n_seen - 1, labels, value)])
                else:
                    self._open_shortcut()
                return score
            if self.intake.is_far(self.engine.clock, time):
                self._hold([row := Row(time, self.n_seen, labels, value)])
                return self._cross_gaps().get(row.number, [np.nan])[0]
        except BaseException:
            self.feeder.mend()
            raise
        scores = np.full((1, 1), np.nan)
        self.feed(self.intake.batch_of(time, labels, value), scores)
        return scores.item()

    def advance(self, time: Time) -> None:
        """Let time pass, and the held rows that it reaches enter."""
        self.shortcut = None
        if time == self.engine.clock:
            self.trial = None
        if time <= self.engine.clock:
            return
        try:
            self._reach(time)
        except BaseException:
            self.feeder.mend()
            raise
        self.trial = None
        self._go_on()
        self.feeder.advance(time)
        self.report()

    def report(self) -> None:
        """Warn of the first row that was left behind and that the clock has not reached since."""
        if not self._left_behind:
            return
        rows, self._left_behind = self._left_behind, []
        row = min((row for row in rows if row.time > self.engine.clock), default=None)
        if row is not None and row.number != self._reported:
            self._reported = row.number
            warn(
                f"Holding the row {show(row.labels)} at {self.intake.timeline.time(*row.time)}, which is far "
                f"ahead of the stream at {self.time}; see n_held_. It enters when the clock gets there. If the "
                "gap is real, call advance_to."
            )

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what a saved file needs beyond the labels and the engine."""
        meta = {
            "n_arrivals": self.engine.n_arrivals,
            "holding": self.holding.export(),
            "trial": self.trial and self.trial.export(),
            "reported": self._reported,
        }
        spare = (np.fromiter(labels.spare, np.int64, len(labels.spare)) for labels in self.intake.labels)
        self.feeder.predictor()
        meta["scorer"], arrays = self.feeder.scorer.export()
        return meta, arrays | {f"spare.{mode}": rows for mode, rows in enumerate(spare)}

    def restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Take over what `export` gave, trusting none of it. A file of format 1 has none."""
        if not meta:
            self.engine.n_arrivals = self.engine.n_rows
            self.feeder.restart_scorer()
            return
        intake, has_values = self.intake, self.intake.layout.has_values
        self.feeder.scorer = Scorer.restore(
            meta["scorer"], arrays, intake.timeline, intake.sizes(), has_values, self.averages
        )
        self.engine.n_arrivals = check_int(meta["n_arrivals"], "n_arrivals", 0, 2**62)
        self.holding = Holding.restore(meta["holding"], self.intake)
        self.trial = None if meta["trial"] is None else Trial.restore(meta["trial"], self.intake)
        self._reported = meta["reported"]
        for mode, labels in enumerate(self.intake.labels):
            labels.release(
                take_array(arrays, f"spare.{mode}", np.int64, (None,), 0, len(labels))[::-1].tolist()
            )

    def _open_shortcut(self) -> None:
        held = self.holding.rows
        lowest = 0.0 if self.intake.layout.kind == POISSON else -MAX_VALUE
        self.shortcut = self.feeder.shortcut(held[0].time[0] if held else MAX_LAP, lowest)

    def _take(self, batch: Batch, scores: np.ndarray | None, report: Report) -> None:
        """Sort a batch into rows that are too late, rows that enter, and a few that follow a gap."""
        times, n_rows, holding = batch.times, len(batch.times), self.holding
        if self.trial is not None and n_rows:
            self._check_clock(batch, self.trial)
        if holding.waiting:  # They may enter first, if the last call was cut short or the clock was put back.
            for mode in range(len(self.intake.labels)):
                self.intake.detach(batch, mode)
            self._cross_gaps()
        if not n_rows:
            return
        intake, clock, first = self.intake, self.engine.clock, self.n_seen
        start = count_through(times, intake.edge(clock))
        stop = min(intake.last_gaps(times, clock, QUORUM - 1), default=n_rows)
        is_alone = not holding.rows or holding.rows[0].time > time_at(times, -1)
        self.feeder.prepare(batch, is_whole=is_alone and stop - start == n_rows, n_others=len(holding.rows))
        if start:
            self._drop(batch, start)
        if holding.waiting and start < stop and not intake.is_far(clock, time_at(times, start)):
            holding.n_late += stop - start
            if time_at(times, stop - 1) >= clock or holding.n_late >= QUORUM:
                self._go_on()
        self._enter(batch, start, stop, scores, report)
        if stop < n_rows:
            self._hold(far := intake.rows(batch, stop, n_rows, first))
            # In the table itself, the stream may have gone on without them.
            if batch.positions is not None and batch.positions[stop:].max() < batch.positions.max():
                self._left_behind += far
        for number, score in self._cross_gaps().items():
            if scores is not None and number >= first:
                scores[number - first] = score[: scores.shape[1]]

    def _enter(self, batch: Batch, start: int, stop: int, scores: np.ndarray | None, report: Report) -> None:
        """Let some rows of a batch enter, and the held rows that they reach."""
        held, first = self.holding.rows, self.n_seen - start
        if stop - start >= QUORUM and time_at(batch.times, stop - 1) >= self.engine.clock:
            self.trial = None
        while start < stop:
            if held:
                self._reach(time_at(batch.times, start))
            end = min(stop, count_before(batch.times, held[0].time)) if held else stop
            try:
                self.feeder.enter(batch, start, end, scores, report)
            finally:
                if self.trial is not None:
                    reached = self.n_seen - first
                    self._note(self.intake.rows(batch, max(start, reached - Trial.LENGTH), reached, first))
            start = end

    def _hold(self, rows: list[Row], *, waiting: bool = True) -> None:
        with uninterrupted():
            self.n_dropped += self.holding.add(rows, waiting=waiting)

    def _reach(self, time: Time) -> dict[int, list[float]]:
        """Let the held rows up to a time enter. Return their scores, explained, by their numbers."""
        held, scores = self.holding.rows, {}
        while held and held[0].time <= time:
            row, n_seen = held[0], self.n_seen
            try:
                self.feeder.enter_one(row.time, row.labels, row.value)
                scores[row.number] = self.feeder.scorer.explanation.tolist()
                del held[0]
            except BaseException:
                del held[: self.n_seen - n_seen]
                raise
            self._note([row])
        return scores

    def _cross_gaps(self) -> dict[int, list[float]]:
        """Let the waiting rows enter, for as long as they are near or enough. Return as `_reach` does."""
        waiting, engine, scores = self.holding.waiting, self.engine, {}
        while waiting:
            if self.intake.is_far(engine.clock, waiting[0].time) and len(waiting) < QUORUM:
                if len(waiting) < engine.n_rows:
                    break
                self.trial = self.trial or Trial(engine.clock, self.intake.rows_of(*engine.records()))
            scores.update(self._reach(waiting[0].time))
            del waiting[0]
        return scores

    def _go_on(self) -> None:
        """Note that the stream has gone on without the waiting rows."""
        self._left_behind += self.holding.waiting
        self.holding.waiting = []

    def _note(self, entered: list[Row]) -> None:
        """Keep the trial up to date, or end it once the window holds enough rows."""
        if self.trial is None or self.engine.n_rows >= QUORUM:
            self.trial = None
        else:
            self.trial.note(entered)

    def _check_clock(self, batch: Batch, trial: Trial) -> None:
        """Put the clock back if, with this batch, the rows far behind it outnumber those that it rests on."""
        intake, clock = self.intake, self.engine.clock
        start = 0 if trial.floor is None else count_through(batch.times, intake.edge(trial.floor))
        times = [*map(tuple, batch.times[start : start + QUORUM].tolist())]
        behind: Any = [time for time in times if intake.is_far(time, clock)]
        if not (strays := behind and trial.outvoted(behind, intake)):
            return
        clock = trial.floor or min(behind[0], *(row.time for row in (*trial.entered, *trial.dropped)))
        back = [row for row in trial.dropped if row.time > intake.edge(clock)]
        again = [row for row in trial.entered if row.time > intake.edge(clock) and row not in strays]
        for mode in range(len(intake.labels)):
            intake.detach(batch, mode)
        n_arrivals = self.engine.n_arrivals - len(strays) - len(again)
        with uninterrupted():
            if trial.floor is None:
                intake = Intake(intake.layout, intake.timeline, intake.policy)
                feeder = Feeder(intake, _new_engine(intake, self.engine.method, clock))
                self.intake, self.engine, self.feeder = intake, feeder.engine, feeder
            else:
                self.feeder.rewind(clock)
            self.engine.n_arrivals, self.n_dropped = n_arrivals, self.n_dropped - len(back)
            self.trial, self._left_behind = Trial(trial.floor), strays.copy()
            self._go_on()
            self._hold(strays, waiting=False)
            self._hold(again + back)

    def _is_near(self, time: Time) -> bool:
        """Tell whether a row at this time simply enters."""
        intake, clock = self.intake, self.engine.clock
        if time >= clock:
            return not intake.is_far(clock, time)
        return time > intake.edge(clock) and not (self.trial and intake.is_far(time, clock))

    def _drop(self, batch: Batch, n_rows: int) -> None:
        # The warning comes first, as the caller may have made it an error.
        warn(
            f"Dropped {n_rows:,} row(s) older than the whole window, which ends at {self.time}; see n_dropped_."
        )
        rows = self.intake.rows(batch, max(n_rows - QUORUM, 0), n_rows, self.n_seen) if self.trial else []
        self.n_dropped += n_rows
        if self.trial is not None:
            self.trial.dropped.extend(rows)


def _new_engine(intake: Intake, method: Method, clock: Time) -> Engine:
    layout, policy = intake.layout, intake.policy
    engine = Engine(layout, method, check_random_state(policy.random_state))
    engine.clock = clock
    if layout.shape is not None and not isinstance(policy.init, str):
        engine.adopt(method, *normalize(start_for(engine, policy.init)))  # type: ignore[arg-type]
    return engine
