"""Samples as the model rebuilds them from their rows, and how far that is from the samples themselves."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorly_stream._core.checks import check_dense_size
from tensorly_stream._core.kinds import MISSING, POISSON
from tensorly_stream._inputs.gaps import Observed
from tensorly_stream.incremental.ledgers.ledger import Ledger
from tensorly_stream.incremental.reading.projection import Projection
from tensorly_stream.incremental.state import AnyModel
from tensorly_stream.models.algebra import cell_values, hadamard, khatri_rao
from tensorly_stream.models.cells import spans
from tensorly_stream.models.scores import cosine, gain
from tensorly_stream.models.sources import opened


class Comparison(NamedTuple):
    """For each sample ``x`` and its rebuilt ``x̂``, sums over the cells that count."""

    residual: np.ndarray  #: Of ``(x - x̂)²``.
    data: np.ndarray  #: Of ``x²``.
    rebuilt: np.ndarray  #: Of ``x̂²``.
    n_cells: np.ndarray  #: Of 1, where there are gaps.


def rebuilt(model: AnyModel, rows: np.ndarray, mode: int) -> np.ndarray:
    """Return the dense tensor whose slices along `mode` have these rows."""
    factors = _factors_with(model, rows, mode)
    shape = tuple(map(len, factors))
    check_dense_size(shape, "Pass fewer rows at a time.")
    split = min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    return (khatri_rao(factors[:split]) @ khatri_rao(factors[split:]).T).reshape(shape)


def compare(model: AnyModel, samples: Projection) -> Comparison:
    """Compare samples with what their rows rebuild."""
    mode = samples.mode
    if isinstance(samples.X, np.ndarray | Observed) and samples.schema is None:
        return _compare_dense(samples.X, rebuilt(model, samples.rows, mode), mode)
    kind = MISSING if samples.has_gaps else model.kind
    sums = np.zeros((len(samples.rows), len(Comparison._fields)))
    with opened(samples.X, samples.schema, 1, kind, as_cells=True) as (cells, _, _):
        if len(cells.used[mode]):
            rows = np.concatenate(_used_rows(model, samples, cells.used))
            sums[cells.used[mode]] = cells.total(partial(_sums, mode), rows)[0][spans(cells.used)[mode]]
    at_entries = Comparison(*sums.T)
    if samples.has_gaps:
        return at_entries
    factors = _factors_with(model, samples.rows, mode)
    gram = hadamard([factor.T @ factor for factor in factors], mode)
    whole = np.einsum("ir,ir->i", factors[mode] @ gram, factors[mode])
    at_zeros = np.maximum(whole - at_entries.rebuilt, 0.0)
    return at_entries._replace(residual=at_entries.residual + at_zeros, rebuilt=whole)


def _compare_dense(data: np.ndarray | Observed, fitted: np.ndarray, mode: int) -> Comparison:
    """It overwrites `fitted`."""
    axes = list(range(fitted.ndim))
    n_cells = np.zeros(0)
    if isinstance(data, Observed):
        fitted *= data.is_seen
        n_cells = np.count_nonzero(data.is_seen, axis=(*axes[:mode], *axes[mode + 1 :]))
        data = data.values

    def squares(array: np.ndarray) -> np.ndarray:
        return np.einsum(array, axes, array, axes, [mode])

    of_fitted = squares(fitted)
    fitted -= data
    return Comparison(squares(fitted), squares(data), of_fitted, n_cells)


def residual_norms(model: AnyModel, samples: Projection) -> np.ndarray:
    """Return each sample's distance from what its row rebuilds, or NaN if it has no observed cell."""
    found = compare(model, samples)
    norms = np.sqrt(found.residual)
    return np.where(found.n_cells > 0, norms, np.nan) if samples.has_gaps else norms


def score(model: AnyModel, samples: Projection) -> float:
    """Return how well the model accounts for samples, once they have their rows, under its own loss."""
    if model.kind == POISSON:
        column_sums = [factor.sum(axis=0) for factor in _factors_with(model, samples.rows, samples.mode)]
        with opened(samples.X, samples.schema, 1, POISSON) as (cells, _, _):
            return gain(cells, _used_rows(model, samples, cells.used), np.array(column_sums))
    residual, data, fitted, n_cells = (float(part.sum()) for part in compare(model, samples))
    if model.kind == MISSING:
        return -math.sqrt(residual / n_cells) if n_cells else math.nan
    return cosine(data, (data + fitted - residual) / 2, fitted)


def _weighted(model: AnyModel, rows: np.ndarray, mode: int) -> np.ndarray:
    """Return rows of a unit-norm factor in the scale that goes with the model's own rows of the other modes."""
    return rows * (model.norms[mode] if isinstance(model, Ledger) else model.scales[: rows.shape[1]])


def _factors_with(model: AnyModel, rows: np.ndarray, mode: int) -> list[np.ndarray]:
    """Return whole factors, with `rows` in the place of the model's own for `mode`."""
    return [
        _weighted(model, rows, mode)
        if other == mode
        else model.rows(other, np.arange(size))[:, : rows.shape[1]]
        for other, size in enumerate(model.shape)
    ]


def _used_rows(model: AnyModel, samples: Projection, used: list[np.ndarray]) -> list[np.ndarray]:
    own = _weighted(model, samples.rows, samples.mode)
    return [
        own[rows] if mode == samples.mode else model.rows(mode, rows)[:, : own.shape[1]]
        for mode, rows in enumerate(used)
    ]


def _sums(mode: int, ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of `Comparison` for each of the stacked rows of `mode`, as a task of `Cells.total`."""
    fitted = cell_values(np.ones(rows.shape[1]), [rows] * ids.shape[1], list(ids.T))
    terms = np.square(values - fitted), np.square(values), np.square(fitted), np.ones(len(values))
    return np.column_stack([np.bincount(ids[:, mode], term, len(rows)) for term in terms]), np.zeros(1)
