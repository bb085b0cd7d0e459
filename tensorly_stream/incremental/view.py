"""The public model of the "summary" solver. Only Gram matrices are needed to find it."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.als.algebra import hadamard, norms_of, pad, reciprocal, solve, squared_norm
from tensorly_stream.als.loop import ALS, Past
from tensorly_stream.als.pruning import SPARE, least_missed, most_missed
from tensorly_stream.incremental.model import Model, View

_RIDGE = 0.01
# A new pattern replaces the weakest if that removes this share of the squared error.
_WORTH_A_PLACE = 1e-3
# A change of the relative error that is not worth another sweep or trial.
_INVISIBLE = 1e-5
# Below this cosine with its earlier self, a column has flipped its sign.
_FLIPPED = -0.5


class _Restrained(ALS):
    """ALS that also pays for each component's squared norm, in proportion to the share that it leaves unexplained.

    Over many updates, components would otherwise drift into groups that grow without bound and cancel each other.
    """

    total: float
    ridge = 0.0
    n_sweeps = 0

    def sweep(self, modes: Sequence[int]) -> float:
        explained = super().sweep(modes)
        self.n_sweeps += 1
        self.ridge = _RIDGE * min(max(1 - explained / self.total, 0.0), 1.0)
        return explained - self.ridge * hadamard(self.grams).trace()

    def _solve_rows(self, mode: int, target: np.ndarray, gram: np.ndarray) -> None:
        super()._solve_rows(mode, target, gram + np.diag(self.ridge * gram.diagonal()))


def showing(model: Model, components: np.ndarray) -> View:
    """Return the view that shows some of the kept components as they are."""
    mix = pad(np.eye(len(model.weights))[:, components])
    return View(model.weights @ mix, [mix] * len(model.factors))


def compress(model: Model, crosses: Sequence[np.ndarray], time: int, is_upset: bool) -> View:
    """Fit `rank` components to the summary, going on from its view, which is still that of the last one.

    `crosses` are the last summary's factors, transposed, times these. If much is new, which `is_upset` tells,
    the old components would all be drawn to it, so the summary's main ones are tried as a start too.
    """
    settings, grams = model.settings, [factor.gram for factor in model.factors]
    past = Past(model.weights, [np.empty((0, len(gram))) for gram in grams], list(grams))
    total = squared_norm(model.weights, grams)
    order = [time, *(mode for mode in range(len(grams)) if mode != time)]

    def converged(view: View) -> tuple[float, _Restrained]:
        mixes = [mix * (view.weights if mode == time else 1.0) for mode, mix in enumerate(view.mixes)]
        held = [np.empty((0, mix.shape[1])) for mix in mixes]
        als = _Restrained(None, held, settings.rank, settings.non_negative, past, mixes)
        als.total = total
        als.measure(order[1:])
        return als.converge(order, total, settings.most_sweeps, settings.fine_tol, _INVISIBLE), als

    old = View(model.view.weights, [])
    for mix, cross, gram in zip(model.view.mixes, crosses, grams, strict=True):
        rows = pad(mix.T)
        solve(rows, mix.T @ cross, gram, settings.non_negative)
        old.mixes.append(np.ascontiguousarray(rows.T))
    residual, best = converged(old)
    if is_upset:
        remainder, rival = converged(showing(model, _main_components(model, time)))
        # Beside a huge value, both residuals are lost in rounding.
        if remainder < residual or old.weights @ old.weights < SPARE * total:
            residual, best = remainder, rival
    # A new pattern cannot grow out of an old one, so it is tried in the place of the weakest.
    # The trials share one allowance of sweeps; the next update goes on with them.
    n_sweeps = 0
    while n_sweeps < settings.most_sweeps and residual > ROUNDING * total:
        weakest = least_missed(best.grams, time, settings.rank, 1, 0.0)[0]
        missed = hadamard(grams) @ model.weights - hadamard(best.crosses).sum(axis=1)
        start = _view_of(best)
        for mix in start.mixes:
            mix[:, weakest] = np.arange(len(mix)) == missed.argmax()
        start.weights[weakest] = 0.0
        remainder, rival = converged(start)
        n_sweeps += rival.n_sweeps
        if remainder >= (1 - _WORTH_A_PLACE) * residual:
            break
        gain, residual, best = residual**0.5 - max(remainder, 0.0) ** 0.5, remainder, rival
        if gain < _INVISIBLE * total**0.5:
            break
    return _aligned(_view_of(best), old, grams, order, settings.rank)


def _main_components(model: Model, time: int) -> np.ndarray:
    rank, kept = model.settings.rank, model.settings.summary_rank
    grams = [factor.gram for factor in model.factors]
    grams[time] = grams[time] * model.weights * model.weights[:, None]
    return most_missed(grams, time, kept, rank)


def _view_of(als: ALS) -> View:
    norms = [norms_of(gram) for gram in als.grams]
    mixes = [mix * reciprocal(norm) for mix, norm in zip(als.mixes, norms, strict=True)]
    return View(np.prod(norms, axis=0), mixes)


def _aligned(new: View, old: View, grams: Sequence[np.ndarray], order: Sequence[int], rank: int) -> View:
    """Give each component the position and the signs of its like in `old`. The first of `order` is free."""
    free, *others = order
    cosines = [old.mixes[mode].T @ grams[mode] @ new.mixes[mode] for mode in others]
    places = np.arange(len(new.weights))
    places[:rank] = linear_sum_assignment(np.square(hadamard(cosines)[:rank, :rank]), maximize=True)[1]
    mixes = [mix.take(places, axis=1) for mix in new.mixes]
    for mode, cosine in zip(others, cosines, strict=True):
        signs = np.where(cosine[:, places].diagonal() < _FLIPPED, -1.0, 1.0)
        mixes[mode] *= signs
        mixes[free] *= signs
    return View(new.weights[places], mixes)
