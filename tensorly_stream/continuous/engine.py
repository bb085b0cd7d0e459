"""Runs the event loop: grows its storage, and leaves the window true to its clock when a call is cut short.

Kernels check no bounds. So each part allocates all that it needs before it assigns any of it, with signals held
back, and the loop asks every part for room before an event.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensorly_stream._compiled.calls import compiled_for
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING, POISSON
from tensorly_stream._inputs.times import LAP, PHASE
from tensorly_stream._numerics.randomness import Random
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.solvers.loop import DIVERGED, DONE, FULL, PAUSED, Task, run
from tensorly_stream.continuous.solvers.missing.solver import MissingSolver
from tensorly_stream.continuous.solvers.paper.solver import SliceNStitch
from tensorly_stream.continuous.solvers.poisson.solver import PoissonSolver
from tensorly_stream.continuous.solvers.protocol import Solver
from tensorly_stream.continuous.solvers.refresh.solver import Refresh
from tensorly_stream.continuous.window.window import Arrivals, Window
from tensorly_stream.events.clock import Time, ages
from tensorly_stream.events.settings import Layout
from tensorly_stream.models.algebra import normalize


class DivergenceError(ValueError):
    """An unclipped solver's factors have run away from the data."""


def new_solver(window: Window, layout: Layout, method: Method, random: Random) -> Solver:
    """Return the solver that a method names, for the layout's loss."""
    rank = layout.rank
    if layout.kind == POISSON:
        return PoissonSolver(window, rank, method.effort, random)
    if layout.kind == MISSING:
        return MissingSolver(window, rank, method.effort, method.non_negative, random)
    if method.solver == "refresh":
        return Refresh(window, rank, method.effort, method.non_negative, random)
    clip = method.clip or 0.0
    return SliceNStitch(window, method.solver, rank, method.n_samples, clip, method.non_negative, random)


class Engine:
    """A window and the solver that follows it."""

    def __init__(self, layout: Layout, method: Method, rng: np.random.Generator) -> None:
        self.layout = layout
        self.method = method
        self.random = Random(rng)
        self.window = Window(len(layout.modes), layout.n_periods)
        self.solver = new_solver(self.window, layout, method, self.random)
        if layout.shape is not None:
            self.widen(layout.shape)
        none = np.zeros((0, 2), np.int64), np.zeros((0, len(layout.modes)), np.uint32), np.zeros(0)
        self._advancing = Task(Arrivals(*none))

    @cached_property
    def _run(self) -> Callable[[Window, Solver, Task], int]:
        """The loop for this solver."""
        return compiled_for(run, self.window, self.solver, self._advancing)

    @property
    def clock(self) -> Time:
        """The end of the latest period. Set it only while the window is empty."""
        return self.window.lap, self.window.phase

    @clock.setter
    def clock(self, time: Time) -> None:
        self.window.lap, self.window.phase = time

    @property
    def n_rows(self) -> int:
        """The number of rows in the window."""
        return self.window.schedule.ring.size + self.window.schedule.late.size

    @property
    def n_arrivals(self) -> int:
        """The number of rows that have ever entered."""
        return self.window.n_arrivals

    @n_arrivals.setter
    def n_arrivals(self, n_rows: int) -> None:
        self.window.n_arrivals = n_rows

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.window.modes.sizes.tolist())

    def records(self, since: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times, indices and values of the rows in the periods from `since` on."""
        return self.window.rows(since)

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of the indices and values of the window's non-zero cells, or of all its observed ones."""
        cells = self.window.cells
        ids = cells.entries.ids[: cells.size]
        values = cells.entries.values[: cells.size]
        if self.layout.kind == MISSING:
            return self.window.modes.to_indices(ids), values / cells.books["n_rows"][: cells.size]
        kept = np.flatnonzero(values)
        return self.window.modes.to_indices(ids if len(kept) == len(ids) else ids[kept]), values[kept]

    def rows(self, mode: int, indices: Any = slice(None)) -> np.ndarray:
        """Return rows of a mode's factor, which is not normalised."""
        if mode == len(self.layout.modes):
            return self.solver.time_factor(self.window, indices)
        return self.solver.rows(mode, self.window.modes.of_mode(mode)[indices])

    def live_rows(self, mode: int) -> np.ndarray:
        """Return those rows of a mode other than time that may be non-zero, in any order."""
        return self.solver.rows(mode, self.window.modes.live_of(mode))

    def decomposition(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weights and the factors with unit columns."""
        return normalize([self.rows(mode) for mode in range(len(self.shape))])

    def idle(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a mode that have no row in the window, and the clock when each last had an arrival."""
        ids = self.window.modes.of_mode(mode)
        indices = np.flatnonzero(self.window.modes.usage["support"][ids] == 0)
        return indices, self.window.modes.last_seen(ids[indices])

    def forget(self, mode: int, indices: np.ndarray) -> None:
        """Zero the factor rows of idle indices, so that new labels can take them."""
        self.solver.forget(self.window.modes.of_mode(mode)[indices])

    def adopt(self, method: Method, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        """Go on from a decomposition of the window, with a new solver."""
        solver = new_solver(self.window, self.layout, method, self.random)
        solver.adopt(self.window, weights, [factor * (weights != 0) for factor in factors])
        with uninterrupted():
            self.method = method
            self.solver = solver
            vars(self).pop("_run", None)

    def allot(self, sizes: Sequence[int]) -> None:
        """Make room for modes of these sizes."""
        modes = self.window.modes
        if any(map(int.__gt__, sizes, modes.allotted)):
            with uninterrupted():
                modes.allot(sizes)

    def widen(self, sizes: Sequence[int]) -> None:
        """Give the modes these sizes, with rows of zeros for the indices that have had no arrival."""
        self.allot(sizes)
        self._make_room()
        self.window.modes.sizes[:-1] = sizes

    def fill(self, times: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Put rows from before the clock into an empty window. No solver learns of them, so `adopt` must follow."""
        order = np.lexsort((times[:, PHASE], times[:, LAP] + ages(times, self.clock)))
        self.window.load(Arrivals(times[order], indices[order], values[order]))

    def feed(
        self,
        times: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        report: Callable[[int], object] | None = None,
    ) -> None:
        """Process rows in time order, now and then reporting how many are in."""
        self.drive(Task(Arrivals(times, indices, values)), report)

    def advance(self, time: Time) -> None:
        """Process the shifts and expiries up to a time."""
        self._advancing.lap, self._advancing.phase = time
        self.drive(self._advancing)

    def drive(self, task: Task, report: Callable[[int], object] | None = None, status: int = PAUSED) -> None:
        """Run the loop until a task is done, going on from what it last returned."""
        try:
            while status != DONE:
                if status == FULL:
                    self._make_room()
                elif status == DIVERGED:
                    raise DivergenceError(
                        f"solver={self.method.solver!r} has diverged, as unclipped solvers can. The model holds "
                        "the events up to time_. Go on with a stable solver, 'refresh', 'sns_vec+' or 'sns_rnd+', "
                        "for example by model.set_params(solver='refresh').refit()."
                    )
                elif report is not None:
                    report(task.rows.n_done)
                status = self._run(self.window, self.solver, task)
        except BaseException:
            if task.learns:
                self.abandon()
            raise

    def abandon(self) -> None:
        """Make the moves that are due at the clock, after a call that was cut short."""
        if self.window.has_moves_due():
            with uninterrupted():
                self.drive(Task(self._advancing.rows, learns=False))

    def _make_room(self) -> None:
        with uninterrupted():
            self.window.make_room()
            self.solver.make_room(self.window)
