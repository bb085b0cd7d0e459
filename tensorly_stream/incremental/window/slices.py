"""The slices that a window holds. Their mode comes first here, wherever it stands in the user's tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_flag, check_int
from tensorly_stream._core.kinds import MISSING, SQUARED
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream.models.packing import sorted_cells
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.loop import Tensor
from tensorly_stream.models.squared.sparse import SparseTensor


@dataclass(frozen=True)
class DenseSlices:
    """The slices ``buffer[slots]``, oldest first. New ones go into the other slots, which leaves these as they are."""

    buffer: np.ndarray
    slots: np.ndarray
    #: One for each slice.
    squared_norms: np.ndarray

    @classmethod
    def of(cls, slices: Sequence[np.ndarray], shape: Sequence[int], n_spare: int) -> Self:
        """Copy slices into a new buffer, which has room for slices of this shape."""
        buffer = np.zeros((len(slices) + n_spare, *shape))
        for slot, part in zip(buffer, slices, strict=False):
            slot[tuple(map(slice, part.shape))] = part
        return cls(buffer, np.arange(len(slices)), _squared_norms(buffer[: len(slices)]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of slices, and the shape of one."""
        return len(self.slots), *self.buffer.shape[1:]

    def array(self) -> np.ndarray:
        """Return a copy of the slices."""
        return self.buffer[self.slots]

    def appended(self, new: np.ndarray, n_gone: int, window: int) -> Self:
        """Drop the oldest `n_gone` slices, and put `new` ones behind the others."""
        is_free = np.ones(len(self.buffer), bool)
        is_free[self.slots] = False
        slots = np.flatnonzero(is_free)[: len(new)]
        staying = self.slots[n_gone:]
        if len(slots) < len(new) or new.shape[1:] != self.shape[1:]:
            # Sweeps pass over spare slots too, so a full window has only those that its next call needs.
            length = len(staying) + len(new)
            n_spare = min(len(new), length // 4 + 1) + min(length // 4, window - length)
            return self.of([*(self.buffer[slot] for slot in staying), *new], new.shape[1:], n_spare)
        self.buffer[slots] = new
        squared_norms = np.concatenate([self.squared_norms[n_gone:], _squared_norms(self.buffer[slots])])
        return type(self)(self.buffer, np.concatenate([staying, slots]), squared_norms)


class _SlotTensor:
    """What sweeps need of `loop.Tensor`. The first factor has a row for each slice, and none for spare slots."""

    def __init__(self, slices: DenseSlices) -> None:
        self.used = list(map(np.arange, slices.shape))
        self.squared_norm = float(slices.squared_norms.sum())
        self._slices = slices
        self._buffer = DenseTensor(slices.buffer, self.squared_norm)

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        slots = self._slices.slots
        by_slot = np.zeros((len(self._slices.buffer), out.shape[1]))
        if mode == 0:
            self._buffer.add_mttkrp(by_slot, [by_slot, *factors[1:]], mode)
            out += by_slot.take(slots, axis=0)
        else:
            by_slot[slots] = factors[0]
            self._buffer.add_mttkrp(out, [by_slot, *factors[1:]], mode)


def _squared_norms(slices: np.ndarray) -> np.ndarray:
    flat = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    return np.einsum("ij,ij->i", flat, flat)


@dataclass(frozen=True)
class HeldSlices:
    """The last slices of one mode: an array if they came as one to the default model, and entries otherwise."""

    mode: int
    held: DenseSlices | Entries
    #: How many slices have left.
    n_dropped: int = 0
    #: Whether a call has appended along `mode`. After a `fit`, the first that appends may name another.
    is_settled: bool = False

    @classmethod
    def empty(cls, mode: int, order: int) -> Self:
        """Return a window before its first call."""
        return cls(mode, Entries([np.zeros(0, np.int32)] * order, np.zeros(0), (0,) * order))

    @property
    def shape(self) -> tuple[int, ...]:
        """The window's shape, in the user's order of the modes."""
        return tuple(self._put_back(self.held.shape))

    def tensor(self) -> Tensor:
        """Return the slices as ALS takes them, with their mode first."""
        return (
            SparseTensor(*self.held)
            if isinstance(self.held, Entries)
            else cast(Tensor, _SlotTensor(self.held))
        )

    def data(self) -> Entries | np.ndarray:
        """Return the slices in the user's order of the modes."""
        held = self.held
        if isinstance(held, Entries):
            return Entries(self._put_back(held.indices), held.values, self.shape)
        return np.moveaxis(held.array(), 0, self.mode)

    def added(self, data: Entries | np.ndarray, first: int, window: int, kind: str) -> Self:
        """Add `data`, whose slice 0 is the window's slice `first`, and keep the last `window` slices.

        `first` is negative if `data` also has slices that have left. Cells that are held already add up, or with
        missing cells are averaged.
        """
        length = self.shape[self.mode]
        total = max(length, first + data.shape[self.mode])
        n_gone = max(total - window, 0)
        held: DenseSlices | Entries
        if isinstance(data, np.ndarray):
            data = data.transpose(self._put_first(range(data.ndim)))
        else:
            data = Entries(self._put_first(data.indices), data.values, tuple(self._put_first(data.shape)))
        if kind == SQUARED and isinstance(data, np.ndarray) and first == length and n_gone >= length:
            # No old slice stays.
            held = DenseSlices.of(list(data[n_gone - length :]), data.shape[1:], n_spare=1)
        elif isinstance(self.held, DenseSlices) and first == length and _suits(data, self.held, window):
            held = self.held.appended(_as_array(data), n_gone, window)
        elif isinstance(self.held, DenseSlices) and first == 0 and data.shape == self.held.shape:
            # An addition to the cells that are held.
            held = DenseSlices.of(list(self.held.array() + _as_array(data)), data.shape[1:], n_spare=1)
        else:
            old = self.held if isinstance(self.held, Entries) else Entries.of(self.held.array())
            shape = (total - n_gone, *data.shape[1:])
            held = _joined([_shifted(old, -n_gone), _shifted(Entries.of(data), first - n_gone)], shape, kind)
        return replace(self, held=held, n_dropped=self.n_dropped + n_gone)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save."""
        meta = {"mode": self.mode, "n_dropped": self.n_dropped, "is_settled": self.is_settled}
        if isinstance(self.held, DenseSlices):
            # The order of the slots is that of sums, so a loaded model needs it to go on exactly.
            meta["n_slots"] = len(self.held.buffer)
            return meta, {"window_slices": self.held.array(), "window_slots": self.held.slots}
        return meta, {"window_indices": np.array(self.held.indices), "window_values": self.held.values}

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray], shape: Sequence[int]) -> Self:
        """Rebuild an exported window of this shape, trusting none of it."""
        self = cls.empty(check_int(meta["mode"], "mode", 0, len(shape) - 1), len(shape))
        shape = tuple(self._put_first(shape))
        held: DenseSlices | Entries
        if "window_slices" in arrays:
            array = take_array(arrays, "window_slices", np.float64, shape)
            n_slots = check_int(meta["n_slots"], "n_slots", len(array), 2 * len(array) + 1)
            slots = take_array(arrays, "window_slots", np.int64, (len(array),), 0, n_slots)
            require(len(np.unique(slots)) == len(slots), "two of the window's slices share a slot")
            held = DenseSlices(np.zeros((n_slots, *shape[1:])), slots, _squared_norms(array))
            held.buffer[slots] = array
        else:
            values = take_array(arrays, "window_values", np.float64, (None,))
            indices = take_array(arrays, "window_indices", np.int32, (len(shape), len(values)), 0)
            require((shape > indices.T).all(), "the window's entries do not go with the factors")
            held = Entries(list(indices), values, shape)
        n_dropped = check_int(meta["n_dropped"], "n_dropped", 0)
        return cls(self.mode, held, n_dropped, check_flag(meta["is_settled"], "is_settled"))

    def _put_first(self, by_mode: Sequence[Any]) -> list[Any]:
        return [by_mode[self.mode], *by_mode[: self.mode], *by_mode[self.mode + 1 :]]

    def _put_back(self, by_mode: Sequence[Any]) -> list[Any]:
        return [*by_mode[1 : self.mode + 1], by_mode[0], *by_mode[self.mode + 1 :]]


def _suits(data: Entries | np.ndarray, held: DenseSlices, window: int) -> bool:
    """Tell whether new slices can join dense ones. Sparse ones may not make the array larger than a full window."""
    is_alike = data.shape[1:] == held.shape[1:]
    return isinstance(data, np.ndarray) or (is_alike and data.shape[0] <= min(window, len(held.slots)))


def _as_array(data: Entries | np.ndarray) -> np.ndarray:
    return data if isinstance(data, np.ndarray) else data.dense()


def _shifted(entries: Entries, step: int) -> Entries:
    """Move entries along the first mode, and drop those that fall off its start."""
    index = np.add(entries.indices[0], step, dtype=np.intp)
    moved = entries._replace(indices=[index, *entries.indices[1:]])
    return moved if step >= 0 else moved.take(index >= 0)


def _joined(parts: Sequence[Entries], shape: tuple[int, ...], kind: str) -> Entries:
    """Return the entries of several tensors, with narrow indices. Readings of one cell stay apart, to be averaged."""
    if kind != MISSING:  # New slices lie behind the old, so that the whole then needs no sorting.
        parts = [*parts[:-1], _in_order(parts[-1], shape)]
    by_mode = zip(*(part.indices for part in parts), strict=True)
    indices = [np.concatenate(columns, dtype=np.int32, casting="unsafe") for columns in by_mode]
    whole = Entries(indices, np.concatenate([part.values for part in parts]), shape)
    return whole if kind == MISSING else _in_order(whole, shape)


def _in_order(entries: Entries, shape: tuple[int, ...]) -> Entries:
    """Sort entries, and add up those of one cell."""
    columns = [index.astype(np.int32, copy=False).view(np.uint32) for index in entries.indices]
    indices, values = sorted_cells(columns, entries.values, shape)
    return Entries([index.view(np.int32) for index in indices], values, shape)
