"""A row's score, and what explains it."""

import numpy as np

from tensorly_stream._compiled.jit import inlined

REASONS = ("rate", "burst", "value")
RATE, BURST, VALUE = range(3)
#: Columns of a result. KIND is that of the series that stood out; see `Series.member`.
SCORE, REASON, KIND, OBSERVED, EXPECTED, N_COLUMNS = range(6)


@inlined
def report(
    result: np.ndarray, score: float, reason: int, kind: int, observed: float, expected: float
) -> None:
    """Keep the highest of a row's scores."""
    if score > result[SCORE]:
        result[SCORE], result[REASON], result[KIND] = score, reason, kind
        result[OBSERVED], result[EXPECTED] = observed, expected
