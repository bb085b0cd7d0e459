"""Spark against local results, on a cluster with real executor processes."""

import os
import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import IncrementalParafac, metrics, sparse_parafac
from tests.estimators.common import parts

pyspark = pytest.importorskip("pyspark")
pytestmark = [
    pytest.mark.spark,
    pytest.mark.skipif(not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="Spark needs Java"),
    pytest.mark.filterwarnings("ignore:.*pandas"),
]

NAMES = {"modes": ["user", "item.id", "week"], "value": "stars"}
PARAMS = {"random_state": 0, "n_iter_max": 3, **NAMES}
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.integers(1, [400, 12, 7, 6], (3000, 4)), columns=[*NAMES["modes"], "stars"])
TABLE["user"] = "u" + TABLE["user"].astype(str)
EARLY, LATE = TABLE[TABLE["week"] < 5][:500], TABLE[TABLE["week"] >= 5]


def start_cluster(memory=1024):
    """Return a session with two executors of one core each, on loopback."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    options = {
        "spark.master": f"local-cluster[2,1,{memory}]",
        "spark.executor.memory": f"{memory}m",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.default.parallelism": "2",
        "spark.sql.shuffle.partitions": "2",
    }
    return pyspark.sql.SparkSession.builder.config(map=options).getOrCreate()


@pytest.fixture(scope="module")
def spark():
    session = start_cluster()
    yield session
    session.stop()


def assert_close(cp, expected):
    for found, part in zip(parts(cp), parts(expected), strict=True):
        np.testing.assert_allclose(found, part, rtol=1e-8, atol=1e-8)


def held_on_the_cluster(spark):
    context = spark.sparkContext
    return context._jsc.getPersistentRDDs().size(), sorted(Path(context._temp_dir).iterdir())


@pytest.mark.parametrize(
    ("options", "later"),
    [({"forgetting": 0.9}, TABLE[500:]), ({"solver": "inparten2", "non_negative": True}, LATE)],
)
def test_the_estimator_equals_the_local_one(spark, options, later):
    before = held_on_the_cluster(spark)
    local, remote = (IncrementalParafac(3, **PARAMS, **options) for _ in range(2))
    for batch in EARLY, later:
        local.partial_fit(batch)
        remote.partial_fit(spark.createDataFrame(batch))
    assert remote.labels_ == local.labels_
    assert_close(remote.decomposition_, local.decomposition_)
    assert held_on_the_cluster(spark) == before
    assert b"spark" not in pickle.dumps(remote)


def test_queries_equal_the_local_ones(spark):
    model, frame = IncrementalParafac(3, **PARAMS).fit(EARLY), spark.createDataFrame(LATE)
    np.testing.assert_allclose(model.transform(frame), model.transform(LATE), atol=1e-10)
    fitness = [metrics.fitness(model.to_frames(), X, value="stars") for X in (frame, LATE)]
    assert fitness[0] == pytest.approx(fitness[1])
    frame = spark.createDataFrame(TABLE)
    predictions, expected = model.predict(frame), model.predict(TABLE)
    model.partial_fit(LATE).partial_fit(frame.limit(0))
    np.testing.assert_allclose(predictions.toPandas()["prediction"], expected, atol=1e-10)


def test_sweeps_shuffle_nothing_and_outlive_an_executor(spark, monkeypatch):
    from tensorly_stream.als.spark import SparkTensor

    context, add_mttkrp, jobs = spark.sparkContext, SparkTensor.add_mttkrp, []

    def watched(self, *arguments):
        if len(jobs) == 6:
            # A Python worker's parent is Spark's daemon, whose parent is the executor.
            daemon = context.parallelize([0], 1).map(lambda _: os.getppid()).first()
            os.kill(
                int(Path(f"/proc/{daemon}/stat").read_text().rpartition(")")[2].split()[1]), signal.SIGKILL
            )
        context.setJobGroup(group := f"mttkrp {len(jobs)}", "")
        add_mttkrp(self, *arguments)
        jobs.append(context.statusTracker().getJobIdsForGroup(group))

    if sys.platform != "linux":
        pytest.skip("finds the executor through /proc")
    monkeypatch.setattr(SparkTensor, "add_mttkrp", watched)
    assert_close(
        sparse_parafac(spark.createDataFrame(TABLE), 3, **PARAMS), sparse_parafac(TABLE, 3, **PARAMS)
    )
    for (job,) in jobs[:5]:
        stages = map(context.statusTracker().getStageInfo, context.statusTracker().getJobInfo(job).stageIds)
        assert sum(stage.numCompletedTasks for stage in stages if stage) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda table: table.drop(columns="week"),
        lambda table: table.assign(user=7),
        lambda table: table.assign(stars="good"),
        lambda table: table.assign(user=table["user"].where(table.index != 2500)),
        lambda table: table.assign(stars=table["stars"].where(table.index != 1700, np.inf)),
    ],
)
def test_bad_input_gets_the_local_error_and_changes_nothing(spark, spoil):
    import pyarrow as pa

    model, bad = IncrementalParafac(3, **PARAMS).fit(EARLY), pa.Table.from_pandas(spoil(TABLE))
    before = pickle.dumps(model), held_on_the_cluster(spark)
    with pytest.raises((TypeError, ValueError)) as local:
        model.partial_fit(bad)
    with pytest.raises(local.type, match=f"^{re.escape(str(local.value))}$"):
        model.partial_fit(spark.createDataFrame(bad))
    assert (pickle.dumps(model), held_on_the_cluster(spark)) == before


def test_the_streaming_recipe_of_the_manual(spark, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "spark.md").read_text()
    recipe = page.split("## Structured Streaming")[1].split("```python\n")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ratings").mkdir()
    local = IncrementalParafac(2, modes=["user", "item", "week"], value="stars", random_state=0)
    for number in 1, 2:
        batch = pd.DataFrame(
            {"user": [*"aabb"], "item": [1, 2, 1, 2], "week": number, "stars": [1.0, 2, 4, 3]}
        )
        batch.to_parquet(tmp_path / "ratings" / f"{number}.parquet")
        names = {"spark": spark}
        exec(recipe, names)
        local.partial_fit(batch)
    names["learn"](spark.createDataFrame(batch), 1)  # Spark repeats a batch after a failure.
    np.testing.assert_allclose(names["model"].predict(batch), local.predict(batch), atol=1e-6)
    with pytest.raises(TypeError, match="foreachBatch"):
        local.partial_fit(names["ratings"])
