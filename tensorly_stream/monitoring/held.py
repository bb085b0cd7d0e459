"""The score of a row that is ahead of the clock and does not enter, against what is usual at its own time."""

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream.monitoring.constants import LITTLE
from tensorly_stream.monitoring.distribution import clump_tail, surprise, with_tail
from tensorly_stream.monitoring.findings import NO_SCORE, unscored
from tensorly_stream.monitoring.flags import RATE
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import CELL


def score_held(
    scorer: Scorer, time: tuple[int, int], indices: list[int | None], value: float, count: int
) -> np.ndarray:
    """Return a table of one `Explanation`, for the last of `count` rows of a cell in one period.

    An unknown label has the index None.
    """
    found = unscored(1, True)
    if scorer.learner.is_started:
        cell = -1 if None in indices else int(scorer.series.find(np.array([indices]))[0])
        # Room is made before the table is full, so its last place is always that of a cell that is not remembered.
        _score(scorer, *time, cell if cell >= 0 else scorer.series.limit - 1, value, float(count), found)
    return found


@entry
def _score(
    scorer: Scorer, lap: int, phase: int, cell: int, value: float, count: float, found: np.ndarray
) -> None:
    scorer.calendar.locate(lap, phase)
    scorer.look(scorer.calendar.step)
    finding = scorer.finding
    finding.score = NO_SCORE
    track = scorer.learner.rows
    if track.is_used:
        slot = track.shares.table[cell].slot - 1
        if slot >= 0:
            usual = track.regulars[slot].usual * track.index(slot)
        else:
            usual = track.shares.share(cell) * track.regulars[0].usual * track.index(0)
        dispersion = track.dispersion(cell, usual)
        z = surprise(count, usual, dispersion, LITTLE) if count > usual else 0.0
        tail = scorer.rates.tail(CELL, scorer.n_ticks()) + clump_tail(usual, dispersion)
        finding.report(with_tail(z, tail), RATE, CELL, count, usual)
    if scorer.has_values:
        known = scorer.values.late_expected[scorer.series.limit - 1]
        scorer.values.expect(scorer.learner.means, cell, known)
        scorer.values.judge(cell, value, known)
        scorer.values.judge_by_peers(scorer.learner.means, scorer.visits, cell, value)
    if finding.score != NO_SCORE:
        finding.write(found[0])
