"""One column of a table, behind the few questions that the readers ask of it.

Each library is asked directly: a layer in between costs more than a small batch's whole update.
polars and pyarrow are imported only once a user has handed over one of their objects.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import to_numpy


class Column:
    """A NumPy array. Its missing values (NaN, NaT, None) are left for the readers to find."""

    def __init__(self, data: Any, zone: Any = None) -> None:
        self.data = data
        #: The time zone of a column of datetimes, as a name or a ``tzinfo``.
        self.zone = zone

    def first_null(self) -> int | None:
        """Return the position of the first entry that is marked as missing outside the values."""
        return None

    def array(self) -> np.ndarray:
        """Return the values, perhaps without a copy. Zoned datetimes come in UTC."""
        return self.data

    def arrow_text(self) -> Any:
        """Return text as a pyarrow array, if that takes no Python string for each row; else None."""
        return None

    def keys(self) -> np.ndarray | None:
        """Return numbers that are equal only where the values are, if that is quicker than `items`."""
        if self.data.dtype == object:
            return _addresses(self.data)
        if self.data.dtype.kind in "SU":
            return _text_keys(self.data)
        return self.data if self.data.dtype.kind in "biu" or self.data.dtype.char in "fd" else None

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        """Return the values, or those at `positions`, as Python objects."""
        data = self.data if positions is None else self.data[positions]
        return data.tolist()


class DatetimeColumn(Column):
    """A NumPy array of datetimes or durations."""

    def keys(self) -> np.ndarray:
        return self.data.view(np.int64)

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        data = self.data if positions is None else self.data[positions]
        if data.dtype == "M8[D]":
            return data.tolist()
        index = pd.Index(data)
        if self.zone is not None:
            index = pd.DatetimeIndex(index, tz="UTC").tz_convert(self.zone)
        return index.tolist()


class MaskedColumn(Column):
    """A NumPy masked array."""

    def first_null(self) -> int | None:
        return _first(np.ma.getmaskarray(self.data))

    def array(self) -> np.ndarray:
        return self.data.data

    def keys(self) -> np.ndarray | None:
        return as_column(self.array()).keys()

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        return as_column(self.array()).items(positions)


class PandasColumn(Column):
    """A pandas extension array: nullable numbers, periods, intervals and the like."""

    def first_null(self) -> int | None:
        return _first(np.asarray(self.data.isna()))

    def array(self) -> np.ndarray:
        return np.asarray(self.data)

    def keys(self) -> np.ndarray:
        return self.data.factorize()[0]


class CategoricalColumn(Column):
    """A pandas Categorical. Its cost follows the rows, however many categories it has."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._codes, self._categories = data.codes, data.categories.array

    def first_null(self) -> int | None:
        return _first(self._codes < 0)

    def array(self) -> np.ndarray:
        # Zoned datetimes come as objects, which carry their zone themselves.
        return np.asarray(self._categories.take(self._codes))

    def keys(self) -> np.ndarray:
        return self._codes

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        codes = self._codes if positions is None else self._codes[positions]
        categories = as_column(self._categories)
        if len(self._categories) > len(codes):
            return categories.items(codes)
        return list(map(categories.items().__getitem__, codes.tolist()))


class ArrowColumn(Column):
    """A pyarrow array, chunked or not."""

    def __init__(self, data: Any) -> None:
        if hasattr(data, "chunks"):
            data = data.chunk(0) if data.num_chunks == 1 else data.combine_chunks()
        self._type = type(data).__name__
        super().__init__(data, data.type.tz if self._type == "TimestampArray" else None)

    def first_null(self) -> int | None:
        return _first(np.asarray(self.data.is_null())) if self.data.null_count else None

    def array(self) -> np.ndarray:
        if self._type == "DictionaryArray":
            return np.fromiter(self.items(), object)
        return self.data.to_numpy(zero_copy_only=False)

    def arrow_text(self) -> Any:
        return self.data if self._type in ("StringArray", "LargeStringArray", "StringViewArray") else None

    def keys(self) -> np.ndarray | None:
        import pyarrow as pa

        kind = self.data.type
        if pa.types.is_dictionary(kind):
            return self.data.indices.to_numpy()
        if self.arrow_text() is not None:
            return self.data.dictionary_encode().indices.to_numpy()
        return as_column(self.array()).keys() if pa.types.is_primitive(kind) else None

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        data = self.data
        if positions is not None:
            if self._type == "StringViewArray":  # Arrow cannot select from these.
                data = data.cast("large_string")
            data = data.take(positions)
        if self._type == "DictionaryArray":
            return ArrowColumn(data.dictionary).items(data.indices.to_numpy())
        return data.to_pylist()


