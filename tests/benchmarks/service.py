"""ContinuousCP as a service: labels that never return, interruptions at random moments, and awkward streams.

python -m tests.benchmarks.service sessions interruptions cliffs periods
"""

import argparse
import os
import signal
import tempfile
import threading
import time
import timeit
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from tensorly_stream import ContinuousCP, datasets, load
from tests.benchmarks.endurance import resident_mb
from tests.continuous.common import cells, new_model, part, pickled, table


def sessions(n_millions=20):
    """Print memory, file size and the time of each call as ever new labels come."""
    model, size = ContinuousCP(5, 100, modes=["session", "page"], random_state=0), 10_000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        calls = {
            "predict": lambda: model.predict({"session": [0], "page": [0]}),
            "labels_": lambda: model.labels_[0][0],
            "window_": lambda: model.window_,
            **{name: getattr(model, name) for name in ("fitness", "anomalies", "describe", "to_frames")},
            "save": lambda: model.save(path),
            "load": lambda: load(path),
        }
        for million in range(1, n_millions + 1):
            began = time.process_time()
            for start in range((million - 1) * 10**6, million * 10**6, size):
                numbers = np.arange(start, start + size)
                model.partial_fit({"session": numbers, "page": numbers % 7, "time": numbers})
            cost = time.process_time() - began
            if million in (1, 2, 5, 10, n_millions):
                spent = {
                    name: min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3))
                    for name, call in calls.items()
                }
                print(
                    f"{million:2}M: {len(model.labels_[0]):,} labels, {resident_mb():.0f} MB, file "
                    f"{path.stat().st_size / 2**20:.1f} MB, {cost:.2f} µs a row; ms:",
                    ", ".join(f"{name} {1e3 * seconds:.2f}" for name, seconds in spent.items()),
                    flush=True,
                )


class Stop(Exception):
    """What a service's handler of SIGTERM raises."""


