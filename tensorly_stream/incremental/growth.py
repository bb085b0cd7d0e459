"""Where a new tensor goes, relative to the block seen so far."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

from tensorly_stream._core.checks import is_number, show

_OPTIONS = (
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


def grown_shape(old: tuple[int, ...], given: tuple[int, ...], append: int | None) -> tuple[int, ...]:
    """Return the shape after a tensor of shape `given` has been added."""
    if len(given) != len(old):
        raise ValueError(
            f"X has shape {given}, but the model has {len(old)} modes, of shape {old}. {_OPTIONS}"
        )
    shape = tuple(size + old[mode] * (mode == append) for mode, size in enumerate(given))
    for mode, size in enumerate(shape):
        if size < old[mode]:
            raise ValueError(
                f"X has shape {given}, which is smaller in mode {mode} than the {old} seen so far. {_OPTIONS}"
            )
    return shape


def overlap_error(old: tuple[int, ...]) -> ValueError:
    """Return the refusal of entries that could be old ones sent again, additions, or new slices."""
    return ValueError(f"X has entries inside the block of shape {old} seen so far. {_OPTIONS}")
