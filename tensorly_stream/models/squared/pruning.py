"""Which components a model can best do without."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg.lapack import dpstrf

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import padded
from tensorly_stream._numerics.systems import inverse_of
from tensorly_stream._numerics.tolerances import DEPENDENT, ROUNDING
from tensorly_stream.models.algebra import hadamard, reciprocal

#: A component is spare if leaving it out would lose less than this share of the squared norm.
DISPENSABLE = 1e-10
_ILL_CONDITIONED = ROUNDING**-0.5


def least_missed(
    grams: Sequence[np.ndarray] | np.ndarray, free: int, rank: int, count: int, negligible: float
) -> np.ndarray:
    """Return the `count` components that would be missed least, and any more whose loss is `negligible`.

    A loss is the squared error from leaving a component out and solving for mode `free` anew. They leave one at
    a time, since of two equal ones only one is spare.
    """
    unit_system = np.zeros((padded(rank), padded(rank)))
    sizes = np.empty((rank, rank))
    is_left = np.empty(rank, bool)
    _standardise(unit_system, sizes, is_left, hadamard(grams, free), grams[free], float(negligible))
    system = unit_system[:rank, :rank]
    inverse = inverse_of(unit_system)
    if inverse is None:
        system += ROUNDING * np.eye(rank)
        # One at a time, redundant components would each cost an inversion.
        n_most = rank if negligible else count - np.count_nonzero(~is_left)
        if len(redundant := _redundant(system, sizes.diagonal() * is_left)[: max(n_most, 0)]) > 1:
            is_left[redundant] = False
            takeover = np.diag(is_left * 1.0)
            takeover[np.ix_(is_left, redundant)] = np.linalg.solve(
                system[is_left][:, is_left], system[is_left][:, redundant]
            )
            sizes = takeover @ sizes @ takeover.T
    while inverse is None or not _leave(is_left, sizes, inverse, count, float(negligible)):
        inverse = np.linalg.inv(np.where(is_left & is_left[:, None], system, np.eye(rank)))
    return (~is_left).nonzero()[0]


def least_loss(grams: Sequence[np.ndarray] | np.ndarray, free: int, rank: int) -> float:
    """Return the least squared error from leaving one component out and solving for mode `free` again.

    For component ``r`` that is ``‖A[:, r]‖² / G⁻¹[r, r]``, where ``A`` is the free factor and ``G`` its system. No
    pattern can be worth a place while the whole residual is smaller.
    """
    inverse = inverse_of(hadamard(grams, free))
    return (
        0.0
        if inverse is None
        else float((grams[free].diagonal() * reciprocal(inverse.diagonal()))[:rank].min())
    )


def most_missed(grams: Sequence[np.ndarray] | np.ndarray, free: int, rank: int, count: int) -> np.ndarray:
    """Return the `count` components that `least_missed` would leave."""
    is_minor = np.isin(np.arange(rank), least_missed(grams, free, rank, rank - count, 0.0))
    return np.argsort(is_minor, kind="stable")[:count]


@entry
def _standardise(
    unit_system: np.ndarray,
    sizes: np.ndarray,
    is_left: np.ndarray,
    system: np.ndarray,
    gram: np.ndarray,
    negligible: float,
) -> None:
    """Move the scale of each component from the `system` to the free factor's `gram`, and flag those that count."""
    rank = len(is_left)
    for r in range(rank):
        is_left[r] = system[r, r] > 0 and gram[r, r] * system[r, r] > negligible
    for r in range(rank):
        for s in range(rank):
            norms = math.sqrt(max(system[r, r], 0.0)) * math.sqrt(max(system[s, s], 0.0))
            sizes[r, s] = gram[r, s] * norms
            unit_system[r, s] = system[r, s] / norms if is_left[r] and is_left[s] else 0.0


@entry
def _leave(
    is_left: np.ndarray, sizes: np.ndarray, inverse: np.ndarray, count: int, negligible: float
) -> bool:
    """Take components out as `least_missed` says. Return False if that needs a new `inverse` to go on.

    `sizes` is the free factor's Gram matrix and `inverse` that of its system, both as if the system had a unit
    diagonal. Component r's loss is ``sizes[r, r] / inverse[r, r]``.
    """
    rank = len(is_left)
    while True:
        n_gone = 0
        gone = -1
        least = np.inf
        for r in range(rank):
            if not is_left[r]:
                n_gone += 1
            elif (loss := sizes[r, r] / inverse[r, r] if inverse[r, r] > 0 else 0.0) < least or gone < 0:
                gone = r
                least = loss
        if gone < 0 or (n_gone >= count and least > negligible):
            return True
        is_left[gone] = False
        # Each other component r takes over the share -inverse[gone, r] / pivot of it.
        pivot = inverse[gone, gone]
        for r in range(rank):
            if is_left[r]:
                share = -inverse[gone, r] / pivot
                passed = (sizes[r, gone] + share * sizes[gone, gone]) / pivot
                for s in range(rank):
                    sizes[r, s] += share * sizes[gone, s] - passed * inverse[gone, s]
                    inverse[r, s] += share * inverse[gone, s]
        if pivot >= _ILL_CONDITIONED:  # What is left of the inverse is little but rounding error.
            return False


def _redundant(system: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the components that others can stand in for, smallest first, by a pivoted Cholesky factorisation."""
    by_size = np.argsort(sizes, kind="stable")
    # Of two equal ones, the larger becomes the pivot.
    lengths = (1 + np.argsort(by_size) / len(sizes)) * (sizes > 0)
    _, pivots, n_needed, _ = dpstrf(system * lengths * lengths[:, None], tol=DEPENDENT)
    is_redundant = sizes > 0
    is_redundant[pivots[:n_needed] - 1] = False
    return by_size[is_redundant[by_size]]
