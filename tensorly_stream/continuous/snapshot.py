"""A running model as plain arrays, for pickle and for saved files.

The arrays name cells and rows by index. Hash tables, ids and capacities are rebuilt on the way back, and
whatever a kernel will use as an index is checked or recomputed first.
"""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from tensorly_stream._core import limits
from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.times import MAX_LAP, Timeline
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.intake import Intake
from tensorly_stream.continuous.refresh.draft import CLEAR, GATHER, SOLVE
from tensorly_stream.continuous.refresh.solver import Refresh
from tensorly_stream.continuous.settings import Layout, Method, Policy
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.continuous.window.schedule import Records

Arrays = dict[str, np.ndarray]
_ANY_INT, _COUNT, _ANY_FLOAT = (-(2**63), 2**63 - 1), (0, 2**62), (-math.inf, math.inf)


def take(stream: Stream) -> tuple[dict[str, Any], Arrays]:
    """Return everything that later results depend on."""
    intake, engine = stream.intake, stream.engine
    window, solver = engine.window, engine.solver
    roster, cells, schedule = window.roster, window.cells, window.schedule
    meta = {
        "layout": asdict(engine.layout),
        "method": asdict(engine.method),
        "timeline": intake.timeline.export(),
        "labels": [labels.export() for labels in intake.labels],
        "n_dropped": stream.n_dropped,
        "numbers": {name: getattr(owner, field) for name, owner, field, _ in _numbers(engine)},
    }
    arrays = {"cells.indices": roster.to_indices(cells.entries.ids[: cells.size]), **_in_place(engine)}
    for name, records, first in ("ring", schedule.ring, schedule.front), ("late", schedule.late, 0):
        chosen = (first + np.arange(records.size)) % len(records.values)
        arrays[f"{name}.times"], arrays[f"{name}.values"] = records.times[chosen], records.values[chosen]
        arrays[f"{name}.indices"] = roster.to_indices(records.ids[chosen])
    for mode in range(len(engine.shape)):
        live = roster.live[mode, : roster.n_live[mode]]
        arrays[f"last_times.{mode}"] = roster.last_times[roster.of_mode(mode)]
        arrays[f"live.{mode}"] = np.searchsorted(roster.of_mode(mode), live).astype(np.int64)
        arrays.update({f"{name}.{mode}": array[live] for name, array in _by_id(engine).items()})
    if isinstance(solver, Refresh):
        arrays["lanes"] = solver.scouts.lanes
        for name, noted in ("leads", solver.scouts.leads), ("claims", solver.claims.labels):
            arrays[f"{name}.indices"] = roster.to_indices(noted.ids[noted.values > 0])
        undone, n_undone = solver.draft.undone, solver.draft.n_undone
        arrays["undone.indices"] = roster.to_indices(undone.ids[:n_undone])
        arrays["undone.values"] = undone.values[:n_undone]
    else:
        arrays["places"] = solver.slices.places[: cells.size]
    meta["stream"], more = stream.export()
    return meta, arrays | more


def restore(meta: dict[str, Any], arrays: Arrays) -> Stream:
    """Rebuild what `take` was given, or raise."""
    layout = Layout(**meta["layout"])
    intake = Intake(
        layout, Timeline.restore(meta["timeline"]), Policy(), [*map(Labels.restore, meta["labels"])]
    )
    _require(len(intake.sizes()) == len(layout.modes), "the labels do not match the modes")
    engine = Engine(layout, Method(**meta["method"]), intake.timeline, np.random.default_rng(0))
    engine.allot(intake.sizes())
    engine.window.roster.sizes[:-1] = intake.sizes()
    for name, owner, field, bounds in _numbers(engine):
        check: Any = check_int if isinstance(getattr(owner, field), int) else check_real
        setattr(owner, field, check(meta["numbers"][name], name, *bounds))
    engine.clock = engine.clock
    _restore_window(engine, arrays)
    for name, array in _in_place(engine).items():
        array[:] = take_array(arrays, name, array.dtype, array.shape)
    _restore_rows(engine, arrays)
    solver, cells = engine.solver, engine.window.cells
    if isinstance(solver, Refresh):
        _restore_refresh(engine, solver, arrays)
    else:
        solver.slices.arrange(cells, take_array(arrays, "places", np.uint32, (cells.size, len(engine.shape))))
    stream = Stream(intake, engine, check_int(meta["n_dropped"], "n_dropped", 0))
    stream.restore(meta.get("stream", {}), arrays)
    return stream


