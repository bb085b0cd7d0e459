"""The estimator for tensors that grow."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from tensorly_stream._core.backend import dtype_of, to_backend
from tensorly_stream._core.checks import (
    check_flag,
    check_int,
    check_random_state,
    check_size,
    check_unchanged,
)
from tensorly_stream._core.estimator import NO_ROWS, Estimator
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED, check_has_values, check_kind, check_solver
from tensorly_stream._inputs.gaps import marks_gaps
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tensors import Schema, is_spark, is_tensor, new_schema
from tensorly_stream.als.algebra import normalize
from tensorly_stream.als.loop import Tensor
from tensorly_stream.als.static import check_start
from tensorly_stream.incremental import queries
from tensorly_stream.incremental.counts import CountLedger
from tensorly_stream.incremental.decomposition import Decomposition
from tensorly_stream.incremental.growth import (
    check_first_append,
    check_mode,
    first_slice,
    grown_shape,
    overlap_error,
)
from tensorly_stream.incremental.ledger import Ledger
from tensorly_stream.incremental.model import Model, Settings
from tensorly_stream.incremental.observations import ObservationLedger
from tensorly_stream.incremental.outliers import guarded
from tensorly_stream.incremental.queries import AnyModel
from tensorly_stream.incremental.update import Step, next_step, starter

_LEDGERS: dict[str, type[Ledger]] = {POISSON: CountLedger, MISSING: ObservationLedger}
_FIXED = "rank", "loss", "absent", "solver", "summary_rank", "non_negative"


class IncrementalParafac(Estimator):
    """CP decomposition of a tensor that grows in any of its modes, updated without the old entries.

    It takes sparse arrays, dense tensors, tables and Spark DataFrames, of order 2 or more. A call that is
    refused changes nothing, and calls from several threads are safe.

    Parameters
    ----------
    rank : int
        The number of components.
    loss : {"squared", "poisson"}, default "squared"
    absent : {"zero", "missing"}, default "zero"
        What the data is, as for `sparse_parafac`: "poisson" is for counts, and "missing" for ratings and readings.
        Either keeps sums for each slice in place of the old entries, and "inparten2" refuses both.
    solver : {"summary", "inparten2"}, default "summary"
        "summary" keeps a private model of higher rank, in which new patterns can grow until they earn a
        place among the `rank` that are shown. "inparten2" is the update of [1]_, which keeps only those.
    forgetting : float, default 1.0
        Each `partial_fit` first multiplies all earlier values by this number, above 0 and at most 1. With
        ``absent="missing"``, it multiplies their weight.
    modes : list of column names, optional
        The categorical columns of a table. With None, the input is a tensor.
    value : column name, optional
        The numeric column of a table; by default each row counts as 1.
    sample_mode : int or column name, optional
        The mode whose slices are samples, for a scikit-learn ``Pipeline``. `transform` and `fit_transform`
        then return a row for each.
    non_negative : bool, default False
        Keep every factor non-negative.
    summary_rank : int, optional
        The rank of the private model; by default ``2 * rank``, rounded up to a multiple of 8.
    n_iter_max : int, default 100
        The most sweeps of a fit or of an update.
    tol : float or None, default 1e-8
        `fit` stops once a sweep changes the relative error by less than this.
    update_tol : float or None, default 0.03
        An update stops once a sweep removes less than this share of its squared error; for the two other
        models, once it gains less than a thirtieth of this in log-likelihood per observation.
    init : "svd", "random" or CPTensor, default "svd"
        The start of `fit`.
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

    _model: AnyModel | None = None
    _schema: Schema | None = None
    _n_batches = 0

    def __init__(
        self,
        rank: int,
        *,
        loss: str = "squared",
        absent: str = "zero",
        solver: str = "summary",
        forgetting: float = 1.0,
        modes: Sequence[Hashable] | None = None,
        value: Hashable | None = None,
        sample_mode: Hashable | None = None,
        non_negative: bool = False,
        summary_rank: int | None = None,
        n_iter_max: int = 100,
        tol: float | None = 1e-8,
        update_tol: float | None = 0.03,
        init: Any = "svd",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.rank = rank
        self.loss = loss
        self.absent = absent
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
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None) -> Self:
        """Forget everything and decompose `X`, with the same result as `sparse_parafac`.

        Parameters
        ----------
        X : sparse array, dense tensor, table or Spark DataFrame
        y : None
            Ignored.

        Returns
        -------
        self
        """
        with self._lock:
            if not self._start(X, None):
                raise ValueError(NO_ROWS)
        return self

    def partial_fit(
        self, X: Any, y: None = None, *, append: int | None = None, accumulate: bool = False
    ) -> Self:
        """Take in new entries. On a new model, this is `fit`.

        Parameters
        ----------
        X : sparse array, dense tensor, table or Spark DataFrame
            A tensor has the grown shape, and holds only entries outside the block seen so far. Rows of a
            table add to their cells, and its new labels get the next rows in sorted order.
        y : None
            Ignored.
        append : int, optional
            Stack the tensor `X` after the slices of this mode; the other modes may grow too. A single
            slice may leave that mode out; in the first call, `append` must then be its last mode's
            number, such as 2, and not -1.
        accumulate : bool, default False
            Let the tensor `X` add to cells already seen.

        Returns
        -------
        self
        """
        accumulate = check_flag(accumulate, "accumulate")
        with self._lock:
            model, schema = self._model, self._schema
            if append is not None and accumulate:
                raise ValueError(
                    "Appended slices hold no cell already seen: pass append or accumulate, not both."
                )
            if append is not None and (self.modes if model is None else schema) is not None:
                raise ValueError(
                    "append is for tensors. Leave it out: a table's labels say where its rows go."
                )
            if model is None:
                self._start(X, append)
                return self
            model = self._resumed(model)
            old, kept = model.shape, model.row_size
            lone_slice = None
            if append is not None:
                append = check_mode(append, "append", len(old))
                lone_slice = len(old), append
            step: tuple[AnyModel, Sequence[Any]]
            has_scale = isinstance(model, Model) and bool(model.weights.any())
            with queries.opened_as(model.kind, X, schema, kept, lone_slice, has_scale) as (
                tensor,
                given,
                new_labels,
            ):
                shape = grown_shape(old, given, append)
                check_size(shape, kept)
                if append is not None:
                    tensor.used[append] = tensor.used[append] + old[append]
                if schema is None and append is None and not accumulate and tensor.reaches_into(old):
                    raise overlap_error(old)
                if isinstance(model, Model):
                    step = _learn(
                        model, tensor, schema, partial(next_step, shape=shape, verbose=bool(self.verbose))
                    )
                else:
                    step = model.step(tensor, shape)
            self._commit(step, schema, new_labels, self._n_batches + 1)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Call `fit` and return `decomposition_`, as TensorLy does; with a `sample_mode`, ``transform(X)``."""
        with self._lock:
            self.fit(X)
            return Decomposition(self.decomposition_) if self.sample_mode is None else self.transform(X)

    def transform(self, X: Any, mode: Hashable | None = None) -> Any:
        """Return the factor rows that fit new slices best, without changing the model.

        Parameters
        ----------
        X : sparse array, dense tensor, table or Spark DataFrame
            A tensor has the model's shape in all other modes; a single slice may leave `mode` out. A table
            has a slice per label of `mode`, and its rows with other unknown labels count for nothing.
        mode : int or column name, optional
            The mode along which the slices are new; by default `sample_mode`. Without either, it is a
            tensor's last mode, or the one column of a table whose labels are all new.

        Returns
        -------
        tensor or DataFrame of shape (n_slices, rank)
            Rows that could stand in ``decomposition_.factors[mode]``; non-negative if the model is. A table
            gives a DataFrame, indexed by the sorted labels.
        """
        with self._lock:
            model, schema = self._fitted(), self._schema
            mode = self.sample_mode if mode is None else mode
            names = schema.names if schema else []
            number = None if mode is None else check_mode(mode, "mode", len(model.shape), names)
            if schema is None or is_tensor(X):
                return to_backend(queries.project_tensor(model, X, number), dtype_of(X))
            return queries.project_table(model, schema, X, number)

    def predict(self, X: Any) -> Any:
        """Return the model's values at some cells.

        Parameters
        ----------
        X : table, array of shape (n, order), or Spark DataFrame
            A table names cells by their labels; an unknown label gives 0, or with ``absent="missing"``
            stands for an average one. An array holds row indices, unless `modes` names its columns by position.

        Returns
        -------
        ndarray of shape (n,)
            For a Spark DataFrame, whose rows have no order: `X` with a further column, ``prediction``.
        """
        with self._lock:
            model, schema = self._fitted(), self._schema
            if schema is not None and is_spark(X):
                from tensorly_stream.spark.predict import with_predictions

                return with_predictions(X, schema, queries.predictor(model, schema))
            return queries.predict(model, queries.read_cells(X, schema, model.shape))

    def score(self, X: Any, y: Any = None) -> float:
        """Return how well the model accounts for held-out entries under its own loss. Higher is better.

        Parameters
        ----------
        X : table, Spark DataFrame, or tensor of the model's shape
        y : None
            Ignored.

        Returns
        -------
        float
            By default, the cosine between `X` and the model. With ``loss="poisson"``, the log-likelihood per count
            over that of independent modes. With ``absent="missing"``, minus the RMSE.
        """
        with self._lock:
            return queries.score(self._fitted(), None if is_tensor(X) else self._schema, X)

    @property
    def n_batches_(self) -> int:
        """How many calls are in the model, the first included. After an interruption, it tells where to go on."""
        with self._lock:
            self._require_fitted()
            return self._n_batches

    @property
    def shape_(self) -> tuple[int, ...]:
        """The size of each mode so far."""
        with self._lock:
            return self._fitted().shape

    @property
    def labels_(self) -> list[Sequence[Any]]:
        """For each mode, the label of each row; for a model of tensors, a ``range``."""
        with self._lock:
            shape, schema = self._fitted().shape, self._schema
            return [labels.handout() for labels in schema.labels] if schema else [*map(range, shape)]

    def _start(self, X: Any, append: int | None) -> bool:
        """Fit, unless `X` is a table without rows."""
        settings, schema = Settings.check(self.get_params()), new_schema(self.modes, self.value)
        kind = check_kind(settings.loss, settings.absent, marks_gaps(X))
        check_solver(kind, settings.solver, "summary")
        check_has_values(kind, schema is None or schema.value is not None)
        size = settings.summary_rank if kind == SQUARED else _LEDGERS[kind].record_size(settings)
        with queries.opened_as(kind, X, schema, size, first_slice(append), False) as (
            tensor,
            shape,
            new_labels,
        ):
            if append is not None:
                check_first_append(append, shape)
            if self.sample_mode is not None:
                check_mode(self.sample_mode, "sample_mode", len(shape), schema.names if schema else [])
            if schema is not None and not any(shape):
                return False
            init = check_start(self.init, shape, settings.rank, settings.non_negative or kind == POISSON)
            rng, verbose = check_random_state(self.random_state), bool(self.verbose)
            step: tuple[AnyModel, Sequence[Any]]
            if kind == SQUARED:
                step = _learn(
                    Model.empty(settings, len(shape)), tensor, schema, starter(shape, init, rng, verbose)
                )
            else:
                step = _LEDGERS[kind].empty(settings, len(shape)).step(tensor, shape, init, rng, verbose)
        self._commit(step, schema, new_labels, 1)
        self._dtype = dtype_of(X)
        return True

    def _resumed(self, model: AnyModel) -> AnyModel:
        """Return the model under the parameters as they are now."""
        settings = Settings.check(self.get_params())
        fitted = _fixed(model.settings, self._schema)
        check_unchanged(
            fitted, _fixed(settings, new_schema(self.modes, self.value)), "fit, which starts over"
        )
        return replace(model, settings=settings)

    def _commit(
        self,
        step: tuple[AnyModel, Sequence[Any]],
        schema: Schema | None,
        new_labels: list[list[Any]],
        n_batches: int,
    ) -> None:
        """Take the step wholly or, if memory runs out, not at all. Signals wait."""
        (model, changes), vocabularies = step, schema.labels if schema else []
        undoings = [change.undoing() for change in changes]
        undoings += [partial(labels.truncate, len(labels)) for labels in vocabularies]
        with uninterrupted():
            try:
                for labels, new in zip(vocabularies, new_labels, strict=True):
                    labels.extend(new)
                for change in changes:
                    change.apply()
                self._model, self._schema, self._n_batches = model, schema, n_batches
            except BaseException:
                for undo in undoings:
                    undo()
                raise

    def _fitted(self) -> AnyModel:
        self._require_fitted()
        assert self._model is not None
        return self._model

    def _is_fitted(self) -> bool:
        return self._model is not None

    def _cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        model = self._fitted()
        rank = model.settings.rank
        norms, factors = normalize(
            [model.rows(m, np.arange(size))[:, :rank] for m, size in enumerate(model.shape)]
        )
        return model.scales[:rank] * norms, factors

    def _axes(self) -> list[tuple[Hashable, Sequence[Any]]]:
        shape = self._fitted().shape
        if self._schema is None:
            return [(f"mode {mode}", range(size)) for mode, size in enumerate(shape)]
        return [(labels.name, labels.values) for labels in self._schema.labels]

    def _frame_attrs(self) -> dict[str, Any]:
        absent = {"absent": "missing"} if self._fitted().kind == MISSING else {}
        return {"value": self._schema.value, **absent} if self._schema else {}

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta, arrays = self._fitted().export()
        meta["n_batches"] = self._n_batches
        if self._schema is not None:
            meta |= {
                "labels": [labels.export() for labels in self._schema.labels],
                "value": self._schema.value,
            }
        return meta, arrays

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        model, schema = (_LEDGERS[meta["kind"]] if "kind" in meta else Model).restore(meta, arrays), None
        if "labels" in meta:
            schema = Schema([Labels.restore(saved) for saved in meta["labels"]], meta["value"])
            new_schema(schema.names, schema.value)
            if tuple(map(len, schema.labels)) != model.shape:
                raise ValueError("the labels do not go with the factors")
        self._n_batches = check_int(
            meta.get("n_batches", model.n_updates), "n_batches", 0
        )  # Format 1 has none.
        self._model, self._schema = model, schema


def _learn(
    model: Model, tensor: Tensor, schema: Schema | None, learn: Callable[[Model, Tensor], Step]
) -> Step:
    """Rows that each count as 1 can hold no correction, so they need no guard."""
    return (
        guarded(model, tensor, learn) if schema is None or schema.value is not None else learn(model, tensor)
    )


def _fixed(settings: Settings, schema: Schema | None) -> dict[str, Any]:
    """Return the parameters that hold from one `fit` to the next."""
    fixed = {name: getattr(settings, name) for name in _FIXED}
    return fixed | {"modes": schema and schema.names, "value": schema and schema.value}
