"""The strangest cells of the latest period, the recent incidents, and the explanations of rows' scores."""

from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream.continuous.forecasts import labelled, modes_of
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.monitoring import period
from tensorly_stream.monitoring.flags import REASONS
from tensorly_stream.monitoring.incidents import incidents
from tensorly_stream.monitoring.outlook import learnt_through, place_of


def explained(found: np.ndarray, modes: list[Any], index: Any) -> pd.DataFrame:
    """Return the table of ``partial_fit_score(explain=True)``, from one of `Explanation`."""
    is_scored = ~np.isnan(found["score"])
    by_kind = np.fromiter([tuple(modes), *zip(modes), (), None], object)
    columns = {
        "score": found["score"],
        "reason": pd.Categorical.from_codes(np.where(is_scored, found["reason"], -1), pd.Index(REASONS)),
        "by": by_kind[np.where(is_scored, found["kind"], -1)],
        "observed": np.where(is_scored, found["observed"], np.nan),
        "expected": np.where(is_scored, found["expected"], np.nan),
    }
    return pd.DataFrame(columns, index)


def strangest(stream: Stream, top: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.anomalies`."""
    monitor = stream.feeder.watching("anomalies")
    modes = modes_of(stream, by)
    clock = stream.engine.clock
    _, indices, values = stream.engine.records(since=stream.engine.layout.n_periods - 1)
    found = period.judge_period(monitor, clock, indices, values, modes)
    scorer = monitor.scorer
    has_lasted = scorer.n_rows > 0 and clock >= (scorer.timing.first_lap + 1, scorer.timing.first_phase)
    best = _highest(found.score, top * has_lasted)
    columns = [(name, getattr(found, name)[best]) for name in ("observed", "expected", "score")]
    reasons = pd.Categorical.from_codes(found.reason[best], pd.Index(REASONS))
    return labelled(stream, modes, found.indices[best], [*columns, ("reason", reasons)])


def incident_table(stream: Stream) -> pd.DataFrame:
    """Return the table of `ContinuousCP.incidents`."""
    monitor = stream.feeder.watching("incidents")
    clock = stream.engine.clock
    found = incidents(monitor.scorer, learnt_through(monitor, place_of(monitor, clock)), monitor.overdue())
    n_modes = monitor.scorer.series.n_modes

    def times(steps: list[int]) -> pd.Index:
        ends = [min(monitor.calendar.start_of(step), clock) for step in steps]
        return pd.Index([stream.intake.timeline.time(*time) for time in [clock, *ends]])[1:]

    numbers = {
        name: np.array([getattr(each, name) for each in found], float)
        for name in ("score", "observed", "expected")
    }
    columns: list[tuple[Any, Any]] = [
        ("start", times([each.first_step for each in found])),
        ("end", times([each.last_step + 1 for each in found])),
        ("score", numbers["score"]),
        ("reason", pd.Categorical.from_codes([each.reason for each in found], pd.Index(REASONS))),
        ("observed", numbers["observed"]),
        ("expected", numbers["expected"]),
    ]
    indices = np.array([each.indices for each in found], np.uint32).reshape(-1, n_modes)
    return labelled(stream, range(n_modes), indices, columns)


def _highest(scores: np.ndarray, top: int) -> np.ndarray:
    among = np.arange(len(scores))
    if len(scores) > top > 0:
        among = among[scores >= np.partition(scores, -top)[-top]]
    return among[np.argsort(-scores[among], kind="stable")[:top]]
