"""A dense tensor, whose MTTKRPs are two matrix products per sweep."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, load, splat, store
from tensorly_stream._numerics.products import four_products
from tensorly_stream.models.algebra import contracted, inner, khatri_rao, multiply
from tensorly_stream.models.packing import largest_of, peak_of
from tensorly_stream.models.squared.kernels import ByMode
from tensorly_stream.models.squared.memo import Memo
from tensorly_stream.models.tall import four_from

# Multiply-adds up to which a plain loop beats the two products and the calls around them.
_MOST_BY_FIBRES = 1_000_000
# What a fibre costs that loop beside its cells, in cells.
_FIBRE = 10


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
        self._memo = Memo()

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
        rest._memo = Memo()
        rest._array[tuple(map(np.searchsorted, self.used, cells.T))] = 0.0
        rest.squared_norm = float(np.vdot(rest._array, rest._array))
        return rest

    def as_fibres(self, width: int) -> tuple[np.ndarray, np.ndarray, int] | None:
        """Return the last arguments of `add_by_fibres`, if that is the quickest way for factors of this width."""
        size = self._array.size
        length = self._array.shape[self._fibre_mode]
        if not size or (size + _FIBRE * size // length) * width > _MOST_BY_FIBRES:
            return None
        return self._array.reshape(-1, length), self._sizes, self._fibre_mode

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        if self._array.size == 0:
            return
        if (small := self.as_fibres(out.shape[1])) and out.dtype == np.float64:
            add_by_fibres(out, tuple(factors), mode, *small)
            return
        split = self._split
        rows = [factor[:size] for factor, size in zip(factors, self._array.shape, strict=True)]
        is_leading = mode < split
        own = rows[:split] if is_leading else rows[split:]
        others = {other: part for other, part in enumerate(rows) if (other < split) != is_leading}
        if not self._memo.is_for(others):
            matrix = self._array.reshape(math.prod(self._array.shape[:split]), -1)
            product = (multiply if is_leading else inner)(matrix, khatri_rao(list(others.values())))
            self._memo.keep(product, others)
        out[: len(rows[mode])] += contracted(self._memo.product, own, mode if is_leading else mode - split)


@lru_cache(64)
def _plan(shape: tuple[int, ...]) -> tuple[int, int, np.ndarray]:
    """Return the first mode of the second group, the last mode that has several slices, and the shape as an array."""
    split = min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    return split, max((mode for mode, size in enumerate(shape) if size > 1), default=0), np.array(shape)


@entry
def add_by_fibres(
    out: np.ndarray,
    factors: ByMode,
    mode: int,
    fibres: np.ndarray,
    sizes: np.ndarray,
    fibre_mode: int,
) -> None:
    """Add the MTTKRP of a tensor whose fibres along `fibre_mode` are the rows of `fibres`."""
    along = factors[fibre_mode]
    length = fibres.shape[1]
    last = len(fibres) - 1
    for column in range(0, out.shape[1], LANES):
        # Four fibres share each row of `along` or of `out`. Those past the end repeat the last, and count for nothing.
        for top in range(0, len(fibres), 4):
            four = four_from(top, len(fibres))
            i, a = _across(top, last, factors, sizes, fibre_mode, mode, column)
            j, b = _across(top + 1, last, factors, sizes, fibre_mode, mode, column)
            k, c = _across(top + 2, last, factors, sizes, fibre_mode, mode, column)
            n, d = _across(top + 3, last, factors, sizes, fibre_mode, mode, column)
            if mode == fibre_mode:
                for at in range(np.uint64(length)):
                    sums = load(out, at, column, LANES) + fibres[four[0], at] * a + fibres[four[1], at] * b
                    store(out, at, column, sums + fibres[four[2], at] * c + fibres[four[3], at] * d)
            else:
                products = four_products(fibres, four, along, length, column, LANES)
                terms = a * products[0], b * products[1], c * products[2], d * products[3]
                for place, row in enumerate((i, j, k, n)):
                    store(out, row, column, load(out, row, column, LANES) + terms[place])


@inlined
def _across(
    fibre: int,
    last: int,
    factors: ByMode,
    sizes: np.ndarray,
    fibre_mode: int,
    mode: int,
    column: int,
) -> tuple[Any, Any]:
    """Return a fibre's index in `mode`, and the product of its rows in the other modes that it runs across."""
    product = splat(1.0 if fibre <= last else 0.0, LANES)
    row = np.uint32(0)
    left = np.uint32(fibre)
    for other in range(len(factors) - 1, -1, -1):
        if other != fibre_mode:
            size = np.uint32(sizes[other])
            index = np.uint32(left % size)
            left = np.uint32(left // size)
            if other == mode:
                row = index
            else:
                product *= load(factors[other], index, column, LANES)
    return row, product


def _used_slices(array: np.ndarray) -> list[np.ndarray]:
    """Return, for each mode, the indices of the slices that are not all zero."""
    present = array != 0
    used = []
    for _ in array.shape:
        used.append(np.flatnonzero(present.any(axis=tuple(range(1, present.ndim)))))
        present = present.any(axis=0)
    return used
