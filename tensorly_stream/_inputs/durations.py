"""Durations, such as a period, as exact counts of nanoseconds."""

import datetime as dt
import re
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import show

SECOND = 10**9
DAY = 86_400 * SECOND
#: Nanoseconds in each of NumPy's units that has a fixed, whole number of them.
UNITS = {"W": 7 * DAY, "D": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}
UNITS |= {"ms": 10**6, "us": 10**3, "ns": 1}

# pandas alone would read "5" as nanoseconds, "1,5h" as 15 hours, and the months "1MS" and "P1M" as
# a millisecond and a minute.
_AMOUNTS = re.compile(
    r"-?(\d+(\.\d+)? ?(?!MS?(?![A-Za-z]))[A-Za-z]+(?![A-Za-z]),? ?)*(\d+:\d\d:\d\d(\.\d+)?)?"
)
_ISO = re.compile(r"P(?=.)(?:#W)?(?:#D)?(?:T(?:#H)?(?:#M)?(?:#S)?)?".replace("#", r"(\d+(?:\.\d+)?)"))


def nanoseconds(duration: Any, name: str) -> int:
    """Return the length of text such as ``"15min"``, of any timedelta, or of a fixed pandas offset."""
    if not isinstance(duration, str | dt.timedelta | np.timedelta64 | pd.offsets.BaseOffset):
        raise TypeError(f"{name} must be a duration such as '15min' or '1D', not {show(duration)}.")
    try:
        return _nanoseconds(duration)
    except (ValueError, KeyError, OverflowError):
        raise ValueError(
            f"{name}={show(duration)} is not a fixed duration. Write it like '30s', '15min', '1h' or '7D', "
            "or as a number without quotes where times are numbers. Months and years vary in length: use "
            "'30D' or '365D'."
        ) from None


def _nanoseconds(duration: Any) -> int:
    if isinstance(duration, str):
        if iso := _ISO.fullmatch(duration.strip()):  # pandas refuses some, such as "PT1440M".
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
