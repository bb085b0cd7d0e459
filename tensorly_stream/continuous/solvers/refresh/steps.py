"""The gradient steps by which label rows follow arrivals between sweeps."""

import math
from typing import Any

import numpy as np

from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, maximum, minimum, splat, store, total
from tensorly_stream._compiled.state import Ints, Matrix, State, compiled
from tensorly_stream._numerics.block_solver import SEEN
from tensorly_stream._numerics.products import Factors, by_blocks, others, row_product
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.continuous.solvers.cache import NATURAL, Cache
from tensorly_stream.continuous.solvers.refresh.constants import TRUST_RADIUS
from tensorly_stream.continuous.solvers.refresh.sweep import Sweep
from tensorly_stream.continuous.window.window import ENTERED, Window


@by_blocks
def _step(args: tuple[Any, ...], column: int, lanes: int) -> float:
    """Move one row, unless it is a period's, and return its leverage on the cell."""
    steps, ids, mode, value = args
    factors = steps.factors
    row = ids[ENTERED, np.uint64(mode)]
    gradient = row_product(others(factors, mode, column), ids, ENTERED, lanes)
    direction = gradient * load(steps.sizes, mode, column, lanes)
    if mode < ids.shape[1] - 1:
        front = factors.starts[0] + column
        third = 2 * factors.width + column
        published = load(factors.rows, row, front, lanes)
        radius = load(steps.radii, mode, column, lanes)
        new = load(factors.rows, row, third if steps.stamps[row] == steps.generation else front, lanes)
        new = maximum(maximum(new + value * direction, steps.lower), published - radius)
        store(factors.rows, row, third, minimum(new, published + radius))
    return total(direction * gradient)


class Steps(State):
    """Moves the third version of label rows, which is served while its stamp equals `generation`.

    A value ``v`` adds ``v * g`` to a row's MTTKRP, where ``g`` is the product of the cell's other rows, so the best
    row changes by ``v * g @ inv(system)``. The step is ``v * g * sizes``, where ``diag(1 / sizes)`` is Gershgorin's
    upper bound on the system, so it cannot overshoot. Each mode takes what the ones before have left of ``v``.
    The bound holds for the published rows only, so a row stays within `radii` of that: a trust region.
    """

    factors: Factors
    sizes: Matrix
    radii: Matrix
    stamps: Ints
    #: The number of the published model. It starts at 1, so that a stamp of 0 is never current.
    generation: int
    lower: float
    scales: Matrix

    def __init__(self, factors: Factors, lower: float) -> None:
        self.factors = factors
        self.lower = lower
        self.stamps = np.zeros(0, np.int64)
        self.generation = 1
        self.sizes, self.radii = (aligned_zeros((len(factors.starts), factors.width)) for _ in range(2))
        self.scales = aligned_zeros((1, factors.width))

    def keep(self, cache: Cache) -> None:
        cache.numbers("steps", self, generation=NATURAL)
        cache.array("steps.sizes", self.sizes)
        cache.array("steps.radii", self.radii)
        cache.by_id("steps.stamps", self.stamps)

    @compiled
    def prepare(self, sweep: Sweep) -> None:
        """Turn to the model that a sweep has published, and forget the steps since the last."""
        system = sweep.system
        scales = self.scales
        width = self.factors.width
        self.generation += 1
        for mode in range(sweep.grams.order):
            sweep.grams.product(mode, 0, system)
            for k in range(width):
                is_sound = system[k, k] > VANISHED
                scales[0, k] = sweep.solver.terms[SEEN, k] / math.sqrt(system[k, k]) if is_sound else 0.0
                self.radii[mode, k] = TRUST_RADIUS * math.sqrt(sweep.grams.square(mode, k))
            for column in range(0, width, LANES):
                sums = splat(0.0, LANES)
                for k in range(width):
                    term = scales[0, k] * load(system, k, column, LANES)
                    sums += maximum(term, -1.0 * term)
                store(self.sizes, mode, column, sums)
            for k in range(width):
                self.sizes[mode, k] = scales[0, k] / self.sizes[mode, k] if scales[0, k] else 0.0

    @compiled
    def take(self, window: Window) -> None:
        """Move the rows of the current arrival, time first."""
        ids = window.change.ids
        value = window.change.values[ENTERED]
        last = len(self.sizes) - 1
        for step in range(last + 1):
            mode = step - 1 if step else last
            value *= max(1.0 - _step(self.factors.width, (self, ids, mode, value)), 0.0)
            self.stamps[ids[ENTERED, np.uint64(mode)]] = self.generation
