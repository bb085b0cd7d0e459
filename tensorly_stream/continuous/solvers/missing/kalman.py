"""How an arrival moves the rows of its labels between sweeps, with ``absent="missing"``.

The model is linear in each row, with the product `h` of the cell's other rows as its slope. So a row with mean `m`
and covariance `C` takes a step of the extended Kalman filter::

    spread = noise variance + sum over the cell's rows of h @ C @ h
    m += C @ h * residual / spread
    C -= outer(C @ h, C @ h) / spread

The period's row does not move. It counts as uncertain as one without cells, since its own are always shifting.
"""

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, padded, splat, store, total
from tensorly_stream._compiled.state import Matrix, State, compiled
from tensorly_stream.models.missing.posterior import Posterior
from tensorly_stream.models.missing.sums import unpack


class Kalman(State):
    """The room that a step works in."""

    #: For each mode: ``h``, and ``C @ h``.
    slopes: Matrix
    gains: Matrix
    covariance: Matrix

    def __init__(self, order: int, n_lanes: int) -> None:
        width = padded(n_lanes)
        self.slopes, self.gains = aligned_zeros((2, order, width))
        self.covariance = aligned_zeros((width, width))

    @compiled
    def step(self, posterior: Posterior, ids: np.ndarray, value: float, n_rows: float) -> None:
        """Move the rows `ids`, the last of which is a period's, towards the mean `value` of a cell's `n_rows` rows."""
        time = len(ids) - 1
        spread = n_rows
        for mode in range(time + 1):
            spread /= posterior.levels[ids[mode]]
        for mode in range(time + 1):
            spread += self._set_gain(posterior, ids, mode)
        residual = value
        for lane in range(posterior.n_lanes):
            residual -= self.slopes[time, lane] * posterior.means[ids[time], lane]
        for mode in range(time):
            self._move(posterior, ids[mode], mode, residual / spread, 1.0 / spread)

    @compiled
    def _set_gain(self, posterior: Posterior, ids: np.ndarray, mode: int) -> float:
        """Set a mode's slope and gain, and return ``h @ C @ h``."""
        width = len(self.covariance)
        for column in range(0, width, LANES):
            slope = load(posterior.scouts.alive, 0, column, LANES)
            for other in range(len(ids)):
                if other != mode:
                    slope *= load(posterior.means, ids[other], column, LANES)
            store(self.slopes, mode, column, slope)
        covariance = posterior.priors.covariances
        top = mode * width
        if mode < len(ids) - 1:
            covariance = self.covariance
            top = 0
            unpack(covariance, posterior.covariances, ids[mode], posterior.n_lanes)
        variance = splat(0.0, LANES)
        for column in range(0, width, LANES):
            gain = splat(0.0, LANES)
            for lane in range(posterior.n_lanes):
                gain += load(covariance, top + lane, column, LANES) * self.slopes[mode, lane]
            gain *= load(posterior.scouts.alive, 0, column, LANES)
            store(self.gains, mode, column, gain)
            variance += gain * load(self.slopes, mode, column, LANES)
        return abs(total(variance))

    @compiled
    def _move(self, posterior: Posterior, row: int, mode: int, pull: float, precision: float) -> None:
        for column in range(0, len(self.covariance), LANES):
            mean = load(posterior.means, row, column, LANES) + load(self.gains, mode, column, LANES) * pull
            store(posterior.means, row, column, maximum(mean, 0.0) if posterior.non_negative else mean)
        gains = self.gains[mode]
        pairs = posterior.covariances[row]
        pair = np.uint64(0)
        for i in range(np.uint64(posterior.n_lanes)):
            share = gains[i] * precision
            for j in range(i + np.uint64(1)):
                pairs[pair] -= gains[j] * share
                pair += np.uint64(1)
        posterior.publish(row, 0.0)
