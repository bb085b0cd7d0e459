"""Large jobs for `IncrementalParafac` that need no peer.

    python -m tests.benchmarks.large {paper,netflix}

paper: a 250³ tensor of density 20% grows to 500³ with density 5%, 10% or 20%; rank 10, 10 sweeps.
netflix: 99M generated entries of that data set's shape; the last 7 days come one by one.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import sparse

from tensorly_stream import IncrementalParafac, metrics
from tests.benchmarks.tensors import memory, reset_peak_memory, skewed

SOLVERS = "summary", "inparten2"


def seconds(call: Callable, *args, **kwargs) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def entries(X: sparse.COO, chosen: np.ndarray, shape: tuple) -> sparse.COO:
    return sparse.COO(
        X.coords.compress(chosen, axis=1), X.data[chosen], shape, sorted=True, has_duplicates=False
    )


def paper() -> None:
    rng = np.random.default_rng(0)
    draws = rng.integers(100, size=(500, 500, 500), dtype=np.uint8)
    for percent in 5, 10, 20:
        present = draws < percent
        present[:250, :250, :250] = draws[:250, :250, :250] < 20
        coords = np.array(np.nonzero(present))
        X = sparse.COO(coords, rng.random(coords.shape[1]), present.shape, sorted=True, has_duplicates=False)
        old = (coords < 250).all(axis=0)
        first, added = entries(X, old, (250, 250, 250)), entries(X, ~old, X.shape)
        for solver in SOLVERS:
            model = IncrementalParafac(10, solver=solver, n_iter_max=10, tol=0, update_tol=0, random_state=0)
            fit, update = seconds(model.fit, first), seconds(model.partial_fit, added)
            error = metrics.relative_error(model.decomposition_, X)
            print(f"{percent}%, {added.nnz:,} new, {solver}: {fit=:.2f} s, {update=:.2f} s, {error=:.4f}")


def netflix() -> None:
    shape = 2_649_429, 17_770, 2_182
    X = skewed(shape, 99_000_000, 0.6)
    start = shape[2] - 7
    first, last = (
        entries(X, X.coords[2] < start, (*shape[:2], start)),
        entries(X, X.coords[2] >= start, shape),
    )
    days = [last[:, :, day] for day in range(start, shape[2])]
    print(f"{X.nnz:,} entries in {X.nbytes / 1e6:.0f} MB, {days[0].nnz:,} a day")
    del X
    for solver in SOLVERS:
        before = reset_peak_memory()
        model = IncrementalParafac(10, solver=solver, n_iter_max=10, random_state=0)
        fit = seconds(model.fit, first)
        update = np.mean([seconds(model.partial_fit, day, append=2) for day in days])
        peak = memory("VmHWM") - before
        print(f"{solver}: fit {fit:.1f} s, a day {update * 1000:.0f} ms, peak {peak:.0f} MB beyond the input")
        del model


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (paper, netflix)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args().job]()
