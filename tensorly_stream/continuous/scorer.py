"""How strange an arrival, or a cell of the latest period, is.

A cell is compared with its own earlier periods and with the model's value for them. Values are measured in
typical rows, so that a sum behaves like a Poisson count, and a difference becomes standard deviations through
the Poisson deviance. That makes busy and quiet cells comparable.
"""

import math
from typing import Any

import numpy as np

from tensorly_stream._core.jit import entry, inlined
from tensorly_stream._core.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._core.state import Floats, Matrix, State, compiled, expanded
from tensorly_stream.continuous.cells import COUNT, MULTIPLIER

import os
#: The most earlier periods that count as a cell's history.
MEMORY = 16


@inlined
def _deviations(observed: float, expected: float) -> float:
    """Return the signed root of the Poisson deviance, for ``expected > 0``."""
    if observed <= 0:
        return observed / math.sqrt(expected + 1.0) - math.sqrt(2.0 * expected)
    deviance = 2.0 * (observed * math.log(observed / expected) - observed + expected)
    return math.copysign(math.sqrt(max(deviance, 0.0)), observed - expected)


class Scorer(State):
    """Keeps the running statistics that scores need, whether or not anybody asks for scores.

    `size` and `square` are the recent means of ``abs(value)`` and of its square. ``(start_lap, start_phase)`` is
    when the window last began to fill. `period` is the length of a period in phase units, or its negative where
    phases are the bits of floats.
    """

    size: float
    square: float
    start_lap: int
    start_phase: int
    period: float
    history: Matrix
    usual: Matrix
    tune: Floats

    def __init__(self, period: float, is_numeric: bool, width: int) -> None:
        self.period = -period if is_numeric else period
        self.history, self.usual = np.zeros((1, MEMORY)), aligned_zeros((1, width))
        self.tune = np.array(eval(os.environ.get("TUNE", "2,0.1,0.1,2,1,1,0,1,1,0,0")), float)

    def n_earlier(self, window: Any) -> int:
        """Return how many whole periods before the latest the stream has lasted, or -1 in its first."""
        elapsed = window.lap - self.start_lap - (window.phase < self.start_phase)
        return min(elapsed - 1, window.n_periods - 1, MEMORY)

    n_earlier = expanded(n_earlier)

    @expanded
    def observe(self, window: Any, cell: int, value: float) -> None:
        """Take note of an arrival, after it has been scored."""
        size, n_rows = abs(value), window.schedule.n_rows()
        if self.size == 0.0:
            self.size, self.square = size, size * size
        # Bounded, so that one wild value does not dull the scores of a whole window.
        size, rate = min(size, 4.0 * math.sqrt(self.square)), 1.0 / (n_rows + 1)
        self.size += rate * (size - self.size)
        self.square += rate * (size * size - self.square)

    @expanded
    def quicken(self, window: Any, cell: int, value: float) -> float:
        """Add an arrival to its cell's pace, a sum that fades within a fraction of a period, and return that."""
        paces, position = window.cells.paces, np.uint64(cell)
        phase = float(window.phase) if self.period > 0 else -np.int64(window.phase).view(np.float64)
        now = phase / self.period
        waited = now - paces[position, 1]
        if paces[position, 0]:
            value += paces[position, 0] * math.exp(-(waited + (waited < 0)) / self.tune[2])
        paces[position, 0], paces[position, 1] = value, now
        return value

    @compiled
    def baseline(self, history: np.ndarray, row: int, n: int, modelled: float, unit: float) -> tuple[float, float]:
        """Return what to expect of a cell, and how many times a Poisson count's noise it has shown."""
        mean, square, root = 0.0, 0.0, 0.0
        for k in range(n):
            mean += history[row, k]
            root += abs(history[row, k] / unit) ** self.tune[8]
            square += history[row, k] * history[row, k]
        expected = (mean + self.tune[0] * modelled) / (n + self.tune[0])
        scatter = max(square - mean * mean / max(n, 1), 0.0) / (unit * (abs(expected) + self.tune[1] * unit))
        if n and self.tune[9]:
            cap = self.tune[9] * unit * (1.0 + (root / n) ** (1 / self.tune[8]))
            if abs(expected) > cap:
                scatter *= (cap / abs(expected)) ** self.tune[10]
                expected = math.copysign(cap, expected)
        return expected, math.sqrt(max((scatter + self.tune[3]) / (max(n - 1, 0) + self.tune[3]), 1.0))

    @compiled
    def appraise(self, window: Any, solver: Any, cell: int, key: np.uint64, value: float, pace: float) -> float:
        """Score an arrival that is in its cell already, but that the solver has not seen."""
        cells, n = window.cells, self.n_earlier(window)
        if n < 0 or self.size == 0.0:
            return math.nan
        latest, period = window.n_periods - 1, np.int64(cells.entries.ids[cell, -1])
        n_others, mass, n_rows = 0, 0.0, 0
        for other in range(latest - n, latest):
            if other != period:
                found = cells.peek(key + np.uint64(other - period) * MULTIPLIER)
                self.history[0, n_others] = cells.entries.values[found] if found >= 0 else 0.0
                mass += abs(self.history[0, n_others])
                n_rows += cells.links[found, COUNT] if found >= 0 else 0
                n_others += 1
        for column in range(0, solver.factors.width, LANES):
            usual = splat(0.0, LANES)
            for other in range(latest - n, latest + (n == 0)):
                usual += load(solver.activity, other, column, LANES)
            store(self.usual, 0, column, usual * (1.0 / max(n, 1)))
        modelled = solver.factors.value(cells.entries, cell, self.usual, 0)
        # A cell whose rows are always large has a unit of its own.
        typical = max(self.size, (mass + self.size) / (n_rows + 1))
        spread = self.square / (self.size * self.size)
        unit = math.copysign(typical * spread, value)
        expected, noise = self.baseline(self.history, 0, n_others, modelled, abs(unit))
        expected = max(expected / unit, 0.0) + self.tune[1]
        by_sum = _deviations(cells.entries.values[cell] / unit, expected) / noise ** self.tune[4]
        by_pace = _deviations(pace / unit, self.tune[5] * self.tune[2] * expected + self.tune[6]) / noise ** self.tune[7]
        by_value = (abs(value) / typical - 1.0) / math.sqrt(max(spread - 1.0, 0.0) + 0.01)
        return max(by_sum, by_pace, by_value)


@entry
def rate_cells(scorer: Scorer, table: np.ndarray, modelled: np.ndarray, n_rows: np.ndarray, out: np.ndarray) -> None:
    pass
