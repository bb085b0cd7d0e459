"""Generated streams whose components are known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core import limits
from tensorly_stream._core.checks import check_int, check_random_state, check_rank, check_real, check_size
from tensorly_stream._inputs.times import Timeline


def make_stream(
    n_rows: int = 100_000,
    shape: Sequence[int] = (50, 40),
    rank: int = 5,
    *,
    period: Any = "1D",
    length: int = 50,
    n_active: int | None = None,
    noise: float = 0.0,
    change_at: int | None = None,
    changed: Sequence[int] | None = None,
    random_state: Any = 0,
    return_factors: bool = False,
) -> Any:
    """Generate a stream of events from planted components.

    Each component favours a few labels of every mode and has a rhythm of its own. Each event comes from
    one component, so the expected counts form a CP tensor of rank `rank`.

    Parameters
    ----------
    n_rows : int, default 100_000
        The number of events.
    shape : sequence of int, default (50, 40)
        The number of labels in each mode, time aside.
    rank : int, default 5
        The number of components.
    period : duration or number, default "1D"
        A duration gives datetimes from 2024-01-01 on, and a number gives numeric times from 0 on.
    length : int, default 50
        How many periods the stream lasts.
    n_active : int, optional
        How many labels of a mode each component uses. By default a fifth of them, from 2 to 30.
    noise : float, default 0.0
        The share of events whose labels are drawn uniformly instead.
    change_at : int, optional
        After this many periods, the `changed` components give way to new ones.
    changed : sequence of int, optional
        The components that change; all of them by default.
    random_state : int, Generator, RandomState or None, default 0
    return_factors : bool, default False
        Whether to return the planted factors too.

    Returns
    -------
    events : DataFrame
        In time order, with row indices in ``mode_0``, ``mode_1``, ... and the column ``time``.
    factors : list of ndarray
        Only with `return_factors`: a ``(shape[m], rank)`` matrix for each mode, with unit-norm columns.
    later_factors : list of ndarray
        Only with `return_factors` and `change_at`: the same after the change.

    Examples
    --------
    >>> from tensorly_stream import datasets
    >>> events, factors = datasets.make_stream(1000, (30, 20), rank=3, return_factors=True)
    >>> list(events.columns), factors[0].shape
    (['mode_0', 'mode_1', 'time'], (30, 3))
    """
    n_rows = check_int(n_rows, "n_rows", 0)
    rank = check_rank(rank)
    length = check_int(length, "length")
    check_int(len(shape), "len(shape)", 1, limits.MAX_MODES)
    sizes = [check_int(size, "Each size in shape", 1, limits.MAX_LABELS) for size in shape]
    check_size(sizes, rank if return_factors else 1)
    noise = check_real(noise, "noise", 0, 1)
    timeline = Timeline(period)
    rng = check_random_state(random_state)

    # The pattern that each component follows in each period; those from `rank` on come with the change.
    patterns = np.tile(np.arange(rank), (length, 1))
    if change_at is not None:
        which = range(rank) if changed is None else [check_int(c, "changed", 0, rank - 1) for c in changed]
        patterns[check_int(change_at, "change_at", 1, length - 1) :, which] += rank
    elif changed is not None:
        raise ValueError("changed needs change_at, the number of periods before the change.")

    angles = np.arange(length)[:, None] / rng.uniform(4, 12, rank) + rng.random(rank)
    rates = (rng.uniform(1, 2, rank) * (1 + 0.6 * np.sin(2 * np.pi * angles))).ravel()
    counts = rng.multinomial(n_rows, rates / rates.sum()).reshape(length, rank)
    laps = np.repeat(np.arange(length), counts.sum(axis=1))
    sources = np.concatenate(
        [rng.permutation(np.repeat(*pair)) for pair in zip(patterns, counts, strict=True)]
    )
    rows_of = np.split(np.argsort(sources, kind="stable"), np.bincount(sources, minlength=2 * rank).cumsum())
    is_noise = rng.random(n_rows) < noise

    events: dict[str, Any] = {}
    planted = []
    for mode, size in enumerate(sizes):
        active = min(max(size // 5, 2), 30) if n_active is None else check_int(n_active, "n_active")
        labels = events[f"mode_{mode}"] = np.empty(n_rows, np.int64)
        factor = np.zeros((size if return_factors else 0, 2 * rank))
        for pattern in range(2 * rank):
            support = rng.choice(size, min(active, size), replace=False)
            loadings = rng.gamma(2.0, size=len(support))
            labels[rows_of[pattern]] = rng.choice(support, len(rows_of[pattern]), p=loadings / loadings.sum())
            if return_factors:
                factor[support, pattern] = loadings / np.linalg.norm(loadings)
        labels[is_noise] = rng.integers(size, size=is_noise.sum())
        planted.append(factor)

    times = np.sort(laps + rng.random(n_rows)) * timeline.period
    start = np.datetime64("2024-01-01", "us")
    events["time"] = times if timeline.numeric else start + (times / 1000).astype("m8[us]")
    if not return_factors:
        return pd.DataFrame(events)
    regimes = patterns[:1] if change_at is None else patterns[[0, -1]]
    return pd.DataFrame(events), *([factor[:, regime] for factor in planted] for regime in regimes)
