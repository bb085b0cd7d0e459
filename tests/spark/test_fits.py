"""Fits and queries on Spark against local ones."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import IncrementalParafac, metrics, sparse_parafac
from tests.spark.cluster import kill_an_executor, on_executors
from tests.spark.common import EARLY, LATE, NAMES, PARAMS, TABLE, assert_close, gather_at_most


@pytest.fixture
def jobs(sessions, monkeypatch):
    """Record how many bytes each job over packed partitions brings back. `jobs.before[n]` is called before job n."""
    from tensorly_stream.spark.transport import Transport

    class Jobs(list):
        pass

    run, jobs = Transport._job, Jobs()
    jobs.before = {}

    def watched(*arguments):
        jobs.before.pop(len(jobs), lambda: None)()
        found = run(*arguments)
        jobs.append(sum(len(piece) for pieces in found.values() for piece in pieces))
        return found

    monkeypatch.setattr(Transport, "_job", watched)
    return jobs


def assert_nothing_is_left(spark, classic):
    files = on_executors(spark, lambda: list(Path(os.environ["SPARK_LOCAL_DIRS"]).glob("tensorly-stream/*")))
    assert files == ["[]", "[]"]
    assert not spark.catalog.listTables()
    assert classic.sparkContext._jsc.getPersistentRDDs().size() == 0


def test_few_rows_or_few_cells_are_fitted_on_the_driver(spark, jobs):
    assert_close(
        sparse_parafac(spark.createDataFrame(TABLE), 3, **PARAMS), sparse_parafac(TABLE, 3, **PARAMS)
    )
    gather_at_most(spark, 0.01)
    for value in "stars", None:
        params = PARAMS | {"modes": ["item.id", "week"], "value": value}
        assert_close(
            sparse_parafac(spark.createDataFrame(TABLE), 3, **params), sparse_parafac(TABLE, 3, **params)
        )
    assert not jobs


@pytest.mark.parametrize(
    ("spark", "options", "later"),
    [
        ("classic", {"forgetting": 0.9}, TABLE[500:]),
        ("connect", {"solver": "inparten2", "non_negative": True}, LATE),
    ],
    indirect=["spark"],
)
def test_the_estimator_equals_the_local_one(spark, sessions, jobs, options, later):
    gather_at_most(spark, 0)
    local, remote = (IncrementalParafac(3, **PARAMS, **options) for _ in range(2))
    for batch in EARLY, later:
        local.partial_fit(batch)
        remote.partial_fit(spark.createDataFrame(batch))
    assert jobs
    assert remote.labels_ == local.labels_
    assert_close(remote.decomposition_, local.decomposition_)
    assert_nothing_is_left(spark, sessions["classic"])
    assert b"spark" not in pickle.dumps(remote)


@pytest.mark.parametrize("model", [{"loss": "poisson"}, {"absent": "missing"}], ids=["poisson", "missing"])
def test_the_other_models_equal_the_local_ones(spark, jobs, model):
    table = TABLE.assign(stars=TABLE["stars"].where(TABLE.index % 7 > 0, 0 if "loss" in model else None))
    frame, params = spark.createDataFrame(table), PARAMS | model | {"n_iter_max": 2}
    for megabytes, modes in (0.01, ["item.id", "week"]), (0, NAMES["modes"]):
        gather_at_most(spark, megabytes)
        assert not jobs
        assert_close(*(sparse_parafac(X, 2, **params | {"modes": modes}) for X in (frame, table)))
    assert jobs


@pytest.mark.skipif(sys.platform != "linux", reason="finds the executor through /proc")
@pytest.mark.parametrize(
    ("spark", "model"),
    [("connect", {"loss": "poisson"}), ("classic", {"absent": "missing"})],
    indirect=["spark"],
)
def test_the_other_models_are_updated_past_a_lost_executor_and_queried(spark, jobs, model):
    gather_at_most(spark, 0)
    local, remote = (IncrementalParafac(2, **PARAMS | model).fit(EARLY) for _ in range(2))
    frame = spark.createDataFrame(LATE)
    assert remote.score(spark.createDataFrame(TABLE)) == pytest.approx(local.score(TABLE), 1e-8)
    jobs.before[len(jobs) + 2] = lambda: kill_an_executor(spark)
    assert_close(remote.partial_fit(frame).decomposition_, local.partial_fit(LATE).decomposition_)
    assert not jobs.before
    np.testing.assert_allclose(remote.predict(frame).toArrow()["prediction"], local.predict(LATE), atol=1e-8)


def test_a_huge_value_is_corrected_as_it_is_locally(classic):
    gather_at_most(classic, 0)
    spike = EARLY[:1].assign(stars=1e9)
    local, remote = (IncrementalParafac(2, **PARAMS | {"n_iter_max": 1}).fit(EARLY) for _ in range(2))
    local.partial_fit(batch := pd.concat([LATE, spike]))
    remote.partial_fit(classic.createDataFrame(batch))
    for model in local, remote:
        model.partial_fit(spike.assign(stars=-1e9))
    assert_close(remote.decomposition_, local.decomposition_)


def test_queries_equal_the_local_ones(spark):
    gather_at_most(spark, 0)
    model, frame = IncrementalParafac(3, **PARAMS).fit(EARLY), spark.createDataFrame(LATE)
    pd.testing.assert_frame_equal(model.transform(frame), model.transform(LATE), atol=1e-10)
    assert metrics.fitness(model.to_frames(), frame) == pytest.approx(
        metrics.fitness(model.to_frames(), LATE)
    )
    frame = spark.createDataFrame(TABLE)
    assert model.score(frame) == pytest.approx(model.score(TABLE))
    predictions, expected = model.predict(frame), model.predict(TABLE)
    model.partial_fit(LATE).partial_fit(frame.limit(0))
    np.testing.assert_allclose(predictions.toPandas()["prediction"], expected, atol=1e-10)


def test_sweeps_take_a_job_for_each_smaller_mode_and_leave_the_largest_factor(classic, jobs):
    gather_at_most(classic, 0)
    params = PARAMS | {"init": "random", "tol": None, "n_iter_max": 4}
    assert_close(
        sparse_parafac(classic.createDataFrame(TABLE), 3, **params), sparse_parafac(TABLE, 3, **params)
    )
    *sweeps, last = jobs
    assert len(sweeps) == 4 * 2
    assert max(sweeps) < TABLE["user"].nunique() * 3 * 8 <= last


def test_small_modes_zeros_and_factors_that_take_several_jobs(connect, jobs, monkeypatch):
    monkeypatch.setattr("tensorly_stream.spark.store.PARCEL", 1000)
    gather_at_most(connect, 0)
    params = PARAMS | {"modes": ["item.id", "week"], "n_iter_max": 1}
    # The second table leaves a partition with nothing but zeros.
    for table in TABLE, TABLE.assign(stars=TABLE["stars"] * (TABLE.index == 0)):
        assert_close(
            sparse_parafac(connect.createDataFrame(table), 1, **params), sparse_parafac(table, 1, **params)
        )
    assert 0 in jobs


def test_results_come_back_in_portions_even_if_files_are_lost_in_between(classic, jobs, monkeypatch):
    def lose_files():
        on_executors(
            classic, lambda: shutil.rmtree(Path(os.environ["SPARK_LOCAL_DIRS"], "tensorly-stream"), True)
        )

    monkeypatch.setattr("tensorly_stream.spark.transport._MOST_RETURNED", 8000)
    gather_at_most(classic, 0)
    model, jobs.before[1] = IncrementalParafac(6, **PARAMS).fit(TABLE), lose_files
    found = model.transform(classic.createDataFrame(TABLE), "user")
    pd.testing.assert_frame_equal(found, model.transform(TABLE, "user"), atol=1e-10)
    assert jobs[:2] == [8000, 0]
    assert max(jobs) == 8000


@pytest.mark.skipif(sys.platform != "linux", reason="finds the executor through /proc")
@pytest.mark.parametrize(
    ("spark", "options"),
    [
        ("classic", {}),
        ("connect", {"non_negative": True, "n_iter_max": 9, "modes": ["week", "item.id", "user"]}),
    ],
    indirect=["spark"],
)
def test_a_fit_outlives_an_executor(spark, jobs, options, monkeypatch):
    # Each of the two tasks gets two partitions.
    monkeypatch.setattr("tensorly_stream.spark.sources._ROWS_PER_PARTITION", len(TABLE) // 4)
    monkeypatch.setattr("tensorly_stream.spark.sources._LABELS_PER_PARTITION", 10)
    gather_at_most(spark, 0)
    params = PARAMS | {"tol": None} | options
    jobs.before[8] = lambda: kill_an_executor(spark)
    assert_close(
        sparse_parafac(spark.createDataFrame(TABLE), 3, **params), sparse_parafac(TABLE, 3, **params)
    )
    assert not jobs.before


def test_a_mode_that_one_label_dominates_is_not_split(sessions):
    from tensorly_stream.spark.sources import plan

    users, items, weeks = (np.full(size, 1 / size) for size in (10**6, 10**5, 50))
    assert plan(10**9, [users, items, weeks], 100) == (200, 100, 0)
    assert plan(10**9, [np.append(0.7 * users, 0.3), items, weeks], 100).split == 1
    assert plan(10**9, [weeks, weeks], 100).split is None


def test_an_interrupted_fit_leaves_nothing(classic, jobs):
    def interrupt():
        raise KeyboardInterrupt

    gather_at_most(classic, 0)
    jobs.before[1] = interrupt
    with pytest.raises(KeyboardInterrupt):
        sparse_parafac(classic.createDataFrame(TABLE), 3, **NAMES)
    assert_nothing_is_left(classic, classic)


def test_the_manual_and_its_streaming_recipe(classic, tmp_path, monkeypatch):
    from tests.test_docs import ROOT, run

    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales").mkdir()
    batches = [
        pd.DataFrame({"user": [*"aabb"], "item": [1, 2, 1, 2], "week": week, "units": [1.0, 2, 4, 3]})
        for week in (1, 2)
    ]
    for number, batch in enumerate(batches):
        batch.to_parquet(tmp_path / "sales" / f"{number}.parquet")
        names = run(ROOT / "docs" / "spark.md", spark=classic)
    names["learn"](classic.createDataFrame(batch), 1)  # Spark repeats a batch after a failure.
    local = IncrementalParafac(**names["model"].get_params()).fit(batches[0]).partial_fit(batches[1])
    np.testing.assert_allclose(names["model"].predict(batch), local.predict(batch), atol=1e-6)
    with pytest.raises(TypeError, match="foreachBatch"):
        local.partial_fit(names["sales"])
