"""What the paper's solvers do with whole slices and whole factors: ALS, and the shake before it starts anew."""

import math

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, store
from tensorly_stream._compiled.state import Matrix, State, compiled
from tensorly_stream._numerics.grams import Grams
from tensorly_stream._numerics.products import Factors
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.row_solver import NEW, OLD, RHS, ZERO, RowSolver
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.continuous.solvers.paper.slices import Slices
from tensorly_stream.continuous.window.window import Window


class WholeUpdates(State):
    """Works on the parts of a `SliceNStitch`. Its methods return their work."""

    factors: Factors
    grams: Grams
    solver: RowSolver
    slices: Slices
    random: Random
    non_negative: int
    scales: Matrix

    def __init__(
        self,
        factors: Factors,
        grams: Grams,
        solver: RowSolver,
        slices: Slices,
        random: Random,
        non_negative: bool,
    ) -> None:
        self.factors = factors
        self.grams = grams
        self.solver = solver
        self.slices = slices
        self.random = random
        self.non_negative = non_negative
        self.scales = aligned_zeros((2, factors.width))

    @compiled
    def gather_slice(self, window: Window, mode: int, row: int) -> float:
        """Add the MTTKRP of a row's slice to the solver's right-hand side."""
        slices = self.slices
        start = slices.segments[row].start
        size = slices.segments[row].size
        self.factors.gather(
            window.cells.entries, slices.pool, start, start + size, mode, self.solver.rows, RHS
        )
        return 1.0 * size * self.grams.order * self.factors.width

    @compiled
    def sweep(self, window: Window) -> float:
        """Algorithm 2: make one ALS sweep, by solving every live row against its slice."""
        solver = self.solver
        grams = self.grams
        modes = window.modes
        rows = self.factors.rows
        work = 0.0
        for mode in range(grams.order):
            grams.product(mode, 0, solver.system)
            if not self.non_negative:
                solver.factorize()
            grams.clear(mode)
            for position in range(modes.n_live[mode] - 1, -1, -1):
                row = modes.live[mode, position]
                solver.begin(rows, row)
                work += self.gather_slice(window, mode, row) + 4.0 * solver.system.size
                if self.non_negative and self.slices.segments[row].size:
                    solver.descend(0.0, math.inf)
                elif self.slices.segments[row].size:
                    solver.substitute()
                else:
                    solver.begin(solver.rows, ZERO)
                solver.finish(rows, row)
                grams.exchange(mode, mode, solver.rows, NEW, NEW, ZERO)
                if not modes.usage[row].support:
                    modes.retire(mode, position)
        self.balance(window)
        return work

    @compiled
    def balance(self, window: Window) -> None:
        """Give each component the same norm in every mode."""
        grams = self.grams
        modes = window.modes
        rows = self.factors.rows
        scales = self.scales
        for k in range(grams.rank):
            energy = 1.0
            for mode in range(grams.order):
                energy *= grams.square(mode, k)
            scales[0, k] = energy ** (1 / grams.order)
        for mode in range(grams.order):
            for k in range(grams.rank):
                scales[1, k] = math.sqrt(scales[0, k] / grams.square(mode, k)) if scales[0, k] > 0 else 0.0
            for column in range(0, rows.shape[1], LANES):
                scale = load(scales, 1, column, LANES)
                for position in range(modes.n_live[mode]):
                    row = modes.live[mode, position]
                    store(rows, row, column, scale * load(rows, row, column, LANES))
                for k in range(grams.rank):
                    row = grams.start(mode) + k
                    store(
                        grams.stack, row, column, scales[1, k] * scale * load(grams.stack, row, column, LANES)
                    )

    @compiled
    def shake(self, window: Window, energy: float) -> float:
        """Add noise to every component: strong ones come back where they were, weak and dead ones start afresh."""
        solver = self.solver
        grams = self.grams
        modes = window.modes
        rows = self.factors.rows
        scale = max(energy, 0.0) ** (0.5 / grams.order)
        work = 0.0
        for mode in range(grams.order):
            for k in range(grams.rank):
                square = grams.square(mode, k)
                self.scales[0, k] = scale / math.sqrt(square) if square > ROUNDING * scale * scale else 0.0
            grams.clear(mode)
            noise = scale / math.sqrt(modes.n_live[mode])
            for position in range(modes.n_live[mode]):
                row = modes.live[mode, position]
                solver.begin(rows, row)
                for k in range(grams.rank):
                    solver.rows[NEW, k] = (
                        solver.rows[OLD, k] * self.scales[0, k] + noise * self.random.uniform()
                    )
                solver.finish(rows, row)
                grams.exchange(mode, mode, solver.rows, NEW, NEW, ZERO)
                work += 4.0 * solver.system.size
        return work
