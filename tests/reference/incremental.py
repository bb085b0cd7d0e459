"""Dense NumPy twins of the ALS machinery, written straight from the equations."""

import numpy as np
import tensorly as tl
from tensorly.tenalg import khatri_rao


def mttkrp(X, factors, mode):
    return tl.unfold(X, mode) @ khatri_rao(factors, skip_matrix=mode)


def low_rank(shape, rank, seed=0, positive=False):
    """Return an exactly low-rank tensor."""
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(size, rank)) for size in shape]
    return tl.cp_to_tensor((None, [np.maximum(factor, 0) for factor in factors] if positive else factors))


def block(shape):
    return tuple(map(slice, shape))


def outside(X, old):
    """Return `X` without its entries in the block of shape `old`."""
    X = X.copy()
    X[block(old)] = 0
    return X


def inparten2(cp, X, time, n_sweeps):
    """Return the factors after Eq. 3-8. `X` has the grown shape, and is zero in the old block."""
    first = [factor * (cp.weights if mode == time else 1) for mode, factor in enumerate(cp.factors)]
    old = [len(factor) for factor in first]
    factors = [
        np.pad(factor, [(0, size - len(factor)), (0, 0)]) for factor, size in zip(first, X.shape, strict=True)
    ]
    start = [factor.copy() for factor in factors]

    def update(mode):
        before, now = khatri_rao(first, skip_matrix=mode), khatri_rao(factors, skip_matrix=mode)
        is_new = outside(np.ones(np.delete(X.shape, mode)), np.delete(old, mode)).ravel() > 0
        Q, Q_new = before.T @ before, now[is_new].T @ now[is_new]
        P, P_new = start[mode] @ Q, tl.unfold(X, mode) @ now
        factors[mode] = (P + P_new) @ np.linalg.pinv(Q + Q_new)
        if mode == time:
            factors[mode][old[mode] :] = P_new[old[mode] :] @ np.linalg.pinv(now.T @ now)

    a, *others = (mode for mode in range(X.ndim) if mode != time)
    for mode in [time] * (X.shape[time] > old[time]) + [a] + [*others, a, time] * n_sweeps:
        update(mode)
    return factors
