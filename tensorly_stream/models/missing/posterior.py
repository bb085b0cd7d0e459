"""The rows of all modes, and how they are solved from their sums. The package's docstring has the equations.

One mode's turn is `begin`, `solve_block` for each block of rows, `learn`, and `set_level` and `send` for each row.
"""

import math

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import signed
from tensorly_stream._compiled.lanes import (
    LANES,
    aligned_zeros,
    load,
    maximum,
    minimum,
    padded,
    splat,
    store,
    total,
)
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._core.limits import MAX_FACTOR_BYTES
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.models.missing.block import RowBlock, get, put
from tensorly_stream.models.missing.priors import Priors, TurnTally
from tensorly_stream.models.missing.scouts import Roster
from tensorly_stream.models.missing.sums import (
    ERROR,
    LEAD_MEAN,
    LEAD_VARIANCE,
    LEVEL,
    N_CELLS,
    diagonal_at,
    line_start,
    n_pairs,
    row_length,
)

#: A mode's rows are solved for, or keep their means and get only a covariance, or are known exactly.
FREE, HELD, CERTAIN = range(3)
#: The fields that have an item for each row.
ROW_FIELDS = "means", "steps", "covariances", "levels", "errors", "counts", "sent"
#: A noise variance is at least this share of the squared values, since those have been rounded.
ROUNDING_NOISE = 1e-22
# It is at least this share of what the lead lane leaves, since sums have been rounded. A few cells that are fitted
# exactly prove little, so it is also at least the second share of that, over the square of their number.
_LEAST_NOISE = 1e-10
_UNPROVEN_NOISE = 0.1
# A product of pivots within this factor of 1 can take any further one.
_MOST_DETERMINANT = 1e25
# How far from 1 a mode's squares or its levels may wander.
_MOST_DRIFT = 1e12
# The triangles that a row has while two fits are compared.
_COPIES = 4


def _n_bytes(n_rows: int, rank: int) -> int:
    return _COPIES * 8 * n_rows * row_length(rank)


def fits_memory(n_rows: int, rank: int) -> bool:
    """Tell whether a model is within the limit."""
    return _n_bytes(n_rows, rank) <= MAX_FACTOR_BYTES


def check_memory(n_rows: int, rank: int) -> None:
    """Refuse a model that is too large."""
    if not fits_memory(n_rows, rank):
        raise ValueError(
            f"With missing cells, memory grows with the square of the rank: rank {rank} on {n_rows:,} slices "
            f"would take {_n_bytes(n_rows, rank) / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_FACTOR_BYTES // 2**30} GiB. Lower the rank."
        )


