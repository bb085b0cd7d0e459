"""Reads a `ContinuousCP` in format version 2 as version 3.

That format measured whole days in UTC, and left a multiple of a period such as 0.1 on either side of a lap's start.
So its times are split anew.
"""

from typing import Any

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._inputs.times import LAP, MAX_LAP, PHASE, Timeline
from tensorly_stream.events.clock import Time, ages, as_array
from tensorly_stream.events.strays import Checkpoint

Arrays = dict[str, np.ndarray]


def migrate(meta: dict[str, Any], old: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the same model with no cache."""
    timeline = Timeline.restore({**meta["timeline"], "months": 0})
    clock = _split_anew(timeline, *meta["clock"])
    stream = meta["stream"]
    arrays = dict(old)
    for name in [name for name in old if name == "rows.times" or name.startswith("last_seen.")]:
        times = take_array(old, name, np.int64, (None, 2))
        arrays[name] = as_array(_split_anew(timeline, *time) for time in times.tolist())
    # A row that was within an hour of a period's edge might change periods. It stays, as the factors have it there.
    old_ages = ages(old["rows.times"], meta["clock"])
    moves = ages(arrays["rows.times"], clock) - old_ages
    for row in np.flatnonzero(moves).tolist():
        is_before = moves[row] > 0
        arrays["rows.times"][row] = clock[LAP] - old_ages[row] - is_before, clock[PHASE] + is_before

    def rows(saved: list[list[Any]]) -> list[list[Any]]:
        return [[*_split_anew(timeline, lap, phase), *rest] for lap, phase, *rest in saved]

    # A trial had the latest rows, but no copy of the model. If they prove to be strays, the model starts again.
    checkpoint = None
    if trial := stream["trial"]:
        checkpoint = {
            "model": None,
            "clock": trial["floor"] and _split_anew(timeline, *trial["floor"]),
            "longest_silence": 0.0,
            "n_rows": Checkpoint.at_start().n_rows,
            "entered": rows(trial["entered"]),
            "dropped": rows(trial["dropped"]),
            "n_in_a_row": len(trial["dropped"]),
        }
    # The stream's start was not saved. This is when it would have been at the pace of the window.
    n_laps = meta["layout"]["n_periods"] * stream["n_arrivals"] // max(len(old_ages), 1)
    changed = {
        "format": 3,
        "timeline": timeline.export(),
        "clock": clock,
        "n_arrivals": stream["n_arrivals"],
        "scorer": stream["scorer"],
        "cache": None,
        "history": None,
        "strays": {
            "holding": {name: rows(stream["holding"][name]) for name in ("rows", "waiting")},
            "checkpoint": checkpoint,
            "first_lap": max(clock[LAP] - n_laps, -MAX_LAP),
            "longest_silence": 0.0,
            "reported": stream["reported"],
        },
    }
    return meta | changed, arrays


def _split_anew(timeline: Timeline, lap: int, phase: int) -> Time:
    lap, phase = timeline.check(lap, phase)
    if timeline.follows_wall:
        return timeline.split_count(lap * timeline.period + phase, timeline.kind)
    if isinstance(timeline.period, float) and abs(lap) < MAX_LAP:
        snapped = timeline.stamp(timeline.time(lap, phase))[:2]
        return snapped if snapped[1] == 0 else (lap, phase)
    return lap, phase
