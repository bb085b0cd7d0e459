"""Cells, grouped by their labels in some modes, and the moments of those groups."""

import numpy as np

from tensorly_stream.monitoring.outlook import (
    Moments,
    ratio,
)
from tensorly_stream.monitoring.pruning import factorize
from tensorly_stream.monitoring.series import CELL, FORGOTTEN, Series


class Grouping:
    """Some cells, grouped by their labels in some modes.

    Attributes
    ----------
    indices : ndarray of shape (n_groups, len(modes))
    series : ndarray
        The series that each group is, or -1 if there is none.
    kind : int
        The kind of those series, or else of a cell.
    """

    def __init__(self, table: Series, cells: np.ndarray, modes: list[int]) -> None:
        self.cells = cells
        self.codes, self.indices = factorize(table.indices[cells][:, modes])
        self.series = np.full(len(self.indices), -1)
        self.kind = CELL
        if len(modes) == table.n_modes:
            self.series[self.codes] = cells
        elif len(modes) <= 1:
            self.kind = 1 + modes[0] if modes else table.n_modes + 1
            self.series[self.codes] = table.totals[cells, modes[0] if modes else -1]
        self.series[(self.indices == FORGOTTEN).any(axis=1)] = -1

    def sum(self, by_cell: np.ndarray) -> np.ndarray:
        # Without any cell, `bincount` gives integers.
        return np.asarray(np.bincount(self.codes, by_cell, len(self.indices)), float)

    def total(self, found: Moments) -> Moments:
        """Return the moments of the groups' sums. A group that is no series shares in the stream's common swings."""
        means = found.mean[self.cells]
        variances = found.variance[self.cells]
        mean = self.sum(means)
        variance = found.variance[self.series]
        if (self.series < 0).any():
            pairs = np.abs(means).sum() ** 2 - np.square(means).sum()
            common = max(ratio(found.variance[0] - variances.sum(), pairs, 0.0).item(), 0.0)
            summed = self.sum(variances) + common * (self.sum(np.abs(means)) ** 2 - self.sum(means**2))
            variance = np.where(self.series < 0, summed, variance)
        return Moments(mean, variance)

    def average(self, found: Moments, correlation: float) -> Moments:
        """Return the moments of the means of the groups' cells, whose errors go together."""
        variances = found.variance[self.cells]
        n_cells = self.sum(np.ones(len(variances)))
        shared = min(max(correlation, 0.0), 1.0)
        variance = (1.0 - shared) * self.sum(variances) + shared * self.sum(np.sqrt(variances)) ** 2
        return Moments(self.sum(found.mean[self.cells]) / n_cells, variance / n_cells**2)
