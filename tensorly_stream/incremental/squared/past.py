"""ALS that fits a CP model, the *past*, or the sum of that and a tensor.

With the past ``[[w; B_1, ..., B_N]]``, the equations of `models.squared.loop` gain a term::

    A_n @ H = MTTKRP of the tensor + B_n @ S      S = diag(w) @ (the element-wise product of B_m.T @ A_m over m != n)

The code calls ``B_m.T @ A_m`` a cross and ``S`` the share. Both have a row for each component of the past, and a column
for each of the model. A row that no entry touches solves to its old value times ``S @ inverse(H)``, its mode's *mix*.
So only some rows are *held* one by one, and of the *rest* the Gram matrix is enough.
"""

import math
import threading
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorly_stream._core.limits import MAX_MODES
from tensorly_stream._numerics.systems import row_solver
from tensorly_stream.incremental.rows import zero_rows
from tensorly_stream.incremental.squared import equations
from tensorly_stream.models.algebra import inner, multiply
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.loop import ALS, Tensor
from tensorly_stream.models.squared.solves import solve, solve_mix

# Multiply-adds of one product with the rows held, up to which whole sweeps run in a kernel.
_MOST_IN_KERNEL = 200_000
_NO_TENSOR = np.zeros((0, 0)), np.ones(MAX_MODES, np.int64), 0
_NO_REST = np.zeros((0, 0))


class Past(NamedTuple):
    """A CP model whose rows are padded."""

    weights: np.ndarray
    #: For each mode, the old values of the rows held.
    rows: list[np.ndarray]
    #: For each mode, the Gram matrix of all other rows, or None if there are none.
    rest: list[np.ndarray | None]


class _KernelArguments(NamedTuple):
    """Those of `equations.sweep` that never change."""

    #: See `DenseTensor.as_fibres`.
    tensor: tuple[np.ndarray, np.ndarray, int]
    weights: np.ndarray
    past_rows: tuple[np.ndarray, ...]
    rests: tuple[np.ndarray, ...]
    #: For the system, its inverse, the share and the target.
    room: tuple[np.ndarray, ...]


def _finite(explained: float) -> float:
    if not math.isfinite(explained):
        refuse_overflow()
    return explained


def zero_factors(past: Past) -> list[np.ndarray]:
    """Return room for the factors of a model that is to `start_at_past`."""
    return [zero_rows(*rows.shape) for rows in past.rows]


def refuse_overflow(*_: Any) -> NoReturn:
    """Refuse an update whose arithmetic has overflowed."""
    raise ValueError(
        "The values of X and those before them differ by too many orders of magnitude to compute with. Look for a "
        "placeholder such as 1e99, and drop or correct it."
    )


