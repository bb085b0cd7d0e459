"""Fits the Poisson model or that of missing cells to fixed cells: a start, sweeps, and whole factors."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._core.kinds import MISSING
from tensorly_stream.models.cells import Cells, spans
from tensorly_stream.models.missing import start as missing
from tensorly_stream.models.options import Init, Options
from tensorly_stream.models.poisson import fit as poisson
from tensorly_stream.models.poisson.deviance import Deviance, sum_log_rates
from tensorly_stream.models.progress import SETTLING, Sweeper, converge
from tensorly_stream.models.residuals import relative_norm


def decompose(
    cells: Cells,
    shape: tuple[int, ...],
    rank: int,
    init: Init,
    options: Options,
    rng: np.random.Generator,
    return_errors: bool = False,
) -> tuple[list[np.ndarray], list[float]]:
    """Return whole factors, not normalised, and if asked for the relative error after each sweep."""
    is_empty = not len(cells.used[0])
    if not isinstance(init, str):
        is_idle = options.n_iter_max == 0 or not options.free_modes(len(shape))
        if is_idle or (is_empty and options.kind == MISSING):
            return list(init), []
    fixed = options.fixed_factors(init)
    if is_empty:
        return [fixed.get(mode, np.zeros((size, rank))) for mode, size in enumerate(shape)], []
    fit = start(cells, rank, init, options, rng, return_errors)
    errors = improve(fit, cells, shape, options, fixed, return_errors)
    return whole_factors(fit, cells, shape, fixed), errors


def start(
    cells: Cells,
    rank: int,
    init: Init,
    options: Options,
    rng: np.random.Generator,
    return_errors: bool,
) -> Sweeper:
    """Return a fit that is ready for `improve`. Either word for `init` gives the model's own random start."""
    factors = None if isinstance(init, str) else init
    if options.kind == MISSING:
        is_watched = return_errors or options.callback is not None
        return missing.start(cells, rank, factors, options, rng, is_watched)
    return poisson.start(cells, rank, factors, options, rng)


def improve(
    fit: Sweeper,
    cells: Cells,
    shape: tuple[int, ...],
    options: Options,
    fixed: dict[int, np.ndarray],
    return_errors: bool,
    settling: int = SETTLING,
) -> list[float]:
    """Sweep as the options say. If asked for, return the relative error after each sweep."""
    errors: list[float] = []
    is_watched = options.callback is not None

    def is_stopped(is_last: bool) -> bool:
        if return_errors or is_watched:
            errors.append(fit.error(cells, shape, is_exact=is_watched or is_last))
        return is_watched and options.is_stopped(whole_factors(fit, cells, shape, fixed), errors[-1])

    if is_watched:  # As in TensorLy, the callback sees the start too.
        options.is_stopped(whole_factors(fit, cells, shape, fixed), fit.error(cells, shape, is_exact=True))
    tol = fit.usual_tol if options.tol is None else options.tol
    converge(fit, cells, options.n_iter_max - fit.n_sweeps, tol, options.verbose, is_stopped, settling)
    return errors


def whole_factors(
    fit: Sweeper, cells: Cells, shape: Sequence[int], fixed: dict[int, np.ndarray]
) -> list[np.ndarray]:
    """Return a fit's factors with a row for every slice."""
    factors = [np.tile(row, (size, 1)) for row, size in zip(fit.unseen_rows(), shape, strict=True)]
    rows = fit.rows()
    for factor, used, span in zip(factors, cells.used, spans(cells.used), strict=True):
        factor[used] = rows[span]
    return [fixed.get(mode, factor) for mode, factor in enumerate(factors)]


def relative_error(kind: str, cells: Cells, rows: np.ndarray, shape: Sequence[int], expected: float) -> float:
    """Return the residual's norm over the data's. For counts, it is the root of the deviance over a constant tensor's.

    `rows` are those of `cells.used`, stacked, and `expected` is the total of the whole model.
    """
    if kind == MISSING:
        return relative_norm(cells, rows)
    return Deviance.of(cells, shape).relative(sum_log_rates(cells, rows), expected)
