"""The equations of `LANES` rows at once. The package's docstring has them.

One row's solve is a chain of dependent steps, and each row has a system of its own. So the rows stand side by side:
every number is a vector with a place for each row, and the code reads as that for a single one.

With the system ``A = L @ diag(d) @ L.T`` and ``y = inverse(L) @ rhs``, one pass from the last lane back to the first
gives the solution and the inverse (Takahashi's equations)::

    x[i]    = y[i] / d[i]     - sum(L[k, i] * x[k]    for k > i)
    C[i, j] = (i == j) / d[i] - sum(L[k, i] * C[k, j] for k > i)
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, flush, load, maximum, padded, splat, store
from tensorly_stream._compiled.state import Ids, Matrix, State, compiled, expanded
from tensorly_stream._numerics.products import load_transposed
from tensorly_stream._numerics.tolerances import ROUNDING, VANISHED
from tensorly_stream.models.missing.sums import diagonal_at, line_of, n_pairs, row_length

# The columns that one pass of `_take_off` keeps in registers.
_PANEL = 4
# The passes of coordinate descent for a non-negative row.
_DESCENT_PASSES = 10


@inlined
def get(numbers: np.ndarray, at: int) -> Any:
    """Return one number of all rows."""
    return load(numbers, at, 0, LANES)


@inlined
def put(numbers: np.ndarray, at: int, vector: Any) -> None:
    """Set one number of all rows."""
    store(numbers, at, 0, vector)


@inlined
def _inverse(pivot: Any, floor: Any) -> Any:
    """Return ``1 / pivot``, or 0 where that is not above `floor`."""
    inverse = 1.0 / maximum(pivot, VANISHED)
    return inverse * (flush(maximum(pivot, 0.0), maximum(floor, VANISHED)) * inverse)


@kernel
def _read(numbers: np.ndarray, matrix: np.ndarray, lines: np.ndarray) -> None:
    """Fill `numbers` with some `lines` of a matrix, one for each place."""
    for column in range(0, len(numbers), LANES):
        tile = load_transposed(matrix, lines, 0, column)
        for k in range(LANES):
            put(numbers, column + k, tile[k])


@kernel
def _take_off(square: np.ndarray, line: int, column: int, weights: np.ndarray, first: int, last: int) -> None:
    """From ``square[line, column:]``, take the lines ``first:last`` times their `weights`."""
    for at in range(column * LANES, (len(square) + 1) * LANES, _PANEL * LANES):
        a = load(square, line, at, LANES)
        b = load(square, line, at + LANES, LANES)
        c = load(square, line, at + 2 * LANES, LANES)
        d = load(square, line, at + 3 * LANES, LANES)
        for k in range(first, last):
            keep_rolled()
            weight = get(weights, k)
            a -= weight * load(square, k, at, LANES)
            b -= weight * load(square, k, at + LANES, LANES)
            c -= weight * load(square, k, at + 2 * LANES, LANES)
            d -= weight * load(square, k, at + 3 * LANES, LANES)
        store(square, line, at, a)
        store(square, line, at + LANES, b)
        store(square, line, at + 2 * LANES, c)
        store(square, line, at + 3 * LANES, d)


class RowBlock(State):
    """Up to `LANES` rows, transposed: ``means[i, place]`` is lane `i` of the row in that place."""

    n_lanes: int
    n_rows: int
    rows: Ids
    #: Where the line `b` begins in `sums`.
    line: int
    sums: Matrix
    means: Matrix
    #: Their triangles.
    covariances: Matrix
    #: ``b - G @ m``.
    slopes: Matrix
    inverse_pivots: Matrix
    #: Each has one number of each row. `counted` is 1 for a place in use.
    levels: Matrix
    anchors: Matrix
    counted: Matrix
    errors: Matrix

    #: The upper half of the system, with the right-hand side as a further column. It is inverted in place.
    square: Matrix
    #: Both halves, for the descent.
    system: Matrix
    gradient: Matrix
    work: Matrix
    places: Ids
    counting: Ids

    def __init__(self, n_lanes: int) -> None:
        self.n_lanes = n_lanes
        self.line = line_of(n_lanes).start
        self.sums = aligned_zeros((row_length(n_lanes), LANES))
        self.covariances = aligned_zeros((padded(n_pairs(n_lanes)), LANES))
        lines = aligned_zeros((5, padded(n_lanes), LANES))
        self.means, self.slopes, self.inverse_pivots, self.gradient, self.work = lines
        self.levels, self.anchors, self.counted, self.errors = np.zeros((4, 1, LANES))
        self.square, self.system = aligned_zeros((2, n_lanes, (n_lanes + _PANEL) * LANES))
        self.rows, self.places = np.zeros((2, LANES), np.uint32)
        self.counting = np.arange(len(self.covariances), dtype=np.uint32)

    @expanded
    def add(self, row: int, anchor: float) -> None:
        """Give the next place to a row."""
        self.rows[self.n_rows] = row
        self.anchors[0, self.n_rows] = anchor
        self.n_rows += 1

    @compiled
    def fill(self, means: np.ndarray, levels: np.ndarray) -> None:
        """Read the rows' means and levels. Places that are left over repeat the last row, and do not count."""
        for place in range(LANES):
            source = min(place, self.n_rows - 1)
            self.rows[place] = self.rows[source]
            self.anchors[0, place] = self.anchors[0, source]
            self.levels[0, place] = levels[self.rows[place]]
            self.counted[0, place] = place == source
        _read(self.means, means, self.rows)

    @compiled
    def read_sums(self, sums: np.ndarray, at: int) -> None:
        """Read the rows' sums, which are those from ``sums[at]`` on."""
        for place in range(LANES):
            self.places[place] = at + min(place, self.n_rows - 1)
        _read(self.sums, sums, self.places)

    @compiled
    def read_covariances(self, covariances: np.ndarray) -> None:
        _read(self.covariances, covariances, self.rows)

    @compiled
    def write(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Write one of the block's matrices to the rows' own lines of `out`."""
        for column in range(0, len(numbers), LANES):
            tile = load_transposed(numbers, self.counting, column, 0)
            for place in range(LANES):
                store(out, self.rows[place], column, tile[place])

    @compiled
    def begin(self, precision: np.ndarray) -> None:
        """Make the equations those of the prior alone. They are for the rows' distance from its centre."""
        for i in range(np.uint64(self.n_lanes)):
            for j in range(i, np.uint64(self.n_lanes)):
                keep_rolled()
                store(self.square, i, j * np.uint64(LANES), splat(precision[i, j], LANES))
            store(self.square, i, self.n_lanes * LANES, splat(0.0, LANES))

    @compiled
    def add_sums(self, centre: np.ndarray, alive: np.ndarray) -> None:
        """Add `sums` to the equations of the lanes that are `alive`."""
        square = self.square
        rhs = self.n_lanes * LANES
        levels = get(self.levels, 0)
        for i in range(self.n_lanes):
            put(self.slopes, i, get(self.sums, self.line + i))
            put(self.work, i, splat(centre[i] * alive[i], LANES))
        self._take_products()
        for i in range(self.n_lanes):
            if alive[i]:
                store(square, i, rhs, load(square, i, rhs, LANES) + levels * get(self.slopes, i))
                first = diagonal_at(i) - i
                for j in range(i + 1):
                    keep_rolled()
                    term = get(self.sums, first + j) * alive[np.uint64(j)]
                    store(square, j, i * LANES, load(square, j, i * LANES, LANES) + levels * term)

    @compiled
    def _take_products(self) -> None:
        """Take ``G @ work`` from `slopes`."""
        for i in range(self.n_lanes):
            first = diagonal_at(i) - i
            own = get(self.work, i)
            slope = get(self.slopes, i) - get(self.sums, first + i) * own
            for j in range(i):
                keep_rolled()
                product = get(self.sums, first + j)
                slope -= product * get(self.work, j)
                put(self.slopes, j, get(self.slopes, j) - product * own)
            put(self.slopes, i, slope)

    @compiled
    def invert(self) -> None:
        """Set `covariances`, and leave the solution in the last column. Lanes that depend on earlier ones get 0."""
        square = self.square
        weights = self.work
        n_lanes = self.n_lanes
        for i in range(n_lanes):
            diagonal = load(square, i, i * LANES, LANES)
            for k in range(i):
                keep_rolled()
                put(weights, k, load(square, k, i * LANES, LANES) * get(self.inverse_pivots, k))
            _take_off(square, i, i, weights, 0, i)
            put(self.inverse_pivots, i, _inverse(load(square, i, i * LANES, LANES), ROUNDING * diagonal))
        for i in range(n_lanes - 1, -1, -1):
            inverse = get(self.inverse_pivots, i)
            for k in range(i + 1, n_lanes):
                keep_rolled()
                put(weights, k, load(square, i, k * LANES, LANES) * inverse)
                store(square, i, k * LANES, splat(0.0, LANES))
            store(square, i, n_lanes * LANES, load(square, i, n_lanes * LANES, LANES) * inverse)
            _take_off(square, i, i + 1, weights, i + 1, n_lanes)
            variance = inverse
            for k in range(i + 1, n_lanes):
                keep_rolled()
                covariance = load(square, i, k * LANES, LANES)
                variance -= covariance * get(weights, k)
                store(square, k, i * LANES, covariance)
                put(self.covariances, diagonal_at(k) - k + i, covariance)
            store(square, i, i * LANES, variance)
            put(self.covariances, diagonal_at(i), variance)

    @compiled
    def descend(self, centre: np.ndarray, alive: np.ndarray) -> None:
        """Move `means` towards the best non-negative ones. This must come before `invert`."""
        system = self.system
        gradient = self.gradient
        n_lanes = self.n_lanes
        for i in range(n_lanes):
            slope = load(self.square, i, n_lanes * LANES, LANES)
            for j in range(n_lanes):
                keep_rolled()
                entry = load(self.square, min(i, j), max(i, j) * LANES, LANES)
                store(system, i, j * LANES, entry)
                slope -= entry * (get(self.means, j) - centre[j] * alive[j])
            put(gradient, i, slope)
            put(self.work, i, _inverse(load(system, i, i * LANES, LANES), splat(0.0, LANES)))
        for _ in range(_DESCENT_PASSES):
            for i in range(n_lanes):
                old = get(self.means, i)
                new = maximum(old + get(gradient, i) * get(self.work, i), 0.0)
                put(self.means, i, new)
                for j in range(n_lanes):
                    keep_rolled()
                    put(gradient, j, get(gradient, j) - (new - old) * load(system, i, j * LANES, LANES))

    @compiled
    def take_solution(self, centre: np.ndarray, alive: np.ndarray, non_negative: int) -> None:
        """After `invert`, make `means` the exact ones, in the rows where those are allowed."""
        exact = self.work
        for i in range(self.n_lanes):
            put(exact, i, (load(self.square, i, self.n_lanes * LANES, LANES) + centre[i]) * alive[i])
            if not non_negative:
                put(self.means, i, get(exact, i))
        for place in range(self.n_rows if non_negative else 0):
            least = 0.0
            for i in range(self.n_lanes):
                least = min(least, exact[i, place])
            for i in range(self.n_lanes if least >= 0.0 else 0):
                self.means[i, place] = exact[i, place]

    @compiled
    def measure(self, lead: int) -> None:
        """Set `slopes`, and in `errors` how far the expected squared residuals lie above those at the anchors."""
        anchors = get(self.anchors, 0)
        steps = self.work
        change = splat(0.0, LANES)
        for i in range(self.n_lanes):
            step = get(self.means, i) - anchors * (1.0 if i == lead else 0.0)
            with_lead = get(self.sums, diagonal_at(max(i, lead)) - abs(i - lead))
            slope = get(self.sums, self.line + i) - with_lead * anchors
            put(steps, i, step)
            put(self.slopes, i, slope)
            change -= slope * step
        self._take_products()
        for i in range(self.n_lanes):
            diagonal = diagonal_at(i)
            spread = splat(0.0, LANES)
            for pair in range(diagonal - i, diagonal):
                keep_rolled()
                spread += get(self.sums, pair) * get(self.covariances, pair)
            spread = 2.0 * spread + get(self.sums, diagonal) * get(self.covariances, diagonal)
            change += spread - get(self.slopes, i) * get(steps, i)
        put(self.errors, 0, change)
