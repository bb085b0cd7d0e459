"""What a fit of either model is, and the one loop that sweeps it until it has settled."""

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np
from tqdm import trange

from tensorly_stream.models.cells import Cells

#: The gain is taken over this many sweeps, since momentum makes that of a single one pass through zero.
SETTLING = 3


class Sweeper(Protocol):
    """A model, with the rows that it has found so far for the slices that hold a cell."""

    #: By default, the fit ends when a sweep gains less than this in log-likelihood per observation.
    usual_tol: float
    n_sweeps: int

    def sweep(self, cells: Cells) -> float:
        """Solve for all rows once. Return a loss per observation, or NaN if it is too early to stop."""

    def rows(self) -> np.ndarray:
        """Return the stacked rows, without padding and not normalised."""

    def unseen_rows(self) -> np.ndarray:
        """Return for each mode the row of a slice without cells."""

    def error(self, cells: Cells, shape: tuple[int, ...], is_exact: bool) -> float:
        """Return the relative error. Unless it `is_exact`, it may be of the rows and cells of the last sweep."""


def converge(
    fit: Sweeper,
    cells: Cells,
    n_iter_max: int,
    tol: float,
    verbose: bool = False,
    is_stopped: Callable[[bool], bool] | None = None,
    settling: int = SETTLING,
) -> None:
    """Sweep until the loss changes by less than `tol` a sweep, over `settling` sweeps.

    `is_stopped` is asked after each, and told whether that is the last in any case.
    """
    losses = deque([math.nan], settling + 1)
    for number in trange(n_iter_max, unit="sweep") if verbose else range(n_iter_max):
        losses.append(fit.sweep(cells))
        has_settled = not math.isnan(sum(losses)) and max(losses) - min(losses) < settling * tol
        is_last = has_settled or number == n_iter_max - 1
        if (is_stopped is not None and is_stopped(is_last)) or is_last:
            break
