"""What an update of the default model fits: the faded old model plus the call's entries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.squared.past import Past
from tensorly_stream.models.algebra import inner, squared_norm
from tensorly_stream.models.squared.loop import Tensor, overlap

# Below this share of the largest weight a component is dropped: its square would underflow and its inverse overflow.
_VANISHING_WEIGHT = 1e-30
# Up to this many rows without entries, solving for each is cheaper than for the matrix that stands for them.
_FEW_IDLE_ROWS = 256


class UpdateProblem(NamedTuple):
    """All that a solver is given."""

    settings: Settings
    tensor: Tensor
    past: Past
    #: The Gram matrices of the past's whole factors, of shape (order, width, width).
    grams: np.ndarray
    #: The squared norm of the past plus the tensor.
    total: float
    #: For each mode, the indices of the rows held. Those of `tensor.used` come first.
    held: list[np.ndarray]
    old_shape: tuple[int, ...]
    #: Whether some entry lies in a cell of the old shape.
    overlaps: bool
    #: The modes that gain rows.
    grown: list[int]
    #: The only one of those, or else the last mode.
    time: int
    #: It decides all random numbers.
    seed: tuple[int, int]

    @classmethod
    def of(cls, model: GrowingModel, tensor: Tensor, shape: Sequence[int]) -> "UpdateProblem":
        """Return the problem of adding `tensor` to a model, which grows to `shape`."""
        settings = model.settings
        old_shape = model.shape
        held = list(map(_rows_to_hold, tensor.used, shape))
        grams = np.array([factor.gram for factor in model.factors])
        rows = [factor.take(indices) for factor, indices in zip(model.factors, held, strict=True)]
        rest = [
            None if len(part) == size else gram - inner(part, part, settings.summary_rank)
            for part, size, gram in zip(rows, shape, grams, strict=True)
        ]
        weights = model.weights * settings.forgetting
        weights[weights < _VANISHING_WEIGHT * max(weights.max(), tensor.squared_norm**0.5)] = 0.0
        total = squared_norm(weights, grams) + tensor.squared_norm
        if overlaps := tensor.reaches_into(old_shape):
            total += 2 * overlap(tensor, rows) @ weights
        grown = [mode for mode, size in enumerate(old_shape) if shape[mode] > size]
        time = grown[0] if len(grown) == 1 else len(shape) - 1
        past = Past(weights, rows, rest)
        return cls(
            settings, tensor, past, grams, total, held, old_shape, overlaps, grown, time, model.next_seed
        )


def _rows_to_hold(used: np.ndarray, size: int) -> np.ndarray:
    """Return the rows to solve one by one: those with entries, and all others too if they are few."""
    if size == len(used) or size > 2 * len(used) + _FEW_IDLE_ROWS:
        return used
    others = np.ones(size, bool)
    others[used] = False
    return np.concatenate([used, others.nonzero()[0]])
