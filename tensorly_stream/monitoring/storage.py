"""The predictive model's part of a saved file. Each field of a record is an array of its own, under its name.

What is saved is listed by name: in `Scorer.owners`, `_scorer_tables` and `_scorer_numbers` for the scorer, and in
`copies` for a track. An array that a file lacks is zeros, so a new field or table needs no migration. A new number
does: give it a value in `restore` where the file has none.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorly_stream._compiled.state import State
from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.limits import MAX_CYCLES, MAX_REGULAR, MAX_SERIES
from tensorly_stream._inputs.times import Timeline
from tensorly_stream.monitoring.copies import numbers_of, tables_of
from tensorly_stream.monitoring.flags import REASONS, Flags
from tensorly_stream.monitoring.learner import Learner, Log, Workspace
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import ALL, CELL, FORGOTTEN, Series
from tensorly_stream.monitoring.track import Track

Arrays = dict[str, np.ndarray]

_PREFIX = "monitor."
_LARGEST = np.finfo(float).max


def export(monitor: Monitor) -> tuple[dict[str, Any], Arrays]:
    """Return all that later results depend on. The scorer's learner follows from the rest, unless it is stale."""
    monitor.settle()
    scorer = monitor.scorer
    series = scorer.series
    meta: dict[str, Any] = {
        "cycles": monitor.cycles,
        "has_values": bool(scorer.has_values),
        "series_limit": series.limit,
        "scorer": _read(_scorer_numbers(scorer)),
        "log": _read(_log_numbers(scorer.log)),
    }
    tables = _scorer_tables(scorer) | {
        "series.indices": series.indices[: series.size],
        "series.totals": series.totals[: series.size],
    }
    for name, learner in _learners(monitor).items():
        meta[name] = _read(_learner_numbers(learner))
        for quantity, track in learner.tracks().items():
            meta[name][quantity] = _read(numbers_of(track))
            tables |= {f"{name}.{quantity}.{part}": table for part, table in tables_of(track).items()}
    return meta, dict(_columns(tables))


def check_cycles(saved: list[Any]) -> list[float]:
    cycles = [check_real(length, "a cycle", 1.0, _LARGEST, above_low=True) for length in saved]
    require(
        len(cycles) <= MAX_CYCLES and cycles == sorted(set(cycles)), "the cycles are not those of a season"
    )
    return cycles


def restore(
    meta: dict[str, Any], arrays: Arrays, timeline: Timeline, sizes: list[int], n_periods: int, averages: bool
) -> Monitor:
    """Rebuild what `export` gave. Whatever a kernel uses as a position or a count is checked."""
    has_values = bool(meta["has_values"]) or averages
    monitor = Monitor(timeline, check_cycles(meta["cycles"]), len(sizes), n_periods, has_values, averages)
    indices = take_array(arrays, _PREFIX + "series.indices", np.uint32, (None, len(sizes)))
    shape = len(indices), monitor.scorer.series.totals.shape[1]
    totals = take_array(arrays, _PREFIX + "series.totals", np.uint32, shape, 0, len(indices))
    series = checked_series(indices, totals, sizes, meta["series_limit"])

    scorer = monitor.scorer
    scorer.allocate(series)
    _write(_scorer_numbers(scorer), meta["scorer"])
    scorer.log = Log(
        check_int(meta["log"]["size"], "the log's size", 0, arrays[_PREFIX + "log.step"].size) + 1
    )
    _write(_log_numbers(scorer.log), meta["log"])
    check_int(scorer.n_active, "n_active", 0, series.size)
    _fill(_scorer_tables(scorer), arrays)
    active = scorer.active[: scorer.n_active]
    tallies = scorer.log.tallies[: scorer.log.size]
    require(
        _is_within(active, 0, series.size) and _is_within(tallies["cell"], 0, series.size),
        "a series is unknown",
    )
    is_open = (scorer.visits["step"][: series.size] == scorer.step) & (
        scorer.visits["count"][: series.size] > 0
    )
    require(
        np.array_equal(np.sort(active), np.flatnonzero(is_open)), "the open step does not match its visits"
    )
    require(
        (tallies["count"] > 0).all() and (series.kinds[tallies["cell"]] == CELL).all(),
        "a tally is of no cell",
    )
    require((tallies["step"] < scorer.step).all(), "a tally is not of a closed step")
    _check_flags(scorer.flags, series)

    workspace = Workspace(series.limit)
    monitor.settled = _learner(monitor, workspace, "settled", meta, arrays)
    scorer.learner = (
        _learner(monitor, workspace, "latest", meta, arrays) if scorer.is_stale else monitor.relearnt()
    )
    scorer.learner.cursor = scorer.log.size
    return monitor


def checked_series(indices: np.ndarray, totals: np.ndarray, sizes: list[int], limit: Any) -> Series:
    require(len(indices) > 0 and (indices[0] == ALL).all(), "the stream's total is missing")
    require(not ((indices >= sizes) & (indices < FORGOTTEN)).any(), "a series has no label")
    series = Series.of(indices, totals, check_int(limit, "the limit of series", len(indices), MAX_SERIES))
    kinds = series.kinds[totals[series.cells()]]
    require(
        (kinds[:, :-1] == np.arange(1, totals.shape[1])).all() and not totals[:, -1].any(), "a total is wrong"
    )
    return series


