"""How close updates come to a full ALS, on real tensors that gain users, items and time slices.

    python -m tests.benchmarks.growth DATA_FOLDER

The first fifth of the time slices is fitted and the rest are added one by one, as labelled tables.
"""

import argparse
import time

import numpy as np
import pandas as pd

from tensorly_stream import IncrementalParafac, metrics
from tests.benchmarks.streams import load_stream

PERIODS = {"taxi": "7D", "email": "7D", "movielens": "120D", "crime": "90D", "bikes": "7D", "flights": "7D"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--streams", nargs="+", default=list(PERIODS))
    parser.add_argument("--rank", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--non-negative", action="store_true")
    parser.add_argument("--update-tol", type=float, default=IncrementalParafac(1).update_tol)
    args = parser.parse_args()
    print("stream: mean relative error (largest gap to the full ALS of a seed; ms per update)")
    for name in args.streams:
        stream = load_stream(name, args.data)
        slices = (stream.events["time"] - stream.start) // pd.Timedelta(PERIODS[name])
        table, modes = stream.events.assign(slice=slices), [*stream.modes, "slice"]
        first = slices <= slices.max() // 5
        batches = [batch for _, batch in table[~first].groupby("slice")]
        errors: dict[str, list[float]] = {"full": [], "summary": [], "inparten2": []}
        times = {}
        for seed in range(args.seeds):
            params = {
                "modes": modes,
                "value": stream.value,
                "random_state": seed,
                "non_negative": args.non_negative,
            }
            for solver, found in errors.items():
                if solver == "full":
                    model = IncrementalParafac(args.rank, solver="inparten2", **params).fit(table)
                else:
                    model = IncrementalParafac(
                        args.rank, solver=solver, update_tol=args.update_tol, **params
                    ).fit(table[first])
                    start = time.perf_counter()
                    for batch in batches:
                        model.partial_fit(batch)
                    times[solver] = (time.perf_counter() - start) / len(batches) * 1000
                found.append(metrics.relative_error(model.to_frames(), table, value=stream.value))
        gaps = {solver: max(np.subtract(errors[solver], errors["full"])) for solver in times}
        report = [f"{s} {np.mean(errors[s]):.4f} ({gaps[s]:+.4f}; {times[s]:.1f})" for s in times]
        print(f"{name} {model.shape_}: full {np.mean(errors['full']):.4f}", *report, sep=", ")


if __name__ == "__main__":
    main()
