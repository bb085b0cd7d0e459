"""The window equals its definition, and no way of cutting, reading or saving a stream changes a bit."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorly_stream.continuous.engine import DivergenceError
from tensorly_stream.continuous.solvers.protocol import CLEAR, GATHER, SOLVE
from tests.continuous.common import (
    SOLVERS,
    STABLE,
    allow_dropping,
    assert_matches,
    cells,
    new_model,
    part,
    pickled,
    random_table,
    reloaded,
    rows_from,
    state,
    table,
    table_of,
)
from tests.reference.window import Stream, dense_window

pytestmark = allow_dropping


@st.composite
def calls(draw, n_modes):
    """Draw the rows of a few calls."""
    result, time = [], draw(st.sampled_from([-21, 0, 1e9]))
    for _ in range(draw(st.integers(1, 4))):
        result.append(draw(rows_from(time, n_modes, 1, 15)))
        time = max(time, *(row[1] for row in result[-1]))
    return result


@pytest.mark.parametrize("solver", ["refresh", "sns_rnd+"])
@given(
    data=st.data(), n_modes=st.integers(1, 3), n_periods=st.integers(1, 4), period=st.sampled_from([4, 0.75])
)
def test_the_window_equals_its_definition(solver, data, n_modes, n_periods, period):
    model, stream = (
        new_model(2, period, n_periods, n_modes, solver=solver, max_gap=np.inf),
        Stream(n_modes, period, n_periods),
    )
    for rows in data.draw(calls(n_modes)):
        assert_matches(model.partial_fit(table_of(rows, n_modes)), stream.add(rows))
    for _ in range(n_periods):
        assert_matches(model.advance_to(stream.time + period), stream.advance_to(stream.time + period))
    assert model.window_.nnz == 0


def outcome(model, steps):
    """Apply steps that each return a model and scores. Divergence is an outcome like any other."""
    scores = []
    try:
        for step in steps:
            model, new = step(model)
            scores.extend(new)
    except DivergenceError:
        # The window also holds the rows of that call which tie with the clock, so it depends on the cut.
        return model.time_, model.decomposition_.weights.tobytes()
    return state(model), np.array(scores).tobytes()


def feeding(events):
    return lambda model: (model, model.partial_fit_score(events))


def updating(row):
    return lambda model: (model, [model.update(*row)])


def reading(model):
    state(model), model.predict({"a": [0, 1], "b": [1, 7]}), model.describe(), model.anomalies()
    return model, []


@pytest.mark.parametrize("solver", SOLVERS)
@settings(max_examples=20)
@given(stream=calls(2), random=st.randoms(use_true_random=True))
def test_cutting_reading_and_saving_change_no_bit(solver, tmp_path_factory, stream, random):
    folder = tmp_path_factory.getbasetemp()
    pauses = [reading, lambda model: (pickled(model), []), lambda model: (reloaded(model, folder), [])]
    whole, pieces = [], []
    for rows in stream:
        rows = sorted(rows, key=lambda row: row[1])
        whole.append(feeding(table_of(rows)))
        while rows:
            n_rows = random.randint(0, 4)
            pieces.append(feeding(table_of(rows[:n_rows])) if n_rows else updating(rows[0]))
            pieces.extend(random.choices(pauses, [3, 3, 1], k=random.random() < 0.4))
            rows = rows[max(n_rows, 1) :]
    first, second = (
        outcome(new_model(solver=solver, n_samples=2, max_gap=np.inf), steps) for steps in (whole, pieces)
    )
    assert first == second


@pytest.mark.parametrize("solver", STABLE)
def test_scoring_shuffling_and_advancing_change_no_bit(solver):
    events = random_table(200, (6, 5), 0, 10**6)
    assert len(set(events["time"])) == 200
    order = np.random.default_rng(0).permutation(200)
    plain, scored, shuffled, stepped = (new_model(period=10**5, solver=solver, n_samples=3) for _ in range(4))
    scores = scored.partial_fit_score(events)
    np.testing.assert_array_equal(shuffled.partial_fit_score(part(events, order)), scores[order])
    for row, time in enumerate(events["time"]):
        stepped.advance_to(time - 0.5).partial_fit(part(events, [row]))
    assert state(plain.partial_fit(events)) == state(scored) == state(shuffled) == state(stepped)


@pytest.mark.parametrize("solver", ["refresh", "sns_vec+", "sns_rnd+"])
def test_storage_grows_and_shrinks_without_a_trace(solver):
    burst, calm = random_table(9000, (300, 300), 0, 40), random_table(200, (400, 9), 40, 400)
    late = random_table(5000, (300, 300), 12, 39, seed=1)
    whole, cut = (new_model(2, 10, solver=solver) for _ in range(2))
    capacities = []
    for events in burst, late, calm:
        whole.partial_fit(events)
        for rows in np.array_split(np.arange(len(events["time"])), 5):
            cut = pickled(cut.partial_fit(part(events, rows)))
        assert state(whole) == state(cut)
        window = whole._stream.engine.window
        capacities.append(
            [len(x) for x in (window.schedule.ring.table, window.schedule.late.table, window.cells.books)]
        )
    assert min(capacities[1]) > 4096 >= max(capacities[2])


def test_a_large_window_with_late_rows_equals_its_definition():
    events = random_table(20_000, (40, 30), 0, 5000)
    events["time"] -= np.random.default_rng(1).integers(400, size=20_000)
    model = new_model(2, 100, 5, shape=(40, 30))
    for stop in range(500, 20_001, 500):
        model.partial_fit(part(events, slice(stop - 500, stop)))
        a, b, times, values = part(events, slice(stop)).values()
        expected = dense_window(np.column_stack([a, b]), times, values, (40, 30, 5), 100, times.max())
        np.testing.assert_array_equal(model.window_.todense(), expected)


@pytest.mark.parametrize("solver", ["refresh", "sns_vec+"])
def test_a_huge_value_leaves_no_trace_in_its_cell(solver):
    model = new_model(solver=solver).partial_fit(table([[0, 0]] * 3, [0, 1, 2], [1e17, 0.1, 0.2]))
    assert cells(model.advance_to(12)) == {(0, 0, 0): pytest.approx(0.3, rel=1e-12)}


@pytest.mark.parametrize("non_negative", [False, True])
def test_a_paused_sweep_survives_a_cut_and_a_save(tmp_path, non_negative):
    history = random_table(30_000, (5000, 5000), 0, 30_000)
    # New labels arrive and old ones go, whatever the stage.
    events = random_table(900, (5000, 6000), 30_000, 31_000, seed=1)
    model = new_model(5, 10_000, non_negative=non_negative, n_iter_max=1, effort=5).fit(history)
    whole = pickled(model)
    expected, scores, seen = whole.partial_fit_score(events), [], set()
    for start in range(900):
        scores.extend(model.partial_fit_score(part(events, [start])))
        sweep = model._stream.engine.solver.sweep
        if (moment := (sweep.stage, sweep.mode, sweep.cursor > 0)) not in seen:
            seen.add(moment)
            model = pickled(model) if len(seen) > 1 else reloaded(model, tmp_path)
    assert seen >= {*itertools.product([GATHER, SOLVE], [0, 1], [True]), (GATHER, 2, True)}
    assert CLEAR in {stage for stage, _, _ in seen}
    assert state(model) == state(whole)
    np.testing.assert_array_equal(scores, expected)


def test_a_long_trickle_can_be_saved():
    """Each event here earns more than the one sweep that it pays for."""
    model = new_model(20, 10, 40).partial_fit(random_table(100, (30, 30), 0, 20_000))
    assert state(pickled(model)) == state(model)


def test_rows_that_have_left_the_window_keep_their_bits():
    events = random_table(3000, (3000, 3000), 0, 300)
    events["value"] = np.random.default_rng(0).normal(size=3000)
    model = new_model(20, 10, effort=0.1).advance_to(0)
    for rows in np.split(np.arange(3000), 10):
        assert state(pickled(model.partial_fit(part(events, rows)))) == state(model)
