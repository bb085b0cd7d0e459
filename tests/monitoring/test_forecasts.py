"""Forecasts, seasons, and what the predictive model keeps."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP, load
from tensorly_stream.monitoring import growth, pruning
from tests.monitoring.common import HOUR, START, commuters, normal_stream, readings, traffic

EVENTS, NOW = commuters(35), START + 28 * 24 * HOUR
HISTORY = EVENTS[EVENTS["time"] <= NOW]


def lines(**params):
    return ContinuousCP(2, "1h", modes=["line"], random_state=0, **params)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_a_week_is_forecast_from_a_window_of_ten_hours(loss):
    table = lines(loss=loss).fit(HISTORY).advance_to(NOW).forecast(168)
    assert list(table) == ["line", "time", "forecast", "lower", "upper"]
    assert list(table["time"].unique()) == list(pd.date_range(NOW + HOUR, periods=168, freq="h"))
    counts = EVENTS.groupby(["line", EVENTS["time"].dt.ceil("h")]).size()
    truth = counts.reindex(pd.MultiIndex.from_frame(table[["line", "time"]]), fill_value=0).to_numpy()
    # Poisson noise alone has a mean square equal to the mean.
    assert np.mean((table["forecast"] - truth) ** 2) < 2 * truth.mean()
    assert 0.85 < ((table["lower"] <= truth) & (truth <= table["upper"]))[table["forecast"] > 5].mean() < 0.99


def test_predict_totals_and_anomalies_agree_with_the_forecast():
    model, later = lines().fit(HISTORY).advance_to(NOW + 7 * HOUR), NOW + 8 * HOUR
    table = model.forecast(30)
    for early in 0, 0.9:
        np.testing.assert_allclose(
            model.predict(table.assign(time=table["time"] - early * HOUR)), table["forecast"]
        )
    np.testing.assert_allclose(model.forecast(30, by=[])["forecast"], table.groupby("time")["forecast"].sum())
    assert model.predict({"line": ["new"], "time": [later]}) == 0
    model = lines().fit(EVENTS[EVENTS["time"] <= later - HOUR]).advance_to(later - HOUR)
    due = model.forecast(by=[])["forecast"][0]
    model.partial_fit(EVENTS[EVENTS["time"].between(later - HOUR, later)]).advance_to(later)
    assert model.anomalies(by=[])["expected"][0] == pytest.approx(due, rel=0.01)


def test_the_season_follows_the_wall_clock_through_a_clock_change():
    local = HISTORY["time"] + pd.Timedelta("63D")  # Clocks go forward on the last day.
    events = HISTORY.assign(time=local.dt.tz_localize("Europe/London", nonexistent="NaT")).dropna()
    table = lines().fit(events).advance_to(pd.Timestamp("2024-04-01", tz="Europe/London")).forecast(24, by=[])
    assert table["time"][table["forecast"].idxmax()].hour == 9


@pytest.mark.parametrize(
    ("season", "is_learnt"), [("auto", False), (None, False), (5, True), ([5, 10], True)]
)
def test_numeric_times_have_only_the_season_that_is_given(season, is_learnt):
    times = np.arange(200)
    rows = {"a": times * 0, "time": times, "value": np.where(times % 5, 10.0, 30.0)}
    found = ContinuousCP(1, 1, modes=["a"], value="value", season=season).fit(rows).forecast(5)["forecast"]
    assert np.allclose(found, [30, 10, 10, 10, 10], rtol=0.1) == is_learnt


def test_a_cell_without_a_rating_is_forecast_from_its_labels():
    rng = np.random.default_rng(0)
    cells = rng.permutation(list(np.ndindex(30, 30)))
    rows = pd.DataFrame(cells, columns=["user", "film"]).assign(time=np.arange(900) / 200)
    rows["value"] = (1 + rows["user"] / 30) * (1 + rows["film"] / 30)
    model = ContinuousCP(2, 1, modes=["user", "film"], value="value", absent="missing", random_state=0)
    errors = model.fit(rows[:800]).predict(rows[800:]) - rows["value"][800:]
    assert errors.std() < 0.3 * rows["value"].std()


def test_recent_compares_with_the_season():
    model = lines(n_periods=30, non_negative=True).fit(HISTORY).advance_to(NOW)
    model.partial_fit(EVENTS[EVENTS["time"].between(NOW, NOW + 26 * HOUR)]).advance_to(NOW + 26 * HOUR)
    assert model.describe()["recent"].between(0.5, 2).all()
    morning = EVENTS[EVENTS["time"].between(NOW + 26 * HOUR, NOW + 33 * HOUR)]
    first = model.partial_fit(morning[::4]).advance_to(NOW + 33 * HOUR).describe(1).iloc[0]
    assert (first["line"], first["recent"]) == (["work"], pytest.approx(0.25, abs=0.07))


@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_cuts_reads_and_saves_change_no_bit(tmp_path, absent):
    events = normal_stream("lognormal", True, (40, 30), 20, 24 * 9)
    params = {"modes": ["mode 0", "mode 1"], "value": "value", "absent": absent, "random_state": 0}
    whole, model, scores = ContinuousCP(1, "1h", **params), ContinuousCP(1, "1h", **params), []
    for start, stop in pairwise([0, 1, 30, 31, 700, 2000, len(events)]):
        scores.append(model.partial_fit_score(events[start:stop]))
        model.anomalies(), model.forecast(30, by=[]), model.describe()
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    np.testing.assert_equal(np.concatenate(scores), whole.partial_fit_score(events))
    pd.testing.assert_frame_equal(model.forecast(30), whole.forecast(30), check_exact=True)


def test_a_full_table_keeps_the_busy_cells_and_every_total(monkeypatch):
    for module in growth, pruning:
        monkeypatch.setattr(module, "MAX_SERIES", 1024)
    rows = traffic(0, 30, n_services=2)
    rows["session"] = np.where(rows.index % 2, rows.index, -1)
    model = ContinuousCP(1, 1, modes=["session", "service"]).partial_fit(rows).advance_to(30)
    cells = model.forecast()
    assert len(cells) < 1024
    assert cells["forecast"][cells["session"] == -1].tolist() == pytest.approx([100, 100], rel=0.15)
    assert model.forecast(by="service")["forecast"].tolist() == pytest.approx([200, 200], rel=0.15)


def test_a_timetable_is_forecast_wherever_the_clock_stands():
    values = np.tile([[5.0, 7.0]], (24 * 29, 1))
    values[np.arange(len(values)) % 24 != 6, 1] = np.nan
    model = ContinuousCP(1, "1h", modes=["meter"], value="value").fit(readings(values))
    table = model.advance_to(model.time_ + 0.4 * HOUR).forecast(24)
    daily = table[table["meter"] == 1].set_index("time")["forecast"]
    assert (daily.idxmax().hour, daily.max()) == (6, pytest.approx(7, rel=0.15))


def test_a_file_of_version_1_starts_learning_seasons():
    model = load(Path(__file__).parents[1] / "estimators" / "version_1" / "refresh.zip")
    days = pd.date_range("2024-01-09 12:00", periods=42, tz=model.time_.tz)
    times = days.repeat(np.where(days.day_of_week < 5, 200, 40))
    table = model.partial_fit(
        {"user": ["u0"] * len(times), "item": [0] * len(times), "time": times}
    ).forecast(7, by=[])
    is_weekday = table["time"].dt.day_of_week < 5
    assert table["forecast"][~is_weekday].max() < 100 < 150 < table["forecast"][is_weekday].min()


def test_a_series_of_business_days_is_forecast_at_its_level():
    rows = {"shop": [0] * 60, "time": pd.bdate_range("2024-01-01", periods=60), "value": [100.0] * 60}
    found = ContinuousCP(1, "1D", modes=["shop"], value="value").fit(rows).forecast(7)["forecast"]
    np.testing.assert_allclose(found, [0, 0, 100, 100, 100, 100, 100], atol=2)


def test_wrong_arguments_are_explained():
    model = lines().fit(HISTORY[:500])
    for arguments, message in ({"horizon": 0}, "horizon"), ({"by": "stop"}, "by must name"):
        with pytest.raises(ValueError, match=message):
            model.forecast(**arguments)
    with pytest.raises(ValueError, match="longer than period"):
        lines(season="10min").fit(HISTORY)


@pytest.mark.parametrize("n_days", [1, 3, 7, 14])
def test_a_label_that_joins_is_forecast_from_its_own_days(n_days):
    values = np.random.default_rng(0).normal(10, 0.1, (24 * (30 + n_days) + 1, 8))
    values[: 24 * 30, 0] = np.nan  # It joins on a Wednesday, so some forecasts reach its first weekend.
    model = ContinuousCP(1, "1h", modes=["meter"], value="value").partial_fit(readings(values))
    found = model.forecast(48)
    np.testing.assert_allclose(found["forecast"][found["meter"] == 0], 10, rtol=0.15)


def test_a_sharp_weekly_pattern_of_values_is_learnt_in_three_weeks():
    times = pd.date_range(START, periods=28)
    pattern = np.where(times.day_of_week < 5, 20.0, 5.0)
    rows = readings((pattern + np.random.default_rng(0).normal(0, 0.1, 28))[:21, None], times)
    found = ContinuousCP(1, "1D", modes=["meter"], value="value").partial_fit(rows).forecast(7)
    np.testing.assert_allclose(found["forecast"], pattern[21:], rtol=0.1)


@pytest.mark.parametrize("delay", ["batches", "constant"])
def test_rows_that_come_late_are_forecast_in_their_own_periods(tmp_path, delay):
    cycle = 20 + 10 * np.sin(2 * np.pi * np.arange(24 * 14 + 1) / 24)
    rows = readings(cycle[:, None] + np.random.default_rng(0).normal(0, 0.1, (len(cycle), 4)))
    late = rows["time"].dt.ceil("6h") if delay == "batches" else rows["time"] + 3 * HOUR
    model = ContinuousCP(1, "1h", modes=["meter"], value="value")
    for _, batch in rows.groupby(late.where(rows["meter"] == 3, rows["time"]).clip(upper=rows["time"].max())):
        model.partial_fit(batch)
    found = model.forecast(24)
    np.testing.assert_allclose(found["forecast"], cycle[1:25].repeat(4), rtol=0.15)
    np.testing.assert_allclose(model.predict(found), found["forecast"])
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(load(tmp_path / "model").forecast(24), found, check_exact=True)


@pytest.mark.parametrize("n_days", [3, 7])
def test_a_large_newcomer_does_not_inflate_the_others(n_days):
    values = np.random.default_rng(0).normal(10, 0.1, (24 * (30 + n_days) + 1, 4))
    values[: 24 * 30, 0] = np.nan
    model = ContinuousCP(1, "1h", modes=["meter"], value="value").partial_fit(readings(values))
    # The stream's total takes some days to rise, so all may be a little low.
    assert model.forecast(24).groupby("meter")["forecast"].mean().between(8.5, 10.5).all()


@pytest.mark.parametrize("cycle", [3, 4])
def test_multiples_of_a_fractional_period_keep_their_places_in_the_season(cycle):
    values = np.where(np.arange(156) % cycle, 1.0, 10.0)
    rows = {"meter": [0] * 152, "time": np.arange(152) * 0.1, "value": values[:152]}
    model = ContinuousCP(1, 0.1, modes=["meter"], value="value", season=cycle / 10).partial_fit(rows)
    np.testing.assert_allclose(model.forecast(4)["forecast"], values[152:], atol=0.5)


@pytest.mark.parametrize("negative_share", [0.1, 0.5, 0.9, 1])
def test_amounts_of_either_sign_have_their_intervals_and_no_sum_is_flagged(negative_share):
    rng, rows = np.random.default_rng(0), traffic(0, 120, 200, n_services=10)
    rows["value"] = rng.gamma(4, 10, len(rows)) * np.where(rng.random(len(rows)) < negative_share, -1, 1)
    model = (
        ContinuousCP(1, 1, modes=["service"], value="value").fit(rows[rows["time"] <= 100]).advance_to(100)
    )
    table = model.forecast(20).set_index(["service", "time"])
    truth = rows.groupby(["service", np.ceil(rows["time"]).astype(int)])["value"].sum().reindex(table.index)
    assert 0.8 < truth.between(table["lower"], table["upper"]).mean() < 0.97
    assert (
        model.incidents()["observed"].isin(rows["value"]).all()
    )  # One large value may stand out, but no sum.


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize(
    ("period", "wrong"), [("1D", 0), ("1D", 5), ("1D", 9), ("1h", 3), ("1h", 100), ("1h", 170)]
)
@pytest.mark.parametrize("placeholder", [-9999, 999_999_999])
def test_a_placeholder_value_spoils_no_forecast_however_early_it_comes(placeholder, period, wrong, absent):
    times = pd.date_range(START, periods=504 if period == "1h" else 42, freq=period)
    values = np.random.default_rng(wrong).normal(200, 5, (len(times), 6))
    values[wrong, 2] = placeholder
    model = ContinuousCP(1, period, modes=["meter"], value="value", absent=absent).fit(
        readings(values, times)
    )
    np.testing.assert_allclose(model.forecast(len(times) // 3)["forecast"], 200, rtol=0.15)


def test_labels_that_never_return_do_not_blur_the_seasons_of_the_others():
    rows = HISTORY.assign(customer=range(len(HISTORY)))
    by_line = lines().set_params(modes=["line", "customer"]).fit(rows).advance_to(NOW).forecast(24, by="line")
    alone = lines().fit(rows).advance_to(NOW).forecast(24)
    np.testing.assert_allclose(by_line["forecast"], alone["forecast"], rtol=0.05, atol=0.1)
