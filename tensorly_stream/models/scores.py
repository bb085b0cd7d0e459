"""How well a model accounts for values that it has not seen, under its own loss. Higher is better."""

import math

import numpy as np
from scipy.special import xlogy

from tensorly_stream._core.kinds import POISSON
from tensorly_stream.models.algebra import hadamard, pad, reciprocal
from tensorly_stream.models.cells import Cells
from tensorly_stream.models.poisson.shares import LEAST_RATE
from tensorly_stream.models.residuals import squares, values_at


def of_factors(kind: str, cells: Cells, factors: list[np.ndarray]) -> float:
    """Return the `gain` or the `cosine` of a model, given its whole factors."""
    rows = [factor[used] for factor, used in zip(factors, cells.used, strict=True)]
    if kind == POISSON:
        return gain(cells, rows, np.array([factor.sum(axis=0) for factor in factors]))
    data, overlap = cells.total(_overlap, np.concatenate(rows))[1]
    return cosine(data, overlap, hadamard([factor.T @ factor for factor in factors]).sum())


def _overlap(ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((len(rows), 0)), np.array(
        [np.square(values).sum(), (values * values_at(ids, rows)).sum()]
    )


def negative_rmse(cells: Cells, rows: np.ndarray) -> float:
    """Return minus the root of the mean squared error over the cells."""
    sums = squares(cells, rows)
    return -math.sqrt(sums.residuals / sums.n_cells) if sums.n_cells else math.nan


def gain(cells: Cells, rows: list[np.ndarray], column_sums: np.ndarray) -> float:
    """Return the log-likelihood per count, less that of independent modes with the model's own totals.

    Both are taken as distributions, so the size of the sample plays no part. Cells with a label to which the model
    gives no counts are left out. `rows` are those of `cells.used`, and `column_sums` those of each whole factor.
    """
    weights = column_sums.prod(axis=0)
    weights = weights * reciprocal(weights.sum())
    shares = [part * reciprocal(sums) for part, sums in zip(rows, column_sums, strict=True)]
    lifts = [part * reciprocal(part @ weights)[:, None] for part in shares]
    lifts[0] = lifts[0] * weights
    log_lifts, count = cells.total(_log_lifts, pad(np.concatenate(lifts)))[1]
    return float(log_lifts / count) if count else math.nan


def _log_lifts(ids: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = counts * (rows.sum(axis=1) > 0)[ids].all(axis=1)
    log_lifts = xlogy(counts, np.maximum(values_at(ids, rows), LEAST_RATE))
    return np.empty((len(rows), 0)), np.array([log_lifts.sum(), counts.sum()])


def cosine(data: float, overlap: float, model: float) -> float:
    """Return the cosine between data and model, from their squared norms and inner product.

    A sample of rows is the whole tensor at a smaller scale, plus noise, so the scale must play no part.
    """
    return (
        math.nan if data == 0 else float(overlap / math.sqrt(data) / math.sqrt(model)) if model > 0 else 0.0
    )
