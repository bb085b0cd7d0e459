"""The `Reader` of Spark DataFrames. A fit runs on the driver if the cells are few, and else on the executors."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from tensorly_stream._core.checks import show
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.remote import Opened, Purpose
from tensorly_stream._inputs.tensors import Schema
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.spark.cells import SparkCells, pack_cells
from tensorly_stream.spark.frames import Frame
from tensorly_stream.spark.partitions import Pack, Partitions, Plan
from tensorly_stream.spark.predict import with_predictions
from tensorly_stream.spark.session import count_cores
from tensorly_stream.spark.tensor import SparkTensor, pack_tensor

__all__ = ["open_table", "with_predictions"]

#: The session's setting for the most data that is brought to the driver, in megabytes.
GATHER_SETTING = "spark.tensorly_stream.maxGatherMB"
# Spark's default driver, with a heap of 1 GB, can pass on this much from a single partition.
_GATHER_MB = 128
# Packing this many takes a Python worker about 600 MB.
_ROWS_PER_PARTITION = 8_000_000
# A task costs as much as the kernel does for two million entries, but a lost one is packed again as a whole.
_PARTITIONS_PER_TASK = 4
# A mode is split between partitions if it has this many labels for each,
_LABELS_PER_PARTITION = 100
# and no label fills more than this many.
_HEAVIEST_LABEL = 2


def open_table(X: Any, schema: Schema, purpose: Purpose, cleanup: ExitStack) -> Opened:
    """Gather the rows, or else the cells. Failing both, pack the partitions on the executors. See `Reader`."""
    frame = Frame(X, schema, purpose.kind)
    session = frame.rows.sparkSession
    most_bytes = _most_gathered(session)
    census = frame.census()
    if census.n_bytes <= most_bytes:
        return frame.gathered()
    values = frame.checked(census.extremes)
    if not purpose.any_scale:
        check_scale(values)
    sample = frame.sample(census.n_rows)
    if sample.n_cells * census.n_bytes / census.n_rows < most_bytes:
        return frame.gathered_cells()
    pack: Pack = partial(pack_cells, average=purpose.kind == MISSING) if purpose.as_cells else pack_tensor
    parts = Partitions(frame, pack, plan(census.n_rows, sample.shares, count_cores(session)), cleanup)
    source = SparkCells(parts) if purpose.as_cells else SparkTensor(parts)
    return Opened(source, parts.shape, parts.new_labels)


def plan(n_rows: int, shares: list[np.ndarray], n_cores: int) -> Plan:
    """Keep all cores equally busy, and split the largest mode whose labels hash to partitions of like size."""
    tasks_per_core = math.ceil(n_rows / (n_cores * _PARTITIONS_PER_TASK * _ROWS_PER_PARTITION))
    n_tasks = n_cores * tasks_per_core
    n_parts = n_tasks * math.ceil(n_rows / (n_tasks * _ROWS_PER_PARTITION))
    even_modes = [
        mode
        for mode, share in enumerate(shares)
        if len(share) >= _LABELS_PER_PARTITION * n_parts and share.max() * n_parts <= _HEAVIEST_LABEL
    ]
    return Plan(n_parts, n_tasks, max(even_modes, key=lambda mode: len(shares[mode]), default=None))


def _most_gathered(session: Any) -> float:
    setting = session.conf.get(GATHER_SETTING, str(_GATHER_MB))
    try:
        return max(float(setting), 0.0) * 2**20
    except ValueError:
        raise ValueError(f"{GATHER_SETTING} must be a number of megabytes, not {show(setting)}.") from None
