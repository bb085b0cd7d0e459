"""The default solver: its bookkeeping against NumPy, and what it promises on awkward streams."""

import numpy as np
import pytest
from hypothesis import given

from tensorly_stream import ContinuousCP, metrics, sparse_parafac
from tensorly_stream.continuous.solvers.protocol import GATHER, IDLE
from tensorly_stream.continuous.solvers.refresh.constants import MOST_RIDGE, N_PASSES, PULL, RIDGE
from tensorly_stream.datasets import make_stream
from tests.continuous.common import (
    SOLVERS,
    allow_dropping,
    new_model,
    part,
    random_table,
    reloaded,
    rows_from,
    state,
    table,
)
from tests.reference.planted import matches
from tests.reference.refresh import als_sweep, mttkrp, normal_matrix

both_signs = pytest.mark.parametrize("non_negative", [False, True])


def version(model, starts):
    """Return all lanes of each mode's factor, in the version that begins at a column."""
    engine = model._stream.engine
    rows, width, modes = engine.solver.factors.rows, engine.solver.factors.width, engine.window.modes
    starts = np.broadcast_to(starts, len(engine.shape))
    return [rows[modes.of_mode(mode), start : start + width] for mode, start in enumerate(starts)]


def assert_close(actual, expected, size=0.0):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 * (np.abs(expected).max(initial=0) + size))


def assert_books_balance(model):
    engine = model._stream.engine
    solver, modes, time = engine.solver, engine.window.modes, len(engine.shape) - 1
    serving = np.ix_(solver.scouts.lanes, solver.scouts.lanes)
    published = version(model, solver.sweep.front)
    sums = version(model, 2 * solver.factors.width)[time] - mttkrp(*engine.entries(), published, time)
    assert np.abs(sums[:, solver.scouts.lanes]).max() <= 1e-9 * (1 + np.abs(engine.entries()[1]).sum())
    assert_close(solver.periods.system[serving], normal_matrix(published, time)[serving])
    for mode in range(time):
        ids = modes.of_mode(mode)
        is_live = modes.usage["place"][ids] > 0
        np.testing.assert_array_equal(
            modes.live_of(mode)[modes.usage["place"][ids[is_live]] - 1], ids[is_live]
        )
        assert sorted(modes.live_of(mode)) == list(ids[is_live])
        assert not engine.rows(mode)[~is_live].any()
        assert modes.usage["support"][ids].sum() == engine.n_rows


@allow_dropping
@both_signs
@given(rows=rows_from(0, 2, 5, 40))
def test_small_streams_keep_their_books_and_a_fitness_of_at_least_zero(non_negative, rows):
    model = new_model(non_negative=non_negative, max_gap=np.inf)
    for row in rows:
        model.update(*row)
        assert_books_balance(model)
        assert not model.fitness() < -1e-6


def test_a_paused_sweep_follows_the_changing_window():
    model = new_model(5, 10_000, n_iter_max=1, effort=2).fit(random_table(30_000, (9000, 9000), 0, 30_000))
    events, modes = random_table(3000, (10_000, 10_000), 30_000, 33_000, seed=1), set()
    for a, b, time, value in zip(*events.values(), strict=True):
        model.update((a, b), time, value)
        sweep, window = model._stream.engine.solver.sweep, model._stream.engine.window
        if sweep.stage == GATHER and sweep.cursor > 15_000:
            modes.add(sweep.mode)
            entries = window.cells.entries
            done = window.modes.to_indices(entries.ids[: sweep.cursor]), entries.values[: sweep.cursor]
            expected = mttkrp(*done, version(model, sweep.factors.starts), sweep.mode)
            assert_close(version(model, sweep.back)[sweep.mode], expected)
            assert_books_balance(model)
    assert modes == {0, 1, 2}


@pytest.mark.parametrize("shape", [(900, 300), (200, 4000), (60, 40, 3000)], ids=str)
def test_sums_by_label_and_period_follow_the_changing_window(shape, tmp_path):
    history = random_table(30_000, shape, 0, 30_000)
    model = new_model(5, 10_000, n_modes=len(shape), n_iter_max=1, effort=2).fit(history)
    twin = reloaded(model, tmp_path)
    events, n_paused = random_table(3000, [size + 20 for size in shape], 30_000, 33_000, seed=1), 0
    for *labels, time, value in zip(*events.values(), strict=True):
        model.update(tuple(labels), time, value)
        sweep = model._stream.engine.solver.sweep
        if sweep.pairs.n_labels and sweep.mode == sweep.pairs.mode and sweep.cursor:
            n_paused += 1
            assert_books_balance(model)
            model = reloaded(model, tmp_path) if n_paused % 20 == 1 else model
    assert n_paused > 20
    assert_books_balance(model)
    assert state(model) == state(twin.partial_fit(events))


