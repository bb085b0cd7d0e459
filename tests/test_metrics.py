"""Fitness and relative error, against the dense formula."""

import numpy as np
import pandas as pd
import pytest
import sparse
import tensorly as tl

from tensorly_stream import IncrementalParafac, metrics
from tests.estimators.common import EVENTS, continuous

X = sparse.random((9, 8, 7), density=0.05, random_state=0)
CP = tl.random.random_cp(X.shape, 3, random_state=0, normalise_factors=False)
ERROR = np.linalg.norm(X.todense() - tl.cp_to_tensor(CP)) / np.linalg.norm(X.data)


@pytest.mark.parametrize("data", [X, X.todense(), X.asformat("gcxs")])
def test_equals_the_dense_formula(data, backend):
    factors = [tl.tensor(factor) for factor in CP.factors]
    assert metrics.relative_error((None, factors), data) == pytest.approx(ERROR)
    assert metrics.fitness(CP, data) == pytest.approx(1 - ERROR)


def test_a_table_is_matched_by_its_labels_and_unknown_ones_count_as_error():
    table = pd.DataFrame(X.coords.T, columns=["a", "b", "c"]).assign(x=X.data)
    frames = [
        pd.DataFrame(factor).rename_axis(name)[::-1] for name, factor in zip("abc", CP.factors, strict=True)
    ]
    assert metrics.relative_error((CP.weights, frames), table, value="x") == pytest.approx(ERROR)
    table.loc[len(table)] = [-1, 0, 0, 3.0]
    norm = X.data @ X.data
    expected = np.sqrt((ERROR**2 * norm + 9) / (norm + 9))
    assert metrics.relative_error((CP.weights, frames), table, value="x") == pytest.approx(expected)
    with pytest.raises(TypeError, match="to_frames"):
        metrics.fitness(CP, table)


def test_a_tensor_of_zeros_has_no_fitness():
    assert np.isnan(metrics.fitness(CP, sparse.zeros(X.shape)))


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="must be equal"):
        metrics.fitness(CP, X[1:])


def test_a_table_is_read_with_the_value_column_of_the_model():
    table = {"user": [*"aabb"], "item": [*"xyxy"], "stars": [1, 2, 2, 4]}
    model = IncrementalParafac(1, modes=["user", "item"], value="stars", random_state=0).fit(table)
    assert metrics.fitness(model.to_frames(), table) == pytest.approx(1)


def test_the_frames_of_a_window_are_not_matched_with_raw_times():
    with pytest.raises(ValueError, match=r"model.fitness\(\)"):
        metrics.fitness(continuous().fit(EVENTS).to_frames(), EVENTS)
