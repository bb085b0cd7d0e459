"""Arrays that have a row for each slice of a mode."""

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._compiled.state import resized

# Up to this many rows, aligning them takes longer than it saves.
_FEW_TO_ALIGN = 64


def zero_rows(n_rows: int, width: int) -> np.ndarray:
    """Return padded rows of zeros."""
    return np.zeros((n_rows, width)) if n_rows <= _FEW_TO_ALIGN else aligned_zeros((n_rows, width))


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a copy of some rows. Those that are negative or past the end are zero."""
    if not len(array):
        return np.zeros((len(rows), *array.shape[1:]))
    if not array.flags.c_contiguous:  # `take` would copy all of it first.
        taken = array[np.clip(rows, 0, len(array) - 1)]
    else:
        taken = array.take(rows, axis=0, mode="clip")
    taken[rows.astype(np.uint64) >= len(array)] = 0.0
    return taken


def with_room(array: np.ndarray, size: int) -> np.ndarray:
    """Return `array`, or if it has fewer than `size` rows a copy that has a quarter more than that."""
    return array if size <= len(array) else resized(array, size + size // 4)
