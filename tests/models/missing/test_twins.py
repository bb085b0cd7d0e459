"""The compiled steps for missing cells, static and in a stream, against their NumPy twins."""

import numpy as np
import pytest
from scipy.optimize import nnls

from tensorly_stream import ContinuousCP
from tensorly_stream.models import engine
from tensorly_stream.models.cells import PackedCells
from tensorly_stream.models.missing.outset import Outset, begun
from tensorly_stream.models.options import Options
from tests.models.common import SIZES, packed, readings, rows_of
from tests.reference.losses import missing_row


def covariances_of(posterior, ids):
    """Return the rows' covariances in the live lanes, as matrices."""
    lines, columns = np.tril_indices(posterior.n_lanes)
    matrices = np.zeros((len(ids), posterior.n_lanes, posterior.n_lanes))
    matrices[:, lines, columns] = matrices[:, columns, lines] = posterior.covariances[ids, : len(lines)]
    lanes = np.flatnonzero(posterior.scouts.alive[0])
    return matrices[:, lanes[:, None], lanes]


def twin_rows(X, posterior, ids, mode, levels):
    """Solve each row of a mode by the twin, from the other modes' rows at these ids and the mode's prior."""
    lanes = np.flatnonzero(posterior.scouts.alive[0])
    others = [own for other, own in enumerate(ids) if other != mode]
    known = (
        [posterior.means[own][:, lanes] for own in others],
        [covariances_of(posterior, own) for own in others],
        [posterior.levels[own] for own in others],
    )
    prior = posterior.priors.centres[mode, lanes], posterior.priors.by_mode()[mode][lanes[:, None], lanes]
    slices = zip(np.moveaxis(X, mode, 0), levels, strict=True)
    solved = [missing_row(x, *known, level, *prior) for x, level in slices]
    return *map(np.array, zip(*solved, strict=True)), lanes


@SIZES
def test_a_turn_with_missing_cells(shape, rank):
    X = readings(shape, rank, 0.8)[0]
    cells = packed(X, True)
    fit = engine.start(cells, rank, "random", Options(1, kind="missing"), np.random.default_rng(0), False)
    fit.posterior.priors.shares_noise = False
    fit.sweep(cells)
    posterior = fit.posterior
    ids = [np.arange(span.start, span.stop) for span in fit.spans]
    for mode, own in enumerate(ids):
        means, covariances, errors, lanes = twin_rows(X, posterior, ids, mode, posterior.levels[own])
        fit.turn(cells, mode, False)
        np.testing.assert_allclose(posterior.means[own][:, lanes], means, rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(covariances_of(posterior, own), covariances, rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(posterior.errors[own], errors, rtol=1e-6)


@pytest.mark.parametrize("n_rows", [1, 8, 21])
def test_non_negative_rows_are_solved_beside_those_that_need_no_bound(n_rows):
    rng = np.random.default_rng(n_rows)
    factors = [rng.normal(0.8, 1, (n_rows, 3)), *rng.random((2, 30, 3)) ** 4]
    factors[0][0, 0] = -1.0
    X = rng.normal(np.einsum("ir,jr,kr->ijk", *factors), 0.01)
    cells = packed(X, True)
    start = Outset(0, 3, np.abs(np.concatenate(factors)), 3, shares_noise=True)
    fit = begun(cells, Options(non_negative=True, kind="missing"), start)
    posterior = fit.posterior
    ids = [np.arange(span.start, span.stop) for span in fit.spans]
    means, covariances, _, _ = twin_rows(X, posterior, ids, 0, posterior.levels[ids[0]])
    roots = np.linalg.cholesky(np.linalg.inv(covariances)).transpose(0, 2, 1)
    expected = [nnls(root, root @ mean)[0] for root, mean in zip(roots, means, strict=True)]
    fit.turn(cells, 0, False)
    assert means[0].min() < 0
    np.testing.assert_allclose(posterior.means[ids[0], :3], expected, atol=1e-6)


@pytest.mark.parametrize("offset", [0.0, 1e6])
@pytest.mark.parametrize(("shape", "rank"), [((7, 60, 5), 3), ((5, 4, 30, 3), 11)])
def test_sums_by_fibres_are_those_by_cells(shape, rank, offset):
    X = readings(shape, rank, 0.8)[0] + offset
    cells = np.nonzero(~np.isnan(X))
    weights = np.random.default_rng(0).uniform(0.1, 1, len(cells[0]))
    by_fibres, by_cells = (PackedCells(list(cells), X[cells], shape, True, weights) for _ in range(2))
    assert by_fibres.fibres is not None
    by_cells.fibres = None
    fits = []
    for cells in by_fibres, by_cells:
        fits.append(begun(cells, Options(kind="missing"), Outset(0, rank, None, rank, shares_noise=False)))
        for _ in range(3):
            fits[-1].sweep(cells)
    np.testing.assert_allclose(*(fit.posterior.errors for fit in fits), rtol=1e-4)
    np.testing.assert_allclose(*(fit.posterior.counts for fit in fits))
    np.testing.assert_allclose(fits[0].sums(by_fibres), fits[0].sums(by_cells), rtol=1e-7)


def test_the_weights_of_entries_make_a_weighted_average_that_counts_at_most_once():
    indices = [np.array([0, 0, 1, 1]), np.array([0, 0, 1, 1])]
    cells = PackedCells(indices, np.array([1.0, 4, 2, 6]), (2, 2), True, np.array([0.5, 1, 0.1, 0.3]))
    groups = cells.grouped(1)
    np.testing.assert_allclose([groups.values, groups.weights], [[3, 5], [1, 0.4]])


def test_a_period_that_is_read_is_solved_from_the_cells_that_it_has_after_many_shifts():
    rows = rows_of(readings((30, 25, 40), seen=0.8)[0])
    rows["c"] += np.random.default_rng(0).random(len(rows))
    model = ContinuousCP(
        3, 1, 12, modes=["a", "b"], time="c", value="value", shape=(30, 25), absent="missing"
    )
    X = model.partial_fit(rows.sort_values("c")).window_.todense()
    engine = model._stream.engine
    posterior = engine.solver.posterior
    ids = [*map(engine.window.modes.of_mode, range(3))]
    errors = n_seen = np.zeros(12)
    for _ in range(3):
        levels = (posterior.priors.noise_cells[2] + n_seen) / (posterior.priors.noise_errors[2] + errors)
        means, _, errors, lanes = twin_rows(X, posterior, ids, 2, levels)
        n_seen = (~np.isnan(X)).sum(axis=(0, 1))
    expected = np.einsum("ir,jr,kr->ijk", *(posterior.means[own][:, lanes] for own in ids[:2]), means)
    np.testing.assert_allclose(model.decomposition_.to_tensor(), expected, atol=1e-7)
