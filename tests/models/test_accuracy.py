"""The kinds of fault that both models with priors have had, each on random draws with a known truth."""

import numpy as np
import pytest

from tensorly_stream import IncrementalParafac, load, sparse_parafac
from tensorly_stream.incremental.ledgers import treatments
from tests.models.common import COLUMNS, POISSON, both, counts, events_of, readings, rmse, rows_of
from tests.reference.losses import components

pytestmark = pytest.mark.filterwarnings("error")


def in_batches(model, rows, n_batches):
    """The first batch has three rows."""
    cuts = np.linspace(3, len(rows), n_batches).astype(int)
    for first, last in zip([0, *cuts], cuts, strict=False):
        model.partial_fit(rows[first:last])
    return model


@both
@pytest.mark.parametrize(
    ("seed", "n_batches", "by"), [(0, 2, None), (1, 60, None), (2, 20, "c"), (3, 20, "value")]
)
def test_a_grown_model_ends_as_good_as_one_fit(kind, seed, n_batches, by):
    if kind == POISSON:
        rows = events_of(counts(seed=seed)[0])
    else:
        rows = rows_of(readings(noise=0.3, seed=seed)[0]).sample(frac=1, random_state=seed)
    test = rows[:500]
    train = rows[500:] if by is None else rows[500:].sort_values(by, kind="stable")
    whole, model = (IncrementalParafac(4, **COLUMNS, **kind, random_state=seed) for _ in range(2))
    ratio = in_batches(model, train, n_batches).score(test) / whole.fit(train).score(test)
    assert ratio > 0.95 if kind == POISSON else ratio < 1.03


@both
def test_patterns_that_come_after_the_store_is_full_take_free_components(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(treatments, "STORE_SIZE", 3000)
    rng = np.random.default_rng(0)
    activity = rng.uniform(0.1, 2, (40, 3))
    activity[:20, 1:] = 0.0
    activity[:25, 2] = 0.0
    truth = 20 * components([rng.random((20, 3)) ** 3, rng.random((15, 3)) ** 3, activity]).sum(axis=-1)
    X = (
        rng.poisson(truth)
        if kind == POISSON
        else np.where(rng.random(truth.shape) < 0.7, rng.normal(truth, 0.1), np.nan)
    )
    model = IncrementalParafac(3, **kind, random_state=0)
    for k in range(40):
        model.partial_fit(X[..., k], append=2)
        if k == 30:
            model.save(tmp_path / "model")
    whole = sparse_parafac(X, 3, **kind, random_state=0)
    errors = [rmse((cp.to_tensor() - truth)[..., -10:]) for cp in (model.decomposition_, whole)]
    assert errors[0] < 2 * errors[1]
    twin = load(tmp_path / "model")
    for k in range(31, 40):
        twin.partial_fit(X[..., k], append=2)
    np.testing.assert_array_equal(twin.decomposition_.to_tensor(), model.decomposition_.to_tensor())


@both
@pytest.mark.parametrize("fixed", [[0], [0, 1], [1, 2]])
def test_fixed_modes_stay_and_the_others_are_found(kind, fixed):
    rng = np.random.default_rng(0)
    factors = [rng.random((size, 3)) ** 2 * 5 for size in (20, 15, 12)]
    truth = components(factors).sum(axis=-1)
    X = (
        rng.poisson(truth)
        if kind == POISSON
        else np.where(rng.random(truth.shape) < 0.5, rng.normal(truth), np.nan)
    )
    init = np.ones(3), [f if mode in fixed else rng.random(f.shape) for mode, f in enumerate(factors)]
    cp = sparse_parafac(X, 3, **kind, init=init, fixed_modes=fixed, normalize_factors=False, random_state=0)
    for mode in fixed:
        np.testing.assert_array_equal(cp.factors[mode], factors[mode])
    assert rmse(cp.to_tensor() - truth) < 0.06 * truth.std()


@both
def test_a_callback_sees_each_sweep_changes_nothing_and_can_stop(kind):
    X = counts()[0] if kind == POISSON else readings()[0]
    seen = []
    cp, errors = sparse_parafac(
        X,
        3,
        **kind,
        callback=lambda cp, error: seen.append((cp.rank, error)),
        return_errors=True,
        random_state=0,
    )
    assert seen[1:] == [(3, error) for error in errors]
    np.testing.assert_array_equal(cp.weights, sparse_parafac(X, 3, **kind, random_state=0).weights)
    stopped = IncrementalParafac(3, **kind, callback=lambda cp, error: True, random_state=0).fit(X)
    assert (stopped.n_iter_, stopped.decomposition_.rank) == (1, 3)
