"""The time that each loss takes: beside ALTO's CP-APR, SPLATT's ``complete``, TensorLy, and the default `ContinuousCP`.

    python -m tests.benchmarks.peers DATA_FOLDER [PARTS] --alto PATH/cpd64 --splatt PATH/splatt

The parts are apr, complete, masked, rows, latency and predict. A peer's time is that of its iterations alone.
Ours is a whole default call of `sparse_parafac`. Set ``NUMBA_NUM_THREADS`` to the number of threads for both.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import sparse
from tensorly.decomposition import parafac

from tensorly_stream import ContinuousCP, sparse_parafac
from tensorly_stream.models.algebra import cell_values
from tests.benchmarks.alto import run
from tests.benchmarks.models import arrays, by_day, held_out_error, hidden, rmse
from tests.benchmarks.streams import RANK, load_stream, read_departures
from tests.benchmarks.tensors import skewed

Lines = Iterator[str]


def tensor(rows: pd.DataFrame, value: str | None = None) -> sparse.COO:
    """Return the count of each cell, or the mean of its values."""
    cells = (
        rows.value_counts().loc[lambda x: x > 0]
        if value is None
        else rows.groupby(list(rows.drop(columns=value)))[value].mean()
    )
    codes = cells.index.remove_unused_levels().codes
    return sparse.COO(
        np.array(codes, np.int64), cells.to_numpy(float), tuple(int(c.max()) + 1 for c in codes)
    )


def write(path: Path, coords: np.ndarray, values: np.ndarray) -> Path:
    pd.DataFrame(coords.T + 1).assign(value=values).to_csv(path, sep=" ", header=False, index=False)
    return path


def timed(call: Callable) -> tuple[object, float]:
    """Return a call's result, and the shorter time of two."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def ours(X: sparse.COO, rank: int, loss_of: Callable, **params) -> tuple[float, float]:
    """Return the loss and the time of a default call."""
    cp, seconds = timed(lambda: sparse_parafac(X, rank, random_state=0, **params))
    return loss_of(cp), seconds


def apr(args: argparse.Namespace, scratch: Path) -> Lines:
    """Minus the log-likelihood per count after ALTO's default of 10 outer iterations, and after 30."""
    crime = pd.read_parquet(args.folder / "chicago_crime.parquet")
    flights = read_departures(args.folder / "flights.csv.zip")
    for name, X in {
        "crime": tensor(
            crime.assign(time=crime["time"].dt.to_period("M"), hour=crime["time"].dt.hour)[-400_000:]
        ),
        "flights": tensor(flights[["tailnum", "dest"]].assign(week=flights["time"].dt.isocalendar().week)),
        "generated": skewed((3_000, 2_000, 100), 500_000, 0.8),
    }.items():

        def loss_of(cp: tuple, X: sparse.COO = X) -> float:
            total = cp[0] @ np.prod([factor.sum(axis=0) for factor in cp[1]], axis=0)
            return (total - X.data @ np.log(cell_values(*cp, X.coords))) / X.data.sum()

        path = write(scratch / "counts.tns", X.coords, X.data)
        loss, own = ours(X, RANK, loss_of, loss="poisson")
        yield f"{name}, {X.nnz:,} cells: ours {loss:.4f} in {own:.3f} s"
        for n_outer in 10, 30:
            text = run([args.alto, "-l", "apr", "-i", path, "-r", RANK, "-m", n_outer, "-x", 1], args.threads)
            likelihood, seconds = (
                float(re.findall(rf"{key} += (\S+)", text)[0]) for key in ("likelihood", "iteration time")
            )
            target = -likelihood / X.data.sum()
            yield f"{name}: ALTO {target:.4f} after {n_outer} in {seconds:.2f} s; {seconds / own:.1f}x"


def splatt_epochs(args: argparse.Namespace, paths: tuple[Path, Path], *options) -> np.ndarray:
    """Return the held-out RMSE after each of SPLATT's epochs, and its time so far."""
    common = "-r", 10, "-t", args.threads, "--seed", 1, "--nowrite"
    text = run([args.splatt, "complete", *paths, *common, *options], args.threads)
    return np.array(re.findall(r"RMSE-vl: (\S+) +time: ([\d.]+)s", text), float)


