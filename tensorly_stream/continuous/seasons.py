"""The components of the decomposition beside the season, which the predictive model has learnt cell by cell.

A component's *traffic* is the sum over cells, each weighted by how much the component has of it.
"""

import numpy as np

from tensorly_stream._core.limits import MAX_CYCLE_BINS
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.outlook import Outlook, learnt_before, place_of, ratio
from tensorly_stream.monitoring.series import FORGOTTEN, Series

# Each component is followed through this many of its heaviest cells.
_N_CELLS = 1000
# Cells are weighted in blocks of this many, so that memory does not grow with their number times the rank.
_BLOCK = 1 << 14


def recent(stream: Stream) -> np.ndarray | None:
    """Return each component's traffic in the latest period over the season's, or None before two turns of it.

    Both get one typical row more, so that an empty hour where none was due is as usual.
    """
    if not isinstance(stream.feeder.monitor, Monitor):
        return None
    monitor = stream.feeder.watching()
    series = monitor.scorer.series
    if (
        not monitor.cycles
        or stream.engine.clock[0] - monitor.scorer.timing.first_lap < 2 * monitor.calendar.shortest
    ):
        return None
    positions, weights = _leading(stream, series)
    usual = np.abs(_outlook(stream, monitor).usual(0).mean[positions])
    _, indices, values = stream.engine.records(since=stream.engine.layout.n_periods - 1)
    found = series.find(indices) + 1
    n_rows, sums = (np.bincount(found, each, series.size + 1)[positions + 1] for each in (None, values))
    if stream.averages:
        return ratio(np.abs(sums) @ weights, n_rows * usual @ weights, 1.0)
    size = np.abs(monitor.scorer.values.spreads["centre"][0]) if monitor.scorer.has_values else 1.0
    one = size * ratio((weights**2).sum(axis=0), weights.sum(axis=0), 0.0)
    return ratio(np.abs(sums) @ weights + one, usual @ weights + one, 0.0)


def profiles(stream: Stream) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each cycle, places in it from 0 to 1 and the components' usual traffic there, over its mean."""
    monitor = stream.feeder.watching("plot_seasons")
    calendar = monitor.calendar
    # A year counts once the stream has lasted that long.
    lasted = stream.engine.clock[0] - monitor.scorer.timing.first_lap
    cycles = [cycle for cycle in calendar.cycles if cycle["length"] <= lasted or not cycle["is_coarse"]]
    if not cycles:
        return []
    positions, weights = _leading(stream, monitor.scorer.series)
    outlook = _outlook(stream, monitor)
    n_steps = int(np.ceil(cycles[-1]["length"]))
    steps = outlook.clock.step + np.arange(1, n_steps + 1, -(-n_steps // MAX_CYCLE_BINS))
    traffic = np.array([outlook.usual_in(step).mean[positions] @ weights for step in steps.tolist()])
    traffic = ratio(traffic, np.abs(traffic).mean(axis=0), 0.0)
    found = []
    for cycle in cycles:
        n_places = min(int(cycle["length"]), MAX_CYCLE_BINS)
        places = (calendar.middle(steps) / cycle["length"] % 1 * n_places).astype(np.int64)
        used, codes, counts = np.unique(places, return_inverse=True, return_counts=True)
        means = np.column_stack([np.bincount(codes, column) / counts for column in traffic.T])
        found.append(((used + 0.5) / n_places, means))
    return found


def _outlook(stream: Stream, monitor: Monitor) -> Outlook:
    place = place_of(monitor, stream.engine.clock)
    learner = learnt_before(monitor, place)
    return Outlook(learner, learner.main_track(), place)


def _leading(stream: Stream, series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the cells that carry the components, and each one's weight in each component."""
    strengths, factors = stream.engine.decomposition()
    signs = [np.where(factor.max(0, initial=0) < -factor.min(0, initial=0), -1, 1) for factor in factors[:-1]]
    members = [
        np.maximum(factor * sign, 0) * (strengths != 0) for factor, sign in zip(factors, signs, strict=False)
    ]
    positions = series.cells()
    positions = positions[(series.indices[positions] != FORGOTTEN).all(axis=1)]
    cells = series.indices[positions]

    def weights_of(rows: np.ndarray) -> np.ndarray:
        return np.prod(
            [factor[column] for factor, column in zip(members, cells[rows].T, strict=True)], axis=0
        )

    kept = np.empty(0, np.int64)
    for start in range(0, len(cells), _BLOCK):
        kept = np.append(kept, np.arange(start, min(start + _BLOCK, len(cells))))
        if len(kept) > _N_CELLS:
            kept = kept[np.unique(np.argpartition(-weights_of(kept).T, _N_CELLS)[:, :_N_CELLS])]
    return positions[kept], weights_of(kept)
