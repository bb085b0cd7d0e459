"""A model's first call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorly_stream._core.backend import dtype_of, from_cp
from tensorly_stream._core.checks import check_random_state
from tensorly_stream._core.kinds import SQUARED, check_has_values
from tensorly_stream._inputs.tensors import Schema, is_xarray, new_schema
from tensorly_stream.incremental import growth
from tensorly_stream.incremental.calls import FitCall
from tensorly_stream.incremental.ledgers import treatments
from tensorly_stream.incremental.patterns import PatternNumbers
from tensorly_stream.incremental.reading.projection import rows_for
from tensorly_stream.incremental.reading.queries import opened_as
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.squared.update import model_of_factors, starter
from tensorly_stream.incremental.state import AnyModel, FittedState, model_class
from tensorly_stream.incremental.steps import Outcome, following, learn, read_locally
from tensorly_stream.incremental.window.model import WindowModel
from tensorly_stream.incremental.window.slices import HeldSlices
from tensorly_stream.models.options import Init, check_init


def first(params: Mapping[str, Any], call: FitCall, is_partial: bool) -> Outcome | None:
    """Return a new model of the call's data, or None if that is a table without rows."""
    start = _Start(params, call)
    if is_partial and start.has_past():
        return start.after_init()
    return start.fitted() if start.settings.window is None else start.windowed()


