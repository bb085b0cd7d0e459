"""What the predictive model expects of every series, in the periods around the clock. Nothing here changes it.

A regular series is forecast by its mix of levels and its season, and a thin one by its share of the stream. The cells
are then *raked*: scaled in turn to the forecasts of their regular labels and of the stream. Every total is a sum of
cells.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.state import Record
from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.calendar import Calendar
from tensorly_stream.monitoring.constants import DAMPING, LIMIT, LITTLE, SLACK
from tensorly_stream.monitoring.copies import copy_learner
from tensorly_stream.monitoring.growth import learn
from tensorly_stream.monitoring.learner import Learner, Log
from tensorly_stream.monitoring.levels import N_BANDS
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.regulars import lasting, leeway, noise, seasonal, surge
from tensorly_stream.monitoring.track import Track

_N_RAKINGS = 3


class Place(NamedTuple):
    """A time among the steps."""

    step: int
    fraction: float
    #: The share of a step's rows that usually come by that fraction of it.
    elapsed: float


class Moments(NamedTuple):
    """Means and variances, by series."""

    mean: np.ndarray
    variance: np.ndarray


class Due(Record):
    """A regular series in one step."""

    amount: float
    #: What its variance is proportional to, and what the chance that a surge ends adds to that variance.
    noise: float
    surge_variance: float
    #: How much of its amount rests on a single turn of the season.
    leeway: float


def ratio(numerator: np.ndarray, denominator: np.ndarray, otherwise: float) -> np.ndarray:
    out = np.full(np.broadcast(numerator, denominator).shape, otherwise)
    return np.divide(numerator, denominator, out=out, where=denominator > MIN_SCALE**3)


def place_of(monitor: Monitor, time: tuple[int, int]) -> Place:
    calendar = monitor.calendar
    _locate(calendar, *time)
    return Place(calendar.step, calendar.fraction, monitor.scorer.timing.share_by(calendar.fraction))


def learnt_before(monitor: Monitor, clock: Place) -> Learner:
    """Return a learner that has learnt all steps before the clock's. It may be the scorer's own."""
    scorer = monitor.scorer
    return _taught(monitor, clock.step, scorer.step < clock.step, 1.0)


def learnt_through(monitor: Monitor, clock: Place) -> Learner:
    """Do as `learnt_before`, and learn the clock's step too if nearly all of it is in, or there is no other."""
    scorer = monitor.scorer
    if clock.elapsed > 1.0 - LITTLE or scorer.averages or scorer.log.first_step == clock.step:
        return _taught(
            monitor, clock.step + (scorer.step == clock.step or clock.elapsed == 1), True, clock.elapsed
        )
    return learnt_before(monitor, clock)


def _taught(monitor: Monitor, until: int, has_open_step: bool, elapsed: float) -> Learner:
    scorer = monitor.scorer
    learner = monitor.relearnt() if scorer.is_stale else scorer.learner
    if not has_open_step:
        return learner
    tallies = monitor.open_tallies()
    log = Log(0)
    log.tallies = tallies
    log.first_step = scorer.log.first_step
    log.first_exposure = scorer.log.first_exposure
    if until == scorer.step + 1:
        log.last_step = scorer.step
        log.last_exposure = elapsed
        if log.first_step == scorer.step and log.first_exposure < 1:
            log.first_exposure = max(scorer.timing.first_high - scorer.timing.first_low, SLACK)
    learner = learner if scorer.is_stale else copy_learner(learner)
    learn(learner, log, len(tallies), until)
    return learner


