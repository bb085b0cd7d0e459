"""Sparse arrays, dense tensors and labelled tables, as checked entries."""

import math
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import sparse

from tensorly_stream._core.backend import to_numpy
from tensorly_stream._core.checks import check_modes, show
from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED
from tensorly_stream._core.limits import MAX_MODES, MAX_VALUE
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.values import as_numbers, check_value, first_unfit, read_values


class Entries(NamedTuple):
    """Values at indices inside `shape`. A cell may occur twice. The arrays may be the user's."""

    indices: list[np.ndarray]
    values: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: "Entries | np.ndarray") -> "Entries":
        """Return the non-zero cells of a dense tensor, or entries as they are."""
        if isinstance(tensor, Entries):
            return tensor
        indices = np.nonzero(tensor)
        return cls(list(indices), tensor[indices], tensor.shape)

    def dense(self, fill: float = 0.0) -> np.ndarray:
        """Return the tensor as an array. Entries of one cell add up, and a cell without any is `fill`."""
        flat = self.indices[0].astype(np.intp)
        for index, size in zip(self.indices[1:], self.shape[1:], strict=True):
            flat *= size
            flat += index
        array = np.zeros(math.prod(self.shape))
        if fill != 0:
            array.fill(fill)
            array[flat] = 0.0
        np.add.at(array, flat, self.values)
        return array.reshape(self.shape)

    def take(self, chosen: np.ndarray) -> "Entries":
        """Return some of the entries, given their flags or their positions."""
        return Entries([index[chosen] for index in self.indices], self.values[chosen], self.shape)

    def checked(self, kind: str) -> "Entries":
        """Refuse values that a model of this kind cannot take."""
        if (bad := first_unfit(self.values, kind)) is not None:
            cell = tuple(int(index[bad]) for index in self.indices)
            check_value(self.values[bad], kind, f"X, row {bad} of its entries, cell {cell}")
        return self

    def observed(self) -> "Entries":
        """Leave out the entries that are NaN."""
        kept = ~np.isnan(self.values)
        return self if kept.all() else self.take(kept)


def compact(tensor: Entries | np.ndarray) -> Entries | np.ndarray:
    """Return entries as an array if that takes less memory. It is then several times as quick, too."""
    if isinstance(tensor, Entries) and 0 < math.prod(tensor.shape) <= len(tensor.values) * (
        len(tensor.shape) + 1
    ):
        return tensor.dense()
    return tensor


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


def is_xarray(X: Any) -> bool:
    """Tell whether `X` is a DataArray, without importing xarray."""
    return "xarray" in sys.modules and isinstance(X, sys.modules["xarray"].DataArray)


def is_tensor(X: Any) -> bool:
    """Tell whether `X` can only be a tensor. A 2-D array could as well be a table."""
    return is_sparse(X) or (not is_table(X) and not is_spark(X) and getattr(X, "ndim", 2) > 2)


def refuse_tensor(X: Any, schema: Schema) -> None:
    """Say what is wrong if `X`, which is to be read by a schema, is a tensor."""
    if is_tensor(X):
        raise TypeError(
            f"X is a tensor, but modes={schema.names} names columns of a table. Pass a table, or fit with modes=None."
        )


def read_table(table: Table, schema: Schema, kind: str = SQUARED) -> tuple[Entries, list[list[Any]]]:
    """Return a table's entries, and for each mode the new labels that their indices presume."""
    rows, new = zip(*(mode.plan(table, mode.name, sort=True) for mode in schema.labels), strict=True)
    shape = tuple(len(old) + len(added) for old, added in zip(schema.labels, new, strict=True))
    entries = Entries(list(rows), read_values(table, schema.value, kind), shape)
    return entries.observed() if kind == MISSING else entries, list(new)


