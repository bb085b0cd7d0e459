"""Returns a long-standing pattern to its position after it has been crowded out.

While one regime gives way to another the window holds both, which may be more patterns than there are
components. The best fit then drops the weakest for a while, and takes it up again wherever there is room.
"""

import math

import numpy as np

from tensorly_stream._core.state import Ints, State, compiled, expanded
from tensorly_stream.continuous.arithmetic.products import Entries
from tensorly_stream.continuous.refresh.draft import Draft
from tensorly_stream.continuous.window.events import Window

# A component has a pattern if it loads on that pattern's cell with at least this share of its first strength.
_LIKENESS = 0.5
# A pattern is steady if its activity is this even over the window.
_STEADY = 0.7


class Claims(State):
    """For each position, the strongest cell of the last steady pattern there, and the lap when that was `seen`.

    A claim lapses after a window.
    """

    cells: Entries
    seen: Ints

    def __init__(self, order: int, rank: int) -> None:
        self.cells = Entries(rank, order)
        self.seen = np.zeros(rank, np.int64)

    @compiled
    def strength(self, draft: Draft, position: int, lane: int) -> float:
        """Return the product of a lane's unit loadings on a position's cell."""
        product, square = 1.0, 1.0
        for mode in range(draft.grams.order - 1):
            product *= draft.factors.rows[self.cells.ids[position, mode], draft.front + lane]
            square *= draft.grams.square(mode, lane)
        return abs(product) / math.sqrt(square) if square > 0 else 0.0

    @expanded
    def holds(self, draft: Draft, position: int, lane: int) -> bool:
        return self.strength(draft, position, lane) > _LIKENESS * self.cells.values[position] > 0

    @compiled
    def stake(self, window: Window, draft: Draft, position: int, lane: int) -> None:
        """Give a position to the pattern in a lane."""
        roster, rows = window.roster, draft.factors.rows
        for mode in range(draft.grams.order - 1):
            largest = -1.0
            for place in range(roster.n_live[mode]):
                row = roster.live[mode, place]
                if abs(rows[row, draft.front + lane]) > 1.000001 * largest:
                    largest, self.cells.ids[position, mode] = abs(rows[row, draft.front + lane]), row
        self.cells.values[position] = self.strength(draft, position, lane)
        self.seen[position] = window.lap

    @compiled
    def settle(
        self, window: Window, draft: Draft, lanes: np.ndarray, evenness: np.ndarray, turn: int
    ) -> None:
        """After a sweep, reorder `lanes` to honour claims. The position whose `turn` it is may renew its own."""
        for position in range(len(lanes)):
            if window.lap - self.seen[position] > window.n_periods + 1:
                self.cells.values[position] = 0.0
            if not self.cells.values[position] or self.holds(draft, position, lanes[position]):
                continue
            for other, lane in enumerate(lanes):
                is_back = evenness[lane] > _STEADY and self.holds(draft, position, lane)
                if is_back and not self.holds(draft, other, lane):
                    lanes[position], lanes[other] = lane, lanes[position]
                    break
        lane = lanes[turn]
        is_due = not self.cells.values[turn] or (
            self.seen[turn] != window.lap and self.holds(draft, turn, lane)
        )
        if is_due and evenness[lane] > _STEADY:
            self.stake(window, draft, turn, lane)
