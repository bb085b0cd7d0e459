"""The disk cache of compiled code."""

import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorly_stream import _compiled


def python(*arguments, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-B", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


INNER = """
from tiny._compiled.jit import kernel

@kernel
def inner():
    return {}
"""
OUTER = """
from tiny._compiled.jit import entry
from tiny.part.inner import inner

@entry
def outer():
    return inner()

@entry
def ask(solver):
    return solver.answer()
"""
SOLVER = """
from tiny._compiled.state import State, compiled

class Solver(State):
    offset: int

    @compiled
    def answer(self):
        return self.offset + {}
"""
CALL = "from tiny.outer import outer; print(outer(), len(outer.stats.cache_hits))"
ASK = (
    "from tiny.outer import ask; from tiny.{} import Solver; print(ask(Solver()), len(ask.stats.cache_hits))"
)


@pytest.fixture
def tiny(tmp_path):
    """A package with our way of compiling, whose entry points call kernels in other files."""
    for name in "_compiled", "part":
        (tmp_path / "tiny" / name).mkdir(parents=True)
    for path in Path(_compiled.__file__).parent.glob("*.py"):
        (tmp_path / "tiny/_compiled" / path.name).write_text(
            path.read_text().replace("tensorly_stream", "tiny")
        )
    files = {"part/inner": INNER.format(1), "outer": OUTER, "one": SOLVER.format(1), "two": SOLVER.format(2)}
    for name, source in files.items():
        (tmp_path / f"tiny/{name}.py").write_text(source)
    return tmp_path


def test_an_edited_kernel_never_runs_stale_code(tiny):
    assert [python("-c", CALL, folder=tiny) for _ in range(2)] == ["1 0", "1 1"]
    (tiny / "tiny/part/inner.py").write_text(INNER.format(2))
    assert python("-c", CALL, folder=tiny) == "2 0"


def test_an_edited_method_of_an_argument_never_runs_stale_code(tiny):
    assert python("-c", ASK.format("one"), folder=tiny) == "1 0"
    (tiny / "tiny/one.py").write_text(SOLVER.format(3))
    assert python("-c", ASK.format("one"), folder=tiny) == "3 0"


def zipped(tiny):
    """Return the variables under which Python finds the package in a zip file, as with Spark's --py-files."""
    for folder in "tiny", "tiny/part":
        (tiny / folder / "__init__.py").touch()
    (tiny / "elsewhere").mkdir(exist_ok=True)
    archive = shutil.make_archive(tiny / "package", "zip", tiny, "tiny")
    return {"folder": tiny / "elsewhere", "PYTHONPATH": archive, "XDG_CACHE_HOME": str(tiny / "cache")}


def test_an_upgrade_inside_a_zip_file_never_runs_stale_code(tiny):
    assert [python("-c", CALL, **zipped(tiny)) for _ in range(2)] == ["1 0", "1 1"]
    (tiny / "tiny/part/inner.py").write_text(INNER.format(2))
    assert python("-c", CALL, **zipped(tiny)) == "2 0"


def test_code_without_its_source_is_not_cached(tiny):
    inner = tiny / "tiny/part/inner.py"
    py_compile.compile(inner, inner.with_suffix(".pyc"))
    inner.unlink()
    assert python("-c", CALL, folder=tiny) == "1 0"
    assert not list(tiny.rglob("*.nbc"))


def test_kernels_are_compiled_where_numba_is_disabled(tiny):
    (tiny / "tiny/one.py").write_text(SOLVER.format("min(4, len(range(9)))"))
    theirs = "; import numba; print(type(numba.njit(lambda: 0)).__name__)"
    assert python("-c", ASK.format("one") + theirs, folder=tiny, NUMBA_DISABLE_JIT="1") == "4 0\nfunction"


def test_two_first_runs_with_different_solvers_keep_their_code_apart(tiny):
    # Neither run sees the other's files, as when they start together.
    folder = tiny / "tiny/__pycache__"
    python("-c", ASK.format("one"), folder=tiny)
    folder.rename(tiny / "first")
    python("-c", ASK.format("two"), folder=tiny)
    assert not {path.name for path in folder.iterdir()} & {path.name for path in (tiny / "first").iterdir()}
    shutil.copytree(tiny / "first", folder, dirs_exist_ok=True)
    assert [python("-c", ASK.format(name), folder=tiny) for name in ("one", "two")] == ["1 1", "2 1"]


def test_kernels_run_where_no_cache_can_be_written(tiny):
    # A file in a folder's place stops root too, which permissions would not.
    blocker = tiny / "tiny/__pycache__"
    blocker.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocker))
    assert python("-c", CALL, folder=tiny, **homes) == "1 0"
    assert not list(tiny.rglob("*.nbc"))


def test_kernels_run_when_the_disk_fills_up(tiny):
    pytest.importorskip("resource")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
    assert python("-c", limit + CALL, folder=tiny) == "1 0"
    assert not list(tiny.rglob("*.nbc*"))
