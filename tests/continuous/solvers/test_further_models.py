"""`ContinuousCP` under both losses."""

import signal
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorly.metrics import congruence_coefficient

from tensorly_stream import ContinuousCP, datasets, metrics
from tensorly_stream.continuous import persistence
from tensorly_stream.continuous.solvers.missing import periods
from tensorly_stream.continuous.solvers.protocol import IDLE
from tests.continuous.common import (
    allow_dropping,
    new_model,
    part,
    pickled,
    random_table,
    reloaded,
    rows_from,
    state,
    table,
    table_of,
)
from tests.models.common import MISSING, POISSON, both, readings, rmse, rows_of

pytestmark = pytest.mark.filterwarnings("error")
EVENTS = random_table(2000, (12, 9), 0, 40)
EVENTS["b"] = (EVENTS["b"] + 3 * EVENTS["a"]) % 9
EVENTS["value"] = 1.0 + EVENTS["a"] % 3 * (EVENTS["b"] % 2) + EVENTS["time"] % 2


def sensors(rank=3, n_periods=12, **params):
    return ContinuousCP(
        rank, 1, n_periods, modes=["a", "b"], time="c", value="value", random_state=0, **MISSING, **params
    )


@allow_dropping
@both
@settings(max_examples=40)
@given(rows=rows_from(0, 2, 1, 40), rank=st.sampled_from([1, 3, 9]), unit=st.sampled_from([1.0, 1e-80, 1e80]))
def test_cuts_reads_and_pickling_change_no_bit(kind, rows, rank, unit):
    rows = [(labels, time, unit * (abs(value) if kind == POISSON else value)) for labels, time, value in rows]
    rows.sort(key=lambda row: row[1])
    whole, single = (new_model(rank, **kind, max_gap=np.inf, max_idle_labels=2) for _ in range(2))
    for row in rows:
        single.update(*row)
        assert np.isfinite(single.predict({"a": [row[0][0], 99], "b": [row[0][1]] * 2})).all()
        single = pickled(single) if row[0][0] == 0 else single
    assert state(single) == state(whole.partial_fit(table_of(rows)))
    assert np.isfinite(single.refit().decomposition_.weights).all()


@both
def test_a_model_that_is_saved_within_a_sweep_goes_on_bit_for_bit(kind, tmp_path):
    events = random_table(11_000, (600, 500), 0, 11_000)
    events["value"] += events["a"] % 3
    whole, cut = (
        new_model(9, 2500, 4, **kind, n_iter_max=5).fit(part(events, slice(10_000))) for _ in range(2)
    )
    stages = set()
    for row in range(10_000, 11_000):
        stage = cut.partial_fit(part(events, slice(row, row + 1)))._stream.engine.solver.stage
        cut = (
            reloaded(cut, tmp_path)
            if stage not in stages
            else pickled(cut)
            if stage != IDLE and row % 4 == 0
            else cut
        )
        stages.add(stage)
    assert len(stages) > 2
    assert state(cut) == state(whole.partial_fit(part(events, slice(10_000, None))))


@both
def test_a_file_whose_cache_is_of_no_use_opens_whole(kind, monkeypatch, tmp_path):
    model = new_model(**kind).partial_fit(part(EVENTS, slice(1500)))
    monkeypatch.setattr(persistence, "_revision", lambda engine: str(id(engine)))
    opened = reloaded(model, tmp_path)
    np.testing.assert_allclose(opened.decomposition_.to_tensor(), model.decomposition_.to_tensor(), atol=1e-9)
    fitness = [each.partial_fit(part(EVENTS, slice(1500, None))).fitness() for each in (opened, model)]
    assert fitness[0] == pytest.approx(fitness[1], abs=0.02)


