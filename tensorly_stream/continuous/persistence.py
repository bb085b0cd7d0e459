"""A running model as plain arrays, for pickle and for saved files.

The *durable* part says what the model is: labels, clock, the window's rows and the factors. The *cache* is the
working state with which this very code resumes bit for bit; other code goes on from the durable part alone.
Arrays name cells and rows by index, and whatever a kernel will use as an index is checked first.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from tensorly_stream._compiled.cache import fingerprint
from tensorly_stream._core import limits
from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_int
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.times import LAP, MAX_LAP, Timeline
from tensorly_stream.continuous import version_1, version_2
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.feeder import Feeder
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.window.window import Arrivals
from tensorly_stream.events.clock import ages
from tensorly_stream.events.intake import Intake
from tensorly_stream.events.settings import Layout, Policy
from tensorly_stream.models.algebra import normalize
from tensorly_stream.monitoring import storage
from tensorly_stream.monitoring import version_2 as scorer_2
from tensorly_stream.monitoring.calendar import check_season
from tensorly_stream.monitoring.monitor import Monitor, NoMonitor

Arrays = dict[str, np.ndarray]
_MAX_INT = 2**63 - 1


def take(feeder: Feeder) -> tuple[dict[str, Any], Arrays]:
    """Return all that the model has made of the rows that have entered. The arrays need not be copies."""
    intake = feeder.intake
    engine = feeder.engine
    modes = feeder.engine.window.modes
    monitor, arrays = storage.export(feeder.watching()) if isinstance(feeder.monitor, Monitor) else (None, {})
    meta = {
        "format": 3,
        "layout": asdict(engine.layout),
        "method": asdict(engine.method),
        "timeline": intake.timeline.export(),
        "labels": [labels.export() for labels in intake.labels],
        "clock": list(engine.clock),
        "n_events": engine.window.n_events,
        "n_arrivals": engine.n_arrivals,
        "random": engine.random.position,
        "monitor": monitor,
        "cache": None,
    }
    meta["history"], logged = feeder.history.export()
    arrays |= logged
    rows = engine.records()
    # A call that ran out of memory may have left moves undone. The durable part places such rows by their age.
    if engine.window.has_moves_due():
        rows = tuple(column[ages(rows[0], engine.clock) < engine.layout.n_periods] for column in rows)  # type: ignore[assignment]
    else:
        meta["cache"] = {"revision": _revision(engine), "n_late": engine.window.schedule.late.size}
        arrays |= _take_cache(engine)
    arrays["rows.times"], arrays["rows.indices"], arrays["rows.values"] = rows
    for mode in range(len(engine.shape)):
        indices = modes.to_indices_of(mode, modes.live_of(mode)).astype(np.int64)
        arrays[f"factor.{mode}.indices"] = indices
        arrays[f"factor.{mode}.rows"] = engine.rows(mode, indices)
    for mode in range(len(engine.layout.modes)):
        arrays[f"last_seen.{mode}"] = modes.last_seen(modes.of_mode(mode))
    for mode, labels in enumerate(intake.labels):
        arrays[f"spare.{mode}"] = np.fromiter(labels.spare, np.int64, len(labels.spare))
    return meta, arrays


def migrate(meta: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return a saved model in today's format."""
    if "format" not in meta:
        meta, arrays = version_1.migrate(meta, arrays)
    if meta["format"] == 2:
        meta, arrays = version_2.migrate(meta, arrays)
    return meta, arrays


