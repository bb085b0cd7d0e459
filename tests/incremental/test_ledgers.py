"""`IncrementalParafac` under both losses, and `score` under all three."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, KFold

from tensorly_stream import IncrementalParafac, load, sparse_parafac
from tensorly_stream.incremental.ledgers import treatments
from tests.models.common import (
    COLUMNS,
    MISSING,
    POISSON,
    both,
    counts,
    data,
    events_of,
    readings,
    rmse,
    rows_of,
)

pytestmark = pytest.mark.filterwarnings("error")


def new_model(rank=4, **params):
    return IncrementalParafac(rank, random_state=0, **COLUMNS | params)


@both
def test_fit_is_sparse_parafac(kind):
    X = data(kind)
    model = IncrementalParafac(4, **kind, random_state=0).fit(X)
    expected = sparse_parafac(X, 4, **kind, random_state=0).to_tensor()
    np.testing.assert_allclose(model.decomposition_.to_tensor(), expected, atol=1e-9)
    np.testing.assert_allclose(model.predict(np.argwhere(np.ones(X.shape))), expected.ravel(), atol=1e-9)


def test_growth_in_two_modes_keeps_most_of_a_full_fit_s_gain():
    rows = events_of(counts()[0])
    test, train = rows[:1000], rows[1000:]
    model = new_model(**POISSON)
    for _, batch in train.groupby(np.maximum(train["c"] // 2, train["a"] // 5)):
        model.partial_fit(batch)
    assert model.score(test) > 0.9 * new_model(**POISSON).fit(train).score(test) > 0
    assert model.decomposition_.to_tensor().sum() == pytest.approx(len(train))


def test_poisson_components_keep_their_positions():
    rows = events_of(counts()[0])
    model = new_model(**POISSON).fit(rows[:3000])
    before = model.decomposition_.factors[2]
    after = model.partial_fit(rows[3000:]).decomposition_.factors[2]
    assert (before * after).sum(axis=0).min() > 0.95


def test_appended_slices_are_filled_and_the_store_of_entries_is_bounded(monkeypatch):
    monkeypatch.setattr(treatments, "STORE_SIZE", 1500)
    X, truth = readings((30, 25, 24))
    model = IncrementalParafac(4, **MISSING, random_state=0).fit(X[..., :8])
    for k in range(8, 24):
        model.partial_fit(X[..., k], append=2)
    assert rmse(model.decomposition_.to_tensor() - truth) < 0.1
    assert model._state.model.store.n_entries < 1700
    assert model.partial_fit(truth, accumulate=True)._state.model.store.n_entries == 1500


@both
def test_forgetting_follows_a_change(kind):
    old, new = (rows_of((counts if kind == POISSON else readings)(seed=seed)[0]) for seed in (0, 1))
    models = [new_model(**kind, forgetting=forgetting).fit(old) for forgetting in (1.0, 0.3)]
    for model in models * 4:
        model.partial_fit(new)
    assert models[1].score(new) > models[0].score(new)


def test_readings_that_fade_leave_the_latest_well_filled_and_the_store_short():
    X, truth = readings((12, 10, 600), seen=0.5)
    model = IncrementalParafac(4, **MISSING, forgetting=0.9, random_state=0).fit(X[..., :20])
    for k in range(20, 600):
        model.partial_fit(X[..., k], append=2)
    errors = model.decomposition_.to_tensor() - truth
    assert rmse(errors[..., -10:]) < 0.1
    assert rmse(errors[..., :20]) < 1.1 * truth.std()
    assert model._state.model.store.n_entries < (~np.isnan(X[..., -80:])).sum()


@both
def test_transform_gives_a_known_slice_its_own_row(kind):
    X = data(kind)
    model = IncrementalParafac(3 + (kind == POISSON), **kind, random_state=0).fit(X)
    before = pickle.dumps(model)
    np.testing.assert_allclose(model.transform(X), model.decomposition_.factors[2], atol=0.01)
    assert pickle.dumps(model) == before


def test_an_unknown_label_is_an_average_one():
    model = new_model(**MISSING).fit(rows_of(readings()[0]))
    values = model.predict({"a": [*range(30), -1], "b": [3] * 31, "c": [2] * 31})
    assert values[-1] == pytest.approx(values[:-1].mean())


@both
def test_a_saved_model_goes_on_bit_for_bit(kind, tmp_path):
    rows = rows_of(data(kind))
    model = new_model(**kind, forgetting=0.9)
    for _, batch in rows.groupby(rows["c"] // 3):
        twin = (
            load(tmp_path / "model") if (tmp_path / "model").exists() else new_model(**kind, forgetting=0.9)
        )
        model.partial_fit(batch).save(tmp_path / "model")
        np.testing.assert_array_equal(twin.partial_fit(batch).predict(rows), model.predict(rows))


@both
def test_a_refused_call_changes_nothing(kind):
    model = new_model(**kind).fit(rows_of(data(kind)))
    before = pickle.dumps(model)
    bad = pd.DataFrame({"a": [77, 78], "b": 0, "c": 0, "value": [1, -1 if kind == POISSON else np.inf]})
    with pytest.raises(ValueError, match="row 1"):
        model.partial_fit(bad)
    assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match="has been changed"):
        model.set_params(loss="squared", absent="zero").partial_fit(bad[:1])
    with pytest.raises(ValueError, match="solver='inparten2' fits only"):
        new_model(**kind, solver="inparten2").fit(bad[:1])


@pytest.mark.parametrize("kind", [{}, POISSON, MISSING], ids=["squared", "poisson", "missing"])
def test_a_grid_search_picks_the_planted_rank(kind):
    rows = rows_of(readings(rank=4)[0]) if kind == MISSING else events_of(counts()[0])
    search = GridSearchCV(
        new_model(**kind), {"rank": [2, 3, 4, 12]}, cv=KFold(3, shuffle=True, random_state=0)
    )
    scores = search.fit(rows).cv_results_["mean_test_score"]
    assert scores[0] < scores[1] < scores[2]
    # Surplus components of missing cells die, and then the two highest ranks are one model.
    assert scores[3] == pytest.approx(scores[2], rel=0.02) if kind == MISSING else scores[3] < scores[2]


@pytest.mark.parametrize("batch", [200, 10_000])
def test_patterns_that_the_first_readings_cannot_show_are_found_later(batch):
    rng = np.random.default_rng(0)
    truth = 3 + rng.normal(size=(100, 2)) @ rng.normal(size=(2, 80)) / 2
    i, j = (rng.integers(0, size, 21_000) for size in truth.shape)
    rows = pd.DataFrame({"i": i, "j": j, "value": rng.normal(truth[i, j], 0.1)})
    model = IncrementalParafac(6, modes=["i", "j"], value="value", absent="missing", random_state=0)
    cuts = [0, 100, 200, 300, *range(400, 20_000, batch), 20_000]
    for first, last in pairwise(cuts):
        model.partial_fit(rows[first:last])
    assert -model.score(rows[20_000:]) < truth.std() / 3


@pytest.mark.parametrize("huge", [1e7, 1e9])
def test_one_huge_count_leaves_the_other_cells_as_they_were(huge):
    rng = np.random.default_rng(0)
    rates = np.einsum("ir,jr,kr->ijk", *(rng.uniform(1, 2, (size, 2)) for size in (12, 10, 9)))
    counts = rng.poisson(rates).astype(float)
    counts[0, 0, 4] += huge
    model = IncrementalParafac(3, loss="poisson", random_state=0).fit(counts[:, :, :4])
    for step in range(4, 9):
        model.partial_fit(counts[:, :, step], append=2)
    assert np.median(abs(model.decomposition_.to_tensor() / rates - 1)) < 0.15
