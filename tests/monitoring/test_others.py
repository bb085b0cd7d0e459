"""What only the other cells can tell: a reading against its peers, a label's partners, and incidents."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP, datasets, load
from tensorly_stream._compiled.jit import entry
from tensorly_stream.monitoring.panel import Panel
from tests.monitoring.common import HOUR, START, readings

DAY = 24 * HOUR


def climates(rng, n_hours=900):
    """Return three groups of five sensors. Each group has its own weather, and each sensor its own scale."""
    swings = pd.DataFrame(rng.normal(size=(n_hours, 3))).ewm(alpha=0.05, adjust=False).mean().to_numpy()
    days = np.sin(np.arange(n_hours)[:, None] * np.pi / 12 + rng.uniform(0, 6, 3))
    return (
        (15 + 4 * days + 25 * swings).repeat(5, axis=1) + rng.normal(0, 0.3, (n_hours, 15))
    ) * rng.uniform(1, 9, 15)


def sensors():
    return ContinuousCP(2, "1h", modes=["meter"], value="value", absent="missing", random_state=0)


def mail(rng, n_days=30):
    """Return 24 senders, each of which writes to the eight recipients of its own office."""
    times = START + DAY * np.sort(rng.uniform(0, n_days, 1000 * n_days))
    senders = rng.integers(0, 24, len(times))
    return pd.DataFrame(
        {"time": times, "sender": senders, "to": senders % 4 * 8 + rng.integers(0, 8, len(times))}
    )


def offices():
    return ContinuousCP(2, "1D", modes=["sender", "to"], random_state=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["step", "gain", "drift"])
def test_a_faulty_sensor_stays_flagged_for_two_windows_and_its_peers_do_not(fault, seed):
    rng = np.random.default_rng(seed)
    values, wrong = climates(rng), rng.integers(15)
    size = values[:, wrong].std()
    changes = {"step": size, "gain": 0.5 * values[-20:, wrong].max(), "drift": np.linspace(0, 3 * size, 20)}
    values[-20:, wrong] += changes[fault] * (
        values[-20:, wrong] / values[-20:, wrong].max() if fault == "gain" else 1
    )
    rows, model = readings(values), sensors()
    found = rows.join(model.partial_fit_score(rows, explain=True))
    is_faulty = (found["meter"] == wrong) & (found["time"] >= START + 880 * HOUR)
    assert (found[is_faulty]["score"][-10:] > 5).all()
    assert found[is_faulty]["reason"].iloc[-1] == "peers"
    assert np.mean(found["score"][~is_faulty] > 5) < 0.001
    assert model.anomalies().query("score > 5")[["meter", "reason"]].to_numpy().tolist() == [[wrong, "peers"]]
    assert model.incidents().iloc[-1][["meter", "end"]].tolist() == [wrong, model.time_]


@pytest.mark.parametrize("seed", range(3))
def test_a_sensor_that_is_read_before_its_close_peers_stays_flagged(seed):
    """Of its seven peers, only some from another group are in when its row is judged."""
    rng = np.random.default_rng(seed)
    common = 20 + 5 * np.sin(np.arange(740) * np.pi / 12)[:, None]
    local = pd.DataFrame(rng.normal(0, 3, (740, 3))).ewm(alpha=0.2).mean().to_numpy()
    values = (common + local).repeat(5, axis=1) + rng.normal(0, 0.1, (740, 15))
    wrong = rng.choice([5, 10])
    values[700:, wrong] += 4
    scores = sensors().partial_fit_score(readings(values)).reshape(values.shape)
    assert np.mean(scores[701:, wrong] > 5) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_is_found_again_after_one_that_was_taken_for_a_lasting_change(seed):
    rng = np.random.default_rng(seed)
    values = climates(rng)
    wrong = rng.integers(15)
    size = values[:, wrong].std()
    values[650:700, wrong] += size
    values[-30:, wrong] += size
    model = ContinuousCP(2, "1h", modes=["meter"], value="value", random_state=0)
    scores = model.partial_fit_score(readings(values)).reshape(values.shape)
    assert np.mean(scores[-29:, wrong] > 5) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_stuck_sensor_is_flagged_before_its_peers_have_moved_far(seed):
    rng = np.random.default_rng(seed)
    values = climates(rng)
    wrong = rng.integers(15)
    values[-8:, wrong] = values[-9, wrong]
    found = sensors().partial_fit(readings(values)).anomalies().query("score > 5")
    assert found[["meter", "reason"]].to_numpy().tolist() == [[wrong, "peers"]]


@pytest.mark.parametrize("seed", range(3))
def test_sensors_that_often_rest_are_not_stuck(seed):
    """Coarse ones repeat their readings, and others saturate. Those that then read far too low are truly wrong."""
    truth = climates(np.random.default_rng(seed))
    values = truth.copy()
    steps = truth.std(axis=0) / 2
    values[:, ::3] = np.round(truth / steps)[:, ::3] * steps[::3]
    values[:, 1::3] = np.minimum(truth, np.quantile(truth, 0.8, axis=0))[:, 1::3]
    is_sound = (np.abs(values - truth) <= steps / 2).ravel()
    found = sensors().partial_fit_score(readings(values), explain=True)[is_sound]
    assert np.mean((found["score"] > 5) & (found["reason"] == "peers")) < 0.001


@pytest.mark.parametrize(
    ("options", "n_sensors", "missing"),
    [
        ({"absent": "zero"}, 12, 0.0),
        ({"period": "1min"}, 12, 0.0),
        ({}, 12, 0.3),
        ({}, 12, 0.5),
        ({}, 300, 0.0),
        ({}, 3, 0.0),
    ],
)
def test_peers_serve_sums_short_periods_gaps_and_any_number_of_sensors(options, n_sensors, missing):
    rng = np.random.default_rng(0)
    n_groups = max(n_sensors // 12, 1)
    weather = 100 + rng.normal(size=(400, n_groups)).cumsum(axis=0)
    values = weather[:, np.arange(n_sensors) % n_groups] + rng.normal(0, 0.1, (400, n_sensors))
    values[-12:, 1] += 3
    rows = readings(values)
    model = sensors().set_params(**options)
    rows["time"] = START + (rows["time"] - START) / HOUR * pd.Timedelta(model.period)
    rows = rows[(rng.random(len(rows)) >= missing) | (rows["time"] == rows["time"].max())]
    found = model.partial_fit(rows).anomalies().query("score > 5")
    assert found[["meter", "reason"]].to_numpy().tolist() == [[1, "peers"]]
    assert found["observed"].item() - found["expected"].item() == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_what_peers_imply_is_the_conditional_student_distribution(seed):
    rng = np.random.default_rng(seed)
    history = rng.normal(size=(200, 1)) * 5 + rng.normal(size=(200, 6)) @ rng.uniform(0, 0.5, (6, 6)) + 50
    now = history[0] + rng.normal(size=6)
    now[rng.integers(1, 6)] = np.nan
    panel = Panel(7, 1.0)
    panel.members["generation"] = 1
    panel.members["n_samples"] = len(history)
    panel.history[1:, :200] = history.T
    panel.is_sampled[1:, :200] = 1.0
    panel.readings[1:] = now
    assert _imply(panel, 1) == 4

    peers = 1 + np.flatnonzero(~np.isnan(now[1:]))
    covariances = np.cov(history.T, bias=True)
    deviations = (now - history.mean(axis=0))[peers]
    inverse = np.linalg.inv(covariances[np.ix_(peers, peers)])
    slopes = covariances[0, peers] @ inverse
    variance = (
        (covariances[0, 0] - slopes @ covariances[0, peers]) * (1 + deviations @ inverse @ deviations) / 5
    )
    assert panel.implied == pytest.approx(history[:, 0].mean() + slopes @ deviations)
    assert panel.spread == pytest.approx(np.sqrt(variance))


@entry
def _imply(panel, slot):
    panel.choose(slot, len(panel.members))
    panel.measure(slot)
    return panel.imply(slot)


@pytest.mark.parametrize("seed", range(3))
def test_sensors_that_move_together_are_not_at_odds_with_their_peers(seed):
    values = climates(np.random.default_rng(seed))
    values[-12:] += 2 * values.std(axis=0)
    found = sensors().partial_fit_score(readings(values), explain=True)[-15 * 12 :]
    assert "peers" not in set(found.query("score > 5")["reason"])


@pytest.mark.parametrize("seed", range(4))
def test_close_peers_that_move_together_are_not_outvoted_by_distant_ones(seed):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(500, 1))
    quantities = shared + 0.4 * rng.normal(size=(500, 2))
    values = quantities[:, [0, 0, 0, 1, 1, 1, 1]] + 0.1 * rng.normal(size=(500, 7))
    values[-12:, :3] += rng.uniform(6, 9)
    found = sensors().partial_fit_score(readings(values), explain=True)[-7 * 12 :]
    assert "peers" not in set(found.query("score > 5")["reason"])


@pytest.mark.parametrize("seed", range(3))
def test_a_label_that_turns_to_everybodys_partners_stands_out(seed):
    """None of those partners is rare, and the label has had each of them now and then."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, 40, 40 * 60 * 6))
    senders = rng.integers(60, size=len(times))
    is_swapped = (senders < 6) & (times > 39)
    is_common = (rng.random(len(times)) < np.where(senders < 12, 0.2, 0.9)) | is_swapped
    partners = np.where(is_common, rng.integers(10, size=len(times)), 10 + 2 * senders + (times * 99 % 2 < 1))
    model = ContinuousCP(1, 1, modes=["a", "b"]).partial_fit({"a": senders, "b": partners, "time": times})
    scores = model.advance_to(40).anomalies(60, by="a").set_index("a")["score"]
    assert scores[scores.index < 6].median() > scores[scores.index >= 6].max()


