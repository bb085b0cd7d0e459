"""The loop that scores each row and learns from it."""

import math

import numpy as np

from tensorly_stream._compiled.jit import entry, signed
from tensorly_stream._compiled.lanes import aligned_zeros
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
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring import track, values
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import (
    BURST_PARTS,
    MEMORY_STEPS,
    MEMORY_TURNS,
    POSITION_BINS,
    POSITION_MEMORY,
    SPREAD_MEMORY,
    WIDEST_LIMIT,
)
from tensorly_stream.continuous.scoring.shares import FIRST_TICKS, Shares, dispersion_at
from tensorly_stream.continuous.scoring.tables import ALL, Series, Slots
from tensorly_stream.continuous.scoring.tails import excess_score, to_score
from tensorly_stream.continuous.scoring.volume import Volume

REASONS = ("rate", "burst", "value")
RATE, BURST, VALUE = range(3)
#: Columns of a row's explanation. KIND is that of the series that stood out; see `Shares`.
SCORE, REASON, KIND, OBSERVED, EXPECTED, N_COLUMNS = range(6)
ADVANCE, REWIND = -1, -2
#: What `run` returns.
DONE, FULL, PAUSED = range(3)
#: The row of `Predictor.moments` for reading. The open step and the one before take turns in the other two.
READING = 2
# Rows between returns to Python, which can then be interrupted.
_CHUNK = 1 << 16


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

    `step` is the open step if series are open, and else the first that has not been learnt from. `start_lap` and
    `start_phase` are the time of the first row. `positions` is a histogram of where in their steps rows fall: the
    rows in each bin, and the sum of their positions. `all_values` is a track of every value, and `correlation` is
    that between the errors of two cells' values in one step.
    """

    calendar: Calendar
    volume: Volume
    shares: Shares
    series: Series
    slots: Slots
    rows: Rows
    moments: Matrix
    at: int
    n_moments: int
    n_serials: int
    step: int
    start_lap: int
    start_phase: int
    positions: Matrix
    n_positions: float
    has_values: int
    all_values: Floats
    correlation: float
    n_correlations: float
    #: Steps that each cycle's slots remember, and then the level.
    memories: Floats
    #: Scratch: the explanation of the latest row, a series' indices, and the slots of a cell's values.
    result: Floats
    indices: Ids
    places: Ints

    def __init__(self, calendar: Calendar, n_modes: int, has_values: bool) -> None:
        memory = max(MEMORY_TURNS * calendar.cycles.max(initial=0.0), MEMORY_STEPS)
        self.calendar, self.shares = calendar, Shares(calendar, n_modes, memory)
        self.memories = np.append(-calendar.cycles / calendar.n_slots / self.shares.slot_fades, memory)
        self.volume, self.moments = Volume(calendar, self.memories), aligned_zeros((3, m.WIDTH))
        self.positions, self.all_values = np.zeros((POSITION_BINS, 2)), np.zeros(values.WIDTH)
        self.has_values, self.result = has_values, np.zeros(N_COLUMNS)
        self.indices, self.places = np.zeros(n_modes, np.uint32), np.zeros(len(calendar.cycles), np.int64)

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
    def begin(self, step: int) -> None:
        self.at, self.n_moments = 1 - self.at, self.n_moments + 1
        self.prepare(step, self.at)

    @compiled
    def learn_volume(self, count: float, weight: float) -> bool:
        """Learn the stream's rows in the step of the latest moment. Returns False in an outage."""
        near, total = self.moments[self.at, m.NEAR], self.series.rows[0]
        excess = self.shares.scatter(total, t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
        reach = self.shares.limits[-1] * math.sqrt(near * max(dispersion_at(excess, near), 1.0))
        return self.volume.learn(count, reach if self.shares.tick >= FIRST_TICKS else near, weight)

    @expanded
    def learn_correlation(self) -> None:
        series, error, variance, deviations = self.series, 0.0, 0.0, 0.0
        for cell in series.opened[: series.n_opened]:
            own = series.tracks[cell]
            deviation = values.spread(own, 1.0) * math.sqrt(series.rows[cell, t.COUNT])
            if series.rows[cell, t.COUNT] > 1 and deviation > 0:
                own[values.N_INFLATIONS] = min(own[values.N_INFLATIONS] + 1.0, SPREAD_MEMORY)
                ratio = min(
                    values.TO_NORMAL * abs(own[values.ERRORS]) / deviation, series.rows[cell, t.COUNT]
                )
                own[values.INFLATION] += (ratio - 1.0 - own[values.INFLATION]) / own[values.N_INFLATIONS]
            deviation *= 1.0 + max(own[values.INFLATION], 0.0)
            error, variance, deviations = (
                error + own[values.ERRORS],
                variance + deviation**2,
                deviations + deviation,
            )
        if deviations * deviations > 1.01 * variance > 0:
            observed = (min(error * error, (WIDEST_LIMIT * deviations) ** 2) - variance) / (
                deviations**2 - variance
            )
            self.n_correlations = min(self.n_correlations + 1.0, SPREAD_MEMORY)
            self.correlation += (observed - self.correlation) / self.n_correlations

    @compiled
    def advance(self, step: int, is_arriving: int) -> None:
        """Learn from the steps before this one. A long silence is sampled, ever more sparsely.

        Unless a row `is_arriving`, the last stretch waits until it is complete, so that no result depends on
        when this was called.
        """
        series, shares, volume = self.series, self.shares, self.volume
        if series.n_opened:
            self.calendar.visit(self.step)
            if shares.tick == FIRST_TICKS - 1:
                volume.track[track.COUNT] = 0.0
            volume.expect(self.moments[self.at])
            self.learn_volume(series.rows[0, t.LEARNT], 1.0)
            shares.close(series, self.slots, self.moments, self.at)
            if self.has_values:
                self.learn_correlation()
            series.n_opened, self.step = 0, self.step + 1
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
            self.begin(self.step)
            if self.learn_volume(0.0, float(stride)):
                shares.squares += stride * self.moments[self.at, m.NEAR] ** 2
            self.step += 1

    @compiled
    def find(self, indices: np.ndarray) -> int:
        """Return the position of a series, after adding it if it is new."""
        series = self.series
        at = series.probe(indices)
        if not series.heads[at]:
            position = series.size
            series.heads[at] = series.size = position + 1
            for mode in range(series.n_modes):
                series.ids[position, mode] = indices[mode]
                series.ids[position, series.n_modes + mode] = position
            self.n_serials += 1
            row = series.rows[position]
            row[t.SERIAL], row[t.TICK] = self.n_serials, self.shares.tick
            row[t.EXPOSURE] = row[t.STREAM_RECENT] = self.shares.recent
        return signed(series.heads[at]) - 1

    @expanded
    def find_cell(self, indices: np.ndarray) -> int:
        series, size = self.series, self.series.size
        cell = self.find(indices)
        if series.size > size and series.n_modes > 1:
            for mode in range(series.n_modes):
                for other in range(series.n_modes):
                    self.indices[other] = indices[other] if other == mode else ALL
                series.ids[cell, series.n_modes + mode] = self.find(self.indices)
        return cell

    @expanded
    def member(self, cell: int, kind: int) -> int:
        """Return the position of a cell, of one of its labels' totals, or of the stream's."""
        n_modes = self.series.n_modes
        return (
            cell if not kind else signed(self.series.ids[cell, n_modes + kind - 1]) if kind <= n_modes else 0
        )

    @compiled
    def open(self, position: int, kind: int) -> None:
        series = self.series
        row = series.rows[position]
        for column in range(t.EXPECTED, t.OPENED_BEFORE):
            row[column + t.BEFORE] = row[column]
        row[t.OPENED_BEFORE], row[t.OPENED] = row[t.OPENED], self.n_moments
        row[t.COUNT] = row[t.SEEN] = row[t.LEARNT] = row[t.BURST] = row[t.PEAK] = row[t.LAST] = 0.0
        row[t.FIRST], row[t.LATE_SEEN] = 1.0, 0.0
        series.opened[series.n_opened] = position
        series.n_opened += 1
        self.shares.expect(series, self.slots, position, kind, row, self.moments, self.at, 1)

    @expanded
    def report(self, score: float, reason: int, kind: int, observed: float, expected: float) -> None:
        if score > self.result[SCORE]:
            result = self.result
            result[SCORE], result[REASON], result[KIND] = score, reason, kind
            result[OBSERVED], result[EXPECTED] = observed, expected

    @expanded
    def count(self, row: np.ndarray, kind: int, step: int, position: float) -> None:
        """Count a row in a series, and score the series' rate and burst."""
        tail, seen = self.shares.tails[kind], 1.0
        row[t.COUNT] += 1.0
        if step < self.step:
            row[t.LATE_SEEN] = seen = row[t.LATE_SEEN] + 1.0 if row[t.LATE_STEP] == step else 1.0
            row[t.LATE_STEP] = step
        else:
            row[t.SEEN] = seen = row[t.SEEN] + 1.0
            row[t.FIRST], row[t.LAST] = min(row[t.FIRST], position), max(row[t.LAST], position)
            part = self.n_moments * BURST_PARTS + np.floor(position * BURST_PARTS)
            if part > row[t.PART]:
                row[t.IN_PART_BEFORE] = row[t.IN_PART] if part == row[t.PART] + 1 else 0.0
                row[t.PART], row[t.IN_PART] = part, 0.0
            row[t.IN_PART] += part == row[t.PART]
            burst = row[t.IN_PART] + row[t.IN_PART_BEFORE]
            row[t.BURST] = max(row[t.BURST], burst)
            if burst > row[t.BURST_USUAL] and burst > 1:
                score = excess_score(
                    burst, row[t.BURST_USUAL], row[t.BURST_DISPERSION], tail, self.result[SCORE]
                )
                self.report(score, BURST, kind, burst, row[t.BURST_USUAL])
        if seen > row[t.USUAL]:
            score = excess_score(seen, row[t.USUAL], row[t.DISPERSION], tail, self.result[SCORE])
            self.report(score, RATE, kind, seen, row[t.EXPECTED])

    @compiled
    def expect_value(self, row: np.ndarray, own: np.ndarray, at: int, is_learning: int) -> float:
        """Predict a cell's value at a moment into its track `own`, and return how many rows ahead that is."""
        moment, slots, places = self.moments[at], self.slots, self.places
        for cycle in range(len(places)):
            place = places[cycle] = slots.find(row[t.SERIAL], moment[m.SLOTS + cycle], 0)
            if cycle == self.calendar.day and (place < 0 or not slots.means[place, track.WEIGHT]):
                twin = track.stand_in(slots.means, place, slots.find(row[t.SERIAL], moment[m.TWIN], 0))
                if not is_learning:
                    places[cycle] = twin
                elif place >= 0 and twin != place:
                    mean = slots.means[twin, track.MEAN]
                    track.teach_slot(slots.means[place], mean, mean, 1.0, 1.0)
        rate = row[t.MASS] / max(self.shares.n_ticks, 1.0)
        ahead = max((moment[m.STEP] - own[values.LAST_STEP] - 1.0) * rate, 0.0) + 1.0
        track.predict(own, slots.means, places, ahead)
        if not own[track.COUNT]:
            own[track.NEAR] = self.all_values[track.LEVEL]
        return ahead

    @compiled
    def weigh(self, cell: int, value: float) -> None:
        """Score a value against its cell's track, and learn from it.

        A cell with few values also borrows the stream's, as far as those vary at least as much as its own.
        """
        row, own, every = self.series.rows[cell], self.series.tracks[cell], self.all_values
        ahead, nowhere = self.expect_value(row, own, self.at, 1), self.places[:0]
        expected, usual = own[track.NEAR], track.predict(every, self.slots.means, nowhere, 1.0)
        if not row[t.COUNT]:
            own[values.EXPECTED_BEFORE], own[values.EXPECTED] = own[values.EXPECTED], expected
            own[values.ERRORS] = 0.0
        spread, wide = values.spread(own, ahead), max(every[values.SPREAD], every[values.FAR_SPREAD])
        deviation = values.or_flat(spread, value, expected)
        # A return to the usual level, as when a fault ends, is not strange.
        error = min(abs(value - expected), abs(value - own[track.FAR]) if own[track.COUNT] else math.inf)
        if own[track.COUNT] >= values.N_FIRST and error > deviation * self.result[SCORE]:
            self.report(to_score(error / deviation, values.tail(own, every)), VALUE, 0, value, expected)
        wide = values.or_flat(max(spread, wide), value, expected)
        if every[track.COUNT] >= values.N_FIRST and error > wide * self.result[SCORE]:
            self.report(to_score(error / wide, values.tail(every, every)), VALUE, 0, value, expected)
        rate = max(row[t.MASS] / max(self.shares.n_ticks, 1.0), 1.0)
        bounded = values.observe(
            own, every, self.slots.means, self.places, self.memories, value, deviation, rate
        )
        own[values.ERRORS] += bounded - own[values.EXPECTED]
        own[values.LAST_STEP] = self.step
        deviation = values.or_flat(values.spread(every, 1.0), value, usual)
        rate = max(self.moments[self.at, m.RATE], 1.0)
        values.observe(every, every, self.slots.means, nowhere, self.memories, value, deviation, rate)

    @expanded
    def take(self, lap: int, phase: int, indices: np.ndarray, value: float) -> None:
        """Score one row into `result`, and learn from it."""
        calendar, series, result = self.calendar, self.series, self.result
        calendar.locate(lap, phase)
        step, position = calendar.step, calendar.position
        if not self.n_moments:
            self.step, self.start_lap, self.start_phase = step, lap, phase
        if step > self.step or not series.n_opened:
            self.advance(max(step, self.step), 1)
            self.begin(self.step)
        cell, last = self.find_cell(indices), series.n_modes + 1
        stride = 1 + (last == 2)  # With one mode, a cell is its own label.
        is_learnt = True
        for kind in range(0, last + 1, stride):
            member = self.member(cell, kind)
            if series.rows[member, t.OPENED] != self.n_moments:
                self.open(member, kind)
            is_learnt &= series.rows[member, t.LEARNT] + 1.0 <= self.shares.quota(series.rows[member])
        row = series.rows[cell]
        result[SCORE], result[REASON], result[KIND] = 0.0, RATE, 0
        result[OBSERVED], result[EXPECTED] = row[t.SEEN] + 1.0, row[t.EXPECTED]
        if self.has_values:
            self.weigh(cell, value)
        # Rows past the bound of a cell or a label are explained, so they do not count against wider totals.
        explained = last
        for kind in range(0, last + 1, stride):
            own = series.rows[self.member(cell, kind)]
            own[t.LEARNT] += is_learnt
            if kind <= explained:
                self.count(own, kind, step, position)
                if own[t.COUNT] > own[t.BOUND] and kind < last:
                    explained = last - 1 if kind else 0
        if is_learnt and step == self.step:
            self.place(position)
        if not self.shares.tick or (lap - 1, phase) < (self.start_lap, self.start_phase):
            result[SCORE] = math.nan
        elif step == self.step:
            for own in row, series.rows[self.member(cell, signed(result[KIND]))]:
                if result[SCORE] >= own[t.PEAK]:
                    own[t.PEAK], own[t.PEAK_REASON], own[t.PEAK_POSITION] = (
                        result[SCORE],
                        result[REASON],
                        position,
                    )

    @expanded
    def place(self, position: float) -> None:
        """Add a row to the histogram of positions."""
        at = min(signed(position * POSITION_BINS), POSITION_BINS - 1)
        self.positions[at, 0] += 1.0
        self.positions[at, 1] += position
        self.n_positions += 1.0
        if self.n_positions > POSITION_MEMORY:
            self.n_positions = 0.5 * self.n_positions
            for at in range(POSITION_BINS):
                self.positions[at, 0] *= 0.5
                self.positions[at, 1] *= 0.5


@entry
def run(predictor: Predictor) -> int:
    """Take the waiting rows. With a `size` of `ADVANCE` or `REWIND`, go to the first time instead."""
    rows, series, slots = predictor.rows, predictor.series, predictor.slots
    if rows.size < 0:
        predictor.calendar.locate(rows.times[0, 0], rows.times[0, 1])
        step = predictor.calendar.step
        if predictor.n_moments and (step > predictor.step or rows.size == REWIND):
            predictor.advance(step, 0)
            predictor.step = min(predictor.step, step)
        return DONE
    n_series = series.n_modes + 1
    for row in range(rows.n_done, min(rows.size, rows.n_done + _CHUNK)):
        if (
            series.size + n_series > series.limit
            or slots.size + n_series * len(predictor.places) > slots.limit
        ):
            return FULL
        predictor.take(rows.times[row, 0], rows.times[row, 1], rows.indices[row], rows.values[row])
        for column in range(rows.results.shape[1]):
            rows.results[row, column] = predictor.result[column]
        rows.n_done = row + 1
    return DONE if rows.n_done >= rows.size else PAUSED
