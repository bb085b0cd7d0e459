"""`IncrementalParafac(window=W)`: the last slices, and those alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sparse
import tensorly as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorly_stream import IncrementalParafac, load, metrics, sparse_parafac
from tensorly_stream._core.archive import read_archive, write_archive
from tensorly_stream._inputs.tensors import Entries
from tensorly_stream.incremental.window.slices import HeldSlices
from tests.estimators.common import assert_same
from tests.reference.incremental import low_rank

X = low_rank((14, 13, 12), 3)
MODELS = {"amounts": {}, "counts": {"loss": "poisson"}, "gaps": {"absent": "missing"}}
all_models = pytest.mark.parametrize("model", MODELS)


def changing(model, seed, shape=(20, 16), length=36):
    """Return slices with two lasting patterns, and a third that gives way to another halfway."""
    rng = np.random.default_rng(seed)
    activity = rng.uniform(0.2, 1, (length, 4))
    activity[length // 2 :, 2] = activity[: length // 2, 3] = 0
    rates = tl.cp_to_tensor((None, [*(rng.random((size, 4)) ** 3 for size in shape), activity]))
    if model == "counts":
        return rng.poisson(100 * rates)
    noisy = rates + rng.normal(0, 0.1 * rates.std(), rates.shape)
    return np.where(rng.random(rates.shape) < 0.3, np.nan, noisy) if model == "gaps" else noisy


@all_models
@pytest.mark.parametrize("seed", range(2))
def test_the_fit_is_as_close_as_a_fresh_one_while_patterns_come_and_go(model, seed):
    data, options = changing(model, seed), MODELS[model]
    window, ratios = IncrementalParafac(3, window=8, random_state=seed, **options), []
    for end in range(1, 37):
        window.partial_fit(data[..., end - 1], append=2)
        last = data[..., max(end - 8, 0) : end]
        assert window.shape_ == last.shape
        if end % 4 == 0:
            fresh = sparse_parafac(last, 3, random_state=seed, **options)
            errors = [metrics.relative_error(cp, last, **options) for cp in (window.decomposition_, fresh)]
            assert window.errors_[-1] == pytest.approx(errors[0], rel=0.02)
            ratios.append(errors[0] / errors[1])
    assert np.mean(ratios) < 1.01
    assert window.labels_[2] == range(28, 36)


@given(
    st.integers(0, 2),
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(0, 7), st.booleans(), st.booleans()), min_size=1, max_size=12),
)
def test_the_slices_held_are_the_last_ones_however_they_come(mode, window, calls):
    rng, slices, plain = np.random.default_rng(0), HeldSlices.empty(mode, 3), np.zeros((0, 2, 3))
    for n_slices, is_dense, grows in calls:
        plain = np.pad(plain, [(0, 0), (0, int(grows)), (0, 0)])
        new = rng.integers(3, size=(n_slices, *plain.shape[1:])).astype(float)
        given, before = np.moveaxis(new, 0, mode), pickle.dumps(slices.export())
        earlier = slices
        slices = slices.added(given if is_dense else Entries.of(given), slices.shape[mode], window, "squared")
        assert pickle.dumps(earlier.export()) == before
        plain = np.concatenate([plain, new])
        held = Entries.of(slices.data())
        held = sparse.COO(np.array(held.indices), held.values, held.shape).todense()
        np.testing.assert_array_equal(np.moveaxis(held, mode, 0), plain[-window:])
        assert slices.tensor().squared_norm == np.square(plain[-window:]).sum()
        assert slices.n_dropped == max(len(plain) - window, 0)


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_any_mode_can_slide(kind, mode):
    model = IncrementalParafac(3, window=5, random_state=0)
    for part in np.array_split(X, 4, mode):
        model.partial_fit(kind(part), append=mode)
    assert metrics.relative_error(model.decomposition_, X.take(range(-5, 0), mode)) < 1e-5


def test_fit_keeps_the_last_slices_of_the_last_mode_or_of_the_samples():
    model = IncrementalParafac(3, window=5, random_state=0).fit(X)
    expected = sparse_parafac(X[..., -5:], 3, random_state=0)
    np.testing.assert_allclose(model.decomposition_.to_tensor(), expected.to_tensor(), atol=1e-9)
    assert model.set_params(sample_mode=0).fit(X).shape_ == (5, 13, 12)
    model = IncrementalParafac(3, window=12, random_state=0).fit(X[:10])
    assert model.partial_fit(X[10:], append=0).shape_ == (12, 13, 12)


@all_models
def test_a_saved_window_goes_on_exactly_and_its_file_does_not_grow(model, tmp_path):
    data, path, sizes = changing(model, 0), tmp_path / "model", []
    plain = IncrementalParafac(3, window=4, random_state=0, **MODELS[model]).fit(data[..., :6])
    plain.save(path)
    for end in range(6, 24):
        load(path).partial_fit(data[..., end], append=2).save(path)
        plain.partial_fit(data[..., end], append=2)
        sizes.append(path.stat().st_size)
    assert_same(plain, load(path))
    assert max(sizes) < 1.2 * sizes[0]


def test_a_table_keeps_its_last_labels_and_passes_over_late_rows():
    rows = pd.DataFrame(np.argwhere(X), columns=["a", "b", "week"]).assign(value=X[X != 0])
    rows["week"] = "week " + rows["week"].astype(str)
    model = IncrementalParafac(3, window=4, modes=["a", "b", "week"], value="value", random_state=0)
    for _, week in rows.groupby("week", sort=False):
        model.partial_fit(week[::2]).partial_fit(week[1::2])
    model = pickle.loads(pickle.dumps(model.partial_fit(rows[rows["week"] == "week 0"])))
    assert model.labels_[2] == ["week 8", "week 9", "week 10", "week 11"]
    is_held = rows["week"].isin(model.labels_[2])
    np.testing.assert_allclose(model.predict(rows), rows["value"] * is_held, atol=1e-4)


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_accumulate_corrects_the_window(kind):
    wrong = np.zeros((14, 13, 5))
    wrong[3, 4, 2] = 1e6
    model = IncrementalParafac(3, window=5, random_state=0).fit(kind(X[..., :5] + wrong))
    model.partial_fit(kind(-wrong), accumulate=True)
    assert metrics.relative_error(model.decomposition_, X[..., :5]) < 1e-4


@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_slices_of_any_magnitude_leave_no_trace(non_negative, seed):
    rng, data = np.random.default_rng(seed), low_rank((9, 8, 6), 2, positive=True)
    data += rng.normal(0, 0.1 * data.std(), data.shape)
    model = IncrementalParafac(2, window=3, non_negative=non_negative, random_state=0)
    for scale in 10.0 ** rng.uniform(-99, 99, 12):
        model.partial_fit(scale * rng.random((9, 8)) * (rng.random((9, 8)) < 0.3), append=2)
        assert np.isfinite(model.decomposition_.weights).all()
    for at in range(3):
        model.partial_fit(data[..., at], append=2)
    fresh = IncrementalParafac(**model.get_params()).fit(data[..., :3])
    assert model.errors_[-1] < 1.01 * fresh.errors_[-1]


@settings(max_examples=10)
@given(st.booleans(), st.sampled_from([np.asarray, sparse.COO]))
def test_a_window_recovers_from_silence(non_negative, kind):
    data = low_rank((9, 8, 6), 2, positive=True)
    model = IncrementalParafac(2, window=3, non_negative=non_negative, random_state=0)
    for part in 0 * data, data, 0 * data:
        for at in range(6):
            model.partial_fit(kind(part[..., at]), append=2)
        np.testing.assert_allclose(model.decomposition_.to_tensor(), part[..., 3:], atol=1e-3)


@pytest.mark.parametrize(
    ("params", "data", "options", "message"),
    [
        ({}, X, {}, "append=2 for new slices"),
        ({}, X, {"accumulate": True}, r"of shape \(14, 13, 5\)"),
        ({}, X, {"append": 0}, "slides along mode 2"),
        ({}, X[:5], {"append": 2}, "smaller in mode 0"),
        ({}, X * np.nan, {"append": 2}, "absent='missing'"),
        ({"window": 6}, X, {"append": 2}, "window has been changed"),
        ({"window": 0}, X, {"append": 2}, "window must be at least 1"),
        ({"forgetting": 0.9}, X, {"append": 2}, "window and forgetting"),
        ({"solver": "inparten2"}, X, {"append": 2}, "'inparten2' cannot be combined with window"),
    ],
)
def test_a_refused_call_changes_nothing(params, data, options, message):
    model = IncrementalParafac(3, window=5, random_state=0).fit(X).set_params(**params)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(data, **options)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_a_file_whose_window_is_damaged_is_refused(kind, tmp_path):
    IncrementalParafac(3, window=4).fit(kind(X)).save(path := tmp_path / "model")
    content = read_archive(path)
    for name, array in content["arrays"].items():
        edits = [array[1:], array + 100 if array.dtype.kind == "i" else array * np.nan]
        for edit in edits + [0 * array] * (name == "window_slots"):
            write_archive(path, content | {"arrays": content["arrays"] | {name: edit}})
            with pytest.raises(ValueError, match="damaged"):
                load(path)
