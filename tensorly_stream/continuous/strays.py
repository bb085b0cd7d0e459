"""Rows whose time is far from the rest. Only the rows that follow a jump can tell a real gap from a wrong date."""

from bisect import insort
from collections import deque
from collections.abc import Iterable
from typing import Any

from tensorly_stream._core.checks import check_int
from tensorly_stream._core.limits import MAX_HELD
from tensorly_stream.continuous.intake import Intake, Row, Time

#: This many rows prove a gap real, however many the window holds.
QUORUM = 10


class Holding:
    """The rows that have been taken, but are ahead of the clock.

    Attributes
    ----------
    rows : list
        All of them, in time order.
    waiting : list
        Those that the stream has not gone on without, in time order. Enough of them prove a gap.
    n_late : int
        How many late rows have entered since the first of `waiting` came.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.waiting: list[Row] = []
        self.n_late = 0

    def add(self, rows: list[Row], *, waiting: bool) -> int:
        """Hold rows. Return how many of the furthest had to be dropped for them."""
        if waiting:
            self.n_late *= bool(self.waiting)
            self.waiting = sorted(self.waiting + rows)
        for row in rows:
            insort(self.rows, row)
        dropped = self.rows[MAX_HELD:]
        del self.rows[MAX_HELD:]
        return len(dropped)

    def export(self) -> dict[str, Any]:
        return {"rows": _export(self.rows), "waiting": _export(self.waiting), "n_late": self.n_late}

    @classmethod
    def restore(cls, saved: dict[str, Any], intake: Intake) -> "Holding":
        holding = cls()
        holding.rows = sorted(map(intake.restore_row, saved["rows"]))
        holding.waiting = sorted(map(intake.restore_row, saved["waiting"]))
        holding.n_late = check_int(saved["n_late"], "n_late", 0)
        return holding


class Trial:
    """The latest rows of a stream whose clock rests on fewer than `QUORUM` of them, so that it can be put back.

    Attributes
    ----------
    floor : time or None
        The latest clock that is beyond doubt; None if the stream began with these rows.
    entered : deque
        The rows that entered, as they came: enough for a thin window, the strays and the rows that outvote them.
    dropped : deque
        The rows that were too late for the window.
    """

    LENGTH = 3 * QUORUM

    def __init__(self, floor: Time | None, entered: Iterable[Row] = ()) -> None:
        self.floor, self.entered = floor, deque(entered)
        self.dropped: deque[Row] = deque(maxlen=QUORUM)

    def note(self, rows: list[Row]) -> None:
        self.entered.extend(rows)
        while len(self.entered) > self.LENGTH:
            time = self.entered.popleft().time
            self.floor = max(time, self.floor or time)

    def outvoted(self, times: list[Time], intake: Intake) -> list[Row]:
        """Return the rows that the clock rests on, if they are few, and with `times` more have come far behind."""
        truth = max(times[-1], self.floor or times[-1])
        strays = [row for row in self.entered if intake.is_far(truth, row.time)]
        if not 0 < len(strays) < QUORUM:
            return []
        n_since = sum(row.number > strays[-1].number for row in (*self.entered, *self.dropped))
        return sorted(strays) if n_since + len(times) > len(strays) else []

    def export(self) -> dict[str, Any]:
        return {"floor": self.floor, "entered": _export(self.entered), "dropped": _export(self.dropped)}

    @classmethod
    def restore(cls, saved: dict[str, Any], intake: Intake) -> "Trial":
        floor = None if saved["floor"] is None else intake.timeline.check(*saved["floor"])
        trial = cls(floor, map(intake.restore_row, saved["entered"]))
        trial.dropped.extend(map(intake.restore_row, saved["dropped"]))
        return trial


def _export(rows: Iterable[Row]) -> list[list[Any]]:
    return [[*row.time, row.number, row.value, *row.labels] for row in rows]
