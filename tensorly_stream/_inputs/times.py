"""Times as the kernels see them: exact pairs ``lap, phase = divmod(time, period)`` of int64.

Pairs compare lexicographically, and a time one period later is the same phase of the next lap, so no
unit or range of dates overflows and no boundary between periods is blurred by rounding. For datetimes
the phase counts nanoseconds. For numbers it is the bit pattern of the float64 remainder, which sorts
as the remainder does.

Periods of whole days or months are measured on the wall clock and by the calendar, as `wall` describes. Their laps
begin at midnight, or on the first of a month, and all count as equally long.
"""

import math
import struct
from collections.abc import Callable, Hashable
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_int, is_number, show
from tensorly_stream._core.codec import named_zone, zone_name
from tensorly_stream._inputs import moments, wall
from tensorly_stream._inputs.durations import DAY, MONTH, UNITS, months, nanoseconds
from tensorly_stream._inputs.tables import IS_MISSING, Problem, Table, is_missing
from tensorly_stream._inputs.values import as_numbers

#: Kinds of time. Any other kind is the name of a zone, or an offset such as "+01:00".
NUMBER = "number"
NAIVE = "naive"
#: The columns of an array of times.
LAP = 0
PHASE = 1
#: Laps stop here, which leaves room to add and subtract them.
MAX_LAP = 2**61

_PYTHON_TYPES: dict[type, Any] = {np.int64: int, np.float64: float}
# Below this many rows, objects are quicker to read one by one.
_FEW_TIMES = 30
# Numbers count as one time if they differ by these shares of their size and of the period. The first is a few
# roundings, and the second leaves room for times that were added up step by step.
_FEW_ROUNDINGS = 4 * 2.0**-52
_SUMMING_ERROR = 1e-9
_pack_float = struct.Struct("d").pack
_unpack_int = struct.Struct("q").unpack
_pack_int = struct.Struct("q").pack
_unpack_float = struct.Struct("d").unpack


