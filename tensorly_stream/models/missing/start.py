"""How a fit of fixed cells starts: as the best of a few short trials, on no more cells than they need.

The trials decide, in turn, how many components are worth their time, which optimum to go on from, and whether rows get
noise `levels` of their own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import LANES
from tensorly_stream.models.cells import Cells, PackedCells
from tensorly_stream.models.missing.fit import MissingFit, Rehearsal
from tensorly_stream.models.missing.levels import are_own_better, is_noise_uneven
from tensorly_stream.models.missing.outset import Outset, begun, component_sizes, usable
from tensorly_stream.models.missing.posterior import check_memory, fits_memory
from tensorly_stream.models.missing.sums import n_pairs
from tensorly_stream.models.options import Options
from tensorly_stream.models.progress import converge
from tensorly_stream.models.residuals import moments, squares

# Each trial has this share of `n_iter_max`, and ends when a sweep gains less than this.
_TRIAL_SHARE = 0.4
_TRIAL_TOL = 1e-3
# Trials take only about this many of a row's cells for each of its numbers.
_SAMPLE_PER_NUMBER = 50
# A component of either sign shows only in over ``sqrt(size of the tensor)`` cells. They take this many times that.
_SAMPLE_OVER_LEAST = 20
# Up to this many cells come from a cluster for the trials, which then are those of a local fit.
_MOST_FETCHED = 2**20
# Starts are repeated until two agree within this loss, while together they take no more cells than a trial on all
# would, or than `_FEW_CELLS`.
_AGREEMENT = 0.01
_LEAST_STARTS = 2
_MOST_STARTS = 5
_FEW_CELLS = 100_000
# Starts that leave more than this share of the values' variance are followed by a wider search.
_LITTLE_LEFT = 0.03
# A rank above this is approached by doubling, since time grows with its square. Only trials that may make so many
# sweeps can tell whether that gains.
_FEW_LANES = 16
_LONG_TRIAL = 20


class Attempt(NamedTuple):
    """A short fit, and how it began."""

    outset: Outset
    fit: MissingFit

    def cost(self) -> float:
        """Return the loss, plus a nat for each number that the priors have learnt, as Akaike has it."""
        fit = self.fit
        n_learnt = len(fit.spans) * (fit.n_alive + n_pairs(fit.n_alive))
        return fit.loss + n_learnt / fit.posterior.n_cells

    def residual(self, cells: Cells) -> float:
        """Return the sum of the squared residuals, all weighed alike."""
        return squares(cells, self.fit.rows()).residuals

    def explains_nearly_all(self, cells: Cells) -> bool:
        """Tell whether the residuals are too small to hide a component, beside the spread of the values."""
        n_rows = sum(map(len, cells.used))
        values = moments(cells, np.zeros((n_rows, 1)), np.ones(n_rows))
        variance = values.mean_square - values.mean**2
        sums = squares(cells, self.fit.rows())
        return sums.residuals / sums.n_cells <= _LITTLE_LEFT * variance


def start(
    cells: Cells,
    rank: int,
    init: Sequence[np.ndarray] | None,
    options: Options,
    rng: np.random.Generator,
    is_watched: bool,
) -> MissingFit:
    """Return the best of a few trials. `init` is whole factors, or None for random starts.

    Where rows have far more cells than they need, the trials take a sample. Only a few sweeps over all are then left.
    If the fit `is_watched` sweep by sweep, the best comes back as it began, and will make the same sweeps again.
    It has no more lanes than the data can use, and serves zeros for the other components.
    """
    check_memory(sum(map(len, cells.used)), rank)
    cells = cells.nearby(_MOST_FETCHED)
    n_sweeps = int(_TRIAL_SHARE * options.n_iter_max)
    is_searched = init is None and n_sweeps > 0
    sample = cells.sample(_cells_per_row(cells, rank), rng) if isinstance(cells, PackedCells) else cells
    given = None if init is None else usable(sample, init, options.free_modes(len(init)))

    trials = _Attempts(sample, given, n_sweeps, options, rng)
    best = trials.wide_enough(rank) if is_searched else trials.trial(rank, given)
    if is_searched:
        n_starts = _n_starts(cells, sample)
        best = trials.rescued(trials.repeated(best, n_starts), n_starts)
    outset, fit = trials.with_best_levels(best, cells)
    del best

    if sample is not cells:
        converge(fit, sample, n_sweeps, fit.usual_tol)
    if is_watched:
        rehearsal = Rehearsal(sample, fit.n_sweeps)
        fit = begun(sample, options, outset)
        fit.rehearsal = rehearsal
    if sample is not cells:
        fit.usual_tol = _TRIAL_TOL
    fit.rank = rank
    return fit


def _cells_per_row(cells: Cells, rank: int) -> float:
    """Return how many of each row's cells the trials need."""
    sizes = list(map(len, cells.used))
    least = math.prod(map(math.sqrt, sizes))
    return max(_SAMPLE_PER_NUMBER * rank, _SAMPLE_OVER_LEAST * least / max(sizes))


