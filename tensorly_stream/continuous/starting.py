"""The two ways in which a model begins: empty, or with the last window of a history."""

from tensorly_stream._core.checks import check_random_state, check_size
from tensorly_stream._inputs.times import LAP
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.continuous.engine import Engine
from tensorly_stream.continuous.feeder import Feeder
from tensorly_stream.continuous.fitting import Fitting, start_for
from tensorly_stream.continuous.settings import Method
from tensorly_stream.events.clock import Time, count_through, time_at
from tensorly_stream.events.intake import Batch, Intake
from tensorly_stream.models.algebra import normalize


def new_engine(intake: Intake, method: Method, clock: Time) -> Engine:
    """Return an engine with an empty window."""
    layout = intake.layout
    policy = intake.policy
    engine = Engine(layout, method, check_random_state(policy.random_state))
    engine.clock = clock
    if layout.shape is not None and not isinstance(policy.init, str):
        engine.adopt(method, *normalize(start_for(engine, policy.init)))  # type: ignore[arg-type]
    return engine


def fitted(intake: Intake, method: Method, fitting: Fitting, history: Batch, rows: slice) -> Feeder:
    """Return a model that has decomposed the last window of some rows of a history, and learnt from all of them."""
    rng = check_random_state(intake.policy.random_state)
    engine = Engine(intake.layout, method, rng)
    feeder = Feeder(intake, engine)
    _fill(intake, engine, history, rows.stop)
    feeder.count_from(rows.stop)
    fitting.run(engine, method, start_for(engine, intake.policy.init), rng)
    feeder.learn_history(history, rows)
    feeder.history.review(engine.clock[LAP])
    return feeder


def _fill(intake: Intake, engine: Engine, history: Batch, stop: int) -> None:
    """Give a new engine the window that ends with the first `stop` rows of a history, and detach that."""
    clock = time_at(history.times, stop - 1)
    rows = slice(count_through(history.times, intake.edge(clock)), stop)
    check_scale(history.values[rows])
    for mode in range(len(intake.labels)):
        intake.detach(history, mode)
    indices = intake.attach(history, rows)
    check_size(intake.sizes(), intake.layout.rank)
    engine.allot(intake.sizes())
    engine.clock = clock
    engine.fill(history.times[rows], indices, history.values[rows])
