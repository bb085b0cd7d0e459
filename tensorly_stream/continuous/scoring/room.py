"""Making room in the predictive model's tables: a new one is built, and then takes the place of the old."""

import numpy as np

from tensorly_stream._compiled.lanes import LANES
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_SERIES, MAX_SERIES_SLOTS
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring import values
from tensorly_stream.continuous.scoring.constants import NEGLIGIBLE
from tensorly_stream.continuous.scoring.kernel import Predictor
from tensorly_stream.continuous.scoring.shares import N_TURNS
from tensorly_stream.continuous.scoring.tables import ALL, FORGOTTEN, Series, Slots, Visits

_LEAST_CAPACITY = 256
SLOT_MASK = 2**t.SLOT_BITS - 1


def start_tables(predictor: Predictor) -> None:
    """Give a new predictor its tables, with the stream's total in them."""
    series = new_series(predictor, 1, _LEAST_CAPACITY)
    series.ids[0, : series.n_modes] = ALL
    t.index_series(series)
    predictor.series, predictor.visits = series, Visits(_LEAST_CAPACITY)
    predictor.slots = new_slots(predictor, _LEAST_CAPACITY)


def forget(series: Series, mode: int, indices: np.ndarray) -> None:
    """Put the series of some labels out of reach. They go when room is next made."""
    column = series.ids[: series.size, mode]
    column[np.isin(column, indices)] = FORGOTTEN


def make_room(predictor: Predictor) -> None:
    """Replace a table that is full by one without what has faded, and at the limit without the weakest."""
    series, visits, slots = predictor.series, predictor.visits, predictor.slots
    if series.size + series.n_modes + 1 > series.limit:
        kept = _strongest_series(predictor)
        series, old = new_series(predictor, len(kept), _limit(len(kept), MAX_SERIES)), series
        series.ids[: len(kept)], owners, rows = renumbered(old, visits, kept)
        for name in ["rows", "tracks"] + ["delays"] * predictor.has_delays:
            getattr(old, name).take(kept, 0, getattr(series, name)[: len(kept)], "clip")
        labels = with_loadings(predictor, series.ids[: len(kept)])
        series.loadings[labels] = old.loadings[kept[labels]]
        t.index_series(series)
        visits = new_visits(series, owners, rows)
    elif visits.sizes[predictor.at] + series.n_modes + 1 >= visits.capacity:
        visits = new_visits(series, *halves(visits))
    else:
        contents = slot_contents(slots, _strongest_slots(predictor))
        slots = new_slots(predictor, _limit(len(contents[0]), MAX_SERIES_SLOTS))
        t.copy_slots(slots, *contents)
    with uninterrupted():
        predictor.series, predictor.visits, predictor.slots = series, visits, slots


def new_series(predictor: Predictor, size: int, limit: int) -> Series:
    widths = values.WIDTH * predictor.has_values, LANES * (len(predictor.calendar.cycles) > 0)
    series = Series(len(predictor.indices), *widths, _power_of_two(limit))
    series.size, series.limit = size, limit
    return series


def new_slots(predictor: Predictor, limit: int) -> Slots:
    slots = Slots(bool(predictor.has_values), 2 * _power_of_two(limit))
    slots.limit = limit
    return slots


