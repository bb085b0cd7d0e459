"""Is a row's value unusual: for its cell, among all values, or beside its peers?

    z = |value - expected| / spread,

where the track of means says what is expected, and `spreads` how widely values vary. A value is judged as it comes.
Its peers judge a cell when a step closes, and their verdict stands for the cell's next rows.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.state import Record, State, compiled, expanded
from tensorly_stream.monitoring import regulars
from tensorly_stream.monitoring.constants import FEW, LIMIT, LITTLE, PRIOR, ROW_MEMORY, TAIL_SLOPE
from tensorly_stream.monitoring.distribution import tail_from
from tensorly_stream.monitoring.findings import Finding
from tensorly_stream.monitoring.flags import PEERS, VALUE
from tensorly_stream.monitoring.series import CELL
from tensorly_stream.monitoring.spreads import N_FIRST, Spread, floored, observe, value_score
from tensorly_stream.monitoring.track import Track


class Expected(Record):
    """A cell's value in the step of its `Visit`: as forecast, and at its usual level."""

    value: float
    usual: float
    #: How much of that rests on a single turn of the season. So far off is not strange.
    leeway: float
    #: Its noise in this step over its usual noise, or 0 for a thin cell, of which the rest is not known.
    noise: float


class Values(State):
    """Tables are by series, and empty unless rows have values."""

    finding: Finding
    are_readings: int
    #: In the open step, and in the step of the cell's latest late row.
    expected: Annotated[np.ndarray, Expected.table()]
    late_expected: Annotated[np.ndarray, Expected.table()]
    #: The spread of series 0 is that of all values.
    spreads: Annotated[np.ndarray, Spread.table()]
    #: The mean of `excess_of` over all cells, and the values behind it.
    shared_excess: float
    n_excesses: float

    def __init__(self, finding: Finding, are_readings: int) -> None:
        self.finding = finding
        self.are_readings = are_readings
        # Until values have shown their tail, it is taken to be heavy.
        self.shared_excess = 0.5 / TAIL_SLOPE
        self.n_excesses = PRIOR

    def tail(self, means: Track) -> float:
        """Return the tail that all cells' values have shown, plus the doubt of a short history."""
        return (tail_from(self.shared_excess) + 2.0 / max(means.shares.n_ticks, 1)) * means.is_used

    @compiled
    def expect(self, means: Track, cell: int, expected: Expected) -> None:
        """Fill in what is expected of a cell in the step that the track looks at."""
        slot = means.shares.table[cell].slot - 1
        expected.noise = 0.0
        if slot >= 0:
            own = means.regulars[slot]
            index = means.index(slot)
            expected.value = regulars.seasonal(own, means.next_level(slot), index)
            expected.usual = regulars.seasonal(own, own.usual, index)
            expected.leeway = regulars.leeway(own, own.usual, index, means.seasons.plain)
            # As for counts, the noise follows the root of the season and the level. Readings may have any offset, so
            # a level that falls, as a temperature may towards zero, does not lower theirs.
            centre = self.spreads[cell].centre
            least = centre * self.are_readings
            size = (max(expected.value, least * index) + LITTLE * max(own.usual, least)) / (1.0 + LITTLE)
            is_scaled = centre > 0 and not own.unit
            expected.noise = min(max(math.sqrt(size / centre), LITTLE), 1.0 / LITTLE) if is_scaled else 1.0

    @compiled
    def judge(self, cell: int, value: float, known: Expected) -> float:
        """Score a value against its cell, and against all values as far as those vary as much. Return its error."""
        own = self.spreads[cell]
        every = self.spreads[0]
        centre = own.centre if own.count >= N_FIRST else every.centre
        expected = known.value if known.noise else centre
        noise = known.noise if known.noise else 1.0
        error = abs(value - expected)
        # A return to the usual level, as when a fault ends, is not strange.
        distance = min(error, max(abs(value - known.usual) - known.leeway, 0.0)) if known.noise else error
        # A zero stands for anything below the finest step, however small a forecast has become.
        size = max(abs(value) if value else own.finest_step, abs(expected))
        spread = floored(own, own.spread * noise, size)
        wide = floored(every, max(own.spread * noise, every.spread), size)
        bar = self.finding.bar()
        score = value_score(own, distance, spread, self.shared_excess, bar)
        score = max(score, value_score(every, distance, wide, self.shared_excess, max(bar, score)))
        self.finding.report(score, VALUE, CELL, value, expected)
        return error

    @expanded
    def judge_by_peers(self, means: Track, visits: np.ndarray, cell: int, value: float) -> None:
        """Let the peers' last verdict stand, unless the value has come back to what those that are in now imply."""
        slot = means.shares.table[cell].slot - 1
        if not 0 < slot < means.peers.capacity:
            return
        verdict = means.peers.verdicts[slot]
        if verdict.score <= self.finding.bar():
            return
        panel = means.peers.panel
        gap = verdict.reading - verdict.implied
        for peer in panel.peers[slot]:
            keep_rolled()
            visit = visits[max(means.regulars[peer.slot].series, 0)]
            is_in = (
                visit.count > 0 and visit.step == visits[cell].step and not means.peers.is_faulty(peer.slot)
            )
            panel.readings[peer.slot] = visit.total / visit.count if is_in else np.nan
        # Distant peers say less than close ones did a step ago. But what those imply may have moved since.
        widest_spread = max(2.0 * verdict.spread, 0.5 * abs(gap) / LIMIT)
        is_fresh = panel.imply(slot) > 0 and panel.spread < widest_spread
        implied = panel.implied if is_fresh else verdict.implied
        is_off = (value - implied) / gap > (0.5 if is_fresh else 0.25)
        if value == verdict.reading if means.peers.stillness[slot].n_repeats >= 2 else is_off:
            self.finding.report(verdict.score, PEERS, CELL, value, implied)

    @expanded
    def learn(self, cell: int, value: float, error: float, known: Expected) -> None:
        own = self.spreads[cell]
        every = self.spreads[0]
        excess = observe(own, value, error, known.noise if known.noise else 1.0)
        if own.count > FEW * N_FIRST:
            self.n_excesses = min(self.n_excesses + 1.0, ROW_MEMORY)
            self.shared_excess = max(
                self.shared_excess + (excess - self.shared_excess) / self.n_excesses, 0.0
            )
        observe(every, value, abs(value - every.centre), 1.0)
