"""Learns from closed steps, given as the tallies of their cells. The order in which rows came plays no part."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.jit import compact_entry, signed
from tensorly_stream._compiled.state import Floats, Ints, Record, State, expanded
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import FAULT_WINDOWS, OUTAGE_ROWS
from tensorly_stream.monitoring.regulars import dispersion
from tensorly_stream.monitoring.series import Series
from tensorly_stream.monitoring.teaching import teach, teach_regulars
from tensorly_stream.monitoring.track import Track

TRACKS = ("rows", "sums", "means")
FIRST_SLOTS = 16
FIRST_TALLIES = 1024


class Tally(Record):
    """Some rows of one cell in one step."""

    step: int
    cell: int
    count: float
    total: float


class Log(State):
    """The tallies of the latest steps, which late rows may add to."""

    tallies: Annotated[np.ndarray, Tally.table()]
    size: int
    #: The earliest step, and the share of it that the stream has lasted.
    first_step: int
    first_exposure: float
    #: A step that has not ended yet, if one is to be learnt, and the share of its rows that are due by now.
    last_step: int
    last_exposure: float

    def __init__(self, capacity: int) -> None:
        self.tallies = Tally.zeros(capacity)
        self.last_exposure = 1.0

    @expanded
    def add(self, step: int, cell: int, count: float, total: float) -> None:
        tally = self.tallies[self.size]
        tally.step = step
        tally.cell = cell
        tally.count = count
        tally.total = total
        self.size += 1

    @expanded
    def exposure(self, step: int) -> float:
        """Return the share of a step that its tallies cover."""
        if step == self.first_step:
            return self.first_exposure
        return self.last_exposure if step == self.last_step else 1.0


class Workspace(State):
    """The rows and the sum of each series in one step, and those that are `present`. Zeros between steps."""

    counts: Floats
    totals: Floats
    amounts: Floats
    present: Ints

    def __init__(self, limit: int) -> None:
        self.counts = np.zeros(limit)
        self.totals = np.zeros(limit)
        self.amounts = np.zeros(limit)
        self.present = np.zeros(limit, np.int64)

    def adopt(self, longer: "Workspace") -> None:
        for name in "counts", "totals", "amounts", "present":
            setattr(self, name, getattr(longer, name))


def track_of_means(calendar: Calendar, series: Series, is_used: bool, n_periods: int | None) -> Track:
    """Return a new track. Readings bring their window's `n_periods`, as a faulty one must stay flagged beyond that.

    An amount that is unlike its peers stops alerting as any lasting change does.
    """
    hold = FAULT_WINDOWS * max(n_periods, calendar.patience) if n_periods else 2.0 * calendar.patience - 1.0
    return Track(calendar, series, True, is_used, FIRST_SLOTS, hold * is_used)


class Learner(State):
    """A track each for the number of rows, their sum and their mean, as far as the stream has those."""

    calendar: Calendar
    series: Series
    workspace: Workspace
    rows: Track
    sums: Track
    means: Track
    #: The first step that has not been learnt.
    step: int
    is_started: int
    #: What to learn next: the tallies of a log from `cursor` to `stop`, and the silence up to the step `until`.
    cursor: int
    stop: int
    until: int

    def __init__(
        self,
        calendar: Calendar,
        series: Series,
        workspace: Workspace,
        has_values: bool,
        averages: bool,
        n_periods: int,
    ) -> None:
        self.calendar = calendar
        self.series = series
        self.workspace = workspace
        self.rows = Track(calendar, series, False, not averages, FIRST_SLOTS)
        self.sums = Track(calendar, series, False, has_values and not averages, FIRST_SLOTS)
        self.means = track_of_means(calendar, series, has_values, n_periods if averages else None)

    def tracks(self) -> dict[str, Track]:
        """Return the tracks that are in use, by name."""
        return {name: getattr(self, name) for name in TRACKS if getattr(self, name).is_used}

    def main_track(self) -> Track:
        """Return the track of what the window holds: counts, sums or means."""
        return self.sums if self.sums.is_used else self.rows if self.rows.is_used else self.means

    @expanded
    def learn(self, log: Log) -> bool:
        """Learn up to `stop` and `until` from a sorted log. Return False if a track needs more slots first."""
        stop = self.stop
        while True:
            step = log.tallies[self.cursor].step if self.cursor < stop else self.until
            if self.is_started and step > self.step:
                self.learn_silence(step)
            if self.cursor >= stop:
                return True
            end = self.cursor
            while end < stop and log.tallies[end].step == step:
                end += 1
            if not self.learn_step(log, step, end):
                return False
            self.cursor = end
            self.step = step + 1
            self.is_started = 1

    @expanded
    def learn_step(self, log: Log, step: int, stop: int) -> bool:
        work = self.workspace
        totals = self.series.totals
        n_present = 1
        work.present[0] = 0
        for at in range(self.cursor, stop):
            tally = log.tallies[at]
            for member in range(-1, totals.shape[1]):
                position = tally.cell if member < 0 else signed(totals[tally.cell, member])
                if position and not work.counts[position]:
                    work.present[n_present] = position
                    n_present += 1
                work.counts[position] += tally.count
                work.totals[position] += tally.total
        present = work.present[:n_present]
        tracks = self.rows, self.sums, self.means
        has_room = True
        for number, track in enumerate(tracks):
            has_room &= not track.is_used or track.has_room(present, work.counts, number == 0)
        for number, track in enumerate(tracks):
            if track.is_used and has_room:
                for position in present:
                    work.amounts[position] = work.totals[position] if number else work.counts[position]
                track.look(step)
                teach(track, present, work.amounts, work.counts, log.exposure(step))
        if self.rows.is_used and has_room:
            self.rows.shares.count_cells(present)
        for position in present:
            work.counts[position] = work.totals[position] = work.amounts[position] = 0.0
        return has_room

    @expanded
    def learn_silence(self, until: int) -> None:
        """Learn steps without rows, a bin at a time and for one season at most.

        A silence that outlasts the patience, and in which many rows were due, is an outage: it teaches no level.
        """
        calendar = self.calendar
        start = self.step
        longest = calendar.cycles[-1].length if len(calendar.cycles) else np.inf
        n_due = 0.0
        while self.step < until and self.step - start <= longest:
            calendar.look(self.step)
            n_steps = float(until - self.step)
            for number in range(len(calendar.cycles)):
                n_steps = min(n_steps, calendar.cycles[number].steps_left)
            is_taught = n_due < OUTAGE_ROWS or self.step - start < calendar.patience
            if self.rows.is_used:
                stream = self.rows.regulars[0]
                due = stream.usual * self.rows.look(self.step)
                rate = due / dispersion(stream, due)
                if is_taught and rate > 0:  # Stop where it may become an outage.
                    n_steps = min(n_steps, max(np.ceil((OUTAGE_ROWS - n_due) / rate), 1.0))
                n_due += rate * n_steps
            for track in self.rows, self.sums, self.means:
                if track.is_used:
                    track.look(self.step)
                    teach_regulars(
                        track, self.workspace.amounts, self.workspace.counts, n_steps, n_steps, is_taught
                    )
            self.step += min(signed(n_steps), until - self.step)
        self.step = until


@compact_entry
def study(learner: Learner, log: Log) -> int:
    """Run `Learner.learn`. The scorer calls this by its address, so it is compiled only once."""
    return signed(learner.learn(log))
