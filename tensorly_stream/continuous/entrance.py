"""Lets rows into the model, and keeps a way back for a while after the clock has crossed a gap."""

from typing import Any

import numpy as np

from tensorly_stream._inputs.times import LAP
from tensorly_stream.continuous import persistence
from tensorly_stream.continuous.feeder import Feeder, Report
from tensorly_stream.continuous.fitting import Fitting
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.shortcut import Take
from tensorly_stream.continuous.starting import fitted, new_engine
from tensorly_stream.events.clock import Time, ages, time_at
from tensorly_stream.events.gaps import LONG_DOUBT, QUORUM, SHORT_DOUBT, Believed, Gaps
from tensorly_stream.events.intake import Batch, Intake, Row
from tensorly_stream.events.strays import Checkpoint


def checkpoint_of(feeder: Feeder, gaps: Gaps, n_rows: int) -> Checkpoint:
    """Return a checkpoint of a model as it is, which lasts for at least so many rows."""
    meta, arrays = persistence.take(feeder)
    model = meta, {name: array.copy() for name, array in arrays.items()}
    # It lasts longer than it must, so that in a stream with many gaps the cost of a copy is spread over rows.
    n_spare = SHORT_DOUBT + min(sum(feeder.intake.sizes()), LONG_DOUBT)
    return Checkpoint(model, feeder.engine.clock, gaps.longest_silence, n_rows + n_spare)


