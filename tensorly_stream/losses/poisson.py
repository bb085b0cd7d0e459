"""The Poisson likelihood, by sweeps of expectation-maximisation: see `shares`."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream.als.algebra import pad, reciprocal
from tensorly_stream.losses import shares
from tensorly_stream.losses.cells import Cells, spans
from tensorly_stream.losses.merging import merged

#: The most that rows run ahead, as a share of their last step.
MOMENTUM = 0.9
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
    sums : ndarray
        Each row's sums as of the last sweep, `past` included.
    weights, strengths : ndarray
        For each component, and for each mode.
    past : tuple or None
        The rows' sums of earlier cells, and the weights of all earlier cells. The strengths then stay as they are.
    """

    def __init__(
        self,
        places: list[slice],
        sums: np.ndarray,
        weights: np.ndarray,
        n_components: int,
        strengths: np.ndarray,
        past: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.spans, self.strengths, self.past = places, strengths.copy(), past
        self.n_sweeps = 0
        #: The sweeps after which components are merged, and how many are then left.
        self.merges: dict[int, int] = {}
        self._restart(sums, weights, n_components)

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
        places, n_rows = spans(cells.used), sum(map(len, cells.used))
        size = padded(2 * rank) if init is None and n_sweeps >= 1 / _MERGES[0] else rank
        rows = rng.exponential(size=(n_rows, size)) if init is None else np.concatenate(init)
        for span in places:
            rows[span] += _EVENED * (rows[span].mean() or 1.0) * rng.random(rows[span].shape)
        sums = cells.total(shares.cell_sums, pad(rows))[0]
        strengths = np.full(len(places), shares.START_STRENGTH)
        self = cls(places, sums, sums[places[0]].sum(axis=0), size, strengths)
        if size > rank:
            early, late = (int(share * min(n_sweeps, 100)) for share in _MERGES)
            self.merges = {early: (size + rank) // 2, late: rank}
        return self

    def sweep(self, cells: Cells) -> float:
        self.n_sweeps += 1
        self.sums, (log_rates,) = cells.total(shares.cell_sums, self._ahead)
        self.weights = self.sums[self.spans[0]].sum(axis=0)
        loss = -log_rates / self.weights.sum()
        if self.past is not None:
            self.sums += self.past[0]
            self.weights += self.past[1]
        elif self.n_sweeps >= _FIRST_LESSON and self.n_sweeps % _LESSON_INTERVAL == 0:
            self.learn_strengths()
        if self.n_sweeps in self.merges:
            self.merge(self.merges.pop(self.n_sweeps))
            return math.nan
        self._solve()
        return math.nan if self.merges else float(loss)

    def merge(self, rank: int) -> None:
        """Go on with fewer components."""
        sums = merged(self.sums, self.spans, self.n_components, rank)
        self._restart(sums, sums[self.spans[0]].sum(axis=0), rank)

    def learn_strengths(self) -> None:
        """Move each mode's prior towards the strength that makes its sums most likely."""
        for mode, span in enumerate(self.spans):
            self.strengths[mode] = _next_strength(self.sums[span], self.weights[None], self.strengths[mode])

    def rows(self) -> np.ndarray:
        return self._rows[:, : self.n_components]

    def unseen_rows(self) -> np.ndarray:
        return np.zeros((len(self.spans), self.n_components))

    def _restart(self, sums: np.ndarray, weights: np.ndarray, n_components: int) -> None:
        self.sums, self.weights, self.n_components = sums, weights, n_components
        self._rows, self._ahead, self._n_steps = aligned_zeros(sums.shape), aligned_zeros(sums.shape), 0
        self._solve()

    def _solve(self) -> None:
        momentum = min(MOMENTUM, self._n_steps / (self._n_steps + 3))
        scales, priors = column_scales(self.weights, self.strengths)
        for mode, span in enumerate(self.spans):
            _solve_rows(
                self._rows[span], self._ahead[span], self.sums[span], scales, mode, priors[mode], momentum
            )
        self._n_steps += 1


def column_scales(weights: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each mode's `scales` and `prior`, as `shares.solve_row` takes them. Mode 0 carries the weights."""
    scales = (weights > 0) / (weights + strengths[:, None])
    scales[0] *= weights
    return scales, strengths * reciprocal(weights.sum())


@entry
def _solve_rows(
    rows: np.ndarray,
    ahead: np.ndarray,
    sums: np.ndarray,
    scales: np.ndarray,
    mode: int,
    prior: float,
    momentum: float,
) -> None:
    for row in range(len(rows)):
        shares.solve_row(rows, ahead, sums, row, scales, mode, prior, momentum)


@entry
def _next_strength(sums: np.ndarray, weights: np.ndarray, strength: float) -> float:
    prior, owed = strength / shares.row_total(weights, 0), 0.0
    for row in range(len(sums)):
        owed += shares.owed_to_prior(sums, row, prior * shares.row_total(sums, row))
    return shares.next_strength(strength, owed, weights)
