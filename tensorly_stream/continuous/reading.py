"""What a model says about its window. Nothing here changes it."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream.als.cells import cell_values
from tensorly_stream.continuous.cells import COUNT
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.scorer import rate_cells


def values_at(engine: Engine, indices: np.ndarray) -> np.ndarray:
    """Return the model's values at cells given by ``(n, order)`` indices, in time that follows `n` alone."""
    return _combine(engine, range(indices.shape[1]), indices, np.ones(engine.layout.rank))


def _combine(engine: Engine, modes: Sequence[int], indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply the rows that `indices` name in some modes, and add up the components with these weights."""
    factors, columns = [], []
    for mode, column in zip(modes, indices.T, strict=True):
        is_few = len(column) < engine.shape[mode]
        factors.append(engine.rows(mode, column if is_few else slice(None)))
        columns.append(np.arange(len(column)) if is_few else column)
    return cell_values(weights, factors, columns) if modes else np.full(len(indices), weights.sum())


def _live_rows(engine: Engine, mode: int) -> np.ndarray:
    roster = engine.window.roster
    return engine.solver.rows(roster.live[mode, : roster.n_live[mode]])


def fitness(engine: Engine) -> float:
    """Return the model's fitness on the window, or NaN if that is zero."""
    indices, values = engine.entries()
    if not len(values):
        return np.nan
    unit = np.abs(values).max()
    periods = engine.rows(indices.shape[1] - 1) / unit
    grams = periods.T @ periods
    for mode in range(indices.shape[1] - 1):
        rows = _live_rows(engine, mode)
        grams *= rows.T @ rows
    energy, overlap = (
        np.square(values / unit).sum(),
        (values / unit * values_at(engine, indices)).sum() / unit,
    )
    return float(1 - np.sqrt(max(energy - 2 * overlap + grams.sum(), 0.0) / energy))


def strangest(engine: Engine, modes: Sequence[int], top: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Score the latest period, summed over all modes but `modes`, wherever it or the ones before have rows.

    Returns the indices of the `top` strangest cells, and their observed values, expected values and scores.
    """
    window, last = engine.window, len(engine.layout.modes)
    cells, n_earlier = window.cells, window.scorer.n_earlier(window)
    first = window.n_periods - 1 - n_earlier
    chosen = np.flatnonzero(cells.entries.ids[: cells.size, last] >= first)
    if not len(chosen):
        return np.empty((0, len(modes)), np.int64), [np.empty(0)] * 3
    indices = window.roster.to_indices(cells.entries.ids[chosen])
    periods, groups = indices[:, last] - first, np.zeros(len(chosen), np.int64)
    for mode in modes:
        _, examples, groups = np.unique(groups * engine.shape[mode] + indices[:, mode], True, True)
    indices = indices[examples if modes else [0]][:, modes]

    sums = np.bincount(
        groups * (n_earlier + 1) + periods, cells.entries.values[chosen], len(indices) * (n_earlier + 1)
    )
    sums = sums.reshape(len(indices), -1)
    n_rows = np.bincount(groups, cells.links[chosen, COUNT] * (periods < n_earlier), len(indices))
    weights = engine.rows(last)[first : first + max(n_earlier, 1)].mean(axis=0)
    for mode in sorted({*range(last)} - {*modes}):
        weights *= _live_rows(engine, mode).sum(axis=0)
    expected, scores = _combine(engine, modes, indices, weights), np.empty(len(indices))
    rate_cells(window.scorer, sums, n_rows, expected, scores)
    best = np.argsort(-scores, kind="stable")[:top]
    return indices[best], [sums[best, -1], expected[best], scores[best]]
