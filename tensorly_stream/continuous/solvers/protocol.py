"""What a solver is. Nothing outside this folder uses more of one."""

from typing import Any, Protocol

import numpy as np

from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.window.window import Window

#: The stages of a sweep that pauses between events. `CLEAR` retires idle rows, `GATHER` reads the cells, `SOLVE` finds
#: new rows, and `SEND` hands those to the other modes.
IDLE, CLEAR, GATHER, SOLVE, SEND = range(5)


class Solver(Protocol):
    """A `State` that keeps factors for a window, with a row for each id of its `Modes`.

    Its results depend on the events alone: never on a capacity, on the value of an id, on where calls begin and
    end, or on what was read. *Work* is a rough count of multiply-adds, by which a long call pauses for Ctrl-C.
    """

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        """As a new solver, go on from a decomposition of the window, with unit columns."""

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        """Return the factor rows of a mode's labels, `rank` wide. Those that are not live are the `blank` one."""

    def products(self, mode: int, ids: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Return ``rows(mode, ids) @ vector`` for rising ids, without a copy of the rows; see `row_products`."""

    def blank(self, mode: int) -> np.ndarray | float:
        """Return the row of a slice of which nothing is known: zero, unless absent cells are missing."""

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        """Return the rows of the time mode that `periods` index."""

    def forget(self, ids: np.ndarray) -> None:
        """Zero the rows of labels that have no support, so that new labels can take them."""

    def make_room(self, window: Window) -> None:
        """Grow until `has_room`. Allocate all that belongs together before assigning any of it."""

    def keep(self, cache: Cache) -> None:
        """Name all working state. The same call writes it to a file and, on a new solver, reads it back."""

    # The event loop calls the rest, which are compiled.

    def has_room(self, window: Window) -> bool:
        """Tell whether there is storage for any event."""

    def make_moves(self, window: Window, lap: int, phase: int) -> int:
        """Make some of the moves that are due by a time, in a faster way with the same result. Returns how many.

        A solver that has no such way returns 0.
        """

    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        """Follow ``window.change[side]``, which has just been added to a cell."""

    def cell_leaves(self, window: Window, cell: int) -> None:
        """Follow the last cell, which is about to take the position of one with no rows."""

    def react(self, window: Window, learns: bool) -> float:
        """Answer the event that has just been applied. Returns the work, or -1 if the factors have diverged.

        Unless it `learns`, the call is being abandoned, and the solver only keeps its books.
        """

    def is_behind(self, window: Window) -> bool:
        """Tell whether `catch_up` must run before the next event."""

    def catch_up(self, window: Window) -> float:
        """Do a piece of the work that `react` has put off, and return its amount."""
