"""Rows of the default model for slices with gaps. Each slice has its own observed cells, and so its own system::

    row @ H = sum(x[c] * k[c])      H = sum(outer(k[c], k[c]))      over the observed cells c of the slice

Here ``k[c]`` is the product of the cell's rows in the other modes. Both sums are MTTKRPs: the first of the values, and
the second of the mask, with factors that have a column for each pair of components.
"""

import threading
from collections.abc import Iterator

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream._inputs.gaps import Observed
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream._numerics.products import add_product
from tensorly_stream._numerics.row_solver import RowSolver
from tensorly_stream._numerics.systems import invert, row_solver
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.window.model import WindowModel
from tensorly_stream.models.algebra import pad, reciprocal
from tensorly_stream.models.missing.sums import n_pairs, unpack
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.loop import Tensor
from tensorly_stream.models.squared.solves import EXACT, solve
from tensorly_stream.models.squared.sparse import SparseTensor

# The most numbers in the systems of the slices that are solved together.
_MOST_NUMBERS = 2**22


def rows_despite_gaps(model: GrowingModel | WindowModel, data: Entries | Observed, mode: int) -> np.ndarray:
    """Return the rows (slices x rank) of the unit-norm factor of `mode` that fit the observed cells best."""
    rank = model.settings.rank
    weights = model.scales[:rank] * (model.scales[:rank] > VANISHED)
    lines, columns = np.tril_indices(rank)
    out = np.zeros((data.shape[mode], rank))

    def factors(tensor: Tensor) -> list[np.ndarray]:
        return [
            np.zeros((len(used), rank))
            if other == mode
            else model.rows(other, used)[:, :rank] * (weights > 0)
            for other, used in enumerate(tensor.used)
        ]

    for first, values, mask in _blocks(data, mode, max(_MOST_NUMBERS // n_pairs(rank), 1)):
        targets = np.zeros((len(mask.used[mode]), padded(rank)))
        targets[mask.used[mode].searchsorted(values.used[mode])] = _mttkrp(values, factors(values), mode)
        triangles = _mttkrp(mask, [rows[:, lines] * rows[:, columns] for rows in factors(mask)], mode)
        rows = _solved(targets, triangles, rank, model.settings.options.is_non_negative(mode))
        out[first + mask.used[mode]] = rows[:, :rank]
    return out * reciprocal(weights)


def _blocks(data: Entries | Observed, mode: int, length: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield runs of `length` slices: the index that theirs count from, their values and their mask."""
    if isinstance(data, Observed):
        for first in range(0, data.shape[mode], length):
            part = (*[slice(None)] * mode, slice(first, first + length))
            # Given a squared norm, which nothing here reads, a tensor is not searched for empty slices.
            yield first, DenseTensor(data.values[part], 1.0), DenseTensor(data.is_seen[part], 1.0)
        return
    parts = [data]
    if data.shape[mode] > length:
        order = np.argsort(data.indices[mode], kind="stable")
        starts = data.indices[mode][order].searchsorted(range(length, data.shape[mode], length))
        parts = list(map(data.take, np.split(order, starts)))
    for indices, values, shape in parts:
        if len(values):
            yield 0, SparseTensor(indices, values, shape), SparseTensor(indices, np.ones(len(values)), shape)


def _mttkrp(tensor: Tensor, factors: list[np.ndarray], mode: int) -> np.ndarray:
    out = aligned_zeros((len(factors[mode]), padded(factors[mode].shape[1])))
    if tensor.squared_norm:
        tensor.add_mttkrp(
            out, [out if other == mode else pad(rows) for other, rows in enumerate(factors)], mode
        )
    return out


def _solved(targets: np.ndarray, triangles: np.ndarray, rank: int, non_negative: bool) -> np.ndarray:
    """Return each slice's row, given its right-hand side and the lower triangle of its system."""
    width = targets.shape[1]
    rows = aligned_zeros(targets.shape)
    is_open = np.zeros(len(rows), bool)
    system = np.zeros((width, width))
    solver = row_solver(width, threading.get_ident())
    _solve_regular(rows, is_open, targets, triangles, rank, solver, system, np.zeros((width, width)))
    if non_negative:
        is_open |= (rows < 0).any(axis=1)
    lines, columns = np.tril_indices(rank)
    for at in np.flatnonzero(is_open):
        system[lines, columns] = system[columns, lines] = triangles[at, : len(lines)]
        solve_exactly(rows[at : at + 1], targets[at : at + 1], system, non_negative)
    return rows


def solve_exactly(rows: np.ndarray, target: np.ndarray, gram: np.ndarray, non_negative: bool) -> None:
    """Set `rows` to the least-squares solution of ``rows @ gram = target``, or to the best non-negative one."""
    solve(rows, target, gram, False)
    if non_negative:
        np.maximum(rows, 0.0, out=rows)
        solve(rows, target, gram, True, EXACT)


@entry
def _solve_regular(
    rows: np.ndarray,
    is_open: np.ndarray,
    targets: np.ndarray,
    triangles: np.ndarray,
    rank: int,
    solver: RowSolver,
    system: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Solve for the rows whose systems have a plain inverse, and flag the others."""
    for at in range(len(rows)):
        unpack(system, triangles, at, rank)
        if invert(solver, inverse, system):
            add_product(rows, at, 1.0, targets, at, inverse, len(inverse))
        else:
            is_open[at] = True
