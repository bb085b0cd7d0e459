"""Sweeps of variational Bayes over fixed cells."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import compact_entry, entry, kernel
from tensorly_stream._compiled.lanes import LANES
from tensorly_stream.models.cells import Cells, largest_first, spans
from tensorly_stream.models.missing.block import RowBlock
from tensorly_stream.models.missing.posterior import FREE, Posterior
from tensorly_stream.models.missing.priors import TurnTally
from tensorly_stream.models.missing.summing import Summing
from tensorly_stream.models.missing.sums import ERROR, LEAD_MEAN, N_CELLS, n_pairs
from tensorly_stream.models.residuals import relative_norm

#: The sums of earlier cells, where there are none.
NO_PAST = np.zeros((0, 0))
# The turns in which a new slice finds its row and its level.
_PLACING_TURNS = 3
# What a row sends runs ahead by this share of its last step, after the first few sweeps.
_MOMENTUM = 0.5
_PLAIN_SWEEPS = 3
# A sweep that raises the loss by more than this has overshot, and the next has no momentum.
_RISE = 1e-3
# Components come and go only while a sweep gains less than this. Else a scout would take what the others are near.
_CALM_GAIN = 0.02
# The sweeps that scouts get to show what they have.
_SCOUTING_SWEEPS = 5
# Held levels part once a sweep changes the loss by less than this, or after so many sweeps.
_PARTING_GAIN = 5e-3
_MOST_HELD_SWEEPS = 20


class Rehearsal(NamedTuple):
    """The sweeps of a trial: its cells, and their number."""

    cells: Cells
    n_sweeps: int


class MissingFit:
    """A fit in progress. See `progress.Sweeper` for the methods without a description.

    Attributes
    ----------
    modes : list of int
        The modes in the order of their turns.
    past : ndarray
        `NO_PAST`, or for each row the sums of earlier cells that count too.
    learns : bool
        Whether the priors are learnt, and components come and go. That takes all of a mode's rows.
    holds_levels : bool
        Whether the levels keep their proportions, which they do until the fit has settled. Levels that part early write
        off the slices that the components have yet to reach.
    rehearsal : Rehearsal or None
        What the first sweeps repeat. They take its cells, and the fit cannot end within them.
    loss : float
        Minus the bound on the log evidence, per cell and but for a constant, as of the last sweep.
    """

    usual_tol = 5e-5

    def __init__(self, used: Sequence[np.ndarray], posterior: Posterior) -> None:
        self._adopt(posterior)
        #: The length of the rows that are served. Beyond the posterior's lanes they are zero.
        self.rank = posterior.n_lanes
        self.spans = spans(used)
        self.modes = largest_first(used)
        self.past = NO_PAST
        self.learns = True
        self.holds_levels = False
        self.rehearsal: Rehearsal | None = None
        self.n_sweeps = 0
        self._gain = math.inf
        self._momentum = 0.0
        self._scouting_until = 0
        self._most_alive = 0
        self.loss = math.inf
        #: For each mode, the Kullback-Leibler divergence of its rows from their prior.
        self._information = np.zeros(len(used))

    def _adopt(self, posterior: Posterior) -> None:
        self.posterior = posterior
        #: One for each block of rows, by its first, so that threads need share none.
        self._tallies: dict[int, TurnTally] = defaultdict(partial(TurnTally, posterior.n_lanes))
        self._summing = Summing(posterior)

    def sweep(self, cells: Cells) -> float:
        self.n_sweeps += 1
        posterior = self.posterior
        may_change = self._gain < _CALM_GAIN and set(posterior.holds.tolist()) == {FREE}
        rehearsed = self._rehearsed_cells()
        self._summing.forget()
        for mode in self.modes:
            # What the last turn leaves is served, so no component may come or go after it.
            self.turn(rehearsed or cells, mode, may_change and mode != self.modes[-1])
        information = sum(self._information.tolist())
        loss = (information + self._noise_cost(posterior.counts)) / self._tallies[0].n_cells
        self._gain = self.loss - loss
        has_risen = self._gain < -_RISE
        self._momentum = 0.0 if has_risen or self.n_sweeps < _PLAIN_SWEEPS else _MOMENTUM
        was_holding = self.holds_levels
        self.holds_levels &= self.n_sweeps < _MOST_HELD_SWEEPS and abs(self._gain) > _PARTING_GAIN
        self.loss = loss
        if self._scouting_until and (self.n_alive > self._most_alive or self._gain > _CALM_GAIN):
            self.scout()
        is_scouting = self.n_sweeps < self._scouting_until and self.n_alive < posterior.n_lanes
        return math.nan if rehearsed or was_holding or is_scouting else loss

    @property
    def n_alive(self) -> int:
        """The number of live components."""
        return int(np.count_nonzero(self.posterior.scouts.alive))

    def scout(self) -> None:
        """While a lane is free, let the fit not end before scouts have had a few sweeps without a find."""
        self._scouting_until = self.n_sweeps + _SCOUTING_SWEEPS
        self._most_alive = self.n_alive

    def _rehearsed_cells(self) -> Cells | None:
        return self.rehearsal.cells if self.rehearsal and self.n_sweeps <= self.rehearsal.n_sweeps else None

    def log_noise(self, counts: np.ndarray) -> float:
        """Return the mean log of the noise, as a standard deviation, over cells of which each row has `counts`."""
        return self._noise_cost(counts) / counts[self.spans[0]].sum()

    def _noise_cost(self, counts: np.ndarray) -> float:
        return -0.5 * _weighted_logs(counts, self.posterior.levels)

    def turn(self, cells: Cells, mode: int, may_change: bool) -> None:
        """Solve for one mode's rows. Only with `may_change` can components come and go."""
        posterior = self.posterior
        span = self.spans[mode]

        def solve(first: int, sums: np.ndarray) -> TurnTally:
            start = span.start + first
            tally = self._tallies[first]
            _solve_rows(posterior, mode, start, sums, self.past[start : start + len(sums)], tally)
            return tally

        _begin(posterior, mode, self._tallies[0])
        tally, *others = self._summing.by_row(cells, mode, solve)
        for other in others:
            tally.add(other)
        self._finish(mode, tally, may_change, self._momentum)

    def _finish(self, mode: int, tally: TurnTally, may_change: bool, momentum: float) -> None:
        """End a turn in which all of a mode's rows have been solved."""
        span = self.spans[mode]
        flags = self.learns, may_change, self.holds_levels
        _finish(self.posterior, mode, span.start, span.stop, tally, *flags, momentum, self._information)

    def recall(self, sums: np.ndarray, mode: int) -> None:
        """Take a mode's turn from nothing but the `sums` of earlier cells, which has a row for each of all modes."""
        posterior = self.posterior
        span = self.spans[mode]
        own = np.ascontiguousarray(sums[span])
        tally = self._tallies[0]
        posterior.errors[span] = own[:, ERROR]
        posterior.counts[span] = own[:, N_CELLS]
        _set_levels(posterior, mode, span.start, span.stop)
        _begin(posterior, mode, tally)
        _solve_rows(posterior, mode, span.start, np.zeros_like(own), own, tally)
        self._finish(mode, tally, False, 0.0)

    def balance(self) -> None:
        """Bring the modes' scales back together, if they have drifted far apart."""
        ids = [np.arange(span.start, span.stop, dtype=np.uint32) for span in self.spans]
        if (self.posterior.holds == FREE).all():
            for mode, own in enumerate(ids[:-1]):
                _balance(self.posterior, mode, own, ids[-1])

    def widen(self) -> None:
        """Give the posterior a lane for each component that is served, so that `sums` has room for all."""
        narrow = self.posterior
        if narrow.n_lanes == self.rank:
            return
        wide = narrow.emptied(len(narrow.means), self.rank)
        wide.holds[:] = narrow.holds
        wide.means[:, : self.rank] = self.rows()
        pairs = slice(n_pairs(narrow.n_lanes))
        wide.covariances[:, pairs] = narrow.covariances[:, pairs]
        for name in "levels", "errors", "counts":
            getattr(wide, name)[:] = getattr(narrow, name)
        _publish(wide)
        self._adopt(wide)

    def sums(self, cells: Cells) -> np.ndarray:
        """Return what the cells add to each row's sums under the live components, as `past` takes them."""
        posterior = self.posterior
        posterior.means *= posterior.scouts.alive
        _publish(posterior)
        self._summing.forget()
        sums = np.empty(posterior.sent.shape)

        def close(offset: int, first: int, own: np.ndarray) -> None:
            _close(posterior, offset + first, own, self._tallies[first])
            sums[offset + first :][: len(own)] = own

        for mode, span in enumerate(self.spans):
            self._summing.by_row(cells, mode, partial(close, span.start))
        return sums

    def place(self, cells: Cells, mode: int) -> np.ndarray:
        """Return rows for a mode's slices, taken as new ones. The fit does not change."""
        anchors = self.posterior.sent[self.spans[mode], LEAD_MEAN]
        self._summing.forget()

        def solve(first: int, sums: np.ndarray) -> np.ndarray:
            return placed(self.posterior, mode, sums, anchors[first : first + len(sums)])

        return np.concatenate(self._summing.by_row(cells, mode, solve))[:, : self.posterior.n_lanes]

    def rows(self) -> np.ndarray:
        return self._served(self.posterior.means)

    def unseen_rows(self) -> np.ndarray:
        return self._served(self.posterior.priors.centres)

    def error(self, cells: Cells, shape: tuple[int, ...], is_exact: bool) -> float:
        return relative_norm(cells if is_exact else self._rehearsed_cells() or cells, self.rows())

    def _served(self, rows: np.ndarray) -> np.ndarray:
        n_lanes = self.posterior.n_lanes
        served = np.zeros((len(rows), self.rank))
        np.multiply(rows[:, :n_lanes], self.posterior.scouts.alive[:, :n_lanes], out=served[:, :n_lanes])
        return served