@pytest.mark.parametrize("seed", range(3))
def test_other_partners_are_flagged_and_more_rows_to_the_usual_ones_are_not(seed):
    rows = mail(np.random.default_rng(seed))
    is_last_day = rows["time"] > START + 29 * DAY
    rows.loc[is_last_day & (rows["sender"] == 0), "to"] += 8
    rows = pd.concat([rows, rows[is_last_day & (rows["sender"] == 1)]], ignore_index=True)
    model = offices()
    found = rows.join(model.partial_fit_score(rows, explain=True)).query("score > 5 and reason == 'mix'")
    assert set(found["sender"]) == {0}
    listed = model.advance_to(START + 30 * DAY).anomalies(by="sender").query("score > 5 and reason == 'mix'")
    assert listed["sender"].tolist() == [0]


def test_a_flood_in_a_new_cell_leaves_the_other_rows_of_its_labels_alone():
    rows = mail(np.random.default_rng(0))
    flood = pd.DataFrame({"time": START + 29.5 * DAY + HOUR * np.arange(15) / 15, "sender": 0, "to": 9})
    scores = offices().set_params(period="1h").partial_fit_score(pd.concat([rows, flood]))
    assert scores[-1] > 5 > scores[-1000:-15].max()


@pytest.mark.parametrize("period", ["1h", "1D"])
def test_a_blizzard_is_one_incident_with_no_call_meanwhile(period):
    flights = datasets.load_flights().query("time < '2013-02-12'")
    found = ContinuousCP(2, period, modes=["carrier", "dest"]).partial_fit(flights).incidents()
    assert list(found) == ["carrier", "dest", "start", "end", "score", "reason", "observed", "expected"]
    assert len(found) <= 5
    worst = found.loc[found["score"].idxmax()]
    assert worst[["carrier", "dest"]].isna().all()
    assert (worst["start"].day, worst["end"].ceil("D").day) == (8, 10)
    assert worst["observed"] < 0.6 * worst["expected"]


