"""The lives of the patterns: how active each was in each period, also before the window.

Now and then the decomposition is *reviewed*, and the activity in the window's periods is logged under the numbers of
the patterns. A review comes just before a row that moves the clock into a certain lap, so it falls on the same row
however the stream is cut into calls. Reading takes one more look at the decomposition, and keeps nothing of it.

A review only copies the factors. `History.catch_up` does the rest, and in a large call runs on the monitor's thread.
"""

import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_HISTORY
from tensorly_stream._core.results import result_table
from tensorly_stream._inputs.times import LAP, MAX_LAP, PHASE
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.patterns import Patterns
from tensorly_stream.continuous.signatures import N_LEADING, Sight
from tensorly_stream.events.clock import Time, count_before, count_through, time_at
from tensorly_stream.events.intake import Intake

# A new pattern takes a little while to be found. So the next review logs this many of the latest periods again.
_N_UNSETTLED = 3
# A review costs as much as a few hundred rows. It waits for this many, unless periods would leave the window unlogged.
_ROWS_PER_REVIEW = 32_768
# Even then, once the first `_N_FREE` are spent, there is at most one for every so many rows.
_LEAST_ROWS_PER_REVIEW = 256
_N_FREE = 256
# A pattern starts when it first has this share of the activity that it reaches within two windows.
_STARTED = 0.1


class PeriodLog(NamedTuple):
    """Periods, the oldest first, with the `rank` components of each."""

    #: Of shape (n, 2).
    ends: np.ndarray
    #: Of shape (n, rank). A component that is zero has the number -1.
    numbers: np.ndarray
    activity: np.ndarray
    #: Of shape (n, rank, n_modes, N_LEADING); see `Snapshot`.
    leading: np.ndarray

    def part(self, start: int, stop: int) -> "PeriodLog":
        return PeriodLog(*(array[start:stop] for array in self))


class Review(NamedTuple):
    """What one look at the decomposition adds."""

    #: The number of each component, and the memory of patterns after seeing them.
    numbers: np.ndarray
    patterns: Patterns
    #: The periods to log, and how many of the latest logged ones they take the place of.
    periods: PeriodLog
    n_replaced: int


