"""The loop over rows. It has each judged against what has been learnt, and tallies it for when its step closes.

There are three judges: `rates`, `values` and `partners`. Each reports to one `Finding`, which keeps the highest score.
"""

import math
from typing import Annotated, Any

import numpy as np

from tensorly_stream._compiled.calls import address_of, call
from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import compact_entry, signed
from tensorly_stream._compiled.state import Ints, State, compiled, expanded
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import LIMIT
from tensorly_stream.monitoring.delays import Delay, note_late_step
from tensorly_stream.monitoring.findings import NO_SCORE, Finding, Offer
from tensorly_stream.monitoring.flags import COUNTED, RATE, Flags
from tensorly_stream.monitoring.learner import FIRST_TALLIES, Learner, Log, study
from tensorly_stream.monitoring.partners import Mix, Partners
from tensorly_stream.monitoring.rates import Bunching, Rates
from tensorly_stream.monitoring.regulars import leeway
from tensorly_stream.monitoring.series import CELL, Series
from tensorly_stream.monitoring.spreads import Spread
from tensorly_stream.monitoring.timing import Timing
from tensorly_stream.monitoring.values import Expected, Values
from tensorly_stream.monitoring.visits import Visit

#: What `run` returns: all rows are taken; Python may answer signals; or it must first make room in the table of
#: series, in the log or in a track, or learn the window again.
DONE, PAUSED, SERIES_FULL, LOG_FULL, TRACK_FULL, STALE = range(6)
_ROWS_PER_RUN = 1 << 16
_ROWS_AHEAD = 4
# Learning the window again waits for this many rows, and for one in this many of the series and of the periods.
_RENEWAL = 30
# In place of `Scorer.renewed_rows`: it must not wait.
_AT_ONCE = -1


