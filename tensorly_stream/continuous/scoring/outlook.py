"""Reads the predictive model: what it expects of series in periods that end a whole number after the clock.

Such a period is the late part of one step and the early part of the next. Nothing here changes the model.
"""

from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring import track, values
from tensorly_stream.continuous.scoring.constants import ROUNDING
from tensorly_stream.continuous.scoring.kernel import READING, Predictor
from tensorly_stream.continuous.scoring.shares import TRUST


class Outlook(NamedTuple):
    """What to expect of series, each in one period."""

    #: Rows: as forecast, without the recent level, and the most that would be no excess.
    n_rows: np.ndarray
    far: np.ndarray
    usual: np.ndarray
    #: The excess variance of the first two, as `dispersion_at` takes it, and the series' share of all rows.
    excess: np.ndarray
    far_excess: np.ndarray
    level: np.ndarray
    #: The highest score of a row in the latest period, and its reason.
    peak: np.ndarray
    reason: np.ndarray
    #: A row's value: on the whole, in the period's first step and in its second; its spread, and its tail.
    value: np.ndarray
    first_value: np.ndarray
    second_value: np.ndarray
    spread: np.ndarray
    tail: np.ndarray
    #: The value without the recent levels, and the spread about that.
    far_value: np.ndarray
    far_spread: np.ndarray

    def without_recent(self) -> "Outlook":
        values = dict.fromkeys(("value", "first_value", "second_value"), self.far_value)
        return self._replace(
            n_rows=self.far, usual=self.far, excess=self.far_excess, spread=self.far_spread, **values
        )


_COUNT, _FAR, _USUAL, _EXCESS, _FAR_EXCESS, _LEVEL, _PEAK, _REASON = range(8)
_VALUE, _FIRST_VALUE, _, _SPREAD, _TAIL, _FAR_VALUE, _FAR_SPREAD = range(8, 15)


def look(
    predictor: Predictor, clock: tuple[int, int], positions: np.ndarray, periods: np.ndarray | int
) -> Outlook:
    """Return the outlook of series, or of none at position -1. Period 0 is the latest, and 1 the next.

    It is quickest if equal periods stand together.
    """
    out = np.zeros((len(Outlook._fields), len(positions)))
    periods = np.ascontiguousarray(np.broadcast_to(np.asarray(periods, np.int64), len(positions)))
    scratch = aligned_zeros((2, max(t.WIDTH, values.WIDTH)))
    _look(predictor, *clock, positions.astype(np.int64, copy=False), periods, scratch, out)
    if not predictor.has_values:
        out[_VALUE:_SPREAD] = out[_FAR_VALUE] = 1.0
    return Outlook(*out)


def find(predictor: Predictor, indices: np.ndarray) -> np.ndarray:
    """Return the positions of series, with -1 for those that are not remembered."""
    positions = np.empty(len(indices), np.int64)
    _find(predictor.series, np.ascontiguousarray(indices, np.uint32), positions)
    return positions


def position_of(predictor: Predictor, clock: tuple[int, int]) -> float:
    """Return how far the clock is into its step."""
    look(predictor, clock, np.empty(0, np.int64), 0)
    return predictor.calendar.position


@entry
def _find(series: t.Series, indices: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(indices)):
        positions[row] = series.find(indices[row])


@inlined
def _early_share(
    predictor: Predictor, row: np.ndarray, moment: np.ndarray, cut: float, early: float
) -> float:
    """Return the share of a series' rows that come by position `cut` of a step, where the stream's is `early`.

    A series' own slots know better, which keeps a timetable exact wherever the clock stands.
    """
    shares = predictor.shares
    pool, n_cycles = shares.pools[signed(row[t.POOL])], len(shares.places)
    if not (n_cycles and row[t.SERIAL] and row[t.USUAL_SHARE] > 0 and moment[m.MASS] > 0):
        return early
    part = early * row[t.MASS] / moment[m.MASS]
    for source in range(t.N_SOURCES):
        if row[t.SOURCES + source] >= 0:
            place, own = shares.places[min(source, n_cycles) - 1] if source else -1, early
            if place >= 0 and row[t.SOURCES + source] > 0:
                entry = predictor.slots.entries[place]
                if np.float32(cut) < entry[t.TURN_FIRST] or np.float32(cut) >= entry[t.TURN_LAST]:
                    own = 1.0 if np.float32(cut) >= entry[t.TURN_FIRST] else 0.0
                else:
                    one = 1.0 / max(entry[t.TURN_RAW], 2.0)
                    own = min(max(early, one), 1.0 - one)
            part += pool[TRUST + source] * (own * row[t.SOURCES + source] - part)
    return min(part / row[t.USUAL_SHARE], 1.0)