def new_visits(series: Series, owners: list[np.ndarray], rows: list[np.ndarray]) -> Visits:
    """Return a table with these visits in its two halves, and tell their series where they are."""
    visits = Visits(_power_of_two(3 * max(map(len, owners)) // 2 + series.n_modes + 2))
    for half in range(2):
        visits.sizes[half] = size = len(owners[half])
        visits.owners[half, :size], visits.rows[half * visits.capacity :][:size] = owners[half], rows[half]
        series.ids[owners[half], 2 * series.n_modes + half] = np.arange(size)
    return visits


def halves(visits: Visits) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the owners and the rows of the visits in each half."""
    sizes = list(enumerate(visits.sizes.tolist()))
    return [visits.owners[half, :n] for half, n in sizes], [
        visits.rows[half * visits.capacity :][:n] for half, n in sizes
    ]


def renumbered(
    series: Series, visits: Visits, kept: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Return `ids`, and the visits as `halves` does, for a table of only some series."""
    positions = np.full(series.size, ALL, np.uint32)
    positions[kept] = np.arange(len(kept))
    ids, labels = series.ids.take(kept, 0), slice(series.n_modes, 2 * series.n_modes)
    ids[:, labels] = positions[ids[:, labels]]
    owners, rows = halves(visits)
    places = [np.flatnonzero(positions[each] != ALL) for each in owners]
    return (
        ids,
        [positions[owners[half][places[half]]] for half in range(2)],
        [*map(np.take, rows, places, (0, 0))],
    )


def slot_contents(slots: Slots, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the keys, entries and means in some places, as `copy_slots` takes them."""
    entries = np.ascontiguousarray(slots.entries.take(places, 0)[:, t.TURN :])
    return slots.keys()[places], entries, slots.means.take(places, 0)


def with_loadings(predictor: Predictor, ids: np.ndarray) -> np.ndarray:
    """Return the rows of `ids` whose series are in the low-rank part."""
    n_labels = sum(column != ALL for column in ids[:, : len(predictor.indices)].T)
    return np.flatnonzero((n_labels == 1) & (len(predictor.calendar.cycles) > 0))


def is_reachable(series: Series) -> np.ndarray:
    return np.logical_and.reduce(
        [column != FORGOTTEN for column in series.ids[: series.size, : series.n_modes].T]
    )


def with_labels(series: Series, is_kept: np.ndarray) -> np.ndarray:
    """Return the positions of some series, and of their labels' totals."""
    for column in series.ids[: series.size, series.n_modes : 2 * series.n_modes].T:
        is_kept[column[is_kept]] = True
    return np.flatnonzero(is_kept)


def slots_of(slots: Slots, serials: np.ndarray) -> np.ndarray:
    """Return the places of the entries of some series."""
    places = np.flatnonzero(slots.keys() != 0)
    owners = slots.keys()[places] >> t.SLOT_BITS & ~t.LATE_SERIAL
    return places[np.isin(owners, serials.astype(np.int64))]


def _power_of_two(n: int) -> int:
    return max(1 << max(n - 1, 0).bit_length(), _LEAST_CAPACITY)


def _limit(n_kept: int, most: int) -> int:
    return min(_power_of_two(n_kept * 3 // 2), most)


def _strongest(strengths: np.ndarray, ages: np.ndarray, most: int) -> np.ndarray:
    """Tell which are not negligible and among the `most` strongest. Of equals, those with higher `ages` are kept."""
    is_kept = strengths >= NEGLIGIBLE
    if np.count_nonzero(is_kept) > most:
        least = np.partition(strengths, -most)[-most]
        is_kept, ties = strengths > least, np.flatnonzero(strengths == least)
        is_kept[ties[np.argsort(ages[ties])][np.count_nonzero(is_kept) - most :]] = True
    return is_kept


def _strongest_series(predictor: Predictor) -> np.ndarray:
    series, shares = predictor.series, predictor.shares
    rows = series.rows[: series.size]
    strengths = rows[:, t.MASS] * np.exp(np.minimum(rows[:, t.TICK] - shares.tick, 0) / shares.memory)
    for owners, visits in zip(*halves(predictor.visits), strict=True):
        strengths[owners] += visits[:, t.COUNT] + NEGLIGIBLE
    strengths[~is_reachable(series)], strengths[0] = 0.0, np.inf
    most = MAX_SERIES * 5 // 8
    while (
        len(kept := with_labels(series, _strongest(strengths, rows[:, t.SERIAL], most))) > MAX_SERIES * 3 // 4
    ):
        most //= 2
    return kept


def _strongest_slots(predictor: Predictor) -> np.ndarray:
    series, slots, shares = predictor.series, predictor.slots, predictor.shares
    places = slots_of(slots, series.rows[: series.size, t.SERIAL][is_reachable(series)])
    keys, entries = slots.keys()[places], slots.entries.take(places, 0)
    fades = np.repeat(shares.slot_fades, np.diff(predictor.calendar.first_slots))[keys & SLOT_MASK]
    missed = np.maximum(shares.stream_slots[:, N_TURNS][keys & SLOT_MASK] - entries[:, t.TURN], 0)
    # An entry of the open step has had no turn yet, and one of the last turn is a precedent.
    strengths = entries[:, t.SLOT_MASS] * np.exp(missed * fades) + ((missed == 0) | (entries[:, t.TURN] == 0))
    return places[_strongest(strengths, keys, MAX_SERIES_SLOTS * 5 // 8)]
