"""Dates and times of every type, as counts of nanoseconds since 1970. Those with a zone count in UTC."""

import contextlib
import datetime as dt
import struct
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import is_number
from tensorly_stream._inputs.columns import Column, as_column
from tensorly_stream._inputs.durations import SECOND, UNITS
from tensorly_stream._inputs.iso import parse_time, parse_times
from tensorly_stream._inputs.tables import IS_MISSING, Problem, is_missing

#: The ticks of NaT.
NAT = -(2**63)
#: The nanoseconds in a tick, by ``np.datetime_data``.
SCALES = {(unit, 1): scale for unit, scale in UNITS.items()}

_SCALES_OF_DTYPES = {np.dtype(f"M8[{unit}]"): scale for unit, scale in UNITS.items()}
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=dt.UTC)
_unpack_ticks = struct.Struct("q").unpack


def read_moment(value: Any) -> tuple[int, dt.tzinfo | None]:
    """Return the count and the zone of one time, or raise a `Problem`."""
    cls = type(value)
    if cls is dt.datetime:
        return _count(value - (_EPOCH if value.tzinfo is None else _EPOCH_UTC)), value.tzinfo
    if cls is pd.Timestamp:
        try:
            return value.value, value.tzinfo
        except OverflowError:
            return _unpack_ticks(value.asm8)[0] * UNITS[value.unit], value.tzinfo
    if cls is np.datetime64 and (scale := SCALES.get(np.datetime_data(value.dtype))):
        (ticks,) = _unpack_ticks(value)
        if ticks == NAT:
            raise Problem(IS_MISSING)
        return ticks * scale, None
    return read_moment(_as_datetime(value))


def quick_reader(is_naive: bool) -> Callable[[Any], tuple[int, int]]:
    """Return a quicker `read_moment` for times with a zone, or for those without, as in `Timeline.splitter`.

    It gives lap 0 and the count, and raises a bare ``ValueError`` for a time of the other kind.
    """
    timestamp = pd.Timestamp
    datetime = dt.datetime
    datetime64 = np.datetime64
    epoch = _EPOCH if is_naive else _EPOCH_UTC
    scales = _SCALES_OF_DTYPES if is_naive else {}

    def read(value: Any) -> tuple[int, int]:
        if (cls := type(value)) is timestamp and (value.tzinfo is None) is is_naive:
            return 0, value.value
        if cls is str:
            cls = type(value := parse_time(value))
        if cls is datetime and (value.tzinfo is None) is is_naive:
            return 0, _count(value - epoch)
        if cls is datetime64 and (scale := scales.get(value.dtype)):
            (ticks,) = _unpack_ticks(value)
            if ticks != NAT:
                return 0, ticks * scale
        count, zone = read_moment(value)
        if (zone is None) is not is_naive:
            raise ValueError
        return 0, count

    return read


def in_known_unit(times: Any) -> Any:
    """Return NumPy's datetimes in a unit of `SCALES`."""
    unit, count = np.datetime_data(times.dtype)
    if (unit, count) in SCALES:
        return times
    return times.astype(f"M8[{unit if unit in UNITS else 'D' if unit in 'YM' else 'ns'}]")


def read_column(column: Column) -> tuple[np.ndarray, Any]:
    """Return a column's array and zone, converting text or datetime objects at once where that can be done."""
    if (text := column.text()) is not None and (parsed := parse_times(text)):
        return parsed
    array = column.array()
    return (array.dtype == object and _from_objects(array)) or (array, column.zone)


def _from_objects(objects: np.ndarray) -> tuple[np.ndarray, Any] | None:
    """Convert datetimes in one zone; None if it is anything else."""
    types = set(map(type, objects))
    if types <= {dt.datetime, pd.Timestamp} and len(set(map(id, map(attrgetter("tzinfo"), objects)))) == 1:
        with contextlib.suppress(ValueError, OverflowError):  # No one unit reaches them all.
            column = as_column(pd.DatetimeIndex(objects))
            return column.array(), column.zone
    return None


def _as_datetime(value: Any) -> Any:
    if isinstance(value, str):
        return parse_time(value)
    if is_missing(value):
        raise Problem(IS_MISSING)
    if isinstance(value, np.datetime64):
        return in_known_unit(value)
    if isinstance(value, dt.datetime):
        return pd.Timestamp(value)
    if isinstance(value, dt.date):
        return dt.datetime(value.year, value.month, value.day)
    if is_number(value):
        raise Problem(
            "is a number, but period is a duration. Give period as a number in the same unit, or convert "
            "the times, for example with pandas.to_datetime(times, unit='s') for seconds since 1970, or "
            "with unit='D', origin='1899-12-30' for a spreadsheet's dates",
            TypeError,
        )
    raise Problem(
        "is not a time. Pass datetimes, ISO 8601 text or numbers; in pandas, dt.to_timestamp() converts "
        "periods and dt.total_seconds() converts durations",
        TypeError,
    )


def _count(since: dt.timedelta) -> int:
    return (since.days * 86_400 + since.seconds) * SECOND + since.microseconds * 1000
