"""`IncrementalParafac` as users call it, and what they trip over."""

import itertools
import pickle
import signal
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sparse
import tensorly as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from tensorly.tenalg import khatri_rao

from tensorly_stream import IncrementalParafac, metrics
from tensorly_stream.incremental.squared.factor import Change
from tests.estimators.common import assert_same
from tests.incremental.test_updates import both_solvers, dense
from tests.reference.incremental import low_rank, outside

X = low_rank((14, 13, 12), 3)
RATINGS = pd.DataFrame({"user": [*"bbaa"], "item": [*"xyxy"], "week": 1, "stars": [2, 4, 1, 2]})

# Only a long mode has its rows written in place.
MANY_RATINGS = pd.DataFrame({"user": [*map(str, range(400))], "item": "x", "week": 1, "stars": 2.0})


def ratings_model(rank=1, **params):
    return IncrementalParafac(rank, modes=["user", "item", "week"], value="stars", random_state=0, **params)


@pytest.mark.parametrize("mode", [0, 1, -1])
@pytest.mark.parametrize("n_slices", [1, 10])
@pytest.mark.parametrize("non_negative", [False, True])
def test_transform_is_least_squares(mode, n_slices, non_negative):
    model = IncrementalParafac(3, non_negative=non_negative, random_state=0).fit(X)
    before = pickle.dumps(model)
    weights, factors = model.decomposition_
    new = np.random.default_rng(0).normal(size=X.shape).take(range(n_slices), mode)
    basis, solve = (
        khatri_rao(factors, weights, skip_matrix=mode % 3),
        nnls if non_negative else np.linalg.lstsq,
    )
    expected = [solve(basis, row)[0] for row in tl.unfold(new, mode % 3)]
    np.testing.assert_allclose(model.transform(sparse.COO(new), mode), expected, atol=1e-10)
    np.testing.assert_allclose(model.transform(new.take(0, mode), mode), expected[:1], atol=1e-10)
    assert pickle.dumps(model) == before


def test_transform_of_a_table_has_a_row_per_sorted_label():
    model = ratings_model().fit(RATINGS)
    new = pd.DataFrame({"user": [*"zzzcc"], "item": [*"xyqxy"], "week": 1, "stars": [2, 4, 9, 1, 2]})
    expected = model.to_frames()[1][0].rename({"a": "c", "b": "z"})
    for rows in model.transform(new, "user"), model.transform(new):
        pd.testing.assert_frame_equal(rows, expected)
    assert model.labels_[0] == ["a", "b"]
    assert model.transform(RATINGS.assign(week=2)).index.name == "week"
    assert model.transform(RATINGS, -2).index.tolist() == ["x", "y"]
    with pytest.raises(ValueError, match=r"No column.*mode="):
        model.transform(RATINGS)
    with pytest.raises(ValueError, match=r"\['user', 'week'\] all have only new labels"):
        model.transform(new.assign(week=2))


def test_the_middle_of_a_pipeline():
    model, y = IncrementalParafac(3, random_state=0), X[:, 0, 0]
    with pytest.raises(TypeError, match="sample_mode"):
        make_pipeline(model, LinearRegression()).fit(X, y)
    pipeline = make_pipeline(model.set_params(sample_mode=0), LinearRegression()).fit(X[:10], y[:10])
    np.testing.assert_allclose(pipeline.predict(X[10:]), y[10:], atol=1e-5)
    pipeline = make_pipeline(ratings_model(sample_mode="user"), LinearRegression()).fit(RATINGS, [1, 2])
    np.testing.assert_allclose(pipeline.predict(RATINGS[:2]), [2])
    with pytest.raises(ValueError, match="sample_mode must be"):
        ratings_model(sample_mode="users").fit(RATINGS)


def test_a_lone_slice_starts_a_tensor_and_is_never_taken_for_a_matrix():
    model = IncrementalParafac(3, random_state=0)
    with pytest.raises(ValueError, match=r"append=2.*append=1"):
        model.partial_fit(X[:, :, 0], append=-1)
    assert model.partial_fit(X[:, :, 0], append=2).partial_fit(X[:, :, 1], append=-1).shape_ == (14, 13, 2)
    assert IncrementalParafac(3).partial_fit(X[0], append=1).shape_ == (13, 12)
    assert IncrementalParafac(3).partial_fit(X, append=-1).shape_ == X.shape


