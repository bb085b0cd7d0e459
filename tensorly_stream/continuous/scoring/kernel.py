"""The loop that scores each row and learns from it."""

import math

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import entry, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros
from tensorly_stream._compiled.state import (
    Floats,
    IdMatrix,
    Ids,
    IntMatrix,
    Ints,
    Matrix,
    State,
    compiled,
    expanded,
)
from tensorly_stream.continuous.scoring import delays, track
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.amounts import Amounts
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import (
    BURST_PARTS,
    BURST_SPAN,
    MEMORY_TURNS,
    POSITION_BINS,
    POSITION_MEMORY,
)
from tensorly_stream.continuous.scoring.pools import dispersion_at, scatter
from tensorly_stream.continuous.scoring.results import (
    BURST,
    EXPECTED,
    KIND,
    N_COLUMNS,
    OBSERVED,
    RATE,
    REASON,
    SCORE,
    report,
)
from tensorly_stream.continuous.scoring.shares import FIRST_TICKS, Shares
from tensorly_stream.continuous.scoring.tables import ALL, Series, Slots, Visits
from tensorly_stream.continuous.scoring.tails import excess_score
from tensorly_stream.continuous.scoring.volume import Volume

#: In place of `Rows.size`: go forward or back to the first time.
ADVANCE, REWIND = -1, -2
#: What `run` returns.
DONE, FULL, PAUSED = range(3)
#: The row of `Predictor.moments` for reading. The open step and the one before take turns in the other two.
READING = 2
# Rows between returns to Python, which can then be interrupted.
_CHUNK = 1 << 16
# Memory is fetched in three stages, this many rows apart, once there are this many series and slots.
_STAGE, _LARGE = 3, 8192


class Rows(State):
    """Rows to take, from `n_done` up to `size`. `results` has a row for each, of one column or all, or none."""

    times: IntMatrix
    indices: IdMatrix
    values: Floats
    results: Matrix
    n_done: int
    size: int