def _n_starts(cells: Cells, sample: Cells) -> int:
    if not (isinstance(cells, PackedCells) and isinstance(sample, PackedCells)):
        return _LEAST_STARTS
    affordable = max(len(cells.values), _FEW_CELLS) // len(sample.values)
    return min(max(affordable, _LEAST_STARTS), _MOST_STARTS)


def _compared(best: Attempt, other: Attempt) -> tuple[Attempt, bool]:
    """Return the better of two trials, and whether they agree."""
    return min(best, other, key=Attempt.cost), abs(other.cost() - best.cost()) < _AGREEMENT


class _Attempts:
    """Fits of one `sample`, each of at most `n_sweeps`, from the `given` stacked rows or else from random ones."""

    def __init__(
        self,
        sample: Cells,
        given: np.ndarray | None,
        n_sweeps: int,
        options: Options,
        rng: np.random.Generator,
    ) -> None:
        self._sample = sample
        self._given = given
        self._n_sweeps = n_sweeps
        self._options = options
        self._rng = rng

    def trial(
        self, n_lanes: int, rows: np.ndarray | None, n_alive: int | None = None, shares_noise: bool = True
    ) -> Attempt:
        """Make a trial. See `Outset` for the arguments; by default all lanes are alive."""
        n_alive = n_lanes if n_alive is None else n_alive
        outset = Outset(int(self._rng.integers(2**62)), n_lanes, rows, n_alive, shares_noise)
        fit = begun(self._sample, self._options, outset)
        converge(fit, self._sample, self._n_sweeps, _TRIAL_TOL)
        return Attempt(outset, fit)

    def wide_enough(self, rank: int) -> Attempt:
        """Double the lanes, up to `rank`, while that lowers the cost or lets scouts find further components."""
        if rank <= _FEW_LANES or self._n_sweeps < _LONG_TRIAL:
            return self.trial(rank, None)
        half = -(-rank // 2)
        narrow = self.wide_enough(half)
        if narrow.outset.n_lanes < half:
            return narrow
        wide = self.trial(rank, None)
        if wide.cost() < narrow.cost():
            return wide
        wide = self.trial(rank, narrow.fit.rows())
        return wide if wide.fit.n_alive > half else narrow

    def repeated(self, best: Attempt, n_starts: int) -> Attempt:
        """Start anew until two trials agree, and return the best."""
        for number in range(1, n_starts):
            # The second start has one component, and leaves the rest to scouts. It wins where the rank is to spare.
            n_alive = 1 if number == 1 else best.fit.n_alive
            best, agree = _compared(best, self.trial(best.outset.n_lanes, None, n_alive))
            if agree:
                break
        return best

    def rescued(self, best: Attempt, n_starts: int) -> Attempt:
        """While the best trial leaves much unexplained, search more widely until two agree. Return the best."""
        for _ in range(1, n_starts):
            if best.explains_nearly_all(self._sample):
                break
            best, agree = _compared(best, self.searched(best.outset.n_lanes))
            if agree:
                break
        return best

    def searched(self, n_lanes: int) -> Attempt:
        """Return a trial from the largest components that a wider search finds.

        Under a shared level, a random component of either sign tends to settle on a few large cells, and all starts
        may agree on that. The search has own levels, which make all slices count alike, and spare lanes for scouts.
        """
        wide = max(n_lanes, LANES)
        has_room = fits_memory(sum(map(len, self._sample.used)), wide)
        found = self.trial(wide if has_room else n_lanes, None, 1, shares_noise=False).fit
        rows = found.rows()
        largest = np.argsort(-component_sizes(rows, found.spans), kind="stable")[:n_lanes]
        del found
        return self.trial(n_lanes, rows[:, largest])

    def with_best_levels(self, shared: Attempt, cells: Cells) -> Attempt:
        """Return a trial with own levels if those promise more for `cells`, and else the best with a shared one."""
        if not is_noise_uneven(shared.fit):
            return shared
        n_lanes = shared.outset.n_lanes
        own = self.trial(n_lanes, self._given, shared.fit.n_alive, shares_noise=False)
        if own.residual(self._sample) < shared.residual(self._sample):
            # It has only found a better optimum, which is open to both.
            shared = min(shared, self.trial(n_lanes, own.fit.rows()), key=Attempt.cost)
        return own if are_own_better(shared.fit, own.fit, cells, self._sample) else shared