def test_predict():
    model = IncrementalParafac(3, random_state=0).fit(X)
    cells = np.random.default_rng(0).integers(12, size=(9000, 3))
    np.testing.assert_allclose(model.predict(cells), dense(model)[tuple(cells.T)], atol=1e-12)
    assert model.predict([]).shape == model.predict(cells[:0]).shape == (0,)
    model = ratings_model().fit(RATINGS)
    np.testing.assert_allclose(model.predict(RATINGS.assign(user=[*"bbaq"])), [2, 4, 1, 0])
    np.testing.assert_allclose(model.predict([[1, 1, 0]]), [4])


def test_an_array_is_a_table_if_modes_are_given():
    table = np.array([[10, 7, 2.0], [20, 7, 4.0]])
    model = IncrementalParafac(1, modes=[0, 1], value=2).fit(table)
    assert model.labels_ == [[10, 20], [7]]
    np.testing.assert_allclose(model.predict(table[:, :2]), [2, 4])


@both_solvers
def test_new_labels_are_sorted_and_learn_while_old_rows_stay(solver):
    model = ratings_model(solver=solver).partial_fit(RATINGS[:0]).partial_fit(RATINGS)
    later = pd.DataFrame({"user": [*"ddcc"], "item": [*"xyxy"], "week": 1, "stars": [3, 6, 4, 8]})
    model.partial_fit(later).partial_fit(RATINGS[:0])
    assert model.labels_ == [[*"abcd"], [*"xy"], [1]]
    np.testing.assert_allclose(model.predict(later), later["stars"])


@both_solvers
def test_a_slice_that_has_only_new_users_is_learnt(solver):
    later = RATINGS.assign(user=[*"ddcc"], week=2, stars=RATINGS["stars"] * 10)
    model = ratings_model(solver=solver).fit(RATINGS).partial_fit(later)
    np.testing.assert_allclose(model.predict(later), later["stars"], rtol=0.05)


def test_row_order_makes_no_difference():
    table = pd.DataFrame(np.random.default_rng(0).integers(1, 9, (300, 4)), columns=RATINGS.columns)
    models = [ratings_model(3), ratings_model(3)]
    for _, batch in table.groupby("week"):
        models[0].partial_fit(batch)
        models[1].partial_fit(batch[::-1])
    assert_same(*models)


@both_solvers
@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize(
    "first", [np.ones((4, 3, 2)), np.zeros((4, 3, 2)), np.zeros((4, 3, 0)), np.ones((1, 1, 1))]
)
def test_a_degenerate_start_is_finite_and_does_not_hold_the_model_back(solver, non_negative, first):
    model = IncrementalParafac(5, solver=solver, non_negative=non_negative, random_state=0).fit(
        sparse.COO(first)
    )
    np.testing.assert_allclose(dense(model), first, atol=1e-6)
    later = outside(low_rank((30, 20, 10), 4, positive=True), first.shape)
    cp = model.partial_fit(later).decomposition_
    np.testing.assert_allclose([np.linalg.norm(factor, axis=0) for factor in cp.factors], 1)
    assert metrics.fitness(cp, later) > 0.8


@pytest.mark.parametrize(
    ("method", "data", "options", "message"),
    [
        ("partial_fit", X, {}, "inside the block.*append=mode.*accumulate=True"),
        ("partial_fit", X[..., :2], {}, "smaller in mode 2.*append=mode"),
        ("partial_fit", X[:5], {"append": 2}, "smaller in mode 0"),
        ("partial_fit", X[0], {}, "has 3 modes"),
        ("partial_fit", X, {"append": 3}, "append must be"),
        ("partial_fit", X, {"append": True}, "append must be"),
        ("partial_fit", X, {"append": 2, "accumulate": True}, "not both"),
        ("partial_fit", X, {"accumulate": "no"}, "True or False"),
        ("partial_fit", X * np.nan, {"append": 2}, "pass absent=.missing."),
        ("partial_fit", sparse.COO([[0], [0], [10**12]], [1.0], (14, 13, 10**12 + 1)), {}, "mistyped"),
        ("partial_fit", RATINGS, {}, "modes is None"),
        ("transform", X[:5], {}, "name it with mode="),
        ("transform", X, {"mode": "user"}, "mode must be"),
        ("predict", [[0, 13, 0]], {}, "Column 1, row 0: 13 is not a whole number from 0 to 12"),
        ("predict", [[0, -1, 0]], {}, "-1 is not a whole number"),
        ("predict", [[0, 0]], {}, "each of 3 modes"),
        ("predict", sparse.COO(X), {}, "array of indices"),
    ],
)
def test_a_refused_call_changes_nothing(method, data, options, message):
    model = IncrementalParafac(3, random_state=0).fit(X)
    before = pickle.dumps(model)
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(model, method)(data, **options)
    assert pickle.dumps(model) == before