def test_a_label_that_falls_silent_is_an_incident_of_its_own():
    rows = mail(np.random.default_rng(0))
    is_silent = (rows["sender"] == 5) & rows["time"].between(START + 20 * DAY, START + 22 * DAY)
    (found,) = offices().partial_fit(rows[~is_silent]).incidents().itertuples()
    assert (found.sender, found.start, found.end, found.observed) == (
        5,
        START + 20 * DAY,
        START + 22 * DAY,
        0,
    )
    assert pd.isna(found.to)


def test_incidents_and_peers_survive_saving_and_cuts(tmp_path):
    values = climates(np.random.default_rng(0), 400)
    values[300:315, 2] += 3 * values[:, 2].std()
    rows, whole, model, scores = readings(values), sensors(), sensors(), []
    for start, stop in pairwise([0, 7, 2000, 4507, 4600, len(rows)]):
        scores.append(model.partial_fit_score(rows[start:stop]))
        model.incidents()
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    np.testing.assert_equal(np.concatenate(scores), whole.partial_fit_score(rows))
    assert 2 in set(whole.incidents()["meter"])
    pd.testing.assert_frame_equal(model.incidents(), whole.incidents(), check_exact=True)


def test_a_model_without_rows_has_no_incidents():
    assert offices().advance_to(START).incidents().empty
    assert offices().advance_to(START).anomalies(by=[]).empty
    with pytest.raises(ValueError, match="monitor=False"):
        offices().set_params(monitor=False).advance_to(START).incidents()