def _numbers(engine: Engine) -> list[tuple[str, Any, str, tuple[Any, Any]]]:
    """List the numbers to save: name, owner, field and bounds."""
    window, solver = engine.window, engine.solver
    owners: dict[str, tuple[Any, dict[str, Any]]] = {
        "window": (window, {"lap": (-MAX_LAP, MAX_LAP), "phase": (0, 2**63 - 1), "n_events": _COUNT}),
        "scorer": (
            window.scorer,
            {
                "size": (0, math.inf),
                "square": (0, math.inf),
                "start_lap": (-2 * MAX_LAP, MAX_LAP),
                "start_phase": _ANY_INT,
            },
        ),
        "random": (solver.random, {"position": _ANY_INT}),
    }
    if isinstance(solver, Refresh):
        owners["refresh"] = (
            solver,
            {
                "n_sweeps": (1, 2**62),
                "is_untouched": (0, 1),
                "credit": (-1e13, 1e6),
                **dict.fromkeys(["energy", "cost", "price"], (0, math.inf)),
            },
        )
        owners["draft"] = (
            solver.draft,
            {
                "front": (0, solver.factors.width),
                "stage": (CLEAR, SOLVE),
                "mode": (0, len(engine.shape) - 1),
                "cursor": (0, 2**32),
                "energy": (0, math.inf),
                "ridge": (0, 1),
            },
        )
    else:
        owners["paper"] = (
            solver,
            {
                **dict.fromkeys(["energy", "energy_residue", "peak_energy"], _ANY_FLOAT),
                **dict.fromkeys(["warm_until", "next_lap", "next_size", "start_phase"], _ANY_INT),
                "sweeps_due": (0, 100),
            },
        )
    return [
        (f"{name}.{field}", owner, field, bounds)
        for name, (owner, fields) in owners.items()
        for field, bounds in fields.items()
    ]


def _in_place(engine: Engine) -> Arrays:
    """Return views of the arrays that are saved as they are. None of them is ever used as an index."""
    solver, cells = engine.solver, engine.window.cells
    arrays = {
        "cells.values": cells.entries.values[: cells.size],
        "cells.residues": cells.residues[: cells.size],
        "cells.paces": cells.paces[: cells.size],
    }
    if not isinstance(solver, Refresh):
        return {**arrays, "grams": solver.grams.stack[: solver.grams.order * solver.factors.width]}
    draft, scouts = solver.draft, solver.scouts
    return {
        **arrays,
        "grams": draft.grams.stack,
        "system": solver.system,
        "activity": solver.activity,
        "steps": solver.steps,
        "draft.carried": draft.carried,
        "draft.coupling": draft.solver.coupling,
        "draft.gains": draft.solver.gains,
        "draft.warm": draft.solver.warm,
        "scouts.kept": scouts.kept,
        "claims.held": solver.claims.labels.values,
        "claims.loadings": solver.claims.loadings,
        "claims.since": solver.claims.since,
        "claims.staked": solver.claims.staked,
        "claims.seen": solver.claims.seen,
        "leads.errors": scouts.leads.values,
    }


def _by_id(engine: Engine) -> Arrays:
    """Return the arrays with one item per factor row. Rows that are not live are zero."""
    solver = engine.solver
    if isinstance(solver, Refresh):
        return {"rows": solver.factors.rows, "stamps": solver.stamps}
    return {"rows": solver.factors.rows}


