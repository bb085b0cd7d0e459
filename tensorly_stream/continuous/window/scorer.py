"""How strange an arrival, or a cell of the latest period, is.

A cell is compared with its own earlier periods and with the model's value for them. Values are measured in
typical rows, so that a sum behaves like a Poisson count, and a difference becomes standard deviations through
the Poisson deviance. That makes busy and quiet cells comparable.
"""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._compiled.state import Floats, Matrix, State, compiled, expanded
from tensorly_stream._numerics.randomness import MULTIPLIER
from tensorly_stream.continuous.window.cells import COUNT

# The most earlier periods that count as a cell's history, and how many periods' worth the model adds to them.
_MEMORY, _PRIOR = 16, 2.0
# Rows a period that even a cell never seen before is expected to have.
_FLOOR = 0.1
# A cell's pace fades over this share of a period. Rows bunch within a period, as trips do in the rush hour.
_FADE, _BUNCHING = 0.1, 1.25
# Until a busy cell's history shows otherwise, it is taken to vary by this share from period to period.
_WOBBLE = 0.1
# Even among equal values, one that is larger by this share is only one standard deviation out.
_LEAST_SPREAD = 0.1
# No value counts as more than this many times the usual size. The first few rows of a window bound each other.
_BOUND, _FIRST_ROWS = 4.0, 8
# The fewest earlier periods that make a series, and the least share by which one is taken to vary.
_SHORTEST_SERIES, _LEAST_SCATTER = 3, 0.01


@inlined
def _deviations(observed: float, expected: float) -> float:
    """Return the signed root of the Poisson deviance, for ``expected > 0``, continued below zero."""
    if observed <= 0:
        return observed / math.sqrt(expected + 1.0) - math.sqrt(2.0 * expected)
    deviance = 2.0 * (observed * math.log(observed / expected) - observed + expected)
    return math.copysign(math.sqrt(max(deviance, 0.0)), observed - expected)


@inlined
def _either_way(observed: float, expected: float, variance: float) -> float:
    """Return signed deviations for a count with `variance` times a Poisson count's."""
    deviations = _deviations(observed, expected) / math.sqrt(variance)
    if not (0 <= observed < expected and variance > 1.01):
        return deviations
    # A count that varies a lot still seldom stops, which the negative binomial deviance knows.
    shape = expected / (variance - 1.0)
    deviance = (observed + shape) * math.log((expected + shape) / (observed + shape))
    if observed:
        deviance += observed * math.log(observed / expected)
    return -math.sqrt(2.0 * max(deviance, 0.0))


@inlined
def _in_units(expected: float, unit: float) -> float:
    return max(expected / unit, 0.0) + _FLOOR


