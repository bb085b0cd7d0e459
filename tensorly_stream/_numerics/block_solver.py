"""Coordinate descent on many factor rows at once.

Each row ``x`` (width) has its own right-hand side ``rhs`` (width), and all share the ``system`` (width x width)::

    minimise  x @ system @ x - 2 * rhs @ x + sum(PENALTY * diagonal(system) * x**2)    with  x >= lower

One row's descent is a chain of dependent steps. Transposed, a block of rows takes each step together in
vector lanes, at about a tenth of the cost per row.
"""

import numpy as np

from tensorly_stream._compiled.jit import entry, inlined
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, flush, load, maximum, splat, store, total
from tensorly_stream._compiled.state import Ids, Matrix, State, compiled
from tensorly_stream._numerics.products import load_transposed
from tensorly_stream._numerics.tolerances import NEGLIGIBLE, VANISHED

BLOCK = 32
_HALF_BLOCK = BLOCK // 2
# The rows of `BlockSolver.terms`. Each has a number for each component, side by side so that they load as vectors.
#: Solutions are stored divided by this, which keeps a column near unit norm.
SCALE = 0
#: What a stored row is multiplied by to be the start, in the units of the stored solution.
WARM = 1
#: 1 for a component of the model. 0 for a spare one, which is fitted to what those leave, and which they ignore.
SEEN = 2
#: The ridge, as a share of the system's diagonal.
PENALTY = 3
# What `prepare` derives: the factor of the right-hand side in a step, and a step's weight in the test for the end.
_GAIN = 4
_SIZE = 5


@inlined
def _descend(solver: "BlockSolver", n_passes: int, tol: float, lanes: int) -> None:
    block = solver.block
    coupling = solver.coupling
    terms = solver.terms
    kept = load(solver.kept, 0, 0, lanes)
    for _ in range(n_passes):
        moved = size = 0.0
        for k in solver.order:
            a = terms[_GAIN, k] * load(solver.targets, k, 0, lanes)
            b = splat(0.0, lanes)
            c = d = b
            for r in range(0, len(block), 4):
                a += coupling[k, np.uint64(r)] * load(block, r, 0, lanes)
                b += coupling[k, np.uint64(r + 1)] * load(block, r + 1, 0, lanes)
                c += coupling[k, np.uint64(r + 2)] * load(block, r + 2, 0, lanes)
                d += coupling[k, np.uint64(r + 3)] * load(block, r + 3, 0, lanes)
            new = flush(kept * maximum((a + b) + (c + d), solver.lower), solver.floor)
            if tol:
                step = kept * (new - load(block, k, 0, lanes))
                moved += terms[_SIZE, k] * total(step * step)
                size += terms[_SIZE, k] * total(new * new)
            store(block, k, 0, new)
        if tol and moved <= tol * size:
            break


class BlockSolver(State):
    """Moves the rows in `chosen` towards the solution of ``x @ system = rhs``, with no entry below `lower`.

    A step, for each component ``k`` of `order` in turn, is::

        x[k] = (rhs[k] - sum(system[k, r] * x[r] * SEEN[r] for r != k)) / (system[k, k] * (1 + PENALTY[k]))

    It starts from ``x = SCALE * WARM * old`` and writes ``x / SCALE``, with zeros for entries up to `floor` and for
    rows whose `kept` is 0. A component whose diagonal entry has vanished stays as it is.
    """

    terms: Matrix
    order: Ids
    lower: float
    floor: float
    chosen: Ids
    kept: Matrix

    n_rows: int
    coupling: Matrix
    counting: Ids
    block: Matrix
    targets: Matrix

    def __init__(self, width: int, non_negative: bool) -> None:
        self.terms = aligned_zeros((6, width))
        self.coupling = aligned_zeros((width, width))
        self.terms[[SCALE, WARM, SEEN]] = 1.0
        self.order = np.arange(width, dtype=np.uint32)
        self.counting = np.arange(width, dtype=np.uint32)
        self.lower = 0.0 if non_negative else -np.inf
        self.floor = NEGLIGIBLE
        self.chosen = np.zeros(BLOCK, np.uint32)
        self.kept = aligned_zeros((1, BLOCK))
        self.block = aligned_zeros((width, BLOCK))
        self.targets = aligned_zeros((width, BLOCK))

    @compiled
    def prepare(self, system: np.ndarray) -> None:
        """Turn a system and the `terms` into steps."""
        terms = self.terms
        coupling = self.coupling
        for k in range(len(coupling)):
            is_sound = system[k, k] > VANISHED
            scale = terms[SCALE, k]
            gain = 1.0 / (system[k, k] * (1.0 + terms[PENALTY, k]) * scale) if is_sound else 0.0
            terms[_GAIN, k] = gain
            terms[_SIZE, k] = system[k, k] * scale * scale
            for column in range(0, len(coupling), LANES):
                seen = load(terms, SCALE, column, LANES) * load(terms, SEEN, column, LANES)
                store(coupling, k, column, -gain * seen * load(system, k, column, LANES))
            coupling[k, k] = 0.0 if is_sound else 1.0

    @compiled
    def choose(self, first: int, stop: int) -> int:
        """Choose and keep the rows from `first` on, at most a block of them. Returns how many."""
        n_rows = min(BLOCK, stop - first)
        for i in range(n_rows):
            self.chosen[i] = first + i
            self.kept[0, i] = 1.0
        return n_rows

    @compiled
    def read(self, n_rows: int, rows: np.ndarray, old: int, targets: np.ndarray, rhs: int) -> None:
        """Take in the first `n_rows` chosen rows from column `old`, and their right-hand sides from column `rhs`."""
        self.n_rows = n_rows
        # The last tile is filled with copies of a row. The lanes after it hold leftovers, which must not grow.
        for i in range(n_rows, BLOCK):
            self.chosen[i] = self.chosen[0]
            self.kept[0, i] = self.kept[0, 0] if i < (n_rows + LANES - 1) & -LANES else 0.0
        for i in range(0, n_rows, LANES):
            for k in range(0, len(self.block), LANES):
                olds = load_transposed(rows, self.chosen, i, old + k)
                for j in range(LANES):
                    store(self.block, k + j, i, self.terms[WARM, np.uint64(k + j)] * olds[j])
                sums = load_transposed(targets, self.chosen, i, rhs + k)
                for j in range(LANES):
                    store(self.targets, k + j, i, sums[j])

    @compiled
    def descend(self, n_passes: int, tol: float) -> None:
        """Make passes over the components, until one moves the rows by less than `tol` in relative squared norm."""
        if self.n_rows > _HALF_BLOCK:
            _descend(self, n_passes, tol, BLOCK)
        else:
            _descend(self, n_passes, tol, _HALF_BLOCK)

    @compiled
    def write(self, n_rows: int, rows: np.ndarray, new: int) -> None:
        """Write the rows out, from column `new`."""
        for i in range(0, n_rows, LANES):
            for k in range(0, len(self.block), LANES):
                tile = load_transposed(self.block, self.counting, k, i)
                for j in range(LANES):
                    store(rows, self.chosen[np.uint64(i + j)], new + k, tile[j])


@entry
def descend_rows(
    solver: BlockSolver, rows: np.ndarray, targets: np.ndarray, system: np.ndarray, n_passes: int, tol: float
) -> None:
    """Move all `rows`, in place, towards the solution of ``rows @ system = targets``."""
    solver.prepare(system)
    for first in range(0, len(rows), BLOCK):
        n_rows = solver.choose(first, len(rows))
        solver.read(n_rows, rows, 0, targets, 0)
        solver.descend(n_passes, tol)
        solver.write(n_rows, rows, 0)
