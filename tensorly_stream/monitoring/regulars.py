"""How a regular series is judged, and how a lasting change is told from an outlier.

A regular series has a *usual* level, which moves slowly. Its amount y in a step is z standard deviations from what is
due at that level. Beyond `LIMIT`, y is learnt as if it were at the limit, and a run of such amounts is not learnt at
all. The deviations add up in Page's cumulative sum, separately on each side:

    cusum = max(cusum + (|z| - DRIFT) * PATIENCE / patience, 0).

Once that is as high as `patience` steps at the limit make it, the change is lasting, and forecasts follow it. It
stops alerting when it has lasted twice as long.
"""

import math

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._compiled.state import Record
from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.constants import DRIFT, FLAT_SPREAD, LIMIT, LITTLE, PATIENCE
from tensorly_stream.monitoring.distribution import amount_at, deviation


class Regular(Record):
    """A regular series."""

    #: Its position among the series, or -1 if the slot is free.
    series: int
    pool: int
    #: The faded number of its steps with rows, which sets its pool.
    activity: float
    #: Copies from its `Share`, which spare looking there in every step.
    regularity: float
    last_tick: int
    #: 0 while it has never been negative. Otherwise its season adds to its level, in this unit.
    unit: float
    #: 1 while its amounts are counts, which vary at least as Poisson's do. Otherwise 0.
    grain: float
    #: Faded means of the amount that one row brings, and of the share of ticks in which it has no amount.
    row_size: float
    empty_share: float
    #: The usual level, the exposure behind it, and what it was before the latest restart.
    usual: float
    weight: float
    former: float
    #: For how many more steps it is still judged by `former`, as the change may yet prove to be an incident.
    doubt: float
    #: Faded sums of its squared errors against the usual, and of `noise`.
    squares: float
    noise: float
    cusum: float
    #: The latest steps in a row that were beyond the limit.
    run: float
    #: Sums since the run, or else `cusum`, began.
    run_amount: float
    run_exposure: float


@inlined
def seasonal(own: Regular, level: float, index: float) -> float:
    """Return the amount per step at a level."""
    return level + own.unit * (index - 1.0) if own.unit else max(level, 0.0) * index


@inlined
def leeway(own: Regular, level: float, index: float, plain: float) -> float:
    """Return how much of the amount at a level rests on a single turn of the season. See `seasons` for `plain`."""
    return abs(seasonal(own, level, index) - seasonal(own, level, plain))


@inlined
def noise(own: Regular, due: float) -> float:
    """Return what the variance of an amount is proportional to. As in Taylor's law, that is its mean to the 1.5."""
    size = abs(due + LITTLE * own.usual)
    return 1.0 if own.unit else size * math.sqrt(size + own.grain)


@kernel
def dispersion(own: Regular, due: float) -> float:
    """Return the variance of an amount over its mean, or for a signed series the variance itself."""
    scale = min(own.squares / own.noise, MAX_VALUE**2) if own.noise > 0 else 0.0
    if own.unit:
        return max(scale, (LITTLE * FLAT_SPREAD * own.unit) ** 2 + MIN_SCALE**2)
    flat = (LITTLE * FLAT_SPREAD) ** 2 * own.usual + MIN_SCALE
    # An amount that is mostly nothing, and else a whole row, varies by that row however low its level has fallen.
    of_whole_rows = min(own.row_size * (2.0 * own.empty_share - 1.0), own.row_size - due)
    least = max(own.grain, flat, of_whole_rows)
    return max(scale * math.sqrt(due + LITTLE * own.usual + own.grain), least)


@inlined
def make_signed(own: Regular, amount: float) -> None:
    """Let a series' season add to its level from now on, as it has had this negative amount."""
    own.noise /= max(noise(own, own.usual), MIN_SCALE)
    own.unit = own.usual - amount


@inlined
def distance(own: Regular, amount: float, due: float, dispersion: float) -> float:
    """Return z."""
    if own.unit:
        return (amount - due) / math.sqrt(dispersion)
    if amount < 0:
        return (amount - due) / math.sqrt(dispersion * (due + dispersion))
    return deviation(amount, due, dispersion)


@inlined
def at_distance(own: Regular, z: float, due: float, dispersion: float) -> float:
    return due + z * math.sqrt(dispersion) if own.unit else amount_at(z, due, dispersion)


@inlined
def surge(own: Regular, level: float) -> float:
    """Return how far its present run beyond the limit is above a level."""
    return own.run_amount / own.run_exposure - level if own.run > 1 and own.run_exposure > 0 else 0.0


@inlined
def lasting(own: Regular, horizon: float) -> float:
    """Return the chance that its present run goes on so many steps ahead. A run lasts about as long as it has."""
    lasted = max(own.run - 1.0, 0.0)
    return lasted / (lasted + horizon)


@inlined
def follow(own: Regular, z: float, amount: float, exposure: float, n_steps: float, gain: float) -> bool:
    """Add some steps to the run and the cumulative sum. Tell whether that now shows a lasting change."""
    is_beyond = abs(z) >= LIMIT
    if z * own.cusum < 0 and (is_beyond or abs(z) > abs(own.cusum)):
        own.cusum = own.run = 0.0
    if not own.run and (is_beyond or not own.cusum):
        own.run_amount = own.run_exposure = 0.0
    own.run = own.run + n_steps if is_beyond else 0.0
    own.run_amount += amount
    own.run_exposure += exposure
    side = math.copysign(1.0, own.cusum if own.cusum else z)
    own.cusum = side * max(abs(own.cusum) + (side * z - DRIFT) * gain, 0.0)
    return abs(own.cusum) >= (PATIENCE - 0.5) * (LIMIT - DRIFT)
