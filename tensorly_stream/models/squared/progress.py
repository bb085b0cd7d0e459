"""How far each sweep of a fit overshoots, and when the sweeps end.

Each factor moves past its least-squares solution ``S``, to ``S + b * (S - old)``. This is successive
over-relaxation (Young, 1954). The error is quadratic in one factor, so for any ``b < 1`` it still falls, and it is
known without another product. Where plain sweeps creep, one of these is worth about ``(1 + b) / (1 - b)``.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from tensorly_stream.models.options import USUAL_TOL, Options
from tensorly_stream.models.squared.loop import ALS
from tensorly_stream.models.squared.rough import RoughALS, roughened
from tensorly_stream.models.squared.solves import AS_TENSORLY

#: The overshoot before anything is known about the rate of convergence.
FIRST_OVERSHOOT = 0.75
_MOST_OVERSHOOT = 0.9
# An overshoot b bounds the rate of convergence by b. A rate below b ** _RATE_EXPONENT is taken for that bound.
_RATE_EXPONENT = 0.75
_RETREAT = 0.85
# By default, a fit ends with a sweep whose gain is a slight share of what is explained, and of what is not. That share
# is this times the square of the part of `n_iter_max` that is used up: a fit that settles soon is finished cheaply.
_SLIGHT = 2e-3
_USUAL_SWEEPS = 100
# The start counts as this many sweeps.
_HEAD_START = 8
# Fewer sweeps than this do not pay for rough copies.
_SEVERAL = 10


class Progress:
    """The record of a fit's sweeps, in shares of the data's squared norm, and what follows from it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        #: The relative error after each sweep.
        self.errors: list[float] = []
        #: For the next sweep.
        self.overshoot = 0.0
        #: By how much the last sweep lowered the squared error and the penalty.
        self.gain = np.inf
        self._loss = np.inf
        self._is_ending = False
        self.has_ended = options.n_iter_max == 0

    @property
    def is_at_last_sweep(self) -> bool:
        """Whether the next sweep is known to be the last. It does not overshoot."""
        return self._is_ending or len(self.errors) + 1 >= self._options.n_iter_max

    def add(self, residual: float, penalty: float) -> None:
        """Record a sweep."""
        self.has_ended = self.is_at_last_sweep
        self.errors.append(abs(residual) ** 0.5)
        earlier_gain = self.gain
        self.gain = self._loss - (residual + penalty)
        self._loss = residual + penalty
        if self._has_settled():
            self._is_ending = True
            self.has_ended |= not self._options.linesearch
        if self.is_at_last_sweep or not self._options.linesearch:
            self.overshoot = 0.0
        elif earlier_gain == np.inf:
            self.overshoot = FIRST_OVERSHOOT
        else:
            self.overshoot = _next_overshoot(self.overshoot, earlier_gain, self.gain)

    def _has_settled(self) -> bool:
        options = self._options
        if len(self.errors) < 2:
            return False
        if abs(self.errors[-2] - self.errors[-1]) < (USUAL_TOL if options.tol is None else options.tol):
            return True
        if options.tol is not None or not options.linesearch:
            return False
        share = _SLIGHT * ((len(self.errors) + _HEAD_START) / max(options.n_iter_max, _USUAL_SWEEPS)) ** 2
        return abs(self.gain) < share * min(self._loss, 1 - self._loss)


def _next_overshoot(overshoot: float, earlier_gain: float, gain: float) -> float:
    """Return the best overshoot for the rate of convergence that two sweeps show (Hageman and Young, 1981)."""
    rate = min(gain / earlier_gain, 1.0) ** 0.5 if min(gain, earlier_gain) > 0 else 0.0
    if rate <= overshoot**_RATE_EXPONENT:
        return _RETREAT * overshoot
    plain_rate = min((rate + overshoot) ** 2 / ((1 + overshoot) ** 2 * rate), 1.0)
    return min(2 / (1 + (1 - plain_rate) ** 0.5) - 1, _MOST_OVERSHOOT)


def improve(
    als: ALS,
    modes: Sequence[int],
    squared_norm: float,
    options: Options,
    whole_factors: Callable[[], Sequence[np.ndarray]],
) -> list[float]:
    """Sweep over `modes` as the options say, and return the relative error after each sweep.

    `squared_norm` is that of what `als` fits. `whole_factors` returns what the callback is to see.
    """
    progress = Progress(options)
    if not options.linesearch:
        als.descent = AS_TENSORLY
    bar = tqdm(total=options.n_iter_max, desc="ALS", unit="sweep") if options.verbose else None
    with als.sweeping() as exact:
        sweeper = _first_sweeper(exact, modes, options)
        while not progress.has_ended:
            if isinstance(sweeper, RoughALS) and (
                progress.is_at_last_sweep or not sweeper.resolves(progress.gain * squared_norm)
            ):
                sweeper.fetch()
                sweeper = exact
            sweeper.overshoot = progress.overshoot
            residual = 1 - sweeper.sweep(modes) / squared_norm
            progress.add(residual, sweeper.l2_penalty(modes) / squared_norm)
            if bar is not None:
                bar.set_postfix(error=progress.errors[-1], refresh=False)
                bar.update()
            if options.callback is not None:
                sweeper.fetch()
                if options.is_stopped(whole_factors(), progress.errors[-1]):
                    break
    als.overshoot = 0.0
    if bar is not None:
        bar.close()
    return progress.errors


def _first_sweeper(als: ALS, modes: Sequence[int], options: Options) -> ALS:
    """Return a rough stand-in for `als` where one can serve. Plain sweeps promise TensorLy's digits."""
    can_be_rough = options.linesearch and options.n_iter_max >= _SEVERAL and not als.l2_reg
    tensor = roughened(als.tensor) if can_be_rough else None
    return als if tensor is None else RoughALS(als, tensor, modes)
