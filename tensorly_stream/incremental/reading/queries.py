"""Questions to a fitted model about its own cells."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.tensors import Schema, is_tensor
from tensorly_stream._inputs.values import read_indices
from tensorly_stream.incremental.ledgers.ledger import Ledger
from tensorly_stream.incremental.state import AnyModel
from tensorly_stream.models.algebra import cell_values, reciprocal, squared_norm
from tensorly_stream.models.packing import renumber
from tensorly_stream.models.scores import cosine
from tensorly_stream.models.sources import opened
from tensorly_stream.models.squared.loop import overlap


def opened_as(
    kind: str,
    X: Any,
    schema: Schema | None,
    row_size: int,
    lone_slice: tuple[int, int] | None,
    any_scale: bool,
    mask: Any = None,
) -> AbstractContextManager[tuple[Any, tuple[int, ...], list[list[Any]]]]:
    """Open `X` as a model of this kind takes it: as a `Tensor`, or as `Cells`."""
    return opened(X, schema, row_size, kind, lone_slice, mask, any_scale=any_scale)


def read_cells(X: Any, schema: Schema | None, shape: Sequence[int]) -> list[np.ndarray]:
    """Return the indices that a table or an array names. An unknown label gets one past the last row."""
    if is_tensor(X):
        raise TypeError("predict takes a table or an (n, order) array of indices, such as X.coords.T.")
    table = Table(X)
    if schema is not None and (is_table(X) or all(table.has(labels.name) for labels in schema.labels)):
        return [labels.lookup(table, labels.name) % (len(labels) + 1) for labels in schema.labels]
    if len(table.names) != len(shape) and (table.names or table.n_rows):
        raise ValueError(
            f"X must have one column of indices for each of {len(shape)} modes, not {len(table.names)}."
        )
    names = table.names or range(len(shape))
    remedy = "Correct it; to name cells by their labels, pass a table"
    return [read_indices(table, name, size, remedy) for name, size in zip(names, shape, strict=True)]


def predict(model: AnyModel, cells: Sequence[np.ndarray]) -> np.ndarray:
    """Return the public model's values, from just the rows that `cells` name."""
    used, positions = zip(*map(renumber, cells, (size + 1 for size in model.shape)), strict=True)
    factors = [model.rows(mode, rows) for mode, rows in enumerate(used)]
    return cell_values(model.scales, factors, positions)


def predictor(model: AnyModel, schema: Schema) -> Callable[[Any], np.ndarray]:
    """Return `predict` for tables, as a function that holds only the public model and can be pickled."""
    factors = [model.rows(mode, np.arange(size + 1)) for mode, size in enumerate(model.shape)]
    return partial(_predict_table, model.scales, factors, schema)


def score(model: AnyModel, schema: Schema | None, X: Any, mask: Any = None) -> float:
    """Return how well the model accounts for `X` under its own loss."""
    with opened_as(model.kind, X, schema, 1, None, True, mask) as (data, shape, _):
        if schema is None and shape != model.shape:
            raise ValueError(
                f"X has shape {shape}, but the model has {model.shape}. score takes held-out entries of the same "
                "tensor; to cross-validate, name the sample_mode or pass a table with a row per entry."
            )
        if isinstance(model, Ledger):
            return model.score(data)
        weights = model.scales * reciprocal(model.scales.max())
        rows = [model.rows(mode, used) for mode, used in enumerate(data.used)]
        shared = overlap(data, rows) @ weights if data.squared_norm else 0.0
        return cosine(data.squared_norm, shared, squared_norm(weights, model.grams))


def _predict_table(weights: np.ndarray, factors: list[np.ndarray], schema: Schema, X: Any) -> np.ndarray:
    return cell_values(weights, factors, read_cells(X, schema, ()))
