"""The predictive model of counts beside its NumPy twin, which learns from the same rows for itself."""

from itertools import pairwise

import numpy as np
import pytest

from tensorly_stream import ContinuousCP
from tests.reference.monitoring import Scorer, Twin, interval

N_STEPS = 220
HORIZON = 12
#: Early on, during and after each mishap of `eventful`, and at the end.
ORIGINS = (8, 15, 40, 52, 60, 72, 75, 90, 102, 112, 135, 140, 165, 185, N_STEPS)


def eventful(shape, season, rate, seed):
    """Return the times and the indices of rows in busy and in thin cells, to which much happens."""
    rng = np.random.default_rng(seed)
    steps = np.arange(N_STEPS).reshape(-1, *[1] * len(shape))
    sizes = rng.permutation(np.geomspace(0.0005, 1, np.prod(shape))).reshape(shape)
    rates = rate * sizes / sizes.sum() * (1 + steps / N_STEPS)
    if season:
        rates *= 1 + 0.8 * np.sin(2 * np.pi * steps / season + rng.normal(0, 0.7, shape))
    thinnest, *_, ended, flooded, _ = np.argsort(sizes, axis=None)
    by_cell = rates.reshape(N_STEPS, -1)
    rates[4] = 0.0
    by_cell[30:, ended] = 0.0
    by_cell[50:52, flooded] += 100
    by_cell[58, thinnest] += 40
    rates[70:, 0] *= 6  # A lasting change in one label,
    rates[100:] /= 5  # and one in the whole stream.
    rates[130:138] = rates[160] = 0.0
    rates[180:182] *= 10
    counts = rng.poisson(rates)
    places = np.argwhere(counts).repeat(counts[counts > 0], axis=0)
    times = places[:, 0] + rng.uniform(0.001, 0.999, len(places))
    order = np.argsort(times)
    return times[order], places[order, 1:]


BUSY = {"promotion", "demotion", "bound", "restart", "silence", "outage"}
SPARSE = {"promotion", "thin flood", "bound", "silence"}


@pytest.mark.parametrize(
    ("shape", "season", "rate", "reached"),
    [
        ((4, 3), None, 80, BUSY),
        ((4, 3), 7, 80, BUSY),
        ((8,), 12, 300, BUSY | {"first turn"}),
        ((2, 2, 2), 28, 60, {"thin flood", "restart", "outage"}),
        ((8,), None, 3, SPARSE),
        ((3, 3), 5, 4, SPARSE),
    ],
)
def test_forecasts_and_intervals_are_the_twins(shape, season, rate, reached):
    times, indices = eventful(shape, season, rate, seed=0)
    modes = list("abc"[: len(shape)])
    model = ContinuousCP(1, 1, modes=modes, season=season, max_gap=np.inf, random_state=0)
    twin = Twin(shape, season)
    for start, now in pairwise((0, *ORIGINS)):
        is_new = (start < times) & (times <= now)
        twin.learn(times[is_new], indices[is_new])
        model.partial_fit({"time": times[is_new], **dict(zip(modes, indices[is_new].T, strict=True))})
        table = model.advance_to(now).forecast(HORIZON)
        means, variances = twin.forecast(now, HORIZON)
        listed = (table["time"].to_numpy(int) - now - 1, *table[modes].to_numpy().T)
        np.testing.assert_allclose(table["forecast"], means[listed], 1e-7, 1e-9, err_msg=f"at {now}")
        assert table["forecast"].sum() == pytest.approx(means.sum())  # No cell is missing.
        ends = [interval(*moments) for moments in zip(means[listed], variances[listed], strict=True)]
        np.testing.assert_allclose(table[["lower", "upper"]], ends, 1e-7, 1e-9, err_msg=f"at {now}")
    assert reached <= set(twin.events)


@pytest.mark.parametrize(("season", "rate"), [(None, 60), (12, 60), (None, 3)])
def test_scores_of_rates_and_bursts_are_the_twins(season, rate):
    times, indices = eventful((8,), season, rate, seed=1)
    model = ContinuousCP(1, 1, modes=["a"], season=season, max_gap=np.inf, random_state=0)
    scores = model.partial_fit_score({"a": indices[:, 0], "time": times})
    np.testing.assert_allclose(scores, Scorer(8, season).scores(times, indices), 1e-6, 1e-5)
    assert np.nanmax(scores) > 5
