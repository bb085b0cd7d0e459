"""The public model of the "summary" solver: ALS of rank `rank` on the summary ``[[weights; S_1, ..., S_N]]``.

The best public factor is ``S_n @ mix_n``, so only the summary's Gram matrices are needed to find it. Under a
constraint that is no longer so: a non-negative mix can only add columns, and never take one's overlap out of
another. A non-negative factor is therefore held row by row where that is cheap.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.incremental.components import Units, balanced, upright_signs
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.model import GrowingModel, View
from tensorly_stream.incremental.squared.past import Past, PastALS
from tensorly_stream.models.algebra import hadamard, inner, multiply, pad, pseudo_inverse, squared_norm
from tensorly_stream.models.squared.pruning import DISPENSABLE, least_loss, least_missed, most_missed
from tensorly_stream.models.squared.solves import solve

# A non-negative factor is held row by row while it has at most this many rows beyond twice those with entries.
_MOST_HELD = 2000
_RESTRAINT = 0.01
# What a start adds to the diagonal of cosines. Its step errs by this share, and by rounding over this share.
_REGULAR = 1e-7
# A new pattern replaces the weakest if that removes this share of the squared error.
_WORTH_A_PLACE = 1e-3
# A change of the relative error that is not worth another sweep or trial.
_INVISIBLE = 1e-5
# Below this cosine with its earlier self, a column has flipped its sign.
_FLIPPED = -0.5


class Summary(NamedTuple):
    """What the public model is fitted to. Its factors have unit-norm or zero columns."""

    weights: np.ndarray
    #: Of shape (order, width, width).
    grams: np.ndarray
    #: The last summary's factors, transposed, times these. Of that shape too.
    crosses: np.ndarray
    #: The factors of the `modes_to_hold`.
    whole: Mapping[int, np.ndarray]


class _Restrained(PastALS):
    """ALS that also pays for each component's squared norm, in proportion to the share that it leaves unexplained.

    Over many updates, components would otherwise drift into groups that grow without bound and cancel each other.
    """

    total: float
    #: What the last sweep's result paid, for this and for `l2_reg`.
    penalty = 0.0

    def sweep(self, modes: Sequence[int]) -> float:
        explained = super().sweep(modes)
        self.ridge = _RESTRAINT * min(max(1 - explained / self.total, 0.0), 1.0)
        self.penalty = self.ridge * float(hadamard(self.grams).trace()) + self.l2_penalty(modes)
        return explained - self.penalty


def showing(weights: np.ndarray, order: int, components: np.ndarray) -> View:
    """Return the view that shows some components of a summary with these weights as they are."""
    mix = pad(np.eye(len(weights))[:, components])
    return View(weights @ mix, np.array([mix] * order))


def modes_to_hold(model: GrowingModel, shape: Sequence[int], used: Sequence[np.ndarray]) -> list[int]:
    """Return the modes whose public factors are to be held row by row, in an update with entries in the rows `used`."""
    modes = model.settings.options.non_negative_modes(len(shape))
    return [mode for mode in modes if shape[mode] <= 2 * len(used[mode]) + _MOST_HELD]


def compress(
    summary: Summary, last: View, time: int, settings: Settings, is_upset: bool
) -> tuple[View, float]:
    """Fit `rank` components to the summary, going on from the view of the last one.

    If much is new, which `is_upset` tells, the old components would all be drawn to it, so the summary's main ones
    are tried as a start too. Return the view, and the squared norm of what it leaves out.
    """
    weights = summary.weights
    grams = summary.grams
    whole = summary.whole
    modes = range(len(grams))
    l2_reg = settings.options.l2_reg
    no_rows = np.empty((0, len(weights)))
    past = Past(
        weights,
        [whole.get(mode, no_rows) for mode in modes],
        [None if mode in whole else grams[mode] for mode in modes],
    )
    total = squared_norm(weights, grams)
    order = [time, *(mode for mode in modes if mode != time)]

    def converged(view: View) -> tuple[float, _Restrained]:
        scales = np.ones((len(modes), len(view.weights)))
        scales[time] = view.weights
        if l2_reg:  # It is least where all modes have an equal part of the weights.
            scales = balanced(scales, ())
        mixes = view.mixes * scales[:, None]
        rows = [np.empty((0, len(view.weights)))] * len(modes)
        for mode, factor in whole.items():
            rows[mode] = pad(view.held[mode] * scales[mode] if mode in view.held else factor @ mixes[mode])
        als = _Restrained(None, rows, settings.rank, settings.non_negative, past, l2_reg)
        als.mixes = mixes
        als.total = total
        als.measure(order[1:])
        return als.converge(order, total, settings.most_sweeps, settings.fine_tol, _INVISIBLE), als

    old = _carried_over(last, summary, time, settings)
    residual, best = converged(old)
    if is_upset:
        remainder, rival = converged(showing(weights, len(modes), _main_components(summary, time, settings)))
        # Beside a huge value, both residuals are lost in rounding.
        if remainder < residual or old.weights @ old.weights < DISPENSABLE * total:
            residual = remainder
            best = rival
    # A new pattern cannot grow out of an old one, so it is tried in the place of the weakest.
    # The trials share one allowance of sweeps; the next update goes on with them.
    n_sweeps = 0
    while n_sweeps < settings.most_sweeps and residual > ROUNDING * total:
        if residual < least_loss(best.grams, time, settings.rank):
            break
        remainder, rival = converged(_with_a_newcomer(best, summary, time, settings))
        n_sweeps += len(rival.residuals)
        if remainder >= (1 - _WORTH_A_PLACE) * residual:
            break
        gain = residual**0.5 - max(remainder, 0.0) ** 0.5
        residual = remainder
        best = rival
        if gain < _INVISIBLE * total**0.5:
            break
    view = _view_of(best, whole)
    for mode in whole:  # The nearest mix is the next start if the mode outgrows being held.
        columns = pad(view.mixes[mode].T)
        solve(columns, inner(view.held[mode], whole[mode]), grams[mode], True)
        view.mixes[mode] = np.ascontiguousarray(columns.T)
    return _aligned(view, old, grams, order, settings), residual - best.penalty


def upright(
    view: View, rows: Sequence[np.ndarray], scales: np.ndarray, time: int, settings: Settings
) -> View:
    """Turn columns the right way up, judging by some `rows` of each kept factor, which `scales` normalise."""
    signed = _signed_modes(settings, [time, *(mode for mode in range(len(rows)) if mode != time)])
    if len(signed) < 2:
        return view
    mixes = view.mixes * scales[:, :, None]
    units = {mode: multiply(rows[mode], mixes[mode]) for mode in signed[1:]}
    signs = upright_signs(units, signed[0], (len(rows), len(view.weights)))
    return view if signs is None else view._replace(mixes=view.mixes * signs[:, None])


def _signed_modes(settings: Settings, order: Sequence[int]) -> list[int]:
    """Return the modes whose columns may change sign."""
    return [m for m in order if not settings.options.is_non_negative(m) and m not in settings.fixed_modes]


def _carried_over(last: View, summary: Summary, time: int, settings: Settings) -> View:
    """Return the last view in terms of the new summary. Time is solved for first, so it needs no signed start."""
    whole = summary.whole
    columns = last.mixes.transpose(0, 2, 1).copy()
    targets = columns @ summary.crosses
    for mode, gram in enumerate(summary.grams):
        if settings.options.is_non_negative(mode):
            if mode not in whole or mode not in last.held:
                solve(columns[mode], targets[mode], gram, True)
        elif mode != time:
            # As a step from the last mix, so that the ridge takes nothing from a component that has not moved.
            columns[mode] += (targets[mode] - columns[mode].dot(gram)).dot(
                pseudo_inverse(gram + _ridge(len(gram)))
            )
    mixes = columns.transpose(0, 2, 1).copy()
    held = {
        mode: take_rows(last.held[mode], np.arange(len(factor)))
        if mode in last.held
        else factor @ mixes[mode]
        for mode, factor in whole.items()
    }
    return View(last.weights, mixes, held)


@cache
def _ridge(width: int) -> np.ndarray:
    """Return what makes cosines regular. A mode with fewer rows than components would need their eigenvectors."""
    return _REGULAR * np.eye(width)


def _with_a_newcomer(als: PastALS, summary: Summary, time: int, settings: Settings) -> View:
    """Return the view of `als`, with the summary's worst-fitted component in the place of its weakest."""
    weakest = least_missed(als.grams, time, settings.rank, 1, 0.0)[0]
    missed = (hadamard(summary.grams) @ summary.weights - hadamard(als.crosses).sum(axis=1)).argmax()
    view = _view_of(als, summary.whole)
    view.mixes[:, :, weakest] = np.arange(len(summary.weights)) == missed
    for mode, rows in view.held.items():
        rows[:, weakest] = summary.whole[mode][:, missed]
    view.weights[weakest] = summary.weights[missed] if settings.options.l2_reg else 0.0
    return view


