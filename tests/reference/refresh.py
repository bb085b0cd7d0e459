"""A sweep of the ``refresh`` solver in plain NumPy, on a list of entries."""

import numpy as np


def mttkrp(indices, values, factors, mode):
    terms = values[:, None] * np.prod([f[indices[:, n]] for n, f in enumerate(factors) if n != mode], axis=0)
    result = np.zeros_like(factors[mode])
    np.add.at(result, indices[:, mode], terms)
    return result


def normal_matrix(factors, mode):
    return np.prod([factor.T @ factor for n, factor in enumerate(factors) if n != mode], axis=0)


def hals_sweep(indices, values, factors, ridge, lower):
    """Solve one column at a time: a pass with a ridge for each label mode, then two plain ones for time."""
    factors = [factor.copy() for factor in factors]
    for mode, factor in enumerate(factors):
        sums, system = mttkrp(indices, values, factors, mode), normal_matrix(factors, mode)
        weights = np.sqrt(system.diagonal()) * np.linalg.norm(factor, axis=0)
        ridges = ridge * np.minimum(weights.mean() / np.maximum(weights, 1e-300), 2.0)
        for damping in [0 * ridges, 0 * ridges] if mode == len(factors) - 1 else [ridges]:
            for k in range(len(system)):
                factor[:, k] = 0.0
                if system[k, k] > 0:
                    best = (sums[:, k] - factor @ system[k]) / (system[k, k] * (1 + damping[k]))
                    factor[:, k] = np.maximum(best, lower)
        if mode < len(factors) - 1:
            factor[np.setdiff1d(np.arange(len(factor)), indices[:, mode])] = 0.0
    return factors
