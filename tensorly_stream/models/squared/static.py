"""CP-ALS of a fixed tensor: factors ``A_n`` (size of mode n x rank) that minimise::

    ‖X - [[A_1, ..., A_N]]‖² + l2_reg * sum(‖A_n‖²)

Only the rows of slices that hold an entry are solved for. The others are zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream.models.algebra import hadamard, normalize, pad, relative_error
from tensorly_stream.models.options import Init, Options
from tensorly_stream.models.squared.loop import ALS, Tensor, overlap
from tensorly_stream.models.squared.progress import improve
from tensorly_stream.models.squared.search import searched
from tensorly_stream.models.squared.sketch import random_probes, singular_vectors

# Columns of a sketch beyond one and a half times the rank.
_OVERSAMPLING = 8
_MANY_MODES = 5
# A fit that may make fewer sweeps than this is meant to be quick, and a search would take longer than all of them.
_MANY_SWEEPS = 20


class Fitted(NamedTuple):
    """The result of a fit."""

    #: A row for every slice, not normalised.
    factors: list[np.ndarray]
    #: The relative error after each sweep.
    errors: list[float]


def decompose(
    tensor: Tensor, shape: Sequence[int], rank: int, init: Init, options: Options, rng: np.random.Generator
) -> Fitted:
    """Fit `tensor`. Without a sweep to make, factors given as `init` come back as they are."""
    free = _sweep_order(options, len(shape), init)
    if not isinstance(init, str) and not (options.n_iter_max and free):
        return Fitted(list(init), [])
    fixed = options.fixed_factors(init)
    if tensor.squared_norm == 0:
        return Fitted([fixed.get(mode, np.zeros((size, rank))) for mode, size in enumerate(shape)], [])
    als = first_state(tensor, rank, init, options, rng)

    def whole_factors() -> list[np.ndarray]:
        return [
            fixed[mode] if mode in fixed else _spread(als.factors[mode][:, :rank], tensor.used[mode], size)
            for mode, size in enumerate(shape)
        ]

    if options.callback is not None:  # As in TensorLy, it sees the start, and cannot stop there.
        start = whole_factors() if isinstance(init, str) else init
        options.is_stopped(start, _error_of(start, tensor))
    errors = improve(als, free, tensor.squared_norm, options, whole_factors)
    signed_modes = [mode for mode in free if not options.is_non_negative(mode)]
    if isinstance(init, str) and signed_modes:
        als.orient(slice(rank), signed_modes[-1])
    return Fitted(whole_factors(), errors)


def first_state(tensor: Tensor, rank: int, init: Init, options: Options, rng: np.random.Generator) -> ALS:
    """Return ALS before its first sweep, holding the rows of the slices that have entries."""
    order = len(tensor.used)
    free = _sweep_order(options, order, init)
    non_negative = options.non_negative_modes(order)
    has_scale = not options.linesearch  # TensorLy takes a given start at its word.
    if not isinstance(init, str):
        init = _revived(init, tensor.used, free, rng)
        rows = [factor[used] for factor, used in zip(init, tensor.used, strict=True)]
    elif init == "svd" and _is_worth_a_search(tensor, options):
        rows = _balanced(searched(tensor, rank, free, non_negative, rng), options)
        rows = _revived(rows, [np.arange(len(part)) for part in rows], free, rng)
        has_scale = True
    else:
        if init == "svd":
            probes = random_probes(tensor, rank + rank // 2 + _OVERSAMPLING, rng)
            vectors = singular_vectors(tensor, probes, rank, range(order), non_negative, rng)
            rows = [vectors[mode] for mode in range(order)]
        else:
            rows = [rng.random((len(used), rank)) for used in tensor.used]
        rows = normalize(rows)[1]
        has_scale = False
    als = ALS(tensor, [pad(part) for part in rows], rank, non_negative, l2_reg=options.l2_reg)
    als.measure(range(order))
    if not isinstance(init, str):
        for gram, part, factor in zip(als.grams, rows, init, strict=True):
            if len(part) < len(factor):  # Until they are solved for, rows of empty slices count.
                gram[:rank, :rank] = factor.T @ factor
    # Coordinate descent remembers its start, so that must have the data's scale.
    if free[0] in non_negative and not has_scale:
        size = hadamard(als.grams).sum()
        scale = max(overlap(tensor, als.factors).sum(), 0.0) / size if size > 0 else 0.0
        als.factors[free[0]] *= scale
        als.grams[free[0]] *= scale**2
    return als


def _is_worth_a_search(tensor: Tensor, options: Options) -> bool:
    """Tell whether ``init="svd"`` should look further than the singular vectors.

    Those are the answer for a matrix, also where further modes have one slice each. With many modes they are no good:
    a component's overlap with a pattern is a product over the modes, so nearly all are drawn to the same one.
    """
    order = sum(len(used) > 1 for used in tensor.used)
    if order >= _MANY_MODES:
        return True
    is_svd = order <= 2 and not options.non_negative
    return options.linesearch and options.n_iter_max >= _MANY_SWEEPS and not is_svd


def _balanced(rows: list[np.ndarray], options: Options) -> list[np.ndarray]:
    """Give all modes of a component the same norm if there is a penalty, which is least then."""
    if not options.l2_reg:
        return rows
    weights, units = normalize(rows)
    return [unit * weights ** (1 / len(units)) for unit in units]


def _sweep_order(options: Options, order: int, init: Init) -> list[int]:
    """Return the modes to solve for.

    A start of our own knows no signs, so signed modes come first: a non-negative one would zero half the components.
    """
    free = options.free_modes(order)
    return sorted(free, key=options.is_non_negative) if isinstance(init, str) else free


def _revived(
    factors: Sequence[np.ndarray], used: Sequence[np.ndarray], free: Sequence[int], rng: np.random.Generator
) -> list[np.ndarray]:
    """Draw anew the components that are zero wherever there is data, since ALS would leave them so."""
    factors = list(factors)
    is_dead = np.zeros(factors[0].shape[1], bool)
    for mode in free[1:]:
        is_dead |= ~factors[mode][used[mode]].any(axis=0)
    if is_dead.any():
        for mode in free:
            factors[mode] = factors[mode] * ~is_dead
        for mode in free[1:]:
            factors[mode][np.ix_(used[mode], is_dead)] = rng.random((len(used[mode]), is_dead.sum()))
    return factors


def _error_of(factors: Sequence[np.ndarray], tensor: Tensor) -> float:
    """Return the relative error of whole factors."""
    held = [pad(factor[used]) for factor, used in zip(factors, tensor.used, strict=True)]
    model = hadamard([factor.T @ factor for factor in factors]).sum()
    return relative_error(tensor.squared_norm, overlap(tensor, held).sum(), model)


def _spread(rows: np.ndarray, used: np.ndarray, size: int) -> np.ndarray:
    if len(used) == size:
        return rows
    whole = np.zeros((size, rows.shape[1]))
    whole[used] = rows
    return whole
