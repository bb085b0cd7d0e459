"""The compiled solve of ``absent="missing"``: variational Bayes for a row, and what its mode learns from its rows.

A row has a Gaussian prior, whose mean and covariance its mode learns. A cell's noise precision is the product of
its rows' *levels*, which have a gamma prior that the mode learns too. Components that the data does not support die
out. A lane without a live component is a *scout*: it is no part of the model, runs a power iteration on the
residual, and comes alive once it explains more than chance would.

One mode's turn is `begin`, `solve` for each row, `learn`, `judge`, and `send` for each row.
"""

import math

import numpy as np

from tensorly_stream._compiled.jit import kernel
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, padded, splat, store, total
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.row_solver import NEW, OLD, RHS, SPARE, RowSolver
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.losses.normal_equations import add_tile

#: The columns of `Posterior.noise`: a row's level, its expected squared residual, and its number of cells.
LEVEL, ERROR, COUNT = range(3)
# The lines of `Tally.totals`. The first two hold a number for each lane, and the last the sums below.
_WORTH, _SIZE, _NOISE = range(3)
_CELLS, _WEIGHT, _LOG, _SQUARE = range(4)

# The noise variance is at least this share of the values' squares, or rounding would decide it. A few cells that are
# fitted exactly prove little, so it is also at least the second over the square of their number.
_LEAST_NOISE, _UNPROVEN_NOISE = 1e-10, 0.1
# A mode's covariance counts this many further rows, which vary as much as the rows are large.
_PRIOR_ROWS = 0.003
# The variance of a log level below which its estimate gains no further weight, and the least that rows differ by.
_LEVEL_VARIANCE, _LEAST_LEVEL_VARIANCE = 0.1, 1e-3
# A scout's row is held back as if by this share of an average row's cells.
_SCOUT_RIDGE = 0.25
# Sweeps after which a scout starts again.
_SCOUT_LIFE = 12
# A scout must explain more than chance would and, if no place is free, this many times the weakest component.
_OVER_WEAKEST = 2.0
_DESCENT_PASSES = 10


class Tally(State):
    """One thread's room to solve rows in, and its sums over those rows."""

    #: The lower triangle of the sum of the rows' second moments, each row followed by a 1.
    moments: Matrix
    totals: Matrix
    solver: RowSolver
    gram: Matrix
    roots: Matrix
    covariance: Matrix

    def __init__(self, n_lanes: int) -> None:
        width = padded(n_lanes + 1)
        self.moments, self.gram, self.covariance = (aligned_zeros((width, width)) for _ in range(3))
        self.totals, self.roots = aligned_zeros((3, width)), aligned_zeros((width, width))
        self.solver = RowSolver(n_lanes, width)

    @compiled
    def invert(self) -> None:
        """Factorize the solver's system, and write the lower tiles of its inverse to `covariance`."""
        solver, width = self.solver, len(self.gram)
        solver.factorize()
        for line in range(width):
            root = math.sqrt(solver.inverse_pivots[0, line]) if line < solver.rank else 0.0
            for column in range(0, line + 1, LANES):
                store(self.roots, line, column, load(solver.lower, line, column, LANES) * root)
                store(self.covariance, line, column, splat(0.0, LANES))
        for top in range(0, width, LANES):
            for column in range(0, top + 1, LANES):
                add_tile(
                    self.covariance, np.uint64(top), column, self.roots, np.uint64(top), np.uint64(width)
                )