def read_tensor(
    X: Any, lone_slice: tuple[int, int] | None = None, kind: str = SQUARED, any_values: bool = False
) -> Entries | np.ndarray:
    """Return the entries of a sparse tensor, or a dense one as a float64 array.

    `lone_slice` is an ``(order, mode)``: a tensor of one order less is a single slice along that mode. The
    values are ones that a model of this `kind` takes, unless `any_values`. Masked cells become NaN.
    """
    if is_table(X) or is_spark(X):
        raise TypeError(
            "X is a table, but modes is None. Name its categorical columns with modes=[...] and its numeric "
            "one with value=..., or pass a sparse array or a dense tensor."
        )
    if is_xarray(X):
        X = X.data
    tensor = X if isinstance(X, Entries) else _read_sparse(X, kind) if is_sparse(X) else _read_dense(X)
    if not any_values:
        check_dense(tensor, kind) if isinstance(tensor, np.ndarray) else tensor.checked(kind)
    if lone_slice is not None and len(tensor.shape) == lone_slice[0] - 1:
        mode = lone_slice[1]
        if isinstance(tensor, np.ndarray):
            return tensor.reshape(*tensor.shape[:mode], 1, *tensor.shape[mode:])
        indices = [*tensor.indices[:mode], np.zeros(len(tensor.values), np.intp), *tensor.indices[mode:]]
        return Entries(indices, tensor.values, (*tensor.shape[:mode], 1, *tensor.shape[mode:]))
    if not 2 <= len(tensor.shape) <= MAX_MODES:
        raise ValueError(f"X must have from 2 to {MAX_MODES} modes, but its shape is {tensor.shape}.")
    return tensor


def is_sparse(X: Any) -> bool:
    """Tell whether `X` is a sparse array of any library."""
    return isinstance(X, sparse.SparseArray) or hasattr(type(X), "tocoo") or _is_sparse_torch(X)


def _is_sparse_torch(X: Any) -> bool:
    return hasattr(type(X), "to_sparse_coo") and "sparse" in str(X.layout)


def _read_sparse(X: Any, kind: str) -> Entries:
    coords: Any
    if isinstance(X, sparse.SparseArray):
        if X.fill_value != 0 and not (kind == MISSING and np.isnan(X.fill_value)):
            raise ValueError(
                f"X has the fill value {show(X.fill_value)}, but a cell with no entry must be zero or "
                "missing. Build it with fill_value=0, or with NaN for absent='missing'."
            )
        if isinstance(X, sparse.GCXS) and X.ndim > 1:
            coords = _expanded(X)
            data = X.data
        else:
            X = X.asformat("coo")
            coords = X.coords
            data = X.data
    elif _is_sparse_torch(X):
        X = X.to_sparse_coo().coalesce()
        coords = to_numpy(X.indices())
        data = to_numpy(X.values())
    else:
        X = X.tocoo()
        coords = X.coords
        data = X.data
    indices = list(coords)
    shape = tuple(map(int, X.shape))
    for mode, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if len(index) and (index.dtype.kind not in "iu" or index.min() < 0 or int(index.max()) >= size):
            at = int(np.argmax((index < 0) | (index >= size)))
            raise ValueError(
                f"X, row {at} of its entries: {show(index[at])} is not an index of mode {mode}, which has "
                f"size {size}. Correct the index or the shape."
            )
    return Entries([index.astype(np.intp, copy=False) for index in indices], _as_floats(data), shape)


def _expanded(X: Any) -> list[np.ndarray]:
    """Return the indices of a GCXS array. Its own conversion also sorts them, which takes several times as long."""
    compressed = list(X.compressed_axes)
    others = [axis for axis in range(X.ndim) if axis not in compressed]
    rows = np.repeat(np.arange(len(X.indptr) - 1), np.diff(X.indptr).astype(np.intp))
    indices = {}
    for axes, flat in (compressed, rows), (others, X.indices.astype(np.intp, copy=False)):
        for axis in axes[:0:-1]:
            quotient = flat // X.shape[axis]
            indices[axis] = flat - quotient * X.shape[axis]
            flat = quotient
        indices[axes[0]] = flat
    return [indices[axis] for axis in range(X.ndim)]


def _read_dense(X: Any) -> np.ndarray:
    if not (hasattr(type(X), "__array__") or isinstance(X, list | tuple)):
        raise TypeError(f"X must be a sparse array, a dense tensor or a table, not {type(X).__name__}.")
    array = _as_floats(to_numpy(X))
    return np.where(X.mask, np.nan, array) if np.ma.is_masked(X) else array


def _as_floats(array: np.ndarray) -> np.ndarray:
    array = as_numbers(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"X must hold real numbers, not {array.dtype}. Convert it, or, if it is a table with a row per "
            "entry, name its columns with modes=[0, 1, ...]."
        )
    return array.astype(np.float64, copy=False)


def check_dense(array: np.ndarray, kind: str) -> None:
    """Refuse values that a model of this kind cannot take."""
    # Two reductions take no memory, and settle most cases.
    if (
        array.min(initial=0.0) >= (0.0 if kind == POISSON else -MAX_VALUE)
        and array.max(initial=0.0) <= MAX_VALUE
    ):
        return
    if (bad := first_unfit(array, kind)) is not None:
        check_value(array.flat[bad], kind, f"X, cell {tuple(map(int, np.unravel_index(bad, array.shape)))}")
