"""Spare components that search the residual for new patterns, and replace the weakest when they do better."""

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, splat, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled, expanded
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import Entries, Factors
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.continuous.refresh.draft import Draft
from tensorly_stream.continuous.window.cells import fingerprint
from tensorly_stream.continuous.window.events import ENTERED, Window

# Arrivals kept as seeds, how often a scout takes one of them, and the cells that otherwise compete to be its seed.
_N_LEADS, _LEAD_SHARE, _N_CANDIDATES = 4, 0.6, 8
# A scout must beat a component by this factor, and explain this share of the window's energy.
_MARGIN, _LEAST_SHARE = 1.05, 1e-7
# Counts give exact ties, which rounding must not decide: the fit would then depend on the values' unit.
_TIE = 1 + 1e-6


class Scouts(State):
    """Manages the lanes that do not serve. ``lanes[position]`` is the lane of each component that does.

    A scout starts as a single badly fitted cell: one of the `leads`, recent arrivals drawn in proportion to their
    squared errors, or the worst of a few cells drawn evenly. A sweep is then a power iteration on the residual.
    The best scout stays on; ``kept`` is 0 for the others, which are about to start again.
    """

    lanes: Ints
    kept: Matrix
    worth: Floats
    evenness: Floats
    overlaps: Matrix
    cosines: Matrix
    scales: Matrix
    leads: Entries
    random: Random

    def __init__(self, order: int, rank: int, width: int, random: Random) -> None:
        self.lanes = np.arange(rank)
        self.kept, self.worth = aligned_zeros((1, width)), np.zeros(width)
        self.kept[0, :rank], self.evenness = 1.0, np.zeros(width)
        self.overlaps, self.cosines = aligned_zeros((width, width)), aligned_zeros((width, width))
        self.scales = aligned_zeros((2, width))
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
            evenness = self.evenness[k] = mass * mass / (window.n_periods * square) if square > 0 else 0.0
            # A pattern that is even over the window is likely to last, and counts up to double.
            worth[k] = square * system[k, k] * (1.0 + evenness * evenness)
        self.compare(draft.grams)
        for _ in range(len(worth) - len(self.lanes)):
            best = -1
            for k in range(len(worth)):
                if not serving[0, k] and (best < 0 or worth[k] > _TIE * worth[best]):
                    best = k
            position, loss = self.weakest(least)
            if not worth[best] > _MARGIN * loss:
                break
            loser = self.lanes[position]
            self.lanes[position], serving[0, best], serving[0, loser] = best, 1.0, 0.0
            # The other scouts were fitted without the winner, and may have found the same pattern.
            for k in range(len(worth)):
                if k == loser or (not serving[0, k] and self.overlaps[best, k] > 0.1):
                    worth[k] = 0.0
        for k in range(len(worth)):
            self.kept[0, k] = serving[0, k] or (k == best and worth[k] > least)

    @compiled
    def compare(self, grams: Grams) -> None:
        """Set ``overlaps[r, k]``: the share of component `k` that `r` could take over by changing in one mode."""
        overlaps, cosines, scales = self.overlaps, self.cosines, self.scales
        for mode in range(grams.order):
            grams.product(mode, 0, cosines)
            for k in range(len(cosines)):
                scales[0, k] = 1.0 / cosines[k, k] if self.worth[k] > 0 and cosines[k, k] > 1e-280 else 0.0
                cosines[k, k] = 0.0
            for column in range(0, len(cosines), LANES):
                scale = load(scales, 0, column, LANES)
                for r in range(len(cosines)):
                    product = load(cosines, r, column, LANES)
                    overlap = (scale * product) * (scales[0, r] * product)
                    store(
                        overlaps,
                        r,
                        column,
                        maximum(overlap, load(overlaps, r, column, LANES)) if mode else overlap,
                    )

    @compiled
    def weakest(self, least: float) -> tuple[int, float]:
        """Return the position of the component that would be missed least, and by how much."""
        for column in range(0, len(self.worth), LANES):
            shared = splat(0.0, LANES)
            for r in self.lanes:
                shared = maximum(shared, load(self.overlaps, r, column, LANES))
            store(self.scales, 1, column, shared)
        weakest, smallest = 0, np.inf
        for position, k in enumerate(self.lanes):
            loss = max(self.worth[k] * (1.0 - self.scales[1, k]), least)
            if _TIE * loss < smallest:
                weakest, smallest = position, loss
        return weakest, smallest

    @compiled
    def seed(self, window: Window, draft: Draft, published: Factors, activity: np.ndarray) -> None:
        """Start each dismissed scout, whose lane has been cleared, from a cell."""
        cells, time = window.cells, draft.grams.order - 1
        ids = cells.entries.ids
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
                value = cells.entries.values[cell]
                error = value - published.value(cells.entries, cell, activity, ids[cell, time])
                # A seed that vanishes beside the window would have to grow by more than a float can hold.
                noise = 1e-9 * abs(value) + draft.solver.floor
                if abs(max(error, draft.solver.lower)) > _TIE * abs(worst) + noise:
                    seed, worst = cell, error
            draft.plant(cells.entries, seed, k, worst)
