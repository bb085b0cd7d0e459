"""Seasonal indices: what a series usually has at this time of its cycles, over its level.

A bin's *ratio* is its amount over the mean of the turn that is centred on it, so it is learnt half a cycle late. Its
*profile* is the faded mean of its ratios. A turn in which the level moved says little, so it counts for

    (min(M, M') / max(M, M')) ** 4,   where M and M' are the means of this turn and the one before.

The index starts at 1. For each cycle it is multiplied by what that cycle does to the whole stream, and then moves
towards each of the series' own estimates in turn:

    index += trust * (estimate - index).

A stage's trust is the regression of the next ratio on that move, shrunk to the trust that the series' pool has
shown. For a series that has been negative, a ratio is 1 + (amount - mean) / unit instead.

One turn cannot tell a season from an accident, such as an outage. So in a cycle's second turn there is also a *plain*
index, from the shorter cycles alone. Where the two turns disagree, the one that is nearer to it is kept.
A first amount that was bounded, such as a closed Sunday's, counts in full once the second turn bears it out.
"""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import Floats, Record, State, compiled, expanded
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import LIMIT, PLACEHOLDER, PRIOR, SLACK, TURNS
from tensorly_stream.monitoring.distribution import median


class Bin(Record):
    """One series in one bin."""

    profile: float
    #: The weight of the ratios behind `profile`.
    evidence: float
    last_ratio: float
    #: The latest amount per step, as it came and as it was learnt, and whether there was any reading to go by.
    raw: float
    learnt: float
    is_seen: float
    #: The mean of the turn around it, when it was last taught.
    mean: float


class Turn(Record):
    """One series in one cycle."""

    #: The sum of `Bin.learnt`, and the bins that the series has lived through.
    total: float
    n_bins: int
    #: In the bin that is under way.
    raw: float
    learnt: float
    n_steps: float


class Trust(Record):
    """The regression of one series in one stage, as faded sums."""

    value: float
    products: float
    moves: float
    residuals: float
    n_steps: float


class Correction(Record):
    """The index before a stage, and the way from there to the stage's estimate."""

    start: float
    size: float


class SharedTrust(Record):
    """The trust of a pool of series in one stage, and the sums from which the next is made."""

    value: float
    products: float
    moves: float


@inlined
def _ratio(amount: float, mean: float, unit: float) -> float:
    ratio = 1.0 + (amount - mean) / unit if unit else max(amount / mean, 0.0)
    return min(max(ratio, -1.0 / SLACK), 1.0 / SLACK)


@inlined
def stability(now: float, before: float, scale: float) -> float:
    """Return a weight that falls from 1 as two levels differ by a share of the lower, or of `scale` if that is set."""
    scale = scale if scale else min(now, before)
    return scale / (scale + abs(now - before)) if scale > 0 else 0.0


