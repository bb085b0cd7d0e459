"""What a model says about its window. Nothing here changes it."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import sparse

from tensorly_stream._inputs.tables import Table
from tensorly_stream.als.algebra import relative_error, squared_norm
from tensorly_stream.als.cells import cell_values
from tensorly_stream.als.packing import to_coo
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.forecasts import values_ahead
from tensorly_stream.continuous.stream import Stream


def axes(stream: Stream) -> list[tuple[Hashable, Sequence[Any]]]:
    """Return each mode's name and labels. Those of the time mode are the ends of the periods."""
    intake, layout, (lap, phase) = stream.intake, stream.intake.layout, stream.engine.clock
    ends = [intake.timeline.time(lap - age, phase) for age in range(layout.n_periods - 1, -1, -1)]
    return [*zip(layout.modes, intake.label_lists(), strict=True), (layout.time, ends)]


def window(engine: Engine) -> sparse.COO:
    """Return a copy of the window."""
    indices, values = engine.entries()
    return to_coo(list(indices.T), values, engine.shape)


def predict(stream: Stream, table: Table) -> np.ndarray:
    """Return the model's value for each row's cell, its forecast after the clock, and else 0."""
    indices = stream.intake.locate(table, stream.engine.clock)
    periods = indices[:, -1] - (stream.intake.layout.n_periods - 1)
    if indices.min(initial=0) >= 0 and periods.max(initial=0) <= 0:
        return _values_at(stream.engine, indices)
    values, is_ahead = np.zeros(len(indices)), periods > 0
    if is_ahead.any():
        values[is_ahead] = values_ahead(stream, indices[is_ahead, :-1], periods[is_ahead])
    is_known = (indices >= 0).all(axis=1) & ~is_ahead
    values[is_known] = _values_at(stream.engine, indices[is_known])
    return values


def fitness(engine: Engine) -> float:
    """Return the model's fitness on the window, or NaN if that is zero."""
    indices, values = engine.entries()
    if not len(values):
        return np.nan
    unit, time = np.abs(values).max(), len(engine.layout.modes)
    factors = [*map(engine.live_rows, range(time)), engine.rows(time) / unit]
    model = squared_norm(np.ones(engine.layout.rank), [rows.T @ rows for rows in factors])
    overlap = (values / unit * _values_at(engine, indices)).sum() / unit
    return 1 - relative_error(np.square(values / unit).sum(), overlap, model)


def combine(engine: Engine, modes: Sequence[int], indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply the rows that `indices` name in some modes, and add up the components with these weights.

    The time that it takes follows the number of indices alone.
    """
    factors, columns = [], []
    for mode, column in zip(modes, indices.T, strict=True):
        is_few = len(column) < engine.shape[mode]
        factors.append(engine.rows(mode, column if is_few else slice(None)))
        columns.append(np.arange(len(column)) if is_few else column)
    return cell_values(weights, factors, columns) if modes else np.full(len(indices), weights.sum())


def _values_at(engine: Engine, indices: np.ndarray) -> np.ndarray:
    return combine(engine, range(indices.shape[1]), indices, np.ones(engine.layout.rank))
