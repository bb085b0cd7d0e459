import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorly_stream._inputs import encoding
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tables import Table
from tests.inputs.kinds import KINDS

every_kind = pytest.mark.parametrize("convert", KINDS.values(), ids=KINDS)
short_and_long = pytest.mark.parametrize("copies", [1, 1500])


def learn(labels, column, **options):
    rows, new = labels.plan(Table({"m": column}), "m", **options)
    labels.extend(new)
    return rows.tolist()


@every_kind
@short_and_long
@pytest.mark.parametrize(
    "pool",
    [["b", "é", "a"], [7, -1, 2**60 + 1], [0.5, 2.0, -1.25], list(pd.date_range("2020", periods=3))],
    ids=["text", "int", "float", "datetime"],
)
def test_every_kind_gives_the_same_rows(convert, copies, pool):
    rows = [0, 1, 0, 2] * copies
    table = Table(convert(pd.DataFrame({"m": [pool[row] for row in rows]})))
    labels = Labels("m")
    planned, new = labels.plan(table, "m")
    assert (planned.tolist(), new, len(labels)) == (rows, pool, 0)
    labels.extend(new)
    assert labels.plan(table, "m")[1] == []
    assert labels.lookup(table, "m").tolist() == rows


@every_kind
@short_and_long
@pytest.mark.parametrize("label", ["a", 525, pd.Timestamp("2020")])
def test_a_null_is_named_even_outside_the_selection(convert, copies, label):
    table = Table(convert(pd.DataFrame({"m": [label] * 4 * copies + [None]})))
    with pytest.raises(ValueError, match=f"Column 'm', row {4 * copies}: .* is missing"):
        Labels("m").plan(table, "m", np.array([0]))


@given(st.lists(st.lists(st.integers(0, 9)), max_size=4), st.booleans(), st.randoms())
def test_plans_match_a_plain_list(batches, sort, random):
    labels, expected = Labels("m"), []
    for batch in batches:
        order = random.sample(range(len(batch)), random.randint(0, len(batch)))
        chosen = [batch[position] for position in order]
        new = [label for label in dict.fromkeys(chosen) if label not in expected]
        expected += sorted(new) if sort else new
        assert learn(labels, batch, order=np.array(order, int), sort=sort) == list(
            map(expected.index, chosen)
        )
        assert labels.values == expected


def test_a_number_is_one_label_in_any_type():
    labels = Labels("station")
    assert learn(labels, np.array([525.0, 7.0])) == [0, 1]
    assert learn(labels, [7, Decimal(525), np.int16(525)]) == [1, 0, 0]
    assert repr(labels.values) == "[525, 7]"
    assert labels.rows[labels.check_one(np.float32(7))] == 1
    assert repr(labels.check_one(8.0)) == "8"


def test_long_identifiers_that_became_floats_are_refused():
    with pytest.raises(ValueError, match=r"row 0: .* lost its last digits"):
        learn(Labels("id"), pd.Series([2**60 + 1, None, 2**60 + 2]).dropna())


@short_and_long
@pytest.mark.parametrize("wrap", [np.asarray, pl.Series, pa.array])
def test_identifiers_too_long_for_float32_are_refused(copies, wrap):
    with pytest.raises(ValueError, match=r"row 1: .* lost its last digits"):
        learn(Labels("id"), wrap(np.array([5, 20_000_001] * copies, np.float32)))


def test_half_floats_stay_numbers_when_threads_read_them(monkeypatch):
    monkeypatch.setattr(encoding, "n_threads_for", lambda work: 3)
    labels = Labels("m")
    learn(labels, pa.array(np.repeat(np.float16([1, 2, 3]), 400)))
    assert labels.values == [1, 2, 3]


@every_kind
@pytest.mark.parametrize("spell", [str, int, float])
def test_threads_number_labels_as_one_would(convert, spell, monkeypatch):
    monkeypatch.setattr(encoding, "n_threads_for", lambda work: 3)
    column = pd.Series(np.random.default_rng(0).integers(700, size=1000)).map(spell)
    rows, new = Labels("m").plan(Table(convert(pd.DataFrame({"m": column}))), "m")
    codes, distinct = pd.factorize(column)
    assert (rows.tolist(), new) == (codes.tolist(), distinct.tolist())


