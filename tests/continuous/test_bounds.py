"""The kernels with every index checked. That takes another compilation, and so another process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tensorly_stream.continuous.engine import DivergenceError
from tests.continuous.common import SOLVERS, STABLE, new_model, part, pickled, random_table


def stream_through_every_path():
    for solver in SOLVERS:
        for rank, shape, n_periods in (1, (9,), 1), (5, (40, 9), 3), (27, (9, 8, 7, 6, 5), 35):
            events = random_table(300, shape, 0, 6 * n_periods)
            model = new_model(rank, 4, n_periods, len(shape), solver=solver, n_samples=3)
            try:
                model.partial_fit_score(part(events, slice(0, None, 2)))
                model = pickled(model).partial_fit(part(events, slice(-99, None, 2)))
                model.advance_to(model.time_ + 1).anomalies()
                model.advance_to(1000).update((0,) * len(shape), 1000)
            except DivergenceError:
                assert solver not in STABLE
    # Large enough for sweeps to pause, and for storage to grow and shrink.
    for solver, rank in ("refresh", 62), ("sns_rnd+", 2):
        model = new_model(rank, 1000, solver=solver, effort=0.1)
        model.partial_fit_score(random_table(30_000, (900, 900), 0, 3500))
        pickled(model.advance_to(6490)).partial_fit(random_table(100, (900, 900), 6000, 9000))


def spoil_an_inner_kernel(solver):
    """Take away the rows of a matrix that only vector loads, several calls deep, touch."""
    model = new_model(solver=solver)
    engine = model.advance_to(0)._stream.engine
    owner, name = (
        (engine.solver.sweep.solver, "targets") if solver == "refresh" else (engine.solver.solver, "panel")
    )
    setattr(owner, name, getattr(owner, name)[:1])
    with pytest.raises(IndexError):
        model.partial_fit(random_table(50, (4, 4), 0, 10))


def test_no_index_is_out_of_bounds():
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", __name__],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    stream_through_every_path()
    spoil_an_inner_kernel("refresh")
    spoil_an_inner_kernel("sns_vec+")
