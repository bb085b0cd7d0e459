"""ContinuousCP as a service: labels that never return, and interruptions at random moments.

python -m tests.benchmarks.service sessions interruptions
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
from pathlib import Path

import numpy as np

from tensorly_stream import ContinuousCP, load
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


def main():
    tasks = {task.__name__: task for task in (sessions, interruptions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().tasks:
        tasks[name]()


if __name__ == "__main__":
    main()
