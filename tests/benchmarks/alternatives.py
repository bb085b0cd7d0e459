"""What a user would do in place of this package: TensorLy on a dense array, pyttb or GOCPT.

Run it through `tests.benchmarks.calls`. A library that cannot be imported is left out.
"""

import contextlib
import io
import time
from importlib.util import find_spec

import numpy as np
import pandas as pd
import sparse
from tensorly.cp_tensor import CPTensor
from tensorly.decomposition import parafac

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, metrics, sparse_parafac

N_PERIODS = 10
# Sweeps that an alternative spends on each period's window, starting from the last one's factors.
WARM_SWEEPS = 3


def _tensorly(tensor, cp, n_sweeps):
    return parafac(tensor, len(cp[0]), n_sweeps, init=CPTensor(cp), tol=0)


def _pyttb(tensor, cp, n_sweeps):
    import pyttb

    if isinstance(tensor, np.ndarray):
        given = pyttb.tensor(np.asfortranarray(tensor), copy=False)
    else:
        given = pyttb.sptensor(tensor.coords.T, tensor.data[:, None], tensor.shape)
    start = pyttb.ktensor(list(cp[1]), cp[0])
    found = pyttb.cp_als(given, len(cp[0]), stoptol=0, maxiters=n_sweeps, init=start, printitn=0)[0]
    return found.weights, found.factor_matrices


def _ours(tensor, cp, n_sweeps):
    return sparse_parafac(tensor, len(cp[0]), init=cp, n_iter_max=n_sweeps, tol=0)


def _solvers():
    return {"TensorLy": _tensorly} | ({"pyttb": _pyttb} if find_spec("pyttb") else {})


def _timed(call, *args):
    start = time.perf_counter()
    return call(*args), (time.perf_counter() - start) * 1e3


def _planted(shape, rank, rng):
    """A dense tensor of that rank, with 10% noise."""
    tensor = CPTensor((None, [rng.standard_normal((size, rank)) for size in shape])).to_tensor()
    return tensor + 0.1 * tensor.std() * rng.standard_normal(shape)


