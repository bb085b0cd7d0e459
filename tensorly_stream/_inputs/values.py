"""Numeric columns: the values of entries, and plain row indices."""

import contextlib
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from tensorly_stream._core.checks import is_number
from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED
from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream._inputs.tables import IS_MISSING, Problem, Table, is_missing

_NO_VALUE = (
    "is missing. If such values are unknown, as gaps in ratings or readings are, pass absent='missing'. "
    "If they mean 0, fill in or drop each None and NaN"
)
_USE_LABELS = "Correct it, or leave out shape= to use labels"


def as_numbers(array: np.ndarray) -> np.ndarray:
    """Give Python objects that are all integers, or all floats, their NumPy type."""
    if array.dtype == object:
        dtype = {"integer": np.int64, "floating": np.float64}.get(infer_dtype(array, skipna=False))
        if dtype is not None:
            with contextlib.suppress(OverflowError):
                return array.astype(dtype)
    return array


def read_values(table: Table, name: Hashable | None, kind: str = SQUARED) -> np.ndarray:
    """Return a column as a new float64 array; ``None`` counts each row as 1.

    The values are finite, but for the NaN that stands for a missing one where `kind` allows those.
    """
    if name is None:
        return np.ones(table.n_rows)
    column = table.column(name, nulls=True)
    if (null := column.first_null()) is not None:
        if kind != MISSING:
            raise table.refusal(name, null, None, Problem(_NO_VALUE))
        array = np.where(column.data.mask, np.nan, column.data) if np.ma.isMA(column.data) else column.array()
        array = np.where(pd.isna(array), np.nan, array) if array.dtype == object else array
    else:
        array = column.array()
    array = as_numbers(array)
    if array.dtype.kind in "biuf":
        values = array.astype(np.float64)
        if first_unfit(values, kind) is None:
            return values
    elif array.dtype.kind in "OUT":
        table.convert(name, array, _refuse_words)
    return np.array(table.convert(name, array, partial(_value, kind=kind)), np.float64)


def first_unfit(values: np.ndarray, kind: str) -> int | None:
    """Return the flat position of the first value that a model of this kind cannot take."""
    is_fit = np.abs(values) <= MAX_VALUE
    if kind == POISSON:
        is_fit &= values >= 0
    elif kind == MISSING:
        is_fit |= np.isnan(values)
    return None if np.count_nonzero(is_fit) == is_fit.size else int(is_fit.argmin())


def check_scale(values: np.ndarray) -> None:
    """Refuse data that is all so small that its squares vanish. Beside larger values, such ones do no harm."""
    if values.size and abs(values.flat[0]) >= MIN_SCALE:
        return
    largest = max(values.max(initial=0.0), -values.min(initial=0.0))
    if 0 < largest < MIN_SCALE:
        raise ValueError(
            f"The values are too small to compute with: the largest has magnitude {largest:g}, below "
            f"{MIN_SCALE:g}. Multiply them all by one large number."
        )


def check_value(value: Any, kind: str = SQUARED, place: str = "value") -> float:
    """Return one value, as `read_values` would."""
    if type(value) in (float, int) and (0 if kind == POISSON else -MAX_VALUE) <= value <= MAX_VALUE:
        return float(value)
    try:
        return _value(value, kind)
    except Problem as problem:
        raise problem.at(place, value) from None


def read_indices(table: Table, name: Hashable, size: int, remedy: str = _USE_LABELS) -> np.ndarray:
    """Return a column of whole numbers in ``range(size)`` as a new int64 array."""
    array = as_numbers(table.column(name).array())
    if array.dtype.kind in "iuf" and len(array) and array.min() >= 0 and array.max().item() < size:
        indices = array.astype(np.int64)
        if array.dtype.kind != "f" or (indices == array).all():
            return indices
    return np.array(table.convert(name, array, lambda value: _index(value, size, remedy)), np.int64)


def check_index(value: Any, size: int, name: Hashable) -> int:
    """Return one whole number in ``range(size)``, an index of the mode called `name`."""
    if (type(value) is int or type(value) is np.int64) and 0 <= value < size:
        return int(value)
    try:
        return _index(value, size, _USE_LABELS)
    except Problem as problem:
        raise problem.at(f"Mode {name!r}", value) from None


def _refuse_words(value: Any) -> None:
    """One stray word makes a CSV reader keep a whole column as text, so that word is the one to name."""
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            _value(value)


def _value(value: Any, kind: str = SQUARED) -> float:
    if is_missing(value):
        if kind == MISSING:
            return np.nan
        raise Problem(_NO_VALUE)
    if isinstance(value, str):
        raise Problem(
            "is text, not a number. Convert it, for example with pandas.to_numeric, or with the decimal= "
            "and thousands= options of read_csv",
            TypeError,
        )
    if not (is_number(value) or isinstance(value, bool | np.bool_)):
        raise Problem("is not a real number. Convert it to one", TypeError)
    number = value if isinstance(value, int) else float(value)
    if not -MAX_VALUE <= number <= MAX_VALUE:
        raise Problem(f"is not a finite number of magnitude at most {MAX_VALUE:g}. Drop the row or rescale")
    if number < 0 and kind == POISSON:
        raise Problem("is negative, but loss='poisson' is for counts. Correct it, or use loss='squared'")
    return float(number)


def _index(value: Any, size: int, remedy: str) -> int:
    if is_missing(value):
        raise Problem(IS_MISSING)
    if not is_number(value):
        raise Problem(f"is not a row index. {remedy}", TypeError)
    if not 0 <= value < size or value != int(value):
        raise Problem(f"is not a whole number from 0 to {size - 1}. {remedy}")
    return int(value)
