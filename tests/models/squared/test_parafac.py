"""The static decomposition, as users call it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import tensorly as tl
from tensorly.decomposition import parafac

from tensorly_stream import metrics, sparse_parafac
from tests.reference.incremental import low_rank

X = sparse.random((12, 9, 7), density=0.3, random_state=0)


def dense(cp):
    return tl.to_numpy(tl.cp_to_tensor(cp))


@pytest.mark.parametrize("shape", [(12, 9), (12, 9, 7), (5, 6, 4, 7)])
@pytest.mark.parametrize("kind", [sparse.COO, np.asarray])
def test_equals_tensorly_from_the_same_start(shape, kind):
    data = sparse.random(shape, density=0.4, random_state=1).todense()
    data[:, 2] = 0
    start = tl.random.random_cp(shape, 3, random_state=0)
    options = {"n_iter_max": 15, "tol": 1e-30, "linesearch": False, "return_errors": True}
    ours, errors = sparse_parafac(kind(data), 3, init=start, **options)
    theirs, expected = parafac(data, 3, init=start.cp_copy(), **options)
    np.testing.assert_allclose(errors, expected, atol=1e-11)
    for found, factor in zip(ours.factors, tl.cp_normalize(theirs).factors, strict=True):
        np.testing.assert_allclose(found, factor, atol=1e-9)
    np.testing.assert_allclose(dense(ours), dense(theirs), atol=1e-10)


def as_table(X):
    table = pd.DataFrame(X.coords.T, columns=["a", "b", "c"]).assign(x=X.data / 2)
    return pd.concat([table, table]).sample(frac=1, random_state=0)


@pytest.mark.parametrize("convert", [sparse.GCXS, sparse.DOK, sparse.COO.todense, as_table])
def test_every_kind_of_input_gives_the_same_result(convert):
    names = {"modes": ["a", "b", "c"], "value": "x"} if convert is as_table else {}
    found = sparse_parafac(convert(X), 3, random_state=0, **names)
    np.testing.assert_allclose(dense(found), dense(sparse_parafac(X, 3, random_state=0)), atol=1e-9)


def test_scipy_matrices_add_up_small_integers_without_wrapping():
    matrix = scipy.sparse.coo_matrix((np.uint8([200, 200]), ([1, 1], [0, 0])), shape=(2, 2))
    np.testing.assert_allclose(dense(sparse_parafac(matrix, 1)), [[0, 0], [400, 0]])


def test_tensors_of_the_active_backend(backend):
    data = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 7, 2)))
    tensor = tl.tensor(data)
    for given in [tensor, tensor.to_sparse()] if backend == "pytorch" else [tensor]:
        cp = sparse_parafac(given, 2, random_state=0)
        assert tl.is_tensor(cp.weights)
        np.testing.assert_allclose(dense(cp), data, atol=1e-5)


@pytest.mark.parametrize("init", ["svd", "random"])
@pytest.mark.parametrize("non_negative", [False, True])
def test_errors_fall_and_do_not_depend_on_scale(init, non_negative):
    options = {"init": init, "non_negative": non_negative, "random_state": 0, "return_errors": True}
    cp, errors = sparse_parafac(X, 4, n_iter_max=20, tol=None, **options)
    assert len(errors) == 20
    assert (np.diff(errors) < 1e-12).all()
    assert errors[-1] == pytest.approx(metrics.relative_error(cp, X))
    assert not non_negative or min(factor.min() for factor in cp.factors) >= 0
    for scale in 1e-9, 1e9:
        np.testing.assert_allclose(sparse_parafac(X * scale, 4, n_iter_max=20, tol=0, **options)[1], errors)
    assert len(sparse_parafac(X, 4, tol=1e-2, **options)[1]) < 20


def test_loadings_of_positive_data_come_out_positive():
    cp = sparse_parafac(low_rank((20, 15, 10), 3, positive=True), 3, random_state=0)
    assert min(factor.min() for factor in cp.factors) > -1e-3


def test_a_start_comes_back_unchanged_without_sweeps_and_its_dead_components_revive():
    start = tl.random.random_cp(X.shape, 3, random_state=0)
    np.testing.assert_allclose(dense(sparse_parafac(X, 3, init=start, n_iter_max=0)), dense(start))
    start.factors[1][:, 2] = 0
    assert sparse_parafac(X, 3, init=start, random_state=0).weights.min() > 0.1


def test_a_huge_sparse_tensor_needs_little_memory():
    huge = sparse.random((100_000, 100_000, 10), nnz=10_000, random_state=0)
    sparse_parafac(huge, 5, n_iter_max=1)
    tracemalloc.start()
    fitness = metrics.fitness(sparse_parafac(huge, 5, n_iter_max=5), huge)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fitness > 0
    assert peak < 100e6


def test_verbose_shows_progress(capsys):
    sparse_parafac(X, 2, n_iter_max=3, verbose=1)
    assert "3/3" in capsys.readouterr().err


def with_value(value):
    return sparse.COO([[0, 1], [2, 3]], [1.0, value], (2, 4))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (with_value(np.nan), {}, r"row 1 .*cell \(1, 3\): nan"),
        (with_value(np.inf).todense(), {}, r"cell \(1, 3\): inf"),
        (with_value(1j), {}, "real numbers"),
        (sparse.COO([[0], [4]], [1.0], (2, 4), sorted=True, has_duplicates=False), {}, "4 is not an index"),
        (sparse.COO([[0], [10**12]], [1.0], (2, 10**12 + 1)), {}, "mistyped"),
        (X + 1, {}, "fill value"),
        (np.ones(3), {}, "from 2 to"),
        ("ratings.tns", {}, "not str"),
        (as_table(X), {}, "modes="),
        (as_table(X), {"value": "x"}, "modes must name"),
        (as_table(X), {"modes": ["a"]}, "between 2 and"),
        (as_table(X), {"modes": ["a", "x"], "value": "x"}, "both the value"),
        (X, {"modes": ["a", "b", "c"]}, "X is a tensor"),
        (X, {"init": "best"}, "init must be one of"),
        (X, {"init": tl.random.random_cp((3, 3, 3), 2)}, "init has shape"),
        (X, {"tol": -1}, "tol"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_parafac(data, 2, **options)


@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_default_start_finds_every_pattern_at_nine_modes(seed, non_negative):
    rng = np.random.default_rng(seed)
    X = tl.cp_to_tensor((np.ones(4), [np.sqrt(rng.dirichlet([0.5] * 3, 4).T) for _ in range(9)]))
    cp = sparse_parafac(X * 1e40 ** (seed - 2), 4, non_negative=non_negative, random_state=seed)
    assert metrics.fitness(cp, X * 1e40 ** (seed - 2)) > 0.99
