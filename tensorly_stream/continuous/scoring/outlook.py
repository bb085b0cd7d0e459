"""Reads the predictive model: what it expects of series in periods that end a whole number after the clock.

Such a period is the late part of one step and the early part of the next. Nothing here changes the model.
"""

import math
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined, signed
from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream.continuous.scoring import delays, track, values
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import POSITION_BINS, ROUNDING
from tensorly_stream.continuous.scoring.joining import level_of
from tensorly_stream.continuous.scoring.kernel import READING, Predictor
from tensorly_stream.continuous.scoring.pools import TRUST, scatter


class Place(NamedTuple):
    """A time, as its step and its position there from 0 to 1."""

    step: int
    cut: float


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
    #: Whether it has been away from `far` for so long that this is its new level.
    is_settled: np.ndarray
    #: The highest score of a row in the latest period, and its reason.
    peak: np.ndarray
    reason: np.ndarray
    #: A row's value: on the whole, in the period's first step and in its second; its spread, its tail, and the
    #: `values.FINENESS` of its cell.
    value: np.ndarray
    first_value: np.ndarray
    second_value: np.ndarray
    spread: np.ndarray
    tail: np.ndarray
    fineness: np.ndarray
    #: The value without the recent levels, and the spread about that.
    far_value: np.ndarray
    far_spread: np.ndarray
    #: The rows of earlier periods that will arrive in it, and the share of all its rows that come late.
    n_late: np.ndarray
    late_share: np.ndarray

    def without_recent(self) -> "Outlook":
        values = dict.fromkeys(("value", "first_value", "second_value"), self.far_value)
        return self._replace(
            n_rows=self.far, usual=self.far, excess=self.far_excess, spread=self.far_spread, **values
        )


_N_ROWS, _FAR, _USUAL, _EXCESS, _FAR_EXCESS, _LEVEL, _IS_SETTLED, _PEAK, _REASON = range(9)
_VALUE, _FIRST_VALUE, _, _SPREAD, _TAIL, _FINENESS, _FAR_VALUE, _FAR_SPREAD = range(9, 17)
_N_LATE, _LATE_SHARE = range(17, 19)
# Rows of the scratch, and how many series ahead their slots are fetched.
_ROW, _VISIT, _TRACK, _SPARE = range(4)
_AHEAD = 8


def look(predictor: Predictor, clock: Place, positions: np.ndarray, periods: np.ndarray | int) -> Outlook:
    """Return the outlook of series, or of none at position -1. Period 0 is the latest, and 1 the next.

    It is quickest if equal periods stand together.
    """
    periods = np.ascontiguousarray(np.broadcast_to(np.asarray(periods, np.int64), len(positions)))
    out = _arrivals(predictor, clock, positions, periods)
    if predictor.has_delays:
        _allow_for_delays(predictor, clock, positions, periods, out)
    if not predictor.has_values:
        out[:, _VALUE:_SPREAD] = out[:, _FAR_VALUE] = 1.0
    return Outlook(*out.T)


