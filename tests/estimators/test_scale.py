"""Values at the small end of float64, and compressed tensors."""

import numpy as np
import pytest
import sparse

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, metrics, sparse_parafac

EVENTS = datasets.make_stream(2000, (12, 10), 2, length=15)
COLUMNS = {"modes": ["mode_0", "mode_1"], "value": "value", "random_state": 0}


def continuous(table):
    return ContinuousCP(2, "1D", **COLUMNS).partial_fit(table).fitness()


def incremental(table):
    model = IncrementalParafac(2, **COLUMNS).fit(table[:1000]).partial_fit(table[1000:])
    return metrics.fitness(model.to_frames(), table, value="value")


@pytest.mark.parametrize("fitness", [continuous, incremental])
def test_small_values_fit_as_well_as_any_or_are_refused(fitness):
    assert fitness(EVENTS.assign(value=1e-100)) == pytest.approx(fitness(EVENTS.assign(value=1.0)), abs=0.01)
    with pytest.raises(ValueError, match="too small"):
        fitness(EVENTS.assign(value=1e-200))


def test_no_way_to_start_takes_vanishing_values():
    model, tiny = ContinuousCP(2, "1D", **COLUMNS), np.full((3, 3), -1e-200)
    for call in (
        lambda: model.fit(EVENTS.assign(value=1e-200)),
        lambda: model.update((0, 0), "2024-01-01", 1e-200),
        lambda: sparse_parafac(tiny, 1),
        lambda: IncrementalParafac(1).fit(tiny * 0).partial_fit(sparse.COO(tiny), append=0),
    ):
        with pytest.raises(ValueError, match="too small"):
            call()
    assert not hasattr(model, "time_")


def test_vanishing_values_after_ordinary_ones_count_for_nothing():
    table = EVENTS.assign(value=np.where(EVENTS.index < 1900, 1.0, 1e-200))
    for model in ContinuousCP(2, "1D", **COLUMNS), IncrementalParafac(2, **COLUMNS):
        before = model.fit(table[:1900]).decomposition_.weights
        assert model.partial_fit(table[1900:]).decomposition_.weights == pytest.approx(before, rel=0.3)


@pytest.mark.parametrize("axes", [(0,), (2,), (1, 3), (0, 1, 2)])
def test_a_compressed_tensor_is_read_as_its_entries(axes):
    tensor = sparse.random((3, 4, 5, 6), 0.3, random_state=0)
    cp = sparse_parafac(tensor, 2, random_state=0)
    assert metrics.fitness(cp, sparse.GCXS(tensor, compressed_axes=axes)) == metrics.fitness(cp, tensor)
