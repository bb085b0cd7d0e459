"""Random numbers for kernels: SplitMix64, whose whole state is one integer."""

import numpy as np

from tensorly_stream._core.state import State, expanded
from tensorly_stream.continuous.cells import GOLDEN


class Random(State):
    """A generator that Python can save and restore by its `position`."""

    position: int

    def __init__(self, rng: np.random.Generator) -> None:
        self.position = int(rng.integers(2**63))

    @expanded
    def bits(self) -> np.uint64:
        """Return 32 random bits."""
        z = np.uint64(self.position) + GOLDEN
        self.position = np.int64(z)
        z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return z >> np.uint64(32)

    @expanded
    def below(self, bound: int) -> int:
        """Return an integer in ``[0, bound)``."""
        return np.int64(self.bits() * np.uint64(bound) >> np.uint64(32))

    @expanded
    def uniform(self) -> float:
        """Return a number in ``[0, 1)``."""
        return np.int64(self.bits()) * 2.0**-32
