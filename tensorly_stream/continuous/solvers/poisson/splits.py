"""Split and merge, by which a stream's Poisson components leave a local optimum and take up new patterns."""

import math

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.models.poisson.merging import set_costs

# Two other components are merged only if that costs less than this share of putting a split one together again.
_MARGIN = 0.9


class Splits(State):
    """Each lane from `rank` on holds half of a component, its *parent*, and is served as a part of that.

    Components are split at random, and sweeps draw their halves apart. Then, for each, the two lanes
    that differ least are merged: those halves, or else two others, whose place the lighter half takes.
    """

    rank: int
    parents: Ints
    next_parents: Ints
    #: The lane that each lane is to be added to.
    targets: Ints
    #: For each mode, the Gram matrix of the roots of the sums.
    overlaps: Matrix
    costs: Matrix
    scratch: Matrix
    is_taken: Floats
    random: Random

    def __init__(self, order: int, rank: int, width: int, random: Random) -> None:
        self.rank = rank
        self.random = random
        self.targets = np.arange(width)
        self.parents = np.arange(min(width - rank, max(rank // 3, 1)))
        self.next_parents = self.parents.copy()
        self.overlaps = aligned_zeros((order * width, width))
        self.costs = aligned_zeros((width, width))
        self.scratch = aligned_zeros((1, width))
        self.is_taken = np.zeros(width)

    def keep(self, cache: Cache) -> None:
        cache.array("splits.parents", self.parents, (0, self.rank))
        cache.array("splits.next_parents", self.next_parents, (0, self.rank))
        cache.array("splits.targets", self.targets, (0, len(self.targets)))
        cache.array("splits.overlaps", self.overlaps)

    def joined(self, sums: np.ndarray) -> np.ndarray:
        """Return the sums of whole components."""
        out = sums[:, : self.rank].copy()
        out[:, self.parents] += sums[:, self.rank : self.rank + len(self.parents)]
        return np.maximum(out, 0.0, out=out)

    @compiled
    def survey(self, mode: int, sums: np.ndarray, row: int) -> None:
        """Add a row to `overlaps`."""
        roots = self.scratch
        width = len(self.targets)
        for lane in range(width):
            roots[0, lane] = math.sqrt(max(sums[row, lane], 0.0))
        for lane in range(width):
            line = mode * width + lane
            for column in range(0, width, LANES):
                products = load(roots, 0, column, LANES) * roots[0, lane]
                store(self.overlaps, line, column, load(self.overlaps, line, column, LANES) + products)

    @compiled
    def plan(self, weights: np.ndarray) -> None:
        """End a survey: choose the merges, and the next components to split."""
        rank = self.rank
        targets = self.targets
        costs = self.costs
        is_taken = self.is_taken
        for lane in range(len(targets)):
            targets[lane] = lane
            is_taken[lane] = 0.0
            set_costs(costs, self.overlaps, lane)
        for parent in self.parents:
            is_taken[parent] = 1.0
        for number, parent in enumerate(self.parents):
            is_heavier = weights[0, rank + number] > weights[0, parent]
            targets[rank + number] = parent
            half = parent if is_heavier else rank + number
            least = _MARGIN * costs[parent, rank + number]
            kept = freed = -1
            for lane in range(rank):
                if is_taken[lane]:
                    continue
                for other in range(lane + 1):
                    other = half if other == lane else other
                    if not (other != half and is_taken[other]) and costs[lane, other] < least:
                        kept = lane
                        freed = other
                        least = costs[lane, other]
            if kept >= 0:
                if freed != half:
                    if weights[0, freed] > weights[0, kept]:
                        kept, freed = freed, kept
                    targets[freed] = kept
                    is_taken[freed] = 1.0
                targets[half] = kept if freed == half else freed
                is_taken[kept] = 1.0
        self.choose(weights)
        for line in range(len(self.overlaps)):
            for lane in range(len(targets)):
                self.overlaps[line, lane] = 0.0

    @compiled
    def choose(self, weights: np.ndarray) -> None:
        """Choose the next parents, each with a chance that follows its weight."""
        chances = self.scratch[0]
        for lane in range(len(chances)):
            chances[lane] = 0.0
        for lane, target in enumerate(self.targets):
            chances[target] += weights[0, lane]
        for lane in range(self.rank):
            chances[lane] /= ROUNDING - math.log(1.0 - self.random.uniform())
        for number in range(len(self.parents)):
            best = 0
            for lane in range(self.rank):
                best = lane if chances[lane] > chances[best] else best
            self.next_parents[number] = best
            chances[best] = -1.0

    @compiled
    def apply(self, sums: np.ndarray, row: int, at_random: int) -> None:
        """Merge and split a row's sums as planned."""
        for lane in range(len(self.targets)):
            self.scratch[0, lane] = sums[row, lane]
            sums[row, lane] = 0.0
        for lane, target in enumerate(self.targets):
            sums[row, target] += self.scratch[0, lane]
        for number, parent in enumerate(self.next_parents):
            whole = sums[row, parent]
            share = self.random.uniform() if at_random else 0.5
            sums[row, parent] = whole * (1.0 - share)
            sums[row, self.rank + number] = whole * share

    @compiled
    def commit(self) -> None:
        """Serve sums to which the plan has been applied."""
        for number, parent in enumerate(self.next_parents):
            self.parents[number] = parent
