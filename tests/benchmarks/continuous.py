"""Fitness and time per event of ContinuousCP's solvers, beside the program of SliceNStitch's authors.

python -m tests.benchmarks.continuous follow DATA_FOLDER --peer BINARY      # whole runs: fitness and time
python -m tests.benchmarks.continuous race DATA_FOLDER --peer BINARY        # the same rows for both programs
python -m tests.benchmarks.continuous plot DATA_FOLDER --peer BINARY --out solvers.png
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np

from tensorly_stream import ContinuousCP, metrics, sparse_parafac
from tests.benchmarks.slicenstitch import SOLVERS, run_peer
from tests.benchmarks.streams import CHURNING, N_PERIODS, RANK, STEADY, load_stream


@dataclass
class Run:
    us_per_event: float
    fitness: np.ndarray


def checkpoints(stream, periods, n=30):
    """Return arbitrary times, one in each of `n` equal stretches of the run."""
    history, rest = stream.split(periods)
    first, last = history["time"].iloc[-1], rest["time"].iloc[-1]
    shares = (np.arange(n) + np.random.default_rng(0).random(n)) / n
    return [(first + (last - first) * share).floor("s") for share in shares]


def follow(stream, times, measure=ContinuousCP.fitness, seed=0, **params):
    """Fit the first window, stream on through `partial_fit`, and take a measure at each of the times."""
    model = ContinuousCP(**stream.params, random_state=seed, **params).fit(stream.between(0, N_PERIODS))
    cuts = stream.events["time"].searchsorted([model.time_, *times], side="right")
    n_before, seconds, measures = model.n_events_, 0.0, []
    for moment, start, stop in zip(times, cuts, cuts[1:], strict=False):
        rows = stream.events[start:stop]
        began = time.perf_counter()
        model.partial_fit(rows).advance_to(moment)
        seconds += time.perf_counter() - began
        measures.append(measure(model))
    return Run(1e6 * seconds / (model.n_events_ - n_before), np.array(measures))


def als_fitness(stream, times, non_negative=False):
    """Return the fitness of a fresh 50-sweep ALS on the window at each of the times."""

    def measure(model):
        window = model.window_
        if not window.nnz:
            return np.nan
        cp = sparse_parafac(
            window, RANK, n_iter_max=50, tol=0, linesearch=False, non_negative=non_negative, random_state=1
        )
        return metrics.fitness(cp, window)

    return follow(stream, times, measure, effort=0.1).fitness


def periods_for(stream, n_rows):
    """Return how many periods after the first window hold about `n_rows` rows."""
    rest = stream.split(50)[1]["time"]
    return (rest.iloc[min(n_rows, len(rest) - 1)] - stream.start) / stream.period - N_PERIODS + 0.01


def report_follow(stream, args):
    periods = periods_for(stream, args.rows) if args.rows else 50
    times = checkpoints(stream, periods)
    reference = als_fitness(stream, times, args.non_negative)
    peer = (
        run_peer(args.peer, stream, "sns_rnd+", periods_for(stream, 3000)).us_per_event
        if args.peer
        else np.nan
    )
    for solver in args.solvers or ["refresh"]:
        try:
            run = follow(stream, times, solver=solver, non_negative=args.non_negative, effort=args.effort)
        except ValueError as error:
            print(f"{stream.name:10} {solver:9} {error}"[:70])
            continue
        relative = run.fitness / reference
        print(
            f"{stream.name:10} {solver:9} relative fitness {np.nanmean(relative):.3f} "
            f"(least {np.nanmin(relative):.2f}), "
            f"least fitness {np.nanmin(run.fitness):.3f}, {run.us_per_event:.3f} µs an event, "
            f"authors' SNS+rnd {peer:.1f} µs, {peer / run.us_per_event:.0f}x",
            flush=True,
        )


def report_race(stream, args):
    for solver in args.solvers or SOLVERS:
        periods = periods_for(stream, args.rows or (30 if solver == "sns_mat" else 2000))
        peer = run_peer(args.peer, stream, solver, periods).us_per_event
        end = [stream.start + (N_PERIODS + periods) * stream.period]
        ours = min(follow(stream, end, solver=solver).us_per_event for _ in range(3))
        print(
            f"{stream.name:10} {solver:9} {ours:8.2f} µs, authors' {peer:8.1f} µs, {peer / ours:.1f}x",
            flush=True,
        )


def plot(streams, args, periods=8, n_checkpoints=8):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        1, len(streams), figsize=(10, 4), sharey=True, layout="constrained", squeeze=False
    )
    for ax, stream in zip(axes[0], streams, strict=True):
        times = [
            stream.start + (N_PERIODS + periods * (i + 1) / n_checkpoints) * stream.period
            for i in range(n_checkpoints)
        ]
        reference = als_fitness(stream, times)

        def point(run, reference=reference):
            return run.us_per_event, np.nanmean(run.fitness[-len(reference) :] / reference)

        efforts = [point(follow(stream, times, effort=effort)) for effort in (0.1, 0.3, 1, 3)]
        ax.plot(*zip(*efforts, strict=True), "o-", color="C0", label="refresh, effort 0.1, 0.3, 1, 3")
        for number, solver in enumerate(SOLVERS, 1):
            ax.plot(*point(follow(stream, times, solver=solver)), "o", color=f"C{number}", label=solver)
        for solver in "sns_vec+", "sns_rnd+":
            run = run_peer(args.peer, stream, solver, periods, checkpoints=n_checkpoints)
            where = point(Run(run.us_per_event, np.array(run.fitness)))
            color = f"C{SOLVERS.index(solver) + 1}"
            ax.plot(*where, "s", color=color, fillstyle="none", label=f"authors' C++, {solver}")
        ax.set(xscale="log", xlabel="µs per event", title=stream.name, xlim=(0.05, 500))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0, 0].set_ylabel("fitness relative to a fresh ALS")
    axes[0, 0].legend(loc="lower left", frameon=False, fontsize=9)
    figure.savefig(args.out, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["follow", "race", "plot"])
    parser.add_argument("folder")
    parser.add_argument("--peer", help="the authors' binary")
    parser.add_argument("--flights-zip")
    parser.add_argument("--streams", nargs="+")
    parser.add_argument("--solvers", nargs="+")
    parser.add_argument("--rows", type=int, help="stream this many rows in place of the task's usual run")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--non-negative", action="store_true")
    parser.add_argument("--out", default="solvers.png")
    args = parser.parse_args()
    names = (
        args.streams or {"follow": STEADY + CHURNING, "race": STEADY, "plot": ["flights", "bikes"]}[args.task]
    )
    streams = [load_stream(name, args.folder, args.flights_zip) for name in names]
    for solver in "refresh", "sns_rnd+":  # Loads the kernels.
        follow(streams[0], checkpoints(streams[0], periods_for(streams[0], 10), 1), solver=solver)
    if args.task == "plot":
        return plot(streams, args)
    for stream in streams:
        (report_follow if args.task == "follow" else report_race)(stream, args)


if __name__ == "__main__":
    main()