def _learner(
    monitor: Monitor, workspace: Workspace, name: str, meta: dict[str, Any], arrays: Arrays
) -> Learner:
    scorer = monitor.scorer
    series = scorer.series
    learner = Learner(
        monitor.calendar, series, workspace, bool(scorer.has_values), bool(scorer.averages), scorer.n_periods
    )
    _write(_learner_numbers(learner), meta[name])
    for quantity, blank in learner.tracks().items():
        numbers = meta[name][quantity]
        n_saved = arrays[f"{_PREFIX}{name}.{quantity}.regulars.series"].size
        n_slots = check_int(numbers["n_slots"], "n_slots", 0, min(n_saved, MAX_REGULAR))
        track = Track(
            monitor.calendar,
            series,
            bool(blank.is_mean),
            True,
            min(n_slots + 1, MAX_REGULAR),
            blank.peers.longest_hold,
        )
        _write(numbers_of(track), numbers)
        check_int(track.n_free, "n_free", 0, n_slots)
        require(bool(n_slots) == bool(learner.is_started), "the stream has no slot")
        _fill({f"{name}.{quantity}.{part}": table for part, table in tables_of(track).items()}, arrays)
        _check_slots(track)
        _check_flags(track.flags, series)
        setattr(learner, quantity, track)
    return learner


def _check_slots(track: Track) -> None:
    regulars = track.regulars[: track.n_slots]
    slots = track.shares.table["slot"][: track.series.size]
    owners = np.flatnonzero(slots)
    require(_is_within(slots, 0, track.n_slots + 1), "a series has no such slot")
    require(np.array_equal(regulars["series"][slots[owners] - 1], owners), "a slot has another series")
    free = np.flatnonzero(regulars["series"] == -1)
    require(
        len(owners) + len(free) == track.n_slots and (slots[0] == 1 or not track.n_slots), "a slot is lost"
    )
    require(np.array_equal(np.sort(track.free_slots[: track.n_free]), free), "a free slot is in use")
    require(
        _is_within(track.peers.panel.peers["slot"], 0, max(min(track.n_slots, track.peers.capacity), 1)),
        "a peer is unknown",
    )
    require((track.peers.panel.members["n_samples"] >= 0).all(), "a cell has no such samples")
    require(_is_within(regulars["pool"], 0, len(track.seasons.pools)), "a series is in no pool")


def _check_flags(flags: Flags, series: Series) -> None:
    kept = flags.kept()
    require(
        _is_within(kept["series"], -1, series.size) and _is_within(kept["reason"], 0, len(REASONS)),
        "a flag is wrong",
    )


def _learners(monitor: Monitor) -> dict[str, Learner]:
    return {"settled": monitor.settled} | (
        {"latest": monitor.scorer.learner} if monitor.scorer.is_stale else {}
    )


def _scorer_tables(scorer: Scorer) -> Arrays:
    return {name: table[: scorer.series.size] for name, table in scorer.by_series().items()} | {
        "active": scorer.active[: scorer.n_active],
        "tails": scorer.rates.tails,
        "shared_bunching": scorer.rates.shared_bunching,
        "shared_mixes": scorer.partners.shared_mixes,
        "sectors": scorer.timing.sectors,
        "flags": scorer.flags.kept(),
        "log": scorer.log.tallies[: scorer.log.size],
    }


def _columns(tables: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array of numbers in some tables, with its name in a file.

    Those that are all zero are left out, but for the few whose lengths `restore` reads the tables' sizes from.
    """
    for name, column in _all_columns(tables):
        if column.any() or name.endswith(("series", "step", "indices", "totals")):
            yield name, column if np.isfinite(column).all() else np.nan_to_num(column)


def _all_columns(tables: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    for name, table in tables.items():
        if table.dtype.names is None:
            yield _PREFIX + name, table
        for field in table.dtype.names or ():
            yield f"{_PREFIX}{name}.{field}", table[field]


def _fill(tables: Arrays, arrays: Arrays) -> None:
    for name, column in _all_columns(tables):
        if name in arrays:
            column[...] = take_array(arrays, name, column.dtype, column.shape)


def _scorer_numbers(scorer: Scorer) -> dict[str, State]:
    """Return, by the name of each number that a scorer goes by, who holds it."""
    names = {
        scorer: ("step", "n_active", "n_rows", "n_late_rows", "is_stale", "renewed_step", "renewed_rows"),
        scorer.timing: ("n_counted", "first_lap", "first_phase", "first_low", "first_high"),
        scorer.values: ("shared_excess", "n_excesses"),
        scorer.flags: ("n_flags",),
    }
    return {name: owner for owner, own in names.items() for name in own}


def _log_numbers(log: Log) -> dict[str, State]:
    return dict.fromkeys(("size", "first_step", "first_exposure"), log)


def _learner_numbers(learner: Learner) -> dict[str, State]:
    return dict.fromkeys(("step", "is_started"), learner)


def _read(owners: dict[str, State]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name, owner in owners.items()}


def _write(owners: dict[str, State], saved: dict[str, Any]) -> None:
    """Set saved numbers. Those named ``n_...`` are counts, and cannot be negative."""
    for name, owner in owners.items():
        if isinstance(getattr(owner, name), float):
            setattr(owner, name, check_real(saved[name], name, -_LARGEST, _LARGEST))
        elif name.startswith("n_"):
            setattr(owner, name, check_int(saved[name], name, 0, 2**62))
        else:
            setattr(owner, name, check_int(saved[name], name, -(2**62), 2**63 - 1))


def _is_within(numbers: np.ndarray, low: int, high: int) -> bool:
    return bool(((numbers >= low) & (numbers < high)).all())
