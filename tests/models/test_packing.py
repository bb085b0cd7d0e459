"""Sorting entries into cells, against plain NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorly_stream.models.packing import sorted_cells


@given(st.lists(st.sampled_from([1, 3, 1000, 2**31]), min_size=1, max_size=6), st.integers(0, 200))
def test_cells_are_sorted_and_summed_however_wide_their_keys(sizes, n):
    rng = np.random.default_rng(n)
    columns = [rng.choice([0, size // 2, size - 1], n).astype(np.uint32) for size in sizes]
    values = rng.integers(1, 9, n).astype(float)
    cells, inverse = np.unique(np.stack(columns), axis=1, return_inverse=True)
    found, sums = sorted_cells(columns, values, sizes)
    np.testing.assert_array_equal(found, cells)
    np.testing.assert_array_equal(sums, np.bincount(inverse.ravel(), values))
