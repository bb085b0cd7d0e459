"""The components of the decomposition beside the season, which the predictive model has learnt cell by cell.

A component's *traffic* is the sum over cells, each weighted by how much the component has of it.
"""

import numpy as np

from tensorly_stream.continuous.scoring import outlook, totals
from tensorly_stream.continuous.stream import Stream

# Each component is followed through this many of its heaviest cells.
_N_CELLS = 1000
# Cells are weighted in blocks of this many, so that memory does not grow with their number times the rank.
_BLOCK = 1 << 14


def recent(stream: Stream) -> np.ndarray | None:
    """Return each component's traffic in the latest period over the season's, or None before two turns of it.

    Both get one typical row more, so that an empty hour where none was due is as usual.
    """
    predictor = stream.feeder.predictor()
    cycles = predictor.calendar.cycles
    if not len(cycles) or predictor.step - predictor.start_lap < 2 * cycles[0]:
        return None
    positions, weights = _leading(stream)
    usual = outlook.look(predictor, outlook.place(predictor, stream.engine.clock), positions, 0)
    _, indices, values = stream.engine.records(since=stream.engine.layout.n_periods - 1)
    found, size = outlook.find(predictor, indices) + 1, predictor.series.size + 1
    n_rows, sums = (np.bincount(found, each, size)[positions + 1] for each in (None, values))
    sizes = np.abs(usual.far_value)
    if stream.averages:
        return totals.ratio(np.abs(sums) @ weights, n_rows * sizes @ weights, 1.0)
    one = totals.ratio(usual.level * sizes @ weights**2, usual.level @ weights, 0.0)
    return totals.ratio(np.abs(sums) @ weights + one, usual.far * sizes @ weights + one, 0.0)


def profiles(stream: Stream) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each cycle, places in it from 0 to 1 and the components' usual traffic there, over its mean."""
    predictor = stream.feeder.predictor()
    calendar, (positions, weights) = predictor.calendar, _leading(stream)
    if not len(calendar.cycles):
        return []
    step, found = outlook.place(predictor, stream.engine.clock).step, []
    n_steps = int(np.ceil(calendar.cycles[-1]))
    stride = -(-n_steps // calendar.n_slots[-1])
    periods = np.arange(1, n_steps + 1, stride)
    traffic = np.empty((len(periods), weights.shape[1]))
    for row, period in enumerate(periods):
        usual = outlook.look(predictor, outlook.Place(step, 1.0), positions, period)
        traffic[row] = usual.far_value * (1.0 if stream.averages else usual.far) @ weights
    traffic = totals.ratio(traffic, np.broadcast_to(np.abs(traffic).mean(axis=0), traffic.shape), 0.0)
    for length, n_slots in zip(calendar.cycles, calendar.n_slots, strict=True):
        slots = (calendar.middle(step + periods) / length % 1 * n_slots).astype(np.int64)
        used, codes, counts = np.unique(slots, return_inverse=True, return_counts=True)
        means = np.column_stack([np.bincount(codes, column) / counts for column in traffic.T])
        found.append(((used + 0.5) / n_slots, means))
    return found


def _leading(stream: Stream) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the cells that carry the components, and each one's weight in each component."""
    predictor, (strengths, factors) = stream.feeder.predictor(), stream.engine.decomposition()
    signs = [np.where(factor.max(0, initial=0) < -factor.min(0, initial=0), -1, 1) for factor in factors[:-1]]
    members = [
        np.maximum(factor * sign, 0) * (strengths != 0) for factor, sign in zip(factors, signs, strict=False)
    ]
    positions, cells = totals.remembered(predictor)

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
