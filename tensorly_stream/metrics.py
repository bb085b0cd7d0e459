"""How well a CP decomposition fits a tensor."""

from typing import Any

import numpy as np
import sparse
import tensorly as tl


def relative_error(cp: Any, X: Any) -> float:
    """Return the norm of the residual over that of `X`."""
    X = X.asformat("coo") if isinstance(X, sparse.SparseArray) else sparse.COO(tl.to_numpy(X))
    weights, factors = tl.to_numpy(cp[0]), [tl.to_numpy(factor) for factor in cp[1]]
    values = X.data.astype(float)
    rows = np.prod([factor[index] for factor, index in zip(factors, X.coords, strict=True)], axis=0)
    model = weights @ np.prod([factor.T @ factor for factor in factors], axis=0) @ weights
    norm = values @ values
    return float(np.sqrt(max(norm - 2 * values @ rows @ weights + model, 0) / norm)) if norm else np.nan


def fitness(cp: Any, X: Any) -> float:
    """Return one minus the relative error."""
    return 1 - relative_error(cp, X)