class PastALS(ALS):
    """`factors` are the rows held.

    Attributes
    ----------
    grams : ndarray of shape (order, width, width)
        Of the whole factors.
    crosses, mixes : ndarray of shape (order, the past's width, width)
    share : ndarray of shape (the past's width, width)
        That of the mode which is being solved for, or was last.
    ridge : float
        Each component pays this times its squared norm.
    """

    grams: Any

    def __init__(
        self,
        tensor: Tensor | None,
        factors: list[np.ndarray],
        rank: int,
        non_negative: bool | Collection[int],
        past: Past,
        l2_reg: float = 0.0,
    ) -> None:
        super().__init__(tensor, factors, rank, non_negative, l2_reg=l2_reg)
        width = factors[0].shape[1]
        self.past = past
        self.ridge = 0.0
        self.grams = np.zeros((len(factors), width, width))
        self.crosses = np.zeros((len(factors), len(past.weights), width))
        self.mixes = np.zeros(self.crosses.shape)
        self.share = np.zeros((len(past.weights), width))
        self._system = np.zeros((width, width))
        self._held_cross = self.share
        self._in_kernel = self._kernel_arguments()

    def start_at_past(self, grams: np.ndarray, scaled: int) -> None:
        """Make the factors those of the past, which has these Gram matrices. Mode `scaled` takes its weights."""
        weights = self.past.weights
        for factor, rows in zip(self.factors, self.past.rows, strict=True):
            factor[:] = rows
        self.factors[scaled] *= weights
        equations.copy_past(self.grams, self.crosses, self.mixes, grams, weights, scaled)

    def measure(self, modes: Iterable[int]) -> None:
        """Bring `grams` and `crosses` up to date for factors or mixes that were set or changed."""
        for mode in modes:
            if (known := self._in_kernel) is None:
                self._measure(mode)
            else:
                rows = known.past_rows[mode], known.rests[mode], self.factors[mode]
                equations.measure(mode, *rows, self.grams, self.crosses, self.mixes)

    def sweep(self, modes: Sequence[int]) -> float:
        if self._in_kernel is None:
            return super().sweep(modes)
        products = self.grams, self.crosses, self.mixes
        n_done, explained = equations.sweep(
            np.array(modes),
            *self._in_kernel,
            tuple(self.factors),
            products,
            row_solver(len(self._system), threading.get_ident()),
            self._penalties(),
        )
        return _finite(explained) if n_done == len(modes) else super().sweep(modes[n_done:])

    def solve(self, mode: int) -> None:
        if not equations.pose(
            self._system, self.share, self.past.weights, self.grams, self.crosses, mode, self._penalties()
        ):
            refuse_overflow()
        self._solve(mode, self._system)

    def explained(self, solved: int) -> float:
        explained = equations.explained_of_past(self.past.weights, self.grams, self.crosses)
        if self.tensor is not None:
            explained += 2 * float(self._held_overlap(solved) - np.vdot(self.share, self._held_cross))
        return _finite(explained)

    def _penalties(self) -> tuple[int, float, float]:
        return self.rank, self.l2_reg, self.ridge

    def _kernel_arguments(self) -> _KernelArguments | None:
        """Return None unless sweeps can run in a kernel: small ones, without bounds, over a dense tensor or none."""
        tensor = self.tensor
        width = len(self._system)
        if self.non_negative_modes or len(self._scratch) * self.share.size > _MOST_IN_KERNEL:
            return None
        fibres = tensor.as_fibres(width) if isinstance(tensor, DenseTensor) else None
        if fibres is None and tensor is not None:
            return None
        rests = tuple([_NO_REST if rest is None else rest for rest in self.past.rest])
        room = self._system, np.empty((width, width)), self.share, self._scratch
        return _KernelArguments(fibres or _NO_TENSOR, self.past.weights, tuple(self.past.rows), rests, room)

    def _solve(self, mode: int, gram: np.ndarray) -> None:
        self._solve_rows(mode, self._target(mode), gram)
        self._measure(mode)

    def _target(self, mode: int) -> np.ndarray:
        rows = self.past.rows[mode]
        target = multiply(rows, self.share, self._scratch[: len(rows)])
        self._add_mttkrp(target, mode)
        return target

    def _solve_rows(self, mode: int, target: np.ndarray, gram: np.ndarray) -> None:
        """Solve for the rows held and for the mix."""
        if len(target):
            solve(self.factors[mode], target, gram, mode in self.non_negative_modes, self.descent)
        self._solve_rest(mode, gram)

    def _solve_rest(self, mode: int, gram: np.ndarray) -> None:
        if (rest := self.past.rest[mode]) is not None:
            solve_mix(self.mixes[mode], rest, self.share, gram, mode in self.non_negative_modes)

    def _measure(self, mode: int) -> None:
        rows = self.factors[mode]
        self._add_rest(mode, inner(rows, rows, self.rank), inner(self.past.rows[mode], rows))

    def _add_rest(self, mode: int, gram: np.ndarray, cross: np.ndarray) -> None:
        """Set a mode's `grams` and `crosses`, given those of the rows held."""
        self._held_cross = cross
        if (rest := self.past.rest[mode]) is not None:
            mix = self.mixes[mode]
            rest_cross = rest.dot(mix)
            cross = cross + rest_cross
            gram = gram + mix.T.dot(rest_cross)
        self.grams[mode] = gram
        self.crosses[mode] = cross
