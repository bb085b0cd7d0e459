"""Spare components that search the residual for new patterns, and replace the weakest when they do better."""

import numpy as np

from tensorly_stream._core.lanes import aligned_zeros
from tensorly_stream._core.state import Floats, Ints, Matrix, State, compiled, expanded
from tensorly_stream.continuous.cells import fingerprint
from tensorly_stream.continuous.draft import Draft
from tensorly_stream.continuous.products import Entries, Factors
from tensorly_stream.continuous.randomness import Random
from tensorly_stream.continuous.window import ENTERED, Window

import os
_E = lambda n, d: type(d)(os.environ.get(n, d))
# Sweeps that a scout gets to prove itself, and cells that compete to be its seed.
_TRIAL = _E("TRIAL", 4)
_N_CANDIDATES = _E("NCAND", 16)
# A scout must beat a component by this factor, and explain this share of the window's energy.
_MARGIN = _E("MARGIN", 1.05)
_LEAST_SHARE = 1e-7
# A pattern that is even over the window counts this much extra, since it is likely to last.
_LOYALTY = _E("LOYAL", 1.0)
# Counts give exact ties, which rounding must not decide: the fit would then depend on the values' unit.
_TIE = 1 + 1e-6


class Scouts(State):
    """Manages the lanes that do not serve. ``lanes[position]`` is the lane of each component that does.

    A scout starts as a single badly fitted cell: `lead`, the worst among recent arrivals, or the worst of a few
    drawn at random. Sweeps then act as power iterations on the residual. ``kept`` is 0 for scouts about to restart.
    """

    lanes: Ints
    ages: Ints
    kept: Matrix
    worth: Floats
    lead: Entries
    random: Random

    def __init__(self, order: int, rank: int, width: int, random: Random) -> None:
        self.lanes, self.ages = np.arange(rank), np.zeros(width, np.int64)
        self.kept, self.worth = aligned_zeros((1, width)), np.zeros(width)
        self.kept[0, :rank] = 1.0
        self.lead, self.random = Entries(1, order), random

    @expanded
    def notice(self, window: Window, error: float) -> None:
        """Take note of the model's error at the cell of an arrival."""
        if error > _TIE * self.lead.values[0]:
            self.lead.values[0] = error
            for mode in range(self.lead.ids.shape[1]):
                self.lead.ids[0, mode] = window.change.ids[ENTERED, mode]

    @compiled
    def review(self, window: Window, draft: Draft) -> None:
        """After a sweep, let the best scout challenge the weakest component, and dismiss those that had their time."""
        system, serving, worth, rows = draft.system, draft.serving, self.worth, draft.factors.rows
        time, best = draft.grams.order - 1, -1
        for k in range(len(worth)):
            square, mass = draft.grams.square(time, k), 0.0
            for period in range(window.n_periods):
                mass += abs(rows[period, draft.back + k])
            evenness = mass * mass / (window.n_periods * square) if square > 0 else 0.0
            worth[k] = square * system[k, k] * (1.0 + _LOYALTY * evenness * evenness)
            self.ages[k] += 1
            if not serving[0, k] and (best < 0 or worth[k] > _TIE * worth[best]):
                best = k
        weakest, least = 0, np.inf
        for position, k in enumerate(self.lanes):
            # What the most similar component could take over is not lost.
            overlap = 0.0
            for r in self.lanes:
                if r != k and worth[r] > 0:
                    overlap = max(overlap, system[k, r] / system[k, k] * (system[k, r] / system[r, r]))
            loss = max(worth[k] * (1.0 - overlap) if worth[k] > 0 else 0.0, _LEAST_SHARE * draft.energy)
            if _TIE * loss < least:
                weakest, least = position, loss
        if worth[best] > _MARGIN * least:
            loser = self.lanes[weakest]
            self.lanes[weakest], serving[0, best], serving[0, loser] = best, 1.0, 0.0
            self.ages[loser], best = 0, -1
        for k in range(len(worth)):
            is_promising = worth[k] > _LEAST_SHARE * draft.energy and (k == best or self.ages[k] < _TRIAL)
            self.kept[0, k] = serving[0, k] or is_promising

    @compiled
    def seed(self, window: Window, draft: Draft, published: Factors, activity: np.ndarray) -> None:
        """Start each dismissed scout, whose lane has been cleared, from a cell."""
        cells, rows, grams = window.cells, draft.factors.rows, draft.grams
        ids, time = cells.entries.ids, grams.order - 1
        for k in range(len(self.ages)):
            if self.kept[0, k]:
                continue
            seed, worst = -1, 0.0
            lead = cells.find(self.lead.ids, 0, fingerprint(self.lead.ids, 0)) if self.lead.values[0] else -1
            self.lead.values[0] = 0.0
            for _ in range(1 if lead >= 0 else min(_N_CANDIDATES, cells.size)):
                cell = lead if lead >= 0 else self.random.below(cells.size)
                error = cells.entries.values[cell] - published.value(cells.entries, cell, activity, ids[cell, time])
                if abs(max(error, draft.solver.lower)) > _TIE * abs(worst) + 1e-9 * abs(cells.entries.values[cell]):
                    seed, worst = cell, error
            self.ages[k] = 0
            for mode in range(grams.order):
                size = 0.0 if seed < 0 else worst if mode == time else 1.0
                row, start = ids[seed, mode] if seed >= 0 else 0, grams.start(mode)
                rows[row, draft.front + k] = size
                for r in range(len(self.ages)):
                    grams.stack[start + k, r] = grams.stack[start + r, k] = size * rows[row, draft.front + r]
