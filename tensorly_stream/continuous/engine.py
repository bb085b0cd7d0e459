"""Runs the kernels: grows their storage, and keeps window and solver consistent when a call is cut short.

Kernels check no bounds, so arrays that belong together are replaced with Ctrl-C held back.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numba import typeof

from tensorly_stream._compiled.lanes import LANES, padded
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._inputs.times import Timeline
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.als.algebra import normalize
from tensorly_stream.continuous.intake import Time, ages
from tensorly_stream.continuous.paper.solver import SliceNStitch
from tensorly_stream.continuous.refresh.solver import Refresh
from tensorly_stream.continuous.settings import Layout, Method
from tensorly_stream.continuous.window.events import DIVERGED, DONE, FULL, Window, run
from tensorly_stream.continuous.window.schedule import Records
from tensorly_stream.continuous.window.scorer import Scorer


class DivergenceError(ValueError):
    """An unclipped solver's factors have run away from the data."""


class Engine:
    """A window and the solver that follows it."""

    solver: Refresh | SliceNStitch

    def __init__(self, layout: Layout, method: Method, timeline: Timeline, rng: np.random.Generator) -> None:
        self.layout, self.method = layout, method
        scorer = Scorer(float(timeline.period), timeline.numeric, padded(layout.rank) + LANES)
        self.window = Window(len(layout.modes), layout.n_periods, scorer)
        if layout.shape is not None:
            self.window.roster.allot(layout.shape)
            self.window.roster.sizes[:-1] = layout.shape
        self.solver = self._new_solver(method, Random(rng))
        one = self.window.batch
        self._one, self._one_score = one, self.window.scores
        self._views: Any = (
            one.times.reshape(-1).data,
            one.ids.reshape(-1).data,
            one.values.data,
            self._one_score.data,
        )

    def _new_solver(self, method: Method, random: Random) -> Refresh | SliceNStitch:
        window, rank = self.window, self.layout.rank
        if method.solver == "refresh":
            return Refresh(window, rank, method.effort, method.non_negative, random)
        clip = method.clip or 0.0
        return SliceNStitch(window, method.solver, rank, method.n_samples, clip, method.non_negative, random)

    @cached_property
    def _run(self) -> Callable[[Window, Any], int]:
        """The kernel for this solver, without the dispatch that costs as much as an event."""
        return run.compile((typeof(self.window), typeof(self.solver)))  # type: ignore[attr-defined]

    @property
    def clock(self) -> Time:
        return self.window.lap, self.window.phase

    @clock.setter
    def clock(self, time: Time) -> None:
        self.window.lap, self.window.phase = self.window.end_lap, self.window.end_phase = time

    @property
    def n_rows(self) -> int:
        """The number of rows in the window."""
        return self.window.schedule.ring.size + self.window.schedule.late.size

    @property
    def n_done(self) -> int:
        """How many rows of the latest `feed` or `feed_one` are in. Zero it first, to be sure after any exception."""
        return self.window.n_done

    @n_done.setter
    def n_done(self, n_rows: int) -> None:
        self.window.n_done = n_rows

    def idle(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a mode that have no row in the window, and the clock when each last had an arrival."""
        ids = self.window.roster.of_mode(mode)
        indices = np.flatnonzero(self.window.roster.support[ids] == 0)
        return indices, self.window.roster.last_times[ids[indices]]

    def forget(self, mode: int, indices: np.ndarray) -> None:
        """Zero the factor rows of idle indices, so that new labels can take them."""
        self.solver.factors.rows[self.window.roster.of_mode(mode)[indices]] = 0.0

    @property
    def n_arrivals(self) -> int:
        """The number of rows that have ever entered."""
        return self.window.n_arrivals

    @n_arrivals.setter
    def n_arrivals(self, n_rows: int) -> None:
        self.window.n_arrivals = n_rows

    def records(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times, indices and values of the window's rows."""
        schedule, parts = self.window.schedule, []
        for records, first in (schedule.ring, schedule.front), (schedule.late, 0):
            chosen = (first + np.arange(records.size)) % len(records.values)
            parts.append((records.times[chosen], records.ids[chosen], records.values[chosen]))
        times, ids, values = map(np.concatenate, zip(*parts, strict=True))
        times[:, 0] -= self.layout.n_periods - ids[:, -1].astype(np.int64)
        return times, self.window.roster.to_indices(ids)[:, :-1], values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.window.roster.sizes.tolist())

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of the indices and values of the window's non-zero cells."""
        cells = self.window.cells
        kept = np.flatnonzero(cells.entries.values[: cells.size])
        return self.window.roster.to_indices(cells.entries.ids[kept]), cells.entries.values[kept]

    def rows(self, mode: int, indices: Any = slice(None)) -> np.ndarray:
        """Return rows of a mode's factor, which is not normalised."""
        if mode == len(self.layout.modes):
            return self.solver.periods(self.window)[indices]
        return self.solver.rows(self.window.roster.of_mode(mode)[indices])

    def live_rows(self, mode: int) -> np.ndarray:
        """Return those rows of a mode other than time that may be non-zero, in any order."""
        roster = self.window.roster
        return self.solver.rows(roster.live[mode, : roster.n_live[mode]])

    def decomposition(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weights and the factors with unit columns."""
        return normalize([self.rows(mode) for mode in range(len(self.shape))])

    def adopt(self, method: Method, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        """Go on from a decomposition of the window, with a new solver."""
        with uninterrupted():
            solver = self._new_solver(method, self.solver.random)
            solver.adopt(self.window, weights, [factor * (weights != 0) for factor in factors])
            self.method, self.solver = method, solver
            vars(self).pop("_run", None)

    def allot(self, sizes: Sequence[int]) -> None:
        """Make room for modes of these sizes."""
        roster = self.window.roster
        if any(map(int.__gt__, sizes, roster.allotted)):
            with uninterrupted():
                roster.allot(sizes)
                self.solver.make_room(self.window)

    def widen(self, sizes: Sequence[int]) -> None:
        """Give the modes these sizes, with rows of zeros for the indices that have had no arrival."""
        self.allot(sizes)
        self.window.roster.sizes[:-1] = sizes

    def fill(self, times: np.ndarray, indices: np.ndarray, values: np.ndarray, since: Time) -> None:
        """Put rows into an empty window without learning from them. The clock goes to the last one."""
        self.clock = clock = int(times[-1, 0]), int(times[-1, 1])
        # In the order of their next moves, none of them counts as late.
        order = np.lexsort((times[:, 1], times[:, 0] + ages(times, clock)))
        self.window.schedule.make_room(len(order))
        self.window.learning = 0
        self.feed(times[order], indices[order], values[order])
        self.window.learning = 1
        # Their order and the fixed clock have made the paces meaningless.
        self.window.cells.paces[:] = 0.0
        self.window.scorer.start_lap, self.window.scorer.start_phase = since

    def feed(
        self,
        times: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        scores: np.ndarray | None = None,
        report: Callable[[int], object] | None = None,
    ) -> None:
        """Process rows in time order, writing their `scores` and now and then reporting how many are in."""
        window = self.window
        try:
            window.batch, window.n_done = Records.of(times, indices, values), 0
            window.scores = self._one_score[:0] if scores is None else scores
            self._drive(report)
        finally:
            window.batch, window.scores, self._one.size = self._one, self._one_score, 0

    def feed_one(self, lap: int, phase: int, indices: Sequence[int], value: float) -> float:
        """Process one row, and return its score."""
        times, ids, values, scores = self._views
        times[0], times[1], values[0] = lap, phase, value
        for mode, index in enumerate(indices):
            ids[mode] = index
        self._one.size, self.window.n_done = 1, 0
        self._drive()
        return scores[0]

    def advance(self, time: Time) -> None:
        """Process the shifts and expiries up to a time, which is not before the clock."""
        try:
            self.window.end_lap, self.window.end_phase = time
            self._one.size = 0
            self._drive()
        finally:
            # If this was cut short, the next call must not carry on to `time`.
            self.clock = self.clock

    def _drive(self, report: Callable[[int], object] | None = None) -> None:
        window = self.window
        try:
            while (status := self._run(window, self.solver)) != DONE:
                if status == FULL:
                    self.make_room()
                elif status == DIVERGED:
                    raise DivergenceError(
                        f"solver={self.method.solver!r} has diverged, as unclipped solvers can. The model holds "
                        "the events up to time_. Go on with a stable solver, 'refresh', 'sns_vec+' or 'sns_rnd+', "
                        "for example by model.set_params(solver='refresh').refit()."
                    )
                elif report is not None:
                    report(window.n_done)
        except BaseException:
            # An engine that is interrupted while it fills is thrown away.
            if "_run" in vars(self) and window.learning:
                self._stop_at_clock()
            raise
        if len(window.schedule.ring.values) > max(16 * window.schedule.ring.size, 4096):
            self.make_room()

    def _stop_at_clock(self) -> None:
        """Abandon the call, but take in, without learning, the rows and moves up to the clock.

        The window then matches its definition, and the caller can go on with the rows after the clock.
        """
        window, batch = self.window, self.window.batch
        with uninterrupted():
            batch.size = int(np.count_nonzero(ages(batch.times[: batch.size], self.clock) >= 0))
            window.learning, self.clock = 0, self.clock
            while (status := self._run(window, self.solver)) != DONE:
                if status == FULL:
                    self.make_room()
            window.learning = 1

    def make_room(self) -> None:
        """Fit the storage to the window, with room for a few more events."""
        window = self.window
        with uninterrupted():
            window.schedule.make_room(0)
            window.cells.make_room(window.cells.size)
            self.solver.make_room(window)
