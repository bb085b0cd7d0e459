"""Factor rows for new slices, with the rest of the model as it is.

Under the default model, the row of a slice ``x`` minimises ``‖x - K row‖``, where ``K`` is the Khatri-Rao product of
the other factors times the weights. With a mask, only the observed cells of ``x`` count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._core.checks import check_size, show
from tensorly_stream._core.kinds import MISSING, POISSON, check_kind
from tensorly_stream._inputs.coordinates import Coordinates, Labelled
from tensorly_stream._inputs.gaps import Observed, marks_gaps, read_with_gaps, refuse_mask
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.remote import remote_reader
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import (
    Entries,
    Schema,
    compact,
    is_tensor,
    is_xarray,
    read_table,
    read_tensor,
)
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.incremental.calls import only_new_mode
from tensorly_stream.incremental.ledgers.ledger import Ledger
from tensorly_stream.incremental.reading.gaps import rows_despite_gaps, solve_exactly
from tensorly_stream.incremental.reading.queries import opened_as
from tensorly_stream.incremental.state import AnyModel, FittedState
from tensorly_stream.models.algebra import hadamard, pad, reciprocal
from tensorly_stream.models.sources import opened
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.sparse import SparseTensor


class Projection(NamedTuple):
    """New slices, and their rows."""

    #: Slices x rank, in the scale of the factor whose columns have unit norm.
    rows: np.ndarray
    mode: int
    #: The slices' labels, if they have any.
    labels: pd.Index | None
    #: The slices as an array, `Entries` or `Observed`, or as a remote table in which `schema` finds each one's row.
    X: Any
    schema: Schema | None
    #: Whether only the observed cells count.
    has_gaps: bool
    is_table: bool = False


def project(state: FittedState, X: Any, mode: int | None, mask: Any) -> Projection:
    """Place the slices of a tensor or a table along `mode`, or else along the one in which they are new."""
    if state.schema is None or is_tensor(X):
        return _of_tensor(state, X, mode, mask)
    refuse_mask(mask)
    assert state.row_schema is not None
    return _of_table(state.model, state.row_schema, X, mode)


def rows_for(model: AnyModel, tensor: Any, mode: int, n_slices: int, first: int = 0) -> np.ndarray:
    """Return the rows of `mode` for the slices of an opened tensor from `first` on."""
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
    gram = hadamard(model.grams, mode) * is_alive * is_alive[:, None]
    target = target * is_alive
    rows = pad(target)
    solve_exactly(rows, target, gram, model.settings.options.is_non_negative(mode))
    out[tensor.used[mode] - first] = (rows * reciprocal(weights * is_alive))[:, : out.shape[1]]
    return out


def _of_tensor(state: FittedState, X: Any, mode: int | None, mask: Any) -> Projection:
    model = state.model
    index = None
    order = len(model.shape)
    if state.coordinates is not None and is_xarray(X):
        X, mask, mode, index = _aligned(state.coordinates, X, mask, mode)
    mode = order - 1 if mode is None else mode
    has_gaps = model.kind == MISSING or mask is not None or marks_gaps(X)
    if model.kind == POISSON:
        check_kind("poisson", "zero", mask is not None)
        has_gaps = False
    # The checked data serves later comparisons too.
    data: Entries | Observed | np.ndarray
    data = read_with_gaps(X, (order, mode), mask) if has_gaps else read_tensor(X, (order, mode), model.kind)
    _check_shape(data.shape, model.shape, mode)
    check_size(data.shape, model.settings.rank)
    n_slices = data.shape[mode]
    if isinstance(model, Ledger):
        data = data.entries() if isinstance(data, Observed) else data
        with opened(data, None, model.settings.rank, model.kind) as (cells, _, _):
            rows = rows_for(model, cells, mode, n_slices)
    elif isinstance(data, Observed) or (has_gaps and isinstance(data, Entries)):
        rows = rows_despite_gaps(model, data, mode)
    elif isinstance(data := compact(data), Entries):
        rows = rows_for(model, SparseTensor(*data), mode, n_slices)
    else:
        rows = rows_for(model, DenseTensor(data, float(np.vdot(data, data))), mode, n_slices)
    return Projection(rows, mode, index, data, None, has_gaps)


def _aligned(
    known: Coordinates, X: Any, mask: Any, mode: int | None
) -> tuple[Any, Any, int, pd.Index | None]:
    """Return a DataArray as a tensor and a mask in the model's order, the mode of its slices, and their labels."""
    labelled = Labelled.of(X, mask, known.names).snapped(known)
    if mode is None:
        absent = [at for at, name in enumerate(known.names) if name not in X.dims]
        mode = absent[0] if absent else only_new_mode(known, labelled.coordinates)
        mode = len(known.names) - 1 if mode is None else mode
    tensor, mask, given = labelled.aligned(known, mode, "hidden")
    for at, (name, old, new) in enumerate(zip(known.names, known.indexes, given.indexes, strict=True)):
        if at != mode and old is not None and new is not None and len(new) > len(old):
            raise ValueError(
                f"X has coordinates of {name!r} that the model lacks, such as {show(new[len(old)])}. Bring it to "
                "the model's with X.sel or X.interp. If its slices are new along that mode, name it with mode=."
            )
    return tensor, mask, mode, given.indexes[mode]


