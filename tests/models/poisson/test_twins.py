"""The compiled steps of the Poisson model, static and in a stream, against their NumPy twins."""

import numpy as np
import pytest

from tensorly_stream import ContinuousCP
from tensorly_stream.continuous.solvers.protocol import GATHER, IDLE
from tensorly_stream.models.algebra import pad
from tensorly_stream.models.poisson import PoissonFit
from tensorly_stream.models.poisson.merging import merging
from tensorly_stream.models.poisson.shares import cell_sums
from tests.models.common import SIZES, counts, packed, rows_of
from tests.reference.losses import poisson_factors, poisson_sums


@SIZES
def test_a_poisson_sweep(shape, rank):
    rng = np.random.default_rng(0)
    X, factors = rng.poisson(2.0, shape).astype(float), [rng.random((size, rank)) for size in shape]
    cells, strengths = packed(X, False), rng.uniform(1, 9, len(shape))
    sums = cells.total(cell_sums, pad(np.concatenate(factors)))[0]
    expected = poisson_sums(X, factors)
    np.testing.assert_allclose(sums[:, :rank], np.concatenate(expected))
    fit = PoissonFit(cells.used, sums, rank, strengths)
    fit.sweep(cells)
    expected = poisson_factors(poisson_sums(X, poisson_factors(expected, strengths)), strengths)
    np.testing.assert_allclose(fit.rows(), np.concatenate(expected))


def test_components_that_differ_in_one_mode_alone_are_merged_first():
    rng = np.random.default_rng(0)
    factors = [rng.dirichlet(np.ones(6), 4).T for _ in range(3)]
    for factor in factors[1:]:
        factor[:, 3] = factor[:, 1]
    mix = merging(pad(np.concatenate(factors) * [1, 50, 2, 80]), [slice(i, i + 6) for i in (0, 6, 12)], 4, 3)
    assert mix[:4].argmax(axis=1).tolist() == [0, 1, 2, 1]


def test_a_poisson_sweep_that_events_cut_into_sums_up_the_window_as_it_is_at_the_end():
    rows = rows_of(counts((80, 80, 12), total=200_000)[0] + 1).sample(frac=1, random_state=0)
    rows = rows.assign(time=np.arange(len(rows)) + np.random.default_rng(0).random(len(rows)))
    model = ContinuousCP(
        4, 5000, 3, modes=["a", "b"], value="value", shape=(80, 80), loss="poisson", n_iter_max=5
    )
    engine, coming = model.fit(rows[:15_000])._stream.engine, rows[15_000:].itertuples(index=False)
    solver, ids, row = engine.solver, [*map(engine.window.modes.of_mode, range(3))], next(coming)
    for time in np.arange(15_000, 16_000, 0.05):
        before = solver.stage, model.n_events_ + 1
        if row.time <= time:
            model.update((row.a, row.b), row.time, row.value)
            row = next(coming)
        else:
            model.advance_to(time)
        if before == (GATHER, model.n_events_) and solver.stage == IDLE:
            break
    else:
        pytest.fail("No sweep ended with the only event of a call.")
    expected = poisson_sums(model.window_.todense(), [solver.ahead[own] for own in ids])
    for own, sums in zip(ids, expected, strict=True):
        np.testing.assert_allclose((solver.odd if solver.n_sweeps & 1 else solver.even)[own], sums, atol=1e-6)
