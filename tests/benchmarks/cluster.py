"""Spark beside the same work without it, on one machine.

python -m tests.benchmarks.cluster small keys
python -m tests.benchmarks.cluster large --rows 50000000
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, sparse_parafac
from tensorly_stream.als.loop import ALS
from tensorly_stream.spark import score_by_key
from tests.benchmarks.tensors import memory, reset_peak_memory
from tests.spark.cluster import start

SHAPE = {"user": 500_000, "item": 20_000, "week": 150}
NAMES = {"modes": list(SHAPE), "value": "stars", "random_state": 0}


def seconds(call, repeat=1):
    """Return the median time of a call."""
    times = []
    for _ in range(repeat):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def report(what, local, remote):
    print(f"{what}: {local:.3f} s locally, {remote:.2f} s on Spark ({remote / local:.1f}x)", flush=True)


def ratings(n_rows, shape=SHAPE):
    rng = np.random.default_rng(n_rows)
    columns = {name: (rng.random(n_rows) ** 2 * size).astype(np.int32) for name, size in shape.items()}
    return pd.DataFrame(columns | {"stars": rng.integers(1, 6, n_rows)})


def stored(spark, table, folder):
    """Return a DataFrame that reads `table` from two Parquet files."""
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(table)), 2)):
        table.iloc[rows].to_parquet(folder / f"{number}.parquet", index=False, coerce_timestamps="us")
    return spark.read.parquet(str(folder))


def small(spark, args, folder):
    shape = {"user": 20_000, "item": 2_000, "week": 50}
    table, batch = ratings(2_000_000, shape), ratings(1000, shape)
    frame, few = stored(spark, table, folder / "table"), stored(spark, batch, folder / "batch")
    model = IncrementalParafac(10, **NAMES).fit(table)
    report("Fit of 2M rows", *(seconds(lambda X=X: model.fit(X), 3) for X in (table, frame)))
    report("Update of 1,000 rows", *(seconds(lambda X=X: model.partial_fit(X), 5) for X in (batch, few)))


def large(spark, args, folder):
    """The entries are generated on the executors, and locally from the same distribution."""
    columns = [
        (F.rand(seed) ** 2 * size).cast("int").alias(name) for seed, (name, size) in enumerate(SHAPE.items())
    ]
    frame = spark.range(args.rows, numPartitions=4).select(*columns, F.ceil(F.rand(9) * 5).alias("stars"))
    sweep, results = ALS.sweep, []

    def timed(*arguments):
        began = time.perf_counter()
        explained = sweep(*arguments)
        sweeps.append(time.perf_counter() - began)
        return explained

    for make in lambda: frame, lambda: ratings(args.rows):
        X, sweeps, before = make(), [], reset_peak_memory()
        options = {
            "n_iter_max": args.sweeps,
            "tol": None,
            "init": args.init,
            "non_negative": args.non_negative,
        }
        with mock.patch.object(ALS, "sweep", timed):
            total = seconds(lambda X=X, options=options: sparse_parafac(X, 10, **options, **NAMES))
        results.append((total - sum(sweeps), statistics.median(sweeps)))
        print(
            f"The driver's Python grew by {memory('VmHWM') - before:.0f} MB; sweeps:",
            np.round(sweeps, 2),
            flush=True,
        )
    for what, remote, local in zip(["all but the sweeps", "a sweep"], *results, strict=True):
        report(f"{args.rows:,} rows, {what}", local, remote)


def keys(spark, args, folder):
    """One local model takes as many rows as the 100 models together."""
    events = datasets.make_stream(args.events)
    params = {"rank": 10, "period": "1D", "modes": list(events.columns[:-1]), "random_state": 0}
    events["shop"] = np.random.default_rng(0).integers(100, size=len(events))
    frame, model = stored(spark, events, folder / "events"), ContinuousCP(**params)
    ContinuousCP(**params).partial_fit_score(events[:10_000])
    local = seconds(lambda: ContinuousCP(**params).partial_fit_score(events))

    shops = [rows for _, rows in events.groupby("shop")]
    each = seconds(lambda: [ContinuousCP(**params).partial_fit_score(rows) for rows in shops])
    print(f"100 local models, one after the other: {each:.1f} s")

    def batch(rows):
        score_by_key(rows, model, "shop").write.format("noop").mode("overwrite").save()

    def stream():
        scored = score_by_key(
            spark.readStream.schema(frame.schema).parquet(str(folder / "events")), model, "shop"
        )
        writer = scored.writeStream.format("noop").option("checkpointLocation", str(folder / "checkpoint"))
        writer.trigger(availableNow=True).start().awaitTermination()

    few = frame.where("shop < 8")
    print(f"Starting the Python workers: {seconds(lambda: batch(few)):.1f} s")
    report(f"{len(events):,} rows of 100 keys, in a batch", local, seconds(lambda: batch(frame)))
    report("The same in a stream", local, seconds(stream))


def main() -> None:
    parts = {part.__name__: part for part in (small, large, keys)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--master", default="local[2]")
    parser.add_argument("--connect", action="store_true")
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--sweeps", type=int, default=30)
    parser.add_argument("--init", default="svd")
    parser.add_argument("--non-negative", action="store_true")
    parser.add_argument("--events", type=int, default=5_000_000)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*pandas")
    classic, address = start(args.master)
    with classic, tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ") as environment:
        spark = classic
        if args.connect:
            from pyspark.sql.connect.session import SparkSession as ConnectSession

            environment["SPARK_CONNECT_MODE_ENABLED"], spark = "1", ConnectSession(address)
        for name in args.parts:
            parts[name](spark, args, Path(folder))
        spark.stop()


if __name__ == "__main__":
    main()