def _main_components(summary: Summary, time: int, settings: Settings) -> np.ndarray:
    grams = summary.grams.copy()
    grams[time] *= summary.weights * summary.weights[:, None]
    return most_missed(grams, time, settings.summary_rank, settings.rank)


def _view_of(als: PastALS, whole: Mapping[int, np.ndarray]) -> View:
    units = Units.of(als.grams)
    held = {mode: als.factors[mode] * units.scales[mode] for mode in whole}
    return View(units.weights, als.mixes * units.scales[:, None], held)


def _aligned(new: View, old: View, grams: np.ndarray, order: Sequence[int], settings: Settings) -> View:
    """Give each component the position and the signs of its like in `old`. The first of `order` is time."""
    rank = settings.rank
    cosines = old.mixes.transpose(0, 2, 1) @ grams @ new.mixes
    for mode, rows in new.held.items():
        cosines[mode] = inner(old.held[mode], rows)
    places = np.arange(padded(rank))
    likeness = np.square(hadamard(cosines, order[0])[:rank, :rank])
    places[:rank] = linear_sum_assignment(likeness, maximize=True)[1]
    mixes = new.mixes.take(places, axis=2)
    is_flipped = cosines.take(places, axis=2).diagonal(0, 1, 2) < _FLIPPED
    if is_flipped.any():
        signed = _signed_modes(settings, order)
        for mode in signed[1:]:
            mixes[[signed[0], mode]] *= np.where(is_flipped[mode], -1.0, 1.0)
    held = {mode: rows.take(places, axis=1) for mode, rows in new.held.items()}
    return View(new.weights[places], mixes, held)
