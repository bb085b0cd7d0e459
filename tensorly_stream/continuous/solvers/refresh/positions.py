"""Returns a long-standing pattern to its position after it has been crowded out.

While one regime gives way to another the window holds both, which may be more patterns than there are
components. The best fit then merges or drops some for a while, and takes them up again wherever there is room.
"""

import math

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, minimum, splat, store
from tensorly_stream._compiled.state import Ints, Matrix, State, compiled
from tensorly_stream._numerics.products import IdEntries
from tensorly_stream._numerics.tolerances import ROUNDING, TIE, VANISHED
from tensorly_stream.continuous.solvers.cache import Cache
from tensorly_stream.continuous.solvers.refresh.constants import N_LABELS, SAME
from tensorly_stream.continuous.solvers.refresh.sweep import Sweep
from tensorly_stream.continuous.window.window import Window


class Positions(State):
    """For each position, the leading labels of the pattern that has a claim on it.

    A claim is `N_LABELS` entries of `labels`, whose values flag it as held, and their `loadings`, scaled so that
    the pattern's own unit column scores 1. It is renewed only a window after it was `staked`, or it would follow a
    component that slowly turns into another. Once its pattern is no longer `seen`, it holds for as long as
    the pattern had lasted `since` it came, up to a window.
    """

    labels: IdEntries
    loadings: Matrix
    since: Ints
    staked: Ints
    seen: Ints
    scales: Matrix
    likeness: Matrix

    def __init__(self, order: int, rank: int, width: int) -> None:
        self.labels = IdEntries(rank * N_LABELS, order - 1)
        self.loadings = np.zeros((rank * N_LABELS, order - 1))
        self.since, self.staked, self.seen = np.zeros((3, rank), np.int64)
        self.scales = aligned_zeros((order - 1, width))
        self.likeness = aligned_zeros((2, width))

    def keep(self, cache: Cache) -> None:
        is_held = cache.array("positions.held", self.labels.values) > 0
        cache.ids("positions.labels", self.labels.ids, is_held)
        for name in "loadings", "since", "staked", "seen":
            cache.array(f"positions.{name}", getattr(self, name))

    @compiled
    def compare(self, sweep: Sweep, position: int, row: int) -> None:
        """Set ``likeness[row]``, to the squared cosine, roughly, of each lane with a position's claim."""
        rows = sweep.factors.rows
        first = position * N_LABELS
        for column in range(0, sweep.factors.width, LANES):
            product = splat(self.labels.values[first], LANES)
            for mode in range(len(self.scales)):
                score = splat(0.0, LANES)
                for label in range(first, first + N_LABELS):
                    loadings = load(rows, self.labels.ids[label, mode], sweep.front + column, LANES)
                    score += self.loadings[label, mode] * loadings
                score = maximum(score, -1.0 * score) * load(self.scales, mode, column, LANES)
                # Above 1, the lane is a narrower pattern on the same labels.
                product *= maximum(minimum(score, 2.0 - score), 0.0)
            store(self.likeness, row, column, product * product)

    @compiled
    def stake(self, window: Window, sweep: Sweep, position: int, lane: int) -> None:
        """Give a position to the pattern in a lane."""
        modes = window.modes
        rows = sweep.factors.rows
        ids = self.labels.ids
        loadings = self.loadings
        first = position * N_LABELS
        last = (position + 1) * N_LABELS - 1
        for mode in range(len(self.scales)):
            for label in range(first, last + 1):
                ids[label, mode] = modes.ids[mode, 0]
                loadings[label, mode] = 0.0
                self.labels.values[label] = 1.0
            for place in range(modes.n_live[mode]):
                row = modes.live[mode, place]
                label = last + 1
                loading = rows[row, sweep.front + lane] * self.scales[mode, lane]
                # The margin keeps rounding from deciding ties.
                while label > first and abs(loading) > TIE - 1.0 + abs(loadings[label - 1, mode]):
                    label -= 1
                    if label < last:
                        ids[label + 1, mode] = ids[label, mode]
                        loadings[label + 1, mode] = loadings[label, mode]
                    ids[label, mode] = row
                    loadings[label, mode] = loading
            square = ROUNDING
            for label in range(first, last + 1):
                square += loadings[label, mode] ** 2
            for label in range(first, last + 1):
                loadings[label, mode] /= square
        self.staked[position] = self.seen[position] = window.lap

    @compiled
    def reclaim(self, sweep: Sweep, lanes: np.ndarray, position: int) -> bool:
        """Swap in the component that is most like a position's claim, if that helps. Tell whether it is there."""
        likeness = self.likeness
        other = position
        self.compare(sweep, position, 0)
        for candidate, lane in enumerate(lanes):
            if likeness[0, lane] > TIE * max(likeness[0, lanes[other]], SAME):
                other = candidate
        mine = lanes[position]
        theirs = lanes[other]
        if other != position and likeness[0, mine] < SAME:
            self.compare(sweep, other, 1)
            if likeness[0, theirs] + likeness[1, mine] > TIE * (likeness[0, mine] + likeness[1, theirs]):
                lanes[position] = theirs
                lanes[other] = mine
        return likeness[0, lanes[position]] > SAME

    @compiled
    def settle(self, window: Window, sweep: Sweep, lanes: np.ndarray, generation: int) -> None:
        """After a sweep, let the position whose turn it is reorder `lanes`, and make or renew its claim."""
        for mode in range(len(self.scales)):
            for k in range(sweep.factors.width):
                square = sweep.grams.square(mode, k)
                self.scales[mode, k] = 1.0 / math.sqrt(square) if square > VANISHED else 0.0
        position = generation % len(lanes)
        is_held = self.labels.values[position * N_LABELS] > 0
        if is_held and self.reclaim(sweep, lanes, position):
            self.seen[position] = window.lap
            if window.lap - self.staked[position] < window.n_periods:
                return
        else:
            tenure = min(self.seen[position] - self.since[position], window.n_periods)
            if is_held and window.lap - self.seen[position] <= tenure:
                return
            self.since[position] = window.lap
        self.stake(window, sweep, position, lanes[position])
