"""Decomposes a whole window at once, for `fit` and `refit`."""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED
from tensorly_stream.als.algebra import normalize
from tensorly_stream.als.sparse import SparseTensor
from tensorly_stream.als.static import Init, check_start, fit
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.settings import Method
from tensorly_stream.losses.cells import PackedCells
from tensorly_stream.losses.engine import decompose


class ALS(NamedTuple):
    """The checked options of a fit."""

    n_iter_max: int
    tol: float
    verbose: bool

    def run(self, engine: Engine, method: Method, init: Init, rng: np.random.Generator) -> None:
        """Decompose an engine's window, and let it go on from there by this method."""
        (indices, values), shape, kind = engine.entries(), engine.shape, engine.layout.kind
        options = engine.layout.rank, init, self.n_iter_max, self.tol, method.non_negative, rng, self.verbose
        if kind == SQUARED:
            factors, _ = fit(SparseTensor(list(indices.T), values, shape), shape, *options)
        else:
            cells = PackedCells(list(indices.T), values, shape, kind == MISSING)
            factors = decompose(kind, cells, shape, *options)
        engine.adopt(method, *normalize(factors))

    def polish(self, engine: Engine, method: Method) -> None:
        """Do as `run`, from the engine's own factors."""
        weights, factors = engine.decomposition()
        if method.non_negative:
            factors = [np.abs(factor) for factor in factors]
        rng = np.random.default_rng(engine.random.position % 2**64)
        self.run(engine, method, [*factors[:-1], factors[-1] * weights], rng)


def start_for(engine: Engine, init: Any) -> Init:
    """Check the parameter `init` against an engine's window."""
    layout = engine.layout
    return check_start(init, engine.shape, layout.rank, engine.method.non_negative or layout.kind == POISSON)