class Scorer(State):
    """Keeps the running statistics that scores need, whether or not anybody asks for scores.

    `size` and `square` are the recent means of ``abs(value)`` and of its square. ``(start_lap, start_phase)`` is
    when the window last began to fill. `history` and `counts` hold one cell's sums and rows by earlier period.
    """

    size: float
    square: float
    start_lap: int
    start_phase: int
    period: float
    is_numeric: int
    history: Floats
    counts: Floats
    usual: Matrix

    def __init__(self, period: float, is_numeric: bool, width: int) -> None:
        self.period, self.is_numeric = period, is_numeric
        self.history, self.counts, self.usual = (
            np.zeros(_MEMORY),
            np.zeros(_MEMORY),
            aligned_zeros((1, width)),
        )

    @expanded
    def n_earlier(self, window: Any) -> int:
        """Return how many periods before the latest count as history, or -1 if there is no basis for scores."""
        elapsed = window.lap - self.start_lap - (window.phase < self.start_phase)
        return min(elapsed - 1, window.n_periods - 1, _MEMORY) if self.square > 0 else -1

    @expanded
    def observe(self, window: Any, value: float) -> None:
        """Take note of an arrival's value, after it has been scored."""
        size, n_rows = abs(value), window.schedule.n_rows()
        if n_rows == 0:
            self.start_lap, self.start_phase = window.lap, window.phase
        if n_rows == 0 or self.square == 0:
            self.size, self.square = size, size * size
        elif size:
            # Bounded, so that one wild value does not dull the scores of a whole window.
            size, rate = min(size, _BOUND * math.sqrt(self.square)), 1.0 / (n_rows + 1)
            if n_rows < _FIRST_ROWS:
                self.size, self.square = min(self.size, _BOUND * size), min(self.square, (_BOUND * size) ** 2)
            self.size += rate * (size - self.size)
            self.square += rate * (size * size - self.square)

    @expanded
    def quicken(self, window: Any, cell: int, value: float) -> float:
        """Add an arrival to the pace of its cell in the latest period, a sum that fades, and return that."""
        paces, position = window.cells.paces, np.uint64(cell)
        now = (np.int64(window.phase).view(np.float64) if self.is_numeric else window.phase) / self.period
        if paces[position, 0]:
            waited = now - paces[position, 1]
            value += paces[position, 0] * math.exp(-(waited + (waited < 0)) / _FADE)
        paces[position, 0], paces[position, 1] = value, now
        return value

    @expanded
    def typical(self, n_periods: int) -> float:
        """Return the size of a usual row of the cell: the stream's, unless the cell's own are larger."""
        mass, n_rows = 0.0, 0.0
        for k in range(n_periods):
            mass += abs(self.history[k])
            n_rows += self.counts[k]
        return max(self.size, (mass + self.size) / (n_rows + 1))

    @expanded
    def spread(self) -> float:
        """Return the variance of a sum of rows, relative to that of rows that are all typical."""
        return max(self.square / self.size / self.size, 1.0)

    @compiled
    def baseline(self, n_periods: int, modelled: float, unit: float) -> tuple[float, float]:
        """Return what to expect of a cell, given its `history`, and its variance over a Poisson count's."""
        total, square, product, per_unit = 0.0, 0.0, 1.0, 1.0 / unit
        for k in range(n_periods):
            count = self.history[k] * per_unit
            total += count
            square += count * count
            product *= 1.0 + abs(count)
        expected = (total + _PRIOR * modelled * per_unit) / (n_periods + _PRIOR)
        scatter = max(square - total * total / max(n_periods, 1), 0.0) / (abs(expected) + _FLOOR)
        # A burst in a few of those periods must not pass for normal, so the geometric mean sets a ceiling.
        if (0.5 * abs(expected)) ** n_periods > product:
            share = 2.0 * product ** (1.0 / n_periods) / abs(expected)
            expected, scatter = share * expected, share * share * scatter
        scatter += _PRIOR * (1.0 + _WOBBLE**2 * abs(expected))
        return expected * unit, max(scatter / (max(n_periods - 1, 0) + _PRIOR), 1.0)

    @compiled
    def off_series(self, n_periods: int, observed: float) -> float:
        """Return signed deviations from a series, or 0 if the cell is none.

        A series has as many rows in every period, with sums that vary and are never zero, as totals and readings
        do. It is far steadier than a count of so few rows, so its own scatter measures it, through Student's t.
        """
        if n_periods < _SHORTEST_SERIES:
            return 0.0
        mean, square, scale = 0.0, 0.0, 0.0
        for k in range(n_periods):
            if self.counts[k] != self.counts[0] or not self.history[k]:
                return 0.0
            mean += self.history[k] / n_periods
            scale = max(scale, abs(self.history[k]))
        for k in range(n_periods):
            square += ((self.history[k] - mean) / scale) ** 2
        if not square > 1e-20:
            return 0.0
        square = max(square, (n_periods - 1) * _LEAST_SCATTER**2)
        ratio = (observed - mean) / scale / math.sqrt(square * (1.0 + 1.0 / n_periods))
        return math.copysign(math.sqrt((2 * n_periods - 3) * math.log(math.hypot(1.0, ratio))), ratio)

    @compiled
    def appraise(
        self, window: Any, solver: Any, cell: int, key: np.uint64, value: float, pace: float
    ) -> float:
        """Score an arrival that is in its cell already, but that the solver has not seen.

        The score is the largest excess of the value alone, of the cell's sum and of its pace, or the sum's
        distance from its series.
        """
        cells, n_earlier = window.cells, self.n_earlier(window)
        if n_earlier < 0 or window.schedule.n_rows() == 0:
            return math.nan
        latest, period = window.n_periods - 1, np.int64(cells.entries.ids[cell, -1])
        n_others = 0
        for other in range(latest - n_earlier, latest):
            if other != period:
                found = cells.peek(key + np.uint64(other - period) * MULTIPLIER)
                position = np.uint64(max(found, 0))
                self.history[np.uint64(n_others)] = cells.entries.values[position] * (found >= 0)
                self.counts[np.uint64(n_others)] = cells.links[position, COUNT] * (found >= 0)
                n_others += 1
        for column in range(0, solver.factors.width, LANES):
            usual = splat(0.0, LANES)
            for other in range(latest - n_earlier, latest + (n_earlier == 0)):
                usual += load(solver.activity, other, column, LANES)
            store(self.usual, 0, column, usual * (1.0 / max(n_earlier, 1)))
        typical, spread = self.typical(n_others), self.spread()
        unit = math.copysign(typical * spread, value)
        expected, variance = self.baseline(
            n_others, solver.factors.value(cells.entries, cell, self.usual, 0), unit
        )
        expected, noise = _in_units(expected, unit), math.sqrt(variance)
        score = max(abs(value) / typical - 1.0, 0.0) / math.sqrt(spread - 1.0 + _LEAST_SPREAD**2)
        if cells.entries.values[cell] / unit > expected:
            score = max(score, _deviations(cells.entries.values[cell] / unit, expected) / noise)
        usual_pace = _BUNCHING * _FADE * expected + 0.5 * _FLOOR
        if pace / unit > usual_pace:
            score = max(score, _deviations(pace / unit, usual_pace) / math.sqrt(noise))
        if cells.links[cell, COUNT] == self.counts[0]:
            score = max(score, abs(self.off_series(n_others, cells.entries.values[cell])))
        return score


