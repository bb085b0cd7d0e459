"""The one distribution behind intervals, scores and the bounds on what is learnt.

An amount that is never negative has a mean f and a *dispersion* d, which is its variance over its mean: 1 for Poisson
counts, and about the size of a clump otherwise. Its root is close to normal, as Anscombe showed:

    z = 2 * (sqrt(y + 3 d / 8) - sqrt(f + 3 d / 8)) / sqrt(d).

Far out, where scores lie, the root of the deviance is closer. Heavy tails are allowed for by Johnson's transform,
``asinh(k z) / k``, whose *tail* k**2 is 0 for a normal distribution.

The functions serve kernels, and most serve arrays too.
"""

import math
from typing import Any

import numpy as np
from scipy.special import xlogy

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring.constants import LIMIT, LITTLE, SLACK, TAIL_SLOPE

#: A number in a kernel, and a number or an array in Python.
Real = Any

_OFFSET = 3 / 8


@inlined
def median(a: float, b: float, c: float) -> float:
    """Return the middle one of three numbers, in a kernel."""
    return max(min(a, b), min(max(a, b), c))


@inlined
def first_spread(a: float, b: float, c: float) -> float:
    """Return a standard deviation from three numbers, one of which may be wild: twice the median's nearer gap."""
    middle = median(a, b, c)
    return 2.0 * min(middle - min(min(a, b), c), max(max(a, b), c) - middle)


@inlined
def deviation(amount: Real, mean: Real, dispersion: Real) -> Real:
    """Return z."""
    offset = _OFFSET * dispersion
    return 2.0 * (np.sqrt(amount + offset) - np.sqrt(mean + offset)) / np.sqrt(dispersion)


@inlined
def amount_at(z: Real, mean: Real, dispersion: Real) -> Real:
    """Undo `deviation`."""
    offset = _OFFSET * dispersion
    root = np.maximum(np.sqrt(mean + offset) + 0.5 * z * np.sqrt(dispersion), 0.0)
    return np.maximum(root * root - offset, 0.0)


@inlined
def surprise(amount: Real, mean: Real, dispersion: Real, least: Real) -> Real:
    """Return the root of the quasi-Poisson deviance. Even a series that never had any may have `least` clumps."""
    mean = np.maximum(mean, np.minimum(mean + least * dispersion, amount))
    deviance = amount * np.log((amount + MIN_SCALE) / (mean + MIN_SCALE)) - amount + mean
    return np.sqrt(np.maximum(2.0 * deviance / dispersion, 0.0))


@inlined
def with_tail(z: Real, tail: Real) -> Real:
    """Return the score of a distance of z standard deviations."""
    scale = np.sqrt(tail + SLACK)
    return np.log(scale * z + np.sqrt(1.0 + (scale * z) ** 2)) / scale


@inlined
def excess_of(z: float) -> float:
    """Return the bounded log ratio of a distance to ``LIMIT - 1``, or 0. Its mean measures a tail, as Hill's does."""
    return min(math.log(z / (LIMIT - 1.0)), 1.0) if z > LIMIT - 1.0 else 0.0


@inlined
def tail_from(excess: float) -> float:
    """Return the tail of distances with this mean `excess_of`."""
    return min(TAIL_SLOPE * excess, 1.0)


@inlined
def clump_tail(mean: Real, dispersion: Real) -> Real:
    """Return what to add to the tail of a count whose rows come in clumps as large as itself, such as sessions."""
    return 3.0 * LITTLE * (dispersion - 1.0) / (dispersion + mean)


def shortfall(count: np.ndarray, mean: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Return the root of the negative binomial deviance, for arrays. A count that varies a lot still seldom stops."""
    shape = mean / np.maximum(dispersion - 1.0, SLACK) + MIN_SCALE
    deviance = xlogy(count, count / (mean + MIN_SCALE)) + (count + shape) * np.log1p(
        (mean - count) / (count + shape)
    )
    return np.sqrt(np.maximum(2.0 * deviance, 0.0))
