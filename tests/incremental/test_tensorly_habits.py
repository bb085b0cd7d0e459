"""The arguments and results of TensorLy's ``parafac``, in a model that goes on learning."""

import pickle

import numpy as np
import pytest
import sparse
import tensorly as tl
from tensorly.decomposition import parafac
from tensorly.metrics import congruence_coefficient

from tensorly_stream import IncrementalParafac, load, metrics, sparse_parafac
from tensorly_stream.incremental.squared import view
from tests.reference.incremental import low_rank, outside
from tests.reference.planted import spectra

RNG = np.random.default_rng(0)
CLEAN = spectra((16, 14, 20), 3, RNG)
X = CLEAN + RNG.normal(0, 0.02, CLEAN.shape)
KNOWN = parafac(X[..., :8], 3, random_state=0)
all_solvers = pytest.mark.parametrize("params", [{}, {"solver": "inparten2"}, {"window": 20}], ids=str)


def streamed(data, n_first=8, **params):
    model = IncrementalParafac(**{"rank": 3, "random_state": 0} | params).fit(data[..., :n_first])
    for at in range(n_first, data.shape[-1]):
        model.partial_fit(data[..., at], append=-1)
    return model


@all_solvers
def test_errors_are_those_of_the_last_call(params):
    model = IncrementalParafac(3, random_state=0, **params).fit(X[..., :8])
    _, errors = sparse_parafac(X[..., :8], 3, random_state=0, return_errors=True)
    np.testing.assert_allclose(model.errors_, errors)
    assert model.n_iter_ == len(errors)
    model = pickle.loads(pickle.dumps(streamed(X, **params)))
    assert model.errors_[-1] == pytest.approx(metrics.relative_error(model.decomposition_, X), rel=0.02)


@all_solvers
def test_the_callback_sees_each_sweep_of_a_fit_and_each_update(params, tmp_path):
    seen = []
    model = IncrementalParafac(3, callback=lambda cp, error: seen.append((cp.shape, error)) or len(seen) == 3)
    assert model.set_params(**params).fit(X[..., :8]).n_iter_ == 2
    model.partial_fit(X[..., 8], append=2).save(tmp_path / "model")
    assert seen[3:] == [((16, 14, 9), model.errors_[-1])]
    assert load(tmp_path / "model").callback is None


@pytest.mark.parametrize("params", [{}, {"window": 20}, {"non_negative": [2]}], ids=str)
@pytest.mark.parametrize("fixed_modes", [[0], [0, 1]])
@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_fixed_factors_stay_in_every_call(params, fixed_modes, kind):
    init = (None, [*KNOWN.factors[:2], np.abs(KNOWN.factors[2])])
    data = X * (np.arange(16) > 0)[:, None, None]
    options = {"init": init, "fixed_modes": fixed_modes, "normalize_factors": False}
    model = pickle.loads(pickle.dumps(streamed(kind(data), **options, **params)))
    for mode in fixed_modes:
        np.testing.assert_allclose(model.decomposition_.factors[mode], KNOWN.factors[mode], atol=1e-12)
    options |= {"init": model.decomposition_, "non_negative": params.get("non_negative", False)}
    errors = [
        metrics.relative_error(cp, data) for cp in (model.decomposition_, sparse_parafac(data, 3, **options))
    ]
    assert errors[0] < 1.01 * errors[1]
    with pytest.raises(ValueError, match="Mode 0 is one of fixed_modes"):
        model.partial_fit(np.ones((17, 14)), append=2)


def test_known_spectra_alone_are_enough_to_start():
    init = (None, [*KNOWN.factors[:2], np.zeros((0, 3))])
    model = IncrementalParafac(3, init=init, fixed_modes=[0, 1], normalize_factors=False)
    for sample in np.moveaxis(np.dstack([0 * X[..., 0], X]), 2, 0):
        model.partial_fit(sample, append=2)
    basis = tl.tenalg.khatri_rao(KNOWN.factors[:2])
    expected = np.linalg.lstsq(basis, X.reshape(-1, 20))[0].T
    np.testing.assert_allclose(model.decomposition_.factors[2][1:], expected, atol=1e-9)


@pytest.mark.parametrize("params", [{}, {"window": 20}], ids=str)
def test_l2_reg_shrinks_the_model_once_and_not_at_each_update(params):
    weights = np.sort(streamed(X, l2_reg=1.0, **params).decomposition_.weights)
    shrunk, plain = (
        sparse_parafac(X, 3, l2_reg=l2_reg, random_state=0, tol=1e-10, n_iter_max=500) for l2_reg in (1.0, 0)
    )
    np.testing.assert_allclose(weights, np.sort(shrunk.weights), rtol=0.02)
    assert weights.sum() < 0.95 * plain.weights.sum()


@all_solvers
@pytest.mark.parametrize("modes", [[0], [2], [0, 1]])
def test_some_modes_can_be_non_negative(params, modes):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(size, 3)) for size in X.shape]
    data = tl.cp_to_tensor((None, [np.maximum(f, 0) if m in modes else f for m, f in enumerate(factors)]))
    data += rng.normal(0, 0.05 * data.std(), data.shape)
    cp = streamed(data, non_negative=modes, **params).decomposition_
    assert [mode for mode, factor in enumerate(cp.factors) if factor.min() >= 0] == modes
    assert metrics.relative_error(cp, data) < 0.055


