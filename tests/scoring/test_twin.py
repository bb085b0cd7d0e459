"""The kernels against their NumPy twin."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import ContinuousCP
from tensorly_stream.continuous.scoring import outlook, pools, tables
from tensorly_stream.continuous.scoring.constants import BURST_SPAN
from tests.reference import scoring as twin

CYCLE, SHAPE, N_STEPS = 6, (3, 4), 75


def model_of(**params):
    return ContinuousCP(1, 1, season=CYCLE, **params)


def test_a_usual_share_is_the_blend_of_its_sources():
    rng, steps, rows = np.random.default_rng(0), [], []
    rates = rng.uniform(1, 3, (CYCLE, *SHAPE))
    rates[:, 0, 0] = 0.4  # This cell misses steps and turns.
    for step in range(N_STEPS):
        counts = np.floor(rates[step % CYCLE] + rng.random(SHAPE)).astype(int)
        cells = rng.permutation(np.repeat(list(np.ndindex(SHAPE)), counts.ravel(), axis=0)).tolist()
        steps.append(Counter(map(tuple, cells)))
        rows += [(*cell, step + (i + 1) / (len(cells) + 1)) for i, cell in enumerate(cells)]
    model = model_of(modes=["a", "b"], shape=SHAPE).partial_fit(
        pd.DataFrame(rows, columns=["a", "b", "time"])
    )
    predictor = model.advance_to(N_STEPS)._stream.feeder.predictor()
    positions = outlook.find(predictor, np.array(list(np.ndindex(SHAPE))))
    found = outlook.look(predictor, outlook.Place(N_STEPS, 0.0), positions, 1)

    level, *others = (each.ravel() for each in twin.sources(steps, SHAPE, CYCLE))
    bands = [*map(pools.band_of.py_func, level * predictor.shares.mass / predictor.shares.n_ticks)]
    share = level
    for column, source in zip((0, 1, tables.N_SOURCES - 1), others, strict=True):
        trust = predictor.shares.pools[bands, pools.TRUST + column]
        assert trust.max() > 0.05
        share = share + trust * (source - share)
    np.testing.assert_allclose(found.level, level, rtol=1e-9)
    np.testing.assert_allclose(found.far / found.far.sum(), share / share.sum(), rtol=1e-5)


def test_a_value_is_predicted_by_stagewise_regression():
    rng, times = np.random.default_rng(0), np.arange(200)
    values = (
        50 + 3 * np.sin(2 * np.pi * times / CYCLE) + 4 * np.sin(times / 15) + rng.uniform(-2, 2, len(times))
    )
    values[:3] = 44, 56, 50
    rows = {"a": [0] * len(times), "time": times, "value": values}
    found = model_of(modes=["a"], value="value", absent="missing").partial_fit_score(rows, explain=True)
    np.testing.assert_allclose(found["expected"][3:], twin.predictions(values, CYCLE), rtol=1e-9)


def test_a_count_is_scored_by_its_likelihood_ratio():
    model, n_rows = ContinuousCP(1, 1, modes=["a"]), 60
    model.partial_fit({"a": [0] * 400, "time": np.arange(400) / 10})
    scores = model.partial_fit_score({"a": [0] * n_rows, "time": [40.55] * n_rows})
    predictor = model._stream.feeder.predictor()
    visit, counts = predictor.visits.rows[predictor.members[0]], np.arange(1, n_rows + 1)
    rate = twin.count_score(counts, *visit[[tables.USUAL, tables.DISPERSION, tables.TAIL]])
    burst = twin.count_score(
        counts, *visit[[tables.BURST_USUAL, tables.BURST_DISPERSION, tables.TAIL]], BURST_SPAN
    )
    assert visit[tables.USUAL] == pytest.approx(10, rel=0.05)
    np.testing.assert_allclose(scores[4:], np.maximum(rate, burst)[4:], rtol=1e-6)
