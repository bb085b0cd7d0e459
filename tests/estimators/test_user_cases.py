"""What users of similar libraries trip over, tried through the public interface of ContinuousCP."""

import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import datasets
from tests.estimators.common import EARLY, EVENTS, LATE, MODES, assert_same, continuous, parts

SOLVERS = ["refresh", "sns_mat", "sns_vec", "sns_rnd", "sns_vec+", "sns_rnd+"]
NOW = EARLY["time"].iloc[-1]


def test_a_huge_sparse_window_is_never_densified():
    continuous().fit(EARLY).partial_fit(LATE).predict(LATE)
    events = datasets.make_stream(10_000, (100_000, 100_000), length=10, noise=0.8)
    tracemalloc.start()
    model = continuous(rank=10, n_periods=10, modes=["mode_0", "mode_1"], shape=(100_000, 100_000))
    predicted = model.fit(events[:9000]).partial_fit(events[9000:]).predict(events[-5:])
    fitness, peak = model.fitness(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(predicted).all()
    assert fitness > 0
    assert peak < 300e6


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("case", ["all ones", "all zeros", "one entry", "one label"])
def test_degenerate_data_gives_finite_factors(method, case):
    grid = pd.MultiIndex.from_product([range(8), range(3), range(2)], names=["time", *MODES]).to_frame()
    events = {"one entry": grid[:1], "one label": grid.assign(user=0, item=0)}.get(case, grid)
    model = continuous(rank=6, period=1, value="amount")
    getattr(model, method)(events.assign(amount=float(case != "all zeros")))
    assert all(np.isfinite(part).all() for part in parts(model.decomposition_))
    assert np.isfinite(model.describe()["recent"]).all()
    if case != "all zeros":
        assert model.fitness() > (0.99 if method == "fit" else 0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_non_negative_holds_after_every_update_or_is_refused(solver):
    model = continuous(solver=solver, non_negative=True, value="amount")
    events = EVENTS.assign(amount=np.where(EVENTS.index % 7, 1.0, -2.0))
    try:
        model.fit(events[:900])
    except ValueError as error:
        refusal = str(error)
    else:
        for row in events[900:1100].itertuples():
            model.update((row.user, row.item), row.time, row.amount)
            assert all((part >= 0).all() for part in parts(model.decomposition_))
        return
    assert solver != "refresh"
    assert "non_negative" in refusal


def test_a_component_stays_the_same_pattern():
    events = datasets.make_stream(30_000, rank=4, length=40)
    model = continuous(rank=4, n_periods=10, modes=["mode_0", "mode_1"], shape=(50, 40)).fit(events[:8000])
    first = model.decomposition_.factors[0]
    for start in range(8000, 30_000, 2000):
        factor = model.partial_fit(events[start : start + 2000]).decomposition_.factors[0]
        assert np.abs(first.T @ factor).argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_a_new_label_gets_a_row_that_learns():
    model = continuous().fit(EARLY)
    known, cell = list(model.labels_[0]), {"user": ["newcomer"], "item": [EARLY["item"].mode()[0]]}
    assert model.predict(cell).tolist() == [0]
    for minute in range(60):
        model.update(("newcomer", cell["item"][0]), NOW + pd.Timedelta(minutes=minute))
    assert list(model.labels_[0]) == [*known, "newcomer"]
    assert model.predict(cell)[0] > 5


def test_empty_and_one_row_batches():
    model = continuous().partial_fit(EVENTS[:0])
    for row in range(60):
        model.partial_fit(EVENTS[row : row + 1]).partial_fit(EVENTS[:0])
    assert_same(model, continuous().partial_fit(EVENTS[:60]))
    assert model.predict(EVENTS[:0]).shape == model.partial_fit_score(EVENTS[:0]).shape == (0,)


@pytest.mark.parametrize("spell", [lambda t: t, pd.Timestamp.to_pydatetime, pd.Timestamp.to_datetime64, str])
def test_one_by_one_equals_the_batch(spell):
    model, batch = continuous().fit(EARLY), continuous().fit(EARLY)
    scores = [model.update((row.user, row.item), spell(row.time)) for row in LATE.itertuples()]
    np.testing.assert_array_equal(scores, batch.partial_fit_score(LATE))
    assert_same(model, batch)


def test_a_stray_future_time_is_held_and_a_real_silence_passes():
    model, stray = continuous().fit(EARLY), LATE.copy()
    stray.loc[1000, "time"] = pd.Timestamp("2041-08-17")
    with pytest.warns(UserWarning, match="Holding .* at 2041-08-17"):
        model.partial_fit(stray)
    assert_same(model, continuous().fit(EARLY).partial_fit(LATE.drop(1000)))
    model.advance_to("2041-01-01")
    assert np.isnan(model.fitness())
    assert model.partial_fit(LATE.assign(time=LATE["time"] + pd.DateOffset(years=17))).fitness() > 0.3


def test_placeholder_dates():
    model = continuous().fit(EARLY)
    assert model.partial_fit({"user": ["u1"], "item": [1], "time": ["9999-12-31"]}).n_held_ == 1
    with pytest.warns(UserWarning, match="1 "):
        model.partial_fit({"user": ["u1"], "item": [1], "time": ["0001-01-01"]})
    assert (model.n_dropped_, model.time_) == (1, NOW)


def test_an_identifier_is_the_same_as_a_float_and_refused_as_text():
    model = continuous().fit(EARLY)
    with pytest.raises(TypeError, match=r"'item'.* is text"):
        model.partial_fit(LATE.astype({"item": str}))
    with pytest.raises(TypeError, match=r"'item'.* is text"):
        model.update(("u1", "1"), NOW)
    assert_same(model.partial_fit(LATE.astype({"item": float})), continuous().fit(EARLY).partial_fit(LATE))


def test_a_csv_file_gives_the_same_model_unless_its_dates_are_ambiguous():
    assert_same(continuous().fit(pd.read_csv(io.StringIO(EVENTS.to_csv()))), continuous().fit(EVENTS))
    american = pd.read_csv(io.StringIO(EVENTS.to_csv(date_format="%m/%d/%Y %I:%M:%S %p")))
    with pytest.raises(ValueError, match=r"'time', row 0: .*to_datetime"):
        continuous().fit(american)


def test_zoned_times_are_exact_across_a_clock_change():
    times = pd.date_range("2018-11-04 00:30", periods=4, freq="h", tz="America/New_York")
    model = continuous(period="1h").fit({"user": [1] * 4, "item": [1] * 4, "time": times})
    assert model.window_.todense().ravel().tolist() == [1, 1, 1, 1]
    assert str(model.time_) == "2018-11-04 02:30:00-05:00"
    with pytest.raises(TypeError, match="tz_localize"):
        model.update((1, 1), "2018-11-04 03:00")


def test_import_and_fit_where_nothing_is_writable():
    script = """
import tempfile

def refuse(*args, **kwargs):
    raise PermissionError

# This is how numba tries each folder. Permissions would not stop a test that runs as root.
tempfile.TemporaryFile = refuse
from tensorly_stream import ContinuousCP
model = ContinuousCP(1, 1, modes=["a"]).fit({"a": ["x", "y"], "time": [1, 1]})
print(model.window_.nnz, round(model.fitness(), 3))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"2", b"1.0"]
