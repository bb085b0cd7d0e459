"""The solver for ``absent="missing"``: the sweeps of `models.missing`, each on a copy of the window's cells."""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import compact_entry
from tensorly_stream._compiled.lanes import LANES, aligned_zeros
from tensorly_stream._compiled.state import Floats, Ids, Matrix, compiled, expanded
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.scans import row_products
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.continuous.solvers.cache import ANY, NATURAL, Cache
from tensorly_stream.continuous.solvers.missing.chains import PeriodChains
from tensorly_stream.continuous.solvers.missing.copies import CellCopy
from tensorly_stream.continuous.solvers.missing.kalman import Kalman
from tensorly_stream.continuous.solvers.missing.periods import solved_periods
from tensorly_stream.continuous.solvers.passes import Passes
from tensorly_stream.continuous.solvers.protocol import CLEAR, GATHER, IDLE, SEND, SOLVE
from tensorly_stream.continuous.window.window import ENTERED, Window
from tensorly_stream.models.groups import UNWEIGHTED
from tensorly_stream.models.missing.fit import NO_PAST
from tensorly_stream.models.missing.outset import START_NOISE
from tensorly_stream.models.missing.posterior import FREE, HELD, ROW_FIELDS, Posterior
from tensorly_stream.models.missing.priors import TOTALS, TurnTally
from tensorly_stream.models.missing.sums import LEAD_MEAN, add_cells, new_scratch, row_length

# Multiply-adds for each row of the stream and each lane, and the most sweeps while the window's rows change once.
_BUDGET = 7000.0
_TOP_PACE = 150.0
# The lanes beyond the rank, whose scouts look for what the components miss.
_N_SCOUTS = 2
# The sweeps in which the noise and the priors of a given decomposition are found.
_ADOPTING_SWEEPS = 6


