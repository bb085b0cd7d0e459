"""What share of the stream's rows a series has, and how widely its count varies.

The share starts as the series' level, its faded rows over the stream's. Each source in turn moves it towards its
own estimate, by a weight that is learnt by online Newton steps on the Poisson likelihood. Series of one kind and
about one rate form a pool, and share their weights. The work is done only in steps in which a series has rows.
"""

import math

import numpy as np

from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.lanes import LANES, load, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled, expanded
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import (
    BURST_PARTS,
    LEAST_RATE,
    LIMIT,
    MEMORY_TURNS,
    MOST_TRUST,
    PATIENCE_STEPS,
    PATIENCE_TURNS,
    PERSISTENCE,
    POOL_MEMORY,
    POOL_PRIOR,
    RECENT_STEPS,
    SHORT_TURNS,
    SIGNIFICANT,
    SPREAD_MEMORY,
    TAIL_SHARE,
    TAIL_STEP,
)
from tensorly_stream.continuous.scoring.patterns import Patterns
from tensorly_stream.continuous.scoring.tables import Series, Slots
from tensorly_stream.continuous.scoring.tails import count_limit_for, excess_score

#: Pools of one kind: new series, then rates from under 1/64 rows a tick, by factors of four.
N_POOLS = 8
_FIRST_BUSY = 5
# Columns of a pool: the trust in each source and in the recent level, the information behind each, and scatter.
_N_WEIGHTS = t.N_SOURCES + 1
TRUST, INFORMATION, _SCATTER = 0, _N_WEIGHTS, 2 * _N_WEIGHTS
_LAST_TURN = 1 + MAX_CYCLES
# Columns of `Shares.stream_slots`.
_TURN, VISIT, _MASS, _TURN_MASS = range(4)
#: The first tick may be part of a step, so nothing is compared with it or bounded by it.
FIRST_TICKS = 2


@inlined
def _newton(pool: np.ndarray, source: int, count: float, share: float, target: float, is_busy: bool) -> float:
    """Learn how far to move an expected count towards a source's, and return where it was moved to.

    A step without rows is never seen. For thin series, what those would add to the gradient is known: shares sum
    to one by every source.
    """
    change = target - share
    moved = share + pool[TRUST + source] * change
    if change and moved > 0:
        slope = change / moved
        gradient = slope * (count - moved if is_busy else count)
        information = slope * slope * (max(count, moved) if is_busy else count)
        pool[INFORMATION + source] = (1.0 - 1.0 / POOL_MEMORY) * pool[INFORMATION + source] + information
        trust = pool[TRUST + source] + gradient / (pool[INFORMATION + source] + SPREAD_MEMORY)
        pool[TRUST + source] = min(max(trust, 0.0), MOST_TRUST)
    return moved


@inlined
def dispersion_at(excess: float, count: float) -> float:
    """Return the variance of a count over its mean. The excess grows with the root, as in Taylor's law."""
    return 1.0 + excess * math.sqrt(1.0 + count)


