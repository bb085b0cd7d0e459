"""The row solves that all solvers share, against NumPy."""

import numpy as np
import pytest

from tensorly_stream._compiled.jit import entry
from tensorly_stream._numerics import block_solver, row_solver
from tensorly_stream._numerics.inverse_solver import InverseSolver


@entry
def proximal_step(solver, system, rows):
    solver.prepare(system)
    solver.solve(solver.problem.choose(0, len(rows)), rows, 0, len(system))


def problem(n_rows, width, seed=0):
    rng = np.random.default_rng(seed)
    others = rng.normal(size=(3 * width, width))
    return rng.random((n_rows, width)), rng.normal(size=(n_rows, width)), others.T @ others


@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize(("n_rows", "width"), [(1, 8), (9, 24), (70, 40)])
def test_a_block_takes_the_steps_of_coordinate_descent(n_rows, width, non_negative):
    rows, targets, system = problem(n_rows, width)
    system[3] = system[:, 3] = 0.0
    solver, expected = block_solver.BlockSolver(width, non_negative), rows.copy()
    solver.order = solver.order[::-1].copy()
    for k in [k for k in solver.order if k != 3] * 2:
        best = expected[:, k] + (targets[:, k] - expected @ system[k]) / system[k, k]
        expected[:, k] = np.maximum(best, solver.lower)
    block_solver.descend_rows(solver, rows, targets, system, 2, 0.0)
    np.testing.assert_allclose(rows, expected, atol=1e-12)


def test_descent_stops_at_the_solution():
    rows, targets, system = problem(50, 16)
    block_solver.descend_rows(block_solver.BlockSolver(16, False), rows, targets, system, 10**12, 1e-24)
    np.testing.assert_allclose(rows @ system, targets, atol=1e-8)


@pytest.mark.parametrize(("rank", "width"), [(1, 8), (13, 16), (40, 40)])
def test_elimination_gives_the_inverse(rank, width):
    solver, system = row_solver.RowSolver(rank, width), problem(1, rank)[2]
    solver.system[:rank, :rank] = system
    row_solver.factorize(solver)
    inverse = solver.upper * solver.inverse_pivots @ solver.lower
    np.testing.assert_allclose(inverse[:rank, :rank], np.linalg.inv(system), atol=1e-10)


@pytest.mark.parametrize(("n_rows", "rank", "width"), [(1, 3, 8), (7, 20, 24), (32, 37, 40)])
def test_a_proximal_step_solves_the_seen_components_and_fits_the_others_to_the_rest(n_rows, rank, width):
    old, targets, system = problem(n_rows, width)
    solver = InverseSolver(block_solver.BlockSolver(width, False))
    terms = solver.problem.terms
    terms[block_solver.SEEN, rank:], terms[block_solver.PENALTY], solver.damping = 0.0, 0.1, 0.3
    rows, diagonal = np.hstack([old, targets]), system.diagonal()
    proximal_step(solver, system, rows)
    pulled = (targets + 0.3 * diagonal * old)[:, :rank]
    seen = pulled @ np.linalg.inv((system + 0.4 * np.diag(diagonal))[:rank, :rank])
    others = (targets - seen @ system[:rank])[:, rank:] / (1.1 * diagonal[rank:])
    np.testing.assert_allclose(rows[:, width:], np.hstack([seen, others]), atol=1e-12)
