"""One step from a model to the next. Nothing here changes the model that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream.als.algebra import inner, norms_of, pad, reciprocal, squared_norm
from tensorly_stream.als.loop import ALS, Past, Tensor, overlap
from tensorly_stream.als.pruning import has_spare
from tensorly_stream.als.static import Init, fit
from tensorly_stream.incremental import summary
from tensorly_stream.incremental.factor import Change
from tensorly_stream.incremental.inparten2 import InParTen2
from tensorly_stream.incremental.model import Model
from tensorly_stream.incremental.view import compress, showing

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


def starter(
    shape: Sequence[int], init: Init, rng: np.random.Generator, verbose: bool
) -> Callable[[Model, Tensor], Step]:
    """Return the step that a `fit` takes. Each time that it is taken, it draws the same random numbers."""
    state = rng.bit_generator.state

    def learn(model: Model, tensor: Tensor) -> Step:
        rng.bit_generator.state = state
        first, changes = _first_step(model, tensor, shape, init, rng, verbose)
        return Step(replace(first, seed=int(rng.integers(2**62))), changes)

    return learn


def _first_step(
    model: Model, tensor: Tensor, shape: Sequence[int], init: Init, rng: np.random.Generator, verbose: bool
) -> Step:
    """Decompose `tensor` just as `sparse_parafac` does. `model` is all zeros."""
    settings = model.settings
    rank, kept, non_negative = settings.rank, settings.summary_rank, settings.non_negative
    if tensor.squared_norm == 0 and (isinstance(init, str) or settings.n_iter_max):
        return _without_entries(model, shape)
    factors, _ = fit(tensor, shape, rank, init, settings.n_iter_max, settings.tol, non_negative, rng, verbose)
    # Only a start that is left as it was has anything in the rows of empty slices.
    held = tensor.used if settings.n_iter_max else [np.arange(size) for size in shape]
    factors = [pad(factor[rows], padded(kept)) for factor, rows in zip(factors, held, strict=True)]
    if kept > rank and settings.n_iter_max:
        summary.fit_residual(factors, tensor, settings, rng)
    grams = [inner(factor, factor, kept) for factor in factors]
    mixes = [np.zeros_like(gram) for gram in grams]
    step = _step(model, shape, held, factors, mixes, grams)
    return Step(replace(step.model, view=showing(step.model, np.arange(settings.rank))), step.changes)


def _refuse_overflow(kind: str, flag: int) -> None:
    raise ValueError(
        "The values of X and those before them differ by too many orders of magnitude to compute with. Look for a "
        "placeholder such as 1e99, and drop or correct it."
    )


@np.errstate(over="call", call=_refuse_overflow)
def next_step(model: Model, tensor: Tensor, shape: Sequence[int], verbose: bool = False) -> Step:
    """Fit the sum of the old model and `tensor`."""
    settings, rng = model.settings, np.random.default_rng([model.seed, model.n_updates])
    if not model.weights.any():
        return _first_step(model, tensor, shape, "svd", rng, verbose)
    if tensor.squared_norm == 0:
        return _without_entries(model, shape)
    held = [_rows_to_hold(used, size) for used, size in zip(tensor.used, shape, strict=True)]
    grams = [factor.gram for factor in model.factors]
    rows = [factor.take(part) for factor, part in zip(model.factors, held, strict=True)]
    rest = [
        None if len(part) == size else gram - inner(part, part, settings.summary_rank)
        for part, size, gram in zip(rows, shape, grams, strict=True)
    ]
    weights = model.weights * settings.forgetting
    weights[weights < _FADED * max(weights.max(), tensor.squared_norm**0.5)] = 0.0
    past = Past(weights, rows, rest)
    total = squared_norm(past.weights, grams) + tensor.squared_norm
    if overlaps := tensor.reaches_into(model.shape):
        total += 2 * overlap(tensor, rows) @ past.weights
    is_new = [part >= size for part, size in zip(held, model.shape, strict=True)]
    grown = [mode for mode, size in enumerate(model.shape) if shape[mode] > size]
    time = grown[0] if len(grown) == 1 else len(shape) - 1

    als: ALS | None = None
    # The paper's equations need new entries in new cells, and can never part two equal components.
    is_papers = settings.solver == "inparten2" and not overlaps
    if is_papers and not has_spare(past.weights, grams, settings.rank, total):
        attempt = InParTen2(tensor, past, grams, time, is_new, settings, total)
        als = attempt if attempt.is_sound else None
    als = als or summary.refit(tensor, past, grams, time, grown, settings, total, rng)
    step = _step(model, shape, held, als.factors, als.mixes, als.grams)
    if settings.summary_rank == settings.rank:
        view = showing(step.model, np.arange(settings.rank))
    else:
        crosses = [
            cross * reciprocal(norms_of(gram)) for cross, gram in zip(als.crosses, als.grams, strict=True)
        ]
        view = compress(step.model, crosses, time, tensor.squared_norm > _UPSETTING * total)
    return Step(replace(step.model, view=view), step.changes)


def _rows_to_hold(used: np.ndarray, size: int) -> np.ndarray:
    """Return the rows to solve one by one: those with entries, and all others too if they are few."""
    if size > 2 * len(used) + _FEW_ROWS:
        return used
    others = np.ones(size, bool)
    others[used] = False
    return np.concatenate([used, np.flatnonzero(others)])


def _step(
    model: Model,
    shape: Sequence[int],
    held: Sequence[np.ndarray],
    factors: Sequence[np.ndarray],
    mixes: Sequence[np.ndarray],
    grams: Sequence[np.ndarray],
) -> Step:
    """Return the step to the given factors, normalised. Its view is still the old one."""
    changes = []
    for old, size, rows, values, mix, gram in zip(
        model.factors, shape, held, factors, mixes, grams, strict=True
    ):
        scale = reciprocal(norms_of(gram))
        changes.append(
            old.changed(size, rows, values, mix, scale, np.clip(gram * scale * scale[:, None], -1, 1))
        )
    weights = np.prod([norms_of(gram) for gram in grams], axis=0)
    following = [change.factor for change in changes]
    return Step(replace(model, weights=weights, factors=following, n_updates=model.n_updates + 1), changes)


def _without_entries(model: Model, shape: Sequence[int]) -> Step:
    changes = [factor.grown(size) for factor, size in zip(model.factors, shape, strict=True)]
    forgetting = model.settings.forgetting
    view = model.view._replace(weights=model.view.weights * forgetting)
    factors = [change.factor for change in changes]
    return Step(replace(model, weights=model.weights * forgetting, factors=factors, view=view), changes)