@short_and_long
@pytest.mark.parametrize("wrap", [lambda hours: hours, pa.array, lambda hours: list(hours.to_pydatetime())])
def test_the_two_hours_of_a_clock_change_are_two_labels(copies, wrap):
    hours, labels = pd.date_range("2024-11-03", periods=4, freq="h", tz="America/New_York"), Labels("hour")
    for _ in range(2):
        assert learn(labels, wrap(hours[[0, 1, 2, 3] * copies])) == [0, 1, 2, 3] * copies


def test_text_against_numbers_is_refused():
    labels = Labels("station")
    with pytest.raises(TypeError, match="row 1: '525' is text, but the earlier label 525 is a number"):
        learn(labels, [525, "525"])
    learn(labels, [525])
    with pytest.raises(TypeError, match="row 0: '525' is text"):
        labels.lookup(Table({"m": ["525"]}), "m")
    with pytest.raises(TypeError, match="Mode 'station': '525' is text"):
        labels.check_one("525")


@short_and_long
@pytest.mark.parametrize("wrap", [list, pl.Series, pa.array])
@pytest.mark.parametrize(
    "pool",
    [
        [dt.date(2020, 1, 2), dt.date(2020, 1, 1)],
        [dt.datetime(2020, 1, 2, tzinfo=dt.UTC), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
        [dt.timedelta(2), dt.timedelta(1)],
        [dt.time(2), dt.time(1)],
        [Decimal("1.5"), Decimal("0.1")],
        [True, False],
        [b"a", b"\xff"],
        ["a\0b", "a\0c"],
    ],
    ids=lambda pool: type(pool[0]).__name__,
)
def test_less_common_labels(copies, wrap, pool):
    labels = Labels("m")
    assert learn(labels, wrap(pool * 2 * copies)) == [0, 1] * 2 * copies
    assert labels.values == pool
    assert labels.rows[labels.check_one(pool[1])] == 1


@pytest.mark.parametrize("column", [[[1], [2]], pl.Series([[1], [2]]), pa.array([{"a": 1}] * 1000)])
def test_unhashable_labels_are_refused(column):
    with pytest.raises(TypeError, match=r"row 0: .* cannot be a label"):
        learn(Labels("m"), column)


@short_and_long
def test_unused_categories_get_no_row(copies):
    labels = Labels("m")
    learn(labels, pd.Categorical(["c", "a"] * copies, ["a", "b", "c"]))
    assert labels.values == ["c", "a"]


@pytest.mark.parametrize(("first", "second"), [("UA", "UA "), (" UA", "UA"), (" UA", "UA\xa0")])
def test_stray_spaces_never_split_a_label(first, second):
    labels = Labels("m")
    with pytest.raises(ValueError, match=r"row 2: .* spaces around"):
        learn(labels, [first, first, second])
    assert learn(labels, ["", " ", first]) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"row 1: .* spaces around"):
        learn(labels, [first, second])
    with pytest.raises(ValueError, match="spaces around"):
        labels.check_one(second)
    labels.truncate(2)
    assert learn(labels, [second]) == [2]


def test_lookup_truncate_and_restore():
    labels = Labels("m")
    learn(labels, [("a", 1), ("b", np.nan), ("b", None), ("c", 2)])
    labels.truncate(2)
    labels = Labels.restore(labels.export())
    assert labels.lookup(Table({"m": [("c", 2), ("b", np.nan), ("a", 1.0)]}), "m").tolist() == [-1, 1, 0]
    with pytest.raises(ValueError, match="twice"):
        Labels.restore({"name": "m", "values": [1, 1.0]})


@pytest.mark.parametrize("order", [1, -1])
def test_one_word_with_its_accents_encoded_in_two_ways_is_refused(order):
    first, second = ["Gen\u00e8ve", "Gene\u0300ve"][::order]
    labels = Labels("a")
    with pytest.raises(ValueError, match=r"row 1.*NFC"):
        labels.plan(Table({"a": [first, second]}), "a")
    labels.extend([first])
    with pytest.raises(ValueError, match="NFC"):
        labels.check_one(second)
