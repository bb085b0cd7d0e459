"""One stream model for each key."""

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
from pyspark.sql.types import ArrayType, StringType, StructType

from tensorly_stream._core.checks import check_flag, show
from tensorly_stream._inputs.tensors import is_spark
from tensorly_stream._saving import from_bytes, to_bytes
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.spark.bundles import BUNDLES, bundle, in_order, unbundle, written
from tensorly_stream.spark.columns import Header, by_position, empty_table, widened, without_watermark
from tensorly_stream.spark.frames import REFUSALS
from tensorly_stream.spark.heap import Blanks, check_state_store
from tensorly_stream.spark.old_pyspark import RepairingPartial
from tensorly_stream.spark.session import count_cores
from tensorly_stream.spark.wire import Batches, spare_the_collector

# Checkpoints hold this column, so its name, type and content must stay as they are.
_STATE = StructType().add("model", "binary")
_OUTPUT = StructType().add("rows", "binary")
# The columns that are added, with their types in Spark and in Arrow.
_SCORED = {"score": ("double", pa.float64())}
_EXPLAINED = _SCORED | {
    "reason": ("string", pa.string()),
    "by": (ArrayType(StringType()), pa.list_(pa.string())),
    "observed": ("double", pa.float64()),
    "expected": ("double", pa.float64()),
}


def score_by_key(
    events: Any, model: ContinuousCP, key: Hashable | Sequence[Hashable], *, explain: bool = False
) -> Any:
    """Run a copy of `model` for each key on the executors, and return the rows with their scores.

    A key's rows get the scores that `ContinuousCP.partial_fit_score` gives them: in one call for a batch DataFrame,
    and in a call per micro-batch for a stream. There the models live in Spark's state store, as the files that `save`
    writes, and go on from the checkpoint after a restart. A stream is refused until a state store is chosen: see
    :doc:`spark`.

    Parameters
    ----------
    events : Spark DataFrame
        Batch or streaming, from a classic or a Connect session.
    model : ContinuousCP
        Not fitted. It is not changed.
    key : column name or list of column names
        As in ``groupBy``, null is a key like any other. Text is compared exactly, whatever its collation.
    explain : bool, default False
        Also return ``reason``, ``by`` (an array of names), ``observed`` and ``expected``.

    Returns
    -------
    Spark DataFrame
        The columns of `events`, then ``score``. That is null where the local score is NaN, which Spark would rank
        above every number. Write a stream in the output mode "append". A watermark on `events` does not pass;
        put it on the result.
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
    header = Header.of(events, keys)._replace(names=events.columns)
    positions = list(dict.fromkeys(map(events.columns.index, keys)))
    keys = [header.names[position] for position in positions]
    models = _KeyedModels(copy.deepcopy(model), header, keys, check_flag(explain, "explain"))
    added = StructType()
    for name, (spark_type, _) in models.added.items():
        added.add(name, spark_type)
    output = without_watermark(widened(events, added))

    empty = empty_table(events)
    for position in positions:
        if pa.types.is_nested(empty.schema.types[position]):
            raise TypeError(f"Column {header.names[position]!r} is nested. Use its fields as the key.")
    models.new_model().partial_fit_score(models.table(empty))  # Bad parameters and columns are refused now.

    bundles = by_position(events).mapInArrow(partial(bundle, positions), BUNDLES)
    if events.isStreaming:
        rows = _scored_stream(bundles, models).mapInArrow(unbundle, output)
    else:
        rows = bundles.repartition("key").sortWithinPartitions("key").mapInArrow(models.score_all, output)
    return rows.toDF(*header.names, *added.names)


def _scored_stream(bundles: Any, models: "_KeyedModels") -> Any:
    """Return the bundles with their scores. Only this operator can go on from the checkpoints that exist."""
    session = bundles.sparkSession
    check_state_store(session)
    blanks = Blanks.of(session)
    padded = bundles.repartition(count_cores(session), "key").mapInArrow(blanks.add_to_bundles, BUNDLES)
    scored = padded.groupBy("key").applyInPandasWithState(
        RepairingPartial(_score_micro_batch, models, blanks), _OUTPUT, _STATE, "append", "NoTimeout"
    )
    return scored.dropna()


def _score_micro_batch(
    models: "_KeyedModels", blanks: Blanks, key: tuple[str], frames: Iterable[pd.DataFrame], state: Any
) -> Iterator[pd.DataFrame]:
    spare_the_collector()
    bundles = pd.concat(frame.dropna(subset="rows") for frame in frames)
    rows = in_order(zip(bundles["place"], bundles["rows"], strict=True))
    scored, model = models.score(key[0], rows, state.get[0] if state.exists else None)
    saved = to_bytes(model)
    state.update((saved,))
    yield blanks.add_to_output(list(map(written, scored.to_batches())), saved)


class _KeyedModels(NamedTuple):
    """What runs on the executors once a key's bundles have met."""

    template: ContinuousCP
    header: Header
    keys: list[Hashable]
    explain: bool

    @property
    def added(self) -> dict[str, tuple[Any, pa.DataType]]:
        return _EXPLAINED if self.explain else _SCORED

    def new_model(self) -> ContinuousCP:
        return copy.deepcopy(self.template)

    def table(self, rows: pa.Table) -> pa.Table:
        """Give rows the user's names, which may repeat, and the session's zone."""
        columns = self.header._replace(names=range(rows.num_columns)).columns(rows)
        return pa.table(list(columns.values()), names=self.header.names)

    def score_all(self, batches: Batches) -> Batches:
        """Score a partition of a batch DataFrame, which is sorted by key."""
        spare_the_collector()
        bundles = (row for batch in batches for row in batch.to_pylist())
        for key, group in itertools.groupby(bundles, itemgetter("key")):
            scored, _ = self.score(key, in_order(map(itemgetter("place", "rows"), group)), None)
            yield from scored.to_batches()

    def score(self, key: str, rows: pa.Table, saved: bytes | None) -> tuple[pa.Table, ContinuousCP]:
        """Return one key's rows with their scores, and the model that has learnt from them."""
        try:
            model = self.new_model()
            if saved is not None:
                model = from_bytes(saved, "the checkpoint's model").set_params(**model.get_params())
            scores = model.partial_fit_score(self.table(rows), explain=self.explain)
        except REFUSALS as error:
            parts = zip(self.keys, json.loads(key), strict=True)
            named = ", ".join(f"{name}={show(part)}" for name, part in parts)
            refusal = TypeError if isinstance(error, TypeError) else ValueError
            raise refusal(f"Key {named}: {error}") from None
        columns = scores if isinstance(scores, pd.DataFrame) else {"score": scores}
        for name, (_, arrow_type) in self.added.items():
            rows = rows.append_column(name, pa.array(np.asarray(columns[name]), arrow_type, from_pandas=True))
        return rows, model
