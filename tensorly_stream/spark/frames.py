"""A DataFrame of entries: how large it is, and whether the local readers accept it.

No rule about input is written here. Spark only picks the rows that are shown to a reader.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F
from pyspark.sql import types as T

from tensorly_stream._core.kinds import MISSING
from tensorly_stream._core.limits import MAX_VALUE
from tensorly_stream._inputs.remote import Opened
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Schema, read_table
from tensorly_stream.spark.columns import Header, selected

#: What a reader raises for bad input.
REFUSALS = TypeError, ValueError
# About this many cells tell how many there are, and how they spread over the labels.
_SAMPLED_CELLS = 200_000


class Census(NamedTuple):
    """What one pass over all rows tells."""

    n_rows: int
    #: About how much they take as Arrow data.
    n_bytes: int
    #: The least and the greatest value, and NaN and None if they occur.
    extremes: list[float | None]


class Sample(NamedTuple):
    """What a sample of the cells tells."""

    n_cells: int
    #: For each mode, the share of the cells that each label in the sample has.
    shares: list[np.ndarray]


class Frame:
    """The columns of a DataFrame that `schema` names, for a model of this `kind`.

    Attributes
    ----------
    rows : DataFrame
        The columns `modes`, then the value if there is one, all named by position.
    """

    def __init__(self, X: Any, schema: Schema, kind: str) -> None:
        if X.isStreaming:
            raise TypeError("X is a streaming DataFrame. Pass its batches, with writeStream.foreachBatch.")
        names = schema.names if schema.value is None else [*schema.names, schema.value]
        self.schema = schema
        self.kind = kind
        self.header = Header.of(X, names)
        self.modes = [str(mode) for mode in range(len(schema.labels))]
        self._value = None if schema.value is None else str(len(self.modes))
        self._as_given = selected(X, names)
        self.rows = self._as_given
        if self._value and isinstance(self.rows.schema[-1].dataType, T.NumericType | T.BooleanType):
            self.rows = self.rows.withColumn(self._value, F.col(self._value).cast("double"))

    def census(self) -> Census:
        """Count the rows, and find their extreme values."""
        last = self.rows.schema[-1]
        value = F.col(last.name) if self._value and last.dataType == T.DoubleType() else F.lit(1.0)
        # To Spark, NaN is the greatest number.
        extremes = F.array(F.min(value), F.max(value), F.max(F.nanvl(value, F.lit(None))))
        n_bytes = F.sum(sum(map(_width, self.rows.schema), F.lit(0)))
        n_rows, n_bytes, extremes, n_values = self.rows.agg(
            F.count("*"), n_bytes, extremes, F.count(value)
        ).first()
        if n_values < n_rows:
            extremes.append(None)
        return Census(n_rows, n_bytes or 0, extremes)

    def checked(self, values: list[float | None]) -> np.ndarray:
        """Refuse columns of the wrong type, or a bad one among `values`. Return those that count."""
        first = self.rows.limit(1).toArrow()
        examples = first.select(self.modes).take([0] * len(values))
        with self.naming_the_row():
            self._read(first)
            return self._read(examples.append_column("value", pa.array(values, pa.float64()))).data.values

    def sample(self, n_rows: int) -> Sample:
        """Choose cells by their hash, so that one with many rows is no likelier than another."""
        step = math.ceil(n_rows / _SAMPLED_CELLS)
        chosen = self.rows.where(F.xxhash64(*self.modes) % step == 0)
        cells = chosen.select([F.xxhash64(mode).alias(mode) for mode in self.modes]).distinct().toArrow()
        counts = [np.unique(column.to_numpy(), return_counts=True)[1] for column in cells.columns]
        return Sample(step * len(cells), [count / len(cells) for count in counts])

    def gathered(self) -> Opened:
        """Read all rows on the driver."""
        return self._read(self.rows.toArrow())

    def gathered_cells(self) -> Opened:
        """Read a row for each cell on the driver. The values must have been `checked`."""
        value = F.lit(1.0) if self._value is None else F.nanvl(self._value, F.lit(None))
        cells = self.rows.groupBy(self.modes).agg((F.avg if self.kind == MISSING else F.sum)(value)).toArrow()
        name = object()  # Unlike that of any mode.
        table = Table(self.header._replace(names=[*self.schema.names, name]).columns(cells))
        with self.naming_the_row():
            entries, new_labels = read_table(table, self.schema._replace(value=name), self.kind)
        return Opened(entries, entries.shape, new_labels)

    @contextmanager
    def naming_the_row(self) -> Iterator[None]:
        """Replace a reader's error about a part of the rows by its error about them all."""
        try:
            yield
        except REFUSALS as error:
            raise (self._refusal() or error) from None

    def _read(self, data: pa.Table) -> Opened:
        entries, new_labels = read_table(Table(self.header.columns(data)), self.schema, self.kind)
        return Opened(entries, entries.shape, new_labels)

    def _refusal(self) -> Exception | None:
        """Show the reader the first row of each label and of each kind of value."""
        numbered = self._as_given.withColumn("id", F.monotonically_increasing_id())
        kinds = []
        if self._value is not None:
            number = F.col(self._value).cast("string").try_cast("double")
            kinds = [F.isnull(self._value), F.isnan(number), F.abs(number) > MAX_VALUE, number < 0]
        firsts = [
            numbered.groupBy(F.col(mode).cast("string"), *kinds).agg(F.min("id").alias("id")).select("id")
            for mode in self.modes
        ]
        ids = reduce(lambda some, more: some.union(more), firsts)
        examples = numbered.join(ids, "id", "semi").toArrow().sort_by("id").select(numbered.columns)
        try:
            read_table(_Excerpt(self.header, examples, numbered), self.schema, self.kind)
        except REFUSALS as error:
            return error
        return None


class _Excerpt(Table):
    """Rows of a DataFrame, named by their places in the whole of it."""

    def __init__(self, header: Header, rows: pa.Table, whole: Any) -> None:
        super().__init__(header.columns(rows))
        self._ids = rows["id"]
        self._whole = whole

    def row_name(self, position: int) -> str:
        return f"row {self._whole.where(F.col('id') < self._ids[position].as_py()).count()}"


def _width(field: T.StructField) -> Any:
    """Return about how many bytes each row of a column takes as Arrow data."""
    if isinstance(field.dataType, T.StringType | T.BinaryType):
        return F.coalesce(F.octet_length(field.name), F.lit(0)) + 4
    if isinstance(field.dataType, T.AtomicType):
        return F.lit(16 if isinstance(field.dataType, T.DecimalType) else 8)
    return F.coalesce(F.octet_length(F.col(field.name).cast("string")), F.lit(0)) + 8