@both_signs
@pytest.mark.parametrize("shape", [(3000, 3000), (3000, 200), (200, 3000)], ids=str)
def test_a_paused_sweep_is_a_sweep_of_als(non_negative, shape):
    history = random_table(30_000, shape, 0, 300)
    model = new_model(62, 100, non_negative=non_negative, n_iter_max=2, effort=0.3).fit(history)
    solver = model._stream.engine.solver

    def wait_for(condition):
        """Rows of value zero pay for the sweep, and leave the window as it is."""
        n_rows = 0
        while not condition():
            model.update((history["a"][-1], history["b"][-1]), model.time_, 0.0)
            n_rows += 1
        return n_rows

    wait_for(lambda: solver.sweep.stage != IDLE)
    wait_for(lambda: solver.sweep.stage == GATHER)
    modes = [1 - solver.sweep.pairs.mode, solver.sweep.pairs.mode, 2]
    lanes, generation = solver.scouts.lanes.copy(), solver.steps.generation
    order = [list(lanes).index(lane) for lane in solver.sweep.solver.order[: len(lanes)]]
    penalties = RIDGE * solver.unexplained, MOST_RIDGE, PULL * (1 - solver.unexplained)
    start = [factor[:, lanes] for factor in version(model, solver.sweep.front)]
    expected = als_sweep(
        *model._stream.engine.entries(),
        start,
        modes,
        order,
        *penalties,
        solver.sweep.overshoot,
        N_PASSES,
        non_negative,
    )
    assert wait_for(lambda: solver.steps.generation > generation) > 10
    actual = [factor[:, lanes] for factor in version(model, solver.sweep.front)]
    # Each period then gets its best scale, for components of which a scout may have replaced one.
    for factors in actual, expected:
        for mode in range(2):
            norms = np.maximum(np.linalg.norm(factors[mode], axis=0), 1e-300)
            factors[mode], factors[2] = factors[mode] / norms, factors[2] * norms
        factors[2] /= np.linalg.norm(factors[2], axis=1, keepdims=True)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def awkward_stream(kind, seed):
    rng = np.random.default_rng(seed)
    events = random_table(600, (30, 20), 0, 600, seed)
    if kind == "bursts":
        events["time"] = np.sort(rng.choice([0, 1, 35, 36, 200, 229, 231, 500], 600))
    elif kind == "draining":
        events["time"] = np.geomspace(1, 2000, 600)
    elif kind == "tiny":
        events["time"] *= 20
    elif kind == "wild":
        events["value"] = 10.0 ** rng.uniform(-8, 8, 600) * rng.choice([1, 1, -1], 600)
    elif kind == "spikes":
        events["value"][::70] = 1e6
    elif kind == "churning":
        events["a"] += np.arange(600) // 3
    return events


@both_signs
@pytest.mark.parametrize(
    ("kind", "seed", "rank", "n_periods"),
    [
        *((kind, 0, 5, 10) for kind in ["draining", "tiny", "wild", "churning"]),
        # More components than patterns, so that some collapse or cancel.
        ("bursts", 3, 20, 10),
        ("bursts", 4, 6, 1),
        ("spikes", 4, 6, 1),
    ],
)
def test_fitness_is_never_negative(kind, seed, rank, n_periods, non_negative):
    model = new_model(rank, 10, n_periods, non_negative=non_negative)
    for a, b, time, value in zip(*awkward_stream(kind, seed).values(), strict=True):
        if hasattr(model, "time_"):
            assert not model.advance_to(time - 0.5).fitness() < -1e-6
        model.update((a, b), time, value)
        assert not model.fitness() < -1e-6
        assert not non_negative or min(factor.min() for factor in model.decomposition_.factors) >= 0


def planted_model(**params):
    return ContinuousCP(5, 1, 5, modes=["mode_0", "mode_1"], shape=(50, 40), random_state=0, **params)


@both_signs
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("changed", [[0, 1, 2, 3, 4], [1, 3]], ids=str)
def test_planted_components_are_found_again_after_a_change(changed, non_negative, seed):
    events, before, after = make_stream(
        40_000, period=1, length=20, change_at=10, changed=changed, random_state=seed, return_factors=True
    )
    model = planted_model(non_negative=non_negative).partial_fit(events[events.time < 10])
    positions, scores = matches(model, before)
    assert scores.mean() > 0.95
    later_positions, scores = matches(model.partial_fit(events[events.time >= 10]), after)
    assert scores.mean() > 0.9
    np.testing.assert_array_equal(np.delete(later_positions, changed), np.delete(positions, changed))


@pytest.mark.parametrize("seed", range(3))
def test_spare_components_leave_the_planted_ones_whole(seed):
    events, planted = make_stream(40_000, period=1, length=10, random_state=seed, return_factors=True)
    assert matches(planted_model().set_params(rank=15).partial_fit(events), planted)[1].mean() > 0.9


