"""The time of a whole default call of `sparse_parafac`, beside peers, and the fit that it ends with.

    python -m tests.benchmarks.fits alto DATA_FOLDER TENSOR_FOLDER --alto PATH/cpd64 [OTHER_BUILD]
    python -m tests.benchmarks.fits seeds DATA_FOLDER TENSOR_FOLDER [--non-negative]
    python -m tests.benchmarks.fits refit DATA_FOLDER
    python -m tests.benchmarks.fits dense

ALTO's time is that of its set-up and 100 sweeps, in the build whose sweeps are faster. Ours is the median of three
seeds. Set ``NUMBA_NUM_THREADS`` to the number of threads for both.
"""

import argparse
import copy
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import sparse
import tensorly as tl
from tensorly.decomposition import parafac

from tensorly_stream import ContinuousCP, metrics, sparse_parafac
from tests.benchmarks.alto import run
from tests.benchmarks.streams import load_stream, read_departures
from tests.benchmarks.tensors import TENSORS, read_tensor, tensor_file, write_tensor

#: Name: file, modes, and the length of a slice of time. A cell counts its rows; for movielens it holds the rating.
REAL = {
    "taxi": ("nyc_green_taxi", ["PULocationID", "DOLocationID"], "1D"),
    "crime": ("chicago_crime", ["Community Area", "Primary Type", "hour"], "7D"),
    "email": ("email_eu_core", ["src", "dst"], "7D"),
    "bikes": ("edinburgh_bikes", ["start_station_id", "end_station_id"], "1D"),
    "movielens": ("movielens_latest_small", ["userId", "movieId"], "120D"),
    "darpa": ("darpa_1998", ["src", "dst"], "1h"),
    "flights": (None, ["tailnum", "dest"], "7D"),
}
#: Other cuts of those data, on which no constant was chosen.
UNTUNED = {
    "taxi-hours": ("nyc_green_taxi", ["PULocationID", "DOLocationID", "hour"], "30D"),
    "pick-ups": ("nyc_green_taxi", ["PULocationID", "hour"], "1D"),
    "crime-days": ("chicago_crime", ["Community Area", "Primary Type"], "1D"),
    "email-days": ("email_eu_core", ["src", "dst"], "1D"),
    "bike-hours": ("edinburgh_bikes", ["start_station_id", "end_station_id", "hour"], "30D"),
    "routes": (None, ["origin", "carrier", "dest"], "1D"),
}


def path_of(name: str, args: argparse.Namespace) -> Path:
    """Return a tensor's file, which is made if it is missing."""
    if name in TENSORS:
        return tensor_file(name, args.tensor_folder)
    path = args.tensor_folder / f"{name}.bin"
    if not path.exists():
        file, modes, length = (REAL | UNTUNED)[name]
        if file is None:
            rows = read_departures(args.data_folder / "flights.csv.zip")
        else:
            rows = pd.read_parquet(args.data_folder / f"{file}.parquet")
        rows = rows.assign(hour=rows["time"].dt.hour, time=rows["time"].dt.floor(length))
        codes = [pd.factorize(rows[mode], sort=True)[0] for mode in [*modes, "time"]]
        values = rows["value"].to_numpy(float) if "value" in rows else np.ones(len(rows))
        write_tensor(sparse.COO(np.array(codes), values, tuple(np.max(codes, axis=1) + 1)), path)
    return path


def timed(decompose: Callable, X, rank: int, seeds: range, **options) -> tuple[float, np.ndarray]:
    """Return the median seconds of a call, and each seed's fitness."""
    seconds, fitness = [], []
    for seed in seeds:
        start = time.perf_counter()
        cp = decompose(X, rank, random_state=seed, **options)
        seconds.append(time.perf_counter() - start)
        fitness.append(metrics.fitness(cp, X))
    return float(np.median(seconds)), np.array(fitness)


def run_alto(binary: str, path: Path, rank: int, n_sweeps: int) -> tuple[float, list[float], float]:
    """Return the seconds of ALTO's set-up and of each sweep, and its last fitness."""
    options = "-b", path, "-r", rank, "-m", n_sweeps, "-e", 1e-30, "-x", 1
    text = run([binary, *options], numba.config.NUMBA_NUM_THREADS)
    setup = sum(map(float, re.findall(r"ALTO: \w+ time = ([\d.]+)", text)))
    sweeps = [float(seconds) for seconds in re.findall(r"time\(for MTTKRP\): ([\d.]+)", text)]
    return setup, sweeps, float(re.findall(r"\t fit: (\S+)", text)[-1])


