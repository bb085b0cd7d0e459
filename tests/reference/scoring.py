"""The predictive model on dense arrays, for a stream with one cycle in which nothing is flagged.

Every series is brought up to date in every step, where the kernels fade lazily and keep hash tables.
"""

import numpy as np
from scipy import stats

from tensorly_stream.continuous.scoring import constants as c

N_COMPONENTS = 8


def memory_of(cycle):
    return max(c.MEMORY_TURNS * cycle, c.MEMORY_STEPS)


def share(counts, memory):
    """Return each cell's faded rows over the stream's. `counts` has a first axis of steps."""
    faded = np.tensordot(np.exp(-np.arange(len(counts))[::-1] / memory), counts, 1)
    return faded / faded.sum()


def lift(steps, shape, cycle):
    """Fit the Poisson CP model by online EM, and return how much busier each cell is next step than on the whole.

    Each of `steps` maps cells to their rows, in the order in which they came.
    """
    angles = 2 * np.pi * (np.arange(cycle)[:, None] / cycle - np.arange(N_COMPONENTS) / N_COMPONENTS)
    priors, fade = np.exp(2 * np.cos(angles)), np.exp(-1 / memory_of(cycle))
    priors *= c.BIN_PRIOR / priors.sum(axis=1, keepdims=True)
    rows, bins = np.zeros(N_COMPONENTS), np.zeros((cycle, N_COMPONENTS))
    loadings = [np.zeros((size, N_COMPONENTS)) for size in shape]

    def mixture(cell):
        parts = [
            factor[index] / weights + c.LABEL_PRIOR for factor, index in zip(loadings, cell, strict=True)
        ]
        return weights * np.prod(parts, axis=0)

    for step, counts in enumerate([*steps, {}]):
        weights = (rows + c.BIN_PRIOR) / (rows + c.BIN_PRIOR).sum()
        activity = (bins + priors)[step % cycle] / weights
        activity /= np.average(activity, weights=rows + c.LABEL_PRIOR * weights)
        loadings = [factor * fade for factor in loadings] if counts else loadings
        rows, bins[step % cycle] = rows * fade, bins[step % cycle] * fade**cycle
        for cell, count in counts.items():
            parts = count * mixture(cell) * activity / (mixture(cell) @ activity)
            for sums in rows, bins[step % cycle], *map(np.ndarray.__getitem__, loadings, cell):
                sums += parts
    return np.reshape([mixture(cell) @ activity / mixture(cell).sum() for cell in np.ndindex(shape)], shape)


def sources(steps, shape, cycle):
    """Return the cells' shares of the next step by their level, the low-rank part, their slot and the last turn."""
    counts = np.zeros((len(steps), *shape))
    for step, cells in zip(counts, steps, strict=True):
        step[tuple(np.transpose(list(cells)))] = list(cells.values())
    level, slot = share(counts, memory_of(cycle)), counts[len(steps) % cycle :: cycle]
    return level, level * lift(steps, shape, cycle), share(slot, c.MEMORY_TURNS), slot[-1] / slot[-1].sum()


def predictions(values, cycle):
    """Return the prediction of each of a positive sequence's values from those before, from the fourth on."""
    level, slots, n_seen, recent = np.median(values[:3]), np.zeros(cycle), np.zeros(cycle), np.zeros(3)
    (products, squares), found = np.zeros((2, 4)), []
    for step, value in list(enumerate(values))[3:]:
        slot, weights = step % cycle, np.clip(products / np.where(squares > 0, squares, 1), 0, 1)
        seasonal = slots[slot] - level if n_seen[slot] else 0.0
        season = 1 + weights[0] * seasonal / level
        corrections = np.append(seasonal, season * recent)
        stages = level + np.cumsum([0, *weights * corrections])
        found.append(stages[-1])
        errors, noise = value - stages[:-1], (season + c.LEAST_SEASON) / (1 + c.LEAST_SEASON)
        products = products * (1 - 1 / c.WEIGHT_MEMORY) + corrections * errors / noise
        squares = squares * (1 - 1 / c.WEIGHT_MEMORY) + corrections**2 / noise
        recent += (errors - corrections)[1:] / (noise + np.array(c.RECENT_MEMORIES) - 1)
        level += (value - level) / min(step + 1, memory_of(cycle))
        n_seen[slot] += 1
        slots[slot] += (value - slots[slot]) / min(n_seen[slot], c.MEMORY_TURNS)
    return np.array(found)


def count_score(count, usual, dispersion, tail, span=1.0):
    """Return the score of an excess, from the Poisson likelihood ratio."""
    usual = usual + c.LEAST_RATE * span * dispersion
    deviance = 2 * (stats.poisson.logpmf(count, count) - stats.poisson.logpmf(count, usual))
    return np.where(
        count > usual, np.arcsinh(np.sqrt(tail * np.abs(deviance) / dispersion)) / np.sqrt(tail), 0
    )
