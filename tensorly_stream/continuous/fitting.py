"""Decomposes a whole window at once, for `fit` and `refit`."""

from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._core.kinds import MISSING, SQUARED
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.settings import Method
from tensorly_stream.models import engine as further
from tensorly_stream.models.algebra import normalize
from tensorly_stream.models.cells import PackedCells
from tensorly_stream.models.options import Init, Options, check_init
from tensorly_stream.models.squared.sparse import SparseTensor
from tensorly_stream.models.squared.static import decompose


class Fitting(NamedTuple):
    """The checked options of a fit."""

    n_iter_max: int
    tol: float | None
    verbose: bool

    def run(self, engine: Engine, method: Method, init: Init, rng: np.random.Generator) -> None:
        """Decompose an engine's window, and let it go on from there by this method."""
        indices, values = engine.entries()
        shape = engine.shape
        rank = engine.layout.rank
        kind = engine.layout.kind
        options = Options(self.n_iter_max, self.tol, method.non_negative, verbose=self.verbose, kind=kind)
        if kind == SQUARED:
            factors, _ = decompose(
                SparseTensor(list(indices.T), values, shape), shape, rank, init, options, rng
            )
        else:
            cells = PackedCells(list(indices.T), values, shape, kind == MISSING)
            factors, _ = further.decompose(cells, shape, rank, init, options, rng)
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
    options = Options(non_negative=engine.method.non_negative, kind=engine.layout.kind)
    return check_init(init, engine.shape, engine.layout.rank, options)