def _take_ids(engine: Engine, arrays: Arrays, name: str) -> np.ndarray:
    indices = take_array(arrays, name, np.int64, (None, len(engine.shape)), 0)
    _require((indices < engine.shape).all(), f"array {name!r} has an index out of range")
    return engine.window.roster.to_ids(indices)


def _restore_window(engine: Engine, arrays: Arrays) -> None:
    window = engine.window
    roster, cells, schedule = window.roster, window.cells, window.schedule
    ids = _take_ids(engine, arrays, "cells.indices")
    cells.make_room(len(ids))
    cells.entries.ids[: len(ids)], cells.size = ids, len(ids)
    pending = []
    for name, records in ("ring", schedule.ring), ("late", schedule.late):
        ids = _take_ids(engine, arrays, f"{name}.indices")
        get = partial(take_array, arrays)
        times = get(f"{name}.times", np.int64, (len(ids), 2))
        values = get(f"{name}.values", np.float64, (len(ids),), -limits.MAX_VALUE, 2 * limits.MAX_VALUE)
        is_next = times[:, 0] == window.lap + (times[:, 1] <= window.phase)
        _require(is_next.all(), f"the times of {name!r} are not within a period after the clock")
        _fill(records, times, ids, values)
        pending.append(ids)
    ids = np.concatenate(pending)
    _require(cells.recount(ids), "the cells do not match the rows in the window")
    roster.support += np.bincount(ids[:, :-1].ravel(), minlength=len(roster.support)).astype(np.uint32)
    engine.make_room()


def _fill(records: Records, times: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    records.make_room(len(ids))
    records.size = len(ids)
    records.times[: len(ids)], records.ids[: len(ids)], records.values[: len(ids)] = times, ids, values


def _restore_rows(engine: Engine, arrays: Arrays) -> None:
    roster = engine.window.roster
    for mode, size in enumerate(engine.shape):
        indices = take_array(arrays, f"live.{mode}", np.int64, (None,), 0, size)
        _require(len(np.unique(indices)) == len(indices), f"mode {mode} lists a row twice")
        live = roster.of_mode(mode)[indices]
        roster.enlist(mode, live)
        if f"last_times.{mode}" in arrays:
            roster.last_times[roster.of_mode(mode)] = take_array(
                arrays, f"last_times.{mode}", np.int64, (size, 2)
            )
        for name, array in _by_id(engine).items():
            array[live] = take_array(arrays, f"{name}.{mode}", array.dtype, (len(live), *array.shape[1:]))
    _require(roster.listed[roster.support > 0].all(), "a row in use is missing")


def _restore_refresh(engine: Engine, solver: Refresh, arrays: Arrays) -> None:
    draft, scouts, width = solver.draft, solver.scouts, solver.factors.width
    scouts.lanes[:] = take_array(arrays, "lanes", np.int64, (solver.rank,), 0, width)
    _require(len(set(scouts.lanes.tolist())) == solver.rank, "two components share a lane")
    draft.serving[0] = np.isin(np.arange(width), scouts.lanes)
    for name, noted in ("leads", scouts.leads), ("claims", solver.claims.labels):
        noted.ids[noted.values > 0] = _take_ids(engine, arrays, f"{name}.indices")
    draft.undone.ids = _take_ids(engine, arrays, "undone.indices")
    draft.n_undone = len(draft.undone.ids)
    draft.undone.values = take_array(arrays, "undone.values", np.float64, (draft.n_undone,))
    draft.make_room()
    is_valid = draft.front in (0, width) and (draft.stage != SOLVE or draft.mode < len(engine.shape) - 1)
    _require(is_valid, "the sweep under way is not a possible one")
    draft.back = width - draft.front
    solver.factors.starts[:] = draft.factors.starts[:] = draft.front
    if draft.stage >= GATHER:
        draft.factors.starts[: draft.mode] = draft.back


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
