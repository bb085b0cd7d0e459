"""`sparse_parafac` and `metrics` under both losses."""

import numpy as np
import pytest
import sparse
from scipy.special import xlogy
from tensorly.metrics import congruence_coefficient

from tensorly_stream import metrics, sparse_parafac
from tests.models.common import COLUMNS, MISSING, POISSON, both, counts, data, readings, rmse, rows_of

pytestmark = pytest.mark.filterwarnings("error")


def filled(X, rank=3, **params):
    return sparse_parafac(X, rank, random_state=0, **params).to_tensor()


def test_planted_counts_are_recovered():
    X, factors = counts()
    weights, found = cp = sparse_parafac(X, 4, **POISSON, random_state=0)
    assert congruence_coefficient(factors, list(found))[0] > 0.95
    assert min(weights.min(), *map(np.min, found)) > 0
    assert cp.to_tensor().sum() == pytest.approx(X.sum())


@pytest.mark.parametrize(("rank", "non_negative"), [(3, False), (12, False), (12, True)])
def test_missing_cells_are_filled_to_within_the_noise_whatever_the_rank(rank, non_negative):
    X, truth = readings(signed=not non_negative)
    cp = sparse_parafac(X, rank, **MISSING, non_negative=non_negative, random_state=0)
    assert rmse(cp.to_tensor() - truth) < 0.1
    assert not non_negative or min(map(np.min, cp.factors)) >= 0


@pytest.mark.parametrize("unit", [1e-90, 1e90])
def test_the_unit_of_readings_plays_no_part(unit):
    X = readings()[0]
    np.testing.assert_allclose(filled(X * unit, **MISSING) / unit, filled(X, **MISSING), atol=0.01)


def test_every_way_to_mark_gaps_gives_one_model():
    X = readings()[0]
    X[0, 0, 0] = 0.0
    seen, rows, expected = ~np.isnan(X), rows_of(X), filled(X, **MISSING)
    twice = [rows.assign(value=rows["value"] + step) for step in (-1, 1, np.nan)]
    for result in (
        filled(np.where(seen, X, 99), mask=seen.astype(int)),
        filled(sparse.COO(np.nan_to_num(X)), mask=sparse.COO(seen)),
        filled(np.ma.masked_invalid(X)),
        filled(sparse.COO.from_numpy(X, fill_value=np.nan)),
        filled(rows, **COLUMNS, **MISSING),
        filled({name: np.concatenate([part[name] for part in twice]) for name in rows}, **COLUMNS, **MISSING),
    ):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_slice_with_no_observation_is_an_average_one():
    X = readings()[0]
    X[0] = np.nan
    result = filled(X, **MISSING)
    np.testing.assert_allclose(result[0], result[1:].mean(axis=0), atol=1e-9)


@pytest.mark.parametrize("value", [0.0, 7.0])
@both
def test_a_constant_tensor_is_fitted(kind, value):
    np.testing.assert_allclose(filled(np.full((6, 5, 4), value), **kind), value, rtol=0.01)


@both
def test_memory_follows_the_entries(kind):
    indices = np.random.default_rng(0).integers(100_000, size=(3, 500))
    X = sparse.COO(indices, 2.0, (100_000,) * 3)
    assert np.isfinite(sparse_parafac(X, 2, **kind, n_iter_max=5).weights).all()


def test_a_rank_whose_covariances_would_fill_the_memory_is_refused():
    X = sparse.COO(np.tile(np.arange(20_000), (2, 1)), 1.0, (20_000, 20_000))
    with pytest.raises(ValueError, match="square of the rank"):
        sparse_parafac(X, 500, **MISSING)


@both
def test_errors_are_those_of_the_model_s_own_loss(kind):
    X = data(kind)
    cp, errors = sparse_parafac(X, 3, **kind, return_errors=True, random_state=0)
    model = cp.to_tensor()
    if kind == MISSING:
        expected = np.sqrt(np.nansum((X - model) ** 2) / np.nansum(X**2))
    else:
        expected = np.sqrt((xlogy(X, X) - xlogy(X, model) - X + model).sum() / xlogy(X, X / X.mean()).sum())
    assert [errors[-1], metrics.relative_error(cp, X, **kind)] == pytest.approx([expected] * 2)
    assert errors[-1] < errors[0]


@pytest.mark.parametrize(
    ("X", "params", "message"),
    [
        ([[1.0, -1.0]], POISSON, r"cell \(0, 1\).*is negative"),
        ([[1.0, np.nan]], {}, "absent='missing'"),
        ([[1.0, np.inf]], MISSING, "not a finite number"),
        ([[np.nan, np.nan]], MISSING, "no observed cell"),
        ([[1.0, 2.0]], {"mask": np.ones((2, 2))}, r"mask has shape \(2, 2\)"),
        ([[1.0, 2.0]], {"mask": [[1, 0.5]]}, "mask must be 1"),
        ([[1.0, 2.0]], POISSON | MISSING, "cannot be combined"),
        ([[1.0, 2.0]], {"loss": "kl"}, "loss must be"),
        ({"a": [1], "b": [2]}, {"modes": ["a", "b"], **MISSING}, "needs value="),
    ],
)
def test_bad_input_is_refused_by_name(X, params, message):
    with pytest.raises(ValueError, match=message):
        sparse_parafac(X, 1, **params)
