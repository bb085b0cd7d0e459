"""The data that a loss is fitted to: cells that add to the sums of the rows that they touch.

All modes' rows are stacked in one matrix, mode 0 first, and a cell names its rows by their *ids* in it. Sums add
across any split of the cells, so the data may as well lie on a cluster.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._core.threads import in_parallel, n_threads_for
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.models.squared.packing import renumber_modes, sorted_cells

Result = TypeVar("Result")

# Numbers in a block of sums that stays in a core's own cache until it is solved.
_BLOCK = 2**17
# Solving a row costs about as much as adding this many cells to it.
_CELLS_PER_ROW = 64
# Cells between two chances for Ctrl-C.
_LONGEST_CALL = 2**20
#: The weights of cells that all count fully.
UNWEIGHTED = np.ones(1)


class Groups(NamedTuple):
    """Cells in the order of one mode's rows. Those of the row with id ``rows[i]`` are ``starts[i]:starts[i + 1]``."""

    rows: np.ndarray
    starts: np.ndarray
    #: Each cell's ids in the other modes.
    ids: np.ndarray
    values: np.ndarray
    #: One for each cell, or one for all.
    weights: np.ndarray


#: ``task(ids, values, rows)`` returns what the cells add to each row (perhaps no columns), and some totals.
CellTask = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
#: ``task(groups, rows)`` returns a row of sums for each group.
GroupTask = Callable[[Groups, np.ndarray], np.ndarray]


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
        sort = partial(sorted_cells, [local[mode] for mode in modes], sizes=[len(used[m]) for m in modes])
        columns, self.values = sort(values)
        self.weights = UNWEIGHTED
        if average and weights is not None:
            totals = sort(weights)[1]
            self.values = self.values / totals
            self.weights = np.minimum(totals, 1.0)
        elif average and len(self.values) < len(values):
            self.values /= sort(np.ones(len(values)))[1]
        self._spans = spans(self.used)
        self.ids = np.empty((len(self.values), len(modes)), np.uint32)
        for mode, column in zip(modes, columns, strict=True):
            np.add(column, np.uint32(self._spans[mode].start), out=self.ids[:, mode])
        self._groups: dict[int, Groups] = {}

    def total(self, task: CellTask, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n = len(self.values)
        # Each part sums up its own copy of the rows.
        n_threads = max(1, min(self._n_threads(n * rows.shape[1]), n // (4 * len(rows) + 1)))
        n_parts = n_threads * (1 + n // (n_threads * max(_LONGEST_CALL, 16 * len(rows))))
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
        groups = self.grouped(mode)
        starts = groups.starts
        row_size = rows.shape[1]
        n_threads = self._n_threads((starts[-1] + len(starts) * _CELLS_PER_ROW) * row_size)
        most = max(len(starts) * row_size // _BLOCK, starts[-1] // _LONGEST_CALL)
        n_parts = n_threads * (1 + most // n_threads)
        if n_parts == 1:
            return [consume(0, task(groups, rows))]
        costs = starts + np.arange(len(starts)) * _CELLS_PER_ROW
        cuts = np.unique(np.searchsorted(costs, np.linspace(0, costs[-1], n_parts + 1))).tolist()
        results: dict[int, Result] = {}
        blocks = iter(list(pairwise(cuts)))

        def work(_: int) -> None:
            try:
                for first, last in blocks:
                    block = groups._replace(rows=groups.rows[first:last], starts=starts[first : last + 1])
                    results[first] = consume(first, task(block, rows))
            finally:  # After Ctrl-C, leave nothing for the other threads.
                list(blocks)

        in_parallel(work, range(n_threads))
        return [results[first] for first in cuts[:-1]]

    def sample(self, n_per_row: int, rng: np.random.Generator) -> Self:
        """Return random cells, about `n_per_row` of each row's or more. If that would be over half, return all."""
        counts = np.concatenate([np.diff(self.grouped(mode).starts) for mode in range(len(self.used))])
        if max(np.minimum(counts[span], n_per_row).sum() for span in self._spans) > len(self.values) / 2:
            return self
        is_chosen = np.empty(len(self.values), bool)
        _choose(is_chosen, self.ids, n_per_row / counts, Random(rng))
        chosen = np.flatnonzero(is_chosen)
        sample = copy(self)
        sample.ids = self.ids[chosen]
        sample.values = self.values[chosen]
        sample.weights = self.weights[chosen] if len(self.weights) > 1 else self.weights
        sample._groups = {}
        return sample

    def reaches_into(self, block: Sequence[int]) -> bool:
        """Tell whether some cell has all its indices below those of `block`."""
        inside = np.concatenate([used < size for used, size in zip(self.used, block, strict=True)])
        return bool(inside[self.ids].all(axis=1).any())

    def nearby(self, most: int) -> Cells:
        return self

    def _n_threads(self, work: float) -> int:
        return n_threads_for(work) if self.threaded else 1

    def grouped(self, mode: int) -> Groups:
        """Return the cells in the order of a mode's rows. They are kept."""
        if mode not in self._groups:
            n_cells, order = self.ids.shape
            span = self._spans[mode]
            groups = Groups(
                rows=np.arange(span.start, span.stop),
                starts=np.zeros(span.stop - span.start + 1, np.int64),
                ids=np.empty((n_cells, order - 1), np.uint32),
                values=np.empty(n_cells),
                weights=self.weights.copy(),
            )
            _group(*groups[1:], span.start, self.ids, self.values, self.weights, mode)
            self._groups[mode] = groups
        return self._groups[mode]


def spans(used: Sequence[np.ndarray]) -> list[slice]:
    """Return where each mode's rows lie among the stacked ones."""
    ends = np.cumsum([len(rows) for rows in used]).tolist()
    return list(map(slice, [0, *ends], ends))


def largest_first(used: Sequence[np.ndarray]) -> list[int]:
    """Return the modes by falling number of rows."""
    return sorted(range(len(used)), key=lambda mode: -len(used[mode]))


@entry
def _choose(is_chosen: np.ndarray, ids: np.ndarray, chances: np.ndarray, random: Random) -> None:
    """Choose each cell with the highest of its rows' chances."""
    for cell in range(len(ids)):
        chance = 0.0
        for mode in range(ids.shape[1]):
            chance = max(chance, chances[ids[cell, mode]])
        is_chosen[cell] = random.uniform() < chance


@entry
def _group(
    starts: np.ndarray,
    out_ids: np.ndarray,
    out_values: np.ndarray,
    out_weights: np.ndarray,
    first_id: int,
    ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    mode: int,
) -> None:
    """Sort cells by counting. Each row's are filled in from its end, which leaves `starts` at their beginning."""
    for cell in range(len(values)):
        starts[ids[cell, mode] - first_id] += 1
    for row in range(1, len(starts)):
        starts[row] += starts[row - 1]
    for cell in range(len(values) - 1, -1, -1):
        row = ids[cell, mode] - first_id
        at = starts[row] = starts[row] - 1
        out_values[at] = values[cell]
        if len(weights) > 1:
            out_weights[at] = weights[cell]
        for other in range(out_ids.shape[1]):
            out_ids[at, other] = ids[cell, other + (other >= mode)]
