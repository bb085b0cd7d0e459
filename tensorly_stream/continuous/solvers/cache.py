"""A solver's working state, on its way to or from a file."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream.continuous.window.window import Window

#: Bounds ``(low, high)`` of a number, with ``low <= number < high``.
ANY = (None, None)
NATURAL = (0, math.inf)
FLAG = (0, 2)


class Cache:
    """Collects what a solver names in `arrays` or, given `saved` ones, checks those and writes them into it.

    Kernels check no bounds, so give bounds for whatever serves as an index.
    """

    def __init__(self, window: Window, saved: Mapping[str, np.ndarray] | None = None) -> None:
        self.window = window
        self.saved = saved
        self.arrays: dict[str, np.ndarray] = {}

    @property
    def is_reading(self) -> bool:
        return self.saved is not None

    def array(self, name: str, array: np.ndarray, bounds: tuple[Any, Any] = ANY) -> np.ndarray:
        """Keep an array whose shape is known, in place. Returns it."""
        if self.saved is None:
            self.arrays[f"cache.{name}"] = array
        else:
            array[...] = take_array(self.saved, f"cache.{name}", array.dtype, array.shape, *bounds)
        return array

    def numbers(self, name: str, owner: Any, **bounds: tuple[Any, Any]) -> None:
        """Keep numeric fields."""
        for field, own in bounds.items():
            setattr(
                owner, field, self.array(f"{name}.{field}", np.array([getattr(owner, field)]), own).item()
            )

    def by_id(self, name: str, array: np.ndarray) -> None:
        """Keep an array with an item for each id. Only those of live ids may matter."""
        modes = self.window.modes
        live = np.concatenate([*map(modes.live_of, range(len(modes.sizes)))])
        items = self.array(name, array[live])
        if self.is_reading:
            array[live] = items

    def ids(self, name: str, ids: np.ndarray, is_used: np.ndarray) -> None:
        """Keep the rows in use of a matrix of ids, with a column for each of the first modes."""
        modes = self.window.modes
        indices = self.array(name, modes.to_indices(ids[is_used]), (0, modes.sizes[: ids.shape[1]]))
        if self.is_reading:
            ids[is_used] = modes.to_ids(indices)