def interruptions(n_wanted=2000):
    """Send signals from another thread, go on from `n_seen_`, and compare with a run that had none."""
    rng, n_rows, raised = np.random.default_rng(0), 6000, Counter()
    times = np.sort(np.append(rng.integers(20, 120, n_rows - 1), 10**6))  # Too old, late, tied and stray.
    events = table(np.column_stack([np.arange(n_rows) // 3, rng.integers(0, 40, n_rows)]), times)
    first = new_model(max_idle_labels=200).fit(table([[-1, 0]] * 20, [40] * 20))

    def stop(number, frame):
        raise KeyboardInterrupt if number == signal.SIGINT else Stop

    def go_on(model, by_row):
        rest = part(events, slice(model.n_seen_ - first.n_seen_, None))
        for a, b, moment, value in zip(
            *(column[: 500 * by_row].tolist() for column in rest.values()), strict=True
        ):
            model.update((a, b), moment, value)
        model.partial_fit(part(rest, slice(500 * by_row, None)))
        return model.time_, model.n_seen_, model.n_dropped_, model.n_held_, model.n_events_

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    expected = go_on(whole := pickled(first), False), cells(whole)
    seconds = min(timeit.repeat(lambda: go_on(pickled(first), False), number=1, repeat=3))
    n_wrong = 0
    while raised.total() < n_wanted:
        model, by_row = pickled(first), rng.random() < 0.3
        while model.n_seen_ - first.n_seen_ < n_rows:
            number = (signal.SIGINT, signal.SIGTERM)[rng.integers(2)]
            timer = threading.Timer(rng.random() * seconds / 2, os.kill, [os.getpid(), number])
            is_over = False
            try:
                timer.start()
                go_on(model, by_row)
                is_over = True
                time.sleep(seconds + 0.1)
            except (KeyboardInterrupt, Stop):
                raised[number.name] += not is_over
        n_wrong += (go_on(model, False), cells(model)) != expected
    print(f"Calls cut short: {dict(raised)}. Runs that lost or repeated a row: {n_wrong}")


def _each_followed_by(rows, **changes):
    half = rows[::2]
    return pd.concat([half, half.assign(**changes)]).sort_values("time", kind="stable")


#: Changes to a table with the columns a, b, time (in periods) and value. Each keeps the number of rows.
AWKWARD = {
    "ordinary": lambda rows, rng: rows,
    "cancelled at once": lambda rows, rng: _each_followed_by(rows, value=-1.0),
    "cancelled later": lambda rows, rng: _each_followed_by(rows, value=-1.0, time=lambda x: x.time + 0.3),
    "huge, and cancelled": lambda rows, rng: _each_followed_by(rows.assign(value=1e12), value=-1e12),
    "all zero": lambda rows, rng: rows.assign(value=0.0),
    "random signs": lambda rows, rng: rows.assign(value=rng.normal(size=len(rows))),
    "heavy tails": lambda rows, rng: rows.assign(value=rng.pareto(0.3, len(rows))),
    "growing 1e90-fold": lambda rows, rng: rows.assign(value=np.logspace(0, 90, len(rows))),
    "shrinking 1e300-fold": lambda rows, rng: rows.assign(value=np.logspace(0, -300, len(rows))),
    "one cell": lambda rows, rng: rows.assign(a=0, b=0),
    "no pattern": lambda rows, rng: rows.assign(a=rng.permutation(rows.a)),
    "labels in steps of 2**32": lambda rows, rng: rows.assign(a=rows.a * 2**32, b=rows.b * 2**32),
    "labels that never return": lambda rows, rng: rows.assign(a=np.arange(len(rows))),
    "one time a period": lambda rows, rng: rows.assign(time=rows.time // 1),
    "late by up to 5 periods": lambda rows, rng: rows.assign(time=rows.time - rng.uniform(0, 5, len(rows))),
    "in reverse": lambda rows, rng: rows.assign(time=rows.time.to_numpy()[::-1] / 10),
    "a gap every 100 rows": lambda rows, rng: rows.assign(time=rows.time + np.arange(len(rows)) // 100 * 1e3),
    "a gap after every row": lambda rows, rng: rows.assign(time=np.arange(len(rows)) * 20.0),
    "a stray in 500": lambda rows, rng: rows.assign(
        time=rows.time + 1e6 * (np.arange(len(rows)) % 500 == 250)
    ),
    "a stray in 500, soon due": lambda rows, rng: rows.assign(
        time=rows.time + 6 * (np.arange(len(rows)) % 500 == 250)
    ),
    "a stray in 50": lambda rows, rng: rows.assign(time=rows.time + 1e6 * (np.arange(len(rows)) % 50 == 25)),
}


def _us_per_row(rows, size, **params):
    """Return the best of two runs, in calls of `size` rows or, if that is 0, of `update`."""
    columns = {name: rows[name].to_numpy() for name in rows}
    parts = [part(columns, slice(start, start + size)) for start in range(0, len(rows), size or len(rows))]
    singles = [] if size else [((a, b), *rest) for a, b, *rest in rows.itertuples(index=False)]

    def run():
        model = new_model(**{"rank": 20, "period": 1, "n_periods": 10, **params})
        for each in parts if size else ():
            model.partial_fit(each)
        for each in singles:
            model.update(*each)

    return min(timeit.repeat(run, timer=time.process_time, number=1, repeat=2)) / len(rows) * 1e6


def _planted(n_rows, length):
    events = datasets.make_stream(n_rows, (100, 60), 8, length=length, noise=0.05, random_state=0)
    days = (events["time"] - events["time"].min()) / pd.Timedelta("1D")
    return pd.DataFrame({"a": events["mode_0"], "b": events["mode_1"], "time": days, "value": 1.0})


def cliffs():
    """Print the cost of a row in awkward streams, and its ratio to that in an ordinary one."""
    rows, rng, ordinary = _planted(60_000, 30), np.random.default_rng(0), None
    print(f"{'µs a row':26}{'calls of 400':>18}{'update':>18}")
    for name, change in AWKWARD.items():
        costs = np.array([_us_per_row(change(rows, rng), size) for size in (400, 0)])
        ordinary = costs if ordinary is None else ordinary
        print(f"{name:26}" + "".join(map("{:10.2f} ({:4.1f}x)".format, costs, costs / ordinary)), flush=True)


def periods():
    """Print the cost of a row as the same stream is cut into ten times the periods."""
    for n_in_window in 1, 30, 1000:
        rows, costs = _planted(3 * n_in_window, 3), []
        for n_periods in 10, 100, 1000, 10_000:
            ended = pd.concat([rows, rows[-1:].assign(time=4.0)])
            costs.append(
                _us_per_row(ended, len(ended), period=1 / n_periods, n_periods=n_periods, max_gap=np.inf)
            )
        steps = "".join(f", {b:,.0f} ({b / a:.1f}x)" for a, b in pairwise(costs))
        print(
            f"{n_in_window:5} rows a window; µs a row at 10 to 10,000 periods: {costs[0]:,.1f}{steps}",
            flush=True,
        )


def main():
    tasks = {task.__name__: task for task in (sessions, interruptions, cliffs, periods)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().tasks:
        tasks[name]()


if __name__ == "__main__":
    main()