def _arrivals(predictor: Predictor, clock: Place, positions: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the columns of an outlook in which rows count when they arrive."""
    out = np.zeros((len(positions), len(Outlook._fields)))
    scratch = aligned_zeros((_SPARE + 1, max(t.VISIT_WIDTH, values.WIDTH)))
    _look(predictor, *clock, positions.astype(np.int64, copy=False), periods, scratch, out)
    return out


def _allow_for_delays(
    predictor: Predictor, clock: Place, positions: np.ndarray, periods: np.ndarray, out: np.ndarray
) -> None:
    """Move the rows that will arrive late to their own periods. The latest waits for them only a step."""
    late = np.flatnonzero(out[:, _N_LATE] > 0)
    out[late, :_USUAL] *= (1.0 - out[late, _N_LATE] / out[late, _N_ROWS]).clip(0.0)[:, None]
    late = np.flatnonzero(out[:, _LATE_SHARE] > 0)
    for n_steps, weights in delays.spread(predictor.series.delays[positions[late]]) if len(late) else ():
        is_due = (weights > 0) & ((periods[late] > 0) | (n_steps == 1))
        some = late[is_due]
        then = _arrivals(predictor, clock, positions[some], periods[some] + n_steps)
        out[some, :_USUAL] += (weights[is_due] * then[:, _N_LATE])[:, None]


def find(predictor: Predictor, indices: np.ndarray) -> np.ndarray:
    """Return the positions of series, with -1 for those that are not remembered."""
    positions = np.empty(len(indices), np.int64)
    t.find_series(predictor.series, np.ascontiguousarray(indices, np.uint32), positions)
    return positions


def place(predictor: Predictor, time: tuple[int, int]) -> Place:
    _locate(predictor.calendar, *time)
    return Place(predictor.calendar.step, predictor.calendar.position)


@entry
def _locate(calendar: Calendar, lap: int, phase: int) -> None:
    calendar.locate(lap, phase)


@inlined
def _early_share(
    predictor: Predictor, level: float, visit: np.ndarray, cut: np.float32, early: float
) -> float:
    """Return the share of a series' rows that come by position `cut` of a step, where the stream's is `early`.

    A series' own slots know better, which keeps a timetable exact wherever the clock stands.
    """
    places, pool = predictor.shares.places, predictor.shares.pools[signed(visit[t.POOL])]
    if visit[t.SOURCES] < 0 or visit[t.USUAL_SHARE] <= 0:
        return early
    part = early * level
    for source in range(t.N_SOURCES):
        share, own = visit[t.SOURCES + source], early
        if source and share > 0:
            entry = predictor.slots.entries[places[min(source, len(places)) - 1]]
            one = 1.0 / max(entry[t.TURN_RAW], 2.0)
            own = (
                0.0
                if cut < entry[t.TURN_FIRST]
                else 1.0
                if cut >= entry[t.TURN_LAST]
                else min(max(early, one), 1 - one)
            )
        if share >= 0:
            part += pool[TRUST + source] * (own * share - part)
    return min(part * visit[t.ROOM] / visit[t.USUAL_SHARE], 1.0)


@inlined
def _late_in_slot(predictor: Predictor, row: np.ndarray, moment: np.ndarray, otherwise: float) -> float:
    """Return the share of the rows that a series gets at this time of the shortest cycle that are late."""
    slots, fades = predictor.slots, predictor.shares.slot_fades
    place = slots.find(row[t.SERIAL], moment[m.SLOTS], 0) if len(fades) else -1
    if place < 0 or slots.entries[place, t.SLOT_MASS] <= 0:
        return otherwise
    late = slots.find(row[t.SERIAL] + t.LATE_SERIAL, moment[m.SLOTS], 0)
    if late < 0:
        return 0.0
    fade = math.exp(max(slots.entries[place, t.TURN] - slots.entries[late, t.TURN], 0.0) * fades[0])
    return min(fade * slots.entries[late, t.SLOT_MASS] / slots.entries[place, t.SLOT_MASS], 1.0)


@inlined
def _look_at_value(
    predictor: Predictor, position: int, scratch: np.ndarray, at: int, out: np.ndarray
) -> float:
    """Return a cell's value at a moment, and write what else is known of it."""
    own, every = scratch[_TRACK], predictor.amounts.every
    for column in range(values.WIDTH):
        own[column] = predictor.series.tracks[position, column]
    ahead = predictor.amounts.expect(predictor.slots, scratch[_ROW], own, predictor.moments[at], 0)
    inflation = 1.0 + max(own[values.INFLATION], 0.0)
    near, far = inflation * values.spread(own, ahead), inflation * values.spread(own, math.inf)
    if own[track.COUNT] <= values.N_FIRST:
        near = far = max(far, every[values.SPREAD])
    out[_SPREAD], out[_FAR_SPREAD], out[_FAR_VALUE] = near, far, own[track.FAR]
    out[_TAIL] = values.tail(own if own[track.COUNT] > values.N_FIRST else every, every)
    out[_FINENESS] = own[values.FINENESS]
    return own[track.NEAR]


@inlined
def _kind(series: t.Series, position: int) -> int:
    kind, n_labels = series.n_modes + 1, 0
    for mode in range(series.n_modes):
        if series.ids[position, mode] != t.ALL:
            kind, n_labels = mode + 1, n_labels + 1
    return 0 if n_labels == series.n_modes else kind


@inlined
def _moment_of(predictor: Predictor, step: int) -> int:
    """Return the row of `moments` for a step: as it was made when the step began, or else as it looks now."""
    for at in range(READING):
        if predictor.moments[at, m.NUMBER] and predictor.moments[at, m.STEP] == step:
            return at
    predictor.prepare(step, READING)
    return READING


@entry
def _look(
    predictor: Predictor,
    step: int,
    cut: float,
    positions: np.ndarray,
    periods: np.ndarray,
    scratch: np.ndarray,
    outs: np.ndarray,
) -> None:
    series, shares, moments = predictor.series, predictor.shares, predictor.moments
    row, visit, spare = scratch[_ROW], scratch[_VISIT], scratch[_SPARE]
    early = 0.0
    for place in range(POSITION_BINS):
        count, total = predictor.positions[place, 0], predictor.positions[place, 1]
        # Of the bin that the cut falls in, enough rows are spread evenly after it to give the bin its mean.
        rest = (place + 1) / POSITION_BINS - cut
        late = max(2.0 * (total - (cut + ROUNDING) * count) / rest, 0.0) if rest > 0 else 0.0
        if count and place <= (cut + ROUNDING) * POSITION_BINS:
            early += max(count - late, 0.0) / predictor.n_positions
    early = min(early, 1.0)
    for half in range(2):
        at, prepared = READING, -1
        for i in range(len(positions)):
            position, period, out = positions[i], periods[i], outs[i]
            if position < 0:
                continue
            if period != prepared:
                at, prepared = _moment_of(predictor, step + period - 1 + half), period
            moment, later = moments[at], max(positions[min(i + _AHEAD, len(positions) - 1)], 0)
            for cycle in range(len(shares.places)):
                predictor.slots.fetch(series.rows[later, t.SERIAL], moment[m.SLOTS + cycle])
            for column in range(t.WIDTH):
                row[column] = series.rows[position, column]
            waited, kind = moment[m.TICK] - row[t.TICK], _kind(series, position)
            shares.expect(series, predictor.slots, position, kind, row, visit, moments, at, 0)
            level = row[t.MASS] * moment[m.PER_MASS]
            part = _early_share(predictor, level_of(row, moment), visit, np.float32(cut), early)
            part = part if half else 1.0 - part
            found = predictor.visits.find(series, position, at) if period == 0 and at != READING else -1
            then = predictor.visits.rows[found] if found >= 0 else visit
            if found >= 0 and then[t.PEAK] > out[_PEAK] and (half or then[t.PEAK_POSITION] > cut):
                out[_PEAK], out[_REASON] = then[t.PEAK], then[t.PEAK_REASON]
            count = part * then[t.EXPECTED]
            out[_N_ROWS] += count
            if predictor.has_delays and series.delays[position, delays.N_LATE] > 0:
                late = delays.late_share(series.delays[position], row[t.MASS], moment[m.TICK], shares.memory)
                out[_LATE_SHARE] = max(out[_LATE_SHARE], late)
                if late:
                    out[_N_LATE] += count * _late_in_slot(predictor, row, moment, late)
            out[_FAR] += part * then[t.USUAL_SHARE] * moment[m.FAR]
            out[_USUAL] += part * then[t.USUAL]
            # Of two steps, the one with more of the rows speaks for the period.
            weight = 1.0 if not half else count / out[_N_ROWS] if out[_N_ROWS] else early
            if weight > 0.5:
                pool = shares.pools[signed(visit[t.POOL])]
                near = scatter(row, pool, t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
                out[_FAR_EXCESS] = far = scatter(row, pool, t.FAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
                out[_EXCESS] = near + max(far - near, 0.0) * track.uncertainty(moment[m.AHEAD])
                row[t.AWAY] += waited
                out[_LEVEL], out[_IS_SETTLED] = level, shares.is_settled(row)
            if predictor.has_values and not kind:
                value = _look_at_value(predictor, position, scratch, at, out if weight > 0.5 else spare)
                out[_FIRST_VALUE + half] = value = then[t.EXPECTED_VALUE] if found >= 0 else value
                out[_VALUE] += weight * (value - out[_VALUE])
