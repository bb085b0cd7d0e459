"""Huge values that may yet be corrected.

A model that has absorbed one has lost components and digits, which adding its negative cannot bring back. So while a
few cells dwarf all others, they are kept exactly, beside a second model of everything else. The model in use fits all
entries as ever, and after a correction it is rebuilt from those two.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.incremental.squared.model import GrowingModel, Outliers
from tensorly_stream.incremental.squared.update import Step, next_step
from tensorly_stream.models.algebra import squared_norm
from tensorly_stream.models.packing import N_LARGEST
from tensorly_stream.models.squared.loop import Tensor
from tensorly_stream.models.squared.sparse import SparseTensor

# An outlier is at least this many times any ordinary cell so far...
_GAP = 2.0
# ...and this share of the norm of all else: a smaller one could not cost more fitness than that.
_SHARE = 0.01
# A plain summary gives a smaller value than this a spare component, which its negative then cancels.
_ABSORBED_SHARE = 0.5

Cell = tuple[int, ...]


class _Amount(NamedTuple):
    """What was sent for a cell, and what forgetting has left of that."""

    sent: float
    value: float


def guarded(model: GrowingModel, tensor: Tensor, learn: Callable[[GrowingModel, Tensor], Step]) -> Step:
    """Return ``learn(model, tensor)``, with the outliers kept up to date and their corrections made good."""
    old = model.outliers
    forgetting = model.settings.forgetting
    peak = model.peak * (forgetting if tensor.squared_norm else 1.0)
    if old is None and (highest := max(tensor.peak(), peak)) <= _GAP * peak:
        return _with(learn(model, tensor), highest, None)

    indices, values = tensor.largest()
    clean = replace(model if old is None else old.clean, settings=model.settings.silenced())
    is_large = np.abs(values) > peak
    new = dict(zip(map(tuple, indices[is_large].tolist()), values[is_large].tolist(), strict=True))
    kept, is_corrected = _carried(old, forgetting, new)
    amounts = {cell: _Amount(value, value) for cell, value in new.items()} | kept
    past = squared_norm(clean.weights * forgetting, [factor.gram for factor in clean.factors])
    others = max(past, 0.0) + max(tensor.squared_norm - values[is_large] @ values[is_large], 0.0)
    held, peak = _outliers(amounts, peak, others, _least_share(model))
    if not held and not is_corrected:
        return _with(learn(model, tensor), peak, None)

    apart = [cell for cell in new if cell in held or cell in kept]
    ordinary = tensor.without(np.array(apart, np.int64)) if apart else tensor
    rest = learn(clean if old else clean.copy(), ordinary)
    rest = _plus(rest, {cell: amount for cell, amount in kept.items() if cell not in held})
    if not held:
        return _with(rest, peak, None)
    step = _plus(rest, held) if is_corrected else learn(model, tensor)
    sent, faded = np.transpose(list(held.values()))
    outliers = Outliers(np.array(list(held), np.int64), sent, faded, _with(rest, 0.0, None).model)
    return _with(Step(step.model, [*step.changes, *rest.changes]), peak, outliers)


def _carried(
    old: Outliers | None, forgetting: float, new: dict[Cell, float]
) -> tuple[dict[Cell, _Amount], bool]:
    """Return the old outliers once faded and with `new` added, and whether that corrects one of them."""
    amounts = {}
    is_corrected = False
    for index, sent, value in (
        zip(old.cells.tolist(), old.sent, old.values * forgetting, strict=True) if old else ()
    ):
        change = new.get(tuple(index), 0.0)
        amount = _Amount(sent + change, value + change)
        # A correction may name the value as it has faded, or as it was sent.
        if sent != value and abs(amount.value) <= ROUNDING * abs(value):
            amount = _Amount(0.0, 0.0)
        elif _GAP * abs(amount.sent) < abs(sent):
            amount = _Amount(amount.sent, min(amount.sent * (value / sent), amount.value, key=abs))
        is_corrected |= _GAP * abs(amount.value) < abs(value)
        amounts[tuple(index)] = amount
    return amounts, is_corrected


def _least_share(model: GrowingModel) -> float:
    settings = model.settings
    is_plain = (
        settings.summary_rank > settings.rank and settings.forgetting == 1 and not settings.non_negative
    )
    return _ABSORBED_SHARE if is_plain else _SHARE


def _outliers(
    amounts: dict[Cell, _Amount], peak: float, others: float, share: float
) -> tuple[dict[Cell, _Amount], float]:
    """Return the cells above the lowest gap in their magnitudes, and the largest magnitude of the others.

    `others` is the squared norm of all that is not in `amounts`.
    """
    size = {
        cell: max(abs(sent), abs(value))
        for cell, (sent, value) in sorted(amounts.items())
        if abs(value) > ROUNDING * abs(sent)
    }
    cells = sorted(size, key=size.__getitem__, reverse=True)
    sizes = np.array([*map(size.get, cells), 0.0])
    below = np.sqrt(others + np.cumsum(np.square(sizes[::-1]))[::-1][1:])
    is_gap = (sizes[:-1] > np.maximum(_GAP * np.maximum(sizes[1:], peak), share * below)) & (below > 0)
    # More than a tensor can name are a change of scale.
    count = int(np.flatnonzero(is_gap[: N_LARGEST - 1]).max(initial=-1)) + 1
    if len(cells) == 1 and not others:  # Nothing says yet what is ordinary.
        count = 1
    return {cell: amounts[cell] for cell in cells[:count]}, max(sizes[count], peak)


def _plus(step: Step, amounts: dict[Cell, _Amount]) -> Step:
    """Return the step to a further model, which also has these cells. `step` can still be taken."""
    values = np.array([amount.value for amount in amounts.values()])
    if not values.any():
        return step
    model = replace(step.model, factors=[change.applied_to_copy() for change in step.changes])
    tensor = SparseTensor(list(np.transpose(list(amounts))), values, model.shape)
    unfading = replace(model, settings=replace(model.settings, forgetting=1.0))
    following, changes = next_step(unfading, tensor, model.shape)
    # Later updates draw the random numbers that they would have drawn without this one.
    return Step(replace(following, settings=model.settings, n_updates=model.n_updates), changes)


def _with(step: Step, peak: float, outliers: Outliers | None) -> Step:
    if step.model.peak == peak and step.model.outliers is outliers:
        return step
    return Step(replace(step.model, peak=float(peak), outliers=outliers), step.changes)
