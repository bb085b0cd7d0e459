"""From the tables of `recommend` to indices, and back."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import is_number, show
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.values import read_indices
from tensorly_stream.ranking.best import Exclusions

# Up to so many labels are looked up one by one, and more once for each distinct one.
_FEW = 100


class Mode(NamedTuple):
    """A mode whose labels can be asked about."""

    name: Hashable
    size: int
    #: None if the mode has row indices in place of labels.
    labels: Labels | None

    def read(self, table: Table, column: Hashable) -> "Named":
        if self.labels is None:
            return Named(read_indices(table, column, self.size), [])
        return Named(*self.labels.plan(table, column))

    def column(self, indices: np.ndarray, unknown: list[Any]) -> Any:
        """Return the labels of some indices, as `Named` has them, for a DataFrame."""
        if self.labels is None:
            return indices
        if len(indices) <= _FEW:
            return pd.Index(self.labels.named(indices.tolist(), unknown), tupleize_cols=False).array
        codes, used = pd.factorize(indices)
        return pd.Index(self.labels.named(used.tolist(), unknown), tupleize_cols=False).array.take(codes)


class Named(NamedTuple):
    """A column of labels. Those that the model does not know are numbered on from the size of their mode."""

    indices: np.ndarray
    unknown: list[Any]


def mode_number(modes: Sequence[Mode], mode: Any) -> int:
    """Return the position of a mode, which is given by its name or else by its position."""
    names = [each.name for each in modes]
    if isinstance(mode, Hashable) and not isinstance(mode, bool) and mode in names:
        return names.index(mode)
    if is_number(mode) and isinstance(mode, Integral) and -len(modes) <= int(mode) < len(modes):
        return int(mode) % len(modes)
    raise ValueError(f"mode must be one of {names}, or its position, not {show(mode)}.")


def columns_of(table: Table, modes: Sequence[Mode], target: int) -> dict[int, Hashable]:
    """Return the column of each mode that a table has.

    An array has a column for each mode in their order, or for each but the target.
    """
    if named := {number: mode.name for number, mode in enumerate(modes) if table.has(mode.name)}:
        return named
    numbers = [*range(len(modes))]
    if table.index is None and table.names == numbers[:-1]:
        return dict(zip(numbers[:target] + numbers[target + 1 :], table.names, strict=True))
    return {number: number for number in numbers if table.has(number)}


def read_exclusions(
    exclude: Any, modes: Sequence[Mode], target: int, asked: dict[int, Named], n_queries: int
) -> Exclusions:
    """Return what each query must not get: the target's labels in the rows that agree with it in the modes of both."""
    table = Table({} if exclude is None else exclude)
    if not table.n_rows:
        return Exclusions.none(n_queries)
    columns = columns_of(table, modes, target)
    labels = modes[target].read(table, columns.get(target, modes[target].name)).indices
    # Queries and rows that agree get one key. The queries come first.
    keys = np.zeros(n_queries + table.n_rows, np.int64)
    for number in asked.keys() & columns.keys():
        mode = modes[number]
        own = asked[number]
        indices = _numbered_like(mode.read(table, columns[number]), own, mode.size)
        n_values = mode.size + len(own.unknown) + 1
        keys = pd.factorize(keys * n_values + np.concatenate([own.indices, indices]))[0]
    query_keys = keys[:n_queries]
    row_keys = keys[n_queries:]
    size = modes[target].size
    is_asked = (row_keys <= query_keys.max(initial=-1)) & (labels < size)
    row_keys, labels = np.divmod(np.sort(row_keys[is_asked] * size + labels[is_asked]), size)
    return Exclusions(labels, row_keys.searchsorted(query_keys), row_keys.searchsorted(query_keys, "right"))


def _numbered_like(named: Named, other: Named, size: int) -> np.ndarray:
    """Give unknown labels the numbers that they have in `other`, or else the one after its last."""
    numbers = {label: number for number, label in enumerate(other.unknown, size)}
    renumbered = np.array([numbers.get(label, size + len(numbers)) for label in named.unknown], np.int64)
    indices = named.indices.astype(np.int64)
    is_unknown = named.indices >= size
    indices[is_unknown] = renumbered[indices[is_unknown] - size]
    return indices