def restore(meta: dict[str, Any], arrays: Arrays) -> Feeder:
    """Rebuild what `take` was given, or raise."""
    layout = Layout(**meta["layout"])
    labels = [*map(Labels.restore, meta["labels"])]
    intake = Intake(layout, Timeline.restore(meta["timeline"]), Policy(), labels)
    require(len(intake.sizes()) == len(layout.modes), "the labels do not match the modes")
    engine = Engine(layout, Method(**meta["method"]), np.random.default_rng(0))
    window = engine.window
    lap, phase = meta["clock"]
    engine.widen(intake.sizes())
    engine.clock = check_int(lap, "lap", -MAX_LAP, MAX_LAP), check_int(phase, "phase", 0, _MAX_INT)
    engine.random.position = check_int(meta["random"], "random", -_MAX_INT - 1, _MAX_INT)
    n_events = check_int(meta["n_events"], "n_events", 0, 2**62)
    rows = _take_rows(engine, arrays)
    live, live_rows = _take_factors(engine, arrays)
    if meta["cache"] is not None and meta["cache"]["revision"] == _revision(engine):
        n_late = check_int(meta["cache"]["n_late"], "n_late", 0, rows.size)
        _restore_cache(engine, arrays, rows, n_late, live)
        window.n_events = n_events
    else:
        engine.fill(rows.times, rows.indices, rows.values)
        window.n_events = n_events
        factors = [np.zeros((size, layout.rank)) for size in engine.shape]
        for factor, indices, own in zip(factors, live, live_rows, strict=True):
            factor[indices] = own
        engine.adopt(engine.method, *normalize(factors))
    for mode, size in enumerate(intake.sizes()):
        if (name := f"last_seen.{mode}") in arrays:
            usage = window.modes.usage
            ids = window.modes.of_mode(mode)
            usage["lap"][ids], usage["phase"][ids] = take_array(arrays, name, np.int64, (size, 2)).T
    engine.n_arrivals = check_int(meta["n_arrivals"], "n_arrivals", 0, 2**62)
    for mode, own_labels in enumerate(intake.labels):
        spare = take_array(arrays, f"spare.{mode}", np.int64, (None,), 0, len(own_labels))
        own_labels.release(spare[::-1].tolist())
    feeder = Feeder(intake, engine)
    if meta["history"] is not None:
        feeder.history.restore(meta["history"], arrays)
    setting = intake.timeline, intake.sizes(), layout.n_periods, layout.kind == MISSING
    if "monitor" in meta:
        feeder.monitor = (
            storage.restore(meta["monitor"], arrays, *setting) if meta["monitor"] else NoMonitor()
        )
    elif meta["scorer"] is None:  # Format 1 had no predictive model.
        feeder.restart_monitor()
    else:
        # "auto" has gained the year since.
        cycles = check_season("auto", intake.timeline) if meta.get("is_auto_season") else None
        feeder.monitor = scorer_2.carried_over(
            meta["scorer"], arrays, *setting, intake.edge(engine.clock), cycles
        )
        feeder.learn_window(feeder.monitor)
    return feeder


def _revision(engine: Engine) -> str:
    """Name the solver's source and all that it imports, so that no change to them can meet an old cache."""
    return fingerprint(type(engine.solver).__module__)


def _take_indices(engine: Engine, arrays: Arrays, name: str, n_modes: int) -> np.ndarray:
    sizes: Any = engine.shape[:n_modes]
    return take_array(arrays, name, np.uint32, (None, n_modes), 0, sizes)


def _take_rows(engine: Engine, arrays: Arrays) -> Arrivals:
    indices = _take_indices(engine, arrays, "rows.indices", len(engine.layout.modes))
    times = take_array(arrays, "rows.times", np.int64, (len(indices), 2))
    values = take_array(
        arrays, "rows.values", np.float64, (len(indices),), -limits.MAX_VALUE, 2 * limits.MAX_VALUE
    )
    age = ages(times, engine.clock)
    laps, phases = times.T
    is_inside = (age >= 0) & (age < engine.layout.n_periods) & (laps <= engine.clock[LAP]) & (phases >= 0)
    require(is_inside.all(), "a row lies outside the window")
    return Arrivals(times, indices, values)


def _take_factors(engine: Engine, arrays: Arrays) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return, for each mode, the indices whose factor rows may be non-zero, and those rows."""
    live = [
        take_array(arrays, f"factor.{mode}.indices", np.int64, (None,), 0, size)
        for mode, size in enumerate(engine.shape)
    ]
    require(all(np.bincount(indices).max(initial=0) <= 1 for indices in live), "a factor lists a row twice")
    return live, [
        take_array(arrays, f"factor.{mode}.rows", np.float64, (len(indices), engine.layout.rank))
        for mode, indices in enumerate(live)
    ]


def _keep_sums(engine: Engine, cache: Cache) -> None:
    cells = engine.window.cells
    cache.array("cells.values", cells.entries.values[: cells.size])
    cache.array("cells.residues", cells.books["residue"][: cells.size])
    engine.solver.keep(cache)


def _take_cache(engine: Engine) -> Arrays:
    cache = Cache(engine.window)
    cells = engine.window.cells
    cache.array(
        "cells.indices", engine.window.modes.to_indices(cells.entries.ids[: cells.size]).astype(np.uint32)
    )
    _keep_sums(engine, cache)
    return cache.arrays


def _restore_cache(
    engine: Engine, arrays: Arrays, rows: Arrivals, n_late: int, live: list[np.ndarray]
) -> None:
    """Put live rows, cells and the schedule back in their orders, and then the solver's state."""
    window = engine.window
    modes = engine.window.modes
    for mode, indices in enumerate(live):
        modes.enlist(mode, modes.of_mode(mode)[indices])
    ids = modes.to_ids(_take_indices(engine, arrays, "cache.cells.indices", len(engine.shape)))
    window.make_room(n_cells=len(ids))
    require(window.cells.add_empty(ids), "a cell is listed twice")
    window.load(rows, n_late)
    cells = window.cells
    require(
        cells.size == len(ids) and cells.books["n_rows"][: len(ids)].all(), "the cells do not match the rows"
    )
    engine.solver.make_room(window)
    _keep_sums(engine, Cache(window, arrays))