class Shares(State):
    """The stream's side of the shares, and what series have in common.

    Kinds of series are 0 for cells, ``1 + mode`` for labels, and the last for the stream's total. `mass` and
    `recent` are the stream's rows under the long and the short memory, `n_ticks` is faded as `mass` is, and
    `squares` sums the squares of the rows that were expected in each step.
    """

    calendar: Calendar
    patterns: Patterns
    memory: float
    fade: float
    patience: float
    #: By how much a slot's rows fade at each visit, as a log, for each cycle.
    slot_fades: Floats
    pools: Matrix
    stream_slots: Matrix
    #: For each kind: the tail that it has shown, that with the doubt of a short history, and the limit for that.
    learnt_tails: Floats
    tails: Floats
    limits: Floats
    #: For each kind: the series that had rows in the closing step, and those of them newly past the limit.
    tallies: Matrix
    tick: float
    n_ticks: float
    mass: float
    recent: float
    squares: float
    #: Set by `expect`: the series' entry in each cycle, or -1.
    places: Ints

    def __init__(self, calendar: Calendar, n_modes: int, memory: float) -> None:
        self.calendar, self.patterns, self.memory = calendar, Patterns(calendar), memory
        self.fade = math.exp(-1 / memory)
        self.patience = max(PATIENCE_STEPS, round(PATIENCE_TURNS * calendar.cycles.max(initial=0.0)))
        n_cycles, n_kinds = len(calendar.cycles), n_modes + 2
        self.slot_fades = (
            -1 / np.array([SHORT_TURNS] * MAX_CYCLES + [MEMORY_TURNS])[MAX_CYCLES + 1 - n_cycles :]
        )
        self.pools = np.zeros((n_kinds * N_POOLS, _SCATTER + t.N_SCATTER))
        self.pools[:, TRUST] = 0.5
        self.stream_slots = np.zeros((calendar.first_slots[-1], _TURN_MASS + 1))
        self.learnt_tails, self.tails, self.limits = np.zeros(n_kinds), np.ones(n_kinds), np.zeros(n_kinds)
        self.places, self.tallies = np.zeros(n_cycles, np.int64), np.zeros((n_kinds, 2))

    @compiled
    def prepare(self, moment: np.ndarray) -> None:
        """Write the shares' part of the moment of the step that the calendar has visited."""
        calendar, ahead = self.calendar, moment[m.AHEAD]
        moment[m.TICK], moment[m.MASS], moment[m.RECENT] = self.tick, self.mass, self.recent
        moment[m.SQUARES], moment[m.RATE] = self.squares, self.mass / max(self.n_ticks, 1.0)
        moment[m.LASTING] = math.exp((1.0 - ahead) / (PERSISTENCE * RECENT_STEPS)) if ahead > 1 else 1.0
        moment[m.TWIN] = calendar.twin
        for cycle in range(len(calendar.slots)):
            slot = self.stream_slots[calendar.slots[cycle]]
            moment[m.SLOTS + cycle], moment[m.VISITS + cycle] = calendar.slots[cycle], slot[VISIT]
            moment[m.SLOT_MASSES + cycle], moment[m.TURN_MASS] = slot[_MASS], slot[_TURN_MASS]
            moment[m.PRECEDENTS + cycle] = slot[VISIT] if slot[_TURN] != calendar.turns[cycle] else -1.0
        if len(calendar.slots):
            self.patterns.prepare(moment)

    @expanded
    def scatter(self, row: np.ndarray, column: int, weight: int, default: float) -> float:
        """Return one of a series' ratios of scatter, shrunk towards its pool's."""
        pool = self.pools[signed(row[t.POOL])]
        prior = (pool[_SCATTER + column] + default) / (pool[_SCATTER + weight] + 1.0)
        return (row[t.SCATTER + column] + POOL_PRIOR * prior) / (row[t.SCATTER + weight] + POOL_PRIOR)

    @compiled
    def expect(
        self,
        series: Series,
        slots: Slots,
        position: int,
        kind: int,
        row: np.ndarray,
        moments: np.ndarray,
        at: int,
        is_opening: int,
    ) -> None:
        """Bring `row`, a series' row or a copy of it, up to a moment, and write what to expect of it there."""
        moment, n_cycles = moments[at], len(self.places) if position else 0
        waited = moment[m.TICK] - row[t.TICK]
        fade = math.exp(-waited / self.memory) if waited else 1.0
        row[t.MASS] *= fade
        share = level = row[t.MASS] / moment[m.MASS] if moment[m.MASS] > 0 else 0.0
        rate, band = 64.0 * level * moment[m.RATE], signed(level > 0)
        for _ in range(N_POOLS - 2):
            band, rate = band + (rate >= 1.0), 0.25 * rate
        if waited:
            quick = math.exp(-waited / RECENT_STEPS)
            passed = moment[m.RECENT] - row[t.STREAM_RECENT] * quick
            if n_cycles and band >= _FIRST_BUSY:  # Its season has the pauses that it usually makes.
                passed = -moment[m.RECENT] * math.expm1(min(row[t.PAUSE] - waited, 0.0) / RECENT_STEPS)
            row[t.RECENT], row[t.EXPOSURE] = row[t.RECENT] * quick, row[t.EXPOSURE] * quick + passed
            row[t.TICK], row[t.PAUSE] = moment[m.TICK], max(row[t.PAUSE] * fade, waited)
            if is_opening and n_cycles and (kind or series.n_modes == 1):
                store(series.loadings, position, 0, load(series.loadings, position, 0, LANES) * fade)
        row[t.POOL] = kind * N_POOLS + band
        pool, high, precedent = self.pools[kind * N_POOLS + band], 0.0, 0.0
        for source in range(t.N_SOURCES):
            row[t.SOURCES + source] = -1.0
        if n_cycles:
            row[t.SOURCES] = level * self.patterns.lift(series, position, moments, at)
        for cycle in range(n_cycles):
            self.places[cycle] = place = slots.find(row[t.SERIAL], moment[m.SLOTS + cycle], is_opening)
            own, last = 0.0, 0.0
            if place >= 0 and slots.entries[place, t.SLOT_MASS] + slots.entries[place, t.TURN_RAW] > 0:
                entry = slots.entries[place]
                own, last = entry[t.SLOT_MASS], entry[t.TURN_MASS]
                missed = moment[m.VISITS + cycle] - entry[t.VISIT]
                if missed:
                    own, last = own * math.exp(missed * self.slot_fades[cycle]), 0.0
                if entry[t.VISIT] == moment[m.PRECEDENTS + cycle]:
                    precedent = max(precedent, entry[t.TURN_RAW])
            if moment[m.SLOT_MASSES + cycle] > 0:
                row[t.SOURCES + 1 + cycle] = own = own / moment[m.SLOT_MASSES + cycle]
                high = max(high, own)
                if cycle == n_cycles - 1:
                    row[t.SOURCES + _LAST_TURN] = last / moment[m.TURN_MASS]
        for source in range(t.N_SOURCES if n_cycles else 0):
            if row[t.SOURCES + source] >= 0:
                share += pool[TRUST + source] * (row[t.SOURCES + source] - share)
        share = share if position else 1.0
        row[t.USUAL_SHARE] = share

        excess = self.scatter(row, t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
        due = level * max(row[t.EXPOSURE], 0.0) + 1.0
        surplus = row[t.RECENT] + 1.0 - due if position else 0.0
        noise = SIGNIFICANT**2 * due * max(dispersion_at(excess, share * moment[m.NEAR]), 1.0)
        row[t.RATIO] = 1.0 + surplus / due
        row[t.SIGNIFICANCE] = sure = 1.0 - noise / (surplus * surplus) if surplus * surplus > noise else 0.0
        trust = (sure + (1.0 - sure) * pool[TRUST + t.N_SOURCES]) * moment[m.LASTING]
        near = share * (1.0 + trust * (row[t.RATIO] - 1.0))
        row[t.EXPECTED] = near * moment[m.NEAR]

        # A return to what is usual is no excess, and neither is what the series always does at this time.
        row[t.USUAL] = usual = max(near, share, high) * moment[m.HIGH]
        row[t.DISPERSION] = dispersion = max(dispersion_at(excess, usual), 1.0)
        bunched = self.scatter(row, t.BUNCHED, t.BUNCHED_WEIGHT, 2.0 / BURST_PARTS)
        row[t.BURST_USUAL] = usual * bunched
        row[t.BURST_DISPERSION] = max(dispersion_at(excess, usual * bunched), 1.0)
        root = math.sqrt(usual + LEAST_RATE * dispersion) + 0.5 * self.limits[kind] * math.sqrt(dispersion)
        bound = root * root
        if row[t.RUN] >= self.patience:
            bound *= 2.0 ** (row[t.RUN] - self.patience + 1.0)
        bound = max(bound, precedent)
        row[t.BOUND] = bound if moment[m.TICK] >= FIRST_TICKS else 2.0**53

    @expanded
    def quota(self, row: np.ndarray) -> float:
        """Return the most rows of a series that are learnt in the open step."""
        return row[t.USUAL] + 1.0 if 0 < row[t.RUN] < self.patience else row[t.BOUND]

    @expanded
    def begin_closing(self, count: float) -> None:
        """Add a step's rows to the stream's slots."""
        for cycle in range(len(self.places)):
            slot, turn = self.stream_slots[self.calendar.slots[cycle]], self.calendar.turns[cycle]
            if slot[_TURN] != turn or not slot[VISIT]:
                slot[_TURN], slot[_TURN_MASS] = turn, 0.0
                slot[VISIT] += 1.0
                slot[_MASS] *= math.exp(self.slot_fades[cycle])
            slot[_MASS] += count
            slot[_TURN_MASS] += count

    @expanded
    def learn_trust(self, row: np.ndarray, moment: np.ndarray, total: float) -> None:
        pool, is_busy = self.pools[signed(row[t.POOL])], signed(row[t.POOL]) % N_POOLS >= _FIRST_BUSY
        count, expected = row[t.LEARNT], row[t.MASS] / moment[m.MASS] * total
        for source in range(t.N_SOURCES if len(self.places) else 0):
            if row[t.SOURCES + source] >= 0:
                expected = _newton(pool, source, count, expected, row[t.SOURCES + source] * total, is_busy)
        recent = expected * row[t.RATIO]
        _newton(
            pool, t.N_SOURCES, count, expected + row[t.SIGNIFICANCE] * (recent - expected), recent, is_busy
        )

    @expanded
    def learn_scatter(self, row: np.ndarray, moment: np.ndarray, kind: int) -> None:
        """Learn how far the count was from what was expected, the steps without rows since the last included."""
        near, far, count = (
            row[t.EXPECTED],
            row[t.USUAL_SHARE] * moment[m.FAR],
            min(row[t.COUNT], row[t.BOUND]),
        )
        reach = self.limits[kind] ** 2 * row[t.DISPERSION] * (1.0 + max(near, far))
        level = row[t.MASS] / moment[m.MASS]
        empty = min(level * level * (moment[m.SQUARES] - row[t.STREAM_SQUARES]), reach) - count
        scale = 1.0 / (math.sqrt(1.0 + near) * (row[t.DISPERSION] + near))
        pool = self.pools[signed(row[t.POOL])]
        for sums, first, memory in (row, t.SCATTER, SPREAD_MEMORY), (pool, _SCATTER, POOL_MEMORY):
            fade = 1.0 - 1.0 / memory
            for column, term in (
                (t.NEAR_EXCESS, scale * (min((count - near) ** 2, reach) + empty)),
                (t.FAR_EXCESS, scale * (min((count - far) ** 2, reach) + empty)),
                (t.EXCESS_WEIGHT, scale * count * math.sqrt(1.0 + near)),
            ):
                sums[first + column] = fade * sums[first + column] + term
            if row[t.SEEN] > 1:
                bunched = (row[t.BURST] - 1.0) / row[t.SEEN]
                sums[first + t.BUNCHED] = fade * sums[first + t.BUNCHED] + bunched
                sums[first + t.BUNCHED_WEIGHT] = fade * sums[first + t.BUNCHED_WEIGHT] + 1 - 1 / row[t.SEEN]
        if not row[t.RUN]:
            tail = self.tails[kind]
            rate = excess_score(row[t.SEEN], row[t.USUAL], row[t.DISPERSION], tail, LIMIT)
            burst = excess_score(row[t.BURST], row[t.BURST_USUAL], row[t.BURST_DISPERSION], tail, LIMIT)
            self.tallies[kind, 0] += 1.0
            self.tallies[kind, 1] += max(rate, burst) > LIMIT

    @compiled
    def learn(self, series: Series, slots: Slots, position: int, moments: np.ndarray, at: int) -> None:
        """Learn from a series' rows in the step that is closing."""
        row, moment, total = series.rows[position], moments[at], series.rows[0, t.LEARNT]
        count, kind = row[t.LEARNT], signed(row[t.POOL]) // N_POOLS
        is_busy = signed(row[t.POOL]) % N_POOLS >= _FIRST_BUSY
        if moment[m.TICK] >= FIRST_TICKS and row[t.COUNT]:
            if not 0 < row[t.RUN] < self.patience:
                self.learn_scatter(row, moment, kind)
            if position and row[t.MASS] > 0:
                self.learn_trust(row, moment, total)
        row[t.RUN] = row[t.RUN] + 1.0 if row[t.COUNT] > row[t.BOUND] else 0.0
        if position and len(self.places):
            if not kind and count:
                self.patterns.add(series, position, moments, at, count)
            for cycle in range(len(self.places)):
                place = slots.find(row[t.SERIAL], moment[m.SLOTS + cycle], 0)
                if place >= 0:
                    entry, visit = slots.entries[place], self.stream_slots[self.calendar.slots[cycle], VISIT]
                    missed = visit - entry[t.VISIT]
                    if missed:
                        if entry[t.SLOT_MASS]:
                            entry[t.SLOT_MASS] *= math.exp(missed * self.slot_fades[cycle])
                        entry[t.VISIT], entry[t.TURN_MASS], entry[t.TURN_RAW] = visit, 0.0, 0.0
                    entry[t.SLOT_MASS] += count
                    entry[t.TURN_MASS] += count
                    entry[t.TURN_RAW] = max(entry[t.TURN_RAW], row[t.COUNT])
                    entry[t.TURN_FIRST], entry[t.TURN_LAST] = row[t.FIRST], row[t.LAST]
        lift = row[t.USUAL_SHARE] * moment[m.MASS] / row[t.MASS] if is_busy else 1.0
        quick = math.exp(-1.0 / RECENT_STEPS)
        row[t.MASS], row[t.PAUSE] = row[t.MASS] * self.fade + count, row[t.PAUSE] * self.fade
        row[t.RECENT] = row[t.RECENT] * quick + count
        row[t.EXPOSURE] = row[t.EXPOSURE] * quick + lift * total
        row[t.TICK], row[t.STREAM_RECENT], row[t.STREAM_SQUARES] = self.tick, self.recent, self.squares

    @expanded
    def close(self, series: Series, slots: Slots, moments: np.ndarray, at: int) -> None:
        """Learn from every series with rows in the open step."""
        count = series.rows[0, t.LEARNT]
        self.tick, self.n_ticks = self.tick + 1.0, self.n_ticks * self.fade + 1.0
        self.mass = self.mass * self.fade + count
        self.recent = self.recent * math.exp(-1.0 / RECENT_STEPS) + count
        self.squares += moments[at, m.NEAR] ** 2
        if count:
            self.begin_closing(count)
        for position in series.opened[: series.n_opened]:
            self.learn(series, slots, position, moments, at)
        self.patterns.close(self.fade)
        for kind in range(len(self.tails)):
            # However many series one attack flags, it is one step's evidence.
            due, n_flagged = TAIL_SHARE * self.tallies[kind, 0], self.tallies[kind, 1]
            change = TAIL_STEP * min((n_flagged - due) / max(due, 1.0), 1.0)
            self.learnt_tails[kind] = min(max(self.learnt_tails[kind] + change, 0.0), 1.0)
            self.tallies[kind, 0] = self.tallies[kind, 1] = 0.0
            tail = self.learnt_tails[kind] + 1.0 / min(self.tick, POOL_MEMORY)
            if tail != self.tails[kind] or self.tick == 1:
                self.tails[kind], self.limits[kind] = tail, count_limit_for(tail)
