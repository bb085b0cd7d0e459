"""The kinds of fault that the model of missing cells has had, each on random draws with a known truth."""

import numpy as np
import pandas as pd
import pytest
from tensorly.decomposition import parafac

from tensorly_stream import ContinuousCP, IncrementalParafac, sparse_parafac
from tests.models.common import COLUMNS, MISSING, readings, rmse, rows_of
from tests.reference.losses import components

pytestmark = pytest.mark.filterwarnings("error")
draws = pytest.mark.parametrize("seed", range(3))


def peaks(rng, size, rank):
    return np.exp(-(((np.linspace(0, 1, size)[:, None] - rng.uniform(0.1, 0.9, rank)) / 0.15) ** 2))


def hidden_error(cp, X, is_hidden):
    return rmse((cp.to_tensor() - X)[is_hidden])


@draws
@pytest.mark.parametrize("share", [0.001, 0.5])
def test_no_sample_is_written_off_as_noise(seed, share):
    rng = np.random.default_rng(seed)
    amounts = np.vstack([np.eye(3), rng.random((2, 3))])
    truth = components([peaks(rng, 40, 3), peaks(rng, 25, 3), amounts]).sum(axis=-1)
    noise = 0.01 * truth.std()
    X = rng.normal(truth, noise)
    for start in range(3):
        cp = sparse_parafac(X, 3, mask=rng.random(X.shape) > share, random_state=start)
        assert rmse(cp.to_tensor() - truth) < noise / 2


@draws
@pytest.mark.parametrize("photons", [None, 300])
def test_exact_zeros_do_not_make_the_other_slices_look_noisy(seed, photons):
    rng = np.random.default_rng(seed)
    factors = [rng.random((size, 3)) * (rng.random((size, 3)) < 0.4) for size in (24, 18, 16)]
    truth = components(factors).sum(axis=-1)
    X = truth if photons is None else rng.poisson(truth * photons) / photons
    is_hidden = rng.random(X.shape) < 0.3
    cp = sparse_parafac(X, 3, mask=~is_hidden, random_state=seed)
    assert hidden_error(cp, truth, is_hidden) < max(rmse(X - truth), 0.01 * truth.std())


@draws
def test_counts_with_gaps_keep_a_component_that_starts_late(seed):
    rng = np.random.default_rng(seed)
    factors = [rng.random((size, 3)) ** 2 for size in (15, 12, 28)]
    factors[2][:22, 2] = 0.0
    truth = 200 * components(factors).sum(axis=-1)
    X = rng.poisson(truth)
    is_hidden = rng.random(X.shape) < 0.4
    cp = sparse_parafac(X, 3, mask=~is_hidden, random_state=seed)
    assert hidden_error(cp, truth, is_hidden) < rmse(X - truth) / 2


@draws
def test_a_rank_that_is_too_low_fills_as_well_as_least_squares(seed):
    rng = np.random.default_rng(seed)
    X = components([rng.lognormal(0, 0.8, (size, 8)) for size in (20, 15, 12)]).sum(axis=-1)
    is_hidden = rng.random(X.shape) < 0.2
    ours = sparse_parafac(X, 2, mask=~is_hidden, random_state=seed)
    theirs = parafac(X * ~is_hidden, 2, mask=1.0 - is_hidden, init="random", random_state=seed)
    assert hidden_error(ours, X, is_hidden) < 1.05 * hidden_error(theirs, X, is_hidden)


@draws
def test_slices_in_their_own_units_are_each_filled_well(seed):
    X, truth = readings(seed=seed)
    units = np.geomspace(1, 1000, 12)
    assert rmse(sparse_parafac(X * units, 5, **MISSING, random_state=seed).to_tensor() / units - truth) < 0.05


@draws
def test_ten_times_the_rank_fits_no_noise(seed):
    rng = np.random.default_rng(seed)
    truth = 3 + rng.normal(0, 0.5, (400, 1)) + rng.normal(0, 0.5, 150)
    X = np.where(rng.random(truth.shape) < 0.1, rng.normal(truth, 1.0), np.nan)
    low, high = (sparse_parafac(X, rank, **MISSING, random_state=seed).to_tensor() for rank in (2, 20))
    assert np.hypot(rmse(high - truth), 1.0) < 1.005 * np.hypot(rmse(low - truth), 1.0)


@draws
@pytest.mark.parametrize("true_rank", [3, 14, 30])
def test_a_high_rank_is_used_as_far_as_the_data_needs_it(seed, true_rank):
    rng = np.random.default_rng(seed)
    truth = components([rng.normal(size=(size, true_rank)) for size in (40, 35, 30)]).sum(axis=-1)
    X = np.where(rng.random(truth.shape) < 0.5, rng.normal(truth, 0.3), np.nan)
    cp = sparse_parafac(X, 36, **MISSING, random_state=seed)
    assert cp.rank == 36
    assert rmse(cp.to_tensor() - truth) < 0.3


