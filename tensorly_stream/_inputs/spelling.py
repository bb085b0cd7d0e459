"""The one spelling under which a label is kept, and the labels that would silently split or merge."""

import datetime as dt
from collections.abc import Hashable, Sequence
from operator import is_
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import is_number, show
from tensorly_stream._inputs.tables import IS_MISSING, Problem, Table, is_missing

_ROUNDED = (
    "is too long for a float, which has lost its last digits and may stand for several labels. "
    "Read the column as integers or text, for example with dtype='Int64' in read_csv"
)


def are_plain(labels: list[Any]) -> bool:
    """Tell whether labels are all text or all integers, and so need no converting."""
    return set(map(type, labels)) in ({str}, {int})


def bare_text(text: str) -> str:
    """Return text without the differences that cannot be seen."""
    return normalize("NFC", text.strip())


def padded_texts(labels: Sequence[Any]) -> dict[str, str]:
    """Return the labels that differ from their `bare_text`, by that text."""
    if not labels or not isinstance(labels[0], str):
        return {}
    if all(map(str.isascii, labels)) and all(map(is_, labels, map(str.strip, labels))):
        return {}
    return {bare: label for label in labels if (bare := bare_text(label)) != label}


def check_precision(table: Table, name: Hashable, numbers: np.ndarray) -> None:
    """Refuse identifiers that a narrow float has rounded. As Python's floats, they would look exact."""
    if numbers.dtype.kind == "f" and numbers.itemsize < 8:
        is_rounded = np.abs(numbers) > 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        if is_rounded.any():
            raise table.refusal(name, row := int(is_rounded.argmax()), numbers[row], Problem(_ROUNDED))


def plain(label: Any) -> Any:
    """Return the one spelling under which a label is kept, whichever library it came through."""
    if type(label) is str or type(label) is int:
        return label
    if is_missing(label):
        raise Problem(IS_MISSING)
    if isinstance(label, np.datetime64) and label.dtype == "M8[D]":
        return label.item()
    if isinstance(label, np.datetime64 | dt.datetime):
        return pd.Timestamp(label)
    if isinstance(label, np.timedelta64 | dt.timedelta):
        return pd.Timedelta(label)
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float):
        # A single gap in a file turns its integer identifiers into floats.
        if 2**53 < abs(label) <= 2**64:
            raise Problem(_ROUNDED)
        return int(label) if label.is_integer() and abs(label) <= 2**53 else label
    if isinstance(label, str):
        return str.__str__(label)
    if isinstance(label, tuple):
        return tuple(None if is_missing(part) else plain(part) for part in label)
    try:
        hash(label)
    except TypeError:
        raise Problem("cannot be a label. Use text, numbers, dates or tuples of them", TypeError) from None
    return label


def _type_of(label: Any) -> str:
    if isinstance(label, str):
        return "text"
    if isinstance(label, int | float) or is_number(label):
        return "a number"
    if isinstance(label, dt.datetime):
        return "a datetime without a zone" if label.tzinfo is None else "a datetime with a zone"
    return f"of type {type(label).__name__}"


def check_same_type(label: Any, example: Any) -> None:
    """Refuse a mix of kinds, in which 525 and "525" would silently be two labels."""
    if _type_of(label) != _type_of(example):
        raise Problem(
            f"is {_type_of(label)}, but the earlier label {show(example)} is {_type_of(example)}. "
            "Give all labels of a mode one type, for example with astype or the dtype= option of read_csv",
            TypeError,
        )
