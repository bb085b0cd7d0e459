"""The one ALS loop.

The model is ``[[A_1, ..., A_N]]``, the sum of `rank` outer products of the factors' columns; ``A_n`` has a row for each
slice of mode n. With the other factors held, the best ``A_n`` solves::

    A_n @ (H + l2_reg * I) = M      H = the element-wise product of A_m.T @ A_m over m != n     (rank x rank)
                                    M = unfold(X, n) @ khatri_rao(A_m for m != n), the MTTKRP   (like A_n)

The code calls ``H`` the gram and ``M`` the target. The model then explains ``2 * <M, A_n> - ‖model‖²`` of ``‖X‖²``.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np

from tensorly_stream._compiled.lanes import aligned_empty, aligned_zeros
from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.models.algebra import dot, hadamard, inner, leanings, pseudo_inverse
from tensorly_stream.models.squared.solves import QUICK, solve, transform

# Sweeps end at this share of the squared norm, well inside what counts as an exact fit afterwards.
_EXACT_FIT = ROUNDING / 100
# Sweeps that each remove this share of the squared error are heading for an exact fit.
_BRISK = 0.05


class Tensor(Protocol):
    """What ALS needs of data, wherever that is."""

    #: For each mode, the sorted indices of the slices that hold anything.
    used: list[np.ndarray]
    squared_norm: float

    def add_mttkrp(self, out: np.ndarray, factors: Sequence[np.ndarray], mode: int) -> None:
        """Add to `out` the unfolding along `mode` times the Khatri-Rao product of the other factors.

        The first rows of `out` and of each factor are those of `used`. Any further ones are left alone.
        """

    def reaches_into(self, block: Sequence[int]) -> bool:
        """Tell whether some non-zero entry has all its indices below those of `block`."""

    def peak(self) -> float:
        """Return the largest magnitude of a cell."""

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices, a row each, and values of the `packing.N_LARGEST` cells of largest magnitude."""

    def without(self, cells: np.ndarray) -> "Tensor":
        """Return a tensor with the same `used` in which some of the `largest` cells are zero."""