class Timeline:
    """Reads a stream's times and measures them in periods.

    Attributes
    ----------
    numeric : bool
        Whether times are plain numbers.
    period : int or float
        In nanoseconds, unless `numeric`. A month has its mean length.
    months : int
        The months in a period, or 0 if that is no calendar length.
    follows_wall : bool
        Whether the period is whole days or months, so that laps and phases are on the wall clock.
    kind : str or None
        The kind of the stream's times. The owner sets it to what `read` or `stamp` returned once it has
        accepted the call; from then on they return this kind, and refuse times that do not go with it.
    """

    def __init__(self, period: Any) -> None:
        self.numeric = is_number(period)
        self.kind: str | None = None
        self.period: Any = _number(period) if self.numeric else nanoseconds(period, "period")
        if not 0 < self.period < 2**63:
            limit = "2**63" if self.numeric else "292 years"
            raise ValueError(f"period must be above zero and below {limit}, not {show(period)}.")
        if self.period == int(self.period):
            self.period = int(self.period)
        self.months = months(period)
        self.follows_wall = not self.numeric and (self.months > 0 or self.period % DAY == 0)

    def read(self, table: Table, name: Hashable) -> tuple[np.ndarray, str | None]:
        """Return a column's times as an ``(n, 2)`` array of laps and phases, and their kind."""
        column = table.column(name)
        if not table.n_rows:
            return np.empty((0, 2), np.int64), self.kind
        if self.numeric or table.n_rows <= _FEW_TIMES:
            array = as_numbers(column.array())
            zone = column.zone
        else:
            array, zone = moments.read_column(column)
        if array.dtype.kind == "M" and not self.numeric:
            kind = NAIVE if zone is None else self._zoned(zone)
            array = moments.in_known_unit(array)
            ticks = array.view(np.int64)
            # For a small batch, `argmin` takes a quarter of the time of `min`.
            low = ticks.item(ticks.argmin())
            high = ticks.item(ticks.argmax())
            if low != moments.NAT and self.kind in (None, kind):
                scale = moments.SCALES[np.datetime_data(array.dtype)]
                return self._split_datetimes(ticks, scale, max(-low, high), kind), kind
        elif array.dtype.kind in "iuf" and self.numeric and np.isfinite(array).all():
            pairs = self._split_numbers(array)
            if self.kind is None and abs(pairs[0, LAP]) == MAX_LAP and (pairs[:, LAP] == pairs[0, LAP]).all():
                far = f"is over 2**61 periods from zero. Give period={self.period} in the unit of the times"
                raise table.refusal(name, 0, array[0], Problem(far))
            return pairs, NUMBER
        return self._read_each(table, name, column.items())

    def stamp(self, value: Any) -> tuple[int, int, str]:
        """Return the lap, the phase and the kind of one time."""
        try:
            return self._stamp(value)
        except Problem as problem:
            raise problem.at("time", value) from None

    def splitter(self) -> Callable[[Any], tuple[int, Any]]:
        """Return a quicker `stamp` for a stream that has its `kind`.

        Its laps have no bound. The phase of a number is the remainder itself, and that of a datetime may span whole
        periods. It may raise a `Problem`, an ``OverflowError`` or a ``ValueError`` where `stamp` would not, or would
        say more.
        """
        period = self.period

        def split_number(value: Any) -> tuple[int, Any]:
            if (cls := type(value)) is not int and cls is not float:
                value = _PYTHON_TYPES.get(cls, self._as_number)(value)
            lap, rest = divmod(value, period)
            return lap.__trunc__(), rest

        def split_fraction(value: Any) -> tuple[int, Any]:
            if (cls := type(value)) is not int and cls is not float:
                value = _PYTHON_TYPES.get(cls, self._as_number)(value)
            lap, rest = self._divide(value)
            return lap.__trunc__(), rest

        if self.numeric:
            return split_number if isinstance(period, int) else split_fraction
        if self.months:
            return lambda value: self.stamp(value)[:2]
        split = moments.quick_reader(self.kind == NAIVE)
        if (clock := self._wall_clock(self.kind)) is None:
            return split
        return lambda value: (0, clock.shown(split(value)[1]))

    def time(self, lap: int, phase: int) -> Any:
        """Return a pair as a Timestamp in the stream's zone, or as a number."""
        if self.numeric:
            # The start of a lap is a multiple of the period as it is written: 0.3 for three laps of 0.1.
            period = Fraction(self.period if phase else repr(self.period))
            exact = int(lap) * period + Fraction(float(np.int64(phase).view(np.float64)))
            return int(exact) if exact.denominator == 1 else float(exact)
        count = int(lap) * self.period + int(phase)
        if self.months:
            count = wall.from_months(count)
        if clock := self._wall_clock(self.kind):
            count = clock.utc(count)
        units = ("ns", "us", "ms", "s") if count % 1000 else ("us", "ms", "s")
        unit: Any = next((unit for unit in units if abs(count) // UNITS[unit] < 2**63), "s")
        moment = pd.Timestamp(np.datetime64(count // UNITS[unit], unit))
        if self.kind is None or self.kind == NAIVE:
            return moment
        moment = moment.tz_localize("UTC")
        # Python's zones cannot convert at or past the ends of its calendar.
        return moment.tz_convert(named_zone(self.kind)) if 1 < moment.year < 9999 else moment

    def share(self, phase: int) -> float:
        """Return a phase as a share of the period."""
        return (_unpack_float(_pack_int(phase))[0] if self.numeric else phase) / self.period

    def shares(self, phases: np.ndarray) -> np.ndarray:
        """Do as `share`, for an array."""
        return (phases.view(np.float64) if self.numeric else phases) / self.period

    def align(self, times: np.ndarray, phase: int) -> None:
        """Give this phase to those of some times that miss it by rounding alone, as 0.3 + 1 does that of 0.3."""
        if self.numeric:
            sizes = (np.abs(times[:, LAP]) + 1.0) * self.period
            misses = np.abs(self.shares(times[:, PHASE]) - self.share(phase)) * self.period
            # Whole numbers are exact, however large.
            is_whole = times[:, PHASE].view(np.float64) % 1 == 0
            times[(misses <= self._slack(sizes)) & ~is_whole, PHASE] = phase

    def check(self, lap: Any, phase: Any) -> tuple[int, int]:
        """Return a pair that was read from a file."""
        time = check_int(lap, "a lap", -MAX_LAP, MAX_LAP), check_int(phase, "a phase", 0, 2**63 - 1)
        if not self.share(phase) <= 1:
            raise ValueError("a phase is longer than the period")
        return time

    def periods(self, duration: Any, name: str = "max_gap") -> float:
        """Measure a positive duration, the parameter called `name`, in periods. Infinity is allowed.

        Where only one of the two is a calendar length, a month has its mean length.
        """
        if is_number(duration) and (self.numeric or duration == math.inf):
            length = _number(duration)
        elif self.numeric:
            raise TypeError(f"{name} must be a number, as period is, not {show(duration)}.")
        else:
            length = nanoseconds(duration, name)
        if not length > 0:
            raise ValueError(f"{name} must be above zero, not {show(duration)}.")
        return length / self.period

    def export(self) -> dict[str, Any]:
        """Return what `restore` needs, for the `meta` of an estimator's ``_export``."""
        return {"numeric": self.numeric, "period": self.period, "months": self.months, "kind": self.kind}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Timeline":
        """Rebuild an exported timeline."""
        if saved["months"]:
            timeline = cls(np.timedelta64(saved["months"], "M"))
        else:
            timeline = cls(saved["period"] if saved["numeric"] else np.timedelta64(saved["period"], "ns"))
        kind = timeline.kind = saved["kind"]
        if kind is not None and (kind == NUMBER) != timeline.numeric:
            raise ValueError("the period does not go with the kind of time")
        if kind not in (None, NUMBER, NAIVE):
            named_zone(kind)
        return timeline

    def _stamp(self, value: Any) -> tuple[int, int, str]:
        if self.numeric:
            cls = type(value)
            if cls is not int and not (cls is float and math.isfinite(value)):
                value = self._as_number(value)
            lap, rest = self._divide(value)
            (phase,) = _unpack_int(_pack_float(rest))
            kind = NUMBER
        else:
            count, zone = moments.read_moment(value)
            kind = NAIVE if zone is None else self._zoned(zone)
            if kind != self.kind and self.kind is not None:
                raise _mixed_zones(kind)
            lap, phase = self.split_count(count, kind)
        if not -MAX_LAP <= lap <= MAX_LAP:
            return (MAX_LAP if lap > 0 else -MAX_LAP), 0, kind
        return int(lap), phase, kind

    def split_count(self, count: int, kind: str | None) -> tuple[int, int]:
        """Return the lap and the phase of a time in nanoseconds since 1970, which is UTC if `kind` is a zone."""
        if clock := self._wall_clock(kind):
            count = clock.shown(count)
        if self.months:
            day, time_of_day = divmod(count, DAY)
            month, place = wall.month_of(day)
            count = month * MONTH + wall.squeezed(place, time_of_day)
        return divmod(count, self.period)

    def _wall_clock(self, kind: str | None) -> wall.WallClock | None:
        """Return the wall clock that laps follow, unless times are on it as they stand."""
        return wall.wall_clock(kind) if self.follows_wall and kind not in (None, NAIVE, "UTC") else None

    def _slack(self, numbers: Any) -> Any:
        return _FEW_ROUNDINGS * abs(numbers) + _SUMMING_ERROR * self.period

    def _divide(self, numbers: Any) -> tuple[Any, Any]:
        """Do as ``divmod``, but leave no rest of what is a multiple of a period such as 0.1 but for rounding."""
        laps, rests = divmod(numbers, self.period)
        if isinstance(self.period, int):
            return laps, rests
        slack = self._slack(numbers)
        is_short = (self.period - rests <= slack) & (2 * rests > self.period)
        return laps + is_short, rests * ((rests > slack) & (self.period - rests > slack))

    def _zoned(self, zone: Any) -> str:
        """Return the kind of a zoned time. The stream keeps its first zone, which only serves output."""
        return zone_name(zone) if self.kind is None or self.kind == NAIVE else self.kind

    def _as_number(self, value: Any) -> int | float:
        if is_missing(value):
            raise Problem(IS_MISSING)
        if not is_number(value):
            raise Problem(
                f"is not a number, but period={self.period} is one. For dates and times, give period as a "
                "duration such as '1h'; convert numbers held as text with pandas.to_numeric",
                TypeError,
            )
        number = _number(value)
        if abs(number) == math.inf:
            raise Problem("is not a finite time. Drop or correct it")
        return number

    def _read_each(self, table: Table, name: Hashable, values: Any) -> tuple[np.ndarray, str | None]:
        """Read Python objects, or find the row that made a typed column unfit."""
        reader = Timeline.restore(self.export())

        def read(value: Any) -> tuple[int, int]:
            lap, phase, reader.kind = reader._stamp(value)
            return lap, phase

        return np.array(table.convert(name, values, read), np.int64), reader.kind

    def _split_datetimes(self, ticks: np.ndarray, scale: int, reach: int, kind: str) -> np.ndarray:
        """Do as `split_count` for the arguments of `_split_ticks`."""
        length = DAY if self.months else self.period
        pairs = _split_ticks(ticks, scale, reach, length)
        if clock := self._wall_clock(kind):
            utc = ticks.clip(wall.FIRST_DATE // scale, wall.LAST_DATE // scale) * scale
            phases = pairs[:, PHASE] + clock.leads(utc)
            carried = phases // length
            pairs = _pairs(pairs[:, LAP] + carried, phases - carried * length, saturate=False)
        if self.months:
            month, place = wall.months_of(pairs[:, LAP])
            phases = month % self.months * MONTH + wall.squeezed(place, pairs[:, PHASE])
            pairs = _pairs(month // self.months, phases, saturate=False)
        return pairs

    def _split_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return the laps and phases of finite numbers."""
        if numbers.dtype.kind in "iu" and isinstance(self.period, int):
            wide = np.uint64 if numbers.dtype == np.uint64 else np.int64
            laps, rests = np.divmod(numbers, wide(self.period))
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                laps, rests = self._divide(numbers.astype(np.float64, copy=False))
        return _pairs(laps, rests.astype(np.float64, copy=False).view(np.int64), saturate=True)


def _split_ticks(ticks: np.ndarray, scale: int, reach: int, period: int) -> np.ndarray:
    """Split counts of a unit that is `scale` nanoseconds long, none of them further than `reach` from 0."""
    common = math.gcd(scale, period)
    if reach * (scale // common) > min(MAX_LAP * (period // common), 2**63 - 1):
        ticks = ticks.astype(object)
    if scale != common:
        ticks = ticks * (scale // common)
    laps = ticks // (period // common)
    phases = (ticks - laps * (period // common)) * common
    return _pairs(laps, phases, saturate=ticks.dtype == object)


def _pairs(laps: np.ndarray, phases: np.ndarray, *, saturate: bool) -> np.ndarray:
    if saturate and (laps.max() > MAX_LAP or laps.min() < -MAX_LAP):
        bounded = np.clip(laps, 0 if laps.dtype.kind == "u" else -MAX_LAP, MAX_LAP)
        phases = np.where(bounded == laps, phases, 0)
        laps = bounded
    pairs = np.empty((len(laps), 2), np.int64)
    pairs[:, LAP] = laps
    pairs[:, PHASE] = phases
    return pairs


def _number(value: Any) -> int | float:
    return int(value) if isinstance(value, Integral) else float(value)


def _mixed_zones(kind: str) -> Problem:
    this, others = ("no", "one") if kind == NAIVE else ("a", "none")
    return Problem(
        f"has {this} time zone, but earlier times have {others}. Give all times a zone, for example with "
        "tz_localize, or none",
        TypeError,
    )