class Seasons(State):
    """The seasons of a track's regular series, by slot. Slots past `capacity` have the stream's season alone."""

    calendar: Calendar
    capacity: int
    #: Shape (bins, slots), so that a step reads memory in order.
    bins: Annotated[np.ndarray, Bin.table(2)]
    #: Shapes (slots, cycles), (slots, stages) and (pools, stages).
    turns: Annotated[np.ndarray, Turn.table(2)]
    trusts: Annotated[np.ndarray, Trust.table(2)]
    pools: Annotated[np.ndarray, SharedTrust.table(2)]
    #: For each cycle, by how much it multiplies the stream's index in the step looked at.
    lifts: Floats
    #: As `index` left them: one for each stage, the cycle that is in its second turn or -1, and the plain index.
    corrections: Annotated[np.ndarray, Correction.table()]
    doubted_cycle: int
    plain: float

    def __init__(self, calendar: Calendar, capacity: int, n_pools: int) -> None:
        self.calendar = calendar
        self.capacity = capacity
        self.bins = Bin.zeros(calendar.n_bins, capacity)
        self.turns = Turn.zeros(capacity, len(calendar.cycles))
        self.trusts = Trust.zeros(capacity, len(calendar.stages))
        self.pools = SharedTrust.zeros(n_pools, len(calendar.stages))
        self.corrections = Correction.zeros(len(calendar.stages))
        self.lifts = np.ones(len(calendar.cycles))

    @compiled
    def start(self, slot: int, pool: int) -> None:
        """Clear a slot for a new series."""
        if slot >= self.capacity:
            return
        for number in range(len(self.bins)):
            own = self.bins[number, slot]
            own.profile = own.evidence = own.last_ratio = own.raw = own.learnt = own.is_seen = own.mean = 0.0
        for number in range(self.turns.shape[1]):
            turn = self.turns[slot, number]
            turn.total = turn.raw = turn.learnt = turn.n_steps = 0.0
            turn.n_bins = 0
        for number in range(self.trusts.shape[1]):
            trust = self.trusts[slot, number]
            trust.products = trust.moves = trust.residuals = trust.n_steps = 0.0
            trust.value = self.pools[pool, number].value

    @compiled
    def index(self, slot: int, unit: float) -> float:
        """Return a series' index in the step looked at, and leave its `corrections`. Slot 0 must be asked first."""
        calendar = self.calendar
        index = inner = 1.0
        number = self.doubted_cycle = -1
        for at in range(len(calendar.stages)):
            keep_rolled()
            stage = calendar.stages[at]
            if stage.cycle != number:
                number = stage.cycle
                inner = index
                index *= self.lifts[number] if slot and not unit else 1.0
                if self.doubted_cycle < 0 and self.is_second_turn(slot, number):
                    self.doubted_cycle = number
                    self.plain = inner if self.is_second_turn(0, number) else index
            move = self.corrections[at]
            move.start = index
            move.size = 0.0
            if slot < self.capacity and self.bins[stage.bin, slot].evidence:
                source = self.bins[stage.bin, slot]
                estimate = source.last_ratio if stage.is_last_turn else source.profile
                if calendar.cycles[number].is_coarse:
                    estimate = estimate + inner - 1.0 if unit else estimate * inner
                move.size = estimate - index
                index += self.trusts[slot, at].value * move.size
            if not slot:
                self.lifts[number] = index / inner if inner > SLACK and not unit else 1.0
        self.plain = index if self.doubted_cycle < 0 else self.plain
        return index

    @expanded
    def is_second_turn(self, slot: int, number: int) -> bool:
        cycle = self.calendar.cycles[number]
        n_lived = self.turns[slot, number].n_bins if slot < self.capacity else 0
        return cycle.n_bins <= n_lived < 2 * cycle.n_bins and not cycle.is_coarse

    @compiled
    def replace_first_turn(self, slot: int, amount: float, level: float, unit: float) -> None:
        """Let an amount take the place of what the doubted cycle's first turn had in the step looked at."""
        for stage in self.calendar.stages:
            if stage.source == self.doubted_cycle:
                own = self.bins[stage.bin, slot]
                own.profile = own.last_ratio = _ratio(amount, level, unit)

    @expanded
    def learn_trust(
        self, slot: int, unit: float, pool: int, raw: float, learnt: float, n_steps: float
    ) -> None:
        """Regress the amount per step in some steps on the moves that `index` has just made."""
        calendar = self.calendar
        number = -1
        ratio = weight = fade = 0.0
        for at in range(len(calendar.stages)):
            keep_rolled()
            move = self.corrections[at]
            if not move.size:
                continue
            if calendar.stages[at].cycle != number:
                number = calendar.stages[at].cycle
                cycle = calendar.cycles[number]
                own = self.bins[cycle.first_bin + cycle.bin, slot]
                mean = self.turns[slot, number].total / cycle.n_bins
                weight = n_steps * (1.0 if unit else stability(mean, own.mean, 0.0) ** 4)
                ratio = _ratio(median(raw, learnt, own.raw), mean, unit) if weight else 0.0
                fade = calendar.memory / (calendar.memory + 2.0 * weight)
            miss = ratio - move.start
            trust = self.trusts[slot, at]
            trust.products = fade * trust.products + weight * move.size * miss
            trust.moves = fade * trust.moves + weight * move.size**2
            trust.residuals = fade * trust.residuals + weight * (miss - trust.value * move.size) ** 2
            trust.n_steps = fade * trust.n_steps + weight
            prior = PRIOR * trust.residuals / (trust.n_steps + PRIOR)
            if trust.moves + prior > MIN_SCALE:
                shared = self.pools[pool, at]
                share = 1.0 / (trust.moves + prior)
                trust.value = min(max((trust.products + prior * shared.value) * share, 0.0), 1.0)
                shared.products += trust.products * share
                shared.moves += trust.moves * share

    @expanded
    def is_trusted(self, slot: int) -> bool:
        """Tell whether a series goes mostly by its own profile of the shortest cycle."""
        return slot < self.capacity and self.trusts.shape[1] > 0 and self.trusts[slot, 0].value > 0.5

    @compiled
    def share_trust(self) -> None:
        """Renew each pool's trust from its series. Without evidence it is a half, but none in a coarse cycle."""
        calendar = self.calendar
        for pool in range(len(self.pools)):
            for at in range(len(calendar.stages)):
                shared = self.pools[pool, at]
                stage = calendar.stages[at]
                start = 0.0 if calendar.cycles[stage.cycle].is_coarse or stage.is_last_turn else 0.5
                shared.value = min(max((shared.products + 0.1 * start) / (shared.moves + 0.1), 0.0), 1.0)
                shared.products = shared.moves = 0.0

    @expanded
    def record(
        self,
        slot: int,
        raw: float,
        learnt: float,
        n_steps: float,
        n_passed: float,
        unit: float,
        spread: float,
    ) -> float:
        """Add the amounts per step of `n_steps` among `n_passed`, and teach the bins that are then due.

        With no steps, `learnt` stands in for the amount. Return the mean of a turn that is the series' first of a
        fine cycle, or else NaN.
        """
        first_mean = np.nan
        for number in range(len(self.calendar.cycles) if slot < self.capacity else 0):
            cycle = self.calendar.cycles[number]
            turn = self.turns[slot, number]
            turn.raw += n_steps * raw
            turn.learnt += n_steps * learnt
            turn.n_steps += n_steps
            if cycle.steps_left <= n_passed:
                self.close_bin(slot, number, learnt, unit, spread)
                if turn.n_bins == cycle.n_bins and not cycle.is_coarse:
                    first_mean = turn.total / cycle.n_bins
        return first_mean

    @compiled
    def close_bin(self, slot: int, number: int, stand_in: float, unit: float, spread: float) -> None:
        cycle = self.calendar.cycles[number]
        turn = self.turns[slot, number]
        n_bins = cycle.n_bins
        own = self.bins[cycle.first_bin + cycle.bin, slot]
        learnt = stand_in
        own.is_seen = min(turn.n_steps, 1.0)
        if turn.n_steps:
            raw = turn.raw / turn.n_steps
            learnt = turn.learnt / turn.n_steps
            pooled = self.calendar.pooled_bins[cycle.first_bin + cycle.bin]
            # What came at this time in the last turn too is no accident. In a first week, the last day of the same kind
            # stands in for that turn. With neither, only a placeholder can be told from the season.
            if turn.n_bins >= n_bins:
                learnt = median(raw, learnt, own.raw)
                if self.is_second_turn(slot, number):
                    _revise_first_turn(own, raw, unit)
            elif pooled >= 0 and self.bins[pooled, slot].is_seen:
                learnt = median(raw, learnt, self.bins[pooled, slot].raw)
            elif abs(raw) <= PLACEHOLDER * max(abs(learnt), unit) and (unit or raw >= 0):
                learnt = raw
            own.raw = raw
            if pooled >= 0:
                self.bins[pooled, slot].raw = raw
                self.bins[pooled, slot].is_seen = 1.0
        turn.total += learnt - own.learnt
        turn.total *= abs(turn.total) > SLACK * abs(own.learnt)
        own.learnt = learnt
        turn.raw = turn.learnt = turn.n_steps = 0.0
        turn.n_bins += 1
        if not cycle.bin:  # Rounding errors must not add up.
            turn.total = 0.0
            for each in range(n_bins):
                turn.total += self.bins[cycle.first_bin + each, slot].learnt

        # The first turn is taught whole. From then on, the bin in the middle of the latest turn is.
        middle = cycle.bin - n_bins // 2
        middle += n_bins * (middle < 0)
        is_first_turn = turn.n_bins == n_bins
        first = 0 if is_first_turn else middle
        stop = n_bins if is_first_turn else middle + (turn.n_bins > n_bins * 3 // 2)
        mean = turn.total / n_bins
        scale = LIMIT * spread if unit else 0.0
        if own.is_seen and (unit or mean > 0):
            own.last_ratio += stability(mean, own.mean, scale) * (_ratio(learnt, mean, unit) - own.last_ratio)
        for each in range(first, stop):
            place = cycle.first_bin + each
            own = self.bins[place, slot]
            if own.is_seen and (unit or mean > 0):
                weight = stability(mean, own.mean, scale) ** 4 if own.evidence else 0.5
                ratio = _ratio(own.learnt, mean, unit)
                own.last_ratio = own.last_ratio if own.evidence else ratio
                _teach(own, ratio, weight, TURNS)
                if self.calendar.pooled_bins[place] >= 0:
                    _teach(self.bins[self.calendar.pooled_bins[place], slot], ratio, weight, 2.0 * TURNS)
            own.mean = mean


@inlined
def _revise_first_turn(own: Bin, raw: float, unit: float) -> None:
    """Undo the bound on a bin's first amount, as far as its second amount, `raw`, bears the first out."""
    believed = median(own.raw, own.learnt, raw)
    if believed != own.learnt and own.evidence:
        own.profile = own.last_ratio = _ratio(believed, own.mean, unit)


@inlined
def _teach(own: Bin, ratio: float, weight: float, memory: float) -> None:
    own.evidence = min(own.evidence + weight, memory)
    own.profile += weight / max(own.evidence, MIN_SCALE) * (ratio - own.profile)
