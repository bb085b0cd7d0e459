"""Generated streams with nothing wrong in them."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01")
HOUR = pd.Timedelta("1h")
NORMAL_KINDS = ("counts", "ticks", "lognormal")


def normal_stream(kind, has_cycle, shape, rate, n_hours, seed=0):
    """Return Poisson arrivals, `rate` an hour on average, in cells of skewed popularity.

    In a cycle, the busiest hour has 19 times the rows of the quietest, and weekends have half.
    """
    rng, hours = np.random.default_rng(seed), np.arange(n_hours)
    cycle = (1 - 0.9 * np.cos(2 * np.pi * hours / 24)) * np.where(hours // 24 % 7 < 5, 1, 0.5)
    hours = np.repeat(hours, rng.poisson(rate * (cycle if has_cycle else 1), n_hours))
    times = hours if kind == "ticks" else np.sort(hours + rng.random(len(hours)))
    events = pd.DataFrame({"time": START + pd.to_timedelta((times * 3600e3).astype(np.int64), "ms")})
    for mode, size in enumerate(shape):
        popularity = 1 / np.arange(1, size + 1)
        events[f"mode {mode}"] = rng.choice(size, len(hours), p=popularity / popularity.sum())
    return events.assign(value=rng.lognormal(3, 1, len(hours))) if kind == "lognormal" else events
