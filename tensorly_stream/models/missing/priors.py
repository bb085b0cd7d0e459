"""What a mode learns from its rows: the Gaussian prior of a row, and the gamma prior of its level."""

import math

import numpy as np

from tensorly_stream._compiled.jit import kernel
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream._compiled.state import Floats, Matrix, State, compiled
from tensorly_stream._numerics.row_solver import RowSolver
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.models.missing.block import RowBlock

#: A noise prior that counts as this many cells gives all rows of its mode one level.
SHARED = 1e15
# A mode's covariance counts one further row, so that a few rows which agree do not make it collapse. That row's
# variance is this share of the rows' mean square. The lead lane may hold an offset, so there it is at most what a
# single cell leaves uncertain.
_FURTHER_VARIANCE = 0.003
# The variance of a log level below which its estimate gains no further weight, and the least that rows differ by.
_LEVEL_VARIANCE = 0.1
_LEAST_LEVEL_VARIANCE = 1e-3
#: The numbers of a `TurnTally`.
TOTALS = "n_rows", "n_cells", "error", "log_precision", "log_weight", "log_sum", "log_squares"


class TurnTally(State):
    """Sums over the rows that one thread has solved in a mode's turn, and its room to solve them in."""

    n_rows: float
    n_cells: float
    #: The rows' expected squared residuals.
    error: float
    #: Minus the logs of the determinants of their covariances.
    log_precision: float
    #: A weighted sum of the logs of the rows' noise variances, and of their squares.
    log_weight: float
    log_sum: float
    log_squares: float
    #: With `d` a row's mean less the centre: the sums of ``C + outer(d, d)``, and of `d`.
    scatter: Matrix
    shifts: Floats
    #: For each lane: the squared error that it explains in units of the noise, the precision that the cells give it,
    #: and its squares times the rows' levels.
    worths: Floats
    precisions: Floats
    sizes: Floats

    solver: RowSolver
    block: RowBlock

    def __init__(self, n_lanes: int) -> None:
        width = padded(n_lanes)
        self.scatter = np.zeros((width, width))
        self.shifts, self.worths, self.precisions, self.sizes = np.zeros((4, width))
        self.solver = RowSolver(n_lanes, width)
        self.block = RowBlock(n_lanes)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the sums that are arrays, by name."""
        return {name: getattr(self, name) for name in ("scatter", "shifts", "worths", "precisions", "sizes")}

    def add(self, other: "TurnTally") -> None:
        """Take in the rows of another thread."""
        for name in TOTALS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for own, more in zip(self.arrays().values(), other.arrays().values(), strict=True):
            own += more

    @compiled
    def clear(self) -> None:
        self.n_rows = self.n_cells = self.error = self.log_precision = 0.0
        self.log_weight = self.log_sum = self.log_squares = 0.0
        for i in range(len(self.shifts)):
            self.shifts[i] = self.worths[i] = self.precisions[i] = self.sizes[i] = 0.0
            for j in range(len(self.shifts)):
                self.scatter[i, j] = 0.0

    @compiled
    def add_noise(self, error: float, n_cells: float) -> None:
        """Count a row's noise variance, without the bias and the scatter that come from its having few cells."""
        log = math.log(error / n_cells) + _log_bias(max(n_cells, 1.0))
        variance = (2.0 + 3.0 / n_cells) / n_cells
        weight = 1.0 / (variance + _LEVEL_VARIANCE)
        self.log_weight += weight
        self.log_sum += weight * log
        self.log_squares += weight * (log * log - variance)


