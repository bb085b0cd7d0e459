"""Where a new tensor goes, relative to the block seen so far."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tensorly_stream._core.checks import is_number, show
from tensorly_stream._core.limits import MAX_MODES

_REMEDIES = (
    "Pass a tensor of the grown shape that holds only entries outside the block seen so far; or append=mode "
    "to stack X after the slices of that mode; or accumulate=True to add X onto cells already seen; or call "
    "fit to start again."
)


def check_mode(mode: Any, name: str, order: int, columns: Sequence[Hashable] = ()) -> int:
    """Return the number of a mode, given by its number or by its column."""
    if is_number(mode) and isinstance(mode, Integral):
        if -order <= int(mode) < order:
            return int(mode) % order
    elif isinstance(mode, Hashable) and not isinstance(mode, bool) and mode in columns:
        return columns.index(mode)
    named = f", or one of {list(columns)}" if columns else ""
    raise ValueError(f"{name} must be the number of a mode, from 0 to {order - 1}{named}, not {show(mode)}.")


def first_slice(append: Any) -> tuple[int, int] | None:
    """Return the order and mode of a lone slice in a model's first call: `append` is then one past its modes."""
    if is_number(append) and isinstance(append, Integral) and 0 < int(append) < MAX_MODES:
        return int(append) + 1, int(append)
    return None


def check_first_append(append: Any, shape: tuple[int, ...]) -> int:
    """Return the number of the mode `append`, and refuse to guess how many modes a new model has."""
    mode = check_mode(append, "append", len(shape))
    if mode != append and len(shape) == 2:
        raise ValueError(
            f"The model is new, so with append={append}, X of shape {shape} could be one slice of a tensor or "
            "part of a matrix. For a slice, pass append=2 or give X its third mode, as in X[:, :, None]; for a "
            f"matrix, pass append={append + 2}."
        )
    return mode


def check_first_samples(append: Any, sample_mode: Any, X: Any) -> None:
    """Refuse to guess whether a new model's first matrix is one sample or has a sample in each row or column."""
    if is_number(append) and append in (0, 1) and append == sample_mode and len(np.shape(X)) == 2:
        raise ValueError(
            f"The model is new, so X of shape {np.shape(X)} could be one sample, or a matrix of several. Give one "
            f"sample its own mode, as in X[{':, ' * append}None]; later ones may leave it out. For a matrix, "
            "begin with fit(X)."
        )


def grown_shape(old: tuple[int, ...], given: tuple[int, ...], append: int | None) -> tuple[int, ...]:
    """Return the shape after a tensor of shape `given` has been added."""
    if len(given) != len(old):
        raise ValueError(
            f"X has shape {given}, but the model has {len(old)} modes, of shape {old}. {_REMEDIES}"
        )
    shape = tuple(size + old[mode] * (mode == append) for mode, size in enumerate(given))
    for mode, size in enumerate(shape):
        if size < old[mode]:
            raise ValueError(
                f"X has shape {given}, which is smaller in mode {mode} than the {old} seen so far. {_REMEDIES}"
            )
    return shape


def overlap_error(old: tuple[int, ...]) -> ValueError:
    """Return the refusal of entries that could be old ones sent again, additions, or new slices."""
    return ValueError(f"X has entries inside the block of shape {old} seen so far. {_REMEDIES}")
