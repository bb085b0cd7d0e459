"""Solving for all rows of a factor, against plain NumPy and SciPy."""

import numpy as np
import pytest
from scipy.optimize import nnls

from tensorly_stream.models.algebra import pad
from tensorly_stream.models.squared import solves


def test_coordinate_descent_reaches_the_non_negative_solution():
    rng = np.random.default_rng(0)
    basis, data = pad(rng.normal(size=(30, 6))), rng.normal(size=(8, 30))
    gram, rows, mix = basis.T @ basis, np.zeros((8, 8)), np.zeros((8, 8))
    solves.solve(rows, data @ basis, gram, True, solves.Descent(500, 0.0))
    np.testing.assert_allclose(rows[:, :6], [nnls(basis[:, :6], row)[0] for row in data], atol=1e-10)
    old = rng.normal(size=(40, 8))
    for _ in range(200):
        solves.solve_mix(mix, old.T @ old, data @ basis, gram, True)
    expected = nnls(np.kron(old, basis[:, :6]), (old @ data).ravel())[0]
    np.testing.assert_allclose(mix[:, :6].ravel(), expected, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rank", [3, 37])
def test_tall_rows_overshoot_and_are_measured_in_one_pass(rank, dtype):
    rng = np.random.default_rng(0)
    rows, target = (pad(rng.normal(size=(4001, rank)), dtype=dtype) for _ in range(2))
    inverse = pad(pad(rng.normal(size=(rank, rank))).T)
    expected = 1.5 * target.astype(float) @ inverse - 0.5 * rows
    gram = solves.transform(rows, target, inverse, rank, 0.5)
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    np.testing.assert_allclose(gram, expected.T @ expected, atol=1e-1 if dtype == np.float32 else 1e-7)
