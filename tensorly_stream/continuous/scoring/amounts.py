"""The values of all cells: each has a track, and they share what one alone cannot know."""

import math

import numpy as np

from tensorly_stream._compiled.state import Floats, Ints, State, compiled, expanded
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring import track, values
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import (
    LIMIT,
    ROUNDING,
    SPREAD_MEMORY,
    TAIL_DOUBT,
    WIDEST_LIMIT,
)
from tensorly_stream.continuous.scoring.results import SCORE, VALUE, report
from tensorly_stream.continuous.scoring.tables import Series, Slots, Visits
from tensorly_stream.continuous.scoring.tails import to_score


class Amounts(State):
    """`every` is a track of every value, with a level and nothing more.

    `correlation` is that between the errors of two cells in one step.
    """

    calendar: Calendar
    memories: Floats
    every: Floats
    correlation: float
    n_correlations: float
    #: Set by `expect`: the cell's entry in each cycle, or -1.
    places: Ints

    def __init__(self, calendar: Calendar, memories: np.ndarray) -> None:
        self.calendar, self.memories, self.every = calendar, memories, np.zeros(values.WIDTH)
        self.every[track.NOISE] = 1.0
        self.places = np.zeros(len(calendar.cycles), np.int64)

    @compiled
    def expect(
        self, slots: Slots, row: np.ndarray, own: np.ndarray, moment: np.ndarray, is_learning: int
    ) -> float:
        """Predict a cell's value at a moment into its track `own`, and return how many rows ahead that is."""
        places, means = self.places, slots.means
        for cycle in range(len(places)):
            place = places[cycle] = slots.find(row[t.SERIAL], moment[m.SLOTS + cycle], is_learning)
            if cycle == self.calendar.day and (place < 0 or not means[place, track.WEIGHT]):
                twin = track.stand_in(means, place, slots.find(row[t.SERIAL], moment[m.TWIN], 0))
                if not is_learning:
                    places[cycle] = twin
                elif place >= 0 and twin != place:
                    track.teach_slot(means[place], means[twin, track.MEAN], means[twin, track.MEAN], 1.0, 1.0)
        rate = row[t.MASS] * moment[m.PER_MASS] * moment[m.RATE]
        ahead = max((moment[m.STEP] - own[values.LAST_STEP] - 1.0) * rate, 0.0) + 1.0
        if own[track.COUNT]:
            track.predict(own, means, places, ahead)
        else:
            own[track.NEAR], own[track.FAR], own[track.NOISE] = (
                self.every[track.LEVEL],
                self.every[track.LEVEL],
                1.0,
            )
        return ahead

    @compiled
    def take(
        self,
        slots: Slots,
        row: np.ndarray,
        own: np.ndarray,
        visit: np.ndarray,
        moment: np.ndarray,
        value: float,
        result: np.ndarray,
    ) -> None:
        """Score a value against its cell's track, and learn from it.

        A cell also borrows the longer history of the stream's values, as far as those vary as much as its own.
        """
        every, ahead = self.every, self.expect(slots, row, own, moment, 1)
        expected, spread = own[track.NEAR], values.spread(own, ahead)
        if not visit[t.COUNT]:
            visit[t.EXPECTED_VALUE] = expected
        # A return to the usual level, as when a fault ends, is not strange.
        usual = own[track.FAR] if own[track.COUNT] >= values.N_FIRST else every[track.LEVEL]
        error = min(abs(value - expected), abs(value - usual))
        deviation = values.floored(own, spread, value, expected)
        wide = values.floored(every, max(spread, every[values.SPREAD]), value, expected)
        report(result, 0.0, VALUE, 0, value, expected)
        for judge, scale, doubt in (own, deviation, 0.0), (every, wide, TAIL_DOUBT / every[track.COUNT]):
            if judge[track.COUNT] >= values.N_FIRST and error > scale * result[SCORE]:
                score = to_score(error / scale, values.tail(judge, every) + doubt)
                report(result, score, VALUE, 0, value, expected)
        own[values.LAST_STEP], is_started = moment[m.STEP], own[track.COUNT] >= values.N_FIRST
        bounded, learnt = values.observe(own, every, slots.means, self.places, value, spread)
        visit[t.ERRORS] += bounded - visit[t.EXPECTED_VALUE]
        if is_started:
            rate = max(row[t.MASS] * moment[m.PER_MASS] * moment[m.RATE], 1.0)
            track.learn(own, slots.means, self.places, learnt, self.memories[-1] * rate, 1.0)
            for cycle, place in enumerate(self.places):
                if place >= 0:
                    track.confirm(slots.means[place], learnt)
                    track.teach_slot(slots.means[place], learnt, value, self.memories[cycle] * rate, 1.0)
        every[track.NEAR] = every[track.FAR] = every[track.LEVEL]
        is_started = every[track.COUNT] >= values.N_FIRST
        learnt = values.observe(every, every, slots.means, self.places[:0], value, every[values.SPREAD])[1]
        if is_started:
            track.learn_level(every, learnt, self.memories[-1] * max(moment[m.RATE], 1.0), 1.0)

    @expanded
    def close(self, series: Series, visits: Visits, half: int) -> None:
        """Learn how the errors of one step go together, within a cell and between cells."""
        error, variance, deviations = 0.0, 0.0, 0.0
        for place in range(visits.sizes[half]):
            own, visit = (
                series.tracks[visits.owners[half, place]],
                visits.rows[half * visits.capacity + place],
            )
            if visit[t.POOL] >= t.N_POOLS or not own[values.SPREAD]:
                continue
            deviation = values.spread(own, 1.0) * math.sqrt(visit[t.COUNT])
            if visit[t.COUNT] > 1:
                own[values.N_INFLATIONS] = min(own[values.N_INFLATIONS] + 1.0, SPREAD_MEMORY)
                ratio = min(values.TO_NORMAL * abs(visit[t.ERRORS]) / deviation, visit[t.COUNT])
                own[values.INFLATION] += (ratio - 1.0 - own[values.INFLATION]) / own[values.N_INFLATIONS]
            deviation *= 1.0 + max(own[values.INFLATION], 0.0)
            error, variance, deviations = (
                error + visit[t.ERRORS],
                variance + deviation**2,
                deviations + deviation,
            )
        between = deviations * deviations - variance
        if between > ROUNDING * variance:
            # A storm that moves all cells at once says little about normal times.
            reach = LIMIT**2 * (variance + max(self.correlation, 0.0) * between)
            observed = (min(error * error, reach) - variance) / between
            self.n_correlations = min(self.n_correlations + 1.0, SPREAD_MEMORY)
            bounded = min(max(observed, -1.0), WIDEST_LIMIT**2)
            self.correlation += (bounded - self.correlation) / self.n_correlations
