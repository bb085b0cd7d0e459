"""A dense tensor, whose MTTKRPs are two matrix products per sweep."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, load, splat, store
from tensorly_stream.models.squared.algebra import contracted, inner, khatri_rao, multiply
from tensorly_stream.models.squared.packing import largest_of, peak_of

# Multiply-adds up to which a plain loop beats the two products and the calls around them.
_SMALL = 100_000


class DenseTensor:
    """The modes form two groups. The product with one group's factors serves all modes of the other.

    A caller that gives the `squared_norm` is spared all passes over the array, and every slice then counts as used.
    See `loop.Tensor` for the members.
    """

    def __init__(self, array: np.ndarray, squared_norm: float | None = None) -> None:
        is_whole = squared_norm is not None or (array.size and (array != 0).all())
        self.used = list(map(np.arange, array.shape)) if is_whole else _used_slices(array)
        if array.shape != tuple(map(len, self.used)):
            array = array[np.ix_(*self.used)]
        self._array = np.ascontiguousarray(array, np.float64)
        self.squared_norm = float(np.vdot(self._array, self._array)) if squared_norm is None else squared_norm
        self._split, self._fibre_mode, self._sizes = _plan(self._array.shape)
        # The MTTKRP of a whole group, and the side and the factors that gave it.
        self._partial = np.empty(0)
        self._applied: tuple[object, ...] = ()

    def reaches_into(self, block: Sequence[int]) -> bool:
        if not all(len(used) and used[0] < size for used, size in zip(self.used, block, strict=True)):
            return False
        inside = (slice(np.searchsorted(used, size)) for used, size in zip(self.used, block, strict=True))
        return bool(self._array[tuple(inside)].any())

    def peak(self) -> float:
        return peak_of(self._array)

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        at = np.unravel_index(largest_of(self._array.ravel()), np.maximum(self._array.shape, 1).tolist())
        return np.stack(list(map(np.take, self.used, at)), axis=1), self._array[at]

    def without(self, cells: np.ndarray) -> "DenseTensor":
        rest = copy.copy(self)
        rest._array = self._array.copy()
        rest._applied = ()
        rest._array[tuple(map(np.searchsorted, self.used, cells.T))] = 0.0
        rest.squared_norm = float(np.vdot(rest._array, rest._array))
        return rest

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        if self._array.size == 0:
            return
        if self._array.size * out.shape[1] <= _SMALL and out.dtype == np.float64:
            fibres = self._array.reshape(-1, self._array.shape[self._fibre_mode])
            _add_by_fibres(out, fibres, tuple(factors), self._sizes, self._fibre_mode, mode)
            return
        split = self._split
        rows = [factor[:size] for factor, size in zip(factors, self._array.shape, strict=True)]
        is_leading = mode < split
        own = rows[:split] if is_leading else rows[split:]
        others = rows[split:] if is_leading else rows[:split]
        applied = is_leading, *(part.tobytes() for part in others)
        if applied != self._applied:
            matrix = self._array.reshape(math.prod(self._array.shape[:split]), -1)
            self._partial = (multiply if is_leading else inner)(matrix, khatri_rao(others))
            self._applied = applied
        out[: len(rows[mode])] += contracted(self._partial, own, mode if is_leading else mode - split)


@lru_cache(64)
def _plan(shape: tuple[int, ...]) -> tuple[int, int, np.ndarray]:
    """Return the first mode of the second group, the last mode that has several slices, and the shape as an array."""
    split = min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    return split, max((mode for mode, size in enumerate(shape) if size > 1), default=0), np.array(shape)


@entry
def _add_by_fibres(
    out: np.ndarray,
    fibres: np.ndarray,
    factors: tuple[np.ndarray, ...],
    sizes: np.ndarray,
    fibre_mode: int,
    mode: int,
) -> None:
    """Add the MTTKRP of a tensor whose fibres along `fibre_mode` are the rows of `fibres`."""
    along = factors[fibre_mode]
    for column in range(0, out.shape[1], LANES):
        for fibre in range(np.uint64(len(fibres))):
            shared = splat(1.0, LANES)
            row = np.uint32(0)
            left = np.uint32(fibre)
            for other in range(len(factors) - 1, -1, -1):
                size = np.uint32(1 if other == fibre_mode else sizes[other])
                index = np.uint32(left % size)
                left = np.uint32(left // size)
                if other == mode:
                    row = index
                elif other != fibre_mode:
                    shared *= load(factors[other], index, column, LANES)
            if mode == fibre_mode:
                for at in range(np.uint64(fibres.shape[1])):
                    store(out, at, column, load(out, at, column, LANES) + fibres[fibre, at] * shared)
            else:
                sums = splat(0.0, LANES)
                for at in range(np.uint64(fibres.shape[1])):
                    sums += fibres[fibre, at] * load(along, at, column, LANES)
                store(out, row, column, load(out, row, column, LANES) + sums * shared)


def _used_slices(array: np.ndarray) -> list[np.ndarray]:
    """Return, for each mode, the indices of the slices that are not all zero."""
    present = array != 0
    used = []
    for _ in array.shape:
        used.append(np.flatnonzero(present.any(axis=tuple(range(1, present.ndim)))))
        present = present.any(axis=0)
    return used
