"""A sweep of ALS over the live window, which can pause after any cell or block of rows.

With ``M`` a mode's MTTKRP (labels x width), ``H`` the element-wise product of the other modes' Gram matrices, ``D`` its
diagonal and ``u`` the share of the window that is unexplained, the label rows ``A`` become::

    S = (M + PULL * (1 - u) * A @ D) @ inv(H + PULL * (1 - u) * D + RIDGE * u * W @ D)
    A <- S + overshoot * (S - A)

where the diagonal ``W`` is the mean weight over each component's own. Time rows and non-negative ones take passes of
coordinate descent instead.
"""

import math

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total
from tensorly_stream._compiled.state import Floats, Matrix, State, compiled, expanded
from tensorly_stream._core.archive import require
from tensorly_stream._numerics.block_solver import BLOCK, PENALTY, SCALE, SEEN, WARM, BlockSolver
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.inverse_solver import InverseSolver
from tensorly_stream._numerics.products import Factors, IdEntries, copy_rows
from tensorly_stream._numerics.tolerances import NEGLIGIBLE, ROUNDING, TIE, VANISHED
from tensorly_stream.continuous.solvers.cache import ANY, NATURAL, Cache
from tensorly_stream.continuous.solvers.protocol import GATHER, IDLE, SOLVE
from tensorly_stream.continuous.solvers.refresh.constants import MOST_RIDGE, N_PASSES, PULL, RIDGE
from tensorly_stream.continuous.solvers.refresh.pairs import Pairs
from tensorly_stream.continuous.window.window import Window


def keep_solver(cache: Cache, name: str, solver: BlockSolver) -> None:
    """Keep a solver that has been prepared."""
    cache.numbers(name, solver, floor=NATURAL)
    cache.array(f"{name}.order", solver.order, (0, len(solver.order)))
    cache.array(f"{name}.terms", solver.terms)
    cache.array(f"{name}.coupling", solver.coupling)


