"""The kernels of `past.PastALS`, which gives the equations. All matrices are padded."""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import entry, inlined, kernel
from tensorly_stream._compiled.lanes import LANES, load, splat, store, total
from tensorly_stream._numerics.products import by_blocks, four_products
from tensorly_stream._numerics.row_solver import RowSolver
from tensorly_stream._numerics.systems import invert
from tensorly_stream.models.squared.dense import add_by_fibres
from tensorly_stream.models.squared.kernels import ByMode
from tensorly_stream.models.tall import four_from


@inlined
def _hadamard(matrices: np.ndarray, skip: int, row: int, column: int) -> Any:
    """Return `LANES` numbers of the element-wise product of all `matrices` but number `skip`."""
    product = splat(1.0, LANES)
    for mode in range(len(matrices)):
        keep_rolled()
        if mode != skip:
            product *= load(matrices[mode], row, column, LANES)
    return product


@entry
def copy_past(
    grams: np.ndarray,
    crosses: np.ndarray,
    mixes: np.ndarray,
    past_grams: np.ndarray,
    weights: np.ndarray,
    scaled: int,
) -> None:
    """Write the products of a model that is the past itself, with the weights in mode `scaled`."""
    for mode in range(len(grams)):
        for r in range(len(weights)):
            for s in range(len(weights)):
                scale = weights[s] if mode == scaled else 1.0
                mixes[mode, r, s] = scale if r == s else 0.0
                crosses[mode, r, s] = past_grams[mode, r, s] * scale
                grams[mode, r, s] = crosses[mode, r, s] * (weights[r] if mode == scaled else 1.0)


@entry
def pose(
    system: np.ndarray,
    share: np.ndarray,
    weights: np.ndarray,
    grams: np.ndarray,
    crosses: np.ndarray,
    mode: int,
    penalties: tuple[int, float, float],
) -> bool:
    """Write a mode's ``H`` and its ``S``, and tell whether they are finite.

    `penalties` are the rank, `l2_reg` and the ridge.
    """
    rank, l2_reg, ridge = penalties
    for column in range(0, len(system), LANES):
        for row in range(len(system)):
            store(system, row, column, _hadamard(grams, mode, row, column))
        for row in range(len(share)):
            store(share, row, column, weights[row] * _hadamard(crosses, mode, row, column))
    trace = 0.0
    for k in range(rank):
        system[k, k] = (system[k, k] + l2_reg) * (1.0 + ridge)
        trace += system[k, k]
    return math.isfinite(trace)


@entry
def explained_of_past(weights: np.ndarray, grams: np.ndarray, crosses: np.ndarray) -> float:
    """Return ``2 * <past, model> - ‖model‖²``."""
    sums = splat(0.0, LANES)
    none = len(grams)
    for column in range(0, grams.shape[2], LANES):
        for row in range(len(weights)):
            sums += 2.0 * weights[row] * _hadamard(crosses, none, row, column)
        for row in range(grams.shape[1]):
            sums -= _hadamard(grams, none, row, column)
    return total(sums)


@by_blocks
def _multiply_block(args: tuple[Any, ...], column: int, lanes: int) -> float:
    out, left, matrix, keep = args
    for top in range(0, len(out), 4):
        rows = four_from(top, len(out))
        products = four_products(left, rows, matrix, len(matrix), column, lanes)
        for at in range(min(4, len(out) - top)):
            before = load(out, top + at, column, lanes) if keep else splat(0.0, lanes)
            store(out, top + at, column, before + products[at])
    return 0.0


@kernel
def _multiply(out: np.ndarray, left: np.ndarray, matrix: np.ndarray, keep: float) -> None:
    """Write ``left @ matrix`` to `out`, or add it if `keep` is 1."""
    _multiply_block(out.shape[1], (out, left, matrix, keep))


@kernel
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    sums = splat(0.0, LANES)
    for row in range(len(left)):
        for column in range(0, left.shape[1], LANES):
            sums += load(left, row, column, LANES) * load(right, row, column, LANES)
    return total(sums)


@entry
def measure(
    mode: int,
    past_rows: np.ndarray,
    rest: np.ndarray,
    rows: np.ndarray,
    grams: np.ndarray,
    crosses: np.ndarray,
    mixes: np.ndarray,
) -> None:
    """Do what `PastALS.measure` does for one mode. One without a rest has an empty matrix for it."""
    keep = 1.0 if len(rest) else 0.0
    if keep:
        _multiply(crosses[mode], rest, mixes[mode], 0.0)
        _multiply(grams[mode], mixes[mode].T, crosses[mode], 0.0)
    _multiply(grams[mode], rows.T, rows, keep)
    _multiply(crosses[mode], past_rows.T, rows, keep)


@entry
def sweep(
    modes: np.ndarray,
    tensor: tuple[np.ndarray, np.ndarray, int],
    weights: np.ndarray,
    past_rows: ByMode,
    rests: ByMode,
    room: ByMode,
    factors: ByMode,
    products: ByMode,
    solver: RowSolver,
    penalties: tuple[int, float, float],
) -> tuple[int, float]:
    """Take the steps of `PastALS.solve` for each of `modes`, none of which is non-negative.

    It stops short of the first whose system has no plain inverse. Return how many are done and, if those are all,
    what the model explains.
    """
    fibres, sizes, fibre_mode = tensor
    grams, crosses, mixes = products
    system, inverse, share, scratch = room
    overlap = 0.0
    for position in range(len(modes)):
        mode = modes[position]
        if not (
            pose(system, share, weights, grams, crosses, mode, penalties) and invert(solver, inverse, system)
        ):
            return position, 0.0
        rows = factors[mode]
        target = scratch[: len(rows)]
        _multiply(target, past_rows[mode], share, 0.0)
        add_by_fibres(target, factors, mode, fibres, sizes, fibre_mode)
        _multiply(rows, target, inverse, 0.0)
        if len(rests[mode]):
            _multiply(mixes[mode], share, inverse, 0.0)
        measure(mode, past_rows[mode], rests[mode], rows, grams, crosses, mixes)
        # The target less the past's part of it is the tensor's own MTTKRP.
        if position == len(modes) - 1 and len(fibres):
            overlap = _dot(target, rows)
            _multiply(target, past_rows[mode], share, 0.0)
            overlap -= _dot(target, rows)
    return len(modes), explained_of_past(weights, grams, crosses) + 2.0 * overlap
