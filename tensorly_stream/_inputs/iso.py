"""Times written as ISO 8601 text. Any other spelling, such as 03/11/2018, would have to be guessed."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._inputs.tables import Problem

# Python alone would take any character for the "T", and so read a count of milliseconds as a date.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(\d\d)*([:Z+-].*)?)?|\d{8}(T.+)?")
# Python would read the fraction of an hour or a minute as one of a second.
_FRACTION = re.compile(r"(:\d\d:\d\d|[T ]\d{6})?[.,](\d+)")
# The common layouts, with each digit written as 0.
_LAYOUT = re.compile(rb"(0000-00-00[T ]00:00(?::00(?:\.0{1,6})?)?|0000-00-00$)(Z|[+-]00:?00|[+-]00|)")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_WIDTH = 33  # One more than the longest layout, so that no text that was cut short can match.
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


def parse_times(texts: np.ndarray) -> tuple[np.ndarray, dt.tzinfo | None] | None:
    """Read a column in the common layouts at once, giving UTC or naive datetimes and the first one's zone.

    Returns None if any row is in doubt, which leaves the verdict to `parse_time`.
    """
    try:
        raw = texts.astype(f"S{_WIDTH}")
        layouts = np.frombuffer(raw.tobytes().translate(_DIGITS_TO_ZERO), raw.dtype)
        zone = parse_time(texts[0]).tzinfo
        times = np.empty(len(raw), "M8[us]")
        pending = np.ones(len(raw), bool)
        while pending.any():
            layout = layouts[pending.argmax()]
            match = _LAYOUT.fullmatch(layout)
            if match is None or bool(match[2]) != (zone is not None):
                return None
            rows = layouts == layout
            times[rows] = _read_layout(raw[rows], len(match[1]), len(match[2]))
            pending &= ~rows
    except (ValueError, Problem):
        return None
    return (times, zone) if times.min() >= _FIRST_DAY else None


def parse_arrow_times(texts: Any) -> tuple[np.ndarray, dt.tzinfo | None] | None:
    """Do as `parse_times` for a pyarrow array. Arrow reads the same layouts, and refuses a mix of zoned and not."""
    import pyarrow as pa

    try:
        zone = parse_time(texts[0].as_py()).tzinfo
        times = texts.cast(pa.timestamp("us", None if zone is None else "UTC")).to_numpy()
    except (pa.ArrowException, Problem):
        return None
    return (times, zone) if times.min() >= _FIRST_DAY else None


def _read_layout(raw: np.ndarray, local_width: int, offset_width: int) -> np.ndarray:
    times = raw.astype(f"S{local_width}").astype("M8[us]")
    if offset_width <= 1:
        return times
    suffixes = np.zeros((len(raw), 8), np.uint8)
    suffixes[:, :offset_width] = raw.view(np.uint8).reshape(-1, _WIDTH)[:, local_width:][:, :offset_width]
    codes, distinct = pd.factorize(suffixes.view(np.int64).ravel())
    offsets = [dt.time.fromisoformat("00:00" + text.decode()).utcoffset() for text in distinct.view("S8")]
    return times - np.array(offsets, "m8[us]")[codes]