@pytest.mark.parametrize("times", [0, 3])
def test_a_change_in_one_label_is_one_incident_however_few_the_labels(times):
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product(
        [START + DAY * pd.Index(range(60)), [*"abc"], [*"xy"]], names=["time", "a", "b"]
    )
    rows = rows.to_frame(False)
    is_changed = (rows["a"] == "b") & (rows["time"] == START + 50 * DAY)
    rows["value"] = rng.poisson(np.where(is_changed, 200 * times, 200))
    found = ContinuousCP(1, "1D", modes=["a", "b"], value="value").fit(rows.query("value > 0")).incidents()
    assert found[["a", "b"]].fillna("all").to_numpy().tolist() == [["b", "all"]]


def test_one_file_for_each_sender_raises_no_incident():
    rows, model = mail(np.random.default_rng(0), 9), offices().set_params(max_gap=np.inf)
    for _, file in rows.groupby(rows["sender"] % 4):
        model.partial_fit(file)
    assert model.incidents().empty


@pytest.mark.parametrize("seed", range(3))
def test_labels_whose_rows_come_in_sessions_seldom_stand_out_in_a_period(seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 200, 600)
    sessions = pd.DataFrame(
        {"start": starts, "a": rng.integers(100, size=600), "b": rng.integers(9, size=600)}
    )
    rows = sessions.loc[sessions.index.repeat(rng.geometric(1 / 20, 600))]
    rows = rows.assign(time=rows["start"] + rng.uniform(0, 0.3, len(rows)))
    model = ContinuousCP(1, 1, modes=["a", "b"], season=10, max_gap=np.inf)
    scores = []
    for end, period in rows.groupby(np.ceil(rows["time"])):
        scores += model.partial_fit(period).advance_to(end).anomalies(100, by="a")["score"].tolist() * (
            end > 50
        )
    assert np.mean(np.array(scores) > 5) < 0.001


@pytest.mark.parametrize("price", [0.01, 50.0])
def test_a_burst_of_ordinary_orders_is_an_incident_of_its_cell_in_any_unit(price):
    rng = np.random.default_rng(0)
    burst = pd.DataFrame({"time": START + 25.5 * DAY + HOUR * rng.random(200), "sender": 3, "to": 25})
    rows = pd.concat([mail(rng), burst])
    rows["value"] = price * rng.uniform(1, 3, len(rows))
    found = offices().set_params(value="value").partial_fit(rows).incidents()
    assert found[["sender", "to"]].to_numpy().tolist() == [[3, 25]]


@pytest.mark.parametrize("seed", range(3))
def test_readings_that_dip_towards_zero_keep_their_spread(seed):
    values = 20 + np.random.default_rng(seed).normal(0, 1, (300, 40))
    values[-12:] -= np.minimum(np.arange(1, 13) * 2.5, 19)[:, None]
    scores = sensors().set_params(season=None).partial_fit_score(readings(values))
    assert scores[-2 * 40 :].max() < 5


@pytest.mark.parametrize(("n_sensors", "n_wrong"), [(12, 3), (12, 4), (40, 8)])
@pytest.mark.parametrize("seed", range(2))
def test_sensors_that_fail_together_do_not_hide_each_other(n_sensors, n_wrong, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(500, 1)).cumsum(axis=0) + rng.normal(0, 0.3, (500, n_sensors))
    values[:, 1] = values[:, 0]  # One sensor is listed twice.
    values[-20:, :n_wrong] += 8
    found = sensors().partial_fit(readings(values)).anomalies(n_sensors).query("score > 5")
    assert sorted(found["meter"]) == [*range(n_wrong)]


@pytest.mark.parametrize("seed", range(3))
def test_a_sound_copy_is_not_blamed_for_its_twin(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(500, 1)).cumsum(axis=0) + rng.normal(0, 0.3, (500, 12))
    values[:, 1] = values[:, 0]
    values[-20:, 0] += 8
    blamed = set(sensors().partial_fit(readings(values)).incidents()["meter"])
    assert blamed & {0, 1} == {0}


def test_forgotten_labels_leave_a_saved_model_as_it_was():
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 30, 6000))
    rows = {
        "time": times,
        "a": (10 * times + rng.integers(40, size=6000)).astype(int),
        "b": rng.integers(3, size=6000),
    }
    model = ContinuousCP(1, 1, 3, modes=["a", "b"], max_idle_labels=20).partial_fit(rows)
    assert model.forecast(1)["a"].isna().any()
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(model)).forecast(2), model.forecast(2), check_exact=True
    )
