"""Shared by the solvers for counts and missing cells: when to sweep, and passes that can pause anywhere."""

from tensorly_stream._compiled.state import State, compiled, expanded
from tensorly_stream.continuous.solvers.cache import FLAG, NATURAL, Cache
from tensorly_stream.continuous.solvers.protocol import CLEAR, GATHER, IDLE, SEND
from tensorly_stream.continuous.window.window import Window

#: The cells that are taken at once.
RUN = 192
# The most multiply-adds after one event.
_SLICE = 2e5


class Passes(State):
    """Sweeps as often as a `budget` of multiply-adds for each row of the stream allows. A subclass is the sweep.

    `GATHER` is a pass over the cells, and the other stages are passes over the live rows of one mode.
    """

    stage: int
    mode: int
    cursor: int
    #: The share of a sweep that events have earned, and what an arrival or expiry and a shift each add to it.
    due: float
    per_row: float
    per_shift: float
    is_due: int
    #: The work of the sweep under way.
    spent: float
    budget: float
    top_pace: float

    def __init__(self, effort: float, budget: float, top_pace: float) -> None:
        self.budget = effort * budget
        self.top_pace = effort * top_pace
        self.per_row = 1.0

    def keep(self, cache: Cache) -> None:
        order = len(cache.window.modes.sizes)
        cache.numbers("passes", self, stage=(0, SEND + 1), mode=(0, order), cursor=(0, 2**32), is_due=FLAG)
        cache.numbers("passes", self, due=NATURAL, per_row=NATURAL, per_shift=NATURAL, spent=NATURAL)

    def next_pass(self, window: Window) -> None:
        """End a pass, and set the `stage` and `mode` of the next. A sweep goes from `IDLE` back to it."""
        raise NotImplementedError

    def gather(self, window: Window, first: int, last: int) -> float:
        """Take a range of cells, and return the work."""
        raise NotImplementedError

    def visit(self, row: int) -> float:
        """Take a row, and return the work."""
        raise NotImplementedError

    def drop(self, row: int) -> None:
        """Clear a row that is retired."""
        raise NotImplementedError

    @expanded
    def count(self, window: Window, weight: float) -> None:
        """Count the current event as `weight` usual ones."""
        self.due += weight * (self.per_shift if window.is_shift() else self.per_row)
        self.is_due = (self.due >= 1.0) | (self.stage != IDLE)

    @expanded
    def make_moves(self, window: Window, lap: int, phase: int) -> int:
        return 0

    @expanded
    def is_behind(self, window: Window) -> bool:
        return self.is_due != 0

    @compiled
    def catch_up(self, window: Window) -> float:
        modes = window.modes
        work = 0.0
        self.is_due = 0
        if self.stage == IDLE:
            self.due = self.spent = 0.0
        while work < _SLICE:
            first = self.cursor
            size = window.cells.size if self.stage == GATHER else modes.n_live[self.mode]
            if self.stage == IDLE or first >= size:
                self.next_pass(window)
                self.cursor = 0
                if self.stage == IDLE:
                    n_rows = max(window.schedule.n_rows(), 1)
                    # A row earns a third as it arrives, a third by all its shifts, and a third as it expires.
                    self.per_row = min(self.top_pace / n_rows, self.budget / (self.spent + work + 1.0)) / 3
                    self.per_shift = self.per_row / window.n_periods
                    break
            elif self.stage == GATHER:
                self.cursor = min(size, first + RUN)
                work += self.gather(window, first, self.cursor)
            else:
                row = modes.live[self.mode, first]
                if self.stage == CLEAR and not modes.usage[row].support:
                    self.drop(row)
                    modes.retire(self.mode, first)
                else:
                    self.cursor += 1
                    work += self.visit(row)
        self.spent += work
        return work