@both
@pytest.mark.usefixtures("ctrl_c_interrupts")
def test_ctrl_c_leaves_a_model_that_goes_on(kind):
    events = random_table(300_000, (200, 200), 0, 3000)
    model = new_model(60, 4, **kind, effort=100).partial_fit(part(events, slice(1)))
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        model.partial_fit(part(events, slice(1, None)))
    timer.join()
    assert model.n_seen_ == (events["time"] <= model.time_).sum() < 300_000
    twin, following = pickled(model), part(events, slice(model.n_seen_, model.n_seen_ + 3))
    assert state(model.partial_fit(following)) == state(twin.partial_fit(following))


def test_poisson_components_start_themselves_and_follow_a_change():
    events, before, after = datasets.make_stream(
        30_000, (50, 40), 5, period=1, length=30, change_at=15, return_factors=True
    )
    model = ContinuousCP(5, 1, modes=["mode_0", "mode_1"], shape=(50, 40), **POISSON, random_state=0)
    for rows, planted in (events["time"] < 15, before), (events["time"] >= 15, after):
        factors = model.partial_fit(events[rows]).decomposition_.factors
        assert congruence_coefficient(planted, list(factors[:2]))[0] > 0.95
        assert min(map(np.min, factors)) >= 0
        totals = [
            tensor.sum(axis=(0, 1)) for tensor in (model.decomposition_.to_tensor(), model.window_.todense())
        ]
        np.testing.assert_allclose(*totals, rtol=0.02)


@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_the_latest_period_is_filled_to_within_the_noise(call):
    (X, truth), units = readings((30, 25, 40)), np.geomspace(1, 1000, 25)[:, None]
    model = getattr(sensors(6, shape=(30, 25)), call)(rows_of(X * units))
    dense = model.decomposition_.to_tensor()
    assert rmse((dense / units)[..., -1] - truth[..., -1]) < 0.1
    a, b, c = np.argwhere(np.ones(dense.shape)).T
    np.testing.assert_allclose(model.predict({"a": a, "b": b, "c": c + 28}), dense.ravel(), atol=1e-8)
    np.testing.assert_array_equal(model.window_.todense(), (X * units)[..., 28:])
    assert model.fitness() == pytest.approx(metrics.fitness(model.decomposition_, model.window_))


def test_readings_recover_from_a_huge_value_and_from_an_empty_window():
    X, truth = readings((30, 25, 60))
    X[0, 0, 5], X[..., 25:40] = 1e12, np.nan
    rows, model = rows_of(X), sensors(shape=(30, 25))
    for first, last in (0, 24), (25, 59):
        model.partial_fit(rows[rows["c"].between(first, last)])
        assert rmse(model.decomposition_.to_tensor()[..., -1] - truth[..., last]) < 0.1


def test_the_scales_of_a_long_stream_of_readings_stay_in_range():
    X, truth = readings((12, 10, 1000), seen=0.5)
    model = sensors(4, 6, shape=(12, 10)).partial_fit(rows_of(X))
    assert np.abs(np.log10(model._stream.engine.solver.posterior.priors.noise_errors)).max() < 30
    assert rmse(model.decomposition_.to_tensor() - truth[..., -6:]) < 0.1


@both
def test_an_arrival_moves_the_rows_of_its_labels_at_once(kind):
    model = new_model(**kind, effort=0.1).fit(EVENTS)
    cell = {"a": [99], "b": [0]}
    before = model.predict(cell)
    model.update((99, 0), 39, 9.0)
    assert model.predict(cell) > before + 0.1


def test_an_unknown_or_idle_label_is_an_average_one():
    rows = rows_of(readings((30, 25, 40))[0])
    model = sensors().partial_fit(rows[(rows["a"] > 0) | (rows["c"] < 10)])
    values = model.predict({"a": [*range(30), 99], "b": [3] * 31})
    assert values[0] == values[-1] == pytest.approx(values[1:-1].mean(), abs=0.01)


