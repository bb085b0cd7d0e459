"""Products of sparse entries with factor rows: the inner loops of every solver."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total, transposed
from tensorly_stream._compiled.state import Floats, IdMatrix, Ints, Matrix, State, compiled

# The widest block of `by_blocks`.
STRIP = 24


class Entries(State):
    """Tensor entries, each naming one factor row per mode by its id. The time mode is last."""

    ids: IdMatrix
    values: Floats

    def __init__(self, length: int, order: int) -> None:
        self.ids = np.zeros((length, order), np.uint32)
        self.values = np.zeros(length)


def by_blocks(body: Callable[..., float]) -> Callable[..., float]:
    """Make a kernel that runs ``body(args, column, lanes)`` across rows of any width and sums the results.

    Each block has a constant number of lanes and so stays in registers, yet one compilation serves all ranks.
    """
    block = inlined(body)

    def blocks(width: int, args: tuple[Any, ...]) -> float:
        result = 0.0
        for column in range(0, width, STRIP):
            if width - column >= STRIP:
                result += block(args, column, STRIP)
            elif width - column == 16:
                result += block(args, column, 16)
            else:
                result += block(args, column, 8)
        return result

    blocks.__qualname__ = f"{body.__qualname__}_blocks"
    return inlined(blocks)


@inlined
def _product(factors: "Factors", ids: np.ndarray, entry: int, mode: int, column: int, lanes: int) -> Any:
    """Multiply the rows that an entry names, except that of `mode`."""
    rows, starts, order = factors.rows, factors.starts, ids.shape[1]
    other = np.uint64(mode == 0)
    product = load(rows, ids[entry, other], starts[other] + column, lanes)
    if order > 2:
        other = np.uint64(1 + (mode <= 1))
        product *= load(rows, ids[entry, other], starts[other] + column, lanes)
        if order > 3:
            other = np.uint64(2 + (mode <= 2))
            product *= load(rows, ids[entry, other], starts[other] + column, lanes)
            for k in range(3, order - 1):
                other = np.uint64(k + (mode <= k))
                product *= load(rows, ids[entry, other], starts[other] + column, lanes)
    return product


@by_blocks
def _scatter(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, entries, start, stop, mode, target = args
    rows, ids, values = factors.rows, entries.ids, entries.values
    energy = 0.0
    for entry in range(np.uint64(start), np.uint64(stop)):
        row, value = ids[entry, np.uint64(mode)], values[entry]
        term = value * _product(factors, ids, entry, mode, column, lanes)
        store(rows, row, target + column, load(rows, row, target + column, lanes) + term)
        energy += value * value
    return energy if column == 0 else 0.0


@by_blocks
def _gather(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, entries, chosen, start, stop, mode, out, row = args
    ids, values = entries.ids, entries.values
    result = load(out, row, column, lanes)
    for position in range(np.uint64(start), np.uint64(stop)):
        entry = chosen[position]
        result += values[entry] * _product(factors, ids, entry, mode, column, lanes)
    store(out, row, column, result)
    return 0.0


@by_blocks
def _value(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, ids, entry, out, row = args
    return total(
        _product(factors, ids, entry, ids.shape[1] - 1, column, lanes) * load(out, row, column, lanes)
    )


@by_blocks
def _subtract_model(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, entries, start, stop = args
    ids, values, last = entries.ids, entries.values, entries.ids.shape[1] - 1
    for entry in range(np.uint64(start), np.uint64(stop)):
        period = load(
            factors.rows, ids[entry, np.uint64(last)], factors.starts[np.uint64(last)] + column, lanes
        )
        values[entry] -= total(_product(factors, ids, entry, last, column, lanes) * period)
    return 0.0


@by_blocks
def _combine(args: tuple[Any, ...], column: int, lanes: int) -> float:
    weights, source, scale, matrix, n_terms, out, row = args
    even, odd = splat(0.0, lanes), splat(0.0, lanes)
    # An odd count runs one row into the padding, which is zero.
    for k in range(0, n_terms, 2):
        even += weights[np.uint64(source), np.uint64(k)] * load(matrix, k, column, lanes)
        odd += weights[np.uint64(source), np.uint64(k + 1)] * load(matrix, k + 1, column, lanes)
    store(out, row, column, load(out, row, column, lanes) + scale * (even + odd))
    return 0.0


@inlined
def add_product(
    out: np.ndarray,
    row: int,
    scale: float,
    weights: np.ndarray,
    source: int,
    matrix: np.ndarray,
    n_terms: int,
) -> None:
    """Add ``scale * weights[source, :n_terms] @ matrix[:n_terms]`` to ``out[row]``."""
    _combine(matrix.shape[1], (weights, np.int64(source), scale, matrix, n_terms, out, np.int64(row)))


@inlined
def load_transposed(matrix: np.ndarray, rows: np.ndarray, i: int, column: int) -> Any:
    """Return the transpose of ``matrix[rows[i : i + 8], column : column + 8]``, as a tuple of vectors."""
    first = np.uint64(i)
    return transposed(
        (
            load(matrix, rows[first], column, LANES),
            load(matrix, rows[first + np.uint64(1)], column, LANES),
            load(matrix, rows[first + np.uint64(2)], column, LANES),
            load(matrix, rows[first + np.uint64(3)], column, LANES),
            load(matrix, rows[first + np.uint64(4)], column, LANES),
            load(matrix, rows[first + np.uint64(5)], column, LANES),
            load(matrix, rows[first + np.uint64(6)], column, LANES),
            load(matrix, rows[first + np.uint64(7)], column, LANES),
        )
    )


class Factors(State):
    """The factor rows of all modes in one array, indexed by id.

    A row of `rows` may hold several versions of a factor row side by side, each `width` wide.
    ``starts[mode]`` is the column of the version that products read.
    """

    rows: Matrix
    starts: Ints
    width: int

    def __init__(self, order: int, width: int, n_versions: int = 1) -> None:
        self.rows = aligned_zeros((0, n_versions * width))
        self.starts = np.zeros(order, np.int64)
        self.width = width

    @compiled
    def scatter(self, entries: Entries, start: int, stop: int, mode: int, target: int) -> float:
        """Add the MTTKRP of a range of entries to the version of `mode` that starts at column `target`.

        Returns the sum of their squared values.
        """
        return _scatter(self.width, (self, entries, start, stop, mode, target))

    @compiled
    def gather(
        self,
        entries: Entries,
        chosen: np.ndarray,
        start: int,
        stop: int,
        mode: int,
        out: np.ndarray,
        row: int,
    ) -> None:
        """Add the MTTKRP of the entries ``chosen[start:stop]``, all of one slice of `mode`, to ``out[row]``."""
        _gather(self.width, (self, entries, chosen, start, stop, mode, out, row))

    @compiled
    def subtract_model(self, entries: Entries, start: int, stop: int) -> None:
        """Subtract the model from a range of entries."""
        _subtract_model(self.width, (self, entries, start, stop))

    @compiled
    def value(self, entries: Entries, entry: int, activity: np.ndarray, row: int) -> float:
        """Return the model's value at an entry's labels, with ``activity[row]`` as the time row."""
        return _value(self.width, (self, entries.ids, np.uint64(entry), activity, row))
