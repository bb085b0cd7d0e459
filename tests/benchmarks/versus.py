"""ContinuousCP with default parameters, beside another checkout of the package and SliceNStitch's authors' program.

python -m tests.benchmarks.versus DATA_FOLDER OTHER_CHECKOUT --peer BINARY     # time per row
python -m tests.benchmarks.versus DATA_FOLDER OTHER_CHECKOUT --task fitness    # over a fresh ALS's, a seed a round
python -m tests.benchmarks.versus DATA_FOLDER OTHER_CHECKOUT --task reads

Each checkout has a process of its own, and they take turns. This module must not import the package at its top.
"""

import argparse
import multiprocessing
import pickle
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

READS = {
    "decomposition_": lambda model, rows: model.decomposition_,
    "fitness": lambda model, rows: model.fitness(),
    "window_": lambda model, rows: model.window_,
    "predict": lambda model, rows: model.predict(rows),
    "to_frames": lambda model, rows: model.to_frames(),
}


def use(checkout):
    sys.path.insert(0, checkout)


@cache
def fitted(name, folder):
    """Return a stream, and a pickled model of its first window."""
    from tensorly_stream import ContinuousCP
    from tests.benchmarks.streams import load_stream

    stream = load_stream(name, folder)
    return stream, pickle.dumps(ContinuousCP(**stream.params, random_state=0).fit(stream.split()[0]))


def seconds_of(call, *args):
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def feed(name, folder):
    """Return the µs per row and per event of one `partial_fit` over the 50 periods after the first window."""
    stream, saved = fitted(name, folder)
    model, rows = pickle.loads(saved), stream.split()[1]
    n_before = model.n_events_
    return 1e6 * seconds_of(model.partial_fit, rows) / np.array([len(rows), model.n_events_ - n_before])


def read(name, folder):
    """Return the µs that each of `READS` takes after an arrival."""
    stream, saved = fitted(name, folder)
    model, rows = pickle.loads(saved), stream.split(5)[1]
    model.partial_fit(rows[:-10])
    seconds = [
        [
            seconds_of(call, model.partial_fit(rows[at : at + 1]), rows[-1000:-10])
            for at in range(first, first + 2)
        ]
        for first, call in zip(range(len(rows) - 10, len(rows), 2), READS.values(), strict=True)
    ]
    return 1e6 * np.min(seconds, axis=1)


def fitness(name, folder, seed):
    """Return the fitness at each checkpoint: of the stream, or without a seed that of a fresh ALS."""
    from tests.benchmarks.continuous import als_fitness, checkpoints, follow

    stream = fitted(name, folder)[0]
    times = checkpoints(stream, 50)
    return als_fitness(stream, times) if seed is None else follow(stream, times, seed=seed).fitness


def peer(name, folder, binary):
    from tests.benchmarks.continuous import periods_for
    from tests.benchmarks.slicenstitch import run_peer

    stream = fitted(name, folder)[0]
    return run_peer(binary, stream, "sns_rnd+", periods_for(stream, 3000)).us_per_event


def best_of(pools, n_rounds, *call):
    return np.min([[pool.submit(*call).result() for pool in pools] for _ in range(n_rounds)], axis=0)


def main():
    from tests.benchmarks.streams import CHURNING, STEADY

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("other", type=Path)
    parser.add_argument("--task", choices=["time", "fitness", "reads"], default="time")
    parser.add_argument("--peer", help="the authors' binary")
    parser.add_argument("--streams", nargs="+", default=[*STEADY, *CHURNING, "dense"])
    parser.add_argument("--rounds", type=int, default=5)
    args, spawn, gains = parser.parse_args(), multiprocessing.get_context("spawn"), []
    checkouts = Path(__file__).parents[2], args.other
    pools = [ProcessPoolExecutor(1, spawn, use, [str(path.resolve())]) for path in checkouts]
    for name in args.streams:
        stream = name, args.folder
        if args.task == "fitness":
            reference = pools[0].submit(fitness, *stream, None).result()
            runs = [best_of(pools, 1, fitness, *stream, seed) for seed in range(args.rounds)]
            ours, other = np.nanmean(runs / reference, axis=(0, 2))
            line = f"relative fitness {ours:.4f}, other {other:.4f}, {ours - other:+.4f}"
        elif args.task == "reads":
            times = zip(READS, *best_of(pools, args.rounds, read, *stream), strict=True)
            line = ", ".join(f"{call} {ours:.0f} µs ({other / ours:.2f}x)" for call, ours, other in times)
        else:
            ours, other = best_of(pools, args.rounds, feed, *stream)
            gains.append(other[0] / ours[0])
            line = f"{ours[0]:.2f} µs a row, {ours[1]:.3f} an event, other {other[0]:.2f} a row, {gains[-1]:.2f}x"
            if args.peer:
                authors = pools[0].submit(peer, *stream, args.peer).result()
                line += f", authors' SNS+rnd {authors:.1f} an event, {authors / ours[1]:.0f}x"
        print(f"{name:10} {line}", flush=True)
    if gains:
        print(f"geometric mean {np.exp(np.mean(np.log(gains))):.2f}x")


if __name__ == "__main__":
    main()