def test_an_empty_window_still_predicts_an_average_reading_and_saves(tmp_path):
    events = {**EVENTS, "value": EVENTS["value"] + 20}
    model = new_model(**MISSING).partial_fit(events).advance_to(1000)
    for each in pickled(model), model.refit():
        assert each.predict({"a": [0, 99], "b": [0, 0]}) == pytest.approx([22, 22], abs=2)
    assert reloaded(new_model(**MISSING).advance_to(0).refit(), tmp_path).time_ == 0


def test_nan_is_no_observation_zero_is_one_and_rows_are_averaged():
    events = table([[0, 0], [5, 5], [0, 0], [1, 1]], [2, 9, 1, 1], [1.0, np.nan, 4.0, 0.0])
    model = new_model(1, n_periods=1, **MISSING)
    scores = model.partial_fit_score(pd.DataFrame(events, list("wxyz")), explain=True)
    assert list(scores.index) == list("wxyz")
    before = state(model)
    assert np.isnan(model.update((7, 7), 3, np.nan))
    assert state(model) == before
    np.testing.assert_array_equal(model.window_.todense()[..., 0], [[2.5, np.nan], [np.nan, 0.0]])


def test_scores_keep_their_rows_among_gaps():
    gaps = {**EVENTS, "value": np.where(np.arange(2000) % 7, EVENTS["value"], np.nan)}
    seen = ~np.isnan(gaps["value"])
    scores, dropped = (new_model(**MISSING).partial_fit_score(rows) for rows in (gaps, part(gaps, seen)))
    np.testing.assert_array_equal(scores[seen], dropped)
    assert np.isnan(scores[~seen]).all()


def test_a_negative_count_is_refused_and_changes_nothing():
    model = new_model(**POISSON).partial_fit(EVENTS)
    model.update((0, 0), 40)
    before = state(model)
    for call in (
        lambda: model.update((0, 0), 40, -1.0),
        lambda: model.partial_fit(table([[77, 0], [0, 0]], [41, 42], [1, -1])),
    ):
        with pytest.raises(ValueError, match="is negative"):
            call()
    assert state(model) == before


@both
def test_other_solvers_and_a_change_of_model_are_refused(kind):
    with pytest.raises(ValueError, match="solver='sns_vec' fits only"):
        new_model(**kind, solver="sns_vec").partial_fit(EVENTS)
    model = new_model(**kind).fit(EVENTS)
    with pytest.raises(ValueError, match="solver='sns_vec' fits only"):
        model.set_params(solver="sns_vec").refit()
    with pytest.raises(ValueError, match="has been changed"):
        model.set_params(solver="refresh", loss="squared", absent="zero").partial_fit(EVENTS)


@pytest.mark.parametrize("seed", range(2))
def test_a_sample_stands_for_a_large_period(seed, monkeypatch):
    X, truth = readings((150, 120, 5), seen=0.5, seed=seed)
    rows = rows_of(X).sample(frac=1, random_state=0)
    rows["c"] += np.random.default_rng(seed).random(len(rows))
    rows = rows.sort_values("c")
    model = sensors(4, 3, shape=(150, 120), monitor=False).fit(rows[rows["c"] < 3])
    twin = pickled(model).partial_fit(rows[rows["c"] >= 3])
    monkeypatch.setattr(periods, "_SAMPLE_NUMBERS", 0)
    for start in np.arange(3, 5, 0.5):
        model = pickled(model.partial_fit(rows[rows["c"].between(start, start + 0.5, "left")]))
        model.fitness()
    assert state(model) == state(twin)
    chains = model._stream.engine.solver.chains
    assert 500 < len(chains.sample(2, 1200)) <= 1200 < len(chains.sample(2, 10**6)) / 5
    sampled = rmse(model.decomposition_.to_tensor() - truth[..., 2:])
    monkeypatch.setattr(periods, "_SAMPLE_NUMBERS", 2**40)
    exact = rmse(pickled(model).decomposition_.to_tensor() - truth[..., 2:])
    assert sampled != exact
    assert sampled**2 + 0.1**2 < 1.015 * (exact**2 + 0.1**2)
