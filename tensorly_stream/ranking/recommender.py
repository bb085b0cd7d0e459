"""The best labels of one mode, by a CP model.

A query fixes a row of each other mode, or the sum of its rows. With ``q`` their product times the weights, label ``i``
has the value ``factor[i] @ q``.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_int, show
from tensorly_stream._core.estimator import Estimator
from tensorly_stream._core.limits import MAX_FORECAST_ROWS
from tensorly_stream._core.results import result_table
from tensorly_stream._inputs.tables import Table
from tensorly_stream.ranking.best import Best, Exclusions
from tensorly_stream.ranking.queries import Mode, Named, columns_of, mode_number, read_exclusions

# From this many queries on, it pays to copy the factor out of the model.
_MANY_QUERIES = 12
# The labels and queries of a block of values, which stays in the processor's cache.
_BLOCK_LABELS = 1024
_BLOCK_QUERIES = 64


class Rankable(ABC):
    """What `recommend` needs of a model.

    Attributes
    ----------
    modes : list of Mode
    other_columns : list
        Further columns of a query that bear on its values.
    """

    modes: list[Mode]
    other_columns: list[Hashable]

    @abstractmethod
    def rows(self, mode: int, indices: np.ndarray) -> np.ndarray:
        """Return rows of a factor, in any scale that `weights` makes up for. Those past its end are unknown labels."""

    @abstractmethod
    def products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        """Return a whole factor times a vector."""

    @abstractmethod
    def weights(self, table: Table) -> np.ndarray:
        """Return the components' weights for each query, with shape (n_queries, rank)."""

    def predicted(self, table: Table, asked: dict[int, Named], target: int) -> dict[int, Any]:
        """Return a call that gives the values, by the position of each query whose values are not the factors'."""
        return {}


class Recommender(Estimator):
    """Gives an estimator `recommend` and `similar`."""

    @abstractmethod
    def _rankable(self) -> Rankable:
        """Return the fitted model, or refuse."""

    def recommend(self, X: Any, mode: Hashable, n: int = 10, exclude: Any = None) -> pd.DataFrame:
        """For each row of `X`, list the labels of one mode that have the highest `predict`.

        Parameters
        ----------
        X : table
            Each row names a label in the other modes, such as a user. A mode that it omits is summed over. As in
            `predict`, an unknown label gives values of 0, or with ``absent="missing"`` stands for an average one,
            and `ContinuousCP` answers for the latest period unless there is a time column.
        mode : name or int
            The mode to choose from, such as the items.
        n : int, default 10
            How many labels for each row, as far as there are so many.
        exclude : table, optional
            Cells to leave out, such as what each user has already. It has a column for `mode`. A row of it applies
            to the rows of `X` that agree with it in all modes that both tables have.

        Returns
        -------
        DataFrame
            The modes that `X` names, `mode`, and the ``value``: row by row of `X`, the best first.
        """
        n = check_int(n, "n", 0)
        with self._lock:
            return _recommend(self._rankable(), Table(X), mode, n, exclude)

    def similar(self, label: Any, mode: Hashable, n: int = 10) -> pd.DataFrame:
        """List the labels that are most like one, by the cosine of their factor rows times the weights.

        Parameters
        ----------
        label : label or int
        mode : name or int
            The mode of the label.
        n : int, default 10

        Returns
        -------
        DataFrame
            The labels and their ``similarity``, from 1 down to -1, the nearest first. A label whose row is zero,
            such as one with no rows in the window, is like no other.
        """
        n = check_int(n, "n", 0)
        with self._lock:
            modes = self._rankable().modes
            target = mode_number(modes, mode)
            own = modes[target]
            (index,), unknown = own.read(Table({own.name: [label]}), own.name)
            if unknown:
                raise ValueError(f"Mode {own.name!r} has no label {show(label)}; see labels_.")
            weights, factors = self._cp()
            rows = factors[target] * (weights / (np.abs(weights).max() or 1.0))
            norms = np.sqrt(np.einsum("ir,ir->i", rows, rows))
            is_unlike = (norms == 0) | (norms[index] == 0)
            is_unlike[index] = True
            cosines = (rows @ rows[index] / np.where(is_unlike, 1.0, norms) / (norms[index] or 1.0)).clip(
                -1.0, 1.0
            )
            cosines[is_unlike] = -np.inf
            best = Best(1, min(n, own.size), Exclusions.none(1))
            if n:
                best.offer(cosines[None], 0, 0)
            _, labels, values = best.result()
            return result_table([(own.name, own.column(labels, []))], [("similarity", values)])


def _recommend(model: Rankable, table: Table, mode: Hashable, n: int, exclude: Any) -> pd.DataFrame:
    modes = model.modes
    target = mode_number(modes, mode)
    columns = {number: name for number, name in columns_of(table, modes, target).items() if number != target}
    others = [name for name in model.other_columns if table.has(name)]
    if table.names and len(modes) > 1 and not columns and not others:
        names = [each.name for each in modes if each is not modes[target]]
        raise ValueError(
            f"X must have a column for some of the modes {names}, but it has {show(table.names)}."
        )
    n = min(n, modes[target].size)
    if n * table.n_rows > MAX_FORECAST_ROWS:
        raise ValueError(
            f"{n:,} labels for each of {table.n_rows:,} rows would be over {MAX_FORECAST_ROWS:,}. Lower n, or "
            "pass X in parts."
        )
    asked = {number: modes[number].read(table, name) for number, name in columns.items()}
    best = Best(table.n_rows, n, read_exclusions(exclude, modes, target, asked, table.n_rows))
    if n and table.n_rows:
        _rank(model, table, asked, target, best)
    queries, labels, values = best.result()

    found = {number: modes[number].column(own.indices[queries], own.unknown) for number, own in asked.items()}
    found[target] = modes[target].column(labels, [])
    result = [(modes[number].name, found[number]) for number in sorted(found)]
    result += [(name, pd.Index(table.column(name).items()).array.take(queries)) for name in others]
    return result_table(result, [("value", values)])


def _rank(model: Rankable, table: Table, asked: dict[int, Named], target: int, best: Best) -> None:
    """Offer every value of every query."""
    vectors = model.weights(table)
    for number, mode in enumerate(model.modes):
        if number in asked:
            vectors = vectors * model.rows(number, asked[number].indices)
        elif number != target:
            vectors = vectors * model.rows(number, np.arange(mode.size)).sum(axis=0)
    predicted = model.predicted(table, asked, target)
    if predicted or len(vectors) < _MANY_QUERIES:
        for query, vector in enumerate(vectors):
            values = predicted[query]() if query in predicted else model.products(target, vector)
            best.offer(values[None], query, 0)
        return
    size = model.modes[target].size
    for first_label in range(0, size, _BLOCK_LABELS):
        rows = model.rows(target, np.arange(first_label, min(first_label + _BLOCK_LABELS, size)))
        columns = np.ascontiguousarray(rows.T)
        for first_query in range(0, len(vectors), _BLOCK_QUERIES):
            best.offer(
                vectors[first_query : first_query + _BLOCK_QUERIES] @ columns, first_query, first_label
            )
