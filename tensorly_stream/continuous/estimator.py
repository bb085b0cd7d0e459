"""The estimator that users see."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import check_init
from tensorly_stream._core.checks import (
    check_choice,
    check_int,
    check_modes,
    check_random_state,
    show,
)
from tensorly_stream._core.estimator import Estimator
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.times import Timeline
from tensorly_stream._inputs.values import check_scale, check_value
from tensorly_stream.als import INITS, decompose
from tensorly_stream.als.algebra import normalize
from tensorly_stream.als.packing import sorted_cells
from tensorly_stream.als.parafac import check_tol
from tensorly_stream.continuous import reading, snapshot
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.intake import Batch, Intake, Time
from tensorly_stream.continuous.settings import Layout, Method

if TYPE_CHECKING:
    import sparse


class ContinuousCP(Estimator):
    """A CP decomposition of the last `n_periods` periods of an event stream, updated on every event.

    The window is a tensor with one mode for each of `modes` and a last mode for time, oldest period first.
    Its periods end at the clock, so each row arrives in the latest one, shifts to the one before exactly a
    period later, and so on until it expires [1]_.

    Parameters
    ----------
    rank : int
        Number of components.
    period : str, timedelta or number
        Length of a period, such as ``"15min"`` or ``"1D"``; a number where times are numbers.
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
        A jump in time longer than this is refused if it would leave behind more events than the call has after
        it. By default the longer of a year and 100 windows, or 10,000 windows for numeric time.
    init : {"random", "svd"} or CPTensor, default "random"
        Where the ALS of `fit` starts. With `shape`, a CPTensor also starts `partial_fit` on a new model.
    n_iter_max : int, default 50
        Most ALS sweeps in `fit` and `refit`.
    tol : float or None, default 1e-6
        ALS stops once a sweep changes the relative error by less.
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

    _ends_with_window = True
    _engine: Engine = None  # type: ignore[assignment]
    _intake: Intake
    _n_dropped: int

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
        solver: str = "refresh",
        effort: float = 1.0,
        n_samples: int = 20,
        clip: float | None = None,
        non_negative: bool = False,
        max_gap: Any = None,
        init: Any = "random",
        n_iter_max: int = 50,
        tol: float | None = 1e-6,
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
        self.solver = solver
        self.effort = effort
        self.n_samples = n_samples
        self.clip = clip
        self.non_negative = non_negative
        self.max_gap = max_gap
        self.init = init
        self.n_iter_max = n_iter_max
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None) -> Self:
        """Forget everything, set the clock to the last event of `X` and decompose that window by ALS.

        Parameters
        ----------
        X : table
            A pandas, polars or Arrow table, a dict of columns or a 2-D array, in any order of time.
            With no rows, the model is left unfitted.
        y : ignored
        """
        with self._lock:
            intake, method = self._new_intake(), self._method()
            batch = intake.read(Table(X), None, 0, keep_all=False)
            engine: Any = None
            if len(batch.times):
                check_scale(batch.values)
                intake.accept(batch.new_labels, batch.kind)
                init = self._init(intake, method)
                rng = check_random_state(self.random_state)
                engine = Engine(intake.layout, method, intake.timeline, rng)
                engine.allot(intake.sizes())
                engine.fill(batch)
                self._decompose(engine, method, init, rng)
            self._engine, self._intake, self._n_dropped = engine, intake, 0
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Process each row of `X` in time order, with the shifts and expiries between them.

        On a new model, or once the window has emptied, the decomposition starts itself. After Ctrl-C, the model
        holds the rows up to `time_`.

        Parameters
        ----------
        X : table
            Rows may come in any order. One earlier than the clock goes into the period where it belongs. One
            older than the whole window is counted in `n_dropped_`, with one warning per call.
        y : ignored
        """
        self._stream(X, with_scores=False)
        return self

    def partial_fit_score(self, X: Any) -> np.ndarray:
        """Like `partial_fit`, and say how strange each row was before the model learnt from it.

        Parameters
        ----------
        X : table

        Returns
        -------
        ndarray of shape (n_rows,)
            In the order of `X`, roughly in standard deviations; higher is stranger. NaN for a dropped row, and
            until the stream has lasted a period.
        """
        return self._stream(X, with_scores=True)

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
            engine = self._engine
            intake = self._new_intake() if engine is None else self._intake
            lap, phase, kind = intake.timeline.stamp(time)
            indices, new_labels = intake.read_one(labels)
            value = check_value(value)
            if engine is None:
                check_scale(np.array(value))
                engine = self._start(intake, (lap, phase), kind)
            elif (lap != engine.window.lap or self.max_gap is not None) and not self._admits(
                time, (lap, phase)
            ):
                return np.nan
            if not new_labels:
                return engine.feed_one(lap, phase, indices, value)
            try:
                intake.accept(new_labels, kind)
                engine.allot(intake.sizes())
                return engine.feed_one(lap, phase, indices, value)
            except BaseException:
                intake.forget_after(engine.shape)
                raise

    def advance_to(self, time: Any) -> Self:
        """Let time pass with no events, however far. The clock never goes back: an earlier time changes nothing.

        Parameters
        ----------
        time : datetime, str or number
        """
        with self._lock:
            intake = self._new_intake() if self._engine is None else self._intake
            lap, phase, kind = intake.timeline.stamp(time)
            if self._engine is None:
                self._start(intake, (lap, phase), kind)
            self._engine.advance((lap, phase))
        return self

    def refit(self) -> Self:
        """Run ALS on the window, starting from the current factors.

        Changes to `solver`, `effort`, `n_samples`, `clip` and `non_negative` take effect here, so a running
        model can change its solver and keep its window.
        """
        with self._lock:
            engine, method = self._fitted(), self._method()
            weights, factors = engine.decomposition()
            if method.non_negative:
                factors = [np.abs(factor) for factor in factors]
            rng = np.random.default_rng(engine.solver.random.position % 2**64)
            self._decompose(engine, method, [*factors[:-1], factors[-1] * weights], rng)
        return self

    def fitness(self) -> float:
        """Return ``1 - norm(window - model) / norm(window)``, or NaN if the window is empty."""
        with self._lock:
            return reading.fitness(self._fitted())

    def predict(self, X: Any) -> np.ndarray:
        """Return the model's value for each row's cell.

        Parameters
        ----------
        X : table
            Has the columns in `modes`. Rows are placed in the latest period, unless there is a time column with
            an earlier time.

        Returns
        -------
        ndarray of shape (n_rows,)
            0 for an unknown label, and for a time before the window.
        """
        with self._lock:
            engine = self._fitted()
            indices = self._intake.locate(Table(X), engine.clock)
            if indices.min(initial=0) >= 0:
                return reading.values_at(engine, indices)
            values, is_known = np.zeros(len(indices)), (indices >= 0).all(axis=1)
            values[is_known] = reading.values_at(engine, indices[is_known])
            return values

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
            The strangest first: the labels, the ``observed`` sum, the sum ``expected`` from the model and the
            cell's own earlier periods, and the ``score``, roughly how many standard deviations apart they are.
            It is empty until the stream has lasted a period.
        """
        with self._lock:
            engine, top = self._fitted(), check_int(top, "top", 0)
            names = engine.layout.modes
            if by is not None:
                names = [by] if isinstance(by, Hashable) and by in names else check_modes(by, 0)
            if unknown := [name for name in names if name not in engine.layout.modes]:
                raise ValueError(
                    f"by must name some of the modes {engine.layout.modes}, not {show(unknown[0])}."
                )
            modes = [engine.layout.modes.index(name) for name in names]
            indices, numbers = reading.strangest(engine, modes, top)
            labels = self._intake.label_lists()
            columns = [
                [labels[mode][i] for i in column]
                for mode, column in zip(modes, indices.T.tolist(), strict=True)
            ]
        table = pd.DataFrame(dict(enumerate([*columns, *numbers])))
        return table.set_axis(
            pd.Index([*names, "observed", "expected", "score"], tupleize_cols=False), axis=1
        )

    @property
    def window_(self) -> "sparse.COO":
        """A copy of the window, with the time mode last and the oldest period first."""
        import sparse

        with self._lock:
            engine = self._fitted()
            (indices, values), shape = engine.entries(), engine.shape
        # Sorted here because COO's own way overflows when the shape's product passes int64.
        columns, values = sorted_cells(list(indices.T.astype(np.uint32)), values, shape)
        return sparse.COO(np.array(columns, np.int64), values, shape, has_duplicates=False, sorted=True)

    @property
    def labels_(self) -> list[Sequence[Any]]:
        """``labels_[m][i]`` is the label of row ``i`` in mode ``m``, for each of `modes`."""
        with self._lock:
            self._fitted()
            return [labels.handout() for labels in self._intake.labels] or self._intake.label_lists()

    @property
    def time_(self) -> Any:
        """The clock: the end of the latest period."""
        with self._lock:
            clock = self._fitted().clock
            return self._intake.timeline.time(*clock)

    @property
    def n_events_(self) -> int:
        """The number of window changes so far: arrivals, shifts and expiries."""
        with self._lock:
            return self._fitted().window.n_events

    @property
    def n_dropped_(self) -> int:
        """The number of rows that came too late for the window."""
        with self._lock:
            self._fitted()
            return self._n_dropped

    def _fitted(self) -> Engine:
        self._require_fitted()
        return self._engine

    def _new_intake(self) -> Intake:
        layout = Layout(self.rank, self.n_periods, self.modes, self.time, self.value, self.shape)  # type: ignore[arg-type]
        return Intake(layout, Timeline(self.period), self.max_gap)

    def _method(self) -> Method:
        check_int(self.n_iter_max, "n_iter_max", 0)
        check_tol(self.tol)
        if isinstance(self.init, str):
            check_choice(self.init, "init", INITS)
        return Method(self.solver, self.effort, self.n_samples, self.clip, self.non_negative)

    def _init(self, intake: Intake, method: Method) -> str | list[np.ndarray]:
        if isinstance(self.init, str):
            return self.init
        shape = *intake.sizes(), intake.layout.n_periods
        return check_init(self.init, shape, intake.layout.rank, non_negative=method.non_negative)

    def _decompose(self, engine: Engine, method: Method, init: Any, rng: np.random.Generator) -> None:
        weights, factors = decompose(
            *engine.entries(),
            engine.shape,
            engine.layout.rank,
            init=init,
            n_iter_max=self.n_iter_max,
            tol=check_tol(self.tol),
            non_negative=method.non_negative,
            rng=rng,
            verbose=self.verbose,
        )
        engine.adopt(method, weights, factors)

    def _start(self, intake: Intake, clock: Time, kind: str | None) -> Engine:
        """Begin with an empty window."""
        method = self._method()
        if not isinstance(self.init, str) and intake.layout.shape is None:
            raise ValueError(
                "A CPTensor as init needs rows that are known at the start: give shape, or call fit."
            )
        init = self._init(intake, method)
        engine = Engine(intake.layout, method, intake.timeline, check_random_state(self.random_state))
        engine.clock, intake.timeline.kind = clock, kind
        if not isinstance(init, str):
            engine.adopt(method, *normalize(init))
        self._engine, self._intake, self._n_dropped = engine, intake, 0
        return engine

    def _admits(self, given: Any, time: Time) -> bool:
        """Check the time of one event against the clock. False means that it was dropped."""
        engine, intake, clock = self._engine, self._intake, self._engine.clock
        intake.follow(self.max_gap)
        if time[0] - clock[0] + 1 > intake.max_gap and engine.n_rows > 1 and intake.is_jump(clock, time):
            raise intake.refuse_jump(f"time: {show(given)}", clock, engine.n_rows, 1)
        if clock[0] - time[0] - (time[1] > clock[1]) < intake.layout.n_periods:
            return True
        self._drop(1)
        return False

    def _drop(self, n_rows: int) -> None:
        # The warning comes first, as the caller may have made it an error.
        warnings.warn(
            f"Dropped {n_rows:,} row(s) older than the whole window, which ends at {self.time_}; see n_dropped_.",
            stacklevel=4,
        )
        self._n_dropped += n_rows

    def _stream(self, X: Any, *, with_scores: bool) -> Any:
        with self._lock:
            table, engine = Table(X), self._engine
            if engine is None:
                intake = self._new_intake()
                self._method()
                batch = intake.read(table, None, 0, keep_all=True)
                if len(batch.times):
                    check_scale(batch.values)
                    engine = self._start(intake, batch.first_time, batch.kind)
            else:
                self._intake.follow(self.max_gap)
                batch = self._intake.read(table, engine.clock, engine.n_rows, keep_all=True)
            if batch.n_dropped:
                self._drop(batch.n_dropped)
            scores = np.empty(len(batch.times)) if with_scores else None
            if len(batch.times):
                self._feed(batch, scores)
        if scores is None or batch.positions is None:
            return scores
        in_order = np.full(table.n_rows, np.nan)
        in_order[batch.positions] = scores
        return in_order

    def _feed(self, batch: Batch, scores: np.ndarray | None) -> None:
        engine, intake = self._engine, self._intake
        try:
            intake.accept(batch.new_labels, batch.kind)
            engine.allot(intake.sizes())
            if not self.verbose:
                return engine.feed(batch.times, batch.indices, batch.values, scores)
            from tqdm.auto import tqdm

            with tqdm(total=len(batch.times), unit="row", unit_scale=True) as bar:
                engine.feed(batch.times, batch.indices, batch.values, scores, lambda n: bar.update(n - bar.n))
                bar.update(bar.total - bar.n)
        except BaseException:
            intake.forget_after(engine.shape)
            raise

    def _is_fitted(self) -> bool:
        return self._engine is not None

    def _cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        return self._engine.decomposition()

    def _axes(self) -> list[tuple[Hashable, Sequence[Any] | pd.Index]]:
        layout, timeline, (lap, phase) = self._intake.layout, self._intake.timeline, self._engine.clock
        labels = self._intake.label_lists()
        ends = [timeline.time(lap - age, phase) for age in range(layout.n_periods - 1, -1, -1)]
        return [*zip(layout.modes, labels, strict=True), (layout.time, ends)]

    def _status(self) -> str:
        shape = " x ".join(f"{size:,}" for size in self._engine.shape)
        return f"{self._engine.n_rows:,} rows in a {shape} window that ends at {self.time_}"

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return snapshot.take(self._intake, self._engine, self._n_dropped)

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._intake, self._engine, self._n_dropped = snapshot.restore(meta, arrays)
