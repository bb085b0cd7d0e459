"""The compiled steps of expectation-maximisation. The package's docstring has the equations."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Self

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import entry, inlined, kernel
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, splat, store, total
from tensorly_stream._compiled.state import Floats, Matrix, State, compiled
from tensorly_stream._compiled.variants import Kernel, entry_for
from tensorly_stream.models.algebra import reciprocal
from tensorly_stream.models.products import cell_product

#: The strength of a prior before it is learnt.
START_STRENGTH = 5.0
# Its least value, and its largest share of an average weight: components that have become alike would stay so.
_LEAST_STRENGTH = 0.1
_MOST_STRENGTH = 0.25
#: The least value that a cell with a count is taken to have.
LEAST_RATE = 1e-200
# Rows run ahead by at most this share of their last step, which leaves at least this share of a number.
_MOST_MOMENTUM = 0.9
_LEAST_KEPT = 0.3
# Rows are fetched this many cells early, if they have more numbers than stay in a core's own cache.
_CELLS_AHEAD = 8
_CACHED = 2**16


@inlined
def add_cell(
    sums: np.ndarray, rows: np.ndarray, ids: np.ndarray, cell: int, count: float, order: int, width: int
) -> float:
    """Share out a cell's count among the sums of its rows. Return the model's value there."""
    parts = cell_product(rows, ids, cell, order, 0, LANES)
    for column in range(LANES, width, LANES):
        parts += cell_product(rows, ids, cell, order, column, LANES)
    rate = max(total(parts), LEAST_RATE)
    ratio = count / rate
    for column in range(0, width, LANES):
        shares = cell_product(rows, ids, cell, order, column, LANES) * ratio
        for mode in range(order):
            store(sums, ids[cell, mode], column, load(sums, ids[cell, mode], column, LANES) + shares)
    return rate


@inlined
def row_total(matrix: np.ndarray, row: int) -> float:
    """Return the sum of a row."""
    parts = splat(0.0, LANES)
    for column in range(0, matrix.shape[1], LANES):
        parts += load(matrix, row, column, LANES)
    return total(parts)


class Scales(State):
    """What takes sums to rows: ``(sums + priors[mode] * their total) * columns[mode]``. Mode 0 carries the weights."""

    strengths: Floats
    priors: Floats
    columns: Matrix

    def __init__(self, order: int, width: int) -> None:
        self.strengths = np.zeros(order)
        self.priors = np.zeros(order)
        self.columns = aligned_zeros((order, width))

    @classmethod
    def of(cls, weights: np.ndarray, strengths: np.ndarray, fixed: Mapping[int, np.ndarray] = {}) -> Self:
        """Return the scales of components with these weights.

        `fixed` has the factors of the modes that are not solved for. The first other mode makes up for their scale.
        """
        self = cls(len(strengths), len(weights))
        _set_scales(self, weights[None], strengths)
        for mode, factor in fixed.items():
            free = min(set(range(len(strengths))) - set(fixed))
            self.columns[free, : factor.shape[1]] *= reciprocal(factor.sum(axis=0))
            if mode == 0:
                self.columns[free] *= weights
        return self

    def rows(self, mode: int, sums: np.ndarray) -> np.ndarray:
        """Return the rows that have these sums."""
        return (sums + self.priors[mode] * sums.sum(axis=1, keepdims=True)) * self.columns[mode]

    @compiled
    def set(self, weights: np.ndarray, strengths: np.ndarray) -> None:
        count = 0.0
        for weight in weights[0]:
            count += weight
        for mode, strength in enumerate(strengths):
            self.strengths[mode] = strength
            self.priors[mode] = strength / count if count > LEAST_RATE else 0.0
            for lane, weight in enumerate(weights[0]):
                is_alive = weight > LEAST_RATE
                self.columns[mode, lane] = (
                    (1.0 if mode else weight) / (weight + strength) if is_alive else 0.0
                )


@entry
def _set_scales(scales: Scales, weights: np.ndarray, strengths: np.ndarray) -> None:
    scales.set(weights, strengths)


@inlined
def momentum_at(n_steps: int) -> float:
    """Return the share of their last step by which rows run ahead, as Nesterov has it."""
    return min(_MOST_MOMENTUM, n_steps / (n_steps + 3))


@kernel
def solve_row(
    rows: np.ndarray,
    ahead: np.ndarray,
    sums: np.ndarray,
    row: int,
    scales: Scales,
    mode: int,
    momentum: float,
) -> None:
    """Set a row from its sums, and `ahead` a share of that step further."""
    extra = scales.priors[mode] * row_total(sums, row)
    for column in range(0, rows.shape[1], LANES):
        new = (load(sums, row, column, LANES) + extra) * load(scales.columns, mode, column, LANES)
        step = new - load(rows, row, column, LANES)
        store(rows, row, column, new)
        store(ahead, row, column, maximum(new + step * momentum, new * _LEAST_KEPT))


@kernel
def owed_to_prior(sums: np.ndarray, row: int, extra: float) -> float:
    """Return how many of a row's counts are expected to have come from a prior that adds `extra` to each sum.

    That is about ``extra * (digamma(sum + extra) - digamma(extra))``, summed.
    """
    owed = 0.0
    for column in range(sums.shape[1]):
        count = sums[row, column]
        if count > 0.0:
            ratio = count / (extra + 0.5)
            owed += count / (count + extra) + extra * (math.log(1.0 + ratio) if ratio > 1e-3 else ratio)
    return owed


@kernel
def next_strength(strength: float, owed: float, weights: np.ndarray) -> float:
    """Take three steps in one of Minka's fixed point for a Dirichlet prior, given what a mode's rows owe to it."""
    step = (owed / owed_to_prior(weights, 0, strength)) ** 3
    n_components = 0
    for column in range(weights.shape[1]):
        n_components += weights[0, column] > 0.0
    most = _MOST_STRENGTH * row_total(weights, 0) / n_components
    return max(min(strength * min(step, 2.0), most), _LEAST_STRENGTH)


def cell_sums(ids: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' sums, and the total of the counts times the logs of the model's values."""
    sums = aligned_zeros(rows.shape)
    rates = np.empty(len(counts))
    _add_cells(ids.shape[1], rows.shape[1])(sums, rates, rows, ids, counts)
    return sums, np.einsum("i,i", counts, np.log(rates, out=rates))[None]


@cache
def _add_cells(order: int, width: int) -> Kernel:
    @entry_for(order, width)
    def add_cells(
        sums: np.ndarray, rates: np.ndarray, rows: np.ndarray, ids: np.ndarray, counts: np.ndarray
    ) -> None:
        is_large = rows.size > _CACHED
        for cell in range(np.uint64(len(counts))):
            coming = min(cell + np.uint64(_CELLS_AHEAD), np.uint64(len(counts) - 1))
            for mode in range(order if is_large else 0):
                for column in range(0, width, LANES):
                    prefetch(rows, ids[coming, mode], column)
                    prefetch(sums, ids[coming, mode], column)
            rates[cell] = add_cell(sums, rows, ids, cell, counts[cell], order, width)

    return add_cells
