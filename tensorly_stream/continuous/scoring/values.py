"""Is this value usual for its cell? A track of the cell's values, with their spread and their tail."""

import math

import numpy as np

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.continuous.scoring import track
from tensorly_stream.continuous.scoring.constants import (
    FLAT_SPREAD,
    LARGEST_EXCESS,
    LIMIT,
    NORMAL_EXCESS,
    NORMAL_SHARE,
    POOL_MEMORY,
    ROUNDING,
    SPREAD_MEMORY,
    TAIL_MEMORY,
    TAIL_PRIOR,
    TAIL_SLOPE,
    TAIL_START,
)
from tensorly_stream.continuous.scoring.tails import limit_for, to_score
from tensorly_stream.continuous.scoring.track import (
    COUNT,
    FAR,
    IS_SIGNED,
    LEVEL,
    NEAR,
    NOISE,
    RAW,
    WEIGHT,
    uncertainty,
)

# Further columns of a track of values. Spreads are mean absolute errors, scaled to a normal's standard deviation.
# EXCESS is the mean log ratio in the tail, less a normal's. RUN counts the latest values in a row that were beyond
# the limit, with the sign of their side.
# FINENESS is one over the smallest step that there has been from the LAST value, or 0.
SPREAD, FAR_SPREAD, EXCESS, LAST, FINENESS, RUN = range(track.WIDTH, track.WIDTH + 6)
#: For a cell: the step of its last row, and by how much the sum of a step's errors exceeds that of independent ones.
LAST_STEP, INFLATION, N_INFLATIONS, WIDTH = range(RUN + 1, RUN + 5)
# Until a track has started, its first values wait here.
FIRST, SECOND = EXCESS, RUN
#: The track of every value has no use for those, and keeps the mean excess of all cells there.
POOLED_EXCESS, N_POOLED = INFLATION, N_INFLATIONS
#: A track starts from the median of this many values, so that a wild one among them leaves no trace.
N_FIRST = 3
TO_NORMAL = math.sqrt(math.pi / 2)


@inlined
def spread(row: np.ndarray, ahead: float) -> float:
    """Return the standard deviation of the value just predicted."""
    near = row[SPREAD]
    return (near + max(row[FAR_SPREAD] - near, 0.0) * uncertainty(ahead)) * math.sqrt(row[NOISE])


@inlined
def floored(row: np.ndarray, deviation: float, value: float, expected: float) -> float:
    """Return a standard deviation that is no finer than the values, which matters where they mostly repeat."""
    size = max(abs(value), abs(expected), MIN_SCALE)
    return max(deviation, size / max(1.0 / FLAT_SPREAD, row[FINENESS] * size))


@inlined
def guarded(row: np.ndarray, deviation: float, value: float) -> float:
    """Return the standard deviation that bounds what is learnt from a value, which must not widen its own bound.

    Its size counts only where the track has none to go by, as for rain, and has moved before.
    """
    expected = row[NEAR]
    has_precedent = (row[FINENESS] > 0) & ((value - expected) * row[RUN] >= 0)
    is_loose = deviation >= FLAT_SPREAD * abs(expected)
    return floored(row, deviation, value if has_precedent & is_loose else expected, expected)


@inlined
def tail(row: np.ndarray, every: np.ndarray) -> float:
    """Return the tail that a track has shown, or else the others have, and that the doubt about its spread adds."""
    n_own = min(row[COUNT], TAIL_MEMORY)
    excess = (n_own * row[EXCESS] + TAIL_PRIOR * every[POOLED_EXCESS]) / (n_own + TAIL_PRIOR)
    return TAIL_SLOPE * max(excess, 0.0) + 1.0 / min(max(row[COUNT] - 2.0, 1.0), SPREAD_MEMORY)


@kernel
def observe(
    row: np.ndarray,
    every: np.ndarray,
    means: np.ndarray,
    places: np.ndarray,
    value: float,
    deviation: float,
) -> tuple[float, float]:
    """Learn the spread and the tail from the value just predicted, with standard deviation `deviation`.

    Returns the value within its limit, and as the track is to learn it, which for a run of outliers is further out.
    """
    step, deviation = abs(value - row[LAST]), guarded(row, deviation, value)
    if row[COUNT] and step > ROUNDING * abs(value) and step * row[FINENESS] < 1.0:
        row[FINENESS] = min(1.0 / step, 1.0 / MIN_SCALE)
    row[LAST] = value
    if row[COUNT] < N_FIRST:
        _start(row, value)
        return row[NEAR], value
    error = value - row[NEAR]
    distance, side = abs(error) / deviation, math.copysign(1.0, error)
    bounded, learnt, run, excess = error, value, 0.0, 0.0
    if distance > TAIL_START:
        limit = limit_for(tail(row, every)) if distance > LIMIT else LIMIT
        run = max(side * row[RUN], 0.0)
        # While the spread is in doubt, even normal values lie far out.
        sure = to_score(distance, 1.0 / (row[COUNT] - 2.0))
        if not run and sure > TAIL_START:
            excess = (min(math.log(sure / TAIL_START), LARGEST_EXCESS) - NORMAL_EXCESS) / NORMAL_SHARE
        if distance > limit:
            bounded = side * limit * deviation
            reach = abs(bounded) * 2.0**run
            for place in places:  # What came at this time in the last turn too is no accident.
                if not run and place >= 0 and means[place, WEIGHT] > 0:
                    reach = max(reach, side * (means[place, RAW] - row[NEAR]))
            learnt = row[NEAR] + side * min(reach, abs(error))
        is_repeated = not run and abs(value - learnt) < abs(learnt - row[NEAR] - bounded)
        run = side * (run + 1.0) if distance > limit and not is_repeated else 0.0
    row[RUN] = run
    row[EXCESS] += (excess - row[EXCESS]) / min(row[COUNT], TAIL_MEMORY)
    if row.ctypes.data != every.ctypes.data:
        every[N_POOLED] = min(every[N_POOLED] + 1.0, POOL_MEMORY / NORMAL_SHARE)
        every[POOLED_EXCESS] += (excess - every[POOLED_EXCESS]) / (every[N_POOLED] + TAIL_PRIOR)
    unit, gain = TO_NORMAL / math.sqrt(row[NOISE]), 1.0 / min(row[COUNT] - 1.0, SPREAD_MEMORY)
    row[SPREAD] += gain * (unit * abs(bounded) - row[SPREAD])
    row[FAR_SPREAD] += gain * (unit * abs(row[NEAR] + bounded - row[FAR]) - row[FAR_SPREAD])
    return row[NEAR] + bounded, learnt


@inlined
def _start(row: np.ndarray, value: float) -> None:
    row[COUNT] += 1.0
    row[IS_SIGNED] = row[IS_SIGNED] or value < 0
    if row[COUNT] == 1:
        row[FIRST] = row[LEVEL] = value
    elif row[COUNT] == 2:
        row[SECOND], row[LEVEL] = value, 0.5 * (row[FIRST] + value)
    else:
        low, high = min(row[FIRST], row[SECOND]), max(row[FIRST], row[SECOND])
        row[LEVEL] = median = min(max(value, low), high)
        row[FIRST] = row[SECOND] = 0.0
        row[SPREAD] = row[FAR_SPREAD] = 2.0 * min(median - min(low, value), max(high, value) - median)
