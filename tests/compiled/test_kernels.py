"""SIMD rows, and objects shared with kernels."""

import gc

import numba
import numpy as np
import pytest

from tensorly_stream._compiled import jit, lanes
from tensorly_stream._compiled.lanes import (
    aligned_zeros,
    flush,
    load,
    maximum,
    minimum,
    splat,
    store,
    total,
    transposed,
)
from tensorly_stream._compiled.state import (
    Ids,
    Matrix,
    Record,
    State,
    capacity_for,
    compiled,
    expanded,
    resized,
)


def test_rows_are_padded_and_aligned():
    assert [lanes.padded(rank) for rank in (1, 8, 9, 24, 100)] == [8, 8, 16, 24, 104]
    for shape in 3, (5, 8), (1, 24):
        array = aligned_zeros(shape, np.uint32)
        assert array.ctypes.data % 64 == 0
        np.testing.assert_array_equal(array, np.zeros(shape, np.uint32), strict=True)


def test_vectors_do_what_numpy_does():
    @numba.njit(**jit.OPTIONS)
    def compute(rows, out):
        a, b = load(rows, 0, 3, 24), load(rows, 1, 3, 24)
        for i, result in enumerate(
            (a * b + 2, 1.5 - a, maximum(a, b), minimum(a, 0.0), flush(a, 0.5), splat(7, 24))
        ):
            store(out, i, 1, result)
        return total(a)

    rows, out = np.random.default_rng(0).normal(size=(2, 32)), np.zeros((6, 26))
    a, b = rows[:, 3:27]
    assert compute(rows, out) == pytest.approx(a.sum())
    expected = [a * b + 2, 1.5 - a, np.maximum(a, b), np.minimum(a, 0), a * (abs(a) > 0.5), np.full(24, 7)]
    np.testing.assert_allclose(out, np.pad(expected, ((0, 0), (1, 1))), atol=1e-14)


def test_a_tile_is_transposed():
    @numba.njit(**jit.OPTIONS)
    def turn(x):
        a, b, c, d = load(x, 0, 0, 8), load(x, 1, 0, 8), load(x, 2, 0, 8), load(x, 3, 0, 8)
        e, f, g, h = load(x, 4, 0, 8), load(x, 5, 0, 8), load(x, 6, 0, 8), load(x, 7, 0, 8)
        for i, row in enumerate(transposed((a, b, c, d, e, f, g, h))):
            store(x, i, 0, row)

    tile = np.arange(64.0).reshape(8, 8)
    turn(tile)
    np.testing.assert_array_equal(tile.T.ravel(), np.arange(64))


class Inner(State):
    rows: Matrix
    mass: float

    @expanded
    def add(self, row: int, amount: float) -> None:
        self.rows[row, 1] += amount
        self.mass += amount


class Outer(State):
    inner: Inner
    chosen: Ids
    n_calls: int

    @compiled
    def visit(self) -> None:
        self.n_calls += 1
        for row in self.chosen:
            self.inner.add(row, self.n_calls)


def test_python_and_kernels_share_a_state():
    visit = numba.njit(**jit.OPTIONS)(lambda outer: outer.visit())
    outer = Outer()
    outer.inner, outer.chosen = Inner(), np.array([0, 2], np.uint32)
    outer.inner.rows = np.zeros((3, 2))
    gc.collect()
    visit(outer)
    assert (outer.n_calls, outer.inner.mass) == (1, 2.0)
    outer.n_calls, outer.chosen, outer.inner.rows = 9, np.array([3], np.uint32), resized(outer.inner.rows, 4)
    visit(outer)
    assert outer.inner.rows.tolist() == [[0, 1], [0, 0], [0, 1], [0, 10]]


@pytest.mark.parametrize("array", [np.zeros((2, 2), np.float32), np.zeros(4), np.zeros((4, 4))[:, :2]])
def test_a_state_refuses_an_array_that_kernels_would_misread(array):
    with pytest.raises(TypeError, match="rows must be"):
        Inner().rows = array


def test_capacity_is_a_power_of_two_that_settles():
    for n_used in [*range(200), 4094, 4095, 10**6]:
        for old in 0, 64, 4096, 2**26:
            new = capacity_for(n_used, old)
            assert n_used + 2 <= new <= max(16 * n_used, 4096)
            assert new.bit_count() == 1
            assert capacity_for(n_used, new) == new


def test_items_of_arrays_are_those_of_numpy():
    @jit.entry
    def shuffle(cube, flags, counts, out, row):
        cube[row, np.uint64(1), -1] = counts[-row] + cube[-2, row, np.uint32(3)]
        flags[row] = not flags[-1]
        counts[row] = 2.9
        out[0] = cube[:, 1][row, 0] + cube[row][2, 1] ** 2

    rng = np.random.default_rng(0)
    for row in 1, -2:
        arrays = (
            rng.random((3, 4, 5)),
            rng.random(4) < 0.5,
            np.arange(4, dtype=np.uint32),
            np.zeros(1, np.float32),
        )
        expected = [array.copy() for array in arrays]
        shuffle(*arrays, row)
        shuffle.py_func(*expected, row)
        for pair in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(
    "bounds", [(0, 5, 1), (2, 9, 3), (4, -1, -1), (7, 0, -3), (3, 3, 1), (5, 2, 1), (-4, 0, 2)]
)
def test_loops_are_those_of_python(bounds):
    assert visited(*bounds) == visited.py_func(*bounds)


@jit.entry
def visited(start, stop, step):
    digits = last = 0
    for last in range(start, stop, step):
        digits = 10 * digits + last
    for position, number in enumerate(range(start, stop, step)):
        digits += position * number
    return digits, last


@pytest.mark.parametrize("base", [State, Record])
@pytest.mark.parametrize("hint", [bool, np.ndarray, list[int]])
def test_a_field_of_another_kind_is_refused_by_name(base, hint):
    with pytest.raises(TypeError, match=r"Light\.is_on must be annotated int, float"):
        type("Light", (base,), {"__annotations__": {"is_on": hint}})


def test_a_compiled_method_needs_all_its_arguments():
    class Counter(State):
        count: int

        @compiled
        def add(self, step: int = 1):
            self.count += step

    with pytest.raises(TypeError, match=r"Counter.add its 1 argument\(s\) by position"):
        jit.entry(lambda counter: counter.add())(Counter())