class Posterior(State):
    """All modes' rows, stacked, with each mode's priors. At most `rank` of the `n_lanes` lanes are alive."""

    rank: int
    n_lanes: int
    non_negative: int
    #: The share of its last step by which a row that is sent runs ahead.
    momentum: float
    #: Whether the live components stay as they are, so that only the noise and the priors are learnt.
    is_frozen: int
    means: Matrix
    variances: Matrix
    noise: Matrix
    #: See `normal_equations`.
    sent: Matrix
    alive: Matrix
    #: The turns that each scout has had.
    ages: Ints
    #: The modes' covariances, one below the other, and their means.
    covariances: Matrix
    centres: Matrix
    #: For each mode, the cells and the squared residual that its prior adds to a row's.
    noise_priors: Matrix
    #: For each mode, its number of rows, and their mean number of cells.
    sizes: Matrix
    #: The number of cells in all, and whether a scout has just earned a free place.
    n_cells: float
    is_searching: int
    random: Random

    #: For the mode whose turn it is: its precision, then that times its mean, then its lower triangle doubled.
    prior: Matrix
    scout_scales: Floats

    def __init__(
        self, n_rows: int, order: int, rank: int, n_lanes: int, non_negative: bool, random: Random
    ) -> None:
        width = padded(n_lanes + 1)
        self.rank, self.n_lanes, self.non_negative, self.random = rank, n_lanes, non_negative, random
        self.means, self.variances = aligned_zeros((n_rows, width)), aligned_zeros((n_rows, width))
        self.noise, self.sent = np.ones((n_rows, 3)), aligned_zeros((n_rows, 2 * width))
        self.alive, self.ages = aligned_zeros((1, width)), np.zeros(width, np.int64)
        self.covariances, self.centres = aligned_zeros((order * width, width)), aligned_zeros((order, width))
        self.noise_priors, self.sizes = np.ones((order, 2)), np.ones((order, 2))
        self.prior, self.scout_scales = aligned_zeros((2 * width + 1, width)), np.ones(width)

    @compiled
    def assume(self, mode: int, rows: np.ndarray) -> None:
        """Give a mode's rows as they are a prior that is as wide as they are large. Call it for each mode in turn."""
        width = len(self.ages)
        for i in range(width):
            mean = square = 0.0
            for row in rows:
                mean, square = (
                    mean + self.means[row, i] / len(rows),
                    square + self.means[row, i] ** 2 / len(rows),
                )
                self.variances[row, i] = self.sent[row, i] = 0.0
            self.alive[0, i] = square > VANISHED and (mode == 0 or self.alive[0, i] > 0.0)
            self.centres[mode, i] = mean
            for j in range(width):
                self.covariances[mode * width + i, j] = square * (i == j)
        for row in rows:
            self.publish(row, 0.0)

    @compiled
    def reset(self, mode: int, row: int) -> None:
        """Make a row as its mode's prior says."""
        width = len(self.ages)
        for i in range(width):
            self.means[row, i], self.sent[row, i] = self.centres[mode, i] * self.alive[0, i], 0.0
            self.variances[row, i] = self.covariances[mode * width + i, i] * self.alive[0, i]
        self.noise[row, ERROR] = self.noise[row, COUNT] = 0.0
        self.set_level(mode, row)
        self.publish(row, 0.0)

    @compiled
    def rescale(self, mode: int, rows: np.ndarray, scales: np.ndarray, unit: float) -> None:
        """Multiply the lanes of a mode's rows by `scales`, and their levels by `unit`. The priors follow."""
        width = len(self.ages)
        self.noise_priors[mode, 1] /= unit
        for i in range(width):
            self.centres[mode, i] *= scales[i]
            for j in range(width):
                self.covariances[mode * width + i, j] *= scales[i] * scales[j]
        for row in rows:
            self.noise[row, LEVEL] *= unit
            for i in range(width):
                self.means[row, i] *= scales[i]
                self.variances[row, i] *= scales[i] ** 2
            self.publish(row, 0.0)

    @compiled
    def begin(self, mode: int, tally: Tally) -> None:
        """Start a mode's turn, and clear `tally`."""
        width, prior, alive = len(self.ages), self.prior, self.alive
        for i in range(width):
            for j in range(width):
                tally.solver.system[i, j] = self.covariances[mode * width + i, j] * alive[0, i] * alive[0, j]
                tally.moments[i, j] = tally.totals[i % 3, j] = 0.0
        tally.invert()
        for i in range(width):
            prior[width, i] = 0.0
            for j in range(width):
                prior[i, j] = tally.covariance[max(i, j), min(i, j)]
                prior[width, i] += prior[i, j] * self.centres[mode, j]
                prior[width + 1 + i, j] = prior[i, j] * (int(j < i) + int(j <= i))

    @compiled
    def solve(self, mode: int, row: int, sums: np.ndarray, at: int, tally: Tally) -> None:
        """Solve for a row from ``sums[at]``, and add it to `tally`."""
        n, width, gram, solver = self.n_lanes, len(self.ages), tally.gram, tally.solver
        level, rows, squares = self.noise[row, LEVEL], solver.rows, (n + 1) * (n + 2) // 2
        first = 0
        for i in range(n + 1):
            for j in range(np.uint64(i + 1)):
                gram[np.uint64(i), j] = gram[j, np.uint64(i)] = sums[at, np.uint64(first) + j]
            first += i + 1
        for i in range(n):
            gram[i, i] = sums[at, squares + i]
        for column in range(0, width, LANES):
            alive = load(self.alive, 0, column, LANES)
            for i in range(n):
                data = load(gram, i, column, LANES) * alive * (level * self.alive[0, np.uint64(i)])
                store(solver.system, i, column, data + load(self.prior, i, column, LANES))
            target = load(gram, n, column, LANES) * alive * level + load(self.prior, width, column, LANES)
            store(rows, RHS, column, target)
        tally.invert()
        self._find_mean(row, solver)

        rows[NEW, n] = -1.0
        error = explained = splat(0.0, LANES)
        for column in range(0, width, LANES):
            slope = splat(0.0, LANES)
            for i in range(np.uint64(n + 1)):
                slope -= load(gram, i, column, LANES) * rows[NEW, i]
            store(rows, RHS, column, slope)
            error -= slope * load(rows, NEW, column, LANES)
            for i in range(column, n):
                explained += load(tally.covariance, i, column, LANES) * load(
                    self.prior, width + 1 + i, column, LANES
                )
        rows[NEW, n] = 1.0
        n_fitted = -total(explained)
        for i in range(np.uint64(n)):
            if self.alive[0, i]:
                n_fitted += 1.0
                self.variances[row, i] = 1.0 / max(solver.system[i, i], VANISHED)
                own = level * sums[at, i * (i + np.uint64(3)) // np.uint64(2)]
                worth = min(own, 1.0 / max(tally.covariance[i, i], VANISHED)) * rows[NEW, i] ** 2
            else:
                slope_i = max(rows[RHS, i], 0.0) if self.non_negative else rows[RHS, i]
                rows[NEW, i] = slope_i / (gram[i, i] + _SCOUT_RIDGE * self.sizes[mode, 1])
                self.variances[row, i], worth = 0.0, level * slope_i * rows[NEW, i]
                tally.totals[_SIZE, i] += level * rows[NEW, i] ** 2
            tally.totals[_WORTH, i] += worth
        for column in range(0, width, LANES):
            new = load(rows, NEW, column, LANES)
            for i in range(column, n + 1):
                moment = load(tally.covariance, i, column, LANES) + new * rows[NEW, np.uint64(i)]
                store(tally.moments, i, column, load(tally.moments, i, column, LANES) + moment)
            step = (new - load(self.means, row, column, LANES)) * load(self.alive, 0, column, LANES)
            store(self.sent, row, column, step)
            store(self.means, row, column, new)
        self.means[row, n] = 0.0
        least = max(_LEAST_NOISE, _UNPROVEN_NOISE / max(self.n_cells, 1.0) ** 2) * gram[n, n]
        self.noise[row, COUNT] = sums[at, squares + n]
        self.noise[row, ERROR] = max(total(error) + max(n_fitted, 0.0) / level, least)
        if gram[n, n] > 0.0:  # Zeros can be fitted exactly, and tell nothing of the noise elsewhere.
            _tally_noise(tally.totals, self.noise[row, ERROR], self.noise[row, COUNT])

    @compiled
    def _find_mean(self, row: int, solver: RowSolver) -> None:
        """Solve exactly or, if that is not allowed, descend from the row as it was."""
        rows, width = solver.rows, len(self.ages)
        if self.is_frozen:
            for i in range(width):
                rows[NEW, i] = self.means[row, i] * self.alive[0, i]
            return
        solver.substitute()
        if not self.non_negative or _least(rows, NEW) >= 0.0:
            return
        for i in range(width):
            rows[SPARE, i], rows[NEW, i] = rows[RHS, i], self.means[row, i] * self.alive[0, i]
        for _ in range(_DESCENT_PASSES):
            for i in range(width):
                rows[RHS, i], rows[OLD, i] = rows[SPARE, i], rows[NEW, i]
            solver.descend(0.0, np.inf)

    @compiled
    def learn(self, mode: int, tally: Tally) -> None:
        """Set a mode's priors from the tally of all its rows."""
        n, width, moments, totals = self.n_lanes, len(self.ages), tally.moments, tally.totals
        n_rows = moments[n, n]
        for i in range(n):
            self.centres[mode, i] = moments[n, i] / n_rows * self.alive[0, i]
            for j in range(i + 1):
                spread = moments[i, j] - n_rows * self.centres[mode, i] * self.centres[mode, j]
                spread += _PRIOR_ROWS * moments[i, i] / n_rows * (i == j)
                spread *= self.alive[0, i] * self.alive[0, j] / (n_rows + _PRIOR_ROWS)
                self.covariances[mode * width + i, j] = self.covariances[mode * width + j, i] = spread
        weight = totals[_NOISE, _WEIGHT]
        if weight > 0.0:
            # The moments of the log of a variance under an inverse gamma prior, nearly inverted.
            mean = totals[_NOISE, _LOG] / weight
            variance = max(totals[_NOISE, _SQUARE] / weight - mean**2, _LEAST_LEVEL_VARIANCE)
            n_cells = 1.0 / variance + math.sqrt(1.0 + 4.0 * variance) / variance
            self.noise_priors[mode, 0] = n_cells
            self.noise_priors[mode, 1] = n_cells * math.exp(mean - _log_bias(n_cells))

    @compiled
    def judge(self, mode: int, tally: Tally, may_change: int, may_die: int) -> None:
        """Let a scout come alive or a component die, if allowed, and tell `send` how to scale the scouts."""
        n, width, order, worths = self.n_lanes, len(self.ages), len(self.sizes), tally.totals[_WORTH]
        n_rows = self.sizes[mode, 0] = tally.moments[n, n]
        self.sizes[mode, 1] = max(tally.totals[_NOISE, _CELLS] / n_rows, 1.0)
        best, weakest, n_alive, chance = -1, -1, 0, 0.0
        for other in range(order):
            chance += math.sqrt(self.sizes[other, 0])
        for i in range(n):
            if self.alive[0, i]:
                n_alive += 1
                weakest = i if weakest < 0 or worths[i] < worths[weakest] else weakest
            elif self.ages[i] >= 2 * order and (best < 0 or worths[i] > worths[best]):
                best = i
        is_found = best >= 0 and worths[best] > (chance**2 if n_alive else 0.0)
        self.is_searching = is_found and n_alive < self.rank
        if may_change and is_found and n_alive <= self.rank:
            is_full = n_alive >= self.rank
            if not is_full or (may_die and worths[best] > _OVER_WEAKEST * worths[weakest]):
                if is_full:
                    self._retire(weakest)
                self.alive[0, best] = 1.0
                self.covariances[mode * width + best, best] = tally.moments[best, best] / n_rows
        elif may_change and may_die and n_alive > 1 and (n_alive > self.rank or worths[weakest] < 1.0):
            self._retire(weakest)
        for i in range(n):
            if not self.alive[0, i]:
                size = tally.totals[_SIZE, i]
                self.ages[i] = (self.ages[i] + 1) % (_SCOUT_LIFE * order) if size > VANISHED else 1
                self.scout_scales[i] = math.sqrt(n_rows / size) if self.ages[i] >= order else 0.0
                variance = tally.moments[i, i] / n_rows * self.scout_scales[i] ** 2
                self.covariances[mode * width + i, i] = variance

    @compiled
    def _retire(self, lane: int) -> None:
        width = len(self.ages)
        self.alive[0, lane], self.ages[lane] = 0.0, 0
        for mode in range(len(self.sizes)):
            self.centres[mode, lane] = 0.0
            for other in range(width):
                self.covariances[mode * width + lane, other] = self.covariances[
                    mode * width + other, lane
                ] = 0.0

    @compiled
    def set_level(self, mode: int, row: int) -> float:
        """Give a row the level that its residual calls for, and return that."""
        n_cells = self.noise_priors[mode, 0] + self.noise[row, COUNT]
        level = self.noise[row, LEVEL] = n_cells / (self.noise_priors[mode, 1] + self.noise[row, ERROR])
        return level

    @compiled
    def send(self, mode: int, row: int) -> None:
        """Give a row that has been solved its new level, and write what it sends."""
        level = self.set_level(mode, row)
        for i in range(self.n_lanes):
            if not self.alive[0, i]:
                if self.scout_scales[i]:
                    self.means[row, i] *= self.scout_scales[i]
                else:
                    draw = self.random.uniform()
                    self.means[row, i] = (2 * draw if self.non_negative else 3 * draw - 1) / math.sqrt(level)
                self.variances[row, i] = self.sent[row, i] = 0.0
        self.publish(row, self.momentum)

    @compiled
    def publish(self, row: int, momentum: float) -> None:
        """Write what a row sends, running ahead by a share of the step that `solve` has left there."""
        width, level = len(self.ages), self.noise[row, LEVEL]
        root = math.sqrt(level)
        for column in range(0, width, LANES):
            mean = (
                load(self.means, row, column, LANES) + load(self.sent, row, column, LANES) * momentum
            ) * root
            store(self.sent, row, column, mean)
            store(
                self.sent, row, width + column, mean * mean + load(self.variances, row, column, LANES) * level
            )
        self.sent[row, self.n_lanes], self.sent[row, width + self.n_lanes] = root, 1.0


@kernel
def _least(rows: np.ndarray, row: int) -> float:
    least = 0.0
    for column in range(rows.shape[1]):
        least = min(least, rows[row, column])
    return least


@kernel
def _log_bias(n_cells: float) -> float:
    """Return about ``log(n / 2) - digamma(n / 2)``: how far the log of a mean of `n` squares falls short."""
    half = n_cells / 2
    return 1.0 / half - math.log1p(0.5 / half) - 1.0 / (24 * (half + 0.5) ** 2)


@kernel
def _tally_noise(totals: np.ndarray, error: float, n_cells: float) -> None:
    n_cells = max(n_cells, 1.0)
    log, variance = math.log(error / n_cells) + _log_bias(n_cells), (2.0 + 3.0 / n_cells) / n_cells
    weight = 1.0 / (variance + _LEVEL_VARIANCE)
    totals[_NOISE, _CELLS] += n_cells
    totals[_NOISE, _WEIGHT] += weight
    totals[_NOISE, _LOG] += weight * log
    totals[_NOISE, _SQUARE] += weight * (log * log - variance)
