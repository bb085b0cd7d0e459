"""Adding one time slice of the 70,000 x 10,000 x 150 tensor, beside a full decomposition and spCP-stream.

    python -m tests.benchmarks.slices TENSOR_FOLDER --peer PATH/cpd64

Set NUMBA_NUM_THREADS to choose the threads of both. Each starts from the first slice and takes the others
one by one; times are means over the last 100 slices.
"""

import argparse
import re
import time
from pathlib import Path

import numba
import numpy as np
import sparse

from tensorly_stream import IncrementalParafac, metrics, sparse_parafac
from tests.benchmarks.alto import run
from tests.benchmarks.tensors import read_tensor, tensor_file


def slices_of(X: sparse.COO) -> list[sparse.COO]:
    """Return the slices along the last mode."""
    order = np.argsort(X.coords[-1].astype(np.uint16), kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(X.coords[-1]))[:-1])
    return [sparse.COO(X.coords[:-1, part], X.data[part], X.shape[:-1])[..., None] for part in parts]


def feed(model: IncrementalParafac, slices: list[sparse.COO]) -> list[float]:
    """Return the ms that each slice takes."""
    times = []
    for X in slices:
        start = time.perf_counter()
        model.partial_fit(X, append=-1)
        times.append((time.perf_counter() - start) * 1000)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="the binary of ALTO-stream")
    parser.add_argument("--ranks", nargs="+", type=int, default=[10, 20])
    parser.add_argument("--long", action="store_true", help="only compare the 1,000th update with the 10th")
    args = parser.parse_args()
    path = tensor_file("ratings", args.folder)
    X = read_tensor(path)
    slices = slices_of(X)
    for rank in args.ranks:
        if args.long:
            times = feed(IncrementalParafac(rank, random_state=0), (slices * 7)[:1011])
            early, late = np.median(times[1:21]), np.median(times[-20:])
            print(f"rank {rank}: {early:.1f} ms around the 10th update, {late:.1f} ms around the 1,000th")
            continue
        sparse_parafac(X, rank, n_iter_max=1)
        start = time.perf_counter()
        _, errors = sparse_parafac(X, rank, random_state=0, return_errors=True)
        full = (time.perf_counter() - start) * 1000
        print(f"rank {rank}, full: {full:.0f} ms for {len(errors)} sweeps, fitness {1 - errors[-1]:.5f}")
        for solver in "summary", "inparten2":
            model = IncrementalParafac(rank, solver=solver, random_state=0)
            ms = np.mean(feed(model, slices)[-100:])
            fitness = metrics.fitness(model.decomposition_, X)
            print(f"  {solver}: {ms:.1f} ms ({full / ms:.0f}x), fitness {fitness:.5f}")
        if args.peer:
            command = [args.peer, "-b", path, "-r", rank, "-a", 2, "-l", "spcpstream_alto", "-x", 0]
            text = run(command, numba.config.NUMBA_NUM_THREADS)
            # Its first figure includes cutting the slice out of the tensor, which ours leaves out too.
            rows = re.findall(r"pre, iter, post\)\n\d+\t\S+\t(\S+)\t(\S+)", text)
            ms = np.array(rows[-100:], float).sum(axis=1).mean() * 1000
            fitness = 1 - float(re.findall(r"final fit error: (\S+)", text)[0]) ** 0.5
            print(f"  spCP-stream: {ms:.1f} ms, fitness {fitness:.5f}")


if __name__ == "__main__":
    main()
