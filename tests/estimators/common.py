"""Small models and data for the tests that both estimators must pass."""

import numpy as np
import pytest
import tensorly as tl

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets

MODES = ["user", "item"]


def make_events(n_rows=1500):
    """Return twelve days of events with text and integer labels."""
    events = datasets.make_stream(n_rows, (12, 9), 3, length=12, n_active=4, noise=0.05)
    events = events.rename(columns={"mode_0": "user", "mode_1": "item"})
    return events.assign(user="u" + events["user"].astype(str), day=events["time"].dt.day)


EVENTS = make_events()
EARLY, LATE = EVENTS[:900], EVENTS[900:]


def continuous(**params):
    defaults = {"rank": 3, "period": "1D", "n_periods": 4, "modes": MODES, "random_state": 0}
    return ContinuousCP(**defaults | params)


def incremental(**params):
    return IncrementalParafac(**{"rank": 3, "modes": [*MODES, "day"], "random_state": 0} | params)


both_estimators = pytest.mark.parametrize("make", [continuous, incremental])


def parts(cp):
    return [tl.to_numpy(part) for part in (cp.weights, *cp.factors)]


def assert_same(model, other):
    """Require the same labels and the same bits."""
    assert [list(labels) for labels in model.labels_] == [list(labels) for labels in other.labels_]
    for ours, theirs in zip(parts(model.decomposition_), parts(other.decomposition_), strict=True):
        np.testing.assert_array_equal(ours, theirs)
