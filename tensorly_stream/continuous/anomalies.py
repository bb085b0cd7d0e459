"""The strangest cells of the latest period."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_modes, show
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.reading import combine
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.continuous.window.cells import COUNT
from tensorly_stream.continuous.window.scorer import rate_cells


def strangest(stream: Stream, top: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.anomalies`."""
    names = known = stream.engine.layout.modes
    if by is not None:
        names = [by] if isinstance(by, Hashable) and by in known else check_modes(by, 0)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"by must name some of the modes {known}, not {show(unknown[0])}.")
    modes, labels = [known.index(name) for name in names], stream.intake.label_lists()
    indices, numbers = _score_totals(stream.engine, modes, top)
    columns = [[labels[mode][i] for i in rows] for mode, rows in zip(modes, indices.T.tolist(), strict=True)]
    header = pd.Index([*names, "observed", "expected", "score"], tupleize_cols=False)
    return pd.DataFrame(dict(enumerate([*columns, *numbers]))).set_axis(header, axis=1)


def _score_totals(engine: Engine, modes: Sequence[int], top: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Score the latest period, summed over all modes but `modes`, wherever it or the ones before have rows.

    Returns the indices of the `top` strangest cells, and their observed values, expected values and scores.
    """
    window, last = engine.window, len(engine.layout.modes)
    cells, n_earlier = window.cells, window.scorer.n_earlier(window)
    first = window.n_periods - 1 - n_earlier
    chosen = np.flatnonzero(cells.entries.ids[: cells.size, last] >= first)
    if not len(chosen):
        return np.empty((0, len(modes)), np.int64), [np.empty(0)] * 3
    indices = window.roster.to_indices(cells.entries.ids[chosen])
    periods, groups = indices[:, last] - first, np.zeros(len(chosen), np.int64)
    for mode in modes:
        _, examples, groups = np.unique(groups * engine.shape[mode] + indices[:, mode], True, True)
    indices = indices[examples if modes else [0]][:, modes]

    slots, shape = groups * (n_earlier + 1) + periods, (len(indices), n_earlier + 1)
    sums = np.bincount(slots, cells.entries.values[chosen], math.prod(shape)).reshape(shape)
    n_rows = np.bincount(slots, cells.links[chosen, COUNT], math.prod(shape)).reshape(shape)
    weights = engine.rows(last)[first : first + max(n_earlier, 1)].mean(axis=0)
    for mode in sorted({*range(last)} - {*modes}):
        weights *= engine.live_rows(mode).sum(axis=0)
    expected, scores = combine(engine, modes, indices, weights), np.empty(len(indices))
    rate_cells(window.scorer, sums, n_rows, expected, scores)
    best = np.argsort(-scores, kind="stable")[:top]
    return indices[best], [sums[best, -1], expected[best], scores[best]]
