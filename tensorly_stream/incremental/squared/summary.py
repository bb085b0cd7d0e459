"""The "summary" solver: keep more components than are shown, and let fresh ones compete at each update."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._numerics.randomness import MULTIPLIER, draw
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.incremental.components import upright_signs
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.past import Past, PastALS, zero_factors
from tensorly_stream.incremental.squared.problem import UpdateProblem
from tensorly_stream.models.algebra import inner, pad, squared_norm
from tensorly_stream.models.options import Options
from tensorly_stream.models.squared.loop import Tensor, overlap
from tensorly_stream.models.squared.pruning import DISPENSABLE, least_missed
from tensorly_stream.models.squared.solves import QUICK, THOROUGH
from tensorly_stream.models.squared.static import first_state

_N_FRESH = 4


class Refit(NamedTuple):
    """The summary after an update."""

    als: PastALS
    #: For each mode and column, the sign that turns the fresh components the right way up. None if all are 1.
    signs: np.ndarray | None


def fit_residual(
    factors: Sequence[np.ndarray], tensor: Tensor, settings: Settings, rng: np.random.Generator
) -> float:
    """Fill the columns of `factors` after the first `rank` with a decomposition of what those leave.

    Return the squared norm of what all of them leave.
    """
    rank = settings.rank
    n_extra = settings.summary_rank - settings.rank
    rows = [pad(factor[:, :rank]) for factor in factors]
    past = Past(pad(np.full((1, rank), -1.0))[0], rows, [None] * len(rows))
    model = squared_norm(past.weights, [inner(part, part, rank) for part in rows])
    total = tensor.squared_norm + model - 2 * overlap(tensor, rows).sum()
    if total <= ROUNDING * tensor.squared_norm:
        return 0.0
    start = [pad(rng.random((len(part), n_extra))) for part in rows]
    start[0].fill(0.0)
    als = PastALS(tensor, start, n_extra, settings.non_negative, past)
    als.measure(range(len(rows)))
    residual = als.converge(range(len(rows)), total, settings.n_iter_max, settings.fine_tol)
    if not settings.non_negative:
        als.orient(slice(n_extra), len(rows) - 1)
    for factor, extra in zip(factors, als.factors, strict=True):
        factor[:, rank : rank + n_extra] = extra[:, :n_extra]
    return residual


def refit(problem: UpdateProblem) -> Refit:
    """Run ALS on the past plus the tensor, starting from the past."""
    settings = problem.settings
    tensor = problem.tensor
    past = problem.past
    grams = problem.grams
    time = problem.time
    total = problem.total
    kept = settings.summary_rank
    als = PastALS(tensor, zero_factors(past), kept, settings.non_negative, past)
    als.start_at_past(grams, time)
    others = [mode for mode in range(len(grams)) if mode != time]
    # Old components have the first claim on new rows. If the tensor is of low rank, that is the answer.
    als.descent = THOROUGH
    residual = total - als.sweep(
        [time, *(mode for mode in others if mode in problem.grown or not problem.grown)]
    )
    als.residuals.append(residual)
    als.descent = QUICK
    if residual <= ROUNDING * total:
        return Refit(als, None)
    # A tensor's rank is at most the product of all its sizes but the largest.
    most = math.prod(sorted(map(len, tensor.used))[:-1])
    # The places that always go to fresh components, and those that the unexplained share of the total has earned.
    n_usual = min(_N_FRESH, (kept - settings.rank + 1) // 2)
    n_earned = int(kept * residual / total)
    if n_earned > n_usual > 0:
        als.start_at_past(grams, time)
        order = [time, *others]
        fresh = _merge(als, tensor, min(n_earned, most), time, settings, np.random.default_rng(problem.seed))
    else:
        order = [*others, time]
        fresh = least_missed(als.grams, order[0], kept, min(n_usual, most), DISPENSABLE * total)
        # Seeding NumPy's generator would take a twentieth of a small update.
        seed, n_updates = problem.seed
        position = (seed + n_updates * int(MULTIPLIER)) % 2**63
        for mode, (rows, used) in enumerate(zip(als.factors, tensor.used, strict=True)):
            position = _draw_anew(
                rows, als.mixes[mode], fresh, 0 if mode == order[0] else len(used), position
            )
    if len(fresh):
        als.measure(order[1:])
    als.converge(order, total, settings.most_sweeps, settings.update_tol)
    if settings.non_negative:
        return Refit(als, None)
    least = np.full(len(past.weights), -np.inf)
    least[fresh] = 0.0
    return Refit(
        als, upright_signs({mode: als.factors[mode] for mode in others}, time, grams.shape[:2], least)
    )


@entry
def _draw_anew(rows: np.ndarray, mix: np.ndarray, components: np.ndarray, n_drawn: int, position: int) -> int:
    """Give some components random numbers in their first `n_drawn` rows, and zeros in all others.

    `position` is a generator's. Return its next one.
    """
    for r in components:
        for row in range(len(rows)):
            rows[row, r] = 0.0
        for row in range(n_drawn):
            position, number = draw(position, 2**32)
            rows[row, r] = number * 2.0**-32
        for row in range(len(mix)):
            mix[row, r] = 0.0
    return position


def _merge(
    als: PastALS, tensor: Tensor, count: int, time: int, settings: Settings, rng: np.random.Generator
) -> np.ndarray:
    """Decompose `tensor` alone, and let its `count` components compete with the old. Return the places they win.

    This is for a tensor that outweighs the past. Old components would be drawn to it and lose their own patterns.
    """
    kept = settings.summary_rank
    alone = first_state(
        tensor, count, "svd", Options(non_negative=settings.non_negative, linesearch=False), rng
    )
    alone.converge(range(len(als.factors)), tensor.squared_norm, settings.most_sweeps, settings.fine_tol)
    grams = []
    for mode, rows in enumerate(alone.factors):
        cross = inner(als.factors[mode][: len(rows)], rows)[:kept, :count]
        grams.append(
            np.block([[als.grams[mode][:kept, :kept], cross], [cross.T, alone.grams[mode][:count, :count]]])
        )
    losers = least_missed(grams, time, kept + count, count, 0.0)
    winners = np.setdiff1d(np.arange(count), losers - kept)
    places = losers[: len(winners)]
    for mode, rows in enumerate(alone.factors):
        als.factors[mode][:, places] = 0.0
        als.mixes[mode][:, places] = 0.0
        als.factors[mode][: len(rows), places] = rows[:, winners]
    return places
