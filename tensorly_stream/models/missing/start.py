"""How a fit of fixed cells starts, and whether its rows get noise levels of their own.

Own levels weigh each cell by its precision. That is best when the residual is noise, and it is what lets quantities
stay in their units. But when the rank is too low for the data, the residual is misfit, and a slice that fits badly is
written off as noisy. So the fit is tried both ways, and the one that promises the lower error on new cells goes on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.models.cells import Cells, PackedCells, largest_first, spans
from tensorly_stream.models.missing.fit import MissingFit, Rehearsal
from tensorly_stream.models.missing.posterior import CERTAIN, ROUNDING_NOISE, Posterior
from tensorly_stream.models.missing.sums import n_pairs, pair_weights
from tensorly_stream.models.progress import converge
from tensorly_stream.models.residuals import moments, nonzero_counts, squares
from tensorly_stream.models.squared.options import Options

#: The share of the squared residual that a start takes for noise.
START_NOISE = 0.1
# Each trial has this share of `n_iter_max`, and ends when a sweep gains less than this.
_TRIAL_SHARE = 0.4
_TRIAL_TOL = 1e-3
# Trials take only about this many of a row's cells for each of its numbers.
_SAMPLE_PER_NUMBER = 50
# Up to this many cells come from a cluster for the trials, which then are those of a local fit.
_MOST_FETCHED = 2**20
# Starts are repeated until two agree within this loss, while together they take no more cells than a trial on all
# would, or than `_FEW_CELLS`.
_AGREEMENT = 0.01
_LEAST_STARTS = 2
_MOST_STARTS = 5
_FEW_CELLS = 100_000
# Own levels are not tried if the logs of the rows' noise variances have a variance below this, over all modes.
_EVEN_NOISE = 0.05
# They must promise at most this share of the shared level's squared error.
_OWN_MARGIN = 0.98
# Own levels are kept, too, if they make the typical cell's noise this many times smaller. The slices then have
# units of their own, and the error over all cells is only that of the largest unit.
_OWN_UNITS = 4.0
# Own levels that make the residual this many times larger have written slices off, and what they take for noise is
# none. With units, a shared level spends all components on the largest, so a wider gap is to be expected.
_WRITTEN_OFF = 1.6
_WRITTEN_OFF_IN_UNITS = 10.0


class Outset(NamedTuple):
    """How a trial begins."""

    seed: int
    #: The stacked rows to start from, or None for a random start with `n_alive` components.
    rows: np.ndarray | None
    n_alive: int
    shares_noise: bool


class Attempt(NamedTuple):
    """A trial that has been made."""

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
    """
    cells = cells.nearby(_MOST_FETCHED)
    sample = cells.sample(_SAMPLE_PER_NUMBER * rank, rng) if isinstance(cells, PackedCells) else cells
    n_sweeps = int(_TRIAL_SHARE * options.n_iter_max)
    given = None if init is None else _usable(sample, init, options.free_modes(len(init)))

    def trial(n_alive: int, shares_noise: bool, rows: np.ndarray | None = given) -> Attempt:
        outset = Outset(int(rng.integers(2**62)), rows, n_alive, shares_noise)
        fit = _begun(sample, rank, options, outset)
        converge(fit, sample, n_sweeps, _TRIAL_TOL)
        return Attempt(outset, fit)

    best = trial(rank, shares_noise=True)
    n_starts = _n_starts(cells, sample) if init is None and n_sweeps and rank > 1 else 1
    for number in range(1, n_starts):
        # The second start has one component, and leaves the rest to scouts. It wins where the rank is to spare.
        other = trial(1 if number == 1 else best.fit.n_alive, shares_noise=True)
        is_same = abs(other.cost() - best.cost()) < _AGREEMENT
        best = min(best, other, key=Attempt.cost)
        del other
        if is_same:
            break
    if best.fit.posterior.priors.noise_spreads.sum() > _EVEN_NOISE:
        own = trial(best.fit.n_alive, shares_noise=False)
        if own.residual(sample) < best.residual(
            sample
        ):  # It has only found a better optimum, which is open to both.
            best = min(best, trial(rank, shares_noise=True, rows=own.fit.rows()), key=Attempt.cost)
        best = _better(best, own, cells, sample)
    fit = best.fit
    if sample is not cells:
        converge(fit, sample, n_sweeps, fit.usual_tol)
    if is_watched:
        fit = _begun(sample, rank, options, best.outset)
        fit.rehearsal = Rehearsal(sample, best.fit.n_sweeps)
    if sample is not cells:
        fit.usual_tol = _TRIAL_TOL
    return fit


def _n_starts(cells: Cells, sample: Cells) -> int:
    if not (isinstance(cells, PackedCells) and isinstance(sample, PackedCells)):
        return 1
    affordable = max(len(cells.values), _FEW_CELLS) // len(sample.values)
    return min(max(affordable, _LEAST_STARTS), _MOST_STARTS)


