"""What the predictive model expects after the clock."""

from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_modes, show
from tensorly_stream._core.limits import MAX_FORECAST_ROWS
from tensorly_stream.continuous.scoring import outlook, totals, track
from tensorly_stream.continuous.scoring.totals import Groups, ratio
from tensorly_stream.continuous.stream import Stream

# The interval holds 90%.
_DEVIATIONS = NormalDist().inv_cdf(0.95)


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
    """Return a table with the labels of some modes, and then `more` columns. Their names may clash."""
    columns, labels = [], stream.intake.label_lists()
    for mode, column in zip(modes, indices.T, strict=True):
        codes, used = pd.factorize(column)
        named = pd.Series([labels[mode][index] for index in used.tolist()])
        columns.append((stream.intake.layout.modes[mode], named.array.take(codes)))
    names, arrays = zip(*columns, *more, strict=True)
    return pd.DataFrame(dict(enumerate(arrays)), copy=False).set_axis(
        pd.Index(names, tupleize_cols=False), axis=1
    )


def forecast(stream: Stream, horizon: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.forecast`."""
    predictor, modes, (lap, phase) = stream.feeder.predictor(), modes_of(stream, by), stream.engine.clock
    groups = Groups(predictor, *totals.remembered(predictor), modes)
    if horizon * len(groups.indices) > MAX_FORECAST_ROWS:
        raise ValueError(
            f"A forecast of {len(groups.indices):,} cells for {horizon:,} periods would have over "
            f"{MAX_FORECAST_ROWS:,} rows. Shorten the horizon, sum with by, or predict the cells that you need."
        )
    numbers, clock = np.empty((3, horizon, len(groups.indices))), outlook.place(predictor, (lap, phase))
    for period in range(horizon):
        numbers[:, period] = _interval(groups, groups.expect(clock, period + 1), stream.averages)
    ends = pd.Index([stream.intake.timeline.time(lap + period + 1, phase) for period in range(horizon)])
    columns = [(stream.intake.layout.time, ends.repeat(len(groups.indices)))]
    columns += zip(("forecast", "lower", "upper"), numbers.reshape(3, -1), strict=True)
    return labelled(stream, modes, np.tile(groups.indices, (horizon, 1)), columns)


def values_ahead(stream: Stream, indices: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the forecast for cells, each in its period. An index of -1 is an unknown label.

    Where cells are means, one that is not remembered gets NaN.
    """
    predictor, order = stream.feeder.predictor(), np.argsort(periods, kind="stable")
    positions = np.where((indices >= 0).all(axis=1), outlook.find(predictor, indices), -1)
    found = outlook.look(
        predictor, outlook.place(predictor, stream.engine.clock), positions[order], periods[order]
    )
    result = np.empty(len(order))
    result[order] = found.value if stream.averages else found.n_rows * found.value
    return np.where(positions < 0, np.nan, result) if stream.averages else result


def _interval(groups: Groups, expected: totals.Expectation, averages: bool) -> tuple[np.ndarray, ...]:
    """Return the forecast, and the ends of its interval."""
    predictor, cells, mean = groups.predictor, expected.cells, expected.total
    if averages:
        n_cells = groups.sum(np.ones(len(cells.value)))
        mean = groups.sum(cells.value) / n_cells
        deviations = cells.spread / np.sqrt(np.maximum(cells.n_rows, 1.0))
        variance = groups.variance(deviations, predictor.amounts.correlation) / n_cells**2
    else:
        variance = groups.sum_variance(expected)
    if predictor.amounts.every[track.IS_SIGNED]:
        return mean, mean - _DEVIATIONS * np.sqrt(variance), mean + _DEVIATIONS * np.sqrt(variance)
    # The quantiles of a gamma distribution, as Wilson and Hilferty approximate them.
    skew = np.minimum(ratio(np.sqrt(variance), 3.0 * mean, 0.0), 2.0)
    lower, upper = (
        mean * np.maximum(1.0 - skew**2 + side * _DEVIATIONS * skew, 0.0) ** 3 for side in (-1, 1)
    )
    if not predictor.has_values:
        lower, upper = np.round(lower), np.round(upper)
    return mean, np.minimum(lower, mean), np.maximum(upper, mean)
