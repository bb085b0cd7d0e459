"""The scales and signs of the columns of factors, which CP leaves open."""

import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, load, maximum, minimum, splat, store

# A unit column is upside down if the sum of ``x |x|`` is below this. It is 1 if no entry is negative, and near 0
# for a column of either sign, which so keeps the one that it has.
_UPSIDE_DOWN = -0.5


class Units(NamedTuple):
    """What normalises the columns of a CP model's factors."""

    weights: np.ndarray
    #: Of shape (order, width): what each column is multiplied by.
    scales: np.ndarray
    #: Of shape (order, width, width): the Gram matrices afterwards.
    cosines: np.ndarray

    @classmethod
    def of(cls, grams: np.ndarray, signs: np.ndarray | None = None) -> "Units":
        """Find them from the stacked Gram matrices. `signs`, of the shape of `scales`, also flip columns."""
        order, width, _ = grams.shape
        scales = np.zeros((order, width)) if signs is None else signs.copy()
        units = cls(np.empty(width), scales, np.empty(grams.shape))
        _normalise(*units, grams)
        return units


@entry
def _normalise(weights: np.ndarray, scales: np.ndarray, cosines: np.ndarray, grams: np.ndarray) -> None:
    width = len(weights)
    for mode in range(len(grams)):
        for r in range(width):
            norm = math.sqrt(grams[mode, r, r]) if grams[mode, r, r] > 0 else 0.0
            weights[r] = weights[r] * norm if mode else norm
            scales[mode, r] = math.copysign(1.0 / norm, scales[mode, r]) if norm else 0.0
        for r in range(width):
            for column in range(0, width, LANES):
                cosine = (
                    load(grams[mode], r, column, LANES) * load(scales, mode, column, LANES) * scales[mode, r]
                )
                store(cosines[mode], r, column, minimum(maximum(cosine, -1.0), 1.0))


def balanced(lengths: np.ndarray, fixed_modes: Collection[int]) -> np.ndarray:
    """Return the norms (modes x rank) with the same products, in which all modes but the fixed ones are equal."""
    free = [mode for mode in range(len(lengths)) if mode not in fixed_modes]
    result = lengths.copy()
    result[free] = lengths[free].prod(axis=0) ** (1 / max(len(free), 1))
    return result


def upright_signs(
    factors: Mapping[int, np.ndarray], taker: int, shape: tuple[int, int], least: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the signs that turn columns the right way up and change no component, or None if all would be 1.

    They are of this `shape`, (order, width). A column of `factors` is flipped if its sum of ``x * |x|`` is below its
    number in `least`, and the mode `taker` takes all flips. Without `least`, the columns are to be parts of unit-norm
    ones: rows that are left out can then only keep a column as it is.
    """
    least = _upside_down(shape[1]) if least is None else least
    signs = np.empty(shape)
    signs.fill(1.0)
    n_flips = sum([_flip(signs, mode, taker, rows, least) for mode, rows in factors.items()])
    return signs if n_flips else None


@cache
def _upside_down(width: int) -> np.ndarray:
    return np.full(width, _UPSIDE_DOWN)


@entry
def _flip(signs: np.ndarray, mode: int, taker: int, rows: np.ndarray, least: np.ndarray) -> int:
    n_flips = 0
    for column in range(0, len(least), LANES):
        leanings = splat(0.0, LANES)
        for row in range(len(rows)):
            loadings = load(rows, row, column, LANES)
            leanings += loadings * maximum(loadings, 0.0 - loadings)
        store(signs, mode, column, leanings)
    for r in range(len(least)):
        is_flipped = signs[mode, r] < least[r]
        signs[mode, r] = -1.0 if is_flipped else 1.0
        signs[taker, r] *= signs[mode, r]
        n_flips += is_flipped
    return n_flips