@pytest.mark.parametrize("params", [{}, {"solver": "inparten2"}], ids=str)
def test_a_decomposition_stands_for_the_slices_before(params):
    model = IncrementalParafac(3, init=KNOWN, random_state=0, **params).partial_fit(X[..., :0], append=2)
    np.testing.assert_allclose(model.decomposition_.to_tensor(), KNOWN.to_tensor(), atol=1e-12)
    grown = IncrementalParafac(3, init=KNOWN, **params).partial_fit(sparse.COO(outside(X, (16, 14, 8))))
    model = IncrementalParafac(3, init=KNOWN, random_state=0, **params)
    for at in range(8, 20):
        model.partial_fit(X[..., at], append=-1)
    best = metrics.relative_error(sparse_parafac(X, 3, random_state=0), X)
    assert max(metrics.relative_error(each.decomposition_, X) for each in (model, grown)) < 1.02 * best
    with pytest.raises(ValueError, match="init has shape"):
        model.fit(X)


@pytest.mark.parametrize("params", [{"window": 6}, {"sample_mode": 2}, {"fixed_modes": [0, 1]}], ids=str)
def test_a_start_may_have_other_samples(params):
    model = IncrementalParafac(3, init=KNOWN, n_iter_max=1, **params).fit(X[..., 8:])
    best = IncrementalParafac(3, init=KNOWN, **params).fit(X[..., 8:])
    assert model.errors_[-1] < 1.02 * best.errors_[-1]


def test_a_mask_hides_cells_in_every_call():
    is_seen = np.random.default_rng(0).random(X.shape) < 0.7
    masked = IncrementalParafac(3, random_state=0).fit(
        np.where(is_seen, X, 9)[..., :8], mask=is_seen[..., :8]
    )
    for at in range(8, 20):
        masked.partial_fit(np.where(is_seen, X, 9)[..., at], append=2, mask=is_seen[..., at])
    with_nan = streamed(np.where(is_seen, X, np.nan), absent="missing")
    np.testing.assert_allclose(masked.decomposition_.to_tensor(), with_nan.decomposition_.to_tensor())
    with pytest.raises(ValueError, match="began without one"):
        streamed(X).partial_fit(X, append=2, mask=is_seen)


@pytest.mark.parametrize("params", [{}, {"window": 6}], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_streamed_components_are_the_right_way_up(params, seed):
    rng = np.random.default_rng(seed)
    data = spectra((30, 20, 8), 3, rng) + rng.normal(0, 0.005, (30, 20, 8))
    factors = streamed(data, 1, random_state=seed, **params).decomposition_.factors
    assert all((factor.sum(axis=0) > 0).all() for factor in factors)


@all_solvers
def test_components_of_either_sign_keep_theirs(params):
    data = low_rank((12, 10, 30), 4)
    first, last = (streamed(data[..., :end], rank=4, **params).decomposition_.factors for end in (10, 30))
    assert all((np.sum(first[mode] * last[mode], axis=0) > 0.9).all() for mode in (0, 1))


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_non_negative_components_are_those_of_one_fit(seed):
    rng = np.random.default_rng(seed)
    data = spectra((24, 20, 30), 6, rng) + rng.normal(0, 0.02, (24, 20, 30))
    whole = sparse_parafac(data, 6, non_negative=True, random_state=seed)
    grown = streamed(data, 1, rank=6, non_negative=True, random_state=seed).decomposition_
    assert congruence_coefficient(whole.factors, grown.factors)[0] > 0.98


def test_a_non_negative_factor_goes_on_once_it_is_too_long_to_hold(monkeypatch):
    monkeypatch.setattr(view, "_MOST_HELD", 12)
    model = pickle.loads(pickle.dumps(streamed(X, non_negative=True)))
    assert set(model._state.model.view.held) == {0, 1}
    assert min(factor.min() for factor in model.decomposition_.factors) >= 0
    whole = sparse_parafac(X, 3, non_negative=True, random_state=0)
    assert metrics.relative_error(model.decomposition_, X) < 1.05 * metrics.relative_error(whole, X)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"orthogonalise": True}, "does not take TensorLy's 'orthogonalise'"),
        ({"mask": X > 0}, "Pass it to fit"),
        ({"return_errors": True}, "errors_"),
        ({"fixed_modes": [0]}, "init must be a CPTensor"),
        ({"fixed_modes": [0], "init": KNOWN, "solver": "inparten2"}, "cannot be combined with fixed_modes"),
        ({"fixed_modes": [2], "init": KNOWN, "window": 8}, "cannot be one of fixed_modes"),
        ({"l2_reg": 1, "solver": "inparten2"}, "l2_reg would shrink the past"),
        ({"l2_reg": 1, "absent": "missing"}, "l2_reg cannot be combined"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        streamed(X, **params)


@pytest.mark.parametrize("kind", [{"absent": "missing"}, {"loss": "poisson"}], ids=str)
@pytest.mark.parametrize(
    "params", [{}, {"fixed_modes": [0, 1]}, {"window": 12}, {"window": 12, "fixed_modes": [0]}], ids=str
)
def test_the_other_models_go_on_from_a_decomposition_too(kind, params):
    rng, rates = np.random.default_rng(0), 200 * CLEAN
    data = rng.poisson(rates)
    if "absent" in kind:
        data = np.where(rng.random(X.shape) < 0.3, np.nan, data)
    init = sparse_parafac(data[..., :8], 3, random_state=0, **kind)
    model = IncrementalParafac(3, init=init, random_state=0, **kind, **params)
    for at in range(8, 20):
        model = pickle.loads(pickle.dumps(model.partial_fit(data[..., at], append=2)))
    assert metrics.relative_error(model.decomposition_, rates[..., -params.get("window", 20) :]) < 0.05
    for mode in params.get("fixed_modes", []):
        np.testing.assert_allclose(model.decomposition_.factors[mode], init.factors[mode], atol=1e-9)
