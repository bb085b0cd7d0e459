"""A huge value and its correction leave no trace."""

import pickle

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import IncrementalParafac, metrics, sparse_parafac
from tensorly_stream.models.packing import N_LARGEST, largest_of

rng = np.random.default_rng(0)
COUNTS = rng.poisson(np.einsum("ir,jr,kr->ijk", *(rng.gamma(1, 1.5, (size, 3)) for size in (12, 9, 8))))
CELLS = pd.DataFrame(np.argwhere(COUNTS), columns=["a", "b", "week"]).assign(n=COUNTS[COUNTS > 0] / 7)
SETTINGS = [{}, {"non_negative": True}, {"solver": "inparten2", "linesearch": False}, {"forgetting": 0.8}]


def run(extra, **settings):
    """Feed the weeks from 2 on one by one. `extra` has a call's number, a cell and a value for each further row."""
    model = IncrementalParafac(3, modes=["a", "b", "week"], value="n", random_state=0, **settings)
    for call in range(2, 8):
        more = pd.DataFrame([row for when, *row in extra if when == call], columns=CELLS.columns)
        rows = CELLS[CELLS.week.clip(lower=2) == call]
        model = pickle.loads(pickle.dumps(model.partial_fit(pd.concat([rows, more]) if len(more) else rows)))
    return model


def lost_fitness(model, **settings):
    faded = CELLS.assign(n=CELLS.n * model.forgetting ** (7 - CELLS.week.clip(lower=2)))
    return metrics.fitness(run([], **settings).to_frames(), faded) - metrics.fitness(model.to_frames(), faded)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("value", [1e3, -1e9, 1e15])
@pytest.mark.parametrize(("sent", "reversed_"), [(2, 5), (4, 4), (3, 7)])
def test_a_value_and_its_reversal(settings, value, sent, reversed_):
    model = run([(sent, 1, 2, sent, value), (reversed_, 1, 2, sent, -value)], **settings)
    assert lost_fitness(model, **settings) < 0.01


@pytest.mark.parametrize("settings", SETTINGS)
def test_values_that_are_corrected_one_by_one(settings):
    extra = [
        (3, 0, 0, 3, 1e15),
        (3, 1, 1, 3, 1e6),
        (4, 2, 2, 4, 1e9),
        (5, 0, 0, 3, -1e15),
        (6, 1, 1, 3, -1e6),
    ]
    forgotten = settings.get("forgetting", 1) ** 3
    assert run(extra, **settings).predict({"a": [2], "b": [2], "week": [4]}) == pytest.approx(
        1e9 * forgotten, rel=0.01
    )
    assert lost_fitness(run([*extra, (7, 2, 2, 4, -1e9)], **settings), **settings) < 0.01


def test_a_correction_may_name_the_faded_value():
    model = run([(3, 1, 2, 3, 1e12), (6, 1, 2, 3, -1e12 * 0.8**3)], forgetting=0.8)
    assert lost_fitness(model, forgetting=0.8) < 0.01


def test_dense_tensors_and_a_value_that_comes_first():
    spike = np.zeros(COUNTS.shape)
    spike[1, 2, 3] = 1e15
    model = IncrementalParafac(3, random_state=0).fit(COUNTS + spike)
    best = metrics.fitness(sparse_parafac(COUNTS, 3, random_state=0), COUNTS)
    for spoilt in model, IncrementalParafac(3).fit(spike).partial_fit(COUNTS, accumulate=True):
        assert (
            metrics.fitness(spoilt.partial_fit(-spike, accumulate=True).decomposition_, COUNTS) > best - 0.01
        )


def test_a_change_of_scale_needs_no_second_model():
    model = IncrementalParafac(3, random_state=0).fit(COUNTS)
    assert model.partial_fit(1e6 * (COUNTS + 1), append=2)._state.model.outliers is None


@pytest.mark.parametrize("n", [3, 1000, 100_003])
def test_the_largest_magnitudes(n):
    values = np.random.default_rng(n).normal(size=n)
    assert set(largest_of(values)) == set(np.argsort(-np.abs(values))[:N_LARGEST])