class Entrance:
    """Feeds the rows that are believed, learns the stream's silences from them, and keeps the `Checkpoint`.

    It also lets the `History` review the decomposition when that is due.
    """

    def __init__(self, feeder: Feeder, gaps: Gaps, checkpoint: Checkpoint | None = None) -> None:
        self.feeder = feeder
        self.gaps = gaps
        self.checkpoint = checkpoint
        #: The time of a row that has been in the window, which often answers `keeps_all_rows` without a search.
        self._witness: Time | None = None

    @classmethod
    def from_history(
        cls, intake: Intake, method: Method, fitting: Fitting, history: Batch
    ) -> tuple["Entrance", Believed]:
        """Fit a history without its strays, and say which those are."""
        gaps = Gaps(intake, 0)
        start, doubtful, stop = believed = gaps.judge_history(history.times)
        entrance = cls(fitted(intake, method, fitting, history, slice(start, stop)), gaps)
        if len(history.times) < QUORUM:
            entrance.checkpoint = Checkpoint.at_start()
            entrance.checkpoint.note(intake.stretch(history, 0, stop, 0))
        elif doubtful < stop and isinstance(intake.policy.init, str):
            other = Intake(intake.layout, intake.timeline, intake.policy)
            before = fitted(other, method, fitting._replace(verbose=False), history, slice(start, doubtful))
            gaps_before = Gaps(other, 0)
            gaps_before.judge_history(history.times[start:doubtful])
            entrance.checkpoint = checkpoint_of(before, gaps_before, stop - doubtful + SHORT_DOUBT)
            entrance.checkpoint.note(intake.stretch(history, doubtful, stop, 0))
        return entrance, believed

    def enter(
        self,
        batch: Batch,
        start: int,
        stop: int,
        first_number: int,
        scores: np.ndarray | None,
        report: Report,
    ) -> None:
        """Do as `Feeder.enter`, for a batch whose first row has the given number."""
        gaps = self.gaps.find(batch.times[start:stop], self.feeder.engine.clock)
        if len(gaps.rows):
            # A doubt that is over by the end of these rows needs no checkpoint.
            rows = start + gaps.rows
            ends = rows + self.gaps.doubt(gaps.lengths, gaps.is_unusual)
            if len(lasting := np.flatnonzero(ends > stop)):
                row = int(rows[lasting[0]])
                self.gaps.learn(gaps.lengths[: lasting[0]].max(initial=0).item())
                self._enter(batch, start, row, first_number, scores, report)
                self._keep_way_back(int(ends.max()) - row)
                start = row
            self.gaps.learn(gaps.lengths.max().item())
        self._enter(batch, start, stop, first_number, scores, report)

    def enter_one(self, row: Row, indices: list[int] | None = None) -> float:
        """Do as `Feeder.enter_one`."""
        gaps = self.gaps
        clock = self.feeder.engine.clock
        if gaps.is_far(clock, row.time):
            length = gaps.length(clock, row.time)
            if n_rows := self.gaps.doubt(length, gaps.is_unusual(clock, row.time)):
                self._keep_way_back(n_rows)
            gaps.learn(length)
        if self.feeder.history.is_due(row.time):
            self.feeder.history.review(row.time[LAP])
        score = self.feeder.enter_one(row.time, row.labels, row.value, indices)
        if checkpoint := self._lasting(1, row.time):
            checkpoint.note(row)
        return score

    def journalling(self, take: Take, number: int) -> Take:
        """Return a shortcut that also keeps the checkpoint. The next row will have this number."""
        if (checkpoint := self.checkpoint) is None:
            return take
        journal = checkpoint.journal
        in_order = self.feeder.intake.in_order
        first_number = number - checkpoint.n_entered

        def take_and_note(labels: Any, time: Any, value: Any) -> float | None:
            # The row that ends the checkpoint goes the long way.
            if checkpoint.n_entered + 1 >= checkpoint.n_rows:
                return None
            try:
                if (score := take(labels, time, value)) is not None:
                    labels = labels if type(labels) is tuple else tuple(in_order(labels))
                    journal.append((time, first_number + checkpoint.n_entered, labels, value))
                    checkpoint.n_entered += 1
            except BaseException:
                self.checkpoint = None
                raise
            return score

        return take_and_note

    def advance(self, time: Time) -> None:
        """Let time pass. That is the user's word on the clock, so there is no way back."""
        self.checkpoint = None
        if time > (clock := self.feeder.engine.clock):
            self.gaps.learn(self.gaps.length(clock, time))
            if self.feeder.history.is_due(time):
                self.feeder.history.review(time[LAP])
            self.feeder.advance(time)

    def mend(self) -> None:
        """Call this after any exception. The checkpoint may have missed some rows."""
        self.checkpoint = None
        self.feeder.mend()

    def has_all_rows(self) -> bool:
        """Tell whether the checkpoint reaches back to before the first row."""
        return self.checkpoint is not None and self.checkpoint.n_entered == self.feeder.engine.n_arrivals

    def keeps_all_rows(self, time: Time) -> bool:
        """Tell whether no row would leave the window if the clock moved on to this time."""
        engine = self.feeder.engine
        edge = self.feeder.intake.edge
        if not engine.n_rows or edge(time) >= engine.clock:
            return not engine.n_rows
        if self._witness is not None and edge(engine.clock) < self._witness <= edge(time):
            return False
        times = engine.records()[0]
        leaving = times[ages(times, time) >= engine.layout.n_periods]
        if len(leaving):
            self._witness = time_at(leaving, int(leaving[:, LAP].argmax()))
        return not len(leaving)

    def rebuilt(self, rows: list[Row], first_time: Time) -> tuple["Entrance", int]:
        """Return the model as it would be had only these rows come since the checkpoint, and how many are too late.

        A model that has had no row before them starts at `first_time`. This one stays as it is.
        """
        old = self.feeder
        checkpoint = self.checkpoint
        assert checkpoint is not None
        if checkpoint.model is None:
            intake = Intake(old.intake.layout, old.intake.timeline, old.intake.policy)
            feeder = Feeder(intake, new_engine(intake, old.engine.method, first_time))
            feeder.count_from(old.engine.n_arrivals - checkpoint.n_entered)
        else:
            feeder = persistence.restore(*checkpoint.model)
            feeder.intake.follow(old.intake.policy)
            feeder.plan_reviews()
        again = Checkpoint(checkpoint.model, checkpoint.clock, checkpoint.longest_silence, checkpoint.n_rows)
        first_lap = first_time[LAP] if checkpoint.model is None else self.gaps.first_lap
        entrance = Entrance(feeder, Gaps(feeder.intake, first_lap, checkpoint.longest_silence), again)
        n_too_late = 0
        for row in rows:
            if row.time > feeder.intake.edge(feeder.engine.clock):
                feeder.expect_value(row.value)
                entrance.enter_one(row)
            else:
                n_too_late += 1
        return entrance, n_too_late

    def _keep_way_back(self, n_rows: int) -> None:
        """See to a checkpoint that lasts for so many more rows."""
        checkpoint = self.checkpoint
        if checkpoint is not None and (checkpoint.room >= n_rows or n_rows >= LONG_DOUBT):
            # One unusual gap may follow another, and the way back must lead to before the first.
            checkpoint.n_rows = max(checkpoint.n_rows, checkpoint.n_entered + n_rows)
            return
        self.checkpoint = checkpoint_of(self.feeder, self.gaps, n_rows)

    def _enter(
        self,
        batch: Batch,
        start: int,
        stop: int,
        first_number: int,
        scores: np.ndarray | None,
        report: Report,
    ) -> None:
        if start == stop:
            return
        history = self.feeder.history
        overlaps = self.feeder.can_overlap(stop - start)
        if overlaps:
            self.feeder.level()
        row = start
        while row < stop:
            end = row + history.n_before_due(batch.times[row:stop])
            self.feeder.enter(batch, slice(row, end), scores, report, overlaps_until=stop if overlaps else 0)
            if end < stop:
                history.review(batch.times.item(end, LAP), defers=overlaps)
            row = end
        if overlaps:
            history.catch_up()
            self.feeder.level()
        if checkpoint := self._lasting(stop - start, time_at(batch.times, start)):
            checkpoint.note(self.feeder.intake.stretch(batch, start, stop, first_number))

    def _lasting(self, n_entered: int, first_time: Time) -> Checkpoint | None:
        """Return the checkpoint, unless it ends with the rows that have just entered from that time on."""
        if (checkpoint := self.checkpoint) is None:
            return None
        checkpoint.n_in_a_row = 0
        if checkpoint.room <= n_entered and checkpoint.model is None:
            # A clock that has never moved may rest on one placeholder, however many rows have it.
            start = checkpoint.entered(self.feeder.intake)[0].time if checkpoint.n_entered else first_time
            if self.feeder.engine.clock == start:
                checkpoint.n_rows = max(checkpoint.n_rows, LONG_DOUBT)
        if checkpoint.room <= n_entered:
            self.checkpoint = None
        return self.checkpoint
