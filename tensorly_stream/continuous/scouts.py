"""Spare components that search the residual for new patterns, and replace the weakest when they do better."""

import numpy as np

from tensorly_stream._core.jit import inlined
from tensorly_stream._core.lanes import aligned_zeros
from tensorly_stream._core.state import Floats, Ints, Matrix, State, compiled, expanded
from tensorly_stream.continuous.cells import fingerprint
from tensorly_stream.continuous.draft import Draft
from tensorly_stream.continuous.products import Entries, Factors
from tensorly_stream.continuous.randomness import Random
from tensorly_stream.continuous.window import ENTERED, Window

# Arrivals kept as seeds, how often a scout takes one of them, and the cells that otherwise compete to be its seed.
_N_LEADS, _LEAD_SHARE, _N_CANDIDATES = 4, 0.6, 8
# A scout must beat a component by this factor, and explain this share of the window's energy.
_MARGIN, _LEAST_SHARE = 1.05, 1e-7
# A pattern that is even over the window counts this much extra, since it is likely to last.
_LOYALTY = 1.0
# Counts give exact ties, which rounding must not decide: the fit would then depend on the values' unit.
_TIE = 1 + 1e-6


@inlined
def _overlap(system: np.ndarray, k: int, r: int) -> float:
    """Return the squared cosine between two components' patterns."""
    squares = system[k, k] * system[r, r]
    return system[k, r] * system[k, r] / squares if squares > 0 else 0.0


class Scouts(State):
    """Manages the lanes that do not serve. ``lanes[position]`` is the lane of each component that does.

    A scout starts as a single badly fitted cell: one of the `leads`, recent arrivals drawn in proportion to their
    squared errors, or the worst of a few cells drawn evenly. A sweep is then a power iteration on the residual.
    The best scout stays on; ``kept`` is 0 for the others, which are about to start again.
    """

    lanes: Ints
    kept: Matrix
    worth: Floats
    leads: Entries
    random: Random

    def __init__(self, order: int, rank: int, width: int, random: Random) -> None:
        self.lanes = np.arange(rank)
        self.kept, self.worth = aligned_zeros((1, width)), np.zeros(width)
        self.kept[0, :rank] = 1.0
        self.leads, self.random = Entries(_N_LEADS, order), random

    @expanded
    def notice(self, window: Window, error: float) -> None:
        """Take note of the model's error at the cell of an arrival."""
        leads, slot = self.leads, np.uint64(self.random.below(_N_LEADS))
        leads.values[slot] += error * error
        if self.random.uniform() * leads.values[slot] < error * error:
            for mode in range(leads.ids.shape[1]):
                leads.ids[slot, mode] = window.change.ids[ENTERED, mode]

    @compiled
    def review(self, window: Window, draft: Draft) -> None:
        """After a sweep, let the best scouts challenge the weakest components, and dismiss the rest."""
        system, serving, worth, rows = draft.system, draft.serving, self.worth, draft.factors.rows
        time, least = draft.grams.order - 1, _LEAST_SHARE * draft.energy
        for k in range(len(worth)):
            square, mass = draft.grams.square(time, k), 0.0
            for period in range(window.n_periods):
                mass += abs(rows[period, draft.back + k])
            evenness = mass * mass / (window.n_periods * square) if square > 0 else 0.0
            worth[k] = square * system[k, k] * (1.0 + _LOYALTY * evenness * evenness)
        for _ in range(len(worth) - len(self.lanes)):
            best = -1
            for k in range(len(worth)):
                if not serving[0, k] and (best < 0 or worth[k] > _TIE * worth[best]):
                    best = k
            position, loss = self.weakest(system, least)
            if not worth[best] > _MARGIN * loss:
                break
            loser = self.lanes[position]
            self.lanes[position], serving[0, best], serving[0, loser] = best, 1.0, 0.0
            # The other scouts were fitted without the winner, and may have found the same pattern.
            for k in range(len(worth)):
                if k == loser or (not serving[0, k] and _overlap(system, k, best) > 0.1):
                    worth[k] = 0.0
        for k in range(len(worth)):
            self.kept[0, k] = serving[0, k] or (k == best and worth[k] > least)

    @compiled
    def weakest(self, system: np.ndarray, least: float) -> tuple[int, float]:
        """Return the position of the component that would be missed least, and by how much."""
        weakest, smallest = 0, np.inf
        for position, k in enumerate(self.lanes):
            # What the most similar component could take over is not lost.
            overlap = 0.0
            for r in self.lanes:
                if r != k and self.worth[r] > 0:
                    overlap = max(overlap, _overlap(system, k, r))
            loss = max(self.worth[k] * (1.0 - overlap), least)
            if _TIE * loss < smallest:
                weakest, smallest = position, loss
        return weakest, smallest

    @compiled
    def seed(self, window: Window, draft: Draft, published: Factors, activity: np.ndarray) -> None:
        """Start each dismissed scout, whose lane has been cleared, from a cell."""
        cells, rows, grams = window.cells, draft.factors.rows, draft.grams
        ids, time = cells.entries.ids, grams.order - 1
        for k in range(len(self.worth)):
            if self.kept[0, k]:
                continue
            seed, worst = -1, 0.0
            slot, lead = self.random.below(_N_LEADS), -1
            if self.leads.values[slot] and self.random.uniform() < _LEAD_SHARE:
                lead = cells.find(self.leads.ids, slot, fingerprint(self.leads.ids, slot))
                self.leads.values[slot] = 0.0
            for _ in range(1 if lead >= 0 else min(_N_CANDIDATES, cells.size)):
                cell = lead if lead >= 0 else self.random.below(cells.size)
                error = cells.entries.values[cell] - published.value(cells.entries, cell, activity, ids[cell, time])
                if abs(max(error, draft.solver.lower)) > _TIE * abs(worst) + 1e-9 * abs(cells.entries.values[cell]):
                    seed, worst = cell, error
            for mode in range(grams.order):
                size = 0.0 if seed < 0 else worst if mode == time else 1.0
                row, start = ids[seed, mode] if seed >= 0 else 0, grams.start(mode)
                rows[row, draft.front + k] = size
                for r in range(len(self.worth)):
                    grams.stack[start + k, r] = grams.stack[start + r, k] = size * rows[row, draft.front + r]
