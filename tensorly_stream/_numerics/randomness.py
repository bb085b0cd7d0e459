"""Random numbers for kernels: the high bits of a 64-bit linear congruential generator."""

import numpy as np

from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.state import State, expanded

# Its powers spread whole-number lattices evenly, which suits both hashing and random numbers.
MULTIPLIER = np.uint64(0xD1342543DE82EF95)


@inlined
def draw(position: int, bound: int) -> tuple[int, np.uint64]:
    """Return a generator's next position, and an integer in ``[0, bound)``."""
    bits = np.uint64(position) * MULTIPLIER + np.uint64(1)
    return signed(bits), (bits >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32)


class Random(State):
    """A generator whose whole state is its `position`."""

    position: int

    def __init__(self, rng: np.random.Generator) -> None:
        self.position = int(rng.integers(2**63))

    @expanded
    def below(self, bound: int) -> int:
        """Return an integer in ``[0, bound)``."""
        self.position, number = draw(self.position, bound)
        return signed(number)

    @expanded
    def uniform(self) -> float:
        """Return a number in ``[0, 1)``."""
        return self.below(2**32) * 2.0**-32
