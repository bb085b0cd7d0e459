"""How well the scores find injected changes and labelled attacks.

python -m tests.benchmarks.anomalies DATA_FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from tensorly_stream import ContinuousCP
from tests.benchmarks.streams import N_PERIODS, load_stream

N_INJECTED = 20


def inject(stream, rows, size, as_burst, rng):
    """Add changes of `size` at random times in random cells: each as one row, or as unit rows over period / 10."""
    first, last = rows["time"].iloc[0], rows["time"].iloc[-1] - stream.period / 10
    extra = pd.DataFrame({mode: rng.choice(rows[mode].unique(), N_INJECTED) for mode in stream.modes})
    extra = extra.assign(
        time=first + (last - first) * rng.random(N_INJECTED), value=float(size), injected=True
    )
    if as_burst:
        extra = extra.loc[extra.index.repeat(size)].assign(value=1.0)
        extra["time"] += stream.period / 10 * rng.random(len(extra))
    extra["time"] = extra["time"].astype(rows["time"].dtype)
    both = pd.concat([rows.assign(value=1.0, injected=False), extra], ignore_index=True)
    return both.sort_values("time", kind="stable", ignore_index=True)


def rolling_z(stream, history, rows):
    """Score each row by its cell's sum so far this period, against the mean and spread of the nine before."""
    events = pd.concat([history, rows], ignore_index=True)
    cells = events.groupby(stream.modes, observed=True).ngroup().to_numpy()
    periods = ((events["time"] - stream.start) // stream.period).to_numpy()
    sums = np.zeros((cells.max() + 1, periods.max() + 1))
    np.add.at(sums, (cells, periods), events["value"].to_numpy())
    earlier = sums[cells[:, None], np.maximum(periods[:, None] - np.arange(1, N_PERIODS), 0)]
    mean, spread = earlier.mean(axis=1), earlier.std(axis=1, ddof=1)
    so_far = events["value"].groupby([cells, periods]).cumsum().to_numpy()
    return ((so_far - mean) / np.maximum(spread, 1.0))[len(history) :]


def precision(stream, rows, scores, as_burst):
    """Return the share of injected ones among the 20 highest-scoring rows or, for bursts, cells."""
    ranked = rows.assign(score=scores).sort_values("score", ascending=False, kind="stable")
    return (ranked.drop_duplicates(stream.modes) if as_burst else ranked)["injected"][:N_INJECTED].mean()


def injected(stream, n_seeds, baseline=True):
    history, rows = stream.split(50)
    history = history.assign(value=1.0)
    largest = rows.groupby([*stream.modes, "time"], observed=True).size().max()
    # The largest ordinary change is that of a cell at one instant, or else that of one row.
    for size in 5 * largest, 5:
        for as_burst in False, True:
            ours, theirs = [], [np.nan] * (not baseline)
            for seed in range(n_seeds):
                mixed = inject(stream, rows, size, as_burst, np.random.default_rng(seed))
                model = ContinuousCP(**{**stream.params, "value": "value"}, random_state=seed).fit(history)
                ours.append(precision(stream, mixed, model.partial_fit_score(mixed), as_burst))
                if baseline:
                    theirs.append(precision(stream, mixed, rolling_z(stream, history, mixed), as_burst))
            form = "burst" if as_burst else "row"
            print(
                f"{stream.name:6} {form:6} of {size:3}: {np.mean(ours):.3f}, rolling z-score {np.mean(theirs):.3f}"
            )


def darpa(folder, periods):
    events = pd.read_parquet(Path(folder) / "darpa_1998.parquet")
    for period in periods:
        start = time.perf_counter()
        scores = ContinuousCP(20, period, modes=["src", "dst"], random_state=0).partial_fit_score(events)
        seconds, unscored = time.perf_counter() - start, np.isnan(scores)
        auc = roc_auc_score(events["is_attack"], np.where(unscored, 0.0, scores))
        print(
            f"darpa, period {period}: ROC-AUC {auc:.3f} in {seconds:.1f} s; {unscored.mean():.1%} NaN, counted as 0"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--streams", nargs="*", default=["taxi", "crime"])
    parser.add_argument("--darpa-periods", nargs="*", default=["10min", "1h", "1D"])
    args = parser.parse_args()
    for name in args.streams:
        injected(load_stream(name, args.folder), args.seeds)
    darpa(args.folder, args.darpa_periods)


if __name__ == "__main__":
    main()
