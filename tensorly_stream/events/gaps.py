"""Which gaps in time are real, and which come of a wrong date.

Lengths are in periods. A gap is *far* if it is longer than `max_gap`, and *unusual* if it is also longer than the
silences that the stream has had. Only an unusual gap needs proof, and only the rows after it can give that.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.limits import MAX_HELD
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream.events.clock import Time, count_through, time_at
from tensorly_stream.events.intake import Intake

#: Rows are few beside this many times as many, and a gap dwarfs those that are this many times as short.
FACTOR = 10
#: After a real gap, the stream's pace is within this factor of what it was.
PACE = 5
#: This many rows are no accident.
QUORUM = 10
#: A silence may be this much longer than the longest so far, as no two nights begin and end alike.
LEEWAY = 1.25
#: For this many rows the clock can still be put back: after an unusual gap, and after a usual one.
LONG_DOUBT = 10_000
SHORT_DOUBT = 500
# The first rows are strays before a gap of this many windows; `fit` sees more of the rest, and needs less.
_WINDOWS_BEHIND = 10
_WINDOWS_BEHIND_IN_HISTORY = 4


class FarGaps(NamedTuple):
    """The far gaps among some sorted times."""

    #: The position of the time that ends each.
    rows: np.ndarray
    lengths: np.ndarray
    #: Whether it is unusual even if those before it are real.
    is_unusual: np.ndarray


class Believed(NamedTuple):
    """Positions in a history. The rows before `start` and from `stop` on are strays."""

    start: int
    #: The rows from here to `stop` are few, and follow a gap. They are believed, but may yet prove to be strays.
    doubtful: int
    stop: int


_NONE = FarGaps(np.empty(0, np.int64), np.empty(0), np.empty(0, bool))


def milestone(n_rows: int) -> int:
    """Round a count down to its four leading bits.

    Rows that gather one by one are judged only at these counts, which keeps the time linear in the rows. Rows that
    come at once are judged by the same first ones, so the verdict does not depend on how they are cut into calls.
    """
    shift = max(n_rows.bit_length() - 4, 0)
    return n_rows >> shift << shift


class Gaps:
    """Measures and judges the gaps of one stream.

    Attributes
    ----------
    first_lap : int
        The lap in which the stream began.
    longest_silence : float
        The longest far gap that the clock has crossed, or 0.
    """

    def __init__(self, intake: Intake, first_lap: int, longest_silence: float = 0.0) -> None:
        self.intake = intake
        self.first_lap = first_lap
        self.longest_silence = longest_silence

    def length(self, start: Time, end: Time) -> float:
        share = self.intake.timeline.share
        return end[LAP] - start[LAP] + (share(end[PHASE]) - share(start[PHASE]))

    def is_far(self, start: Time, end: Time) -> bool:
        max_gap = self.intake.max_gap
        return end[LAP] - start[LAP] + 1 > max_gap and self.length(start, end) > max_gap

    def is_unusual(self, start: Time, end: Time) -> bool:
        return self.is_far(start, end) and self.length(start, end) > LEEWAY * self.longest_silence

    def learn(self, length: float) -> None:
        """Note that the clock crosses a gap."""
        if length > self.intake.max_gap:
            self.longest_silence = max(self.longest_silence, length)

    def find(self, times: np.ndarray, clock: Time) -> FarGaps:
        """Return the far gaps that the clock would cross to take some sorted times."""
        if not len(times) or not self.is_far(clock, time_at(times, -1)):
            return _NONE
        first = count_through(times, clock)
        shares = self.intake.timeline.shares
        laps, phases = times[first:].T
        rows = 1 + np.flatnonzero(laps[1:] - laps[:-1] > self.intake.max_gap - 1)
        lengths = laps[rows] - laps[rows - 1] + (shares(phases[rows]) - shares(phases[rows - 1]))
        rows = np.append(0, rows)
        lengths = np.append(self.length(clock, time_at(times, first)), lengths)
        is_far = lengths > self.intake.max_gap
        rows = rows[is_far]
        lengths = lengths[is_far]
        longest_before = np.maximum.accumulate(np.append(self.longest_silence, lengths))[:-1]
        return FarGaps(first + rows, lengths, lengths > LEEWAY * longest_before)

    def proof(self, times: np.ndarray, clock: Time, n_in_window: int, n_so_far: int) -> Time | None:
        """Return the earliest of some sorted times after an unusual gap by which they have proved it real.

        They do so in either of two ways:

        - They are not few beside the rows that the stream would have had in the gap, or else beside all it has had.
        - They are not few beside the window's rows, and come at a pace like theirs. Placeholders have no pace.
        """
        timeline = self.intake.timeline
        n_periods = self.intake.layout.n_periods
        times = times[: milestone(min(len(times), MAX_HELD))]
        ahead = times[:, LAP] - clock[LAP] + (timeline.shares(times[:, PHASE]) - timeline.share(clock[PHASE]))
        counts = np.arange(1, len(times) + 1)
        mean_rate = max(n_so_far, 1) / max(clock[LAP] - self.first_lap, n_periods)

        n_missed = np.minimum(mean_rate * ahead, min(n_so_far, MAX_HELD))
        are_many = (FACTOR * counts >= n_missed) & (counts >= min(QUORUM, n_in_window))

        n_needed = max(n_in_window / FACTOR, QUORUM)
        # A window with a row or two says nothing of the pace, since the clock is always at a row.
        usual_span = n_needed / (n_in_window / n_periods if n_in_window >= QUORUM else mean_rate)
        firsts = ahead.searchsorted(ahead - PACE * usual_span)
        keep_pace = (counts - firsts >= n_needed) & (ahead - ahead[firsts] >= usual_span / PACE)

        proofs = np.flatnonzero(are_many | keep_pace)
        return time_at(times, proofs[0]) if len(proofs) else None

    def may_have_strays_behind(self) -> bool:
        """Tell whether the clock has crossed a gap that is long enough for `n_behind`."""
        return self.longest_silence > _WINDOWS_BEHIND * self.intake.layout.n_periods

    def n_behind(self, times: np.ndarray, *, is_history: bool = False) -> int:
        """Return how many of a stream's first times, which are sorted, are strays far behind the rest.

        They are few beside the rows that follow, and the gap after them dwarfs those among the rows that follow.
        """
        n_windows = _WINDOWS_BEHIND_IN_HISTORY if is_history else _WINDOWS_BEHIND
        times = times if is_history else times[: milestone(len(times))]
        rows, lengths, _ = self.find(times, time_at(times, 0))
        is_long = lengths > n_windows * self.intake.layout.n_periods
        n_strays = 0
        for gap in np.flatnonzero(is_long & ((FACTOR + 1) * rows <= len(times))).tolist():
            # The last rows may be strays themselves, so their gaps say nothing.
            stop = len(times) - len(times) // FACTOR if is_history else (FACTOR + 1) * rows[gap]
            later = lengths[gap + 1 : rows.searchsorted(stop)]
            # Most long gaps of a thin stream fail at the first few.
            if all(lengths[gap] > FACTOR * part.max(initial=0) for part in (later[:QUORUM], later)):
                n_strays = int(rows[gap])
        return n_strays

    def judge_history(self, times: np.ndarray) -> Believed:
        """Find the strays among the sorted times of a whole history, and learn the silences of the rest."""
        start = self.n_behind(times, is_history=True)
        self.first_lap = times.item(start, LAP)
        gaps = self.find(times, time_at(times, start))
        stop = len(times)
        proven = time_at(times, start)
        for gap in np.flatnonzero(gaps.is_unusual).tolist():
            row = int(gaps.rows[gap])
            self.learn(gaps.lengths[:gap].max(initial=0).item())
            first = self._first_in_window(times, row)
            if time_at(times, row) <= proven or time_at(times, first) > self.intake.edge(time_at(times, row)):
                continue
            if (proof := self.proof(times[row:], time_at(times, row - 1), row - first, row - start)) is None:
                stop = row
                break
            proven = proof
        self.learn(gaps.lengths[gaps.rows < stop].max(initial=0).item())

        for gap in np.flatnonzero((gaps.rows < stop) & (gaps.rows + self.doubt(*gaps[1:]) > stop)).tolist():
            row = int(gaps.rows[gap])
            n_before = row - (start if gaps.is_unusual[gap] else self._first_in_window(times, row))
            if FACTOR * (stop - row) <= n_before:
                return Believed(start, row, stop)
        return Believed(start, stop, stop)

    def doubt(self, length: Any, is_unusual: Any) -> Any:
        """Return for how many rows a far gap, or each of an array, is in doubt after the clock has crossed it.

        A usual gap that is shorter than the window makes no row too late.
        """
        empties_window = length >= self.intake.layout.n_periods
        return is_unusual * (LONG_DOUBT - SHORT_DOUBT) + (is_unusual | empties_window) * SHORT_DOUBT

    def _first_in_window(self, times: np.ndarray, stop: int) -> int:
        return count_through(times, self.intake.edge(time_at(times, stop - 1)))
