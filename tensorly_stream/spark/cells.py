"""Cells that stay on the executors, for the Poisson and the missing-cells models."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream.losses.cells import CellTask, Groups, GroupTask, PackedCells, Result, spans
from tensorly_stream.spark.partitions import Partitions
from tensorly_stream.spark.store import Call


def pack(average: bool, entries: Entries) -> tuple[PackedCells, None]:
    """Pack one partition of `SparkCells`."""
    cells = PackedCells(*entries, average=average)
    cells.threaded = False  # Spark already runs a task on each core.
    return cells, None


class SparkCells:
    """See `losses.cells.Cells` for the members."""

    def __init__(self, parts: Partitions) -> None:
        self._parts, self.used = parts, parts.used
        self._groups = [
            Call(PackedCells.grouped, parts.packed, mode, keep=True) for mode in range(len(self.used))
        ]

    def total(self, task: CellTask, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, totals = None, []
        for number, (by_mode, part) in self._parts.run(
            Call(_total, self._parts.packed, task, self._stacked(rows))
        ):
            out = aligned_zeros((len(rows), by_mode[0].shape[1])) if out is None else out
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
            out = aligned_zeros((len(self.used[mode]), share.shape[1])) if out is None else out
            self._parts.add(out, mode, [(number, share)])
        assert out is not None
        return [consume(0, out)]

    def _stacked(self, rows: np.ndarray) -> Call:
        return Call(
            _stack, *(self._parts.rows(mode, rows[span]) for mode, span in enumerate(spans(self.used)))
        )


def _stack(*rows: np.ndarray) -> np.ndarray:
    return np.concatenate(rows, out=aligned_zeros((sum(map(len, rows)), rows[0].shape[1])))


def _total(cells: PackedCells, task: CellTask, rows: np.ndarray) -> tuple[list[np.ndarray], Any]:
    by_row, totals = cells.total(task, rows)
    return [by_row[span] for span in spans(cells.used)], totals


def _row_sums(groups: Groups, task: GroupTask, rows: np.ndarray) -> np.ndarray:
    return task(groups, rows)
