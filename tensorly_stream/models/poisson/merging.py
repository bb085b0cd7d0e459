"""Fewer Poisson components, by merging those that the data can least tell apart."""

import math
from collections.abc import Sequence

import numpy as np

from tensorly_stream._compiled.jit import entry, kernel
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.models.algebra import pad


def merging(sums: np.ndarray, spans: Sequence[slice], n_components: int, rank: int) -> np.ndarray:
    """Return the padded matrix of zeros and ones that takes the sums of `n_components` to those of `rank`.

    A pair takes the position of its first one, and components below `rank` that are left keep theirs.
    """
    columns = sums[:, :n_components].T.copy()
    roots = np.sqrt(columns)
    overlaps = np.array([roots[:, span] @ roots[:, span].T for span in spans])
    costs = np.empty((n_components,) * 2)
    stacked = overlaps.reshape(-1, n_components)
    for component in range(n_components):
        _set_costs(costs, stacked, component)
    is_left = np.ones(n_components, bool)
    mix = np.eye(sums.shape[1], n_components)
    for _ in range(n_components - rank):
        first, second = sorted(divmod(int(costs.argmin()), n_components))
        columns[first] += columns[second]
        mix[:, first] += mix[:, second]
        roots[first] = np.sqrt(columns[first])
        is_left[second] = False
        overlaps[:, first] = overlaps[:, :, first] = [roots[:, span] @ roots[first, span] for span in spans]
        _set_costs(costs, stacked, first)
        costs[~is_left] = np.inf
        costs[:, ~is_left] = np.inf
    order = np.arange(rank)
    order[~is_left[:rank]] = rank + np.flatnonzero(is_left[rank:])
    return pad(mix[:, order])


@kernel
def set_costs(costs: np.ndarray, overlaps: np.ndarray, first: int) -> None:
    """Estimate the log-likelihood that merging a component with each other one loses.

    `overlaps` has the Gram matrix of the roots of each mode's sums, which gives the Bhattacharyya coefficients. The
    estimate is exact for columns that are equal or disjoint. A pair that differs in one mode alone merges for nothing.
    """
    for other in range(len(costs)):
        left = overlaps[first, first]
        right = overlaps[other, other]
        apart = 0.0
        together = 1.0
        for top in range(0, len(overlaps), len(costs)):
            size = math.sqrt(overlaps[top + first, first]) * math.sqrt(overlaps[top + other, other])
            coefficient = overlaps[top + first, other] / size if size > 0.0 else 1.0
            apart = apart + 1.0 - coefficient
            together = together * coefficient
        both = left + right
        entropy = 0.0
        if min(left, right) > ROUNDING * both:
            entropy = left * math.log(both / left) + right * math.log(both / right)
        costs[first, other] = costs[other, first] = entropy * (apart - 1.0 + together)
    costs[first, first] = math.inf


@entry
def _set_costs(costs: np.ndarray, overlaps: np.ndarray, first: int) -> None:
    set_costs(costs, overlaps, first)
