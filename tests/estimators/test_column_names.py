"""Modes that are named like a column of a result."""

import pandas as pd

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, metrics

EVENTS = datasets.make_stream(3000, (8, 6), 2, length=20).rename(columns={"time": "when"})


def answers(first, second):
    """Return every table that either estimator gives, for modes of these names."""
    events = EVENTS.set_axis([first, second, "when"], axis=1)
    stream = ContinuousCP(2, "1D", modes=[first, second], time="when", random_state=0).partial_fit(events)
    tensor = IncrementalParafac(2, modes=[first, second], random_state=0).fit(events)
    tables = [stream.forecast(), stream.anomalies(), stream.incidents(), stream.history()]
    tables.append(metrics.backtest(stream, events, 1, by=first, n_origins=1))
    for model in stream, tensor:
        tables += [model.describe(), model.recommend(events[[first]][:2], second), model.similar(0, first)]
    return tables


def test_no_table_has_a_column_twice_and_results_keep_their_names():
    usual = answers("a", "b")
    names = sorted({name for table in usual for name in table} - {"a", "b", "when"})
    assert {"start", "end", "score", "time", "value", "weight", "similarity"} <= set(names)
    for name in names:
        for table, expected in zip(answers(name, f"{name}_"), usual, strict=True):
            assert table.columns.is_unique
            results = expected.drop(columns=["a", "b"], errors="ignore")
            pd.testing.assert_frame_equal(table[results.columns], results)
            assert table.shape == expected.shape