class History:
    """The log, and when it is next due."""

    def __init__(self, intake: Intake, engine: Engine) -> None:
        self._intake = intake
        self._engine = engine
        layout = intake.layout
        self._n_unsettled = min(_N_UNSETTLED, layout.n_periods // 3)
        self._n_kept = max(MAX_HISTORY // layout.rank, 2 * layout.n_periods)
        self._patterns = Patterns.none(len(layout.modes))
        #: The first `_size` periods of this storage are in use.
        self._log = self._new_log(0)
        self._size = 0
        self._n_reviews = 0
        #: The number and the sight of each review that is not in the log yet.
        self._pending: deque[tuple[int, Sight]] = deque()
        self._lock = threading.Lock()
        #: A review is due before a row that moves the clock to this lap or beyond, once `due_arrivals` have entered.
        self.due_lap = engine.clock[LAP] + 1

    @property
    def due_arrivals(self) -> int:
        return max((self._n_reviews - _N_FREE) * _LEAST_ROWS_PER_REVIEW, 1)

    def is_due(self, time: Time) -> bool:
        """Tell whether a review must come before the clock moves to this time."""
        engine = self._engine
        return time[LAP] >= self.due_lap and engine.n_arrivals >= self.due_arrivals and time > engine.clock

    def n_before_due(self, times: np.ndarray) -> int:
        """Return how many rows at these sorted times may enter before a review."""
        n_early = max(self.due_arrivals - self._engine.n_arrivals, 0)
        if times.item(-1, LAP) < self.due_lap or n_early >= len(times):
            return len(times)
        clock = max(self._engine.clock, time_at(times, n_early - 1)) if n_early else self._engine.clock
        return max(count_through(times, clock), count_before(times, (self.due_lap, 0)))

    def review(self, next_lap: int, *, defers: bool = False) -> None:
        """Log the window, before the clock moves on to a lap. If it `defers`, that is left to `catch_up`."""
        engine = self._engine
        n_periods = self._intake.layout.n_periods
        sight = Sight.of(engine)
        n_laps = _ROWS_PER_REVIEW * n_periods // max(engine.n_rows, 1)
        due_lap = next_lap + max(min(n_laps, n_periods - self._n_unsettled), 1)
        with uninterrupted():
            self._pending.append((self._n_reviews, sight))
            self._n_reviews += 1
            self.due_lap = due_lap
        if not defers:
            self.catch_up()

    def catch_up(self) -> None:
        """Log the reviews so far. Any thread may call this."""
        with self._lock:
            while self._pending:
                review = self._judge(*self._pending[0])
                log = self._log
                size = self._size - review.n_replaced
                n_new = len(review.periods.ends)
                if size + n_new > len(log.ends):
                    kept = log.part(max(size - self._n_kept, 0), size)
                    size = len(kept.ends)
                    log = self._new_log(size + size // 2 + 2 * self._intake.layout.n_periods)
                    _write(log, 0, kept)
                with uninterrupted():
                    _write(log, size, review.periods)
                    self._log = log
                    self._size = size + n_new
                    self._patterns = review.patterns
                    self._pending.popleft()

    def forget(self, mode: int, indices: np.ndarray) -> None:
        """Strike out labels whose indices new ones will take."""
        self.catch_up()
        leading = self._log.leading[: self._size, :, mode]
        leading[np.isin(leading, indices)] = -1

    def numbers(self) -> np.ndarray:
        """Return the number of the pattern that each component holds now."""
        return self._look().numbers

    def table(self) -> pd.DataFrame:
        """Return the table of `ContinuousCP.history`."""
        review = self._look()
        layout = self._intake.layout
        parts = zip(self._log.part(0, self._size - review.n_replaced), review.periods, strict=True)
        log = PeriodLog(*(np.concatenate(pair)[-self._n_kept :] for pair in parts))
        periods, positions = np.nonzero(log.numbers >= 0)
        order = np.lexsort((log.numbers[periods, positions], periods))
        rows = periods[order], positions[order]
        has_started = _has_started(log.numbers[rows], log.activity[rows], 2 * layout.n_periods)
        rows = rows[0][has_started], rows[1][has_started]

        ends = pd.Index([self._intake.timeline.time(*end) for end in log.ends.tolist()])
        results = [("time", ends[rows[0]]), ("pattern", log.numbers[rows]), ("activity", log.activity[rows])]
        leading = []
        for mode, labels in enumerate(self._intake.label_lists()):
            indices = log.leading[rows][:, mode].tolist()
            lists = pd.Series([[labels[i] for i in own if i >= 0] for own in indices], dtype=object)
            leading.append((layout.modes[mode], lists))
        return result_table(leading, results, at=len(results))

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        self.catch_up()
        log = self._log.part(max(self._size - self._n_kept, 0), self._size)
        arrays = {f"history.{name}": array for name, array in log._asdict().items()}
        meta = {"n_reviews": self._n_reviews, "due_lap": self.due_lap}
        return meta, arrays | self._patterns.export(self._intake.sizes())

    def restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Take over what `export` gave, trusting none of it."""
        sizes = self._intake.sizes()
        rank = self._intake.layout.rank
        ends = take_array(arrays, "history.ends", np.int64, (None, 2))
        shape = len(ends), rank, len(sizes), N_LEADING
        n_labels: Any = np.array(sizes)[:, None]
        self._log = PeriodLog(
            ends.copy(),
            take_array(arrays, "history.numbers", np.int64, shape[:2], -1).copy(),
            take_array(arrays, "history.activity", np.float64, shape[:2]).copy(),
            take_array(arrays, "history.leading", np.int32, shape, -1, n_labels).copy(),
        )
        self._size = len(ends)
        self._patterns = Patterns.restore(arrays, sizes, rank)
        self._n_reviews = check_int(meta["n_reviews"], "n_reviews", 0, 2**50)
        self.due_lap = check_int(meta["due_lap"], "due_lap", -MAX_LAP, 2 * MAX_LAP)

    def _look(self) -> Review:
        """Return what a review would add now."""
        self.catch_up()
        return self._judge(self._n_reviews, Sight.of(self._engine))

    def _judge(self, number: int, sight: Sight) -> Review:
        lap, phase = sight.clock
        layout = self._intake.layout
        now = sight.snapshot()
        # Each review has `rank` numbers to give. So a pattern that is first seen between two keeps its number.
        numbers, patterns = self._patterns.followed(now.signatures, number * layout.rank)
        n_new = layout.n_periods
        n_replaced = 0
        if self._size:
            last_lap, last_phase = time_at(self._log.ends, self._size - 1)
            share = self._intake.timeline.share
            n_passed = max(lap - last_lap + round(share(phase) - share(last_phase)), 0)
            n_new = min(n_passed + self._n_unsettled, layout.n_periods)
            n_replaced = min(max(n_new - n_passed, 0), self._size)
        periods = self._new_log(n_new)
        periods.ends[:, LAP] = np.arange(lap - n_new + 1, lap + 1)
        periods.ends[:, PHASE] = phase
        periods.numbers[:] = np.where(now.activity.any(axis=0), numbers, -1)
        periods.activity[:] = now.activity[layout.n_periods - n_new :]
        periods.leading[:] = now.leading
        return Review(numbers, patterns, periods, n_replaced)

    def _new_log(self, n_periods: int) -> PeriodLog:
        layout = self._intake.layout
        return PeriodLog(
            np.empty((n_periods, 2), np.int64),
            np.empty((n_periods, layout.rank), np.int64),
            np.empty((n_periods, layout.rank)),
            np.empty((n_periods, layout.rank, len(layout.modes), N_LEADING), np.int32),
        )


def _write(log: PeriodLog, start: int, periods: PeriodLog) -> None:
    for array, new in zip(log, periods, strict=True):
        array[start : start + len(new)] = new


def _has_started(numbers: np.ndarray, activity: np.ndarray, n_first: int) -> np.ndarray:
    """Tell which rows, in time order, are not from before their pattern's start.

    A review logs a new pattern for all of its periods, also for those in which it had not begun.
    """
    sizes = pd.Series(np.abs(activity))
    is_early = sizes.groupby(numbers).cumcount() < n_first
    early_peak = sizes.where(is_early).groupby(numbers).transform("max")
    return (sizes > _STARTED * early_peak).groupby(numbers).cummax().to_numpy(bool)