@inlined
def _look_at_value(
    predictor: Predictor, position: int, scratch: np.ndarray, at: int, age: int
) -> tuple[float, float, float]:
    """Return a cell's value, spread and tail. `age` is 0 or 1 if it had rows then, as the last or the one before."""
    own, every = scratch[1], predictor.all_values
    for column in range(values.WIDTH):
        own[column] = predictor.series.tracks[position, column]
    ahead = predictor.expect_value(scratch[0], own, at, 0)
    value = own[track.NEAR] if age < 0 else own[values.EXPECTED + age]
    spread = values.spread(own, ahead) * (1.0 + max(own[values.INFLATION], 0.0))
    if own[track.COUNT] <= values.N_FIRST:
        return value, max(spread, every[values.FAR_SPREAD]), values.tail(every, every)
    return value, spread, values.tail(own, every)


@entry
def _look(
    predictor: Predictor,
    lap: int,
    phase: int,
    positions: np.ndarray,
    periods: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    calendar, series, shares, moments, row = (
        predictor.calendar,
        predictor.series,
        predictor.shares,
        predictor.moments,
        scratch[0],
    )
    calendar.locate(lap, phase)
    cut, early = calendar.position, 0.0
    for count, total in predictor.positions:
        early += count / predictor.n_positions if total <= (cut + ROUNDING) * count and count else 0.0
    for half in range(2):
        at, prepared = READING, -1
        for i in range(len(positions)):
            position, period = positions[i], periods[i]
            if position < 0:
                continue
            if period != prepared:
                prepared, step, at = period, calendar.step + period - 1 + half, READING
                for kept in range(READING):
                    at = kept if moments[kept, m.NUMBER] and moments[kept, m.STEP] == step else at
                if at == READING:
                    predictor.prepare(step, at)
            moment, own = moments[at], series.rows[position]
            for column in range(t.SERIAL, t.POOL):
                row[column] = own[column]
            kind = 0
            for mode in range(series.n_modes):
                if (
                    series.ids[position, mode] != t.ALL
                    and series.ids[position, mode - 1 if mode else 1] == t.ALL
                ):
                    kind = mode + 1
            shares.expect(
                series,
                predictor.slots,
                position,
                kind if position else series.n_modes + 1,
                row,
                moments,
                at,
                0,
            )
            part = _early_share(predictor, row, moment, cut, early)
            part, age = part if half else 1.0 - part, -1
            if period == 0 and at != READING:
                age = (
                    0
                    if own[t.OPENED] == moment[m.NUMBER]
                    else 1
                    if own[t.OPENED_BEFORE] == moment[m.NUMBER]
                    else -1
                )
            if age >= 0:
                row[t.EXPECTED], shift = own[t.EXPECTED + age * t.BEFORE], age * t.BEFORE
                if own[t.PEAK + shift] > out[_PEAK, i] and (half or own[t.PEAK_POSITION + shift] > cut):
                    out[_PEAK, i], out[_REASON, i] = own[t.PEAK + shift], own[t.PEAK_REASON + shift]
            count = part * row[t.EXPECTED]
            out[_COUNT, i] += count
            out[_FAR, i] += part * row[t.USUAL_SHARE] * moment[m.FAR]
            out[_USUAL, i] += part * max(row[t.USUAL], row[t.EXPECTED])
            # Of two steps, the one with more of the rows speaks for the period.
            speaks = not half or 2.0 * count > out[_COUNT, i]
            if speaks:
                near = shares.scatter(row, t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
                far = shares.scatter(row, t.FAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
                out[_EXCESS, i] = near + max(far - near, 0.0) * track.uncertainty(moment[m.AHEAD])
                out[_FAR_EXCESS, i] = max(near, far)
                out[_LEVEL, i] = row[t.MASS] / moment[m.MASS] if moment[m.MASS] > 0 else 0.0
            if predictor.has_values:
                value, spread, tail = _look_at_value(predictor, position, scratch, at, age)
                out[_FIRST_VALUE + half, i] = value
                out[_VALUE, i] += (value - out[_VALUE, i]) * (
                    count / out[_COUNT, i] if out[_COUNT, i] else early if half else 1.0
                )
                if speaks:
                    out[_SPREAD, i], out[_TAIL, i] = spread, tail
                    out[_FAR_VALUE, i] = (
                        scratch[1, track.FAR] if scratch[1, track.COUNT] > values.N_FIRST else value
                    )
                    out[_FAR_SPREAD, i] = (
                        spread * max(scratch[1, values.FAR_SPREAD] / scratch[1, values.SPREAD], 1.0)
                        if scratch[1, values.SPREAD] > 0
                        else spread
                    )
