"""The static decomposition."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from tensorly_stream._core.backend import dtype_of
from tensorly_stream._core.checks import check_flag, check_random_state, check_rank
from tensorly_stream._core.kinds import MISSING, NO_OBSERVATION, SQUARED, check_has_values, check_kind
from tensorly_stream._inputs.gaps import marks_gaps
from tensorly_stream._inputs.tensors import new_schema
from tensorly_stream.models import engine
from tensorly_stream.models.options import check_init, check_options, refuse_others
from tensorly_stream.models.sources import opened
from tensorly_stream.models.squared.static import decompose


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
    tol: float | str | None = "auto",
    init: Any = "svd",
    non_negative: bool | Collection[Hashable] = False,
    fixed_modes: Collection[Hashable] | None = None,
    l2_reg: float = 0.0,
    linesearch: bool = True,
    normalize_factors: bool = True,
    callback: Callable[[Any, float], bool | None] | None = None,
    random_state: Any = None,
    verbose: int = 0,
    return_errors: bool = False,
    **others: Any,
) -> Any:
    """Decompose a tensor without ever making it dense.

    By default this is alternating least squares, and a cell with no entry is zero. With ``linesearch=False``, the
    result from the same start is that of TensorLy's ``parafac``. For ratings and readings, pass
    ``absent="missing"``; for counts, ``loss="poisson"``. Both learn their own regularisation.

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
    tol : "auto", float or None, default "auto"
        "auto" stops once further sweeps would hardly improve the fit; with ``linesearch=False`` it is TensorLy's
        1e-8. A number stops once a sweep changes the relative error by less than that; for the two other models,
        the log-likelihood per observation. 0 or None never stops early.
    init : "svd", "random" or CPTensor, default "svd"
        "svd" estimates each unfolding's leading singular vectors from a random sketch. The two other
        models take either word for a random start of their own.
    non_negative : bool or list of modes, default False
        Keep every factor non-negative, or those of the listed modes, by coordinate descent (HALS). A mode is
        given by its number or its name. With missing cells, it is all modes or none.
    fixed_modes : list of modes, optional
        Keep these factors as `init` has them, which must be a CPTensor. Unlike in TensorLy, any mode can be fixed.
    l2_reg : float, default 0
        Add this times the squared norm of each factor to the squared error. Not for the two other models.
    linesearch : bool, default True
        Extrapolate, which reaches the same fit in far fewer sweeps. The two other models always do.
    normalize_factors : bool, default True
        Return columns of unit norm, with the scale in the weights. Otherwise the weights are 1.
    callback : callable, optional
        Called as ``callback(cp, error)`` with the start and after each sweep. If it returns True after a
        sweep, the fit ends.
    random_state : int, Generator or RandomState, optional
    verbose : int, default 0
        If not 0, show a progress bar.
    return_errors : bool, default False
        Also return the relative error after each sweep. With "missing", it is over the observed cells; with
        "poisson", it is the root of the deviance over that of a constant tensor.
    **others
        Any other argument of TensorLy's ``parafac`` is refused, with what to use instead.

    Returns
    -------
    cp : CPTensor
        In the active backend.
    errors : list of float
        Only with `return_errors`.

    Examples
    --------
    >>> trips = {"rider": ["ann", "bo", "bo"], "stop": ["A", "A", "B"]}
    >>> sparse_parafac(trips, 1, modes=["rider", "stop"], random_state=0).weights.round(3)
    array([1.618])
    """
    refuse_others("sparse_parafac", others)
    rank = check_rank(rank)
    return_errors = check_flag(return_errors, "return_errors")
    rng = check_random_state(random_state)
    kind = check_kind(loss, absent, mask is not None or marks_gaps(X))
    schema = new_schema(modes, value)
    check_has_values(kind, schema is None or value is not None)
    options = check_options(
        kind,
        getattr(X, "dims", ()) if schema is None else schema.names,
        n_iter_max=n_iter_max,
        tol=tol,
        non_negative=non_negative,
        fixed_modes=fixed_modes,
        l2_reg=l2_reg,
        linesearch=linesearch,
        normalize_factors=normalize_factors,
        verbose=verbose,
        callback=callback,
        dtype=dtype_of(X),
    )
    with opened(X, schema, rank, kind, mask=mask) as (data, shape, _):
        options = options.for_order(len(shape))
        start = check_init(init, shape, rank, options)
        if kind == SQUARED:
            factors, errors = decompose(data, shape, rank, start, options, rng)
        elif kind == MISSING and not len(data.used[0]):
            raise ValueError(NO_OBSERVATION)
        else:
            factors, errors = engine.decompose(data, shape, rank, start, options, rng, return_errors)
    del data  # Before the result is made, which lowers the peak of memory.
    cp = options.result(factors)
    return (cp, errors) if return_errors else cp
