"""Making room in the predictive model's tables, and its part of a saved file."""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import LANES
from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_SERIES, MAX_SERIES_SLOTS
from tensorly_stream.continuous.scoring import moments, shares
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.constants import NEGLIGIBLE
from tensorly_stream.continuous.scoring.kernel import Predictor
from tensorly_stream.continuous.scoring.tables import ALL, FORGOTTEN, Series, Slots, rehash

_LEAST_CAPACITY = 256
_LASTING = slice(t.SERIAL, t.POOL)
_SLOT_MASK = np.uint64(2**t.SLOT_BITS - 1)
# Steps and laps in a file stop here, which leaves room to subtract them.
_MAX_STEP = 2**62 - 1

Arrays = dict[str, np.ndarray]


class _Kept(NamedTuple):
    """Positions of the series and of the slots' entries to keep."""

    series: np.ndarray
    slots: np.ndarray


def start_tables(predictor: Predictor, n_modes: int) -> None:
    """Give a new predictor its tables, with the stream's total in them."""
    series, slots = Series(n_modes, bool(predictor.has_values), _LEAST_CAPACITY), _new_slots(predictor, 0)
    series.ids[0, :n_modes], series.size, series.limit = ALL, 1, _LEAST_CAPACITY
    rehash(series, slots, 1, 0)
    predictor.series, predictor.slots = series, slots


def forget(series: Series, mode: int, indices: np.ndarray) -> None:
    """Put the series of some labels out of reach. They go when room is next made."""
    column = series.ids[: series.size, mode]
    column[np.isin(column, indices)] = FORGOTTEN


def make_room(predictor: Predictor) -> None:
    """Replace each table that is full by one without what has faded, and at the limit without the weakest."""
    series, slots = predictor.series, predictor.slots
    if series.size + series.n_modes + 1 > series.limit:
        chosen = _strongest_series(predictor)
        series = _copy_series(predictor, chosen, _capacity(len(chosen), MAX_SERIES))
        rehash(series, slots, series.size, 0)
    else:
        chosen = _strongest_slots(predictor)
        slots = _new_slots(predictor, len(chosen))
        for name in "keys", "entries", "means":
            np.take(getattr(predictor.slots, name), chosen, 0, getattr(slots, name)[: len(chosen)], "clip")
        rehash(series, slots, 0, len(chosen))
    with uninterrupted():
        predictor.series, predictor.slots = series, slots


def export(predictor: Predictor) -> tuple[dict[str, Any], Arrays]:
    """Return all that has been learnt. What is out of reach is left out, but not the room that it takes."""
    series, slots, n_modes = predictor.series, predictor.slots, predictor.series.n_modes
    is_recent = _is_recent(predictor)
    kept = _with_labels(series, _is_reachable(series) | is_recent)
    entries = np.flatnonzero(_has_series(slots, series.rows[kept, t.SERIAL]))
    ids, opened = _renumbered(series, kept)
    has_loadings = _has_loadings(predictor, ids)
    meta = {name: getattr(owner, field) for name, owner, field in _numbers(predictor)}
    meta |= {"series.room": series.limit - series.size, "slots.room": slots.limit - slots.size}
    arrays = dict(_arrays(predictor))
    arrays |= {"series.ids": ids[:, :n_modes], "series.labels": ids[:, n_modes:], "series.opened": opened}
    arrays |= {"series.rows": series.rows[kept, _LASTING], "series.tracks": series.tracks[kept]}
    arrays |= {"series.loadings": series.loadings[kept[has_loadings]]}
    arrays |= {
        "series.recent": np.flatnonzero(is_recent[kept]),
        "series.steps": series.rows[: series.size][is_recent],
    }
    arrays |= {f"slots.{name}": getattr(slots, name)[entries] for name in ("keys", "entries", "means")}
    return meta, arrays


