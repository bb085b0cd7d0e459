"""The data that a loss is fitted to: cells that add to the sums of the rows that they touch.

All modes' rows are stacked in one matrix, mode 0 first, and a cell names its rows by their *ids* in it. Sums add
across any split of the cells, so the data may as well lie on a cluster.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._core.threads import Result, in_parallel, n_threads_for
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.models.groups import (
    MOST_CELLS_AT_ONCE,
    UNWEIGHTED,
    GroupedFibres,
    GroupTask,
    RowGroups,
    grouped,
    grouped_fibres,
    over_groups,
)
from tensorly_stream.models.packing import averaged_cells, renumber_modes, sorted_cells

# A copy of all rows is worth this many cells a row for a further thread, and this many for a chance of Ctrl-C.
_CELLS_PER_ROW_OF_THREAD = 4
_CELLS_PER_ROW_OF_PART = 16

#: ``task(ids, values, rows)`` returns what the cells add to each row (perhaps no columns), and some totals.
CellTask = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Cells(Protocol):
    """What a loss needs of data, wherever that is. Tasks can be pickled, and draw no random numbers."""

    #: For each mode, the sorted indices of the slices that hold a cell. `rows` has a row for each.
    used: list[np.ndarray]

    def total(self, task: CellTask, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the results of `task`, added up over all cells."""

    def by_row(
        self, task: GroupTask, rows: np.ndarray, mode: int, consume: Callable[[int, np.ndarray], Result]
    ) -> list[Result]:
        """Return ``consume(first, sums)`` for ranges of a mode's rows, in order. Threads may call it."""

    def nearby(self, most: int) -> "Cells":
        """Return the same cells as `PackedCells` if they are at most this many, and else as they are."""


class PackedCells:
    """Cells in this process. The entries of one cell add up, or with `average` are averaged.

    With `weights`, each entry is multiplied by its own or, in an average, counts as that much. A cell's weight is then
    that of all its entries, but at most 1.
    """

    def __init__(
        self,
        indices: Sequence[np.ndarray],
        values: np.ndarray,
        shape: Sequence[int],
        average: bool,
        weights: np.ndarray | None = None,
    ) -> None:
        if weights is not None:
            values = values * weights
        if not (average or values.all()):
            kept = np.flatnonzero(values)
            indices = [index[kept] for index in indices]
            values = values[kept]
        used, local = renumber_modes(indices, shape)
        self.used = used
        self.threaded = True
        # The largest mode's rows are then read in order.
        modes = largest_first(self.used)
        columns = [local[mode] for mode in modes]
        sizes = [len(used[mode]) for mode in modes]
        self.weights = UNWEIGHTED
        if average and weights is not None:
            totals = sorted_cells(columns, weights, sizes)[1]
            columns, sums = sorted_cells(columns, values, sizes)
            self.values = sums / totals
            self.weights = np.minimum(totals, 1.0)
        else:
            columns, self.values = (averaged_cells if average else sorted_cells)(columns, values, sizes)
        self._spans = spans(self.used)
        self.ids = np.empty((len(self.values), len(modes)), np.uint32)
        for mode, column in zip(modes, columns, strict=True):
            np.add(column, np.uint32(self._spans[mode].start), out=self.ids[:, mode])
        self._groups: dict[int, RowGroups] = {}

    def total(self, task: CellTask, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n = len(self.values)
        n_threads = n_threads_for(n * rows.shape[1]) if self.threaded else 1
        # Each part sums up its own copy of the rows.
        n_threads = max(1, min(n_threads, n // (_CELLS_PER_ROW_OF_THREAD * len(rows) + 1)))
        part_size = max(MOST_CELLS_AT_ONCE, _CELLS_PER_ROW_OF_PART * len(rows))
        n_parts = n_threads * (1 + n // (n_threads * part_size))
        parts = [slice(n * part // n_parts, n * (part + 1) // n_parts) for part in range(n_parts)]
        results = (
            result
            for first in range(0, n_parts, n_threads)
            for result in in_parallel(
                lambda part: task(self.ids[part], self.values[part], rows), parts[first : first + n_threads]
            )
        )
        by_row, totals = next(results)
        for more_by_row, more_totals in results:
            by_row += more_by_row
            totals += more_totals
        return by_row, totals

    def by_row(
        self, task: GroupTask, rows: np.ndarray, mode: int, consume: Callable[[int, np.ndarray], Result]
    ) -> list[Result]:
        return over_groups(self.grouped(mode), task, rows, consume, self.threaded)

    def sample(self, n_per_row: float, rng: np.random.Generator) -> Self:
        """Return random cells, about `n_per_row` of each row's or more. If that would be over half, return all."""
        counts = np.zeros(self._spans[-1].stop, np.int64)
        _count(counts, self.ids)
        if max(np.minimum(counts[span], n_per_row).sum() for span in self._spans) > len(self.values) / 2:
            return self
        is_chosen = np.empty(len(self.values), bool)
        _choose(is_chosen, self.ids, n_per_row / counts, Random(rng))
        chosen = np.flatnonzero(is_chosen)
        sample = copy(self)
        sample.ids = self.ids.take(chosen, axis=0)
        sample.values = self.values[chosen]
        sample.weights = self.weights[chosen] if len(self.weights) > 1 else self.weights
        sample._groups = {}
        vars(sample).pop("fibres", None)
        return sample

    def reaches_into(self, block: Sequence[int]) -> bool:
        """Tell whether some cell has all its indices below those of `block`."""
        inside = np.concatenate([used < size for used, size in zip(self.used, block, strict=True)])
        return bool(inside[self.ids].all(axis=1).any())

    def nearby(self, most: int) -> Cells:
        return self

    def grouped(self, mode: int) -> RowGroups:
        """Return the cells in the order of a mode's rows. They are kept."""
        if mode not in self._groups:
            self._groups[mode] = grouped(self.ids, self.values, self.weights, mode, self._spans[mode])
        return self._groups[mode]

    @cached_property
    def fibres(self) -> GroupedFibres | None:
        """The cells by their fibres along the largest mode, if those are long."""
        return grouped_fibres(self.ids, self.values, self.weights, self._spans)


def spans(used: Sequence[np.ndarray]) -> list[slice]:
    """Return where each mode's rows lie among the stacked ones."""
    ends = np.cumsum([len(rows) for rows in used]).tolist()
    return list(map(slice, [0, *ends], ends))


def largest_first(used: Sequence[np.ndarray]) -> list[int]:
    """Return the modes by falling number of rows."""
    return sorted(range(len(used)), key=lambda mode: -len(used[mode]))


@entry
def _count(counts: np.ndarray, ids: np.ndarray) -> None:
    """Add to each row's count the number of its cells."""
    for cell in range(len(ids)):
        for mode in range(ids.shape[1]):
            counts[ids[cell, mode]] += 1


@entry
def _choose(is_chosen: np.ndarray, ids: np.ndarray, chances: np.ndarray, random: Random) -> None:
    """Choose each cell with the highest of its rows' chances."""
    for cell in range(len(ids)):
        chance = 0.0
        for mode in range(ids.shape[1]):
            chance = max(chance, chances[ids[cell, mode]])
        is_chosen[cell] = random.uniform() < chance
