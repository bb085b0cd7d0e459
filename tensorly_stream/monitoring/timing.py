"""When in their steps rows arrive, and when the stream began.

A time within a step is a *fraction*, above 0 and at most 1.
"""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import signed
from tensorly_stream._compiled.state import Record, State, expanded
from tensorly_stream.monitoring.constants import ROW_MEMORY, SLACK

N_SECTORS = 64


class Sector(Record):
    """One of the equal parts of a step: the rows that came in it, and the sum of their fractions."""

    count: float
    total: float


class Timing(State):
    sectors: Annotated[np.ndarray, Sector.table()]
    #: The rows in `sectors`, all of which are halved now and then.
    n_counted: float
    #: The time of the earliest row, and the lowest and highest fraction in its step.
    first_lap: int
    first_phase: int
    first_low: float
    first_high: float

    def __init__(self) -> None:
        self.sectors = Sector.zeros(N_SECTORS)

    @expanded
    def add(self, fraction: float) -> None:
        sector = self.sectors[np.uint64(min(signed(fraction * N_SECTORS), N_SECTORS - 1))]
        sector.count += 1.0
        sector.total += fraction
        self.n_counted += 1.0
        if self.n_counted > ROW_MEMORY:
            self.n_counted *= 0.5
            for sector in self.sectors:
                keep_rolled()
                sector.count *= 0.5
                sector.total *= 0.5

    @expanded
    def add_to_first_step(self, lap: int, phase: int, fraction: float, is_new_step: bool) -> float:
        """Note a row of the earliest step. Return the share of that step which the stream has lasted."""
        if is_new_step or fraction < self.first_low:
            self.first_low = fraction
            self.first_lap = lap
            self.first_phase = phase
        self.first_high = fraction if is_new_step else max(self.first_high, fraction)
        # Rows that all come at one time are the totals of a whole step.
        is_whole = self.first_high - self.first_low < 1.0 / N_SECTORS
        return 1.0 if is_whole else 1.0 - self.first_low

    def share_by(self, fraction: float) -> float:
        """Return the share of a step's rows that usually come by a fraction of it."""
        cut = fraction + SLACK
        own = min(int(cut * N_SECTORS), N_SECTORS - 1)
        count, total = self.sectors[own].tolist()
        # Of the sector that is cut, enough rows are spread evenly after the cut to give the sector its mean.
        rest = (own + 1) / N_SECTORS - cut
        n_later = min(max(2.0 * (total - cut * count) / rest, 0.0), count) if rest > 0 else 0.0
        counts = self.sectors["count"]
        return min((counts[: own + 1].sum() - n_later) / max(counts.sum(), 1.0), 1.0)
