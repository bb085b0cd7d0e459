"""What the two solvers compute."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sparse
import tensorly as tl
from hypothesis import given
from hypothesis import strategies as st
from tensorly.tenalg import khatri_rao

from tensorly_stream import IncrementalParafac, datasets, metrics, sparse_parafac
from tensorly_stream.incremental.squared import past, problem
from tensorly_stream.incremental.squared.factor import Factor
from tensorly_stream.models.squared.pruning import least_missed
from tests.reference.incremental import block, inparten2, low_rank, outside

FLIGHTS = datasets.load_flights()
both_solvers = pytest.mark.parametrize("solver", ["summary", "inparten2"])


def dense(model):
    return tl.cp_to_tensor(model.decomposition_)


def grow(model, X, shapes):
    for old, shape in zip([(0,), *shapes], shapes, strict=False):
        model.partial_fit(sparse.COO(outside(X[block(shape)], old)))
    return model


@pytest.mark.parametrize(
    ("old", "shape", "time", "density"),
    [
        ((8, 7, 6), (8, 7, 9), 2, 0.5),
        ((8, 7, 6), (11, 9, 8), 2, 0.5),  # Eq. 5.1
        ((8, 7, 6), (11, 9, 6), 2, 0.5),  # Eq. 5.2
        ((8, 7, 6), (11, 7, 6), 0, 0.5),
        ((8, 7), (11, 9), 1, 0.5),
        ((5, 4, 6, 3), (6, 6, 7, 5), 3, 0.5),
        ((900, 7, 6), (905, 7, 7), 2, 0.02),  # Most rows get no entry.
    ],
)
@pytest.mark.parametrize("kind", [sparse.COO, np.asarray])
def test_inparten2_equals_its_twin(old, shape, time, density, kind):
    X = sparse.random(shape, density=density, random_state=0).todense()
    model = IncrementalParafac(3, solver="inparten2", n_iter_max=6, update_tol=0, random_state=0)
    before = model.fit_transform(X[block(old)])
    model.partial_fit(kind(outside(X, old)))
    expected = inparten2(before, outside(X, old), time, 6)
    np.testing.assert_allclose(dense(model), tl.cp_to_tensor((None, expected)), atol=1e-10)


def test_an_addition_to_old_cells_is_als_on_the_old_model_plus_the_entries():
    X, added = (sparse.random((900, 7, 6), nnz=n, random_state=n) for n in (5000, 100))
    model = IncrementalParafac(3, solver="inparten2", n_iter_max=4, update_tol=0, forgetting=0.5)
    factors = model.set_params(random_state=0).fit_transform(X).factors
    target = dense(model) * 0.5 + added.todense()
    model.partial_fit(added, accumulate=True)
    for mode in [2, 0, 1] + [0, 1, 2] * 4:
        factors[mode] = tl.unfold(target, mode) @ np.linalg.pinv(khatri_rao(factors, skip_matrix=mode).T)
    np.testing.assert_allclose(dense(model), tl.cp_to_tensor((None, factors)), atol=1e-10)


@both_solvers
@pytest.mark.parametrize("shape", [(30, 24), (30, 24, 18), (15, 12, 9, 12)])
def test_a_low_rank_tensor_grown_in_all_modes_is_recovered(solver, shape):
    X = low_rank(shape, 3)
    shapes = [tuple(size * step // 6 for size in shape) for step in range(3, 7)]
    model = grow(IncrementalParafac(3, solver=solver, random_state=0), X, shapes)
    assert model.shape_ == shape
    assert metrics.relative_error(model.decomposition_, X) < 1e-5


@both_solvers
@pytest.mark.parametrize("non_negative", [False, True])
def test_fit_equals_sparse_parafac(solver, non_negative):
    X, options = (
        sparse.random((9, 8, 7), density=0.3, random_state=0),
        {"non_negative": non_negative, "random_state": 0},
    )
    model = IncrementalParafac(3, solver=solver, **options).fit(X)
    np.testing.assert_allclose(dense(model), tl.cp_to_tensor(sparse_parafac(X, 3, **options)), atol=1e-12)


def with_late_pattern():
    """Return a noisy tensor with two lasting patterns, a weak early one and a strong late one."""
    rng = np.random.default_rng(0)
    a, b = (np.repeat(np.eye(4), size, axis=0) * (1 + rng.random((4 * size, 4))) for size in (8, 6))
    c = (1 + rng.random((40, 4))) * [3, 2, 1, 2]
    c[10:, 2] = c[:10, 3] = 0
    X = tl.cp_to_tensor((None, [a, b, c]))
    return X + rng.normal(0, 0.2, X.shape), a / np.linalg.norm(a, axis=0)


@pytest.mark.parametrize("non_negative", [False, True])
def test_a_new_pattern_replaces_the_weakest_and_the_others_keep_their_places(non_negative):
    X, patterns = with_late_pattern()
    model = IncrementalParafac(3, non_negative=non_negative, random_state=0).fit(X[..., :10])
    places = (patterns.T @ model.decomposition_.factors[0]).argmax(axis=1)
    for time in range(10, 40):
        likeness = patterns.T @ model.partial_fit(X[..., time], append=2).decomposition_.factors[0]
        assert likeness[[0, 1], places[:2]].min() > 0.99
    assert likeness[3, places[2]] > 0.99
    full = sparse_parafac(X, 3, random_state=0)
    assert metrics.relative_error(model.decomposition_, X) < metrics.relative_error(full, X) + 0.005


@both_solvers
def test_forgetting_multiplies_the_past_at_each_call(solver):
    X = low_rank((9, 8, 9), 2)
    model = IncrementalParafac(2, solver=solver, forgetting=0.5, random_state=0)
    for part in np.split(X, 3, axis=2):
        model.partial_fit(part, append=2)
    model.partial_fit(X[..., :0], append=2)
    np.testing.assert_allclose(dense(model), X * np.repeat([0.125, 0.25, 0.5], 3), atol=1e-5)


@both_solvers
@pytest.mark.parametrize("non_negative", [False, True])
def test_a_long_forgetful_stream_stays_finite_and_current(solver, non_negative):
    model = IncrementalParafac(2, solver=solver, forgetting=1e-3, non_negative=non_negative, random_state=0)
    for step in range(130):
        X = sparse.COO([[step * 7, step * 7 + 1], [step % 5] * 2], [3.0, 4.0], (1000, 5))
        model.partial_fit(X, accumulate=True)
        # The paper's update cannot take up a pattern that shares no row with those that it has.
        assert metrics.fitness(model.decomposition_, X) > (0.99 if solver == "summary" else -0.01)


@both_solvers
def test_accumulate_adds_to_cells(solver):
    X = low_rank((9, 8, 7), 2)
    model = IncrementalParafac(2, solver=solver, random_state=0).fit(X[:6])
    np.testing.assert_allclose(dense(model.partial_fit(X[:6], accumulate=True)), 2 * X[:6], atol=1e-5)
    model.partial_fit(X + outside(X, (6,)) * 2, accumulate=True)
    np.testing.assert_allclose(dense(model), 3 * X, atol=1e-5)


@both_solvers
@pytest.mark.parametrize("non_negative", [False, True])
def test_scale_does_not_matter_and_non_negative_holds(solver, non_negative):
    X = sparse.random((900, 12, 8), density=0.02, random_state=0).todense()
    shapes = [(600 + 50 * step, 6 + step, 2 + step) for step in range(7)]
    found = []
    for scale in 1, 1e-9, 1e9:
        model = IncrementalParafac(3, solver=solver, non_negative=non_negative, random_state=0)
        cp = grow(model, X * scale, shapes).decomposition_
        assert not non_negative or min(part.min() for part in (cp.weights, *cp.factors)) >= 0
        found.append(metrics.fitness(cp, X * scale))
    np.testing.assert_allclose(found, found[0], atol=1e-7)


def test_rows_without_entries_get_the_same_values_as_if_they_were_solved_for(monkeypatch):
    X = sparse.random((2000, 9, 12), density=0.01, random_state=0)

    def run():
        model = IncrementalParafac(3, random_state=0)
        for time in range(0, 12, 2):
            model.partial_fit(X[..., time : time + 2], append=2)
        return dense(model)

    lazy = run()
    monkeypatch.setattr(
        problem, "_rows_to_hold", lambda used, size: np.r_[used, np.setdiff1d(range(size), used)]
    )
    np.testing.assert_allclose(lazy, run(), atol=1e-9)


@pytest.mark.parametrize("shape", [(9, 8, 400), (9, 400), (12, 1, 11, 400), (2, 2, 400)])
@pytest.mark.parametrize("rank", [2, 9])
def test_sweeps_in_a_kernel_equal_those_in_python(shape, rank, monkeypatch):
    X = np.random.default_rng(0).normal(size=shape)

    def run():
        model = IncrementalParafac(rank, n_iter_max=3, update_tol=0, random_state=0).fit(X[..., :397])
        model.partial_fit(X[..., 397:], append=-1)
        return dense(model), model.errors_

    fused, errors = run()
    monkeypatch.setattr(past, "_MOST_IN_KERNEL", -1)
    plain, plain_errors = run()
    np.testing.assert_allclose(fused, plain, atol=1e-6)
    np.testing.assert_allclose(errors[-1], plain_errors[-1], atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from([0, 1, 2, 5, 40])), max_size=40))
def test_a_factor_equals_a_plain_matrix(steps):
    rng = np.random.default_rng(0)
    factor, plain = Factor.empty(8), np.zeros((0, 8))
    for n_added, n_set in steps:
        plain = np.pad(plain, [(0, n_added), (0, 0)])
        rows = rng.permutation(len(plain))[:n_set]
        values, scale = rng.normal(size=(len(rows), 8)), rng.uniform(0.9, 1.1, 8)
        mix = np.linalg.qr(rng.normal(size=(8, 8)))[0]
        change = factor.changed(len(plain), rows, values, mix, scale, np.eye(8))
        change.apply()
        factor, plain = change.factor, plain @ mix
        plain[rows] = values
        plain *= scale
        assert len(factor.counts) <= 16
    np.testing.assert_allclose(
        factor.take(np.arange(len(plain) + 1)), np.pad(plain, [(0, 1), (0, 0)]), atol=1e-10
    )


@pytest.mark.parametrize(("shape", "non_negative"), [((20, 20), True), ((9, 9, 9), False)])
def test_a_close_view_is_not_polished_for_ever(shape, non_negative, monkeypatch):
    X, sweeps, sweep = np.random.default_rng(0).random(shape), [], past.PastALS.sweep
    model = IncrementalParafac(64, non_negative=non_negative, random_state=0).fit(X)
    monkeypatch.setattr(past.PastALS, "sweep", lambda *args: sweeps.append(1) or sweep(*args))
    assert metrics.fitness(model.partial_fit(X.T, accumulate=True).decomposition_, X + X.T) > 0.995
    assert len(sweeps) < 400


def test_redundant_components_leave_together(monkeypatch):
    rows = pd.DataFrame(np.random.default_rng(0).geometric(0.3, (2_000, 2)), columns=["a", "b"])
    model, inverted, invert = IncrementalParafac(64, modes=["a", "b"], random_state=0), [], np.linalg.inv
    monkeypatch.setattr(np.linalg, "inv", lambda matrix: inverted.append(1) or invert(matrix))
    model.fit(rows[:1_000]).partial_fit(rows[1_000:])
    assert len(inverted) < 10
    assert metrics.fitness(model.to_frames(), rows) > 0.999


@both_solvers
def test_a_small_addition_never_erases_the_past(solver):
    model = IncrementalParafac(2, solver=solver, modes=["user", "item"], value="stars", random_state=0)
    rows = pd.DataFrame({"user": ["ann", "bo"], "item": ["tea", "jam"], "stars": [500, 1]})
    np.testing.assert_allclose(
        model.partial_fit(rows[:1]).partial_fit(rows[1:]).predict(rows), [500, 1], 1e-5
    )


@pytest.mark.parametrize(("solver", "gap"), [("summary", 0.05), ("inparten2", 0.5)])
@pytest.mark.parametrize("modes", [["carrier", "dest"], ["origin", "carrier", "dest"]])
@pytest.mark.parametrize("by", ["row", "carrier", "dest"])
def test_any_way_of_cutting_a_table_comes_close_to_one_fit(solver, gap, modes, by):
    flights = FLIGHTS[: 150 if by == "row" else 3000].rename_axis("row")
    model = IncrementalParafac(10, solver=solver, modes=modes, random_state=0)
    for _, rows in flights.groupby(by):
        model.partial_fit(rows)
    updated = metrics.fitness(model.to_frames(), flights)
    assert updated > metrics.fitness(model.fit(flights).to_frames(), flights) - gap


@pytest.mark.parametrize("seed", range(3))
def test_lasting_patterns_keep_their_places_while_the_past_fades(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.random((30, 3)) ** 4, rng.random((20, 3)) ** 4
    model, places = IncrementalParafac(3, non_negative=True, forgetting=0.9, random_state=0), []
    for _ in range(300):
        model.partial_fit((a * rng.random(3) @ b.T + rng.normal(0, 0.02, (30, 20)))[..., None], append=2)
        places.append(tuple((model.decomposition_.factors[0].T @ a).argmax(axis=0)))
    assert len(set(places[20:])) == 1


@pytest.mark.parametrize("non_negative", [False, True])
def test_a_large_batch_on_new_rows_gets_all_the_components_that_it_needs(non_negative):
    rng = np.random.default_rng(0)
    early, X = rng.random((6, 6, 6)) / 100, np.zeros((30, 30, 30))
    X[6:, 6:, 6:] = tl.cp_to_tensor((None, [np.repeat(np.eye(8), 3, axis=0) * (1 + rng.random((24, 8)))] * 3))
    model = IncrementalParafac(8, non_negative=non_negative, random_state=0).fit(early).partial_fit(X)
    assert metrics.fitness(model.decomposition_, X) > 0.99


@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("size", [1e4, 1e9, 1e12])
def test_one_huge_value_costs_one_component(size, non_negative):
    table = FLIGHTS[:60_000].assign(week=FLIGHTS["time"].dt.day_of_year // 7, value=1.0)
    usual, params = table.copy(), {"modes": ["carrier", "dest", "week"], "value": "value", "random_state": 0}
    table.loc[40_000, "value"] = size
    model = IncrementalParafac(6, non_negative=non_negative, **params)
    for _, rows in table.groupby("week"):
        model.partial_fit(rows)
    weights, frames = model.to_frames()
    assert weights.max() == pytest.approx(size, rel=0.01)
    others = metrics.fitness((np.where(weights < weights.max(), weights, 0), frames), usual)
    assert others > metrics.fitness(IncrementalParafac(5, **params).fit(usual).to_frames(), usual) - 0.03


@pytest.mark.parametrize("seed", range(3))
def test_inparten2_does_not_run_away_on_collinear_factors(seed):
    X = tl.cp_to_tensor((None, list(1 + np.random.default_rng(seed).random((4, 12, 3)))))
    model = grow(IncrementalParafac(3, solver="inparten2", random_state=0), X, [(10,) * 4, X.shape])
    assert metrics.relative_error(model.decomposition_, X) < 0.01


def test_transform_is_finite_after_a_long_silence():
    X = low_rank((9, 8, 7), 2)
    model = IncrementalParafac(2, forgetting=1e-40, random_state=0).fit(X)
    before = model.transform(X)
    for _ in range(5):
        model.partial_fit(X[..., :0], append=2)
    np.testing.assert_allclose(model.transform(X), before * 1e200)


@given(st.integers(0, 99), st.integers(0, 5))
def test_the_least_missed_components_are_those_of_a_plain_search(seed, count):
    factors = list(np.random.default_rng(seed).normal(size=(3, 4, 6)))
    grams, left = [factor.T @ factor for factor in factors], list(range(6))
    rows, others = factors[0], khatri_rao(factors[1:])

    def without(gone):
        rest = [component for component in left if component != gone]
        return np.linalg.lstsq(others[:, rest], others[:, left] @ rows.T)[:2]

    for _ in range(count):
        gone = min(left, key=lambda component: without(component)[1].sum())
        rows = without(gone)[0].T
        left.remove(gone)
    assert least_missed(grams, 0, 6, count, 0.0).tolist() == sorted({*range(6)} - {*left})


@pytest.mark.parametrize("seed", range(10))
def test_values_of_every_magnitude_are_fitted_or_refused_by_name(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers([2000, 10], size=(80, 2))).assign(x=10.0 ** rng.uniform(-90, 90, 80))
    model, messages = IncrementalParafac(8, modes=[0, 1], value="x", non_negative=True, random_state=0), []
    for start in range(0, 80, 2):
        try:
            model.partial_fit(table[start : start + 2])
        except ValueError as error:
            messages.append(str(error))
        assert np.isfinite(model.decomposition_.weights).all()
    assert all("orders of magnitude" in message for message in messages)


def test_the_public_components_never_grow_to_cancel_each_other():
    a, b = np.eye(4)[:2]
    # No best fit of rank 2 exists: ALS approaches this tensor with two components that grow for ever.
    X = sum(np.einsum("i,j,k", *vectors) for vectors in ((a, a, b), (a, b, a), (b, a, a)))
    X[3, 3, 3] = X[2, 2, 2] = 0.3
    model = IncrementalParafac(2, n_iter_max=20, update_tol=0, random_state=0).fit(X)
    for _ in range(60):
        model.partial_fit(X, accumulate=True)
    assert model.decomposition_.weights.max() < 2 * np.linalg.norm(61 * X)


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_come_scattered_over_old_slices_get_a_wider_summary(seed):
    X = low_rank((30, 25, 20), 4, seed)
    table = pd.DataFrame(np.argwhere(X)).assign(x=X[X != 0])
    params = {"modes": [0, 1, 2], "value": "x", "random_state": seed}
    model, narrow = IncrementalParafac(4, **params), IncrementalParafac(4, summary_rank=8, **params)
    for _, rows in table.groupby(np.random.default_rng(seed).integers(10, size=len(table))):
        model = pickle.loads(pickle.dumps(model.partial_fit(rows)))
        narrow.partial_fit(rows)
    errors = [metrics.relative_error(each.decomposition_, X) for each in (model, narrow)]
    assert errors[0] < 0.6 * errors[1]

    in_order = IncrementalParafac(4, **params)
    for _, rows in table.sort_values(2, kind="stable").groupby(np.arange(len(table)) // 400):
        in_order.partial_fit(rows)
    assert in_order._state.settings.summary_rank == 8
