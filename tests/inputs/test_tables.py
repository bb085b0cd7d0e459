from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.values import check_index, check_value, read_indices, read_values
from tests.inputs.kinds import KINDS

every_kind = pytest.mark.parametrize("convert", KINDS.values(), ids=KINDS)


@every_kind
def test_numbers_are_read_from_every_kind(convert):
    table = Table(convert(pd.DataFrame({"v": [1.5, -2.0, 0.0], "i": [2, 0, 1], "f": [2.0, 0.0, 1.0]})))
    assert read_values(table, "v").tolist() == [1.5, -2.0, 0.0]
    assert read_values(table, None).tolist() == [1.0, 1.0, 1.0]
    assert read_indices(table, "i", 3).tolist() == read_indices(table, "f", 3).tolist() == [2, 0, 1]


@every_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e101])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_bad_value_is_named(convert, bad):
    with pytest.raises(ValueError, match="Column 'v', row 1"):
        read_values(Table(convert(pd.DataFrame({"v": [1.5, bad, 2.0]}))), "v")


def test_values_never_share_the_users_memory():
    column = np.arange(3.0)
    assert not np.shares_memory(read_values(Table({"v": column}), "v"), column)


def test_other_real_types_are_values():
    table = Table({"mixed": [Decimal("1.5"), True, 10**30], "bytes": np.array([255, 0, 1], np.uint8)})
    assert read_values(table, "mixed").tolist() == [1.5, 1.0, 1e30]
    assert read_values(table, "bytes").tolist() == [255.0, 0.0, 1.0]
    assert check_value(np.float32(0.5)) == 0.5


@pytest.mark.parametrize("bad", ["1", 1j, None, np.nan, 10**400, np.timedelta64(1, "s"), [1.0]])
def test_one_bad_value(bad):
    with pytest.raises((TypeError, ValueError), match=r"^value: "):
        check_value(bad)


def test_the_word_that_made_a_column_text_is_named():
    with pytest.raises(TypeError, match=r"row 2: 'n/a' is text.*to_numeric"):
        read_values(Table({"v": ["1", "2", "n/a"]}), "v")


@pytest.mark.parametrize("bad", [-1, 3, 1.5, 10**12, np.nan, np.inf, "1"])
def test_a_bad_index_is_named(bad):
    with pytest.raises((TypeError, ValueError), match="Column 'i', row 1"):
        read_indices(Table({"i": [0, bad]}), "i", 3)
    with pytest.raises((TypeError, ValueError), match="Mode 'i'"):
        check_index(bad, 3, "i")


def test_a_row_is_also_named_by_its_index():
    with pytest.raises(ValueError, match=r"row 1 \(index 17\)"):
        read_values(Table(pd.DataFrame({"v": [1, None]}, index=[5, 17])), "v")


def test_masked_entries_are_missing():
    with pytest.raises(ValueError, match="Column 1, row 0: None is missing"):
        read_values(Table(np.ma.masked_equal([[1, 9], [2, 3]], 9)), 1)


@pytest.mark.parametrize("X", [np.array([[1, 2], [3, 4]]), [(1, 2), (3, 4)], pd.DataFrame([[1, 2], [3, 4]])])
def test_columns_by_position(X):
    assert read_values(Table(X), 1).tolist() == [2, 4]


@pytest.mark.parametrize("X", [pd.DataFrame(), {}, [], pl.DataFrame({"v": []}), pd.DataFrame(columns=["v"])])
def test_empty_tables(X):
    assert read_values(Table(X), "v").shape == read_indices(Table(X), "v", 3).shape == (0,)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"Value ": [1]}, "Did you mean 'Value '"),
        (pd.DataFrame({"value": [1], "a": [1]}).set_index("value"), "reset_index"),
        ({"time;value": [1]}, "separator"),
        ({"Report": [1], "Unnamed: 1": [1]}, "skiprows"),
        (np.ones((2, 2)), "by position"),
        (pd.DataFrame([[1, 2]], columns=["value", "value"]), "2 columns named"),
        ({"value": [1], "a": [1, 2]}, "differ in length"),
        ({"value": 1.0}, "one value per row"),
        (pl.LazyFrame({"value": [1]}), "collect"),
        ("events.csv", "read_csv"),
        (np.ones(3), "2-D array"),
        (None, "not NoneType"),
    ],
)
def test_a_wrong_table_gets_its_remedy(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_values(Table(X), "value")
