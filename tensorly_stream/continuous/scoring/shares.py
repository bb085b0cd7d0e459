"""What share of the stream's rows a series has, and how widely its count varies.

The share starts as the series' level, its faded rows over the stream's. Each source in turn moves it towards its
own estimate, as far as the series' pool has learnt to trust it. Work is done only in steps in which a series has rows.
"""

import math

import numpy as np

from tensorly_stream._compiled.hints import prefetch
from tensorly_stream._compiled.jit import signed
from tensorly_stream._compiled.lanes import LANES, load, store
from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled, expanded
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream.continuous.scoring import constants as c
from tensorly_stream.continuous.scoring import joining, pools
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.joining import learn_joining, level_of, room_for
from tensorly_stream.continuous.scoring.patterns import Patterns
from tensorly_stream.continuous.scoring.pools import (
    FIRST_BUSY,
    TRUST,
    dispersion_at,
    excess_of,
    learn_trust,
    scatter,
)
from tensorly_stream.continuous.scoring.results import VALUE
from tensorly_stream.continuous.scoring.tables import N_POOLS, Series, Slots, Visits
from tensorly_stream.continuous.scoring.tails import clump_tail, count_limit_for

_LAST_TURN = 1 + MAX_CYCLES
#: Columns of `Shares.stream_slots`: the calendar's turn when it last had rows, the number of such turns, and its
#: faded rows and those of that turn.
_CALENDAR_TURN, N_TURNS, _MASS, _TURN_MASS = range(4)
#: The first tick may be part of a step, so nothing is compared with it or bounded by it.
FIRST_TICKS = 2
# A slot is fetched this many visits early, and its series twice as many.
_AHEAD = 4
_QUICK = math.exp(-1.0 / c.RECENT_STEPS)


