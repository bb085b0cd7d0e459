"""Where a DataFrame is fitted: on the driver if its cells fit there easily, else on the executors."""

from contextlib import ExitStack
from typing import Any

from pyspark.sql import functions as F

from tensorly_stream._core.checks import show
from tensorly_stream._inputs.tensors import Entries, Schema
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.spark.frames import Frame
from tensorly_stream.spark.partitions import Pack, Partitions

#: The session's setting for the most data that is brought to the driver, in megabytes.
GATHER_SETTING = "spark.tensorly_stream.maxGatherMB"
# Spark's default driver, with a heap of 1 GB, can pass on this much from a single partition.
_GATHER_MB = 128
# Packing this many takes a Python worker about 600 MB.
_ROWS_PER_PARTITION = 8_000_000
# From this many labels per partition, hashing them gives partitions of like size.
_LABELS_PER_PARTITION = 100


def open_frame(
    X: Any, schema: Schema, kind: str, pack: Pack, cleanup: ExitStack, any_scale: bool
) -> tuple[Entries, list[list[Any]]] | Partitions:
    """Return what `read_table` would for the whole of `X`, or the partitions that `pack` makes of its pieces.

    `cleanup` is told how to release what is put on the cluster.
    """
    frame, most = Frame(X, schema, kind), _most_gathered(X.sparkSession)
    n_rows, n_bytes = frame.size()
    if n_bytes <= most:
        return frame.gathered()
    survey = frame.survey()
    if not any_scale:
        check_scale(survey.extremes)
    if survey.n_cells * n_bytes / n_rows <= most:
        return frame.gathered_cells()
    n_cores = _n_cores(X.sparkSession)
    n_parts = n_cores * -(-n_rows // (n_cores * _ROWS_PER_PARTITION))
    most_labels = max(survey.n_labels)
    split = survey.n_labels.index(most_labels) if most_labels >= _LABELS_PER_PARTITION * n_parts else None
    return Partitions(frame, pack, n_parts, split, cleanup)


def _most_gathered(session: Any) -> float:
    setting = session.conf.get(GATHER_SETTING, str(_GATHER_MB))
    try:
        return max(float(setting), 0.0) * 2**20
    except ValueError:
        raise ValueError(f"{GATHER_SETTING} must be a number of megabytes, not {show(setting)}.") from None


def _n_cores(session: Any) -> int:
    """Return the default parallelism, which Connect shows only in how it cuts a range."""
    return session.range(2**16).select(F.spark_partition_id()).tail(1)[0][0] + 1
