"""A tensor whose entries stay on the executors. Each partition runs the local kernel, and the driver adds up."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream.models.packing import largest_of, peak_of
from tensorly_stream.models.squared.loop import ALS
from tensorly_stream.models.squared.sparse import SparseTensor
from tensorly_stream.spark.partitions import Partitions
from tensorly_stream.spark.store import Call, Item, Sent
from tensorly_stream.spark.sweeps import mttkrp, split_als


class _Note(NamedTuple):
    squared_norm: float
    #: For each mode, the largest cells' positions among the partition's rows.
    largest_rows: list[np.ndarray]
    largest_values: np.ndarray


def pack_tensor(entries: Entries) -> tuple[SparseTensor, _Note]:
    """Pack one partition of a `SparkTensor`."""
    tensor = SparseTensor(*entries)
    cells, values = tensor.largest()
    return tensor, _Note(tensor.squared_norm, list(map(np.searchsorted, tensor.used, cells.T)), values)


class SparkTensor:
    """See `loop.Tensor` for the members."""

    def __init__(self, parts: Partitions) -> None:
        self.used = parts.used
        self._parts = parts
        self._packed: Item = parts.packed
        self.squared_norm = float(sum(note.squared_norm for note in parts.notes.values()))

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        others = [factor for other, factor in enumerate(factors) if other != mode]
        # Padding need not travel.
        rank = 1 + int(np.flatnonzero(min(others, key=len).any(axis=0)).max(initial=-1))
        if rank and self.squared_norm:
            rows = [
                None if other == mode else self._parts.rows(other, factor[:, :rank], padded(rank))
                for other, factor in enumerate(factors)
            ]
            self._parts.add(out, mode, self._parts.run(Call(mttkrp, self._packed, rank, *rows)))

    def sweeping(self, als: ALS) -> AbstractContextManager[ALS]:
        """See `ALS.sweeping`."""
        if self._parts.split is None:
            return nullcontext(als)
        return split_als(als, self._parts, self._packed)

    def reaches_into(self, block: Sequence[int]) -> bool:
        inside = [used < size for used, size in zip(self.used, block, strict=True)]
        if not all(flags.any() for flags in inside):
            return False
        rows = [self._parts.rows(mode, flags[:, None]) for mode, flags in enumerate(inside)]
        return any(reached for _, reached in self._parts.run(Call(_reaches_into, self._packed, *rows)))

    def peak(self) -> float:
        return peak_of(self.largest()[1])

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        cells = np.concatenate([self._largest_cells(number) for number in self._parts.notes])
        values = np.concatenate([note.largest_values for note in self._parts.notes.values()])
        chosen = largest_of(values)
        return cells[chosen], values[chosen]

    def without(self, cells: np.ndarray) -> "SparkTensor":
        gone = Sent(
            (number, (self._largest_cells(number)[:, None] == cells).all(axis=2).any(axis=1))
            for number in self._parts.notes
        )
        rest = copy.copy(self)
        rest._packed = Call(_without, self._packed, gone, keep=True)
        rest.squared_norm = sum(
            norm for _, norm in self._parts.run(Call(getattr, rest._packed, "squared_norm"))
        )
        return rest

    def _largest_cells(self, number: int) -> np.ndarray:
        modes = zip(self.used, self._parts.positions, self._parts.notes[number].largest_rows, strict=True)
        return np.stack([used[positions[number][rows]] for used, positions, rows in modes], axis=1)


def _reaches_into(tensor: SparseTensor, *inside: np.ndarray) -> bool:
    return tensor.has_entry_among([flags[:, 0] > 0 for flags in inside])


def _without(tensor: SparseTensor, gone: np.ndarray) -> SparseTensor:
    return tensor.without(tensor.largest()[0][gone])
