"""Fits of one tensor at any rank: to all of it, and to all but a held-out part."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from tensorly_stream._core.backend import from_cp
from tensorly_stream._core.kinds import MISSING, POISSON, check_has_values, check_kind
from tensorly_stream._inputs.gaps import marks_gaps, read_observed, refuse_mask
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import (
    Entries,
    is_spark,
    new_schema,
    read_table,
    read_tensor,
    refuse_tensor,
)
from tensorly_stream.models.algebra import cell_values, hadamard
from tensorly_stream.models.options import check_options
from tensorly_stream.models.packing import averaged_cells, sorted_cells
from tensorly_stream.parafac import sparse_parafac

#: The share of the entries, or of the counts, that is held out.
HELD_OUT = 0.2
# Under the default model, held-out entries are filled in from the fit after this many sweeps, until they move by
# less than this share of their error.
_SWEEPS_PER_FILLING = 4
_FILLED = 0.02
_MOST_FILLINGS = 30
# A held-out count is never expected less than this share of the mean count, or one would outweigh all others.
_LEAST_HELD_OUT_RATE = 1e-3

#: A matrix for each mode, with the weights in the last.
WholeFactors = list[np.ndarray]


class Trial(NamedTuple):
    """A decomposition, and its relative error."""

    factors: WholeFactors
    error: float


class HeldOut(NamedTuple):
    """How well a fit predicts what it has not seen."""

    #: The relative error, on the scale of `Trial.error`.
    error: float
    #: Each held-out entry's part in the square of that.
    losses: np.ndarray


class Trials:
    """A checked input, with the options of `sparse_parafac` and one split that serves every rank."""

    def __init__(self, X: Any, options: dict[str, Any], rng: np.random.Generator) -> None:
        self._options = dict(options)
        mask = self._options.pop("mask", None)
        has_gaps = mask is not None or marks_gaps(X)
        self.kind = check_kind(options.get("loss", "squared"), options.get("absent", "zero"), has_gaps)
        if self.kind == MISSING:
            self._options["absent"] = "missing"
        self.tensor = self._read(X, mask)
        self._rng = rng
        self._entries = _distinct(Entries.of(self.tensor), is_averaged=self.kind == MISSING)
        values = self._entries.values
        if len(values) * HELD_OUT < 1:
            raise ValueError(f"X has only {len(values)} entries, too few to hold some out and choose a rank.")
        if self.kind == POISSON:
            whole = np.minimum(values, 2.0**62).astype(np.int64)
            counts = rng.binomial(whole, HELD_OUT) + (values - whole) * (rng.random(len(values)) < HELD_OUT)
            self._is_held = counts > 0
            self._held = self._entries._replace(values=counts).take(self._is_held)
        else:
            self._is_held = rng.permutation(len(values)) < HELD_OUT * len(values)
            self._held = self._entries.take(self._is_held)
        self._filling = np.zeros(len(self._held.values))

    def fit(self, rank: int) -> Trial:
        """Decompose the whole tensor from a new start."""
        return self._fit(self.tensor, rank)

    def held_out(self, whole: WholeFactors) -> HeldOut:
        """Decompose the rest at the rank of `whole`, a fit of all entries. Ranks must come in rising order."""
        rank = whole[0].shape[1]
        held = self._held
        if self.kind == POISSON:
            return self._thinned(rank)
        if self.kind == MISSING:
            factors = self._fit(self._entries.take(~self._is_held), rank).factors
        else:
            factors = self._filled_in(whole)
        losses = np.square(held.values - _values(factors, held))
        total = losses.sum()
        if self.kind != MISSING and len(self._entries.values) < math.prod(held.shape):
            model = hadamard([factor.T @ factor for factor in factors]).sum()
            at_zeros = max(model - np.square(_values(factors, self._entries)).sum(), 0.0)
            total += at_zeros * self._is_held.mean()
        return _relative(total, losses, np.square(held.values).sum())

    def _filled_in(self, factors: WholeFactors) -> WholeFactors:
        """Fit the default model with held-out entries that follow the fit, so that they play no part in it.

        They begin as the last rank predicted them, since `factors` have seen them.
        """
        for _ in range(_MOST_FILLINGS):
            if isinstance(self.tensor, np.ndarray):
                filled: Any = self.tensor.copy()
                filled[tuple(self._held.indices)] = self._filling
            else:
                filled = self._entries._replace(values=self._entries.values.copy())
                filled.values[self._is_held] = self._filling
            start = {"init": (None, factors), "n_iter_max": _SWEEPS_PER_FILLING}
            factors = self._fit(filled, factors[0].shape[1], **start).factors
            before = self._filling
            self._filling = _values(factors, self._held)
            error = np.linalg.norm(self._filling - self._held.values)
            if np.linalg.norm(self._filling - before) <= _FILLED * error:
                break
        return factors

    def _thinned(self, rank: int) -> HeldOut:
        """Each event is held out or not on its own, which splits Poisson counts into two independent sets."""
        held = self._held
        rest = self._entries.values.copy()
        rest[self._is_held] -= held.values
        factors = self._fit(self._entries._replace(values=rest), rank).factors
        counts = held.values
        n_cells = math.prod(held.shape)
        mean = counts.sum() / n_cells
        scale = counts.sum() / np.prod([factor.sum(axis=0) for factor in factors], axis=0).sum()
        losses = xlogy(
            counts, counts / np.maximum(scale * _values(factors, held), _LEAST_HELD_OUT_RATE * mean)
        )
        return _relative(losses.sum(), losses, xlogy(counts, counts / mean).sum())

    def _fit(self, tensor: Any, rank: int, **overrides: Any) -> Trial:
        options: dict[str, Any] = (
            self._options | overrides | {"random_state": self._rng, "return_errors": True}
        )
        cp, errors = sparse_parafac(tensor, rank, **options)
        weights, factors = from_cp(cp)
        factors[-1] *= weights
        return Trial(factors, errors[-1] if errors else math.nan)

    def _read(self, X: Any, mask: Any) -> Entries | np.ndarray:
        schema = new_schema(self._options.pop("modes", None), self._options.pop("value", None))
        self._number_the_modes(getattr(X, "dims", ()) if schema is None else schema.names)
        if schema is None:
            return read_observed(X, None, mask) if self.kind == MISSING else read_tensor(X, None, self.kind)
        refuse_mask(mask)
        check_has_values(self.kind, schema.value is not None)
        refuse_tensor(X, schema)
        if is_spark(X):
            wanted = (*schema.names, schema.value)
            X = X.drop(*(name for name in X.columns if name not in wanted)).toArrow()
        return read_table(Table(X), schema, self.kind)[0]

    def _number_the_modes(self, names: Sequence[Hashable]) -> None:
        """The fits get a tensor, whose modes have no names."""
        given = self._options.get("non_negative", False)
        self._options["non_negative"] = check_options(self.kind, names, non_negative=given).non_negative


def _distinct(entries: Entries, is_averaged: bool) -> Entries:
    """Return one entry for each cell, so that no cell is on both sides of the split."""
    columns = [index.astype(np.uint64) for index in entries.indices]
    indices, values = (averaged_cells if is_averaged else sorted_cells)(
        columns, entries.values, entries.shape
    )
    return Entries([index.astype(np.intp) for index in indices], values, entries.shape)


def _values(factors: WholeFactors, cells: Entries) -> np.ndarray:
    return cell_values(np.ones(factors[0].shape[1]), factors, cells.indices)


def _relative(total: float, losses: np.ndarray, unit: float) -> HeldOut:
    unit = unit if unit > 0 else math.inf
    return HeldOut(math.sqrt(max(total, 0.0) / unit), losses / unit)