def placed(
    known: Posterior, mode: int, sums: np.ndarray, anchors: np.ndarray, centre: np.ndarray | None = None
) -> np.ndarray:
    """Return the rows of new slices of a mode, given their sums. Nothing that is `known` changes.

    A `centre` takes the place of the mode's own in the prior.
    """
    new = known.emptied(len(sums), known.n_lanes)
    if centre is not None:
        new.priors.centres[mode] = centre
    tally = TurnTally(known.n_lanes)
    _begin(new, mode, tally)
    _reset(new, mode)
    new.sent[:, LEAD_MEAN] = anchors
    for _ in range(_PLACING_TURNS):
        _solve_rows(new, mode, 0, sums, NO_PAST, tally)
        _set_levels(new, mode, 0, len(sums))
    return new.means * new.scouts.alive


@compact_entry
def _reset(posterior: Posterior, mode: int) -> None:
    for row in range(len(posterior.means)):
        posterior.reset(mode, row)


@compact_entry
def _begin(posterior: Posterior, mode: int, tally: TurnTally) -> None:
    posterior.begin(mode, tally)


@kernel
def _choose(posterior: Posterior, first: int, n_left: int, block: RowBlock) -> None:
    """Give `block` as many of the `n_left` rows from `first` on as it holds, anchored as they have been sent."""
    block.n_rows = 0
    for row in range(first, first + min(n_left, LANES)):
        block.add(row, posterior.sent[row, LEAD_MEAN])


