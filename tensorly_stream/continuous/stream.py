"""A running model, and how checked rows get into it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from tensorly_stream._core.checks import show
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.intake import Batch, Intake, Time


class Stream:
    """Keeps the labels and the engine in step, also when a call is cut short, and counts the rows that are late."""

    def __init__(self, intake: Intake, engine: Engine, n_dropped: int = 0) -> None:
        self.intake, self.engine, self.n_dropped = intake, engine, n_dropped

    @property
    def time(self) -> Any:
        """The clock, in the kind of time that the user gave."""
        return self.intake.timeline.time(*self.engine.clock)

    def feed(self, batch: Batch, verbose: bool, scores: np.ndarray | None = None) -> None:
        """Process a batch, and write the score of each of its rows."""
        if batch.n_dropped:
            self._drop(batch.n_dropped)
        if not len(batch.times):
            return
        engine, rows = self.engine, (batch.times, batch.indices, batch.values)
        with self.accepting(batch.new_labels, batch.kind):
            if not verbose:
                return engine.feed(*rows, scores)
            with tqdm(total=len(batch.times), unit="row", unit_scale=True) as bar:
                engine.feed(*rows, scores, lambda n_done: bar.update(n_done - bar.n))
                bar.update(bar.total - bar.n)

    @contextmanager
    def accepting(self, new_labels: list[list[Any]], kind: str | None) -> Iterator[None]:
        """Take on the labels and the kind of time of checked rows. If feeding them fails, keep only those reached."""
        try:
            self.intake.accept(new_labels, kind)
            self.engine.allot(self.intake.sizes())
            yield
        except BaseException:
            self.intake.forget_after(self.engine.shape)
            raise

    def admits(self, given: Any, time: Time) -> bool:
        """Check the time of one row against the clock. False means that the row was dropped."""
        engine, intake, clock = self.engine, self.intake, self.engine.clock
        if time[0] - clock[0] + 1 > intake.max_gap and engine.n_at_stake > 1 and intake.is_jump(clock, time):
            raise intake.refuse_jump(f"time: {show(given)}", clock, engine.n_at_stake, 1)
        if clock[0] - time[0] - (time[1] > clock[1]) < intake.layout.n_periods:
            return True
        self._drop(1)
        return False

    def _drop(self, n_rows: int) -> None:
        # The warning comes first, as the caller may have made it an error.
        warnings.warn(
            f"Dropped {n_rows:,} row(s) older than the whole window, which ends at {self.time}; see n_dropped_.",
            stacklevel=4,
        )
        self.n_dropped += n_rows
