"""One step from a model to the next. Nothing here changes the model that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream.incremental.components import Units, least_loss
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared import summary
from tensorly_stream.incremental.squared.factor import Change, Factor
from tensorly_stream.incremental.squared.inparten2 import InParTen2
from tensorly_stream.incremental.squared.model import Model
from tensorly_stream.incremental.squared.past import Past, PastALS, refuse_overflow, zero_factors
from tensorly_stream.incremental.squared.view import Summary, compress, modes_to_hold, showing, upright
from tensorly_stream.models.squared.algebra import THOROUGH, inner, pad, squared_norm
from tensorly_stream.models.squared.loop import Tensor, overlap
from tensorly_stream.models.squared.options import Init
from tensorly_stream.models.squared.pruning import SPARE
from tensorly_stream.models.squared.static import decompose

# From this share of the squared norm on, new entries can upset the public components.
_UPSETTING = 0.2
# Below this share of the largest weight a component is dropped: its square would underflow and its inverse overflow.
_FADED = 1e-30
# Up to this many rows without entries, solving for each is cheaper than for the matrix that stands for them.
_FEW_ROWS = 256


class Step(NamedTuple):
    """The next model. It is valid, and the one before is not, once `changes` have been applied."""

    model: Model
    changes: list[Change]


def starter(shape: Sequence[int], init: Init, rng: np.random.Generator) -> Callable[[Model, Tensor], Step]:
    """Return the step that a `fit` takes. Each time that it is taken, it draws the same random numbers."""
    state = rng.bit_generator.state

    def learn(model: Model, tensor: Tensor) -> Step:
        rng.bit_generator.state = state
        first, changes = _first_step(model, tensor, shape, init, rng)
        return Step(replace(first, seed=int(rng.integers(2**62))), changes)

    return learn


def model_of_factors(settings: Settings, factors: Sequence[np.ndarray], rng: np.random.Generator) -> Model:
    """Return the model of a tensor that is exactly the CP model with these factors."""
    shape = [len(factor) for factor in factors]
    rows = [pad(factor, padded(settings.summary_rank)) for factor in factors]
    model, changes = _from_scratch(
        Model.empty(settings, len(shape)), shape, list(map(np.arange, shape)), rows
    )
    for change in changes:
        change.apply()
    return replace(model, seed=int(rng.integers(2**62)))


def _first_step(
    model: Model, tensor: Tensor, shape: Sequence[int], init: Init, rng: np.random.Generator
) -> Step:
    """Decompose `tensor` just as `sparse_parafac` does. `model` is all zeros."""
    settings = model.settings
    rank = settings.rank
    kept = settings.summary_rank
    # Only factors that are left as they were have anything in the rows of empty slices.
    is_left_whole = bool(settings.fixed_modes) or not (isinstance(init, str) or settings.n_iter_max)
    if tensor.squared_norm == 0 and not is_left_whole:
        return _without_entries(model, shape)
    factors, errors = decompose(tensor, shape, rank, init, settings.options, rng)
    held = list(map(np.arange, shape)) if is_left_whole else tensor.used
    rows = [pad(factor[part], padded(kept)) for factor, part in zip(factors, held, strict=True)]
    unexplained = errors[-1] ** 2 * tensor.squared_norm if errors else 0.0
    if kept > rank and settings.n_iter_max:
        unexplained = summary.fit_residual(rows, tensor, settings, rng)
    first, changes = _from_scratch(model, shape, held, rows)
    return Step(replace(first, unexplained=max(unexplained, 0.0), errors=tuple(errors)), changes)


def _from_scratch(
    model: Model, shape: Sequence[int], held: Sequence[np.ndarray], rows: Sequence[np.ndarray]
) -> Step:
    """Return the step to factors that are zero but for the rows `held`. Their first components are shown."""
    grams = np.array([inner(part, part, model.settings.summary_rank) for part in rows])
    units = Units.of(grams)
    changes = _changes(model, shape, held, rows, np.zeros_like(grams), units)
    view = showing(units.weights, len(shape), np.arange(model.settings.rank))
    return _step(model, changes, weights=units.weights, view=view)


@np.errstate(over="call", call=refuse_overflow)
def next_step(model: Model, tensor: Tensor, shape: Sequence[int]) -> Step:
    """Fit the sum of the old model and `tensor`."""
    settings = model.settings
    seed = model.seed, model.n_updates
    if settings.options.l2_reg and settings.summary_rank == settings.rank:
        raise ValueError(
            "With solver='inparten2', fixed_modes or summary_rank=rank, l2_reg would shrink the past again at each "
            "update. Leave one of them out, or pass window=."
        )
    if not model.weights.any() and not settings.fixed_modes:
        return _first_step(model, tensor, shape, "svd", np.random.default_rng(seed))
    if tensor.squared_norm == 0:
        return _without_entries(model, shape)
    held = [_rows_to_hold(used, size) for used, size in zip(tensor.used, shape, strict=True)]
    grams = np.array([factor.gram for factor in model.factors])
    rows = [factor.take(part) for factor, part in zip(model.factors, held, strict=True)]
    rest = [
        None if len(part) == size else gram - inner(part, part, settings.summary_rank)
        for part, size, gram in zip(rows, shape, grams, strict=True)
    ]
    weights = model.weights * settings.forgetting
    weights[weights < _FADED * max(weights.max(), tensor.squared_norm**0.5)] = 0.0
    past = Past(weights, rows, rest)
    total = squared_norm(past.weights, grams) + tensor.squared_norm
    old_shape = model.shape
    if overlaps := tensor.reaches_into(old_shape):
        total += 2 * overlap(tensor, rows) @ past.weights
    grown = [mode for mode, size in enumerate(old_shape) if shape[mode] > size]
    time = grown[0] if len(grown) == 1 else len(shape) - 1

    als: PastALS | None = None
    if settings.fixed_modes:
        als = _fit_free_modes(tensor, past, grams, time, settings, total, np.random.default_rng(seed))
    # The paper's equations need new entries in new cells, and can never part two equal components.
    is_papers = settings.solver == "inparten2" and not overlaps
    if is_papers and not _has_spare(past.weights, grams, settings.rank, total):
        is_new = [part >= size for part, size in zip(held, old_shape, strict=True)]
        attempt = InParTen2(tensor, past, grams, time, is_new, settings, total)
        als = attempt if attempt.is_sound else None
    signs = None
    if als is None:
        als, signs = summary.refit(tensor, past, grams, time, grown, settings, total, seed)
    units = Units.of(als.grams, signs)
    changes = _changes(model, shape, held, als.factors, als.mixes, units)
    if settings.summary_rank == settings.rank:
        view = model.view._replace(weights=units.weights)
        hidden = 0.0
    else:
        whole = {
            mode: changes[mode].applied_to_copy().take(np.arange(shape[mode]))
            for mode in modes_to_hold(model, shape, tensor.used)
        }
        kept = Summary(units.weights, units.cosines, als.crosses * units.scales[:, None], whole)
        view, hidden = compress(kept, model.view, time, settings, tensor.squared_norm > _UPSETTING * total)
    view = upright(view, als.factors, units.scales, time, settings)
    # What the summary has left out is nearly orthogonal to what it holds, so the squared errors add up.
    gone = model.unexplained * settings.forgetting**2
    errors = tuple(
        (max(gone + residual + hidden, 0.0) / (gone + total or 1.0)) ** 0.5 for residual in als.residuals
    )
    unexplained = gone + max(als.residuals[-1], 0.0) if als.residuals else gone
    return _step(model, changes, weights=units.weights, view=view, unexplained=unexplained, errors=errors)


def _has_spare(weights: np.ndarray, grams: np.ndarray, rank: int, total: float) -> bool:
    """Tell whether a component is negligible beside a squared norm of `total`, or redundant."""
    # As a further mode, the weights are all that may change.
    return least_loss([*grams, weights[:, None] * weights], len(grams), rank) <= SPARE * total


def _fit_free_modes(
    tensor: Tensor,
    past: Past,
    grams: np.ndarray,
    time: int,
    settings: Settings,
    total: float,
    rng: np.random.Generator,
) -> PastALS:
    """Run ALS on the past plus `tensor`, whose squared norm is `total`, in the modes that are not fixed."""
    free = sorted(settings.options.free_modes(len(grams)), key=lambda mode: mode != time)
    als = PastALS(tensor, zero_factors(past), settings.rank, settings.non_negative, past)
    als.start_at_past(grams, free[0] if free else time)
    if free:
        # A component that has been absent so far needs a start in the other free modes.
        absent = np.flatnonzero(past.weights[: settings.rank] == 0)
        for mode in free[1:]:
            als.factors[mode][:, absent] = rng.random((len(als.factors[mode]), len(absent)))
        als.measure(free[1:])
        als.descent = THOROUGH
        als.converge(free, total, settings.most_sweeps if len(free) > 1 else 1, settings.fine_tol)
    return als


def _rows_to_hold(used: np.ndarray, size: int) -> np.ndarray:
    """Return the rows to solve one by one: those with entries, and all others too if they are few."""
    if size == len(used) or size > 2 * len(used) + _FEW_ROWS:
        return used
    others = np.ones(size, bool)
    others[used] = False
    return np.concatenate([used, others.nonzero()[0]])


def _changes(
    model: Model,
    shape: Sequence[int],
    held: Sequence[np.ndarray],
    factors: Sequence[np.ndarray],
    mixes: np.ndarray,
    units: Units,
) -> list[Change]:
    """Plan to give the model these rows, and its other rows these mixes, and to normalise the columns."""
    return list(map(Factor.changed, model.factors, shape, held, factors, mixes, units.scales, units.cosines))


def _step(model: Model, changes: list[Change], **fields: Any) -> Step:
    factors = [change.factor for change in changes]
    return Step(replace(model, factors=factors, n_updates=model.n_updates + 1, **fields), changes)


def _without_entries(model: Model, shape: Sequence[int]) -> Step:
    changes = [factor.grown(size) for factor, size in zip(model.factors, shape, strict=True)]
    forgetting = model.settings.forgetting
    view = model.view._replace(weights=model.view.weights * forgetting)
    factors = [change.factor for change in changes]
    faded = replace(model, weights=model.weights * forgetting, unexplained=model.unexplained * forgetting**2)
    return Step(replace(faded, factors=factors, view=view, errors=()), changes)
