"""What is known of every series, thin or regular. It changes only in steps in which the series has rows.

    share = faded sum of its amounts / faded sum of the stream's magnitudes,
    dispersion = faded sum of its squared errors / faded sum of its magnitudes, shrunk to that of its kind.

Sums fade by *ticks*, the steps in which the stream has rows, so a series is brought up to date by one factor.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import signed
from tensorly_stream._compiled.state import Record, State, compiled, expanded
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import FEW, POOL_MEMORY, PRIOR
from tensorly_stream.monitoring.series import CELL, Series


class Share(Record):
    #: The tick as of which its sums are faded.
    tick: int
    #: One more than its slot, or 0 if it is thin.
    slot: int
    #: Its amounts, and their magnitudes.
    mass: float
    size: float
    #: The stream's size from before its first row.
    size_before: float
    #: The steps in which it had rows, and its squared errors in those.
    n_active: float
    squares: float
    #: The cells with rows that it has had, summed over the steps. Only the track of rows counts them.
    n_cells: float
    #: Its latest step with rows, and a bit for each of the steps before that, which is set if it had rows then.
    step: int
    earlier_steps: int
    #: The faded number of its steps with rows that *repeat*: it also had some in the tick before, or one shortest cycle
    #: before. Any other step with rows halves this. For means, every step repeats.
    regularity: float
    has_fractions: int
    #: Whether it stands for series that were joined when the table was pruned. It then stays thin.
    is_joined: int
    #: The latest mean of a thin series.
    latest: float


class SharedShare(Record):
    """The sums of `Share` over the thin series of one kind."""

    mass: float
    n_active: float
    squares: float


class Shares(State):
    calendar: Calendar
    series: Series
    #: Whether amounts are means. A series then has a mean and a variance, in place of a share and a dispersion.
    is_mean: int
    table: Annotated[np.ndarray, Share.table()]
    pools: Annotated[np.ndarray, SharedShare.table()]
    n_ticks: int

    def __init__(self, calendar: Calendar, series: Series, is_mean: bool, is_used: bool) -> None:
        self.calendar = calendar
        self.series = series
        self.is_mean = is_mean
        self.table = Share.zeros(series.limit * is_used)
        self.pools = SharedShare.zeros(series.n_modes + 2)

    def faded(self, name: str) -> np.ndarray:
        """Return one of the sums for all series, as of now."""
        table = self.table[: self.series.size]
        return table[name] * np.exp(2.0 * (table["tick"] - self.n_ticks) / self.calendar.memory)

    @compiled
    def fade_since(self, tick: int) -> float:
        return math.exp(2.0 * (tick - self.n_ticks) / self.calendar.memory)

    @expanded
    def share(self, position: int) -> float:
        own = self.table[position]
        return own.mass * self.fade_since(own.tick) / self.table[0].size if own.mass else 0.0

    @compiled
    def dispersion(self, position: int) -> float:
        own = self.table[position]
        pool = self.pools[self.series.kinds[position]]
        prior = FEW / pool.n_active if pool.n_active else 0.0
        weight = own.n_active + prior * pool.n_active if self.is_mean else own.size + prior * pool.mass
        found = (own.squares + prior * pool.squares) / weight if weight else 0.0
        return max(found, MIN_SCALE if self.is_mean or own.has_fractions else 1.0)

    @expanded
    def tick(self) -> float:
        """Begin a step with rows. Return the stream's size before it."""
        self.n_ticks += 1
        fade = self.fade_since(self.n_ticks - 1)
        for kind in range(len(self.pools)):
            pool = self.pools[kind]
            # A pool of many series soon forgets those of the stream's first steps, when all were thin.
            kept = fade * POOL_MEMORY / (POOL_MEMORY + pool.n_active / PRIOR)
            pool.mass *= kept
            pool.n_active *= kept
            pool.squares *= kept
        return self.table[0].size * fade

    @expanded
    def add(
        self, position: int, step: int, amount: float, square: float, size_before: float, fade: float
    ) -> None:
        """Add a series' amount and its squared error in this tick. `fade` is that since its last."""
        own = self.table[position]
        if not own.slot and self.n_ticks > 1 and (own.n_active or not self.is_mean):
            pool = self.pools[self.series.kinds[position]]
            pool.mass += abs(amount)
            pool.n_active += 1.0
            pool.squares += square
        own.mass = own.mass * fade + amount
        own.size = own.size * fade + abs(amount)
        own.size_before = own.size_before * fade if own.n_active else size_before
        own.n_active = own.n_active * fade + 1.0
        own.squares = own.squares * fade + square
        own.n_cells *= fade
        waited = step - own.step
        own.earlier_steps = (
            (own.earlier_steps << 1 | 1) << (waited - 1) if 0 < waited < 64 and own.tick else 0
        )
        lag = signed(self.calendar.shortest) if self.calendar.shortest < 64 else 1
        repeats = self.is_mean or (0 < own.tick == self.n_ticks - 1) or own.earlier_steps >> (lag - 1) & 1
        own.regularity *= self.fade_of_regularity(own.tick)
        own.regularity = own.regularity + (1.0 if own.tick else 0.0) if repeats else own.regularity / 2.0
        own.step = step
        own.tick = self.n_ticks

    @expanded
    def count_cells(self, present: np.ndarray) -> None:
        """Count the cells among the series of this tick, which have all been added."""
        for position in present:
            if self.series.kinds[position] == CELL:
                self.table[position].n_cells += 1.0
                for total in self.series.totals[position]:
                    keep_rolled()
                    self.table[total].n_cells += 1.0

    @expanded
    def fade_of_regularity(self, tick: int) -> float:
        """Return about ``exp(-ticks since / memory)``, where the memory is a few regular gaps."""
        root = 1.0 + (self.n_ticks - tick) / (2.0 * FEW * self.calendar.regular_gap)
        return 1.0 / (root * root)
