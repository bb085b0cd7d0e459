"""What the history sees of the components at one moment.

A component's *signature* is, for each mode but time, its column with unit norm. A long column is folded into
`SKETCH_SIZE` numbers by a count sketch (Charikar, Chen and Farach-Colton, 2002), which keeps cosines. So a signature
has one size, however many labels there are.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import compact_entry, inlined, signed
from tensorly_stream._compiled.lanes import LANES, load, maximum, minimum, padded, splat, store, total
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.events.clock import Time

#: The numbers in a signature, for each mode.
SKETCH_SIZE = 128
#: How many leading labels are noted for each mode.
N_LEADING = 3
# A label past the first `SKETCH_SIZE` is spread over four numbers, so that one collision cannot make two labels alike.
_N_HASHES = 4
# As in `describe`, a leading label has at least this share of the largest loading.
_LEAST_SHARE = 0.05


class Snapshot(NamedTuple):
    """The decomposition at one moment, with the largest loading of each column positive."""

    #: Of shape (n_modes, SKETCH_SIZE, rank). A component that is zero has zeros.
    signatures: np.ndarray
    #: The indices of the leading labels, or -1. Of shape (rank, n_modes, N_LEADING).
    leading: np.ndarray
    #: The weight times the time factor. Of shape (n_periods, rank).
    activity: np.ndarray


class Sight(NamedTuple):
    """A copy of the factors at one moment, which takes a time that follows the labels of the window alone."""

    clock: Time
    #: For each mode but time, the indices of the live labels, and their rows.
    indices: list[np.ndarray]
    rows: list[np.ndarray]
    time_factor: np.ndarray

    @classmethod
    def of(cls, engine: Engine) -> "Sight":
        modes = engine.window.modes
        n_modes = len(engine.layout.modes)
        indices = [modes.to_indices_of(mode, modes.live_of(mode)) for mode in range(n_modes)]
        return cls(engine.clock, indices, list(map(engine.live_rows, range(n_modes))), engine.rows(n_modes))

    def snapshot(self) -> Snapshot:
        rank = self.time_factor.shape[1]
        width = padded(rank)
        n_modes = len(self.rows)
        sketches = np.zeros((n_modes, SKETCH_SIZE, width))
        leading = np.full((n_modes, width, N_LEADING), -1, np.int32)
        loadings = np.full((n_modes, N_LEADING, width), _LEAST_SHARE)
        norms = np.empty((n_modes, 2, width))
        for mode, indices in enumerate(self.indices):
            rows = np.zeros((len(indices), width))
            rows[:, :rank] = self.rows[mode]
            _describe(rows, indices, sketches[mode], leading[mode], loadings[mode], norms[mode])
        activity = self.time_factor * norms[:, 0, :rank].prod(axis=0)
        return Snapshot(sketches[:, :, :rank], leading[:, :rank].transpose(1, 0, 2), activity)


@compact_entry
def _describe(
    rows: np.ndarray,
    indices: np.ndarray,
    sketch: np.ndarray,
    leading: np.ndarray,
    loadings: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Fill in one mode. ``norms[0]`` gets the columns' norms, with the signs of their largest entries."""
    for column in range(0, rows.shape[1], LANES):
        units = _units(rows, column, norms)
        squares = splat(0.0, LANES)
        for row in range(len(rows)):
            keep_rolled()
            own = load(rows, row, column, LANES) * units
            store(rows, row, column, own)
            squares += own * own
            _fold(sketch, indices[row], column, own)
            if total(maximum(own - load(loadings, N_LEADING - 1, column, LANES), 0.0)):
                _lead(leading, loadings, indices[row], rows[row], column)
        store(norms, 1, column, squares)
        for k in range(column, column + LANES):
            keep_rolled()
            norms[0, k] *= np.sqrt(norms[1, k])
        _normalize(sketch, column, norms)


@inlined
def _units(rows: np.ndarray, column: int, norms: np.ndarray) -> Any:
    """Set ``norms[0]`` to the largest entry of each of `LANES` columns, and return its inverse, or 0."""
    highest = lowest = splat(0.0, LANES)
    for row in range(len(rows)):
        keep_rolled()
        highest = maximum(highest, load(rows, row, column, LANES))
        lowest = minimum(lowest, load(rows, row, column, LANES))
    store(norms, 0, column, highest)
    store(norms, 1, column, lowest)
    for k in range(column, column + LANES):
        keep_rolled()
        largest = norms[0, k] = norms[1, k] if norms[0, k] < -norms[1, k] else norms[0, k]
        norms[1, k] = 1.0 / largest if abs(largest) > VANISHED else 0.0
    return load(norms, 1, column, LANES)


@inlined
def _fold(sketch: np.ndarray, index: int, column: int, loadings: Any) -> None:
    """Add a label's loadings to the sketch."""
    if index < SKETCH_SIZE:
        store(sketch, index, column, load(sketch, index, column, LANES) + loadings)
        return
    state = np.uint64(index)
    for _ in range(_N_HASHES):
        state = (state ^ (state >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
        bits = signed(state >> np.uint64(56))
        weight = (1 - 2 * (bits // SKETCH_SIZE)) / np.sqrt(_N_HASHES)
        place = bits % SKETCH_SIZE
        store(sketch, place, column, load(sketch, place, column, LANES) + weight * loadings)


@inlined
def _lead(leading: np.ndarray, loadings: np.ndarray, index: int, row: np.ndarray, column: int) -> None:
    """Insert a label into the short sorted lists of `LANES` columns."""
    for k in range(column, column + LANES):
        keep_rolled()
        place = N_LEADING
        while place and row[k] > loadings[place - 1, k]:
            keep_rolled()
            place -= 1
            if place + 1 < N_LEADING:
                leading[k, place + 1] = leading[k, place]
                loadings[place + 1, k] = loadings[place, k]
            leading[k, place] = index
            loadings[place, k] = row[k]


@inlined
def _normalize(sketch: np.ndarray, column: int, norms: np.ndarray) -> None:
    """Give `LANES` columns unit norm, with ``norms[1]`` as scratch."""
    squares = splat(0.0, LANES)
    for place in range(SKETCH_SIZE):
        keep_rolled()
        squares += load(sketch, place, column, LANES) * load(sketch, place, column, LANES)
    store(norms, 1, column, squares)
    for k in range(column, column + LANES):
        keep_rolled()
        norms[1, k] = 1.0 / np.sqrt(norms[1, k]) if norms[1, k] > 0 else 0.0
    for place in range(SKETCH_SIZE):
        keep_rolled()
        store(sketch, place, column, load(sketch, place, column, LANES) * load(norms, 1, column, LANES))
