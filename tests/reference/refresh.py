"""A sweep of the ``refresh`` solver in plain NumPy, on a list of entries."""

import numpy as np


def mttkrp(indices, values, factors, mode):
    terms = values[:, None] * np.prod([f[indices[:, n]] for n, f in enumerate(factors) if n != mode], axis=0)
    result = np.zeros_like(factors[mode])
    np.add.at(result, indices[:, mode], terms)
    return result


def normal_matrix(factors, mode):
    return np.prod([factor.T @ factor for n, factor in enumerate(factors) if n != mode], axis=0)


def descend(factor, sums, system, order, ridges, lower):
    for k in order:
        if system[k, k] > 0:
            factor[:, k] = 0.0
            factor[:, k] = np.maximum(
                (sums[:, k] - factor @ system[k]) / (system[k, k] * (1 + ridges[k])), lower
            )


def als_sweep(
    indices, values, factors, modes, order, ridge, most_ridge, damping, overshoot, n_passes, non_negative
):
    """Solve the `modes` in turn, time last. Coordinate descent takes the components in `order`."""
    factors, lower = [factor.copy() for factor in factors], 0.0 if non_negative else -np.inf
    for mode in modes:
        factor = factors[mode]
        sums, system = mttkrp(indices, values, factors, mode), normal_matrix(factors, mode)
        if mode == len(factors) - 1:
            descend(factor, sums, system, order * n_passes, np.zeros(len(system)), lower)
            break
        weights = np.sqrt(system.diagonal()) * np.linalg.norm(factor, axis=0)
        ridges = ridge / np.maximum(weights / weights.mean(), 1 / most_ridge)
        if non_negative:
            descend(factor, sums, system, order * n_passes, ridges, lower)
        else:
            diagonal = np.diag(system.diagonal())
            solution = (sums + damping * factor @ diagonal) @ np.linalg.pinv(
                system + (ridges + damping) * diagonal
            )
            is_old = factor[:, order[:1]] != 0
            factor[:] = solution + overshoot * is_old * (solution - factor)
        factor[np.setdiff1d(np.arange(len(factor)), indices[:, mode])] = 0.0
    return factors
