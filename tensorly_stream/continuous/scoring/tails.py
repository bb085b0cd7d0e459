"""Distances in standard deviations, and the scores that they make where tails are heavy.

A `tail` is 0 for a normal distribution. For values it is one over the degrees of freedom of Student's t. For counts it
is the square of the scale in Johnson's transform, ``asinh(k z) / k``, which leaves a flood far above a busy hour.
"""

import math

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._core.limits import MAX_VALUE
from tensorly_stream.continuous.scoring.constants import CLUMP_TAIL, LEAST_RATE, LIMIT, WIDEST_LIMIT


@inlined
def to_score(distance: float, tail: float) -> float:
    """Return the normal deviate that is about as rare as `distance` is under Student's t."""
    return math.sqrt(math.log1p(min(distance, MAX_VALUE) ** 2 * tail) / tail)


@inlined
def limit_for(tail: float) -> float:
    """Return the distance up to which an observation is learnt in full."""
    return min(math.sqrt(math.expm1(LIMIT * LIMIT * tail) / tail), WIDEST_LIMIT)


@inlined
def count_limit_for(tail: float) -> float:
    return min(math.sinh(LIMIT * math.sqrt(tail)) / math.sqrt(tail), WIDEST_LIMIT)


@inlined
def clump_tail(usual: float, dispersion: float) -> float:
    """Return what to add to the tail of a count whose rows come in clumps as large as itself, such as sessions."""
    return CLUMP_TAIL * (dispersion - 1.0) / (dispersion + usual)


@kernel
def excess_score(
    count: float, usual: float, dispersion: float, span: float, tail: float, best: float
) -> float:
    """Score a count over `span` steps by its quasi-Poisson deviance, or 0 if that is plainly below `best`."""
    usual += LEAST_RATE * span * dispersion
    excess = count - usual
    if excess <= 0 or excess * excess <= best * best * dispersion * usual:
        return 0.0
    square = max(2.0 * tail * (count * math.log(count / usual) - excess) / dispersion, 0.0)
    return math.log(math.sqrt(square) + math.sqrt(1.0 + square)) / math.sqrt(tail)