class Shares(State):
    """The stream's side of the shares, and what series have in common.

    `mass` and `recent` are the stream's rows under the long and the short memory, and `n_ticks` is faded as `mass` is.
    """

    calendar: Calendar
    patterns: Patterns
    memory: float
    fade: float
    patience: float
    #: The ticks over which a series' visits away from its usual count are added up.
    away_memory: float
    #: By how much a slot's rows fade in a turn, as a log, for each cycle.
    slot_fades: Floats
    pools: Matrix
    stream_slots: Matrix
    newcomers: Matrix
    #: For each kind: the tail that it has shown, that with the doubt of a short history, and the limit for that.
    learnt_tails: Floats
    tails: Floats
    limits: Floats
    #: The cells with rows in the closing step, and for each kind those of them that it newly took past the limit.
    n_cells: float
    n_flagged: Floats
    tick: float
    n_ticks: float
    mass: float
    recent: float
    #: Set by `expect`: the series' entry in each cycle, or -1.
    places: Ints

    def __init__(self, calendar: Calendar, n_modes: int) -> None:
        n_cycles, n_kinds, longest = len(calendar.cycles), n_modes + 2, calendar.cycles.max(initial=0.0)
        self.calendar, self.patterns = calendar, Patterns(calendar)
        self.memory = max(c.MEMORY_TURNS * longest, c.MEMORY_STEPS)
        self.fade, self.away_memory = math.exp(-1 / self.memory), max(longest, c.EPISODE_STEPS)
        self.patience = max(c.PATIENCE_STEPS, np.round(c.PATIENCE_TURNS * longest))
        self.slot_fades = -1 / np.where(calendar.cycles < longest, c.SHORT_TURNS, c.MEMORY_TURNS)
        self.pools = np.zeros((n_kinds * N_POOLS, pools.WIDTH))
        self.pools[:, TRUST], self.newcomers = 0.5, np.zeros((n_kinds, joining.WIDTH))
        self.stream_slots = np.zeros((calendar.first_slots[-1], _TURN_MASS + 1))
        self.learnt_tails, self.tails, self.limits = np.zeros(n_kinds), np.ones(n_kinds), np.zeros(n_kinds)
        self.places, self.n_flagged = np.zeros(n_cycles, np.int64), np.zeros(n_kinds)

    @expanded
    def prepare(self, moment: np.ndarray) -> None:
        """Write the shares' part of the moment of the step that the calendar has visited."""
        calendar, ahead = self.calendar, moment[m.AHEAD]
        moment[m.TICK], moment[m.RECENT], moment[m.WALL] = self.tick, self.recent, calendar.wall
        moment[m.PER_MASS] = 1.0 / self.mass if self.mass > 0 else 0.0
        moment[m.RATE], moment[m.TWIN] = self.mass / max(self.n_ticks, 1.0), calendar.twin
        moment[m.LASTING] = math.exp((1.0 - ahead) / (c.PERSISTENCE * c.RECENT_STEPS)) if ahead > 1 else 1.0
        for cycle in range(len(calendar.slots)):
            slot = self.stream_slots[calendar.slots[cycle]]
            moment[m.SLOTS + cycle], moment[m.TURNS + cycle] = calendar.slots[cycle], slot[N_TURNS]
            moment[m.PER_SLOT_MASS + cycle] = 1.0 / slot[_MASS] if slot[N_TURNS] else 0.0
            moment[m.PER_TURN_MASS] = 1.0 / slot[_TURN_MASS] if slot[N_TURNS] else 0.0
            is_new_turn = slot[_CALENDAR_TURN] != calendar.turns[cycle]
            moment[m.PRECEDENTS + cycle] = slot[N_TURNS] if is_new_turn else -1.0
        if len(calendar.slots):
            self.patterns.prepare(moment)

    @expanded
    def is_settled(self, row: np.ndarray) -> bool:
        """Tell whether a series has been away from its usual count for so long that this is its new level."""
        return row[t.AWAY] > c.EPISODE_SHARE * self.away_memory

    @expanded
    def catch_up(self, row: np.ndarray, moment: np.ndarray, waited: float, has_pauses: bool) -> None:
        """Fade a series' recent rows over the ticks in which it had none."""
        quick = math.exp(-waited * (1.0 / c.RECENT_STEPS))
        passed = moment[m.RECENT] - row[t.STREAM_RECENT] * quick
        if has_pauses:  # Its season has the pauses that it usually makes.
            passed = -moment[m.RECENT] * math.expm1(min(row[t.PAUSE] - waited, 0.0) / c.RECENT_STEPS)
        row[t.RECENT], row[t.EXPOSURE] = row[t.RECENT] * quick, row[t.EXPOSURE] * quick + passed

    @expanded
    def lived(self, row: np.ndarray, moment: np.ndarray, cycle: int) -> float:
        """Return the share of a slot's faded turns that came after a series joined."""
        length, slot, fade = self.calendar.cycles[cycle], moment[m.SLOTS + cycle], self.slot_fades[cycle]
        first = np.floor(moment[m.WALL] / length) - np.floor((moment[m.WALL] - row[t.BIRTH]) / length)
        last, n_turns = self.stream_slots[signed(slot), _CALENDAR_TURN], max(moment[m.TURNS + cycle], 1.0)
        n_lived = min(max(self.calendar.turns_between(cycle, slot, first, last), 0.0), n_turns)
        return math.expm1(n_lived * fade) / math.expm1(n_turns * fade)

    @compiled
    def expect(
        self,
        series: Series,
        slots: Slots,
        position: int,
        kind: int,
        row: np.ndarray,
        visit: np.ndarray,
        moments: np.ndarray,
        at: int,
        is_opening: int,
    ) -> None:
        """Bring `row`, a series' row or a copy of it, up to a moment, and write what to expect of it in `visit`."""
        moment, n_cycles = moments[at], len(self.places) if position else 0
        waited = moment[m.TICK] - row[t.TICK]
        fade = math.exp(-waited / self.memory) if waited else 1.0
        row[t.MASS], row[t.BEFORE] = row[t.MASS] * fade, row[t.BEFORE] * fade
        share = level = level_of(row, moment) if position else 1.0
        band = pools.band_of(level * moment[m.RATE]) if position else 0
        if waited:
            self.catch_up(row, moment, waited, n_cycles > 0 and band >= FIRST_BUSY)
            row[t.TICK], row[t.RUN], row[t.PAUSE] = moment[m.TICK], 0.0, max(row[t.PAUSE] * fade, waited)
        if is_opening and n_cycles and (kind or series.n_modes == 1):
            store(
                series.loadings, position, 0, load(series.loadings, position, 0, LANES) * (fade * self.fade)
            )
        visit[t.POOL] = kind * N_POOLS + band
        pool, high, precedent = self.pools[kind * N_POOLS + band], 0.0, 0.0
        for source in range(t.N_SOURCES):
            visit[t.SOURCES + source] = -1.0
        if n_cycles:
            visit[t.SOURCES] = level * self.patterns.lift(series, position, moments, at)
        for cycle in range(n_cycles):
            self.places[cycle] = place = slots.find(row[t.SERIAL], moment[m.SLOTS + cycle], is_opening)
            own, last = 0.0, 0.0
            if place >= 0 and slots.entries[place, t.TURN]:
                entry = slots.entries[place]
                own, last, missed = (
                    entry[t.SLOT_MASS],
                    entry[t.TURN_MASS],
                    moment[m.TURNS + cycle] - entry[t.TURN],
                )
                if missed:
                    own, last = own * math.exp(missed * self.slot_fades[cycle]), 0.0
                if entry[t.TURN] == moment[m.PRECEDENTS + cycle]:
                    precedent = max(precedent, entry[t.TURN_RAW])
            own, lived = own * moment[m.PER_SLOT_MASS + cycle], 1.0
            if row[t.BEFORE] > 0:
                lived = self.lived(row, moment, cycle)
                own = own / (own + max(1.0 - own, 0.0) * lived) if own else 0.0
            if moment[m.PER_SLOT_MASS + cycle] and lived:
                visit[t.SOURCES + 1 + cycle] = own
                high = max(high, own)
                if cycle == n_cycles - 1:
                    visit[t.SOURCES + _LAST_TURN] = last * moment[m.PER_TURN_MASS]
        for source in range(t.N_SOURCES):
            if visit[t.SOURCES + source] >= 0:
                share += pool[TRUST + source] * (visit[t.SOURCES + source] - share)
        high, visit[t.ROOM] = max(high, share), room_for(row, self.newcomers[kind], self.recent)
        visit[t.USUAL_SHARE] = share = share * visit[t.ROOM]

        excess = scatter(row, pool, t.NEAR_EXCESS, t.EXCESS_WEIGHT, 0.0)
        due = level * max(row[t.EXPOSURE], 0.0) + 1.0
        surplus = row[t.RECENT] + 1.0 - due if position else 0.0
        noise = c.SIGNIFICANT**2 * due * dispersion_at(excess, share * moment[m.NEAR])
        visit[t.RATIO] = 1.0 + surplus / due
        visit[t.SIGNIFICANCE] = sure = 1.0 - noise / (surplus * surplus) if surplus * surplus > noise else 0.0
        trust = (sure + (1.0 - sure) * pool[TRUST + t.N_SOURCES]) * moment[m.LASTING]
        near = share * (1.0 + trust * (visit[t.RATIO] - 1.0))
        visit[t.EXPECTED] = near * moment[m.NEAR]

        # A return to what is usual is no excess, and neither is what the series always does at this time.
        visit[t.USUAL] = usual = max(near, high) * moment[m.HIGH]
        if not is_opening:
            return
        visit[t.DISPERSION] = dispersion = dispersion_at(excess, usual)
        visit[t.TAIL] = self.tails[kind] + clump_tail(usual, dispersion)
        visit[t.BURST_USUAL] = usual * scatter(row, pool, t.BUNCHED, t.BUNCHED_WEIGHT, c.BURST_SPAN)
        visit[t.BURST_DISPERSION] = dispersion_at(excess, visit[t.BURST_USUAL])
        root = math.sqrt(usual + c.LEAST_RATE * dispersion) + 0.5 * self.limits[kind] * math.sqrt(dispersion)
        bound = root * root if moment[m.TICK] >= FIRST_TICKS else 2.0**53
        if row[t.RUN] >= self.patience:
            bound *= 2.0 ** min(row[t.RUN] - self.patience + 1.0, 53.0)
        visit[t.BOUND] = max(bound, precedent)
        visit[t.QUOTA] = max(usual + 1.0, precedent) if 0 < row[t.RUN] < self.patience else visit[t.BOUND]

    @expanded
    def learn_scatter(self, row: np.ndarray, visit: np.ndarray, moment: np.ndarray, kind: int) -> None:
        """Learn how far the count was from what was expected."""
        near, far = visit[t.EXPECTED], visit[t.USUAL_SHARE] * moment[m.FAR]
        pool, dispersion = self.pools[signed(visit[t.POOL])], visit[t.DISPERSION]
        count, far_excess = (
            min(visit[t.COUNT], visit[t.BOUND]),
            scatter(row, pool, t.FAR_EXCESS, t.EXCESS_WEIGHT, 0.0),
        )
        reach = self.limits[kind] ** 2 * dispersion * (dispersion + max(near, far))
        near_term = excess_of(count, near, dispersion, reach, row[t.PAUSE] > 0.5)
        far_term = excess_of(count, far, dispersion, reach, row[t.PAUSE] > 0.5)
        weight = count / (dispersion + near)
        is_away = (count - far) ** 2 > c.SIGNIFICANT**2 * dispersion_at(far_excess, far) * (1.0 + far)
        # An episode, such as a storm, says nothing about how far normal times are from the season.
        if is_away and far > 1 and not self.is_settled(row):
            far_term = weight * far_excess
        row[t.AWAY] = row[t.AWAY] * (1.0 - 1.0 / self.away_memory) + is_away
        per_row = 1.0 / max(visit[t.SEEN], 1.0)
        own = min(1.0, c.FLAGGED_WEIGHT / weight) if visit[t.COUNT] > visit[t.BOUND] else 1.0
        # A pool's first visits were cut off at bounds that were too narrow, so later ones count for more.
        shared = pool[pools.SCATTER :]
        pooled = 1.0 + max(shared[t.NEAR_EXCESS], 0.0) / (shared[t.EXCESS_WEIGHT] + 1.0)
        for sums, fade, unit in (
            (row[t.SCATTER :], 1 - 1 / c.SPREAD_MEMORY, own),
            (shared, 1 - 1 / c.POOL_MEMORY, pooled),
        ):
            sums[t.NEAR_EXCESS] = fade * sums[t.NEAR_EXCESS] + unit * near_term
            sums[t.FAR_EXCESS] = fade * sums[t.FAR_EXCESS] + unit * far_term
            sums[t.EXCESS_WEIGHT] = fade * sums[t.EXCESS_WEIGHT] + unit * weight
            if visit[t.SEEN] > 1:
                sums[t.BUNCHED] = fade * sums[t.BUNCHED] + (visit[t.BURST] - 1.0) * per_row
                sums[t.BUNCHED_WEIGHT] = fade * sums[t.BUNCHED_WEIGHT] + 1.0 - per_row
        if not kind:
            self.n_cells += 1.0
            if visit[t.PEAK] > c.LIMIT and visit[t.PEAK_REASON] != VALUE and not row[t.RUN]:
                self.n_flagged[signed(visit[t.PEAK_KIND])] += 1.0

    @expanded
    def learn_slots(self, slots: Slots, row: np.ndarray, visit: np.ndarray, moment: np.ndarray) -> None:
        # A further round, numbered -1, is for the late rows.
        for each in range(-1 if visit[t.COUNT] > visit[t.SEEN] else 0, len(self.places)):
            cycle, serial, count = max(each, 0), row[t.SERIAL], visit[t.LEARNT]
            if each < 0:
                serial, count = serial + t.LATE_SERIAL, count * (1.0 - visit[t.SEEN] / visit[t.COUNT])
            place = slots.find(serial, moment[m.SLOTS + cycle], 0)
            if place >= 0:
                entry, turn = slots.entries[place], self.stream_slots[self.calendar.slots[cycle], N_TURNS]
                if turn != entry[t.TURN]:
                    if entry[t.SLOT_MASS]:
                        entry[t.SLOT_MASS] *= math.exp((turn - entry[t.TURN]) * self.slot_fades[cycle])
                    entry[t.TURN], entry[t.TURN_MASS], entry[t.TURN_RAW] = turn, 0.0, 0.0
                entry[t.SLOT_MASS] += count
                entry[t.TURN_MASS] += count
                entry[t.TURN_RAW] = max(entry[t.TURN_RAW], visit[t.COUNT])
                entry[t.TURN_FIRST], entry[t.TURN_LAST] = visit[t.FIRST], visit[t.LAST]

    @expanded
    def learn(
        self, row: np.ndarray, visit: np.ndarray, moment: np.ndarray, total: float, teaches: bool
    ) -> None:
        """Learn from a series' visit, in a step in which the stream had `total` rows."""
        count, pool, level = visit[t.LEARNT], signed(visit[t.POOL]), level_of(row, moment)
        is_busy = pool % N_POOLS >= FIRST_BUSY
        if moment[m.TICK] >= FIRST_TICKS and visit[t.COUNT]:
            if not 0 < row[t.RUN] < self.patience:
                self.learn_scatter(row, visit, moment, pool // N_POOLS)
            if teaches and pool % N_POOLS:
                left, trusts = total * visit[t.ROOM], self.pools[pool]
                expected = level * left
                for source in range(t.N_SOURCES):
                    target = visit[t.SOURCES + source]
                    if target >= 0:
                        expected = learn_trust(trusts, source, count, expected, target * left, is_busy)
                recent = expected * visit[t.RATIO]
                expected += visit[t.SIGNIFICANCE] * (recent - expected)
                learn_trust(trusts, signed(t.N_SOURCES), count, expected, recent, is_busy)
        row[t.RUN] = row[t.RUN] + 1.0 if visit[t.COUNT] > visit[t.BOUND] else 0.0
        row[t.MASS], row[t.PAUSE] = row[t.MASS] * self.fade + count, row[t.PAUSE] * self.fade
        row[t.RECENT] = row[t.RECENT] * _QUICK + count
        row[t.EXPOSURE] = row[t.EXPOSURE] * _QUICK + total * (
            visit[t.USUAL_SHARE] / level if is_busy else 1.0
        )
        row[t.TICK], row[t.STREAM_RECENT] = self.tick, self.recent
        if row[t.BEFORE] > 0:
            newcomers = self.newcomers[pool // N_POOLS]
            newcomers[joining.ROWS] += count
            newcomers[joining.KNOWN] += count * max(1.0 - row[t.BEFORE] * moment[m.PER_MASS], 0.0)
        learn_joining(row, moment, self.fade, self.mass)

    @expanded
    def learn_tails(self) -> None:
        for kind in range(len(self.tails)):
            # However many series one attack flags, it is one step's evidence.
            due, n_flagged = c.TAIL_SHARE * self.n_cells, self.n_flagged[kind]
            change = c.TAIL_STEP * min((n_flagged - due) / max(due, 1.0), 2.0)
            tail = self.learnt_tails[kind] + change * (self.learnt_tails[kind] + c.LEAST_TAIL)
            self.learnt_tails[kind] = tail = min(max(tail, 0.0), 1.0)
            self.n_flagged[kind] = 0.0
            self.tails[kind] = tail = (
                tail + 1.0 / min(self.tick, c.POOL_MEMORY) + (FIRST_TICKS / self.tick) ** 4
            )
            self.limits[kind] = count_limit_for(tail)
        self.n_cells = 0.0

    @compiled
    def close(
        self, series: Series, slots: Slots, visits: Visits, moments: np.ndarray, at: int, total: float
    ) -> None:
        """Learn from the visits of the open step, in which `total` rows were learnt."""
        calendar, moment = self.calendar, moments[at]
        self.tick, self.n_ticks = self.tick + 1.0, self.n_ticks * self.fade + 1.0
        self.mass, self.recent = self.mass * self.fade + total, self.recent * _QUICK + total
        for cycle in range(len(self.places) if total else 0):
            slot = self.stream_slots[calendar.slots[cycle]]
            if slot[_CALENDAR_TURN] != calendar.turns[cycle] or not slot[N_TURNS]:
                slot[_CALENDAR_TURN], slot[_TURN_MASS] = calendar.turns[cycle], 0.0
                slot[N_TURNS] += 1.0
                slot[_MASS] *= math.exp(self.slot_fades[cycle])
            slot[_MASS] += total
            slot[_TURN_MASS] += total
        for kind in range(len(self.newcomers)):
            for column in range(joining.WIDTH):
                self.newcomers[kind, column] *= _QUICK
        mask = 0
        while visits.sizes[at] > c.TRUST_SAMPLE * (mask + 1):
            mask = 2 * mask + 1
        for place in range(visits.sizes[at]):
            position, visit = visits.owners[at, place], visits.rows[at * visits.capacity + place]
            row, last = series.rows[position], visits.sizes[at] - 1
            for column in range(0, t.WIDTH, LANES):
                prefetch(series.rows, visits.owners[at, min(place + 2 * _AHEAD, last)], column)
            serial = series.rows[visits.owners[at, min(place + _AHEAD, last)], t.SERIAL]
            for cycle in range(len(self.places)):
                slots.fetch(serial, moment[m.SLOTS + cycle])
            self.learn(row, visit, moment, total, not place & mask)
            if position and len(self.places):
                self.learn_slots(slots, row, visit, moment)
                if visit[t.POOL] < N_POOLS and visit[t.LEARNT]:
                    self.patterns.add(series, position, moments, at, visit[t.LEARNT])
        self.patterns.close(self.fade)
        self.learn_tails()
