"""Cells that stay on the executors, for the Poisson and the missing-cells models."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._core.threads import Result
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream.models.cells import Cells, CellTask, PackedCells, spans
from tensorly_stream.models.groups import GroupTask, RowGroups
from tensorly_stream.spark.partitions import Partitions
from tensorly_stream.spark.store import Call


def pack_cells(entries: Entries, *, average: bool) -> tuple[PackedCells, int]:
    """Pack one partition of `SparkCells`, and count its cells."""
    cells = PackedCells(*entries, average=average)
    cells.threaded = False  # Spark already runs a task on each core.
    return cells, len(cells.values)


class SparkCells:
    """See `models.cells.Cells` for the members."""

    def __init__(self, parts: Partitions) -> None:
        self.used = parts.used
        self._parts = parts
        self._groups = [
            Call(PackedCells.grouped, parts.packed, mode, keep=True) for mode in range(len(self.used))
        ]

    def total(self, task: CellTask, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out = None
        totals = []
        results = self._parts.run(Call(_total, self._parts.packed, task, self._stacked(rows)))
        for number, (by_mode, part) in results:
            if out is None:  # Only the task knows how many sums a row has.
                out = aligned_zeros((len(rows), by_mode[0].shape[1]))
            for mode, (span, share) in enumerate(zip(spans(self.used), by_mode, strict=True)):
                self._parts.add(out[span], mode, [(number, share)])
            totals.append(part)
        assert out is not None
        return out, np.sum(totals, axis=0)

    def by_row(
        self, task: GroupTask, rows: np.ndarray, mode: int, consume: Callable[[int, np.ndarray], Result]
    ) -> list[Result]:
        out = None
        for number, share in self._parts.run(Call(_row_sums, self._groups[mode], task, self._stacked(rows))):
            if out is None:
                out = aligned_zeros((len(self.used[mode]), share.shape[1]))
            self._parts.add(out, mode, [(number, share)])
        assert out is not None
        return [consume(0, out)]

    def nearby(self, most: int) -> Cells:
        if sum(self._parts.notes.values()) > most:
            return self
        indices: list[list[np.ndarray]] = [[] for _ in self.used]
        values = []
        for number, (own_rows, own_values) in self._parts.run(Call(_unpacked, self._parts.packed)):
            values.append(own_values)
            for mode, rows in enumerate(own_rows):
                indices[mode].append(self.used[mode][self._parts.positions[mode][number][rows]])
        # The cells are distinct, and zeros that are not observations are gone. So an average changes nothing.
        return PackedCells(
            list(map(np.concatenate, indices)), np.concatenate(values), self._parts.shape, average=True
        )

    def _stacked(self, rows: np.ndarray) -> Call:
        """Return each partition's own rows of all modes, stacked as `rows` is."""
        by_mode = [self._parts.rows(mode, rows[span]) for mode, span in enumerate(spans(self.used))]
        return Call(_stack, *by_mode)


def _stack(*rows: np.ndarray) -> np.ndarray:
    return np.concatenate(rows, out=aligned_zeros((sum(map(len, rows)), rows[0].shape[1])))


def _total(cells: PackedCells, task: CellTask, rows: np.ndarray) -> tuple[list[np.ndarray], Any]:
    by_row, totals = cells.total(task, rows)
    return [by_row[span] for span in spans(cells.used)], totals


def _unpacked(cells: PackedCells) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each cell's row among the partition's own, by mode, and the values."""
    return [cells.ids[:, mode] - span.start for mode, span in enumerate(spans(cells.used))], cells.values


def _row_sums(groups: RowGroups, task: GroupTask, rows: np.ndarray) -> np.ndarray:
    return task(groups, rows)