def test_a_model_that_began_with_few_of_its_components_goes_on_and_finds_more():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(size, 14)) for size in (30, 25, 60)]
    factors[2][:40, 3:] = 0.0
    truth = components(factors).sum(axis=-1)
    X = np.where(rng.random(truth.shape) < 0.6, rng.normal(truth, 0.1), np.nan)
    model = IncrementalParafac(20, **MISSING, random_state=0).fit(X[..., :39])
    for end in 40, 60:
        model.partial_fit(X[..., model.decomposition_.shape[2] : end], append=2)
        assert rmse(model.decomposition_.to_tensor() - truth[..., :end]) < 0.1


def static(X):
    return sparse_parafac(X, 5, **MISSING, random_state=0)


def grown(X):
    model = IncrementalParafac(5, **MISSING, random_state=0)
    for k in range(X.shape[2]):
        model.partial_fit(X[..., k], append=2)
    return model.decomposition_


def streamed(X):
    params = {"modes": ["a", "b"], "time": "c", "value": "value", "shape": X.shape[:2], "random_state": 0}
    return ContinuousCP(5, 1, X.shape[2], **MISSING, **params).partial_fit(rows_of(X)).decomposition_


@pytest.mark.parametrize("fitted", [static, grown, streamed])
@pytest.mark.parametrize(("seed", "offset"), [(0, 1e6), (1, -1e8)])
def test_an_offset_changes_only_the_offset(fitted, seed, offset):
    X, truth = readings(seen=0.6, seed=seed)
    offset *= truth.std()
    plain, shifted = (rmse(fitted(X + shift).to_tensor() - shift - truth) for shift in (0.0, offset))
    # As errors on new readings, which have their noise of 0.1.
    assert np.hypot(shifted, 0.1) < 1.05 * np.hypot(plain, 0.1)


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_calls_leaves_factors_that_are_not_finite(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([3, 30, 200]))
    rows = pd.DataFrame({name: rng.integers(0, rng.integers(1, 8), size) for name in "abc"})
    values = [
        rng.lognormal(3, 4, size),
        np.full(size, 7.0),
        rng.integers(0, 2, size),
        rng.normal(1e9, 1, size),
    ]
    rows["value"] = values[seed % 4] * 10.0 ** rng.integers(-30, 30)
    rank = int(rng.integers(1, 8))
    params = {**MISSING, "non_negative": seed % 3 == 0, "random_state": seed}
    grown = IncrementalParafac(rank, **COLUMNS, **params, forgetting=rng.choice([1.0, 0.5, 1e-6]))
    stream = ContinuousCP(rank, 1, 3, modes=["a", "b"], value="value", max_gap=np.inf, **params)
    for step, batch in rows.groupby(rng.integers(0, 8, size)):
        grown.partial_fit(batch)
        stream.partial_fit(batch.assign(time=step + np.sort(rng.random(len(batch)))))
        if rng.random() < 0.4:
            stream.refit()
        for model in grown, stream:
            assert np.isfinite(model.decomposition_.to_tensor()).all()


@pytest.mark.parametrize(
    ("shape", "rank", "share"),
    [((4, 13, 10), 1, 0.4), ((50, 50, 50), 1, 0.05), ((50, 50, 50), 3, 0.03), ((24, 24, 24, 24), 2, 0.3)],
)
def test_components_of_either_sign_are_found_without_spare_rank(shape, rank, share):
    """They have no mean to start from, and a thin sample of the cells does not show them."""
    for seed in range(100, 110):
        rng = np.random.default_rng(seed)
        truth = components([rng.normal(size=(size, rank)) for size in shape]).sum(axis=-1)
        is_seen = rng.random(shape) < share
        cp = sparse_parafac(rng.normal(truth, 0.02 * truth.std()), rank, mask=is_seen, random_state=seed)
        assert rmse(cp.to_tensor() - truth) < 0.1 * rmse(truth), seed


@pytest.mark.parametrize("shape", [(60, 50), (12, 10, 9), (8, 9, 10, 7), (6, 5, 6, 5, 6)])
def test_the_rows_that_are_served_have_the_size_of_the_data(shape):
    """The loss does not show a scale that drifts between the modes. Noise moves the best scale by under 0.001."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = components([rng.normal(size=(size, 1)) for size in shape]).sum(axis=-1)
        is_seen = rng.random(shape) < 0.6
        X = rng.normal(truth, 0.01 * truth.std())
        found = sparse_parafac(X, 1, mask=is_seen, random_state=seed).to_tensor()
        assert np.vdot(found, truth) / np.vdot(truth, truth) == pytest.approx(1, abs=0.002), seed
