"""ALS in which the largest mode's factor stays on the executors.

Each of its rows belongs to one partition, which can solve for it alone. Only the smaller factors and a few Gram
matrices travel, and the job that solves those rows also computes the next mode's MTTKRP.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from tensorly_stream._compiled.lanes import aligned_zeros, padded
from tensorly_stream.incremental.squared.past import PastALS
from tensorly_stream.models.algebra import inner, multiply
from tensorly_stream.models.squared.loop import ALS
from tensorly_stream.models.squared.solves import Descent, solve
from tensorly_stream.models.squared.sparse import SparseTensor
from tensorly_stream.spark.partitions import Partitions
from tensorly_stream.spark.store import Call, Item

# Rows that are non-negative or overshoot depend on the earlier ones.
# This bounds the sweeps that are repeated when a partition is lost.
_LONGEST_HISTORY = 8


class _Equations(NamedTuple):
    """What all rows of a mode share."""

    gram: np.ndarray
    #: The past's part of a row's target is its old value times this.
    share: np.ndarray | None
    rank: int
    non_negative: bool
    descent: Descent
    overshoot: float


class _Sums(NamedTuple):
    """What ALS needs to know about some solved rows."""

    gram: Any
    cross: Any
    overlap: Any


def mttkrp(tensor: SparseTensor, rank: int, *factors: np.ndarray | None) -> np.ndarray:
    """Return a partition's MTTKRP, without padding, for the mode whose factor is None."""
    return np.ascontiguousarray(_add_mttkrp(None, tensor, padded(rank), factors)[:, :rank])


@contextmanager
def split_als(als: ALS, parts: Partitions, packed: Item) -> Iterator[ALS]:
    """Yield what sweeps in place of `als`, and bring that up to date afterwards."""
    kind = {ALS: _SplitALS, PastALS: _SplitPastALS}.get(type(als))
    if kind is None:  # It solves its rows in a way of its own.
        yield als
        return
    split = kind(als, parts, packed)
    yield split
    split.fetch()


class _SplitALS(ALS):
    def __init__(self, als: ALS, parts: Partitions, packed: Item) -> None:
        vars(self).update(vars(als))  # The two share their lists and arrays.
        assert parts.split is not None
        self._parts = parts
        self._packed = packed
        self._split = parts.split
        self._n_used = len(parts.used[self._split])
        self._width = self.factors[0].shape[1]
        #: The split mode's rows, while the executors' are newer than the driver's.
        self._solved: Item | None = None
        self._following: dict[int, int] = {}
        self._ahead: dict[int, list[tuple[int, np.ndarray]]] = {}
        self._overlap = 0.0
        self._n_solves = 0

    def solve_each(self, modes: Sequence[int]) -> None:
        self._following = dict(zip(modes, [*modes[1:], modes[0]], strict=True))
        super().solve_each(modes)

    def fetch(self) -> None:
        """Bring the split mode's rows to the driver."""
        if self._solved is not None:
            rows = self.factors[self._split]
            rows[: self._n_used] = 0.0
            self._parts.add(rows, self._split, self._parts.run(Call(_unpadded, self._solved, self.rank)))
            self._solved = None

    def _solve(self, mode: int, gram: np.ndarray) -> None:
        if mode != self._split:
            return super()._solve(mode, gram)
        self._solve_split(
            _Equations(gram, None, self.rank, self.is_non_negative(mode), self.descent, self.overshoot)
        )

    def _solve_split(self, equations: _Equations) -> None:
        total = _added(self._solve_on_executors(equations, None))
        self._overlap = total.overlap
        self.grams[self._split] = total.gram

    def _solve_on_executors(self, equations: _Equations, past_rows: Item | None) -> list[_Sums]:
        """Solve for the split mode's rows that have entries, and return each partition's sums."""
        mode = self._split
        needs_before = equations.non_negative or self.overshoot > 0
        self._n_solves += 1
        if needs_before and self._n_solves % _LONGEST_HISTORY == 0:
            self.fetch()
        before = self._rows(mode) if needs_before else None
        solved = Call(_solve_part, self._packed, equations, before, past_rows, *self._others(mode), keep=True)
        self._solved = Call(getitem, solved, 0)
        following = self._following[mode]
        product = Call(mttkrp, self._packed, self.rank, *self._others(following))
        results = list(self._parts.run(Call(_together, Call(getitem, solved, 1), product)))
        self._ahead = {following: [(number, share) for number, (_, share) in results]}
        return [part for _, (part, _) in results]

    def _add_mttkrp(self, target: np.ndarray, mode: int) -> None:
        shares = self._ahead.pop(mode, None)
        self._parts.add(
            target,
            mode,
            shares or self._parts.run(Call(mttkrp, self._packed, self.rank, *self._others(mode))),
        )

    def _held_overlap(self, solved: int) -> float:
        return self._overlap if solved == self._split else super()._held_overlap(solved)

    def _rows(self, mode: int) -> Item:
        if mode == self._split and self._solved is not None:
            return self._solved
        return self._parts.rows(mode, self.factors[mode][:, : self.rank], self._width)

    def _others(self, mode: int) -> list[Item | None]:
        return [None if other == mode else self._rows(other) for other in range(len(self.factors))]


