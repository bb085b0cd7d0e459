"""The estimator that users see: its parameters, and the calls that change it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, overload

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import (
    check_choice,
    check_flag,
    check_int,
    check_modes,
    check_tol,
    check_unchanged,
)
from tensorly_stream._core.estimator import NO_ROWS
from tensorly_stream._core.kinds import NO_OBSERVATION, check_kind, check_solver
from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.tensors import is_tensor
from tensorly_stream._inputs.times import Timeline
from tensorly_stream._inputs.values import check_scale, check_value
from tensorly_stream.continuous import anomalies
from tensorly_stream.continuous.feeder import NOT_MONITORED
from tensorly_stream.continuous.fitting import Fitting
from tensorly_stream.continuous.settings import Method
from tensorly_stream.continuous.shortcut import Take
from tensorly_stream.continuous.stream import Stream
from tensorly_stream.continuous.views import WindowViews
from tensorly_stream.events.clock import Time, time_at
from tensorly_stream.events.intake import Batch, Intake
from tensorly_stream.events.settings import MAX_IDLE_LABELS, Layout, Policy
from tensorly_stream.models.options import INITS
from tensorly_stream.monitoring.calendar import check_season
from tensorly_stream.monitoring.findings import unscored
from tensorly_stream.monitoring.monitor import Monitor


class ContinuousCP(WindowViews):
    """A CP decomposition of the last `n_periods` periods of an event stream, updated on every event.

    The window is a tensor with one mode for each of `modes` and a last mode for time, oldest period first.
    Its periods end at the clock, so each row arrives in the latest one, shifts to the one before exactly a
    period later, and so on until it expires [1]_.

    Parameters
    ----------
    rank : int
        Number of components.
    period : str, timedelta or number
        Length of a period, such as ``"15min"``, ``"1D"`` or ``"1 month"``; a number where times are numbers.
        Whole days and months follow the wall clock of the times' zone.
    n_periods : int, default 10
        Number of periods in the window.
    modes : list
        The columns that hold labels.
    time : column name, default "time"
        The column that holds datetimes, ISO 8601 text or numbers.
    value : column name, optional
        The column that holds values. By default each row counts as 1.
    shape : tuple of int, optional
        The sizes of `modes`. If given, those columns hold row indices in place of labels.
    loss : {"squared", "poisson"}, default "squared"
    absent : {"zero", "missing"}, default "zero"
        What the data is, as for `sparse_parafac`: "poisson" is for counts, and "missing" for ratings and readings.
        With "missing", a cell is the mean of its rows, and a row whose value is NaN is passed over as if it were
        not there. The paper's solvers refuse both.
    season : "auto", None, duration or number, or a list of up to three, default "auto"
        The cycles that forecasts and scores learn. ``"auto"`` is the day and the week by the wall clock for periods
        under a day, the week and the year for longer ones, and none where times are numbers. A cycle counts as far
        as the history supports it. The window need not cover them.
    monitor : bool, default True
        False turns off forecasts and scores, and all their cost. `update` then returns NaN.
    solver : {"refresh", "sns_mat", "sns_vec", "sns_rnd", "sns_vec+", "sns_rnd+"}, default "refresh"
        ``"refresh"`` is the fastest, and recovers by itself when the stream changes. The others are the paper's.
    effort : float, default 1
        Trades time for fitness in ``"refresh"``, whose upkeep is proportional to it.
    n_samples : int, default 20
        Cells sampled per row update by ``"sns_rnd"`` and ``"sns_rnd+"`` (the paper's theta).
    clip : float, optional
        Bound on the factors' entries in ``"sns_vec+"`` and ``"sns_rnd+"`` (the paper's eta). By default it
        follows the window's norm.
    non_negative : bool, default False
        Keep every factor non-negative. Needs ``"refresh"``, ``"sns_vec+"`` or ``"sns_rnd+"``.
    max_gap : str, timedelta or number, optional
        A gap up to this long is always real; by default two fifths of the window. So is one that is no longer
        than the stream's earlier silences, or that takes no row out of the window. The rows after any other gap
        are held until they prove it real, or until the clock reaches them.
    max_idle_labels : int or None, default 100_000
        When a mode has more labels than this with no row in the window, those idle longest are forgotten, and new
        labels take their rows. None keeps all.
    init : {"random", "svd"} or CPTensor, default "random"
        Where the ALS of `fit` starts. With `shape`, a CPTensor also starts `partial_fit` on a new model.
    n_iter_max : int, default 50
        Most ALS sweeps in `fit` and `refit`.
    tol : float, "auto" or None, default "auto"
        When ALS stops, as for `sparse_parafac`.
    random_state : int, Generator or RandomState, optional
    verbose : bool, default False
        Show progress bars.

    References
    ----------
    .. [1] T. Kwon, I. Park, D. Lee and K. Shin, "SliceNStitch: Continuous CP Decomposition of Sparse Tensor
       Streams", ICDE 2021.

    Examples
    --------
    >>> from tensorly_stream import ContinuousCP, datasets
    >>> flights = datasets.load_flights()
    >>> model = ContinuousCP(rank=10, period="1D", modes=["carrier", "dest"], random_state=0)
    >>> model.partial_fit(flights[:20_000]).fitness() > 0.7
    True
    """

    #: Set whenever a parameter is, so that an event need not check them all again.
    _has_new_params: bool
    #: Takes usual rows after an `update`, until anything else changes the model: see `_changing`.
    _shortcut: Take | None = None

    def __init__(
        self,
        rank: int,
        period: Any,
        n_periods: int = 10,
        *,
        modes: Sequence[Hashable],
        time: Hashable = "time",
        value: Hashable | None = None,
        shape: Sequence[int] | None = None,
        loss: str = "squared",
        absent: str = "zero",
        season: Any = "auto",
        monitor: bool = True,
        solver: str = "refresh",
        effort: float = 1.0,
        n_samples: int = 20,
        clip: float | None = None,
        non_negative: bool = False,
        max_gap: Any = None,
        max_idle_labels: int | None = MAX_IDLE_LABELS,
        init: Any = "random",
        n_iter_max: int = 50,
        tol: float | str | None = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.rank = rank
        self.period = period
        self.n_periods = n_periods
        self.modes = modes
        self.time = time
        self.value = value
        self.shape = shape
        self.loss = loss
        self.absent = absent
        self.season = season
        self.monitor = monitor
        self.solver = solver
        self.effort = effort
        self.n_samples = n_samples
        self.clip = clip
        self.non_negative = non_negative
        self.max_gap = max_gap
        self.max_idle_labels = max_idle_labels
        self.init = init
        self.n_iter_max = n_iter_max
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None) -> Self:
        """Forget everything, set the clock to the last event of `X` and decompose that window by ALS.

        Forecasts and scores learn from all of `X`. A few rows that are far from the rest are left out, with a
        warning; those ahead are held.

        Parameters
        ----------
        X : table
            A pandas, polars or Arrow table, a dict of columns or a 2-D array, in any order of time.
        y : ignored
        """
        with self._changing():
            intake = self._new_intake()
            method = self._method()
            fitting = self._fitting()
            history = intake.read(table := self._table(X))
            if not len(history.times):
                raise ValueError(NO_OBSERVATION if table.n_rows else NO_ROWS)
            intake.timeline.kind = history.kind
            stream = Stream.from_history(intake, method, fitting, history)
            stream.report()
            self._stream = stream
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Process each row of `X` in time order, with the shifts and expiries between them.

        On a new model, or once the window has emptied, the decomposition starts itself. After Ctrl-C or any other
        exception, the model has taken the earliest rows, as many as `n_seen_` has grown by. If any has entered,
        they include all up to `time_`.

        Parameters
        ----------
        X : table
            Rows may come in any order. One earlier than the clock goes into the period where it belongs. One
            older than the whole window is counted in `n_dropped_`, with one warning per call. A few that are far
            ahead of the rest are held, and counted in `n_held_`.
        y : ignored
        """
        with self._changing():
            batch = self._read(self._table(X))
            if self._stream is not None:
                self._stream.feed(batch, verbose=self.verbose)
        return self

    @overload
    def partial_fit_score(self, X: Any, *, explain: Literal[False] = False) -> np.ndarray: ...
    @overload
    def partial_fit_score(self, X: Any, *, explain: Literal[True]) -> pd.DataFrame: ...
    @overload
    def partial_fit_score(self, X: Any, *, explain: bool) -> np.ndarray | pd.DataFrame: ...
    def partial_fit_score(self, X: Any, *, explain: bool = False) -> np.ndarray | pd.DataFrame:
        """Like `partial_fit`, and say how strange each row was before the model learnt from it.

        Parameters
        ----------
        X : table
        explain : bool, default False
            Return a DataFrame with the ``score``, its ``reason`` (such as ``"rate"`` or ``"value"``), the
            modes ``by`` which a cell or total stood out, and the ``observed`` and ``expected`` value or rows.

        Returns
        -------
        ndarray of shape (n_rows,), or DataFrame
            In the order of `X`, in standard deviations: on normal data, 5 is rare. NaN for a row that is
            dropped, and until the stream has lasted a period.
        """
        explain = check_flag(explain, "explain")
        if not self.monitor:
            raise ValueError(NOT_MONITORED.format("partial_fit_score"))
        with self._changing():
            batch = self._read(table := self._table(X))
            scores = unscored(len(batch.times), explain)
            if self._stream is not None:
                self._stream.feed(batch, scores, verbose=self.verbose)
        if batch.positions is not None:
            ordered = scores
            scores = unscored(table.n_rows, explain)
            scores[batch.positions] = ordered
        return anomalies.explained(scores, check_modes(self.modes, 1), table.index) if explain else scores

    def update(self, labels: Any, time: Any, value: float = 1.0) -> float:
        """Process one event, with no table overhead.

        Parameters
        ----------
        labels : tuple or dict
            One label for each of `modes`.
        time : datetime, str or number
        value : float, default 1

        Returns
        -------
        float
            Its score, as in `partial_fit_score`.
        """
        with self._lock:
            take = None if self._has_new_params else self._shortcut
            if take is not None and (score := take(labels, time, value)) is not None:
                return score
            self._shortcut = None
            stream = self._resumed()
            intake = self._new_intake() if stream is None else stream.intake
            lap, phase, kind = intake.timeline.stamp(time)
            labels, indices = intake.read_one(labels)
            if math.isnan(value := check_value(value, intake.layout.kind)):
                return value
            if stream is None:
                check_scale(np.array(value))
                stream = self._start(intake, (lap, phase), kind)
            score, self._shortcut = stream.update((lap, phase), labels, value, indices)
            return score

    def advance_to(self, time: Any) -> Self:
        """Let time pass with no events, however far. The clock never goes back: an earlier time changes nothing.

        Held rows up to that time enter.

        Parameters
        ----------
        time : datetime, str or number
        """
        with self._changing():
            stream = self._resumed()
            intake = self._new_intake() if stream is None else stream.intake
            lap, phase, kind = intake.timeline.stamp(time)
            (stream or self._start(intake, (lap, phase), kind)).advance((lap, phase))
        return self

    def refit(self) -> Self:
        """Run ALS on the window, starting from the current factors.

        Changes to `solver`, `effort`, `n_samples`, `clip` and `non_negative` take effect here, so a running
        model can change its solver and keep its window.
        """
        with self._changing():
            stream = self._fitted()
            method = self._method()
            stream.intake.check_same(self._new_intake())
            stream.settle()
            self._fitting().polish(stream.engine, method)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if not name.startswith("_"):
            self._has_new_params = True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock for a call that changes the model."""
        with self._lock:
            self._shortcut = None
            yield

    def _resumed(self) -> Stream | None:
        """Return the stream, if there is one, once it follows the parameters as they are now."""
        if self._stream is not None and self._has_new_params:
            intake = self._new_intake()
            self._stream.intake.check_same(intake)
            check_unchanged(
                vars(self._stream.engine.method), vars(self._method()), "refit(), which keeps the window"
            )
            monitor = self._stream.feeder.monitor
            learnt = monitor.cycles if isinstance(monitor, Monitor) else None
            cycles = check_season(self.season, intake.timeline) if self.monitor else None
            if learnt and cycles is not None:
                check_unchanged({"season": learnt}, {"season": cycles}, "fit, which starts over")
            self._stream.follow(intake.policy)
            if cycles != learnt:
                self._stream.settle()
                self._stream.feeder.restart_monitor()
            self._stream.feeder.plan_reviews()
            self._has_new_params = False
        return self._stream

    def _new_intake(self) -> Intake:
        columns: Any = self.modes, self.time, self.value, self.shape, self.loss, self.absent
        layout = Layout(self.rank, self.n_periods, *columns)
        max_idle: Any = self.max_idle_labels
        policy = Policy(self.max_gap, max_idle, self.init, self.random_state, self.season, self.monitor)
        check_season(self.season, timeline := Timeline(self.period))
        return Intake(layout, timeline, policy)

    def _method(self) -> Method:
        self._fitting()
        if isinstance(self.init, str):
            check_choice(self.init, "init", INITS)
        method = Method(self.solver, self.effort, self.n_samples, self.clip, self.non_negative)
        check_solver(check_kind(self.loss, self.absent), method.solver, "refresh")
        return method

    def _fitting(self) -> Fitting:
        tol = None if isinstance(self.tol, str) and self.tol == "auto" else check_tol(self.tol)
        return Fitting(check_int(self.n_iter_max, "n_iter_max", 0), tol, self.verbose)

    def _start(self, intake: Intake, clock: Time, kind: str | None) -> Stream:
        """Begin with an empty window."""
        intake.timeline.kind = kind
        self._stream = Stream.start(intake, self._method(), clock)
        return self._stream

    def _table(self, X: Any) -> Table:
        """Return `X` as a table. A matrix counts as one only if `time` names one of its columns."""
        if isinstance(X, pd.DataFrame) or not is_tensor(X):
            table = Table(X)
            if not isinstance(X, np.ndarray) or is_table(X) or table.has(self.time):
                return table
        raise TypeError(
            f"X is a dense or sparse array of shape {tuple(X.shape)}, but ContinuousCP takes a table with a row for "
            f"each event and the column time={self.time!r}. To follow the latest slices of an array, use "
            "IncrementalParafac(rank, window=...). For a 2-D array of events, name its columns by position, as in "
            "modes=[0, 1], time=2."
        )

    def _read(self, table: Table) -> Batch:
        """Check a table. Its first row starts a new model."""
        stream = self._resumed()
        intake = self._new_intake() if stream is None else stream.intake
        batch = intake.read(table)
        intake.check_growth(batch.new_labels)
        if stream is None:
            self._method()
            if len(batch.times):
                check_scale(batch.values)
                self._start(intake, time_at(batch.times, 0), batch.kind)
        return batch

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self._fitted().export()

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._stream = Stream.restore(meta | {"is_auto_season": str(self.season) == "auto"}, arrays)
