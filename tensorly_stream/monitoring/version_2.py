"""Carries the levels, seasons and spreads of a file of format 2 over to today's model.

That format kept rows of numbers. A series had a share of the stream's rows, and a cell a value, each with a
correction for every slot of a cycle. They are read over one season, and give the new levels and profiles. The model
then stands at the start of the window, whose rows it is to learn again.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.limits import MAX_CYCLE_BINS, MAX_REGULAR, MAX_SERIES
from tensorly_stream._inputs.durations import DAY
from tensorly_stream._inputs.times import Timeline
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import FEW, LITTLE, SLACK
from tensorly_stream.monitoring.copies import copy_learner
from tensorly_stream.monitoring.learner import Learner, Workspace
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.outlook import place_of, ratio
from tensorly_stream.monitoring.series import CELL, Series
from tensorly_stream.monitoring.storage import check_cycles, checked_series
from tensorly_stream.monitoring.track import N_ACTIVITY_POOLS, Track

Arrays = dict[str, np.ndarray]

# Columns of the old series.
_SERIAL = 0
_TICK = 1
_MASS = 2
_EXCESS = 10
_EXCESS_WEIGHT = 11
_BEFORE = 15
_SERIES_WIDTH = 16
# Of their tracks of values.
_COUNT = 0
_LEVEL = 1
_PRODUCTS = 10
_SQUARES = 16
_SPREAD = 22
_FAR_SPREAD = 23
_LAST = 25
_FINENESS = 26
_TRACK_WIDTH = 31
# Of the slots' entries, of their means, and of the stream's slots.
_TURN, _SLOT_MASS = range(2)
_MEAN, _WEIGHT = range(2)
_STREAM_TURNS = 1
_STREAM_MASS = 2
_SLOT_BITS = 13
_POOL_EDGES = (0.0, 1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)
#: The old memory in turns of the longest cycle, and its least in steps. A shorter cycle had twice the turns.
_TURNS = 4.0
_STEPS = 50.0


class _Quantity(NamedTuple):
    """What one track starts from."""

    #: By series.
    means: np.ndarray
    variances: np.ndarray
    #: By regular series and sampled step.
    course: np.ndarray


def carried_over(
    meta: dict[str, Any],
    arrays: Arrays,
    timeline: Timeline,
    sizes: list[int],
    n_periods: int,
    averages: bool,
    edge: tuple[int, int],
    cycles: list[float] | None,
) -> Monitor:
    """Return a monitor that has learnt up to the step of the time `edge`, with the given cycles or else the old."""
    old_cycles = check_cycles(meta["cycles"])
    has_values = bool(meta.get("has_values")) or averages
    monitor = Monitor(
        timeline, old_cycles if cycles is None else cycles, len(sizes), n_periods, has_values, averages
    )
    calendar = monitor.calendar
    step = place_of(monitor, edge).step + 1
    first_lap = check_int(meta["start_lap"], "start_lap", -(2**62), 2**62)
    if first_lap >= edge[0]:  # The window has it all.
        return monitor

    old = _Old(meta, arrays, timeline, old_cycles, sizes, has_values)
    series = old.series
    longest = max(old_cycles, default=1.0)
    steps = step + np.arange(0, int(np.ceil(longest)), -(-int(longest) // (7 * MAX_CYCLE_BINS)))
    is_regular = old.rates * calendar.regular_gap >= 0.5
    is_regular[0] = True
    regular = np.flatnonzero(is_regular)[:MAX_REGULAR]
    n_seasonal = Track(calendar, series, False, False, len(regular)).seasons.capacity
    quantities = old.quantities(regular[:n_seasonal], calendar.middle(steps))

    learner = Learner(calendar, series, Workspace(series.limit), has_values, averages, n_periods)
    for name, blank in learner.tracks().items():
        track = Track(
            calendar,
            series,
            bool(blank.is_mean),
            True,
            min(len(regular) + 1, MAX_REGULAR),
            blank.peers.longest_hold,
        )
        _fill_shares(track, quantities[name], old)
        _fill_regulars(track, quantities[name], regular, old)
        _fill_seasons(track, quantities[name].course, calendar.middle(steps), longest)
        track.shares.table["has_fractions"] = name != "rows"
        track.regulars["grain"] = name == "rows"
        setattr(learner, name, track)
    learner.step = step
    learner.is_started = True
    monitor.settled = learner

    scorer = monitor.scorer
    scorer.allocate(series)
    scorer.learner = copy_learner(learner)
    scorer.step = step
    scorer.n_rows = 1
    scorer.timing.first_lap = first_lap
    scorer.timing.first_phase = check_int(meta["start_phase"], "start_phase", 0, 2**63 - 1)
    scorer.log.first_step = -(2**62)
    scorer.rates.tails["size"] = old.take("shares.learnt_tails", (len(scorer.rates.tails),), 0)
    if has_values:
        spreads = scorer.values.spreads[: series.size]
        for field, column in ("count", _COUNT), ("centre", _LEVEL), ("spread", _SPREAD), ("last", _LAST):
            spreads[field] = old.tracks[:, column]
        spreads["finest_step"] = ratio(np.ones(series.size), old.tracks[:, _FINENESS], 0.0)
    return monitor


class _Old:
    """The old model, checked."""

    def __init__(
        self,
        meta: dict[str, Any],
        arrays: Arrays,
        timeline: Timeline,
        cycles: list[float],
        sizes: list[int],
        has_values: bool,
    ) -> None:
        self._arrays = arrays
        self._cycles = cycles
        indices = take_array(arrays, "scorer.series.indices", np.uint32, (None, len(sizes)))
        labels = take_array(arrays, "scorer.series.labels", np.uint32, indices.shape, 0, len(indices))
        totals = np.column_stack(
            [labels[:, : len(sizes) * (len(sizes) > 1)], np.zeros(len(labels), np.uint32)]
        )
        self.series: Series = checked_series(indices, totals, sizes, min(2 * len(indices) + 256, MAX_SERIES))
        self._rows = self.take("series.rows", (len(indices), _SERIES_WIDTH))
        self.tracks = self.take("series.tracks", (len(indices), _TRACK_WIDTH * has_values))
        if has_values:
            self.tracks[0] = self.take("amounts.every", (_TRACK_WIDTH,))
        self.n_ticks, self.n_faded, mass = (
            check_real(meta[f"shares.{name}"], name, 0.0, 2.0**1000) for name in ("tick", "n_ticks", "mass")
        )
        fades = np.exp(
            np.minimum(self._rows[:, _TICK] - self.n_ticks, 0) / max(_TURNS * max(cycles, default=0), _STEPS)
        )
        # A series that joined the stream had a share of the rows since then.
        since = mass - self._rows[:, _BEFORE].clip(0) * fades
        self.shares = ratio(self._rows[:, _MASS] * fades, since, 0.0).clip(0, 1)
        self.shares[0] = 1.0
        #: Rows for each step in which the stream has any.
        self.rates = self.shares * mass / max(self.n_faded, 1.0)
        days = [DAY / timeline.period, 7 * DAY / timeline.period]
        self._day = cycles.index(days[0]) if not timeline.numeric and set(days) <= set(cycles) else None

    def take(self, name: str, shape: tuple[int | None, ...], low: float | None = None) -> np.ndarray:
        return take_array(self._arrays, f"scorer.{name}", np.float64, shape, low)

    def quantities(self, chosen: np.ndarray, middles: np.ndarray) -> dict[str, _Quantity]:
        """Return the rows, sums and means, with the course of the chosen series over steps with these middles."""
        # An old step included its start and not its end, so a total that is dated at a step's end was in the next.
        counts, positions = self.take("positions", (None, 2)).sum(axis=0)
        slots = self._slots(middles + (positions < LITTLE**2 * counts))
        stream = self.take("volume.track", (_SPREAD,))
        means = self.take("volume.means", (None, 4))
        volume = _predicted(stream[None], [means[None, each] for each in slots], len(middles)).clip(0)
        keys = take_array(self._arrays, "scorer.slots.keys", np.int64, (None,))
        places = [_places(keys, self._rows[chosen, _SERIAL], each) for each in slots]

        rates = self.shares * volume.mean()
        course = self._shares_in(chosen, slots, places, len(keys), len(middles)) * volume
        excess = self._rows[:, _EXCESS] / (np.abs(self._rows[:, _EXCESS_WEIGHT]) + 1.0)
        dispersions = np.maximum(1.0 + excess * np.sqrt(1.0 + rates), 0.0)
        found = {"rows": _Quantity(rates, rates * dispersions, course)}
        if self.tracks.size:
            means = np.vstack([self.take("slots.means", (len(keys), 4)), np.zeros(4)])
            values = _predicted(self.tracks[chosen], [means[each] for each in places], len(middles))
            found["means"] = each = _Quantity(
                self.tracks[:, _LEVEL], self.tracks[:, _FAR_SPREAD] ** 2, values
            )
            found["sums"] = self._sums(chosen, found["rows"], each)
        return found

    def _sums(self, chosen: np.ndarray, rows: _Quantity, values: _Quantity) -> _Quantity:
        """Multiply rows and values in each cell, and add those up to the totals."""
        series = self.series
        cells = series.cells()
        is_cell = series.kinds[chosen] == CELL
        means = rows.means * values.means
        variances = rows.means * values.variances + rows.variances * values.means**2
        course = rows.course * values.course
        for by_series in means, variances:
            by_cell = by_series[cells]
            by_series[series.kinds[: series.size] != CELL] = 0.0
            np.add.at(by_series, series.totals[cells], by_cell[:, None])
        # A total has the season of its cells that have one, and that of its rows for the rest.
        rest = means[chosen].copy()
        parts = np.zeros_like(course)
        rank = np.full(series.size, -1)
        rank[chosen] = np.arange(len(chosen))
        for totals in rank[series.totals[chosen[is_cell]]].T:
            np.add.at(parts, totals[totals >= 0], course[is_cell][totals >= 0])
            np.subtract.at(rest, totals[totals >= 0], means[chosen[is_cell]][totals >= 0])
        shape = ratio(rows.course, rows.course.mean(axis=1, keepdims=True), 1.0)
        return _Quantity(means, variances, np.where(is_cell[:, None], course, parts + rest[:, None] * shape))

    def _slots(self, middles: np.ndarray) -> list[np.ndarray]:
        """Return the old slots of some steps in each cycle. Weekends had further slots of the day."""
        slots = []
        first = 0
        for number, length in enumerate(self._cycles):
            n_slots = int(np.clip(length + SLACK, 2, MAX_CYCLE_BINS))
            own = first + (middles / length % 1 * n_slots).astype(np.int64)
            if number == self._day:
                own += n_slots * (middles / length % 7 >= 5)
            first += n_slots * (1 + (number == self._day))
            slots.append(own)
        return slots

    def _shares_in(
        self, chosen: np.ndarray, slots: list[np.ndarray], places: list[np.ndarray], n_keys: int, n_steps: int
    ) -> np.ndarray:
        """Return the chosen series' shares of the stream in some steps."""
        entries = take_array(self._arrays, "scorer.slots.entries", np.float32, (n_keys, 6), 0)
        entries = np.vstack([entries, np.zeros(6)])
        stream = self.take("shares.stream_slots", (None, 4))
        pools = self.series.kinds[chosen] * (len(_POOL_EDGES) + 1) + np.searchsorted(
            _POOL_EDGES, self.rates[chosen]
        )
        trusts = self.take("shares.pools", (None, None))[pools]
        shares = np.repeat(self.shares[chosen, None], n_steps, axis=1)
        for number, (slot, place) in enumerate(zip(slots, places, strict=True)):
            missed = np.maximum(stream[slot, _STREAM_TURNS] - entries[place, _TURN], 0)
            mass = entries[place, _SLOT_MASS] * np.exp(-missed / _TURNS / (1 + (number < len(slots) - 1)))
            own = ratio(mass, stream[slot, _STREAM_MASS], 0.0)
            # Its last turn was a further source, for which the longest cycle's slot stands in.
            trust = 1.0 - (1.0 - trusts[:, 1 + number]) * (1.0 - trusts[:, 4] * (number == len(slots) - 1))
            shares += (
                (trust * (self._rows[chosen, _BEFORE] <= 0))[:, None]
                * (stream[slot, _STREAM_MASS] > 0)
                * (own - shares)
            )
        shares[0] = 1.0
        return shares


