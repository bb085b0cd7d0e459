"""The paper's five solvers against a dense twin of its equations."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from tensorly_stream.continuous.solvers.paper.solver import NAMES
from tests.continuous.common import new_model, part, random_table, table
from tests.reference.slicenstitch import SliceNStitch, reconstruct, touched_rows
from tests.reference.window import dense_window

PERIOD = 100_000


def samples_of(model, rows):
    """Return the cells that the solver used for each of the rows that the last event touched."""
    solver, modes = model._stream.engine.solver, model._stream.engine.window.modes
    spans = (
        solver.corrections.ids[solver.bounds[step] : solver.bounds[step + 1]] for step in range(len(rows))
    )
    return {row: list(map(tuple, modes.to_indices(ids))) for row, ids in zip(rows, spans, strict=True)}


def follow(solver, shape, rank, *, eta=1000.0, non_negative=False, n_events=20, seed=0):
    """Run a solver beside its twin, one event at a time, and return the twin."""
    rng, n_periods = np.random.default_rng(seed), shape[-1]
    n_rows = min(4 * int(np.prod(shape)), 4000)
    # Distinct phases, so that no two events coincide.
    times = rng.choice(PERIOD, n_rows, replace=False) + PERIOD * rng.integers(n_periods + 1, size=n_rows)
    indices = (rng.random((n_rows, len(shape) - 1)) ** 1.5 * shape[:-1]).astype(int)
    # Few enough digits for sums to be exact.
    values = rng.integers(2**29, 2**31, n_rows) / 2**30 * rng.choice([1, 1, 1, -1], n_rows)
    events, is_history = table(indices, times, values), times < n_periods * PERIOD
    model = new_model(rank, PERIOD, n_periods, len(shape) - 1, shape=shape[:-1], n_iter_max=3)
    model.fit(part(events, is_history))
    window = model.window_.todense()
    # Some slices are above the threshold, and some are not.
    theta = int(
        np.median([np.count_nonzero(plane) for mode in (0, -1) for plane in window.swapaxes(0, mode)])
    )
    theta = max(min(theta, np.count_nonzero(window[0]) - 1), 1)
    model.set_params(solver=solver, n_samples=theta, clip=eta, non_negative=non_negative).refit()
    twin = SliceNStitch(solver, window, *model.decomposition_, theta, eta, non_negative)
    moments = np.sort((times[:, None] + PERIOD * np.arange(n_periods + 1)).ravel())
    for moment in moments[moments > model.time_][:n_events]:
        n_before = model.n_events_
        model.partial_fit(part(events, times == moment)).advance_to(moment)
        assert model.n_events_ == n_before + 1
        window = dense_window(indices, times, values, shape, PERIOD, moment)
        twin.step(window, samples_of(model, touched_rows(window - twin.window)))
        weights, factors = model.decomposition_
        norms = [np.linalg.norm(factor, axis=0) for factor in twin.factors]
        np.testing.assert_allclose(weights, np.prod(norms, axis=0), rtol=1e-7)
        for factor, expected, norm in zip(factors, twin.factors, norms, strict=True):
            np.testing.assert_allclose(factor, expected / norm, atol=1e-7)
    return twin


@pytest.mark.parametrize("solver", NAMES)
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((12, 6), 3),
        ((6, 5, 3), 1),
        ((8, 7, 4), 5),
        ((9, 8, 5), 8),
        ((12, 10, 5), 13),
        ((14, 12, 6), 24),
        ((14, 12, 8), 27),
        ((12, 12, 8), 50),
        ((5, 4, 4, 3), 4),
        ((8, 7, 6, 4), 37),
        ((4, 3, 3, 3, 3, 2), 6),
    ],
    ids=str,
)
def test_each_event_follows_the_equations(solver, shape, rank):
    twin = follow(solver, shape, rank)
    assert (twin.n_sampled > 0) == ("rnd" in solver)


@pytest.mark.parametrize("solver", NAMES)
def test_a_long_run_follows_the_equations(solver):
    twin = follow(solver, (7, 6, 3), 3, n_events=250)
    assert twin.n_exact > 50 or solver == "sns_mat"
    assert twin.n_sampled > 100 or "rnd" not in solver


@pytest.mark.parametrize("solver", ["sns_vec+", "sns_rnd+"])
@pytest.mark.parametrize("non_negative", [False, True])
def test_entries_are_clipped(solver, non_negative):
    assert follow(solver, (8, 7, 4), 5, eta=1.2, non_negative=non_negative).n_clipped > 10


@pytest.mark.parametrize("solver", ["sns_mat", "sns_vec"])
def test_a_singular_system_gives_the_fit_of_the_pseudo_inverse(solver):
    rng = np.random.default_rng(0)
    factors = [rng.uniform(0.5, 1.5, (size, 2))[:, [0, 1, 0]] for size in (4, 4, 1)]
    indices = np.argwhere(np.ones((4, 4)))
    events = table(indices, np.zeros(16), reconstruct(factors).ravel())
    model = new_model(3, 4, 1, shape=(4, 4), solver=solver, init=(np.ones(3), factors), n_iter_max=0).fit(
        events
    )
    twin = SliceNStitch(solver, model.window_.todense(), *model.decomposition_, 0, np.inf)
    model.update((1, 2), 1, 0.5)
    twin.step(model.window_.todense(), {})
    assert np.isfinite(model.decomposition_.to_tensor()).all()
    errors = [
        np.linalg.norm(twin.window - x) for x in (model.decomposition_.to_tensor(), reconstruct(twin.factors))
    ]
    assert errors[0] <= 1.05 * errors[1]


def test_samples_are_distinct_and_even_over_the_slice():
    model = new_model(2, 100, 3, shape=(4, 9), solver="sns_rnd+", n_samples=6)
    model.fit(random_table(60, (4, 9), 0, 300))
    assert 6 < np.count_nonzero(model.window_.coords[0] == 0) < 27
    counts, event = Counter(), (0, 0, 2)
    for _ in range(1000):
        model.update(event[:-1], model.time_, 0.001)
        *drawn, last = samples_of(model, [(2, 2), (0, 0), (1, 0)])[0, 0]
        assert last == event
        assert 5 <= len(set(drawn)) == len(drawn) <= 6
        counts.update(drawn)
    assert set(counts) == {(0, b, period) for b in range(9) for period in range(3)} - {event}
    assert chisquare(list(counts.values())).pvalue > 0.001
    assert counts.total() == pytest.approx(1000 * 6 * 26 / 27, rel=0.01)
