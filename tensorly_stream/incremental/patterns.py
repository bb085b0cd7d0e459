"""A number for each pattern. A position in the factors passes from one pattern to another, and a number never does."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._compiled.jit import entry
from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int
from tensorly_stream.models.algebra import reciprocal

# A component keeps its number while the product of its columns' cosines with those of then is at least this.
_LASTING_COSINE = 0.75
# A mode of up to this many rows is compared whole, and a larger one on this many leading rows of each component.
_COMPARED_WHOLE = 256
_N_LANDMARKS = 16

#: Takes a mode and row indices, and returns those rows of the factor, in any scale.
RowReader = Callable[[int, np.ndarray], np.ndarray]


class Landmarks(NamedTuple):
    """Some rows of a factor, with each pattern's loadings as they were when it got its number."""

    rows: np.ndarray
    #: Unit-norm or zero columns.
    loadings: np.ndarray
    #: The size of the mode when the rows were chosen.
    size: int


@dataclass(frozen=True)
class PatternNumbers:
    """Each component's number, and what its pattern is known again by. An update reads only the landmarks."""

    numbers: np.ndarray
    #: How many numbers have been given out.
    count: int
    #: For each mode but time.
    landmarks: dict[int, Landmarks]

    @classmethod
    def empty(cls, rank: int) -> Self:
        """Return the numbers of a model's first components."""
        return cls(np.arange(rank), rank, {})

    def followed(
        self, read: RowReader, shape: Sequence[int], time: int, touched: Sequence[np.ndarray]
    ) -> Self:
        """Return the numbers after an update, which had entries in the rows `touched` and grew the mode `time`."""
        rank = len(self.numbers)
        modes = [mode for mode in range(len(shape)) if mode != time]
        known = {mode: self.landmarks[mode] for mode in modes if mode in self.landmarks}
        now = {mode: read(mode, marks.rows) for mode, marks in known.items()}
        cosines = np.ones(rank)
        for mode, marks in known.items():
            _times_cosines(cosines, now[mode], marks.loadings)
        is_same = cosines >= _LASTING_COSINE
        outgrown = [mode for mode in modes if mode not in known or shape[mode] > 2 * known[mode].size]
        if is_same.all() and not outgrown and time not in self.landmarks:
            return self

        now = {mode: _units(columns[:, :rank]) for mode, columns in now.items()}
        likeness = np.ones((rank, rank))
        for mode, marks in known.items():
            likeness *= np.abs(now[mode].T @ marks.loadings)
        # A component that is zero, and was, holds no pattern yet.
        is_zero = np.any([~columns.any(axis=0) for columns in now.values()], axis=0)
        was_zero = np.any([~marks.loadings.any(axis=0) for marks in known.values()], axis=0)
        likeness[np.diag(is_same | (is_zero & was_zero))] = rank
        earlier = linear_sum_assignment(likeness, maximize=True)[1]
        is_new = likeness[np.arange(rank), earlier] < _LASTING_COSINE
        numbers = self.numbers[earlier]
        numbers[is_new] = self.count + np.arange(is_new.sum())
        landmarks = {}
        for mode in modes:
            rows = np.arange(shape[mode]) if mode in outgrown else np.union1d(known[mode].rows, touched[mode])
            loadings = read(mode, rows)[:, :rank].copy()
            if mode in known:
                _put_back(loadings, rows, known[mode], earlier, ~is_new)
            leading = _leading(loadings)
            size = shape[mode] if mode in outgrown else known[mode].size
            landmarks[mode] = Landmarks(rows[leading], _units(loadings[leading]), size)
        return type(self)(numbers, self.count + int(is_new.sum()), landmarks)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save."""
        arrays = {"pattern_numbers": self.numbers}
        for mode, marks in self.landmarks.items():
            arrays |= {
                f"mode{mode}_landmark_rows": marks.rows,
                f"mode{mode}_landmark_loadings": marks.loadings,
            }
        return {
            "count": self.count,
            "sizes": {str(m): marks.size for m, marks in self.landmarks.items()},
        }, arrays

    @classmethod
    def restore(
        cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray], shape: Sequence[int], rank: int
    ) -> Self:
        """Rebuild the exported numbers of a model, trusting none of it."""
        count = check_int(meta["count"], "count", rank)
        landmarks = {}
        for name, size in meta["sizes"].items():
            mode = check_int(int(name), "mode", 0, len(shape) - 1)
            rows = take_array(arrays, f"mode{mode}_landmark_rows", np.int64, (None,), 0, shape[mode])
            loadings = take_array(arrays, f"mode{mode}_landmark_loadings", np.float64, (len(rows), rank))
            landmarks[mode] = Landmarks(rows, loadings, check_int(size, "size", 0))
        return cls(take_array(arrays, "pattern_numbers", np.int64, (rank,), 0, count), count, landmarks)


@entry
def _times_cosines(products: np.ndarray, columns: np.ndarray, units: np.ndarray) -> None:
    """Multiply `products` by the absolute cosine of each column with the unit column in its place."""
    for r in range(len(products)):
        overlap = 0.0
        square = 0.0
        for row in range(len(units)):
            overlap += columns[row, r] * units[row, r]
            square += columns[row, r] * columns[row, r]
        products[r] *= abs(overlap) / math.sqrt(square) if square > 0 else 0.0


def _units(columns: np.ndarray) -> np.ndarray:
    return columns * reciprocal(np.sqrt(np.einsum("ir,ir->r", columns, columns)))


def _put_back(
    loadings: np.ndarray, rows: np.ndarray, old: Landmarks, earlier: np.ndarray, lasts: np.ndarray
) -> None:
    """Give patterns that last their first loadings again, in today's scale. Else a slow change would never add up."""
    places = np.searchsorted(rows, old.rows)
    first = old.loadings[:, earlier]
    present = loadings[places]
    scales = np.copysign(np.linalg.norm(present, axis=0), np.einsum("ir,ir->r", first, present))
    loadings[places] = np.where(lasts, first * scales, present)


def _leading(loadings: np.ndarray) -> np.ndarray:
    """Return the sorted positions of the rows that are to be landmarks."""
    if len(loadings) <= _COMPARED_WHOLE:
        return np.arange(len(loadings))
    return np.unique(np.argpartition(np.abs(loadings), -_N_LANDMARKS, axis=0)[-_N_LANDMARKS:])
