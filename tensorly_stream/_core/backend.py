"""The edge to TensorLy's backends. All state inside the package is NumPy's float64."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorly as tl
from tensorly.cp_tensor import CPTensor

from tensorly_stream._core.checks import check_dense_size


def to_numpy(tensor: Any) -> np.ndarray:
    """Return a tensor of any backend, on any device, as an array that may share its memory."""
    if isinstance(tensor, np.ndarray | list | tuple):
        return np.asarray(tensor)
    if hasattr(tensor, "detach"):  # PyTorch, whichever backend is active.
        tensor = tensor.detach().cpu()
        # NumPy has no bfloat16.
        return np.asarray(tensor.float() if "bfloat" in str(tensor.dtype) else tensor)
    return np.asarray(tl.to_numpy(tensor) if tl.is_tensor(tensor) else tensor)


def dtype_of(X: Any) -> str:
    """Name the precision that results for `X` are given in: as in TensorLy, a float32 tensor keeps its own."""
    # On a table, an attribute could be a column.
    dtype = getattr(X, "dtype", None) if not hasattr(type(X), "columns") else None
    return "float32" if str(getattr(dtype, "name", dtype)) in ("float32", "torch.float32") else "float64"


def to_backend(array: np.ndarray, dtype: str = "float64", *, is_fresh: bool = False) -> Any:
    """Return a copy of `array` in the active backend. One that `is_fresh` has no other owner, and may serve itself."""
    if is_fresh and tl.get_backend() == "numpy":
        return np.ascontiguousarray(array, dtype)
    return tl.tensor(np.ascontiguousarray(array), dtype=getattr(tl.backend, dtype))


def to_cp(weights: np.ndarray, factors: Sequence[np.ndarray], dtype: str = "float64") -> CPTensor:
    """Return a CPTensor in the active backend that shares nothing with its arguments."""
    return CPTensor((to_backend(weights, dtype), [to_backend(factor, dtype) for factor in factors]))


def to_xarray(tensor: Any, axes: Sequence[tuple[Hashable, Sequence[Any]]]) -> Any:
    """Return a sparse tensor as a dense DataArray, given each mode's name and labels."""
    import xarray

    check_dense_size(tensor.shape, "Use the sparse window_ and labels_.")
    coords = {name: pd.Index(labels, name=name, tupleize_cols=False) for name, labels in axes}
    return xarray.DataArray(tensor.todense(), coords, list(coords))


def from_cp(cp: Any, name: str = "cp") -> tuple[np.ndarray, list[np.ndarray]]:
    """Return checked float64 copies of the weights and factors of a CPTensor, or of such a pair."""
    try:
        weights, factors = cp
        factors = [_real(factor) for factor in factors]
        weights = np.ones(factors[0].shape[-1]) if weights is None else _real(weights)
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            f"{name} must be a CPTensor or a pair (weights, factors) of real arrays, not {type(cp).__name__}."
        ) from error
    if weights.ndim != 1 or any(factor.shape[1:] != weights.shape for factor in factors):
        raise ValueError(
            f"Each factor of {name} must be a matrix with one column per weight, but the weights have shape "
            f"{weights.shape} and the factors {[factor.shape for factor in factors]}."
        )
    if not all(np.isfinite(part).all() for part in (weights, *factors)):
        raise ValueError(f"{name} holds NaN or infinite numbers; pass finite weights and factors.")
    return weights, factors


def check_init(init: Any, shape: Sequence[int], rank: int, *, non_negative: bool = False) -> list[np.ndarray]:
    """Return the factors of a user's starting CPTensor, its weights multiplied into the last one."""
    weights, factors = from_cp(init, "init")
    if len(weights) != rank:
        raise ValueError(f"init has {len(weights)} components, but rank is {rank}; make them equal.")
    found = tuple(len(factor) for factor in factors)
    if found != tuple(shape):
        raise ValueError(
            f"init has shape {found}, but the data has shape {tuple(map(int, shape))}; "
            "give each factor one row per label or index of its mode."
        )
    if non_negative and any((part < 0).any() for part in (weights, *factors)):
        raise ValueError("init has negative numbers, but non_negative=True; pass a non-negative init.")
    factors[-1] *= weights
    return factors


def _real(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "todense"):  # As TensorLy's sparse backend holds factors.
        tensor = np.asarray(tensor.todense())
    return to_numpy(tensor).astype(np.float64, order="C", casting="same_kind")