class ALS:
    """Factors, padded and not normalised, with all that is needed to solve for one of them.

    Attributes
    ----------
    factors : list of ndarray
        They are changed in place.
    grams : list of ndarray
        Each factor's inner products with itself.
    non_negative_modes : collection of int
        The modes whose factors have no negative entry. The constructor also takes a flag for all or none.
    l2_reg : float
        Each factor that is solved for pays this times its squared norm.
    overshoot : float
        Each factor moves past its solution by this share of its step. Below 1, the error still falls.
    residuals : list of float
        The squared residual after each sweep of `converge`.
    """

    def __init__(
        self,
        tensor: Tensor | None,
        factors: list[np.ndarray],
        rank: int,
        non_negative: bool | Collection[int],
        l2_reg: float = 0.0,
    ) -> None:
        self.tensor = tensor
        self.rank = rank
        if isinstance(non_negative, bool):
            non_negative = range(len(factors)) if non_negative else ()
        self.non_negative_modes = non_negative
        #: Whether all modes are.
        self.non_negative = len(non_negative) == len(factors)
        self.l2_reg = l2_reg
        self.overshoot = 0.0
        self.descent = QUICK
        self.factors = factors
        self.grams = [np.empty(0)] * len(factors)
        self.residuals: list[float] = []
        self._scratch = aligned_empty((max(map(len, factors)), factors[0].shape[1]), factors[0].dtype)

    def is_non_negative(self, mode: int) -> bool:
        """Tell whether a mode's factor may have no negative entry."""
        return mode in self.non_negative_modes

    def measure(self, modes: Iterable[int]) -> None:
        """Bring `grams` up to date for factors that were set or changed."""
        for mode in modes:
            rows = self.factors[mode]
            self.grams[mode] = inner(rows, rows, self.rank)

    def sweeping(self) -> AbstractContextManager["ALS"]:
        """Return the context of a series of sweeps. Until it ends, a cluster may hold newer `factors`."""
        return getattr(self.tensor, "sweeping", nullcontext)(self)

    def fetch(self) -> None:
        """Bring `factors` up to date within `sweeping`."""

    def sweep(self, modes: Sequence[int]) -> float:
        """Solve for each of `modes` in turn. Return how much of the squared norm the model explains."""
        self.solve_each(modes)
        return self.explained(modes[-1])

    def solve_each(self, modes: Sequence[int]) -> None:
        """Make a sweep whose result is not measured."""
        for mode in modes:
            self.solve(mode)

    def converge(
        self,
        modes: Sequence[int],
        squared_norm: float,
        n_iter_max: int,
        tol: float,
        least: float = 0.0,
        residual: float = np.inf,
    ) -> float:
        """Sweep until the squared residual falls by less than `tol` times itself, and return it.

        Sweeps also end once the relative error changes by less than `least`, unless it is well on its way to 0.
        With the `residual` before them, the first can be the last.
        """
        with self.sweeping() as als:
            for _ in range(n_iter_max):
                previous = residual
                residual = squared_norm - als.sweep(modes)
                self.residuals.append(residual)
                slight = 2 * least * abs(residual) ** 0.5 * abs(squared_norm) ** 0.5
                enough = max(tol * residual, min(slight, _BRISK * residual))
                if residual <= _EXACT_FIT * squared_norm or abs(previous - residual) < enough:
                    break
        return residual

    def solve(self, mode: int) -> None:
        """Replace one factor by the best one, given the others."""
        gram = hadamard(self.grams, mode)
        if self.l2_reg:
            gram = gram + np.diag(self.l2_reg * (np.arange(len(gram)) < self.rank))
        self._solve(mode, gram)

    def explained(self, solved: int) -> float:
        """Return the data's squared norm less the residual's, just after mode `solved` was solved for."""
        return float(2 * self._held_overlap(solved) - hadamard(self.grams).sum())

    def l2_penalty(self, modes: Sequence[int]) -> float:
        """Return what `l2_reg` charges for these modes."""
        return self.l2_reg and self.l2_reg * sum(self.grams[mode].trace() for mode in modes)

    def orient(self, components: slice | np.ndarray, free: int) -> None:
        """Flip signs in pairs so that the large loadings are positive in all modes but `free`."""
        for mode, signs in enumerate(orienting_signs(self.factors, components, free)):
            if signs.min() < 0:
                self.factors[mode] *= signs
                self.grams[mode] = self.grams[mode] * signs * signs[:, None]

    def _solve(self, mode: int, gram: np.ndarray) -> None:
        target = self._target(mode)
        if not self.is_non_negative(mode):
            inverse = pseudo_inverse(gram)
            self.grams[mode] = transform(self.factors[mode], target, inverse, self.rank, self.overshoot)
        else:
            solve(self.factors[mode], target, gram, True, self.descent, self.overshoot)
            self.measure([mode])
            if self.overshoot:
                self._drop_noise(mode, gram)

    def _drop_noise(self, mode: int, gram: np.ndarray) -> None:
        """Zero the components that have shrunk to rounding error: the next mode would make up for it, without end."""
        assert self.tensor is not None
        sizes = self.grams[mode].diagonal() * gram.diagonal()
        is_noise = (sizes > 0) & (sizes < ROUNDING**2 * self.tensor.squared_norm)
        if is_noise.any():
            self.factors[mode][:, is_noise] = 0.0
            self.measure([mode])

    def _held_overlap(self, solved: int) -> float:
        """Return the inner product of the rows just solved for with their target."""
        rows = self.factors[solved]
        return dot(self._scratch[: len(rows)], rows)

    def _target(self, mode: int) -> np.ndarray:
        """Return a mode's MTTKRP."""
        target = self._scratch[: len(self.factors[mode])]
        target.fill(0.0)
        self._add_mttkrp(target, mode)
        return target

    def _add_mttkrp(self, target: np.ndarray, mode: int) -> None:
        if self.tensor is not None:
            self.tensor.add_mttkrp(target, self.factors, mode)


def orienting_signs(factors: Sequence[np.ndarray], components: slice | np.ndarray, free: int) -> np.ndarray:
    """Return the flips of `ALS.orient`: a sign for each mode and column."""
    signs = np.ones((len(factors), factors[0].shape[1]))
    for mode, rows in enumerate(factors):
        if mode != free:
            signs[mode, components] = np.copysign(1.0, leanings(rows[:, components]))
    signs[free] = signs.prod(axis=0)
    return signs


def overlap(tensor: Tensor, factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the inner product of `tensor` with each component, padding included."""
    mode = int(np.argmin([len(factor) for factor in factors]))
    product = aligned_zeros(factors[mode].shape, factors[mode].dtype)
    tensor.add_mttkrp(product, factors, mode)
    return np.einsum("ir,ir->r", product, factors[mode], dtype=np.float64)
