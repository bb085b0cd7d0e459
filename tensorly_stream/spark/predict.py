"""A model's values as a further column of a DataFrame."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.types import DoubleType, StructType

from tensorly_stream._core.kinds import SQUARED
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Schema, read_table
from tensorly_stream.spark.columns import Header, by_position, widened
from tensorly_stream.spark.frames import REFUSALS, Frame
from tensorly_stream.spark.transport import Batches, spare_the_collector


def with_predictions(X: Any, schema: Schema, predict: Callable[[dict[Any, Any]], np.ndarray]) -> Any:
    """Return `X` with a column of what `predict` gives for its modes. That is copied as it is now."""
    widened_schema, header = (
        widened(X, StructType().add("prediction", DoubleType())),
        Header.of(X, schema.names),
    )
    if not X.isStreaming:
        _check(Frame(X, schema._replace(value=None), SQUARED))
    # Connect would pickle it only when the DataFrame is used.
    task = partial(_predict, pickle.dumps(predict), header, [X.columns.index(name) for name in schema.names])
    return by_position(X).mapInArrow(task, widened_schema).toDF(*X.columns, "prediction")


def _check(frame: Frame) -> None:
    """Raise the local error now, since Spark would later wrap one from an executor."""
    problems = frame.rows.mapInArrow(
        partial(_problems, frame.header, frame.schema), "problem string"
    ).collect()
    if problems:
        with frame.naming_the_row():
            raise ValueError(problems[0][0])


def _problems(header: Header, schema: Schema, batches: Batches) -> Iterator[pa.RecordBatch]:
    spare_the_collector()
    try:
        for batch in batches:
            read_table(Table(header.columns(batch)), schema)
    except REFUSALS as error:
        yield pa.record_batch({"problem": [str(error)]})


def _predict(pickled: bytes, header: Header, modes: list[int], batches: Batches) -> Batches:
    spare_the_collector()
    predict = pickle.loads(pickled)
    for batch in batches:
        yield batch.append_column("prediction", pa.array(predict(header.columns(batch.select(modes)))))
