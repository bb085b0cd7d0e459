"""From times to steps, and from steps to their places in each cycle, by the wall clock.

A *step* is a period that is fixed on the wall clock. Like the window's periods, it includes its end and not its
start. A cycle is divided into *bins*, of one step where that makes few enough.
"""

import math
from typing import Annotated, Any

import numpy as np

from tensorly_stream._compiled.jit import signed
from tensorly_stream._compiled.state import Ints, Record, State, compiled, expanded
from tensorly_stream._core.checks import show
from tensorly_stream._core.limits import MAX_CYCLE_BINS, MAX_CYCLES
from tensorly_stream._inputs.durations import DAY, MONTH
from tensorly_stream._inputs.times import NAIVE, NUMBER, Timeline
from tensorly_stream._inputs.wall import zone_offsets
from tensorly_stream.monitoring.constants import (
    FEW,
    LONGEST_GAP,
    LONGEST_MEMORY,
    PATIENCE,
    SLACK,
    TURNS,
)

# Cycles of datetimes start on the Monday before the epoch.
_ORIGIN = 3 * DAY
_YEAR = 12 * MONTH


def check_season(season: Any, timeline: Timeline) -> list[float]:
    """Return the lengths in periods of the cycles that the parameter `season` names, the shortest first."""
    if season is None:
        return []
    if isinstance(season, str) and season == "auto":
        if timeline.numeric:
            return []
        cycles = [DAY, 7 * DAY] if timeline.period < DAY else [7 * DAY, _YEAR]
        return [length / timeline.period for length in cycles if length >= 2 * timeline.period]
    given = list(season) if isinstance(season, list | tuple | np.ndarray) else [season]
    lengths = sorted({timeline.periods(cycle, "season") for cycle in given})
    if len(lengths) > MAX_CYCLES:
        raise ValueError(f"season can list up to {MAX_CYCLES} cycles, not {len(lengths)}.")
    if not all(1 < length < math.inf for length in lengths):
        raise ValueError(f"season must be finite and longer than period, not {show(season)}.")
    return lengths


class Shift(Record):
    """From a time on: what to add to a time to keep steps on the wall clock, and to a step to get the wall clock."""

    lap: int
    phase: int
    added_laps: int
    added_phase: int
    lead: float


class Cycle(Record):
    """One cycle of the season."""

    #: In steps.
    length: float
    n_bins: int
    #: Bins are numbered through all cycles.
    first_bin: int
    #: Whether a bin spans the cycle before, as the weeks of a year do. Its index then multiplies that cycle's.
    is_coarse: int
    #: Set by `Calendar.look`: the bin, and the steps until its end, this one included.
    bin: int
    steps_left: float


class Stage(Record):
    """One estimate of a seasonal index; see `seasons`."""

    cycle: int
    #: Whether it is the bin's last turn, or the mean of all working days or weekends, and not the bin's own mean.
    is_last_turn: int
    is_pooled: int
    #: The cycle whose bin it reads: its own, or for the last turn of a day within a week, the day.
    source: int
    #: Set by `Calendar.look`: the bin that it reads.
    bin: int


