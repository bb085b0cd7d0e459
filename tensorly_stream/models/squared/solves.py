"""Solving ``rows @ gram = target`` for all rows of a factor at once: exactly, past the solution, or non-negative.

`rows` and `target` have a row for each slice, and `gram` is square. All are padded to the same width.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros
from tensorly_stream._numerics import systems
from tensorly_stream._numerics.tolerances import NEGLIGIBLE
from tensorly_stream.models import tall
from tensorly_stream.models.algebra import SMALL_PRODUCT, multiply, over_rows, pad, pseudo_inverse

# Passes after which coordinate descent has mostly met its tolerance.
_USUAL_PASSES = 30
# In float32, entries up to this size count as zero. Their products would be subnormal, which is slow.
_NEGLIGIBLE_IN_FLOAT32 = 1e-10


class Descent(NamedTuple):
    """How far coordinate descent takes a non-negative solution."""

    n_passes: int
    tol: float


#: Within ALS, the next sweep goes on where this one stopped.
QUICK = Descent(3, 0.0)
#: As many passes as TensorLy's HALS makes.
AS_TENSORLY = Descent(5, 0.0)
#: For rows that start from nothing.
THOROUGH = Descent(100, 1e-11)
#: For rows that a user gets as they are.
EXACT = Descent(2000, 1e-24)


def solve(
    rows: np.ndarray,
    target: np.ndarray,
    gram: np.ndarray,
    non_negative: bool,
    descent: Descent = QUICK,
    overshoot: float = 0.0,
) -> None:
    """Set `rows` to the least-squares solution of ``rows @ gram = target``, or improve non-negative ones.

    With an `overshoot` b, the rows go on past the solution by that share of their step. That is the solution
    for the target ``(1 + b) * target - b * rows @ gram``, which also says how non-negative rows overshoot.
    """
    if non_negative:
        if overshoot:
            pulled = multiply(rows, gram.T * (-overshoot / (1 + overshoot)), np.empty_like(target))
            pulled += target
            target = pulled
            gram = gram / (1 + overshoot)
        work = gram.size * min(descent.n_passes, _USUAL_PASSES)
        over_rows(lambda part: systems.descend(rows[part], target[part], gram, *descent), len(rows), work)
    elif len(rows):
        _move(rows, target, pseudo_inverse(gram), overshoot)


def _move(rows: np.ndarray, target: np.ndarray, matrix: np.ndarray, overshoot: float) -> None:
    if overshoot:
        rows *= -overshoot
        rows += multiply(target, (1 + overshoot) * matrix)
    else:
        multiply(target, matrix, rows)


def transform(
    rows: np.ndarray, target: np.ndarray, matrix: np.ndarray, rank: int, overshoot: float = 0.0
) -> np.ndarray:
    """Move `rows` to ``target @ matrix``, or past it, and return their Gram matrix. Tall ones are read only once.

    Without an overshoot, `target` may be `rows`.
    """
    is_rough = rows.dtype == np.float32
    if len(rows) * matrix.size <= SMALL_PRODUCT and not is_rough:
        _move(rows, target, matrix, overshoot)
        return rows.T.dot(rows)
    width = len(matrix)
    kernel = tall.renew(max(strip for strip in range(LANES, tall.TILE + 1, LANES) if width % strip == 0))
    matrix = pad((1 + overshoot) * matrix)
    floor = _NEGLIGIBLE_IN_FLOAT32 if is_rough else NEGLIGIBLE

    def task(part: slice) -> np.ndarray:
        room = aligned_zeros((width + 2 * tall.ROWS_AT_ONCE, width))
        product = room[:width]
        given = room[width : -tall.ROWS_AT_ONCE]
        new = room[-tall.ROWS_AT_ONCE :]
        kernel(rows[part], target[part], matrix, rank, -overshoot, floor, product, given, new)
        return product

    return reduce(np.add, over_rows(task, len(rows), 2 * matrix.size))


def solve_mix(
    mix: np.ndarray, basis: np.ndarray, target: np.ndarray, gram: np.ndarray, non_negative: bool
) -> None:
    """Like `solve`, for rows ``U @ mix`` and a target ``U @ target``, where ``U.T @ U`` is `basis`."""
    if non_negative:
        systems.descend_mix(mix, basis, target, gram, QUICK.n_passes)
    else:
        target.dot(pseudo_inverse(gram), mix)