@entry
def _solve_rows(
    posterior: Posterior, mode: int, first: int, sums: np.ndarray, past: np.ndarray, tally: TurnTally
) -> None:
    tally.clear()
    for at in range(0, len(sums), LANES):
        _choose(posterior, first + at, len(sums) - at, tally.block)
        posterior.solve_block(mode, sums, past, at, tally)


@entry
def _finish(
    posterior: Posterior,
    mode: int,
    first: int,
    last: int,
    tally: TurnTally,
    learns: bool,
    may_change: bool,
    holds_levels: bool,
    momentum: float,
    information: np.ndarray,
) -> None:
    has_changed = learns and posterior.learn(mode, tally, may_change)
    if posterior.holds[mode] == FREE and not has_changed:
        information[mode] = _information(posterior, mode, tally)
    _send(posterior, mode, first, last, tally, holds_levels, momentum)


@kernel
def _send(
    posterior: Posterior,
    mode: int,
    first: int,
    last: int,
    tally: TurnTally,
    holds_levels: bool,
    momentum: float,
) -> None:
    """Give rows their new levels, or one new multiple of their old ones, and send them."""
    if momentum:
        posterior.drop_scale_from_steps(first, last)
    misfit = 0.0
    for row in range(first, last):
        misfit += posterior.levels[row] * posterior.errors[row]
    for row in range(first, last):
        if not holds_levels:
            posterior.set_level(mode, row)
        elif misfit > 0:
            posterior.levels[row] *= tally.n_cells / misfit
        posterior.send(row, momentum)


@kernel
def _information(posterior: Posterior, mode: int, tally: TurnTally) -> float:
    """Under a prior that has been learnt from the rows, only the determinants remain of their divergence from it."""
    posterior.priors.begin(mode, posterior.scouts.alive, tally.solver)
    information = tally.log_precision
    for lane in range(posterior.n_lanes):
        if tally.solver.inverse_pivots[0, lane]:
            information -= tally.n_rows * math.log(tally.solver.inverse_pivots[0, lane])
    return information / 2


@compact_entry
def _weighted_logs(weights: np.ndarray, numbers: np.ndarray) -> float:
    total = 0.0
    for at in range(len(numbers)):
        total += weights[at] * math.log(numbers[at])
    return total


@compact_entry
def _balance(posterior: Posterior, mode: int, rows: np.ndarray, last_rows: np.ndarray) -> None:
    posterior.balance(mode, rows, last_rows)


@compact_entry
def _set_levels(posterior: Posterior, mode: int, first: int, last: int) -> None:
    for row in range(first, last):
        posterior.set_level(mode, row)


@compact_entry
def _close(posterior: Posterior, first: int, sums: np.ndarray, tally: TurnTally) -> None:
    block = tally.block
    for at in range(0, len(sums), LANES):
        _choose(posterior, first + at, len(sums) - at, block)
        posterior.find_errors_as_sent(sums, at, block)
        for place in range(block.n_rows):
            sums[at + place, ERROR] = block.errors[0, place]


@compact_entry
def _publish(posterior: Posterior) -> None:
    for row in range(len(posterior.means)):
        posterior.publish(row, 0.0)
