"""From a user's table to checked rows in time order. Only `attach` and `assign` change a model."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_int, check_size, check_unchanged, show
from tensorly_stream._core.kinds import MISSING, check_has_values
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.spelling import plain
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.times import LAP, PHASE, Timeline
from tensorly_stream._inputs.values import check_index, check_value, read_indices, read_values
from tensorly_stream.events.clock import Time, ages, time_order
from tensorly_stream.events.settings import DEFAULT_GAP, Layout, Policy

_NOT_SEQUENCES = str, bytes, set, frozenset


class Row(NamedTuple):
    """One row by itself. Rows sort by time, and then as they came."""

    time: Time
    #: How many rows the model had taken before it.
    number: int
    #: Indices, if the model has a `shape`.
    labels: tuple[Any, ...]
    value: float


class Stretch(NamedTuple):
    """Rows that follow each other, by columns. It takes ten times as long to make a `Row` of each."""

    times: np.ndarray
    first_number: int
    #: A list for each mode.
    labels: list[list[Any]]
    values: np.ndarray

    def rows(self) -> list[Row]:
        times: Any = map(tuple, self.times.tolist())
        return list(
            map(Row, times, count(self.first_number), zip(*self.labels, strict=True), self.values.tolist())
        )


class Batch(NamedTuple):
    """The rows of a table, in time order."""

    times: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    #: Their positions in the table; None if it is in order. A row whose value is missing is left out.
    positions: np.ndarray | None
    #: For each mode, the labels that `indices` presume to follow the known ones.
    new_labels: list[list[Any]]
    #: For each detached mode, the labels that its `indices` stand for instead.
    names: dict[int, list[Any]]
    kind: str | None


class Intake:
    """Knows a stream's labels, its columns and its kind of time."""

    def __init__(
        self, layout: Layout, timeline: Timeline, policy: Policy, labels: Sequence[Labels] = ()
    ) -> None:
        self.layout = layout
        self.timeline = timeline
        self.labels = list(labels or map(Labels, layout.modes)) if layout.shape is None else []
        #: Empty if the model has a `shape`.
        self.indices_by_label = [vocabulary.rows for vocabulary in self.labels]
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Go by these parameters from now on."""
        n_periods = self.layout.n_periods
        max_gap = policy.max_gap
        #: In periods.
        self.max_gap = DEFAULT_GAP * n_periods if max_gap is None else self.timeline.periods(max_gap)
        self.policy = policy

    def check_same(self, other: "Intake") -> None:
        """Refuse parameters that describe another tensor."""
        fitted, current = ({**vars(each.layout), "period": each.timeline.period} for each in (self, other))
        check_unchanged(fitted, current, "fit, which starts over")

    def sizes(self) -> list[int]:
        """Return the size of each mode but time."""
        return self.layout.shape or [len(labels) for labels in self.labels]

    def label_lists(self) -> list[Sequence[Any]]:
        """Return the label of each row of each mode but time. The lists are not copies."""
        return [labels.values for labels in self.labels] or [*map(range, self.sizes())]

    def read(self, table: Table) -> Batch:
        """Check a table, and plan the indices of its labels."""
        layout = self.layout
        times, kind = self.timeline.read(table, layout.time)
        check_has_values(layout.kind, layout.value is not None)
        values = read_values(table, layout.value, layout.kind)
        positions = time_order(times)
        if layout.kind == MISSING and (is_gap := np.isnan(values)).any():
            positions = np.flatnonzero(~is_gap) if positions is None else positions[~is_gap[positions]]
        times = _select(times, positions)
        values = _select(values, positions)
        indices = np.empty((len(times), len(layout.modes)), np.uint32)
        new_labels = []
        for mode, name in enumerate(layout.modes):
            if layout.shape is None:
                indices[:, mode], new = self.labels[mode].plan(table, name, positions)
                new_labels.append(new)
            else:
                indices[:, mode] = _select(read_indices(table, name, layout.shape[mode]), positions)
        return Batch(times, indices, values, positions, new_labels, {}, kind)

    def in_order(self, labels: Any) -> Any:
        """Return one event's labels as a sequence that follows the modes."""
        modes = self.layout.modes
        if hasattr(labels, "keys"):
            if not all(map(labels.__contains__, modes)):
                missing = next(name for name in modes if name not in labels)
                raise ValueError(f"labels has no key {missing!r}; give one label for each of {modes}.")
            return [*map(labels.__getitem__, modes)]
        if isinstance(labels, _NOT_SEQUENCES) or not hasattr(labels, "__len__"):
            labels = [labels]
        if len(labels) != len(modes):
            raise ValueError(
                f"labels must be a tuple with one label for each of {modes}, not {show(labels)}."
            )
        return labels

    def read_one(self, labels: Any) -> tuple[tuple[Any, ...], list[int] | None]:
        """Check one event's labels. Return them, and their indices unless one is new."""
        modes = self.layout.modes
        shape = self.layout.shape
        if type(labels) is not tuple or len(labels) != len(modes):
            labels = self.in_order(labels)
        if shape is not None:
            indices = list(map(check_index, labels, shape, modes))
            return tuple(indices), indices
        labels = tuple(map(Labels.check_one, self.labels, labels))
        found: list[Any] = list(map(dict.get, self.indices_by_label, labels))
        if None not in found:
            return labels, found
        check_size([len(rows) + 1 for rows in self.indices_by_label], self.layout.rank)
        return labels, None

    def locate(self, table: Table, clock: Time) -> np.ndarray:
        """Return the indices of the cells that a table's rows name.

        They are -1 for an unknown label or a time before the window, and go on past the window after the clock.
        """
        layout = self.layout
        indices = np.full((table.n_rows, len(layout.modes) + 1), layout.n_periods - 1, order="F")
        for mode, name in enumerate(layout.modes):
            if layout.shape is None:
                indices[:, mode] = self.labels[mode].lookup(table, name)
            else:
                indices[:, mode] = read_indices(table, name, layout.shape[mode])
        if table.has(layout.time):
            indices[:, -1] -= ages(self.read_times(table, clock), clock).clip(None, layout.n_periods)
        return indices

    def read_times(self, table: Table, clock: Time) -> np.ndarray:
        """Return the times that a table asks about. One that misses the end of a period by rounding is that end."""
        times, _ = self.timeline.read(table, self.layout.time)
        self.timeline.align(times, clock[PHASE])
        return times

    def check_growth(self, new_labels: list[list[Any]]) -> None:
        """Refuse labels that would take a model past the limits."""
        if any(new_labels):
            sizes = [size + len(new) for size, new in zip(self.sizes(), new_labels, strict=True)]
            check_size(sizes, self.layout.rank)

    def detach(self, batch: Batch, mode: int) -> None:
        """Make a mode of a batch independent of the known labels, so that those may change before it enters."""
        if mode not in batch.names:
            batch.indices[:, mode], used = pd.factorize(batch.indices[:, mode])
            batch.names[mode] = self.labels[mode].named(used.tolist(), batch.new_labels[mode])

    def attach(self, batch: Batch, rows: slice) -> np.ndarray:
        """Return the indices of some rows that are about to enter, taking on their labels in detached modes."""
        if not batch.names:
            return batch.indices[rows]
        indices = batch.indices[rows].copy()
        for mode, names in batch.names.items():
            codes, used = pd.factorize(indices[:, mode])
            indices[:, mode] = self.labels[mode].assign([*map(names.__getitem__, used.tolist())])[codes]
        return indices

    def assign(self, labels: Sequence[Any]) -> list[int]:
        """Return the indices of one row that is about to enter, taking on its labels."""
        return list(map(Labels.assign_one, self.labels, labels) if self.labels else labels)

    def rows(self, batch: Batch, start: int, stop: int, first_number: int) -> list[Row]:
        """Return some rows of a batch, whose first row has the given number."""
        return self.stretch(batch, start, stop, first_number).rows()

    def stretch(self, batch: Batch, start: int, stop: int, first_number: int) -> Stretch:
        """Return a copy of those `rows` that depends neither on the batch nor on the known labels."""
        columns = batch.indices[start:stop].T.tolist()
        for mode, labels in enumerate(self.labels):
            if mode in batch.names:
                columns[mode] = [batch.names[mode][code] for code in columns[mode]]
            else:
                columns[mode] = labels.named(columns[mode], batch.new_labels[mode])
        return Stretch(
            batch.times[start:stop].copy(), first_number + start, columns, batch.values[start:stop].copy()
        )

    def batch_of(self, time: Time, labels: Sequence[Any], value: float) -> Batch:
        """Return one row as a detached batch."""
        names = {mode: [labels[mode]] for mode in range(len(self.labels))}
        indices = np.array([[0] * len(names) or labels], np.uint32)
        return Batch(np.array([time]), indices, np.array([value]), None, [[]] * len(names), names, None)

    def accepted_row(self, time: Any, number: int, labels: Sequence[Any], value: Any) -> Row:
        """Return a row that has entered, given its parts as the user gave them."""
        names = tuple(map(plain, labels)) if self.labels else self.read_one(labels)[0]
        return Row(self.timeline.stamp(time)[:2], number, names, float(value))

    def restore_row(self, saved: list[Any]) -> Row:
        """Check a row that `export_rows` gave."""
        lap, phase, number, value, *labels = saved
        # A held label may differ by spaces from one that came later, which `read_one` would refuse.
        names = tuple(map(plain, labels)) if 0 < len(self.labels) == len(labels) else self.read_one(labels)[0]
        number = check_int(number, "a row's number", -(2**62))
        return Row(self.timeline.check(lap, phase), number, names, check_value(value))

    def edge(self, clock: Time) -> Time:
        """Return the latest time that is too late for the window."""
        return clock[LAP] - self.layout.n_periods, clock[PHASE]


def export_rows(rows: Iterable[Row]) -> list[list[Any]]:
    """Return rows as a saved file has them."""
    return [[*row.time, row.number, row.value, *row.labels] for row in rows]


def _select(column: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
    return column if positions is None else column[positions]
