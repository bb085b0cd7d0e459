"""What must be flagged, what must not, and what must not blind the model."""

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP, load
from tests.monitoring.common import HOUR, NORMAL_KINDS, START, commuters, normal_stream, readings, traffic


def meters(**params):
    return ContinuousCP(1, "1h", modes=["meter"], value="value", **params)


def services():
    return ContinuousCP(1, 1, modes=["service"])


@pytest.mark.parametrize("has_cycle", [False, True])
@pytest.mark.parametrize("kind", NORMAL_KINDS)
def test_five_is_rare_on_normal_data(kind, has_cycle):
    events = normal_stream(kind, has_cycle, (12, 8), 80, 24 * 16)
    model = ContinuousCP(1, "1h", modes=["mode 0", "mode 1"], value="value" if "value" in events else None)
    assert np.mean(model.partial_fit_score(events) > 5) < 0.001


@pytest.mark.parametrize("mishap", ["none", "flat", "gap", "jitter", "clock change", "spike", "larger units"])
def test_a_meter_that_halves_is_flagged_whatever_came_before(mishap):
    rng = np.random.default_rng(0)
    values = rng.normal(80, 0 if mishap == "flat" else 0.5, (60, 3))
    times = pd.date_range("2024-10-24 20:00", periods=60, freq="h", tz="Europe/Paris")
    if mishap == "gap":
        values[-4:-1, 0] = np.nan
    elif mishap == "jitter":
        times += pd.to_timedelta(rng.integers(-5, 6, 60), "s")
    elif mishap == "spike":
        values[-3, 0] = 1e6
    elif mishap == "larger units":
        values[:, 1:] *= 1e4
    values[-1, 0] = 40
    rows, model = readings(values, times.tz_localize(None) if mishap == "clock change" else times), meters()
    found = model.partial_fit_score(rows, explain=True)
    last = found[rows["meter"] == 0].iloc[-1]
    assert (last["reason"], last["by"], last["observed"]) == ("value", ("meter",), 40)
    assert last["expected"] == pytest.approx(80, rel=0.03)
    assert last["score"] > 5
    assert (found["score"][rows["meter"] > 0].fillna(0) < 5).all()
    assert model.anomalies(1).iloc[0][["meter", "reason"]].tolist() == [0, "value"]


def test_a_wild_first_value_does_not_make_the_next_one_strange():
    values = np.random.default_rng(0).normal(10, 1, (40, 3))
    values[:30, 0], values[30, 0] = np.nan, 1e4
    rows = readings(values)
    assert rows["value"][meters().partial_fit_score(rows) > 5].tolist() == [1e4]


def test_showers_after_dry_spells_rank_below_a_broken_gauge():
    rng = np.random.default_rng(0)
    values = np.where(np.arange(3000) % 500 < 6, rng.integers(1, 30, 3000) / 100, 0.0)
    values = np.column_stack([values, rng.gamma(9, 1, 3000)])
    values[2700, 1] = 1000
    scores = meters().partial_fit_score(rows := readings(values))
    assert rows["value"][np.nanargmax(scores)] == 1000
    assert np.mean(scores > 5) < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_the_dry_hours_after_a_first_shower_are_not_strange(seed):
    values = np.zeros((400, 1))
    values[250:264, 0] = np.random.default_rng(seed).geometric(0.25, 14) / 100
    assert meters().partial_fit_score(readings(values))[270:].max() < 5


@pytest.mark.parametrize("factor", [0, 3])
@pytest.mark.parametrize("seed", range(4))
def test_an_accident_in_the_first_week_does_not_become_the_season(factor, seed):
    """The first turn of the day or of the week has nothing to be compared with."""
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * 21)
    truth = 200 * (1 + rng.uniform(0, 0.4) * np.sin(hours * np.pi / 12))[:, None] * rng.uniform(1, 3, 6)
    start = rng.integers(5, 22) + 24 * rng.integers(1, 7) * (seed % 2)
    counts = rng.poisson(truth * np.where((start <= hours) & (hours < start + 2), factor, 1)[:, None])
    rows = readings(np.where(counts > 0, counts, np.nan))
    model = meters(max_gap=np.inf).partial_fit(rows[rows["time"] < START + 24 * 14 * HOUR])
    np.testing.assert_allclose(model.forecast(168, by=[])["forecast"], truth[-168:].sum(axis=1), rtol=0.15)
    model.partial_fit(rows[rows["time"] >= START + 24 * 14 * HOUR])
    assert (model.incidents()["start"] < START + (start + 3) * HOUR).all()


