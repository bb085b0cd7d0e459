"""A CP model of lower rank that is close to a given one, found without a look at the data.

Its factors are ``A_n @ W_n``, with a square *mix* ``W_n`` for each of the given factors ``A_n``. With ``G_n`` for
``A_n.T @ A_n``, ALS towards the given model then needs only small matrices::

    W_n = hadamard(G_m @ W_m for m != n) @ inverse(H_n)         H_n = hadamard(W_m.T @ G_m @ W_m for m != n)

It has two starts:

- Components leave one by one. Leaving out component r and solving for mode n anew loses
  ``(W_n.T @ G_n @ W_n)[r, r] / inverse(H_n)[r, r]``. Two halves of one pattern differ mostly in one mode, and there
  that loss is small: so they are joined, and neither is dropped.
- The given model's singular vectors. They help where three components do the work of two, so that none can leave.
"""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._numerics.tolerances import DEPENDENT, TIE
from tensorly_stream.models.algebra import hadamard, norms_of, pseudo_inverse, reciprocal

# The share of a diagonal that is added to it, so that equal components can be told to be spare.
_DIAGONAL_SHARE = 100 * DEPENDENT
_SWEEPS_AFTER_PRUNING = 2
_SWEEPS_FROM_VECTORS = 4


class Condensed:
    """The `mixes` ``W_n``, with their `crosses` ``G_n @ W_n`` and `grams`. Each is a stack with a matrix by mode."""

    def __init__(self, given: Sequence[np.ndarray]) -> None:
        width = len(given[0])
        self._given = given
        self._ridge = 1 + _DIAGONAL_SHARE * np.eye(width)
        self._is_left = np.ones(width, bool)
        self.mixes = np.tile(np.eye(width), (len(given), 1, 1))
        self.crosses = np.array(given)
        self.grams = np.array(given)

    @classmethod
    def by_pruning(cls, given: Sequence[np.ndarray], rank: int) -> "Condensed":
        """Condense a model, `given` by its Gram matrices, from the first start."""
        model = cls(given)
        for _ in range(len(given[0]) - rank):
            model._drop_one()
        model._sweep(_SWEEPS_AFTER_PRUNING)
        return model

    @classmethod
    def from_vectors(cls, given: Sequence[np.ndarray], rank: int) -> "Condensed":
        """Condense it from the second start."""
        model = cls(given)
        model._is_left[rank:] = False
        for mode in range(1, len(given)):
            model._set(mode, _mix_of_singular_vectors(given[mode], hadamard(given, mode)) * model._is_left)
        model._sweep(_SWEEPS_FROM_VECTORS)
        return model

    def explained(self) -> float:
        """Return how much of the given model's squared norm this one explains."""
        return hadamard(self.grams).sum()

    def normalized_mixes(self, scaled: int) -> np.ndarray:
        """Return mixes that put the components first, with unit norms in all modes but `scaled`."""
        norms = norms_of(self.grams)
        scales = reciprocal(norms)
        scales[scaled] = hadamard(norms, scaled)
        return (self.mixes * scales[:, None]).take(np.argsort(~self._is_left, kind="stable"), axis=2)

    def _drop_one(self) -> None:
        """Leave out the component that is missed least, and let one mode make up for it."""
        diagonals = np.array([self._inverse(mode).diagonal() for mode in range(len(self.grams))])
        losses = np.where(self._is_left, self.grams.diagonal(0, 1, 2) * reciprocal(diagonals), np.inf)
        mode, gone = divmod(int(np.argmax(losses <= TIE * max(losses.min(), 0.0))), len(self._is_left))
        self._is_left[gone] = False
        for matrices in self.mixes, self.crosses, self.grams:
            matrices[:, :, gone] = 0.0
        self.grams[:, gone] = 0.0
        self._solve(mode)

    def _sweep(self, n_sweeps: int) -> None:
        for mode in n_sweeps * list(range(len(self.grams))):
            self._solve(mode)

    def _solve(self, mode: int) -> None:
        self._set(mode, hadamard(self.crosses, mode).dot(self._inverse(mode)))

    def _set(self, mode: int, mix: np.ndarray) -> None:
        self.mixes[mode] = mix
        mix.T.dot(self._given[mode].dot(mix, self.crosses[mode]), self.grams[mode])

    def _inverse(self, mode: int) -> np.ndarray:
        return pseudo_inverse(hadamard(self.grams, mode) * self._ridge)


def _mix_of_singular_vectors(gram: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the mix that gives the eigenvectors of ``A @ others @ A.T``, largest first, where ``A.T @ A = gram``."""
    values, vectors = np.linalg.eigh(gram)
    root = vectors * np.sqrt(np.maximum(values, 0.0))
    values, vectors = np.linalg.eigh(root.T @ others @ root)
    scales = reciprocal(values * (values > DEPENDENT * values[-1]))
    return (others @ root @ vectors * scales)[:, ::-1]