def complete(args: argparse.Namespace, scratch: Path) -> Lines:
    """The lowest held-out RMSE of SPLATT's three methods over a grid of penalties, and that run's time to reach it."""
    rng, taxi = np.random.default_rng(0), pd.read_parquet(args.folder / "nyc_green_taxi.parquet")
    flights = pd.read_csv(args.folder / "flights.csv.zip").dropna(subset="air_time")
    planted = skewed((5_000, 2_000, 50), 400_000, 0.8)
    factors = [rng.standard_normal((size, 6)) for size in planted.shape]
    planted.data = (
        3.5 + cell_values(np.full(6, 0.4), factors, planted.coords) + 0.5 * rng.standard_normal(planted.nnz)
    )
    zones = by_day(taxi[taxi["time"].between("2020-09-01", "2021-03-01")])
    zones = (
        zones.assign(slot=zones["slot"] // 6)[["PULocationID", "day", "slot"]].value_counts().reset_index()
    )
    for name, X in {
        "air times": tensor(flights[["tailnum", "dest", "month", "air_time"]], "air_time"),
        "pick-ups": tensor(zones, "count"),
        "generated": planted,
    }.items():
        is_held, runs = rng.random(X.nnz) < 0.1, []
        train, test = ((X.coords[:, chosen], X.data[chosen]) for chosen in (~is_held, is_held))
        paths = write(scratch / "train.tns", *train), write(scratch / "test.tns", *test)
        for method, penalty in args.grid:
            epochs = splatt_epochs(args, paths, "-a", method, "--reg", penalty, "-i", 60)
            # The first epoch within a thousandth of the best, so that a slow tail does not count against it.
            if not np.isnan(best := np.nanmin(epochs[:, 0])):
                runs.append((best, epochs[np.argmax(epochs[:, 0] <= 1.001 * best), 1], method, penalty))
        target, seconds, method, penalty = min(runs)

        def loss_of(cp: tuple, test: tuple = test) -> float:
            return rmse(test[1] - cell_values(*cp, test[0]))

        loss, own = ours(sparse.COO(*train, X.shape), 10, loss_of, absent="missing")
        yield f"{name}, {X.nnz:,} cells: ours {loss:.4f} in {own:.3f} s"
        yield f"{name}: SPLATT's best {target:.4f} ({method}, {penalty}) in {seconds:.2f} s; {seconds / own:.1f}x"
        epochs = splatt_epochs(args, paths)
        target, seconds = np.nanmin(epochs[:, 0]), epochs[-1, 1]
        yield f"{name}: SPLATT's default call {target:.4f} in {seconds:.2f} s; {seconds / own:.1f}x"


def masked(args: argparse.Namespace, scratch: Path) -> Lines:
    """Dense arrays with 30% of their cells hidden: the held-out error and the time of both default calls."""
    for name, (X, rank) in arrays().items():
        is_hidden = hidden(X, 0.3, "cells")
        is_seen = ~is_hidden & ~np.isnan(X)
        given = np.where(is_seen, X, 0.0)
        mask = is_seen.astype(float)
        for size in rank, 2 * rank:
            start = time.perf_counter()
            theirs = parafac(given, size, mask=mask, init="random", random_state=0)
            seconds = time.perf_counter() - start
            cp, own = timed(partial(sparse_parafac, given, size, mask=mask, random_state=0))
            yield (
                f"{name}, rank {size}: TensorLy {held_out_error(theirs, X, is_hidden):.4f} in {seconds:.3f} s; "
                f"ours {held_out_error(cp, X, is_hidden):.4f} in {own:.3f} s; {seconds / own:.1f}x"
            )


def rows(args: argparse.Namespace, scratch: Path) -> Lines:
    """Microseconds per row of `partial_fit`, after a `fit` of the first window."""
    jobs = [
        (name, load_stream(name, args.folder))
        for name in ("taxi", "crime", "email", "flights", "bikes", "school", "movielens", "tailnum")
    ]
    jobs = [(name, *stream.split(20), stream.params) for name, stream in jobs]
    lab = pd.read_parquet(args.folder / "intel_lab.parquet")
    setting = {"rank": 10, "period": "1h", "n_periods": 48, "modes": ["mote", "quantity"], "value": "value"}
    for name, first, rest, params in [*jobs, ("lab", lab[:60_000], lab[60_000:160_000], setting)]:
        first, rest = (
            part if params["value"] else part.assign(value=1.0) for part in (first, rest[:100_000])
        )
        costs = {}
        for kind in [{}, {"loss": "poisson"}, {"absent": "missing"}][:: 2 if name == "lab" else 1]:
            noise = (
                np.random.default_rng(0).random(len(rest)) if "absent" in kind and not params["value"] else 0
            )
            model = ContinuousCP(**params | {"value": "value"}, **kind, n_iter_max=20, random_state=0).fit(
                first
            )
            later = rest.assign(value=rest["value"] + noise)
            model.partial_fit(later[:10])
            start = time.process_time()
            model.partial_fit(later[10:])
            costs[" ".join(kind.values())] = (time.process_time() - start) / len(later) * 1e6
        default = costs.pop("")
        yield f"{name}: default {default:.2f}; " + "; ".join(
            f"{k} {c:.2f} ({c / default:.1f}x)" for k, c in costs.items()
        )


def latency(args: argparse.Namespace, scratch: Path) -> Lines:
    """100,000 calls of `update` on a window of 500,000 rows over 3,000 x 2,000 labels."""
    rng, n = np.random.default_rng(0), 500_000
    a, b = ((rng.random(n + 100_000) ** 2 * size).astype(int) for size in (3_000, 2_000))
    table = pd.DataFrame(
        {"a": a, "b": b, "time": np.arange(len(a)), "value": rng.integers(1, 4, len(a)) + a % 3.0}
    )
    for kind in {}, {"loss": "poisson"}, {"absent": "missing"}:
        model = ContinuousCP(RANK, n // 10, modes=["a", "b"], value="value", n_iter_max=5, **kind).fit(
            table[:n]
        )
        seconds = []
        for *labels, now, value in table[n:].itertuples(index=False):
            start = time.perf_counter()
            model.update(tuple(labels), now, value)
            seconds.append(time.perf_counter() - start)
        high, worst = np.percentile(seconds[1:], [99.9, 100]) * 1e3
        yield f"{kind}: mean {np.mean(seconds[1:]) * 1e6:.1f} µs, 99.9th percentile {high:.2f} ms, worst {worst:.1f} ms"


def predict(args: argparse.Namespace, scratch: Path) -> Lines:
    """With missing cells: a `predict` of one cell, straight after an `update` and again."""
    rng = np.random.default_rng(0)
    for per_period, n_periods in (1_000, 10), (1_000, 1_000), (100_000, 10):
        n = per_period * n_periods
        a, b = rng.integers(0, 2_000, (2, n))
        table = pd.DataFrame({"a": a, "b": b, "time": np.arange(n), "value": rng.normal(a % 3 + b % 2)})
        params = {"modes": ["a", "b"], "value": "value", "absent": "missing", "n_iter_max": 3}
        model = ContinuousCP(10, per_period, n_periods, **params).fit(table)
        seconds = np.empty((30, 2))
        for step in range(30):
            model.update((1, 1), n + step, 2.0)
            for repeat in range(2):
                start = time.perf_counter()
                model.predict({"a": [1], "b": [1]})
                seconds[step, repeat] = time.perf_counter() - start
        first, again = np.median(seconds, axis=0) * 1e3
        yield f"{n_periods} periods of {per_period:,} rows: {first:.2f} ms, and again {again:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "parts", nargs="*", default=["apr", "complete", "masked", "rows", "latency", "predict"]
    )
    parser.add_argument("--alto")
    parser.add_argument("--splatt")
    grid = [(method, penalty) for method in ("als", "ccd") for penalty in (1, 10, 100)] + [("sgd", 0.005)]
    parser.set_defaults(threads=numba.config.NUMBA_NUM_THREADS, grid=grid)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts:
            for line in globals()[name](args, Path(scratch)):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
