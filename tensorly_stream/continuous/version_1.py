"""Reads a `ContinuousCP` in format version 1 as the durable part of version 2.

Nothing here follows today's solvers: the numbers below are that format's own.
"""

from typing import Any

import numpy as np

from tensorly_stream._core.archive import take_array

Arrays = dict[str, np.ndarray]


def migrate(meta: dict[str, Any], old: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the same model with no cache."""
    numbers = meta["numbers"]
    layout = meta["layout"]
    time = len(layout["modes"])
    # A row was saved with the time of its next move, and with its period after its labels.
    times, indices, values = (
        np.concatenate([old[f"ring.{name}"], old[f"late.{name}"]]) for name in ("times", "indices", "values")
    )
    times[:, 0] -= layout["n_periods"] - indices[:, time]
    new = {"rows.times": times, "rows.indices": indices[:, :time].astype(np.uint32), "rows.values": values}
    for mode in range(time + 1):
        live = old[f"live.{mode}"]
        rows = take_array(old, f"rows.{mode}", np.float64, (None, None))
        if meta["method"]["solver"] != "refresh":
            rows = rows[:, : layout["rank"]]
        elif mode < time:
            rows = _label_rows(rows, old[f"stamps.{mode}"], numbers)[:, old["lanes"]]
        else:
            rows = _time_rows(rows, old, numbers, meta["method"]["non_negative"])
        new[f"factor.{mode}.indices"] = live
        new[f"factor.{mode}.rows"] = rows
    counters = {
        "clock": [numbers["window.lap"], numbers["window.phase"]],
        "n_events": numbers["window.n_events"],
        "random": numbers["random.position"],
    }
    new |= {f"spare.{mode}": np.empty(0, np.int64) for mode in range(time)}
    stream = {
        "n_arrivals": len(values),
        "holding": {"rows": [], "waiting": []},
        "trial": None,
        "reported": -1,
        "scorer": None,
    }
    return {**meta, **counters, "format": 2, "stream": stream, "cache": None}, new


def _label_rows(rows: np.ndarray, stamps: np.ndarray, numbers: dict[str, Any]) -> np.ndarray:
    """Choose among the three versions of each row: the third if it has moved since the last sweep."""
    front = numbers["draft.front"]
    width = rows.shape[1] // 3
    is_moved = stamps == numbers["refresh.n_sweeps"]
    return np.where(is_moved[:, None], rows[:, 2 * width :], rows[:, front : front + width])


def _time_rows(rows: np.ndarray, old: Arrays, numbers: dict[str, Any], non_negative: bool) -> np.ndarray:
    """Solve the time factor, which was saved as its normal equations and a start, as that release served it."""
    lanes = old["lanes"]
    factor = old["activity"][:, lanes]
    system = old["system"][np.ix_(lanes, lanes)]
    if numbers["refresh.is_untouched"]:
        return factor
    sums = rows[:, 2 * rows.shape[1] // 3 + lanes]
    for k in [*np.flatnonzero(system.diagonal() > 1e-280)] * 4:
        best = factor[:, k] + (sums[:, k] - factor @ system[k]) / system[k, k]
        factor[:, k] = np.maximum(best, 0.0) if non_negative else best
    overlap = (factor * sums).sum(axis=1)
    size = (factor @ system * factor).sum(axis=1)
    return (
        factor * np.divide(np.maximum(overlap, 0.0), size, out=np.zeros_like(size), where=size > 0)[:, None]
    )
