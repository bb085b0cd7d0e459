"""What a model says about its window. Nothing here changes it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import sparse

from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.values import read_values
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.forecasts import values_ahead
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.models import scores
from tensorly_stream.models.algebra import cell_values, relative_error, squared_norm
from tensorly_stream.models.cells import PackedCells
from tensorly_stream.models.packing import renumber, to_coo


def axes(stream: Stream) -> list[tuple[Hashable, Sequence[Any]]]:
    """Return each mode's name and labels. Those of the time mode are the ends of the periods."""
    intake = stream.intake
    layout = intake.layout
    lap, phase = stream.engine.clock
    ends = [intake.timeline.time(lap - age, phase) for age in range(layout.n_periods - 1, -1, -1)]
    return [*zip(layout.modes, intake.label_lists(), strict=True), (layout.time, ends)]


def window(engine: Engine) -> sparse.COO:
    """Return a copy of the window."""
    indices, values = engine.entries()
    return to_coo(list(indices.T), values, engine.shape, np.nan if engine.layout.kind == MISSING else 0.0)


def predict(stream: Stream, table: Table) -> np.ndarray:
    """Return the model's value for each row's cell, or its forecast after the clock."""
    indices = stream.intake.locate(table, stream.engine.clock)
    periods = indices[:, -1] - (stream.intake.layout.n_periods - 1)
    if periods.max(initial=0) <= 0:
        return _values_at(stream.engine, indices)
    values = np.zeros(len(indices))
    is_ahead = periods > 0
    if is_ahead.any():
        values[is_ahead] = values_ahead(stream, indices[is_ahead, :-1], periods[is_ahead])
    # A cell with no value of its own so far, such as a film that a user has yet to rate, rests on its labels.
    indices[is_ahead, -1] = -1
    rest = ~is_ahead | np.isnan(values)
    values[rest] = _values_at(stream.engine, indices[rest])
    return values


def score(stream: Stream, table: Table) -> float:
    """Return how well the model accounts for a table's rows, under its own loss."""
    engine = stream.engine
    layout = stream.intake.layout
    indices = stream.intake.locate(table, engine.clock)
    values = read_values(table, layout.value, layout.kind)
    is_inside = (indices[:, -1] >= 0) & (indices[:, -1] < layout.n_periods)
    if layout.kind == MISSING:
        indices[~is_inside, -1] = -1
        errors = (values - _values_at(engine, indices))[~np.isnan(values)]
        return -math.sqrt(np.square(errors).mean()) if len(errors) else math.nan
    weights, (*factors, periods) = engine.decomposition()
    indices[~is_inside, -1] = 0
    is_known = (indices[:, :-1] >= 0).all(axis=1) & (values != 0)
    total = 0.0
    n_scored = 0
    # Rows from outside the window meet the sum of its periods.
    for is_chosen, time_factor in (is_inside, periods), (~is_inside, periods.sum(axis=0, keepdims=True)):
        if len(rows := np.flatnonzero(is_chosen & is_known)):
            cells = PackedCells(list(indices[rows].T), values[rows], engine.shape, False)
            own = scores.of_factors(layout.kind, cells, [*factors, time_factor * weights])
            if not math.isnan(own):
                total += own * len(rows)
                n_scored += len(rows)
    return total / n_scored if n_scored else math.nan


def fitness(engine: Engine) -> float:
    """Return the model's fitness on the window, or NaN if that is zero."""
    indices, values = engine.entries()
    if not values.any():
        return np.nan
    if engine.layout.kind == MISSING:
        return float(1 - np.linalg.norm(values - _values_at(engine, indices)) / np.linalg.norm(values))
    unit = np.abs(values).max()
    time = len(engine.layout.modes)
    factors = [*map(engine.live_rows, range(time)), engine.rows(time) / unit]
    model = squared_norm(np.ones(engine.layout.rank), [rows.T @ rows for rows in factors])
    overlap = (values / unit * _values_at(engine, indices)).sum() / unit
    return 1 - relative_error(np.square(values / unit).sum(), overlap, model)


def _values_at(engine: Engine, indices: np.ndarray) -> np.ndarray:
    """Return the model's values at cells, in a time that follows their number alone. -1 is an unknown slice."""
    factors = []
    columns = []
    for mode, (column, size) in enumerate(zip(indices.T, engine.shape, strict=True)):
        used = column
        if len(column) >= size:
            used, column = renumber(column + 1, size + 1)
            used = used - 1
        else:
            column = np.arange(len(column))
        if used.min(initial=0) >= 0:
            rows = engine.rows(mode, used)
        else:
            rows = np.empty((len(used), engine.layout.rank))
            rows[used < 0] = engine.solver.blank(mode)
            rows[used >= 0] = engine.rows(mode, used[used >= 0])
        factors.append(rows)
        columns.append(column)
    return cell_values(np.ones(engine.layout.rank), factors, columns)
