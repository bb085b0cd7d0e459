"""What the default fit adds to plain sweeps: overshooting, a search, rough sweeps and its own end."""

import numpy as np
import pytest
import sparse
import tensorly as tl

from tensorly_stream import metrics, sparse_parafac
from tensorly_stream.models.algebra import pad
from tensorly_stream.models.squared import rough
from tensorly_stream.models.squared.condensing import Condensed


def errors_of(X, rank, seed=0, **options):
    return sparse_parafac(X, rank, random_state=seed, return_errors=True, **options)[1]


def collinear(seed, noise):
    """Return a tensor of rank 4 with alike components, on which plain sweeps creep."""
    rng = np.random.default_rng(seed)
    X = tl.cp_to_tensor((None, [rng.random((size, 4)) for size in (25, 20, 15)]))
    return X + noise * X.std() * rng.normal(size=X.shape)


def blocks(seed):
    """Return 16 separate blocks of many sizes, and each one's squared norm. A fit must pick the largest."""
    rng = np.random.default_rng(seed)
    X = np.zeros((96, 96, 96))
    for block in range(16):
        vectors = [rng.random(size) + 0.5 for size in rng.integers(1, 7, 3)]
        values = np.einsum("i,j,k", *vectors)
        X[tuple(slice(6 * block, 6 * block + size) for size in values.shape)] = (
            values / np.linalg.norm(values) * 0.85**block
        )
    return sparse.COO(X), 0.85 ** (2 * np.arange(16))


@pytest.mark.parametrize("non_negative", [False, True])
def test_overshooting_passes_a_hundred_plain_sweeps_in_half_as_many(non_negative):
    counts = []
    for seed in range(7):
        X = collinear(seed, 0.01)
        options = {"init": "random", "non_negative": non_negative, "tol": 0}
        plain = errors_of(X, 4, seed, linesearch=False, **options)
        counts.append(np.count_nonzero(np.greater(errors_of(X, 4, seed, **options), plain[-1])))
    assert np.median(counts) < 50


@pytest.mark.parametrize("seed", range(4))
def test_the_default_ends_by_itself_at_the_best_fit(seed):
    X = collinear(seed, 0.1)
    errors = errors_of(X, 4, seed)
    assert len(errors) < 50
    assert errors[-1] < 1.001 * errors_of(X, 4, seed, linesearch=False, n_iter_max=1000)[-1]


def test_faint_components_of_an_exact_tensor_are_missed_less_often_than_by_plain_sweeps():
    n_missed = {False: 0, True: 0}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = tl.cp_to_tensor((np.geomspace(1, 0.02, 5), [rng.normal(size=(20, 5)) for _ in range(3)]))
        for linesearch in n_missed:
            n_missed[linesearch] += errors_of(X, 5, seed, linesearch=linesearch)[-1] > 1e-6
    assert n_missed[True] <= n_missed[False] / 2


@pytest.mark.parametrize("non_negative", [False, True])
def test_the_search_finds_the_largest_patterns_more_often_than_plain_sweeps(non_negative):
    excess = {False: 0.0, True: 0.0}
    for seed in range(8):
        X, energies = blocks(seed)
        for linesearch in excess:
            error = errors_of(X, 5, seed, non_negative=non_negative, linesearch=linesearch)[-1]
            excess[linesearch] += error**2 - energies[5:].sum() / energies.sum()
    assert -1e-9 < excess[True] <= excess[False] / 2


