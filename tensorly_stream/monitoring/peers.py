"""Is a reading far from what its peers imply for it now? See `panel` for what they imply, give or take a spread.

With gap = reading - implied, three *signs* of a fault each have a distance:

    off:    |gap| / spread
    jump:   |gap - the gap before| / spread, as far as that leads away from the implied
    stuck:  sqrt(-2 * n * log(p)), for a reading that has not changed for n steps in which it should have

That is, the implied has meanwhile moved by n times the cell's finest step or more, and p is the share of its readings
that repeat the one before. The value at which it has rested longest, such as a ceiling, is never taken for stuck.

Each distance is measured in units of its usual size for the cell, and has a tail of its own. Readings that are far off
imply nothing for other cells. They also stay out of the history for a while, so a fault that lasts is not absorbed.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import Floats, Record, State, compiled, expanded
from tensorly_stream._core.limits import MAX_PEER_CELLS, MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.constants import (
    ALARM,
    FEW,
    LIMIT,
    LITTLE,
    PEERS_DOUBT,
    PEERS_TAIL_SLOPE,
    POOL_MEMORY,
    PRIOR,
    YOUNG_SHARE,
)
from tensorly_stream.monitoring.distribution import excess_of, with_tail
from tensorly_stream.monitoring.flags import PEERS, Flags
from tensorly_stream.monitoring.panel import Panel

_OFF, _JUMP, _STUCK, N_SIGNS = range(4)


class Verdict(Record):
    """What its peers made of a cell's latest reading."""

    step: int
    score: float
    reading: float
    implied: float
    spread: float
    #: The score of its gap alone, and the gap when that was set.
    alarm: float
    alarm_gap: float
    #: The faded mean of its gaps' magnitudes.
    usual_gap: float
    is_off: int
    #: Whether a first, robust look kept it from implying anything for others.
    is_suspect: int
    #: The steps in which it has been far off, less a little for each other step.
    n_off: float


class Stillness(Record):
    """How a cell's readings repeat."""

    reading: float
    #: The smallest step from one reading to the next.
    finest_step: float
    #: The faded share of its readings that repeat the one before, and the readings behind that.
    repeating: float
    count: float
    #: The latest repeats in a row, what was implied before them, and the furthest that the implied has moved since.
    n_repeats: float
    implied: float
    is_implied: int
    reach: float
    #: The most repeats in a row that have ended, and their value.
    longest_rest: float
    resting_value: float


class Sign(Record):
    """One sign of one cell: its latest distance, and the faded means of its square and of `excess_of`."""

    distance: float
    square: float
    excess: float
    count: float


