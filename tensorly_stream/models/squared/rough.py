"""Sweeps in float32, for as long as a fit is far from the limits of that precision.

Twice the components then fit in a vector and in the cache. Only storage and the MTTKRP are rough: Gram matrices and
solves stay in float64.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensorly_stream._compiled.lanes import aligned_empty
from tensorly_stream.models.algebra import hadamard, norms_of, reciprocal
from tensorly_stream.models.squared.loop import ALS, Tensor
from tensorly_stream.models.squared.sparse import SparseTensor

# A gain must be this share of the components' squared norms to stand above the rounding of rough sweeps.
_RESOLUTION = 1e-7
# Entries from which rough sweeps save more than their copies cost.
_ENTRIES_FOR_FLOAT32 = 2**16
# About the norm of a rough tensor. With unit columns in all modes but one, nothing overflows or is flushed to zero.
_NORM = 2.0**20


def roughened(tensor: Tensor | None) -> SparseTensor | None:
    """Return a multiple of `tensor` for factors of float32, or None if that is not worth it."""
    if isinstance(tensor, SparseTensor) and tensor.n_entries >= _ENTRIES_FOR_FLOAT32:
        return tensor.in_float32(2.0 ** round(math.log2(_NORM / tensor.squared_norm**0.5)))
    return None


class RoughALS(ALS):
    """Sweeps over `modes` in the place of `exact`, which has no past and no penalty. `fetch` brings that up to date."""

    def __init__(self, exact: ALS, tensor: SparseTensor, modes: Sequence[int]) -> None:
        assert exact.tensor is not None
        self._exact = exact
        self._modes = modes
        self._ratio = tensor.squared_norm / exact.tensor.squared_norm
        norms = [norms_of(gram) for gram in exact.grams]
        #: For each mode, what a column of `exact` is multiplied by.
        self._scales = [reciprocal(norm) for norm in norms]
        self._scales[modes[0]] = self._ratio**0.5 * hadamard(norms, modes[0])
        # A signed first factor is solved for from nothing. Its start may have any scale, and would not fit float32.
        scales = list(self._scales)
        if not exact.is_non_negative(modes[0]):
            scales[modes[0]] = np.zeros_like(scales[modes[0]])
        factors = [
            np.multiply(rows, scale, out=aligned_empty(rows.shape, np.float32))
            for rows, scale in zip(exact.factors, scales, strict=True)
        ]
        super().__init__(tensor, factors, exact.rank, exact.non_negative_modes)
        self.grams = [gram * scale * scale[:, None] for gram, scale in zip(exact.grams, scales, strict=True)]

    def explained(self, solved: int) -> float:
        return super().explained(solved) / self._ratio

    def resolves(self, gain: float) -> bool:
        """Tell whether such a rise of `explained` is more than rounding."""
        return bool(gain > _RESOLUTION * hadamard(self.grams).trace() / self._ratio)

    def fetch(self) -> None:
        for mode in self._modes:
            scale = reciprocal(self._scales[mode])
            np.multiply(self.factors[mode], scale, out=self._exact.factors[mode])
        self._exact.measure(self._modes)
