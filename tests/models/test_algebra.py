"""The dense arithmetic, against plain NumPy."""

import numpy as np
import pytest

from tensorly_stream.models import algebra, tall
from tensorly_stream.models.algebra import pad


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("tile", [8, 32])
def test_products_of_tall_matrices(tile, monkeypatch):
    monkeypatch.setattr(tall, "TILE", tile)
    monkeypatch.setattr(algebra, "_MOST_WORK_AT_ONCE", 10**6)
    rng = np.random.default_rng(0)
    left, right = pad(rng.normal(size=(4001, 45))), pad(rng.normal(size=(4001, 3)))
    matrix = pad(rng.normal(size=(48, 20)))
    np.testing.assert_allclose(algebra.multiply(left, matrix), left @ matrix, atol=1e-11)
    np.testing.assert_allclose(algebra.inner(left, right), left.T @ right, atol=1e-10)
    np.testing.assert_allclose(algebra.inner(left, left, 45), left.T @ left, atol=1e-10)


@pytest.mark.parametrize("n_rows", [20, 3])
def test_pseudo_inverse_solves_whatever_the_scales(n_rows):
    rng = np.random.default_rng(0)
    basis = pad(rng.normal(size=(n_rows, 6)) * [1e-20, 1, 1e20, 0, 1, 1])
    data = basis @ algebra.pseudo_inverse(basis.T @ basis) @ basis.T
    assert np.trace(data) == pytest.approx(min(n_rows, 5))
    np.testing.assert_allclose(data @ data, data, atol=1e-10)