class PolarsColumn(Column):
    """A polars Series."""

    def __init__(self, data: Any) -> None:
        super().__init__(data, getattr(data.dtype, "time_zone", None))

    def first_null(self) -> int | None:
        return int(self.data.is_null().arg_max()) if self.data.null_count() else None

    def array(self) -> np.ndarray:
        if self.data.dtype.is_nested() or str(self.data.dtype).endswith("Int128"):
            return np.fromiter(self.data.to_list(), object)
        return self.data.to_numpy()

    def arrow_text(self) -> Any:
        import polars as pl

        # pandas has imported pyarrow if it is installed.
        return self.data.to_arrow() if self.data.dtype == pl.String and sys.modules.get("pyarrow") else None

    def keys(self) -> np.ndarray | None:
        import polars as pl

        if (text := self.arrow_text()) is not None:
            return ArrowColumn(text).keys()
        data = self.data
        if data.dtype == pl.String:
            if len(data) < 4000:  # Setting up the query would take longer than it saves.
                return None
            data = data.cast(pl.Enum(data.unique()))
        return Column(PolarsColumn(data.to_physical()).array()).keys()

    def items(self, positions: np.ndarray | None = None) -> list[Any]:
        if getattr(self.data.dtype, "time_unit", None):  # Python's own types would drop nanoseconds.
            return DatetimeColumn(self.array(), self.zone).items(positions)
        return (self.data if positions is None else self.data.gather(positions)).to_list()


def library_of(data: Any) -> str:
    """Name the package that defines the class of `data`."""
    return type(data).__module__.partition(".")[0]


def as_column(data: Any) -> Column:
    """Wrap a one-dimensional sequence of any supported library."""
    if isinstance(data, np.ndarray):
        if type(data) is not np.ndarray and np.ma.isMaskedArray(data):
            return MaskedColumn(data)
        if not data.dtype.isnative:
            data = data.astype(data.dtype.newbyteorder("="))
        return DatetimeColumn(data) if data.dtype.kind in "mM" else Column(data)
    if isinstance(data, pd.api.extensions.ExtensionArray):
        return _from_pandas(data)
    if isinstance(data, pd.Series | pd.Index):
        return _from_pandas(data.array)
    library = library_of(data)
    if library == "polars":
        return PolarsColumn(data)
    if library == "pyarrow":
        return ArrowColumn(data)
    if hasattr(data, "__array__"):
        return as_column(to_numpy(data))
    # Left to itself, NumPy would turn [1, "a"] into text and a list of tuples into a matrix.
    return Column(np.fromiter(data, object, len(data)))


def _from_pandas(data: Any) -> Column:
    if isinstance(data, pd.arrays.DatetimeArray):
        zone = data.tz
        return DatetimeColumn(np.asarray(data, None if zone is None else f"M8[{data.unit}]"), zone)
    if isinstance(data, pd.arrays.ArrowExtensionArray):
        return ArrowColumn(data.__arrow_array__())
    if isinstance(data, pd.Categorical):
        return CategoricalColumn(data)
    if isinstance(data, pd.arrays.NumpyExtensionArray):
        return as_column(np.asarray(data))
    return PandasColumn(data)


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number `keys` as they first appear; return each one's number, and one position for each number."""
    codes, values = pd.factorize(keys, use_na_sentinel=False)
    positions = np.empty(len(values), np.int64)
    positions[codes] = np.arange(len(codes))
    return codes, positions


def _addresses(objects: np.ndarray) -> np.ndarray | None:
    """Return the objects' identities if rows share them, as they do after ``read_csv`` or a join."""
    sample = objects[:: len(objects) // 4096 + 1]
    if len(pd.unique(np.frombuffer(sample.tobytes(), np.intp))) > 0.8 * len(sample):
        return None
    return np.frombuffer(objects.tobytes(), np.intp)


def _text_keys(texts: np.ndarray) -> np.ndarray | None:
    """Hash fixed-width text, which spares a Python string for each row. None if two hashes collide."""
    texts = np.ascontiguousarray(texts)
    letters: Any = texts.view(np.uint32 if texts.dtype.kind == "U" else np.uint8).reshape(len(texts), -1)
    powers = np.full(letters.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
    codes, positions = distinct(np.einsum("ij,j->i", letters, powers, dtype=np.uint64))
    return codes if np.array_equal(letters[positions].take(codes, axis=0), letters) else None


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if np.count_nonzero(flags) else None
