"""A tensor whose entries stay on Spark's executors. Imported only once a user has handed one over.

The entries are shuffled once, so that those of a cell meet. Each partition is then packed as a
`SparseTensor` over its own labels, and cached. An MTTKRP broadcasts the factors that changed and collects
each partition's rows, which the driver adds up in a fixed order.
"""

import copy
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.spark import check_frame
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Schema, read_table
from tensorly_stream.als.packing import largest_of, renumber
from tensorly_stream.als.sparse import SparseTensor

# Packing this many takes a Python worker about 400 MB.
_ROWS_PER_PARTITION = 4_000_000


class SparkTensor:
    """See `loop.Tensor` for the members. `cleanup` is told how to release all that is put on the cluster.

    Attributes
    ----------
    shape, new_labels
        As `read_table` gives them.
    """

    def __init__(self, frame: Any, schema: Schema, cleanup: ExitStack) -> None:
        if type(frame).__module__.startswith("pyspark.sql.connect"):
            raise TypeError(
                "X comes from Spark Connect, which has no broadcasts. Use a classic SparkSession."
            )
        frame, n_rows, n_labels = check_frame(frame, schema)
        self._context = frame.sparkSession.sparkContext
        order = len(n_labels)
        n_parts = max(self._context.defaultParallelism, -(-n_rows // _ROWS_PER_PARTITION))
        # Split along the largest mode, each partition returns only its own share of that mode's rows.
        keys = [int(np.argmax(n_labels))] if max(n_labels) >= 100 * n_parts else range(order)
        packed = frame.repartition(n_parts, *map(str, keys)).mapInArrow(
            partial(_pack, order), "summary binary, tensor binary"
        )
        # The summary stays pickled, or every job would build its labels again.
        self._parts = packed.rdd.map(tuple).persist(StorageLevel.MEMORY_AND_DISK)
        cleanup.callback(self._parts.unpersist, blocking=True)
        found = self._parts.map(itemgetter(0)).mapPartitionsWithIndex(_numbered).collect()
        summaries = {number: pickle.loads(summary) for number, summary in found}
        self.squared_norm = float(sum(summary[0] for summary in summaries.values()))
        self._rows: dict[int, list[np.ndarray]] = {number: [] for number in summaries}
        self.used: list[np.ndarray] = []
        self.new_labels: list[list[Any]] = []
        for mode, labels in enumerate(schema.labels):
            self._add_mode(labels, [summary[1][mode] for summary in summaries.values()])
        self.shape = tuple(
            len(old) + len(new) for old, new in zip(schema.labels, self.new_labels, strict=True)
        )
        self._cleanup, self._tops = cleanup, {number: summary[2] for number, summary in summaries.items()}
        self._shared_rows = self._context.broadcast(self._rows)
        cleanup.callback(self._shared_rows.destroy, blocking=True)
        self._sent: dict[int, tuple[np.ndarray, Any]] = {}
        for mode in range(order):
            cleanup.callback(self._withdraw, mode)

    def _add_mode(self, labels: Labels, parts: list[tuple[list[Any], np.ndarray]]) -> None:
        """Find where each partition's rows lie among `used`, given its labels and those that it uses."""
        rows, new = labels.plan(Table({0: [label for part in parts for label in part[0]]}), 0, sort=True)
        starts = np.cumsum([0, *(len(part[0]) for part in parts)])
        kept = [rows[start + part[1]] for start, part in zip(starts, parts, strict=False)]
        used, positions = renumber(np.concatenate([rows[:0], *kept]), len(labels) + len(new))
        pieces = np.split(positions, np.cumsum([len(part) for part in kept], dtype=np.intp))
        for known, piece in zip(self._rows.values(), pieces, strict=False):
            known.append(piece)
        self.used.append(used)
        self.new_labels.append(new)

    def reaches_into(self, block: Sequence[int]) -> bool:
        inside = [int(np.searchsorted(used, size)) for used, size in zip(self.used, block, strict=True)]
        return all(inside) and any(reached for _, reached in self._run(_reaches_into, inside))

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        cells = np.concatenate([np.empty((0, len(self.used)), np.intp), *map(self._top_cells, self._tops)])
        values = np.concatenate([np.empty(0), *(top[1] for top in self._tops.values())])
        chosen = largest_of(values)
        return cells[chosen], values[chosen]

    def without(self, cells: np.ndarray) -> "SparkTensor":
        gone = {
            number: (self._top_cells(number)[:, None] == cells).all(axis=2).any(axis=1)
            for number in self._tops
        }
        rest = copy.copy(self)
        rest._parts = self._parts.mapPartitionsWithIndex(partial(_without, gone)).persist(
            StorageLevel.MEMORY_AND_DISK
        )
        self._cleanup.callback(rest._parts.unpersist, blocking=True)
        rest.squared_norm = float(sum(rest._parts.map(itemgetter(0)).collect()))
        return rest

    def _top_cells(self, number: int) -> np.ndarray:
        modes = zip(self.used, self._rows[number], self._tops[number][0], strict=True)
        return np.stack([used[rows[positions]] for used, rows, positions in modes], axis=1)

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        others = [other for other in range(len(factors)) if other != mode]
        for other in others:
            rows = factors[other][: len(self.used[other])]
            if other not in self._sent or not np.array_equal(self._sent[other][0], rows):
                self._withdraw(other)
                self._sent[other] = rows.copy(), self._context.broadcast(rows)
        sent = {other: self._sent[other][1] for other in others}
        for number, product in self._run(_mttkrp, sent, mode, out.shape[1]):
            out[self._rows[number][mode]] += product

    def _run(self, function: Any, *arguments: Any) -> list[tuple[int, Any]]:
        """Return each partition's number, with ``function(tensor, rows, *arguments)``."""
        task = partial(_apply, function, self._shared_rows, arguments)
        return self._parts.mapPartitionsWithIndex(task).collect()

    def _withdraw(self, mode: int) -> None:
        if mode in self._sent:
            self._sent.pop(mode)[1].destroy()


def _pack(order: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Pack one partition. Sorted labels and cells make it the same when a lost one is computed again."""
    if collected := list(batches):
        table = Table(pa.Table.from_batches(collected))
        schema = Schema([Labels(str(mode)) for mode in range(order)], "value" if table.has("value") else None)
        entries, labels = read_table(table, schema)
        del table, collected
        tensor = SparseTensor(*entries)
        cells, values = tensor.largest()
        top = list(map(np.searchsorted, tensor.used, cells.T)), values
        summary = tensor.squared_norm, list(zip(labels, tensor.used, strict=True)), top
        yield pa.record_batch({"summary": [pickle.dumps(summary)], "tensor": [pickle.dumps(tensor)]})


def _numbered(number: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    return ((number, item) for item in items)


def _apply(function: Any, rows: Any, arguments: Any, number: int, parts: Any) -> Iterator[tuple[int, Any]]:
    for _, tensor in parts:
        yield number, function(pickle.loads(tensor), rows.value[number], *arguments)


def _without(gone: dict[int, np.ndarray], number: int, parts: Any) -> Iterator[tuple[float, bytes]]:
    for _, packed in parts:
        tensor = pickle.loads(packed)
        rest = tensor.without(tensor.largest()[0][gone[number]])
        yield rest.squared_norm, pickle.dumps(rest)


def _reaches_into(tensor: SparseTensor, rows: list[np.ndarray], inside: list[int]) -> bool:
    return tensor.has_entry_among([part < size for part, size in zip(rows, inside, strict=True)])


def _mttkrp(
    tensor: SparseTensor, rows: list[np.ndarray], sent: dict[int, Any], mode: int, width: int
) -> np.ndarray:
    factors = [aligned_zeros((len(part), width)) for part in rows]
    for other, broadcast in sent.items():
        np.take(broadcast.value, rows[other], axis=0, out=factors[other], mode="clip")
    # Spark already runs a task per core.
    tensor.add_mttkrp(factors[mode], factors, mode, threaded=False)
    return factors[mode]
