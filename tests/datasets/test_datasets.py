import gzip

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import datasets

TNS = "# a comment\n2 1 3 4.5\n1 2 1 -1\n\n2 1 3 1e0\n"


def test_flights():
    flights = datasets.load_flights()
    assert flights.shape == (328_521, 4)
    assert flights.iloc[0].tolist() == [pd.Timestamp("2013-01-01 05:15"), "EWR", "UA", "IAH"]
    assert flights["time"].is_monotonic_increasing
    assert flights.notna().all(axis=None)


def test_a_stream_is_seeded_and_in_order():
    events = datasets.make_stream(500, (5, 1, 7), period=2.0, length=10, noise=0.1)
    assert events.equals(datasets.make_stream(500, (5, 1, 7), period=2.0, length=10, noise=0.1))
    assert not events.equals(datasets.make_stream(500, (5, 1, 7), period=2.0, length=10, random_state=1))
    assert events["time"].is_monotonic_increasing
    assert 19 < events["time"].max() < 20
    assert events.iloc[:, :3].max().tolist() == [4, 0, 6]


def test_events_follow_the_planted_factors_before_and_after_a_change():
    events, before, after = datasets.make_stream(
        200_000, (30, 20), 3, length=10, change_at=5, changed=[1], return_factors=True
    )
    assert [np.array_equal(before[0][:, c], after[0][:, c]) for c in range(3)] == [True, False, True]
    late = events["time"] >= "2024-01-06"
    for part, factors in ((events[~late], before), (events[late], after)):
        counts = np.bincount(part["mode_0"] * 20 + part["mode_1"], minlength=600)
        patterns = np.einsum("ir,jr->ijr", *factors).reshape(600, 3)
        residual = counts - patterns @ np.linalg.lstsq(patterns, counts)[0]
        assert np.linalg.norm(residual) < 0.03 * np.linalg.norm(counts)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.tns", TNS.encode()),
        ("packed.tns.gz", gzip.compress(TNS.encode())),
        ("windows.tns", TNS.replace("\n", "\r\n").replace(" ", "\t").encode("utf-8-sig")),
        ("quoted.tns", b'"2" "1" "3" "5.5"\n"1" "2" "1" "-1"'),
        ("last-mode-from-zero.tns", b"2 1 2 5.5\n1 2 0 -1"),
        ("savetxt.tns", b"2.0e+00 1.0e+00 3.0e+00 5.5\n1.0 2.0 1.0 -1 # the end\n"),
    ],
)
def test_spellings_of_one_tensor(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    expected = np.zeros((2, 2, 3))
    expected[1, 0, 2], expected[0, 1, 0] = 5.5, -1
    np.testing.assert_array_equal(datasets.read_tns(tmp_path / name).todense(), expected)


def test_the_first_index_can_be_stated(tmp_path):
    (tmp_path / "x.tns").write_text("0 1 7\n")
    assert datasets.read_tns(tmp_path / "x.tns", first_index=0).shape == (1, 2)
    with pytest.raises(ValueError, match="line 1"):
        datasets.read_tns(tmp_path / "x.tns", first_index=1)


def test_more_cells_than_int64_counts(tmp_path):
    (tmp_path / "x.tns").write_text("9000000 9000000 9000000 1\n1 1 1 2\n" * 2)
    tensor = datasets.read_tns(tmp_path / "x.tns")
    assert (tensor.shape, tensor.data.tolist()) == ((9_000_000,) * 3, [4, 2])


@pytest.mark.parametrize("line", ["1 1 1", "1,1,1,1", "1 1 1 1,5", "1 -1 1 1", "1 1.5 1 1", "1 1 1 nan"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "x.tns").write_text("# comment\n" + "1 1 1 1.00000000000000\n" * 50_000 + line + "\n1 1 1 1")
    with pytest.raises(ValueError, match=f"x.tns, line 50002: '{line}'"):
        datasets.read_tns(tmp_path / "x.tns")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.tns", b"# nothing\n", "no entries"),
        ("packed.tns", gzip.compress(TNS.encode()), "ends in .gz"),
        ("cut.tns.gz", gzip.compress(TNS.encode())[:-9], "whole gzip"),
        ("endless.tns.gz", gzip.compress(b"1 " * 2**21), "too long"),
    ],
    ids=["empty", "misnamed", "cut", "endless"],
)
def test_a_bad_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        datasets.read_tns(tmp_path / name)
