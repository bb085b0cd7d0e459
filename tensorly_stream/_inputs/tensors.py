"""Sparse arrays, dense tensors and labelled tables, as checked entries."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sparse

from tensorly_stream._core.backend import to_numpy
from tensorly_stream._core.checks import check_modes, show
from tensorly_stream._core.limits import MAX_MODES, MAX_VALUE
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.values import as_numbers, read_values


class Entries(NamedTuple):
    """Finite values at indices inside `shape`. A cell may occur twice. The arrays may be the user's."""

    indices: list[np.ndarray]
    values: np.ndarray
    shape: tuple[int, ...]


class Schema(NamedTuple):
    """How to read a table: each mode's column and labels so far, and the column of values."""

    labels: list[Labels]
    value: Hashable | None

    @property
    def names(self) -> list[Hashable]:
        """The columns of the modes."""
        return [labels.name for labels in self.labels]


def new_schema(modes: Any, value: Any) -> Schema | None:
    """Check the parameters `modes` and `value`. Without them, the input is a tensor."""
    if modes is None:
        if value is not None:
            raise ValueError(f"value={show(value)} names a column, so modes must name the other columns.")
        return None
    names = check_modes(modes, least=2)
    if not isinstance(value, Hashable):
        raise TypeError(f"value must be the name of one column, not {show(value)}.")
    if value is not None and value in names:
        raise ValueError(f"Column {value!r} is both the value and one of modes; remove it from modes.")
    return Schema([Labels(name) for name in names], value)


def is_spark(X: Any) -> bool:
    """Tell whether `X` is a Spark DataFrame, without importing Spark."""
    return "pyspark.sql" in sys.modules and isinstance(X, sys.modules["pyspark.sql"].DataFrame)


def is_tensor(X: Any) -> bool:
    """Tell whether `X` can only be a tensor. A 2-D array could as well be a table."""
    return _is_sparse(X) or (not is_table(X) and not is_spark(X) and getattr(X, "ndim", 2) > 2)


def read_table(table: Table, schema: Schema) -> tuple[Entries, list[list[Any]]]:
    """Return a table's entries, and for each mode the new labels that their indices presume."""
    rows, new = zip(*(mode.plan(table, mode.name, sort=True) for mode in schema.labels), strict=True)
    shape = tuple(len(old) + len(added) for old, added in zip(schema.labels, new, strict=True))
    return Entries(list(rows), read_values(table, schema.value), shape), list(new)


def read_tensor(X: Any, lone_slice: tuple[int, int] | None = None) -> Entries | np.ndarray:
    """Return the entries of a sparse tensor, or a dense one as a float64 array.

    `lone_slice` is an ``(order, mode)``: a tensor of one order less is a single slice along that mode.
    """
    if is_table(X) or is_spark(X):
        raise TypeError(
            "X is a table, but modes is None. Name its categorical columns with modes=[...] and its numeric "
            "one with value=..., or pass a sparse array or a dense tensor."
        )
    tensor = _read_sparse(X) if _is_sparse(X) else _read_dense(X)
    if lone_slice is not None and len(tensor.shape) == lone_slice[0] - 1:
        mode = lone_slice[1]
        if isinstance(tensor, np.ndarray):
            return np.expand_dims(tensor, mode)
        tensor.indices.insert(mode, np.zeros(len(tensor.values), np.intp))
        return tensor._replace(shape=(*tensor.shape[:mode], 1, *tensor.shape[mode:]))
    if not 2 <= len(tensor.shape) <= MAX_MODES:
        raise ValueError(f"X must have from 2 to {MAX_MODES} modes, but its shape is {tensor.shape}.")
    return tensor


def _is_sparse(X: Any) -> bool:
    return isinstance(X, sparse.SparseArray) or hasattr(X, "tocoo") or _is_sparse_torch(X)


def _is_sparse_torch(X: Any) -> bool:
    return hasattr(type(X), "to_sparse_coo") and "sparse" in str(X.layout)


def _read_sparse(X: Any) -> Entries:
    coords: Any
    if isinstance(X, sparse.SparseArray):
        if X.fill_value != 0:
            raise ValueError(
                f"X has the fill value {show(X.fill_value)}, but a cell with no entry must be zero. "
                "Build it with fill_value=0."
            )
        if isinstance(X, sparse.GCXS) and X.ndim > 1:
            coords, data = _expanded(X), X.data
        else:
            X = X.asformat("coo")
            coords, data = X.coords, X.data
    elif _is_sparse_torch(X):
        X = X.to_sparse_coo().coalesce()
        coords, data = to_numpy(X.indices()), to_numpy(X.values())
    else:
        X = X.tocoo()
        coords, data = X.coords, X.data
    indices, shape = list(coords), tuple(map(int, X.shape))
    for mode, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if len(index) and (index.dtype.kind not in "iu" or index.min() < 0 or int(index.max()) >= size):
            at = int(np.argmax((index < 0) | (index >= size)))
            raise ValueError(
                f"X, row {at} of its entries: {show(index[at])} is not an index of mode {mode}, which has "
                f"size {size}. Correct the index or the shape."
            )
    values = _as_floats(data)
    if (bad := _first_unfit(values)) is not None:
        raise _unfit(f"row {bad} of its entries, cell", [index[bad] for index in indices], values[bad])
    return Entries([index.astype(np.intp, copy=False) for index in indices], values, shape)


def _expanded(X: Any) -> list[np.ndarray]:
    """Return the indices of a GCXS array. Its own conversion also sorts them, which takes several times as long."""
    compressed = list(X.compressed_axes)
    others = [axis for axis in range(X.ndim) if axis not in compressed]
    rows = np.repeat(np.arange(len(X.indptr) - 1), np.diff(X.indptr).astype(np.intp))
    indices = {}
    for axes, flat in (compressed, rows), (others, X.indices.astype(np.intp, copy=False)):
        for axis in axes[:0:-1]:
            quotient = flat // X.shape[axis]
            indices[axis], flat = flat - quotient * X.shape[axis], quotient
        indices[axes[0]] = flat
    return [indices[axis] for axis in range(X.ndim)]


def _read_dense(X: Any) -> np.ndarray:
    if not (hasattr(type(X), "__array__") or isinstance(X, list | tuple)):
        raise TypeError(f"X must be a sparse array, a dense tensor or a table, not {type(X).__name__}.")
    if np.ma.is_masked(X):
        raise ValueError("X has masked cells, but no cell can be missing. Pass X.filled(0) if they are zero.")
    array = _as_floats(to_numpy(X))
    if (bad := _first_unfit(array)) is not None:
        raise _unfit("cell", np.unravel_index(bad, array.shape), array.flat[bad])
    return array


def _as_floats(array: np.ndarray) -> np.ndarray:
    array = as_numbers(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"X must hold real numbers, not {array.dtype}. Convert it, or, if it is a table with a row per "
            "entry, name its columns with modes=[0, 1, ...]."
        )
    return array.astype(np.float64, copy=False)


def _first_unfit(values: np.ndarray) -> int | None:
    if values.min(initial=0.0) >= -MAX_VALUE and values.max(initial=0.0) <= MAX_VALUE:
        return None
    return int(np.argmin(np.abs(values) <= MAX_VALUE))


def _unfit(place: str, cell: Sequence[Any], value: float) -> ValueError:
    return ValueError(
        f"X, {place} {tuple(map(int, cell))}: {show(value)} is not a finite number of magnitude at most "
        f"{MAX_VALUE:g}. Drop the entry or set it to zero: NaN cannot mark a cell as missing."
    )
