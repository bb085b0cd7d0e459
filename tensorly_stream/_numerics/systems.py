"""Small systems of normal equations, solved from Python by the row solvers."""

import threading
from functools import lru_cache

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, load, store
from tensorly_stream._numerics.block_solver import BlockSolver, descend_rows
from tensorly_stream._numerics.products import add_product, copy_rows
from tensorly_stream._numerics.row_solver import RHS, SPARE, RowSolver
from tensorly_stream._numerics.tolerances import DEPENDENT, VANISHED


def inverse_of(gram: np.ndarray) -> np.ndarray | None:
    """Return the inverse of a Gram matrix, leaving out its zero columns; or None if it is close to singular."""
    inverse = np.zeros(gram.shape)
    return inverse if invert(row_solver(len(gram), threading.get_ident()), inverse, gram) else None


def descend(rows: np.ndarray, target: np.ndarray, gram: np.ndarray, n_passes: int, tol: float) -> None:
    """Move `rows` towards the non-negative solution of ``rows @ gram = target``: see `BlockSolver.descend`."""
    descend_rows(_block_solver(len(gram), threading.get_ident()), rows, target, gram, n_passes, tol)


def descend_mix(
    mix: np.ndarray, basis: np.ndarray, target: np.ndarray, gram: np.ndarray, n_passes: int
) -> None:
    """Like `descend`, for rows ``U @ mix`` and a target ``U @ target``, where ``U.T @ U`` is `basis`."""
    columns = mix.T.copy()
    solver = row_solver(len(basis), threading.get_ident())
    _descend_columns(solver, columns, basis, target.T.copy(), gram, n_passes)
    mix[:] = columns.T


@lru_cache(16)
def row_solver(width: int, thread: int) -> RowSolver:
    return RowSolver(width, width)


@lru_cache(16)
def _block_solver(width: int, thread: int) -> BlockSolver:
    return BlockSolver(width, non_negative=True)


@entry
def invert(solver: RowSolver, out: np.ndarray, gram: np.ndarray) -> bool:
    """Write to `out` what `inverse_of` returns, and tell whether there is any."""
    copy_rows(solver.system, 0, 0, gram, 0, 0, gram.shape)
    solver.invert(out)
    for k in range(len(gram)):
        if gram[k, k] > VANISHED and not (
            solver.inverse_pivots[0, k] and DEPENDENT * out[k, k] * gram[k, k] < 1
        ):
            return False
    return True


@entry
def _descend_columns(
    solver: RowSolver,
    columns: np.ndarray,
    basis: np.ndarray,
    targets: np.ndarray,
    gram: np.ndarray,
    n_passes: int,
) -> None:
    """Each of `columns` in turn has a best value given the others, and descends towards that in the norm of `basis`."""
    rows = solver.rows
    copy_rows(solver.system, 0, 0, basis, 0, 0, basis.shape)
    for _ in range(n_passes):
        for k in range(len(gram)):
            if gram[k, k] > VANISHED:
                solver.begin(columns, k)
                for at in range(0, len(basis), LANES):
                    store(rows, SPARE, at, load(targets, k, at, LANES))
                add_product(rows, SPARE, -1.0, gram, k, columns, len(gram))
                add_product(rows, RHS, 1.0 / gram[k, k], rows, SPARE, basis, len(basis))
                solver.follow(0.0, np.inf)
                solver.finish(columns, k)