class Priors(State):
    """The priors of all modes."""

    #: A centre for each mode, and their covariances one below the other.
    centres: Matrix
    covariances: Matrix
    #: For each mode, the cells and the squared residual that its prior adds to a row's.
    noise_cells: Floats
    noise_errors: Floats
    #: For each mode, the variance of the logs of its rows' noise variances.
    noise_spreads: Floats
    #: Whether all rows of a mode are to have one level.
    shares_noise: int
    #: For the mode whose turn it is: the inverse of its covariance.
    precision: Matrix

    def __init__(self, order: int, width: int) -> None:
        self.centres = aligned_zeros((order, width))
        self.covariances = aligned_zeros((order * width, width))
        self.noise_cells, self.noise_errors = np.ones((2, order))
        self.noise_spreads = np.zeros(order)
        self.precision = aligned_zeros((width, width))

    def by_mode(self) -> np.ndarray:
        """Return a view of the covariances, with a matrix for each mode."""
        return self.covariances.reshape(-1, *self.precision.shape)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what has been learnt, by name."""
        return {
            name: getattr(self, name) for name in ("centres", "covariances", "noise_cells", "noise_errors")
        }

    def take_over(self, other: "Priors") -> None:
        """Copy what has been learnt from priors with as many lanes, or fewer."""
        width = len(other.precision)
        self.centres[:, :width] = other.centres
        self.by_mode()[:, :width, :width] = other.by_mode()
        self.noise_cells[:] = other.noise_cells
        self.noise_errors[:] = other.noise_errors
        self.shares_noise = other.shares_noise

    @compiled
    def begin(self, mode: int, alive: np.ndarray, solver: RowSolver) -> None:
        """Set `precision` for a mode's turn. It is zero outside the live lanes."""
        width = len(self.precision)
        for i in range(width):
            for j in range(width):
                solver.system[i, j] = self.covariances[mode * width + i, j] * alive[0, i] * alive[0, j]
        solver.invert(self.precision)

    @compiled
    def level(self, mode: int, error: float, n_cells: float) -> float:
        """Return the level of a row with this expected squared residual."""
        return (self.noise_cells[mode] + n_cells) / (self.noise_errors[mode] + error)

    @compiled
    def learn_rows(self, mode: int, alive: np.ndarray, lead: int, tally: TurnTally) -> None:
        """Set a mode's centre and covariance from the tally of all its rows."""
        width = len(self.precision)
        n_rows = tally.n_rows
        for i in range(width):
            centre = (self.centres[mode, i] + tally.shifts[i] / n_rows) * alive[0, i]
            self.centres[mode, i] = centre
            for j in range(i + 1):
                scatter = tally.scatter[i, j] - tally.shifts[i] * tally.shifts[j] / n_rows
                if i == j:
                    scatter = max(scatter, 0.0)
                    further = _FURTHER_VARIANCE * (centre**2 + scatter / n_rows)
                    of_one_cell = tally.n_cells / max(tally.precisions[i], VANISHED)
                    scatter += min(further, of_one_cell) if i == lead else further
                covariance = scatter / n_rows * alive[0, i] * alive[0, j]
                self.covariances[mode * width + i, j] = self.covariances[mode * width + j, i] = covariance

    @compiled
    def learn_noise(self, mode: int, tally: TurnTally) -> None:
        """Set a mode's noise prior, so that the logs of the rows' noise variances have the moments in the tally."""
        if not tally.log_weight > 0.0:
            return
        mean = tally.log_sum / tally.log_weight
        variance = max(tally.log_squares / tally.log_weight - mean**2, _LEAST_LEVEL_VARIANCE)
        self.noise_spreads[mode] = variance
        if self.shares_noise:
            self.noise_cells[mode] = SHARED
            self.noise_errors[mode] = SHARED * (tally.error / tally.n_cells)
        else:
            n_cells = (1.0 + math.sqrt(1.0 + 4.0 * variance)) / variance  # About the inverse of the trigamma.
            self.noise_cells[mode] = n_cells
            self.noise_errors[mode] = n_cells * math.exp(mean - _log_bias(n_cells))

    @compiled
    def clear(self, lane: int) -> None:
        """Forget a lane in every mode."""
        width = len(self.precision)
        for mode in range(len(self.centres)):
            self.centres[mode, lane] = 0.0
            for other in range(width):
                self.covariances[mode * width + lane, other] = 0.0
                self.covariances[mode * width + other, lane] = 0.0


@kernel
def _log_bias(n_cells: float) -> float:
    """Return about ``log(n / 2) - digamma(n / 2)``: how far the log of a mean of `n` squares falls short."""
    half = n_cells / 2
    return 1.0 / half - math.log1p(0.5 / half) - 1.0 / (24 * (half + 0.5) ** 2)
