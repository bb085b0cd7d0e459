"""Dense slices that arrive one by one, beside TensorLy's warm sweeps and GOCPT's OnlineCPD.

    python -m tests.benchmarks.arrays [window] [gaps] [growth] [quality]

Times are in ms: for `gaps` and `quality` means, and else medians with the libraries taking turns on each slice.
GOCPT is left out if it cannot be imported.
"""

import argparse
import contextlib
import io
import time
from importlib.util import find_spec

import numpy as np
import pandas as pd
import tensorly as tl
from tensorly.cp_tensor import CPTensor
from tensorly.decomposition import parafac

from tensorly_stream import IncrementalParafac, metrics

WARM_SWEEPS = 3
#: TensorLy's error counts as equal to ours within this factor.
EQUAL = 1.001


def planted(shape, rank, seed=0):
    """A dense tensor of that rank, with 10% noise."""
    rng = np.random.default_rng(seed)
    X = tl.cp_to_tensor((None, [rng.standard_normal((size, rank)) for size in shape]))
    return X + 0.1 * X.std() * rng.standard_normal(shape)


def timed(call, *args, **options):
    start = time.perf_counter()
    return call(*args, **options), (time.perf_counter() - start) * 1e3


def warm(X, cp, n_gone=0, n_sweeps=WARM_SWEEPS, **options):
    """TensorLy's sweeps from the last factors, with the last row repeated for the new slice."""
    weights, (*factors, times) = cp
    start = CPTensor((weights, [*factors, np.vstack([times[n_gone:], times[-1]])]))
    return parafac(X, len(weights), n_sweeps, init=start, tol=0, **options)


def window():
    """Only TensorLy's sweeps are timed, and not the copy that moves its window."""
    for size, length, rank in [
        (30, 10, 5),
        (30, 48, 5),
        (30, 48, 10),
        (100, 20, 5),
        (200, 20, 10),
        (500, 10, 5),
    ]:
        X = planted((size, size, length + (60 if size <= 100 else 14)), rank)
        model = IncrementalParafac(rank, window=length, random_state=0).fit(X[..., :length])
        cp, ours, theirs = model.decomposition_, [], []
        for end in range(length + 1, X.shape[-1] + 1):
            last = X[..., end - length : end].copy()
            ours.append(timed(model.partial_fit, X[..., end - 1].copy(), append=2)[1])
            cp, milliseconds = timed(warm, last, cp, 1)
            theirs.append(milliseconds)
        yield {
            "size": size,
            "window": length,
            "rank": rank,
            "ours": np.median(ours),
            "ours, mean": np.mean(ours[1:]),
            "TensorLy": np.median(theirs),
            "speed-up": np.median(theirs) / np.median(ours),
            "error ratio": model.errors_[-1] / metrics.relative_error(cp, last),
        }


def race(X, rank, length, is_seen=None):
    """Slide a window over `X`, and return mean times and errors.

    TensorLy makes three warm sweeps a slice, and then the fewest at which its mean error is equal to ours. Only that
    number is chosen in hindsight. Errors are over that of a fresh ``parafac``, at every third slice.
    """
    ends = range(length + 1, X.shape[-1] + 1)
    masks = [None if is_seen is None else is_seen[..., end - length : end].copy() for end in [length, *ends]]
    first_mask, *masks = masks
    windows = [X[..., end - length : end].copy() for end in ends]
    windows = [last if mask is None else last * mask for last, mask in zip(windows, masks, strict=True)]
    fresh = {
        at: metrics.relative_error(
            parafac(windows[at], rank, mask=masks[at], random_state=0), windows[at], mask=masks[at]
        )
        for at in range(0, len(windows), 3)
    }

    def run(update):
        times, ratios = [], []
        for at, (last, mask) in enumerate(zip(windows, masks, strict=True)):
            cp, milliseconds = update(last, mask)
            times.append(milliseconds)
            if at in fresh:
                ratios.append(metrics.relative_error(cp, last, mask=mask) / fresh[at])
        return np.mean(times), np.mean(ratios), max(ratios)

    def ours():
        model = IncrementalParafac(rank, window=length, random_state=0).fit(X[..., :length], mask=first_mask)

        def update(last, mask):
            milliseconds = timed(
                model.partial_fit, last[..., -1], append=-1, mask=None if mask is None else mask[..., -1]
            )[1]
            return model.decomposition_, milliseconds

        return model.decomposition_, run(update)

    def theirs(n_sweeps):
        cps = [first]

        def update(last, mask):
            cps[0], milliseconds = timed(warm, last, cps[0], 1, n_sweeps, mask=mask)
            return cps[0], milliseconds

        return run(update)

    ours()  # Loads the kernels.
    first, (our_time, ratio, worst) = ours()
    warm_time, warm_ratio, _ = theirs(WARM_SWEEPS)
    for n_sweeps in 1, 2, 3, 5, 8, 12, 20, 30, 50:
        equal_time, equal_ratio, _ = theirs(n_sweeps)
        if equal_ratio <= EQUAL * ratio:
            break
    return {
        "ours": our_time,
        "error": ratio,
        "worst": worst,
        "3 sweeps": warm_time,
        "their error": warm_ratio,
        "sweeps to equal": n_sweeps if equal_ratio <= EQUAL * ratio else f"> {n_sweeps}",
        "their time": equal_time,
    }


