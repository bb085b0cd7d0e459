"""The solver for ``absent="missing"``: the sweeps of `losses.posterior`, each on a copy of the window's cells."""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES, load, maximum, store
from tensorly_stream._compiled.state import Floats, IdMatrix, Ids, Matrix, compiled, expanded, resized
from tensorly_stream._numerics.products import Entries
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.continuous.solvers.cache import ANY, FLAG, NATURAL, Cache, require
from tensorly_stream.continuous.solvers.losses.passes import CLEAR, GATHER, IDLE, RUN, SEND, SOLVE, Passes
from tensorly_stream.continuous.window.cells import COUNT
from tensorly_stream.continuous.window.modes import SUPPORT
from tensorly_stream.continuous.window.window import ENTERED, Window
from tensorly_stream.losses.cells import Groups
from tensorly_stream.losses.missing import START_NOISE, n_lanes_for, placed
from tensorly_stream.losses.normal_equations import add_cells, group_sums, n_sums, new_scratch
from tensorly_stream.losses.posterior import LEVEL, Posterior, Tally
from tensorly_stream.losses.shares import row_total

# Multiply-adds for each row of the stream and each lane, and the most sweeps while the window's rows change once.
_BUDGET, _TOP_PACE = 7000.0, 150.0
# The sweeps in which the noise and the priors of a given decomposition are found.
_ADOPTING_SWEEPS = 6
# How far from 1 a mode's squares or its levels may wander.
_MOST_DRIFT = 1e12


