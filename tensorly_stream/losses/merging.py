"""Fewer Poisson components, by merging those that the data can least tell apart."""

from collections.abc import Sequence

import numpy as np
from scipy.special import xlogy

from tensorly_stream.als.algebra import pad, reciprocal


def merging(sums: np.ndarray, spans: Sequence[slice], n_components: int, rank: int) -> np.ndarray:
    """Return the padded matrix of zeros and ones that takes the sums of `n_components` to those of `rank`.

    A pair takes the position of its first one, and components below `rank` that are left keep theirs.
    """
    columns = sums[:, :n_components].T.copy()
    weights = columns[:, spans[0]].sum(axis=1)
    roots = np.sqrt(columns * reciprocal(weights)[:, None])
    overlaps = np.array([roots[:, span] @ roots[:, span].T for span in spans])
    costs = _costs(overlaps, weights[:, None], weights)
    np.fill_diagonal(costs, np.inf)
    is_left, mix = np.ones(n_components, bool), np.eye(sums.shape[1], n_components)
    for _ in range(n_components - rank):
        first, second = sorted(divmod(int(costs.argmin()), n_components))
        columns[first] += columns[second]
        mix[:, first] += mix[:, second]
        weights[first] += weights[second]
        roots[first] = np.sqrt(columns[first] * reciprocal(weights[first]))
        overlaps = np.array([roots[:, span] @ roots[first, span] for span in spans])
        is_left[second] = False
        costs[first] = costs[:, first] = np.where(is_left, _costs(overlaps, weights[first], weights), np.inf)
        costs[second] = costs[:, second] = costs[first, first] = np.inf
    order = np.arange(rank)
    order[~is_left[:rank]] = rank + np.flatnonzero(is_left[rank:])
    return pad(mix[:, order])


def _costs(overlaps: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Estimate the log-likelihood that merging loses, from two weights and each mode's Bhattacharyya coefficient.

    It is exact for columns that are equal or disjoint. A pair that differs in one mode alone merges for nothing.
    """
    entropy = xlogy(left + right, left + right) - xlogy(left, left) - xlogy(right, right)
    return entropy * ((1 - overlaps).sum(axis=0) - (1 - overlaps.prod(axis=0)))
