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
from tensorly_stream._core.kinds import (
    MISSING,
    NO_OBSERVATION,
    POISSON,
    SQUARED,
    check_has_values,
    check_kind,
)
from tensorly_stream._inputs.gaps import marks_gaps
from tensorly_stream._inputs.tensors import new_schema
from tensorly_stream.als.algebra import normalize
from tensorly_stream.als.sources import opened
from tensorly_stream.als.static import check_start, fit
from tensorly_stream.losses import engine
from tensorly_stream.losses.sources import opened_cells


def sparse_parafac(
    X: Any,
    rank: int,
    *,
    modes: Sequence[Hashable] | None = None,
    value: Hashable | None = None,
    loss: str = "squared",
    absent: str = "zero",
    mask: Any = None,
    n_iter_max: int = 100,
    tol: float | None = 1e-8,
    init: Any = "svd",
    non_negative: bool = False,
    random_state: Any = None,
    verbose: int = 0,
    return_errors: bool = False,
) -> Any:
    """Decompose a tensor without ever making it dense.

    By default this is alternating least squares, a cell with no entry is zero, and from the same start the result
    is that of TensorLy's ``parafac``. For ratings and readings, pass ``absent="missing"``; for counts,
    ``loss="poisson"``. Both learn their own regularisation.

    Parameters
    ----------
    X : sparse array, dense tensor, table or Spark DataFrame
        Of order 2 or more. A large Spark DataFrame is processed on its cluster.
    rank : int
        The number of components.
    modes : list of column names, optional
        For a table, its categorical columns. Each factor has a row per label, in sorted order.
    value : column name, optional
        For a table, its numeric column; by default each row counts as 1. Rows of one cell add up.
    loss : {"squared", "poisson"}, default "squared"
        "poisson" is for counts. Its factors are non-negative, and it refuses negative values.
    absent : {"zero", "missing"}, default "zero"
        With "missing", only cells with an entry count: 0 is an observation, NaN is none, and the entries of one
        cell are averaged. A slice without any gets the average row. Components that the data does not support get
        weight 0. A `mask`, a masked array and a sparse array whose fill value is NaN all imply it.
    mask : dense or sparse tensor of the shape of `X`, optional
        As in TensorLy: 1 where a cell is observed, and 0 where it is missing.
    n_iter_max : int, default 100
        The most sweeps over all modes.
    tol : float or None, default 1e-8
        Stop once a sweep changes the relative error by less than this; for the two other models, the
        log-likelihood per observation. 0 or None never stops early.
    init : "svd", "random" or CPTensor, default "svd"
        "svd" estimates each unfolding's leading singular vectors from a random sketch. The two other
        models take either word for a random start of their own.
    non_negative : bool, default False
        Keep every factor non-negative, by coordinate descent (HALS).
    random_state : int, Generator or RandomState, optional
    verbose : int, default 0
        If not 0, show a progress bar.
    return_errors : bool, default False
        Also return the relative error after each sweep. With "missing", it is over the observed cells; with
        "poisson", it is the root of the deviance over that of a constant tensor.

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
    kind, schema = check_kind(loss, absent, mask is not None or marks_gaps(X)), new_schema(modes, value)
    check_has_values(kind, schema is None or value is not None)
    if kind == SQUARED:
        with opened(X, schema, rank) as (tensor, shape, _):
            start = check_start(init, shape, rank, non_negative)
            factors, errors = fit(
                tensor, shape, rank, start, n_iter_max, tol, non_negative, rng, bool(verbose)
            )
        del tensor
    else:
        with opened_cells(X, schema, rank, kind, mask=mask) as (cells, shape, _):
            start, errors = check_start(init, shape, rank, non_negative or kind == POISSON), []
            if kind == MISSING and not len(cells.used[0]):
                raise ValueError(NO_OBSERVATION)
            options = n_iter_max, tol, non_negative, rng, bool(verbose), errors if return_errors else None
            factors = engine.decompose(kind, cells, shape, rank, start, *options)
        del cells
    weights, factors = normalize(factors)
    cp = to_cp(weights, factors, dtype_of(X))
    return (cp, errors) if return_errors else cp
