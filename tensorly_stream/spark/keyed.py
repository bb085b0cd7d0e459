"""One stream model for each key.

Rows are shuffled as *bundles*: those of one key from one stretch of the input, in Arrow's format. The JVM then moves
and sorts a few bundles instead of every row, no column passes through pandas, and the input's order is known even in
a stream.
"""

import copy
import itertools
import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import BinaryType, StructType

from tensorly_stream._core.checks import check_flag, show
from tensorly_stream._inputs.tensors import is_spark
from tensorly_stream._saving import from_bytes, to_bytes
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.spark.columns import Header, by_position, widened
from tensorly_stream.spark.frames import REFUSALS
from tensorly_stream.spark.transport import Batches, spare_the_collector

# Bytes of input that are sorted into bundles at a time.
_STRETCH = 2**23
# A checkpoint holds the columns `key` and `model`, so their names, types and contents must stay as they are.
_BUNDLES = "key string, place long, rows binary"
_STATE, _ROWS = (StructType().add(name, BinaryType()) for name in ("model", "rows"))
_SCORED = pa.schema({"score": pa.float64()})
_EXPLAINED = pa.schema(
    {
        "score": pa.float64(),
        "reason": pa.string(),
        "by": pa.list_(pa.string()),
        "observed": pa.float64(),
        "expected": pa.float64(),
    }
)


def score_by_key(
    events: Any, model: ContinuousCP, key: Hashable | Sequence[Hashable], *, explain: bool = False
) -> Any:
    """Run a copy of `model` for each key on the executors, and return the rows with their scores.

    A key's rows get the scores that `ContinuousCP.partial_fit_score` gives them: in one call for a batch DataFrame,
    and in a call per micro-batch for a stream. There the models live in Spark's state store, as the files that `save`
    writes, and go on from the checkpoint after a restart.

    Parameters
    ----------
    events : Spark DataFrame
        Batch or streaming, from a classic or a Connect session.
    model : ContinuousCP
        Not fitted. It is not changed.
    key : column name or list of column names
        As in ``groupBy``, null is a key like any other.
    explain : bool, default False
        Also return ``reason``, ``by`` (an array of names), ``observed`` and ``expected``.

    Returns
    -------
    Spark DataFrame
        The columns of `events`, then ``score``. That is null where the local score is NaN, which Spark would rank
        above every number. Write a stream in the output mode "append".
    """
    if not is_spark(events):
        raise TypeError(f"events must be a Spark DataFrame, not {type(events).__name__}.")
    if not isinstance(model, ContinuousCP):
        raise TypeError(f"model must be a ContinuousCP, not {show(model)}.")
    if model.__sklearn_is_fitted__():
        raise ValueError(
            "model is fitted, but each key starts anew. Pass ContinuousCP(**model.get_params())."
        )
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if not keys:
        raise ValueError("key must name at least one column.")
    added = _EXPLAINED if check_flag(explain, "explain") else _SCORED
    header, plain = Header.of(events, keys)._replace(names=events.columns), by_position(events)
    schema, empty = (
        widened(events, from_arrow_schema(added)),
        to_arrow_schema(plain.schema, timezone="UTC").empty_table(),
    )
    positions = list(dict.fromkeys(map(events.columns.index, keys)))
    for position in positions:
        if pa.types.is_nested(empty.schema.types[position]):
            raise TypeError(f"Column {header.names[position]!r} is nested. Use its fields as the key.")
    scorer = _Scorer(
        copy.deepcopy(model), header, [header.names[position] for position in positions], explain
    )
    scorer.new_model().partial_fit_score(scorer.table(empty))  # Bad parameters and columns are refused now.

    bundles = plain.mapInArrow(partial(_bundle, positions), _BUNDLES)
    if events.isStreaming:
        scored = bundles.groupBy("key").applyInPandasWithState(
            scorer.go_on, _ROWS, _STATE, "append", "NoTimeout"
        )
        rows = scored.mapInArrow(_unbundle, schema)
    else:
        rows = bundles.repartition("key").sortWithinPartitions("key").mapInArrow(scorer.score_all, schema)
    return rows.toDF(*header.names, *added.names)


