"""The levels of regular series, and the weights with which they are mixed at each horizon.

A series has eight levels, one in each lane of a vector. With amount y and exposure x, which is the seasonal index
times the number of steps, the level with memory m learns

    weight = weight * m / (m + x) + x,   level += (y - level * x) / weight.

So it is a faded sum of amounts over the faded sum of their exposures, and a closed hour does not age it. Six
memories run from a quarter of a step to the longest. The last two levels also follow a damped trend.

Each *band* holds the levels for a span of steps, and adds up their squared errors meanwhile. At that band's horizon,
each level is trusted to go a share of the way from the slowest one, as regression says. The forecast is the mean of
the results, with weights that fall steeply with their errors. So it lies between the levels, and cannot overshoot.
"""

from functools import lru_cache
from typing import Annotated, Any

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, minimum, splat, store, total
from tensorly_stream._compiled.state import Matrix, Record, State, compiled, expanded
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring.constants import (
    DAMPING,
    LITTLE,
    LONGEST_MEMORY,
    SHORTEST_MEMORY,
    SLACK,
    SPANS,
    STEEPNESS,
)

N_BANDS = len(SPANS)
#: The lane of the level with the longest memory.
SLOWEST = LANES - 3
_TINY = MIN_SCALE**3


class Blend(Record):
    """A series' mixed levels at one horizon, and their summed squared error."""

    level: float
    slope: float
    error: float


class Band(Record):
    """One of the horizons at which levels are judged."""

    #: The steps for which its levels have been held, and how many steps of trend that amounts to.
    age: float
    trend_steps: float
    #: The faded mean of `age`, and the steps behind that.
    horizon: float
    n_steps: float
    #: Whether it takes new levels after this step.
    is_renewed: int


@inlined
def scale_of(errors: Any) -> float:
    """Return the harmonic mean of the levels' errors, which one level that is far off does not move."""
    return LANES / total(1.0 / (errors + _TINY))


@inlined
def shrunk(errors: Any, departures: Any, slowest: float, trusts: Any) -> Any:
    """Return the errors that the levels would have had, had each gone only part of the way from the slowest."""
    return slowest + trusts * (errors - slowest) - trusts * (1.0 - trusts) * departures


@inlined
def mixing(errors: Any, departures: Any, slowest: float) -> tuple[Any, Any]:
    """Return each level's weight, and the trust in its way from the slowest level."""
    trusts = minimum(
        maximum(0.5 + 0.5 * (slowest - errors) / (departures + SLACK * slowest + _TINY), 0.0), 1.0
    )
    least = maximum(shrunk(errors, departures, slowest, trusts), 0.0) + _TINY
    weights = scale_of(least) / least
    for _ in range(STEEPNESS):
        weights = weights * weights
    return weights * (1.0 / total(weights)), trusts


