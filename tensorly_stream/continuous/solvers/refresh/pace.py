"""How often to sweep."""

import math

from tensorly_stream._compiled.state import State, compiled, expanded
from tensorly_stream._numerics.tolerances import TIE
from tensorly_stream.continuous.solvers.cache import ANY, NATURAL, Cache
from tensorly_stream.continuous.solvers.refresh.constants import LEAST_DECAY, PRICE, TOP_PACE


class Pace(State):
    """Counts how much of the window has changed, and makes a sweep `due` at each ``1 / pace`` of it.

    An arrival or expiry changes one row, and so do all the shifts of a row together. While the window changes once,
    the fit would lose `decay` of its fitness, as measured by what sweeps win back. At a given pace it is then
    ``decay / pace`` behind, and pays ``cost * pace`` in products of two rows for each event. The best balance is
    a square root, as for an economic order quantity. Operations are counted and no clock is read, so results
    repeat bit for bit.

    Sweeps out of turn take one each from an `allowance` that fills at the same pace, so no stream can force more.
    """

    effort: float
    pace: float
    decay: float
    per_row: float
    per_shift: float
    due: float
    allowance: float
    most_allowed: float

    def __init__(self, effort: float, rank: int) -> None:
        self.effort = effort
        self.allowance = rank + 1.0
        self.most_allowed = rank + 1.0
        self.pace = self.per_row = TOP_PACE

    def keep(self, cache: Cache) -> None:
        cache.numbers(
            "pace", self, pace=NATURAL, decay=NATURAL, per_row=ANY, per_shift=ANY, due=ANY, allowance=ANY
        )

    @expanded
    def ends(self, is_shift: bool) -> bool:
        """Tell whether one more event would make a sweep due."""
        return self.due + (self.per_shift if is_shift else self.per_row) > TIE

    @expanded
    def count(self, is_shift: bool) -> bool:
        """Count an event, and tell whether a sweep is due."""
        share = self.per_shift if is_shift else self.per_row
        self.due += share
        self.allowance += share
        return self.due > TIE

    @compiled
    def adjust(self, gain: float, n_products: float, n_rows: int, n_periods: int) -> None:
        """Follow a sweep that took `n_products` and won `gain` of its fitness."""
        n_rows = max(n_rows, 1)
        self.decay = gain + self.decay * max(1.0 - 1.0 / self.pace, 0.0)
        cost = n_products / (n_rows * (n_periods + 1))
        highest = TOP_PACE * (1.0 + min(self.decay, 1.0))
        self.pace = self.effort * min(math.sqrt(PRICE * (self.decay + LEAST_DECAY) / cost), highest)
        self.per_row = self.pace / n_rows
        self.per_shift = self.pace / (n_rows * n_periods)
        self.allowance = min(self.allowance, self.most_allowed)
