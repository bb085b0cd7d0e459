"""Ctrl-C, and calls from two threads."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from tensorly_stream.continuous import engine, feeder
from tests.continuous.common import cells, new_model, part, pickled, random_table, state

pytestmark = pytest.mark.usefixtures("ctrl_c_interrupts")


def assert_holds_rows_up_to_the_clock(model, events):
    done = part(events, events["time"] <= model.time_)
    fresh = new_model(1, model.period, n_iter_max=0).fit(done).advance_to(model.time_)
    assert cells(model) == cells(fresh)
    assert model.labels_ == [list(dict.fromkeys(done[name].tolist())) for name in "ab"]
    assert model.window_.shape[:-1] == tuple(map(len, model.labels_))


@pytest.mark.parametrize("solver", ["refresh", "sns_mat", "sns_rnd+"])
def test_ctrl_c_leaves_the_rows_up_to_the_clock_and_the_stream_goes_on(solver):
    # Many rows share each time, as when a table has dates only, and new labels keep coming.
    events = random_table(300_000, (20, 20), 0, 3000)
    events["a"] += events["time"]
    model = new_model(100, 4, solver=solver, effort=100).partial_fit(part(events, slice(1)))

    def interrupt():
        """Wait until the call is under way, however busy the machine is."""
        deadline = time.monotonic() + 600
        while model._stream.engine.n_arrivals < 150 and time.monotonic() < deadline:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    timer = threading.Thread(target=interrupt, daemon=True)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        model.partial_fit(part(events, slice(1, None)))
    timer.join()
    assert model.time_ < 2999
    assert_holds_rows_up_to_the_clock(model, events)
    twin, following = pickled(model), part(events, np.flatnonzero(events["time"] > model.time_)[:1])
    assert state(model.partial_fit(following)) == state(twin.partial_fit(following))


@pytest.mark.parametrize("n_fed", [1, 400])
def test_ctrl_c_among_the_shifts_before_tied_rows_lets_those_rows_in(n_fed):
    """The shifts have moved the clock. A call may begin there, and so may a part of it after a review."""
    events = random_table(500, (20, 20), 0, 1)
    events["time"] = np.arange(500) // 100
    model = new_model(100, 4, solver="sns_rnd+").partial_fit(part(events, slice(n_fed)))
    running = model._stream.engine
    run = running._run

    def run_until_the_shifts(*arguments):
        status = run(*arguments)
        if running.clock == (1, 0) and running.n_arrivals == 400:
            running._run = run
            raise KeyboardInterrupt
        return status

    running._run = run_until_the_shifts
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(part(events, slice(n_fed, None)))
    assert model.n_seen_ == 500
    assert_holds_rows_up_to_the_clock(model, events)


@pytest.mark.parametrize("step", ["idle", "forget"])
@pytest.mark.parametrize("n_tied", [1, 5])
@pytest.mark.parametrize("n_calls", [1, 2, 7])
def test_ctrl_c_in_a_review_of_idle_labels_changes_no_later_result(step, n_tied, n_calls, monkeypatch):
    events = random_table(600, (300, 300), 0, 1)
    events["time"] = np.arange(600) // n_tied * n_tied
    model, twin = (new_model(5, 4, max_idle_labels=8).partial_fit(part(events, slice(1))) for _ in range(2))
    twin.partial_fit(part(events, slice(1, None)))
    method = getattr(engine.Engine, step)
    calls = count(1)

    def interrupted(*arguments):
        result = method(*arguments)
        if next(calls) == n_calls:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(engine.Engine, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(part(events, slice(1, None)))
    model.partial_fit(part(events, slice(model.n_seen_, None)))
    assert model.labels_ == twin.labels_
    assert state(model) == state(twin)


@pytest.mark.parametrize("n_fitted", [250, 256])
def test_ctrl_c_before_the_first_row_after_a_fit_adds_no_review(n_fitted, monkeypatch):
    events = random_table(400, (300, 300), 0, 1)
    events["time"] = np.arange(400) + 15 * (np.arange(400) >= n_fitted)
    model = new_model(5, 4, max_idle_labels=8).fit(part(events, slice(n_fitted))).advance_to(n_fitted + 14)
    twin = pickled(model).partial_fit(part(events, slice(n_fitted, None)))
    with monkeypatch.context() as patch:
        patch.setattr(feeder.Feeder, "prepare", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            model.partial_fit(part(events, slice(n_fitted, None)))
    assert model.partial_fit(part(events, slice(n_fitted, None))).labels_ == twin.labels_


def test_ctrl_c_as_a_label_takes_a_spare_row_leaves_that_row_spare():
    class Interrupting(dict):
        def popitem(self):
            super().popitem()
            raise KeyboardInterrupt

    labels = new_model().fit(random_table(200, (4, 4), 0, 10))._stream.feeder.intake.labels[0]
    labels.release([2, 0])
    before = list(labels.values), dict(labels.rows), list(labels.spare)
    labels.spare = Interrupting(labels.spare)
    with pytest.raises(KeyboardInterrupt):
        labels.assign_one(99)
    assert (labels.values, labels.rows, list(labels.spare)) == before


def test_ctrl_c_while_the_kernel_compiles_leaves_no_work_behind(monkeypatch):
    events = random_table(50, (4, 4), 0, 10)
    model = pickled(new_model().fit(events))
    with monkeypatch.context() as patch:
        patch.setattr(engine.run, "compile", lambda signature: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            model.advance_to(1000)
    model.update((0, 0), 10)
    assert model.time_ == 10


def test_a_reader_sees_whole_calls_while_storage_is_replaced():
    events = random_table(20_000, (3000, 3000), 0, 100)

    def write(model):
        for start in range(0, 20_000, 500):
            model.partial_fit(part(events, slice(start, start + 500)))
        return model

    model = new_model(period=100).advance_to(0)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, model)
        while not writing.done():
            assert model.window_.data.sum() % 500 == 0
            assert not model.fitness() < 0
    assert state(writing.result()) == state(write(new_model(period=100).advance_to(0)))