@lru_cache
def _memories(longest: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `Levels.memories` and `Levels.slope_gains`."""
    plain = np.geomspace(SHORTEST_MEMORY, longest, LANES - 2)
    trending = np.geomspace(SHORTEST_MEMORY, LONGEST_MEMORY, LANES - 2)
    memories = [*plain, trending[1], trending[2]]
    slope_gains = [*0.0 * plain, 1 / trending[3], 1 / trending[4]]
    return np.array([memories]), np.array([slope_gains])


class Levels(State):
    """Matrices have a row for each slot, with a vector, or one for each band."""

    levels: Matrix
    weights: Matrix
    slopes: Matrix
    held_levels: Matrix
    held_slopes: Matrix
    #: Faded sums of the held levels' squared errors, and of their squared distances from the slowest.
    errors: Matrix
    departures: Matrix
    bands: Annotated[np.ndarray, Band.table()]
    #: One vector each: the memories, and one over those of the slopes, or 0 for a level without trend.
    memories: Matrix
    slope_gains: Matrix

    def __init__(self, capacity: int, longest_memory: float) -> None:
        for name in "levels", "weights", "slopes":
            setattr(self, name, aligned_zeros((capacity, LANES)))
        for name in "held_levels", "held_slopes", "errors", "departures":
            setattr(self, name, aligned_zeros((capacity, N_BANDS * LANES)))
        self.bands = Band.zeros(N_BANDS)
        self.memories, self.slope_gains = _memories(longest_memory)

    @compiled
    def restart(
        self, slot: int, level: float, weight: float, kept_slope: float, kept_error: float, error: float
    ) -> None:
        """Set all levels of a series. Each error becomes a share of what it was, plus `error`."""
        levels = splat(level, LANES)
        slopes = load(self.slopes, slot, 0, LANES) * kept_slope
        store(self.levels, slot, 0, levels)
        store(self.slopes, slot, 0, slopes)
        store(self.weights, slot, 0, minimum(load(self.memories, 0, 0, LANES), weight))
        for column in range(0, N_BANDS * LANES, LANES):
            store(self.held_levels, slot, column, levels)
            store(self.held_slopes, slot, column, slopes)
            store(self.errors, slot, column, load(self.errors, slot, column, LANES) * kept_error + error)
            store(self.departures, slot, column, load(self.departures, slot, column, LANES) * kept_error)

    @compiled
    def age(self, n_steps: float, n_lived: float, fade: float) -> None:
        """Let some steps pass for the bands. Until a track is old, they are renewed early."""
        for number in range(N_BANDS):
            band = self.bands[number]
            if band.is_renewed:
                band.age = band.trend_steps = 0.0
            band.age += n_steps
            band.trend_steps = DAMPING * (band.trend_steps + 1.0)
            band.n_steps = fade * band.n_steps + n_steps
            band.horizon += n_steps / band.n_steps * (band.age - band.horizon)
            band.is_renewed = band.age >= min(SPANS[number], n_lived / 3.0)

    @expanded
    def judge(self, slot: int, amount: float, index: float, n_steps: float, fade: float) -> None:
        """Add the errors of the held levels, against an amount per step."""
        for number in range(N_BANDS):
            column = number * LANES
            held = load(self.held_levels, slot, column, LANES)
            held += load(self.held_slopes, slot, column, LANES) * self.bands[number].trend_steps
            misses = held * index - amount
            ways = (held - self.held_levels[slot, column + SLOWEST]) * index
            for sums, terms in (self.errors, misses), (self.departures, ways):
                store(sums, slot, column, load(sums, slot, column, LANES) * fade + terms * terms * n_steps)

    @expanded
    def learn(self, slot: int, amount: float, exposure: float, ageing: float) -> None:
        """Learn an amount. `ageing` is the exposure, or less for a long silence."""
        memories = load(self.memories, 0, 0, LANES)
        slopes = load(self.slopes, slot, 0, LANES)
        weights = load(self.weights, slot, 0, LANES) * memories / (memories + ageing) + exposure
        levels = load(self.levels, slot, 0, LANES) + slopes * min(ageing, 1.0)
        changes = (amount - levels * exposure) / maximum(weights, _TINY)
        store(self.weights, slot, 0, weights)
        store(self.levels, slot, 0, levels + changes)
        is_change = 1.0 if self.weights[slot, SLOWEST] > exposure else 0.0  # The first amount is none.
        store(self.slopes, slot, 0, slopes + changes * load(self.slope_gains, 0, 0, LANES) * is_change)

    @expanded
    def hold(self, slot: int) -> None:
        """Give the latest levels to the bands that are due."""
        for number in range(N_BANDS):
            if self.bands[number].is_renewed:
                store(self.held_levels, slot, number * LANES, load(self.levels, slot, 0, LANES))
                store(self.held_slopes, slot, number * LANES, load(self.slopes, slot, 0, LANES))

    @expanded
    def next_level(self, slot: int) -> float:
        """Return the mix of a series' levels for the next step, by its own errors alone."""
        errors = load(self.errors, slot, 0, LANES)
        weights, trusts = mixing(errors, load(self.departures, slot, 0, LANES), self.errors[slot, SLOWEST])
        slowest = self.levels[slot, SLOWEST]
        levels = load(self.levels, slot, 0, LANES) + load(self.slopes, slot, 0, LANES)
        return slowest + total(weights * trusts * (levels - slowest))

    def mixed(self, slots: np.ndarray, pools: np.ndarray) -> np.ndarray:
        """Return a table of `Blend`, in shape (slots, bands).

        Half of the errors that set a series' weights are its own, and half those of its pool.
        """
        blends = Blend.zeros(len(slots), N_BANDS)
        sizes = np.bincount(pools)
        shared = Levels(len(sizes), LONGEST_MEMORY)
        _mix(self, slots, np.ascontiguousarray(pools), sizes, shared, blends)
        return blends

    @expanded
    def share_errors(self, slot: int, column: int, shared: "Levels", pool: int, size: int) -> None:
        """Add a series' errors in one band to its pool's. None counts for more because its slowest level is far off."""
        errors = load(self.errors, slot, column, LANES)
        share = 1.0 / (size * max(scale_of(errors), self.errors[slot, column + SLOWEST]))
        for sums, own in (
            (shared.errors, errors),
            (shared.departures, load(self.departures, slot, column, LANES)),
        ):
            bounded = minimum(own * share, 1.0 / LITTLE / size)
            store(sums, pool, column, load(sums, pool, column, LANES) + bounded)

    @expanded
    def blend(self, slot: int, column: int, shared: "Levels", pool: int, blend: Blend) -> None:
        """Mix a series' levels for one band."""
        errors = load(self.errors, slot, column, LANES)
        departures = load(self.departures, slot, column, LANES)
        slowest = self.errors[slot, column + SLOWEST]
        pool_errors = load(shared.errors, pool, column, LANES)
        scale = scale_of(errors) / scale_of(pool_errors)
        weights, trusts = mixing(
            errors + scale * pool_errors,
            departures + scale * load(shared.departures, pool, column, LANES),
            slowest + scale * shared.errors[pool, column + SLOWEST],
        )
        level = self.levels[slot, SLOWEST]
        blend.level = level + total(weights * trusts * (load(self.levels, slot, 0, LANES) - level))
        blend.slope = total(weights * trusts * load(self.slopes, slot, 0, LANES))
        blend.error = max(total(weights * shrunk(errors, departures, slowest, trusts)), 0.0)


@entry
def _mix(
    own: Levels, slots: np.ndarray, pools: np.ndarray, sizes: np.ndarray, shared: Levels, blends: np.ndarray
) -> None:
    for at in range(len(slots)):
        for band in range(N_BANDS):
            own.share_errors(slots[at], band * LANES, shared, pools[at], sizes[pools[at]])
    for at in range(len(slots)):
        for band in range(N_BANDS):
            own.blend(slots[at], band * LANES, shared, pools[at], blends[at, band])
