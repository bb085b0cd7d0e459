"""CP-ALS of a fixed tensor."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._core.lanes import aligned_zeros, padded
from tensorly_stream.als import kernels
from tensorly_stream.als.sparse import SparseTensor


def normalize(factors: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return weights and unit-norm columns. A column of zeros becomes a constant one, of weight 0."""
    norms = [np.sqrt(np.einsum("ir,ir->r", factor, factor)) for factor in factors]
    units = [factor / np.where(norm > 0, norm, 1.0) for factor, norm in zip(factors, norms, strict=True)]
    for unit, norm in zip(units, norms, strict=True):
        unit[:, norm == 0] = max(len(unit), 1) ** -0.5
    return np.prod(norms, axis=0), units


def decompose(
    indices: np.ndarray,
    values: np.ndarray,
    shape: Sequence[int],
    rank: int,
    *,
    init: str | Sequence[np.ndarray],
    n_iter_max: int,
    tol: float,
    non_negative: bool,
    rng: np.random.Generator,
    verbose: bool = False,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the weights and unit-norm factors of checked entries, given as ``(n, order)`` indices."""
    start = [rng.random((size, rank)) for size in shape] if isinstance(init, str) else init
    if n_iter_max == 0:
        return normalize(start)
    tensor = SparseTensor(list(indices.T), values, shape)
    full = [np.zeros((size, rank)) for size in shape]
    if tensor.squared_norm == 0:
        return normalize(full)
    weights, start = normalize(start)
    start[0] *= weights
    factors = [aligned_zeros((len(used), padded(rank))) for used in tensor.used]
    for factor, given, used in zip(factors, start, tensor.used, strict=True):
        factor[:, :rank] = given[used]
    grams = [factor.T @ factor for factor in factors]
    previous = np.inf
    for _ in range(n_iter_max):
        for mode, factor in enumerate(factors):
            gram = np.prod(grams[:mode] + grams[mode + 1 :], axis=0)
            target = tensor.mttkrp(factors, mode)
            if non_negative:
                kernels.descend(factor, target, gram, 3)
            else:
                scale = np.sqrt(gram.diagonal())
                scale = np.outer(*[np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)] * 2)
                np.matmul(target, np.linalg.pinv(gram * scale, 1e-12, hermitian=True) * scale, out=factor)
            grams[mode] = factor.T @ factor
        error = abs(1 + (np.vdot(gram, grams[-1]) - 2 * np.vdot(target, factor)) / tensor.squared_norm) ** 0.5
        if abs(previous - error) < tol:
            break
        previous = error
    for whole, factor, used in zip(full, factors, tensor.used, strict=True):
        whole[used] = factor[:, :rank]
    return normalize(full)
