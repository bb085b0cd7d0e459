"""Squared error on the cells that have entries, by sweeps of variational Bayes: see `posterior`."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Self

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import padded
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.losses.cells import Cells, largest_first, spans
from tensorly_stream.losses.normal_equations import group_sums
from tensorly_stream.losses.posterior import COUNT, LEVEL, Posterior, Tally

#: How far a start's components differ from a constant, and the share of the values' squares that it takes for noise.
START_SPREAD, START_NOISE = 0.3, 0.1
# The share of the components that a start leaves for scouts to find.
_SCOUTED = 0.2
# Scouts may add components beyond the rank during this share of the sweeps, or of a hundred. They lead out of local
# optima, and then go one by one, the weakest first.
_SPARE_SHARE = 0.4
# The turns in which a new slice finds its row and its noise level.
_PLACING_TURNS = 3
_MOMENTUM, _PLAIN_SWEEPS = 0.5, 3


class MissingFit:
    """A fit in progress. See `engine.Fit` for the members.

    Attributes
    ----------
    past : ndarray or None
        For each row, sums of earlier cells that count too. The priors then stay as they are, and nothing dies.
    """

    def __init__(self, used: Sequence[np.ndarray], posterior: Posterior) -> None:
        self.posterior, self.spans, self.modes = posterior, spans(used), largest_first(used)
        self.past: np.ndarray | None = None
        self.rank, self.n_sweeps, self._spare_sweeps = posterior.rank, 0, 0

    @classmethod
    def start(
        cls,
        cells: Cells,
        rank: int,
        init: Sequence[np.ndarray] | None,
        n_sweeps: int,
        non_negative: bool,
        rng: np.random.Generator,
    ) -> Self:
        """Start from the rows `init`, or else near a constant tensor. Either way, the labels' units play no part."""
        order, n_rows, random = len(cells.used), sum(map(len, cells.used)), Random(rng)
        sizes = cls(cells.used, Posterior(n_rows, order, 0, 0, False, random))
        publish(sizes.posterior)
        for mode in sizes.modes[::-1]:
            sizes.turn(cells, mode, False)
        posterior = Posterior(n_rows, order, rank, n_lanes_for(rank), non_negative, random)
        self, posterior.noise = cls(cells.used, posterior), sizes.posterior.noise
        posterior.sizes, posterior.n_cells = (
            sizes.posterior.sizes,
            posterior.noise[self.spans[0], COUNT].sum(),
        )
        if init is None:
            self._spare_sweeps = int(_SPARE_SHARE * min(n_sweeps, 100))
        size = rank if init is not None else rank - min(int(_SCOUTED * rank), n_sweeps // 4)
        means, first = posterior.means[:, :size], self.spans[self.modes[0]]
        if init is None:
            # Components start nearly constant, since few cells can show little else.
            means[:] = np.abs(1 + START_SPREAD * rng.standard_normal(means.shape))
            means[:, 0] = 1.0
            means /= np.sqrt(posterior.noise[:, [LEVEL]])
            means[first] /= np.sqrt(size)
        else:
            means[:] = np.concatenate(init)
        posterior.noise[first, LEVEL] /= START_NOISE
        for mode, span in enumerate(self.spans):
            _assume(posterior, mode, np.arange(span.start, span.stop, dtype=np.uint32))
        posterior.centres *= posterior.alive
        if init is None:
            posterior.centres[self.modes[0]] = 0.0
        return self

    def sweep(self, cells: Cells) -> float:
        self.n_sweeps += 1
        self.posterior.momentum = _MOMENTUM * (self.n_sweeps > _PLAIN_SWEEPS)
        n_spares = min(self._spare_sweeps // 2, self.posterior.n_lanes - self.rank)
        self.posterior.rank = self.rank + n_spares * (self.n_sweeps <= self._spare_sweeps)
        for mode in self.modes:
            self.turn(cells, mode, mode != self.modes[-1])
        if self.posterior.is_searching or max(self.posterior.rank, self.posterior.alive.sum()) > self.rank:
            return math.nan
        counts, levels = self.posterior.noise[:, COUNT], self.posterior.noise[:, LEVEL]
        return -0.5 * sum(np.average(np.log(levels[span]), weights=counts[span] + 1) for span in self.spans)

    def turn(self, cells: Cells, mode: int, may_change: bool) -> None:
        """Solve for one mode's rows. Only with `may_change` can components come and go."""
        posterior, span, tally = self.posterior, self.spans[mode], Tally(self.posterior.n_lanes)

        def solve(first: int, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows, own = slice(span.start + first, span.start + first + len(sums)), Tally(posterior.n_lanes)
            if self.past is not None:
                sums += self.past[rows]
            solve_rows(posterior, mode, rows.start, sums, own)
            return own.moments, own.totals

        begin(posterior, mode, tally)
        for moments, totals in cells.by_row(
            partial(group_sums, posterior.n_lanes), posterior.sent, mode, solve
        ):
            tally.moments += moments
            tally.totals += totals
        finish(posterior, mode, span.start, span.stop, tally, self.past is None, may_change)

    def sums(self, cells: Cells, scouts: np.ndarray | float = 0.0) -> np.ndarray:
        """Return what the cells add to each row's sums under the model as it is, with `scouts` in the free lanes."""
        posterior = self.posterior
        posterior.means[:] = np.where(posterior.alive, posterior.means, scouts)
        publish(posterior)
        task = partial(group_sums, posterior.n_lanes)
        parts = (
            cells.by_row(task, posterior.sent, mode, lambda _, sums: sums) for mode in range(len(self.spans))
        )
        return np.concatenate(list(chain.from_iterable(parts)))

    def review(self, sums: np.ndarray) -> None:
        """Solve for all rows from their sums, and learn the priors. A component may come or go in the largest mode."""
        posterior, tally = self.posterior, Tally(self.posterior.n_lanes)
        posterior.ages[:] = 2 * len(self.modes)  # Scouts are old enough to be judged, and never start again.
        for mode in self.modes[::-1]:
            span = self.spans[mode]
            begin(posterior, mode, tally)
            solve_rows(posterior, mode, span.start, sums[span], tally)
            finish(posterior, mode, span.start, span.stop, tally, True, mode == self.modes[0])

    @property
    def lanes(self) -> np.ndarray:
        """The lanes that hold the `rank` components: the live ones, then any."""
        return np.argsort(-self.posterior.alive[0], kind="stable")[: self.rank]

    def rows(self) -> np.ndarray:
        return (self.posterior.means * self.posterior.alive)[:, self.lanes]

    def unseen_rows(self) -> np.ndarray:
        return self.posterior.centres[:, self.lanes]


def n_lanes_for(rank: int) -> int:
    """Return the lanes of a fit: at least one scout's more than `rank`, and with the values' own, whole vectors."""
    return padded(rank + 2) - 1


def placed(known: Posterior, mode: int, sums: np.ndarray) -> np.ndarray:
    """Return the rows of new slices of a mode, given their sums. Nothing that is `known` changes."""
    new = Posterior(
        len(sums), len(known.sizes), known.rank, known.n_lanes, bool(known.non_negative), known.random
    )
    for name in "alive", "covariances", "centres", "noise_priors", "n_cells":
        setattr(new, name, getattr(known, name))
    _place(new, mode, sums, Tally(known.n_lanes))
    return new.means * new.alive


@entry
def _place(posterior: Posterior, mode: int, sums: np.ndarray, tally: Tally) -> None:
    posterior.begin(mode, tally)
    for row in range(len(sums)):
        posterior.reset(mode, row)
        for _ in range(_PLACING_TURNS):
            posterior.solve(mode, row, sums, row, tally)
            posterior.set_level(mode, row)


@entry
def _assume(posterior: Posterior, mode: int, rows: np.ndarray) -> None:
    posterior.assume(mode, rows)


@entry
def begin(posterior: Posterior, mode: int, tally: Tally) -> None:
    """Start a mode's turn."""
    posterior.begin(mode, tally)


@entry
def solve_rows(posterior: Posterior, mode: int, first: int, sums: np.ndarray, tally: Tally) -> None:
    """Solve for the rows from `first` on."""
    for at in range(len(sums)):
        posterior.solve(mode, first + at, sums, at, tally)


@entry
def finish(
    posterior: Posterior, mode: int, first: int, last: int, tally: Tally, is_whole: bool, may_change: bool
) -> None:
    """End a mode's turn. The rows ``first:last`` have been solved, and `is_whole` says that it has no others."""
    if is_whole:
        posterior.learn(mode, tally)
    posterior.judge(mode, tally, may_change, is_whole)
    for row in range(first, last):
        posterior.send(mode, row)


@entry
def publish(posterior: Posterior) -> None:
    """Write what all rows send."""
    for row in range(len(posterior.means)):
        posterior.publish(row, 0.0)
