"""ALS on a window, from the factors of the last one. The tensor's first mode is the one that slides.

Sweeps follow patterns that change, but cannot give up one pattern for another. So once the fit has drifted, there is a
contest: spare components start from single slices, and compete with the present ones for their places. Once it has
drifted far, a fresh fit competes too, since old components can have grown to cancel each other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models.algebra import normalize, pad
from tensorly_stream.models.options import Options
from tensorly_stream.models.squared.loop import ALS
from tensorly_stream.models.squared.pruning import least_loss, most_missed
from tensorly_stream.models.squared.solves import QUICK, THOROUGH
from tensorly_stream.models.squared.static import first_state

# The drift, as a share of the squared error, that calls for a contest, and that which calls for a fresh fit.
_CONTEST_DRIFT = 0.05
_FRESH_DRIFT = 0.2
_N_SPARE = 4
_CONTEST_SWEEPS = 4
_WINDOW_OVERSHOOT = 0.7
# In judging what further sweeps would gain, each is taken to gain at most this share of what the last one did.
_SLOWEST_FALL = 0.9
# The share of the squared norm at which sweeps end, well inside what counts as an exact fit afterwards.
_EXACT_SHARE = ROUNDING / 100


class Watch(NamedTuple):
    """What tells when it is time for a contest or a fresh fit."""

    #: The squared error after the last fresh fit, and the gains of sweeps since, each as a share of the squared error.
    residual: float = 0.0
    gains: float = 0.0
    #: The squared error less what the weakest component explains. Below 0, no pattern is left that could replace it.
    margin: float = 0.0
    #: The gains and the changes of the margin since the last contest, as shares too.
    drift: float = 0.0


class Swept(NamedTuple):
    """The end of a series of sweeps."""

    als: ALS
    #: The squared error after each sweep.
    residuals: list[float]
    #: The last of them plus what `l2_reg` charges, and how far the sweeps have lowered that.
    loss: float
    gain: float

    @property
    def margin(self) -> float:
        """See `Watch.margin`."""
        return self.residuals[-1] - least_loss(self.als.grams, 0, self.als.rank)

    def or_better(self, rival: "Swept", tol: float) -> "Swept":
        """Return the rival if it gains more than the share `tol`, with its sweeps after these."""
        if rival.loss >= (1 - tol) * self.loss:
            return self
        return rival._replace(residuals=self.residuals + rival.residuals)


def follow(
    als: ALS, free: Sequence[int], settings: Settings, watch: Watch, seed: Sequence[int]
) -> tuple[Swept, Watch]:
    """Fit the modes `free`, of which the first is mode 0 and may be zero in new slices."""
    assert als.tensor is not None
    total = als.tensor.squared_norm
    if settings.fixed_modes:
        _revive(als, free, np.random.default_rng(seed))
        return _swept(als, free, settings), watch
    best = _swept(als, free, settings)
    residual = best.residuals[-1]
    margin = best.margin
    if residual <= ROUNDING * total:
        return best, Watch()
    gains = watch.gains + best.gain / residual
    drift = watch.drift + (best.gain + abs(margin - watch.margin)) / residual
    if gains + abs(residual - watch.residual) / residual > _FRESH_DRIFT:
        rival = _swept(_fresh(best.als, np.random.default_rng(seed)), free, settings)
        best = best.or_better(rival, settings.fine_tol)
        return best, Watch(best.residuals[-1], 0.0, best.margin, 0.0)
    if margin > 0 and drift > _CONTEST_DRIFT:
        rival = _swept(_contest(best.als, np.random.default_rng(seed)), free, settings)
        best = best.or_better(rival, settings.fine_tol)
        return best, Watch(watch.residual, gains, best.margin, 0.0)
    return best, Watch(watch.residual, gains, margin, drift)


def _swept(als: ALS, free: Sequence[int], settings: Settings) -> Swept:
    """Solve for the slices' rows, and then sweep until little is left to gain."""
    assert als.tensor is not None
    total = als.tensor.squared_norm

    def loss_after(modes: Sequence[int]) -> float:
        return total - als.sweep(modes) + als.l2_penalty(free)

    als.descent = THOROUGH
    losses = [loss_after([0])]
    if len(free) == 1:
        return Swept(als, [losses[0] - als.l2_penalty(free)], losses[0], 0.0)
    als.descent = QUICK
    # The first sweep is measured in two parts. If the second gains nothing, the modes hardly interact: one will do.
    losses.append(loss_after(free[1:]))
    residuals: list[float] = []
    while len(residuals) < settings.most_sweeps:
        losses.append(loss_after([*free[1:], 0] if residuals else [0]))
        residuals.append(losses[-1] - als.l2_penalty(free))
        if (
            losses[-1] <= _EXACT_SHARE * total
            or _gain_to_come(*losses[-3:]) <= settings.fine_tol * losses[-1]
        ):
            break
        als.overshoot = _WINDOW_OVERSHOOT * settings.options.linesearch * (len(residuals) > 1)
    return Swept(als, residuals, losses[-1], max(losses[0] - losses[-1], 0.0))