@pytest.mark.parametrize("scale", [1e-80, 1.0, 1e80])
@pytest.mark.parametrize("non_negative", [False, True])
def test_rough_sweeps_give_the_same_fit_at_any_scale(scale, non_negative, monkeypatch):
    X = sparse.COO(collinear(0, 0.3))
    exact = errors_of(X, 4, non_negative=non_negative)
    monkeypatch.setattr(rough, "_ENTRIES_FOR_FLOAT32", 0)
    cp, errors = sparse_parafac(X * scale, 4, non_negative=non_negative, random_state=0, return_errors=True)
    assert errors[-1] == pytest.approx(exact[-1], rel=1e-3)
    assert errors[-1] == pytest.approx(metrics.relative_error(cp, X * scale), rel=1e-10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("non_negative", [False, True, [1]])
@pytest.mark.parametrize("init", ["svd", "random", "given"])
@pytest.mark.parametrize("order", [2, 3])
def test_rough_sweeps_take_a_start_of_another_scale_than_the_data(order, init, non_negative, monkeypatch):
    monkeypatch.setattr(rough, "_ENTRIES_FOR_FLOAT32", 0)
    X = collinear(0, 0.3)
    X = sparse.COO(X if order == 3 else X[0])
    if init == "given":
        init = np.ones(4), [np.random.default_rng(size).random((size, 4)) for size in X.shape]
    errors = []
    for scale in 1.0, 1e-90, 1e-45, 1e45, 1e90:
        cp = sparse_parafac(X * scale, 4, init=init, non_negative=non_negative, random_state=0)
        errors.append(metrics.relative_error(cp, X * scale))
    np.testing.assert_allclose(errors, errors[0], rtol=1e-2)


def test_rough_sweeps_hand_over_in_time_for_an_exact_fit(monkeypatch):
    monkeypatch.setattr(rough, "_ENTRIES_FOR_FLOAT32", 0)
    X = collinear(0, 0.0)
    start = sparse_parafac(X, 4, n_iter_max=300, random_state=0)
    start.factors[1] = np.random.default_rng(1).random((20, 4))
    cp = sparse_parafac(
        sparse.COO(X), 4, init=start, fixed_modes=[0], n_iter_max=300, normalize_factors=False
    )
    np.testing.assert_array_equal(cp.factors[0], start.factors[0])
    assert metrics.relative_error(cp, X) < 1e-5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(15))
def test_spare_components_with_nothing_to_fit_do_not_overflow(seed):
    rng = np.random.default_rng(seed)
    X = 10.0 ** rng.uniform(-99, 99, (6, 5, 4)) * (rng.random((6, 5, 4)) < 0.3)
    assert errors_of(X, 1 + seed % 5, seed, non_negative=True)[-1] < 0.9


def condensed(start, factors, rank):
    model = start([factor.T @ factor for factor in map(pad, factors)], rank)
    mixed = [pad(factor) @ mix for factor, mix in zip(factors, model.normalized_mixes(0), strict=True)]
    assert not any(factor[:, rank:].any() for factor in mixed)
    np.testing.assert_allclose(np.linalg.norm(mixed[-1][:, :rank], axis=0), 1)
    return tl.cp_to_tensor((None, mixed))


@pytest.mark.parametrize("seed", range(6))
def test_halves_of_a_pattern_are_joined_whichever_mode_they_differ_in(seed):
    rng = np.random.default_rng(seed)
    order = rng.integers(3, 5)
    factors = [rng.normal(size=(9, 4)) * np.geomspace(1, 0.1, 4) for _ in range(order)]
    X = tl.cp_to_tensor((None, factors))
    factors = [np.hstack([factor, factor]) for factor in factors]
    for component in range(4):
        half = rng.random(9) * factors[mode := rng.integers(order)][:, component]
        factors[mode][:, component] -= half
        factors[mode][:, 4 + component] = half
    np.testing.assert_allclose(condensed(Condensed.by_pruning, factors, 4), X, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_many_components_that_do_the_work_of_two_are_condensed_from_singular_vectors(seed):
    rng = np.random.default_rng(seed)
    bases = [np.linalg.qr(rng.normal(size=(9, 2)))[0] for _ in range(3)]
    bases[0] *= [1.0, 0.3]
    X = tl.cp_to_tensor((None, bases))
    factors = [basis @ rng.normal(size=(2, 8)) for basis in bases]
    factors[0] = tl.unfold(X, 0) @ np.linalg.pinv(tl.tenalg.khatri_rao(factors[1:])).T
    np.testing.assert_allclose(condensed(Condensed.from_vectors, factors, 2), X, atol=1e-6)
