"""The five solvers of SliceNStitch (Algorithms 2-5), as choices within one row update.

An event changes one or two cells by ``dX``. For each factor row ``a`` (of length rank) that it touches, let ``K`` be
the Khatri-Rao product of the other factors, ``H = K.T @ K`` and ``x`` the row's slice of the window. Then::

    sns_vec:  a <- x @ K @ pinv(H)                              and for a time row  a <- a + dX @ K @ pinv(H)
    sns_rnd:  a <- (a @ H_old + (errors + dX) @ K) @ pinv(H)    where ``errors`` are the model's at sampled cells

``H_old`` crosses the factors before the event with those after. The ``+`` solvers take the same right-hand sides, and
make one pass of clipped coordinate descent in place of the inverse.
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.lanes import LANES, load, padded, total
from tensorly_stream._compiled.state import Ids, Ints, State, compiled, expanded
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import Factors, IdEntries, add_product
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.row_solver import NEW, OLD, RHS, RowSolver
from tensorly_stream._numerics.scans import row_products
from tensorly_stream.continuous.solvers.cache import ANY, Cache
from tensorly_stream.continuous.solvers.paper.sampler import Sampler
from tensorly_stream.continuous.solvers.paper.slices import Slices
from tensorly_stream.continuous.solvers.paper.whole import WholeUpdates
from tensorly_stream.continuous.window.cells import two_sum
from tensorly_stream.continuous.window.schedule import earlier
from tensorly_stream.continuous.window.window import Window

NAMES = ("sns_mat", "sns_vec", "sns_rnd", "sns_vec+", "sns_rnd+")
# In a balanced model, no entry is much above the window's norm to the power 1 / order: its "scale".
_DEFAULT_CLIP = 4.0
# A solver has diverged once an entry is this many times the largest scale so far, or the model's energy
# (squared norm) is this many times the window's largest.
_WILD_ENTRY = 1e6
_WILD_ENERGY = 100.0
_EVENTS_PER_CHECK = 16
_RESTARTS_PER_WINDOW = 10
_SWEEPS_PER_RESTART = 10
_NEVER = 2**62


@inlined
def _touched(window: Window, step: int) -> tuple[int, int]:
    """Return the mode and id of the rows that an event touches, in the order of Algorithm 3."""
    ids = window.change.ids
    n_sides = window.last_change - window.first_change
    if step < n_sides:
        return ids.shape[1] - 1, signed(ids[window.first_change + step, -1])
    return step - n_sides, signed(ids[window.first_change, step - n_sides])


class SliceNStitch(State):
    """Updates the rows that each event touches, or for ``sns_mat`` makes an ALS sweep.

    The paper starts from an ALS fit of a full window. From an empty one, this solver warms up until a window's
    length has passed (`warm_until`): it restarts ALS every few periods (`next_lap`) and whenever the rows have doubled
    (`next_size`), and between restarts it uses the clipped update, which a singular system cannot upset.
    """

    factors: Factors
    grams: Grams
    solver: RowSolver
    slices: Slices
    sampler: Sampler
    corrections: IdEntries
    bounds: Ints
    whole: WholeUpdates
    counting: Ids

    sweeps_always: int
    samples: int
    clips: int
    non_negative: int
    clip: float

    energy: float
    energy_residue: float
    peak_energy: float
    warm_until: int
    next_lap: int
    next_size: int
    start_phase: int
    sweeps_due: int

    def __init__(
        self,
        window: Window,
        name: str,
        rank: int,
        n_samples: int,
        clip: float,
        non_negative: bool,
        random: Random,
    ) -> None:
        order = len(window.modes.sizes)
        width = padded(rank)
        self.rank = rank
        self.sweeps_always = name == "sns_mat"
        self.samples = "rnd" in name
        self.clips = "+" in name
        self.clip = clip
        self.non_negative = non_negative
        self.factors = Factors(order, width)
        self.grams = Grams(order, rank, width, 2 * order)
        self.solver = RowSolver(rank, width)
        self.slices = Slices(order)
        self.sampler = Sampler(n_samples * self.samples, random)
        self.corrections = IdEntries((order + 1) * (n_samples * self.samples + 2), order)
        self.bounds = np.zeros(order + 2, np.int64)
        self.whole = WholeUpdates(self.factors, self.grams, self.solver, self.slices, random, non_negative)
        self.counting = np.arange(len(self.corrections.values), dtype=np.uint32)
        self.warm_until = self.next_lap = -_NEVER
        self.make_room(window)

    def make_room(self, window: Window) -> None:
        self.factors.rows = window.modes.grown(self.factors.rows)
        self.slices.make_room(window)

    def keep(self, cache: Cache) -> None:
        numbers = "energy energy_residue peak_energy warm_until next_lap next_size start_phase"
        cache.numbers(
            "paper", self, sweeps_due=(0, _SWEEPS_PER_RESTART + 1), **dict.fromkeys(numbers.split(), ANY)
        )
        cache.array("paper.grams", self.grams.stack[: self.grams.order * self.factors.width])
        cache.by_id("paper.rows", self.factors.rows)
        places = cache.array("paper.places", self.slices.places[: cache.window.cells.size])
        if cache.is_reading:
            self.slices.arrange(cache.window, places.copy())

    def forget(self, ids: np.ndarray) -> None:
        self.factors.rows[ids] = 0.0

    def adopt(self, window: Window, weights: np.ndarray, factors: list[np.ndarray]) -> None:
        cells = window.cells
        modes = window.modes
        self.slices.arrange(window, np.zeros((cells.size, len(factors))))
        for mode, factor in enumerate(factors):
            ids = modes.of_mode(mode)
            used = np.flatnonzero(factor.any(axis=1))
            self.factors.rows[ids[used], : self.rank] = factor[used] * weights ** (1 / len(factors))
            self.grams.assign(mode, self.factors.rows[ids[used]])
            modes.enlist(mode, ids[used])
        self.energy = float(np.square(cells.entries.values[: cells.size]).sum())
        self.peak_energy = max(self.energy, float(weights @ weights))
        # No row update revives a component that is zero, so more data must bring another ALS.
        self.next_size = _NEVER if weights.all() else 2 * window.schedule.n_rows()

    def rows(self, mode: int, ids: np.ndarray) -> np.ndarray:
        return self.factors.rows[ids, : self.rank]

    def products(self, mode: int, ids: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return row_products(self.factors.rows, ids, np.pad(vector, (0, self.factors.width - self.rank)))

    def blank(self, mode: int) -> float:
        return 0.0

    def time_factor(self, window: Window, periods: Any) -> np.ndarray:
        return self.rows(-1, np.arange(window.n_periods)[periods])

    @expanded
    def has_room(self, window: Window) -> bool:
        return (len(self.factors.rows) == len(window.modes.usage)) & self.slices.has_room(window)

    @expanded
    def cell_changed(self, window: Window, cell: int, side: int, before: float, is_new: bool) -> None:
        after = window.cells.entries.values[cell]
        high, low = two_sum(self.energy, self.energy_residue, -(before * before))
        self.energy, self.energy_residue = two_sum(high, low, after * after)
        if is_new:
            self.slices.insert(window.cells, cell)

    @expanded
    def cell_leaves(self, window: Window, cell: int) -> None:
        self.slices.remove(window.cells, cell)

    @compiled
    def react(self, window: Window, learns: bool) -> float:
        n_rows = window.schedule.n_rows()
        self.peak_energy = max(self.peak_energy, self.energy)
        if n_rows == 0:
            self.energy = self.energy_residue = self.peak_energy = 0.0
            self.next_size = 0
            self.sweeps_due = 1
            return 0.0
        if not learns:
            return 0.0
        if self.next_size == 0:
            self.warm_until = window.lap + window.n_periods + 1
            self.start_phase = window.phase
        is_warming = earlier(window.lap, window.phase, self.warm_until, self.start_phase)
        is_period_over = not earlier(window.lap, window.phase, self.next_lap, self.start_phase)
        if n_rows >= self.next_size or (is_period_over and is_warming):
            self.next_size = 2 * n_rows if is_warming else _NEVER
            n_laps = max(window.n_periods // _RESTARTS_PER_WINDOW, 1)
            self.next_lap = window.lap + n_laps - (window.phase < self.start_phase)
            self.sweeps_due = _SWEEPS_PER_RESTART
            return self.whole.shake(window, self.energy)
        if not is_warming and self.warm_until != -_NEVER:
            self.warm_until = -_NEVER
            self.next_size = _NEVER
        if self.sweeps_always:
            self.sweeps_due = 1
            return 0.0
        return self.update_rows(window, self.clips != 0 or is_warming)

    @compiled
    def update_rows(self, window: Window, clips: bool) -> float:
        """Algorithm 3: update the time rows that the event touches, then its row of each other mode."""
        solver = self.solver
        grams = self.grams
        rows = self.factors.rows
        last = grams.order - 1
        n_sides = window.last_change - window.first_change
        scale = (max(self.energy, 0.0) if clips else self.peak_energy) ** (0.5 / grams.order)
        clip = self.clip if self.clip else _DEFAULT_CLIP * scale
        work = self.collect_corrections(window)
        for step in range(n_sides + last):
            mode, row = _touched(window, step)
            solver.begin(rows, row)
            start = self.bounds[step]
            stop = self.bounds[step + 1]
            # No other mode has changed yet when the time rows are updated, so they share one system.
            if step == 0 or (mode != last and start < stop):
                grams.product(mode, 0 if mode == last else mode + 1, solver.system)
            if start < stop:
                add_product(solver.rows, RHS, 1.0, solver.rows, OLD, solver.system, solver.rank)
                self.factors.gather(self.corrections, self.counting, start, stop, mode, solver.rows, RHS)
            else:
                work += self.whole.gather_slice(window, mode, row)
            if mode != last:
                grams.product(mode, 0, solver.system)
            work += 4.0 * solver.system.size
            if not clips and (step == 0 or mode != last):
                solver.factorize()
                work += 0.5 * solver.system.size * solver.rank
            if clips:
                solver.descend(0.0 if self.non_negative else -clip, clip)
            else:
                solver.substitute()
                if not self.size_of_solution() <= (_WILD_ENTRY * scale) ** 2:
                    return -1.0
            if self.samples and mode != last - 1:
                target = grams.order + mode
                grams.exchange(target, target if 0 < step < n_sides else mode, solver.rows, OLD, NEW, OLD)
            grams.exchange(mode, mode, solver.rows, NEW, NEW, OLD)
            solver.finish(rows, row)
        if clips or window.n_events % _EVENTS_PER_CHECK:
            return work
        return work if self.model_energy() <= _WILD_ENERGY * self.peak_energy else -1.0

    @compiled
    def collect_corrections(self, window: Window) -> float:
        """Choose each touched row's right-hand side, before any of them moves. Returns the work done.

        A row is solved against its whole slice (Eq. 12, 21) if its range of `corrections`, given by `bounds`, is
        empty. Otherwise it is solved against the model plus that range, which holds the change and the model's
        errors at any samples (Eq. 9, 16, 22, 23).
        """
        out = self.corrections
        change = window.change
        stop = 0
        last = self.grams.order - 1
        for step in range(window.last_change - window.first_change + last):
            mode, row = _touched(window, step)
            if self.slices.segments[row].size > len(self.sampler.keys) if self.samples else mode == last:
                if self.samples:
                    start = stop
                    stop = self.sampler.sample(window, mode, row, out, stop)
                    self.factors.subtract_model(out, start, stop)
                for side in range(window.first_change, window.last_change):
                    if change.ids[side, mode] == row:
                        for n in range(last + 1):
                            out.ids[stop, n] = change.ids[side, n]
                        out.values[stop] = change.values[side]
                        stop += 1
            self.bounds[step + 1] = stop
        return 4.0 * stop * last * self.factors.width

    @compiled
    def size_of_solution(self) -> float:
        size = 0.0
        for column in range(0, self.factors.width, LANES):
            part = load(self.solver.rows, NEW, column, LANES)
            size += total(part * part)
        return size

    @compiled
    def model_energy(self) -> float:
        self.grams.product(-1, 0, self.solver.system)
        energy = 0.0
        for column in range(0, self.factors.width, LANES):
            part = load(self.solver.system, 0, column, LANES)
            for k in range(1, self.solver.rank):
                part += load(self.solver.system, k, column, LANES)
            energy += total(part)
        return energy

    @expanded
    def make_moves(self, window: Window, lap: int, phase: int) -> int:
        return 0

    @expanded
    def is_behind(self, window: Window) -> bool:
        return self.sweeps_due > 0

    @expanded
    def catch_up(self, window: Window) -> float:
        self.sweeps_due -= 1
        return self.whole.sweep(window)