def test_tables_cannot_be_appended_nor_fitted_when_empty():
    with pytest.raises(ValueError, match="append is for tensors"):
        ratings_model().partial_fit(RATINGS, append=2)
    with pytest.raises(ValueError, match="no rows"):
        ratings_model().fit(RATINGS[:0])


@pytest.mark.usefixtures("ctrl_c_interrupts")
def test_ctrl_c_while_rows_are_written_leaves_a_whole_model(monkeypatch):
    later = RATINGS.assign(user=[*"ccaa"], week=2)
    model, expected = ratings_model().fit(MANY_RATINGS), ratings_model().fit(MANY_RATINGS).partial_fit(later)
    apply = Change.apply

    def interrupted(change):
        monkeypatch.undo()
        apply(change)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Change, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(later)
    assert_same(model, expected)
    assert pickle.loads(pickle.dumps(model)).n_batches_ == 2


def test_a_lack_of_memory_at_any_line_of_the_writing_changes_nothing():
    later = RATINGS.assign(user=[*"ccaa"], week=2)
    first = pd.concat([MANY_RATINGS, RATINGS.assign(stars=[2, 4, 1, 1e9])])
    model, expected = ratings_model().fit(first), ratings_model().fit(first).partial_fit(later)
    before, countdown = pickle.dumps(model), [0]

    def failing(frame, event, _):
        if frame.f_code.co_name not in ("extend", "apply", "undoing", "_with_room"):
            return None
        countdown[0] -= event == "line"
        if countdown[0] == 0:
            raise MemoryError
        return failing

    for line in itertools.count(1):
        countdown[0], tracer = line, sys.gettrace()
        sys.settrace(failing)
        try:
            model.partial_fit(later)
            break
        except MemoryError:
            assert pickle.dumps(model) == before
        finally:
            sys.settrace(tracer)
    assert line > 30
    assert_same(model, expected)


@both_solvers
def test_small_calls_use_no_memory_in_proportion_to_the_labels(solver):
    table = pd.DataFrame({"user": range(200_000), "item": np.arange(200_000) % 7, "week": 0, "stars": 1.0})
    model = ratings_model(3, solver=solver, n_iter_max=2).fit(table)

    def calls(week):
        batch = table[199_990 - week :].assign(week=week, user=lambda rows: rows["user"] + week)
        return model.partial_fit(batch).predict(batch), model.transform(batch, "week")

    calls(1)
    tracemalloc.start()
    for week in range(2, 10):
        calls(week)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 2


@both_solvers
@settings(max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 3, 40, 400]), min_size=1, max_size=12), st.booleans())
def test_reading_refusals_and_copying_change_nothing_that_follows(solver, sizes, non_negative):
    rng = np.random.default_rng(len(sizes))
    table = pd.DataFrame(rng.integers(1, [3000, 9, 5, 6], (1000, 4)), columns=RATINGS.columns)
    plain, busy = (
        ratings_model(3, solver=solver, non_negative=non_negative, forgetting=0.9) for _ in range(2)
    )
    for size in [400, *sizes]:
        batch = table.sample(size, random_state=rng)
        plain.partial_fit(batch)
        busy = pickle.loads(pickle.dumps(busy.partial_fit(batch)))
        with pytest.raises(ValueError, match="stars"):
            busy.partial_fit(table.assign(user=-1, stars=np.inf))
        cells = np.stack([rng.integers(size, size=9) for size in busy.shape_], axis=1)
        np.testing.assert_allclose(busy.predict(cells), dense(busy)[tuple(cells.T)], atol=1e-9)
    assert_same(plain, busy)


def test_an_update_follows_a_change_of_forgetting():
    changed = ratings_model().fit(RATINGS).set_params(forgetting=0.5)
    assert_same(changed.partial_fit(RATINGS), ratings_model(forgetting=0.5).fit(RATINGS).partial_fit(RATINGS))
    with pytest.raises(ValueError, match="forgetting"):
        changed.set_params(forgetting=7).partial_fit(RATINGS)
