"""Slices as samples: what scikit-learn's users expect of a transformer."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import sparse
import tensorly as tl
from scipy.optimize import nnls
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tensorly_stream import IncrementalParafac
from tensorly_stream.incremental.reading import gaps
from tests.estimators.common import assert_same
from tests.reference.incremental import outside
from tests.reference.planted import spectra

MODELS = {"amounts": {}, "counts": {"loss": "poisson"}, "gaps": {"absent": "missing"}}
all_models = pytest.mark.parametrize("kind", MODELS)


def samples(kind, rank=3, seed=0):
    """Return 24 samples along the first mode."""
    rng = np.random.default_rng(seed)
    X = np.moveaxis(spectra((12, 10, 24), rank, rng), 2, 0)
    if kind == "counts":
        return rng.poisson(30 * X)
    X = X + rng.normal(0, 0.01, X.shape)
    return np.where(rng.random(X.shape) < 0.2, np.nan, X) if kind == "gaps" else X


def new_model(kind="amounts", **params):
    return IncrementalParafac(**{"rank": 3, "sample_mode": 0, "random_state": 0} | MODELS[kind] | params)


@all_models
@pytest.mark.parametrize("params", [{}, {"normalize_factors": False}, {"window": 12}])
def test_rows_rebuild_samples_and_scores_are_the_residuals(kind, params):
    X = samples(kind)
    model = new_model(kind, **params).fit(X[:16])
    rows, (weights, factors) = model.transform(X[16:]), model.decomposition_
    rebuilt = model.inverse_transform(rows)
    np.testing.assert_allclose(rebuilt, tl.cp_to_tensor((weights, [rows, *factors[1:]])), atol=1e-9)
    expected = -np.sqrt(np.nansum((X[16:] - rebuilt) ** 2, axis=(1, 2)))
    assert np.linalg.norm(expected) < 0.4 * np.sqrt(np.nansum(X[16:] ** 2.0))
    for given in X[16:], sparse.COO.from_numpy(X[16:], fill_value=np.nan if kind == "gaps" else 0):
        np.testing.assert_allclose(model.score_samples(given), expected, rtol=1e-6)
    np.testing.assert_allclose(model.score_samples(X[16]), expected[:1], rtol=1e-6)
    if kind == "gaps":
        assert model.score(X[16:]) == pytest.approx(-np.sqrt(np.nanmean((X[16:] - rebuilt) ** 2)))
    elif kind == "amounts":
        assert model.score(X[16:]) == pytest.approx(np.linalg.norm(rebuilt) / np.linalg.norm(X[16:]))


@all_models
def test_a_table_of_samples_gets_the_scores_of_its_tensor(kind):
    X = samples(kind)
    rows = pd.DataFrame(np.argwhere(np.ones(X.shape)), columns=["sample", "a", "b"]).assign(value=X.ravel())
    model = new_model(kind, modes=["sample", "a", "b"], value="value", sample_mode="sample")
    model.fit(rows[rows["sample"] < 16])
    held_out = rows[rows["sample"] >= 16]
    np.testing.assert_allclose(model.score_samples(held_out), model.score_samples(X[16:]), rtol=1e-6)
    assert model.score(held_out) == pytest.approx(model.score(X[16:]))


@all_models
@pytest.mark.parametrize("n_folds", [2, 5])
def test_a_search_scores_the_held_out_samples(kind, n_folds):
    search = GridSearchCV(new_model(kind), {"rank": [1, 2, 3]}, cv=n_folds).fit(samples(kind))
    assert (np.diff(search.cv_results_["mean_test_score"]) > 0).all()


@pytest.mark.parametrize("kind", ["amounts", "gaps"])
@pytest.mark.parametrize("non_negative", [False, True])
def test_transform_with_a_mask_never_looks_at_the_hidden_cells(kind, non_negative):
    X = samples("amounts")
    model = new_model(kind, non_negative=non_negative).fit(X[:16])
    is_seen = np.random.default_rng(0).random(X[16:].shape) < 0.6
    spoilt = np.where(is_seen, X[16:], 1e3)
    rows = model.transform(spoilt, mask=is_seen)
    np.testing.assert_allclose(rows, model.transform(X[16:]), atol=0.02)
    np.testing.assert_allclose(model.transform(spoilt[0], mask=is_seen[0]), rows[:1])
    np.testing.assert_allclose(model.transform(np.ma.array(spoilt, mask=~is_seen)), rows)
    assert (model.score_samples(spoilt, mask=is_seen) > -0.2).all()
    assert np.isnan(model.score_samples(spoilt, mask=0 * is_seen)).all()


def test_columns_have_names_and_the_choice_of_output_lasts():
    X, names = samples("amounts"), ["incrementalparafac0", "incrementalparafac1", "incrementalparafac2"]
    pipeline = make_pipeline(new_model(), StandardScaler()).set_output(transform="pandas")
    assert clone(pipeline).fit_transform(X).columns.tolist() == names
    assert pipeline.fit(X).get_feature_names_out().tolist() == names
    model = pickle.loads(pickle.dumps(pipeline[0]))
    rebuilt = model.inverse_transform(model.transform(X))
    assert model.set_output(transform="polars").transform(X).columns == names
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), rebuilt)
    with sklearn.config_context(transform_output="pandas"):
        assert isinstance(new_model().fit_transform(X), pd.DataFrame)
    with pytest.raises(ValueError, match="a row of 3 numbers"):
        model.inverse_transform(np.ones((2, 4)))


@pytest.mark.parametrize("mode", [0, 1])
def test_a_first_sample_is_never_taken_for_a_matrix(mode):
    X, model = np.moveaxis(samples("amounts"), 0, mode), new_model(sample_mode=mode)
    with pytest.raises(ValueError, match="one sample, or a matrix of several"):
        model.partial_fit(X.take(0, mode), append=mode)
    model.partial_fit(X.take([0], mode), append=mode).partial_fit(X.take(1, mode), append=mode)
    assert model.shape_ == X.take([0, 1], mode).shape


@all_models
@pytest.mark.parametrize("window", [None, 9])
def test_partial_fit_appends_samples(kind, window):
    X, plain, model = samples(kind), new_model(kind, window=window), new_model(kind, window=window)
    for part in X[:3], X[3:6], X[6], X[7:9], X[9:]:
        plain.partial_fit(part, append=0)
        model.partial_fit(part)
    assert_same(plain, model)


def test_a_tensor_of_the_grown_shape_is_not_taken_for_samples():
    X = samples("amounts")
    assert new_model().fit(X[:9]).partial_fit(outside(X, (9,))).shape_ == X.shape


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_slices_with_gaps_get_the_rows_of_least_squares(mode, non_negative, kind, monkeypatch):
    monkeypatch.setattr(gaps, "_MOST_NUMBERS", 25)  # Four slices at a time.
    rng = np.random.default_rng(0)
    model = IncrementalParafac(3, non_negative=non_negative, random_state=0).fit(rng.random((9, 8, 10)))
    new = rng.normal(size=model.shape_) * (rng.random(model.shape_) < 0.7)
    is_seen = rng.random(model.shape_) < 0.5
    slices, flags = np.moveaxis(new, mode, 0), np.moveaxis(is_seen, mode, 0)
    slices[1] = flags[2] = flags[5] = 0
    flags[5, 3, :2] = 1  # Too few cells to decide the row.
    weights, factors = model.decomposition_
    design = tl.tenalg.khatri_rao(factors, weights, skip_matrix=mode)
    rows = model.transform(kind(new), mode, mask=kind(is_seen))
    assert not rows[[1, 2]].any()
    for row, values, seen in zip(rows, slices, flags, strict=True):
        if seen.any():
            best = (nnls if non_negative else np.linalg.lstsq)(design[seen.ravel()], values[seen])[0]
            np.testing.assert_allclose(design[seen.ravel()] @ row, design[seen.ravel()] @ best, atol=1e-7)
