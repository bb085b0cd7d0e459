"""Streams, and ways to compare models, for the tests of ContinuousCP."""

import pickle

import numpy as np
import pytest
from hypothesis import strategies as st

from tensorly_stream import ContinuousCP, load
from tensorly_stream.continuous.settings import SOLVERS

STABLE = [solver for solver in SOLVERS if solver not in ("sns_vec", "sns_rnd")]
allow_dropping = pytest.mark.filterwarnings("ignore:Dropped")

VALUES = st.sampled_from([1.0, 1.0, 1.0, 2.0, -1.0, 0.0, 0.1, -0.3, 250.0])
# With a period of 4: ties, exact boundaries, late rows, rows that are too late, and gaps that empty the window.
STEPS = st.sampled_from([0, 0, 0, 0, 1, 1, 1, 0.25, 0.5, 2, 4, 9, 40])
DELAYS = st.sampled_from([0] * 8 + [0.25, 1, 4, 7, 12, 30])


@st.composite
def rows_from(draw, start, n_modes, min_size=0, max_size=12):
    """Draw rows ``(labels, time, value)`` that mostly move on from `start`."""
    row = st.tuples(st.tuples(*[st.integers(0, 4)] * n_modes), STEPS, DELAYS, VALUES)
    rows = []
    for labels, step, delay, value in draw(st.lists(row, min_size=min_size, max_size=max_size)):
        start += step
        rows.append((labels, start - delay, value))
    return rows


def new_model(rank=3, period=4, n_periods=3, n_modes=2, **params):
    params = {"value": "value", "random_state": 0, **params}
    return ContinuousCP(rank, period, n_periods, modes=list("abcdefg"[:n_modes]), **params)


def table(indices, times, values=1.0):
    """Return a table for `new_model`, given an ``(n, n_modes)`` array of labels."""
    columns = dict(zip("abcdefg", np.transpose(indices), strict=False))
    return {**columns, "time": np.asarray(times), "value": np.ones(len(times)) * values}


def table_of(rows, n_modes=2):
    labels, times, values = ([row[i] for row in rows] for i in range(3))
    return table(np.array(labels, int).reshape(-1, n_modes), np.array(times, float), np.array(values))


def random_table(n_rows, shape, start, stop, seed=0):
    """Return unit events at whole-number times, in which low labels are the more common."""
    rng = np.random.default_rng(seed)
    indices = (rng.random((n_rows, len(shape))) ** 2 * shape).astype(int)
    return table(indices, np.sort(rng.integers(start, stop, n_rows)))


def part(events, rows):
    return {name: column[rows] for name, column in events.items()}


def joined(*tables):
    return {name: np.concatenate([events[name] for events in tables]) for name in tables[0]}


def cells(model):
    """Return the window as ``{(*labels, period): value}``."""
    window, labels = model.window_, [*model.labels_, range(model.n_periods)]
    named = (tuple(names[i] for names, i in zip(labels, cell, strict=True)) for cell in window.coords.T)
    return dict(zip(named, window.data, strict=True))


def assert_matches(model, stream):
    """Compare a model with the definition of its window, and its fitness with its own factors."""
    assert cells(model) == pytest.approx(stream.cells(), rel=1e-12, abs=1e-14)
    assert (model.time_, model.n_dropped_) == (stream.time, stream.n_dropped)
    assert (model.labels_, model.n_events_) == (stream.labels, stream.n_events)
    window = model.window_.todense()
    if window.any():
        error = np.linalg.norm(window - model.decomposition_.to_tensor()) / np.linalg.norm(window)
        assert model.fitness() == pytest.approx(1 - error, rel=1e-5, abs=1e-5)
    else:
        assert np.isnan(model.fitness())


def state(model):
    """Return everything that a user can read, in a form that compares bit for bit."""
    (weights, factors), window = model.decomposition_, model.window_
    arrays = [weights, *factors, window.coords, window.data, np.float64(model.fitness())]
    return model.time_, model.n_events_, model.n_dropped_, model.labels_, [a.tobytes() for a in arrays]


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def reloaded(model, folder):
    model.save(folder / "model")
    return load(folder / "model")