class Predictor(State):
    """The whole state of the predictive model.

    `step` is the open step if one `is_open`, and else the first that has not been learnt from. `start_lap` and
    `start_phase` are the time of the first row. `positions` is a histogram of where in their steps rows fall: the
    rows in each bin, and the sum of their positions.
    """

    calendar: Calendar
    volume: Volume
    shares: Shares
    amounts: Amounts
    series: Series
    visits: Visits
    slots: Slots
    rows: Rows
    has_values: int
    #: Whether cells are means, so that the number of rows says nothing.
    averages: int
    moments: Matrix
    #: The row of `moments`, and the half of `visits`, of the latest moment.
    at: int
    n_moments: int
    n_serials: int
    #: Whether any series has `delays`.
    has_delays: int
    step: int
    is_open: int
    start_lap: int
    start_phase: int
    positions: Matrix
    n_positions: float
    #: For the latest row: its score and explanation, a label's indices, and its visit of each kind.
    result: Floats
    indices: Ids
    members: Ints

    def __init__(self, calendar: Calendar, n_modes: int, has_values: bool, averages: bool) -> None:
        self.calendar, self.shares, self.has_values = calendar, Shares(calendar, n_modes), has_values
        self.averages = averages
        # The steps that each cycle's slots remember, and then the level.
        memories = np.append(-calendar.cycles / calendar.n_slots / self.shares.slot_fades, self.shares.memory)
        self.volume, self.amounts = Volume(calendar, memories), Amounts(calendar, memories)
        self.moments, self.positions = aligned_zeros((3, m.WIDTH)), np.zeros((POSITION_BINS, 2))
        self.result, self.indices = np.zeros(N_COLUMNS), np.zeros(n_modes, np.uint32)
        self.members = np.zeros(n_modes + 2, np.int64)

    @compiled
    def prepare(self, step: int, at: int) -> None:
        """Make the moment of a step."""
        moment = self.moments[at]
        moment[m.NUMBER], moment[m.STEP] = self.n_moments, step
        moment[m.AHEAD] = max(step - self.step, 0) + 1.0
        self.calendar.visit(step)
        self.volume.expect(moment)
        self.shares.prepare(moment)

    @expanded
    def begin(self) -> None:
        self.at, self.n_moments = 1 - self.at, self.n_moments + 1
        self.visits.sizes[self.at] = 0
        self.prepare(self.step, self.at)

    @compiled
    def learn_volume(self, count: float, weight: float) -> None:
        """Learn the stream's rows in the step of the latest moment."""
        shares, near = self.shares, self.moments[self.at, m.NEAR]
        excess = scatter(self.series.rows[0], shares.pools[-t.N_POOLS], t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
        reach = shares.limits[-1] * math.sqrt(near * dispersion_at(excess, near))
        self.volume.learn(count, reach if shares.tick >= FIRST_TICKS else near, weight)

    @compiled
    def advance(self, step: int, is_arriving: int) -> None:
        """Learn from the steps before this one. A long silence is sampled, ever more sparsely.

        Unless a row `is_arriving`, the last stretch waits until it is complete, so that no result depends on
        when this was called.
        """
        series, shares, volume, visits = self.series, self.shares, self.volume, self.visits
        if self.is_open:
            total = visits.rows[max(visits.find(series, 0, self.at), 0), t.LEARNT]
            self.calendar.visit(self.step)
            if shares.tick == FIRST_TICKS - 1:
                volume.track[track.COUNT] = 0.0
            volume.expect(self.moments[self.at])
            self.learn_volume(total, 1.0)
            shares.close(series, self.slots, visits, self.moments, self.at, total)
            if self.has_values:
                self.amounts.close(series, visits, self.at)
            self.is_open, self.step = 0, self.step + 1
        if shares.tick < FIRST_TICKS and is_arriving:
            self.step = step
        while self.step < step and shares.tick >= FIRST_TICKS:
            in_full = min(shares.memory / MEMORY_TURNS, shares.mass)
            stride = signed(min(max(0.25 * (volume.silence - in_full), 1.0), 2.0**60))
            if stride > step - self.step:
                if not is_arriving:
                    return
                stride = step - self.step
            self.step += stride - 1
            self.begin()
            self.learn_volume(0.0, float(stride))
            self.step += 1

    @compiled
    def add(self, indices: np.ndarray) -> int:
        """Return the position of a series, after adding it if it is new."""
        series = self.series
        at = series.probe(indices)
        if not series.heads[at]:
            position = series.size
            series.heads[at] = series.size = position + 1
            for mode in range(series.n_modes):
                series.ids[position, mode] = indices[mode]
                series.ids[position, series.n_modes + mode] = position
            self.n_serials += 1 + t.LATE_SERIAL
            row = series.rows[position]
            row[t.SERIAL], row[t.TICK] = self.n_serials, self.shares.tick
            row[t.EXPOSURE] = row[t.STREAM_RECENT] = self.shares.recent
            row[t.BIRTH], row[t.BEFORE] = self.moments[self.at, m.WALL], -self.shares.mass
        return signed(series.heads[at]) - 1

    @expanded
    def find_cell(self, indices: np.ndarray) -> int:
        series = self.series
        cell = signed(series.heads[np.uint64(series.probe(indices))]) - 1
        if cell < 0:
            cell = self.add(indices)
            for mode in range(series.n_modes):
                for other in range(series.n_modes):
                    self.indices[other] = indices[other] if other == mode else ALL
                series.ids[cell, series.n_modes + mode] = self.add(self.indices)
        return cell

    @compiled
    def open(self, position: int, kind: int) -> int:
        """Begin a series' visit, and return its row."""
        series, visits = self.series, self.visits
        found, before = visits.add(series, position, self.at), visits.find(series, position, 1 - self.at)
        visit = visits.rows[found]
        for column in range(t.N_TALLIES):
            visit[column] = 0.0
        visit[t.FIRST] = 1.0
        if before >= 0:  # A burst may straddle two steps.
            visit[t.PART], visit[t.IN_PART] = (
                visits.rows[before, t.PART] - BURST_PARTS,
                visits.rows[before, t.IN_PART],
            )
        row = series.rows[position]
        self.shares.expect(series, self.slots, position, kind, row, visit, self.moments, self.at, 1)
        return found

    @expanded
    def count(self, visit: np.ndarray, kind: int, step: int, position: float, part: float) -> None:
        """Count a row in a visit, and score its series' rate and burst."""
        tail, result = visit[t.TAIL], self.result
        visit[t.COUNT] += 1.0
        if step < self.step:
            visit[t.LATE_SEEN] = seen = visit[t.LATE_SEEN] + 1.0 if visit[t.LATE_STEP] == step else 1.0
            visit[t.LATE_STEP] = step
        else:
            visit[t.SEEN] = seen = visit[t.SEEN] + 1.0
            gap = max(position - visit[t.LAST], 0.0) if seen > 1 else 0.0
            visit[t.FIRST], visit[t.LAST] = min(visit[t.FIRST], position), max(visit[t.LAST], position)
            if part > visit[t.PART]:
                visit[t.IN_PART_BEFORE] = visit[t.IN_PART] if part == visit[t.PART] + 1 else 0.0
                visit[t.PART], visit[t.IN_PART] = part, 0.0
            visit[t.IN_PART] += part == visit[t.PART]
            burst, usual = visit[t.IN_PART] + visit[t.IN_PART_BEFORE], visit[t.BURST_USUAL]
            visit[t.BURST] = max(visit[t.BURST], burst)
            if burst > usual + 1.0 and not self.averages:
                # A row that comes a while after a burst is less a part of it.
                own = burst * (1.0 - gap * (1.0 / BURST_SPAN))
                score = excess_score(own, usual, visit[t.BURST_DISPERSION], BURST_SPAN, tail, result[SCORE])
                report(result, score, BURST, kind, burst, usual)
        if seen > visit[t.USUAL] and not self.averages:
            score = excess_score(seen, visit[t.USUAL], visit[t.DISPERSION], 1.0, tail, result[SCORE])
            report(result, score, RATE, kind, seen, visit[t.EXPECTED])

    @expanded
    def take(self, lap: int, phase: int, indices: np.ndarray, value: float) -> None:
        """Score one row into `result`, and learn from it."""
        calendar, series, visits, result, members = (
            self.calendar,
            self.series,
            self.visits,
            self.result,
            self.members,
        )
        calendar.locate(lap, phase)
        step, position = calendar.step, calendar.position
        if step > self.step or not self.is_open:
            if not self.n_moments:
                self.step, self.start_lap, self.start_phase = step, lap, phase
            self.advance(max(step, self.step), 1)
            self.begin()
            self.is_open = 1
        cell, last, is_learnt = self.find_cell(indices), series.n_modes + 1, True
        stride = 2 if last == 2 else 1  # With one mode, a cell is its own label.
        kind = 0
        while kind <= last:
            member = series.member(cell, kind)
            found = visits.find(series, member, self.at)
            members[np.uint64(kind)] = found = found if found >= 0 else self.open(member, kind)
            is_learnt &= (
                visits.rows[np.uint64(found), t.LEARNT] + 1.0 <= visits.rows[np.uint64(found), t.QUOTA]
            )
            kind += stride
        own = visits.rows[np.uint64(members[0])]
        result[SCORE], result[REASON], result[KIND] = 0.0, RATE, 0
        result[OBSERVED], result[EXPECTED] = own[t.SEEN] + 1.0, own[t.EXPECTED]
        if self.has_values:
            if step < self.step:  # A late value is judged by the season of its own time.
                self.prepare(step, READING)
            moment, result[SCORE] = self.moments[READING if step < self.step else self.at], -self.averages
            self.amounts.take(self.slots, series.rows[cell], series.tracks[cell], own, moment, value, result)
        # Rows past the bound of a cell or a label are explained, so they do not count against wider totals.
        kind, explained, part = 0, last, np.floor(position * BURST_PARTS)
        while kind <= last:
            visit = visits.rows[np.uint64(members[np.uint64(kind)])]
            visit[t.LEARNT] += is_learnt
            if kind <= explained:
                self.count(visit, kind, step, position, part)
                if visit[t.COUNT] > visit[t.BOUND]:
                    explained = last - 1 if kind else 0
            kind += stride
        if is_learnt and step == self.step:
            self.place(position)
        elif is_learnt:
            self.has_delays = 1
            for kind in range(0, last + 1, stride):
                member, shares = series.member(cell, kind), self.shares
                delays.learn(series.delays[member], float(self.step - step), shares.tick + 1.0, shares.memory)
                if member and len(calendar.slots):
                    self.slots.find(
                        series.rows[member, t.SERIAL] + t.LATE_SERIAL, self.moments[self.at, m.SLOTS], 1
                    )
        if not self.shares.tick or (lap - 1, phase) < (self.start_lap, self.start_phase):
            result[SCORE] = math.nan
        elif step == self.step:
            for visit in own, visits.rows[members[signed(result[KIND])]]:
                if result[SCORE] >= visit[t.PEAK]:
                    visit[t.PEAK], visit[t.PEAK_REASON] = result[SCORE], result[REASON]
                    visit[t.PEAK_KIND], visit[t.PEAK_POSITION] = result[KIND], position

    @expanded
    def place(self, position: float) -> None:
        """Add a row to the histogram of positions."""
        positions, at = self.positions, np.uint64(min(signed(position * POSITION_BINS), POSITION_BINS - 1))
        positions[at, 0] += 1.0
        positions[at, 1] += position
        self.n_positions += 1.0
        if self.n_positions > POSITION_MEMORY:
            self.n_positions = 0.5 * self.n_positions
            for each in range(POSITION_BINS):
                positions[each, 0], positions[each, 1] = 0.5 * positions[each, 0], 0.5 * positions[each, 1]

    @expanded
    def fetch_ahead(self, indices: np.ndarray, row: int) -> None:
        """Start fetching what later rows will probably need: a bucket, then a cell, then its visit or slots."""
        series, moment = self.series, self.moments[self.at]
        prefetch(series.head_rows, series.bucket(indices[row + 3 * _STAGE]), 0)
        cell = max(signed(series.heads[series.bucket(indices[row + 2 * _STAGE])]) - 1, 0)
        prefetch(series.ids, cell, 0)
        for column in range(0, t.WIDTH, LANES):
            prefetch(series.rows, cell, column)
        for column in range(0, series.tracks.shape[1], LANES):
            prefetch(series.tracks, cell, column)
        cell = max(signed(series.heads[series.bucket(indices[row + _STAGE])]) - 1, 0)
        visit = self.visits.find(series, cell, self.at)
        for column in range(0, t.VISIT_WIDTH if visit >= 0 else 0, LANES):
            prefetch(self.visits.rows, visit, column)
        for kind in range(series.n_modes + 1 if visit < 0 and len(self.calendar.slots) else 0):
            serial = series.rows[series.member(cell, kind), t.SERIAL]
            for cycle in range(len(self.calendar.slots)):
                self.slots.fetch(serial, moment[m.SLOTS + cycle])


@entry
def run(predictor: Predictor) -> int:
    """Take the waiting rows, or go to a time."""
    rows, series, slots, visits = predictor.rows, predictor.series, predictor.slots, predictor.visits
    if rows.size < 0:
        predictor.calendar.locate(rows.times[0, 0], rows.times[0, 1])
        step = predictor.calendar.step
        if predictor.n_moments and (step > predictor.step or rows.size == REWIND):
            predictor.advance(step, 0)
            predictor.step = min(predictor.step, step)
        return DONE
    n_series, n_cycles = series.n_modes + 1, len(predictor.calendar.slots)
    for row in range(rows.n_done, min(rows.size, rows.n_done + _CHUNK)):
        if (
            series.size + n_series > series.limit
            or slots.size + (n_series + 1) * (n_cycles + 1) > slots.limit
            or visits.sizes[predictor.at] + n_series >= visits.capacity
        ):
            return FULL
        if row + 3 * _STAGE < rows.size and series.size + slots.size > _LARGE:
            predictor.fetch_ahead(rows.indices, row)
        predictor.take(rows.times[row, 0], rows.times[row, 1], rows.indices[row], rows.values[row])
        for column in range(rows.results.shape[1]):
            rows.results[row, column] = predictor.result[column]
        rows.n_done = row + 1
    return DONE if rows.n_done >= rows.size else PAUSED
