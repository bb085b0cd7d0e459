"""The compiled loops of ALS.

Entries are stored in runs that share their indices in the *head* modes; the other modes are the *leaves*.
A kernel takes the indices and the factors of each group as two tuples, the mode that it computes first.
Tuple lengths and the strip width are constants to the compiler, so a row stays in registers.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._core.jit import entry
from tensorly_stream._core.lanes import LANES, load, splat, store, total

Arrays = tuple[np.ndarray, ...]
Kernel = Callable[..., Any]

_WIDEST_STRIP = 32


def strips(width: int) -> Iterator[tuple[int, int]]:
    """Cut padded rows into ``(column, width)`` strips, so that four compiled widths serve every rank."""
    for column in range(0, width, _WIDEST_STRIP):
        yield column, min(_WIDEST_STRIP, width - column)


def _entry_for(width: int) -> Callable[[Kernel], Kernel]:
    def compile_(function: Kernel) -> Kernel:
        function.__qualname__ = f"{function.__name__}{width}"
        return entry(function)

    return compile_


@cache
def gather(width: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first head mode."""

    @_entry_for(width)
    def gather(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: Arrays,
        head_factors: Arrays,
        leaves: Arrays,
        leaf_factors: Arrays,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            row = splat(0.0, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                term = splat(values[at], width)
                for mode in range(1, len(leaves)):
                    term *= load(leaf_factors[mode], leaves[mode][at], column, width)
                row += term * load(leaf_factors[0], leaves[0][at], column, width)
            for mode in range(1, len(heads)):
                row *= load(head_factors[mode], heads[mode][run], column, width)
            store(out, heads[0][run], column, load(out, heads[0][run], column, width) + row)

    return gather


@cache
def scatter(width: int) -> Kernel:
    """Return the kernel that adds runs ``first:last`` to the MTTKRP of the first leaf mode."""

    @_entry_for(width)
    def scatter(
        out: np.ndarray,
        column: int,
        first: int,
        last: int,
        starts: np.ndarray,
        values: np.ndarray,
        heads: Arrays,
        head_factors: Arrays,
        leaves: Arrays,
        leaf_factors: Arrays,
    ) -> None:
        for run in range(np.uint64(first), np.uint64(last)):
            shared = load(head_factors[0], heads[0][run], column, width)
            for mode in range(1, len(heads)):
                shared *= load(head_factors[mode], heads[mode][run], column, width)
            for at in range(starts[run], starts[run + np.uint64(1)]):
                term = shared
                for mode in range(1, len(leaves)):
                    term *= load(leaf_factors[mode], leaves[mode][at], column, width)
                row = leaves[0][at]
                store(out, row, column, load(out, row, column, width) + term * values[at])

    return scatter


@entry
def descend(rows: np.ndarray, target: np.ndarray, gram: np.ndarray, n_passes: int) -> None:
    """Move `rows` towards the non-negative solution of ``rows @ gram = target`` by coordinate descent."""
    n_rows, width = rows.shape
    # A row's steps depend on each other, so a block of rows takes each step together.
    for first in range(0, n_rows, 32):
        for _ in range(n_passes):
            for component in range(width):
                if gram[component, component] > 0.0:
                    step = 1.0 / gram[component, component]
                    for row in range(first, min(first + 32, n_rows)):
                        fitted = splat(0.0, LANES)
                        for column in range(0, width, LANES):
                            fitted += load(rows, row, column, LANES) * load(gram, component, column, LANES)
                        change = (target[row, component] - total(fitted)) * step
                        rows[row, component] = max(rows[row, component] + change, 0.0)
