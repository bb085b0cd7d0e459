"""The calls of `ContinuousCP` that leave it as it is."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import sparse

from tensorly_stream._core.backend import to_xarray
from tensorly_stream._core.checks import (
    check_int,
)
from tensorly_stream._core.limits import MAX_HORIZON
from tensorly_stream._inputs.tables import Table
from tensorly_stream.continuous import anomalies, forecasts, reading, seasons
from tensorly_stream.continuous.rankable import RankableWindow
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.ranking.recommender import Rankable, Recommender


class WindowViews(Recommender):
    """Reads a stream under the lock."""

    _ends_with_window = True
    _stream: Stream | None = None

    def fitness(self) -> float:
        """Return ``1 - norm(window - model) / norm(window)``, or NaN if the window is empty.

        With ``absent="missing"``, only the cells that have rows count.
        """
        with self._lock:
            return reading.fitness(self._fitted().engine)

    def predict(self, X: Any) -> np.ndarray:
        """Return the model's value for each row's cell.

        Parameters
        ----------
        X : table
            Has the columns in `modes`. Rows are placed in the latest period, unless there is a time column. A
            time after the clock gets the forecast for its period.

        Returns
        -------
        ndarray of shape (n_rows,)
            0 for an unknown label, and for a time before the window. With ``absent="missing"``, those stand for
            an average label or period.
        """
        with self._lock:
            return reading.predict(self._fitted(), Table(X))

    def score(self, X: Any, y: None = None) -> float:
        """Return how well the model accounts for held-out rows under its own loss. Higher is better.

        Parameters
        ----------
        X : table
            Rows from outside the window are compared with its average period.
        y : ignored

        Returns
        -------
        float
            By default, the cosine between `X` and the model. With ``loss="poisson"``, the log-likelihood per count
            over that of independent modes. With ``absent="missing"``, minus the RMSE.
        """
        with self._lock:
            return reading.score(self._fitted(), Table(X))

    def forecast(self, horizon: int = 1, by: Hashable | Sequence[Hashable] | None = None) -> pd.DataFrame:
        """Forecast the next periods, for each cell that the model remembers.

        Parameters
        ----------
        horizon : int, default 1
            How many periods. The first begins at the clock.
        by : name or list of names, optional
            Forecast the totals of these of `modes` in place of single cells; ``by=[]`` is the whole stream.

        Returns
        -------
        DataFrame
            Period by period: the labels, the end of the period in the time column, the ``forecast``, and the
            ``lower`` and ``upper`` ends of a 90% interval. A null label stands for those that have been forgotten.
        """
        with self._lock:
            table = forecasts.forecast(self._fitted(), check_int(horizon, "horizon", 1, MAX_HORIZON), by)
            table.attrs = self._period_attrs()
            return table

    def anomalies(self, top: int = 20, by: Hashable | Sequence[Hashable] | None = None) -> pd.DataFrame:
        """List the strangest cells of the latest period, including those where something failed to happen.

        Parameters
        ----------
        top : int, default 20
            How many to list.
        by : name or list of names, optional
            Score the totals of these of `modes` in place of single cells: ``by="origin"`` says which origin is
            odd now, and ``by=[]`` whether the whole stream is.

        Returns
        -------
        DataFrame
            The strangest first: the labels, the ``observed`` sum, the sum ``expected`` as it would have been
            forecast, and the ``score`` and its ``reason``, as in `partial_fit_score`. It is empty until the stream
            has lasted a period.
        """
        with self._lock:
            return anomalies.strangest(self._fitted(), check_int(top, "top", 0), by)

    def history(self) -> pd.DataFrame:
        """List how active each pattern was in each period, also before the window.

        Returns
        -------
        DataFrame
            A row for each period and each pattern that the model then held, the oldest first: the end of the period
            as ``time``, the ``pattern`` as `describe` numbers it, its ``activity``, which is its weight times its
            loading in that period, and for each of `modes` its leading labels. A pattern's rows begin at its start.
            The latest 20,000 rows are kept. After `fit`, they begin with its window.
        """
        with self._lock:
            table = self._fitted().feeder.history.table()
            table.attrs = self._period_attrs()
            return table

    def incidents(self) -> pd.DataFrame:
        """List what has scored above 5 lately, absences included. Flags with one cause are one incident.

        Returns
        -------
        DataFrame
            The earliest first: the labels, which are null where they are summed over, the ``start`` and ``end`` of
            the periods in which it was flagged, and its highest ``score`` with the ``reason`` and what was
            ``observed`` and ``expected`` then. The log is bounded, so the oldest incidents leave it in the end.
        """
        with self._lock:
            return anomalies.incident_table(self._fitted())

    def to_xarray(self) -> Any:
        """Return the window as a dense ``xarray.DataArray``, labelled like `to_frames`, for TLViz. Needs xarray."""
        with self._lock:
            return to_xarray(self.window_, self._axes())

    @property
    def window_(self) -> sparse.COO:
        """A copy of the window, with the time mode last and the oldest period first. Missing cells are NaN."""
        with self._lock:
            return reading.window(self._fitted().engine)

    @property
    def labels_(self) -> list[Sequence[Any]]:
        """``labels_[m][i]`` is the label of row ``i`` in mode ``m``, for each of `modes`."""
        with self._lock:
            intake = self._fitted().intake
            return [labels.handout() for labels in intake.labels] or intake.label_lists()

    @property
    def time_(self) -> Any:
        """The clock: the end of the latest period."""
        with self._lock:
            return self._fitted().time

    @property
    def n_events_(self) -> int:
        """The number of window changes so far: arrivals, shifts and expiries."""
        with self._lock:
            return self._fitted().engine.window.n_events

    @property
    def n_dropped_(self) -> int:
        """The number of rows that came too late for the window."""
        with self._lock:
            return self._fitted().n_dropped

    @property
    def n_held_(self) -> int:
        """The number of rows that are held because they are far ahead of the clock."""
        with self._lock:
            return len(self._fitted().holding.rows)

    @property
    def n_seen_(self) -> int:
        """The number of rows that the model has taken, dropped and held ones included."""
        with self._lock:
            return self._fitted().n_seen

    def _fitted(self) -> Stream:
        self._require_fitted()
        assert self._stream is not None
        return self._stream

    def _is_fitted(self) -> bool:
        return self._stream is not None

    def _cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        return self._fitted().engine.decomposition()

    def _axes(self) -> list[tuple[Hashable, Sequence[Any]]]:
        return reading.axes(self._fitted())

    def _frame_attrs(self) -> dict[str, Any]:
        return {"is_window": True, **self._period_attrs()}

    def _period_attrs(self) -> dict[Any, Any]:
        """Return what a plot needs to draw a period, which a table labels by its end, where its rows are.

        That is its middle, unless the rows all lie on its end, as those of a table of daily totals do.
        """
        stream = self._fitted()
        is_on_end = stream.engine.window.latest_rows_are_on_clock()
        return {"middle_to_end": 0 if is_on_end else stream.intake.timeline.period / 2}

    def _recent(self, activity: np.ndarray) -> np.ndarray:
        seasonal = seasons.recent(self._fitted())
        return super()._recent(activity) if seasonal is None else seasonal

    def _rankable(self) -> Rankable:
        return RankableWindow(self._fitted())

    def _pattern_numbers(self) -> np.ndarray:
        return self._fitted().feeder.history.numbers()

    def _status(self) -> str:
        stream = self._fitted()
        shape = " x ".join(f"{size:,}" for size in stream.engine.shape)
        return f"{stream.engine.n_rows:,} rows in a {shape} window that ends at {stream.time}"
