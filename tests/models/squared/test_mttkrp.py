"""The packed tensors, against plain NumPy."""

import numpy as np
import pytest

from tensorly_stream.models import algebra, packing
from tensorly_stream.models.algebra import pad
from tensorly_stream.models.squared import fibres
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.sparse import SparseTensor
from tests.reference.incremental import block, mttkrp


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    ("shape", "density", "rank"),
    [
        ((30, 20), 0.2, 3),
        ((9, 40, 7), 0.03, 3),
        ((9, 40, 7), 0.2, 50),
        ((30, 4, 40), 0.9, 3),
        ((3, 4, 90), 0.9, 3),
        ((5, 6, 4, 7), 0.3, 5),
        ((3, 30, 40, 2), 0.8, 3),
        ((70, 2, 3, 2, 60), 0.3, 3),
        ((2, 3, 30, 2, 3, 20), 0.5, 3),
        ((1, 1, 1), 1.0, 2),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_mttkrp(shape, density, rank, is_large, monkeypatch):
    if is_large:  # Dense ones are then stored as fibres.
        monkeypatch.setattr(fibres, "_LEAST_ENTRIES", 0)
        monkeypatch.setattr(fibres, "_COST_OF_COMPARING", 0)
        monkeypatch.setattr(packing, "_ENTRIES_FOR_COUNTING", 0)
    monkeypatch.setattr("tensorly_stream.models.squared.runs._ENTRIES_FOR_VARIANTS", 400)
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) * (rng.random(shape) < density)
    factors = [rng.normal(size=(size, rank)) for size in shape]
    cells = rng.permutation(np.tile(np.argwhere(X), (2, 1)))
    shuffled = SparseTensor(list(cells.T), X[tuple(cells.T)] / 2, shape)
    for tensor in shuffled, SparseTensor(np.nonzero(X), X[X != 0], shape), DenseTensor(X):
        assert tensor.squared_norm == pytest.approx((X**2).sum())
        for mode in [*range(X.ndim), 0, *rng.integers(0, X.ndim, 12)]:
            rows = [pad(factor[used]) for factor, used in zip(factors, tensor.used, strict=True)]
            out = pad(np.ones((len(rows[mode]), rank)))
            tensor.add_mttkrp(out, rows, mode)
            expected = mttkrp(X, factors, mode)[tensor.used[mode]]
            np.testing.assert_allclose(out[:, :rank], expected + 1, atol=1e-11)
            factors[mode] = rng.normal(size=factors[mode].shape)
        for corner in rng.integers(0, np.add(shape, 1) // 2 + 1, (20, X.ndim)):
            assert tensor.reaches_into(corner) == X[block(corner)].any()
        cells, values = tensor.largest()
        np.testing.assert_allclose(X[tuple(cells.T)], values)
        assert tensor.without(cells[:1]).squared_norm == pytest.approx((X**2).sum() - values[0] ** 2)


@pytest.mark.parametrize("seed", range(12))
def test_the_leaf_is_the_mode_along_which_entries_repeat(seed):
    rng = np.random.default_rng(seed)
    order = rng.integers(3, 6)
    leaf = rng.integers(order)
    length = rng.integers(5, 50)
    sizes = [rng.choice([2_000, 100_000])] * order
    scattered = rng.integers(0, sizes[0], (order, 5_000 * length), np.uint32)
    assert fibres.best_leaf(scattered, sizes) is None
    along = np.repeat(scattered[:, :5_000], length, axis=1)
    along[leaf] = scattered[leaf]
    assert fibres.best_leaf(rng.permutation(along, axis=1), sizes) == leaf


@pytest.mark.parametrize("last", [3.0, 0.1, 1e60])
def test_narrow_values_change_no_bit(last, monkeypatch):
    rng = np.random.default_rng(0)
    cells, values = list(np.indices((9, 9, 9)).reshape(3, -1)), np.append(rng.integers(1, 2**20, 728), last)
    factors, results = [pad(rng.normal(size=(9, 3))) for _ in range(3)], []
    for many in 1, 1000:
        monkeypatch.setattr("tensorly_stream.models.squared.runs._ENTRIES_FOR_VARIANTS", many)
        tensor, outs = SparseTensor(cells, values, (9, 9, 9)), np.zeros((3, 9, 8))
        for mode, out in enumerate(outs):
            tensor.add_mttkrp(out, factors, mode)
        results.append([tensor.squared_norm, *outs.ravel()])
    assert results[0] == results[1]


@pytest.mark.parametrize("mode", [0, 2])
def test_indices_past_16_bits_and_rows_that_are_fetched_early(mode):
    rng = np.random.default_rng(0)
    n = 70_000
    indices, values = [rng.permutation(n) for _ in range(3)], rng.random(n)
    factors, out = [pad(rng.random((n, 8))) for _ in range(3)], pad(np.zeros((n, 8)))
    SparseTensor(indices, values, (n, n, n)).add_mttkrp(out, factors, mode)
    product = algebra.hadamard([factor[index] for factor, index in zip(factors, indices, strict=True)], mode)
    np.testing.assert_allclose(out[indices[mode]], values[:, None] * product)
