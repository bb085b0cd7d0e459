"""How widely values vary. A *spread* is their mean absolute error, scaled to a normal's standard deviation:

    spread += (sqrt(pi / 2) * |error| - spread) / memory,   with errors cut off at twice the limit.

The spread of a signal that mostly repeats is at least its finest step so far, or else `FLAT_SPREAD` of its size.
"""

import math

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._compiled.state import Record
from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.constants import (
    FEW,
    FLAT_SPREAD,
    LIMIT,
    LONGEST_MEMORY,
    PATIENCE,
    POOL_MEMORY,
    SLACK,
)
from tensorly_stream.monitoring.distribution import excess_of, first_spread, median, tail_from, with_tail

#: A spread starts from the median of this many values, so that a wild one among them leaves no trace.
N_FIRST = 3
_TO_NORMAL = math.sqrt(math.pi / 2)


class Spread(Record):
    """The values of one cell, or of the whole stream."""

    count: float
    #: A mean that outliers barely move.
    centre: float
    spread: float
    #: The mean of `excess_of`.
    excess: float
    last: float
    #: The latest values in a row that were far out, and the excess of the first. Such a run is one piece of evidence
    #: about the tail when it ends, or none if it has proved a change of level.
    n_outside: float
    pending: float
    #: The runs of several values so far. After a few they are the signal's nature, as rain's are, and count in full.
    n_runs: float
    #: The smallest step from one value to the next, or 0.
    finest_step: float


@inlined
def floored(own: Spread, spread: float, size: float) -> float:
    floor = FLAT_SPREAD * size
    return max(max(spread, min(floor, own.finest_step) if own.finest_step else floor), MIN_SCALE)


@inlined
def tail_of(own: Spread, shared_excess: float) -> float:
    """Return the tail that some values have shown, shrunk to that of all cells, plus the doubt about their spread."""
    n_own = min(own.count, POOL_MEMORY)
    excess = (n_own * own.excess + LONGEST_MEMORY * shared_excess) / (n_own + LONGEST_MEMORY)
    return tail_from(excess) + (N_FIRST - 1.0) / min(own.count - (N_FIRST - 1.5), LONGEST_MEMORY)


@kernel
def value_score(own: Spread, error: float, spread: float, shared_excess: float, best: float) -> float:
    """Return the score of an error, or 0 if that is plainly below `best`."""
    if own.count < N_FIRST or error <= spread * best:
        return 0.0
    return with_tail(min(error / spread, MAX_VALUE), tail_of(own, shared_excess))


@kernel
def observe(own: Spread, value: float, error: float, noise: float) -> float:
    """Learn from a value, whose error is expected to be `noise` times the usual.

    Return the excess that it adds to the tail of all cells. There a run counts at once, so that the first cells to
    leave a long rest, as shops do when they open, prepare the others for it. It is taken back if it proves a change
    of level.
    """
    step = abs(value - own.last)
    # A value must not widen its own bound, unless the signal has moved before and, like rain, has no size to go by.
    is_sizeless = own.spread >= FLAT_SPREAD * abs(own.centre)
    has_precedent = own.finest_step > 0 and value * own.last >= 0
    size = abs(value) if is_sizeless and has_precedent else 0.0
    spread = floored(own, own.spread * noise, max(abs(own.centre), size))
    if own.count and step > SLACK * abs(value) and (step < own.finest_step or not own.finest_step):
        own.finest_step = step
    own.count += 1.0
    excess = shared_excess = 0.0
    if own.count < N_FIRST:
        own.centre = value if own.count == 1 else own.centre
    elif own.count == N_FIRST:
        own.spread = first_spread(own.centre, own.last, value)
        own.centre = median(own.centre, own.last, value)
    else:
        gain = 1.0 / min(own.count - 1.0, LONGEST_MEMORY)
        reach = 2.0 * LIMIT * spread
        if error > (LIMIT / 2 if own.n_outside else LIMIT - 1.0) * spread:
            if not own.n_outside:
                own.pending = shared_excess = excess_of(error / spread)
            own.n_outside += 1.0
            own.n_runs += own.n_outside == 2
        else:
            has_moved = own.n_outside >= PATIENCE and abs(value - own.centre) > step
            excess = own.pending * (own.n_outside > 0 and not has_moved)
            shared_excess = -own.pending * has_moved
            own.n_outside = 0.0
        if own.n_runs > FEW:
            excess = shared_excess = excess_of(error / spread)
        own.excess += (excess - own.excess) / min(own.count, POOL_MEMORY)
        own.centre += gain * min(max(value - own.centre, -reach), reach)
        own.spread += gain * (_TO_NORMAL * min(error, reach) / noise - own.spread)
    own.last = value
    return shared_excess