def restore(predictor: Predictor, meta: dict[str, Any], arrays: Arrays, sizes: list[int]) -> None:
    """Fill a new predictor with what `export` gave. Whatever a kernel uses as a position or a count is checked."""
    for name, owner, field in _numbers(predictor):
        if isinstance(getattr(owner, field), int):
            setattr(owner, field, check_int(meta[name], name, -_MAX_STEP, 2**63 - 1))
        else:
            setattr(owner, field, check_real(meta[name], name, -1.0, np.finfo(float).max))
    check_int(predictor.step, "step", -_MAX_STEP, _MAX_STEP)
    check_int(predictor.at, "at", 0, 1)
    check_int(predictor.n_moments, "n_moments", 0, 2**52)
    check_int(predictor.n_serials, "n_serials", 0, 2**49)
    for name, array in _arrays(predictor):
        array[...] = take_array(arrays, name, np.float64, array.shape)
    n_modes, has_values = len(sizes), bool(predictor.has_values)
    ids = take_array(arrays, "series.ids", np.uint32, (None, n_modes))
    size = check_int(len(ids), "the number of series", 1, MAX_SERIES)
    if (ids[0] != ALL).any() or ((ids >= sizes) & (ids < FORGOTTEN)).any():
        raise ValueError("a series has no label")
    limit = size + check_int(meta["series.room"], "series.room", 0, MAX_SERIES - size)
    series = Series(n_modes, has_values, _power_of_two(limit))
    series.size, series.limit, series.ids[:size, :n_modes] = size, limit, ids
    series.ids[:size, n_modes:] = take_array(arrays, "series.labels", np.uint32, ids.shape, 0, size)
    recent = take_array(arrays, "series.recent", np.int64, (None,), 0, size)
    series.rows[recent] = steps = take_array(arrays, "series.steps", np.float64, (len(recent), t.WIDTH))
    series.rows[:size, _LASTING] = take_array(arrays, "series.rows", np.float64, (size, t.POOL - t.SERIAL))
    series.tracks[:size] = take_array(arrays, "series.tracks", np.float64, (size, series.tracks.shape[1]))
    labels = np.flatnonzero(_has_loadings(predictor, ids))
    series.loadings[labels] = take_array(arrays, "series.loadings", np.float64, (len(labels), LANES), 0)
    opened = take_array(arrays, "series.opened", np.uint32, (None,), 0, size)
    # Each series can be opened once in a step, so `opened` never outgrows the table.
    is_open = series.rows[:size, t.OPENED] == predictor.n_moments
    if len(opened) and not np.array_equal(np.sort(opened), np.flatnonzero(is_open)):
        raise ValueError("the open series do not match their list")
    if not ((steps[:, t.POOL] >= 0) & (steps[:, t.POOL] < len(predictor.shares.pools))).all():
        raise ValueError("a series is in no pool")
    series.opened[: len(opened)], series.n_opened = opened, len(opened)

    keys = take_array(arrays, "slots.keys", np.uint64, (None,), 0, 2**62)
    if ((keys & _SLOT_MASK) >= predictor.calendar.first_slots[-1]).any():
        raise ValueError("an entry is in no slot")
    limit = len(keys) + check_int(meta["slots.room"], "slots.room", 0, MAX_SERIES_SLOTS - len(keys))
    slots = Slots(has_values, _power_of_two(limit))
    slots.keys[: len(keys)], slots.limit = keys, limit
    for name in "entries", "means":
        array = getattr(slots, name)[: len(keys)]
        array[...] = take_array(arrays, f"slots.{name}", array.dtype, array.shape)
    rehash(series, slots, size, len(keys))
    predictor.series, predictor.slots = series, slots


def _numbers(predictor: Predictor) -> list[tuple[str, Any, str]]:
    fields = {
        "": (
            predictor,
            "at n_moments n_serials step start_lap start_phase n_positions correlation n_correlations",
        ),
        "shares.": (predictor.shares, "tick n_ticks mass recent squares"),
        "volume.": (predictor.volume, "missed silence run"),
    }
    return [
        (path + field, owner, field) for path, (owner, names) in fields.items() for field in names.split()
    ]


def _arrays(predictor: Predictor) -> list[tuple[str, np.ndarray]]:
    fields = {
        "": (predictor, "positions all_values"),
        "shares.": (predictor.shares, "pools stream_slots learnt_tails tails limits"),
        "patterns.": (predictor.shares.patterns, "sums bins"),
        "volume.": (predictor.volume, "track means"),
    }
    found = [
        (path + name, getattr(owner, name))
        for path, (owner, names) in fields.items()
        for name in names.split()
    ]
    return [*found, ("moments", predictor.moments[:2])]


def _power_of_two(n: int) -> int:
    return max(1 << (n - 1).bit_length(), _LEAST_CAPACITY)


def _capacity(n_kept: int, most: int) -> int:
    return min(_power_of_two(2 * n_kept), most)


def _new_slots(predictor: Predictor, n_kept: int) -> Slots:
    slots = Slots(bool(predictor.has_values), _capacity(n_kept, MAX_SERIES_SLOTS))
    slots.limit = len(slots.keys)
    return slots


