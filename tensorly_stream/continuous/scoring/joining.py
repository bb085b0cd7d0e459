"""A series that joins a running stream, such as a new shop: the time before its first row is missing, not zero."""

import math

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream.continuous.scoring import moments as m
from tensorly_stream.continuous.scoring import tables as t
from tensorly_stream.continuous.scoring.constants import JOIN_EVIDENCE

#: For each kind: the recent rows of series that have joined, and those of them that the stream's history accounts for.
ROWS, KNOWN, WIDTH = range(3)


@inlined
def level_of(row: np.ndarray, moment: np.ndarray) -> float:
    """Return a series' faded rows over the stream's, or over those since it joined."""
    level = row[t.MASS] * moment[m.PER_MASS]
    if row[t.BEFORE] > 0 and level > 0:
        return level / max(1.0 - row[t.BEFORE] * moment[m.PER_MASS], level)
    return level


@inlined
def learn_joining(row: np.ndarray, moment: np.ndarray, fade: float, mass: float) -> None:
    """Decide after a visit whether a series has joined. The stream now has `mass` faded rows.

    Had it always been there, each visit after the first would have fallen since then with the chance `since / mass`.
    """
    row[t.BEFORE] *= fade
    n_visits = min(row[t.SCATTER + t.EXCESS_WEIGHT] - 1.0, moment[m.WALL] - row[t.BIRTH])
    since = mass + row[t.BEFORE]
    # This bound on the evidence spares most series the logarithm.
    may_have = -n_visits * row[t.BEFORE] > JOIN_EVIDENCE * since > 0 and row[t.BEFORE] < 0 < row[t.MASS]
    if may_have and n_visits * math.log(mass / since) > JOIN_EVIDENCE:
        row[t.BEFORE], row[t.EXPOSURE] = -row[t.BEFORE], row[t.RECENT] * since / row[t.MASS]


@inlined
def room_for(row: np.ndarray, newcomers: np.ndarray, recent: float) -> float:
    """Return how much of its share is left to a series beside the `newcomers` of its kind."""
    if newcomers[ROWS] <= 0 or row[t.BEFORE] > 0 or recent <= newcomers[ROWS]:
        return 1.0
    return (recent - newcomers[ROWS]) / (recent - min(newcomers[KNOWN], newcomers[ROWS]))
