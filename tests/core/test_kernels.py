"""SIMD rows, objects shared with kernels, bounds checks and the compilation cache."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import tensorly_stream
from tensorly_stream._core import jit, lanes
from tensorly_stream._core.lanes import (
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
from tensorly_stream._core.state import Ids, Matrix, State, capacity_for, compiled, expanded, resized

ROOT = Path(tensorly_stream.__file__).parent.parent


def python(*arguments, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-B", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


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


INNER = """
from tiny._core.jit import kernel

@kernel
def inner():
    return {}
"""
OUTER = """
from tiny._core.jit import entry
from tiny.part.inner import inner

@entry
def outer():
    return inner()

print(outer(), len(outer.stats.cache_hits))
"""


@pytest.fixture
def tiny(tmp_path):
    """A package with our way of compiling, and an entry point that calls a kernel in another folder."""
    for name in "_core", "part/deep":
        (tmp_path / "tiny" / name).mkdir(parents=True)
    shutil.copy(jit.__file__, tmp_path / "tiny/_core")
    (tmp_path / "tiny/part/inner.py").write_text(INNER.format(1))
    (tmp_path / "tiny/part/deep/outer.py").write_text(OUTER)
    return tmp_path


def test_an_edited_kernel_never_runs_stale_code(tiny):
    assert [python("-c", "import tiny.part.deep.outer", folder=tiny) for _ in range(2)] == ["1 0", "1 1"]
    (tiny / "tiny/part/inner.py").write_text(INNER.format(2))
    assert python("-c", "import tiny.part.deep.outer", folder=tiny) == "2 0"


def test_kernels_run_where_no_cache_can_be_written(tiny):
    # A file in a folder's place stops root too, which permissions would not.
    blocker = tiny / "tiny/part/deep/__pycache__"
    blocker.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocker))
    assert python("-c", "import tiny.part.deep.outer", folder=tiny, **homes) == "1 0"
    assert not list(tiny.rglob("*.nbi"))


def test_the_cache_key_covers_every_file_that_holds_compiled_code():
    for path in (ROOT / "tensorly_stream").rglob("*.py"):
        source = path.read_text()
        if any(f"@{name}\n" in source for name in ("compiled", "expanded", "by_blocks", "inlined", "kernel")):
            before = jit._digest.__wrapped__(path.parent)
            with pytest.MonkeyPatch.context() as patch:
                read = Path.read_bytes
                patch.setattr(
                    Path, "read_bytes", lambda p, path=path, read=read: read(p) + b"#" * (p == path)
                )
                assert jit._digest.__wrapped__(path.parent) != before, path
