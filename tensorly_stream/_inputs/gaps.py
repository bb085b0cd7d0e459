"""Tensors in which only some cells are observed: masks, masked arrays, and NaN."""

from typing import Any

import numpy as np
import pandas as pd
import sparse

from tensorly_stream._core.backend import to_numpy
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.tensors import Entries, is_sparse, read_tensor


def marks_gaps(X: Any) -> bool:
    """Tell whether a tensor's type or fill value says that cells can be missing."""
    if isinstance(X, sparse.SparseArray):
        return bool(X.fill_value != X.fill_value)
    return np.ma.isMaskedArray(X) and X.dtype.names is None


def read_observed(X: Any, lone_slice: tuple[int, int] | None = None, mask: Any = None) -> Entries:
    """Return the observations: a sparse tensor's entries or a dense one's cells, but for NaN and masked ones.

    As in TensorLy, a `mask` is 1 where a cell is observed. Such a cell is 0 if a sparse tensor has no entry for it,
    unless its fill value is NaN.
    """
    data = read_tensor(X, lone_slice, MISSING, mask is not None)
    if mask is not None:
        cells = _masked_in(mask, data.shape)
        if isinstance(data, np.ndarray):
            values = data[tuple(cells)]
        else:
            values = _looked_up(data, cells, np.nan if marks_gaps(X) else 0.0)
        data = Entries(cells, values, data.shape).checked(MISSING)
    if isinstance(data, np.ndarray):
        indices = np.nonzero(~np.isnan(data))
        return Entries(list(indices), data[indices], data.shape)
    return data.observed()


def _masked_in(mask: Any, shape: tuple[int, ...]) -> list[np.ndarray]:
    if not is_sparse(mask):
        mask = to_numpy(mask)
    if tuple(mask.shape) != shape:
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but X has shape {shape}; they must be equal.")
    if isinstance(mask, sparse.SparseArray) and mask.fill_value:
        mask = mask.todense()
    data = read_tensor(mask, None, MISSING, True)
    flags = data if isinstance(data, np.ndarray) else data.values
    if not ((flags == 0) | (flags == 1)).all():
        raise ValueError("mask must be 1 or True where a cell is observed, and 0 or False elsewhere.")
    return (
        list(np.nonzero(data))
        if isinstance(data, np.ndarray)
        else [index[flags == 1] for index in data.indices]
    )


def _looked_up(entries: Entries, cells: list[np.ndarray], fill: float) -> np.ndarray:
    """Return a sparse tensor's values at some cells. Its entries for one cell add up, as they do in its own library."""
    both = pd.DataFrame(dict(enumerate(map(np.append, cells, entries.indices))))
    numbers, n_cells = both.groupby(list(both), sort=False).ngroup().to_numpy(), len(cells[0])
    values = np.bincount(numbers[n_cells:], entries.values, len(numbers))
    has_entry = np.bincount(numbers[n_cells:], minlength=len(numbers)) > 0
    return np.where(has_entry, values, fill)[numbers[:n_cells]]
