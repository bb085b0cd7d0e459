"""The two ways to wait and see whether a date is wrong.

Rows after a gap that is not believed wait in a `Holding`. Where the clock does cross a gap, a `Checkpoint` keeps the
model as it was, in case the stream goes on from there after all.
"""

from bisect import bisect_right, insort
from operator import attrgetter
from typing import Any

import numpy as np

from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.limits import MAX_HELD
from tensorly_stream.events.clock import Time
from tensorly_stream.events.gaps import FACTOR, QUORUM, SHORT_DOUBT, Gaps, milestone
from tensorly_stream.events.intake import Intake, Row, Stretch, export_rows

#: A model as a saved file has it.
Saved = tuple[dict[str, Any], dict[str, np.ndarray]]
_PREFIX = "checkpoint."
_time_of = attrgetter("time")


class Holding:
    """The rows that have been taken, but are ahead of the clock.

    Attributes
    ----------
    rows : list
        All of them, in time order.
    waiting : list
        Those that the stream has not gone on without, in time order. Only these can prove a gap.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.waiting: list[Row] = []

    def add(self, rows: list[Row], *, waiting: bool) -> int:
        """Hold rows. Return how many of the furthest had to be dropped for them."""
        for row in rows:
            insort(self.rows, row)
            if waiting:
                insort(self.waiting, row)
        n_dropped = max(len(self.rows) - MAX_HELD, 0)
        for _ in range(n_dropped):
            if [self.rows.pop()] == self.waiting[-1:]:
                self.waiting.pop()
        return n_dropped

    def remove_first(self) -> None:
        if self.waiting[:1] == self.rows[:1]:
            del self.waiting[0]
        del self.rows[0]

    def n_left_behind(self, time: Time) -> int:
        """Return how many rows up to a time the stream has gone on without."""
        return bisect_right(self.rows, time, key=_time_of) - bisect_right(self.waiting, time, key=_time_of)

    def export(self) -> dict[str, Any]:
        return {"rows": export_rows(self.rows), "waiting": export_rows(self.waiting)}

    @classmethod
    def restore(cls, saved: dict[str, Any], intake: Intake) -> "Holding":
        holding = cls()
        holding.rows = sorted(map(intake.restore_row, saved["rows"]))
        holding.waiting = sorted(set(map(intake.restore_row, saved["waiting"])).intersection(holding.rows))
        return holding


class Checkpoint:
    """The model before a gap, and the rows since. From these it can be rebuilt as if some had never come.

    Attributes
    ----------
    model : saved model or None
        None stands for a model that has had no row.
    clock : time or None
    longest_silence : float
        These two as they were then.
    n_rows : int
        How many rows may enter before the checkpoint is given up.
    journal : list
        The rows that have entered since, as they came. Most are never looked at again. So until `entered` reads
        them, those of a table stay a `Stretch`, and one that `update` took in a hurry stays as the user gave it: a
        plain tuple with the fields of a `Row`.
    n_entered : int
        Their number.
    dropped : list
        Those that were too late for the window. It is given up once they number `LONG_DOUBT`.
    """

    def __init__(self, model: Saved | None, clock: Time | None, longest_silence: float, n_rows: int) -> None:
        self.model = model
        self.clock = clock
        self.longest_silence = longest_silence
        self.n_rows = n_rows
        self.journal: list[Any] = []
        self.n_entered = 0
        self.dropped: list[Row] = []
        #: How many rows in a row have been too late.
        self.n_in_a_row = 0

    @classmethod
    def at_start(cls) -> "Checkpoint":
        return cls(None, None, 0.0, 2 * SHORT_DOUBT)

    @property
    def room(self) -> int:
        """How many more rows may enter."""
        return self.n_rows - self.n_entered

    def entered(self, intake: Intake) -> list[Row]:
        """Return the rows of the journal."""
        rows: list[Row] = []
        for item in self.journal:
            if type(item) is Stretch:
                rows += item.rows()
            else:
                rows.append(item if type(item) is Row else intake.accepted_row(*item))
        self.journal[:] = rows
        return rows

    def note(self, rows: Row | Stretch) -> None:
        """Add rows that have entered to the journal."""
        self.journal.append(rows)
        self.n_entered += len(rows.values) if isinstance(rows, Stretch) else 1

    def outvoted(self, late: list[Row], n_on_time: int, gaps: Gaps) -> list[Row]:
        """Return the entered rows that prove to be strays, now that these sorted rows of a call come too late.

        The strays lie beyond a gap in which the late rows go on. The late rows must outnumber them or be a quorum,
        and be more than have entered meanwhile.

        With no row before the gap, either side may be the wrong one. The late rows must then also outnumber the rest
        of their call, and the strays must be few beside them, or have fewer and very few times, as placeholders do.
        """
        n_in_a_row = self.n_in_a_row + len(late)
        if n_in_a_row < 2 or milestone(n_in_a_row) <= self.n_in_a_row:
            return []
        truth = late[-1].time
        if self.clock is not None and truth < self.clock:
            return []
        entered = self.entered(gaps.intake)
        strays = sorted(row for row in entered if row.time > truth)
        # Rows that come newest first leave no gap: the dropped ones reach up to those that entered.
        reach = max([truth, *map(_time_of, self.dropped)])
        if not strays or not gaps.is_far(reach if reach < strays[0].time else truth, strays[0].time):
            return []
        before = max((row.time for row in entered if row.time <= truth), default=self.clock)
        votes = [row for row in (*self.dropped, *late) if before is None or row.time >= before]
        if before is None:
            are_placeholders = _n_times(strays) < min(_n_times(votes), QUORUM)
            if len(votes) <= n_on_time or not (are_placeholders or FACTOR * len(strays) <= len(votes)):
                return []
        n_needed = min(len(strays) + 1, QUORUM)
        if len(votes) < n_needed:
            return []
        return strays if sum(row.number > votes[-n_needed].number for row in strays) < n_needed else []

    def export(self, intake: Intake) -> Saved:
        meta, arrays = self.model or (None, {})
        own = {
            "model": meta,
            "clock": self.clock,
            "longest_silence": self.longest_silence,
            "n_rows": self.n_rows,
            "entered": export_rows(self.entered(intake)),
            "dropped": export_rows(self.dropped),
            "n_in_a_row": self.n_in_a_row,
        }
        return own, {_PREFIX + name: array for name, array in arrays.items()}

    @classmethod
    def restore(cls, saved: dict[str, Any], arrays: dict[str, np.ndarray], intake: Intake) -> "Checkpoint":
        """Undo `export`. The model is checked when it is needed, as any saved one is."""
        own = {name.removeprefix(_PREFIX): arrays[name] for name in arrays if name.startswith(_PREFIX)}
        checkpoint = cls(
            None if saved["model"] is None else (saved["model"], own),
            None if saved["clock"] is None else intake.timeline.check(*saved["clock"]),
            check_silence(saved["longest_silence"]),
            check_int(saved["n_rows"], "n_rows", 0),
        )
        for row in saved["entered"]:
            checkpoint.note(intake.restore_row(row))
        checkpoint.dropped.extend(map(intake.restore_row, saved["dropped"]))
        checkpoint.n_in_a_row = check_int(saved["n_in_a_row"], "n_in_a_row", 0)
        return checkpoint


def _n_times(rows: list[Row]) -> int:
    return len(set(map(_time_of, rows)))


def check_silence(length: Any) -> float:
    """Return the length of a silence that was read from a file."""
    return check_real(length, "longest_silence", 0.0, 2.0**63)
