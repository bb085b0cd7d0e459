"""The default solver around values that dwarf the rest of the window."""

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP, datasets, sparse_parafac
from tensorly_stream.continuous.solvers.protocol import IDLE
from tests.continuous.common import new_model, part, pickled, random_table, state
from tests.continuous.solvers.test_refresh import assert_books_balance, relative_fitness

FLIGHTS = datasets.load_flights()[:16_000].assign(value=1.0)


def flights_model(**params):
    return ContinuousCP(10, "1D", modes=["carrier", "dest"], value="value", random_state=0, **params)


@pytest.mark.parametrize(("size", "non_negative"), [(1e4, False), (-1e9, False), (1e9, True)])
def test_the_other_cells_stay_fitted_while_a_huge_value_passes_through(size, non_negative):
    events, model = FLIGHTS.copy(), flights_model(non_negative=non_negative)
    events.loc[4000, "value"] = size
    model.partial_fit(events[:4001])
    cell = tuple(
        labels.index(events[mode][4000]) for labels, mode in zip(model.labels_, model.modes, strict=True)
    )
    for start in range(4001, 16_000, 1500):
        window = model.partial_fit(events[start : start + 1500]).window_.todense()
        residual = window - model.decomposition_.to_tensor()
        window[cell] = residual[cell] = 0
        best = sparse_parafac(window, 9, non_negative=non_negative, random_state=0).to_tensor()
        assert np.linalg.norm(residual) < np.linalg.norm(window - best) + 0.04 * np.linalg.norm(window)


@pytest.mark.parametrize("size", [1e5, 1e30])
def test_the_fit_comes_back_after_a_huge_value_that_it_started_from(size):
    events = FLIGHTS.copy()
    events.loc[4000:4001, "value"] = size
    model = flights_model().fit(events[:8000])
    later = events[(events.index >= 8000) & (events["time"] < events["time"][4000] + pd.Timedelta("11D"))]
    assert relative_fitness(model.partial_fit(later)) > 0.95


def test_huge_values_in_the_middle_of_sweeps_keep_the_books_and_every_bit():
    model = new_model(6, 1000, n_iter_max=1).fit(random_table(12_000, (600, 600), 0, 3000))
    events, sizes = random_table(14_000, (600, 700), 3000, 6500, seed=1), [1e4, -1e5, 1e6, 1e4, 1e7]
    whole, n_done = pickled(model), 0
    while sizes:
        is_paused = model._stream.engine.solver.sweep.stage != IDLE
        if is_paused and events["time"][n_done] == model.time_:
            events["value"][n_done] = sizes.pop(0)
        a, b, time, value = part(events, n_done).values()
        model.update((a, b), time, value)
        if value != 1:
            assert_books_balance(model := pickled(model))
            assert model.fitness() > 0.95
        n_done += 1
    assert state(model.partial_fit(part(events, slice(n_done, None)))) == state(whole.partial_fit(events))


@pytest.mark.parametrize("seed", range(20))
def test_values_of_every_magnitude_leave_a_finite_model(seed):
    rng = np.random.default_rng(seed)
    events = random_table(200, (10, 10), 0, 40, seed)
    events["value"][1:] = 10.0 ** rng.uniform(-200, 99, 199) * rng.choice([-1, 1], 199)
    weights, factors = pickled(new_model(8).partial_fit(events)).decomposition_
    assert all(np.isfinite(numbers).all() for numbers in (weights, *factors))
