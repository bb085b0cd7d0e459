"""What series of one kind and about one rate learn together: how far to trust each source, and how counts vary."""

import math

import numpy as np

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.constants import MOST_TRUST, POOL_MEMORY, POOL_PRIOR, TRUST_PRIOR

#: Columns of a pool: the trust in each source and in the recent level, the information behind each, and scatter.
TRUST, INFORMATION, SCATTER = range(0, 3 * (t.N_SOURCES + 1), t.N_SOURCES + 1)
WIDTH = SCATTER + t.N_SCATTER
#: The first band whose series have a row a tick or more.
FIRST_BUSY = 5


@inlined
def band_of(rate: float) -> int:
    """Return a series' pool among those of its kind: 0 if it is new, and then one for each factor of four."""
    band = 1 if rate > 0 else 0
    for edge in 1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0:
        band += rate >= edge
    return band


@inlined
def dispersion_at(excess: float, count: float) -> float:
    """Return the variance of a count over its mean, at least 1. The excess grows with the root, as in Taylor's law."""
    return 1.0 + max(excess, 0.0) * math.sqrt(1.0 + count)


@inlined
def excess_of(count: float, mean: float, dispersion: float, reach: float, has_gaps: bool) -> float:
    """Return one visit's weighted evidence of excess variance, with a squared error of at most `reach`.

    Steps without rows are never seen. Under Poisson noise they add ``mean**2 / expm1(mean)`` for each one with rows.
    """
    unseen = has_gaps * mean / (1.0 + mean * (1 / 2 + mean * (1 / 6 + mean * (1 / 24))))
    return (min((count - mean) ** 2, reach) - count + unseen) / (math.sqrt(1.0 + mean) * (dispersion + mean))


@inlined
def scatter(row: np.ndarray, pool: np.ndarray, column: int, weight: int, default: float) -> float:
    """Return one of a series' ratios of scatter, shrunk towards its pool's."""
    pooled = pool[SCATTER + weight] + 1.0
    above = row[t.SCATTER + column] * pooled + POOL_PRIOR * (pool[SCATTER + column] + default)
    return above / ((row[t.SCATTER + weight] + POOL_PRIOR) * pooled)


@kernel
def learn_trust(
    pool: np.ndarray, source: int, count: float, before: float, target: float, is_busy: bool
) -> float:
    """Learn how far to move an expected count towards a source's, by a Newton step on the Poisson likelihood.

    Returns where it had been moved to. A step without rows is never seen. For thin series, what those would add to
    the gradient is known: shares sum to one by every source.
    """
    trust, information = np.uint64(TRUST + source), np.uint64(INFORMATION + source)
    moved = before + pool[trust] * (target - before)
    if target != before and moved > 0:
        slope = (target - before) / moved
        gradient = slope * (count - moved if is_busy else count)
        # Half of the curvature is taken midway: at a start near zero it is so sharp that learning would stall.
        curvature = (
            2.0 * slope * (target - before) / (target + before) * (max(count, moved) if is_busy else count)
        )
        pool[information] = (1.0 - 1.0 / POOL_MEMORY) * pool[information] + curvature
        pool[trust] = min(max(pool[trust] + gradient / (pool[information] + TRUST_PRIOR), 0.0), MOST_TRUST)
    return moved
