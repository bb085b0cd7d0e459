"""Streams whose rows come many at one instant, such as whole slices of readings."""

import numpy as np

from tensorly_stream._compiled.state import State, expanded
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream._numerics.tolerances import TIE
from tensorly_stream.continuous.solvers.cache import ANY, NATURAL, Cache
from tensorly_stream.continuous.solvers.refresh.constants import CROWD
from tensorly_stream.continuous.window.window import Window


class Instants(State):
    """Counts the arrivals that share a time, to tell when the window is halfway through an instant.

    It is then torn: some rows have shifted and others not, or half a slice is missing. A fit to that would give up
    real patterns for the tear. Nothing marks an instant's last row, and a result may not depend on where calls end.
    So an instant is expected to bring as many rows as the smaller of the last two that had any.
    """

    lap: int
    phase: int
    n_now: int
    n_last: int
    n_expected: int

    def keep(self, cache: Cache) -> None:
        cache.numbers("instants", self, lap=ANY, phase=ANY, n_now=NATURAL, n_last=NATURAL, n_expected=NATURAL)

    def adopt(self, window: Window) -> None:
        """Count the latest arrivals among the rows of a window."""
        times = window.rows(max(window.n_periods - 2, 0))[0]
        never = np.iinfo(np.int64).min
        counts = []
        for _ in range(2):
            is_latest = times[:, LAP] == times[:, LAP].max(initial=never)
            is_latest &= times[:, PHASE] == times[is_latest, PHASE].max(initial=never)
            counts.append(int(np.count_nonzero(is_latest)))
            times = times[~is_latest]
        self.n_now, self.n_last = counts
        self.lap = window.lap
        self.phase = window.phase

    @expanded
    def may_be_crowded(self, per_row: float) -> bool:
        """Tell whether this instant or the next is expected to bring many rows, and enough to make a sweep due."""
        n_rows = max(self.n_expected, min(self.n_now, self.n_last))
        return (n_rows >= CROWD) & (n_rows * per_row > TIE)

    @expanded
    def count(self, window: Window, is_arrival: bool) -> bool:
        """Count the current event, and tell whether it is the first of its instant."""
        is_first = (window.lap != self.lap) | (window.phase != self.phase)
        has_ended = is_first & (self.n_now > 0)
        self.n_expected = min(self.n_now, self.n_last) if has_ended else self.n_expected
        self.n_last = self.n_now if has_ended else self.n_last
        self.n_now = (0 if is_first else self.n_now) + is_arrival
        self.lap = window.lap
        self.phase = window.phase
        return is_first
