"""The low-rank part: a Poisson CP decomposition of the rows, with a mode for each cycle, learnt by online EM.

It says when a series has its rows, not how many: a thin cell borrows the season of the labels that it has.
Each component starts as one time of the shortest cycle.
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total
from tensorly_stream._compiled.state import Matrix, State, compiled, expanded
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import BIN_PRIOR, LABEL_PRIOR
from tensorly_stream.continuous.scoring.moments import ACTIVITY, INVERSE, PRIOR
from tensorly_stream.continuous.scoring.tables import ALL, Series

# Rows of `Patterns.sums`: the faded rows of each component, and those of the open step.
_WEIGHTS, _STEP = 0, 1


class Patterns(State):
    """The time modes. `bins` has faded rows by bin and component, and then the turn of the bin's last visit.

    The labels' modes are `Series.loadings`.
    """

    calendar: Calendar
    sums: Matrix
    bins: Matrix
    priors: Matrix

    def __init__(self, calendar: Calendar) -> None:
        self.calendar, self.sums = calendar, aligned_zeros((2, LANES))
        self.bins = aligned_zeros((calendar.first_bins[-1], 2 * LANES))
        priors = np.ones((len(self.bins), LANES))
        for n_bins in calendar.n_bins[:1]:
            angles = 2 * np.pi * (np.arange(n_bins)[:, None] / n_bins - np.arange(LANES) / LANES)
            priors[:n_bins] = np.exp(2 * np.cos(angles))
        self.priors = BIN_PRIOR * priors / priors.sum(axis=1, keepdims=True)

    @compiled
    def prepare(self, moment: np.ndarray) -> None:
        """Write the components' part of the moment of the step that the calendar has visited."""
        calendar, mass, mean = self.calendar, total(load(self.sums, _WEIGHTS, 0, LANES)), 0.0
        for k in range(LANES):
            weight = (self.sums[_WEIGHTS, k] + BIN_PRIOR) / (mass + LANES * BIN_PRIOR)
            activity = inverse = 1.0 / weight
            for at in calendar.bins:
                activity *= (self.bins[at, k] + self.priors[at, k]) * inverse
            moment[ACTIVITY + k], moment[PRIOR + k] = activity * weight, LABEL_PRIOR * weight
            moment[INVERSE + k] = inverse
            # Over the mixture of a label that has all the rows, so that its lift is 1.
            mean += activity * weight * (self.sums[_WEIGHTS, k] + LABEL_PRIOR * weight) / (mass + LABEL_PRIOR)
        for k in range(LANES):
            moment[ACTIVITY + k] *= 1.0 / mean

    @expanded
    def mixture(self, series: Series, position: int, moments: np.ndarray, at: int) -> Any:
        """Return numbers in proportion to how much each component has of a cell's or a label's rows."""
        ids, mixture = series.ids[position], load(moments, at, PRIOR, LANES)
        for mode in range(series.n_modes):
            if ids[mode] != ALL:
                loadings = load(series.loadings, ids[series.n_modes + mode], 0, LANES)
                mixture *= loadings * load(moments, at, INVERSE, LANES) + LABEL_PRIOR
        return mixture

    @expanded
    def lift(self, series: Series, position: int, moments: np.ndarray, at: int) -> float:
        """Return a series' share of the stream at a moment, over its share at all times."""
        mixture = self.mixture(series, position, moments, at)
        return total(mixture * load(moments, at, ACTIVITY, LANES)) / total(mixture)

    @expanded
    def add(self, series: Series, cell: int, moments: np.ndarray, at: int, count: float) -> None:
        """Divide a cell's rows among the components."""
        parts = self.mixture(series, cell, moments, at) * load(moments, at, ACTIVITY, LANES)
        parts *= count / total(parts)
        store(self.sums, _STEP, 0, load(self.sums, _STEP, 0, LANES) + parts)
        for mode in range(series.n_modes):
            label = series.ids[cell, series.n_modes + mode]
            store(series.loadings, label, 0, load(series.loadings, label, 0, LANES) + parts)

    @expanded
    def close(self, fade: float) -> None:
        """Add the step's rows to the time modes. A bin fades by a turn of its cycle when that comes round."""
        calendar, parts = self.calendar, load(self.sums, _STEP, 0, LANES)
        store(self.sums, _WEIGHTS, 0, load(self.sums, _WEIGHTS, 0, LANES) * fade + parts)
        store(self.sums, _STEP, 0, splat(0.0, LANES))
        for cycle in range(len(calendar.bins)):
            at, turn = calendar.bins[cycle], calendar.turns[cycle]
            kept = 1.0 if turn == self.bins[at, LANES] else fade ** calendar.cycles[cycle]
            store(self.bins, at, 0, load(self.bins, at, 0, LANES) * kept + parts)
            self.bins[at, LANES] = turn
