"""The estimator for tensors that grow."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any, NamedTuple, Self

import numpy as np

from tensorly_stream._core.checks import check_unchanged
from tensorly_stream._core.estimator import NO_ROWS
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.tensors import Schema, new_schema
from tensorly_stream.incremental import starts, steps
from tensorly_stream.incremental.answers import Answers
from tensorly_stream.incremental.calls import FitCall
from tensorly_stream.incremental.decomposition import Decomposition
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.state import AnyModel, FittedState
from tensorly_stream.models.options import refuse_others

# Arguments of TensorLy's ``parafac`` that belong to a call.
_ELSEWHERE = {
    "mask": "Pass it to fit, partial_fit or transform.",
    "return_errors": "Read errors_ after a call.",
}


class _Checked(NamedTuple):
    """The parameters that last gave settings. While they are the same objects, they need no check."""

    settings: Settings | None
    params: list[Any]


class IncrementalParafac(Answers):
    """CP decomposition of a tensor that grows in any of its modes, or of its last slices.

    It takes sparse arrays, dense tensors, DataArrays, tables and Spark DataFrames, of order 2 or more. A call that
    is refused changes nothing, and calls from several threads are safe.

    Parameters
    ----------
    rank : int
        The number of components.
    loss : {"squared", "poisson"}, default "squared"
    absent : {"zero", "missing"}, default "zero"
        What the data is, as for `sparse_parafac`: "poisson" is for counts, and "missing" for ratings and readings.
        A `mask` in the first call implies "missing".
    window : int, optional
        Hold this many of the last slices, and decompose those alone. They are the slices of the mode that `append`
        grows; after a `fit`, of a tensor's `sample_mode` or else the last mode.
    solver : {"summary", "inparten2"}, default "summary"
        How the default model does without the old entries. "summary" keeps a private model of higher rank, in which
        new patterns can grow until they earn a place among the `rank` that are shown. "inparten2" is the update of
        [1]_, which keeps only those.
    forgetting : float, default 1.0
        Each `partial_fit` first multiplies all earlier values by this number, above 0 and at most 1. With
        ``absent="missing"``, it multiplies their weight.
    modes : list of column names, optional
        The categorical columns of a table. With None, the input is a tensor.
    value : column name, optional
        The numeric column of a table; by default each row counts as 1.
    sample_mode : int or name, optional
        The mode whose slices are samples, for scikit-learn. `transform` and `fit_transform` then return a row for
        each, `partial_fit` appends them, and `score` takes samples that the model has not seen.
    non_negative : bool or list of modes, default False
        Keep every factor non-negative, or those of these modes.
    summary_rank : int, optional
        The rank of the private model; by default ``2 * rank``, rounded up to a multiple of 8, and up to 64 once
        entries come scattered over old slices.
    n_iter_max : int, default 100
        The most sweeps of a fit or of an update.
    tol : "auto", float or None, default "auto"
        When `fit` stops, as for `sparse_parafac`.
    update_tol : float or None, default 0.03
        An update stops once a sweep removes less than this share of its squared error, and with a `window` a
        thirtieth of it. The two other models stop at a thirtieth of it in log-likelihood per observation.
    init : "svd", "random" or CPTensor, default "svd"
        The start of `fit`. A CPTensor may have any number of slices along `sample_mode`, the window, or the only
        mode that is not fixed. If the first call is a `partial_fit` of a tensor of another shape, it stands for all
        slices so far.
    fixed_modes : list of modes, optional
        The modes whose factors stay as `init` has them, in every call. They cannot grow.
    l2_reg : float, default 0
        As in TensorLy, the factors pay this times their squared norms. Only for the default model.
    linesearch : bool, default True
        Extrapolate between the sweeps of `fit`, as `sparse_parafac` does.
    normalize_factors : bool, default True
        With False, the weights are 1 and the factors that are not fixed share each component's scale.
    callback : callable, optional
        Gets a CPTensor and its relative error after each sweep of `fit`, which it stops by returning True, and once
        after each update. `save` leaves it out.
    random_state : int, Generator or RandomState, optional
    verbose : int, default 0
        If not 0, `fit` shows a progress bar.

    References
    ----------
    .. [1] Yang and Yong, "Multi-Aspect Incremental Tensor Decomposition Based on Distributed In-Memory Big
       Data Systems", Journal of Data and Information Science 5(2), 2020, doi:10.2478/jdis-2020-0010.

    Examples
    --------
    >>> model = IncrementalParafac(2, modes=["shop", "item"], value="sales", random_state=0)
    >>> model = model.fit({"shop": ["east", "west"], "item": ["tea", "jam"], "sales": [5, 3]})
    >>> model = model.partial_fit({"shop": ["north"], "item": ["tea"], "sales": [4]})
    >>> model.predict({"shop": ["north"], "item": ["tea"]}).round(3)
    array([4.])
    """

    _checked = _Checked(None, [])

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls.__init__ is IncrementalParafac.__init__:
            others = {name: kwargs[name] for name in kwargs if name not in cls._defaults()}
            for name in others.keys() & _ELSEWHERE:
                raise TypeError(f"{cls.__name__} does not take TensorLy's {name!r}. {_ELSEWHERE[name]}")
            refuse_others(cls.__name__, others)
        return super().__new__(cls)

    def __init__(
        self,
        rank: int,
        *,
        loss: str = "squared",
        absent: str = "zero",
        window: int | None = None,
        solver: str = "summary",
        forgetting: float = 1.0,
        modes: Sequence[Hashable] | None = None,
        value: Hashable | None = None,
        sample_mode: Hashable | None = None,
        non_negative: bool | Collection[Hashable] = False,
        summary_rank: int | None = None,
        n_iter_max: int = 100,
        tol: float | str | None = "auto",
        update_tol: float | None = 0.03,
        init: Any = "svd",
        fixed_modes: Collection[Hashable] | None = None,
        l2_reg: float = 0.0,
        linesearch: bool = True,
        normalize_factors: bool = True,
        callback: Callable[[Any, float], bool | None] | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.rank = rank
        self.loss = loss
        self.absent = absent
        self.window = window
        self.solver = solver
        self.forgetting = forgetting
        self.modes = modes
        self.value = value
        self.sample_mode = sample_mode
        self.non_negative = non_negative
        self.summary_rank = summary_rank
        self.n_iter_max = n_iter_max
        self.tol = tol
        self.update_tol = update_tol
        self.init = init
        self.fixed_modes = fixed_modes
        self.l2_reg = l2_reg
        self.linesearch = linesearch
        self.normalize_factors = normalize_factors
        self.callback = callback
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None, *, mask: Any = None) -> Self:
        """Forget everything and decompose `X`, with the same result as `sparse_parafac`.

        Parameters
        ----------
        X : sparse array, dense tensor, DataArray, table or Spark DataFrame
            A DataArray gives the model its dimensions' names and its coordinates.
        y : None
            Ignored.
        mask : tensor of the shape of `X`, optional
            As in TensorLy: 1 where a cell is observed, and 0 where it is missing.

        Returns
        -------
        self
        """
        with self._lock:
            call = FitCall.check(X, mask, None, False, is_table=self.modes is not None)
            outcome = starts.first(self.get_params(), call, is_partial=False)
            if outcome is None:
                raise ValueError(NO_ROWS)
            self._commit(outcome)
        return self

    def partial_fit(
        self,
        X: Any,
        y: None = None,
        *,
        append: Hashable | None = None,
        accumulate: bool = False,
        mask: Any = None,
    ) -> Self:
        """Take in new entries. On a new model, this is `fit`, unless `init` stands for earlier slices.

        Parameters
        ----------
        X : sparse array, dense tensor, DataArray, table or Spark DataFrame
            A tensor has the grown shape, and holds only entries outside the block seen so far. Rows of a
            table add to their cells, and its new labels get the next rows in sorted order. A DataArray is aligned
            by its coordinates, and appended if those of one dimension are all new.
        y : None
            Ignored.
        append : int or name, optional
            Stack the tensor `X` after the slices of this mode; the other modes may grow too. A single
            slice may leave that mode out; in the first call, `append` must then be its last mode's
            number, such as 2, and not -1.
        accumulate : bool, default False
            Let the tensor `X` add to cells already seen.
        mask : tensor of the shape of `X`, optional
            1 where a cell is observed. The model must be one of missing cells.

        Returns
        -------
        self
        """
        with self._lock:
            state = self._state
            is_table = (self.modes if state is None else state.schema) is not None
            call = FitCall.check(X, mask, append, accumulate, is_table)
            if state is None:
                if outcome := starts.first(self.get_params(), call, is_partial=True):
                    self._commit(outcome)
                return self
            model = self._resumed(state)
            self._commit(steps.following(state, model, call.for_model(state, self.sample_mode)))
            if model.settings.options.callback is not None and self.errors_:
                model.settings.options.callback(self.decomposition_, self.errors_[-1])
        return self

    def fit_transform(self, X: Any, y: Any = None, *, mask: Any = None) -> Any:
        """Call `fit` and return `decomposition_`, as TensorLy does; with a `sample_mode`, ``transform(X)``."""
        with self._lock:
            self.fit(X, mask=mask)
            if self.sample_mode is None:
                return Decomposition(self.decomposition_)
            return self.transform(X, mask=mask)

    def _resumed(self, state: FittedState) -> AnyModel:
        """Return the model under the parameters as they are now."""
        model = state.model
        fitted = state.settings
        params = self.get_params()
        if self._checked.settings is fitted and all(map(is_, params.values(), self._checked.params)):
            return model
        has_gaps = model.kind == MISSING and fitted.absent == "zero"
        settings = Settings.check(params, state.names, has_gaps, self._dtype).for_order(len(model.shape))
        if settings.may_widen:
            settings = replace(settings, summary_rank=max(settings.summary_rank, fitted.summary_rank))
        check_unchanged(
            fitted.lasting() | _columns(state.schema),
            settings.lasting() | _columns(new_schema(self.modes, self.value)),
            "fit, which starts over",
        )
        # A list could be changed in place.
        self._checked = _Checked(
            settings, [copy(value) if isinstance(value, list) else value for value in params.values()]
        )
        return replace(model, settings=settings)

    def _commit(self, outcome: steps.Outcome) -> None:
        """Take the outcome of a call wholly or, if memory runs out, not at all. Signals wait."""
        state = outcome.state
        model = outcome.state.model
        vocabularies = state.schema.labels if state.schema else []
        undoings = [change.undoing() for change in outcome.changes]
        undoings += [partial(labels.truncate, len(labels)) for labels in vocabularies]
        with uninterrupted() if undoings else nullcontext():
            try:
                for labels, new in zip(vocabularies, outcome.new_labels, strict=True):
                    labels.extend(new)
                for change in outcome.changes:
                    change.apply()
                patterns = state.patterns.followed(model.rows, model.shape, outcome.time, outcome.touched)
                state = replace(state, patterns=patterns, n_batches=state.n_batches + 1, errors=model.errors)
                self._state = state
                self._dtype = model.settings.options.dtype
            except BaseException:
                for undo in undoings:
                    undo()
                raise

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self._fitted().export()

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._state = FittedState.restore(meta, arrays)

    def _content(self) -> dict[str, Any]:
        content = super()._content()
        content["params"]["callback"] = None  # A file holds no code.
        return content

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"output": self._sklearn_output_config.get("transform")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_output(transform=state.get("output"))


def _columns(schema: Schema | None) -> dict[str, Any]:
    return {"modes": schema and schema.names, "value": schema and schema.value}
