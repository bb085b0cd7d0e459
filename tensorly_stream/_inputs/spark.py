"""Spark DataFrames, checked on their cluster. Imported only once a user has handed one over."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import pandas as pd
from pyspark.sql import functions as F

from tensorly_stream._core.limits import MAX_VALUE
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Schema, read_table


class Checked(NamedTuple):
    """A DataFrame whose every row can be read."""

    #: The mode columns as "0", "1", ..., then the doubles "value" if the schema has a value.
    frame: Any
    n_rows: int
    #: About how many distinct labels each mode has.
    n_labels: list[int]


class _Excerpt(Table):
    """Rows of a DataFrame, numbered as they are in the whole of it."""

    def __init__(self, frame: Any, names: Sequence[Hashable], first: int) -> None:
        super().__init__(dict(zip(names, frame.toArrow().columns, strict=False)))
        self.first = first

    def row_name(self, position: int) -> str:
        return f"row {self.first + position}"


def by_position(frame: Any) -> Any:
    """Rename the columns "column0", "column1", ...: Spark parses dots in a name, and ignores its case."""
    return frame.toDF(*(f"column{at}" for at in range(len(frame.columns))))


def check_frame(frame: Any, schema: Schema) -> Checked:
    """Find the first row that cannot be read, and let the local readers say what is wrong with it."""
    if frame.isStreaming:
        raise TypeError("X is a streaming DataFrame. Pass its batches, with writeStream.foreachBatch.")
    modes = [str(mode) for mode in range(len(schema.labels))]
    names, aliases = schema.names, list(modes)
    if schema.value is not None:
        names.append(schema.value)
        aliases.append("value")
    header = Table(pd.DataFrame(columns=frame.columns))
    for name in names:
        header.column(name)
    frame = by_position(frame).select([f"column{frame.columns.index(name)}" for name in names]).toDF(*aliases)
    read_table(_Excerpt(frame.limit(100), names, 0), schema)

    bad = F.lit(False)
    for alias, kind in frame.dtypes:
        bad |= F.isnull(alias) | F.isnan(alias) if kind in ("float", "double") else F.isnull(alias)
    numbers = frame
    if schema.value is not None:
        bad |= F.abs(F.col("value").cast("double")) > MAX_VALUE
        numbers = frame.withColumn("value", F.col("value").cast("double"))
    n_rows, n_bad, *n_labels = frame.agg(
        F.count("*"), F.count_if(bad), *map(F.approx_count_distinct, modes)
    ).first()
    if n_bad:
        numbered = frame.withColumn("id", F.monotonically_increasing_id())
        first = numbered.where(bad).agg(F.min("id")).first()[0]
        position = numbered.where(F.col("id") < first).count()
        read_table(_Excerpt(numbered.where(F.col("id") == first), names, position), schema)
        raise ValueError("X has a missing or infinite entry, and changes each time it is read. Cache it.")
    return Checked(numbers, n_rows, n_labels)
