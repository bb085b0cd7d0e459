import numba
import pytest

from tensorly_stream._core import threads


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
