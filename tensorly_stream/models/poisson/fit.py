"""Sweeps of expectation-maximisation over fixed cells."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream.models.algebra import multiply, pad
from tensorly_stream.models.cells import Cells, spans
from tensorly_stream.models.options import Options
from tensorly_stream.models.poisson.deviance import Deviance, sum_log_rates
from tensorly_stream.models.poisson.merging import merging
from tensorly_stream.models.poisson.shares import (
    START_STRENGTH,
    Scales,
    cell_sums,
    momentum_at,
    next_strength,
    owed_to_prior,
    row_total,
    solve_row,
)

# A random start has twice the components, which are merged after these shares of the sweeps, or of a hundred.
_MERGES = 0.2, 0.3
# The priors are learnt from this sweep on, when the components have drawn apart, and then at this interval.
_FIRST_LESSON = 15
_LESSON_INTERVAL = 3
# The share of a given start that is evened out, since a zero would stay one.
_EVENED = 1e-6


class EarlierCounts(NamedTuple):
    """Earlier cells that count too."""

    #: For each row at hand.
    sums: np.ndarray
    #: Of all earlier cells, those of other rows included.
    weights: np.ndarray


class PoissonFit:
    """A fit in progress. See `progress.Sweeper` for the methods without a description.

    Attributes
    ----------
    shares, sums : ndarray
        Each row's sums as of the last sweep: of the cells alone, and with `past`.
    weights, strengths : ndarray
        For each component, and for each mode.
    past : EarlierCounts or None
        With one, the strengths stay as they are.
    fixed : dict
        The whole factors of the modes that are not solved for.
    merges : dict
        The sweeps after which components are merged, and how many are then left.
    """

    usual_tol = 2e-4

    def __init__(
        self,
        used: Sequence[np.ndarray],
        shares: np.ndarray,
        n_components: int,
        strengths: np.ndarray,
        past: EarlierCounts | None = None,
        fixed: Mapping[int, np.ndarray] = {},
    ) -> None:
        self.spans = spans(used)
        self.strengths = strengths.copy()
        self.past = past
        self.fixed = fixed
        self.merges: dict[int, int] = {}
        self.n_sweeps = 0
        self._used = used
        self._log_rates = math.nan
        self._deviance: Deviance | None = None
        self._restart(shares, n_components)

    def sweep(self, cells: Cells) -> float:
        self.n_sweeps += 1
        shares, (log_rates,) = cells.total(cell_sums, self._ahead)
        self._log_rates = log_rates
        if self.n_sweeps in self.merges:
            self.shares = shares
            self.merge(self.merges.pop(self.n_sweeps))
            return math.nan
        count = self._take(shares)
        if self.past is None and self.n_sweeps >= _FIRST_LESSON and self.n_sweeps % _LESSON_INTERVAL == 0:
            learn_strengths(self.strengths, self.sums, self.spans, self.weights)
        self._solve()
        return math.nan if self.merges else float(-log_rates / count)

    def merge(self, rank: int) -> None:
        """Merge the components down to `rank`, if there are more."""
        if self.n_components > rank:
            self._restart(
                multiply(self.shares, merging(self.shares, self.spans, self.n_components, rank)), rank
            )

    def rows(self) -> np.ndarray:
        if not self.merges:
            return self._rows[:, : self.n_components]
        early = copy(self)
        early.merge(min(self.merges.values()))
        return early._rows[:, : early.n_components]

    def unseen_rows(self) -> np.ndarray:
        return np.zeros((len(self.spans), min(self.merges.values(), default=self.n_components)))

    def error(self, cells: Cells, shape: tuple[int, ...], is_exact: bool) -> float:
        self._deviance = self._deviance or Deviance.of(cells, shape)
        log_rates = sum_log_rates(cells, self.rows()) if is_exact else self._log_rates
        return self._deviance.relative(log_rates, self._deviance.total)

    def _restart(self, shares: np.ndarray, n_components: int) -> None:
        self._rows = aligned_zeros(shares.shape)
        self._ahead = aligned_zeros(shares.shape)
        self.n_components = n_components
        self._n_steps = 0
        self._take(shares)
        self._solve()

    def _take(self, shares: np.ndarray) -> float:
        """Set the sums and the weights, and return the cells' total count."""
        own = min((shares[span] for span in self.spans), key=len).sum(axis=0)
        self.shares = shares
        self.sums = shares if self.past is None else shares + self.past.sums
        self.weights = own if self.past is None else own + self.past.weights
        return float(own.sum())

    def _solve(self) -> None:
        scales = Scales.of(self.weights, self.strengths, self.fixed)
        for mode, span in enumerate(self.spans):
            if mode in self.fixed:
                self._rows[span] = self._ahead[span] = pad(self.fixed[mode][self._used[mode]])
            else:
                _solve_rows(self._rows[span], self._ahead[span], self.sums[span], scales, mode, self._n_steps)
        self._n_steps += 1


def start(
    cells: Cells, rank: int, init: Sequence[np.ndarray] | None, options: Options, rng: np.random.Generator
) -> PoissonFit:
    """Start from the whole factors `init`, or else from too many random components, which find more of the patterns."""
    strengths = np.full(len(cells.used), START_STRENGTH)
    if init is not None:
        parts = [factor[used] for factor, used in zip(init, cells.used, strict=True)]
        evened = [part + _EVENED * (part.mean() or 1.0) * rng.random(part.shape) for part in parts]
        shares = cells.total(cell_sums, pad(np.concatenate(evened)))[0]
        return PoissonFit(cells.used, shares, rank, strengths, fixed=options.fixed_factors(init))
    early, late = (int(share * min(options.n_iter_max, 100)) for share in _MERGES)
    size = padded(2 * rank) if early else rank
    fit = PoissonFit(cells.used, random_shares(cells, size, rng), size, strengths)
    if early:
        fit.merges = {early: (size + rank) // 2, late: rank}
    return fit


def random_shares(cells: Cells, n_components: int, rng: np.random.Generator) -> np.ndarray:
    """Return the rows' sums under random components."""
    return cells.total(cell_sums, pad(rng.exponential(size=(sum(map(len, cells.used)), n_components))))[0]


def learn_strengths(
    strengths: np.ndarray, sums: np.ndarray, places: list[slice], weights: np.ndarray
) -> None:
    """Move each mode's prior towards the strength that makes its sums most likely."""
    for mode, span in enumerate(places):
        strengths[mode] = _next_strength(sums[span], weights[None], strengths[mode])


@entry
def _solve_rows(
    rows: np.ndarray, ahead: np.ndarray, sums: np.ndarray, scales: Scales, mode: int, n_steps: int
) -> None:
    for row in range(len(rows)):
        solve_row(rows, ahead, sums, row, scales, mode, momentum_at(n_steps))


@entry
def _next_strength(sums: np.ndarray, weights: np.ndarray, strength: float) -> float:
    prior = strength / row_total(weights, 0)
    owed = 0.0
    for row in range(len(sums)):
        owed += owed_to_prior(sums, row, prior * row_total(sums, row))
    return next_strength(strength, owed, weights)
