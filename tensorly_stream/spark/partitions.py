"""A DataFrame's cells in packed partitions, and how the rows of each lie among those of the whole tensor.

One shuffle brings the entries of a cell together. A partition is packed over its own labels, so it needs and returns
only the factor rows that it touches.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Entries, Schema, read_table
from tensorly_stream.als.packing import renumber
from tensorly_stream.spark.columns import Header
from tensorly_stream.spark.frames import REFUSALS, Frame
from tensorly_stream.spark.store import Call, Item, Packed, Sent
from tensorly_stream.spark.transport import Transport

#: Returns packed entries, which have `used`, and a note about them for the driver.
Pack = Callable[[Entries], tuple[Any, Any]]


class Plan(NamedTuple):
    """How the cells are shared out."""

    n_parts: int
    #: A task takes its partitions one after the other.
    n_tasks: int
    #: The mode, if any, each of whose slices lies in a single partition.
    split: int | None


class _Summary(NamedTuple):
    labels: list[list[Any]]
    used: list[np.ndarray]
    note: Any
    #: The numbers of entries and of used rows. Kernels check no bounds, so these must stay as they were.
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
        n_parts, n_tasks, split = plan
        rows = frame.rows.repartition(n_parts, *(frame.modes if split is None else [frame.modes[split]]))
        blank = Schema([Labels(name) for name in frame.schema.names], frame.schema.value)
        transport = Transport(rows, partial(_pack, frame.header, blank, frame.kind, pack), n_tasks, cleanup)
        self.run, self.split = transport.run, split
        self.notes: dict[int, Any] = {}
        with frame.naming_the_row():
            sizes = self._number(frame.schema, transport.summaries())
        self.packed = Call(_unchanged, Packed(), Sent(sizes.items()))
        self._positions = [Sent(positions.items()) for positions in self.positions]
        self._sent: dict[int, tuple[np.ndarray, Sent]] = {}

    def rows(self, mode: int, matrix: np.ndarray, width: int | None = None) -> Item:
        """Return each partition's rows of `matrix`, padded to `width`. They are sent only if they changed."""
        matrix = matrix[: len(self.used[mode])]
        if mode not in self._sent or not np.array_equal(self._sent[mode][0], matrix):
            self._sent.pop(mode, None)
            copy = np.array(matrix, order="C")
            shares = ((number, copy[positions]) for number, positions in self.positions[mode].items())
            self._sent[mode] = copy, Sent(shares if mode == self.split else [(None, copy)])
        positions = slice(None) if mode == self.split else self._positions[mode]
        return Call(_taken, self._sent[mode][1], positions, width or matrix.shape[1])

    def add(self, out: np.ndarray, mode: int, shares: Iterable[tuple[int, np.ndarray]]) -> None:
        """Add each partition's rows of `mode` to the first columns of `out`."""
        for number, share in shares:
            out[self.positions[mode][number], : share.shape[1]] += share

    def _number(self, schema: Schema, summaries: Iterable[tuple[int, Any]]) -> dict[int, list[int]]:
        """Give the partitions' labels their rows. Return the `_Summary.sizes`."""
        seen: list[dict[Any, int]] = [{} for _ in schema.labels]
        codes: list[dict[int, np.ndarray]] = [{} for _ in schema.labels]
        sizes = {}
        for number, summary in summaries:
            if isinstance(summary, Exception):
                raise summary
            self.notes[number], sizes[number] = summary.note, summary.sizes
            for known, found, labels, used in zip(seen, codes, summary.labels, summary.used, strict=True):
                found[number] = np.array(
                    [known.setdefault(label, len(known)) for label in labels], np.uint32
                )[used]
        self.used: list[np.ndarray] = []
        self.new_labels: list[list[Any]] = []
        self.positions: list[dict[int, np.ndarray]] = []
        for labels, known, found in zip(schema.labels, seen, codes, strict=True):
            rows, new = labels.plan(Table({labels.name: list(known)}), labels.name, sort=True)
            used, positions = renumber(rows[np.concatenate(list(found.values()))], len(labels) + len(new))
            ends = np.cumsum([len(part) for part in found.values()])
            self.positions.append(dict(zip(found, np.split(positions, ends[:-1]), strict=True)))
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
    return (packed, sizes), _Summary(labels, packed.used, note, sizes)


def _unchanged(kept: tuple[Any, list[int]] | None, sizes: list[int]) -> Any:
    if kept is None or kept[1] != sizes:
        raise RuntimeError(
            "A lost partition of X came back with other rows. Write X to a table, and fit that."
        )
    return kept[0]


def _taken(matrix: np.ndarray, positions: np.ndarray | slice, width: int) -> np.ndarray:
    taken = matrix[positions]
    rows = aligned_zeros((len(taken), width))
    rows[:, : taken.shape[1]] = taken
    return rows
