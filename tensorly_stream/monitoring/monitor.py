"""Feeds the predictive model, keeps it level with the engine, and learns the window again after late rows.

There are up to three learners. The *settled* one has learnt only steps that no late row can reach, and the log has the
tallies of all later ones. The scorer's has learnt every closed step, and after late rows is made anew from those two.
A copy of it is set aside now and then, to become the settled one if no late row comes before it is old enough.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from tensorly_stream._compiled.calls import compiled_for
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._inputs.times import Timeline
from tensorly_stream.monitoring import growth, pruning
from tensorly_stream.monitoring import scorer as scoring
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import LIMIT
from tensorly_stream.monitoring.copies import copy_learner, copy_track
from tensorly_stream.monitoring.delays import Overdue, overdue
from tensorly_stream.monitoring.findings import Offer
from tensorly_stream.monitoring.growth import learn
from tensorly_stream.monitoring.learner import Learner, Tally, Workspace, track_of_means
from tensorly_stream.monitoring.placeholders import replace_placeholders
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import ALL, CELL, FORGOTTEN, Series
from tensorly_stream.monitoring.spreads import N_FIRST, Spread
from tensorly_stream.monitoring.values import Expected


@cache
def _kernel() -> Callable[[Scorer], int]:
    return compiled_for(scoring.run, Scorer)


class Monitor:
    """Takes each row that has entered the engine.

    Rows are first offered, and then taken as far as the engine has got. If an exception comes between the two,
    the offer stands, and the next `catch_up` takes them.
    """

    def __init__(
        self,
        timeline: Timeline,
        cycles: list[float],
        n_modes: int,
        n_periods: int,
        has_values: bool,
        averages: bool,
    ) -> None:
        self.cycles = cycles
        self.calendar = Calendar(timeline, cycles)
        stream = np.full((1, n_modes), ALL, np.uint32)
        series = Series.of(stream, np.zeros((1, 1), np.uint32), pruning.FIRST_LIMIT)
        self.settled = Learner(
            self.calendar, series, Workspace(series.limit), has_values, averages, n_periods
        )
        self.scorer = Scorer(copy_learner(self.settled), n_periods)
        self._set_aside: Learner | None = None
        self.scorer.offer = self._one = Offer(np.zeros((1, 2), np.int64), stream, np.zeros(1), None)
        #: The engine's count of arrivals before the rows on offer, if there are any, and their number.
        self._offer: tuple[int, int] | None = None
        #: Counts the changes that are not rows, so that readers can tell when what they have kept is out of date.
        self.n_edits = 0

    # Rows.

    def offer(
        self,
        n_arrivals: int,
        times: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        results: np.ndarray | None,
    ) -> None:
        """Name the rows that are about to enter, and where to write their scores or explanations."""
        self.catch_up(n_arrivals)
        self.scorer.offer = Offer(times, indices, values, results)
        self.scorer.finding.floor = LIMIT if results is None else 0.0
        self._offer = n_arrivals, len(times)

    def catch_up(self, n_arrivals: int) -> float:
        """Take those of the rows on offer that have entered, and return the last score."""
        scorer = self.scorer
        if self._offer is not None:
            first, n_rows = self._offer
            scorer.offer.size = min(max(n_arrivals - first, 0), n_rows)
            while (status := _kernel()(scorer)) != scoring.DONE:
                scorer.is_looking = 0
                if status == scoring.SERIES_FULL:
                    self._make_room_for_series()
                elif status == scoring.LOG_FULL:
                    self._make_room_in_log()
                elif status == scoring.TRACK_FULL:
                    growth.add_slots(scorer.learner)
                elif status == scoring.STALE:
                    self._renew(self.relearnt())
            self._offer = None
        scorer.is_looking = 0  # Whoever reads next may visit other steps.
        if scorer.offer is not self._one:  # `Shortcut` writes its row there.
            scorer.finding.floor = 0.0
            scorer.offer = self._one
        return scorer.finding.score

    def learn(self, times: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Take rows that the engine is not given now."""
        self.offer(0, times, indices, values, None)
        self.catch_up(len(times))

    def take_values(self) -> None:
        """Follow values from now on, after rows that each counted as 1."""
        scorer = self.scorer
        learners = [copy_learner(learner) for learner in (self.settled, scorer.learner)]
        for learner in learners:
            learner.sums = copy_track(learner.rows, learner.series)
            learner.means = track_of_means(self.calendar, learner.series, True, None)
            if learner.is_started:
                learner.means.n_slots = learner.means.shares.table["slot"][0] = 1
        expected = np.zeros(scorer.series.limit, Expected.dtype)
        late_expected = np.zeros(scorer.series.limit, Expected.dtype)
        spreads = np.zeros(scorer.series.limit, Spread.dtype)
        ones = spreads[: scorer.series.size]
        ones["count"] = np.where(scorer.series.kinds[: len(ones)] == CELL, N_FIRST, scorer.n_rows)
        ones["centre"] = ones["last"] = 1.0
        with uninterrupted():
            learners[1].cursor = scorer.learner.cursor
            self.settled, scorer.learner = learners
            self._set_aside = None
            scorer.values.expected = expected
            scorer.values.late_expected = late_expected
            scorer.values.spreads = spreads
            scorer.has_values = True
            self.n_edits += 1

    def forget(self, mode: int, indices: np.ndarray) -> None:
        """Forget some labels, whose indices new ones will take. Their series still count in the totals."""
        series = self.scorer.series
        column = series.indices[: series.size, mode]
        self.n_edits += 1
        column[np.isin(column, indices)] = FORGOTTEN
        if 4 * np.count_nonzero(column == FORGOTTEN) > series.size:
            self._prune()

    # Learning again.

    def settle(self) -> None:
        """Sort the log, and move the steps that no late row can reach from there to the settled learner."""
        log = self.scorer.log
        tallies = log.tallies[: log.size]
        if self.scorer.is_stale:
            tallies = tallies[np.argsort(tallies["step"], kind="stable")]
            if self.settled.is_started:
                tallies["step"] = np.maximum(tallies["step"], self.settled.step)
            elif self._is_past_start() and self.scorer.has_values:
                replace_placeholders(tallies[: tallies["step"].searchsorted(self._end_of_start(), "right")])
            with uninterrupted():
                self._set_aside = None
                log.tallies[: log.size] = tallies
        self._take_set_aside()
        steps = log.tallies["step"][: log.size]
        n_final = steps.searchsorted(self._first_open_step(), "right")
        if n_final and steps[0] < steps[n_final - 1]:
            learner = copy_learner(self.settled)
            learn(learner, log, int(steps.searchsorted(steps[n_final - 1])), int(steps[n_final - 1]))
            self._set_settled(learner)
        if any(len(track.shares.table) < track.series.limit for track in self.settled.tracks().values()):
            self.settled = copy_learner(self.settled)

    def relearnt(self, until: int | None = None) -> Learner:
        """Return a new learner that has learnt the steps as they are now: all that are closed, or those before one."""
        self.settle()
        log = self.scorer.log
        until = self.scorer.step if until is None else until
        learner = copy_learner(self.settled)
        learn(learner, log, int(log.tallies["step"][: log.size].searchsorted(until)), until)
        return learner

    def overdue(self) -> Overdue | None:
        """Return what labels that are always late have yet to bring, if there are any."""
        scorer = self.scorer
        if not scorer.n_late_rows:
            return None
        first_step = max(scorer.step - scorer.n_periods - 1, scorer.log.first_step + 1)
        return overdue(scorer.series, scorer.late_labels, scorer.visits, first_step)

    def open_tallies(self) -> np.ndarray:
        """Return the tallies of the open step."""
        scorer = self.scorer
        active = scorer.active[: scorer.n_active]
        cells = active[scorer.series.kinds[active] == CELL]
        tallies = np.zeros(len(cells), Tally.dtype)
        tallies["step"] = scorer.step
        tallies["cell"] = cells
        tallies["count"] = scorer.visits["count"][cells]
        tallies["total"] = scorer.visits["total"][cells]
        return tallies

    def _renew(self, learner: Learner) -> None:
        scorer = self.scorer
        with uninterrupted():
            learner.cursor = scorer.log.size
            scorer.learner = learner
            scorer.is_stale = scorer.is_looking = 0
            scorer.renewed_step = scorer.step
            scorer.renewed_rows = scorer.n_rows

    def _first_open_step(self) -> int:
        """Return the earliest step that a late row could still reach, whatever the clocks of a zone do."""
        return (
            self.scorer.step - self.scorer.n_periods - 1
            if self._is_past_start()
            else self.scorer.log.first_step - 1
        )

    def _end_of_start(self) -> int:
        return self.scorer.log.first_step + self.calendar.n_first_steps

    def _is_past_start(self) -> bool:
        return self.scorer.step > self._end_of_start()

    def _take_set_aside(self) -> None:
        if self._set_aside is not None and self._set_aside.step <= self._first_open_step():
            self._set_settled(self._set_aside)

    def _set_settled(self, learner: Learner) -> None:
        log = self.scorer.log
        n_learnt = int(log.tallies["step"][: log.size].searchsorted(learner.step))
        rest = log.tallies[n_learnt : log.size].copy()
        with uninterrupted():
            self.settled = learner
            if self._set_aside is not None and self._set_aside.step <= learner.step:
                self._set_aside = None
            log.tallies[: len(rest)] = rest
            log.size = len(rest)
            self.scorer.learner.cursor -= n_learnt

    # Room.

    def _make_room_in_log(self) -> None:
        scorer = self.scorer
        if scorer.is_stale:
            self.settle()
        elif scorer.log.size >= growth.size_in_tallies(scorer.learner):
            self._take_set_aside()
            if self._set_aside is None and scorer.learner.is_started:
                self._set_aside = copy_learner(scorer.learner)
        growth.fit_log(scorer)

    def _make_room_for_series(self) -> None:
        if pruning.is_due(self.scorer):
            self._prune()
        else:
            growth.add_series(self.scorer)

    def _prune(self) -> None:
        self.settle()
        moved = pruning.Pruning(self.scorer, self.settled)
        settled = moved.learner(self.settled)
        log = moved.log(self.scorer.log)
        learner = copy_learner(settled)
        learn(learner, log, log.size, self.scorer.step)
        finish = moved.scorer(self.scorer)
        with uninterrupted():
            finish()
            self.scorer.log = log
            self.settled = settled
            self._set_aside = None
            self._renew(learner)


class NoMonitor:
    """Stands in for a `Monitor` where there is none."""

    def offer(self, *rows: object) -> None:
        pass

    def catch_up(self, n_arrivals: int) -> float:
        return np.nan

    def forget(self, mode: int, indices: np.ndarray) -> None:
        pass
