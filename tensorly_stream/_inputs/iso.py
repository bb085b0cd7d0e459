"""Times written as ISO 8601 text. Any other spelling, such as 03/11/2018, would have to be guessed."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tensorly_stream._inputs.tables import Problem

# Python alone would take any character for the "T", and so read a count of milliseconds as a date.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(\d\d)*([:Z+-].*)?)?|\d{8}(T.+)?")
# Python would read the fraction of an hour or a minute as one of a second.
_FRACTION = re.compile(r"(:\d\d:\d\d|[T ]\d{6})?[.,](\d+)")
_FIRST_DAY = np.datetime64("0001-01-01")


def parse_time(text: str) -> dt.datetime:
    """Read one time, to the nanosecond."""
    text = text.strip()
    fraction = _FRACTION.search(text)
    try:
        if not _ISO.fullmatch(text if fraction is None else text[: fraction.start(2) - 1]) or (
            fraction and not fraction[1]
        ):
            raise ValueError
        moment = dt.datetime.fromisoformat(text)
        nanoseconds = int(fraction[2][6:9].ljust(3, "0")) if fraction else 0
        return pd.Timestamp(moment) + pd.Timedelta(nanoseconds, "ns") if nanoseconds else moment
    except (ValueError, OverflowError):
        raise Problem(
            "is not an ISO 8601 time such as '2024-03-11 18:00:00', and any other spelling would have to be "
            "guessed. Convert the times with pandas.to_datetime(times, format=...)"
        ) from None


def parse_times(texts: Any) -> tuple[np.ndarray, dt.tzinfo | None] | None:
    """Read a pyarrow array at once, giving UTC or naive datetimes and the first one's zone.

    Returns None if any row is in doubt, which leaves the verdict to `parse_time`.
    """
    try:
        zone = parse_time(texts[0].as_py()).tzinfo
        times = texts.cast(pa.large_string()).cast(pa.timestamp("us", zone and "UTC")).to_numpy()
    except (pa.ArrowException, Problem):
        return None
    return (times, zone) if times.min() >= _FIRST_DAY else None
