"""Settings and fixtures for the whole suite."""

import os
import signal

import pytest
import tensorly as tl
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")

# The first example of a test may wait for the compiler, hence no deadline.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts background jobs with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(params=["numpy", "pytorch"])
def backend(request):
    """Run a test under each TensorLy backend that is installed."""
    if request.param == "pytorch":
        pytest.importorskip("torch")
    tl.set_backend(request.param)
    yield request.param
    tl.set_backend("numpy")
