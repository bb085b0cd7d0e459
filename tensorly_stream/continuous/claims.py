"""Returns a long-standing pattern to its position after it has been crowded out.

While one regime gives way to another the window holds both, which may be more patterns than there are
components. The best fit then drops the weakest for a while, and takes it up again wherever there is room.
"""

import math

import numpy as np

from tensorly_stream._core.state import Ints, State, compiled, expanded
from tensorly_stream.continuous.draft import Draft
from tensorly_stream.continuous.products import Entries
from tensorly_stream.continuous.window import Window

# A component has a pattern if it loads on that pattern's cell with at least this share of its first strength.
_LIKENESS = 0.5
# A component is going on if its latest period has this share of its typical activity.
_ACTIVE = 0.1


class Claims(State):
    """For each position, the strongest cell of the pattern that holds it, and the laps `since` and last `seen`.

    A pattern that has gone on for half a window keeps its claim for a window after it was last seen.
    """

    cells: Entries
    since: Ints
    seen: Ints

    def __init__(self, order: int, rank: int) -> None:
        self.cells = Entries(rank, order)
        self.since, self.seen = np.zeros(rank, np.int64), np.zeros(rank, np.int64)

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

    @expanded
    def is_active(self, window: Window, draft: Draft, lane: int) -> bool:
        latest = draft.factors.rows[window.n_periods - 1, draft.front + lane]
        return window.n_periods * latest * latest > _ACTIVE**2 * draft.grams.square(
            draft.grams.order - 1, lane
        )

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
        self.since[position] = self.seen[position] = window.lap

    @compiled
    def settle(self, window: Window, draft: Draft, lanes: np.ndarray, turn: int) -> None:
        """After a sweep, reorder `lanes` to honour claims. The position whose `turn` it is may take a new one."""
        for position in range(len(lanes)):
            if self.holds(draft, position, lanes[position]):
                if self.is_active(window, draft, lanes[position]):
                    self.seen[position] = window.lap
                continue
            tenure, absence = self.seen[position] - self.since[position], window.lap - self.seen[position]
            if 2 * tenure < window.n_periods or absence > window.n_periods or not self.cells.values[position]:
                if position == turn:
                    self.stake(window, draft, position, lanes[position])
                continue
            for other in range(len(lanes)):
                lane = lanes[other]
                if not (self.is_active(window, draft, lane) and self.holds(draft, position, lane)):
                    continue
                if self.since[other] > self.since[position] or not self.holds(draft, other, lane):
                    lanes[position], lanes[other] = lane, lanes[position]
                    break
