"""How late a series' rows come. The model counts rows when they arrive, and is read back by these delays."""

import math
from collections.abc import Iterator

import numpy as np

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream.continuous.scoring.constants import LEAST_LATE, MOST_SLOTS

#: Columns of a series' delays: the tick as of which they are faded; its late rows; and the sums of the steps that
#: they were late by, and of their squares.
TICK, N_LATE, SUM, SQUARES, WIDTH = range(5)


@kernel
def learn(delays: np.ndarray, n_steps: float, tick: float, memory: float) -> None:
    fade, delays[TICK] = math.exp(min(delays[TICK] - tick, 0.0) / memory), tick
    delays[N_LATE] = fade * delays[N_LATE] + 1.0
    delays[SUM] = fade * delays[SUM] + n_steps
    delays[SQUARES] = fade * delays[SQUARES] + n_steps * n_steps


@inlined
def late_share(delays: np.ndarray, n_rows: float, tick: float, memory: float) -> float:
    """Return the share of a series' faded rows that came late, or 0 if that is negligible."""
    n_late = delays[N_LATE] * math.exp(min(delays[TICK] - tick, 0.0) / memory)
    return n_late / max(n_rows, n_late) if n_late > LEAST_LATE * max(n_rows, 0.0) else 0.0


def spread(delays: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each delay in steps, with its share of each series' late rows.

    Delays are taken to be uniform, with the mean and variance that they have shown, as those of batches are.
    """
    mean = (delays[:, SUM] / delays[:, N_LATE]).clip(1, MOST_SLOTS)
    reach = np.sqrt(3.0 * np.maximum(delays[:, SQUARES] / delays[:, N_LATE] - mean**2, 0.0) + 0.25)
    low, high = np.maximum(mean - reach, 0.5), np.minimum(mean + reach, MOST_SLOTS + 0.5)
    for n_steps in range(int(low.min() + 0.5), int(high.max() + 1.5)):
        yield n_steps, (high.clip(None, n_steps + 0.5) - low.clip(n_steps - 0.5)).clip(0.0) / (high - low)
