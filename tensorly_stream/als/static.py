"""CP-ALS of a fixed tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import trange

from tensorly_stream._core.backend import check_init
from tensorly_stream._core.checks import check_choice
from tensorly_stream.als.algebra import hadamard, normalize, pad
from tensorly_stream.als.loop import ALS, Tensor, overlap
from tensorly_stream.als.sketch import sketched

INITS = ("svd", "random")
Init = str | Sequence[np.ndarray]


def check_start(init: Any, shape: Sequence[int], rank: int, non_negative: bool) -> Init:
    """Return the parameter `init` as `fit` takes it."""
    if isinstance(init, str):
        return check_choice(init, "init", INITS)
    return check_init(init, shape, rank, non_negative=non_negative)


def fit(
    tensor: Tensor,
    shape: Sequence[int],
    rank: int,
    init: Init,
    n_iter_max: int,
    tol: float,
    non_negative: bool,
    rng: np.random.Generator,
    verbose: bool,
) -> tuple[list[np.ndarray], list[float]]:
    """Return whole factors, not normalised, and the relative error after each sweep.

    `init` is one of `INITS` or a list of factors; with ``n_iter_max=0`` the latter comes back as it is.
    """
    if n_iter_max == 0 and not isinstance(init, str):
        return list(init), []
    if tensor.squared_norm == 0:
        return [np.zeros((size, rank)) for size in shape], []
    als = start(tensor, rank, init, non_negative, rng)
    errors: list[float] = []
    with als.sweeping() as sweeper:
        for _ in (progress := trange(n_iter_max, desc="ALS", unit="sweep") if verbose else range(n_iter_max)):
            errors.append(abs(1 - sweeper.sweep(range(len(shape))) / tensor.squared_norm) ** 0.5)
            if not isinstance(progress, range):
                progress.set_postfix(error=errors[-1], refresh=False)
            if len(errors) > 1 and abs(errors[-2] - errors[-1]) < tol:
                break
    if isinstance(init, str):
        als.orient(slice(rank), len(shape) - 1)
    return list(map(_spread, (rows[:, :rank] for rows in als.factors), tensor.used, shape)), errors


def _spread(rows: np.ndarray, used: np.ndarray, size: int) -> np.ndarray:
    if len(used) == size:
        return rows
    whole = np.zeros((size, rows.shape[1]))
    whole[used] = rows
    return whole


def start(tensor: Tensor, rank: int, init: Init, non_negative: bool, rng: np.random.Generator) -> ALS:
    """Return ALS before its first sweep, holding the rows of the slices that have entries."""
    modes = range(len(tensor.used))
    if isinstance(init, str):
        if init == "svd":
            rows = sketched(tensor, rank, non_negative, rng)
        else:
            rows = [rng.random((len(used), rank)) for used in tensor.used]
        weights, rows = np.ones(rank), normalize(rows)[1]
    else:
        weights, whole = normalize(init)
        rows = [factor[used] for factor, used in zip(whole, tensor.used, strict=True)]
        # ALS never revives a component that is zero wherever there is data.
        dead = (weights == 0) | ~np.all([part.any(axis=0) for part in rows[1:]], axis=0)
        for part, factor, used in zip(rows, whole, tensor.used, strict=True):
            part[:, dead], factor[:, dead] = rng.random((len(used), dead.sum())), 0.0
            factor[used] = part
    rows[0] *= weights
    als = ALS(tensor, [pad(part) for part in rows], rank, non_negative)
    als.measure(modes)
    for mode in () if isinstance(init, str) else modes[1:]:
        if len(rows[mode]) < len(whole[mode]):  # Until they are solved for, rows of empty slices count.
            als.grams[mode][:rank, :rank] = whole[mode].T @ whole[mode]
    if non_negative:  # Coordinate descent remembers its start, so that must have the data's scale.
        size = hadamard(als.grams).sum()
        als.factors[0] *= max(overlap(tensor, als.factors).sum(), 0.0) / size if size > 0 else 0.0
    return als
