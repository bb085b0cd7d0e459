import copy
import datetime as dt
import multiprocessing
import os
import time
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import load
from tensorly_stream._core.archive import read_archive, write_archive
from tensorly_stream.continuous import persistence
from tests.estimators.common import EARLY, EVENTS, LATE, assert_same, both_estimators, continuous, parts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@both_estimators
def test_a_loaded_model_goes_on_exactly(make, path):
    model = make().fit(EARLY[:500]).partial_fit(EARLY[500:])
    model.set_params(rank=5).save(path)
    loaded = load(str(path))
    assert repr(loaded) == repr(model)
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()
    assert_same(*(each.set_params(rank=3).partial_fit(LATE) for each in (loaded, model)))
    assert_same(*(each.set_params(rank=5).fit(LATE) for each in (loaded, model)))


@both_estimators
def test_parameters_of_every_type(make, path, backend):
    start = make().fit(EARLY).decomposition_
    model = make(
        init=start, modes=pd.Index(make().modes), rank=np.int64(3), random_state=np.random.default_rng(1)
    )
    model.save(path)
    loaded = load(path)
    np.testing.assert_equal(parts(loaded.init), parts(start))
    assert_same(loaded.fit(EARLY), model.fit(EARLY))


@both_estimators
@pytest.mark.parametrize(
    "label", [lambda n: (n, "x"), lambda n: UUID(int=n), lambda n: dt.date(2020, 1, n + 1)]
)
def test_labels_keep_their_type(make, path, label):
    events = EVENTS.assign(item=[label(item) for item in EVENTS["item"]])
    model = make().fit(events[:900])
    model.save(path)
    assert_same(load(path).partial_fit(events[900:]), model.partial_fit(events[900:]))


def test_the_clock_keeps_its_zone(path):
    events = EVENTS.assign(time=EVENTS["time"].dt.tz_localize("Asia/Kolkata"))
    model = continuous(period=dt.timedelta(1)).fit(events)
    model.save(path)
    assert (repr(load(path).time_), load(path).period) == (repr(model.time_), dt.timedelta(1))


@both_estimators
def test_a_wrong_array_is_refused(make, path):
    """The digest is renewed here, so this tests what stands between a file and the unchecked kernels."""
    model = make().fit(EARLY[:500]).partial_fit(EARLY[500:])
    model.save(path)
    content = read_archive(path)
    assert content["arrays"]
    for name, array in content["arrays"].items():
        edits = [array[None], np.zeros(array.shape, np.float16)]
        if array.size and array.dtype.kind == "f":
            edits.append(np.full_like(array, np.nan))
        if array.size and name.endswith("indices"):
            edits += [array + 10**9, array - 10**9]
        for edit in edits:
            write_archive(path, content | {"arrays": content["arrays"] | {name: edit}})
            with pytest.raises(ValueError, match="damaged"):
                load(path)


@pytest.mark.parametrize("data", [b"", b"user,item\n", b"\x80\x04N."])
def test_a_foreign_file_is_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match="not a file written by save"):
        load(path)


def _save_for_ever(models, path, saving):
    while True:
        for model in models:
            model.save(path)
            saving.send(True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a fresh interpreter for each kill would be slow")
@pytest.mark.filterwarnings("ignore:.*fork")
@both_estimators
def test_a_kill_during_save_leaves_a_file_that_loads(make, path):
    models = [make().fit(EARLY)]
    models.append(copy.copy(models[0]).partial_fit(LATE))
    context = multiprocessing.get_context("fork")
    for delay in np.random.default_rng(0).uniform(0, 0.02, 12):
        ours, theirs = context.Pipe()
        child = context.Process(target=_save_for_ever, args=(models, path, theirs), daemon=True)
        child.start()
        assert ours.poll(60)
        time.sleep(delay)
        child.kill()
        child.join()
        assert load(path).decomposition_.weights.tolist() in [
            m.decomposition_.weights.tolist() for m in models
        ]


@pytest.mark.parametrize(
    "params", [{}, {"non_negative": True}, {"solver": "sns_rnd+"}, {"solver": "sns_mat"}], ids=str
)
def test_other_code_drops_the_cache_and_goes_on_from_the_durable_part(params, path, monkeypatch):
    model = continuous(**params).fit(EARLY[:500]).partial_fit(EARLY[500::2]).partial_fit(EARLY[801::2])
    model.save(path)
    content = read_archive(path)
    durable = {name: array for name, array in content["arrays"].items() if not name.startswith("cache.")}
    write_archive(path, content | {"arrays": durable})
    monkeypatch.setattr(persistence, "fingerprint", lambda module: "another revision")
    loaded = load(path)
    for ours, theirs in zip(parts(loaded.decomposition_), parts(model.decomposition_), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
    for later in LATE[:0], LATE:
        np.testing.assert_array_equal(*(each.partial_fit_score(later) for each in (loaded, model)))
        assert (loaded.labels_, loaded.time_, loaded.n_events_) == (
            model.labels_,
            model.time_,
            model.n_events_,
        )
        np.testing.assert_array_equal(loaded.window_.todense(), model.window_.todense())
        assert loaded.fitness() == pytest.approx(model.fitness(), abs=0.01)
