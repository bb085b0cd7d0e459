"""The highest values of each query, from blocks of values that are never all in memory at once."""

from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, load, maximum, total

# Values are first compared with the lowest that is kept in runs of this many, as few runs have a higher one.
_RUN = 4 * LANES


class Exclusions(NamedTuple):
    """The labels that query q must not get are ``labels[starts[q] : stops[q]]``, which are sorted."""

    labels: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def none(cls, n_queries: int) -> "Exclusions":
        return cls(np.empty(0, np.int64), *np.zeros((2, n_queries), np.int64))


class Best:
    """For each query, a heap of the `n` best labels so far, with the worst first. Of equals, the earlier is better."""

    def __init__(self, n_queries: int, n: int, exclusions: Exclusions) -> None:
        self._values = np.full((n_queries, n), -np.inf)
        self._labels = np.full((n_queries, n), -1)
        self._exclusions = exclusions

    def offer(self, values: np.ndarray, first_query: int, first_label: int) -> None:
        """Take a block of shape (queries, labels). A query's blocks must come in the order of their labels."""
        own = slice(first_query, first_query + len(values))
        labels, starts, stops = self._exclusions
        _offer(values, first_label, self._values[own], self._labels[own], labels, starts[own], stops[own])

    def result(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the queries, labels and values, query by query and the best first."""
        order = np.lexsort((self._labels, -self._values))
        labels, values = (np.take_along_axis(array, order, 1) for array in (self._labels, self._values))
        found = np.nonzero(labels >= 0)
        return found[0], labels[found], values[found]


@entry
def _offer(
    block: np.ndarray,
    first_label: int,
    values: np.ndarray,
    labels: np.ndarray,
    excluded: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> None:
    n_labels = block.shape[1]
    for query in range(len(block)):
        for first in range(0, n_labels, _RUN):
            if first + _RUN <= n_labels:
                excess = maximum(load(block, query, first, _RUN) - values[query, 0], 0.0)
                if total(excess) == 0:
                    continue
            for column in range(first, min(first + _RUN, n_labels)):
                value = block[query, column]
                label = first_label + column
                if value > values[query, 0] and not _holds(excluded, starts[query], stops[query], label):
                    _replace_worst(values[query], labels[query], value, label)


@inlined
def _holds(labels: np.ndarray, start: int, stop: int, label: int) -> bool:
    """Search a sorted stretch."""
    while start < stop:
        middle = (start + stop) // 2
        if labels[middle] == label:
            return True
        if labels[middle] < label:
            start = middle + 1
        else:
            stop = middle
    return False


@inlined
def _is_worse(value: float, label: int, other_value: float, other_label: int) -> bool:
    return value < other_value or (value == other_value and label > other_label)


@inlined
def _replace_worst(values: np.ndarray, labels: np.ndarray, value: float, label: int) -> None:
    hole = 0
    while 2 * hole + 1 < len(values):
        child = 2 * hole + 1
        if child + 1 < len(values) and _is_worse(
            values[child + 1], labels[child + 1], values[child], labels[child]
        ):
            child += 1
        if not _is_worse(values[child], labels[child], value, label):
            break
        values[hole] = values[child]
        labels[hole] = labels[child]
        hole = child
    values[hole] = value
    labels[hole] = label
