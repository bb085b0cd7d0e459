"""How good a model's forecasts would have been on a table of past events."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_int, warn
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._core.limits import MAX_HORIZON
from tensorly_stream._inputs.tables import Table
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.continuous.feeder import NOT_MONITORED
from tensorly_stream.continuous.forecasts import modes_of
from tensorly_stream.events.clock import ages, time_at
from tensorly_stream.events.gaps import Gaps
from tensorly_stream.events.intake import Intake
from tensorly_stream.monitoring.calendar import check_season


def backtest(
    model: ContinuousCP,
    events: Any,
    horizon: int,
    by: Hashable | Sequence[Hashable] | None = None,
    n_origins: int = 10,
) -> pd.DataFrame:
    """Roll a copy of a model through a table, and compare its forecasts with what came.

    The periods end at the table's last time. The copy forecasts from origins that are spread evenly over the second
    half of the table, each time knowing only the rows up to there.

    Parameters
    ----------
    model : ContinuousCP
        Only its parameters are used, and it is left as it is.
    events : table
        In any order of time.
    horizon : int
        How many periods to forecast from each origin.
    by : name or list of names, optional
        Judge the totals of these modes in place of single cells, as in ``forecast``.
    n_origins : int, default 10
        How many origins, as far as the table has so many.

    Returns
    -------
    DataFrame
        Indexed by ``horizon``, from 1. ``error`` is the mean absolute error. ``naive_error`` is that of repeating the
        last cycle of the season, such as last week, or else the last period. ``coverage`` is the share of outcomes
        within their 90% interval. With ``absent="missing"``, only outcomes that both methods forecast count.

    Examples
    --------
    >>> from tensorly_stream import ContinuousCP, datasets, metrics
    >>> model = ContinuousCP(3, "1D", modes=["carrier", "dest"], random_state=0)
    >>> list(metrics.backtest(model, datasets.load_flights()[:60_000], 7, by="carrier").columns)
    ['error', 'naive_error', 'coverage']
    """
    if not isinstance(model, ContinuousCP):
        raise TypeError(f"backtest takes a ContinuousCP, not a {type(model).__name__}.")
    if not model.monitor:
        raise ValueError(NOT_MONITORED.format("backtest"))
    horizon = check_int(horizon, "horizon", 1, MAX_HORIZON)
    n_origins = check_int(n_origins, "n_origins")
    clone = type(model)(**copy.deepcopy(model.get_params()))
    past = _Replay(clone._new_intake(), Table(events))
    origins = _origins(past.n_periods, horizon, n_origins)
    cycle = _naive_cycle(check_season(model.season, past.intake.timeline), origins[0])

    parts = []
    for origin, previous in zip(origins, [0, *origins], strict=False):
        feed = clone.partial_fit if previous else clone.fit
        feed(past.rows(previous, origin)).advance_to(past.end_of(origin))
        if not previous:
            modes = modes_of(clone._fitted(), by)
            outcomes = past.outcomes(modes)
        parts.append(_compared(clone.forecast(horizon, by), outcomes, origin, horizon, cycle, past.averages))
    return pd.concat(parts).groupby("horizon").mean().reindex(pd.RangeIndex(1, horizon + 1, name="horizon"))


class _Replay:
    """A table's rows in time order without its strays, with numbers for labels. Periods count from 1."""

    def __init__(self, intake: Intake, table: Table) -> None:
        batch = intake.read(table)
        if not len(batch.times):
            raise ValueError("events has no rows.")
        intake.timeline.kind = batch.kind
        start, _, stop = Gaps(intake, 0).judge_history(batch.times)
        if n_strays := len(batch.times) - (stop - start):
            warn(f"Dropped {n_strays:,} row(s) whose times are far from the rest.")
        self.intake = intake
        self.averages = intake.layout.kind == MISSING
        self._end = time_at(batch.times, stop - 1)
        own_ages = ages(batch.times[start:stop], self._end)
        self.n_periods = int(own_ages[0]) + 1
        self._periods = self.n_periods - own_ages
        self._indices = batch.indices[start:stop].astype(np.int64)
        self._values = batch.values[start:stop]

        column = table.column(intake.layout.time)
        times: Any = column.array()[slice(None) if batch.positions is None else batch.positions][start:stop]
        self._times = pd.DatetimeIndex(times, tz="UTC").tz_convert(column.zone) if column.zone else times

    def end_of(self, period: int) -> Any:
        lap, phase = self._end
        return self.intake.timeline.time(lap - self.n_periods + period, phase)

    def rows(self, after: int, through: int) -> dict[Hashable, Any]:
        """Return the rows of some periods, as a table for the model."""
        layout = self.intake.layout
        rows = slice(*self._periods.searchsorted([after, through], "right"))
        table = {} if layout.value is None else {layout.value: self._values[rows]}
        table |= dict(zip(layout.modes, self._indices[rows].T, strict=True))
        return table | {layout.time: self._times[rows]}

    def outcomes(self, modes: list[int]) -> pd.Series:
        """Return what each total of these modes came to, indexed by the period and then the labels."""
        keys = [self._periods, *self._indices[:, modes].T]
        values = pd.Series(self._values)
        if not self.averages:
            return values.groupby(keys).sum()
        cells = values.groupby([*keys, *np.delete(self._indices, modes, axis=1).T]).mean()
        return cells.groupby(level=[*range(len(keys))]).mean()


def _origins(n_periods: int, horizon: int, n_origins: int) -> list[int]:
    """Return the periods after which to forecast."""
    last = n_periods - horizon
    if last < 2:
        raise ValueError(
            f"events spans {n_periods:,} period(s), but a horizon of {horizon:,} needs at least {horizon + 2:,}."
        )
    first = max(min(n_periods // 2, last), 2)
    n_origins = min(n_origins, last - first + 1)
    return sorted({round(origin) for origin in np.linspace(last, first, n_origins).tolist()})


def _naive_cycle(cycles: list[float], n_known: int) -> int:
    """Return the periods in the longest whole cycle that has passed, or else in the shortest."""
    passed = [length for length in cycles if length <= n_known]
    whole = [length for length in passed if np.isclose(length, round(length))]
    return round(max(whole, default=min(passed, default=1)))


def _compared(
    forecast: pd.DataFrame, outcomes: pd.Series, origin: int, horizon: int, cycle: int, averages: bool
) -> pd.DataFrame:
    """Return a row for each total that was forecast or that came."""
    *labels, _, mean, lower, upper = (column.to_numpy() for _, column in forecast.items())
    periods = origin + 1 + np.arange(horizon).repeat(len(forecast) // horizon)
    table = pd.DataFrame({"mean": mean, "lower": lower, "upper": upper}).set_index([periods, *labels])
    came = outcomes.loc[origin + 1 : origin + horizon]
    table = table.join(came.rename("came").rename_axis(table.index.names), how="outer")

    steps = table.index.get_level_values(0) - origin
    levels = [table.index.get_level_values(level) for level in range(1, table.index.nlevels)]
    earlier = origin - cycle + 1 + (steps - 1) % cycle
    table["naive"] = outcomes.reindex(
        pd.MultiIndex.from_arrays([earlier, *levels]) if levels else earlier
    ).to_numpy()
    table["horizon"] = steps
    table = table.dropna() if averages else table.fillna(0.0)
    return pd.DataFrame(
        {
            "horizon": table["horizon"].to_numpy(),
            "error": np.abs(table["mean"] - table["came"]).to_numpy(),
            "naive_error": np.abs(table["naive"] - table["came"]).to_numpy(),
            "coverage": table["came"].between(table["lower"], table["upper"]).to_numpy(),
        }
    )
