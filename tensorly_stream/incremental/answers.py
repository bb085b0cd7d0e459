"""The calls of `IncrementalParafac` that read it."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import dtype_of, to_backend, to_numpy
from tensorly_stream._core.checks import check_choice
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.coordinates import Labelled
from tensorly_stream._inputs.remote import remote_reader
from tensorly_stream._inputs.tables import is_table
from tensorly_stream._inputs.tensors import is_spark, is_tensor, is_xarray
from tensorly_stream.incremental.growth import check_mode
from tensorly_stream.incremental.reading import queries, samples
from tensorly_stream.incremental.reading.projection import Projection, project
from tensorly_stream.incremental.reading.rankable import RankableState
from tensorly_stream.incremental.state import FittedState
from tensorly_stream.models.algebra import reciprocal
from tensorly_stream.ranking.recommender import Rankable, Recommender

_OUTPUTS = "default", "pandas", "polars"


class Answers(Recommender):
    """What a fitted `IncrementalParafac` tells. None of these calls changes it."""

    sample_mode: Hashable | None
    _state: FittedState | None = None
    #: The choice of `set_output`, under the name by which scikit-learn's ``clone`` copies it.
    _sklearn_output_config: dict[str, str] = {}  # noqa: RUF012

    def transform(self, X: Any, mode: Hashable | None = None, *, mask: Any = None) -> Any:
        """Return the factor rows that fit new slices best, without changing the model.

        Parameters
        ----------
        X : sparse array, dense tensor, DataArray, table or Spark DataFrame
            A tensor has the model's shape in all other modes; a single slice may leave `mode` out. A table
            has a slice per label of `mode`, and its rows with other unknown labels count for nothing.
        mode : int or name, optional
            The mode along which the slices are new; by default `sample_mode`. Without either, it is the one mode
            whose labels are all new, or a tensor's last.
        mask : tensor of the shape of `X`, optional
            1 where a cell is observed. The rows then fit those cells alone.

        Returns
        -------
        tensor or DataFrame of shape (n_slices, rank)
            Rows that could stand in ``decomposition_.factors[mode]``; non-negative if that is. A table
            gives a DataFrame, indexed by the sorted labels. See also `set_output`.
        """
        with self._lock:
            found = self._projected(X, mode, mask)
            rows = found.rows * self._fitted().column_norms()[found.mode]
            output = self._output()
            if output == "default":
                return pd.DataFrame(rows, found.labels) if found.is_table else to_backend(rows, dtype_of(X))
            frame = pd.DataFrame(rows, found.labels, self.get_feature_names_out(), dtype_of(X))
        if output == "pandas":
            return frame
        import polars

        return polars.from_pandas(frame)

    def inverse_transform(self, X: Any, mode: Hashable | None = None) -> Any:
        """Rebuild slices from their rows.

        Parameters
        ----------
        X : array or DataFrame of shape (n_slices, rank)
            Rows, as `transform` returns them.
        mode : int or name, optional
            The mode of the slices; by default `sample_mode`, or else the last.

        Returns
        -------
        dense tensor
            Of the model's shape, but for `n_slices` along `mode`.
        """
        with self._lock:
            state = self._fitted()
            number = self._mode_number(mode)
            rank = state.settings.rank
            number = len(state.model.shape) - 1 if number is None else number
            rows = to_numpy(X)
            if rows.ndim != 2 or rows.shape[1] != rank or rows.dtype.kind not in "biuf":
                raise ValueError(
                    f"X must have a row of {rank} numbers for each slice, as transform gives, but it has shape "
                    f"{rows.shape} and type {rows.dtype}."
                )
            units = rows * reciprocal(state.column_norms()[number])
            return to_backend(samples.rebuilt(state.model, units, number), dtype_of(rows), is_fresh=True)

    def score_samples(self, X: Any, mode: Hashable | None = None, *, mask: Any = None) -> np.ndarray:
        """Return minus the norm of what the model leaves of each slice, once that has its best row.

        Low values mark samples that are unlike those that the model knows. With missing cells, only the observed
        ones count, and a slice without any gets NaN. A table's rows with unknown labels in another mode are compared
        with what `predict` gives for them.

        Parameters
        ----------
        X, mode, mask
            As for `transform`.

        Returns
        -------
        ndarray of shape (n_slices,)
        """
        with self._lock:
            norms = samples.residual_norms(self._fitted().model, self._projected(X, mode, mask))
        return -norms.astype(dtype_of(X))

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
            state = self._fitted()
            model = state.model
            columns = state.row_schema if state.schema or is_table(X) or is_spark(X) else None
            if columns is not None and (reader := remote_reader(X)):
                return reader.with_predictions(X, columns, queries.predictor(model, columns))
            values = queries.predict(model, queries.read_cells(X, columns, model.shape))
            return values.astype(self._dtype, copy=False)

    def score(self, X: Any, y: Any = None) -> float:
        """Return how well the model accounts for held-out entries under its own loss. Higher is better.

        Parameters
        ----------
        X : table, Spark DataFrame, or tensor of the model's shape
            With a `sample_mode`: any samples, which first get their rows as in `transform`.
        y : None
            Ignored.

        Returns
        -------
        float
            By default, the cosine between `X` and the model. With ``loss="poisson"``, the log-likelihood per count
            over that of independent modes. With ``absent="missing"``, minus the RMSE.
        """
        with self._lock:
            state = self._fitted()
            if self.sample_mode is not None:
                return samples.score(state.model, self._projected(X, None, None))
            if state.coordinates is not None and is_xarray(X):
                if_lacking = "hidden" if state.model.kind == MISSING else "zero"
                labelled = Labelled.of(X, None, state.names).aligned(state.coordinates, None, if_lacking)
                return queries.score(state.model, None, labelled.tensor, labelled.mask)
            return queries.score(
                state.model, None if is_tensor(X) or not state.schema else state.row_schema, X
            )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`: ``incrementalparafac0`` and so on, as in scikit-learn.

        Parameters
        ----------
        input_features : None
            Ignored.
        """
        with self._lock:
            prefix = type(self).__name__.lower()
            return np.array([f"{prefix}{at}" for at in range(self._fitted().settings.rank)], object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` returns, and with a `sample_mode` also `fit_transform`.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            A DataFrame has the columns of `get_feature_names_out`. None leaves the choice as it is.

        Returns
        -------
        self
        """
        if transform is not None:
            self._sklearn_output_config = {"transform": check_choice(transform, "transform", _OUTPUTS)}
        return self

    @property
    def n_batches_(self) -> int:
        """How many calls are in the model, the first included. After an interruption, it tells where to go on."""
        with self._lock:
            return self._fitted().n_batches

    @property
    def n_iter_(self) -> int:
        """How many sweeps the last call made."""
        return len(self.errors_)

    @property
    def errors_(self) -> list[float]:
        """The relative error after each sweep of the last call.

        After `fit`, and with a window, it is as in `sparse_parafac`. Otherwise it is an estimate, since the old
        entries are gone.
        """
        with self._lock:
            return list(self._fitted().errors)

    @property
    def shape_(self) -> tuple[int, ...]:
        """The size of each mode so far, or in the window."""
        with self._lock:
            return self._fitted().model.shape

    @property
    def labels_(self) -> list[Sequence[Any]]:
        """For each mode, the label of each row. Where the data has none, a ``range`` that counts the slices."""
        with self._lock:
            state = self._fitted()
            if state.schema is None or state.row_schema is None:
                return [labels for _, labels in state.axes()]
            return [labels.handout() for labels in state.row_schema.labels]

    def _mode_number(self, mode: Hashable | None) -> int | None:
        """Return the number of `mode`, or else of `sample_mode`."""
        state = self._fitted()
        mode = self.sample_mode if mode is None else mode
        return None if mode is None else check_mode(mode, "mode", len(state.model.shape), state.names)

    def _projected(self, X: Any, mode: Hashable | None, mask: Any) -> Projection:
        return project(self._fitted(), X, self._mode_number(mode), mask)

    def _output(self) -> str:
        """Return the choice of `set_output`, or else scikit-learn's own. Whoever made that has imported it."""
        config = sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else {}
        return self._sklearn_output_config.get("transform", config.get("transform_output", "default"))

    def _fitted(self) -> FittedState:
        self._require_fitted()
        assert self._state is not None
        return self._state

    def _is_fitted(self) -> bool:
        return self._state is not None

    def _cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        return self._fitted().cp()

    def _handed_out(self) -> tuple[np.ndarray, list[np.ndarray]]:
        state = self._fitted()
        weights, factors = state.cp()
        if state.settings.options.normalize_factors:
            return weights, factors
        return np.ones(len(weights)), list(map(np.multiply, factors, state.column_norms()))

    def _axes(self) -> list[tuple[Hashable, Sequence[Any]]]:
        return self._fitted().axes()

    def _rankable(self) -> Rankable:
        return RankableState(self._fitted())

    def _pattern_numbers(self) -> np.ndarray:
        return self._fitted().patterns.numbers

    def _frame_attrs(self) -> dict[str, Any]:
        state = self._fitted()
        absent = {"absent": "missing"} if state.model.kind == MISSING else {}
        return {"value": state.schema.value, **absent} if state.schema else {}
