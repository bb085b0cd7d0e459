"""The predictive model's part of a saved file."""

from typing import Any

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.limits import MAX_SERIES, MAX_SERIES_SLOTS
from tensorly_stream.continuous.scoring import moments, room
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.kernel import Predictor
from tensorly_stream.continuous.scoring.tables import ALL, FORGOTTEN

Arrays = dict[str, np.ndarray]

# The integers, each with its least and greatest value. Steps leave room to subtract them.
_INTEGERS = {
    "at": (0, 1),
    "is_open": (0, 1),
    "has_delays": (0, 1),
    "n_moments": (0, 2**52),
    "n_serials": (0, 2**49),
    "step": (1 - 2**62, 2**62 - 1),
    "start_lap": (1 - 2**62, 2**62 - 1),
    "start_phase": (0, 2**63 - 1),
}


def export(predictor: Predictor) -> tuple[dict[str, Any], Arrays]:
    """Return all that has been learnt. What is out of reach is left out, but not the room that it takes."""
    series, slots, n_modes = predictor.series, predictor.slots, predictor.series.n_modes
    is_kept = room.is_reachable(series)
    is_kept[np.concatenate(room.halves(predictor.visits)[0])] = True
    kept = room.with_labels(series, is_kept)
    ids, owners, visits = room.renumbered(series, predictor.visits, kept)
    meta = {name: getattr(predictor, name) for name in _INTEGERS}
    meta |= {name: getattr(owner, field) for name, owner, field in _floats(predictor)}
    meta |= {"series.room": series.limit - series.size, "slots.room": slots.limit - slots.size}
    arrays = dict(_arrays(predictor))
    arrays |= {"series.indices": ids[:, :n_modes], "series.labels": ids[:, n_modes : 2 * n_modes]}
    arrays |= {"series.rows": series.rows[kept], "series.tracks": series.tracks[kept]}
    if predictor.has_delays:
        arrays["series.delays"] = series.delays[kept]
    arrays["series.loadings"] = series.loadings[kept[room.with_loadings(predictor, ids)]]
    for half in range(2):
        arrays[f"visits.owners.{half}"], arrays[f"visits.rows.{half}"] = owners[half], visits[half]
    places = room.slots_of(slots, series.rows[kept, t.SERIAL])
    contents = room.slot_contents(slots, places[np.argsort(slots.keys()[places])])
    return meta, arrays | dict(zip(("slots.keys", "slots.entries", "slots.means"), contents, strict=True))


def restore(predictor: Predictor, meta: dict[str, Any], arrays: Arrays, sizes: list[int]) -> None:
    """Fill a new predictor with what `export` gave. Whatever a kernel uses as a position or a count is checked."""
    for name, bounds in _INTEGERS.items():
        setattr(predictor, name, check_int(meta[name], name, *bounds))
    for name, owner, field in _floats(predictor):
        setattr(owner, field, check_real(meta[name], name, -1.0, np.finfo(float).max))
    for name, array in _arrays(predictor):
        array[...] = take_array(arrays, name, np.float64, array.shape)
    slots_now = predictor.moments[:2, moments.SLOTS : moments.TURNS]
    if not ((slots_now >= 0) & (slots_now < max(predictor.calendar.first_slots[-1], 1))).all():
        raise ValueError("a moment is in no slot")

    ids = take_array(arrays, "series.indices", np.uint32, (None, len(sizes)))
    size = check_int(len(ids), "the number of series", 1, MAX_SERIES)
    if (ids[0] != ALL).any() or ((ids >= sizes) & (ids < FORGOTTEN)).any():
        raise ValueError("a series has no label")
    series = room.new_series(
        predictor, size, size + check_int(meta["series.room"], "room", 0, MAX_SERIES - size)
    )
    labels = take_array(arrays, "series.labels", np.uint32, ids.shape, 0, size)
    series.ids[:size, : 2 * len(sizes)] = np.hstack([ids, labels])
    for name in ["rows", "tracks"] + ["delays"] * predictor.has_delays:
        array = getattr(series, name)[:size]
        array[...] = take_array(arrays, f"series.{name}", np.float64, array.shape)
    if not (
        (series.rows[1:size, t.SERIAL] >= 1) & (series.rows[1:size, t.SERIAL] <= predictor.n_serials)
    ).all():
        raise ValueError("a series has no serial number")
    chosen = room.with_loadings(predictor, ids)
    series.loadings[chosen] = take_array(
        arrays, "series.loadings", np.float64, (len(chosen), series.loadings.shape[1]), 0
    )
    t.index_series(series)

    owners, visits = [], []
    for half in range(2):
        owners.append(take_array(arrays, f"visits.owners.{half}", np.uint32, (None,), 0, size))
        visits.append(
            take_array(arrays, f"visits.rows.{half}", np.float64, (len(owners[half]), t.VISIT_WIDTH))
        )
        if not (
            (visits[half][:, t.POOL] >= 0) & (visits[half][:, t.POOL] < len(predictor.shares.pools))
        ).all():
            raise ValueError("a visit is in no pool")

    keys = take_array(arrays, "slots.keys", np.int64, (None,), 2**t.SLOT_BITS, 2**62)
    if ((keys & room.SLOT_MASK) >= predictor.calendar.first_slots[-1]).any():
        raise ValueError("an entry is in no slot")
    limit = len(keys) + check_int(meta["slots.room"], "room", 0, MAX_SERIES_SLOTS - len(keys))
    slots = room.new_slots(predictor, limit)
    entries = take_array(arrays, "slots.entries", np.float32, (len(keys), t.SLOT_WIDTH - t.TURN), 0)
    t.copy_slots(
        slots, keys, entries, take_array(arrays, "slots.means", np.float64, (len(keys), slots.means.shape[1]))
    )
    predictor.series, predictor.visits, predictor.slots = (
        series,
        room.new_visits(series, owners, visits),
        slots,
    )


def _floats(predictor: Predictor) -> list[tuple[str, Any, str]]:
    fields = [
        ("", predictor, "n_positions"),
        ("shares.", predictor.shares, "tick n_ticks mass recent"),
        ("volume.", predictor.volume, "missed silence run"),
        ("amounts.", predictor.amounts, "correlation n_correlations"),
    ]
    return [(path + name, owner, name) for path, owner, names in fields for name in names.split()]


def _arrays(predictor: Predictor) -> list[tuple[str, np.ndarray]]:
    fields = [
        ("", predictor, "positions"),
        ("shares.", predictor.shares, "pools newcomers stream_slots learnt_tails tails limits"),
        ("patterns.", predictor.shares.patterns, "sums bins"),
        ("volume.", predictor.volume, "track means"),
        ("amounts.", predictor.amounts, "every"),
    ]
    found = [(path + name, getattr(owner, name)) for path, owner, names in fields for name in names.split()]
    return [*found, ("moments", predictor.moments[:2])]
