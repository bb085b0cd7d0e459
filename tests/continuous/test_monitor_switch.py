"""`monitor=False` changes nothing of the decomposition, and a monitor on a second thread changes nothing at all."""

import contextlib
import signal

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import plotting
from tensorly_stream.continuous import feeder
from tensorly_stream.monitoring.monitor import Monitor
from tests.continuous.common import new_model, part, pickled, random_table, reloaded, state

EVENTS = random_table(3000, (9, 7), 0, 300)
EARLY = part(EVENTS, slice(2000))
LATE = part(EVENTS, slice(2000, None))


@pytest.mark.filterwarnings("ignore:Holding")
def test_without_a_monitor_the_decomposition_is_the_same(tmp_path):
    watched, model = (new_model(monitor=monitor).fit(EARLY) for monitor in (True, False))
    model = reloaded(model, tmp_path)
    rows = [*zip(*LATE.values(), strict=True), (0, 0, 10**6, 1.0)]
    assert np.isnan([model.update((a, b), time, value) for a, b, time, value in rows]).all()
    assert state(pickled(model)) == state(watched.partial_fit(LATE))
    pd.testing.assert_frame_equal(model.history(), watched.history())
    pd.testing.assert_frame_equal(model.recommend({"a": [0]}, "b"), watched.recommend({"a": [0]}, "b"))
    assert (len(model.describe()), model.n_held_) == (3, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.forecast(),
        lambda model: model.anomalies(),
        lambda model: model.partial_fit_score(LATE),
        lambda model: model.predict(LATE),
        lambda model: model.recommend({"a": [0], "time": [1000]}, "b"),
        plotting.plot_seasons,
    ],
)
def test_calls_that_need_the_monitor_say_so(call):
    model = new_model(monitor=False).fit(EARLY)
    with pytest.raises(ValueError, match="monitor=False"):
        call(model)
    assert model.n_seen_ == 2000


def test_the_monitor_can_be_switched_either_way():
    model = new_model().fit(EARLY).set_params(monitor=False)
    assert np.isnan(model.update((0, 0), model.time_))
    model = pickled(model.partial_fit(LATE)).set_params(monitor=True)
    assert model.update((0, 0), model.time_) >= 0
    fresh = new_model().fit(part(EVENTS, EVENTS["time"] > model.time_ - 12))
    fresh.update((0, 0), model.time_)
    pd.testing.assert_frame_equal(model.forecast(by=[]), fresh.forecast(by=[]))


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr(feeder, "PART_SIZE", 64)
    monkeypatch.setattr(feeder, "LEAST_PART_SIZE", 32)
    monkeypatch.setattr(feeder, "n_threads", lambda: 2)


def everything(model):
    return state(model), model.forecast(2).to_csv(), model.history().to_csv()


@pytest.mark.parametrize(
    "params", [{}, {"solver": "sns_rnd+"}, {"loss": "poisson"}, {"absent": "missing"}], ids=str
)
def test_a_second_thread_changes_no_bit(request, params):
    events = {**EVENTS, "a": EVENTS["a"] + EVENTS["time"] // 10}
    alone, model = (new_model(max_idle_labels=5, **params) for _ in range(2))
    expected = np.concatenate(
        [alone.partial_fit_score(part(events, slice(n, n + 50))) for n in range(0, 3000, 50)]
    )
    request.getfixturevalue("overlapping")
    np.testing.assert_array_equal(model.partial_fit_score(events), expected)
    assert everything(model) == everything(alone)


def out_of_memory():
    raise MemoryError


@pytest.mark.usefixtures("overlapping", "ctrl_c_interrupts")
@pytest.mark.parametrize(
    ("owner", "name", "fail"),
    [
        (Monitor, "catch_up", out_of_memory),
        (Monitor, "offer", out_of_memory),
        (feeder.Engine, "_make_room", out_of_memory),
        (feeder.Engine, "feed", lambda: signal.raise_signal(signal.SIGINT)),
    ],
)
def test_a_failure_on_either_thread_costs_no_row(owner, name, fail, monkeypatch):
    whole = everything(new_model().partial_fit(EVENTS))
    working = getattr(owner, name)
    for n_before in range(2, 30, 3):
        model = new_model().partial_fit(part(EVENTS, slice(1)))
        calls = []

        def failing(*args, calls=calls, n_before=n_before, **kwargs):
            calls.append(1)
            if len(calls) > n_before:
                fail()
            return working(*args, **kwargs)

        with monkeypatch.context() as patch, contextlib.suppress(MemoryError, KeyboardInterrupt):
            patch.setattr(owner, name, failing)
            model.partial_fit(part(EVENTS, slice(1, None)))
        assert name == "_make_room" or model.n_seen_ < 3000
        assert everything(model.partial_fit(part(EVENTS, slice(model.n_seen_, None)))) == whole


@pytest.mark.usefixtures("overlapping")
def test_reviews_that_fail_on_the_second_thread_are_logged_later(monkeypatch):
    model = new_model().partial_fit(part(EVENTS, slice(1)))
    with monkeypatch.context() as patch:
        patch.setattr(feeder.History, "_judge", lambda *arguments: out_of_memory())
        with pytest.raises(MemoryError):
            model.partial_fit(part(EVENTS, slice(1, None)))
    model.partial_fit(part(EVENTS, slice(model.n_seen_, None)))
    assert everything(model) == everything(new_model().partial_fit(EVENTS))