def _places(keys: np.ndarray, serials: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Return where the sorted keys have each series' entry for each slot, or -1."""
    wanted = serials.astype(np.int64)[:, None] << _SLOT_BITS | slots
    places = keys.searchsorted(wanted)
    return np.where(np.append(keys, -1)[places] == wanted, places, -1)


def _predicted(tracks: np.ndarray, means: list[np.ndarray], n_steps: int) -> np.ndarray:
    """Return what old tracks predicted without their recent levels, from the means of their slots in each cycle."""
    values = np.repeat(tracks[:, _LEVEL, None], n_steps, axis=1)
    for number, slot in enumerate(means):
        weights = ratio(tracks[:, _PRODUCTS + number], tracks[:, _SQUARES + number], 0.0).clip(0, 1)
        values += weights[:, None] * (slot[..., _WEIGHT] > 0) * (slot[..., _MEAN] - values)
    return values


def _fill_shares(track: Track, quantity: _Quantity, old: _Old) -> None:
    shares = track.shares.table[: track.series.size]
    track.shares.n_ticks = shares["tick"] = max(int(min(old.n_ticks, 2**62)), 1)
    track.n_steps = max(old.n_ticks, 1.0)
    n_steps = min(old.n_faded, track.calendar.memory / 2)
    rates = np.minimum(old.rates, 1.0)
    shares["n_active"] = np.maximum(rates * n_steps, SLACK)
    cells = track.series.cells()
    shares["n_cells"][cells] = shares["n_active"][cells]
    np.add.at(shares["n_cells"], track.series.totals[cells], shares["n_active"][cells, None])
    weights = shares["n_active"] if track.is_mean else n_steps
    shares["mass"] = quantity.means * weights
    shares["size"] = np.abs(shares["mass"])
    shares["squares"] = quantity.variances * weights


def _fill_regulars(track: Track, quantity: _Quantity, regular: np.ndarray, old: _Old) -> None:
    track.n_slots = n_slots = len(regular)
    kinds = track.series.kinds[regular]
    levels = quantity.means[regular]
    levels[: len(quantity.course)] = quantity.course.mean(axis=1)
    lowest = levels.copy()
    lowest[: len(quantity.course)] = quantity.course.min(axis=1)
    n_steps = min(old.n_faded, track.calendar.memory / 2)
    own = track.regulars[:n_slots]
    own["series"] = regular
    own["pool"] = N_ACTIVITY_POOLS * kinds + N_ACTIVITY_POOLS - 1
    own["unit"] = np.where(lowest < 0, np.abs(levels) - lowest, 0.0)
    own["usual"] = own["former"] = levels
    own["last_tick"] = track.shares.n_ticks
    own["regularity"] = track.shares.table["regularity"][regular] = FEW
    own["activity"] = np.minimum(old.rates[regular], 1.0) * FEW * track.calendar.regular_gap
    own["weight"] = min(n_steps, track.patience)
    own["squares"] = n_steps * quantity.variances[regular]
    own["noise"] = n_steps * np.where(lowest < 0, 1.0, (np.abs(levels) * (1.0 + LITTLE)) ** 1.5)
    track.shares.table["slot"][regular] = 1 + np.arange(n_slots)
    members = track.peers.panel.members[:n_slots]
    members["generation"] = 1
    members["origin"] = levels[: len(members)]
    bank = track.levels
    bank.levels[:n_slots] = bank.held_levels[:n_slots] = levels[:, None]
    bank.weights[:n_slots] = np.minimum(bank.memories, n_steps)
    # These are the errors that the levels would have on a steady series.
    noise = 1.0 + 1.0 / (2.0 * bank.memories + 1.0)
    bank.errors[:n_slots] = own["squares"][:, None] * np.tile(noise, len(bank.bands))
    bank.departures[:n_slots] = own["squares"][:, None] * np.tile(noise - 1.0, len(bank.bands))
    if track.is_mean:  # Only cells have means.
        unused = np.flatnonzero(kinds != CELL)[1:]
        track.shares.table["slot"][regular[unused]] = 0
        own["series"][unused] = -1
        track.free_slots[: len(unused)] = unused
        track.n_free = len(unused)


def _fill_seasons(track: Track, course: np.ndarray, middles: np.ndarray, longest: float) -> None:
    """Give each cycle that the old model covered its profile, and trust that alone."""
    calendar: Calendar = track.calendar
    seasons = track.seasons
    own = track.regulars[: len(course), None]
    ratios = np.where(
        own["unit"] > 0,
        1.0 + ratio(course - own["usual"], own["unit"], 0.0),
        ratio(course, own["usual"], 1.0),
    )
    for number, cycle in enumerate(calendar.cycles[calendar.cycles["length"] <= longest]):
        n_bins = cycle["n_bins"]
        places = (middles / cycle["length"] % 1 * n_bins).astype(np.int64)
        sums = np.zeros((n_bins, len(course)))
        np.add.at(sums, places, ratios.T)
        profiles = ratio(sums, np.bincount(places, minlength=n_bins)[:, None].astype(float), 1.0)
        bins = seasons.bins[cycle["first_bin"] :][:n_bins, : len(course)]
        bins["profile"] = bins["last_ratio"] = profiles
        bins["evidence"] = _TURNS
        bins["is_seen"] = 1.0
        bins["mean"] = own["usual"].T
        bins["raw"] = bins["learnt"] = np.where(
            own["unit"] > 0, own["usual"] + own["unit"] * (profiles.T - 1.0), own["usual"] * profiles.T
        ).T
        turns = seasons.turns[: len(course), number]
        turns["total"] = bins["learnt"].sum(axis=0)
        turns["n_bins"] = 2 * n_bins
        trusts = seasons.trusts[
            : len(course),
            calendar.stages[["cycle", "is_last_turn", "is_pooled"]].tolist().index((number, 0, 0)),
        ]
        trusts["value"] = 1.0
        trusts["products"] = trusts["moves"] = _TURNS * np.square(profiles - 1.0).sum(axis=0)
        trusts["n_steps"] = _TURNS * n_bins
