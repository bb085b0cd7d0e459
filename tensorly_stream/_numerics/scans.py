"""A factor times a vector, read in place from a model's own storage. A copy of the rows would take far longer."""

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, load, splat, total
from tensorly_stream._core.threads import in_parallel, n_threads_for

# A row is fetched this many rows early.
_ROWS_AHEAD = 16
_NO_CHOICE = np.empty(0, np.uint8)


def row_products(
    stored: np.ndarray, rows: np.ndarray, vectors: np.ndarray, start: int = 0, choice: np.ndarray = _NO_CHOICE
) -> np.ndarray:
    """Return ``stored[rows[i], start : start + width] @ vectors[choice[i]]`` for each i.

    `vectors` has shape (n_choices, width), or (width,) if there is no `choice`. The width is a multiple of `LANES`.
    """
    vectors = np.ascontiguousarray(np.atleast_2d(vectors))
    if vectors.shape[1] % LANES or start + vectors.shape[1] > stored.shape[1]:
        raise ValueError("the vectors do not fit the rows")
    rows = rows.astype(np.uint32, copy=False)
    out = np.empty(len(rows))
    n_parts = n_threads_for(len(rows) * vectors.shape[1])
    edges = [len(rows) * part // n_parts for part in range(n_parts + 1)]
    in_parallel(
        lambda part: _scan(out[part], stored, rows[part], vectors, start, choice[part]),
        [*map(slice, edges, edges[1:])],
    )
    return out


@entry
def _scan(
    out: np.ndarray, stored: np.ndarray, rows: np.ndarray, vectors: np.ndarray, start: int, choice: np.ndarray
) -> None:
    for at in range(len(rows)):
        row = rows[at]
        coming = rows[min(at + _ROWS_AHEAD, len(rows) - 1)]
        vector = choice[at] if len(choice) else 0
        sums = splat(0.0, LANES)
        for column in range(0, vectors.shape[1], LANES):
            prefetch(stored, coming, start + column)
            sums += load(stored, row, start + column, LANES) * load(vectors, vector, column, LANES)
        out[at] = total(sums)
