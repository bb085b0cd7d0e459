"""The "summary" solver: keep more components than are shown, and let fresh ones compete at each update."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._core.lanes import aligned_zeros
from tensorly_stream.als.algebra import (
    QUICK,
    THOROUGH,
    hadamard,
    inner,
    norms_of,
    pad,
    reciprocal,
    solve,
    squared_norm,
)
from tensorly_stream.als.loop import ALS, ROUNDING, Past, Tensor, overlap
from tensorly_stream.incremental.model import Model, Settings, View

N_FRESH = 4
# A component is spare if leaving it out would lose less than this share of the squared norm.
_SPARE = 1e-10


def fit_residual(
    factors: Sequence[np.ndarray], tensor: Tensor, settings: Settings, rng: np.random.Generator
) -> None:
    """Fill the columns of `factors` after the first `rank` with a decomposition of what those leave."""
    rank, n_extra = settings.rank, settings.summary_rank - settings.rank
    rows = [pad(factor[:, :rank]) for factor in factors]
    past = Past(pad(np.full((1, rank), -1.0))[0], rows, [None] * len(rows))
    model = squared_norm(past.weights, [inner(part, part, rank) for part in rows])
    total = tensor.squared_norm + model - 2 * overlap(tensor, rows).sum()
    if total > 100 * ROUNDING * tensor.squared_norm:
        start = [pad(rng.random((len(part), n_extra))) for part in rows]
        start[0].fill(0.0)
        als = ALS(tensor, start, n_extra, settings.non_negative, past)
        als.measure(range(len(rows)))
        als.converge(range(len(rows)), total, settings.n_iter_max, settings.update_tol / 30)
        als.orient(slice(n_extra), len(rows) - 1)
        for factor, extra in zip(factors, als.factors, strict=True):
            factor[:, rank : rank + n_extra] = extra[:, :n_extra]


def spare_components(weights: np.ndarray, grams: Sequence[np.ndarray], rank: int, total: float) -> np.ndarray:
    """Return the components that are negligible beside a squared norm of `total`, or redundant."""
    losses = _losses(hadamard(grams) * weights * weights[:, None], rank)
    return np.flatnonzero(losses <= _SPARE * total)


def refit(
    tensor: Tensor,
    past: Past,
    grams: Sequence[np.ndarray],
    time: int,
    grown: Sequence[int],
    spare: np.ndarray,
    settings: Settings,
    total: float,
    rng: np.random.Generator,
) -> ALS:
    """Run ALS on the past plus `tensor`, whose squared norm is `total`, starting from the past."""
    kept = settings.summary_rank
    als = ALS(tensor, [aligned_zeros(rows.shape) for rows in past.rows], kept, settings.non_negative, past)
    als.start_at_past(grams, time)
    others = [mode for mode in range(len(grams)) if mode != time]
    # Old components have the first claim on new rows. If the tensor is of low rank, that is the answer.
    als.descent = THOROUGH
    residual = total - als.sweep([time, *(mode for mode in others if mode in grown or not grown)])
    als.descent = QUICK
    if residual <= 100 * ROUNDING * total:
        return als
    weakest = np.argsort(_losses(hadamard(als.grams), kept), kind="stable")
    fresh = np.union1d(spare, weakest[: min(N_FRESH, (kept - settings.rank + 1) // 2)])
    order = [*others, time]
    if len(fresh):
        for mode, (rows, used) in enumerate(zip(als.factors, tensor.used, strict=True)):
            rows[:, fresh], als.mixes[mode][:, fresh] = 0.0, 0.0
            if mode != order[0]:
                rows[: len(used), fresh] = rng.random((len(used), len(fresh)))
        als.measure(order[1:])
    als.converge(order, total, max(settings.n_iter_max, 1), settings.update_tol)
    als.orient(fresh, time)
    return als


def compress(model: Model, crosses: Sequence[np.ndarray], time: int) -> View:
    """Fit `rank` components to the summary, going on from its view, which is still that of the last one.

    `crosses` are the last summary's factors, transposed, times these. Only Gram matrices are needed.
    """
    settings, grams = model.settings, [factor.gram for factor in model.factors]
    past = Past(model.weights, [np.empty((0, len(gram))) for gram in grams], list(grams))
    total = squared_norm(model.weights, grams)
    order = [time, *(mode for mode in range(len(grams)) if mode != time)]

    def converged(mixes: list[np.ndarray]) -> tuple[ALS, float]:
        held = [np.empty((0, mix.shape[1])) for mix in mixes]
        als = ALS(None, held, settings.rank, settings.non_negative, past, mixes)
        als.measure(order[1:])
        return als, als.converge(order, total, max(settings.n_iter_max, 1), settings.update_tol / 30)

    mixes = []
    for mix, cross, gram in zip(model.view.mixes, crosses, grams, strict=True):
        rows = pad(mix.T)
        solve(rows, mix.T @ cross, gram, settings.non_negative)
        mixes.append(np.ascontiguousarray(rows.T))
    mixes[time] *= model.view.weights
    best, residual = converged(mixes)
    # A new pattern cannot grow out of an old one, so it is tried in the place of the weakest.
    for _ in range(settings.rank):
        if residual <= 100 * ROUNDING * total:
            break
        weakest = np.argmin(_losses(hadamard(best.grams), settings.rank))
        missed = hadamard(grams) @ model.weights - hadamard(best.crosses).sum(axis=1)
        mixes = [mix.copy() for mix in best.mixes]
        for mode, mix in enumerate(mixes):
            mix[:, weakest] = 0.0
            mix[np.argmax(missed), weakest] = mode != time
        rival, remainder = converged(mixes)
        if remainder >= (1 - 1e-3) * residual:
            break
        best, residual = rival, remainder
    norms = [norms_of(gram) for gram in best.grams]
    return View(
        np.prod(norms, axis=0), [mix * reciprocal(norm) for mix, norm in zip(best.mixes, norms, strict=True)]
    )


def _losses(gram: np.ndarray, rank: int) -> np.ndarray:
    """Return the squared error from leaving out each component and weighting the others anew.

    `gram` holds the components' inner products as tensors.
    """
    gram = gram[:rank, :rank]
    scale = reciprocal(norms_of(gram))
    inverse = np.linalg.inv(gram * scale * scale[:, None] + 1e-12 * np.eye(rank))
    return gram.diagonal() * reciprocal(inverse.diagonal())
