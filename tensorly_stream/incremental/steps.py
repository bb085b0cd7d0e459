"""From a call's data to the next state. Nothing here changes the state that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.checks import check_size
from tensorly_stream._core.kinds import MISSING, SQUARED, check_kind
from tensorly_stream._core.limits import MAX_LABELS
from tensorly_stream._inputs.gaps import read_observed
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import (
    Entries,
    Schema,
    compact,
    is_spark,
    read_table,
    read_tensor,
    refuse_tensor,
)
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.incremental.calls import FitCall
from tensorly_stream.incremental.growth import grown_shape, overlap_error
from tensorly_stream.incremental.ledgers import treatments
from tensorly_stream.incremental.ledgers.ledger import Ledger
from tensorly_stream.incremental.reading.queries import opened_as
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.squared.outliers import guarded
from tensorly_stream.incremental.squared.update import Step, next_step
from tensorly_stream.incremental.squared.widening import ready_for
from tensorly_stream.incremental.state import AnyModel, FittedState
from tensorly_stream.incremental.window.model import WindowModel
from tensorly_stream.incremental.window.slices import HeldSlices
from tensorly_stream.models.squared.loop import Tensor


class Outcome(NamedTuple):
    """The next state. It is valid once the `changes` have been applied, and the schema has its `new_labels`."""

    state: FittedState
    changes: Sequence[Any]
    new_labels: list[list[Any]]
    #: The mode that counts as time, and for each mode the rows that had an entry.
    time: int
    touched: Sequence[np.ndarray]


def following(state: FittedState, model: AnyModel, call: FitCall) -> Outcome:
    """Take a call's data into `model`, which is that of `state` under the parameters as they are now."""
    if call.mask is not None and model.kind != MISSING:
        check_kind(model.settings.loss, model.settings.absent, has_gaps=True)
        raise ValueError(
            "X has a mask, but the model began without one, and so reads every cell as known. Start it with "
            "absent='missing' if later slices may have gaps."
        )
    return _grown(state, model, call) if state.slices is None else _slid(state, model, state.slices, call)


def learn(
    model: GrowingModel, tensor: Tensor, schema: Schema | None, step: Callable[[GrowingModel, Tensor], Step]
) -> Step:
    """Take a step of the default model. Rows that each count as 1 can hold no correction, so they need no guard."""
    return guarded(model, tensor, step) if schema is None or schema.value is not None else step(model, tensor)


def read_locally(
    call: FitCall, schema: Schema | None, lone_slice: tuple[int, int] | None, kind: str
) -> tuple[Entries | np.ndarray, list[list[Any]]]:
    """Return the checked data for a window, and a table's new labels."""
    if schema is None:
        if kind == MISSING:
            return read_observed(call.X, lone_slice, call.mask), []
        data = read_tensor(call.X, lone_slice, kind)
        return compact(data) if kind == SQUARED else data, []
    if is_spark(call.X):
        raise TypeError(
            "window holds its slices in this process, so X cannot stay in Spark. Pass X.toArrow()."
        )
    refuse_tensor(call.X, schema)
    return read_table(Table(call.X), schema, kind)


def _grown(state: FittedState, model: AnyModel, call: FitCall) -> Outcome:
    """Add a call's data to all of the past."""
    assert not isinstance(model, WindowModel)
    old = model.shape
    append = call.append
    schema = state.schema
    lone_slice = None if append is None else (len(old), append)
    has_scale = isinstance(model, GrowingModel) and bool(model.weights.any())
    source = opened_as(model.kind, call.X, schema, model.row_size, lone_slice, has_scale, call.mask)
    with source as (tensor, given, new_labels):
        shape = grown_shape(old, given, append)
        _check_growth(model, shape)
        coordinates = call.coordinates_for(shape)
        if append is not None:
            tensor.used[append] = tensor.used[append] + old[append]
        elif schema is None and not call.accumulate and tensor.reaches_into(old):
            raise overlap_error(old)
        changes: Sequence[Any]
        if isinstance(model, GrowingModel):
            model, changes = learn(ready_for(model, tensor), tensor, schema, partial(next_step, shape=shape))
            changes = [change for change in changes if change.writes]
        else:
            model, changes = treatments.added(model, tensor, shape)
    time = len(shape) - 1 if append is None else append
    return Outcome(
        replace(state, model=model, coordinates=coordinates), changes, new_labels, time, tensor.used
    )


def _slid(state: FittedState, model: AnyModel, slices: HeldSlices, call: FitCall) -> Outcome:
    """Add a call's data to the window, let the oldest slices go, and fit those that remain."""
    old = model.shape
    append = call.append
    window = model.settings.window
    assert window is not None
    if append is not None and not (slices.is_settled and append == slices.mode):
        if append in model.settings.fixed_modes:
            raise ValueError(f"Mode {append} is one of fixed_modes, so the window cannot slide along it.")
        slices = _settled(slices, append, model.kind)
    time = slices.mode
    data, new_labels = read_locally(
        call, state.schema, None if append is None else (len(old), time), model.kind
    )
    if state.schema is not None:
        first = -slices.n_dropped
        shape = (*data.shape[:-1], data.shape[-1] + first)
    else:
        first = 0 if append is None else old[time]
        if append is None and not (call.accumulate and data.shape[time : time + 1] == (old[time],)):
            raise ValueError(
                f"With a window, say where X goes: append={time} for new slices, or accumulate=True to add to the "
                f"window's cells, of shape {old}."
            )
        shape = grown_shape(old, data.shape, append)
    _check_growth(model, (*shape[:time], min(shape[time], window), *shape[time + 1 :]))
    if not model.scales.any():
        check_scale(data if isinstance(data, np.ndarray) else data.values)
    n_gone = max(shape[time] - window, 0)
    coordinates = call.coordinates_for(shape, time, n_gone)
    slices = slices.added(data, first, window, model.kind)
    if isinstance(model, Ledger):
        kept = [np.arange(size) + n_gone * (mode == time) for mode, size in enumerate(slices.shape)]
        kept = [np.where(rows < size, rows, -1) for rows, size in zip(kept, old, strict=True)]
        with opened_as(model.kind, slices.data(), None, model.row_size, None, True) as (cells, _, _):
            model = treatments.slid(model, cells, slices.shape, kept)
    else:
        assert isinstance(model, WindowModel)
        model = model.refit(slices, n_gone)
    state = replace(state, model=model, coordinates=coordinates, slices=slices)
    return Outcome(state, [], new_labels, time, list(map(np.arange, model.shape)))


def _settled(slices: HeldSlices, append: int, kind: str) -> HeldSlices:
    """Return the window along the mode `append`. A `fit` can only presume which mode that will be."""
    if append != slices.mode:
        if slices.is_settled or slices.n_dropped:
            raise ValueError(
                f"The window slides along mode {slices.mode}, so append={append} cannot be obeyed. For a window along "
                f"mode {append}, begin a new model with partial_fit(X, append={append}) in place of fit."
            )
        slices = HeldSlices.empty(append, len(slices.shape)).added(slices.data(), 0, MAX_LABELS, kind)
    return replace(slices, is_settled=True)


def _check_growth(model: AnyModel, shape: tuple[int, ...]) -> None:
    check_size(shape, model.row_size)
    for mode in model.settings.fixed_modes:
        if shape[mode] != model.shape[mode]:
            raise ValueError(
                f"Mode {mode} is one of fixed_modes, so it cannot grow from {model.shape[mode]:,} to {shape[mode]:,} "
                "rows: init has none for the new ones."
            )
