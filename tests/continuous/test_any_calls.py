"""Every public call in any order, refused ones included.

One model takes them all. A second takes only the accepted writes, and a `Stream` says what the window must be.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.continuous.common import (
    DELAYS,
    STABLE,
    STEPS,
    VALUES,
    allow_dropping,
    assert_matches,
    new_model,
    pickled,
    reloaded,
    rows_from,
    state,
    table_of,
)
from tests.reference.window import Stream

pytestmark = allow_dropping
LABELS = st.tuples(st.integers(0, 6), st.integers(0, 6))


class AnyCalls(RuleBasedStateMachine):
    @initialize(
        solver=st.sampled_from(["refresh", *STABLE]), rank=st.sampled_from([1, 3, 9]), n=st.integers(1, 4)
    )
    def start(self, solver, rank, n):
        self.model, self.plain = (
            new_model(rank, 4, n, solver=solver, n_samples=2, n_iter_max=3, max_gap=np.inf).advance_to(0)
            for _ in range(2)
        )
        self.stream = Stream(2, 4, n).advance_to(0)

    @rule(data=st.data(), scored=st.booleans())
    def partial_fit(self, data, scored):
        rows = data.draw(rows_from(self.stream.time, 2))
        result = (self.model.partial_fit_score if scored else self.model.partial_fit)(table_of(rows))
        assert result.shape == (len(rows),) if scored else result is self.model
        self.plain.partial_fit(table_of(rows))
        self.stream.add(rows)

    @rule(labels=LABELS, step=STEPS, delay=DELAYS, value=VALUES)
    def update(self, labels, step, delay, value):
        row = labels, self.stream.time + step - delay, value
        np.testing.assert_equal(self.model.update(*row), self.plain.partial_fit_score(table_of([row]))[0])
        self.stream.add([row])

    @rule(step=STEPS, delay=DELAYS)
    def advance_to(self, step, delay):
        for each in self.model, self.plain, self.stream:
            each.advance_to(self.stream.time + step - delay)

    @rule(rows=rows_from(0, 2, 1))
    def fit(self, rows):
        self.model.fit_transform(table_of(rows))
        self.plain.fit(table_of(rows))
        self.stream = Stream(2, 4, self.model.n_periods).advance_to(max(row[1] for row in rows)).add(rows)
        self.stream.n_dropped = 0
        # Labels from before the window come after its own, by their last rows.
        history = sorted(rows, key=lambda row: row[1])[::-1]
        for mode, known in enumerate(self.stream.labels):
            known += [
                label for label in dict.fromkeys(row[0][mode] for row in history) if label not in known
            ][::-1]

    @rule(solver=st.sampled_from(STABLE), non_negative=st.booleans())
    def refit(self, solver, non_negative):
        for each in self.model, self.plain:
            each.set_params(solver=solver, non_negative=non_negative and solver != "sns_mat").refit()

    @rule(duplicate=st.sampled_from([pickled, copy.deepcopy, reloaded]))
    def replace_by_a_copy(self, duplicate):
        with tempfile.TemporaryDirectory() as folder:
            self.model = (
                reloaded(self.model, Path(folder)) if duplicate is reloaded else duplicate(self.model)
            )

    @rule(labels=LABELS)
    def read(self, labels):
        weights, (a, b, periods) = self.model.to_frames()
        is_known = labels[0] in a.index and labels[1] in b.index
        expected = (
            (weights * a.loc[labels[0]] * b.loc[labels[1]] * periods.iloc[-1]).sum() if is_known else 0.0
        )
        predicted = self.model.predict({"a": labels[:1], "b": labels[1:]})
        assert predicted == pytest.approx([expected], abs=1e-9 * weights.sum())
        assert len(self.model.describe()) == self.model.rank
        for a, b, observed, *_ in self.model.anomalies().itertuples(index=False):
            assert observed == pytest.approx(self.stream.cells().get((a, b, self.model.n_periods - 1), 0.0))

    @rule(
        call=st.sampled_from(["fit", "partial_fit", "partial_fit_score", "update"]),
        fault=st.sampled_from(
            [("a", None), ("time", np.nan), ("time", "noon"), ("value", np.inf), ("value", "x")]
        ),
    )
    def bad_row(self, call, fault):
        good = {"a": 77, "b": 78, "time": self.stream.time + 5, "value": 1.0}
        bad = {**good, fault[0]: fault[1]}
        events = {name: [good[name], bad[name]] for name in good}
        arguments = ((bad["a"], bad["b"]), bad["time"], bad["value"]) if call == "update" else (events,)
        with pytest.raises((ValueError, TypeError), match=fault[0]):
            getattr(self.model, call)(*arguments)

    @rule()
    def bad_refit(self):
        solver = self.model.solver
        with pytest.raises(ValueError, match="solver"):
            self.model.set_params(solver="other").refit()
        self.model.set_params(solver=solver)

    @invariant()
    def agree(self):
        assert_matches(self.model, self.stream)
        assert state(self.model) == state(self.plain)
        weights, factors = self.model.decomposition_
        assert np.isfinite(weights).all()
        assert not self.model.non_negative or min(factor.min(initial=0) for factor in factors) >= 0


TestAnyCalls = AnyCalls.TestCase
TestAnyCalls.settings = settings(max_examples=30, stateful_step_count=25)