class Scorer(State):
    """Everything that depends on the order of the rows."""

    calendar: Calendar
    series: Series
    #: Has learnt all steps before the open one, but for late rows while it `is_stale`.
    learner: Learner
    log: Log
    study_address: int
    offer: Offer
    has_values: int
    #: Whether a cell's values are averaged, as readings are. Their number is then not judged.
    averages: int
    n_periods: int

    finding: Finding
    rates: Rates
    values: Values
    partners: Partners
    timing: Timing
    flags: Flags
    #: By series: in the open step, and in the step of its latest late row.
    visits: Annotated[np.ndarray, Visit.table()]
    late_visits: Annotated[np.ndarray, Visit.table()]
    late_labels: Annotated[np.ndarray, Delay.table()]

    #: The open step, and the series with rows in it.
    step: int
    active: Ints
    n_active: int
    n_rows: int
    n_late_rows: int
    is_stale: int
    #: The step and the number of rows when the window was last learnt again.
    renewed_step: int
    renewed_rows: int
    #: The step that the tracks look at, if `is_looking`.
    looked_step: int
    is_looking: int

    def __init__(self, learner: Learner, n_periods: int) -> None:
        self.calendar = learner.calendar
        self.learner = learner
        self.log = Log(FIRST_TALLIES)
        self.study_address = address_of(study, learner, self.log)
        self.n_periods = n_periods
        self.has_values = learner.means.is_used
        self.averages = not learner.rows.is_used
        n_kinds = learner.series.n_modes + 2
        self.finding = Finding()
        self.rates = Rates(self.finding, n_kinds)
        self.values = Values(self.finding, self.averages)
        self.partners = Partners(self.finding, n_kinds)
        self.timing = Timing()
        self.flags = Flags()
        self.allocate(learner.series)

    def allocate(self, series: Series) -> None:
        """Take a table of series, with empty tables beside it."""
        self.series = series
        self.active = np.zeros(series.limit, np.int64)
        for name, (owner, record) in self.owners().items():
            is_needed = self.has_values or owner is not self.values
            setattr(owner, name, np.zeros(series.limit * is_needed, record.dtype))

    def owners(self) -> dict[str, tuple[State, Any]]:
        """Return, by the name of each table that has a row for each series, who holds it and its record.

        What is listed here is grown, pruned and saved. A table named ``late_...`` is empty until a row has come late.
        """
        return {
            "visits": (self, Visit),
            "late_visits": (self, Visit),
            "late_labels": (self, Delay),
            "bunching": (self.rates, Bunching),
            "mixes": (self.partners, Mix),
            "expected": (self.values, Expected),
            "late_expected": (self.values, Expected),
            "spreads": (self.values, Spread),
        }

    def by_series(self) -> dict[str, np.ndarray]:
        """Return the tables that have a row for each series, by name."""
        return {name: getattr(owner, name) for name, (owner, _) in self.owners().items()}

    def set_by_series(self, tables: dict[str, np.ndarray]) -> None:
        for name, (owner, _) in self.owners().items():
            setattr(owner, name, tables[name])

    @expanded
    def n_ticks(self) -> int:
        """Return the number of steps with rows that the counts have been learnt from."""
        return self.learner.rows.shares.n_ticks

    # Steps.

    @compiled
    def close(self) -> None:
        """Add the open step's cells to the log, and let the judges learn from the step."""
        self.learner.cursor = self.log.size
        for position in self.active[: self.n_active]:
            visit = self.visits[position]
            kind = signed(self.series.kinds[position])
            if kind == CELL:
                self.log.add(self.step, position, visit.count, visit.total)
            elif position and self.n_ticks():
                self.partners.learn(position, kind)
            if not self.averages:
                self.rates.learn_bunching(visit, position, kind)
        self.rates.learn_tails(self.log.size - self.learner.cursor)
        self.n_active = 0

    @expanded
    def open(self, step: int) -> int:
        """Close the open step, and learn up to a later one. This may be called again until it returns DONE."""
        if self.n_active:
            if self.log.size + self.n_active > len(self.log.tallies):
                return LOG_FULL
            self.close()
        is_end_of_start = (
            self.n_rows > 0 and self.step <= self.log.first_step + self.calendar.n_first_steps < step
        )
        self.step = step
        self.is_looking = 0
        if is_end_of_start and self.has_values:  # Placeholders among the first values can be told now.
            self.is_stale = 1
            self.renewed_rows = _AT_ONCE
        has_rows = (self.n_rows - self.renewed_rows - _RENEWAL) * _RENEWAL >= self.series.size
        has_steps = abs(step - self.renewed_step) >= self.n_periods / _RENEWAL
        if self.is_stale and ((has_rows and has_steps) or self.renewed_rows == _AT_ONCE):
            return STALE
        self.learner.stop = self.log.size
        self.learner.until = step
        return DONE if call(self.study_address, (self.learner, self.log)) else TRACK_FULL

    @compiled
    def look(self, step: int) -> None:
        """Let the tracks look at a step."""
        self.is_looking = 1
        self.looked_step = step
        for track in self.learner.rows, self.learner.means:
            if track.is_used and track.n_slots:
                track.look(step)

    # Visits.

    @compiled
    def begin(self, position: int, step: int) -> None:
        """Begin a series' visit. Those of the totals that it counts in must have begun."""
        is_late = step < self.step
        visits = self.late_visits if is_late else self.visits
        visit = visits[position]
        is_next = visit.count > 0 and visit.step == step - 1
        visit.was_flagged = is_next and visit.flag > 0
        visit.step = step
        visit.count = visit.total = visit.surprise = 0.0
        visit.flag = 0
        if not is_late:
            self.active[self.n_active] = position
            self.n_active += 1
        if not self.is_looking or step != self.looked_step:
            self.look(step)
        kind = signed(self.series.kinds[position])
        if not self.averages:
            self.expect_rows(visits, position, is_late)
            self.rates.begin(visit, position, kind, is_next)
            # With one mode, a cell is its own label.
            is_label = kind <= self.series.n_modes and (kind != CELL or self.series.n_modes == 1)
            if is_late and is_label and self.learner.rows.shares.table[position].slot:
                note_late_step(self.late_labels[position], self.visits[position], step, self.step)
            if CELL < kind <= self.series.n_modes and not is_late:
                self.partners.begin(position, kind, is_next)
        if self.has_values and kind == CELL:
            expected = self.values.late_expected if is_late else self.values.expected
            self.values.expect(self.learner.means, position, expected[position])

    @expanded
    def expect_rows(self, visits: np.ndarray, position: int, is_late: bool) -> None:
        """Give a visit its usual count. A thin series follows whichever of its totals is highest for its share."""
        visit = visits[position]
        track = self.learner.rows
        known = track.shares.table[position]
        fade = track.shares.fade_since(known.tick) if known.mass else 0.0
        share = known.mass * fade / track.shares.table[0].size if known.mass else 0.0
        visit.n_cells = known.n_cells * fade
        if known.slot:
            own = track.regulars[known.slot - 1]
            level = own.former if own.doubt else own.usual
            # Rows that are not in yet look like a fall, which is no reason to flag them when they come.
            if (is_late or self.is_stale) and own.former > own.usual:
                level = own.former
            index = track.index(known.slot - 1)
            visit.usual = level * index
            visit.reach = visit.usual / share if share else 0.0
            visit.leeway = leeway(own, level, index, track.seasons.plain)
        else:
            visit.leeway = visits[0].leeway * share if position else 0.0
            visit.reach = visits[0].reach if position else 0.0
            if self.series.kinds[position] == CELL:
                for label in self.series.totals[position, :-1]:
                    keep_rolled()
                    visit.reach = max(visit.reach, visits[label].reach)
            visit.usual = share * visit.reach
        visit.dispersion = track.dispersion(position, visit.usual)

    # Rows.

    @expanded
    def take(self, lap: int, phase: int, indices: np.ndarray, value: float) -> int:
        """Score one row into `finding`, and tally it. Unless this returns DONE, the row must be given again."""
        series = self.series
        log = self.log
        self.calendar.locate(lap, phase)
        step = self.calendar.step
        fraction = self.calendar.fraction
        if series.size + series.n_modes + 1 >= series.limit:
            return SERIES_FULL
        if step > self.step or not self.n_active:
            status = self.open(max(step, self.step) if self.n_rows else step)
            if status != DONE:
                return status
        is_late = step < self.step
        if is_late and log.size == len(log.tallies):
            return LOG_FULL
        cell = signed(series.buckets[np.uint64(series.probe(indices))]) - 1
        if cell < 0:
            cell = series.add_cell(indices)

        timing = self.timing
        timing.add(fraction)
        if step <= log.first_step or not self.n_rows:
            is_new_step = step < log.first_step or not self.n_rows
            log.first_exposure = timing.add_to_first_step(lap, phase, fraction, is_new_step)
            log.first_step = step
        self.n_rows += 1
        if is_late:
            log.add(step, cell, 1.0, value)
            self.learner.cursor = log.size
            self.n_late_rows += 1
            self.is_stale = 1

        visits = self.late_visits if is_late else self.visits
        self.judge(visits, cell, step, fraction, value)
        has_lasted = (lap - 1, phase) >= (timing.first_lap, timing.first_phase)
        if not self.learner.is_started or not has_lasted:
            self.finding.score = math.nan
        elif self.finding.score > LIMIT:
            self.flag(visits, cell, fraction)
        return DONE

    @expanded
    def judge(self, visits: np.ndarray, cell: int, step: int, fraction: float, value: float) -> None:
        """Add a row to the visits of its cell and its totals, and let each judge report on it."""
        is_late = step < self.step
        totals = self.series.totals[np.uint64(cell)]
        own = visits[np.uint64(cell)]
        if own.step != step or not own.count:
            n_totals = 0 if self.averages else len(totals)
            for member in range(n_totals):
                keep_rolled()
                total = signed(totals[n_totals - 1 - member])  # The stream comes first.
                if visits[total].step != step or not visits[total].count:
                    self.begin(total, step)
            self.begin(cell, step)
        own.total += value
        # A reading has no count to speak of, so any report of its value replaces this one.
        self.finding.start(NO_SCORE if self.averages else 0.0, RATE, CELL, own.count + 1.0, own.usual)
        if self.has_values:
            values = self.values
            known = (values.late_expected if is_late else values.expected)[cell]
            values.learn(cell, value, values.judge(cell, value, known), known)
            if not is_late:
                values.judge_by_peers(self.learner.means, visits, cell, value)
        if self.averages:
            own.count += 1.0
            return
        # A cell that is first seen in late rows is from a file that had yet to be read.
        is_known = own.n_cells > 0 or not (is_late or (self.n_late_rows and self.late_visits[cell].count > 0))
        self.rates.take(visits, own, totals, fraction, is_known, self.n_ticks())
        if len(totals) > 1 and is_known and not is_late:
            self.partners.take(visits, own, totals[:-1], self.n_ticks())

    @compiled
    def flag(self, visits: np.ndarray, cell: int, fraction: float) -> None:
        """Log a row that is beyond the limit, once for each series and step."""
        finding = self.finding
        own = visits[cell]
        if not own.flag and not own.was_flagged and finding.reason in COUNTED:
            self.rates.tails[finding.kind].n_flagged += 1.0
        totals = self.series.totals[cell]
        position = signed(totals[min(finding.kind, len(totals)) - 1]) if finding.kind != CELL else cell
        visit = visits[position]
        if not self.flags.holds(visit.flag - 1, position):
            self.flags.add(own.step, position, 0.0, 0, 0.0, 0.0)
            visit.flag = self.flags.n_flags
        own.flag = own.flag if own.flag else visit.flag
        flag = self.flags.numbered(visit.flag - 1)
        flag.fraction = fraction
        if finding.score > flag.score:
            flag.score = finding.score
            flag.reason = finding.reason
            flag.observed = finding.observed
            flag.expected = finding.expected


@compact_entry
def run(scorer: Scorer) -> int:
    """Take the rows on offer."""
    offer = scorer.offer
    series = scorer.series
    for row in range(offer.n_done, min(offer.size, offer.n_done + _ROWS_PER_RUN)):
        if row + 2 * _ROWS_AHEAD < offer.size:
            prefetch(series.buckets, series.bucket(offer.indices[row + 2 * _ROWS_AHEAD]), 0)
            cell = max(signed(series.buckets[series.bucket(offer.indices[row + _ROWS_AHEAD])]) - 1, 0)
            prefetch(series.indices, cell, 0)
            prefetch(series.totals, cell, 0)
            prefetch(scorer.visits, cell, 0)
            prefetch(scorer.rates.bunching, cell, 0)
            prefetch(scorer.learner.rows.shares.table, cell, 0)
        status = scorer.take(offer.times[row, 0], offer.times[row, 1], offer.indices[row], offer.values[row])
        if status != DONE:
            return status
        if len(offer.scores):
            offer.scores[row] = scorer.finding.score
        elif len(offer.explanations):
            scorer.finding.write(offer.explanations[row])
        offer.n_done = row + 1
    return DONE if offer.n_done >= offer.size else PAUSED
