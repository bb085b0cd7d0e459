"""Dense arithmetic on factors whose rows are padded with zeros to whole vectors.

Tall matrices go through our own kernels. BLAS would start its threads for them, and those keep spinning
on the cores that the next MTTKRP needs.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import imul
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorly_stream._compiled.lanes import LANES, aligned_empty, aligned_zeros, padded
from tensorly_stream._compiled.variants import strips
from tensorly_stream._core.threads import in_parallel, n_threads_for
from tensorly_stream._numerics import systems
from tensorly_stream._numerics.tolerances import DEPENDENT, VANISHED
from tensorly_stream.models import tall

#: Multiply-adds up to which BLAS stays on the calling thread.
SMALL_PRODUCT = 200_000
# Up to this many numbers, aligning an array takes longer than it saves.
_FEW_NUMBERS = 2**13
# Multiply-adds between two chances for Ctrl-C.
_MOST_WORK_AT_ONCE = 2**30
# Numbers in a block of rows that stays in the processor's cache.
_CACHED_NUMBERS = 2**15
_DOUBLE = np.dtype(np.float64)


def pad(matrix: np.ndarray, width: int | None = None, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a copy of `matrix` with padded rows, of `width` if given."""
    rows = aligned_zeros((len(matrix), width or padded(matrix.shape[1])), dtype)
    rows[:, : matrix.shape[1]] = matrix
    return rows


def hadamard(matrices: Sequence[np.ndarray] | np.ndarray, skip: int = -1) -> np.ndarray:
    """Return the element-wise product of `matrices` but for number `skip`. It may be one of them."""
    product = None
    for number in range(len(matrices)):
        if number != skip:
            product = matrices[number] if product is None else product * matrices[number]
    assert product is not None
    return product


