"""Planted patterns start, stop and return. Each keeps one number, and its life is dated."""

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP
from tensorly_stream.continuous import history, signatures
from tests.continuous.common import pickled, reloaded

MODELS = {
    "refresh": {},
    "non_negative": {"non_negative": True},
    "poisson": {"loss": "poisson"},
    "missing": {"absent": "missing", "value": "value"},
    "sns_vec+": {"solver": "sns_vec+"},
}
N_PERIODS = 90


def planted(seed, rate=150, n_labels=6):
    """Return rows, and each pattern's spans. Pattern k has the labels whose thousands are k."""
    rng = np.random.default_rng(seed)
    stop, start, late = rng.integers(20, 30), rng.integers(30, 45), rng.integers(60, 75)
    lives = [[(0, N_PERIODS)], [(0, stop), (late, N_PERIODS)], [(start, start + 15)], [(late + 5, N_PERIODS)]]
    parts = []
    for k, spans in enumerate(lives):
        shares = rng.dirichlet(np.full(n_labels, 2.0), 2)
        for first, last in spans:
            n_rows = rng.poisson(rate * (last - first))
            a, b = (1000 * k + rng.choice(n_labels, n_rows, p=own) for own in shares)
            parts.append(pd.DataFrame({"a": a, "b": b, "time": rng.uniform(first, last, n_rows)}))
    return pd.concat(parts).sort_values("time", ignore_index=True).assign(value=1.0), lives


def new_model(rank=4, **params):
    return ContinuousCP(rank, 1, 10, modes=["a", "b"], random_state=0, **params)


def which(table):
    return table["a"].map(lambda labels: labels[0] // 1000 if labels else -1)


@pytest.mark.parametrize("name", ["refresh", "non_negative", "poisson"])
@pytest.mark.parametrize(("seed", "rate", "n_labels"), [(0, 150, 6), (1, 60, 4), (2, 1500, 150)])
def test_each_start_is_dated_and_a_pattern_keeps_its_number(name, seed, rate, n_labels):
    rows, lives = planted(seed, rate, n_labels)
    model = new_model(3, **MODELS[name]).partial_fit(rows)
    table = model.history()
    assert not table.duplicated(["time", "pattern"]).any()
    assert table["time"].nunique() in range(N_PERIODS - 1, N_PERIODS + 2)
    assert table["time"].max() == model.time_
    assert (which(table).groupby(table["pattern"]).nunique() == 1).all()
    for k, spans in enumerate(lives):
        own = table[which(table) == k]
        number = own.groupby("pattern")["activity"].sum().idxmax()
        times = own.loc[own["pattern"] == number, "time"]
        # A spare component may take a part of the pattern.
        life = own.groupby("time")["activity"].sum()
        active = life.index[life > 0.2 * life.quantile(0.9)]
        assert active.isin(times).all()
        assert times.iloc[0] == pytest.approx(spans[0][0] + 1, abs=3)
        assert active[np.diff(active, prepend=-9) > 5].tolist() == pytest.approx(
            [s + 1 for s, _ in spans], abs=3
        )
        assert active[-1] == pytest.approx(spans[-1][1], abs=3)


def test_describe_never_gives_a_number_to_two_patterns():
    rows, _ = planted(3)
    model, seen = new_model(3), []
    for _, call in rows.groupby(rows["time"] // 1):
        described = model.partial_fit(call).describe()
        seen.append(described[described["weight"] > 0.3 * described["weight"].max()])
    seen = pd.concat(seen, ignore_index=True)
    assert (which(seen).groupby(seen["pattern"]).nunique() == 1).all()
    lasting = seen.loc[seen[which(seen) == 0].index[10:], "pattern"]
    assert lasting.mode()[0] in model.describe()["pattern"].tolist()
    assert (lasting == lasting.mode()[0]).sum() >= N_PERIODS - 10


@pytest.mark.parametrize("name", MODELS)
def test_cuts_reads_and_saves_change_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_N_FREE", 2)
    rows = planted(4, 10)[0].assign(time=lambda rows: rows["time"].round(1))
    whole, model = new_model(**MODELS[name]).partial_fit(rows), new_model(**MODELS[name])
    cuts = np.sort(np.random.default_rng(0).integers(1, len(rows), 12))
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(rows)], strict=True)):
        if number % 3:
            model.partial_fit(rows[start:stop]).history()
        else:
            for a, b, time, value in rows[start:stop].itertuples(index=False):
                model.update((a, b), time, value)
        model = pickled(model) if number % 2 else reloaded(model, tmp_path)
    pd.testing.assert_frame_equal(model.history(), whole.history(), check_exact=True)
    assert model.describe()["pattern"].tolist() == whole.describe()["pattern"].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_after_fit_the_history_is_the_window(name):
    rows, _ = planted(5, 30)
    model = new_model(2, **MODELS[name]).fit(rows[rows["time"] < 15])
    table, (weights, (*_, course)) = model.history(), model.to_frames()
    for position, row in model.describe().query("weight > 0").iterrows():
        own = table[table["pattern"] == row["pattern"]]
        assert own["time"].tolist() == course.index.tolist()
        np.testing.assert_allclose(own["activity"].abs(), weights[position] * course[position].abs())
        assert name == "missing" or own["a"].iloc[-1] == row["a"]


def test_the_log_is_bounded_and_names_no_wrong_label(monkeypatch):
    monkeypatch.setattr(history, "MAX_HISTORY", 200)
    times = np.arange(0, 200, 0.05)
    model = new_model(max_idle_labels=5).partial_fit(
        {"a": times.astype(int) // 4, "b": times * 0, "time": times}
    )
    table = pickled(model).history()
    assert table["time"].nunique() == 50
    table = table.explode("a").dropna()
    assert ((4 * table["a"] - table["time"]).abs() < 25).all()
    assert len(model._stream.feeder.history._log.ends) < 100


def test_a_model_without_rows_has_an_empty_history():
    table = new_model().advance_to(5).history()
    assert (len(table), list(table.columns)) == (0, ["time", "pattern", "activity", "a", "b"])


def test_signatures_keep_the_cosines_of_long_columns():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 3000, (20_000, 2)), columns=["a", "b"]).assign(time=0)
    model = new_model(8, non_negative=True, n_iter_max=2).fit(rows)
    sketches = signatures.Sight.of(model._stream.engine).snapshot().signatures
    for signature, factor in zip(sketches, model.decomposition_.factors, strict=False):
        np.testing.assert_allclose(
            signature.T @ signature, factor.T @ factor, atol=4 / signatures.SKETCH_SIZE**0.5
        )
