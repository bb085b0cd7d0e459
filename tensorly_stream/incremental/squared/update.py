"""One step from a model to the next. Nothing here changes the model that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream.incremental.components import Units
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared import summary
from tensorly_stream.incremental.squared.factor import Change, Factor
from tensorly_stream.incremental.squared.inparten2 import InParTen2
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.squared.past import PastALS, refuse_overflow, zero_factors
from tensorly_stream.incremental.squared.problem import UpdateProblem
from tensorly_stream.incremental.squared.summary import Refit
from tensorly_stream.incremental.squared.view import Summary, compress, modes_to_hold, showing, upright
from tensorly_stream.models.algebra import inner, pad
from tensorly_stream.models.options import Init
from tensorly_stream.models.squared.loop import Tensor
from tensorly_stream.models.squared.pruning import DISPENSABLE, least_loss
from tensorly_stream.models.squared.solves import THOROUGH
from tensorly_stream.models.squared.static import decompose

# From this share of the squared norm on, new entries can upset the public components.
_UPSETTING = 0.2


class Step(NamedTuple):
    """The next model. It is valid, and the one before is not, once `changes` have been applied."""

    model: GrowingModel
    changes: list[Change]


def starter(
    shape: Sequence[int], init: Init, rng: np.random.Generator
) -> Callable[[GrowingModel, Tensor], Step]:
    """Return the step that a `fit` takes. Each time that it is taken, it draws the same random numbers."""
    state = rng.bit_generator.state

    def learn(model: GrowingModel, tensor: Tensor) -> Step:
        rng.bit_generator.state = state
        first, changes = _first_step(model, tensor, shape, init, rng)
        return Step(replace(first, seed=int(rng.integers(2**62))), changes)

    return learn


def model_of_factors(
    settings: Settings, factors: Sequence[np.ndarray], rng: np.random.Generator
) -> GrowingModel:
    """Return the model of a tensor that is exactly the CP model with these factors."""
    shape = [len(factor) for factor in factors]
    rows = [pad(factor, padded(settings.summary_rank)) for factor in factors]
    model, changes = _from_scratch(
        GrowingModel.empty(settings, len(shape)), shape, list(map(np.arange, shape)), rows
    )
    for change in changes:
        change.apply()
    return replace(model, seed=int(rng.integers(2**62)))


def _first_step(
    model: GrowingModel, tensor: Tensor, shape: Sequence[int], init: Init, rng: np.random.Generator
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
    model: GrowingModel, shape: Sequence[int], held: Sequence[np.ndarray], rows: Sequence[np.ndarray]
) -> Step:
    """Return the step to factors that are zero but for the rows `held`. Their first components are shown."""
    grams = np.array([inner(part, part, model.settings.summary_rank) for part in rows])
    units = Units.of(grams)
    changes = _changes(model, shape, held, rows, np.zeros_like(grams), units)
    view = showing(units.weights, len(shape), np.arange(model.settings.rank))
    return _step(model, changes, weights=units.weights, view=view)


@np.errstate(over="call", call=refuse_overflow)
def next_step(model: GrowingModel, tensor: Tensor, shape: Sequence[int]) -> Step:
    """Fit the sum of the old model and `tensor`."""
    settings = model.settings
    if settings.options.l2_reg and settings.summary_rank == settings.rank:
        raise ValueError(
            "With solver='inparten2', fixed_modes or summary_rank=rank, l2_reg would shrink the past again at each "
            "update. Leave one of them out, or pass window=."
        )
    if not model.weights.any() and not settings.fixed_modes:
        return _first_step(model, tensor, shape, "svd", np.random.default_rng(model.next_seed))
    if tensor.squared_norm == 0:
        return _without_entries(model, shape)
    problem = UpdateProblem.of(model, tensor, shape)
    als, signs = _solved(problem)
    units = Units.of(als.grams, signs)
    changes = _changes(model, shape, problem.held, als.factors, als.mixes, units)
    if settings.summary_rank == settings.rank:
        view = model.view._replace(weights=units.weights)
        hidden = 0.0
    else:
        whole = {
            mode: changes[mode].applied_to_copy().take(np.arange(shape[mode]))
            for mode in modes_to_hold(model, shape, tensor.used)
        }
        kept = Summary(units.weights, units.cosines, als.crosses * units.scales[:, None], whole)
        is_upset = tensor.squared_norm > _UPSETTING * problem.total
        view, hidden = compress(kept, model.view, problem.time, settings, is_upset)
    view = upright(view, als.factors, units.scales, problem.time, settings)
    # What the summary has left out is nearly orthogonal to what it holds, so the squared errors add up.
    gone = model.unexplained * settings.forgetting**2
    errors = tuple(
        (max(gone + residual + hidden, 0.0) / (gone + problem.total or 1.0)) ** 0.5
        for residual in als.residuals
    )
    unexplained = gone + max(als.residuals[-1], 0.0) if als.residuals else gone
    return _step(model, changes, weights=units.weights, view=view, unexplained=unexplained, errors=errors)


def _solved(problem: UpdateProblem) -> Refit:
    """Choose the solver, and run it."""
    if problem.settings.fixed_modes:
        return Refit(_fit_free_modes(problem), None)
    # The paper's equations need new entries in new cells, and can never part two equal components.
    if problem.settings.solver == "inparten2" and not problem.overlaps and not _has_spare(problem):
        attempt = InParTen2(problem)
        if attempt.is_sound:
            return Refit(attempt, None)
    return summary.refit(problem)


def _has_spare(problem: UpdateProblem) -> bool:
    """Tell whether a component of the past is negligible or redundant."""
    weights = problem.past.weights
    # As a further mode, the weights are all that may change.
    grams = [*problem.grams, weights[:, None] * weights]
    return least_loss(grams, len(problem.grams), problem.settings.rank) <= DISPENSABLE * problem.total


def _fit_free_modes(problem: UpdateProblem) -> PastALS:
    """Run ALS in the modes that are not fixed."""
    settings = problem.settings
    past = problem.past
    free = sorted(settings.options.free_modes(len(past.rows)), key=lambda mode: mode != problem.time)
    als = PastALS(problem.tensor, zero_factors(past), settings.rank, settings.non_negative, past)
    als.start_at_past(problem.grams, free[0] if free else problem.time)
    if free:
        # A component that has been absent so far needs a start in the other free modes.
        absent = np.flatnonzero(past.weights[: settings.rank] == 0)
        rng = np.random.default_rng(problem.seed)
        for mode in free[1:]:
            als.factors[mode][:, absent] = rng.random((len(als.factors[mode]), len(absent)))
        als.measure(free[1:])
        als.descent = THOROUGH
        als.converge(free, problem.total, settings.most_sweeps if len(free) > 1 else 1, settings.fine_tol)
    return als


def _changes(
    model: GrowingModel,
    shape: Sequence[int],
    held: Sequence[np.ndarray],
    factors: Sequence[np.ndarray],
    mixes: np.ndarray,
    units: Units,
) -> list[Change]:
    """Plan to give the model these rows, and its other rows these mixes, and to normalise the columns."""
    return list(map(Factor.changed, model.factors, shape, held, factors, mixes, units.scales, units.cosines))


def _step(model: GrowingModel, changes: list[Change], **fields: Any) -> Step:
    factors = [change.factor for change in changes]
    return Step(replace(model, factors=factors, n_updates=model.n_updates + 1, **fields), changes)


def _without_entries(model: GrowingModel, shape: Sequence[int]) -> Step:
    changes = [factor.grown(size) for factor, size in zip(model.factors, shape, strict=True)]
    forgetting = model.settings.forgetting
    view = model.view._replace(weights=model.view.weights * forgetting)
    factors = [change.factor for change in changes]
    faded = replace(model, weights=model.weights * forgetting, unexplained=model.unexplained * forgetting**2)
    return Step(replace(faded, factors=factors, view=view, errors=()), changes)
