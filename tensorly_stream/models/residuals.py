"""A model's values at cells, and the sums of its residuals there. These are tasks for `Cells.total`."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.lanes import LANES, total
from tensorly_stream._compiled.variants import Kernel, entry_for
from tensorly_stream.models.algebra import pad
from tensorly_stream.models.cells import Cells
from tensorly_stream.models.products import cell_product


class Squares(NamedTuple):
    """Sums over cells."""

    residuals: float
    values: float
    n_cells: float


class ResidualMoments(NamedTuple):
    """Of residuals that are each divided by the product of their rows' units."""

    mean: float
    mean_square: float
    #: For each row, the sum of the squares in its cells, and their number.
    squares: np.ndarray
    counts: np.ndarray


def values_at(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the model's values at cells."""
    values = np.empty(len(ids))
    _values_kernel(ids.shape[1])(values, ids, pad(rows))
    return values


def squares(cells: Cells, rows: np.ndarray) -> Squares:
    """Return the sums of squares for a model's stacked rows."""
    return Squares(*cells.total(_squares_task, pad(rows))[1])


def relative_norm(cells: Cells, rows: np.ndarray) -> float:
    """Return the residual's norm over the values' norm."""
    sums = squares(cells, rows)
    return math.sqrt(sums.residuals / sums.values) if sums.values else math.nan


def moments(cells: Cells, rows: np.ndarray, units: np.ndarray) -> ResidualMoments:
    """Return the moments of a model's residuals, given a unit for each of its rows."""
    both = np.hstack([pad(rows), pad(1 / units[:, None])])
    by_row, (residual_sum, square_sum, n_cells) = cells.total(_moments_task, both)
    row_squares, row_counts = by_row.T
    return ResidualMoments(residual_sum / n_cells, square_sum / n_cells, row_squares, row_counts)


def nonzero_counts(cells: Cells) -> np.ndarray:
    """Return for each row the number of its cells that are not zero."""
    return cells.total(_nonzero_task, np.zeros((sum(map(len, cells.used)), 1)))[0][:, 0]


def _nonzero_task(ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(ids[values != 0].ravel(), minlength=len(rows))
    return counts[:, None].astype(float), np.zeros(1)


@inlined
def _value_at(ids: np.ndarray, cell: Any, rows: np.ndarray, order: int, width: int) -> float:
    parts = cell_product(rows, ids, cell, order, 0, LANES)
    for column in range(LANES, width, LANES):
        keep_rolled()
        parts += cell_product(rows, ids, cell, order, column, LANES)
    return total(parts)


@cache
def _values_kernel(order: int) -> Kernel:
    @entry_for(order)
    def values_at(out: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
        for cell in range(np.uint64(len(out))):
            out[cell] = _value_at(ids, cell, rows, order, rows.shape[1])

    return values_at


def _squares_task(ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sums = _squares_kernel(ids.shape[1])(ids, values, rows)
    return np.empty((len(rows), 0)), np.array([*sums, len(values)])


@cache
def _squares_kernel(order: int) -> Kernel:
    @entry_for(order)
    def sum_squares(ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
        of_residuals = 0.0
        of_values = 0.0
        for cell in range(np.uint64(len(values))):
            of_residuals += (values[cell] - _value_at(ids, cell, rows, order, rows.shape[1])) ** 2
            of_values += values[cell] ** 2
        return of_residuals, of_values

    return sum_squares


def _moments_task(ids: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    by_row = np.zeros((len(rows), 2))
    totals = np.array([0.0, 0.0, len(values)])
    _moments_kernel(ids.shape[1])(by_row, totals, ids, values, rows)
    return by_row, totals


@cache
def _moments_kernel(order: int) -> Kernel:
    @entry_for(order)
    def add_moments(
        by_row: np.ndarray, totals: np.ndarray, ids: np.ndarray, values: np.ndarray, rows: np.ndarray
    ) -> None:
        """The last vector of `rows` begins with the inverse of the row's unit."""
        inverse_unit = np.uint64(rows.shape[1] - LANES)
        residual_sum = 0.0
        square_sum = 0.0
        for cell in range(np.uint64(len(values))):
            residual = values[cell] - _value_at(ids, cell, rows, order, rows.shape[1] - LANES)
            for mode in range(order):
                residual *= rows[ids[cell, mode], inverse_unit]
            residual_sum += residual
            square_sum += residual**2
            for mode in range(order):
                by_row[ids[cell, mode], 0] += residual**2
                by_row[ids[cell, mode], 1] += 1.0
        totals[0] = residual_sum
        totals[1] = square_sum

    return add_moments