def alto(args: argparse.Namespace) -> None:
    gains = []
    for name, rank in itertools.product(args.tensors, args.ranks):
        path = path_of(name, args)
        X = read_tensor(path)
        sparse_parafac(X, rank, n_iter_max=20, tol=1.0, random_state=0)  # Loads the kernels.
        ours, fitness = timed(sparse_parafac, X, rank, range(3))
        line = f"{name}, rank {rank}: {ours:.3f} s"
        if args.alto:
            binary, *others = args.alto
            if others:
                binary = min(args.alto, key=lambda build: min(run_alto(build, path, rank, 3)[1]))
            setup, sweeps, target = run_alto(binary, path, rank, 100)
            gains.append((setup + sum(sweeps)) / ours)
            line += f"; ALTO {setup + sum(sweeps):.3f} s to {target:.5f}; {gains[-1]:.1f}x"
            line += f", with {np.median(fitness) / target:.4f} of its fitness"
        print(line, flush=True)
    if gains:
        print(f"geometric mean {np.exp(np.mean(np.log(gains))):.2f}x")


def seeds(args: argparse.Namespace) -> None:
    """Compare the default with 100 plain sweeps: the mean fitness of six seeds, and its standard deviation."""
    spreads = []
    for name, rank in itertools.product(args.tensors, args.ranks):
        X = read_tensor(path_of(name, args))
        (ours, fitness), (theirs, plain) = (
            timed(sparse_parafac, X, rank, range(6), non_negative=args.non_negative, linesearch=linesearch)
            for linesearch in (True, False)
        )
        print(
            f"{name}, rank {rank}: {fitness.mean() / plain.mean():.4f} of the plain fitness, {theirs / ours:.1f}x; "
            f"spread {fitness.std() / fitness.mean():.2%} against {plain.std() / plain.mean():.2%}",
            flush=True,
        )
        spreads.append([fitness.std() / fitness.mean(), plain.std() / plain.mean()])
    ours, plain = np.transpose(spreads)
    # A ratio counts as at least a tenth, or one case in which all seeds agree would decide the mean.
    ratios = np.maximum(ours / plain, 0.1)
    print(f"spread over the plain one: geometric mean {np.exp(np.log(ratios).mean()):.2f}, ", end="")
    print(
        f"of the means {ours.mean() / plain.mean():.2f}, at most half in {(ratios <= 0.5).sum()} of {len(ratios)}"
    )


def refit(args: argparse.Namespace) -> None:
    """Time `ContinuousCP.refit` beside 100 plain sweeps from the same factors, and compare their fitness."""
    for name in "taxi", "crime", "email", "bikes":
        stream = load_stream(name, args.data_folder)
        model = ContinuousCP(**stream.params, monitor=False, random_state=0)
        for part in stream.split(5):
            model.partial_fit(part)
        start = model.decomposition_
        copy.deepcopy(model).refit()  # Loads the kernels.
        options = {"init": start, "linesearch": False}
        theirs, (plain,) = timed(sparse_parafac, model.window_, start.rank, range(1), **options)
        began = time.perf_counter()
        model.refit()
        ours = time.perf_counter() - began
        print(
            f"{name}: {ours:.3f} s, {theirs / ours:.1f}x, with {model.fitness() / plain:.4f} of the plain fitness"
        )


def dense(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    easy = tl.cp_to_tensor((None, [rng.normal(size=(100, 10)) for _ in range(3)]))
    alike = tl.cp_to_tensor((None, [rng.random((100, 10)) for _ in range(3)]))
    for name, X, rank in [
        ("COVID", tl.datasets.load_covid19_serology().tensor, 3),
        ("IL-2", np.nan_to_num(tl.datasets.load_IL2data().tensor), 4),
        ("kinetic", np.nan_to_num(tl.datasets.load_kinetic().tensor), 4),
        ("Indian Pines", tl.datasets.load_indian_pines().tensor.astype(float), 10),
        ("planted, distinct", easy + 0.1 * easy.std() * rng.normal(size=easy.shape), 10),
        ("planted, alike", alike + 0.1 * alike.std() * rng.normal(size=alike.shape), 10),
    ]:
        sparse_parafac(X, rank, random_state=0)
        ours, fitness = timed(sparse_parafac, X, rank, range(5))
        line = f"{name}, rank {rank}: {ours:.3f} s to an error of {1 - np.median(fitness):.5f}"
        for linesearch in False, True:
            theirs, (found,) = timed(parafac, X, rank, range(1), linesearch=linesearch)
            line += f"; TensorLy, {linesearch=}: {1 - found:.5f}, {theirs / ours:.1f}x"
        print(line, flush=True)


def main() -> None:
    tasks = {task.__name__: task for task in (alto, seeds, refit, dense)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data_folder", type=Path, nargs="?")
    parser.add_argument("tensor_folder", type=Path, nargs="?")
    parser.add_argument("--alto", nargs="+")
    parser.add_argument("--tensors", nargs="+", default=[*REAL, *UNTUNED, *TENSORS])
    parser.add_argument("--ranks", nargs="+", type=int, default=[10, 20])
    parser.add_argument("--non-negative", action="store_true")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