class Peers(State):
    """Judges the regular cells, by slot, up to `capacity`."""

    capacity: int
    #: The steps for which a fault is kept out of the history: at most, and now. A young history may be wrong.
    longest_hold: float
    hold: float
    panel: Panel
    verdicts: Annotated[np.ndarray, Verdict.table()]
    stillness: Annotated[np.ndarray, Stillness.table()]
    #: Shape (slots, N_SIGNS).
    signs: Annotated[np.ndarray, Sign.table(2)]
    #: The readings of the step under way, or NaN.
    readings: Floats

    def __init__(self, n_slots: int, season: float, hold: float) -> None:
        self.longest_hold = hold
        self.capacity = capacity = min(n_slots, MAX_PEER_CELLS)
        self.panel = Panel(capacity, season)
        self.verdicts = Verdict.zeros(capacity)
        self.stillness = Stillness.zeros(capacity)
        self.signs = Sign.zeros(capacity, N_SIGNS)
        self.readings = np.zeros(capacity)

    @compiled
    def start(self, slot: int, level: float) -> None:
        """Clear a slot for a new cell. Its means start anew with its first reading."""
        if slot < self.capacity:
            self.panel.start(slot, level)
            verdict = self.verdicts[slot]
            verdict.score = verdict.alarm = verdict.n_off = verdict.usual_gap = 0.0
            verdict.is_off = 0
            stillness = self.stillness[slot]
            stillness.count = stillness.n_repeats = stillness.longest_rest = 0.0
            for sign in self.signs[slot]:
                sign.excess = sign.count = 0.0

    @compiled
    def learn(self, regulars: np.ndarray, n_slots: int, step: int, n_ticks: int, flags: Flags) -> None:
        """Judge the `readings` of a step, and add the sound ones to the history."""
        n_slots = min(n_slots, self.capacity)
        panel = self.panel
        self.hold = min(self.longest_hold, YOUNG_SHARE * n_ticks)
        for slot in range(1, n_slots):
            panel.readings[slot] = np.nan if self.is_faulty(slot) else self.readings[slot]
        for slot in range(1, n_slots):
            self.verdicts[slot].is_suspect = panel.is_suspect(slot)
        for slot in range(1, n_slots):
            if self.verdicts[slot].is_suspect:
                panel.readings[slot] = np.nan
        for slot in range(1, n_slots):
            if math.isnan(self.readings[slot]):
                continue
            verdict = self.verdicts[slot]
            verdict.step = step
            is_implied = panel.imply(slot) >= 2  # Of two cells that disagree, either may be wrong.
            implied = panel.implied if is_implied else np.nan
            self.signs[slot, _STUCK].distance = _follow(self.stillness[slot], self.readings[slot], implied)
            if not is_implied:
                verdict.score = 0.0
                verdict.is_off = 0
                continue
            self.judge(slot)
            if verdict.score > LIMIT:
                flags.add(step, regulars[slot].series, verdict.score, PEERS, verdict.reading, verdict.implied)
        for slot in range(1, n_slots):
            is_sound = not regulars[slot].run and not self.is_held_out(self.verdicts[slot])
            panel.readings[slot] = self.readings[slot] if is_sound else np.nan
        if n_slots:
            panel.sample(n_slots, n_ticks)

    @expanded
    def is_faulty(self, slot: int) -> bool:
        return self.verdicts[slot].score > LIMIT

    @expanded
    def is_held_out(self, verdict: Verdict) -> bool:
        """Tell whether a reading is a fault's. In a cell that is often far off, that is its nature."""
        return verdict.is_off != 0 and verdict.n_off <= self.hold

    @expanded
    def judge(self, slot: int) -> None:
        """Score a reading against what the panel has just implied, and learn from it unless it is a fault's."""
        verdict = self.verdicts[slot]
        signs = self.signs[slot]
        reading = self.readings[slot]
        implied = self.panel.implied
        # No reading is surer than its finest step, although that of a dry day's rain gauge seems so.
        finest_step = self.stillness[slot].finest_step
        spread = max(self.panel.spread, finest_step * (finest_step < MAX_VALUE)) + MIN_SCALE
        gap = reading - implied
        jump = gap - (verdict.reading - verdict.implied) if signs[_OFF].count else 0.0
        signs[_OFF].distance = min(abs(gap) / spread, MAX_VALUE)
        signs[_JUMP].distance = min(abs(jump) / spread, MAX_VALUE)
        verdict.reading = reading
        verdict.implied = implied
        verdict.spread = spread

        off = self.score(slot, _OFF, 1.0)
        jumped = self.score(slot, _JUMP, min(max(gap / jump, 0.0), 1.0) if jump else 0.0)
        if max(off, jumped) > verdict.alarm or not self.does_stand(verdict, gap):
            verdict.alarm = max(off, jumped)
            verdict.alarm_gap = gap
        verdict.score = max(verdict.alarm, self.score(slot, _STUCK, 1.0))
        was_off = verdict.is_off
        verdict.is_off = verdict.score > LIMIT or (was_off and self.z(slot, _OFF) > LIMIT - 1.0)
        was_held_out = verdict.n_off <= self.hold
        verdict.n_off += 1.0 if verdict.is_off else -LITTLE
        verdict.n_off = min(max(verdict.n_off, 0.0), 2.0 * self.hold)
        if (
            was_held_out and verdict.n_off > self.hold
        ):  # It has changed for good, and its history begins anew.
            self.panel.start(slot, reading)
            verdict.score = verdict.alarm = verdict.n_off = 0.0
        elif not (was_off and self.is_held_out(verdict)):
            self.learn_usual(slot, gap)

    @expanded
    def does_stand(self, verdict: Verdict, gap: float) -> bool:
        """An alarm stands while its gap is large and half of it remains, however wide the spread is meanwhile."""
        is_large = abs(gap) > LIMIT * verdict.usual_gap and 2.0 * gap / verdict.alarm_gap > 1.0
        return verdict.alarm > ALARM and is_large and verdict.n_off <= self.hold

    @expanded
    def learn_usual(self, slot: int, gap: float) -> None:
        """Learn the usual size of each sign and of the gap, as if none was further off than the limit.

        A reading that repeats says nothing of how far off the others may be, as dry hours say nothing of showers.
        """
        verdict = self.verdicts[slot]
        for number in range(_STUCK if self.stillness[slot].n_repeats else 0, N_SIGNS):
            sign = self.signs[slot, number]
            z = self.z(slot, number)
            kept = min(LIMIT / max(z, LITTLE), 1.0)
            sign.count = min(sign.count + 1.0, POOL_MEMORY)
            sign.square += ((kept * sign.distance) ** 2 - sign.square) / sign.count
            sign.excess += (excess_of(z) - sign.excess) / (sign.count + PRIOR)
            if number == _OFF:
                verdict.usual_gap += (kept * abs(gap) - verdict.usual_gap) / sign.count

    @expanded
    def score(self, slot: int, number: int, share: float) -> float:
        """Return the score of a share of a sign's distance."""
        z = share * self.z(slot, number)
        tail = min(PEERS_TAIL_SLOPE * self.signs[slot, number].excess, 1.0)
        doubt = PEERS_DOUBT / (self.signs[slot, number].count + PEERS_DOUBT)
        return with_tail(z, tail + doubt) if z > 1.0 else z

    @expanded
    def z(self, slot: int, number: int) -> float:
        """Return a sign's distance in units of its usual one. That counts as at least 1, or a half for a jump."""
        sign = self.signs[slot, number]
        square = (sign.count * sign.square + FEW) / (sign.count + FEW)
        return sign.distance / math.sqrt(max(square, 0.25 if number == _JUMP else 1.0))


@inlined
def _follow(own: Stillness, reading: float, implied: float) -> float:
    """Take a reading and what is implied for it, which may be NaN. Return the distance of the sign ``stuck``."""
    step = abs(reading - own.reading) if own.count else math.inf
    if step and own.n_repeats > own.longest_rest:
        own.longest_rest = own.n_repeats
        own.resting_value = own.reading
    own.reading = reading
    own.count = min(own.count + 1.0, POOL_MEMORY)
    own.repeating += ((step == 0) - own.repeating) / own.count
    if step:
        own.finest_step = min(own.finest_step, step) if own.count > 1 else MAX_VALUE
        own.n_repeats = own.reach = 0.0
    else:
        own.n_repeats += 1.0
    if step or not own.is_implied:
        own.is_implied = not math.isnan(implied)
        own.implied = implied if own.is_implied else 0.0
    elif abs(implied - own.implied) > own.reach:
        own.reach = abs(implied - own.implied)
    is_resting = own.longest_rest > 0 and reading == own.resting_value
    n_missed = 0.0 if is_resting else min(own.n_repeats, own.reach / own.finest_step)
    return math.sqrt(-2.0 * n_missed * math.log(own.repeating)) if n_missed else 0.0
