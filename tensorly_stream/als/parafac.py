"""The static decomposition."""

from collections.abc import Hashable, Sequence
from typing import Any

from tensorly_stream._core.backend import dtype_of, to_cp
from tensorly_stream._core.checks import (
    check_flag,
    check_int,
    check_random_state,
    check_rank,
    check_tol,
)
from tensorly_stream._inputs.tensors import new_schema
from tensorly_stream.als.algebra import normalize
from tensorly_stream.als.sources import opened
from tensorly_stream.als.static import check_start, fit


def sparse_parafac(
    X: Any,
    rank: int,
    *,
    modes: Sequence[Hashable] | None = None,
    value: Hashable | None = None,
    n_iter_max: int = 100,
    tol: float | None = 1e-8,
    init: Any = "svd",
    non_negative: bool = False,
    random_state: Any = None,
    verbose: int = 0,
    return_errors: bool = False,
) -> Any:
    """Decompose a tensor by alternating least squares, without ever making it dense.

    From the same start, the result is that of TensorLy's ``parafac``. A cell with no entry is zero.

    Parameters
    ----------
    X : sparse array, dense tensor, table or Spark DataFrame
        Of order 2 or more. A Spark DataFrame is processed on its cluster.
    rank : int
        The number of components.
    modes : list of column names, optional
        For a table, its categorical columns. Each factor has a row per label, in sorted order.
    value : column name, optional
        For a table, its numeric column; by default each row counts as 1. Rows of one cell add up.
    n_iter_max : int, default 100
        The most sweeps over all modes.
    tol : float or None, default 1e-8
        Stop once a sweep changes the relative error by less than this. 0 or None never stops early.
    init : "svd", "random" or CPTensor, default "svd"
        "svd" estimates each unfolding's leading singular vectors from a random sketch.
    non_negative : bool, default False
        Keep every factor non-negative, by coordinate descent (HALS).
    random_state : int, Generator or RandomState, optional
    verbose : int, default 0
        If not 0, show a progress bar.
    return_errors : bool, default False
        Also return the relative error after each sweep.

    Returns
    -------
    cp : CPTensor
        In the active backend, with unit-norm columns and the scale in its weights.
    errors : list of float
        Only with `return_errors`.

    Examples
    --------
    >>> trips = {"rider": ["ann", "bo", "bo"], "stop": ["A", "A", "B"]}
    >>> sparse_parafac(trips, 1, modes=["rider", "stop"], random_state=0).weights.round(3)
    array([1.618])
    """
    rank, n_iter_max, tol = check_rank(rank), check_int(n_iter_max, "n_iter_max", 0), check_tol(tol)
    non_negative = check_flag(non_negative, "non_negative")
    return_errors = check_flag(return_errors, "return_errors")
    rng = check_random_state(random_state)
    with opened(X, new_schema(modes, value), rank) as (tensor, shape, _):
        start = check_start(init, shape, rank, non_negative)
        factors, errors = fit(tensor, shape, rank, start, n_iter_max, tol, non_negative, rng, bool(verbose))
    del tensor
    weights, factors = normalize(factors)
    cp = to_cp(weights, factors, dtype_of(X))
    return (cp, errors) if return_errors else cp
