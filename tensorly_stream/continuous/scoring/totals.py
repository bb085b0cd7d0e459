"""Cells in groups, as ``by`` asks: a total is forecast as the sum of its cells, so the two always agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream.continuous.scoring import outlook, track
from tensorly_stream.continuous.scoring.constants import ROUNDING
from tensorly_stream.continuous.scoring.kernel import Predictor
from tensorly_stream.continuous.scoring.outlook import Outlook
from tensorly_stream.continuous.scoring.tables import ALL, FORGOTTEN


class Expectation(NamedTuple):
    """What to expect of each group in one period."""

    cells: Outlook
    #: The groups' own series; zeros for groups of several modes, which have none.
    own: Outlook
    stream: Outlook
    #: Rows, and their variance over their mean.
    n_rows: np.ndarray
    dispersion: np.ndarray
    #: The sum of the values.
    total: np.ndarray


def remembered(predictor: Predictor, modes: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the indices of the cells that the model remembers, or of the totals by some modes."""
    series = predictor.series
    ids = series.ids[: series.size, : series.n_modes]
    fits = [
        column < FORGOTTEN if modes is None or mode in modes else column == ALL
        for mode, column in enumerate(ids.T)
    ]
    positions = np.flatnonzero(np.logical_and.reduce(fits))
    return positions, ids.take(positions, 0)


def factorize(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a code for each row, and the distinct rows in the order of their codes."""
    codes = np.zeros(len(indices), np.int64)
    for column in indices.T:
        codes = pd.factorize(codes << 32 | column)[0]
    examples = np.zeros(codes.max(initial=-1) + 1, np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, indices.take(examples, 0)


def dispersion(excess: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.maximum(1.0 + excess * np.sqrt(1.0 + count), 0.0)


class Groups:
    """Cells that share their labels in some modes. `indices` has those labels for each group."""

    def __init__(
        self,
        predictor: Predictor,
        positions: np.ndarray,
        cells: np.ndarray,
        modes: Sequence[int],
        *,
        are_series: bool = False,
    ) -> None:
        self.predictor, self.positions = predictor, positions
        #: Whether each group is one of the given series, which may be totals themselves.
        self.are_cells = are_series or len(modes) == cells.shape[1]
        #: The kind of series whose tail they have.
        self.kind = 0 if len(modes) == cells.shape[1] or len(modes) > 1 else 1 + modes[0] if modes else -1
        if self.are_cells:
            self.indices = cells[:, modes]
        else:
            self.codes, self.indices = factorize(cells[:, modes])
            ids = np.full((len(self.indices), cells.shape[1]), ALL, np.uint32)
            ids[:, modes] = self.indices
            self.own = outlook.find(predictor, ids)

    def sum(self, numbers: np.ndarray) -> np.ndarray:
        """Add up a number for each cell."""
        return numbers if self.are_cells else np.bincount(self.codes, numbers, len(self.indices))

    def spread(self, numbers: np.ndarray) -> np.ndarray:
        """Give each cell its group's number."""
        return numbers if self.are_cells else numbers[self.codes]

    def variance(self, deviations: np.ndarray, correlation: float) -> np.ndarray:
        """Return the variance of each group's sum, where any two cells have this correlation."""
        apart, correlation = self.sum(deviations**2), min(max(correlation, 0.0), 1.0)
        return apart if self.are_cells else apart + correlation * (self.sum(deviations) ** 2 - apart)

    def expect(self, clock: outlook.Place, period: int) -> Expectation:
        """Return the forecast for a period."""
        cells = outlook.look(self.predictor, clock, self.positions, period)
        if self.are_cells:
            return self._add_up(cells, cells, cells)
        own, stream = (
            outlook.look(self.predictor, clock, at, period) for at in (self.own, np.zeros(1, np.int64))
        )
        return self._add_up(cells, own, stream)

    def without_recent(self, expected: Expectation) -> Expectation:
        """Return what would have been forecast long before."""
        return self._add_up(
            *(each.without_recent() for each in (expected.cells, expected.own, expected.stream))
        )

    def sum_variance(self, expected: Expectation) -> np.ndarray:
        """Return the variance of each group's sum, from that of its rows and that of their values."""
        cells, typical = expected.cells, ratio(expected.total, expected.n_rows, 0.0)
        variance = expected.n_rows * expected.dispersion * typical**2
        if self.predictor.has_values:
            noise = cells.n_rows * dispersion(cells.excess, cells.n_rows)
            variance += self.sum(noise * (cells.value - self.spread(typical)) ** 2)
            variance += self.variance(
                cells.spread * np.sqrt(cells.n_rows), self.predictor.amounts.correlation
            )
        return variance

    def _add_up(self, cells: Outlook, own: Outlook, stream: Outlook) -> Expectation:
        predictor, count, total = self.predictor, self.sum(cells.n_rows), self.sum(cells.n_rows * cells.value)
        if self.are_cells:
            return Expectation(cells, own, stream, count, dispersion(cells.excess, count), total)
        # Cells that the model has forgotten live on in their totals.
        lost = 1.0 - ratio(self.sum(cells.level), own.level, 1.0)
        lost = own.n_rows * np.where(lost > ROUNDING, lost, 0.0)
        count = count + lost
        total = total + lost * (predictor.amounts.every[track.LEVEL] if predictor.has_values else 1.0)
        dispersions = dispersion(own.excess, count)
        if (
            self.own < 0
        ).any():  # A group with no series varies as its cells do, and with the stream's total.
            common = ratio(
                np.maximum(dispersion(stream.excess, stream.n_rows) - 1.0, 0.0), stream.n_rows, 0.0
            )
            apart = self.sum(cells.n_rows * (dispersion(cells.excess, cells.n_rows) - common * cells.n_rows))
            dispersions = np.where(
                self.own < 0, np.maximum(ratio(apart, count, 1.0) + common * count, 0.0), dispersions
            )
        return Expectation(cells, own, stream, count, dispersions, total)


def ratio(above: np.ndarray, below: np.ndarray, otherwise: float) -> np.ndarray:
    """Divide where the divisor is above zero."""
    return np.divide(above, below, out=np.full(np.shape(above), otherwise), where=below > 0)