class _Scorer(NamedTuple):
    """What runs on the executors once a key's bundles have met."""

    model: ContinuousCP
    header: Header
    keys: list[Hashable]
    explain: bool

    def new_model(self) -> ContinuousCP:
        return copy.deepcopy(self.model)

    def table(self, rows: pa.Table) -> pa.Table:
        columns = self.header._replace(names=range(rows.num_columns)).columns(rows)
        return pa.table(list(columns.values()), names=self.header.names)

    def score_all(self, batches: Batches) -> Batches:
        """Score a partition of a batch DataFrame."""
        spare_the_collector()
        bundles = (each for batch in batches for each in zip(*batch.to_pydict().values(), strict=True))
        for key, group in itertools.groupby(bundles, itemgetter(0)):
            yield from self._scored(key, None, (bundle[1:] for bundle in group))[0].to_batches()

    def go_on(self, key: tuple[str], frames: Iterable[pd.DataFrame], state: Any) -> Iterator[pd.DataFrame]:
        """Score one key's rows of a micro-batch."""
        spare_the_collector()
        bundles = (each for frame in frames for each in zip(frame["place"], frame["rows"], strict=True))
        rows, model = self._scored(key[0], state.get[0] if state.exists else None, bundles)
        state.update((to_bytes(model),))
        yield pd.DataFrame({"rows": list(map(_written, rows.to_batches()))})

    def _scored(
        self, key: str, saved: bytes | None, bundles: Iterable[tuple[int, bytes]]
    ) -> tuple[pa.Table, ContinuousCP]:
        rows = pa.Table.from_batches([_read(data) for _, data in sorted(bundles, key=itemgetter(0))])
        try:
            model = self.new_model()
            if saved is not None:
                model = from_bytes(saved, "the checkpoint's model").set_params(**model.get_params())
            scores = model.partial_fit_score(self.table(rows), explain=self.explain)
        except REFUSALS as error:
            named = ", ".join(
                f"{name}={show(part)}" for name, part in zip(self.keys, json.loads(key), strict=True)
            )
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"Key {named}: {error}"
            ) from None
        columns = scores if isinstance(scores, pd.DataFrame) else {"score": scores}
        for field in _EXPLAINED if self.explain else _SCORED:
            rows = rows.append_column(
                field, pa.array(np.asarray(columns[field.name]), field.type, from_pandas=True)
            )
        return rows, model


def _bundle(keys: list[int], batches: Batches) -> Batches:
    spare_the_collector()
    context = TaskContext.get()
    assert context is not None
    for place, rows in enumerate(_stretches(batches), context.partitionId() << 32):
        numbered = rows.select(keys).append_column("row", pa.array(np.arange(len(rows))))
        groups = numbered.group_by(numbered.column_names[:-1], use_threads=False).aggregate([("row", "list")])
        members = groups["row_list"].combine_chunks()
        (ordered,) = rows.combine_chunks().take(members.flatten()).to_batches()
        bundles = [
            _written(ordered[start:end]) for start, end in itertools.pairwise(members.offsets.to_pylist())
        ]
        # In UTC, a key's text does not depend on the session.
        parts = Header(range(len(keys)), "UTC").columns(groups.drop_columns("row_list")).values()
        names = [
            json.dumps(each, default=str) for each in zip(*(part.to_pylist() for part in parts), strict=True)
        ]
        yield pa.record_batch({"key": names, "place": [place] * len(names), "rows": bundles})


def _stretches(batches: Batches) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        if (size := size + batch.nbytes) >= _STRETCH:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _unbundle(batches: Batches) -> Batches:
    spare_the_collector()
    for batch in batches:
        yield from map(_read, batch["rows"].to_pylist())


def _written(rows: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return sink.getvalue().to_pybytes()


def _read(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
