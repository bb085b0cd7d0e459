"""Knows a pattern again by its labels, whichever position in the factors it has.

Two `signatures` are alike by the product of their cosines over the modes. A pattern is remembered by the sum of the
signatures under which it was seen, so a noisy first sight fades, and a component that slowly turns into something
else stops being the same.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._core.archive import take_array
from tensorly_stream.continuous.signatures import SKETCH_SIZE

#: A component is a known pattern if they are at least so alike.
LEAST_LIKENESS = 0.7
# So many patterns are remembered for each component. The first to go is the one seen least often for its age,
# so that the passing shapes of spare components do not push out a pattern that pauses.
_MEMORY = 4


class Patterns(NamedTuple):
    """The patterns that are remembered, the one seen most lately first."""

    numbers: np.ndarray
    #: The sums of their signatures, of shape (n_modes, n_patterns, SKETCH_SIZE).
    sums: np.ndarray

    @classmethod
    def none(cls, n_modes: int) -> "Patterns":
        return cls(np.empty(0, np.int64), np.empty((n_modes, 0, SKETCH_SIZE)))

    def followed(self, signatures: np.ndarray, first_number: int) -> tuple[np.ndarray, "Patterns"]:
        """Return the number of each component, and the memory after seeing them.

        A component that is no known pattern gets `first_number` plus its position.
        """
        rank = signatures.shape[2]
        norms = np.sqrt(np.einsum("mpw,mpw->mp", self.sums, self.sums)).prod(axis=0)
        overlaps = self.sums @ signatures
        likeness = np.abs(overlaps.prod(axis=0)) / norms[:, None]
        likeness[likeness < LEAST_LIKENESS] = 0.0
        # Spare components split a pattern into near twins. When they join again, the number seen most often wins.
        n_sightings = norms ** (1 / len(signatures))
        known, positions = linear_sum_assignment(likeness**4 * np.sqrt(n_sightings)[:, None], maximize=True)
        is_same = likeness[known, positions] > 0
        known = known[is_same]
        positions = positions[is_same]

        numbers = np.arange(first_number, first_number + rank)
        numbers[positions] = self.numbers[known]
        sums = signatures.transpose(0, 2, 1).copy()
        sums[:, positions] += self.sums[:, known] * np.sign(overlaps[:, known, positions, None])

        is_unseen = np.ones(len(self.numbers), bool)
        is_unseen[known] = False
        seen = np.flatnonzero(signatures.any(axis=1).all(axis=0))
        unseen = np.flatnonzero(is_unseen)
        claims = n_sightings[unseen] / (1.0 + np.arange(len(unseen)))
        unseen = unseen[np.sort(np.argsort(-claims, kind="stable")[: _MEMORY * rank - len(seen)])]
        memory = Patterns(
            np.concatenate([numbers[seen], self.numbers[unseen]]),
            np.concatenate([sums[:, seen], self.sums[:, unseen]], axis=1),
        )
        return numbers, memory

    def export(self, sizes: list[int]) -> dict[str, np.ndarray]:
        """Return the arrays to save. Past the size of the largest mode, signatures are zero."""
        return {"patterns.numbers": self.numbers, "patterns.signatures": self.sums[:, :, : max(sizes)]}

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray], sizes: list[int], rank: int) -> "Patterns":
        numbers = take_array(arrays, "patterns.numbers", np.int64, (None,), 0)
        sums = np.zeros((len(sizes), min(len(numbers), _MEMORY * rank), SKETCH_SIZE))
        used = sums[:, :, : max(sizes)]
        used[...] = take_array(arrays, "patterns.signatures", np.float64, used.shape)
        if len(numbers) != sums.shape[1] or not sums.any(axis=2).all():
            raise ValueError("a pattern has no signature")
        return cls(numbers, sums)