def gaps(rank=5, length=20):
    """A window with a fifth of its cells missing, beside TensorLy's warm sweeps with a mask."""
    switching = np.dstack([planted((30, 30, 25), rank, seed) for seed in range(2)])
    for name, X in [
        ("30 x 30", planted((30, 30, length + 30), rank)),
        ("100 x 100", planted((100, 100, length + 12), rank)),
        ("all patterns change", switching),
    ]:
        yield {"data": name, **race(X, rank, length, np.random.default_rng(1).random(X.shape) < 0.8)}


def online_cpd(first, cp):
    """Return OnlineCPD's update rule. Its class also rebuilds the whole tensor to report a score."""
    from GOCPT import otf, utils

    with contextlib.redirect_stdout(io.StringIO()):
        peer = otf.OnlineCPD(first, len(cp.weights), iters=1)
        peer.factors = [*cp.factors[:-1], cp.factors[-1] * cp.weights]
        peer.cal_aux()
    state = [peer.factors, peer.P, peer.Q]

    def update(new):
        state[:] = utils.OnlineCPD_update(new[..., None], *state)[:3]

    return update


def growth(n_first=30):
    for size, rank in [(5, 2), (10, 3), (10, 5), (30, 5), (30, 10), (100, 10), (300, 10)]:
        X = planted((size, size, n_first + (40 if size <= 100 else 12)), rank)
        first = X[..., :n_first].copy()
        models = {
            solver: IncrementalParafac(rank, solver=solver, random_state=0).fit(first)
            for solver in ("summary", "inparten2")
        }
        cp = models["summary"].decomposition_
        online = online_cpd(first, models["summary"].decomposition_) if find_spec("GOCPT") else None
        rows = []
        for end in range(n_first + 1, X.shape[-1] + 1):
            new = X[..., end - 1].copy()
            rows.append({name: timed(model.partial_fit, new, append=2)[1] for name, model in models.items()})
            cp, rows[-1]["TensorLy"] = timed(warm, X[..., :end].copy(), cp)
            rows[-1]["OnlineCPD"] = timed(online, new)[1] if online else np.nan
        added = [
            metrics.relative_error(each.decomposition_, X) - metrics.relative_error(cp, X)
            for each in models.values()
        ]
        yield {"size": size, "rank": rank, **pd.DataFrame(rows).median(), "most added error": max(added)}


def quality():
    """A window on TensorLy's data sets, and on patterns that change."""
    kinetic = tl.datasets.load_kinetic()
    kinetic = np.moveaxis(kinetic.tensor[~kinetic.missing_values_position.any(axis=(1, 2, 3))], 0, -1)
    pines = tl.datasets.load_indian_pines().tensor[::3, ::3, ::2].astype(float)
    covid = np.moveaxis(tl.datasets.load_covid19_serology().tensor[:150], 0, -1)
    switching = np.dstack([planted((30, 30, 25), 5, seed) for seed in range(3)])
    for name, X, rank, length in [
        ("kinetic", kinetic, 3, 10),
        ("Indian Pines by band", pines, 5, 20),
        ("Indian Pines by row", np.moveaxis(pines, 0, -1), 5, 12),
        ("COVID", covid, 4, 30),
        ("all patterns change twice", switching, 5, 10),
    ]:
        yield {"data": name, **race(X, rank, length)}


def main() -> None:
    jobs = {job.__name__: job for job in (window, gaps, growth, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    for name in parser.parse_args().jobs:
        print(pd.DataFrame(jobs[name]()).to_string(index=False, float_format="%.3f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