def khatri_rao(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the products of one row of each factor; the last one's index runs fastest. It may be the only factor."""
    product = factors[0]
    for factor in factors[1:]:
        shape = len(product), *factor.shape
        whole = aligned_empty(shape, factor.dtype) if math.prod(shape) > _FEW_NUMBERS else None
        product = np.multiply(product[:, None], factor, out=whole).reshape(-1, factor.shape[1])
    return product


def contracted(product: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> np.ndarray:
    """Return the MTTKRP of one mode, given the `product` for a group of modes, in the order of `khatri_rao`."""
    if len(factors) == 1:
        return product
    width = product.shape[1]
    n_before = math.prod(map(len, factors[:mode]))
    others = khatri_rao([*factors[:mode], *factors[mode + 1 :]]).reshape(n_before, -1, width)
    return np.einsum("aibr,abr->ir", product.reshape(n_before, len(factors[mode]), -1, width), others)


def reciprocal(numbers: np.ndarray) -> np.ndarray:
    """Return ``1 / numbers``, and 0 where they are not positive."""
    return 1.0 / np.where(numbers > 0, numbers, np.inf)


def norms_of(gram: np.ndarray) -> np.ndarray:
    """Return the norms of the columns that have this Gram matrix; for a stack of such, a row each."""
    return np.sqrt(np.maximum(gram.diagonal(0, -2, -1), 0.0))


def leanings(columns: np.ndarray) -> np.ndarray:
    """Return each column's sum of ``x * |x|``, which has the sign of its large entries."""
    return np.einsum("ir,ir->r", columns, np.abs(columns))


def squared_norm(weights: np.ndarray, grams: Sequence[np.ndarray] | np.ndarray) -> float:
    """Return the squared norm of a CP model whose factors have these Gram matrices."""
    return float(weights.dot(hadamard(grams)).dot(weights))


def relative_error(data: float, overlap: float, model: float) -> float:
    """Return ``‖X - X̂‖ / ‖X‖`` from the squared norms of `data` and `model`, and their inner product."""
    return math.sqrt(max(1 + (model - 2 * overlap) / data, 0.0))


def normalize(factors: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return weights and unit-norm columns. A column of zeros becomes a constant one, of weight 0."""
    norms = [np.sqrt(np.einsum("ir,ir->r", factor, factor)) for factor in factors]
    units = [factor * reciprocal(norm) for factor, norm in zip(factors, norms, strict=True)]
    for unit, norm in zip(units, norms, strict=True):
        unit[:, norm == 0] = max(len(unit), 1) ** -0.5
    return np.prod(norms, axis=0), units


def cell_values(
    weights: np.ndarray, factors: Sequence[np.ndarray], cells: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the model's values at `cells`, which holds an array of row indices for each factor."""
    out = np.empty(len(cells[0]))
    step = _CACHED_NUMBERS // len(weights)
    for first in range(0, len(out), step):
        block = slice(first, first + step)
        rows = (factor.take(index[block], axis=0) for factor, index in zip(factors, cells, strict=True))
        out[block] = np.einsum("ir,r->i", reduce(imul, rows), weights)
    return out


def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Return the sum of the element-wise products of two matrices."""
    if left.size <= _FEW_NUMBERS and left.dtype is _DOUBLE:
        return np.vdot(left, right)
    return np.einsum("ij,ij", left, right, dtype=np.float64)


def multiply(left: np.ndarray, matrix: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``left @ matrix``."""
    if len(left) * matrix.size <= SMALL_PRODUCT:
        # The method takes a third of the time of a small matmul, but converts nothing.
        is_plain = out is None or (out.dtype is _DOUBLE and out.flags.c_contiguous)
        return left.dot(matrix, out) if is_plain else np.matmul(left, matrix, out=out)
    product = aligned_empty((len(left), matrix.shape[1]), left.dtype) if out is None else out
    depth = _depth(matrix)
    matrix = pad(matrix)

    def task(rows: slice) -> None:
        for column, width in strips(matrix.shape[1], tall.TILE):
            tall.multiply(width)(product[rows], column, left[rows], matrix, depth)

    over_rows(task, len(left), matrix.size)
    return product


def inner(left: np.ndarray, right: np.ndarray, depth: int | None = None) -> np.ndarray:
    """Return ``left.T @ right``, given that `left` is zero from column `depth` on."""
    if left.size * right.shape[1] <= SMALL_PRODUCT:
        return left.T.dot(right) if left.dtype is _DOUBLE else np.matmul(left.T, right, dtype=np.float64)
    shape = left.shape[1], right.shape[1]

    def task(rows: slice) -> np.ndarray:
        product = aligned_zeros(shape)
        for column, width in strips(shape[1], tall.TILE):
            needed = min(depth or shape[0], column + width if left is right else shape[0])
            tall.inner(width)(product, column, left[rows], right[rows], needed)
            if left is right:  # What lies below the diagonal is the mirror image.
                product[column : column + width, :column] = product[:column, column : column + width].T
        return product

    return reduce(np.add, over_rows(task, len(left), shape[0] * shape[1]))


def pseudo_inverse(gram: np.ndarray) -> np.ndarray:
    """Return the pseudo-inverse of a Gram matrix, whatever the scales of its columns."""
    if (inverse := systems.inverse_of(gram)) is not None:
        return inverse
    scale = reciprocal(norms_of(gram)) * (gram.diagonal() > VANISHED)
    values, vectors = np.linalg.eigh(gram * scale * scale[:, None])
    vectors *= scale[:, None]
    return vectors * reciprocal(values * (values > DEPENDENT / 10)) @ vectors.T


def _depth(matrix: np.ndarray) -> int:
    """Return the number of rows without the padding at the end."""
    first = max(len(matrix) - LANES, 0)
    return first + int(np.flatnonzero(matrix[first:].any(axis=1)).max(initial=-1)) + 1


def over_rows(task: Callable[[slice], Any], n_rows: int, work_per_row: int) -> list[Any]:
    """Run `task` on ranges that together hold all rows."""
    work = n_rows * work_per_row
    n_threads = n_threads_for(work / 4)
    n_parts = n_threads * (1 + work // (n_threads * _MOST_WORK_AT_ONCE))
    parts = [slice(n_rows * part // n_parts, n_rows * (part + 1) // n_parts) for part in range(n_parts)]
    return [
        result
        for first in range(0, n_parts, n_threads)
        for result in in_parallel(task, parts[first : first + n_threads])
    ]
