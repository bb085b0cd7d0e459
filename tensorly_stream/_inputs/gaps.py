"""Tensors in which only some cells are observed: masks, masked arrays, and NaN."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sparse

from tensorly_stream._core.kinds import MISSING
from tensorly_stream._core.limits import MAX_IMPLIED_CELLS
from tensorly_stream._inputs.coordinates import mask_like
from tensorly_stream._inputs.tensors import Entries, check_dense, is_xarray, read_tensor


def marks_gaps(X: Any) -> bool:
    """Tell whether a tensor's type or fill value says that cells can be missing."""
    if is_xarray(X):
        X = X.data
    if isinstance(X, sparse.SparseArray):
        return bool(X.fill_value != X.fill_value)
    return np.ma.isMaskedArray(X) and X.dtype.names is None


def refuse_mask(mask: Any) -> None:
    """Refuse a mask that came with a table."""
    if mask is not None:
        raise ValueError(
            "mask is for tensors. For a table, pass absent='missing' and leave out the unknown rows."
        )


class Observed(NamedTuple):
    """A dense tensor with gaps."""

    #: Zero in the gaps.
    values: np.ndarray
    is_seen: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def entries(self) -> Entries:
        """Return the observed cells."""
        shape = self.shape
        at = np.flatnonzero(self.is_seen)
        # Only the last index changes within a fibre. This takes a quarter of the time of ``np.nonzero``.
        counts = np.diff(at.searchsorted(np.arange(math.prod(shape[:-1]) + 1) * shape[-1]))
        fibres = np.flatnonzero(counts)
        counts = counts[fibres]
        indices = (
            [index.repeat(counts) for index in np.unravel_index(fibres, shape[:-1])]
            if len(at)
            else [at] * (len(shape) - 1)
        )
        return Entries([*indices, at - (fibres * shape[-1]).repeat(counts)], self.values.take(at), shape)


def read_observed(X: Any, lone_slice: tuple[int, int] | None = None, mask: Any = None) -> Entries:
    """Return the observations of `read_with_gaps` as entries."""
    data = read_with_gaps(X, lone_slice, mask)
    return data if isinstance(data, Entries) else data.entries()


def read_with_gaps(X: Any, lone_slice: tuple[int, int] | None = None, mask: Any = None) -> Entries | Observed:
    """Return the observations: a sparse tensor's entries or a dense one's cells, but for NaN and masked ones.

    As in TensorLy, a `mask` is 1 where a cell is observed. Such a cell is 0 if a sparse tensor has no entry for it,
    unless its fill value is NaN.
    """
    data = read_tensor(X, lone_slice, MISSING, any_values=True)
    if mask is None:
        return _checked(data, None)
    mask = mask_like(X, mask)
    fill = np.nan if marks_gaps(X) else 0.0
    if isinstance(mask, sparse.SparseArray) and mask.fill_value == 1:
        hidden = _read_mask(1 - mask.astype(np.float64), data.shape, lone_slice)
        return _checked(_without(data, Entries.of(hidden).indices, fill), None)
    seen = _read_mask(mask, data.shape, lone_slice)
    if isinstance(seen, Entries):
        return _checked(_only(data, seen.indices, fill), None)
    return _checked(data if isinstance(data, np.ndarray) else data.dense(fill), seen)


def _checked(data: Entries | np.ndarray, is_seen: np.ndarray | None) -> Entries | Observed:
    """Leave out NaN, and check the values that are left. Only a dense tensor can come with flags."""
    if isinstance(data, Entries):
        return data.checked(MISSING).observed()
    is_seen = data == data if is_seen is None else is_seen & (data == data)
    # With a mask that has no pattern, ``np.where`` takes several times as long.
    values = (data.view(np.int64) * is_seen).view(np.float64)
    check_dense(values, MISSING)
    return Observed(values, is_seen)


def _read_mask(mask: Any, shape: tuple[int, ...], lone_slice: tuple[int, int] | None) -> Entries | np.ndarray:
    """Return the cells at which a mask for a tensor of this shape is 1: as flags if it is dense."""
    shapes = [shape]
    if lone_slice is not None and shape[lone_slice[1] : lone_slice[1] + 1] == (1,):
        shapes.append(shape[: lone_slice[1]] + shape[lone_slice[1] + 1 :])
    if tuple(mask.shape) not in shapes:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but X has shape {shapes[-1]}; they must be equal."
        )
    if isinstance(mask, np.ndarray) and mask.dtype == bool and not np.ma.isMaskedArray(mask):
        return np.asarray(mask).reshape(shape)
    data = read_tensor(mask, lone_slice, MISSING, any_values=True)
    values = data.values if isinstance(data, Entries) else data
    is_one = values == 1
    if not (is_one | (values == 0)).all():
        raise ValueError("mask must be 1 or True where a cell is observed, and 0 or False elsewhere.")
    return data.take(is_one) if isinstance(data, Entries) else is_one


def _only(data: Entries | np.ndarray, cells: list[np.ndarray], fill: float) -> Entries:
    """Return a tensor's values at some cells. Its entries for one cell add up, as they do in its own library."""
    if isinstance(data, np.ndarray):
        return Entries(cells, data[tuple(cells)], data.shape)
    chosen, held = _numbered(cells, data.indices)
    values = np.bincount(held, data.values, len(chosen) + len(held))
    has_entry = np.bincount(held, minlength=len(values)) > 0
    return Entries(cells, np.where(has_entry, values, fill)[chosen], data.shape)


def _without(data: Entries | np.ndarray, hidden: list[np.ndarray], fill: float) -> Entries | np.ndarray:
    """Return a tensor in which all cells but the `hidden` ones are as they were."""
    if isinstance(data, np.ndarray):
        array = data.copy()
    elif np.isnan(fill):
        gone, held = _numbered(hidden, data.indices)
        return data.take(~np.isin(held, gone))
    else:
        if (n_cells := math.prod(data.shape)) > MAX_IMPLIED_CELLS:
            raise ValueError(
                f"mask has the fill value 1, so nearly all {n_cells:,} cells of X are observations, its zeros "
                f"included; the limit is {MAX_IMPLIED_CELLS:,}. If only the entries of X are observed, drop the "
                "masked ones and pass absent='missing'. If its other cells are zeros, leave the mask out."
            )
        array = data.dense()
    array[tuple(hidden)] = np.nan
    return array


def _numbered(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
    """Give two lists of cells a number for each cell, which is the same in both."""
    both = pd.DataFrame(dict(enumerate(map(np.append, left, right))))
    return np.split(both.groupby(list(both), sort=False).ngroup().to_numpy(), [len(left[0])])
