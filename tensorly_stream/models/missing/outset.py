"""A fit before its first sweep: from random rows, or from given ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.models.cells import Cells, largest_first, spans
from tensorly_stream.models.missing.fit import MissingFit
from tensorly_stream.models.missing.posterior import CERTAIN, ROUNDING_NOISE, Posterior
from tensorly_stream.models.options import Options
from tensorly_stream.models.residuals import moments, squares

#: The share of the squared residual that a start takes for noise.
START_NOISE = 0.1


class Outset(NamedTuple):
    """How a fit begins."""

    seed: int
    #: The most components that it can have.
    n_lanes: int
    #: The stacked rows to start from, or None for a random start with `n_alive` components.
    rows: np.ndarray | None
    n_alive: int
    shares_noise: bool


def begun(cells: Cells, options: Options, outset: Outset) -> MissingFit:
    """Return a fit before its first sweep."""
    rng = np.random.default_rng(outset.seed)
    n_rows = sum(map(len, cells.used))
    n_lanes = outset.n_lanes
    posterior = Posterior(
        n_rows, len(cells.used), n_lanes, n_lanes, options.non_negative is True, Random(rng)
    )
    posterior.priors.shares_noise = outset.shares_noise
    posterior.holds[list(options.fixed_modes)] = CERTAIN
    fit = MissingFit(cells.used, posterior)
    fit.holds_levels = not outset.shares_noise
    fit.scout()
    fit.modes.sort(key=options.fixed_modes.__contains__)
    first = fit.spans[fit.modes[0]]

    means = posterior.means[:, :n_lanes]
    model = np.zeros((n_rows, 1)) if outset.rows is None else outset.rows
    units = np.ones(n_rows) if outset.shares_noise else _units(cells, model)
    values = moments(cells, np.zeros((n_rows, 1)), units)
    if outset.rows is None:  # The first component is the mean.
        model[:, 0] = units
        model[first] *= max(values.mean, 0.0) if posterior.non_negative else values.mean
    means[:, : model.shape[1]] = model
    variance = max(moments(cells, model, units).mean_square, ROUNDING_NOISE * values.mean_square, VANISHED)
    if outset.rows is None:
        _draw_components(means[:, : max(outset.n_alive, 1)], first, units, math.sqrt(variance), rng)
    else:
        posterior.lead = int(component_sizes(means, fit.spans).argmax())

    posterior.levels[:] = units**-2.0
    posterior.levels[first] /= START_NOISE * variance
    posterior.n_cells = values.counts[first].sum()
    for mode, span in enumerate(fit.spans):
        _assume(posterior, mode, np.arange(span.start, span.stop, dtype=np.uint32))
    if outset.rows is None:
        posterior.priors.centres[fit.modes[0], 1:] = 0.0
    return fit


def component_sizes(rows: np.ndarray, places: Sequence[slice]) -> np.ndarray:
    """Return each component's mean square, given the stacked rows and the place of each mode among them."""
    return np.prod([np.square(rows[place]).mean(axis=0) for place in places], axis=0)


def _draw_components(
    means: np.ndarray, first: slice, units: np.ndarray, size: float, rng: np.random.Generator
) -> None:
    """Fill all columns but the mean's with components of about this `size`, which the rows `first` carry.

    They are positive, so that they share in what is smooth in the data. The mean's grows by as much, since it may be 0.
    """
    means[:, 1:] = units[:, None] * np.abs(1 + rng.standard_normal(means[:, 1:].shape))
    means[first, 1:] = units[first, None] * size
    means[first, 0] += units[first] * size


def usable(cells: Cells, init: Sequence[np.ndarray], free_modes: list[int]) -> np.ndarray:
    """Return the stacked rows of a given start. One that explains nothing gets the size of the values."""
    parts = [factor[used] for factor, used in zip(init, cells.used, strict=True)]
    # With fixed modes no component can be found anew, so none may start dead.
    if len(free_modes) < len(parts):
        for mode in free_modes:
            parts[mode][:, ~parts[mode].any(axis=0)] = np.abs(parts[mode]).mean() or 1.0
    sums = squares(cells, np.concatenate(parts))
    if sums.residuals > sums.values / 2:
        size = np.prod([np.square(part).mean(axis=0) for part in parts], axis=0).sum()
        parts[free_modes[0]] *= math.sqrt(sums.values / sums.n_cells / max(size, VANISHED))
    return np.concatenate(parts)


def _units(cells: Cells, rows: np.ndarray) -> np.ndarray:
    """Return a unit for each row, such that their products are about as large as a model's residuals."""
    units = np.ones(len(rows))
    places = spans(cells.used)
    for mode in largest_first(cells.used)[::-1]:
        residuals = moments(cells, rows, units)
        own = residuals.squares[places[mode]]
        counts = residuals.counts[places[mode]]
        if own.any():
            typical = np.exp(np.log((own / counts)[own > 0]).mean())
            units[places[mode]] = np.sqrt((own + typical) / (counts + 1))
    return units


@entry
def _assume(posterior: Posterior, mode: int, rows: np.ndarray) -> None:
    posterior.assume(mode, rows)
