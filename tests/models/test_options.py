"""The options that `sparse_parafac` shares with TensorLy's ``parafac``."""

import inspect

import numpy as np
import pandas as pd
import pytest
import sparse
import tensorly as tl
from tensorly.decomposition import non_negative_parafac_hals, parafac

from tensorly_stream import metrics, sparse_parafac

SHAPE = 11, 8, 7
PLAIN = {"n_iter_max": 12, "tol": 1e-30, "linesearch": False, "normalize_factors": False}


def problem(seed):
    """Return data with an empty slice in each mode, and a start with weights."""
    data = sparse.random(SHAPE, density=0.6, random_state=seed).todense()
    data[3] = data[:, 2] = data[:, :, 5] = 0
    start = tl.random.random_cp(SHAPE, 3, random_state=seed + 1)
    start.weights *= [0.5, 1.0, 3.0]
    return data, start


def assert_same_factors(ours, theirs):
    np.testing.assert_allclose(ours.weights, theirs.weights)
    for found, expected in zip(ours.factors, theirs.factors, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", [sparse.COO, np.asarray])
@pytest.mark.parametrize("l2_reg", [0, 0.3])
@pytest.mark.parametrize("fixed_modes", [None, [0], [1], [0, 1]])
def test_plain_sweeps_give_tensorlys_very_factors(fixed_modes, l2_reg, kind):
    data, start = problem(0)
    options = {"init": start, "fixed_modes": fixed_modes, "l2_reg": l2_reg, **PLAIN}
    assert_same_factors(sparse_parafac(kind(data), 3, **options), parafac(data, 3, **options))


@pytest.mark.parametrize("fixed_modes", [None, [1]])
@pytest.mark.parametrize("modes", [[0], [1, 2], [0, 1, 2]])
def test_non_negativity_by_mode_is_tensorlys(modes, fixed_modes):
    data, start = problem(1)
    data -= 0.1 * (data > 0)
    ours = sparse_parafac(data, 3, init=start, non_negative=modes, fixed_modes=fixed_modes, **PLAIN)
    theirs = non_negative_parafac_hals(
        data, 3, n_iter_max=12, init=start, tol=1e-30, nn_modes=set(modes), fixed_modes=fixed_modes
    )
    assert_same_factors(ours, theirs)


@pytest.mark.parametrize("init", ["svd", "random"])
@pytest.mark.parametrize("signed", range(3))
def test_a_signed_mode_among_non_negative_ones_is_recovered(signed, init):
    rng = np.random.default_rng(signed)
    factors = [rng.exponential(size=(size, 3)) for size in (20, 15, 12)]
    factors[signed] = rng.normal(size=factors[signed].shape)
    X = tl.cp_to_tensor((None, factors))
    modes = [mode for mode in range(3) if mode != signed]
    cp = sparse_parafac(X, 3, non_negative=modes, init=init, random_state=0)
    assert min(cp.factors[mode].min() for mode in modes) >= 0
    assert metrics.fitness(cp, X) > 0.999


@pytest.mark.parametrize("fixed_modes", [[-1], [0, 2], [0, 1, 2]])
def test_any_mode_can_be_fixed(fixed_modes):
    data, start = problem(2)
    start.weights[:] = 1.0 if len(fixed_modes) == 3 else start.weights
    cp = sparse_parafac(data, 3, init=start, fixed_modes=fixed_modes, normalize_factors=False)
    for mode in fixed_modes:
        np.testing.assert_array_equal(cp.factors[mode], start.factors[mode])
    assert metrics.fitness(cp, data) >= metrics.fitness(start, data)


def test_modes_of_a_table_go_by_name():
    X = sparse.random(SHAPE, density=0.6, random_state=0)
    table = pd.DataFrame(X.coords.T, columns=["a", "b", "c"]).assign(x=X.data - 0.5)
    start = problem(0)[1]
    shared = {"modes": ["a", "b", "c"], "value": "x", "init": start}
    by_name = sparse_parafac(table, 3, fixed_modes=["b"], non_negative=["c"], **shared)
    assert_same_factors(by_name, sparse_parafac(table, 3, fixed_modes=[1], non_negative=[-1], **shared))


def test_a_callback_sees_what_tensorlys_sees_and_can_stop():
    data, start = problem(3)

    def calls_of(decompose):
        calls = []

        def callback(cp, error):
            calls.append((tl.cp_to_tensor(cp), error))
            return len(calls) in (1, 5)

        decompose(data, 3, init=start, callback=callback, **PLAIN)
        return calls

    ours = calls_of(sparse_parafac)
    assert len(ours) == 5
    for found, expected in zip(ours, calls_of(parafac), strict=True):
        np.testing.assert_allclose(found[0], expected[0], atol=1e-10)
        assert found[1] == pytest.approx(expected[1])


@pytest.mark.parametrize("init", ["svd", "random"])
def test_a_callback_gets_true_errors_and_changes_nothing(init):
    data, _ = problem(4)

    def callback(cp, error):
        assert cp.rank == 3
        assert error == pytest.approx(metrics.relative_error(cp, data))
        cp.factors[0][:] = 0

    watched = sparse_parafac(data, 3, init=init, callback=callback, random_state=0)
    assert_same_factors(watched, sparse_parafac(data, 3, init=init, random_state=0))


def test_every_other_argument_of_tensorly_is_refused_with_a_remedy():
    theirs = {
        *inspect.signature(parafac).parameters,
        *inspect.signature(non_negative_parafac_hals).parameters,
    }
    others = theirs - {"tensor", *inspect.signature(sparse_parafac).parameters}
    assert "orthogonalise" in others
    for name in others:
        with pytest.raises(TypeError, match=f"TensorLy's '{name}': "):
            sparse_parafac(np.ones(SHAPE), 2, **{name: True})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed_modes": [0]}, "init must be a CPTensor"),
        ({"fixed_modes": 0}, "fixed_modes must be a list"),
        ({"fixed_modes": [3]}, "names mode 3"),
        ({"non_negative": ["day"]}, "non_negative must list modes"),
        ({"non_negative": [True, False, True]}, "non_negative must list modes"),
        ({"non_negative": "yes"}, "non_negative must be True or False"),
        ({"non_negative": [0], "absent": "missing"}, "only some modes cannot be combined with missing"),
        ({"non_negative": [1], "init": (None, [-np.ones((size, 2)) for size in SHAPE])}, "in mode 1"),
        ({"l2_reg": -1}, "l2_reg must be at least 0"),
        ({"l2_reg": np.inf}, "l2_reg must be"),
        ({"l2_reg": 1, "loss": "poisson"}, "l2_reg cannot be combined with loss='poisson'"),
        ({"callback": 1}, "callback must be a function"),
        ({"linesearch": "no"}, "linesearch must be True or False"),
        ({"ranks": 2}, "unexpected keyword argument 'ranks'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_parafac(np.ones(SHAPE), 2, **options)
