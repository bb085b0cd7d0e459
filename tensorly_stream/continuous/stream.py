"""A running model, and what becomes of each row that it is given: it enters, is dropped or is held."""

from bisect import bisect_left
from typing import Any

import numpy as np
from tqdm import tqdm

from tensorly_stream._core.checks import check_int
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING, POISSON
from tensorly_stream._core.limits import MAX_HELD, MAX_VALUE
from tensorly_stream._inputs.times import LAP, MAX_LAP, PHASE
from tensorly_stream.continuous import persistence
from tensorly_stream.continuous.entrance import Entrance
from tensorly_stream.continuous.feeder import Feeder, Report
from tensorly_stream.continuous.fitting import Fitting
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.shortcut import Take
from tensorly_stream.continuous.starting import new_engine
from tensorly_stream.events.clock import Time, as_array, count_before, count_through, merged, time_at
from tensorly_stream.events.gaps import LONG_DOUBT, Gaps, milestone
from tensorly_stream.events.intake import Batch, Intake, Row
from tensorly_stream.events.notices import warn_behind, warn_held, warn_too_late
from tensorly_stream.events.settings import Policy
from tensorly_stream.events.strays import Checkpoint, Holding, Saved, check_silence

# A held row is counted with this many before it, which bounds the cost of its score.
_N_NEAREST = 64


