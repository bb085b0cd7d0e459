"""A start that has looked around: a model with spare components is fitted, condensed, and widened again.

ALS keeps the patterns that its start happens to be drawn to, so fits from two starts differ by several per cent. A
wider model holds more patterns, and its passes over the data cost little more. After a round of sweeps it is condensed
to the rank, and the spare components start anew. The residual's singular vectors find narrow patterns and random
positive columns broad ones, so rounds take turns.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream._numerics.tolerances import TIE
from tensorly_stream.models.squared.condensing import Condensed
from tensorly_stream.models.squared.loop import ALS, Tensor
from tensorly_stream.models.squared.progress import FIRST_OVERSHOOT
from tensorly_stream.models.squared.rough import roughened
from tensorly_stream.models.squared.sketch import Columns, random_columns, random_probes, singular_vectors
from tensorly_stream.models.squared.solves import QUICK, Descent, transform

_FIRST_SWEEPS = 2
_SWEEPS_PER_ROUND = 4
# The spare components are half the rank, within these bounds, and then fill the rows' padding.
_LEAST_SPARE = 4
_MOST_SPARE = 12
# Non-negative rows start from nothing. After few passes, the first components would have starved the last.
_CAREFUL = Descent(10, 0.0)


def searched(
    tensor: Tensor, rank: int, modes: Sequence[int], non_negative: Collection[int], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the used rows of a model to start from, for sweeps in the order of `modes`."""
    rough = roughened(tensor)
    data = rough or tensor
    width = padded(rank + min(max(rank // 2, _LEAST_SPARE), _MOST_SPARE))
    dtype = np.float64 if rough is None else np.float32
    als = ALS(data, [aligned_zeros((len(used), width), dtype) for used in data.used], width, non_negative)

    # No spare components yet: with them, the large patterns would be shared out in a way that cannot be condensed.
    _plant(als, range(rank), modes, _narrow_columns, rng)
    als.descent = _CAREFUL
    _sweep(als, modes, _FIRST_SWEEPS)

    als.descent = QUICK
    als.overshoot = FIRST_OVERSHOOT
    for number, columns in enumerate(_ROUNDS, 1):
        _plant(als, range(rank, width), modes, columns, rng)
        _sweep(als, modes, _SWEEPS_PER_ROUND)
        model = Condensed.by_pruning(als.grams, rank)
        if number == len(_ROUNDS):  # The second start costs as much as the first, and once is enough.
            other = Condensed.from_vectors(als.grams, rank)
            model = other if other.explained() > TIE * model.explained() else model
        _adopt(als, model, modes[0])

    rows = [factor[:, :rank].astype(np.float64) for factor in als.factors]
    rows[modes[0]] *= (tensor.squared_norm / data.squared_norm) ** 0.5
    return rows


def _narrow_columns(als: ALS, count: int, modes: Sequence[int], rng: np.random.Generator) -> Columns:
    assert als.tensor is not None
    probes = random_probes(als.tensor, als.rank, rng, als.factors[0].dtype)
    return singular_vectors(als.tensor, probes, count, modes, als.non_negative_modes, rng, als.factors)


def _broad_columns(als: ALS, count: int, modes: Sequence[int], rng: np.random.Generator) -> Columns:
    sizes = {mode: len(als.factors[mode]) for mode in modes}
    return {
        mode: np.abs(random_columns(size, count, rng, np.float32)) / size**0.5 for mode, size in sizes.items()
    }


#: How the spare components start in each round.
_ROUNDS = _narrow_columns, _broad_columns, _narrow_columns


def _plant(
    als: ALS,
    components: range,
    modes: Sequence[int],
    columns: Callable[..., Columns],
    rng: np.random.Generator,
) -> None:
    """Start some components anew. The mode that is solved for first needs no start."""
    for mode, own in columns(als, len(components), modes[1:], rng).items():
        als.factors[mode][:, components.start : components.stop] = own
    als.measure(modes[1:])


def _sweep(als: ALS, modes: Sequence[int], n_sweeps: int) -> None:
    with als.sweeping() as sweeper:
        for _ in range(n_sweeps):
            sweeper.solve_each(modes)


def _adopt(als: ALS, model: Condensed, scaled: int) -> None:
    """Put a condensed model into the first columns, and zeros into the others."""
    for mode, mix in enumerate(model.normalized_mixes(scaled)):
        rows = als.factors[mode]
        transform(rows, rows, mix, als.rank)
        if als.is_non_negative(mode):  # A mix knows no signs, and may have flipped a whole column.
            np.abs(rows, out=rows)
