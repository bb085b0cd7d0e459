"""What the predictive model expects after the clock."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_modes, show
from tensorly_stream._core.limits import MAX_FORECAST_ROWS
from tensorly_stream._core.results import result_table
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.monitoring import intervals
from tensorly_stream.monitoring.series import FORGOTTEN


def modes_of(stream: Stream, by: Any) -> list[int]:
    """Return the positions of the modes that ``by`` names."""
    names = known = stream.intake.layout.modes
    if by is not None:
        names = [by] if isinstance(by, Hashable) and by in known else check_modes(by, 0)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"by must name some of the modes {known}, not {show(unknown[0])}.")
    return [known.index(name) for name in names]


def labelled(
    stream: Stream, modes: Sequence[int], indices: np.ndarray, more: list[tuple[Hashable, Any]]
) -> pd.DataFrame:
    """Return a table with the labels of some modes, and then `more` columns.

    A label is null where it has been forgotten, or is summed over.
    """
    labels = stream.intake.label_lists()
    columns = []
    for mode, column in zip(modes, indices.T, strict=True):
        is_named = column < FORGOTTEN
        codes = np.full(len(column), -1)
        codes[is_named], used = pd.factorize(column[is_named])
        named = pd.Series([labels[mode][index] for index in used.tolist()])
        if named.dtype.kind in "iub" and not is_named.all():
            named = named.convert_dtypes()
        columns.append((stream.intake.layout.modes[mode], named.array.take(codes, allow_fill=True)))
    return result_table(columns, more)


def forecast(stream: Stream, horizon: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.forecast`."""
    monitor = stream.feeder.watching("forecast")
    modes = modes_of(stream, by)
    lap, phase = stream.engine.clock
    outlook = intervals.ahead(monitor, (lap, phase))
    grouping = intervals.forecast_grouping(outlook, modes)
    if horizon * len(grouping.indices) > MAX_FORECAST_ROWS:
        raise ValueError(
            f"A forecast of {len(grouping.indices):,} cells for {horizon:,} periods would have over "
            f"{MAX_FORECAST_ROWS:,} rows. Shorten the horizon, sum with by, or predict the cells that you need."
        )
    numbers = np.empty((3, horizon, len(grouping.indices)))
    for period in range(horizon):
        numbers[:, period] = intervals.interval(outlook, grouping, period + 1, not monitor.scorer.has_values)
    ends = pd.Index([stream.intake.timeline.time(lap + period + 1, phase) for period in range(horizon)])
    columns = [(stream.intake.layout.time, ends.repeat(len(grouping.indices)))]
    columns += zip(("forecast", "lower", "upper"), numbers.reshape(3, -1), strict=True)
    return labelled(stream, modes, np.tile(grouping.indices, (horizon, 1)), columns)


def values_ahead(stream: Stream, indices: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the forecast for cells, each in its period. An index of -1 is an unknown label.

    Where cells are means, one that has had no value gets NaN.
    """
    outlook = intervals.ahead(
        stream.feeder.watching("predict, with a time after the clock,"), stream.engine.clock
    )
    positions = outlook.track.series.find(indices)
    is_known = (indices >= 0).all(axis=1) & (positions >= 0)
    if stream.averages:
        is_known &= outlook.is_known[positions]
    result = np.full(len(indices), np.nan if stream.averages else 0.0)
    known = np.flatnonzero(is_known)
    for period, rows in pd.Series(known).groupby(periods[known]).indices.items():
        result[known[rows]] = outlook.forecast(int(period)).mean[positions[known[rows]]]  # type: ignore[call-overload]
    return result
