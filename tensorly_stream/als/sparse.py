"""Entries packed for the MTTKRP kernels."""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._core.lanes import aligned_zeros
from tensorly_stream.als import kernels


def renumber(index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values of `index`, and `index` as positions among them."""
    if size > 16 * len(index):
        return np.unique(index, return_inverse=True)
    seen = np.zeros(size, bool)
    seen[index] = True
    used = np.flatnonzero(seen)
    if len(used) == size:
        return used, index
    position = np.empty(size, np.uint32)
    position[used] = np.arange(len(used))
    return used, position[index]


class SparseTensor:
    """A sparse tensor without its empty slices."""

    def __init__(self, indices: Sequence[np.ndarray], values: np.ndarray, shape: Sequence[int]) -> None:
        self.used, local = zip(*map(renumber, indices, shape), strict=True)
        self.root = int(np.argmax([len(used) for used in self.used]))
        order = np.argsort(local[self.root], kind="stable")
        self.values = values[order]
        self.indices = [index[order].astype(np.uint32) for index in local]
        self.starts = np.r_[0, np.cumsum(np.bincount(self.indices[self.root]))].astype(np.uint64)
        self.indices[self.root] = np.arange(len(self.starts) - 1, dtype=np.uint32)
        self.squared_norm = float(np.einsum("i,i", values, values))

    def mttkrp(self, factors: Sequence[np.ndarray], mode: int) -> np.ndarray:
        """Return the tensor's unfolding along `mode` times the Khatri-Rao product of the other factors."""
        leaves = sorted(set(range(len(factors))) - {self.root}, key=lambda leaf: leaf != mode)
        arguments = (
            self.starts,
            self.values,
            (self.indices[self.root],),
            (factors[self.root],),
            tuple(self.indices[leaf] for leaf in leaves),
            tuple(factors[leaf] for leaf in leaves),
        )
        out = aligned_zeros(factors[mode].shape)
        kernel = kernels.gather if mode == self.root else kernels.scatter
        for column, width in kernels.strips(out.shape[1]):
            kernel(width)(out, column, 0, len(self.starts) - 1, *arguments)
        return out
