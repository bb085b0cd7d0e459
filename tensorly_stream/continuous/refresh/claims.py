"""Returns a long-standing pattern to its position after it has been crowded out.

While one regime gives way to another the window holds both, which may be more patterns than there are
components. The best fit then merges or drops some for a while, and takes them up again wherever there is room.
"""

import math

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, minimum, splat, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream._numerics.products import Entries
from tensorly_stream.continuous.refresh.draft import Draft
from tensorly_stream.continuous.window.events import Window

# The labels of each mode by which a pattern is known, and the positions that are looked at after a sweep.
_N_LABELS, _N_TURNS = 16, 4
# A component has a claim's pattern from this likeness on. A swap must add this much to the squared likenesses.
_SAME, _GAIN = 0.8, 0.1
# A pattern is steady if its activity is this even over the window.
_STEADY = 0.7


class Claims(State):
    """For each position, the leading labels of the last steady pattern there.

    A claim is `_N_LABELS` entries of `labels`, whose values flag it as held, and their `loadings`, scaled so that
    the pattern's own unit column scores 1. It is renewed only a window after it was `staked`, or it would follow a
    component that slowly turns into another. Once its pattern is no longer `seen`, it holds for twice the
    time that the pattern had lasted `since` it came, up to two windows.
    """

    labels: Entries
    loadings: Matrix
    since: Ints
    staked: Ints
    seen: Ints
    scales: Matrix
    likeness: Matrix

    def __init__(self, order: int, rank: int, width: int) -> None:
        self.labels, self.loadings = Entries(rank * _N_LABELS, order), np.zeros((rank * _N_LABELS, order - 1))
        self.since, self.staked, self.seen = np.zeros((3, rank), np.int64)
        self.scales, self.likeness = aligned_zeros((order - 1, width)), aligned_zeros((2, width))

    @compiled
    def compare(self, draft: Draft, position: int, row: int) -> None:
        """Set ``likeness[row]``, from 0 to 1, to how much each lane is like a position's claim."""
        rows, first = draft.factors.rows, position * _N_LABELS
        for column in range(0, draft.factors.width, LANES):
            product = splat(self.labels.values[first], LANES)
            for mode in range(len(self.scales)):
                score = splat(0.0, LANES)
                for label in range(first, first + _N_LABELS):
                    loadings = load(rows, self.labels.ids[label, mode], draft.front + column, LANES)
                    score += self.loadings[label, mode] * loadings
                score = maximum(score, -1.0 * score) * load(self.scales, mode, column, LANES)
                # Above 1, the lane is a narrower pattern on the same labels.
                product *= maximum(minimum(score, 2.0 - score), 0.0)
            store(self.likeness, row, column, product)

    @compiled
    def stake(self, window: Window, draft: Draft, position: int, lane: int) -> None:
        """Give a position to the pattern in a lane."""
        roster, rows, ids, loadings = window.roster, draft.factors.rows, self.labels.ids, self.loadings
        first, last = position * _N_LABELS, (position + 1) * _N_LABELS - 1
        for mode in range(len(self.scales)):
            for label in range(first, last + 1):
                ids[label, mode], loadings[label, mode] = roster.ids[mode, 0], 0.0
                self.labels.values[label] = 1.0
            for place in range(roster.n_live[mode]):
                row, label = roster.live[mode, place], last + 1
                loading = rows[row, draft.front + lane] * self.scales[mode, lane]
                # The margin keeps rounding from deciding ties.
                while label > first and abs(loading) > 1e-6 + abs(loadings[label - 1, mode]):
                    label -= 1
                    if label < last:
                        ids[label + 1, mode], loadings[label + 1, mode] = (
                            ids[label, mode],
                            loadings[label, mode],
                        )
                    ids[label, mode], loadings[label, mode] = row, loading
            square = 1e-12
            for label in range(first, last + 1):
                square += loadings[label, mode] ** 2
            for label in range(first, last + 1):
                loadings[label, mode] /= square
        self.staked[position] = self.seen[position] = window.lap

    @compiled
    def reclaim(self, draft: Draft, lanes: np.ndarray, position: int) -> float:
        """Swap in the component that is most like a position's claim, if that helps. Returns its likeness then."""
        likeness, other = self.likeness, position
        self.compare(draft, position, 0)
        for candidate, lane in enumerate(lanes):
            if likeness[0, lane] > 1e-6 + max(likeness[0, lanes[other]], _SAME):
                other = candidate
        if other != position and likeness[0, lanes[position]] < _SAME:
            self.compare(draft, other, 1)
            mine, theirs = lanes[position], lanes[other]
            swapped = likeness[0, theirs] ** 2 + likeness[1, mine] ** 2
            if swapped > _GAIN + likeness[0, mine] ** 2 + likeness[1, theirs] ** 2:
                lanes[position], lanes[other] = theirs, mine
        return likeness[0, lanes[position]]

    @compiled
    def settle(
        self, window: Window, draft: Draft, lanes: np.ndarray, evenness: Floats, n_sweeps: int
    ) -> None:
        """After a sweep, let the positions whose turn it is reorder `lanes`, and make or renew their claims."""
        for mode in range(len(self.scales)):
            for k in range(draft.factors.width):
                square = draft.grams.square(mode, k)
                self.scales[mode, k] = 1.0 / math.sqrt(square) if square > 1e-280 else 0.0
        for turn in range(min(_N_TURNS, len(lanes))):
            position = (n_sweeps * _N_TURNS + turn) % len(lanes)
            is_held = self.labels.values[position * _N_LABELS] > 0
            is_same = is_held and self.reclaim(draft, lanes, position) > _SAME
            is_steady = evenness[lanes[position]] > _STEADY
            if is_same:
                self.seen[position] = window.lap
                if is_steady and window.lap - self.staked[position] >= window.n_periods:
                    self.stake(window, draft, position, lanes[position])
            elif is_steady:
                tenure = min(self.seen[position] - self.since[position], window.n_periods)
                if not is_held or window.lap - self.seen[position] > 2 * tenure:
                    self.stake(window, draft, position, lanes[position])
                    self.since[position] = window.lap