class Calendar(State):
    """Places times and steps. Results are left in fields."""

    period: int
    length: float
    is_numeric: int
    origin: float
    cycles: Annotated[np.ndarray, Cycle.table()]
    stages: Annotated[np.ndarray, Stage.table()]
    #: For each bin of a week, the further bin that it shares with the same time on the same kind of day. Otherwise -1.
    pooled_bins: Ints
    n_bins: int
    shifts: Annotated[np.ndarray, Shift.table()]
    cursor: int

    #: In steps: the shortest cycle, the longest that is not coarse, and what follows from those. See `constants`.
    shortest: float
    season: float
    bin_length: float
    memory: float
    error_memory: float
    patience: float
    regular_gap: float
    #: The first steps of a stream, which are searched for placeholders once they are over.
    n_first_steps: int

    #: Set by `locate`.
    step: int
    fraction: float

    def __init__(self, timeline: Timeline, lengths: list[float]) -> None:
        self.is_numeric = timeline.numeric
        self.length = float(timeline.period)
        self.shifts = _shifts(timeline)
        if not timeline.numeric:
            self.period = timeline.period
            self.origin = 0.0 if timeline.months else _ORIGIN / timeline.period
        self._divide(lengths, week=math.nan if timeline.numeric else 7 * DAY / timeline.period)
        self.shortest = min(lengths, default=1.0)
        self.season = self.cycles["length"][self.cycles["is_coarse"] == 0].max(initial=1.0)
        self.memory = max(LONGEST_MEMORY, TURNS * self.season)
        self.error_memory = max(LONGEST_MEMORY / 2, 2.0 * self.season)
        self.bin_length = self.shortest / (self.cycles["n_bins"][0] if lengths else 1)
        self.patience = max(PATIENCE, round(self.season / 7))
        self.n_first_steps = int(min(max(self.shortest, 2.0 * FEW), MAX_CYCLE_BINS))
        self.regular_gap = min(max(self.shortest + 1.0, FEW), LONGEST_GAP)

    def _divide(self, lengths: list[float], week: float) -> None:
        """Give each cycle its bins and its stages."""
        self.cycles = Cycle.zeros(len(lengths))
        pooled_bins: list[int] = []
        stages = []
        for number, (cycle, length) in enumerate(zip(self.cycles, lengths, strict=True)):
            n_inner = length / lengths[number - 1] if number else 1.0
            is_nested = abs(n_inner - round(n_inner)) < SLACK and length <= MAX_CYCLE_BINS
            cycle["length"] = length
            cycle["is_coarse"] = is_coarse = number > 0 and not is_nested
            cycle["n_bins"] = n_bins = int(
                np.clip((n_inner if is_coarse else length) + SLACK, 2, MAX_CYCLE_BINS)
            )
            cycle["first_bin"] = len(pooled_bins)
            if length == week and round(n_inner) == 7 and n_bins % 7 == 0 and not is_coarse:
                days, times = np.divmod(np.arange(n_bins), n_bins // 7)
                shared = len(pooled_bins) + n_bins + times + n_bins // 7 * (days >= 5)
                pooled_bins += [*shared, *[-1] * (2 * n_bins // 7)]
                stages.append((number, 0, 1, number, 0))
            else:
                pooled_bins += [-1] * n_bins
            stages.append((number, 0, 0, number, 0))
        if lengths:
            last = np.flatnonzero(self.cycles["is_coarse"] == 0)[-1]
            at = stages.index((last, 0, 0, last, 0)) + 1
            stages[at:at] = [(last, 1, 0, source, 0) for source in range(last, max(last - 2, -1), -1)]
        self.stages = np.array(stages, Stage.dtype)
        self.pooled_bins = np.array(pooled_bins, np.int64)
        self.n_bins = len(pooled_bins)

    def middle(self, steps: np.ndarray) -> np.ndarray:
        """Return the middles of steps near the last one looked at, in steps since the cycles' start."""
        return steps + 0.5 + self.origin + self.shifts["lead"][self.cursor]

    def start_of(self, step: int) -> tuple[int, int]:
        """Return the time at which a step starts."""
        at = np.searchsorted(self.shifts["lap"], step - self.shifts["added_laps"][-1], "right") - 1
        shift = self.shifts[max(int(at), 0)]
        added_phase = int(shift["added_phase"])
        return step - int(shift["added_laps"]) - (added_phase > 0), -added_phase % max(self.period, 1)

    @compiled
    def seek(self, lap: int, phase: int) -> None:
        """Move `cursor` to the shift that holds at a time."""
        shifts = self.shifts
        at = self.cursor
        while at > 0 and (lap, phase) < (shifts[at].lap, shifts[at].phase):
            at -= 1
        while at + 1 < len(shifts) and (lap, phase) >= (shifts[at + 1].lap, shifts[at + 1].phase):
            at += 1
        self.cursor = at

    @expanded
    def locate(self, lap: int, phase: int) -> None:
        """Find the step of a time, and the fraction of that which has passed, which is above 0 and at most 1."""
        if self.is_numeric:
            fraction = np.int64(phase).view(np.float64) / self.length
        else:
            if len(self.shifts) > 1:
                self.seek(lap, phase)
            shift = self.shifts[self.cursor]
            past = phase - (self.period - shift.added_phase)
            lap += shift.added_laps + (past >= 0)
            fraction = (past if past >= 0 else past + self.period) / self.length
        self.step = lap if fraction > 0 else lap - 1
        self.fraction = fraction if fraction > 0 else 1.0

    @compiled
    def look(self, step: int) -> None:
        """Find a step's bin in each cycle."""
        self.seek(step - self.shifts[-1].added_laps, 0)
        middle = step + 0.5 + self.origin + self.shifts[self.cursor].lead
        for number in range(len(self.cycles)):
            cycle = self.cycles[number]
            turns = middle / cycle.length
            place = min(turns - np.floor(turns), 1.0 - SLACK) * cycle.n_bins
            cycle.bin = signed(place)
            cycle.steps_left = max(
                np.ceil((cycle.bin + 1 - place) * cycle.length / cycle.n_bins - SLACK), 1.0
            )
        for at in range(len(self.stages)):
            stage = self.stages[at]
            place = self.cycles[stage.source].first_bin + self.cycles[stage.source].bin
            stage.bin = self.pooled_bins[place] if stage.is_pooled else place


def _shifts(timeline: Timeline) -> np.ndarray:
    """Return `Calendar.shifts`. A clock change moves the steps by as little as keeps them on the wall clock."""
    if timeline.follows_wall or timeline.kind in (None, NAIVE, NUMBER):
        return Shift.zeros(1)
    starts, offsets = zone_offsets(timeline.kind)
    period = timeline.period
    rows = []
    for start, offset in zip(starts, offsets, strict=True):
        added = offsets[-1] + (offset - offsets[-1] + period // 2) % period - period // 2
        rows.append((*divmod(start, period), *divmod(added, period), (offset - added) / period))
    return np.array(rows, Shift.dtype)