def _better(shared: Attempt, own: Attempt, cells: Cells, sample: Cells) -> Attempt:
    """Choose between a shared level and own levels, both fitted to a `sample` of the cells."""
    shared_error = shared.residual(cells)
    own_error = own.residual(cells)
    counts = nonzero_counts(sample)  # Exact zeros look free of noise in any unit.
    has_units = shared.fit.log_noise(counts) - own.fit.log_noise(counts) > math.log(_OWN_UNITS)
    if own_error > (_WRITTEN_OFF_IN_UNITS if has_units else _WRITTEN_OFF) ** 2 * shared_error:
        return shared
    if has_units:
        return own
    levels = own.fit.posterior.levels.copy()
    shared_error += _optimism(shared.fit, sample, levels)
    own_error += _optimism(own.fit, sample, levels)
    return own if own_error < _OWN_MARGIN * shared_error else shared


def _begun(cells: Cells, rank: int, options: Options, outset: Outset) -> MissingFit:
    """Return a fit before its first sweep."""
    rng = np.random.default_rng(outset.seed)
    order = len(cells.used)
    n_rows = sum(map(len, cells.used))
    posterior = Posterior(n_rows, order, rank, rank, options.non_negative is True, Random(rng))
    priors = posterior.priors
    priors.shares_noise = outset.shares_noise
    posterior.holds[list(options.fixed_modes)] = CERTAIN
    fit = MissingFit(cells.used, posterior)
    fit.holds_levels = not outset.shares_noise
    fit.scout()
    fit.modes.sort(key=options.fixed_modes.__contains__)
    first = fit.spans[fit.modes[0]]
    means = posterior.means[:, :rank]
    is_random = outset.rows is None
    if not is_random:
        means[:] = outset.rows
    units = np.ones(n_rows) if outset.shares_noise else _units(cells, means)
    if is_random:
        # The first component is the mean. The others are positive, so that they share in what is smooth in the data.
        means[:, 0] = units
        mean = moments(cells, np.zeros((n_rows, 1)), units).mean
        means[first, 0] *= max(mean, 0.0) if posterior.non_negative else mean
    residuals = moments(cells, means, units)
    size = moments(cells, np.zeros((n_rows, 1)), units).mean_square
    variance = max(residuals.mean_square, ROUNDING_NOISE * size, VANISHED)
    if is_random:
        means[:, 1:] = units[:, None] * np.abs(1 + rng.standard_normal((n_rows, rank - 1)))
        means[first, 1:] = units[first, None] * math.sqrt(variance)
        means[:, outset.n_alive :] = 0.0
        means[first, 0] += units[first] * math.sqrt(variance)
    else:
        posterior.lead = int(
            np.prod([np.square(means[span]).mean(axis=0) for span in fit.spans], axis=0).argmax()
        )
    posterior.levels[:] = units**-2.0
    posterior.levels[first] /= START_NOISE * variance
    posterior.n_cells = residuals.counts[first].sum()
    for mode, span in enumerate(fit.spans):
        _assume(posterior, mode, np.arange(span.start, span.stop, dtype=np.uint32))
    if is_random:
        priors.centres[fit.modes[0], 1:] = 0.0
    return fit


def _usable(cells: Cells, init: Sequence[np.ndarray], free_modes: list[int]) -> np.ndarray:
    """Return the stacked rows of a given start. One that explains nothing gets the size of the values."""
    parts = [factor[used] for factor, used in zip(init, cells.used, strict=True)]
    if len(free_modes) < len(
        parts
    ):  # With fixed modes no component can be found anew, so none may start dead.
        for mode in free_modes:
            parts[mode][:, ~parts[mode].any(axis=0)] = np.abs(parts[mode]).mean() or 1.0
    sums = squares(cells, np.concatenate(parts))
    if sums.residuals > sums.values / 2:
        size = np.prod([np.square(part).mean(axis=0) for part in parts], axis=0).sum()
        parts[free_modes[0]] *= math.sqrt(sums.values / sums.n_cells / max(size, VANISHED))
    return np.concatenate(parts)


def _units(cells: Cells, rows: np.ndarray) -> np.ndarray:
    """Return a unit for each row, such that their products are about as large as a model's residuals."""
    units = np.ones(len(rows))
    places = spans(cells.used)
    for mode in largest_first(cells.used)[::-1]:
        residuals = moments(cells, rows, units)
        own = residuals.squares[places[mode]]
        counts = residuals.counts[places[mode]]
        if own.any():
            typical = np.exp(np.log((own / counts)[own > 0]).mean())
            units[places[mode]] = np.sqrt((own + typical) / (counts + 1))
    return units


def _optimism(fit: MissingFit, cells: Cells, noise_levels: np.ndarray) -> float:
    """Return how much more squared error new cells would have: twice their leverages times their noise.

    This is Mallows' Cp. A cell's leverage is ``t * w * h @ C @ h``, summed over its rows, and its noise variance
    follows from `noise_levels`.
    """
    posterior = fit.posterior
    before = {name: getattr(posterior, name).copy() for name in ("means", "levels", "sent")}
    posterior.levels /= noise_levels
    pairs = slice(n_pairs(posterior.n_lanes))
    grams = fit.sums(cells)[:, pairs]
    weights = pair_weights(posterior.n_lanes)
    optimism = np.einsum("i,ip,ip,p->", posterior.levels, grams, posterior.covariances[:, pairs], weights)
    for name, array in before.items():
        getattr(posterior, name)[:] = array
    return 2 * optimism


@entry
def _assume(posterior: Posterior, mode: int, rows: np.ndarray) -> None:
    posterior.assume(mode, rows)
