"""The Poisson likelihood, by sweeps of expectation-maximisation: see `shares`."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream.als.algebra import multiply, pad
from tensorly_stream.losses.cells import Cells, spans
from tensorly_stream.losses.merging import merging
from tensorly_stream.losses.shares import (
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
_FIRST_LESSON, _LESSON_INTERVAL = 15, 3
# The share of a given start that is evened out, since a zero would stay one.
_EVENED = 1e-6


class PoissonFit:
    """A fit in progress. See `engine.Fit` for the members.

    Attributes
    ----------
    shares, sums : ndarray
        Each row's sums as of the last sweep: of the cells alone, and with `past`.
    weights, strengths : ndarray
        For each component, and for each mode.
    past : tuple or None
        The rows' sums of earlier cells, and the weights of all earlier cells. The strengths then stay as they are.
    """

    def __init__(
        self,
        places: list[slice],
        shares: np.ndarray,
        n_components: int,
        strengths: np.ndarray,
        past: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.spans, self.strengths, self.past = places, strengths.copy(), past
        self.n_sweeps = 0
        #: The sweeps after which components are merged, and how many are then left.
        self.merges: dict[int, int] = {}
        self._restart(shares, n_components)

    @classmethod
    def start(
        cls,
        cells: Cells,
        rank: int,
        init: Sequence[np.ndarray] | None,
        n_sweeps: int,
        rng: np.random.Generator,
    ) -> Self:
        """Start from the rows `init`, or else from too many random components, which find more of the patterns."""
        places = spans(cells.used)
        size = padded(2 * rank) if init is None and n_sweeps >= 1 / _MERGES[0] else rank
        if init is None:
            shares = random_shares(cells, size, rng)
        else:
            rows = np.concatenate(
                [part + _EVENED * (part.mean() or 1.0) * rng.random(part.shape) for part in init]
            )
            shares = cells.total(cell_sums, pad(rows))[0]
        self = cls(places, shares, size, np.full(len(places), START_STRENGTH))
        if size > rank:
            early, late = (int(share * min(n_sweeps, 100)) for share in _MERGES)
            self.merges = {early: (size + rank) // 2, late: rank}
        return self

    def sweep(self, cells: Cells) -> float:
        self.n_sweeps += 1
        shares, (log_rates,) = cells.total(cell_sums, self._ahead)
        if self.n_sweeps in self.merges:
            rank = self.merges.pop(self.n_sweeps)
            self._restart(multiply(shares, merging(shares, self.spans, self.n_components, rank)), rank)
            return math.nan
        count = self._take(shares)
        if self.past is None and self.n_sweeps >= _FIRST_LESSON and self.n_sweeps % _LESSON_INTERVAL == 0:
            learn_strengths(self.strengths, self.sums, self.spans, self.weights)
        self._solve()
        return math.nan if self.merges else float(-log_rates / count)

    def rows(self) -> np.ndarray:
        return self._rows[:, : self.n_components]

    def unseen_rows(self) -> np.ndarray:
        return np.zeros((len(self.spans), self.n_components))

    def _restart(self, shares: np.ndarray, n_components: int) -> None:
        self._rows, self._ahead = aligned_zeros(shares.shape), aligned_zeros(shares.shape)
        self.n_components, self._n_steps = n_components, 0
        self._take(shares)
        self._solve()

    def _take(self, shares: np.ndarray) -> float:
        """Set the sums and the weights, and return the cells' total count."""
        own = shares[self.spans[0]].sum(axis=0)
        self.shares, self.sums, self.weights = shares, shares, own
        if self.past is not None:
            self.sums, self.weights = shares + self.past[0], own + self.past[1]
        return float(own.sum())

    def _solve(self) -> None:
        scales = Scales.of(self.weights, self.strengths)
        for mode, span in enumerate(self.spans):
            _solve_rows(self._rows[span], self._ahead[span], self.sums[span], scales, mode, self._n_steps)
        self._n_steps += 1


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
    prior, owed = strength / row_total(weights, 0), 0.0
    for row in range(len(sums)):
        owed += owed_to_prior(sums, row, prior * row_total(sums, row))
    return next_strength(strength, owed, weights)
