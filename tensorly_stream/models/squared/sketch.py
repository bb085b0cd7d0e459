"""The leading singular vectors of a tensor's unfoldings, as a random sketch shows them.

A mode's sketch is its MTTKRP with random columns, the *probes*, in the other modes (Halko, Martinsson and Tropp, 2011).
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tensorly_stream._compiled.lanes import aligned_empty, padded
from tensorly_stream._numerics.tolerances import DEPENDENT
from tensorly_stream.models.algebra import hadamard, inner, multiply, pad
from tensorly_stream.models.squared.loop import Tensor

#: Some columns of factors, by mode.
Columns = dict[int, np.ndarray]


def random_columns(n_rows: int, count: int, rng: np.random.Generator, dtype: DTypeLike) -> np.ndarray:
    """Return numbers between -1 and 1, none of them 0. Each takes one random byte, as finer ones cost more."""
    words = rng.integers(2**64, size=-(-n_rows * count // 8), dtype=np.uint64)
    odd = (words | np.uint64(0x0101010101010101)).view(np.int8)[: n_rows * count].reshape(n_rows, count)
    return np.multiply(odd, np.float32(1 / 128), out=aligned_empty(odd.shape, dtype))


def random_probes(
    tensor: Tensor, count: int, rng: np.random.Generator, dtype: DTypeLike = np.float64
) -> list[np.ndarray]:
    """Return at least `count` random columns for the used rows of each mode."""
    return [random_columns(len(used), padded(count), rng, dtype) for used in tensor.used]


def singular_vectors(
    tensor: Tensor,
    probes: list[np.ndarray],
    count: int,
    modes: Collection[int],
    non_negative: Collection[int],
    rng: np.random.Generator,
    less: Sequence[np.ndarray] | None = None,
) -> Columns:
    """Return `count` columns for each of `modes`: singular vectors while they last, then random ones.

    With a model's factors in `less`, they are those of its residual. The `probes` are used up.
    """
    crosses = [] if less is None else list(map(inner, less, probes))
    found = {}
    # The largest mode comes last, when its probe is no longer needed and can hold its sketch.
    *smaller, largest = sorted(modes, key=lambda mode: len(probes[mode]))
    for mode in *smaller, largest:
        sketch = probes[mode] if mode == largest else aligned_empty(probes[mode].shape, probes[mode].dtype)
        if less is None:
            sketch.fill(0.0)
        else:
            multiply(less[mode], -hadamard(crosses, mode), sketch)
        tensor.add_mttkrp(sketch, probes, mode)
        rows = _leading_vectors(sketch, count, rng)
        found[mode] = np.abs(rows) if mode in non_negative else rows
    return found


def _leading_vectors(sketch: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    values, vectors = np.linalg.eigh(inner(sketch, sketch))
    is_sound = values > DEPENDENT * values[-1]
    whitening = (vectors[:, is_sound] / np.sqrt(values[is_sound]))[:, ::-1][:, :count]
    n_found = whitening.shape[1]
    rows = multiply(sketch, pad(whitening * np.copysign(1.0, whitening[0]), padded(count)))[:, :count]
    rows[:, n_found:] = rng.random((len(rows), count - n_found))
    return rows
