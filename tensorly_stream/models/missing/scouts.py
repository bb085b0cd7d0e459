"""How components come and go.

A lane without a live component is a *scout*. It is no part of the model, and runs a power iteration on the residual.
It comes alive once it explains more than the best rank-one fit to pure noise would: ``sum(sqrt(n_rows)) ** 2`` noise
variances, summed over the modes. A live component dies when it explains less than a small share of that.
"""

import math

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.models.missing.priors import Priors, TurnTally

# A scout's row is held back as if by this share of an average row's cells.
_SCOUT_RIDGE = 0.25
# The sweeps after which a scout is first judged, and after which it starts again.
_FIRST_TRIAL = 2
_LIFE = 12
# If no place is free, a scout must explain this many times what the weakest component does.
_OVER_WEAKEST = 2.0
# A component lives while it explains this share of what chance would.
_LEAST_WORTH = 0.02


class Roster(State):
    """At most `rank` of the `n_lanes` lanes are alive."""

    rank: int
    n_lanes: int
    #: Whether no component may die, since sums of earlier cells rest on them.
    is_immortal: int
    #: One row, with 1 for a live lane and 0 for the others.
    alive: Matrix
    #: The turns that each scout has had, and what its rows are multiplied by after this one: 0 for a new start.
    ages: Ints
    scales: Floats
    #: For each mode, its number of rows, and what is added to the diagonal of a scout's normal equation.
    n_rows: Floats
    ridges: Floats

    def __init__(self, order: int, rank: int, n_lanes: int) -> None:
        width = padded(n_lanes)
        self.rank = rank
        self.n_lanes = n_lanes
        self.alive = aligned_zeros((1, width))
        self.ages = np.zeros(width, np.int64)
        self.scales = np.zeros(width)
        self.n_rows, self.ridges = np.ones((2, order))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return all state, by name."""
        return {name: getattr(self, name) for name in ("alive", "ages", "scales", "n_rows", "ridges")}

    @compiled
    def judge(self, mode: int, tally: TurnTally, priors: Priors) -> bool:
        """After a mode's turn, let one scout come alive or one component die. Tell whether either has happened."""
        worths = tally.worths
        chance = 0.0
        for n_rows in self.n_rows:
            chance += math.sqrt(n_rows)
        chance *= chance
        best = weakest = -1
        n_alive = 0
        for lane in range(self.n_lanes):
            if self.alive[0, lane]:
                n_alive += 1
                if weakest < 0 or worths[lane] < worths[weakest]:
                    weakest = lane
            elif self.ages[lane] >= _FIRST_TRIAL * len(self.n_rows) and (
                best < 0 or worths[lane] > worths[best]
            ):
                best = lane
        is_found = best >= 0 and worths[best] > (chance if n_alive else 0.0)
        is_full = n_alive >= self.rank
        is_swap = is_found and is_full and worths[best] > _OVER_WEAKEST * worths[weakest]
        is_spent = n_alive > 1 and worths[weakest] < _LEAST_WORTH * chance
        dies = (is_swap or is_spent) and not self.is_immortal
        is_born = is_found and (dies or not is_full)
        if dies:
            self.alive[0, weakest] = 0.0
            self.ages[weakest] = 0
            priors.clear(weakest)
        if is_born:
            self.alive[0, best] = 1.0
            priors.covariances[mode * len(worths) + best, best] = tally.scatter[best, best] / tally.n_rows
        return dies or is_born

    @compiled
    def go_on(self, mode: int, tally: TurnTally, priors: Priors) -> None:
        """After a mode's turn, set `scales`, so that a scout's rows are as large as the noise."""
        order = len(self.n_rows)
        self.n_rows[mode] = tally.n_rows
        self.ridges[mode] = _SCOUT_RIDGE * max(tally.n_cells / tally.n_rows, 1.0)
        for lane in range(self.n_lanes):
            if not self.alive[0, lane]:
                size = tally.sizes[lane]
                self.ages[lane] = (self.ages[lane] + 1) % (_LIFE * order) if size > VANISHED else 1
                scale = math.sqrt(tally.n_rows / size) if self.ages[lane] >= order else 0.0
                self.scales[lane] = scale
                # The prior that this mode gives the scout if it comes alive in the turn of another.
                variance = tally.scatter[lane, lane] / tally.n_rows * scale**2
                priors.covariances[mode * len(self.scales) + lane, lane] = variance
