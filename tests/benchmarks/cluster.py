"""Fit entries that are generated on a local Spark cluster, and never reach the driver.

python -m tests.benchmarks.cluster --rows 50000000
"""

import argparse
import time

from pyspark.sql import functions as F

from tensorly_stream import sparse_parafac
from tensorly_stream.als.spark import SparkTensor
from tests.benchmarks.tensors import memory, reset_peak_memory
from tests.incremental.test_spark import start_cluster

SHAPE = {"user": 500_000, "item": 20_000, "week": 150}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--sweeps", type=int, default=3)
    args = parser.parse_args()
    spark = start_cluster(memory=3072)
    columns = [
        (F.rand(seed) ** 2 * size).cast("int").alias(name) for seed, (name, size) in enumerate(SHAPE.items())
    ]
    frame = spark.range(args.rows, numPartitions=4).select(*columns, F.ceil(F.rand(9) * 5).alias("stars"))
    add_mttkrp, jobs = SparkTensor.add_mttkrp, []

    def timed(*arguments) -> None:
        began = time.perf_counter()
        add_mttkrp(*arguments)
        jobs.append(time.perf_counter() - began)

    SparkTensor.add_mttkrp = timed
    before, start = reset_peak_memory(), time.perf_counter()
    options = {"n_iter_max": args.sweeps, "init": "random", "random_state": 0, "return_errors": True}
    cp, errors = sparse_parafac(frame, 10, modes=list(SHAPE), value="stars", **options)
    total = time.perf_counter() - start
    print(f"{args.rows:,} rows, shape {cp.shape}, relative error {errors[-1]:.4f}")
    print(f"set-up {total - sum(jobs):.1f} s, {sum(jobs) / len(errors):.1f} s per sweep")
    print(
        f"the driver's Python grew by at most {memory('VmHWM') - before:.0f} MB; its JVM has a heap of 1 GB"
    )
    spark.stop()


if __name__ == "__main__":
    main()