def _has_loadings(predictor: Predictor, ids: np.ndarray) -> np.ndarray:
    n_modes = predictor.series.n_modes
    return ((ids[:, :n_modes] != ALL).sum(axis=1) == 1) & (len(predictor.places) > 0)


def _is_reachable(series: Series) -> np.ndarray:
    return np.logical_and.reduce(
        [column != FORGOTTEN for column in series.ids[: series.size, : series.n_modes].T]
    )


def _is_recent(predictor: Predictor) -> np.ndarray:
    """Tell which series have had rows in one of the last two moments. The stream's total always counts."""
    series = predictor.series
    is_recent = series.rows[: series.size, t.OPENED] >= max(predictor.n_moments - 1, 1)
    is_recent[0] = True
    return is_recent


def _with_labels(series: Series, is_kept: np.ndarray) -> np.ndarray:
    """Return the positions of some series, and of their labels' totals."""
    is_kept[series.ids[: series.size, series.n_modes :][is_kept]] = True
    return np.flatnonzero(is_kept)


def _strongest(strengths: np.ndarray, most: int) -> np.ndarray:
    """Tell which are not negligible and among the `most` strongest. Of equals, the later are kept."""
    is_kept = strengths >= NEGLIGIBLE
    if np.count_nonzero(is_kept) > most:
        least = np.partition(strengths, -most)[-most]
        is_kept = strengths > least
        is_kept[np.flatnonzero(strengths == least)[np.count_nonzero(is_kept) - most :]] = True
    return is_kept


def _strongest_series(predictor: Predictor) -> np.ndarray:
    series, state = predictor.series, predictor.shares
    rows, is_recent = series.rows[: series.size], _is_recent(predictor)
    strengths = rows[:, t.MASS] * np.exp(np.minimum(rows[:, t.TICK] - state.tick, 0) / state.memory)
    strengths[is_recent] += rows[is_recent, t.COUNT] + NEGLIGIBLE
    strengths[~_is_reachable(series)], strengths[0] = 0.0, np.inf
    most = MAX_SERIES * 3 // 4
    while len(kept := _with_labels(series, _strongest(strengths, most))) > MAX_SERIES * 7 // 8:
        most //= 2
    return kept


def _has_series(slots: Slots, serials: np.ndarray) -> np.ndarray:
    return np.isin(
        (slots.keys[: slots.size] >> np.uint64(t.SLOT_BITS)).view(np.int64), serials.astype(np.int64)
    )


def _strongest_slots(predictor: Predictor) -> np.ndarray:
    series, slots, state = predictor.series, predictor.slots, predictor.shares
    entries, slot = slots.entries[: slots.size], (slots.keys[: slots.size] & _SLOT_MASK).view(np.int64)
    fades = np.repeat(state.slot_fades, np.diff(predictor.calendar.first_slots))
    missed = np.maximum(state.stream_slots[:, shares.VISIT][slot] - entries[:, t.VISIT], 0)
    strengths = entries[:, t.SLOT_MASS] * np.exp(missed * fades[slot])
    is_open = np.zeros(len(fades), bool)
    is_open[
        predictor.moments[predictor.at, moments.SLOTS :][: len(state.places)]
        .astype(int)
        .clip(0, len(fades) - 1)
    ] = True
    strengths[is_open[slot] & (entries[:, t.VISIT] == 0)] = 1.0
    strengths *= _has_series(slots, series.rows[: series.size, t.SERIAL][_is_reachable(series)])
    return np.flatnonzero(_strongest(strengths, MAX_SERIES_SLOTS * 3 // 4))


def _renumbered(series: Series, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `ids` and `opened` for a table of only some series."""
    positions = np.full(series.size, ALL, np.uint32)
    positions[kept] = np.arange(len(kept))
    ids, opened = series.ids.take(kept, 0), positions[series.opened[: series.n_opened]]
    ids[:, series.n_modes :] = positions[ids[:, series.n_modes :]]
    return ids, opened[opened != ALL]


def _copy_series(predictor: Predictor, kept: np.ndarray, capacity: int) -> Series:
    old = predictor.series
    new, (ids, opened) = Series(old.n_modes, bool(predictor.has_values), capacity), _renumbered(old, kept)
    new.size, new.limit, new.n_opened = len(kept), capacity, len(opened)
    new.ids[: len(kept)], new.opened[: len(opened)] = ids, opened
    for name in "rows", "tracks":
        np.take(getattr(old, name), kept, 0, getattr(new, name)[: len(kept)], "clip")
    labels = np.flatnonzero(_has_loadings(predictor, ids))
    new.loadings[labels] = old.loadings[kept[labels]]
    return new
