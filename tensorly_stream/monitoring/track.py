"""A track learns one quantity of every series, a step at a time: its rows, their sum, or their mean.

Most series of a sparse stream are *thin*, and have only their `shares` of it. A series whose rows repeat, or that has
been beyond the limit, is *regular*: it has a slot with `levels` and `seasons` of its own, and is taught every step,
with rows or without. So the work of a step follows its rows.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.calls import address_of
from tensorly_stream._compiled.jit import compact_entry
from tensorly_stream._compiled.state import Floats, Ints, State, compiled, expanded
from tensorly_stream._core.limits import MAX_REGULAR, MAX_SEASON_BINS, MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring import regulars
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import (
    FEW,
    LIMIT,
    PATIENCE,
)
from tensorly_stream.monitoring.flags import Flags
from tensorly_stream.monitoring.levels import Levels
from tensorly_stream.monitoring.peers import Peers
from tensorly_stream.monitoring.regulars import Regular
from tensorly_stream.monitoring.seasons import Seasons, stability
from tensorly_stream.monitoring.series import Series
from tensorly_stream.monitoring.shares import Shares

#: Series of one kind share a pool if they have rows in a similar share of the steps. These shares divide them.
ACTIVITIES = (0.1, 0.3, 0.75)
N_ACTIVITY_POOLS = len(ACTIVITIES) + 1
#: The regularity at which a series becomes regular, which two repeats in a row reach, and thin again.
RIPE = 1.7
FADED = 0.4


class Track(State):
    """One quantity of all series. Slot 0 is the stream's."""

    calendar: Calendar
    series: Series
    #: Whether the quantity is a mean, so that a step without rows says nothing. Only cells are followed then.
    is_mean: int
    is_used: int
    patience: float
    shares: Shares
    regulars: Annotated[np.ndarray, Regular.table()]
    levels: Levels
    seasons: Seasons
    #: Has no slots unless the quantity is a mean.
    peers: Peers
    #: The address of `_compare_peers`, or 0. A stream without values need not compile that.
    compare_peers: int
    #: The steps in which a regular series was beyond the limit, with their scores before any tail is allowed for.
    flags: Flags
    #: Slots in use or freed, and the freed ones. `has_room` sets how many are wanted.
    n_slots: int
    free_slots: Ints
    n_free: int
    n_wanted: int
    #: The step that was looked at last, and how many have been learnt.
    step: int
    n_steps: float
    #: The correlation between the deviations of two series in one step, and sums over the step under way.
    correlation: float
    n_deviations: float
    deviations: float
    squared_deviations: float
    #: How far the stream is from the usual in that step, if it is beyond the limit.
    stream_excess: float

    def __init__(
        self,
        calendar: Calendar,
        series: Series,
        is_mean: bool,
        is_used: bool,
        n_slots: int,
        hold: float = 0.0,
    ) -> None:
        self.calendar = calendar
        self.series = series
        self.is_mean = is_mean
        self.is_used = is_used
        self.patience = PATIENCE if is_mean else calendar.patience
        self.shares = Shares(calendar, series, is_mean, is_used)
        self.regulars = Regular.zeros(n_slots)
        self.levels = Levels(n_slots, calendar.memory)
        n_seasonal = min(n_slots, MAX_SEASON_BINS // max(calendar.n_bins, 1))
        self.seasons = Seasons(calendar, n_seasonal, N_ACTIVITY_POOLS * len(self.shares.pools))
        self.peers = Peers(n_slots * (hold > 0), calendar.season, hold)
        self.compare_peers = address_of(_compare_peers, self) if hold else 0
        self.flags = Flags()
        self.free_slots = np.zeros(n_slots, np.int64)

    # What to expect.

    @compiled
    def look(self, step: int) -> float:
        """Look at a step, and return the stream's index in it."""
        self.step = step
        self.calendar.look(step)
        return 1.0 if self.is_mean else self.index(0)

    @expanded
    def index(self, slot: int) -> float:
        """Return a regular series' index in the step looked at."""
        return self.seasons.index(slot, self.regulars[slot].unit)

    @expanded
    def next_level(self, slot: int) -> float:
        """Return the level for the next step."""
        own = self.regulars[slot]
        level = self.levels.next_level(slot)
        return level + regulars.lasting(own, 1.0) * regulars.surge(own, level)

    @compiled
    def dispersion(self, position: int, due: float) -> float:
        """Return the dispersion of a series' amount. Where clumps are rare, its own errors say little about them."""
        dispersion = self.shares.dispersion(position)
        slot = self.shares.table[position].slot - 1
        if slot < 0:
            return dispersion
        own = self.regulars[slot]
        found = regulars.dispersion(own, due)
        return found + max(dispersion - found, 0.0) * dispersion / (dispersion + own.usual)

    @expanded
    def stream_size(self) -> float:
        """Return what shares are multiplied by: the stream's usual level, or if that has a sign, its mean magnitude."""
        stream = self.shares.table[0]
        return (
            stream["size"] / max(stream["n_active"], 1.0)
            if self.regulars[0]["unit"]
            else self.regulars[0]["usual"]
        )

    # Slots.

    @expanded
    def has_room(self, present: np.ndarray, counts: Floats, is_counting: bool) -> bool:
        """Tell whether there is a slot for each series that may become regular, or no more are to be had.

        A series must be one repeat short of that, or beyond the limit. No mean is, nor a count of so few rows.
        """
        self.n_wanted = self.n_slots - self.n_free
        for position in present:
            own = self.shares.table[position]
            may_be_beyond = counts[position] > LIMIT if is_counting else not self.is_mean
            self.n_wanted += not own.slot and (own.regularity + 1.0 >= RIPE or may_be_beyond)
        return self.n_wanted + 1 < len(self.regulars) or len(self.regulars) >= MAX_REGULAR

    @compiled
    def promote(self, position: int, level: float, size: float, weight: float, dispersion: float) -> int:
        """Make a series regular, and return its slot, or -1.

        It starts from a level, the magnitude of its amounts, the exposure behind those, and a dispersion.
        """
        if self.shares.table[position].is_joined or (self.n_slots == len(self.regulars) and not self.n_free):
            return -1
        if self.n_free:
            self.n_free -= 1
            slot = self.free_slots[self.n_free]
        else:
            slot = self.n_slots
            self.n_slots += 1
        share = self.shares.table[position]
        share.slot = slot + 1
        own = self.regulars[slot]
        own.series = position
        own.pool = N_ACTIVITY_POOLS * (self.series.kinds[position] + 1) - 1
        own.activity = share.regularity = max(share.regularity, 1.0)
        own.last_tick = share.tick
        own.regularity = share.regularity
        own.unit = size if size > level else 0.0
        own.grain = not (self.is_mean or share.has_fractions)
        own.row_size = own.empty_share = 0.0
        own.usual = own.former = level
        own.weight = weight
        own.doubt = own.cusum = own.run = own.run_amount = own.run_exposure = 0.0
        # What is known of its errors counts for a few steps, or for a few clumps if those are rare.
        n_steps = (
            FEW
            if self.is_mean or own.unit or level <= 0
            else FEW * min(max(dispersion / level, 1.0), MAX_VALUE)
        )
        own.squares = n_steps * (dispersion if self.is_mean else dispersion * size)
        own.noise = n_steps * regulars.noise(own, level) if dispersion else 0.0
        self.levels.restart(slot, level, weight, 0.0, 0.0, own.squares)
        self.seasons.start(slot, own.pool)
        self.peers.start(slot, level)
        return slot

    @expanded
    def demote(self, slot: int) -> None:
        """Make a series thin, with the share that its usual level implies."""
        own = self.regulars[slot]
        share = self.shares.table[own.series]
        stream = self.stream_size()
        if self.is_mean:
            share.mass = own.usual * share.n_active
        elif stream > MIN_SCALE and not own.unit:
            mass = own.usual / stream * self.shares.table[0].size / self.shares.fade_since(share.tick)
            share.squares *= min(mass / share.mass, 1.0) if share.mass > 0 else 1.0
            share.mass = share.size = mass
        share.regularity = 0.0
        share.slot = 0
        own.series = -1
        self.free_slots[self.n_free] = slot
        self.n_free += 1

    @compiled
    def restart(self, slot: int, level: float, weight: float) -> None:
        """Go on from a new level. What is known of the errors stays, in proportion, but soon gives way."""
        own = self.regulars[slot]
        if level < 0 and not own.unit:
            regulars.make_signed(own, level)
        kept_slope = 1.0 if own.unit else stability(level, own.usual, 0.0) ** 4
        if own.doubt <= 0:
            own.former = own.usual
            own.doubt = (2.0 * self.patience + 1.0 - own.run) * (own.run > 0)
        own.usual = level
        own.weight = weight
        own.cusum = own.run = 0.0
        noise = FEW * self.patience * regulars.noise(own, level)
        kept = (
            min(noise / own.noise, MAX_VALUE / math.sqrt(own.squares + 1.0)) if noise * own.noise > 0 else 1.0
        )
        own.noise *= kept
        own.squares *= kept
        self.levels.restart(slot, level, weight, kept_slope, kept, 0.0)


@compact_entry
def _compare_peers(track: Track) -> int:
    track.peers.learn(track.regulars, track.n_slots, track.step, track.shares.n_ticks, track.flags)
    return 0
