"""Runs the program of SliceNStitch's authors (GitHub DMLab-Tensor/SliceNStitch) on one of our streams.

python -m tests.benchmarks.slicenstitch DATA_FOLDER BINARY --streams taxi --solvers sns_rnd+
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tests.benchmarks.streams import N_PERIODS, RANK, STEADY, Stream, load_stream

SOLVERS = ("sns_mat", "sns_vec", "sns_rnd", "sns_vec+", "sns_rnd+")


@dataclass(frozen=True)
class PeerRun:
    """What the program reports. Its time covers the updates of the factors alone, not the window's."""

    us_per_event: float
    n_events: int
    #: After its initial ALS, and then at evenly spaced checkpoints.
    fitness: list[float]


def run_peer(
    binary: str | Path,
    stream: Stream,
    solver: str = "sns_rnd+",
    periods: float = 1,
    *,
    rank: int = RANK,
    n_samples: int = 20,
    clip: float = 1000.0,
    checkpoints: int = 4,
    ticks: int = 120,
) -> PeerRun:
    """Fit the first window of `stream` and stream the next `periods`, the rows of ``stream.split(periods)``.

    The program takes integer times and scans its whole window at each one, outside its own timing, so
    times are rounded down to `ticks` a period. Its modes hold just the labels that these rows use.
    """
    events = stream.between(0, N_PERIODS + periods)
    table = pd.DataFrame({mode: pd.factorize(events[mode])[0] for mode in stream.modes})
    sizes = (table.max() + 1).tolist()
    table["time"] = ((events["time"] - stream.start) // (stream.period / ticks)).to_numpy()
    table["value"] = 1.0 if stream.value is None else events[stream.value].to_numpy()
    epochs = max(1, round(periods * ticks))
    config = {
        "data": {"filePath": "events.csv", "nonTempDim": sizes, "tempDim": N_PERIODS * ticks + epochs},
        "tensor": {"unitNum": N_PERIODS, "unitSize": ticks, "rank": rank},
        "algorithm": {
            "name": solver.upper(),
            "settings": {"numIter": 1, "numSample": n_samples, "clipping": clip},
        },
        "test": {
            "outputPath": "report.txt",
            "startTime": 0,
            "numEpoch": epochs,
            "checkPeriod": max(1, epochs // checkpoints),
            "updatePeriod": 1,
            "random": True,  # With a fixed seed it aborts on exit.
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "events.csv"), header=False, index=False)
        Path(folder, "config.yaml").write_text(json.dumps(config))  # JSON is YAML.
        command = [Path(binary).resolve(), "config.yaml"]
        log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    n_events = int(re.findall(r"number of updates: (\d+)", log)[0])
    seconds = float(re.findall(r"Total elapsed time: (\S+)", log)[0])
    fitness = [float(text) for text in re.findall(r"Fitness: (\S+)", log)]
    return PeerRun(1e6 * seconds / n_events if n_events else np.nan, n_events, fitness)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the program of SliceNStitch's authors.")
    parser.add_argument("folder")
    parser.add_argument("binary")
    parser.add_argument("--flights-zip")
    parser.add_argument("--streams", nargs="+", default=STEADY)
    parser.add_argument("--solvers", nargs="+", default=["sns_rnd+"], choices=SOLVERS)
    parser.add_argument("--periods", type=float, default=1)
    args = parser.parse_args()
    for name in args.streams:
        stream = load_stream(name, args.folder, args.flights_zip)
        for solver in args.solvers:
            run = run_peer(args.binary, stream, solver, args.periods)
            print(
                f"{name:10} {solver:9} {run.us_per_event:9.1f} µs an event, {run.n_events:8,} events, "
                f"fitness {run.fitness[0]:.3f} to {run.fitness[-1]:.3f}"
            )


if __name__ == "__main__":
    main()