class _SplitPastALS(_SplitALS, PastALS):
    _past_rows: Item | None = None

    def _solve_split(self, equations: _Equations) -> None:
        mode = self._split
        past = self.past.rows[mode]
        equations = equations._replace(gram=equations.gram.copy(), share=self.share.copy())
        self._past_rows = self._past_rows or self._parts.rows(mode, past)
        sums = self._solve_on_executors(equations, self._past_rows)
        if len(past) > self._n_used:  # Rows that no entry touches.
            idle = slice(self._n_used, None)
            target = _past_target(past[idle], equations)
            sums.append(_solve_rows(self.factors[mode][idle], target, past[idle], equations))
        total = _added(sums)
        self._overlap = total.overlap
        self._solve_rest(mode, equations.gram)
        self._add_rest(mode, total.gram, total.cross)


def _added(sums: Sequence[_Sums]) -> _Sums:
    return _Sums(*map(sum, zip(*sums, strict=True)))


def _add_mttkrp(
    out: np.ndarray | None, tensor: SparseTensor, width: int, factors: Sequence[np.ndarray | None]
) -> np.ndarray:
    mode = [factor is None for factor in factors].index(True)
    out = aligned_zeros((len(tensor.used[mode]), width)) if out is None else out
    if tensor.squared_norm:  # Spark already runs a task on each core.
        tensor.add_mttkrp(
            out, [out if factor is None else factor for factor in factors], mode, threaded=False
        )
    return out


def _past_target(past: np.ndarray, equations: _Equations) -> np.ndarray:
    assert equations.share is not None
    return multiply(past, equations.share, aligned_zeros((len(past), len(equations.gram))))


def _solve_rows(
    rows: np.ndarray, target: np.ndarray, past: np.ndarray | None, equations: _Equations
) -> _Sums:
    solve(rows, target, equations.gram, equations.non_negative, equations.descent, equations.overshoot)
    cross = 0.0 if past is None else inner(past, rows)
    return _Sums(inner(rows, rows, equations.rank), cross, np.einsum("ij,ij", target, rows))


def _solve_part(
    tensor: SparseTensor,
    equations: _Equations,
    before: np.ndarray | None,
    past: np.ndarray | None,
    *factors: np.ndarray | None,
) -> tuple[np.ndarray, _Sums]:
    target = None if past is None else _past_target(past, equations)
    target = _add_mttkrp(target, tensor, len(equations.gram), factors)
    rows = aligned_zeros(target.shape)
    if before is not None:
        rows[:] = before
    return rows, _solve_rows(rows, target, past, equations)


def _unpadded(rows: np.ndarray, rank: int) -> np.ndarray:
    return np.ascontiguousarray(rows[:, :rank])


def _together(*values: Any) -> tuple[Any, ...]:
    return values