def window(size, rate, rank, seed, n_steps=5):
    """Milliseconds per period of `rate` rows. The others update once a period, and ContinuousCP on every event."""
    length = N_PERIODS + n_steps
    events = datasets.make_stream(
        rate * length, (size, size), rank, period=1, length=length, noise=0.05, random_state=seed
    )
    periods = [rows for _, rows in events.groupby(events["time"] // 1)]
    model = ContinuousCP(
        rank, 1, N_PERIODS, modes=["mode_0", "mode_1"], shape=(size, size), random_state=seed
    )
    first = model.fit(pd.concat(periods[:N_PERIODS])).decomposition_

    def count(rows):
        cells = rows["mode_0"].to_numpy() * size + rows["mode_1"].to_numpy()
        return np.bincount(cells, minlength=size**2).reshape(size, size, 1).astype(float)

    def step(solve, tensor, cp, rows):
        tensor = np.concatenate([tensor[..., 1:], count(rows)], axis=-1)
        given = (
            sparse.COO(tensor) if solve is _pyttb and np.count_nonzero(tensor) < tensor.size / 50 else tensor
        )
        weights, (*factors, times) = cp
        return tensor, solve(given, (weights, [*factors, np.vstack([times[1:], times[-1]])]), WARM_SWEEPS)

    spent = [_timed(model.partial_fit, rows)[1] for rows in periods[N_PERIODS:]]
    yield "ours", np.median(spent), model.fitness()
    for name, solve in _solvers().items():
        tensor, cp, spent = np.concatenate([*map(count, periods[:N_PERIODS])], axis=-1), first, []
        for rows in periods[N_PERIODS:]:
            (tensor, cp), milliseconds = _timed(step, solve, tensor, cp, rows)
            spent.append(milliseconds)
        yield name, np.median(spent), metrics.fitness(cp, tensor)


def static(size, density, rank, seed):
    """Milliseconds for ten sweeps from one start. TensorLy gets a dense array, as does pyttb above 2% fill."""
    rng, shape = np.random.default_rng(seed), (size,) * 3
    dense = _planted(shape, rank, rng) * (rng.random(shape) < density)
    given = dense if density == 1 else sparse.COO(dense)
    start = np.ones(rank), [rng.random((size, rank)) for _ in shape]
    for name, solve in ({"ours": _ours} | _solvers()).items():
        tensor = dense if solve is _tensorly or (solve is _pyttb and density > 0.02) else given
        solve(tensor, start, 1)
        cp, milliseconds = _timed(solve, tensor, start, 10)
        yield name, milliseconds, metrics.fitness(cp, dense)


def growth(size, density, rank, seed, n_first=30, n_steps=10):
    """Milliseconds per new slice of a tensor that grows in its last mode."""
    rng, shape = np.random.default_rng(seed), (size, size, n_first + n_steps)
    dense = _planted(shape, rank, rng) * (rng.random(shape) < density)
    first, slices = dense[..., :n_first].copy(), [dense[..., [at]] for at in range(n_first, shape[-1])]
    convert = np.asarray if density == 1 else sparse.COO
    for solver in "summary", "inparten2":
        model = IncrementalParafac(rank, solver=solver, random_state=seed).fit(convert(first))
        cp = start = model.decomposition_
        spent = [
            _timed(lambda new, model=model: model.partial_fit(new, append=-1), convert(new))[1]
            for new in slices
        ]
        yield f"ours, {solver}", np.median(spent), metrics.fitness(model.decomposition_, dense)
    spent = []
    for end in range(n_first + 1, shape[-1] + 1):
        weights, (*factors, times) = cp
        grown = weights, [*factors, np.vstack([times, times[-1]])]
        cp, milliseconds = _timed(_tensorly, dense[..., :end].copy(), grown, WARM_SWEEPS)
        spent.append(milliseconds)
    yield "TensorLy", np.median(spent), metrics.fitness(cp, dense)
    if find_spec("GOCPT"):
        from GOCPT import otf, utils

        # Its classes also rebuild the whole tensor to report a score, so only their update rules are timed.
        with contextlib.redirect_stdout(io.StringIO()):
            peer = otf.OnlineCPD(first, rank, iters=1)
            peer.factors = [*start.factors[:-1], start.factors[-1] * start.weights]
            peer.cal_aux()
        factors, state, spent = [factor.copy() for factor in peer.factors], (peer.factors, peer.P, peer.Q), []
        for new in slices:
            (*state, _), milliseconds = _timed(utils.OnlineCPD_update, new, *state)
            spent.append(milliseconds)
        yield "GOCPT, OnlineCPD", np.median(spent), metrics.fitness((None, state[0]), dense)
        spent = []
        for new in slices:
            (factors, _), milliseconds = _timed(utils.GOCPTE_fac_update, [new, rank], factors)
            spent.append(milliseconds)
        yield "GOCPT, GOCPTE", np.median(spent), metrics.fitness((None, factors), dense)


# A job, the size of each mode but time, and the rows per period or the share of cells that are filled.
JOBS = [
    *[
        (window, 30, 300),
        (window, 30, 30_000),
        (window, 300, 3000),
        (window, 300, 30_000),
        (window, 1000, 3000),
    ],
    *[(static, 30, 1), (static, 150, 1), (static, 150, 0.3), (static, 150, 0.01)],
    *[(growth, 30, 1), (growth, 300, 1), (growth, 300, 0.01)],
]


def compare(rank: int, seed: int, names: list[str] | None) -> pd.DataFrame:
    """Return the time and the fitness of each library on the jobs with these names, by default all."""
    rows = [
        (job.__name__, size, fill, *result)
        for job, size, fill in JOBS
        if not names or job.__name__ in names
        for result in job(size, fill, rank, seed)
    ]
    return pd.DataFrame(rows, columns=["job", "size", "fill", "library", "ms", "fitness"])
