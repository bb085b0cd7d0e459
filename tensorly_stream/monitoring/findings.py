"""What goes into the scorer and what comes out: a batch of rows, and the strangest thing about each."""

from typing import Annotated

import numpy as np

from tensorly_stream._compiled.state import Floats, IdMatrix, IntMatrix, Record, State, expanded

#: Lower than any score.
NO_SCORE = -1.0


class Explanation(Record):
    """A row's score, and what is behind it. The rest means nothing where the score is NaN."""

    score: float
    #: One of `flags.REASONS`, by its number.
    reason: int
    #: The kind of the series that stood out.
    kind: int
    observed: float
    expected: float


def unscored(n_rows: int, is_explained: bool) -> np.ndarray:
    """Return the results of rows that have no scores yet: a table of `Explanation`, or the scores alone."""
    if not is_explained:
        return np.full(n_rows, np.nan)
    results = np.zeros(n_rows, Explanation.dtype)
    results["score"] = np.nan
    return results


class Finding(State):
    """The `Explanation` of the row under way: of all that is reported, the one with the highest score."""

    score: float
    reason: int
    kind: int
    observed: float
    expected: float
    #: Scores below this are of no interest, which spares computing them.
    floor: float

    @expanded
    def start(self, score: float, reason: int, kind: int, observed: float, expected: float) -> None:
        self.score = score
        self.reason = reason
        self.kind = kind
        self.observed = observed
        self.expected = expected

    @expanded
    def report(self, score: float, reason: int, kind: int, observed: float, expected: float) -> None:
        if score > self.score:
            self.start(score, reason, kind, observed, expected)

    @expanded
    def bar(self) -> float:
        """Return the score that a report must beat to matter."""
        return max(self.score, self.floor)

    @expanded
    def write(self, explanation: Explanation) -> None:
        explanation.score = self.score
        explanation.reason = self.reason
        explanation.kind = self.kind
        explanation.observed = self.observed
        explanation.expected = self.expected


class Offer(State):
    """Rows to take, from `n_done` up to `size`."""

    #: Shapes (n, 2), as lap and phase, (n, n_modes) and (n,).
    times: IntMatrix
    indices: IdMatrix
    values: Floats
    #: Where to write the results. Each has a place for every row, or none.
    scores: Floats
    explanations: Annotated[np.ndarray, Explanation.table()]
    n_done: int
    size: int

    def __init__(
        self, times: np.ndarray, indices: np.ndarray, values: np.ndarray, results: np.ndarray | None
    ) -> None:
        """`results` is from `unscored`, if any are wanted."""
        self.times = np.ascontiguousarray(times)
        self.indices = np.ascontiguousarray(indices, np.uint32)
        self.values = np.ascontiguousarray(values)
        self.scores = _NO_SCORES
        self.explanations = _NO_EXPLANATIONS
        if results is not None:
            setattr(self, "explanations" if results.dtype.names else "scores", results)


_NO_SCORES = unscored(0, False)
_NO_EXPLANATIONS = unscored(0, True)
