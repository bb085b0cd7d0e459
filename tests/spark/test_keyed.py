"""`score_by_key` against a local model for each key."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensorly_stream import ContinuousCP

rng = np.random.default_rng(0)
N = 3000
# Times tie and come out of order, and the clocks go back in between.
MINUTES = np.sort(rng.integers(0, 600, N)) + rng.integers(0, 3, N)
EVENTS = pa.table(
    {
        "id": np.arange(N),
        "shop.name": rng.choice(np.array(["a", "b", None]), N),
        "till": rng.integers(2, size=N),
        "item": rng.integers(6, size=N),
        "time": pd.Timestamp("2024-11-03 04:00Z") + pd.to_timedelta(MINUTES, "min"),
        "note": pa.array(2**62 + np.arange(N), mask=np.arange(N) % 2 == 0),
    }
)
PARAMS = {"rank": 2, "period": "30min", "modes": ["item"], "random_state": 0}


@pytest.fixture
def score_by_key(sessions):
    from tensorly_stream.spark import score_by_key

    return score_by_key


def local_scores(batches, keys, zone):
    models, scores = {}, np.empty(N)
    for batch in batches:
        table = batch.to_pandas().fillna({"shop.name": "none"})
        for key, rows in table.assign(time=table["time"].dt.tz_convert(zone)).groupby(keys):
            scores[rows["id"]] = models.setdefault(key, ContinuousCP(**PARAMS)).partial_fit_score(rows)
    return scores


def assert_scored(frame, expected):
    found = frame.toArrow().sort_by("id")
    assert found.select(EVENTS.column_names).to_pylist() == EVENTS.to_pylist()
    assert 0 < found["score"].null_count == np.isnan(expected).sum() < N / 2
    np.testing.assert_array_equal(found["score"].to_numpy(), expected)


def test_a_batch_gets_the_local_scores(spark, score_by_key):
    spark.conf.set("spark.sql.session.timeZone", "PST")
    keys, model = ["shop.name", "till"], ContinuousCP(**PARAMS)
    expected = local_scores([EVENTS], keys, "America/Los_Angeles")
    assert_scored(score_by_key(spark.createDataFrame(EVENTS), model, keys), expected)
    assert not model.__sklearn_is_fitted__()


def test_a_stream_goes_on_from_its_checkpoint(spark, score_by_key, tmp_path):
    spark.conf.set("spark.sql.session.timeZone", "GMT+08:00")
    source, sink, checkpoint = (tmp_path / name for name in ("source", "sink", "checkpoint"))
    source.mkdir()
    batches, schema = [EVENTS[:1000], EVENTS[1000:2000], EVENTS[2000:]], spark.createDataFrame(EVENTS).schema
    for number, batch in enumerate(batches):
        pq.write_table(batch, source / f"{number}.parquet", coerce_timestamps="us")
        # As after a crash: the models have learnt from a batch whose output was never committed.
        if number == 2:
            for folder in checkpoint / "commits", sink / "_spark_metadata":
                (folder / "1").unlink()
                (folder / ".1.crc").unlink()
        scored = score_by_key(
            spark.readStream.schema(schema).parquet(str(source)), ContinuousCP(**PARAMS), "shop.name"
        )
        writer = scored.writeStream.option("checkpointLocation", str(checkpoint)).trigger(availableNow=True)
        writer.start(str(sink), "parquet").awaitTermination()
    assert_scored(spark.read.parquet(str(sink)), local_scores(batches, "shop.name", "+08:00"))


def test_scores_are_explained(classic, score_by_key):
    events, model = classic.createDataFrame(EVENTS).where("till = 1"), ContinuousCP(**PARAMS)
    found = score_by_key(events, model, "till", explain=True).toArrow().sort_by("id")
    expected = model.partial_fit_score(events.toArrow(), explain=True)
    assert found["by"].to_pylist() == [by if by is None else list(by) for by in expected["by"]]
    others = expected.drop(columns="by").astype({"reason": "str"})
    pd.testing.assert_frame_equal(found.select(list(others)).to_pandas(), others, check_dtype=False)


def test_a_bad_row_names_its_key(classic, score_by_key):
    events = classic.createDataFrame(EVENTS).selectExpr("*", "if(id = 2000, null, 1.0d) as amount")
    scored = score_by_key(events, ContinuousCP(**PARAMS, value="amount"), "till")
    with pytest.raises(
        Exception, match=rf"Key till={EVENTS['till'][2000]}: Column 'amount', row \d+: .* is missing"
    ):
        scored.collect()


def test_bad_arguments_are_refused_at_the_call(classic, score_by_key):
    events, model = classic.createDataFrame(EVENTS), ContinuousCP(**PARAMS)
    for arguments, message in [
        ((EVENTS, model, "till"), "must be a Spark DataFrame"),
        ((events, "model", "till"), "must be a ContinuousCP"),
        ((events, ContinuousCP(**PARAMS).fit(EVENTS), "till"), "is fitted"),
        ((events, model, "tills"), "Did you mean 'till'"),
        ((events, model, []), "at least one column"),
        ((events.selectExpr("*", "array(1) as list"), model, "list"), "is nested"),
        ((events.drop("item"), model, "till"), "no column 'item'"),
        ((events, ContinuousCP(**PARAMS | {"rank": 0}), "till"), "rank"),
        ((events.selectExpr("*", "1 as score"), model, "till"), "already has a column named 'score'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            score_by_key(*arguments)
    with pytest.raises(TypeError, match="score_by_key"):
        model.fit(events)
