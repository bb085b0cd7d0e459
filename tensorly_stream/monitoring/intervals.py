"""Forecasts with their 90% intervals, for cells or for totals over some modes.

With mean f and dispersion d, the interval is where `distribution.deviation` from ``f - d / 4`` is within 1.645.
"""

from statistics import NormalDist
from weakref import WeakKeyDictionary

import numpy as np

from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.distribution import amount_at
from tensorly_stream.monitoring.grouping import Grouping
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.outlook import (
    Outlook,
    learnt_through,
    place_of,
    ratio,
)

# The interval holds 90%.
_OUTSIDE = 0.05
_DEVIATIONS = NormalDist().inv_cdf(1.0 - _OUTSIDE)
_LATEST: WeakKeyDictionary[Monitor, tuple[tuple[int, ...], Outlook]] = WeakKeyDictionary()


def ahead(monitor: Monitor, clock: tuple[int, int]) -> Outlook:
    """Return the outlook from the clock on. It is kept until the model changes."""
    moment = monitor.scorer.n_rows, monitor.n_edits, *clock
    if monitor not in _LATEST or _LATEST[monitor][0] != moment:
        place = place_of(monitor, clock)
        learner = learnt_through(monitor, place)
        outlook = Outlook(learner, learner.main_track(), place)
        if overdue := monitor.overdue():
            earlier = monitor.relearnt(overdue.step)
            outlook.stand_in = Outlook(earlier, earlier.main_track(), place), overdue.is_affected
        _LATEST[monitor] = moment, outlook
    return _LATEST[monitor][1]


def forecast_grouping(outlook: Outlook, modes: list[int]) -> Grouping:
    cells = outlook.cells[outlook.is_known[outlook.cells]] if outlook.track.is_mean else outlook.cells
    return Grouping(outlook.track.series, cells, modes)


def interval(outlook: Outlook, grouping: Grouping, period: int, is_count: bool) -> tuple[np.ndarray, ...]:
    """Return the groups' forecasts for a period, and the ends of their intervals."""
    found = outlook.forecast(period)
    track = outlook.track
    mean, variance = grouping.average(found, track.correlation) if track.is_mean else grouping.total(found)
    dispersion = ratio(variance, np.abs(mean) + MIN_SCALE, 0.0).clip(MIN_SCALE, MAX_VALUE**2)
    # The root of an amount is centred a little below that of its mean.
    centre = np.abs(mean) - dispersion / 4
    lower, upper = (amount_at(z, centre, dispersion) for z in (-_DEVIATIONS, _DEVIATIONS))
    upper[mean < _OUTSIDE * dispersion] = 0.0  # Nearly always, not even one clump comes.
    is_signed = grouping.sum(outlook.is_signed[grouping.cells]) > 0
    lower = np.where(is_signed, mean - _DEVIATIONS * np.sqrt(variance), lower)
    upper = np.where(is_signed, mean + _DEVIATIONS * np.sqrt(variance), upper)
    if is_count:
        lower = np.minimum(np.ceil(lower), np.floor(mean))
        upper = np.maximum(np.floor(upper), np.round(mean))
    return mean, np.minimum(lower, mean), np.maximum(upper, mean)
