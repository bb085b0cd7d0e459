"""The quick ways of reading a column give what the plain way gives."""

import copy
import json
import pickle
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.times import Timeline


def outcome(read):
    try:
        return read()
    except (ValueError, TypeError) as error:
        return type(error)


@given(
    st.sampled_from(
        ["2024-02-29", "2023-02-29", "0000-01-01", "9999-12-31", "20240229", "2024-2-9", "2024-02"]
    ),
    st.sampled_from(
        ["", "T", "T10", " 10:30", "T1030", "T24:00", "T10:30:60", "T10:30:15", "t10:30", "T10:30.5"]
    ),
    st.sampled_from(["", "", "", ".", ".5", ",5", ".123456", ".123456789"]),
    st.sampled_from(["", "", "Z", "+01", "-0130", "+05:45", "+24:00", "+01:60", " "]),
    st.sampled_from(["", "Z"]),
)
@example("2024-02-29", "T10:30:15", ".", "", "")
@example("2024-02-29", "T10:30:15", ".123456789", "", "")
@example("2024-02-29", "T10:30:15", ".5", "-0130", "Z")
@example("2024-02-29", "T10:30:15", "", "-0130", "")
@example("2024-02-29", "", "", "", "Z")
@example("0000-01-01", "T10", "", "", "")
def test_a_column_of_text_is_read_as_its_rows_would_be(day, clock, fraction, zone, first_zone):
    first, text = "2024-01-01T00:00" + first_zone, day + clock + fraction + zone
    timeline = Timeline("1h")
    timeline.kind = timeline.stamp(first)[2]
    expected = outcome(lambda: list(timeline.stamp(text)[:2]))
    for wrap in pa.array, pl.Series, list:
        table = Table({"time": wrap([first] * 40 + [text])})
        assert outcome(lambda table=table: timeline.read(table, "time")[0][-1].tolist()) == expected


@pytest.mark.parametrize("sort", [False, True])
def test_equal_labels_are_one_whether_or_not_they_are_one_object(sort):
    pool = np.array([f"label {number % 7}" for number in range(30, 0, -1)], object)
    column = pool[np.random.default_rng(0).integers(30, size=4000)][::2]
    rows, new = Labels("a").plan(Table({"a": column}), "a", sort=sort)
    codes, labels = pd.factorize(column, sort=sort)
    assert (rows.tolist(), new) == (codes.tolist(), labels.tolist())


def test_labels_are_not_copied_again_until_they_change():
    labels = Labels("a")
    labels.extend(["x", "y"])
    last = weakref.ref(labels.handout())
    assert labels.handout() is last()
    first = labels.handout()
    assert labels.handout() is not first
    labels.truncate(1)
    labels.extend(["z"])
    assert labels.handout() == ["x", "z"]
    labels.extend(["w"])
    assert (first, labels.handout()) == (["x", "y"], ["x", "z", "w"])
    assert json.dumps(first) == '["x", "y"]'
    assert type(pickle.loads(pickle.dumps(first))) is type(copy.copy(first)) is list


@pytest.mark.parametrize(
    "edit",
    [
        lambda given: given.sort(),
        lambda given: given.reverse(),
        lambda given: given.__setitem__(0, "q"),
        lambda given: given.append(given.pop(0)),
    ],
)
def test_changing_labels_that_were_handed_out_changes_no_later_ones(edit):
    labels = Labels("a")
    labels.extend(["y", "x"])
    edit(labels.handout())
    assert labels.handout() == labels.values == ["y", "x"]