class _Start:
    """The checked parameters and arguments of a first call, and the three ways in which it can go."""

    def __init__(self, params: Mapping[str, Any], call: FitCall) -> None:
        dtype = dtype_of(call.X)
        self.init = params["init"]
        self.sample_mode = params["sample_mode"]
        self.schema = new_schema(params["modes"], params["value"])
        #: That of a CPTensor as `init`, if the data is a tensor.
        self.init_shape: tuple[int, ...] = ()
        if self.schema is None:
            if not isinstance(self.init, str):
                self.init_shape = tuple(map(len, from_cp(self.init, "init")[1]))
            elif not is_xarray(call.X):
                growth.check_first_samples(call.append, self.sample_mode, call.X)
            call = call.for_new_model(len(self.init_shape) or None)
        self.lone_slice = growth.first_slice(call.append)
        if self.init_shape and call.append is not None:  # The order is known, so any mode may be left out.
            call = call._replace(append=growth.check_mode(call.append, "append", len(self.init_shape)))
            self.lone_slice = len(self.init_shape), call.append
        self.call = call
        labelled = self.schema or call.coordinates
        self.names = labelled.names if labelled else []
        self.settings = Settings.check(params, self.names, call.has_gaps, dtype)
        self.kind = self.settings.options.kind
        check_has_values(self.kind, self.schema is None or self.schema.value is not None)
        self.rng = check_random_state(params["random_state"])

    def has_past(self) -> bool:
        """Tell whether `init` stands for slices that came before. It then has another shape than the data."""
        if not self.init_shape or 0 in self.init_shape or self.settings.window:
            return False
        shape = list(np.shape(self.call.X))
        if self.lone_slice is not None and len(shape) < len(self.init_shape):
            shape.insert(self.call.append, 1)
        return tuple(shape) != self.init_shape

    def after_init(self) -> Outcome:
        """Take `init` for the past, and add the data to it."""
        settings = self.settings.for_order(len(self.init_shape))
        factors = check_init(self.init, self.init_shape, settings.rank, settings.options)
        model = _of_factors(settings, factors, self.rng)
        call = self.call
        if call.coordinates is not None and call.append is not None:  # The slices of init have no labels.
            call = call._replace(coordinates=call.coordinates.replacing(call.append, None))
        return following(self._state(model, factors), model, call)

    def fitted(self) -> Outcome | None:
        """Decompose the data as `sparse_parafac` does."""
        with self._opened(self.call.X, self.schema, self.call.mask) as (tensor, shape, new_labels):
            time = self._time_mode(shape)
            if self.schema is not None and not any(shape):
                return None
            state, changes = self._decomposed(tensor, shape, time)
        state = replace(state, coordinates=self.call.coordinates_for(shape))
        return Outcome(state, changes, new_labels, time, tensor.used)

    def windowed(self) -> Outcome | None:
        """Hold the last slices of the data, and decompose those."""
        assert self.settings.window is not None
        data, new_labels = read_locally(self.call, self.schema, self.lone_slice, self.kind)
        time = self._time_mode(data.shape)
        if self.schema is not None and not any(data.shape):
            return None
        if time in self.settings.for_order(len(data.shape)).fixed_modes:
            raise ValueError(f"The window slides along mode {time}, so that cannot be one of fixed_modes.")
        slices = replace(HeldSlices.empty(time, len(data.shape)), is_settled=self.call.append is not None)
        slices = slices.added(data, 0, self.settings.window, self.kind)
        with self._opened(slices.data(), None, None) as (tensor, shape, _):
            state, changes = self._decomposed(tensor, shape, time)
        coordinates = self.call.coordinates_for(data.shape, time, slices.n_dropped)
        state = replace(state, coordinates=coordinates, slices=slices)
        return Outcome(state, changes, new_labels, time, tensor.used)

    def _opened(self, X: Any, schema: Schema | None, mask: Any) -> Any:
        settings = self.settings
        is_squared = self.kind == SQUARED
        row_size = (
            settings.summary_rank if is_squared else model_class(self.kind, False).record_size(settings)
        )
        return opened_as(self.kind, X, schema, row_size, self.lone_slice, False, mask)

    def _time_mode(self, shape: tuple[int, ...]) -> int:
        """Check `sample_mode` and `append`, and return the mode along which slices are likely to come."""
        mode = len(shape) - 1
        if self.sample_mode is not None:
            samples = growth.check_mode(self.sample_mode, "sample_mode", len(shape), self.names)
            mode = samples if self.schema is None else mode
        return mode if self.call.append is None else growth.check_first_append(self.call.append, shape)

    def _decomposed(
        self, tensor: Any, shape: tuple[int, ...], time: int
    ) -> tuple[FittedState, Sequence[Any]]:
        """Return the state, and the changes that make it valid."""
        order = len(shape)
        settings = self.settings.for_order(order)
        init = _checked_init(
            self.init, settings, tensor, shape, self._mode_of_any_length(settings, order, time)
        )
        model: AnyModel
        changes: Sequence[Any] = []
        if self.kind != SQUARED:
            empty = model_class(self.kind, False).empty(settings, order)
            model = treatments.started(empty, tensor, shape, init, self.rng)
        elif settings.window is None:
            empty = GrowingModel.empty(settings, order)
            model, changes = learn(empty, tensor, self.schema, starter(shape, init, self.rng))
        else:
            model = WindowModel.fitted(settings, tensor, shape, init, self.rng)
        return self._state(model, init), changes

    def _mode_of_any_length(self, settings: Settings, order: int, time: int) -> int | None:
        """Return the mode along which `init` may have other slices than the data."""
        if self.schema is not None:
            return None
        if settings.window or self.call.append is not None or self.sample_mode is not None:
            return time
        free = settings.options.free_modes(order)
        return free[0] if len(free) == 1 else None

    def _state(self, model: AnyModel, init: Init) -> FittedState:
        norms = None
        if model.settings.fixed_modes:
            norms = np.array([np.linalg.norm(np.asarray(factor), axis=0) for factor in init])
        return FittedState(model, PatternNumbers.empty(model.settings.rank), self.schema, init_norms=norms)


def _checked_init(
    init: Any, settings: Settings, tensor: Any, shape: tuple[int, ...], mode: int | None
) -> Init:
    """Check `init`. Along `mode` it may have other slices than `tensor`, whose rows are then found by projection."""
    if isinstance(init, str) or mode is None or mode in settings.fixed_modes:
        return check_init(init, shape, settings.rank, settings.options)
    weights, factors = from_cp(init, "init")
    if len(factors) != len(shape) or len(factors[mode]) == shape[mode]:
        return check_init(init, shape, settings.rank, settings.options)
    factors[mode] = np.ones((1, len(weights)))
    one_slice = (*shape[:mode], 1, *shape[mode + 1 :])
    checked: Any = check_init((weights, factors), one_slice, settings.rank, settings.options)
    model = _of_factors(settings, checked, np.random.default_rng(0))
    checked[mode] = checked[mode] * rows_for(model, tensor, mode, shape[mode])
    return checked


def _of_factors(settings: Settings, factors: Any, rng: np.random.Generator) -> AnyModel:
    kind = settings.options.kind
    if kind == SQUARED:
        return model_of_factors(settings, factors, rng)
    return treatments.of_factors(model_class(kind, False), settings, factors, rng)
