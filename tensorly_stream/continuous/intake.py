"""From a user's table to checked rows in time order. Nothing here changes a model until `accept`."""

from collections.abc import Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.checks import check_size, check_unchanged, show
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.times import Timeline
from tensorly_stream._inputs.values import check_index, read_indices, read_values
from tensorly_stream.continuous.settings import Layout

#: A lap and a phase; see `Timeline`.
Time = tuple[int, int]


class Batch(NamedTuple):
    """The rows of a table that reach the window, in time order."""

    times: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    #: Their positions in the table; None if that is all of its rows, in order.
    positions: np.ndarray | None
    n_dropped: int
    #: Since when the window has been filling: the time of the first row, or of one dropped shortly before it.
    first_time: Time
    new_labels: list[list[Any]]
    kind: str | None


def ages(times: np.ndarray, clock: Time) -> np.ndarray:
    """Return how many whole periods before the clock each time lies."""
    return clock[0] - times[:, 0] - (times[:, 1] > clock[1])


class Intake:
    """Knows a stream's labels and its kind of time."""

    def __init__(
        self, layout: Layout, timeline: Timeline, max_gap: Any, labels: Sequence[Labels] = ()
    ) -> None:
        self.layout, self.timeline = layout, timeline
        self.labels = list(labels or map(Labels, layout.modes)) if layout.shape is None else []
        self._rows = [vocabulary.rows for vocabulary in self.labels]
        #: In periods.
        self.max_gap = self._periods_of(max_gap)

    def _periods_of(self, max_gap: Any) -> float:
        if max_gap is not None:
            return self.timeline.periods(max_gap, "max_gap")
        if self.timeline.numeric:
            return 10_000.0 * self.layout.n_periods
        return max(self.timeline.periods("366D"), 100.0 * self.layout.n_periods)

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

    def read(self, table: Table, clock: Time | None, n_at_stake: int, *, keep_all: bool) -> Batch:
        """Check a table against the clock. Unless `keep_all`, only the last window's rows are kept."""
        layout = self.layout
        times, kind = self.timeline.read(table, layout.time)
        values = read_values(table, layout.value)
        positions = _time_order(times)
        if positions is not None:
            times = times[positions]
        n_dropped, first_time = 0, (0, 0)
        if len(times):
            self._check_gaps(table, times, positions, clock, n_at_stake)
            edge = clock if keep_all else (int(times[-1, 0]), int(times[-1, 1]))
            if edge is not None and edge[0] - times[0, 0] >= layout.n_periods:
                n_dropped = int(np.count_nonzero(ages(times, edge) >= layout.n_periods))
            first_time = _unbroken_since(times, n_dropped, layout.n_periods)
        if n_dropped:
            positions = np.arange(n_dropped, len(times)) if positions is None else positions[n_dropped:]
            times = times[n_dropped:]
        indices = np.empty((len(times), len(layout.modes)), np.uint32)
        new_labels = []
        for mode, name in enumerate(layout.modes):
            if layout.shape is None:
                indices[:, mode], new = self.labels[mode].plan(table, name, positions)
                new_labels.append(new)
            else:
                indices[:, mode] = _select(read_indices(table, name, layout.shape[mode]), positions)
        self.check_growth(new_labels)
        values = _select(values, positions)
        return Batch(times, indices, values, positions, n_dropped, first_time, new_labels, kind)

    def read_one(self, labels: Any) -> tuple[list[int], list[list[Any]]]:
        """Return the indices of one event's labels, and the new labels of each mode, if there may be any."""
        if type(labels) is tuple and len(labels) == len(self._rows) > 0:
            try:
                return list(map(getitem, self._rows, labels)), []
            except (KeyError, TypeError):
                pass
        modes, shape = self.layout.modes, self.layout.shape
        if hasattr(labels, "keys"):
            if missing := [name for name in modes if name not in labels]:
                raise ValueError(f"labels has no key {missing[0]!r}; give one label for each of {modes}.")
            labels = [labels[name] for name in modes]
        elif isinstance(labels, str | bytes | set | frozenset) or not hasattr(labels, "__len__"):
            labels = [labels]
        if len(labels) != len(modes):
            raise ValueError(
                f"labels must be a tuple with one label for each of {modes}, not {show(labels)}."
            )
        if shape is not None:
            return list(map(check_index, labels, shape, modes)), []
        plans = list(map(Labels.plan_one, self.labels, labels))
        new_labels = [new for _, new in plans]
        self.check_growth(new_labels)
        return [index for index, _ in plans], new_labels

    def locate(self, table: Table, clock: Time) -> np.ndarray:
        """Return the indices of the cells that a table's rows name, with -1 for what the window does not have."""
        layout = self.layout
        indices = np.full((table.n_rows, len(layout.modes) + 1), layout.n_periods - 1, order="F")
        for mode, name in enumerate(layout.modes):
            if layout.shape is None:
                indices[:, mode] = self.labels[mode].lookup(table, name)
            else:
                indices[:, mode] = read_indices(table, name, layout.shape[mode])
        if table.has(layout.time):
            indices[:, -1] -= ages(self.timeline.read(table, layout.time)[0], clock).clip(0, layout.n_periods)
        return indices

    def check_growth(self, new_labels: list[list[Any]]) -> None:
        if any(new_labels):
            sizes = [size + len(new) for size, new in zip(self.sizes(), new_labels, strict=True)]
            check_size(sizes, self.layout.rank)

    def accept(self, new_labels: list[list[Any]], kind: str | None) -> None:
        """Take on the labels and the kind of time of rows that passed every check."""
        self.timeline.kind = kind
        for labels, new in zip(self.labels, new_labels, strict=False):
            labels.extend(new)

    def forget_after(self, sizes: Sequence[int]) -> None:
        """Drop the labels of rows that an interrupted call never reached."""
        for labels, size in zip(self.labels, sizes, strict=False):
            labels.truncate(size)

    def is_jump(self, start: Time, end: Time) -> bool:
        """Tell whether two times are more than `max_gap` apart."""
        return end[0] - start[0] + self.timeline.share(end[1]) - self.timeline.share(start[1]) > self.max_gap

    def refuse_jump(self, where: str, start: Time, n_before: int, n_after: int) -> ValueError:
        return ValueError(
            f"{where} is more than max_gap after the time before it, {self.timeline.time(*start)}. Going there "
            f"would leave at least {n_before:,} events behind for the sake of {n_after:,}. If the time is a "
            "mistake, drop or correct it; if the gap is real, raise max_gap or call advance_to first."
        )

    def _check_gaps(
        self,
        table: Table,
        times: np.ndarray,
        positions: np.ndarray | None,
        clock: Time | None,
        n_at_stake: int,
    ) -> None:
        """Refuse a long jump that leaves more events behind than follow it."""
        laps = times[:, 0]
        if laps[-1] - (laps[0] if clock is None else clock[0]) + 1 <= self.max_gap:
            return
        first = 1 if clock is None else int(np.count_nonzero(ages(times, clock) >= 0))
        suspects = np.flatnonzero(np.diff(laps) + 1 > self.max_gap) + 1
        for row in [first, *suspects[suspects > first].tolist()] if first < len(times) else []:
            start = (
                clock if clock is not None and row == first else (int(laps[row - 1]), int(times[row - 1, 1]))
            )
            n_before, n_after = n_at_stake + row, len(times) - row
            if n_before > n_after and self.is_jump(start, (int(laps[row]), int(times[row, 1]))):
                position = row if positions is None else int(positions[row])
                (value,) = table.column(self.layout.time).items(np.array([position]))
                where = f"Column {self.layout.time!r}, {table.row_name(position)}: {value}"
                raise self.refuse_jump(where, start, n_before, n_after)


def _unbroken_since(times: np.ndarray, first: int, n_periods: int) -> Time:
    """Return the time of the row before `first` if that one was still in the window at `first`'s time."""
    if 0 < first < len(times) and ages(times[first - 1 : first], tuple(times[first]))[0] >= n_periods:
        return int(times[first, 0]), int(times[first, 1])
    lap, phase = times[max(first - 1, 0)].tolist()
    return lap, phase


def _select(column: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
    return column if positions is None else column[positions]


def _time_order(times: np.ndarray) -> np.ndarray | None:
    """Return the stable order of the times, or None if they are in it."""
    laps, phases = times.T
    if (laps[1:] - laps[:-1] >= (phases[1:] < phases[:-1])).all():
        return None
    return np.lexsort((phases, laps))
