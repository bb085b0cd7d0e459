"""`recommend` is a sort of `predict`, and `similar` finds the labels of one group."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tensorly_stream import ContinuousCP, IncrementalParafac
from tensorly_stream._numerics.scans import row_products
from tensorly_stream.ranking import recommender
from tensorly_stream.ranking.best import Best, Exclusions

MODES = ["user", "item", "shop"]
KINDS = {"squared": {}, "poisson": {"loss": "poisson"}, "missing": {"absent": "missing"}}


def draw(n_rows=6000):
    """Return rows in which users and items belong to three groups, by their numbers."""
    rng = np.random.default_rng(0)
    users = rng.integers(0, 30, n_rows)
    items = 3 * (rng.random(n_rows) ** 2 * 25).astype(int) + users % 3
    columns = {"user": [f"u{user}" for user in users], "item": items, "shop": rng.integers(0, 3, n_rows)}
    return pd.DataFrame(columns).assign(
        time=np.sort(rng.random(n_rows)) * 6, amount=rng.integers(1, 4, n_rows)
    )


ROWS = draw()


def stream(**params):
    return ContinuousCP(3, 1, 4, modes=MODES, value="amount", random_state=0, **params).fit(ROWS[:5000])


def growing(**params):
    model = IncrementalParafac(3, modes=MODES, value="amount", random_state=0, **params)
    return model.fit(ROWS[ROWS["shop"] < 2]).partial_fit(ROWS[ROWS["shop"] == 2])


MODELS = {
    f"stream-{name}": lambda kind=kind: stream(**kind).partial_fit(ROWS[5000:])
    for name, kind in KINDS.items()
}
MODELS |= {f"growing-{name}": lambda kind=kind: growing(**kind) for name, kind in KINDS.items()}
MODELS["stream-paper"] = lambda: stream(solver="sns_vec+").partial_fit(ROWS[5000:])
MODELS["growing-window"] = lambda: growing(window=2)


def assert_sorts_predict(model, X, n, exclude=None):
    found = model.recommend(X, "item", n, exclude)
    assert list(found.columns) == [name for name in [*MODES, "time"] if name == "item" or name in X] + [
        "value"
    ]
    start = 0
    for row in range(len(X)):
        cells = X.iloc[[row]]
        for name, labels in zip(MODES, model.labels_, strict=False):
            cells = cells if name in X else cells.merge(pd.DataFrame({name: list(labels)}), how="cross")
        values = pd.Series(model.predict(cells)).groupby(cells["item"].to_numpy()).sum()
        if exclude is not None:
            values = values.drop(exclude.loc[exclude["user"] == X["user"].iloc[row], "item"], errors="ignore")
        own = found[start : (start := start + min(n, len(values)))]
        assert (own[X.columns] == X.iloc[row]).all(axis=None)
        assert own["item"].is_unique
        np.testing.assert_allclose(own["value"], values.nlargest(n), atol=1e-9)
        np.testing.assert_allclose(own["value"], values[own["item"]], atol=1e-9)
    assert start == len(found)


@pytest.mark.parametrize("name", MODELS)
def test_recommend_is_a_sort_of_predict(name, monkeypatch):
    monkeypatch.setattr(recommender, "_BLOCK_LABELS", 40)
    monkeypatch.setattr(recommender, "_BLOCK_QUERIES", 5)
    model, users = MODELS[name](), ["u3", "new", "u3", *(f"u{n}" for n in range(10, 20))]
    seen = pd.concat([ROWS[:600], pd.DataFrame({"user": ["new", "other", "u3"], "item": [0, 1, 999]})])
    assert_sorts_predict(model, pd.DataFrame({"user": users, "shop": 2}), 5)
    assert_sorts_predict(model, pd.DataFrame({"user": users}), 7, seen[["user", "item"]])
    assert_sorts_predict(model, pd.DataFrame({"user": users[:2]}), 1000, seen[["user", "item"]])


@pytest.mark.parametrize("kind", ["squared", "missing"])
def test_a_time_column_chooses_the_period_or_the_forecast(kind):
    X = pd.DataFrame({"user": "u1", "time": [-5.0, 2.0, 4.5, 5.5, 9.0]})
    assert_sorts_predict(stream(**KINDS[kind]), X, 4)


def test_exclusions_hold_where_both_tables_agree():
    model, X = stream(), pl.DataFrame({"user": ["u0", "u0", "u1"], "shop": [0, 1, 0]})
    first = model.recommend(X, "item", 1)["item"].tolist()
    assert first == [0, 0, 1]
    cell = {"user": ["u0"], "item": [0], "shop": [1]}
    assert (model.recommend(X, "item", 1, cell)["item"] == first).tolist() == [True, False, True]
    assert (model.recommend(X, "item", 1, {"item": [0]})["item"] == first).tolist() == [False, False, True]


def test_a_model_of_tensors_takes_indices():
    X = np.random.default_rng(0).random((4, 50, 3))
    model = IncrementalParafac(2, random_state=0).fit(X)
    dense = model.decomposition_.to_tensor()
    for query in np.array([[2, 1]]), np.array([[2, 0, 1]]), {0: [2], 2: [1]}, {"mode 0": [2], "mode 2": [1]}:
        assert model.recommend(query, 1, 3)["mode 1"].tolist() == np.argsort(-dense[2, :, 1])[:3].tolist()
    best, *others = np.argsort(-dense[2].sum(axis=1))[:3]
    assert model.recommend({0: [2]}, 1, 2, np.array([[2, best, 0]]))["mode 1"].tolist() == others
    assert len(model.similar(7, 1, 5)) == 5


@pytest.mark.parametrize("name", ["stream-squared", "stream-poisson", "growing-squared", "growing-poisson"])
def test_similar_labels_are_of_one_group(name):
    found = MODELS[name]().similar("u4", "user", 100)
    assert sorted(found["user"][:9]) == sorted(f"u{n}" for n in range(1, 30, 3) if n != 4)
    assert found["similarity"].is_monotonic_decreasing
    assert found["similarity"][8] > 0.9 > found["similarity"][9]


@pytest.mark.parametrize("name", ["stream-squared", "growing-squared"])
def test_odd_questions_get_a_clear_answer(name):
    model = MODELS[name]()
    for empty in ROWS[["user"]][:0], {"user": []}:
        assert list(model.recommend(empty, "item").columns) == ["user", "item", "value"]
    assert model.recommend({"user": ["u1"]}, "item", 0).empty
    assert len(model.recommend({"user": ["u1"]}, "item", exclude=ROWS[:0])) == 10
    for call, message in [
        (lambda: model.recommend({"User": ["u1"]}, "item"), "column for some of the modes"),
        (lambda: model.recommend({"user": ["u1"]}, "time"), "mode must be one of"),
        (lambda: model.recommend({"user": [None]}, "item"), "missing"),
        (lambda: model.recommend({"user": ["u1"]}, "item", -1), "n must"),
        (lambda: model.recommend({"user": ["u1"]}, "item", exclude={"user": ["u1"]}), "'item'"),
        (lambda: model.similar("nobody", "user"), "has no label 'nobody'"),
        (lambda: type(model)(**model.get_params()).similar("u1", "user"), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_an_empty_window_has_nothing_to_offer():
    model = ContinuousCP(2, 1, modes=["user", "item"]).advance_to(0)
    assert model.recommend({"user": ["u1"]}, "item", exclude=ROWS).empty
    assert stream().advance_to(100).recommend({"user": ["u1"]}, "item")["value"].eq(0).all()


def test_the_best_of_blocks_are_those_of_a_stable_sort():
    values = np.random.default_rng(0).integers(-5, 5, (7, 300)).astype(float)
    best = Best(7, 45, Exclusions(np.empty(0, int), *np.zeros((2, 7), int)))
    for first in range(0, 300, 70):
        best.offer(values[:, first : first + 70].copy(), 0, first)
    np.testing.assert_array_equal(best.result()[1], np.argsort(-values, kind="stable")[:, :45].ravel())


def test_row_products_against_numpy():
    rng = np.random.default_rng(0)
    stored, vectors = rng.normal(size=(50, 32)), rng.normal(size=(3, 16))
    rows, choice = rng.integers(0, 50, 200_000), rng.integers(0, 3, 200_000, np.uint8)
    expected = (stored[:, 8:24] @ vectors.T)[rows, choice]
    np.testing.assert_allclose(row_products(stored, rows, vectors, 8, choice), expected)
    np.testing.assert_allclose(row_products(stored, rows[:9], vectors[0]), stored[rows[:9], :16] @ vectors[0])
