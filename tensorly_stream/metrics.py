"""How well a CP decomposition fits a tensor, and a stream is forecast. Nothing here builds a dense tensor."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import from_cp
from tensorly_stream._core.kinds import MISSING, SQUARED, check_has_values, check_kind
from tensorly_stream._inputs.coordinates import aligned_with
from tensorly_stream._inputs.gaps import marks_gaps
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import is_table
from tensorly_stream._inputs.tensors import Schema, is_spark
from tensorly_stream.continuous.backtest import backtest
from tensorly_stream.models import algebra, engine
from tensorly_stream.models.sources import opened
from tensorly_stream.models.squared.loop import overlap

__all__ = ["backtest", "fitness", "relative_error"]


def relative_error(
    cp: Any,
    X: Any,
    *,
    value: Hashable | None = None,
    loss: str = "squared",
    absent: str | None = None,
    mask: Any = None,
) -> float:
    """Return ``‖X - X̂‖ / ‖X‖``, by default over all cells, where a cell with no entry is zero.

    It then comes from inner products, so errors below about 1e-7 are lost in rounding.

    Parameters
    ----------
    cp : CPTensor or (weights, factors)
        For a table, the result of `IncrementalParafac.to_frames`, which names the columns and the labels.
    X : sparse array, dense tensor, table or Spark DataFrame
    value : column name, optional
        For a table, its numeric column. By default that of the model; if it has none, each row counts as 1.
    loss : {"squared", "poisson"}, default "squared"
        With "poisson", the result is the root of the deviance over that of a constant tensor.
    absent : {"zero", "missing"}, optional
        With "missing", only the observed cells count, and a label that the model lacks stands for an average one.
        By default that of a model's frames, or else what `X` and `mask` imply, as in `sparse_parafac`.
    mask : tensor, optional
        1 where a cell is observed, and 0 where it is missing.

    Returns
    -------
    float
        NaN if `X` is all zeros.
    """
    X, mask = aligned_with(cp, X, mask)
    schema = _schema_of(cp, value) if is_table(X) or is_spark(X) else None
    weights, factors = from_cp(cp if schema is None else (cp[0], [frame.to_numpy() for frame in cp[1]]))
    scales, factors = algebra.normalize(factors)
    weights *= scales
    if absent is None:
        absent = "zero" if schema is None else cp[1][-1].attrs.get("absent", "zero")
    if (kind := check_kind(loss, absent, mask is not None or marks_gaps(X))) != SQUARED:
        check_has_values(kind, schema is None or schema.value is not None)
        return _on_cells(kind, [factors[0] * weights, *factors[1:]], X, schema, mask)
    with opened(X, schema, 1) as (tensor, shape, _):
        _check_shape(factors, shape, schema)
        if tensor.squared_norm == 0:
            return math.nan
        rows = [algebra.pad(np.zeros((len(used), len(weights)))) for used in tensor.used]
        for part, factor, used in zip(rows, factors, tensor.used, strict=True):
            known = factor[used[used < len(factor)]]  # Labels that the model lacks come last.
            part[: len(known), : len(weights)] = known
        shared = overlap(tensor, rows)[: len(weights)] @ weights
    model = algebra.squared_norm(weights, [factor.T @ factor for factor in factors])
    return algebra.relative_error(tensor.squared_norm, shared, model)


def fitness(
    cp: Any,
    X: Any,
    *,
    value: Hashable | None = None,
    loss: str = "squared",
    absent: str | None = None,
    mask: Any = None,
) -> float:
    """Return ``1 - relative_error(cp, X)``: 1 for a perfect fit, and 0 for a model of zeros.

    Parameters
    ----------
    cp, X, value, loss, absent, mask
        As for `relative_error`.

    Returns
    -------
    float
    """
    return 1 - relative_error(cp, X, value=value, loss=loss, absent=absent, mask=mask)


def _on_cells(kind: str, factors: list[np.ndarray], X: Any, schema: Schema | None, mask: Any) -> float:
    with opened(X, schema, 1, kind, mask=mask) as (cells, shape, _):
        _check_shape(factors, shape, schema)
        rows = [
            np.vstack([factor, factor.mean(axis=0) * (kind == MISSING)])[np.minimum(used, len(factor))]
            for factor, used in zip(factors, cells.used, strict=True)
        ]
        expected = np.prod([factor.sum(axis=0) for factor in factors], axis=0).sum()
        return engine.relative_error(kind, cells, np.concatenate(rows), shape, expected)


def _check_shape(factors: list[np.ndarray], shape: tuple[int, ...], schema: Schema | None) -> None:
    if schema is None and shape != (sizes := tuple(map(len, factors))):
        raise ValueError(f"cp has shape {sizes}, but X has shape {shape}; they must be equal.")


def _schema_of(frames: Any, value: Hashable | None) -> Schema:
    if not (isinstance(frames, tuple | list) and all(isinstance(part, pd.DataFrame) for part in frames[-1])):
        raise TypeError("X is a table, so cp must carry its labels: pass model.to_frames().")
    attrs = frames[1][-1].attrs
    if attrs.get("is_window"):
        raise ValueError(
            "cp is a ContinuousCP's, whose last mode is a window of periods and not a column of X. Call "
            "model.fitness(), or pass model.decomposition_ and a tensor such as model.window_."
        )
    labels = [Labels.restore({"name": part.index.name, "values": part.index}) for part in frames[1]]
    return Schema(labels, attrs.get("value") if value is None else value)
