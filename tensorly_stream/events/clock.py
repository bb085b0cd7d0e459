"""Arithmetic on times, each a lap and a phase. Many are an array of shape (n, 2); see `Timeline`."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import partial

import numpy as np

from tensorly_stream._inputs.times import LAP, PHASE

Time = tuple[int, int]


def as_array(times: Iterable[Time]) -> np.ndarray:
    return np.array([*times], np.int64).reshape(-1, 2)


def time_at(times: np.ndarray, row: int) -> Time:
    return times.item(row, LAP), times.item(row, PHASE)


def ages(times: np.ndarray, clock: Time) -> np.ndarray:
    """Return how many whole periods before the clock each time lies."""
    return clock[LAP] - times[:, LAP] - (times[:, PHASE] > clock[PHASE])


def count_before(times: np.ndarray, time: Time) -> int:
    """Return how many of some sorted times are before `time`."""
    if not len(times) or time_at(times, 0) >= time:
        return 0
    return bisect_left(range(len(times)), time, key=partial(time_at, times))


def count_through(times: np.ndarray, time: Time) -> int:
    """Return how many of some sorted times are not after `time`."""
    return count_before(times, (time[LAP], time[PHASE] + 1))


def time_order(times: np.ndarray) -> np.ndarray | None:
    """Return the stable order of the times, or None if they are in it."""
    laps, phases = times.T
    if (laps[1:] - laps[:-1] >= (phases[1:] < phases[:-1])).all():
        return None
    first = int(laps.min())
    n_bits = int(phases.max()).bit_length()
    if (int(laps.max()) - first).bit_length() + n_bits < 64:
        # With one key, a table that is nearly in order sorts in linear time.
        return np.argsort((laps - first) << n_bits | phases, kind="stable")
    return np.lexsort((phases, laps))


def merged(*parts: np.ndarray) -> np.ndarray:
    """Return the times of some sorted parts, sorted."""
    filled = [part for part in parts if len(part)]
    if len(filled) == 1:
        return filled[0]
    times = np.concatenate(parts)
    order = time_order(times)
    return times if order is None else times[order]