class Sweep(State):
    """Builds the next model, the *draft*, beside the published one. Work is counted in row solves.

    A sweep clears every mode's draft, and then gathers and solves each mode in turn. With `pairs`, the last two
    modes share one pass over the cells.

    A factor row has three versions side by side: published (at column `front`), draft (at `back`), and a third
    that is not this class's. A mode's draft first collects its MTTKRP and is then solved in place. The cells before
    `cursor` are in that sum, and `amend` keeps it true as they change. `factors` reads the newest version of each
    mode, and the first Gram matrices belong to those; the others are the published ones.

    The lanes that `solver` has as not `SEEN` are scouts: they are fitted to the residual of the others.

    Columns are divided by their previous norms as they are solved, and `carried` hands that scale to the next mode.
    So the scale ends up in the time mode, with no extra pass over the rows.
    """

    factors: Factors
    pairs: Pairs
    grams: Grams
    solver: BlockSolver
    direct: InverseSolver
    system: Matrix
    carried: Floats
    front: int
    back: int
    stage: int
    mode: int
    cursor: int
    energy: float
    overshoot: float

    def __init__(self, order: int, rank: int, width: int, non_negative: bool) -> None:
        self.factors = Factors(order, width, 3)
        self.pairs = Pairs(self.factors)
        self.grams = Grams(order, width, width, 2 * order)
        self.solver = BlockSolver(width, non_negative)
        self.system = aligned_zeros((width, width))
        self.solver.terms[SEEN, rank:] = 0.0
        self.direct = InverseSolver(self.solver)
        self.carried = np.ones(width)
        self.back = width

    def keep(self, cache: Cache) -> None:
        order = self.grams.order
        width = self.factors.width
        cache.numbers(
            "sweep",
            self,
            front=ANY,
            stage=(IDLE, SOLVE + 1),
            mode=(0, order),
            cursor=(0, 2**32),
            energy=ANY,
            overshoot=ANY,
        )
        keep_solver(cache, "sweep", self.solver)
        for owner, name in (
            (self, "carried"),
            (self.grams, "stack"),
            (self.direct, "inverse"),
            (self.direct, "pulls"),
        ):
            cache.array(f"sweep.{name}", getattr(owner, name))
        require(self.front in (0, width), "the sweep under way is not a possible one")
        self.back = width - self.front
        self.pairs.keep(cache)
        starts = cache.array("sweep.starts", self.factors.starts)
        require(np.isin(starts, (0, width)).all(), "the sweep under way is not a possible one")

    @expanded
    def cost_of_cell(self) -> float:
        """Return the work of gathering a cell: a product of rows, where a solve is two with a matrix."""
        return self.grams.order / (2 * self.factors.width)

    @compiled
    def cost(self, window: Window) -> float:
        """Return the work of the whole current sweep. Preparing a mode's system is like solving a row for each lane."""
        n_pairs = self.pairs.n_labels * window.n_periods
        n_gathered = (self.grams.order - (n_pairs > 0)) * window.cells.size + n_pairs
        work = n_gathered * self.cost_of_cell() + self.grams.order * self.factors.width
        for mode in range(self.grams.order):
            work += window.modes.n_live[mode]
        return work

    @expanded
    def mode_after(self, mode: int) -> int:
        """Return the mode to solve next, or the first after -1. That of `pairs` comes just before time."""
        time = self.grams.order - 1
        if mode == self.pairs.mode:
            return time
        mode += 1 + (mode + 1 == self.pairs.mode)
        return mode if mode < time else self.pairs.mode

    @expanded
    def is_paired(self) -> bool:
        """Tell whether the current mode's MTTKRP comes from `pairs`."""
        return self.pairs.n_labels > 0 and (self.mode == self.pairs.mode or self.mode == self.grams.order - 1)

    @compiled
    def add(self, window: Window, entries: IdEntries, start: int, stop: int) -> float:
        """Add entries to the sums under way, and return the sum of their squared values."""
        if self.is_paired():
            return self.pairs.add(window, entries, start, stop)
        return self.factors.scatter(entries, start, stop, self.mode, self.back)

    @compiled
    def amend(self, window: Window, cell: int, side: int, before: float) -> None:
        """Follow a change to a cell, while a sweep is under way."""
        pairs = self.pairs
        is_gathering = self.stage == GATHER and not (self.is_paired() and self.mode != pairs.mode)
        if pairs.n_labels and pairs.n_labels != window.modes.n_live[pairs.mode]:
            # A new label has no place in the sums. The sweep goes on without them.
            if is_gathering and self.is_paired():
                self.cursor = 0
            pairs.n_labels = 0
            is_gathering = self.stage == GATHER
        if cell < self.cursor if is_gathering else self.is_paired():
            self.add(window, window.change, side, side + 1)
            self.energy += window.cells.entries.values[cell] ** 2 - before * before

    @expanded
    def follow_last(self, window: Window, cell: int) -> None:
        """Follow the last cell, which is about to take the position of `cell`."""
        last = window.cells.size - 1
        if self.stage == GATHER and cell < self.cursor <= last:
            self.energy += self.add(window, window.cells.entries, last, last + 1)

    @compiled
    def clear(self, window: Window, kept: np.ndarray, budget: float) -> float:
        """Zero draft rows, retire unused ones, and multiply published ones by ``kept[0]``. Returns the work."""
        modes = window.modes
        rows = self.factors.rows
        mode = self.mode
        front = self.front
        back = self.back
        position = self.cursor
        work = 0.0
        while position < modes.n_live[mode] and work < budget:
            row = modes.live[mode, np.uint64(position)]
            for column in range(0, self.factors.width, LANES):
                keep_rolled()
                # Adding 0.0 turns -0.0 into it, so a retired row has the same bits as after loading.
                published = load(kept, 0, column, LANES) * load(rows, row, front + column, LANES) + 0.0
                store(rows, row, front + column, published)
                store(rows, row, back + column, splat(0.0, LANES))
            if modes.usage[row].support or self.has_entries(row):
                position += 1
            else:
                modes.retire(mode, position)
            work += self.cost_of_cell()
        self.cursor = position
        if position >= modes.n_live[mode]:
            self.cursor = 0
            self.mode = (mode + 1) % self.grams.order
            if not self.mode:
                self.stage = GATHER
                self.pairs.begin(window)
                self.mode = self.mode_after(-1)
        return work

    @compiled
    def has_entries(self, row: int) -> bool:
        """Tell whether a published row is not zero."""
        size = splat(0.0, LANES)
        for column in range(self.front, self.front + self.factors.width, LANES):
            keep_rolled()
            published = load(self.factors.rows, row, column, LANES)
            size += published * published
        return total(size) != 0

    @compiled
    def gather(self, window: Window, budget: float) -> float:
        """Add more cells to the current mode's MTTKRP. Returns the work."""
        cells = window.cells
        n_added = 0
        if not self.is_paired() or self.mode == self.pairs.mode:
            start = self.cursor
            n_added = max(min(cells.size - start, 1 + int(min(budget / self.cost_of_cell(), cells.size))), 0)
            self.energy = self.add(window, cells.entries, start, start + n_added) + (
                self.energy if start else 0.0
            )
            self.cursor += n_added
            if self.cursor < cells.size:
                return n_added * self.cost_of_cell()
        if self.is_paired():
            self.pairs.contract(window, self.mode, self.back)
        self.stage = SOLVE
        self.cursor = 0
        return n_added * self.cost_of_cell()

    @expanded
    def is_direct(self) -> bool:
        """Tell whether the current mode is solved exactly, and not by descent."""
        return self.solver.lower < 0 and self.mode < self.grams.order - 1

    @compiled
    def prepare(self, unexplained: float) -> None:
        """Set up the normal equations of the current mode."""
        terms = self.solver.terms
        system = self.system
        mode = self.mode
        is_time = mode == self.grams.order - 1
        self.grams.product(mode, 0, system)
        total_weight = n_seen = 0.0
        for k in range(len(system)):
            square = self.grams.square(mode, k)
            scale = 1.0 if is_time else self.carried[k] * (math.sqrt(square) if square > VANISHED else 1.0)
            terms[SCALE, k] = scale
            terms[WARM, k] = self.carried[k] / scale
            self.carried[k] = scale
            weight = terms[PENALTY, k] = scale * math.sqrt(system[k, k])
            total_weight = total_weight + terms[SEEN, k] * weight
            n_seen = n_seen + terms[SEEN, k]
        # An equal ridge would pay a component to split in two. This one is linear in the weights, as a lasso is.
        mean = max(total_weight / n_seen, NEGLIGIBLE)
        for k in range(len(system)):
            terms[PENALTY, k] = RIDGE * unexplained * mean / max(terms[PENALTY, k], mean / MOST_RIDGE)
        self.solver.floor = ROUNDING**2 * (math.sqrt(max(self.energy, 0.0)) if is_time else 1.0)
        self.direct.damping = PULL * (1.0 - unexplained)
        if self.is_direct():
            self.direct.prepare(system)
        else:
            self.solver.prepare(system)
        self.grams.clear(mode)

    @compiled
    def solve(self, window: Window, unexplained: float, budget: float) -> float:
        """Solve more rows of the current mode. Returns the work."""
        solver = self.solver
        modes = window.modes
        mode = self.mode
        rows = self.factors.rows
        work = 0.0
        if self.cursor == 0:
            self.prepare(unexplained)
        while self.cursor < modes.n_live[mode]:
            if work > budget:
                return work
            n_rows = min(BLOCK, modes.n_live[mode] - self.cursor)
            for i in range(n_rows):
                solver.chosen[i] = modes.live[mode, np.uint64(self.cursor + i)]
                solver.kept[0, i] = modes.usage[solver.chosen[i]].support > 0
                # A new label's first step is all of its row.
                is_new = rows[solver.chosen[i], np.uint64(self.front + solver.order[0])] == 0
                self.direct.overshoots[i] = 0.0 if is_new else self.overshoot
                keep_rolled()
            if self.is_direct():
                self.direct.solve(n_rows, rows, self.front, self.back)
            else:
                solver.read(n_rows, rows, self.front, rows, self.back)
                solver.descend(N_PASSES, 0.0)
                solver.write(n_rows, rows, self.back)
            self.grams.add_rows(mode, rows, self.back, solver.chosen[:n_rows])
            self.cursor = self.cursor + n_rows
            work = work + BLOCK
        self.grams.mirror(mode)
        self.factors.starts[mode] = self.back
        self.stage = GATHER
        self.mode = self.mode_after(mode)
        self.cursor = 0
        return work

    @compiled
    def plant(self, cells: IdEntries, cell: int, lane: int, size: float) -> None:
        """Make a published lane of zeros one cell with the value `size`. It stays zero if `cell` is -1."""
        rows = self.factors.rows
        grams = self.grams
        for mode in range(grams.order):
            loading = 0.0 if cell < 0 else size if mode == grams.order - 1 else 1.0
            row = cells.ids[cell, mode] if cell >= 0 else 0
            start = grams.start(mode)
            rows[row, self.front + lane] = loading
            for other in range(self.factors.width):
                product = loading * rows[row, self.front + other]
                grams.stack[start + lane, other] = grams.stack[start + other, lane] = product

    @compiled
    def sort(self, energies: np.ndarray) -> None:
        """Have descent take the components by falling energy, so that an outlier's moves first, and scouts last."""
        order = self.solver.order
        terms = self.solver.terms
        noise = ROUNDING**2 * self.energy
        for place in range(1, len(order)):
            k = order[place]
            while place:
                other = order[place - 1]
                if (terms[SEEN, k], energies[k]) <= (terms[SEEN, other], TIE * energies[other] + noise):
                    break
                order[place] = other
                place = place - 1
            order[place] = k

    @compiled
    def end(self, is_finished: int) -> None:
        """Publish the draft if it is finished, and otherwise drop it."""
        stack = self.grams.stack
        n_rows = self.grams.start(self.grams.order)
        if is_finished:
            self.front, self.back = self.back, self.front
        copy_rows(
            stack, n_rows * is_finished, 0, stack, n_rows * (1 - is_finished), 0, (n_rows, stack.shape[1])
        )
        for mode in range(self.grams.order):
            self.factors.starts[mode] = self.front
        for k in range(len(self.carried)):
            self.carried[k] = 1.0
        self.stage = IDLE
        self.mode = self.cursor = self.pairs.n_labels = 0
