"""The same DataFrame as every kind of table."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def _categorical(frame):
    return frame.astype({name: "category" for name in frame if frame[name].dtype.kind != "M"})


def _chunked(frame):
    table = pa.table(frame)
    return pa.concat_tables([table[:1], table[1:]])


def _numpy(column):
    return (
        np.array(column.tolist()) if column.dtype.kind == "O" and column.notna().all() else column.to_numpy()
    )


KINDS = {
    "pandas": lambda frame: frame,
    "pandas-object": lambda frame: frame.astype(object),
    "pandas-categorical": _categorical,
    "pandas-nullable": lambda frame: frame.convert_dtypes(),
    "pandas-arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "polars-categorical": lambda frame: pl.from_pandas(frame).cast({pl.String: pl.Categorical}),
    "arrow": _chunked,
    "arrow-dictionary": lambda frame: _chunked(_categorical(frame)),
    "arrow-batch": pa.RecordBatch.from_pandas,
    "lists": lambda frame: frame.to_dict("list"),
    "arrays": lambda frame: {name: _numpy(frame[name]) for name in frame},
    "records": lambda frame: frame.to_records(index=False),
}
