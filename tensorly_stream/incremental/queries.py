"""Questions to a fitted model: values at cells, and rows for new slices."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._core.kinds import SQUARED
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.tensors import Schema, is_tensor
from tensorly_stream._inputs.values import read_indices
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.als.algebra import EXACT, hadamard, pad, reciprocal, solve, squared_norm
from tensorly_stream.als.cells import cell_values
from tensorly_stream.als.loop import overlap
from tensorly_stream.als.packing import renumber
from tensorly_stream.als.sources import opened
from tensorly_stream.incremental.ledger import Ledger
from tensorly_stream.incremental.model import Model
from tensorly_stream.losses.scores import cosine
from tensorly_stream.losses.sources import opened_cells

AnyModel = Model | Ledger


def opened_as(
    kind: str,
    X: Any,
    schema: Schema | None,
    row_size: int,
    lone_slice: tuple[int, int] | None,
    any_scale: bool,
) -> AbstractContextManager[tuple[Any, tuple[int, ...], list[list[Any]]]]:
    """Open `X` as a model of this kind takes it: as a `Tensor`, or as `Cells`."""
    if kind == SQUARED:
        return opened(X, schema, row_size, lone_slice, any_scale=any_scale)
    return opened_cells(X, schema, row_size, kind, lone_slice)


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


def project_tensor(model: AnyModel, X: Any, mode: int | None) -> np.ndarray:
    """Return the rows of a tensor's slices, by default along its last mode."""
    old = model.shape
    mode = len(old) - 1 if mode is None else mode
    with opened_as(model.kind, X, None, model.settings.rank, (len(old), mode), True) as (data, shape, _):
        wanted = list(old)
        wanted[mode : mode + 1] = shape[mode : mode + 1]
        if list(shape) != wanted:
            raise ValueError(
                f"X has shape {shape}, but must have the model's {old} in all modes other than "
                f"{mode}. If the slices are new along another mode, name it with mode=."
            )
        return _project(model, data, mode, shape[mode])


def project_table(model: AnyModel, schema: Schema, X: Any, mode: int | None) -> pd.DataFrame:
    """Return a row for each label of one column, by default the column that has only new labels."""
    vocabularies = [Labels(old.name) if number == mode else old for number, old in enumerate(schema.labels)]
    reading = Schema(vocabularies, schema.value)
    with opened_as(model.kind, X, reading, model.settings.rank, None, True) as (data, _, new_labels):
        if mode is None:
            mode = _new_mode(schema, data.used, new_labels)
        rows = _project(model, data, mode, len(new_labels[mode]), len(vocabularies[mode]))
    index = pd.Index(new_labels[mode], name=schema.names[mode], tupleize_cols=False)
    return pd.DataFrame(rows, index, copy=False)


def score(model: AnyModel, schema: Schema | None, X: Any) -> float:
    """Return how well the model accounts for `X` under its own loss."""
    with opened_as(model.kind, X, schema, 1, None, True) as (data, shape, _):
        if schema is None and shape != model.shape:
            raise ValueError(
                f"X has shape {shape}, but the model has {model.shape}. score takes held-out entries of the same "
                "tensor; to cross-validate, pass a table with a row per entry."
            )
        if isinstance(model, Ledger):
            return model.score(data)
        weights = model.scales * reciprocal(model.scales.max())
        rows = [model.rows(mode, used) for mode, used in enumerate(data.used)]
        shared = overlap(data, rows) @ weights if data.squared_norm else 0.0
        return cosine(data.squared_norm, shared, squared_norm(weights, _grams(model)))


def _grams(model: Model) -> list[np.ndarray]:
    return [mix.T @ factor.gram @ mix for mix, factor in zip(model.view.mixes, model.factors, strict=True)]


def _new_mode(schema: Schema, used: Sequence[np.ndarray], new_labels: Sequence[list[Any]]) -> int:
    modes = [
        mode
        for mode, (old, new) in enumerate(zip(schema.labels, new_labels, strict=True))
        if new and (used[mode] >= len(old)).all()
    ]
    if len(modes) == 1:
        return modes[0]
    names = [schema.names[mode] for mode in modes]
    cause = (
        f"Columns {names} all have only new labels, and a slice can be placed only by labels that are known"
        if modes
        else "No column of X has only new labels"
    )
    raise ValueError(f"{cause}. Say which of {schema.names} is to get factor rows, with mode=.")


def _project(model: AnyModel, tensor: Any, mode: int, n_slices: int, first: int = 0) -> np.ndarray:
    """Return the least-squares rows of `mode` for the slices of `tensor` from `first` on, with all else as it is."""
    if isinstance(model, Ledger):
        return model.project(tensor, mode, n_slices, first)
    weights = model.scales
    out = np.zeros((n_slices, model.settings.rank))
    if tensor.squared_norm == 0:
        return out
    target = aligned_zeros((len(tensor.used[mode]), len(weights)))
    factors = [target if other == mode else model.rows(other, used) for other, used in enumerate(tensor.used)]
    tensor.add_mttkrp(target, factors, mode)
    # The weights come last, since the squares of long-forgotten ones would vanish.
    is_alive = weights > VANISHED
    gram, target = hadamard(_grams(model), mode) * is_alive * is_alive[:, None], target * is_alive
    rows = pad(target)
    solve(rows, target, gram, False)
    if model.settings.non_negative:
        np.maximum(rows, 0.0, out=rows)
        solve(rows, target, gram, True, EXACT)
    out[tensor.used[mode] - first] = (rows * reciprocal(weights * is_alive))[:, : out.shape[1]]
    return out


def _predict_table(weights: np.ndarray, factors: list[np.ndarray], schema: Schema, X: Any) -> np.ndarray:
    return cell_values(weights, factors, read_cells(X, schema, ()))
