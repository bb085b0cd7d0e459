"""Planted counts and ratings, as tensors and as tables."""

import numpy as np
import pandas as pd
import pytest

from tensorly_stream.models.cells import PackedCells
from tests.reference.losses import components

POISSON, MISSING = {"loss": "poisson"}, {"absent": "missing"}
both = pytest.mark.parametrize("kind", [POISSON, MISSING], ids=["poisson", "missing"])
COLUMNS = {"modes": ["a", "b", "c"], "value": "value"}
SIZES = pytest.mark.parametrize(("shape", "rank"), [((9, 14), 2), ((7, 60, 5), 3), ((5, 4, 6, 3), 11)])


def packed(X, average):
    cells = np.nonzero(~np.isnan(X))
    return PackedCells(list(cells), X[cells], X.shape, average)


def counts(shape=(30, 25, 12), rank=4, total=6000, seed=0):
    """Return Poisson counts, and their factors."""
    rng = np.random.default_rng(seed)
    factors = [rng.dirichlet(np.full(size, 0.3), rank).T for size in shape]
    return rng.poisson(components(factors).sum(axis=-1) * total / rank).astype(float), factors


def readings(shape=(30, 25, 12), rank=3, seen=0.3, noise=0.1, seed=0, signed=True):
    """Return a noisy tensor with NaN for most cells, and the true one. One component is nearly constant."""
    rng = np.random.default_rng(seed)
    factors = [
        np.column_stack([rng.normal(1.5, 0.1, size), rng.normal(0, 0.8, (size, rank - 1))]) for size in shape
    ]
    truth = components(factors if signed else [*map(np.abs, factors)]).sum(axis=-1)
    return np.where(rng.random(shape) < seen, truth + rng.normal(0, noise, shape), np.nan), truth


def data(kind):
    """Return a tensor that suits a model."""
    return (counts if kind == POISSON else readings)()[0]


def rows_of(X):
    """Return a row for each cell that is neither NaN nor, in a tensor without NaN, zero."""
    cells = np.nonzero(~np.isnan(X) if np.isnan(X).any() else X)
    return pd.DataFrame(dict(zip("abc", cells, strict=False))).assign(value=X[cells])


def events_of(X):
    """Return a row for each count, in random order."""
    rows = rows_of(X)
    return rows.loc[rows.index.repeat(rows["value"])].assign(value=1.0).sample(frac=1, random_state=0)


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))
