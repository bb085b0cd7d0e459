"""Durations, such as a period, as exact counts of nanoseconds or of months."""

import datetime as dt
import re
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import show

SECOND = 10**9
DAY = 86_400 * SECOND
#: The mean length of a month: a twelfth of 365.2425 days.
MONTH = 2_629_746 * SECOND
#: Nanoseconds in each of NumPy's units that has a fixed, whole number of them.
UNITS = {"W": 7 * DAY, "D": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}
UNITS |= {"ms": 10**6, "us": 10**3, "ns": 1}

# pandas alone would read "5" as nanoseconds, "1,5h" as 15 hours, and the months "1MS" and "P1M" as
# a millisecond and a minute.
_AMOUNTS = re.compile(
    r"-?(\d+(\.\d+)? ?(?!MS?(?![A-Za-z]))[A-Za-z]+(?![A-Za-z]),? ?)*(\d+:\d\d:\d\d(\.\d+)?)?"
)
_ISO_DURATION = re.compile(
    r"P(?=.)(?:#W)?(?:#D)?(?:T(?:#H)?(?:#M)?(?:#S)?)?".replace("#", r"(\d+(?:\.\d+)?)")
)

# Calendar lengths, by the months in each: in words, as pandas' frequencies and as its offsets. A bare "M" is left
# out, as it is often meant for minutes.
_CALENDAR_UNITS = {
    1: r"(?i:months?|mo)|M[SE]",
    3: r"(?i:quarters?|q)|Q[SE](-[A-Z]{3})?",
    12: r"(?i:years?|yr?)|Y[SE](-[A-Z]{3})?",
}
_CALENDAR_OFFSETS: dict[int, tuple[type[pd.offsets.BaseOffset], ...]] = {
    1: (pd.offsets.MonthBegin, pd.offsets.MonthEnd),
    3: (pd.offsets.QuarterBegin, pd.offsets.QuarterEnd),
    12: (pd.offsets.YearBegin, pd.offsets.YearEnd),
}
_ISO_MONTHS = re.compile(r"P(?=.)(?:(\d+)Y)?(?:(\d+)M)?")


def months(duration: Any) -> int:
    """Return the months in a calendar length, such as ``"1 year"`` or ``MonthEnd(3)``. Anything else has 0."""
    if isinstance(duration, str):
        if iso := _ISO_MONTHS.fullmatch(duration.strip()):
            return 12 * int(iso[1] or 0) + int(iso[2] or 0)
        for n_months, unit in _CALENDAR_UNITS.items():
            if found := re.fullmatch(rf"(\d+)? ?(?:{unit})", duration.strip()):
                return int(found[1] or 1) * n_months
    if isinstance(duration, np.timedelta64) and np.datetime_data(duration.dtype)[0] in ("M", "Y"):
        return int(duration.astype("m8[M]").astype(np.int64))
    if type(duration) is pd.DateOffset and duration.kwds.keys() <= {"years", "months"}:
        return duration.n * (12 * duration.kwds.get("years", 0) + duration.kwds.get("months", 0))
    for n_months, offsets in _CALENDAR_OFFSETS.items():
        if isinstance(duration, offsets):
            return duration.n * n_months
    return 0


def nanoseconds(duration: Any, name: str) -> int:
    """Return the length of text such as ``"15min"``, of any timedelta, or of a pandas offset.

    Months and years have their mean length.
    """
    if not isinstance(duration, str | dt.timedelta | np.timedelta64 | pd.offsets.BaseOffset):
        raise TypeError(f"{name} must be a duration such as '15min' or '1D', not {show(duration)}.")
    try:
        return months(duration) * MONTH or _nanoseconds(duration)
    except (ValueError, KeyError, OverflowError):
        raise ValueError(
            f"{name}={show(duration)} is not a fixed duration, nor a whole number of months. Write it like '30s', "
            "'15min', '1h', '7D', '1 month' or '1 year', or as a number without quotes where times are numbers."
        ) from None


def _nanoseconds(duration: Any) -> int:
    if isinstance(duration, str):
        if iso := _ISO_DURATION.fullmatch(duration.strip()):  # pandas refuses some, such as "PT1440M".
            amounts = zip(iso.groups("0"), "WDhms", strict=True)
            return round(sum(Fraction(amount) * UNITS[unit] for amount, unit in amounts))
        duration = _parse(duration.strip())
    if isinstance(duration, pd.offsets.Week) and duration.kwds.get("weekday") is None:
        return duration.n * UNITS["W"]
    if isinstance(duration, pd.offsets.BaseOffset):
        return duration.nanos
    if isinstance(duration, pd.Timedelta):
        duration = duration.to_timedelta64()
    if isinstance(duration, dt.timedelta):
        return duration // dt.timedelta(microseconds=1) * 1000
    if pd.isna(duration):
        raise ValueError
    unit, count = np.datetime_data(duration.dtype)
    return int(duration.astype(np.int64)) * count * UNITS[unit]


def _parse(text: str) -> pd.Timedelta:
    if text.isalpha():
        text = "1" + text
    if not _AMOUNTS.fullmatch(text):
        raise ValueError
    # Each pandas release accepts a different mix of cases; all accept this one.
    text = re.sub(r"(?<![a-z])(d|w|weeks?)(?![a-z])", lambda unit: unit[0][0].upper(), text.lower())
    return pd.Timedelta(text)
