"""What a model says about its window. Nothing here changes it."""

import numpy as np

from tensorly_stream.continuous.engine import Engine

# Rows at a time, few enough for their products to stay in cache.
_CHUNK = 2048


def values_at(engine: Engine, indices: np.ndarray) -> np.ndarray:
    """Return the model's values at cells given by ``(n, order)`` indices, in time that follows `n` alone."""
    factors, columns = [], []
    for mode, size in enumerate(engine.shape):
        is_few = len(indices) < size
        factors.append(engine.rows(mode, indices[:, mode] if is_few else slice(None)))
        columns.append(np.arange(len(indices)) if is_few else indices[:, mode])
    values = np.empty(len(indices))
    for start in range(0, len(indices), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        first, *middle, last = (rows.take(column[chunk], 0) for rows, column in zip(factors, columns, strict=True))
        for rows in middle:
            first *= rows
        np.einsum("ir,ir->i", first, last, out=values[chunk])
    return values


def fitness(engine: Engine) -> float:
    """Return the model's fitness on the window, or NaN if that is zero."""
    indices, values = engine.entries()
    if not len(values):
        return np.nan
    unit = np.abs(values).max()
    roster, periods = engine.window.roster, engine.rows(indices.shape[1] - 1) / unit
    grams = periods.T @ periods
    for mode in range(indices.shape[1] - 1):
        rows = engine.solver.rows(roster.live[mode, : roster.n_live[mode]])
        grams *= rows.T @ rows
    energy, overlap = np.square(values / unit).sum(), (values / unit * values_at(engine, indices)).sum() / unit
    return float(1 - np.sqrt(max(energy - 2 * overlap + grams.sum(), 0.0) / energy))
