"""What forecasts and scores cost: a row's time with them and without, and the calls that read or start them.

python -m tests.benchmarks.scorer DATA_FOLDER [--parts rows others history thin large]
"""

import argparse
import pickle
import shutil
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from tensorly_stream import ContinuousCP
from tests.benchmarks.mechanisms import edited
from tests.benchmarks.streams import CHURNING, STEADY, load_stream

WITHOUT_OTHERS = {
    r"if len\(totals\) > 1 and is_known.*": "if False:",
    r"self.partners.begin\(.*": "pass",
    r"self.rows.shares.count_cells.*": "pass",
    r"min\(n_slots, MAX_PEER_CELLS\)": "0",
}


def best(call, n_rounds=3):
    return min(timeit.repeat(call, number=1, repeat=n_rounds))


def generated(n_rows, span, size=265, exponent=1):
    """Return rows at random times, in two modes whose labels' popularity falls as a power."""
    rng = np.random.default_rng(0)
    rows = {"time": pd.Timestamp("2024") + pd.Timedelta(span) * np.sort(rng.random(n_rows))}
    for name in "ab":
        popularity = 1 / np.arange(1, size + 1) ** exponent
        rows[name] = rng.choice(size, n_rows, p=popularity / popularity.sum())
    return pd.DataFrame(rows)


def rows(args):
    for name in args.streams:
        stream = load_stream(name, args.folder)
        history, later = stream.split(1000 if ":" in name else 50)
        seconds = []
        for monitor in True, False:
            saved = pickle.dumps(ContinuousCP(**stream.params, monitor=monitor, random_state=0).fit(history))
            models = [pickle.loads(saved) for _ in range(3)]
            seconds.append(best(lambda models=models, later=later: models.pop().partial_fit(later)))
        on, off = 1e9 * np.array(seconds) / len(later)
        print(f"{name:10} {on:5.0f} ns a row, {off:5.0f} without: {on / off - 1:+.0%}", flush=True)


def others(args):
    """Time rows in a copy of the package that lacks the reasons ``peers`` and ``mix``, and in this one."""
    with tempfile.TemporaryDirectory() as copy:
        root = Path(__file__).parents[2]
        for part in "tensorly_stream", "tests":
            shutil.copytree(root / part, Path(copy, part))
        with edited(Path(copy, "tensorly_stream", "monitoring"), WITHOUT_OTHERS):
            command = [sys.executable, "-m", "tests.benchmarks.versus", args.folder, copy, "--streams"]
            subprocess.run([*command, *args.streams], check=True)


def history(args):
    tables = {"generated, by the hour": (generated(10**6, "500h"), ["a", "b"], "1h")}
    for name in "taxi", "taxi:1h", "crime":
        stream = load_stream(name, args.folder)
        tables[name] = stream.events[-(10**6) :], stream.modes, stream.period
    for name, (table, modes, period) in tables.items():
        fits = [
            partial(ContinuousCP(5, period, modes=modes, monitor=each).fit, table) for each in (True, False)
        ]
        on, off = (1e9 * best(fit, 2) / len(table) for fit in fits)
        print(f"fit, {name:24} {on:4.0f} ms per million rows, {off:4.0f} without", flush=True)


def thin(_):
    for n_rows in 5_000, 50_000:
        table = generated(n_rows, f"{n_rows}s", 20)
        seconds = best(
            lambda table=table: ContinuousCP(2, "10ms", modes=["a", "b"], max_gap=np.inf).partial_fit(table),
            2,
        )
        print(f"a row a second at a period of 10 ms, {n_rows:,} rows: {1e6 * seconds / n_rows:.1f} µs a row")


def large(_):
    for size, exponent in (265, 1), (3000, 0):
        model = ContinuousCP(20, "1h", modes=["a", "b"], n_iter_max=0).fit(
            generated(3 * 10**6, "10h", size, exponent)
        )
        calls = {
            "anomalies()": model.anomalies,
            "anomalies(by='a')": lambda model=model: model.anomalies(by="a"),
            "forecast(by='a')": lambda model=model: model.forecast(by="a"),
            "incidents()": model.incidents,
        }
        times = ", ".join(f"{name} {1e3 * best(call, 2):.0f} ms" for name, call in calls.items())
        print(f"3M rows in the window, {size} labels a mode: {times}", flush=True)


def main():
    parts = {part.__name__: part for part in (rows, others, history, thin, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--parts", nargs="*", default=list(parts))
    parser.add_argument("--streams", nargs="*", default=[*STEADY, *CHURNING, "dense", "taxi:1h"])
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