def _gain_to_come(first: float, second: float, third: float) -> float:
    """Return the sum of the last gain and all later ones, if they keep falling as they did among three losses."""
    gain = second - third
    earlier = first - second
    return gain / (1 - (gain / earlier if 0 <= gain < _SLOWEST_FALL * earlier else _SLOWEST_FALL))


def _contest(als: ALS, rng: np.random.Generator) -> ALS:
    """Sweep with spare components, and return those that would be missed most. Old ones keep their places."""
    assert als.tensor is not None
    rank = als.rank
    width = als.rank + _N_SPARE
    modes = range(len(als.factors))
    factors = [pad(rows[:, :rank], padded(width)) for rows in als.factors]
    # A spare component starts on the scale of an average one, in the newest slice or in some other.
    length = (als.tensor.squared_norm / rank) ** (0.5 / len(modes))
    slices = [len(factors[0]) - 1, *rng.permutation(len(factors[0]) - 1)[: _N_SPARE - 1]]
    factors[0][np.resize(slices, _N_SPARE), range(rank, width)] = length
    for rows in factors[2:]:
        rows[:, rank:width] = length * rng.random((len(rows), _N_SPARE)) / len(rows) ** 0.5
    wide = ALS(als.tensor, factors, width, als.non_negative_modes, l2_reg=als.l2_reg)
    wide.measure(modes)
    for _ in range(_CONTEST_SWEEPS):
        wide.sweep([*modes[1:], 0])
    kept = most_missed(wide.grams, 0, width, rank)
    chosen = np.arange(rank)
    chosen[~np.isin(chosen, kept)] = kept[kept >= rank]
    return _with_factors(als, [pad(rows[:, chosen]) for rows in factors])


def _fresh(als: ALS, rng: np.random.Generator) -> ALS:
    """Return the start of a new fit, in which each component has the position and the signs of its like in `als`."""
    assert als.tensor is not None
    rank = als.rank
    options = Options(non_negative=tuple(als.non_negative_modes), l2_reg=als.l2_reg)
    factors = first_state(als.tensor, rank, "svd", options, rng).factors
    old, new = (normalize([rows[:, :rank] for rows in each])[1] for each in (als.factors, factors))
    cosines = np.array([before.T @ after for before, after in zip(old, new, strict=True)])
    places = linear_sum_assignment(np.abs(cosines.prod(axis=0)), maximize=True)[1]
    signs = np.where(cosines[:, range(rank), places] < 0, -1.0, 1.0)
    signed = [mode for mode in range(len(factors)) if not als.is_non_negative(mode)]
    signs[signed[:1]] = signs[signed[1:]].prod(axis=0)
    return _with_factors(
        als, [pad(rows[:, places] * sign) for rows, sign in zip(factors, signs, strict=True)]
    )


def _with_factors(als: ALS, factors: list[np.ndarray]) -> ALS:
    rival = ALS(als.tensor, factors, als.rank, als.non_negative_modes, l2_reg=als.l2_reg)
    rival.measure(range(len(factors)))
    return rival


def _revive(als: ALS, free: Sequence[int], rng: np.random.Generator) -> None:
    """Give components that have been absent a start in the other free modes."""
    for mode in free[1:]:
        absent = np.flatnonzero(als.grams[mode].diagonal()[: als.rank] == 0)
        als.factors[mode][:, absent] = rng.random((len(als.factors[mode]), len(absent)))
    als.measure(free[1:])