class Posterior(State):
    """All modes' rows, stacked, with each mode's priors."""

    n_lanes: int
    non_negative: int
    #: The lane that holds the values' offset: see `sums`.
    lead: int
    #: The number of cells in all.
    n_cells: float
    #: For each mode: `FREE`, `HELD` or `CERTAIN`.
    holds: Ints
    priors: Priors
    scouts: Roster
    random: Random

    #: For each row: its mean, the step that has led there, and the triangle of its covariance.
    means: Matrix
    steps: Matrix
    covariances: Matrix
    #: For each row: its level, and the expected squared residual and number of cells that this rests on.
    levels: Floats
    errors: Floats
    counts: Floats
    #: See `sums`.
    sent: Matrix
    scratch: Matrix

    def __init__(
        self, n_rows: int, order: int, rank: int, n_lanes: int, non_negative: bool, random: Random
    ) -> None:
        check_memory(n_rows, n_lanes)
        width = padded(n_lanes)
        self.n_lanes = n_lanes
        self.non_negative = non_negative
        self.holds = np.zeros(order, np.int64)
        self.priors = Priors(order, width)
        self.scouts = Roster(order, rank, n_lanes)
        self.random = random
        self.means = aligned_zeros((n_rows, width))
        self.steps = aligned_zeros((n_rows, width))
        # A triangle's lines are read as whole vectors, and the last may reach beyond it.
        self.covariances = aligned_zeros((n_rows, padded(n_pairs(n_lanes)) + LANES))
        self.levels = np.ones(n_rows)
        self.errors = np.zeros(n_rows)
        self.counts = np.zeros(n_rows)
        self.sent = aligned_zeros((n_rows, row_length(n_lanes)))
        self.scratch = aligned_zeros((2, width))

    def emptied(self, n_rows: int, n_lanes: int) -> "Posterior":
        """Return a posterior with the same components and priors, with rows of zeros, and perhaps more lanes."""
        rank = self.scouts.rank + n_lanes - self.n_lanes
        new = Posterior(n_rows, len(self.holds), rank, n_lanes, bool(self.non_negative), self.random)
        new.lead = self.lead
        new.n_cells = self.n_cells
        new.scouts.alive[:, : self.n_lanes] = self.scouts.alive[:, : self.n_lanes]
        new.priors.take_over(self.priors)
        return new

    @compiled
    def assume(self, mode: int, rows: np.ndarray) -> None:
        """Take a mode's rows as certain, under a prior as wide as they are large. Call it for each mode in turn."""
        alive = self.scouts.alive
        priors = self.priors
        width = alive.shape[1]
        for i in range(width):
            mean = square = 0.0
            for row in rows:
                mean += self.means[row, i] / len(rows)
                square += self.means[row, i] ** 2 / len(rows)
            alive[0, i] = square > VANISHED and (mode == 0 or alive[0, i] > 0.0)
            priors.centres[mode, i] = mean
            for j in range(width):
                priors.covariances[mode * width + i, j] = square * (i == j)
        for row in rows:
            for pair in range(self.covariances.shape[1]):
                self.covariances[row, pair] = 0.0
            self.publish(row, 0.0)

    @compiled
    def reset(self, mode: int, row: int) -> None:
        """Make a row as its mode's prior says."""
        alive = self.scouts.alive
        priors = self.priors
        pair = 0
        for i in range(self.n_lanes):
            self.means[row, i] = priors.centres[mode, i] * alive[0, i]
            self.steps[row, i] = 0.0
            for j in range(i + 1):
                covariance = priors.covariances[mode * alive.shape[1] + i, j]
                self.covariances[row, pair] = covariance * alive[0, i] * alive[0, j]
                pair += 1
        self.errors[row] = self.counts[row] = 0.0
        self.set_level(mode, row)
        self.publish(row, 0.0)

    @compiled
    def begin(self, mode: int, tally: TurnTally) -> None:
        """Start a mode's turn, and clear `tally`."""
        self.priors.begin(mode, self.scouts.alive, tally.solver)
        tally.clear()

    @compiled
    def solve_block(self, mode: int, sums: np.ndarray, past: np.ndarray, at: int, tally: TurnTally) -> None:
        """Solve for the rows in `tally.block` from ``sums[at:]``, add them to `tally`, and empty the block.

        Unless `past` is empty, ``past[at:]`` has sums of earlier cells, whose `ERROR` is that of the whole model.
        """
        block = tally.block
        alive = self.scouts.alive[0]
        centre = self.priors.centres[mode]
        block.fill(self.means, self.levels)
        block.begin(self.priors.precision)
        if len(past):
            block.read_sums(past, at)
            block.add_sums(centre, alive)
        block.read_sums(sums, at)
        block.add_sums(centre, alive)

        for i in range(self.n_lanes):
            put(block.means, i, get(block.means, i) * alive[i])
        if self.holds[mode] == FREE and self.non_negative:
            block.descend(centre, alive)
        block.invert()
        if self.holds[mode] == FREE:
            block.take_solution(centre, alive, self.non_negative)
        if self.holds[mode] == CERTAIN:
            for pair in range(len(block.covariances)):
                put(block.covariances, pair, splat(0.0, LANES))

        self._find_errors(block)
        self._count_noise(past, at, tally)
        self._count_lanes(mode, tally)
        self._write(block)
        block.n_rows = 0

    @compiled
    def find_errors_as_sent(self, sums: np.ndarray, at: int, block: RowBlock) -> None:
        """Set `block.errors` for its rows as they are, given their ``sums[at:]``."""
        block.fill(self.means, self.levels)
        block.read_sums(sums, at)
        block.read_covariances(self.covariances)
        self._find_errors(block)

    @compiled
    def _find_errors(self, block: RowBlock) -> None:
        """Set `block.errors` to the rows' expected squared residuals."""
        block.measure(self.lead)
        anchors = get(block.anchors, 0)
        at_anchors = get(block.sums, len(block.sums) + ERROR)
        lead_squares = get(block.sums, diagonal_at(self.lead))
        share = max(_LEAST_NOISE, _UNPROVEN_NOISE / max(self.n_cells, 1.0) ** 2)
        least = share * at_anchors + ROUNDING_NOISE * anchors * (anchors * lead_squares)
        put(block.errors, 0, maximum(least, at_anchors + get(block.errors, 0)))

    @compiled
    def _count_noise(self, past: np.ndarray, at: int, tally: TurnTally) -> None:
        """Write the solved rows' errors and counts, and add them to `tally`."""
        block = tally.block
        lead_target = block.line + self.lead
        for place in range(block.n_rows):
            error = block.errors[0, place]
            n_cells = block.sums[N_CELLS, place]
            has_values = block.sums[lead_target, place] != 0.0
            if len(past):
                error += past[at + place, ERROR]
                n_cells += past[at + place, N_CELLS]
                has_values |= past[at + place, lead_target] != 0.0
            self.errors[block.rows[place]] = error
            self.counts[block.rows[place]] = n_cells
            tally.n_rows += 1.0
            tally.n_cells += n_cells
            tally.error += error
            # Zeros can be fitted exactly, and tell nothing of the noise elsewhere.
            if has_values and error > 0.0:
                tally.add_noise(error, n_cells)

    @compiled
    def _count_lanes(self, mode: int, tally: TurnTally) -> None:
        """Take the scouts' steps, and add the solved rows to `tally`."""
        block = tally.block
        alive = self.scouts.alive[0]
        counted = get(block.counted, 0)
        levels = get(block.levels, 0) * counted
        shifts = block.work
        # One logarithm serves as many pivots as their product can hold.
        determinant = 1.0
        for i in range(np.uint64(self.n_lanes)):
            diagonal = diagonal_at(signed(i))
            squares = get(block.sums, diagonal)
            if alive[i]:
                mean = get(block.means, i)
                precision = levels * squares
                certainty = 1.0 / maximum(get(block.covariances, diagonal), VANISHED)
                tally.precisions[i] += total(precision)
                tally.worths[i] += total(minimum(precision, certainty) * (mean * mean))
                for place in range(np.uint64(block.n_rows)):
                    determinant *= max(block.inverse_pivots[i, place], VANISHED)
                    if not 1 / _MOST_DETERMINANT < determinant < _MOST_DETERMINANT:
                        tally.log_precision -= math.log(determinant)
                        determinant = 1.0
            else:
                slope = maximum(get(block.slopes, i), 0.0 if self.non_negative else -np.inf)
                mean = slope / (squares + self.scouts.ridges[mode])
                put(block.means, i, mean)
                tally.worths[i] += total(levels * slope * mean)
                tally.sizes[i] += total(levels * (mean * mean))
            shift = (mean - self.priors.centres[mode, i] * alive[i]) * counted
            put(shifts, i, shift)
            tally.shifts[i] += total(shift)
            for j in range(i + np.uint64(1)):
                keep_rolled()
                covariance = get(block.covariances, diagonal - signed(i - j))
                tally.scatter[i, j] += total(covariance * counted + shift * get(shifts, j))
        tally.log_precision -= math.log(determinant)

    @compiled
    def _write(self, block: RowBlock) -> None:
        """Write the solved rows, and the steps that have led to them."""
        block.write(block.covariances, self.covariances)
        block.write(block.means, self.steps)
        for row in block.rows[: block.n_rows]:
            for column in range(0, self.means.shape[1], LANES):
                mean = load(self.steps, row, column, LANES)
                step = mean - load(self.means, row, column, LANES)
                store(self.steps, row, column, step * load(self.scouts.alive, 0, column, LANES))
                store(self.means, row, column, mean)

    @compiled
    def learn(self, mode: int, tally: TurnTally, may_change: int) -> bool:
        """End the solving of a mode's rows: set its priors. If allowed, let a component come or go, and tell if so."""
        self.priors.learn_rows(mode, self.scouts.alive, self.lead, tally)
        self.priors.learn_noise(mode, tally)
        has_changed = bool(may_change) and self.scouts.judge(mode, tally, self.priors)
        self.scouts.go_on(mode, tally, self.priors)
        return has_changed

    @compiled
    def set_level(self, mode: int, row: int) -> None:
        """Give a row the level that its residual calls for."""
        self.levels[row] = self.priors.level(mode, self.errors[row], self.counts[row])

    @compiled
    def drop_scale_from_steps(self, first: int, last: int) -> None:
        """Take out of a mode's steps what only scales a component.

        The next mode undoes any scale, so momentum along it would drift without end. The means that are served would
        then differ from those that the others were solved for.
        """
        for column in range(0, self.means.shape[1], LANES):
            products = splat(0.0, LANES)
            squares = splat(VANISHED, LANES)
            for row in range(first, last):
                mean = load(self.means, row, column, LANES)
                products += mean * load(self.steps, row, column, LANES)
                squares += mean * mean
            growth = products / squares
            for row in range(first, last):
                along = growth * load(self.means, row, column, LANES)
                store(self.steps, row, column, load(self.steps, row, column, LANES) - along)

    @compiled
    def send(self, row: int, momentum: float) -> None:
        """Bring the scouts of a row that has its new level to scale, and `publish` it."""
        for i in range(self.n_lanes):
            if self.scouts.alive[0, i]:
                continue
            if self.scouts.scales[i]:
                self.means[row, i] *= self.scouts.scales[i]
            else:
                draw = self.random.uniform()
                start = 2 * draw if self.non_negative else 3 * draw - 1
                self.means[row, i] = start / math.sqrt(self.levels[row])
            self.steps[row, i] = 0.0
        self.publish(row, momentum)

    @compiled
    def publish(self, row: int, momentum: float) -> None:
        """Write what a row sends. Its mean runs ahead by the share `momentum` of its last step."""
        sent = self.sent
        ahead = self.scratch
        lead = self.lead
        width = ahead.shape[1]
        level = self.levels[row]
        for column in range(0, width, LANES):
            mean = load(self.means, row, column, LANES) + load(self.steps, row, column, LANES) * momentum
            store(ahead, 0, column, mean)
        first = 0
        for i in range(self.n_lanes):
            for column in range(0, i + 1, LANES):
                square = load(ahead, 0, column, LANES) * ahead[0, np.uint64(i)]
                moment = square + load(self.covariances, row, first + column, LANES)
                store(sent, row, first + column, moment * level)
            first += i + 1
        for column in range(0, width, LANES):
            store(sent, row, line_start(sent, width) + column, load(ahead, 0, column, LANES) * level)
        sent[row, LEVEL] = level
        sent[row, LEAD_MEAN] = ahead[0, lead]
        sent[row, LEAD_VARIANCE] = self.covariances[row, diagonal_at(lead)]

    @compiled
    def balance(self, mode: int, rows: np.ndarray, last_rows: np.ndarray) -> None:
        """Hand a mode's scale to the last mode, once it is far from 1. Only products matter, so it drifts."""
        priors = self.priors
        scales = self.scratch[1]
        width = len(scales)
        noise = priors.noise_errors[mode] / priors.noise_cells[mode]
        drift = max(noise, 1.0 / noise)
        for i in range(width):
            square = priors.centres[mode, i] ** 2 + priors.covariances[mode * width + i, i]
            if not (self.scouts.alive[0, i] and square > VANISHED):
                square = noise
            scales[i] = 1.0 / math.sqrt(square)
            drift = max(drift, square, 1.0 / square)
        if drift > _MOST_DRIFT:
            self._rescale(mode, rows, scales, noise)
            for i in range(width):
                scales[i] = 1.0 / scales[i]
            self._rescale(len(priors.centres) - 1, last_rows, scales, 1.0 / noise)

    @compiled
    def _rescale(self, mode: int, rows: np.ndarray, scales: np.ndarray, gain: float) -> None:
        """Multiply the lanes of a mode's rows by `scales`, and their levels by `gain`. The priors follow."""
        priors = self.priors
        width = len(scales)
        priors.noise_errors[mode] /= gain
        for i in range(width):
            priors.centres[mode, i] *= scales[i]
            for j in range(width):
                priors.covariances[mode * width + i, j] *= scales[i] * scales[j]
        for row in rows:
            self.levels[row] *= gain
            self.errors[row] /= gain
            pair = 0
            for i in range(self.n_lanes):
                self.means[row, i] *= scales[i]
                for j in range(i + 1):
                    self.covariances[row, pair] *= scales[i] * scales[j]
                    pair += 1
            self.publish(row, 0.0)
