"""The five solvers of SliceNStitch (Kwon et al., ICDE 2021, section V) on dense arrays.

Nothing is maintained incrementally: each update forms its target slice and its Khatri-Rao product in full.
"""

from functools import reduce

import numpy as np


def khatri_rao(factors, mode):
    """Return K: the Khatri-Rao product of all factors but that of `mode`, in the order of a C array."""
    others = [factor for n, factor in enumerate(factors) if n != mode]
    return reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[1]), others)


def unfold(tensor, mode):
    return np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], -1)


def reconstruct(factors):
    return (factors[0] @ khatri_rao(factors, 0).T).reshape([len(factor) for factor in factors])


def touched_rows(change):
    """Algorithm 3: the period that is left, the period that is entered, then the row of each other mode."""
    cells = np.argwhere(change)
    periods = sorted(cells[:, -1], reverse=True)
    return [(change.ndim - 1, period) for period in periods] + list(enumerate(cells[0, :-1]))


class SliceNStitch:
    """Follows a dense window. The weights of the start are spread equally over the modes."""

    def __init__(self, solver, window, weights, factors, theta, eta, non_negative=False):
        self.solver, self.window, self.theta = solver, window, theta
        self.bounds = (0.0 if non_negative else -eta), eta
        self.factors = [factor * weights ** (1 / len(factors)) for factor in factors]
        self.n_sampled = self.n_exact = self.n_clipped = 0

    def step(self, window, samples):
        """Take one event, given the window after it. ``samples[mode, index]`` lists the cells of S."""
        before, self.window = self.window, window
        if self.solver == "sns_mat":
            return self.sweep()
        change, model = window - before, reconstruct(self.factors)
        for mode, index in touched_rows(change):
            if "rnd" in self.solver and np.count_nonzero(window.take(index, mode)) > self.theta:
                target = model + change  # Eq. 15 and 23
                for cell in samples[mode, index]:
                    if not change[cell]:  # Footnote 2
                        target[cell] += before[cell] - model[cell]
                self.n_sampled += 1
            elif "vec" in self.solver and mode == window.ndim - 1:
                target = model + change  # Eq. 7 and 22
            else:
                target = window  # Eq. 12 and 21
                self.n_exact += 1
            self.update_row(mode, index, unfold(target, mode)[index])

    def update_row(self, mode, index, target):
        row, others = self.factors[mode][index], khatri_rao(self.factors, mode)
        if "+" not in self.solver:
            row[:] = target @ others @ np.linalg.pinv(others.T @ others)
            return
        for k, column in enumerate(others.T):  # Eq. 19, then clipping
            row[k] = 0.0
            best = (target - others @ row) @ column / (column @ column)
            row[k] = np.clip(best, *self.bounds)
            self.n_clipped += row[k] != best

    def sweep(self):
        """Algorithm 2."""
        for mode in range(self.window.ndim):
            others = khatri_rao(self.factors, mode)
            factor = unfold(self.window, mode) @ others @ np.linalg.pinv(others.T @ others)
            weights = np.linalg.norm(factor, axis=0)
            self.factors[mode] = factor / weights
        self.factors[-1] *= weights
