"""Labels, parameters and state as JSON, without loss and without pickle.

A value that JSON lacks becomes ``{"$": tag, "value": ...}``. The tags are part of the saved format:
add to them, but never change one.
"""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from tensorly.cp_tensor import CPTensor

from tensorly_stream._core.backend import from_cp, to_cp, to_numpy
from tensorly_stream._core.checks import show

_JSON_TYPES = {type(None), bool, int, float, str}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def zone_name(zone: Any) -> str:
    """Name a time zone by its IANA key or its fixed offset. One that has neither is shown as UTC."""
    name = zone if isinstance(zone, str) else getattr(zone, "key", None) or getattr(zone, "zone", None)
    if not name and (file := getattr(zone, "_filename", None)):  # Before version 3, dateutil keeps only this.
        name = str(Path(file).resolve() if Path(file).is_absolute() else file).rpartition("zoneinfo/")[2]
        name = None if Path(name).is_absolute() else name
    if name:
        return "UTC" if named_zone(name) is dt.UTC else name
    offset = zone.utcoffset(None)
    return str(dt.timezone(offset)).removeprefix("UTC") if offset else "UTC"


def named_zone(name: str) -> dt.tzinfo | None:
    """Return the zone that `zone_name` named."""
    if name.upper() in ("UTC", "Z"):
        return dt.UTC
    try:
        return dt.time.fromisoformat("00:00" + name).tzinfo if name[0] in "+-" else ZoneInfo(name)
    except (ValueError, KeyError, OSError):
        raise ValueError(
            f"The time zone {show(name)} is unknown. Use a name such as 'Europe/Paris', or an offset such as "
            "'+01:00'."
        ) from None


def _ticks(value: Any) -> list[Any]:
    unit, count = np.datetime_data(value.dtype)
    return [int(value.astype(np.int64)) * count, unit]


def _split_timestamp(value: dt.datetime) -> list[Any]:
    return [*_ticks(pd.Timestamp(value).asm8), None if value.tzinfo is None else zone_name(value.tzinfo)]


def _timestamp(ticks: int, unit: Any, zone: str | None) -> pd.Timestamp:
    moment = pd.Timestamp(np.datetime64(ticks, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(named_zone(zone))


def _bit_generator(state: dict[str, Any]) -> Any:
    name = state["bit_generator"]
    # NumPy indexes its buffers with these unchecked.
    positions = 0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4
    if name not in _BIT_GENERATORS or not positions:
        raise ValueError("the random state is not valid")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    random_state = np.random.RandomState(_bit_generator(state))
    random_state.set_state(state)
    return random_state


#: What ``pd.DateOffset(months=3)`` is an instance of. Every offset claims to be a ``pd.DateOffset``.
_PlainDateOffset = pd.DateOffset.__base__

# Tag: the type, how to take a value apart into a list, and how to put that list together again.
# A subclass stands before its base.
_TAGS: dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]] = {
    "tuple": (tuple, list, lambda *parts: parts),
    "frozenset": (frozenset, list, lambda *parts: frozenset(parts)),
    "range": (range, lambda v: [v.start, v.stop, v.step], range),
    "bytes": (bytes, lambda v: [v.hex()], bytes.fromhex),
    "complex": (complex, lambda v: [v.real, v.imag], complex),
    "decimal": (Decimal, lambda v: [str(v)], Decimal),
    "fraction": (Fraction, lambda v: [v.numerator, v.denominator], lambda top, bottom: Fraction(top, bottom)),
    "uuid": (UUID, lambda v: [str(v)], UUID),
    "timestamp": (dt.datetime, _split_timestamp, _timestamp),
    "date": (dt.date, lambda v: [v.isoformat()], dt.date.fromisoformat),
    "time": (dt.time, lambda v: [v.isoformat()], dt.time.fromisoformat),
    "pandas.Timedelta": (pd.Timedelta, lambda v: [v.to_timedelta64()], pd.Timedelta),
    "timedelta": (dt.timedelta, lambda v: [v.days, v.seconds, v.microseconds], dt.timedelta),
    "timedelta64": (np.timedelta64, _ticks, np.timedelta64),
    "datetime64": (np.datetime64, _ticks, np.datetime64),
    "week": (pd.offsets.Week, lambda v: [v.n, v.weekday], lambda n, day: pd.offsets.Week(n, weekday=day)),
    "date_offset": (_PlainDateOffset, lambda v: [v.n, v.kwds], lambda n, parts: n * pd.DateOffset(**parts)),
    "offset": (pd.offsets.BaseOffset, lambda v: [v.freqstr], pd.tseries.frequencies.to_offset),
    "period": (pd.Period, lambda v: [v.ordinal, v.freqstr], lambda n, freq: pd.Period(ordinal=n, freq=freq)),
    "interval": (pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "cp": (CPTensor, lambda v: list(from_cp(v, "init")), to_cp),
    "generator": (
        np.random.Generator,
        lambda v: [v.bit_generator.state],
        lambda state: np.random.Generator(_bit_generator(state)),
    ),
    "random_state": (np.random.RandomState, lambda v: [v.get_state(legacy=False)], _random_state),
}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str) -> Any:
    """Return `value` as plain JSON data. Numeric arrays go into `arrays`, named by their `path`."""
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, list):
        if set(map(type, value)) <= _JSON_TYPES:
            return value
        return [encode(item, arrays, f"{path}/{position}") for position, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) and key != "$" for key in value):
        return {key: encode(item, arrays, f"{path}/{key}") for key, item in value.items()}
    for tag, (cls, split, _) in _TAGS.items():
        if isinstance(value, cls):
            return {"$": tag, "value": encode(split(value), arrays, path)}
    if isinstance(value, np.generic):
        return float(value) if isinstance(value, np.floating) else encode(value.item(), arrays, path)
    if hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.dtype.kind not in "biuf":
            return encode(list(array), arrays, path)
        arrays[path] = array
        return {"$": "array", "value": [path]}
    raise TypeError(
        f"A saved file cannot hold {show(value)}, of type {type(value).__name__}. Use labels and parameters "
        "of ordinary types, such as text, numbers, dates and tuples, or pickle the model."
    )


def decode(item: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    """Undo `encode` for one JSON object whose members are decoded already, as an ``object_hook``."""
    if "$" not in item:
        return item
    join = arrays.__getitem__ if item["$"] == "array" else _TAGS[item["$"]][2]
    return join(*item["value"])