class MissingSolver(Passes):
    """See `Solver` for the methods that have no description.

    `GATHER` makes the `copy` of the cells. Each mode then has its turn, time first. Between sweeps,
    an arrival moves the rows of its labels: see `kalman`. The time factor is solved when it is read: see `periods`.
    """

    posterior: Posterior
    tally: TurnTally
    kalman: Kalman
    chains: PeriodChains
    copy: CellCopy
    #: The sum of the copy's squared values, and once that is whole their mean.
    energy: float
    #: Whether each id has a row of its own.
    is_known: Ids
    #: The sums of the rows that wait in `tally.block`, and then those of the row under way, with its anchor.
    sums: Matrix
    anchor: float
    #: The cell of the current event.
    cell: int
    #: The number of events at `adopt`. Until the next, the time factor is served as it was given.
    adopted_at: int

    scratch: Matrix
    no_past: Matrix
    unweighted: Floats

    def __init__(self, window: Window, rank: int, effort: float, non_negative: bool, random: Random) -> None:
        order = len(window.modes.sizes)
        n_lanes = rank + _N_SCOUTS
        super().__init__(effort, _BUDGET * n_lanes, _TOP_PACE)
        self.rank = rank
        self.adopted_at = -1
        self.posterior = Posterior(0, order, rank, n_lanes, non_negative, random)
        self.tally = TurnTally(n_lanes)
        self.kalman = Kalman(order, n_lanes)
        self.chains = PeriodChains(window)
        self.copy = CellCopy(order)
        self.is_known = np.zeros(0, np.uint32)
        self.sums = aligned_zeros((LANES, row_length(n_lanes)))
        self.scratch = new_scratch()
        self.no_past = NO_PAST
        self.unweighted = UNWEIGHTED
        #: The periods' rows that have been read, and how far the stream and the sweeps had come by then.
        self._read: dict[int, np.ndarray] = {}
        self._read_at: tuple[float, ...] = ()
        self.make_room(window)

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        modes = window.modes
        posterior = self.posterior
        time_factor = factors[-1] * weights
        for mode, factor in enumerate([*factors[:-1], time_factor]):
            ids = modes.of_mode(mode)
            used = np.flatnonzero(modes.usage["support"][ids] | (not window.cells.size))
            posterior.means[ids[used], : self.rank] = factor[used]
            self.is_known[ids[used]] = 1
            modes.enlist(mode, ids[used])
        self.chains = PeriodChains(window)
        self.energy = weights @ weights / max(math.prod(map(len, factors)), 1)
        posterior.lead = int(weights.argmax())
        posterior.holds[:] = HELD
        _assume(self, window)
        for _ in range(_ADOPTING_SWEEPS if window.cells.size else 0):
            while _proceed(self, window) != IDLE:
                pass
        posterior.holds[:] = FREE
        posterior.means[: window.n_periods, : self.rank] = time_factor
        self.is_known[: window.n_periods] = 1
        self.adopted_at = window.n_events

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        posterior = self.posterior
        rows = np.where(self.is_known[ids, None], posterior.means[ids], posterior.priors.centres[mode])
        return self._served(rows)

    def products(self, mode: int, ids: np.ndarray, vector: np.ndarray) -> np.ndarray:
        posterior = self.posterior
        by_lane = self._served(np.eye(posterior.means.shape[1])) @ vector
        products = row_products(posterior.means, ids, by_lane)
        _fill_unknown(products, self.is_known, ids, posterior.priors.centres[mode] @ by_lane)
        return products

    def blank(self, mode: int) -> np.ndarray:
        return self._served(self.posterior.priors.centres[[mode]])[0]

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        periods = np.arange(window.n_periods)[periods]
        if window.n_events == self.adopted_at or not self.posterior.scouts.alive.any() or not len(periods):
            return self.rows(-1, periods)
        now = window.n_events, self.stage, self.spent
        if now != self._read_at:
            self._read = {}
            self._read_at = now
        used, positions = np.unique(periods, return_inverse=True)
        if unread := [period for period in used.tolist() if period not in self._read]:
            rows = solved_periods(window, self.chains, self.posterior, self.is_known, np.array(unread))
            self._read.update(zip(unread, self._served(rows), strict=True))
        return np.array([self._read[period] for period in used.tolist()])[positions]

    def forget(self, ids: np.ndarray) -> None:
        self.is_known[ids] = self.copy.heads[ids] = 0

    def make_room(self, window: Window) -> None:
        self.copy.make_room(window)
        if len(self.chains.links) != len(window.cells.books) + 1:
            self.chains = PeriodChains(window)
        rows = {name: window.modes.grown(getattr(self.posterior, name)) for name in ROW_FIELDS}
        self.is_known = window.modes.grown(self.is_known)
        for name, array in rows.items():
            setattr(self.posterior, name, array)

    def keep(self, cache: Cache) -> None:
        super().keep(cache)
        posterior = self.posterior
        cache.numbers("missing", self, energy=NATURAL, adopted_at=ANY, anchor=ANY)
        cache.array("missing.sums", self.sums)
        self._keep_block(cache)
        cache.by_id("missing.is_known", self.is_known)
        self.copy.keep(cache, self.stage >= GATHER)
        if cache.is_reading:
            self.chains = PeriodChains(cache.window)
        cache.numbers("posterior", posterior, n_cells=NATURAL, lead=(0, posterior.n_lanes))
        for name in ROW_FIELDS:
            cache.by_id(f"posterior.{name}", getattr(posterior, name))
        cache.numbers("tally", self.tally, **dict.fromkeys(TOTALS, ANY))
        cache.array("priors.precision", posterior.priors.precision)
        for owner, part in ("priors", posterior.priors), ("scouts", posterior.scouts), ("tally", self.tally):
            for name, array in part.arrays().items():
                cache.array(f"{owner}.{name}", array)

    def _keep_block(self, cache: Cache) -> None:
        block = self.tally.block
        modes = cache.window.modes
        ids = modes.of_mode(self.mode)
        cache.numbers("block", block, n_rows=(0, LANES))
        cache.array("block.anchors", block.anchors[0, : block.n_rows])
        waiting = block.rows[: block.n_rows]
        waiting[:] = ids[cache.array("block.rows", modes.to_indices_of(self.mode, waiting), (0, len(ids)))]

    def _served(self, rows: np.ndarray) -> np.ndarray:
        """Return the live lanes. One beyond `rank` takes the position of a dead one, so the others keep theirs."""
        alive = self.posterior.scouts.alive[0] > 0
        lanes = np.arange(self.rank)
        beyond = self.rank + np.flatnonzero(alive[self.rank :])
        lanes[np.flatnonzero(~alive[: self.rank])[: len(beyond)]] = beyond
        return np.where(alive[lanes], rows[:, lanes], 0.0)

    @expanded
    def has_room(self, window: Window) -> bool:
        has_chains = len(self.chains.links) > len(window.cells.books)
        return has_chains & self.copy.has_room(window) & (len(self.is_known) == len(window.modes.usage))

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        self.cell = cell
        if is_new:
            self.chains.add(window.change.ids[side, -1], cell)

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        self.chains.remove(window, cell)

    @expanded
    def react(self, window: Window, learns: bool) -> float:
        if learns:
            if window.first_change == ENTERED:
                self.step(window)
            self.count(window, 1.0)
        return 0.0

    @compiled
    def step(self, window: Window) -> None:
        """Move the rows of an arrival's labels. A new label starts as an average one."""
        ids = window.change.ids[ENTERED]
        for mode, row in enumerate(ids):
            if not self.is_known[row]:
                self.posterior.reset(mode, row)
                self.is_known[row] = 1
        n_rows = window.cells.books[self.cell].n_rows
        self.kalman.step(self.posterior, ids, window.cells.entries.values[self.cell] / n_rows, n_rows)

    @expanded
    def gather(self, window: Window, first: int, last: int) -> float:
        for cell in range(first, last):
            self.energy += self.copy.append(window, cell) ** 2
        return 20.0 * (last - first) * self.copy.ids.shape[1]

    @compiled
    def visit(self, row: int) -> float:
        posterior = self.posterior
        run = self.copy.run
        length = self.sums.shape[1]
        width = posterior.means.shape[1]
        if self.stage == CLEAR:
            self.copy.heads[row] = 0
        if not (self.copy.heads[row] or self.copy.link):
            return 10.0
        if self.stage == SEND:
            posterior.set_level(self.mode, row)
            posterior.send(row, 0.0)
            return 8.0 * length
        if not self.copy.link:
            self.copy.link = self.copy.heads[row]
            self.anchor = posterior.sent[row, LEAD_MEAN]
        n_cells = self.copy.take_run(self.mode)
        n_others = run.ids.shape[1]
        cells = run.ids, run.values, self.unweighted
        block = self.tally.block
        at = block.n_rows
        add_cells(
            self.sums, at, self.anchor, posterior.sent, cells, 0, n_cells, n_others, width, self.scratch
        )
        work = 2.0 * n_cells * length * n_others
        if self.copy.link:
            self.cursor -= 1
            return work
        block.add(row, self.anchor)
        if block.n_rows == LANES:
            self.solve_waiting()
        return work + width * width * (width + 16.0)

    @compiled
    def solve_waiting(self) -> None:
        """Solve for the rows in the block, and clear their sums."""
        block = self.tally.block
        n_rows = block.n_rows
        if n_rows:
            self.posterior.solve_block(self.mode, self.sums, self.no_past, 0, self.tally)
        for place in range(n_rows):
            self.posterior.publish(block.rows[place], 0.0)
            for column in range(self.sums.shape[1]):
                self.sums[place, column] = 0.0

    @expanded
    def drop(self, row: int) -> None:
        self.is_known[row] = self.copy.heads[row] = 0

    @compiled
    def next_pass(self, window: Window) -> None:
        time = self.copy.ids.shape[1] - 1
        if self.stage == IDLE:
            self.stage = CLEAR
            self.mode = 0
            self.energy = 0.0
        elif self.stage == CLEAR and self.mode < time:
            self.mode += 1
        elif self.stage == CLEAR:
            self.stage = GATHER
        elif self.stage == SOLVE:
            self.solve_waiting()
            if self.tally.n_rows:
                self.posterior.learn(self.mode, self.tally, self.posterior.holds[self.mode] == FREE)
            self.stage = SEND
        elif self.mode == time - 1 or (self.stage == GATHER and not self.prepare(window)):
            self.end_sweep(window)
        else:
            self.mode = time if self.stage == GATHER else (self.mode + 1) % (time + 1)
            self.stage = SOLVE
            self.posterior.begin(self.mode, self.tally)

    @compiled
    def end_sweep(self, window: Window) -> None:
        live = window.modes.live
        n_live = window.modes.n_live
        time = len(n_live) - 1
        self.stage = IDLE
        self.copy.size = 0
        for mode in range(time):
            self.posterior.balance(mode, live[mode, : n_live[mode]], live[time, : n_live[time]])

    @compiled
    def prepare(self, window: Window) -> bool:
        """Tell whether the copy has anything to fit. If there is no model yet, start from a constant one."""
        posterior = self.posterior
        alive = self.posterior.scouts.alive
        posterior.n_cells = self.copy.size
        if not self.copy.size:  # The priors stay, so that an average label is still known.
            return False
        self.energy /= self.copy.size
        n_alive = 0.0
        for lane in range(posterior.n_lanes):
            alive[0, lane] *= self.energy > VANISHED
            n_alive += alive[0, lane]
        if not self.energy > VANISHED:
            return False
        if not n_alive and posterior.holds[0] == FREE:
            self.start_constant(window)
        for period in range(window.n_periods):
            self.is_known[period] = self.copy.heads[period] > 0
        return True

    @compiled
    def start_constant(self, window: Window) -> None:
        posterior = self.posterior
        modes = window.modes
        time = self.copy.ids.shape[1] - 1
        for mode in range(time + 1):
            for row in modes.live[mode, : modes.n_live[mode]]:
                for lane in range(posterior.n_lanes):
                    posterior.means[row, lane] = 0.0
                posterior.means[row, 0] = math.sqrt(self.energy) if mode == time else 1.0
        posterior.lead = 0
        self.assume(window)

    @compiled
    def assume(self, window: Window) -> None:
        """Give the rows as they are wide priors, and take a share of `energy` for the noise."""
        posterior = self.posterior
        modes = window.modes
        time = self.copy.ids.shape[1] - 1
        for mode in range(time + 1):
            rows = modes.live[mode, : modes.n_live[mode]]
            noise = START_NOISE * self.energy if mode == time and self.energy > VANISHED else 1.0
            posterior.priors.noise_cells[mode] = 1.0
            posterior.priors.noise_errors[mode] = noise
            for row in rows:
                posterior.levels[row] = 1.0 / noise
            posterior.assume(mode, rows)


@compact_entry
def _fill_unknown(products: np.ndarray, is_known: np.ndarray, ids: np.ndarray, value: float) -> None:
    for at, row in enumerate(ids):
        if not is_known[row]:
            products[at] = value


@compact_entry
def _assume(solver: MissingSolver, window: Window) -> None:
    solver.assume(window)


@compact_entry
def _proceed(solver: MissingSolver, window: Window) -> int:
    solver.catch_up(window)
    return solver.stage
