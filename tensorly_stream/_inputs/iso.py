"""Times written as text: ISO 8601, and spellings that are as clear. One such as 03/11/2018 would be a guess."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from tensorly_stream._inputs.tables import Problem

# Python alone would take any character for the "T", and so read a count of milliseconds as a date.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(\d\d)*([:.,Z+-][\d:.,Z+-]*)?)?|\d{8}(T[\d:.,Z+-]+)?")
# What needs no second look.
_USUAL_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[+-]\d\d:\d\d)?")
# Python would read the fraction of an hour or a minute as one of a second.
_FRACTION = re.compile(r"(:\d\d:\d\d|[T ]\d{6})?[.,](\d+)")
_FIRST_DAY = np.datetime64("0001-01-01")

# Other spellings: a date that starts with its year or names its month, and perhaps a clock. pandas reads them, but it
# would also fill in a missing part, swap a day and a month that do not fit, and drop a zone that it does not know.
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATES = (
    r"\d{4}[-/.](0?[1-9]|1[012]|[a-z]{3,})[-/.]\d\d?",
    r"\d\d?(st|nd|rd|th|\.)?[-/ ][a-z]{3,}[.,]?[-/ ]\d{4}",
    r"[a-z]{3,}\.? \d\d?(st|nd|rd|th)?,? \d{4}",
)
_MINUTES = r":\d\d(:\d\d([.,]\d+)?)?"
_CLOCK = rf"(\d\d?{_MINUTES}|(0?[1-9]|1[012]){_MINUTES}\s?[AP]M)\s?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)?"
_SPELLING = re.compile(
    rf"{_WEEKDAY}(?P<date>{'|'.join(_DATES)})(,?[\sT:]\s*(?P<clock>{_CLOCK}))?", re.IGNORECASE
)


def parse_time(text: str) -> dt.datetime:
    """Read one time, to the nanosecond."""
    try:
        if _USUAL_ISO.fullmatch(text):
            return dt.datetime.fromisoformat(text)
        text = text.strip()
        text = text if _ISO.fullmatch(text) else _as_iso(text)
        fraction = _FRACTION.search(text)
        if fraction and not fraction[1]:
            raise ValueError
        moment = dt.datetime.fromisoformat(text)
        nanoseconds = int(fraction[2][6:9].ljust(3, "0")) if fraction else 0
        return pd.Timestamp(moment) + pd.Timedelta(nanoseconds, "ns") if nanoseconds else moment
    except (ValueError, OverflowError):
        raise Problem(
            "is not an ISO 8601 time such as '2024-03-11 18:00:00', nor a date that starts with its year or "
            "names its month, so it would have to be guessed. Convert the times with "
            "pandas.to_datetime(times, format=...)"
        ) from None


def parse_times(texts: Any) -> tuple[np.ndarray, dt.tzinfo | None] | None:
    """Read a pyarrow array at once, giving UTC or naive datetimes and the first one's zone.

    Returns None if any row is in doubt, which leaves the verdict to `parse_time`.
    """
    try:
        first = parse_time(texts[0].as_py())
        texts = texts.cast(pa.large_string())
        try:
            times = texts.cast(pa.timestamp("us", first.tzinfo and "UTC")).to_numpy()
        except pa.ArrowException:
            times = _spelt_like_the_first(texts, first)
    except (pa.ArrowException, Problem, ValueError):
        return None
    return (times, first.tzinfo) if times.min().astype("M8[D]") >= _FIRST_DAY else None


def _as_iso(text: str) -> str:
    """Rewrite a time that starts with its year or names its month."""
    if (parts := _SPELLING.fullmatch(text)) is None:
        raise ValueError
    date = pd.Timestamp(parts["date"])
    if f"{date.year:04}" not in parts["date"] or date.day not in map(int, re.findall(r"\d+", parts["date"])):
        raise ValueError
    return pd.Timestamp(f"{date.date()} {(parts['clock'] or '').upper()}").isoformat()


def _spelt_like_the_first(texts: Any, first: dt.datetime) -> np.ndarray:
    """Let pandas read times in the format of the first, or raise ValueError."""
    column = texts.to_pandas()
    spelling = guess_datetime_format(column[0].strip())
    # pandas would also take "now" and "NaT", and a 61st second.
    if spelling is None or not column.str.contains(r"\d{4}").all() or column.str.contains(r":6\d").any():
        raise ValueError
    times = pd.to_datetime(column.str.strip(), format=spelling, utc=first.tzinfo is not None)
    if times[0] != first:
        raise ValueError
    return times.dt.tz_localize(None).to_numpy()
