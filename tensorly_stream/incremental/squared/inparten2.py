"""The update of InParTen2 (Yang and Yong, 2020), for any order. Equation numbers are the paper's.

A factor ``A`` (size of its mode x rank) whose old value is ``A_1`` becomes::

    A = (P + P_new) @ pinv(Q + Q_new)      Q = the element-wise product of the other modes' old Gram matrices
                                           P = A_1 @ Q

``P_new`` is the MTTKRP of the new entries, and ``Q_new`` the system of the cells outside the old block.
"""

from collections.abc import Sequence

import numpy as np

from tensorly_stream._numerics.tolerances import ROUNDING
from tensorly_stream.incremental.squared.past import PastALS, zero_factors
from tensorly_stream.incremental.squared.problem import UpdateProblem
from tensorly_stream.models.algebra import hadamard, inner
from tensorly_stream.models.squared.loop import ALS
from tensorly_stream.models.squared.solves import QUICK, THOROUGH, solve


class InParTen2(PastALS):
    """ALS in which the old block's normal equations, P and Q of Eq. 4, stay as they were.

    The constructor runs the update. The problem's `time` is the paper's mode C.
    """

    def __init__(self, problem: UpdateProblem) -> None:
        settings = problem.settings
        tensor = problem.tensor
        past = problem.past
        grams = problem.grams
        time = problem.time
        total = problem.total
        is_new = [rows >= size for rows, size in zip(problem.held, problem.old_shape, strict=True)]
        super().__init__(tensor, zero_factors(past), settings.rank, settings.non_negative, past)
        self.start_at_past(grams, time)
        self._time = time
        self._weights = past.weights
        self._new = [flags.nonzero()[0] for flags in is_new]
        self._first_grams = self.grams.copy()
        self._old_rows_grams = self.grams.copy()
        # Eq. 5.1 and 8 keep C1. Entries in old slices, which the paper has only in Eq. 5.2, move it.
        self._keeps_old_slices = bool(is_new[time][: len(tensor.used[time])].all())
        first, *others = (mode for mode in range(len(grams)) if mode != time)
        self.descent = THOROUGH
        if len(self._new[time]):
            self.solve(time)  # Eq. 5.1; otherwise Eq. 5.2 is the start as it stands.
            self._seed_empty_slices(len(tensor.used[time]))
        self.solve(first)  # Eq. 6
        self.descent = QUICK
        self._most_explained = -np.inf
        order = [*others, first, time]  # Eq. 7
        residual = total - self.explained(first)
        residual = self.converge(order, total, settings.most_sweeps, settings.update_tol, residual=residual)
        #: Its sweeps need not descend. They must end neither far above their best nor above ignoring the tensor.
        self.is_sound = (
            residual <= min(2 * (total - self._most_explained), tensor.squared_norm) + ROUNDING * total
        )

    def sweep(self, modes: Sequence[int]) -> float:
        explained = ALS.sweep(self, modes)  # The kernel has the general equations.
        self._most_explained = max(self._most_explained, explained)
        return explained

    def solve(self, mode: int) -> None:
        """Set a factor to ``(P + P_new)(Q + Q_new)†``, and new slices by Eq. 8."""
        q = hadamard(self._first_grams, mode)
        whole = hadamard(self.grams, mode)
        self.share = self._weights[:, None] * q if mode == self._time else q
        rows = self.factors[mode]
        new = self._new[mode]
        target = self._target(mode)
        if mode != self._time or not self._keeps_old_slices:
            # Q_new covers the cells outside the old block. Where only time grows, that is Eq. 3.2.
            self._solve_rows(mode, target, q + (whole - hadamard(self._old_rows_grams, mode)))
        added = rows.take(new, axis=0)
        if mode == self._time:
            solve(added, target.take(new, axis=0), whole, self.is_non_negative(mode), self.descent)
            rows[new] = added
        self._measure(mode)
        self._old_rows_grams[mode] = self.grams[mode] - inner(added, added, self.rank)

    def _seed_empty_slices(self, n_used: int) -> None:
        """A slice whose entries all have new labels is still zero, which would keep those labels at zero."""
        rows = self.factors[self._time]
        new = self._new[self._time]
        empty = new[(new < n_used) & ~rows[new].any(axis=1)]
        if len(empty):
            rows[empty] = self._weights / len(rows)
            self.measure([self._time])
