"""How well a CP decomposition fits a tensor. Nothing here builds the model's dense tensor."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import from_cp
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import is_table
from tensorly_stream._inputs.tensors import Schema, is_spark
from tensorly_stream.als import algebra
from tensorly_stream.als.loop import overlap
from tensorly_stream.als.sources import opened

__all__ = ["fitness", "relative_error"]


def relative_error(cp: Any, X: Any, *, value: Hashable | None = None) -> float:
    """Return ``‖X - X̂‖ / ‖X‖`` over all cells, where a cell with no entry is zero.

    It comes from inner products, so errors below about 1e-7 are lost in rounding.

    Parameters
    ----------
    cp : CPTensor or (weights, factors)
        For a table, the result of `IncrementalParafac.to_frames`, which names the columns and the labels.
    X : sparse array, dense tensor, table or Spark DataFrame
    value : column name, optional
        For a table, its numeric column. By default that of the model; if it has none, each row counts as 1.

    Returns
    -------
    float
        NaN if `X` is all zeros.
    """
    schema = _schema_of(cp, value) if is_table(X) or is_spark(X) else None
    weights, factors = from_cp(cp if schema is None else (cp[0], [frame.to_numpy() for frame in cp[1]]))
    scales, factors = algebra.normalize(factors)
    weights *= scales
    with opened(X, schema, 1) as (tensor, shape, _):
        if schema is None and shape != (sizes := tuple(map(len, factors))):
            raise ValueError(f"cp has shape {sizes}, but X has shape {shape}; they must be equal.")
        if tensor.squared_norm == 0:
            return math.nan
        rows = [algebra.pad(np.zeros((len(used), len(weights)))) for used in tensor.used]
        for part, factor, used in zip(rows, factors, tensor.used, strict=True):
            known = factor[used[used < len(factor)]]  # Labels that the model lacks come last.
            part[: len(known), : len(weights)] = known
        shared = overlap(tensor, rows)[: len(weights)] @ weights
    model = algebra.squared_norm(weights, [factor.T @ factor for factor in factors])
    return algebra.relative_error(tensor.squared_norm, shared, model)


def fitness(cp: Any, X: Any, *, value: Hashable | None = None) -> float:
    """Return ``1 - relative_error(cp, X)``: 1 for a perfect fit, and 0 for a model of zeros.

    Parameters
    ----------
    cp, X, value
        As for `relative_error`.

    Returns
    -------
    float
    """
    return 1 - relative_error(cp, X, value=value)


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