class Outlook:
    """Reads one track of a learner, which must not change meanwhile."""

    def __init__(self, learner: Learner, track: Track, clock: Place) -> None:
        self.track = track
        self.clock = clock
        self._first_step = learner.step
        series = track.series
        self.cells = series.cells()
        self._totals = series.totals[self.cells].T.astype(np.intp)
        self._slots = np.flatnonzero(track.regulars["series"][: track.n_slots] >= 0)
        self._regulars = track.regulars[self._slots]
        #: The positions of the regular series.
        self.regular = self._regulars["series"]

        #: Whether a series has been learnt from at all, and whether it has been negative.
        self.is_known = track.shares.table["n_active"][: series.size] > 0
        mass = track.shares.faded("mass")
        size = track.shares.faded("size")
        self.is_signed = mass < size
        self.is_signed[self.regular] = self._regulars["unit"] > 0
        self._thin_dispersions = np.empty(series.size)
        _read_thin_dispersions(track, self._thin_dispersions)
        self._blends = track.levels.mixed(self._slots, self._regulars["pool"])
        errors = self._blends["error"]
        self._scales = np.maximum.accumulate(
            errors / np.maximum(self._regulars["noise"][:, None], errors / MAX_VALUE**2 + MIN_SCALE**3),
            axis=1,
        )
        self._shares = ratio(mass, track.shares.faded("n_active") if track.is_mean else size[:1], 0.0)
        self._sizes = ratio(size, size[:1], 0.0)
        if not track.is_mean:
            # A label that stopped and became thin has lost its share, which its thin cells have not.
            sizes = self._sizes.copy()
            for labels in self._totals[:-1]:
                kept = ratio(sizes, np.bincount(labels, sizes[self.cells], series.size), 1.0).clip(max=1.0)
                kept = np.where(track.shares.table["slot"][labels] > 0, 1.0, kept[labels])
                self._shares[self.cells] *= kept
                self._sizes[self.cells] *= kept
        #: An earlier outlook, and by series whether it is to take this one's place, as rows are overdue.
        self.stand_in: tuple[Outlook, np.ndarray] | None = None
        self._kept: dict[int, Moments] = {}

    def forecast(self, period: int) -> Moments:
        """Return the forecast of each series for a period. Period 0 is the latest, and 1 the next."""
        return self._over(period, self._in_step)

    def usual(self, period: int) -> Moments:
        """Return what each series has in a period at its usual level, against which it is judged."""
        return self._over(period, self.usual_in)

    def dispersions(self, positions: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Return the dispersions that rows are judged by, for series at some amounts, or 0 where a position is -1."""
        found = np.empty(len(positions))
        _read_dispersions(self.track, positions, amounts, found)
        return found

    def _over(self, period: int, in_step: Callable[[int], Moments]) -> Moments:
        """A period has the end of one step and the start of the next."""
        elapsed = self.clock.elapsed
        step = self.clock.step + period
        mean = np.zeros(len(self._shares))
        variance = np.zeros(len(self._shares))
        for share, each in (1.0 - elapsed, step - 1), (elapsed, step):
            if share:
                found = in_step(each)
                mean += share * found.mean
                variance += share * found.variance
        return Moments(mean, variance)

    def _seasoned(self, step: int, levels: np.ndarray, horizon: float) -> np.ndarray:
        """Return a table of `Due` for the regular series at some levels."""
        due = Due.zeros(len(levels))
        if len(due):
            _season(self.track, step, self._slots, levels, horizon, due)
        return due

    def _with_thin(self, amounts: np.ndarray, variances: np.ndarray) -> Moments:
        """Return the moments of all series, from those of the regular ones."""
        if self.track.is_mean:
            mean = self._shares.copy()
            variance = self._thin_dispersions.copy()
        else:
            stream = self.track.stream_size() if self.is_signed[0] or not len(amounts) else amounts[0]
            mean = self._shares * stream
            variance = self._thin_dispersions * self._sizes * stream
        mean[self.regular] = amounts
        variance[self.regular] = variances
        return Moments(mean, variance)

    def usual_in(self, step: int) -> Moments:
        """Do as `usual`, for a step."""
        regulars = self._regulars
        due = self._seasoned(
            step, np.where(regulars["doubt"] > 0, regulars["former"], regulars["usual"]), np.inf
        )
        variances = ratio(regulars["squares"], regulars["noise"], 0.0) * due["noise"]
        found = self._with_thin(due["amount"], variances + (due["leeway"] / (LIMIT - 1.0)) ** 2)
        if not (self.track.is_mean or self.is_signed[0]):
            # A thin cell follows whichever of its totals is highest for its share.
            is_thin = self.track.shares.table["slot"][self.cells] == 0
            reach = ratio(np.abs(found.mean), np.abs(self._shares), 0.0)[self._totals[:, is_thin]].max(axis=0)
            thin = self.cells[is_thin]
            found.mean[thin] = self._shares[thin] * reach
            found.variance[thin] = self._thin_dispersions[thin] * np.abs(found.mean[thin])
        return found

    def _in_step(self, step: int) -> Moments:
        """Return `_forecast`, which is kept for the next period, as that shares a step with this one."""
        if step not in self._kept:
            self._kept = {**dict(list(self._kept.items())[-1:]), step: self._forecast(step)}
        return self._kept[step]

    def _forecast(self, step: int) -> Moments:
        regulars = self._regulars
        horizon = max(step - self._first_step + 1, 1)
        horizons = np.log(self.track.levels.bands["horizon"].clip(1.0)) + SLACK * np.arange(N_BANDS)
        weights = np.array([np.interp(np.log(horizon), horizons, band) for band in np.eye(N_BANDS)])
        trend_steps = DAMPING * (1.0 - DAMPING**horizon) / (1.0 - DAMPING)
        levels = self._blends["level"] @ weights + trend_steps * (self._blends["slope"] @ weights)
        due = self._seasoned(step, levels, float(horizon))
        amounts = due["amount"]

        # The variance grows as a power of the horizon, between the bands and beyond them.
        logs = np.log(self._scales + MIN_SCALE**3)
        beyond = max(np.log(horizon) - horizons[-1], 0.0)
        power = np.minimum((logs[:, -1] - logs[:, 0]) / max(horizons[-1] - horizons[0], 1.0), 1.0)
        logs = logs @ weights + power * beyond + np.log(due["noise"] + MIN_SCALE**3)
        variances = np.exp(logs.clip(max=2.0 * np.log(MAX_VALUE)))
        # Unless counts are plainly steadier than Poisson's, as a timetable's are, quiet hours have at least that noise.
        typical = self._scales[:, 0] * np.sqrt(np.abs(regulars["usual"]) + 1.0)
        variances = np.maximum(variances, regulars["grain"] * np.minimum(LIMIT * typical, 1.0) * amounts)
        variances += due["surge_variance"]
        found = self._with_thin(amounts, variances)
        if not self.track.is_mean:
            self._rake(found)
        doubt_of_start = found.mean / (2.0 * max(self.track.shares.n_ticks, 1) ** 2)
        found.variance[:] += doubt_of_start**2
        if self.stand_in:
            earlier, is_affected = self.stand_in
            for own, other in zip(found, earlier._forecast(step), strict=True):
                np.copyto(own, other, where=is_affected)
            found.mean[:] = self._summed(found.mean[self.cells])
        return found

    def _summed(self, cells: np.ndarray) -> np.ndarray:
        """Return the amounts of all series, from those of the cells."""
        amounts = np.zeros(len(self._shares))
        for totals in self._totals:
            amounts += np.bincount(totals, cells, len(amounts))
        amounts[self.cells] = cells
        return amounts

    def _rake(self, found: Moments) -> None:
        """Scale the cells to their totals, and make the totals their sums."""
        cells = found.mean[self.cells]
        size = len(found.mean)
        is_target = self.track.shares.table["slot"][:size] > 0  # A thin label knows no more than its cells.
        if self.stand_in:
            is_target &= ~self.stand_in[1]
        for _ in range(_N_RAKINGS if len(self._totals) > 1 else 1):
            for totals in self._totals:
                sizes = np.abs(cells)
                shortfalls = (found.mean - np.bincount(totals, cells, size)) * is_target
                cells = (
                    cells
                    + sizes * ratio(shortfalls, np.bincount(totals, sizes, size), 0.0).clip(-1.0)[totals]
                )
        raked = self._summed(cells)
        found.variance[:] *= np.where(
            self.is_signed,
            1.0,
            ratio(np.abs(raked), np.abs(found.mean) + MIN_SCALE, 1.0).clip(max=1 / SLACK),
        )
        found.mean[:] = raked


@entry
def _locate(calendar: Calendar, lap: int, phase: int) -> None:
    calendar.locate(lap, phase)


@entry
def _season(
    track: Track, step: int, slots: np.ndarray, levels: np.ndarray, horizon: float, table: np.ndarray
) -> None:
    track.look(step)
    for at in range(len(slots)):
        own = track.regulars[slots[at]]
        index = track.index(slots[at])
        chance = lasting(own, horizon)
        rise = surge(own, levels[at])
        due = table[at]
        due.amount = seasonal(own, levels[at] + chance * rise, index)
        due.noise = noise(own, due.amount)
        due.leeway = leeway(own, levels[at], index, track.seasons.plain)
        due.surge_variance = chance * (1.0 - chance) * (rise * (1.0 if own.unit else index)) ** 2


@entry
def _read_dispersions(
    track: Track, positions: np.ndarray, amounts: np.ndarray, dispersions: np.ndarray
) -> None:
    for at in range(len(positions)):
        dispersions[at] = track.dispersion(positions[at], amounts[at]) if positions[at] >= 0 else 0.0


@entry
def _read_thin_dispersions(track: Track, dispersions: np.ndarray) -> None:
    for position in range(len(dispersions)):
        dispersions[position] = track.shares.dispersion(position)