@entry
def rate_cells(
    scorer: Scorer, sums: np.ndarray, n_rows: np.ndarray, expected: np.ndarray, scores: np.ndarray
) -> None:
    """Score cells from their `sums` by period, the latest last, and their numbers of rows by period.

    `expected` holds the model's values on the way in, and what the scores are measured against on the way out.
    """
    n_earlier = sums.shape[1] - 1
    for cell in range(len(sums)):
        observed = sums[cell, n_earlier]
        for k in range(n_earlier):
            scorer.history[k], scorer.counts[k] = sums[cell, k], n_rows[cell, k]
        unit = scorer.typical(n_earlier) * scorer.spread()
        expected[cell], variance = scorer.baseline(n_earlier, expected[cell], unit)
        unit = math.copysign(unit, observed if abs(observed) > abs(expected[cell]) else expected[cell])
        usual = _in_units(expected[cell], unit)
        score = _either_way(observed / unit, usual, variance)
        # What the cell has done before, as on a quiet weekday, is less strange. The period just before the
        # latest is no precedent, since it may be the start of the same episode.
        precedent = 1.0
        for k in range(n_earlier - 1):
            precedent = max(
                precedent, math.copysign(1.0, score) * _either_way(sums[cell, k] / unit, usual, variance)
            )
        scores[cell] = max(abs(score) - (precedent - 1.0), 0.5 * abs(score))
        # A further row in a series is only one that came a little early.
        if n_rows[cell, n_earlier] <= n_rows[cell, 0]:
            scores[cell] = max(scores[cell], abs(scorer.off_series(n_earlier, observed)))
