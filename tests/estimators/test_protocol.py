"""The habits of scikit-learn and TensorLy, which both estimators share."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorly as tl
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted
from tensorly.cp_tensor import CPTensor

from tests.estimators.common import EARLY, EVENTS, LATE, assert_same, both_estimators, parts
from tests.inputs.kinds import KINDS

pytestmark = both_estimators


def test_the_constructor_only_stores(make):
    model = make(rank="many")
    assert model.get_params()["rank"] == "many"
    assert model.set_params(rank=2) is model
    assert model.fit(EARLY, None).decomposition_.rank == 2
    with pytest.raises(ValueError, match="no parameter 'rnak'"):
        model.set_params(rank=5, rnak=5)
    assert model.rank == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rank", rank) for rank in (0, 3.0, True, 10**6)),
        *(("solver", "best"), ("random_state", "seed"), ("non_negative", "no"), ("init", "zeros")),
        *(("n_iter_max", -1), ("tol", -1), ("modes", ["user", "user"])),
    ],
)
def test_a_bad_parameter_is_named(make, name, value):
    for method in ("fit", "partial_fit"):
        with pytest.raises((TypeError, ValueError), match=name):
            getattr(make(**{name: value}), method)(EARLY)


def test_clone_and_check_is_fitted(make):
    model = make().partial_fit(EARLY)
    check_is_fitted(model)
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        check_is_fitted(twin)


def test_use_before_fitting_says_so(make):
    model = make()
    for use in (model.to_frames, model.describe, lambda: model.predict(EARLY), lambda: model.labels_):
        with pytest.raises(NotFittedError, match="not fitted"):
            use()
    assert not hasattr(model, "decomposition_")


def test_pipeline(make):
    pipeline = make_pipeline(FunctionTransformer(lambda table: table.dropna()), make())
    pipeline.fit(EARLY.reindex([*EARLY.index, -1]).astype({"user": object}))
    np.testing.assert_array_equal(pipeline.predict(EARLY[-5:]), make().fit(EARLY).predict(EARLY[-5:]))


def test_fit_resets(make):
    model = make().fit(LATE)
    cp = model.fit_transform(EARLY)
    assert_same(model, make().fit(EARLY))
    np.testing.assert_array_equal(cp.weights, model.decomposition_.weights)


@pytest.mark.parametrize("seed", [np.int64, np.random.default_rng, np.random.RandomState])
def test_every_kind_of_seed_repeats(make, seed):
    assert_same(*(make(random_state=seed(7)).fit(EARLY).partial_fit(LATE) for _ in range(2)))


@pytest.mark.parametrize("convert", KINDS.values(), ids=KINDS)
def test_every_kind_of_table_gives_the_same_model(make, convert):
    model = make().fit(convert(EARLY)).partial_fit(convert(LATE))
    assert_same(model, make().fit(EARLY).partial_fit(LATE))


def test_input_is_left_alone(make):
    events = EVENTS.assign(amount=2.0)[::-1]
    columns = {name: np.array(events[name]) for name in events}
    for column in columns.values():
        column.flags.writeable = False
    assert_same(make(value="amount").partial_fit(columns), make(value="amount").partial_fit(events))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("column", "bad"), [("amount", np.inf), ("item", None), ("item", "7")])
def test_a_refused_call_changes_nothing(make, method, column, bad):
    early, late = EARLY.assign(amount=1.0), LATE.assign(amount=1.0)
    spoilt = late.assign(user="new").astype({column: object})
    spoilt.loc[1499, column] = bad
    model = make(value="amount").fit(early)
    with pytest.raises((TypeError, ValueError), match=rf"'{column}', row 599 \(index 1499\)"):
        getattr(model, method)(spoilt)
    assert_same(model.partial_fit(late), make(value="amount").fit(early).partial_fit(late))


def test_the_decomposition_is_fresh_and_in_the_active_backend(make, backend):
    model = make().fit(EARLY)
    cp, spoilt = model.decomposition_, model.decomposition_
    assert isinstance(cp, CPTensor)
    assert all(tl.is_tensor(part) and part.dtype == tl.backend.float64 for part in (cp.weights, *cp.factors))
    assert tuple(tl.cp_to_tensor(cp).shape) == cp.shape
    before = copy.deepcopy(parts(cp))
    for factor in before[1:]:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    spoilt.weights[:] = spoilt.factors[0][:] = 0
    assert_same(model.partial_fit(LATE), make().fit(EARLY).partial_fit(LATE))
    np.testing.assert_equal(parts(cp), before)
    assert tl.get_backend() == backend


def test_init_from_any_backend(make, backend):
    start = make().fit(EARLY).decomposition_
    before = copy.deepcopy(parts(start))
    resumed = make(init=start, n_iter_max=1, random_state=1).fit(EARLY).decomposition_
    expected = tl.cp_to_tensor(start)
    assert tl.norm(tl.cp_to_tensor(resumed) - expected) < 0.05 * tl.norm(expected)
    np.testing.assert_equal(parts(start), before)
    with pytest.raises(ValueError, match="init"):
        make(init=start, rank=2).fit(EARLY)


def test_frames_and_description(make):
    model = make().fit(EVENTS)
    weights, frames = model.to_frames()
    np.testing.assert_equal([weights, *(frame.to_numpy() for frame in frames)], parts(model.decomposition_))
    assert (frames[0].index.name, list(frames[0].index)) == ("user", list(model.labels_[0]))
    table = model.describe(top=2)
    assert table["weight"].tolist() == sorted(weights, reverse=True)
    for component, row in table.iterrows():
        assert row["user"] == frames[0][component].abs().nlargest(2).index.tolist()
        activity = frames[-1][component].abs()
        assert row["recent"] == pytest.approx(activity.iloc[-1] / activity.mean())


def test_repr(make):
    model = make()
    unfitted = repr(model)
    assert unfitted.startswith(f"{type(model).__name__}(rank=3, ")
    assert "solver" not in unfitted
    assert repr(model.fit(EARLY)).startswith(f"{unfitted}  # ")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m, 0))])
def test_a_copy_goes_on_alone_and_exactly(make, duplicate):
    model = duplicate(make()).fit(EARLY)
    twin = duplicate(model)
    assert_same(model.partial_fit(LATE), twin.partial_fit(LATE))


def test_one_thread_reads_while_another_writes(make):
    def write(model):
        for start in range(0, len(LATE), 40):
            model.partial_fit(LATE[start : start + 40])
        return model

    model = make().fit(EARLY)
    with ThreadPoolExecutor(2) as pool:
        writing, separate = pool.submit(write, model), pool.submit(write, make().fit(EARLY))
        while not writing.done():
            assert np.isfinite(copy.copy(model).describe()["weight"]).all()
            assert np.isfinite(model.predict(EARLY[-5:])).all()
    assert_same(writing.result(), separate.result())


def _go_on(model, pipe):
    pipe.send(model.partial_fit(LATE))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_a_child_process_goes_on_even_if_a_thread_held_the_model(make, method):
    model, held = make().fit(EARLY), threading.Event()
    expected = copy.copy(model).partial_fit(LATE)

    def hold():
        with model._lock:
            held.set()
            time.sleep(0.2)

    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    threading.Thread(target=hold).start()
    held.wait()
    child = context.Process(target=_go_on, args=(model, theirs), daemon=True)
    child.start()
    theirs.close()
    assert ours.poll(120)
    assert_same(ours.recv(), expected)
    child.join()


def test_fitting_imports_nothing_optional(make):
    make().fit(EARLY)
    script = f"""
import sys, pickle, tensorly_stream, tensorly_stream.plotting
model, events = pickle.load(sys.stdin.buffer)
model.fit(events)
print(sorted({ {"sklearn", "matplotlib", "polars", "pyspark", "torch"} } & set(sys.modules)))
"""
    data = pickle.dumps((make(), EARLY))
    assert subprocess.check_output([sys.executable, "-c", script], input=data).strip() == b"[]"


@pytest.mark.parametrize(
    "change", [{"rank": 2}, {"non_negative": True}, {"modes": ["item", "user"]}, {"value": "item_count"}]
)
def test_a_change_that_an_update_cannot_follow_is_refused(make, change):
    model, (name,) = make().fit(EARLY), change
    before = model.get_params()
    with pytest.raises(ValueError, match=f"{name} has been changed.*call (re)?fit"):
        model.set_params(**change).partial_fit(LATE)
    assert_same(model.set_params(**before).partial_fit(LATE), make().fit(EARLY).partial_fit(LATE))


def test_fitting_no_rows_is_refused_and_keeps_the_model(make):
    model = make().fit(EARLY)
    with pytest.raises(ValueError, match="no rows"):
        model.fit_transform(EARLY[:0])
    assert_same(model, make().fit(EARLY))
