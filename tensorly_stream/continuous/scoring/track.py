"""A track predicts the next number of a sequence: a cell's values, or the stream's rows per step.

The prediction starts at the level. Each stage then adds a correction, with a weight that is regressed on what the
stages before it left unexplained: the mean of the slot in each cycle, then three recent levels, the slowest first.
*Far* is the prediction without the recent levels, and *near* that with them.

A track is a row of numbers. Its slots are rows of `means`, at the positions in `places`, or -1 for none.
"""

import math

import numpy as np

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream.continuous.scoring.constants import (
    LEAST_SEASON,
    MOST_SLOTS,
    PERSISTENCE,
    RECENT_MEMORIES,
    WEIGHT_MEMORY,
)

N_RECENT = len(RECENT_MEMORIES)
N_STAGES = MAX_CYCLES + N_RECENT
# Columns of a track. `predict` sets FAR, NEAR, HIGH (the highest that any stage after the first cycle reached)
# and NOISE (the variance at this time over that at the level).
COUNT, LEVEL, IS_SIGNED, FAR, NEAR, HIGH, NOISE, RECENT = range(8)
PRODUCTS = RECENT + N_RECENT
SQUARES = PRODUCTS + N_STAGES
WIDTH = SQUARES + N_STAGES
# Columns of a slot: the mean, the observations behind it, and the latest as it came and as it was learnt.
MEAN, WEIGHT, RAW, TAUGHT, SLOT_WIDTH = range(5)

_LOG_PERSISTENCE = tuple(-1 / (PERSISTENCE * memory) for memory in RECENT_MEMORIES)


@inlined
def _weight(track: np.ndarray, stage: int) -> float:
    product, square = track[PRODUCTS + stage], track[SQUARES + stage]
    return 0.0 if product <= 0 else 1.0 if product >= square else product / square


@inlined
def _regress(track: np.ndarray, stage: int, correction: float, error: float, precision: float) -> float:
    """Learn from one case, and return the correction that the stage had made."""
    made, fade = _weight(track, stage) * correction, 1.0 - 1.0 / WEIGHT_MEMORY
    track[PRODUCTS + stage] = fade * track[PRODUCTS + stage] + precision * correction * error
    track[SQUARES + stage] = fade * track[SQUARES + stage] + precision * correction * correction
    return made


@inlined
def _season(track: np.ndarray) -> float:
    """Recent levels multiply the season of a track that is never negative, and add to that of any other."""
    return 1.0 if track[IS_SIGNED] or track[LEVEL] <= 0 else min(track[FAR] / track[LEVEL], MOST_SLOTS)


@inlined
def uncertainty(ahead: float) -> float:
    """Return how far the variance has gone from near's to far's, this many observations ahead."""
    return -math.expm1(2.0 * _LOG_PERSISTENCE[1] * (ahead - 1.0)) if ahead > 1 else 0.0


@kernel
def predict(track: np.ndarray, means: np.ndarray, places: np.ndarray, ahead: float) -> float:
    """Return the prediction for the observation that is `ahead` after the last."""
    value = track[LEVEL]
    high = -math.inf
    for cycle in range(len(places)):
        if places[cycle] >= 0 and means[places[cycle], WEIGHT] > 0:
            value += _weight(track, cycle) * (means[places[cycle], MEAN] - value)
        high = max(high, value)
    track[FAR] = value
    season = _season(track)
    for stage in range(N_RECENT):
        lasting = math.exp(_LOG_PERSISTENCE[stage] * (ahead - 1.0)) if ahead > 1 else 1.0
        value += _weight(track, MAX_CYCLES + stage) * season * track[RECENT + stage] * lasting
    track[NEAR] = value = value if track[IS_SIGNED] else max(value, 0.0)
    track[HIGH], track[NOISE] = max(high, track[FAR], value), (season + LEAST_SEASON) / (1 + LEAST_SEASON)
    return value


@inlined
def stand_in(means: np.ndarray, place: int, twin: int) -> int:
    """Return the slot to predict from: until the first weekend, that is the same time on weekdays."""
    is_new = place < 0 or means[place, WEIGHT] == 0
    return twin if is_new and twin >= 0 and means[twin, WEIGHT] > 0 else place


@inlined
def teach_slot(slot: np.ndarray, value: float, raw: float, memory: float, weight: float) -> None:
    slot[WEIGHT] = min(slot[WEIGHT] + weight, max(memory, weight))
    slot[MEAN] += weight / slot[WEIGHT] * (value - slot[MEAN])
    slot[RAW], slot[TAUGHT] = raw, value


@inlined
def confirm(slot: np.ndarray, value: float) -> None:
    """Give a slot what was held back of its latest observation, as far as the next one bears that out."""
    taught, raw = slot[TAUGHT], slot[RAW]
    slot[MEAN] += (min(max(value, min(taught, raw)), max(taught, raw)) - taught) / max(slot[WEIGHT], 1.0)


@kernel
def learn(
    track: np.ndarray, means: np.ndarray, places: np.ndarray, value: float, memory: float, weight: float
) -> None:
    """Learn all but the slots from the observation just predicted, which stands for `weight` equal ones."""
    error, precision = value - track[LEVEL], weight / track[NOISE]
    for cycle in range(len(places)):
        if places[cycle] >= 0 and means[places[cycle], WEIGHT] > 0:
            error -= _regress(track, cycle, means[places[cycle], MEAN] - (value - error), error, precision)
    season = _season(track)
    for stage in range(N_RECENT):
        correction = season * track[RECENT + stage]
        track[RECENT + stage] += (
            weight * (error - correction) / (weight * track[NOISE] + RECENT_MEMORIES[stage] - 1.0)
        )
        error -= _regress(track, MAX_CYCLES + stage, correction, error, precision)
    learn_level(track, value, memory, weight)


@inlined
def learn_level(track: np.ndarray, value: float, memory: float, weight: float) -> None:
    track[COUNT] += weight
    track[LEVEL] += weight * (value - track[LEVEL]) / min(track[COUNT], max(memory, weight))
    if value < 0:
        track[IS_SIGNED] = 1.0