@pytest.mark.parametrize("factor", [5, 30])
@pytest.mark.parametrize("seed", range(4))
def test_a_flood_in_the_first_week_is_not_forecast_for_the_second(factor, seed):
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * 14)
    truth = 200 * (1 + rng.uniform(0, 0.4) * np.sin(hours * np.pi / 12))[:, None] * rng.uniform(1, 3, 6)
    start = 24 * rng.integers(3, 5) + rng.integers(1, 20)
    rates = truth.copy()
    rates[start : start + 3, : rng.integers(1, 7)] *= factor
    model = meters().partial_fit(readings(rng.poisson(rates[:169]).astype(float)))
    forecast = model.forecast(167, by=[])["forecast"]
    np.testing.assert_allclose(forecast, truth[169:].sum(axis=1), rtol=0.2)


def sales(rng, rate, shape, n_weeks, closed_day):
    """Return Poisson sales with amounts, `rate` in a mean cell and hour, of shops that close at night and for a day."""
    hours = np.arange(168 * n_weeks)
    is_open = (hours % 24 >= 9) & (hours % 24 < 19) & (hours // 24 % 7 != closed_day)
    rates = np.outer(rng.lognormal(0, 0.5, shape[0]), rng.lognormal(0, 0.7, shape[1]))
    counts = rng.poisson(is_open[:, None, None] * rates * rate / rates.mean())
    hours, shops, products = np.argwhere(counts).repeat(counts[counts > 0], axis=0).T
    prices = rng.lognormal(2, 0.7, shape[1])[products] * rng.lognormal(0, 0.3, len(hours))
    times = START + pd.to_timedelta(((hours + rng.random(len(hours))) * 3600e3).astype(np.int64), "ms")
    return pd.DataFrame({"shop": shops, "product": products, "time": times, "amount": prices}).sort_values(
        "time"
    )


@pytest.mark.parametrize(("rate", "shape"), [(300, (3, 2)), (2, (30, 20))])
@pytest.mark.parametrize("closed_day", [2, 4, 6])
def test_a_day_that_is_always_closed_is_no_outage_from_its_third_time(rate, shape, closed_day):
    rows = sales(np.random.default_rng(closed_day), rate, shape, 4, closed_day)
    noon = START + (24 * (21 + closed_day) + 13) * HOUR
    model = ContinuousCP(1, "1h", modes=["shop", "product"]).partial_fit(rows[rows["time"] < noon])
    assert (model.advance_to(noon).anomalies(by=[])["score"] < 5).all()
    assert (model.incidents()["start"] < START + 2 * 168 * HOUR).all()


@pytest.mark.parametrize("unit", [1, 100])
@pytest.mark.parametrize("seed", range(3))
def test_an_ordinary_sale_in_a_cell_that_seldom_has_one_is_not_strange(unit, seed):
    """Such a cell's level may fall to nothing. Amounts are fractions, or whole cents."""
    rows = sales(np.random.default_rng(seed), 0.15, (30, 20), 5, 6)
    rows["amount"] = rows["amount"] if unit == 1 else (rows["amount"] * unit).round()
    model = ContinuousCP(1, "1h", modes=["shop", "product"], value="amount")
    is_later = rows["time"] > START + 4 * 168 * HOUR
    model.partial_fit(rows[~is_later])
    n_alerts = 0
    for _, hour in rows[is_later].groupby(rows["time"].dt.ceil("h")):
        n_alerts += (model.partial_fit(hour).anomalies()["score"] > 5).sum()
    assert n_alerts < 0.001 * is_later.sum()
    assert (model.incidents().dropna(subset="shop")["observed"] > 0).all()


@pytest.mark.parametrize("kind", ["shops", "switches", "rare"])
@pytest.mark.parametrize("seed", range(3))
def test_values_that_start_at_zero_raise_no_storm(kind, seed):
    """The first cells to leave zero are a surprise. The others, and the following hours, are not."""
    rng = np.random.default_rng(seed)
    shape = 24 * 7, 30
    is_on = {
        "shops": np.arange(shape[0])[:, None] % 24 >= rng.integers(6, 12),
        "switches": np.cumsum(rng.random(shape) < 0.06, axis=0) % 2,
        "rare": rng.random(shape) < 0.05,
    }[kind]
    sizes = 1.0 if kind == "switches" else rng.uniform(200, 900, shape[1]) * rng.lognormal(0, 0.2, shape)
    assert np.sum(meters().partial_fit_score(readings(is_on * sizes)) > 5) < shape[1]


def test_a_lasting_change_of_value_is_learnt():
    values = np.random.default_rng(0).normal(100, 1, (140, 1))
    values[100:] += 100
    scores = meters().partial_fit_score(readings(values))
    assert scores[100] > 5 > scores[115:].max()


def test_a_lasting_change_of_rate_is_learnt():
    model = services().partial_fit(traffic(0, 40, 100))
    assert np.median(model.partial_fit_score(traffic(40, 41, 1000))) > 5
    model.partial_fit(traffic(41, 60, 1000))
    assert model.partial_fit_score(traffic(60, 65, 1000)).max() < 5
    assert model.advance_to(65).forecast(by=[])["forecast"][0] == pytest.approx(1000, rel=0.2)


def test_a_flood_barely_moves_the_model_and_hides_no_second_one():
    model = services().partial_fit(traffic(0, 30))
    for start in 30, 33:
        flood = pd.DataFrame({"service": 0, "time": np.linspace(start + 0.3, start + 0.6, 20_000)})
        scores = model.partial_fit_score(pd.concat([flood, traffic(start, start + 3)]))
        assert np.median(scores[:20_000]) > 10
        assert scores[-700:].max() < 5
    assert model.advance_to(36).forecast()["forecast"].tolist() == pytest.approx([100] * 4, rel=0.15)


def test_a_flood_of_new_labels_stands_out_in_its_total():
    rows = pd.concat([traffic(0, 15), pd.DataFrame({"service": 1, "time": np.linspace(14.4, 14.5, 3000)})])
    model = ContinuousCP(1, 1, modes=["session", "service"])
    found = model.partial_fit_score(rows.assign(session=range(len(rows))), explain=True)[-2500:]
    assert (found["score"] > 5).all()
    assert set(found["by"]) == {("service",)}


@pytest.mark.parametrize("length", [3, 1000])
def test_an_outage_is_flagged_and_its_end_is_not(length):
    model = services().partial_fit(traffic(0, 25))
    assert model.advance_to(26).anomalies(by=[]).iloc[0]["score"] > 5
    assert model.advance_to(25 + length).partial_fit_score(traffic(25 + length, 30 + length)).max() < 5


def test_sessions_of_very_unequal_sizes_seldom_alert():
    rng = np.random.default_rng(0)
    sizes, starts = rng.lognormal(3, 1, 1500).astype(int) + 1, rng.uniform(0, 60, 1500)
    rows = pd.DataFrame({"service": np.repeat(range(1500), sizes), "time": np.repeat(starts, sizes)})
    assert np.mean(services().partial_fit_score(rows) > 5) < 0.005


def test_a_storm_is_strange_to_its_end_and_a_night_never_is():
    events, model, scores = commuters(32), ContinuousCP(1, "1h", modes=["line"]), {}
    hours = (events["time"] - START) // HOUR
    events = events[~hours.between(24 * 29 + 18, 24 * 30 + 12) | (events.index % 10 == 0)]
    model.fit(events[events["time"] < START + 24 * 28 * HOUR])
    for hour in range(24 * 28, 24 * 32):
        model.partial_fit(events[hours[events.index] == hour]).advance_to(START + (hour + 1) * HOUR)
        scores[hour] = model.anomalies(by=[])["score"].max()
    scores = pd.Series(scores)
    assert scores[[24 * 29 + 20, *range(24 * 30 + 7, 24 * 30 + 10)]].min() > 5
    assert scores[(scores.index < 24 * 29 + 18) | (scores.index >= 24 * 31)].max() < 4


def test_where_cells_are_means_only_values_are_scored():
    values = np.random.default_rng(0).normal(20, 1, (50, 3))
    values[-3:, 2] = np.nan
    rows = readings(values)
    rows = pd.concat([rows, rows[-1:].iloc[[0] * 200].assign(value=np.linspace(19, 21, 200))])
    model = meters(absent="missing")
    found = model.partial_fit_score(rows, explain=True).dropna()
    assert set(found["reason"]) == {"value"}
    assert found["score"].between(0, 5).all()
    listed = model.anomalies()
    assert set(listed["meter"]) == {0, 1}
    assert listed[["observed", "expected"]].to_numpy() == pytest.approx(20, abs=3)
    assert model.forecast(by=[])["forecast"][0] == pytest.approx(20, abs=1)


@pytest.mark.parametrize("sign", [1, -1])
def test_values_of_any_size_leave_finite_scores_and_a_file_that_opens(tmp_path, sign):
    rng = np.random.default_rng(0)
    values = 10 ** rng.uniform(-320, 99, (400, 6)) * rng.choice([1, sign, 0], (400, 6))
    values[:200, :3] = 10 ** rng.uniform(-320, -250, (200, 3))
    model = meters()
    assert np.isfinite(model.partial_fit_score(readings(values))[12:]).all()
    model.save(tmp_path / "model")
    assert np.isfinite(load(tmp_path / "model").forecast(30).iloc[:, 2:]).all(axis=None)
    assert np.isfinite(model.anomalies()["score"]).all()


def test_a_late_value_is_learnt_at_its_own_time():
    hours = np.arange(24 * 20)
    cycle = 20 + 10 * np.sin(2 * np.pi * hours / 24)
    rows = readings(cycle[:, None] + np.random.default_rng(0).normal(0, 0.1, (len(hours), 2)))
    model, arrivals = meters(absent="missing"), rows["time"] + 3 * HOUR * rows["meter"]
    for _, batch in rows.groupby(arrivals):
        model.partial_fit(batch)
    found = model.forecast(24).pivot(index="time", columns="meter", values="forecast")
    np.testing.assert_allclose(found, np.tile(cycle[:24, None], 2), atol=1)


@pytest.mark.parametrize("wrong", [[1e6], [1e6, -1e6]])
@pytest.mark.parametrize("usual", [5.0, 0.0])
def test_a_spike_in_a_constant_signal_is_not_learnt(usual, wrong):
    values = np.full((300, 1), usual)
    values[280 : 280 + len(wrong), 0] = wrong
    model = meters(absent="missing").partial_fit(readings(values))
    np.testing.assert_allclose(model.forecast(24)["forecast"], usual, atol=0.1)
    assert model.update((0,), START + 300 * HOUR, 50.0) > 5


def test_a_fall_in_counts_that_were_summed_beforehand_is_flagged():
    rng, days = np.random.default_rng(0), pd.date_range(START, periods=42)
    rates = rng.lognormal(1, 0.7, 200) * np.where(days < days[40], 1, 0.5)[:, None]
    rows = readings(rng.poisson(rates).astype(float), days).query("value > 0")
    model = ContinuousCP(1, "1D", modes=["meter"], value="value")
    scores = [model.partial_fit(day).anomalies(by=[])["score"].max() for _, day in rows.groupby("time")]
    assert max(scores[7:40]) < 4
    assert min(scores[40:]) > 5


@pytest.mark.parametrize("seed", range(6))
def test_a_source_that_is_always_late_is_forecast_as_if_it_were_on_time(seed):
    rng = np.random.default_rng(seed)
    modes = ["a", "b"][: 1 + seed % 2]
    lag = rng.integers(1, 5)
    batch = rng.integers(1, 4)
    n_rows = 500 * 60
    rows = pd.DataFrame({"time": rng.uniform(0, 60, n_rows), "a": rng.integers(5, size=n_rows)})
    rows = rows.assign(b=rng.integers(4, size=n_rows), value=rng.uniform(1, 3, n_rows))
    arrival = np.where(rows["a"] == 0, np.ceil((rows["time"] + lag) / batch) * batch, np.ceil(rows["time"]))
    model = ContinuousCP(1, 1, modes=modes, value="value")
    for _, call in rows[arrival <= 60].groupby(arrival[arrival <= 60]):
        model.partial_fit(call)
    model.advance_to(60)
    # A period's 100 rows are themselves off by a tenth.
    np.testing.assert_allclose(model.forecast(3, by="a")["forecast"], 200, rtol=0.1)
    np.testing.assert_allclose(model.forecast(3, by=[])["forecast"], 1000, rtol=0.1)
    assert model.incidents().empty
