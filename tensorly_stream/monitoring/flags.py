"""A bounded log of what stood out, from which incidents are made."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.state import Record, State, compiled, expanded
from tensorly_stream._core.limits import MAX_FLAGS

#: Files keep a reason by its number, so a new one goes last.
REASONS = ("rate", "burst", "value", "peers", "mix")
RATE, BURST, VALUE, PEERS, MIX = range(len(REASONS))
#: The reasons whose ``observed`` and ``expected`` are numbers of rows.
COUNTED = (RATE, BURST)


class Flag(Record):
    """One series in one step."""

    step: int
    #: Where in the step it last stood out.
    fraction: float
    series: int
    score: float
    reason: int
    observed: float
    expected: float


class Flags(State):
    """A ring: flag number n is at ``n % MAX_FLAGS``, until a later one takes its place."""

    ring: Annotated[np.ndarray, Flag.table()]
    n_flags: int

    def __init__(self) -> None:
        self.ring = np.zeros(MAX_FLAGS, Flag.dtype)

    @compiled
    def add(
        self, step: int, series: int, score: float, reason: int, observed: float, expected: float
    ) -> None:
        flag = self.numbered(self.n_flags)
        flag.step = step
        flag.fraction = 1.0
        flag.series = series
        flag.score = score
        flag.reason = reason
        flag.observed = observed
        flag.expected = expected
        self.n_flags += 1

    @expanded
    def numbered(self, number: int) -> Flag:
        return self.ring[number % MAX_FLAGS]

    @expanded
    def holds(self, number: int, series: int) -> bool:
        """Tell whether a flag is still in the ring, and is of this series."""
        return number >= max(self.n_flags - MAX_FLAGS, 0) and self.numbered(number).series == series

    def kept(self) -> np.ndarray:
        """Return the flags, in no order. This is not a copy."""
        return self.ring[: self.n_flags]
