"""Spare components that search the residual for new patterns, and replace the weakest when they do better."""

import math

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, splat, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._core.archive import require
from tensorly_stream._numerics.block_solver import SEEN
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import ROUNDING, TIE, VANISHED
from tensorly_stream.continuous.solvers.cache import NATURAL, Cache
from tensorly_stream.continuous.solvers.refresh.constants import MARGIN, N_CANDIDATES
from tensorly_stream.continuous.solvers.refresh.periods import Periods
from tensorly_stream.continuous.solvers.refresh.sweep import Sweep
from tensorly_stream.continuous.window.window import ENTERED, Window


class Scouts(State):
    """Manages the lanes that do not serve. ``lanes[position]`` is the lane of each component that does.

    A scout starts as a single badly fitted cell, and a sweep is then a power iteration on the residual. One starts
    from the `lead`, a recent arrival drawn in proportion to its squared error, and the others from the worst of a
    few of the window's rows. The best scout stays on; `kept` is 0 for the others, which are about to start again.
    """

    lanes: Ints
    kept: Matrix
    energies: Floats
    lead: IdEntries
    random: Random
    worth: Floats
    overlaps: Matrix
    cosines: Matrix
    scales: Matrix

    def __init__(self, order: int, rank: int, width: int, random: Random) -> None:
        self.lanes = np.arange(rank)
        self.kept = aligned_zeros((1, width))
        self.scales = aligned_zeros((1, width))
        self.kept[0, :rank] = 1.0
        self.energies = np.zeros(width)
        self.worth = np.zeros(width)
        self.lead = IdEntries(1, order)
        self.random = random
        self.overlaps = aligned_zeros((width, width))
        self.cosines = aligned_zeros((width, width))

    def keep(self, cache: Cache) -> None:
        cache.array("scouts.lanes", self.lanes, (0, len(self.energies)))
        require(len(set(self.lanes)) == len(self.lanes), "two components share a lane")
        cache.array("scouts.kept", self.kept)
        cache.array("scouts.energies", self.energies)
        cache.ids("scouts.lead", self.lead.ids, cache.array("scouts.errors", self.lead.values, NATURAL) > 0)

    @compiled
    def notice(self, window: Window, periods: Periods, value: float) -> None:
        """Let the current arrival, whose cell now has this value, compete to be the lead."""
        error = value - periods.factors.value(window.change, ENTERED, periods.solver.terms, SEEN)
        lead = self.lead
        square = max(error, periods.solver.lower) ** 2 * (abs(error) > (TIE - 1.0) * abs(value))
        lead.values[0] += square
        if self.random.uniform() * lead.values[0] < square:
            for mode in range(lead.ids.shape[1]):
                lead.ids[0, mode] = window.change.ids[ENTERED, mode]

    @compiled
    def seed(self, window: Window, sweep: Sweep) -> None:
        """Start each dismissed scout, whose lane has been cleared, from a cell."""
        cells = window.cells
        n_rows = window.schedule.n_rows()
        lead = cells.find(self.lead.ids, 0) if self.lead.values[0] else -1
        self.lead.values[0] = 0.0
        for k in range(len(self.worth)):
            if self.kept[0, k]:
                continue
            seed = -1
            worst = 0.0
            for _ in range(1 if lead >= 0 else min(N_CANDIDATES, n_rows)):
                move = window.schedule.get(self.random.below(n_rows))
                cell = lead if lead >= 0 else cells.at(move.tile, move.period)
                value = cells.entries.values[cell]
                error = value - sweep.factors.value(cells.entries, cell, sweep.solver.terms, SEEN)
                # A seed that vanishes beside the window would have to grow by more than a float can hold.
                noise = (TIE - 1.0) * abs(value) + ROUNDING**2 * math.sqrt(max(sweep.energy, 0.0))
                if abs(max(error, sweep.solver.lower)) > TIE * abs(worst) + noise:
                    seed = cell
                    worst = error
            sweep.plant(cells.entries, seed, k, worst)
            lead = -1

    @compiled
    def review(self, sweep: Sweep) -> None:
        """After a sweep, let the best scouts challenge the weakest components, and dismiss the rest."""
        terms = sweep.solver.terms
        worth = self.worth
        least = ROUNDING * sweep.energy
        for k in range(len(worth)):
            worth[k] = self.energies[k] = sweep.grams.square(sweep.grams.order - 1, k) * sweep.system[k, k]
        self.compare(sweep.grams)
        for _ in range(len(worth) - len(self.lanes)):
            best = -1
            for k in range(len(worth)):
                if not terms[SEEN, k] and (best < 0 or worth[k] > TIE * worth[best]):
                    best = k
            position, loss = self.weakest(least)
            if not worth[best] > MARGIN * TIE * loss:
                break
            loser = self.lanes[position]
            self.lanes[position] = best
            terms[SEEN, best] = 1.0
            terms[SEEN, loser] = 0.0
            worth[loser] = 0.0
            # The other scouts were fitted without the winner, and may have found the same pattern.
            for k in range(len(worth)):
                worth[k] *= 1.0 if terms[SEEN, k] else (1.0 - math.sqrt(self.overlaps[best, k])) ** 2
        for k in range(len(worth)):
            self.kept[0, k] = terms[SEEN, k] or (k == best and worth[k] > least)

    @compiled
    def compare(self, grams: Grams) -> None:
        """Set ``overlaps[r, k]``: the share of component `k` that `r` could take over by changing in one mode."""
        overlaps = self.overlaps
        cosines = self.cosines
        scales = self.scales
        for mode in range(grams.order):
            grams.product(mode, 0, cosines)
            for k in range(len(cosines)):
                scales[0, k] = 1.0 / cosines[k, k] if self.worth[k] > 0 and cosines[k, k] > VANISHED else 0.0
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
            store(self.scales, 0, column, shared)
        weakest = 0
        smallest = math.inf
        for position, k in enumerate(self.lanes):
            loss = max(self.worth[k] * (1.0 - self.scales[0, k]), least)
            if TIE * loss < smallest:
                weakest = position
                smallest = loss
        return weakest, smallest
