"""Products of sparse entries with factor rows: the inner loops of every solver."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total, transposed
from tensorly_stream._compiled.state import Floats, IdMatrix, Ints, Matrix, State, compiled

#: The widest block of `by_blocks`.
STRIP = 24


class IdEntries(State):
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
        column = signed(0)
        while column < width:
            keep_rolled()
            if width - column >= STRIP:
                result += block(args, column, STRIP)
            elif width - column == 16:
                result += block(args, column, 16)
            else:
                result += block(args, column, 8)
            column += STRIP
        return result

    blocks.__qualname__ = f"{body.__qualname__}_blocks"
    return inlined(blocks)


@inlined
def others(factors: "Factors", mode: int, column: int) -> tuple[Any, ...]:
    """Return what `row_product` needs to leave out `mode`, so that a loop looks it up only once."""
    starts = factors.starts
    order = len(factors.starts)
    first = np.uint64(mode == 0)
    second = np.uint64(min(1 + (mode <= 1), order - 1))
    third = np.uint64(min(2 + (mode <= 2), order - 1))
    columns = starts[first] + column, starts[second] + column, starts[third] + column
    return order, factors, (first, second, third), columns, mode, column


@inlined
def row_product(plan: tuple[Any, ...], ids: np.ndarray, entry: int | np.uint64, lanes: int) -> Any:
    """Multiply the rows that an entry names in the `others` of a mode."""
    order, factors, modes, columns, mode, column = plan
    rows = factors.rows
    product = load(rows, ids[entry, modes[0]], columns[0], lanes)
    if order > 2:
        product *= load(rows, ids[entry, modes[1]], columns[1], lanes)
        if order > 3:
            product *= load(rows, ids[entry, modes[2]], columns[2], lanes)
            for k in range(3, order - 1):
                keep_rolled()
                other = np.uint64(k + (mode <= k))
                product *= load(rows, ids[entry, other], factors.starts[other] + column, lanes)
    return product


@inlined
def _scatter_block(args: tuple[Any, ...], order: int, column: int, lanes: int) -> float:
    factors, entries, start, stop, mode, target = args
    rows = factors.rows
    ids = entries.ids
    values = entries.values
    plan = (order, *others(factors, mode, column)[1:])
    energy = 0.0
    for entry in range(np.uint64(start), np.uint64(stop)):
        row = ids[entry, np.uint64(mode)]
        value = values[entry]
        term = value * row_product(plan, ids, entry, lanes)
        store(rows, row, target + column, load(rows, row, target + column, lanes) + term)
        energy += value * value
    return energy if column == 0 else 0.0


@by_blocks
def _scatter(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """With a constant order, the loop has no branch and its pointers fit in the registers."""
    order = len(args[0].starts)
    if order == 3:
        return _scatter_block(args, signed(3), column, lanes)
    if order == 4:
        return _scatter_block(args, signed(4), column, lanes)
    return _scatter_block(args, order, column, lanes)


@by_blocks
def _gather(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, entries, chosen, start, stop, mode, out, row = args
    ids = entries.ids
    values = entries.values
    plan = others(factors, mode, column)
    result = load(out, row, column, lanes)
    for position in range(np.uint64(start), np.uint64(stop)):
        entry = chosen[position]
        result += values[entry] * row_product(plan, ids, entry, lanes)
    store(out, row, column, result)
    return 0.0


@by_blocks
def _value(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, ids, entry, weights, row = args
    last = np.uint64(ids.shape[1] - 1)
    period = load(factors.rows, ids[entry, last], factors.starts[last] + column, lanes)
    weighted = period * load(weights, row, column, lanes)
    return total(row_product(others(factors, ids.shape[1] - 1, column), ids, entry, lanes) * weighted)


@by_blocks
def _subtract_model(args: tuple[Any, ...], column: int, lanes: int) -> float:
    factors, entries, start, stop = args
    ids = entries.ids
    values = entries.values
    last = entries.ids.shape[1] - 1
    plan = others(factors, last, column)
    for entry in range(np.uint64(start), np.uint64(stop)):
        period = load(
            factors.rows, ids[entry, np.uint64(last)], factors.starts[np.uint64(last)] + column, lanes
        )
        values[entry] -= total(row_product(plan, ids, entry, lanes) * period)
    return 0.0


@by_blocks
def _combine(args: tuple[Any, ...], column: int, lanes: int) -> float:
    weights, source, scale, matrix, n_terms, out, row = args
    even = splat(0.0, lanes)
    odd = splat(0.0, lanes)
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
def four_products(
    left: np.ndarray, rows: Any, matrix: np.ndarray, depth: int, column: int, lanes: int
) -> Any:
    """Return a block of ``left[row, :depth] @ matrix[:depth]`` for four rows, which share each load of the matrix."""
    a = b = c = d = splat(0.0, lanes)
    for inner in range(np.uint64(depth)):
        row = load(matrix, inner, column, lanes)
        a += row * left[rows[0], inner]
        b += row * left[rows[1], inner]
        c += row * left[rows[2], inner]
        d += row * left[rows[3], inner]
    return a, b, c, d


@inlined
def copy_rows(
    target: np.ndarray,
    row: int,
    column: int,
    source: np.ndarray,
    first: int,
    start: int,
    shape: tuple[int, int],
) -> None:
    """Copy a block of this shape from ``source[first:, start:]`` to ``target[row:, column:]``."""
    for i in range(shape[0]):
        for k in range(0, shape[1], LANES):
            keep_rolled()
            store(target, row + i, column + k, load(source, first + i, start + k, LANES))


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
    def scatter(self, entries: IdEntries, start: int, stop: int, mode: int, target: int) -> float:
        """Add the MTTKRP of a range of entries to the version of `mode` that starts at column `target`.

        Returns the sum of their squared values.
        """
        return _scatter(self.width, (self, entries, start, stop, mode, target))

    @compiled
    def gather(
        self,
        entries: IdEntries,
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
    def subtract_model(self, entries: IdEntries, start: int, stop: int) -> None:
        """Subtract the model from a range of entries."""
        _subtract_model(self.width, (self, entries, start, stop))

    @compiled
    def value(self, entries: IdEntries, entry: int, weights: np.ndarray, row: int) -> float:
        """Return the model's value at an entry, with ``weights[row]`` as the weights of the components."""
        return _value(self.width, (self, entries.ids, np.uint64(entry), weights, row))
