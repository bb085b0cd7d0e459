"""The steps of both losses on dense tensors, in plain NumPy."""

from functools import reduce

import numpy as np


def components(factors):
    """Return the tensor of each component, along a last axis."""
    return reduce(lambda tensor, factor: tensor[..., None, :] * factor, factors)


def poisson_sums(X, factors):
    """Share each count among the components, and add the shares up for each row of each mode."""
    parts = components(factors)
    shares = parts * (X / parts.sum(axis=-1))[..., None]
    return [shares.sum(axis=tuple(set(range(X.ndim)) - {mode})) for mode in range(X.ndim)]


def poisson_factors(sums, strengths):
    """Return the posterior means under Dirichlet priors that are centred on each mode's marginal."""
    weights = sums[0].sum(axis=0)
    factors = [
        (own + strength * own.sum(axis=1, keepdims=True) / weights.sum()) / (weights + strength)
        for own, strength in zip(sums, strengths, strict=True)
    ]
    return [factors[0] * weights, *factors[1:]]


def missing_row(x, means, variances, levels, level, centre, covariance):
    """Return a row's posterior mean, and its expected squared residual as the other rows' levels weigh it.

    `x` is its slice, with NaN for a missing cell. The next three have an array for each other mode.
    """
    seen = ~np.isnan(x)
    h, weights = components(means)[seen], components([each[:, None] for each in levels])[seen]
    squares = components([mean**2 + variance for mean, variance in zip(means, variances, strict=True)])[seen]
    gram = h.T @ (weights * h) + np.diag((weights * (squares - h**2)).sum(axis=0))
    target, precision = h.T @ (weights[:, 0] * x[seen]), np.linalg.inv(covariance)
    spread = np.linalg.inv(level * gram + precision)
    mean = spread @ (level * target + precision @ centre)
    error = weights[:, 0] @ x[seen] ** 2 - 2 * mean @ target + mean @ gram @ mean + np.trace(gram @ spread)
    return mean, error
