"""A DataFrame's cells in packed partitions, and how the rows of each lie among those of the whole tensor.

One shuffle brings the entries of a cell together. A partition is packed over its own labels, so it needs and returns
only the factor rows that it touches.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Entries, Schema, read_table
from tensorly_stream.models.packing import renumber
from tensorly_stream.spark.columns import Header
from tensorly_stream.spark.frames import REFUSALS, Frame
from tensorly_stream.spark.store import Call, Item, Packed, Sent
from tensorly_stream.spark.transport import Transport

#: Returns packed entries, which have `used`, and a note about them for the driver.
Pack = Callable[[Entries], tuple[Any, Any]]


class Plan(NamedTuple):
    """How the cells are shared out."""

    #: The number of partitions.
    n_parts: int
    #: A task takes its partitions one after the other.
    n_tasks: int
    #: The mode, if any, each of whose slices lies in a single partition.
    split: int | None


class _PartitionSummary(NamedTuple):
    """What the driver learns of a partition: each mode's labels, which of them hold anything, and its note."""

    labels: list[list[Any]]
    used: list[np.ndarray]
    note: Any
    #: The numbers of entries and of used rows. Kernels check no bounds, so these must stay as they were.
    sizes: list[int]


class _SentRows(NamedTuple):
    matrix: np.ndarray
    item: Sent


class _Kept(NamedTuple):
    packed: Any
    #: As in `_PartitionSummary`.
    sizes: list[int]


class Partitions:
    """The packed partitions of a DataFrame.

    Attributes
    ----------
    shape, new_labels
        As `read_table` gives them.
    used : list of ndarray
        For each mode, the sorted indices of the slices that hold anything.
    split : int or None
        See `Plan`.
    positions : list of dict
        For each mode and partition, where the partition's rows lie among `used`.
    notes : dict
        What `pack` said about each partition.
    packed : Item
        What `pack` made of each partition.
    """

    def __init__(self, frame: Frame, pack: Pack, plan: Plan, cleanup: ExitStack) -> None:
        self.split = plan.split
        keys = frame.modes if plan.split is None else [frame.modes[plan.split]]
        rows = frame.rows.repartition(plan.n_parts, *keys)
        no_labels = Schema([Labels(name) for name in frame.schema.names], frame.schema.value)
        packer = partial(_pack, frame.header, no_labels, frame.kind, pack)
        self._transport = Transport(rows, packer, plan.n_tasks, cleanup)
        self.notes: dict[int, Any] = {}
        with frame.naming_the_row():
            sizes = self._number_labels(frame.schema, self._transport.summaries())
        self.packed = Call(_unchanged, Packed(), Sent(sizes.items()))
        self._sent_positions = [Sent(positions.items()) for positions in self.positions]
        self._last_sent: dict[int, _SentRows] = {}

    def run(self, item: Item) -> Iterator[tuple[int, Any]]:
        """Yield each partition's number and its value of `item`, in order."""
        return self._transport.run(item)

    def rows(self, mode: int, matrix: np.ndarray, width: int | None = None) -> Item:
        """Return each partition's rows of `matrix`, padded to `width`. They are sent only if they changed."""
        matrix = matrix[: len(self.used[mode])]
        if mode not in self._last_sent or not np.array_equal(self._last_sent[mode].matrix, matrix):
            self._last_sent.pop(mode, None)  # Before the new copies are made.
            copy = np.array(matrix, order="C")
            if mode == self.split:  # Each partition gets only its own rows.
                sent = Sent((number, copy[positions]) for number, positions in self.positions[mode].items())
            else:
                sent = Sent([(None, copy)])
            self._last_sent[mode] = _SentRows(copy, sent)
        positions = slice(None) if mode == self.split else self._sent_positions[mode]
        return Call(_taken, self._last_sent[mode].item, positions, width or matrix.shape[1])

    def add(self, out: np.ndarray, mode: int, shares: Iterable[tuple[int, np.ndarray]]) -> None:
        """Add each partition's rows of `mode` to the first columns of `out`."""
        for number, share in shares:
            out[self.positions[mode][number], : share.shape[1]] += share

    def _number_labels(self, schema: Schema, summaries: Iterable[tuple[int, Any]]) -> dict[int, list[int]]:
        """Give the partitions' labels their rows. Return the `_PartitionSummary.sizes`."""
        # For each mode: a code for every label, in the order of arrival, and those of each partition's rows.
        code_books: list[dict[Any, int]] = [{} for _ in schema.labels]
        codes: list[dict[int, np.ndarray]] = [{} for _ in schema.labels]
        sizes = {}
        for number, summary in summaries:
            if isinstance(summary, Exception):
                raise summary
            self.notes[number] = summary.note
            sizes[number] = summary.sizes
            for mode, book in enumerate(code_books):
                coded = [book.setdefault(label, len(book)) for label in summary.labels[mode]]
                codes[mode][number] = np.array(coded, np.uint32)[summary.used[mode]]

        self.used: list[np.ndarray] = []
        self.new_labels: list[list[Any]] = []
        self.positions: list[dict[int, np.ndarray]] = []
        for labels, book, by_partition in zip(schema.labels, code_books, codes, strict=True):
            row_of_code, new = labels.plan(Table({labels.name: list(book)}), labels.name, sort=True)
            rows = row_of_code[np.concatenate(list(by_partition.values()))]
            used, positions = renumber(rows, len(labels) + len(new))
            ends = np.cumsum([len(part) for part in by_partition.values()])
            self.positions.append(dict(zip(by_partition, np.split(positions, ends[:-1]), strict=True)))
            self.used.append(used)
            self.new_labels.append(new)
        self.shape = tuple(
            len(old) + len(new) for old, new in zip(schema.labels, self.new_labels, strict=True)
        )
        return sizes


def _pack(
    header: Header, schema: Schema, kind: str, pack: Pack, batches: list[pa.RecordBatch]
) -> tuple[Any, Any]:
    """Labels and cells are sorted, so a lost partition comes out the same again."""
    table = Table(header.columns(pa.Table.from_batches(batches)))
    batches.clear()
    try:
        entries, labels = read_table(table, schema, kind)
    except REFUSALS as error:
        return None, error
    del table
    packed, note = pack(entries)
    sizes = [len(entries.values), *map(len, packed.used)]
    return _Kept(packed, sizes), _PartitionSummary(labels, packed.used, note, sizes)


def _unchanged(kept: _Kept | None, sizes: list[int]) -> Any:
    if kept is None or kept.sizes != sizes:
        raise RuntimeError(
            "A lost partition of X came back with other rows. Write X to a table, and fit that."
        )
    return kept.packed


def _taken(matrix: np.ndarray, positions: np.ndarray | slice, width: int) -> np.ndarray:
    taken = matrix[positions]
    rows = aligned_zeros((len(taken), width))
    rows[:, : taken.shape[1]] = taken
    return rows
