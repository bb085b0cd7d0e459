"""Entries in any order, turned into sorted, distinct cells with narrow indices."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import sparse

from tensorly_stream._compiled.jit import entry
from tensorly_stream._core.threads import Part, Result, in_parallel, n_threads_for

#: How many of its largest cells a tensor can name.
N_LARGEST = 65
# Entries from which a sort by counting is worth compiling.
_ENTRIES_FOR_COUNTING = 2**14
# It pays up to so many possible keys for each entry.
_KEYS_PER_ENTRY = 2
# In a pass of NumPy at random, an entry takes as long as this many multiply-adds.
_COST_OF_PASS = 10


def index_type(size: int) -> type[np.unsignedinteger]:
    """Return the narrowest type in which kernels read indices below `size`."""
    return np.uint16 if size <= 2**16 else np.uint32


@np.errstate(over="ignore")
def narrowed(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32 if that changes none, as with counts and ratings. They then crowd the cache less."""
    narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values) else values


def renumber(index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values of `index`, and `index` as positions among them."""
    if size > 16 * len(index):
        used, positions = np.unique(index, return_inverse=True)
        return used.astype(np.intp), positions.astype(index_type(len(used)))
    seen = np.zeros(size, bool)
    seen[index] = True
    used = np.flatnonzero(seen)
    if len(used) == size:
        return used, index.astype(index_type(size))
    position = np.empty(size, index_type(len(used)))
    position[used] = np.arange(len(used))
    return used, position.take(index)


def renumber_modes(
    indices: Sequence[np.ndarray], shape: Sequence[int]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the two results of `renumber`, each as a list by mode."""
    both = _for_each(lambda mode: renumber(indices[mode], shape[mode]), range(len(shape)), len(indices[0]))
    return [used for used, _ in both], [positions for _, positions in both]


def flat_index(indices: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Do what `np.ravel_multi_index` does, in a narrow type."""
    flat = indices[0].astype(index_type(math.prod(shape) + 1), copy=False)
    for index, size in zip(indices[1:], shape[1:], strict=True):
        flat = flat * size + index.astype(flat.dtype, copy=False)
    return flat


def peak_of(values: np.ndarray) -> float:
    """Return the largest magnitude."""
    return float(max(values.max(initial=0.0), -values.min(initial=0.0)))


def largest_of(values: np.ndarray) -> np.ndarray:
    """Return the positions of the `N_LARGEST` largest magnitudes, or of all if there are fewer."""
    if len(values) <= N_LARGEST:
        return np.arange(len(values))
    step = math.isqrt(len(values) // N_LARGEST)
    if step < 16:
        return np.argpartition(np.abs(values), -N_LARGEST)[-N_LARGEST:]
    # They lie in the blocks that have the largest ones.
    starts = np.arange(0, len(values), step)
    heights = np.maximum(np.maximum.reduceat(values, starts), -np.minimum.reduceat(values, starts))
    near = (starts[largest_of(heights), None] + np.arange(step)).ravel()
    near = near[near < len(values)]
    return near[np.argpartition(np.abs(values[near]), -N_LARGEST)[-N_LARGEST:]]


def starts_of_runs(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Flag the entries that differ from the one before in some column."""
    flags = np.zeros(len(columns[0]), bool)
    flags[:1] = True
    for column in columns:
        flags[1:] |= column[1:] != column[:-1]
    return flags


def sorted_cells(
    columns: list[np.ndarray], values: np.ndarray, sizes: Sequence[int], n_keys: int | None = None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Sort entries by their columns, the first one foremost, and add up those of one cell.

    `n_keys` promises that entries which agree in that many columns are in order already.
    """
    if not is_sorted(columns[:n_keys]):
        *columns, values = _sorted_by(columns[:n_keys], sizes[:n_keys], [*columns, values])
    first = starts_of_runs(columns)
    if not first.all():
        starts = np.flatnonzero(first)
        columns = [column[starts] for column in columns]
        values = np.add.reduceat(values, starts)
    # One array type, and so one compilation, whether or not the values are still the user's.
    return columns, np.require(values, np.float64, ["C", "A", "W"])


def averaged_cells(
    columns: list[np.ndarray], values: np.ndarray, sizes: Sequence[int]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Like `sorted_cells`, with the mean of each cell's entries."""
    cells, sums = sorted_cells(columns, values, sizes)
    if len(sums) == len(values):
        return cells, sums
    return cells, sums / sorted_cells(columns, np.ones(len(values)), sizes)[1]


def to_coo(
    columns: list[np.ndarray], values: np.ndarray, shape: tuple[int, ...], fill: float = 0.0
) -> sparse.COO:
    """Return entries with int64 indices as a sparse array.

    Its own sorting overflows where the number of cells passes int64.
    """
    columns, values = sorted_cells([column.view(np.uint64) for column in columns], values, shape)
    return sparse.COO(
        np.array(columns, np.int64), values, shape, has_duplicates=False, sorted=True, fill_value=fill
    )


def is_sorted(columns: Sequence[np.ndarray]) -> bool:
    """Tell whether entries are in order, the first column foremost."""
    is_tied = np.ones(len(columns[0][1:]), bool)
    for column in columns:
        if (is_tied & (column[1:] < column[:-1])).any():
            return False
        is_tied &= column[1:] == column[:-1]
    return True


def _sorted_by(
    keys: Sequence[np.ndarray], sizes: Sequence[int], arrays: list[np.ndarray]
) -> list[np.ndarray]:
    """Return `arrays` in the stable order of `keys`. Where the possible keys are few, count them."""
    n = len(keys[0])
    if n >= _ENTRIES_FOR_COUNTING and math.prod(sizes) <= min(_KEYS_PER_ENTRY * n, 2**31):
        places = flat_index(keys, sizes).astype(np.intp)
        _place_by_counting(places, np.zeros(math.prod(sizes) + 1, np.intp))
        move = partial(_put, places)
    else:
        move = partial(np.take, indices=_sorting_order(keys, sizes))
    return _for_each(move, arrays, n)


def _for_each(task: Callable[[Part], Result], parts: Sequence[Part], n_entries: int) -> list[Result]:
    """Return `task` of each part, which is a pass over all entries. Threads share them if that pays."""
    return (
        in_parallel(task, parts) if n_threads_for(_COST_OF_PASS * n_entries) > 1 else list(map(task, parts))
    )


def _put(places: np.ndarray, array: np.ndarray) -> np.ndarray:
    moved = np.empty_like(array)
    moved[places] = array
    return moved


@entry
def _place_by_counting(keys: np.ndarray, starts: np.ndarray) -> None:
    """Replace each key by its place in sorted order. `starts` has a zero for each possible key, and one more."""
    for key in keys:
        starts[np.uint64(key + 1)] += 1
    for key in range(1, len(starts)):
        starts[key] += starts[key - 1]
    for at in range(len(keys)):
        key = np.uint64(keys[at])
        keys[at] = starts[key]
        starts[key] += 1


def _sorting_order(columns: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Do what `np.lexsort` does, about ten times as fast.

    NumPy sorts plain integers with vector instructions, so each key holds as many columns as fit above
    the entry's position.
    """
    n = len(columns[0])
    if n.bit_length() + max(sizes).bit_length() > 64:
        return np.lexsort(columns[::-1])
    left = list(zip(columns, sizes, strict=True))
    order = None
    while left:
        key = np.arange(n, dtype=np.uint64)
        n_bits = n.bit_length()
        while left and n_bits + left[-1][1].bit_length() <= 64:
            column, size = left.pop()
            key |= np.left_shift(column if order is None else column[order], n_bits, dtype=np.uint64)
            n_bits += size.bit_length()
        key.sort()
        key &= np.uint64(2 ** n.bit_length() - 1)
        order = key.view(np.int64) if order is None else order[key.view(np.int64)]
    assert order is not None
    return order
