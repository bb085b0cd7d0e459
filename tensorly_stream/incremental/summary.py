"""The "summary" solver: keep more components than are shown, and let fresh ones compete at each update."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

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


def has_spare(weights: np.ndarray, grams: Sequence[np.ndarray], rank: int, total: float) -> bool:
    """Tell whether a component is negligible beside a squared norm of `total`, or redundant."""
    # As a further mode, the weights are all that may change.
    return len(_least_missed([*grams, np.outer(weights, weights)], len(grams), rank, 0, _SPARE * total)) > 0


def refit(
    tensor: Tensor,
    past: Past,
    grams: Sequence[np.ndarray],
    time: int,
    grown: Sequence[int],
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
    order = [*others, time]
    # A tensor's rank is at most the product of all its sizes but the largest.
    most = math.prod(sorted(map(len, tensor.used))[:-1])
    n_fresh = min(N_FRESH, most, (kept - settings.rank + 1) // 2)
    fresh = _least_missed(als.grams, order[0], kept, n_fresh, _SPARE * total)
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
    first = best
    # A new pattern cannot grow out of an old one, so it is tried in the place of the weakest.
    for _ in range(settings.rank):
        if residual <= 100 * ROUNDING * total:
            break
        weakest = _least_missed(best.grams, time, settings.rank, 1, 0.0)[0]
        missed = hadamard(grams) @ model.weights - hadamard(best.crosses).sum(axis=1)
        mixes = [mix.copy() for mix in best.mixes]
        for mode, mix in enumerate(mixes):
            mix[:, weakest] = 0.0
            mix[np.argmax(missed), weakest] = mode != time
        rival, remainder = converged(mixes)
        if remainder >= (1 - 1e-3) * residual:
            break
        best, residual = rival, remainder
    view = _view_of(best)
    return view if best is first else _in_order_of(_view_of(first), view, grams, order[1:], settings.rank)


def _view_of(als: ALS) -> View:
    norms = [norms_of(gram) for gram in als.grams]
    return View(
        np.prod(norms, axis=0), [mix * reciprocal(norm) for mix, norm in zip(als.mixes, norms, strict=True)]
    )


def _in_order_of(old: View, new: View, grams: Sequence[np.ndarray], modes: Sequence[int], rank: int) -> View:
    """Give each component of `new` the position of its like in `old`: a rival can make patterns trade places."""
    likeness = hadamard([old.mixes[mode].T @ grams[mode] @ new.mixes[mode] for mode in modes])
    places = np.arange(len(new.weights))
    places[:rank] = linear_sum_assignment(np.square(likeness[:rank, :rank]), maximize=True)[1]
    return View(new.weights[places], [mix.take(places, axis=1) for mix in new.mixes])


def _least_missed(
    grams: Sequence[np.ndarray], free: int, rank: int, count: int, negligible: float
) -> np.ndarray:
    """Return the `count` components that would be missed least, and any more whose loss is `negligible`.

    A loss is the squared error from leaving a component out and solving for mode `free` anew. They leave one at
    a time, since of two equal ones only one is spare.
    """
    system = hadamard(grams, free)[:rank, :rank]
    energies, scale = system.diagonal() * grams[free].diagonal()[:rank], reciprocal(norms_of(system))
    system = system * scale * scale[:, None] + 1e-12 * np.eye(rank)
    is_left = energies > negligible
    while is_left.any():
        left = np.flatnonzero(is_left)
        losses = energies[left] * reciprocal(np.linalg.inv(system[left][:, left]).diagonal())
        if rank - len(left) >= count and losses.min() > negligible:
            break
        is_left[left[losses.argmin()]] = False
    return np.flatnonzero(~is_left)