def _check_shape(given: tuple[int, ...], known: tuple[int, ...], mode: int) -> None:
    if given != (*known[:mode], *given[mode : mode + 1], *known[mode + 1 :]):
        raise ValueError(
            f"X has shape {given}, but must have the model's {known} in all modes other than "
            f"{mode}. If the slices are new along another mode, name it with mode=."
        )


def _of_table(model: AnyModel, schema: Schema, X: Any, mode: int | None) -> Projection:
    """There is a slice for each label of one column, by default the column that has only new labels."""
    reading = _with_own_labels(schema, mode)
    has_gaps = model.kind == MISSING
    if remote_reader(X):
        with opened_as(model.kind, X, reading, model.settings.rank, None, True) as (data, _, new_labels):
            mode, rows, index = _placed(model, reading, data, new_labels, mode)
        return Projection(rows, mode, index, X, _with_own_labels(schema, mode), has_gaps, is_table=True)

    entries, new_labels = read_table(Table(X), reading, model.kind)
    with opened_as(model.kind, entries, None, model.settings.rank, None, True) as (data, _, _):
        mode, rows, index = _placed(model, reading, data, new_labels, mode)
    # Labels are slow to read, so the entries serve later comparisons too. Their slices then count from 0.
    indices = list(entries.indices)
    indices[mode] = indices[mode] - len(reading.labels[mode])
    shape = (*entries.shape[:mode], len(rows), *entries.shape[mode + 1 :])
    return Projection(
        rows, mode, index, Entries(indices, entries.values, shape), None, has_gaps, is_table=True
    )


def _placed(
    model: AnyModel, schema: Schema, data: Any, new_labels: Sequence[list[Any]], mode: int | None
) -> tuple[int, np.ndarray, pd.Index]:
    """Return the mode of an opened table's new slices, their rows and their labels."""
    if mode is None:
        mode = _new_column(schema, data.used, new_labels)
    rows = rows_for(model, data, mode, len(new_labels[mode]), len(schema.labels[mode]))
    return mode, rows, pd.Index(new_labels[mode], name=schema.names[mode], tupleize_cols=False)


def _with_own_labels(schema: Schema, mode: int | None) -> Schema:
    """Return the schema that takes all labels of `mode` for new ones."""
    return Schema(
        [Labels(old.name) if at == mode else old for at, old in enumerate(schema.labels)], schema.value
    )


def _new_column(schema: Schema, used: Sequence[np.ndarray], new_labels: Sequence[list[Any]]) -> int:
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