class Stream:
    """Takes the rows of each call in time order, so that after any exception a first part of them is taken."""

    def __init__(self, entrance: Entrance, n_dropped: int = 0) -> None:
        self._use(entrance)
        self.n_dropped = n_dropped
        self.holding = Holding()
        #: The rows that the call under way has gone on without, and the number of the last that a warning named.
        self._left_behind: list[Row] = []
        self._reported = -1
        #: The counts of arrivals and of waiting rows when those last failed to prove their gap.
        self._judged = 0, 0

    @classmethod
    def start(cls, intake: Intake, method: Method, clock: Time) -> "Stream":
        """Begin with an empty window."""
        if not isinstance(intake.policy.init, str) and intake.layout.shape is None:
            raise ValueError(
                "A CPTensor as init needs rows that are known at the start: give shape, or call fit."
            )
        feeder = Feeder(intake, new_engine(intake, method, clock))
        return cls(Entrance(feeder, Gaps(intake, clock[LAP]), Checkpoint.at_start()))

    @classmethod
    def from_history(cls, intake: Intake, method: Method, fitting: Fitting, history: Batch) -> "Stream":
        """Decompose the last window of a history. Strays are left out, and those ahead are held."""
        entrance, (start, _, stop) = Entrance.from_history(intake, method, fitting, history)
        stream = cls(entrance)
        if start:
            warn_behind(
                intake.timeline, intake.rows(history, 0, 1, 0)[0], start, time_at(history.times, start)
            )
        stream._left_behind = intake.rows(history, stop, len(history.times), 0)
        stream._hold(stream._left_behind)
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
        """Take a batch, and write the score of each of its rows that enters or is held."""
        try:
            if not verbose:
                self._take(batch, scores, None)
            else:
                with tqdm(total=len(batch.times), unit="row", unit_scale=True) as bar:
                    self._take(batch, scores, lambda n_done: bar.update(n_done - bar.n))
                    bar.update(bar.total - bar.n)
        except BaseException:
            self.entrance.mend()
            raise
        self.report()

    def update(
        self, time: Time, labels: tuple[Any, ...], value: float, indices: list[int] | None
    ) -> tuple[float, Take | None]:
        """Take one row as `Intake.read_one` gave it, and return its score.

        Also return a shortcut for the next rows, if there is one. It holds until anything else changes the model.
        """
        entrance = self.entrance
        held = self.holding.rows
        clock = self.engine.clock
        self.feeder.expect_value(value)
        if self._only_waits(time):
            self._hold([row := Row(time, self.n_seen, labels, value)])
            return self._score_held(row)["score"].item(), None
        if (
            time <= self.intake.edge(clock)
            or entrance.gaps.is_unusual(clock, time)
            or (held and (self.holding.waiting or held[0].time <= time))
            or (self._doubts_start() and self._reviews_start(1))
        ):
            scores = np.full(1, np.nan)
            self.feed(self.intake.batch_of(time, labels, value), scores)
            return scores.item(), None
        try:
            score = entrance.enter_one(Row(time, self.n_seen, labels, value), indices)
        except BaseException:
            entrance.mend()
            raise
        if self._doubts_start():
            return score, None
        lowest = 0.0 if self.intake.layout.kind == POISSON else -MAX_VALUE
        take = self.feeder.shortcut(held[0].time[LAP] if held else MAX_LAP, lowest)
        return score, entrance.journalling(take, self.n_seen)

    def advance(self, time: Time) -> None:
        """Let time pass, and the held rows that it reaches enter."""
        if time < self.engine.clock:
            return
        if time > self.engine.clock:
            try:
                self._reach(time)
            except BaseException:
                self.entrance.mend()
                raise
            self._go_on()
        self.entrance.advance(time)
        self.report()

    def follow(self, policy: Policy) -> None:
        """Go by these parameters from now on."""
        self._judged = 0, 0
        self.intake.follow(policy)

    def settle(self) -> None:
        """Give up the way back to an earlier clock. Call this before changing the model other than by rows."""
        self.entrance.checkpoint = None

    def report(self) -> None:
        """Warn of the rows that were left behind and that the clock has not reached since."""
        if not self._left_behind:
            return
        rows = [row for row in self._left_behind if row.time > self.engine.clock]
        self._left_behind = []
        if rows and (row := min(rows)).number != self._reported:
            self._reported = row.number
            warn_held(self.intake.timeline, row, len(rows), self.engine.clock)

    def export(self) -> Saved:
        """Return everything that later results depend on."""
        meta, arrays = persistence.take(self.feeder)
        checkpoint = self.entrance.checkpoint
        its_meta, its_arrays = checkpoint.export(self.intake) if checkpoint else (None, {})
        meta["n_dropped"] = self.n_dropped
        meta["strays"] = {
            "holding": self.holding.export(),
            "checkpoint": its_meta,
            "first_lap": self.entrance.gaps.first_lap,
            "longest_silence": self.entrance.gaps.longest_silence,
            "reported": self._reported,
        }
        return meta, arrays | its_arrays

    @classmethod
    def restore(cls, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Stream":
        """Rebuild what `export` gave in this or an earlier format, trusting none of it."""
        meta, arrays = persistence.migrate(meta, arrays)
        feeder = persistence.restore(meta, arrays)
        strays = meta["strays"]
        first_lap = check_int(strays["first_lap"], "first_lap", -MAX_LAP, MAX_LAP)
        entrance = Entrance(feeder, Gaps(feeder.intake, first_lap, check_silence(strays["longest_silence"])))
        if strays["checkpoint"] is not None:
            entrance.checkpoint = Checkpoint.restore(strays["checkpoint"], arrays, feeder.intake)
        stream = cls(entrance, check_int(meta["n_dropped"], "n_dropped", 0))
        stream.holding = Holding.restore(strays["holding"], feeder.intake)
        stream._reported = strays["reported"]
        return stream

    def _only_waits(self, time: Time) -> bool:
        """Tell whether a row joins those that wait, and does not make them enough to be judged again."""
        waiting = self.holding.waiting
        if not waiting or time < waiting[0].time or self._reviews_start(1):
            return False
        return self._judged == (self.engine.n_arrivals, milestone(len(waiting) + 1))

    def _score_held(self, row: Row) -> np.ndarray:
        """Score a held row together with those of its cell in the period that it ends, among the nearest few."""
        stop = bisect_left(self.holding.rows, row)
        start = row.time[LAP] - 1, row.time[PHASE]
        before = self.holding.rows[max(stop - _N_NEAREST, 0) : stop]
        count = 1 + sum(other.labels == row.labels and other.time > start for other in before)
        return self.feeder.score_held(row.time, row.labels, row.value, count)

    def _use(self, entrance: Entrance) -> None:
        self.entrance = entrance
        self.feeder = entrance.feeder
        self.intake = entrance.feeder.intake
        self.engine = entrance.feeder.engine

    def _take(self, batch: Batch, scores: np.ndarray | None, report: Report) -> None:
        """Sort a batch into rows that are too late, rows that enter, and rows after a gap that is not proved."""
        times = batch.times
        n_rows = len(batch.times)
        first = self.n_seen
        if not n_rows:
            return
        start = count_through(times, self.intake.edge(self.engine.clock))
        if start and self.entrance.checkpoint is not None:
            self._undo_strays_ahead(batch, start, self.entrance.checkpoint)
            start = count_through(times, self.intake.edge(self.engine.clock))
        if start:
            self._drop(batch, start)
        start += self._drop_strays_behind(batch, start)
        held = self.holding.rows
        is_alone = not held or (held[0].time > time_at(times, -1) and not self.holding.waiting)
        gaps = self.entrance.gaps.find(times, self.engine.clock)
        self.feeder.prepare(batch, is_whole=is_alone and not start and not len(gaps.rows), n_others=len(held))

        while True:
            stop = self._n_usual(times, start) if len(gaps.rows) else n_rows
            if start < stop:
                goes_on = time_at(times, stop - 1) >= self.engine.clock
                self._enter(batch, start, stop, scores, report)
                if goes_on:
                    self._go_on()
            if (believed := self._believed(times[stop:])) is None:
                break
            start = max(count_through(times, believed), stop)
            self._enter(batch, stop, start, scores, report)
            self._reach(believed)

        if stop < n_rows:
            self._hold(far := self.intake.rows(batch, stop, n_rows, first))
            if scores is not None:
                for position, row in enumerate(far, stop):
                    found = self._score_held(row)
                    scores[position] = (found if scores.dtype.names else found["score"])[0]
            # In the table itself, the stream may have gone on without them.
            if batch.positions is not None and batch.positions[stop:].max() < batch.positions.max():
                self._left_behind += far

    def _n_usual(self, times: np.ndarray, start: int) -> int:
        """Return the position of the first time from `start` on that follows an unusual gap, or else their number."""
        gaps = self.entrance.gaps.find(times[start:], self.engine.clock)
        return start + int(gaps.rows[gaps.is_unusual].min(initial=len(times) - start))

    def _believed(self, times: np.ndarray) -> Time | None:
        """Return a time up to which the waiting rows, and rows at these sorted times, may enter now."""
        waiting = self.holding.waiting
        engine = self.engine
        gaps = self.entrance.gaps
        if not waiting and not len(times):
            return None
        first = min([row.time for row in waiting[:1]] + [*map(tuple, times[:1].tolist())])
        if not gaps.is_unusual(engine.clock, first) or self.entrance.keeps_all_rows(first):
            return first
        n_rows = len(waiting) + len(times)
        if self._judged == (judged := (engine.n_arrivals, milestone(n_rows))):
            return None
        ahead = merged(as_array(row.time for row in waiting), times[:MAX_HELD])
        proof = gaps.proof(ahead, engine.clock, engine.n_rows, engine.n_arrivals)
        # Two sources that disagree must not pull the clock to and fro. So each try takes twice the rows.
        if proof is not None and n_rows >= self.holding.n_left_behind(proof):
            return proof
        self._judged = judged
        return None

    def _enter(self, batch: Batch, start: int, stop: int, scores: np.ndarray | None, report: Report) -> None:
        """Let some rows of a batch enter, and the held rows that they reach."""
        held = self.holding.rows
        first = self.n_seen - start
        while start < stop:
            if held:
                self._reach(time_at(batch.times, start))
            end = min(stop, count_before(batch.times, held[0].time)) if held else stop
            self.entrance.enter(batch, start, end, first, scores, report)
            start = end

    def _reach(self, time: Time) -> None:
        """Let the held rows up to a time enter."""
        held = self.holding.rows
        while held and held[0].time <= time:
            n_seen = self.n_seen
            try:
                self.entrance.enter_one(held[0])
                self.holding.remove_first()
            except BaseException:
                if self.n_seen > n_seen:
                    self.holding.remove_first()
                raise

    def _hold(self, rows: list[Row], *, waiting: bool = True) -> None:
        with uninterrupted():
            self.n_dropped += self.holding.add(rows, waiting=waiting)

    def _go_on(self) -> None:
        """Note that the stream has gone on without the waiting rows."""
        self._left_behind += self.holding.waiting
        self.holding.waiting = []
        self._judged = 0, 0

    def _drop(self, batch: Batch, n_rows: int) -> None:
        """Drop the first rows of a batch, which are too late."""
        checkpoint = self.entrance.checkpoint
        first = self.n_seen
        rows = self.intake.rows(
            batch, max(n_rows - LONG_DOUBT, 0) if checkpoint else n_rows - 1, n_rows, first
        )
        # The warning comes first, as the caller may have made it an error.
        warn_too_late(self.intake.timeline, rows[-1], n_rows, self.engine.clock)
        self.n_dropped += n_rows
        if checkpoint is not None:
            checkpoint.dropped.extend(rows)
            checkpoint.n_in_a_row += n_rows
            if len(checkpoint.dropped) >= LONG_DOUBT:
                self.settle()

    def _undo_strays_ahead(self, batch: Batch, n_late: int, checkpoint: Checkpoint) -> None:
        """Put the clock back, if the first rows of a batch are too late only because strays have moved it."""
        late = self.intake.rows(batch, max(n_late - LONG_DOUBT, 0), n_late, self.n_seen)
        if not (strays := checkpoint.outvoted(late, len(batch.times) - n_late, self.entrance.gaps)):
            return
        truth = late[-1].time
        rows = [row for row in checkpoint.entered(self.intake) if row.time <= truth]
        rows += [row for row in checkpoint.dropped if row.time <= truth]
        n_dropped = self.n_dropped - (len(rows) + len(strays) - checkpoint.n_entered)
        rows.sort(key=lambda row: row.number)
        entrance, n_too_late = self._rebuilt(batch, rows, rows[0].time if rows else time_at(batch.times, 0))
        with uninterrupted():
            self._use(entrance)
            self.n_dropped = n_dropped + n_too_late
            self._go_on()
            self._hold(strays, waiting=False)
            self._left_behind += strays

    def _doubts_start(self) -> bool:
        """Tell whether the first rows may yet prove to be strays, after a gap that the clock has crossed."""
        return self.entrance.has_all_rows() and self.entrance.gaps.may_have_strays_behind()

    def _reviews_start(self, n_more: int) -> bool:
        """Tell whether it is time to see if the first rows were strays, as `n_more` rows come."""
        n_rows = self.engine.n_arrivals + len(self.holding.waiting)
        return self.entrance.has_all_rows() and milestone(n_rows + n_more) > n_rows

    def _drop_strays_behind(self, batch: Batch, start: int) -> int:
        """Start again without the first rows, if they prove to be strays. Return how many are in this batch."""
        times = batch.times[start:]
        checkpoint = self.entrance.checkpoint
        if checkpoint is None or not self._reviews_start(len(times)):
            return 0
        entered = checkpoint.entered(self.intake)
        known = entered + self.holding.waiting
        all_times = merged(as_array(sorted(row.time for row in known)), times)
        if not (n_strays := Gaps(self.intake, 0).n_behind(all_times)):
            return 0
        clock = time_at(all_times, n_strays)
        n_here = count_before(times, clock)
        earliest = min(known + self.intake.rows(batch, start, start + min(n_here, 1), self.n_seen))
        warn_behind(self.intake.timeline, earliest, n_strays, clock)
        entrance, n_too_late = self._rebuilt(batch, [row for row in entered if row.time >= clock], clock)
        with uninterrupted():
            self._use(entrance)
            while self.holding.rows and self.holding.rows[0].time < clock:
                self.holding.remove_first()
                self.n_dropped += 1
            self.n_dropped += n_here + n_too_late + sum(row.time < clock for row in entered)
        return n_here

    def _rebuilt(self, batch: Batch, rows: list[Row], first_time: Time) -> tuple[Entrance, int]:
        """Do as `Entrance.rebuilt`, in the middle of a batch."""
        for mode in range(len(self.intake.labels)):
            self.intake.detach(batch, mode)
        self._judged = 0, 0
        return self.entrance.rebuilt(rows, first_time)