class Observations(Passes):
    """See `Solver` for the methods that have no description.

    `GATHER` copies the cells, and chains those of each row. Each mode then has its turn, time first. Between sweeps,
    an arrival moves the rows of its labels by a Kalman step. A period's row is stale as soon as its cells shift, so
    one that is read is solved from the cells that it has then.
    """

    posterior: Posterior
    tally: Tally
    #: The copy. A cell's `links`, and a row's head, are the position of a cell plus one, or 0.
    ids: IdMatrix
    values: Floats
    links: IdMatrix
    heads: Ids
    n_copied: int
    energy: float
    #: Whether each id has a row of its own.
    is_known: Ids
    #: The row under way: its next cell, and its sums so far.
    link: int
    sums: Matrix
    run: Entries
    scratch: Matrix
    #: The cell of the current event.
    cell: int
    #: The number of events at `adopt`. Until the next, the time factor is served as it was given.
    adopted_at: int

    def __init__(self, window: Window, rank: int, effort: float, non_negative: bool, random: Random) -> None:
        order, n_lanes, self.rank, self.adopted_at = len(window.modes.sizes), n_lanes_for(rank), rank, -1
        super().__init__(effort, _BUDGET * (n_lanes + 1), _TOP_PACE)
        self.posterior, self.tally = Posterior(0, order, rank, n_lanes, non_negative, random), Tally(n_lanes)
        self.ids = self.links = np.zeros((0, order), np.uint32)
        self.values, self.heads, self.is_known = np.zeros(0), np.zeros(0, np.uint32), np.zeros(0, np.uint32)
        self.sums, self.run, self.scratch = (
            np.zeros((1, n_sums(n_lanes))),
            Entries(RUN, order - 1),
            new_scratch(n_lanes),
        )
        self.make_room(window)

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        modes, posterior, time_factor = window.modes, self.posterior, factors[-1] * weights
        for mode, factor in enumerate([*factors[:-1], time_factor]):
            ids = modes.of_mode(mode)
            used = np.flatnonzero(modes.usage[ids, SUPPORT] | (not window.cells.size))
            posterior.means[ids[used], : self.rank], self.is_known[ids[used]] = factor[used], 1
            modes.enlist(mode, ids[used])
        posterior.is_frozen, self.energy = 1, weights @ weights / max(math.prod(map(len, factors)), 1)
        _assume(self, window)
        for _ in range(_ADOPTING_SWEEPS if window.cells.size else 0):
            while _proceed(self, window) != IDLE:
                pass
        posterior.means[: window.n_periods, : self.rank], self.is_known[: window.n_periods] = time_factor, 1
        posterior.is_frozen, self.adopted_at = 0, window.n_events

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        posterior = self.posterior
        rows = np.where(self.is_known[ids, None], posterior.means[ids], posterior.centres[mode])
        return self._served(rows)

    def blank(self, mode: int) -> np.ndarray:
        return self._served(self.posterior.centres[[mode]])[0]

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        periods, cells = np.arange(window.n_periods)[periods], window.cells
        if window.n_events == self.adopted_at or not self.posterior.alive.any():
            return self.rows(-1, periods)
        used, positions = np.unique(periods, return_inverse=True)
        ids, is_wanted = cells.entries.ids[: cells.size], np.bincount(used, minlength=window.n_periods) > 0
        chosen = np.flatnonzero(is_wanted[ids[:, -1]])
        chosen = chosen[np.argsort(ids[chosen, -1].astype(np.uint16), kind="stable")]
        starts = np.append(np.searchsorted(ids[chosen, -1], used), len(chosen))
        groups = Groups(starts, ids[chosen, :-1], cells.entries.values[chosen] / cells.books[chosen, COUNT])
        sums = group_sums(self.posterior.n_lanes, groups, self.posterior.sent)
        rows = placed(self.posterior, ids.shape[1] - 1, sums)
        return self._served(rows)[positions]

    def forget(self, ids: np.ndarray) -> None:
        self.is_known[ids] = self.heads[ids] = 0

    def make_room(self, window: Window) -> None:
        posterior, size = self.posterior, max(len(window.cells.owners), self.n_copied)
        copy = [self.ids, self.values, self.links]
        if size != len(self.values):
            copy = [resized(array, size, self.n_copied) for array in copy]
        own = posterior.means, posterior.variances, posterior.noise, posterior.sent, self.heads, self.is_known
        *rows, self.heads, self.is_known = [*map(window.modes.grown, own)]
        posterior.means, posterior.variances, posterior.noise, posterior.sent = rows
        self.ids, self.values, self.links = copy

    def keep(self, cache: Cache) -> None:
        super().keep(cache)
        posterior = self.posterior
        cache.numbers("observations", self, n_copied=(0, 2**32), energy=NATURAL, adopted_at=ANY)
        n = self.n_copied
        if cache.saved is not None:
            require(
                len(cache.saved.get("cache.observations.values", ())) == n,
                "the copy of the cells is cut short",
            )
            self.make_room(cache.window)
        cache.numbers("observations", self, link=(0, n + 1))
        cache.ids("observations.ids", self.ids[:n], np.ones(n, bool))
        cache.array("observations.values", self.values[:n])
        cache.array("observations.links", self.links[:n], (0, np.arange(1, n + 1)[:, None]))
        cache.array("observations.sums", self.sums)
        if self.stage >= GATHER:
            cache.by_id("observations.heads", self.heads)
        cache.by_id("observations.is_known", self.is_known)
        require(not cache.is_reading or self.heads.max() <= n, "a row names a cell that is not there")
        cache.numbers("posterior", posterior, n_cells=NATURAL, is_searching=FLAG)
        for name in "means", "variances", "noise", "sent":
            cache.by_id(f"posterior.{name}", getattr(posterior, name))
        for name in (
            "alive",
            "ages",
            "covariances",
            "centres",
            "noise_priors",
            "sizes",
            "prior",
            "scout_scales",
        ):
            cache.array(f"posterior.{name}", getattr(posterior, name))
        cache.array("tally.moments", self.tally.moments)
        cache.array("tally.totals", self.tally.totals)

    def _served(self, rows: np.ndarray) -> np.ndarray:
        """Return the live lanes. One beyond `rank` takes the position of a dead one, so the others keep theirs."""
        alive, lanes = self.posterior.alive[0] > 0, np.arange(self.rank)
        beyond = self.rank + np.flatnonzero(alive[self.rank :])
        lanes[np.flatnonzero(~alive[: self.rank])[: len(beyond)]] = beyond
        return np.where(alive[lanes], rows[:, lanes], 0.0)

    @expanded
    def has_room(self, window: Window) -> bool:
        return (len(self.heads) == len(window.modes.usage)) & (len(self.values) >= len(window.cells.owners))

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        self.cell = cell

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        pass

    @expanded
    def react(self, window: Window, learns: bool) -> float:
        if learns:
            if window.first_change == ENTERED:
                self.step(window)
            self.count(window, 1.0)
        return 0.0

    @compiled
    def step(self, window: Window) -> None:
        """Move the rows of an arrival's labels. Its period counts as uncertain as one without cells."""
        posterior, ids, cell = self.posterior, window.change.ids, self.cell
        means, variances, slopes = posterior.means, posterior.variances, self.scratch
        time, width, n_rows = ids.shape[1] - 1, len(posterior.ages), window.cells.books[cell, COUNT]
        spread, residual = n_rows, window.cells.entries.values[cell] / n_rows
        for mode in range(time + 1):
            if not self.is_known[ids[ENTERED, mode]]:
                posterior.reset(mode, ids[ENTERED, mode])
                self.is_known[ids[ENTERED, mode]] = 1
            spread /= posterior.noise[ids[ENTERED, mode], LEVEL]
        for mode in range(time + 1):
            row = ids[ENTERED, mode]
            for lane in range(width):
                slope = posterior.alive[0, lane]
                for other in range(time + 1):
                    slope *= means[ids[ENTERED, other], lane] if other != mode else 1.0
                if mode == time:
                    residual -= slope * means[row, lane]
                    spread += slope * slope * posterior.covariances[time * width + lane, lane]
                else:
                    slopes[mode, lane] = slope * variances[row, lane]
                    spread += slope * slopes[mode, lane]
        for mode in range(time):
            row = ids[ENTERED, mode]
            for column in range(0, width, LANES):
                slope = load(slopes, mode, column, LANES)
                mean = load(means, row, column, LANES) + slope * (residual / spread)
                store(means, row, column, maximum(mean, 0.0) if posterior.non_negative else mean)
                variance = load(variances, row, column, LANES) - slope * (slope * (1.0 / spread))
                store(variances, row, column, maximum(variance, 0.0))
            posterior.publish(row, 0.0)

    @expanded
    def gather(self, window: Window, first: int, last: int) -> float:
        cells = window.cells
        for cell in range(np.uint64(first), np.uint64(last)):
            value = self.values[cell] = cells.entries.values[cell] / cells.books[cell, COUNT]
            self.energy += value * value
            for mode in range(self.ids.shape[1]):
                row = self.ids[cell, mode] = cells.entries.ids[cell, mode]
                self.links[cell, mode], self.heads[row] = self.heads[row], cell + 1
        self.n_copied = last
        return 20.0 * (last - first) * self.ids.shape[1]

    @compiled
    def visit(self, row: int) -> float:
        posterior, mode, run = self.posterior, self.mode, self.run
        width, n_others = len(posterior.ages), run.ids.shape[1]
        if self.stage == CLEAR:
            self.heads[row] = 0
        if not (self.heads[row] or self.link):
            return 10.0
        if self.stage == SEND:
            posterior.send(mode, row)
            return 20.0 * width
        link, n_cells = self.link or self.heads[row], 0
        while link and n_cells < RUN:
            for other in range(n_others):
                run.ids[n_cells, other] = self.ids[link - 1, other + (other >= mode)]
            run.values[n_cells], link, n_cells = (
                self.values[link - 1],
                self.links[link - 1, mode],
                n_cells + 1,
            )
        sums, n_lanes, self.link = self.sums, posterior.n_lanes, link
        add_cells(
            sums, 0, posterior.sent, run.ids, run.values, 0, n_cells, n_lanes, n_others, width, self.scratch
        )
        work = n_cells * width * (width / 2 + 4.0 * n_others)
        if link:
            self.cursor -= 1
            return work
        posterior.solve(mode, row, sums, 0, self.tally)
        posterior.publish(row, 0.0)
        for column in range(sums.shape[1]):
            sums[0, column] = 0.0
        return work + width * width * (width / 2 + 16.0)

    @expanded
    def drop(self, row: int) -> None:
        self.is_known[row] = self.heads[row] = 0

    @compiled
    def next_pass(self, window: Window) -> None:
        posterior, tally, time = self.posterior, self.tally, self.ids.shape[1] - 1
        if self.stage == IDLE:
            self.stage, self.mode, self.energy = CLEAR, 0, 0.0
        elif self.stage == CLEAR:
            self.stage, self.mode = (GATHER, time) if self.mode == time else (CLEAR, self.mode + 1)
        elif self.stage == SOLVE:
            if tally.moments[posterior.n_lanes, posterior.n_lanes]:
                posterior.learn(self.mode, tally)
                posterior.judge(self.mode, tally, not posterior.is_frozen, True)
            self.stage = SEND
        elif (self.stage == SEND and self.mode == time - 1) or (
            self.stage == GATHER and not self.prepare(window)
        ):
            self.stage, self.n_copied = IDLE, 0
            for mode in range(time):
                self.balance(window, mode)
        else:
            self.stage, self.mode = SOLVE, time if self.stage == GATHER else (self.mode + 1) % (time + 1)
            posterior.begin(self.mode, tally)

    @compiled
    def balance(self, window: Window, mode: int) -> None:
        """Hand a mode's scale to the time mode, once it is far from 1. Only products matter, so it drifts."""
        posterior, live, n_live = self.posterior, window.modes.live, window.modes.n_live
        scales, width, time = self.scratch[0], len(posterior.ages), len(n_live) - 1
        unit = posterior.noise_priors[mode, 1] / posterior.noise_priors[mode, 0]
        drift = max(unit, 1.0 / unit)
        for lane in range(width):
            square = posterior.centres[mode, lane] ** 2 + posterior.covariances[mode * width + lane, lane]
            square = square if posterior.alive[0, lane] and square > VANISHED else unit
            scales[lane], drift = 1.0 / math.sqrt(square), max(drift, square, 1.0 / square)
        if drift > _MOST_DRIFT:
            posterior.rescale(mode, live[mode, : n_live[mode]], scales, unit)
            for lane in range(width):
                scales[lane] = 1.0 / scales[lane]
            posterior.rescale(time, live[time, : n_live[time]], scales, 1.0 / unit)

    @compiled
    def prepare(self, window: Window) -> bool:
        """Tell whether the copy has anything to fit. If there is no model yet, start from a constant one."""
        posterior, modes, time = self.posterior, window.modes, self.ids.shape[1] - 1
        posterior.n_cells, self.energy = self.n_copied, self.energy / max(self.n_copied, 1)
        if not self.n_copied:  # The priors stay, so that an average label is still known.
            return False
        if not self.energy > VANISHED:
            for lane in range(len(posterior.ages)):
                posterior.alive[0, lane] = 0.0
            return False
        if not (row_total(posterior.alive, 0) or posterior.is_frozen):
            for mode in range(time + 1):
                for row in modes.live[mode, : modes.n_live[mode]]:
                    for lane in range(len(posterior.ages)):
                        posterior.means[row, lane] = (
                            0.0 if lane else math.sqrt(self.energy) if mode == time else 1.0
                        )
            self.assume(window)
        for period in range(window.n_periods):
            self.is_known[period] = self.heads[period] > 0
        return True

    @compiled
    def assume(self, window: Window) -> None:
        """Give the rows as they are wide priors, and take a share of `energy` for the noise."""
        posterior, modes, time = self.posterior, window.modes, self.ids.shape[1] - 1
        for mode in range(time + 1):
            noise = START_NOISE * self.energy if mode == time and self.energy > VANISHED else 1.0
            posterior.noise_priors[mode, 0], posterior.noise_priors[mode, 1] = 1.0, noise
            for row in modes.live[mode, : modes.n_live[mode]]:
                posterior.noise[row, LEVEL] = 1.0 / noise
            posterior.assume(mode, modes.live[mode, : modes.n_live[mode]])


@entry
def _assume(solver: Observations, window: Window) -> None:
    solver.assume(window)


@entry
def _proceed(solver: Observations, window: Window) -> int:
    solver.catch_up(window)
    return solver.stage
