"""Whether rows get noise levels of their own.

Own levels weigh each cell by its precision. That is best when the residual is noise, and it is what lets quantities
stay in their units. But when the rank is too low for the data, the residual is misfit, and a slice that fits badly is
written off as noisy. So the fit is tried both ways, and the one that promises the lower error on new cells goes on.
"""

import math

import numpy as np

from tensorly_stream.models.cells import Cells
from tensorly_stream.models.missing.fit import MissingFit
from tensorly_stream.models.missing.sums import n_pairs, pair_weights
from tensorly_stream.models.residuals import nonzero_counts, squares

# Own levels are not tried if the logs of the rows' noise variances have a variance below this, over all modes.
_EVEN_NOISE = 0.05
# They must promise at most this share of the shared level's squared error.
_OWN_MARGIN = 0.98
# Own levels are kept, too, if they make the typical cell's noise this many times smaller. The slices then have
# units of their own, and the error over all cells is only that of the largest unit.
_OWN_UNITS = 4.0
# Own levels that make the residual this many times larger have written slices off, and what they take for noise is
# none. With units, a shared level spends all components on the largest, so a wider gap is to be expected.
_WRITTEN_OFF = 1.6
_WRITTEN_OFF_IN_UNITS = 10.0


def is_noise_uneven(shared: MissingFit) -> bool:
    """Tell whether the rows of a fit with a shared level differ enough in their noise to try own levels."""
    return bool(shared.posterior.priors.noise_spreads.sum() > _EVEN_NOISE)


def are_own_better(shared: MissingFit, own: MissingFit, cells: Cells, sample: Cells) -> bool:
    """Choose between a shared level and own levels, both fitted to a `sample` of the cells."""
    shared_error = squares(cells, shared.rows()).residuals
    own_error = squares(cells, own.rows()).residuals
    counts = nonzero_counts(sample)  # Exact zeros look free of noise in any unit.
    has_units = shared.log_noise(counts) - own.log_noise(counts) > math.log(_OWN_UNITS)
    if own_error > (_WRITTEN_OFF_IN_UNITS if has_units else _WRITTEN_OFF) ** 2 * shared_error:
        return False
    if has_units:
        return True
    levels = own.posterior.levels.copy()
    shared_error += _optimism(shared, sample, levels)
    own_error += _optimism(own, sample, levels)
    return own_error < _OWN_MARGIN * shared_error


def _optimism(fit: MissingFit, cells: Cells, noise_levels: np.ndarray) -> float:
    """Return how much more squared error new cells would have: twice their leverages times their noise.

    This is Mallows' Cp. A cell's leverage is ``t * w * h @ C @ h``, summed over its rows, and its noise variance
    follows from `noise_levels`.
    """
    posterior = fit.posterior
    before = {name: getattr(posterior, name).copy() for name in ("means", "levels", "sent")}
    posterior.levels /= noise_levels
    pairs = slice(n_pairs(posterior.n_lanes))
    grams = fit.sums(cells)[:, pairs]
    weights = pair_weights(posterior.n_lanes)
    optimism = np.einsum("i,ip,ip,p->", posterior.levels, grams, posterior.covariances[:, pairs], weights)
    for name, array in before.items():
        getattr(posterior, name)[:] = array
    return 2 * optimism
