"""What a growing Poisson or missing-cells model keeps for each slice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from tensorly_stream.incremental.rows import take_rows, with_room
from tensorly_stream.models.cells import spans


class Write(NamedTuple):
    """Rows to put into an array. It spoils the model that had the array before."""

    array: np.ndarray
    rows: np.ndarray
    values: np.ndarray

    def apply(self) -> None:
        """Write the rows."""
        self.array[self.rows] = self.values

    def undoing(self) -> Callable[[], None]:
        """Return a call that takes back a later `apply`, with memory that is set aside now."""
        return self._replace(values=self.array[self.rows]).apply


class Records(NamedTuple):
    """The slices of one mode, with room to grow. One without cells has zeros."""

    #: The rows of the factor, or no columns where they follow from the sums.
    means: np.ndarray
    #: What all cells so far add to each row's sums, as the model lays those out.
    sums: np.ndarray
    #: The model's age when the sums were written. Forgetting has left ``exp(that age - the model's)`` of them.
    ages: np.ndarray

    @classmethod
    def zeros(cls, n_rows: int, n_means: int, n_sums: int) -> Self:
        """Return the records of slices without cells."""
        return cls(np.zeros((n_rows, n_means)), np.zeros((n_rows, n_sums)), np.zeros(n_rows))

    def with_room(self, size: int) -> "Records":
        """Return these records, or a longer copy if they have fewer than `size` rows."""
        return Records(*(with_room(array, size) for array in self))

    def taken(self, rows: np.ndarray) -> "Records":
        """Return a copy of some rows."""
        return Records(*(take_rows(array, rows) for array in self))

    def faded_sums(self, rows: np.ndarray, age: float) -> np.ndarray:
        """Return some rows' sums, as forgetting has left them at a model's `age`."""
        return take_rows(self.sums, rows) * np.exp(take_rows(self.ages, rows) - age)[:, None]

    def writes(self, rows: np.ndarray, new: "Records") -> list[Write]:
        """Return what puts `new` into some rows."""
        return [Write(array, rows, values) for array, values in zip(self, new, strict=True)]


def by_mode(means: np.ndarray, sums: np.ndarray, used: Sequence[np.ndarray], age: float) -> list[Records]:
    """Return each mode's part of the stacked rows `used`, as written at a model's `age`."""
    return [Records(means[span], sums[span], np.full(span.stop - span.start, age)) for span in spans(used)]
