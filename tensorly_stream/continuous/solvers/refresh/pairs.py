"""One pass over the cells in place of two: for a mode with few labels, and for time.

With ``g`` the product of a cell's rows in the remaining modes, the pass adds up for each label ``j`` and period ``p``::

    Y[j, p] = sum of value * g over their cells              (labels x periods x width)

The mode's MTTKRP is then ``sum(Y[j, p] * T[p] for p)``. Once its rows ``B`` are solved, that of time is
``sum(Y[j, p] * B[j] for j)``. This is a dimension tree (Phan, Tichavsky and Cichocki, 2013).
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled, prefetch
from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store
from tensorly_stream._compiled.state import Ids, Matrix, State, compiled, expanded, resized
from tensorly_stream._core.archive import require
from tensorly_stream._numerics.products import Factors, IdEntries, by_blocks
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.solvers.refresh.constants import CELLS_PER_PAIR, MOST_PAIRS
from tensorly_stream.continuous.window.window import Window

# The pair of an entry is looked up this many entries early. Until its address is known, later loads would wait.
_ENTRIES_AHEAD = 16


@inlined
def _add_block(args: tuple[Any, ...], order: int, column: int, lanes: int) -> float:
    pairs, window, entries, start, stop = args
    rows = pairs.factors.rows
    sums = pairs.sums
    coming = pairs.coming
    usage = window.modes.usage
    n_periods = window.n_periods
    ids = entries.ids
    values = entries.values
    time = np.uint64(order - 1)
    mode = np.uint64(pairs.mode)
    first = np.uint64(mode == 0)
    version = pairs.factors.starts[first] + column
    for entry in range(np.uint64(start), np.uint64(min(start + _ENTRIES_AHEAD, stop))):
        keep_rolled()
        coming[entry % np.uint64(_ENTRIES_AHEAD)] = (usage[ids[entry, mode]].place - 1) * n_periods + ids[
            entry, time
        ]
    energy = 0.0
    for entry in range(np.uint64(start), np.uint64(stop)):
        keep_rolled()
        turn = entry % np.uint64(_ENTRIES_AHEAD)
        pair = coming[turn]
        later = np.uint64(min(signed(entry) + _ENTRIES_AHEAD, stop - 1))
        later_pair = coming[turn] = (usage[ids[later, mode]].place - 1) * n_periods + ids[later, time]
        prefetch(sums, later_pair, column)
        value = values[entry]
        product = load(rows, ids[entry, first], version, lanes)
        for number in range(1, order - 2):
            keep_rolled()
            product *= load(rows, ids[entry, np.uint64(number + (number >= mode))], version, lanes)
        store(sums, pair, column, load(sums, pair, column, lanes) + value * product)
        energy += value * value
    return energy if column == 0 else 0.0


@by_blocks
def _add(args: tuple[Any, ...], column: int, lanes: int) -> float:
    order = args[2].ids.shape[1]
    return (
        _add_block(args, signed(3), column, lanes) if order == 3 else _add_block(args, order, column, lanes)
    )


@by_blocks
def _contract(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """For each id in `own`, sum over those in `others`. Their `steps` are the strides of `sums`."""
    sums, rows, own, others, steps, source, target = args
    for i in range(len(own)):
        result = splat(0.0, lanes)
        for j in range(len(others)):
            keep_rolled()
            pair = i * steps[0] + j * steps[1]
            result += load(sums, pair, column, lanes) * load(
                rows, others[np.uint64(j)], source + column, lanes
            )
        store(rows, own[np.uint64(i)], target + column, result)
    return 0.0


class Pairs(State):
    """``Y`` is the start of `sums`, with the first `n_labels` live labels of `mode`. It is not in use if that is 0."""

    factors: Factors
    sums: Matrix
    coming: Ids
    mode: int
    n_labels: int

    def __init__(self, factors: Factors) -> None:
        self.factors = factors
        self.sums = aligned_zeros((0, factors.width))
        self.coming = np.zeros(_ENTRIES_AHEAD, np.uint32)

    def make_room(self, window: Window) -> None:
        n_used = self.n_labels * window.n_periods
        size = max(min(len(window.cells.books) // CELLS_PER_PAIR, MOST_PAIRS), n_used)
        if size != len(self.sums):
            self.sums = resized(self.sums, size, n_used)

    def keep(self, cache: Cache) -> None:
        window = cache.window
        n_modes = len(window.modes.sizes) - 1
        cache.numbers("pairs", self, mode=(0, n_modes), n_labels=(0, MOST_PAIRS // window.n_periods + 1))
        is_possible = n_modes > 1 and self.n_labels == window.modes.n_live[self.mode]
        require(is_possible or not self.n_labels, "the sums by label and period do not match the labels")
        self.make_room(window)
        cache.array("pairs.sums", self.sums[: self.n_labels * window.n_periods])

    @expanded
    def has_room(self, window: Window) -> bool:
        return len(self.sums) >= min(len(window.cells.books) // CELLS_PER_PAIR, MOST_PAIRS)

    @compiled
    def begin(self, window: Window) -> None:
        """Take the last mode for which the sums pay, and zero them. If there is none, `mode` is the last label mode."""
        n_live = window.modes.n_live
        n_most = min(window.cells.size // CELLS_PER_PAIR, MOST_PAIRS)
        self.mode = len(n_live) - 2
        self.n_labels = 0
        for mode in range(len(n_live) - 1):
            if n_live[mode] * window.n_periods <= n_most and len(n_live) > 2:
                self.mode = mode
                self.n_labels = n_live[mode]
        for pair in range(self.n_labels * window.n_periods):
            for column in range(0, self.factors.width, LANES):
                keep_rolled()
                store(self.sums, pair, column, splat(0.0, LANES))

    @compiled
    def add(self, window: Window, entries: IdEntries, start: int, stop: int) -> float:
        """Add a range of entries, and return the sum of their squared values."""
        return _add(self.factors.width, (self, window, entries, start, stop))

    @compiled
    def contract(self, window: Window, mode: int, target: int) -> None:
        """Write the MTTKRP of this mode or of time to the version of its rows that starts at column `target`."""
        factors = self.factors
        time = len(factors.starts) - 1
        labels = window.modes.live[self.mode, : self.n_labels]
        periods = window.modes.live[time, : window.n_periods]
        if mode == time:
            plan = periods, labels, (1, window.n_periods), factors.starts[self.mode]
        else:
            plan = labels, periods, (window.n_periods, 1), factors.starts[time]
        _contract(factors.width, (self.sums, factors.rows, *plan, target))
