"""The product of the rows that a cell names, from which the Poisson model and that of missing cells make all sums."""

from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.lanes import load


@inlined
def cell_product(rows: np.ndarray, ids: np.ndarray, cell: Any, n_modes: int, column: int, lanes: int) -> Any:
    """Return the element-wise product of ``rows[ids[cell, :n_modes]]``, in `lanes` columns from `column` on."""
    product = load(rows, ids[cell, 0], column, lanes)
    for mode in range(np.uint64(1), np.uint64(n_modes)):
        product *= load(rows, ids[cell, mode], column, lanes)
    return product
