"""How well a model has found planted components."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def matches(model, planted):
    """Return the position and the match score of each planted component."""
    scores = np.prod(
        [np.abs(p.T @ f) for p, f in zip(planted, model.decomposition_.factors, strict=False)], axis=0
    )
    components, positions = linear_sum_assignment(-scores)
    return positions, scores[components, positions]
