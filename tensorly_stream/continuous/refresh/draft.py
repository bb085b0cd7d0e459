"""ALS sweeps over the live window that can pause after any entry or block of rows."""

import math

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total
from tensorly_stream._compiled.state import Floats, Matrix, State, capacity_for, compiled, expanded, resized
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import Entries, Factors
from tensorly_stream.continuous.refresh.block_solver import BLOCK, BlockSolver
from tensorly_stream.continuous.window.events import LEFT, Window

# The stages of a sweep: clear every mode's draft, then gather and solve each mode in turn.
CLEAR, GATHER, SOLVE = range(3)
# Entries this far below their column's norm are dropped.
_FLOOR = 1e-20
#: The ridge, per unit of unexplained energy: it keeps components from cancelling each other.
RIDGE = 0.02
# The lightest components get this many times the ridge of one of mean weight.
_MOST_RIDGE = 2.0


class Draft(State):
    """The next model, built beside the published one.

    Each factor row has three versions: published (at column `front`), draft (`back`) and a third that is not
    this class's. A mode's draft first collects its MTTKRP and is then solved in place. The cells before `cursor`
    are in that sum, and `amend` keeps it true as they change. `factors` reads the newest version of each mode,
    and `grams` belongs to those. A lane whose `serving` is 0 is fitted to the residual of the others, which do
    not see it.

    The time factor is fixed until the end of a sweep, so a pattern whose rows all shifted meanwhile would look
    dead. `undone` holds the opposite of each shift since the sweep began, and the other modes add it in.

    Columns are divided by their previous norm as they are solved, and `carried` hands that scale to the next mode.
    So the scale ends up in the time mode, with no extra pass over the rows.
    """

    factors: Factors
    grams: Grams
    undone: Entries
    n_undone: int
    solver: BlockSolver
    system: Matrix
    serving: Matrix
    carried: Floats
    scales: Matrix
    front: int
    back: int
    stage: int
    mode: int
    cursor: int
    energy: float
    ridge: float

    def __init__(self, order: int, rank: int, width: int, non_negative: bool) -> None:
        self.factors, self.grams = Factors(order, width, 3), Grams(order, width, width, order)
        self.solver, self.system = BlockSolver(width, non_negative), aligned_zeros((width, width))
        self.serving = aligned_zeros((1, width))
        self.serving[0, :rank] = 1.0
        self.carried, self.scales = np.ones(width), np.ones((1, width))
        self.undone, self.back = Entries(0, order), width

    def make_room(self) -> None:
        """Size `undone` for a few more shifts."""
        undone, capacity = self.undone, capacity_for(self.n_undone, len(self.undone.values))
        if capacity != len(undone.values):
            undone.ids = resized(undone.ids, capacity, self.n_undone)
            undone.values = resized(undone.values, capacity, self.n_undone)

    @expanded
    def has_room(self) -> bool:
        return self.n_undone + 2 <= len(self.undone.values)

    @expanded
    def cost_of_entry(self) -> float:
        return 0.4 + 0.06 * self.factors.width

    @expanded
    def cost_of_row(self) -> float:
        return 10.0 + 0.06 * self.system.size

    @expanded
    def cost(self, window: Window) -> float:
        """Return the work of one sweep, as `clear`, `gather` and `solve` count it."""
        n_rows = 0
        for mode in range(self.grams.order):
            n_rows += window.roster.n_live[mode] + BLOCK
        return n_rows * self.cost_of_row() + self.grams.order * window.cells.size * self.cost_of_entry()

    @expanded
    def amend(self, window: Window, cell: int, side: int) -> None:
        """Follow a change to a cell."""
        if self.stage == GATHER and cell < self.cursor:
            self.factors.scatter(window.change, side, side + 1, self.mode, self.back)
        is_shift = window.first_change == LEFT and window.last_change == 2
        if self.stage != CLEAR and self.mode < self.grams.order - 1 and is_shift:
            slot = np.uint64(self.n_undone)
            self.n_undone += 1
            self.undone.values[slot] = -window.change.values[side]
            for mode in range(self.grams.order):
                self.undone.ids[slot, mode] = window.change.ids[side, mode]

    @expanded
    def follow_last(self, window: Window, cell: int) -> None:
        """Follow the last cell, which is about to take the position of `cell`."""
        last = window.cells.size - 1
        if self.stage == GATHER and cell < self.cursor <= last:
            self.factors.scatter(window.cells.entries, last, last + 1, self.mode, self.back)

    @compiled
    def clear(self, window: Window, kept: np.ndarray, budget: float) -> float:
        """Zero draft rows, retire unused ones, and multiply published ones by ``kept[0]``. Returns the work."""
        roster, rows, mode = window.roster, self.factors.rows, self.mode
        position, work = self.cursor, 0.0
        while position < roster.n_live[mode] and work < budget:
            row, size = roster.live[mode, np.uint64(position)], splat(0.0, LANES)
            for column in range(0, self.factors.width, LANES):
                # Adding 0.0 turns -0.0 into it, so a retired row has the same bits as after loading.
                published = load(kept, 0, column, LANES) * load(rows, row, self.front + column, LANES) + 0.0
                store(rows, row, self.front + column, published)
                store(rows, row, self.back + column, splat(0.0, LANES))
                size += published * published
            if roster.support[row] or total(size):
                position += 1
            else:
                roster.retire(mode, position)
            work += 0.1 * self.cost_of_row()
        self.cursor = position
        if position >= roster.n_live[mode]:
            self.cursor, self.mode = 0, mode + 1
            if self.mode == self.grams.order:
                self.stage, self.mode = GATHER, 0
        return work

    @compiled
    def gather(self, window: Window, budget: float) -> float:
        """Add more cells to the current mode's MTTKRP. Returns the work."""
        cells, start = window.cells, self.cursor
        stop = max(start, min(cells.size, start + 1 + int(budget / self.cost_of_entry())))
        energy = self.factors.scatter(cells.entries, start, stop, self.mode, self.back)
        self.energy += energy if self.mode == 0 else 0.0
        self.cursor = stop
        if stop >= cells.size:
            self.stage, self.cursor = SOLVE, 0
            if self.mode < self.grams.order - 1:
                self.factors.scatter(self.undone, 0, self.n_undone, self.mode, self.back)
        return (stop - start) * self.cost_of_entry()

    @compiled
    def prepare(self, ridge: float, mode: int) -> None:
        """Turn `system` into the steps of the solver, rescaling the columns of `mode` unless -1."""
        solver, system, scales, serving = self.solver, self.system, self.scales, self.serving
        width, total_weight, n_serving = len(system), 0.0, 0.0
        for k in range(width):
            norm = math.sqrt(self.grams.square(mode, k)) if 0 <= mode < self.grams.order - 1 else 0.0
            carried = self.carried[k] if mode >= 0 else 1.0
            # The factor of this mode is `scales` times the rows that the solver writes.
            scales[0, k] = 1.0 if mode == self.grams.order - 1 else carried * (norm if norm > 0 else 1.0)
            solver.warm[k] = carried / scales[0, k]
            total_weight += serving[0, k] * scales[0, k] * math.sqrt(system[k, k])
            n_serving += serving[0, k]
        for k in range(width):
            solver.gains[k] = 0.0
            if system[k, k] > 1e-280:
                # Inversely to the weight, or two patterns that share labels would be mixed to even them out.
                share = min(total_weight / (n_serving * scales[0, k] * math.sqrt(system[k, k])), _MOST_RIDGE)
                solver.gains[k] = 1.0 / (system[k, k] * (1.0 + ridge * share) * scales[0, k])
        for column in range(0, width, LANES):
            weight = load(scales, 0, column, LANES) * load(serving, 0, column, LANES)
            for k in range(width):
                store(solver.coupling, k, column, -solver.gains[k] * weight * load(system, k, column, LANES))
        for k in range(width):
            solver.coupling[k, k] = 0.0

    @compiled
    def solve(self, window: Window, budget: float) -> float:
        """Solve more rows of the current mode, which is not the time mode. Returns the work."""
        solver, roster, mode, rows = self.solver, window.roster, self.mode, self.factors.rows
        work, solver.floor = 0.0, _FLOOR
        if self.cursor == 0:
            self.grams.product(mode, 0, self.system)
            self.prepare(self.ridge, mode)
            for k in range(len(self.carried)):
                self.carried[k] = self.scales[0, k]
            self.grams.clear(mode)
            work += BLOCK * self.cost_of_row()
        while self.cursor < roster.n_live[mode]:
            n_rows = min(BLOCK, roster.n_live[mode] - self.cursor)
            for i in range(n_rows):
                solver.chosen[i] = roster.live[mode, np.uint64(self.cursor + i)]
                solver.kept[0, i] = roster.support[solver.chosen[i]] > 0
            solver.solve(rows, n_rows, self.back, self.front, self.back, 1)
            solver.add_gram(self.grams, mode, rows, n_rows, self.back)
            self.cursor += n_rows
            work += 0.9 * n_rows * self.cost_of_row()
            if work >= budget and self.cursor < roster.n_live[mode]:
                return work
        self.grams.mirror(mode)
        self.factors.starts[mode] = self.back
        self.stage, self.mode, self.cursor = GATHER, mode + 1, 0
        return work

    @compiled
    def solve_periods(self, n_periods: int, rhs: int, old: int, new: int, n_passes: int, mode: int) -> None:
        """Solve all time rows from `system`; `mode` is as in `prepare`."""
        solver, rows, time = self.solver, self.factors.rows, self.grams.order - 1
        self.prepare(0.0, mode)
        solver.floor = _FLOOR * math.sqrt(self.energy)
        self.grams.clear(time)
        for first in range(0, n_periods, BLOCK):
            n_rows = min(BLOCK, n_periods - first)
            for i in range(n_rows):
                solver.chosen[i], solver.kept[0, i] = first + i, 1.0
            solver.solve(rows, n_rows, rhs, old, new, n_passes)
            solver.add_gram(self.grams, time, rows, n_rows, new)
        self.grams.mirror(time)

    @compiled
    def plant(self, cells: Entries, cell: int, lane: int, size: float) -> None:
        """Make a published lane of zeros one cell with the value `size`. It stays zero if `cell` is -1."""
        rows, grams = self.factors.rows, self.grams
        for mode in range(grams.order):
            loading = 0.0 if cell < 0 else size if mode == grams.order - 1 else 1.0
            row, start = cells.ids[cell, mode] if cell >= 0 else 0, grams.start(mode)
            rows[row, self.front + lane] = loading
            for other in range(self.factors.width):
                product = loading * rows[row, self.front + other]
                grams.stack[start + lane, other] = grams.stack[start + other, lane] = product

    @compiled
    def flip(self) -> None:
        """Publish the finished draft, and begin the next."""
        self.front, self.back = self.back, self.front
        for mode in range(self.grams.order):
            self.factors.starts[mode] = self.front
        for k in range(len(self.carried)):
            self.carried[k] = 1.0
        self.stage = self.mode = self.cursor = self.n_undone = 0