def relative_fitness(model):
    window = model.window_
    return model.fitness() / metrics.fitness(sparse_parafac(window, model.rank, random_state=0), window)


@pytest.mark.parametrize("solver", ["refresh", "sns_vec+", "sns_rnd+"])
def test_the_model_starts_itself_again_after_silence_with_new_labels(solver):
    model = ContinuousCP(5, 1, 5, modes=["mode_0", "mode_1"], solver=solver, random_state=0)
    for night in range(2):
        events = make_stream(6000, period=1, length=6, random_state=night) + np.array([100, 100, 30]) * night
        assert relative_fitness(model.partial_fit(events)) > (0.97 if solver == "refresh" else 0.72)
        assert np.isnan(model.advance_to(model.time_ + 20).fitness())
        assert solver != "refresh" or not model.decomposition_.weights.any()


@both_signs
def test_every_arrival_moves_its_rows(non_negative):
    events = make_stream(20_000, period=1, length=8, noise=0.05)
    model = planted_model(non_negative=non_negative).partial_fit(events[:-100])
    for a, b, time in events[-100:].itertuples(index=False):
        model.advance_to(time)
        before = [model._stream.engine.rows(mode, [index]) for mode, index in enumerate((a, b, -1))]
        model.update((a, b), time)
        for mode, index in enumerate((a, b, -1)):
            assert (model._stream.engine.rows(mode, [index]) != before[mode]).any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_the_unit_of_the_values_leaves_fitness_as_it_was(solver, start):
    events = make_stream(1500, (12, 10), 3, period=1, length=6, n_active=6).to_numpy()
    events, fitness = table(events[:, :2].astype(int), events[:, 2]), []
    for unit in 1.0, 1e-9, 1e9:
        scaled, model = {**events, "value": events["value"] * unit}, new_model(3, 1, solver=solver)
        getattr(model, start)(part(scaled, slice(1000))).partial_fit(part(scaled, slice(1000, None)))
        fitness.append(model.fitness())
    assert fitness[0] > 0.4
    assert fitness == pytest.approx([fitness[0]] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("rank", "n_periods", "n_modes"),
    [
        (1, 1, 1),
        (1, 5, 2),
        (6, 1, 2),
        (7, 2, 3),
        (22, 33, 1),
        (23, 5, 4),
        (4, 3, 5),
        (100, 10, 2),
        (3, 1000, 2),
    ],
)
def test_any_rank_periods_and_modes(rank, n_periods, n_modes):
    n_rows = 300 if n_periods == 1000 else 2000
    events = random_table(n_rows, (12, 9, 4, 3, 3)[:n_modes], 0, 1500 * n_periods)
    model = new_model(rank, 1000, n_periods, n_modes).partial_fit(events)
    assert_books_balance(model)
    assert model.fitness() == pytest.approx(metrics.fitness(model.decomposition_, model.window_), abs=1e-6)
    assert relative_fitness(model) > 0.9


def slices(kind, seed):
    """Return 24 slices with 1% noise, whose three components are alike. Some kinds leave a few cells out."""
    rng = np.random.default_rng(seed)
    X = np.einsum("ir,jr,kr->ijk", *(rng.random((size, 3)) for size in (14, 12, 24)))
    X += 0.01 * X.std() * rng.normal(size=X.shape)
    *labels, times = np.nonzero(rng.random(X.shape) > (0.02 if kind == "ragged" else 0.0))
    order = np.argsort(times + (rng.random(len(times)) if kind == "shuffled" else 0.0), kind="stable")
    return part(table(np.transpose(labels), times, X[(*labels, times)]), order)


@both_signs
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["whole", "shuffled", "ragged"])))
def test_whole_slices_at_one_instant_are_fitted_as_by_als(seed, kind, start, non_negative):
    events = slices(kind, seed)
    model = new_model(3, 1, 6, non_negative=non_negative)
    getattr(model, start)(part(events, events["time"] < 8))
    ratios = []
    for time in range(8, 24):
        model.partial_fit(part(events, events["time"] == time))
        fresh = sparse_parafac(model.window_, 3, non_negative=non_negative, linesearch=False, random_state=0)
        ratios.append(model.fitness() / metrics.fitness(fresh, model.window_))
    assert np.mean(ratios) > 0.99


@pytest.mark.parametrize("kind", ["whole", "ragged"])
def test_cutting_or_saving_within_an_instant_changes_no_bit(kind, tmp_path):
    events = slices(kind, 0)
    model = new_model(3, 1, 6)
    for number, rows in enumerate(np.array_split(np.arange(len(events["time"])), 37)):
        model.partial_fit(part(events, rows)).fitness()
        model = reloaded(model, tmp_path) if number % 5 == 0 else model
    assert state(model) == state(new_model(3, 1, 6).partial_fit(events))
