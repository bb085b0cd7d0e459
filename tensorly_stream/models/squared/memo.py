"""A partial MTTKRP that serves several modes, for as long as the factors that gave it stay as they are."""

from collections.abc import Mapping

import numpy as np


class Memo:
    """A `product`, and a copy of the factors in it. ALS changes factors in place, so only their numbers can tell."""

    def __init__(self) -> None:
        self.product = np.empty((0, 0))
        self._factors: dict[int, bytes] | None = None

    def is_for(self, factors: Mapping[int, np.ndarray]) -> bool:
        """Tell whether `product` was made from these factors, given by mode."""
        return self._factors is not None and self._factors == _numbers(factors)

    def keep(self, product: np.ndarray, factors: Mapping[int, np.ndarray] | None) -> None:
        """Hold a new product. Without its `factors`, it is never asked for again."""
        self.product = product
        self._factors = None if factors is None else _numbers(factors)


def _numbers(factors: Mapping[int, np.ndarray]) -> dict[int, bytes]:
    return {mode: rows.tobytes() for mode, rows in factors.items()}
