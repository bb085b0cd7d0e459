"""Any kind of table, seen as named columns."""

import difflib
import re
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import to_numpy
from tensorly_stream._core.checks import show
from tensorly_stream._inputs.columns import Column, as_column, library_of

IS_MISSING = "is missing. Drop the rows with None or NaN, for example with dropna(), or fill them in"


class Problem(Exception):
    """What is wrong with one value, raised by code that does not know where the value stands.

    `text` continues a sentence that begins with the value, and ends with the remedy.
    """

    def __init__(self, text: str, error: type[Exception] = ValueError) -> None:
        self.text = text
        self.error = error

    def at(self, place: str, value: Any) -> Exception:
        """Return the error for the user."""
        return self.error(f"{place}: {show(value)} {self.text}.")


def is_missing(value: Any) -> bool:
    """Tell whether one value is None, NaN, NaT or NA."""
    return pd.isna(value) is True or value is np.ma.masked


def is_table(X: Any) -> bool:
    """Tell whether `X` has named columns; a plain array could as well be a tensor."""
    if isinstance(X, np.ndarray):
        return X.dtype.names is not None
    return isinstance(X, pd.DataFrame) or _is_dict_of_columns(X) or library_of(X) in ("polars", "pyarrow")


class Table:
    """A pandas, polars or Arrow table, a dict of columns, or a 2-D array with columns named by position.

    Attributes
    ----------
    n_rows : int
    names : list
        The names of the columns.
    """

    def __init__(self, X: Any) -> None:
        self.index: pd.Index | None = None
        self._fetch: Callable[[int], Any]
        self.names: list[Any]
        if isinstance(X, pd.DataFrame):
            self.index = X.index
            self.n_rows = len(X.index)
            self.names = _names(X.columns)
            # The public way builds a Series, which takes longer than learning from ten rows.
            self._fetch = getattr(X, "_get_column_array", None) or (lambda position: X.iloc[:, position])
        elif hasattr(type(X), "to_series") and hasattr(type(X), "height"):
            self.n_rows = X.height
            self.names = X.columns
            self._fetch = X.to_series
        elif library_of(X) == "pyarrow" and hasattr(X, "column_names"):
            self.n_rows = X.num_rows
            self.names = X.schema.names
            self._fetch = X.column
        elif _is_dict_of_columns(X):
            self.n_rows = _common_length(X)
            self.names = list(X)
            self._fetch = list(X.values()).__getitem__
        else:
            array = _as_array(X)
            self.n_rows = len(array)
            self.names = list(array.dtype.names or range(array.shape[1]))
            self._fetch = lambda at: array[self.names[at]] if array.dtype.names else array[:, at]

    def has(self, name: Hashable) -> bool:
        """Tell whether there is a column of that name."""
        return name in self.names

    def row_name(self, position: int) -> str:
        """Name a row for a message: ``"row 3"``, or ``"row 3 (index 'x')"``."""
        if self.index is not None and (label := show(self.index[position])) != str(position):
            return f"row {position} (index {label})"
        return f"row {position}"

    def column(self, name: Hashable, *, nulls: bool = False) -> Column:
        """Return a column. Unless `nulls`, refuse those that the values themselves would not show."""
        count = self.names.count(name)
        if count > 1:
            raise ValueError(f"The table has {count} columns named {name!r}; drop or rename all but one.")
        if count == 0:
            if self.names or self.n_rows:
                raise ValueError(self._no_such_column(name))
            return Column(np.empty(0, object))  # An empty list of records has no columns either.
        column = as_column(self._fetch(self.names.index(name)))
        null = None if nulls else column.first_null()
        if null is not None:
            raise self.refusal(name, null, None, Problem(IS_MISSING))
        return column

    def refusal(self, name: Hashable, position: int, value: Any, problem: Problem) -> Exception:
        """Return the error that names the column, the row and the value."""
        return problem.at(f"Column {name!r}, {self.row_name(int(position))}", value)

    def convert(self, name: Hashable, values: Any, convert: Callable[[Any], Any]) -> list[Any]:
        """Convert the values of a column one by one, naming the row of the first `Problem`."""
        converted: list[Any] = []
        try:
            for value in values:
                converted.append(convert(value))
        except Problem as problem:
            raise self.refusal(name, len(converted), value, problem) from None
        return converted

    def _no_such_column(self, name: Hashable) -> str:
        listed = ", ".join(map(show, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
        spellings = {str(known).casefold(): known for known in self.names}
        close = difflib.get_close_matches(str(name).casefold(), spellings, 1)
        if self.index is not None and name in self.index.names:
            remedy = "It is the index: pass X.reset_index()."
        elif self.names == list(range(len(self.names))):
            remedy = "Name them by position, as in modes=[0, 1]."
        elif len(self.names) == 1 and (separator := re.search(r"[;,|\t]", str(self.names[0]))):
            remedy = f"If the table came from a file, read it with the right separator, as in sep={separator[0]!r}."
        elif close:
            remedy = f"Did you mean {show(spellings[close[0]])}?"
        elif any(str(known).startswith("Unnamed: ") for known in self.names[1:]):
            remedy = "If the table came from a file, skip the lines above its header with skiprows=."
        else:
            remedy = "Rename a column, or change the parameter that names it."
        return f"The table has no column {name!r}; its columns are {listed}. {remedy}"


def _names(index: pd.Index) -> list[Any]:
    """Arrow lists the usual index of text in a third of the time that pandas takes."""
    return as_column(index).items() if isinstance(index.dtype, pd.StringDtype) else index.tolist()


def _is_dict_of_columns(X: Any) -> bool:
    return isinstance(X, Mapping) and not hasattr(X, "tocoo")  # SciPy's DOK arrays are dicts too.


def _common_length(columns: Mapping[Any, Any]) -> int:
    lengths = {}
    for name, column in columns.items():
        unordered = isinstance(column, str | bytes | Mapping | set | frozenset)
        if unordered or not isinstance(column, Sized) or getattr(column, "ndim", 1) != 1:
            raise TypeError(
                f"Column {name!r} must be a list or a 1-D array with one value per row, not {show(column)}."
            )
        lengths[name] = len(column)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}. Give each one value per row.")
    return next(iter(lengths.values()), 0)


def _as_array(X: Any) -> np.ndarray:
    if isinstance(X, list | tuple):
        array = np.array(X, object) if X else np.empty((0, 0))
    elif hasattr(type(X), "__array__") and not hasattr(type(X), "todense"):
        array = X if np.ma.isMaskedArray(X) else to_numpy(X)
    else:
        remedy = " Call collect() on a lazy table first." if hasattr(type(X), "collect") else ""
        if library_of(X) == "pyspark":
            remedy = " Use tensorly_stream.spark.score_by_key, or bring the rows here with toArrow()."
        remedy = " Read the file first, for example with pandas.read_csv." if isinstance(X, str) else remedy
        remedy = " A sparse array is a tensor, not a table." if hasattr(type(X), "todense") else remedy
        raise TypeError(
            "Expected a pandas, polars or Arrow table, a dict of columns or a 2-D array, "
            f"not {type(X).__name__}.{remedy}"
        )
    if array.ndim != (1 if array.dtype.names else 2):
        raise ValueError(
            f"Expected a table with one row per entry, not a {type(X).__name__} of shape {array.shape}. "
            "Reshape your data into a DataFrame, a dict of columns or a 2-D array."
        )
    return array
