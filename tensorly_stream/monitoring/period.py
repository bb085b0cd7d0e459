"""The scores of a whole period, for cells or for totals over some modes. Unlike rows, it can show what is absent."""

from typing import NamedTuple

import numpy as np

from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring.constants import FLAT_SPREAD, LIMIT, LITTLE, SLACK
from tensorly_stream.monitoring.distribution import clump_tail, shortfall, surprise, with_tail
from tensorly_stream.monitoring.flags import MIX, PEERS, RATE, VALUE
from tensorly_stream.monitoring.grouping import Grouping
from tensorly_stream.monitoring.learner import Learner
from tensorly_stream.monitoring.monitor import Monitor
from tensorly_stream.monitoring.outlook import (
    Moments,
    Outlook,
    Place,
    learnt_before,
    learnt_through,
    place_of,
    ratio,
)
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import CELL, FORGOTTEN, Series
from tensorly_stream.monitoring.track import Track


class Judged(NamedTuple):
    """Groups of cells in the latest period."""

    indices: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    score: np.ndarray
    reason: np.ndarray


def judge_period(
    monitor: Monitor, clock: tuple[int, int], indices: np.ndarray, values: np.ndarray, modes: list[int]
) -> Judged:
    """Score the rows of the period that ends at the clock, in both directions."""
    scorer = monitor.scorer
    table = scorer.series
    place = place_of(monitor, clock)
    learner = learnt_before(monitor, place)
    # A row whose cell is not remembered falls in a bin of its own, before the first series.
    bins = _cells_of(table, indices) + 1
    counts = np.bincount(bins, None, table.size + 1)[1:].astype(float)
    sums = np.bincount(bins, values, table.size + 1)[1:].astype(float)
    judge = _judge_readings if scorer.averages else _judge_amounts
    grouping, found, is_listed = judge(scorer, learner, place, counts, sums, modes)
    if scorer.has_values and len(modes) == table.n_modes:
        verdicts = _verdicts(learnt_through(monitor, place).means, grouping.series)
        is_off = _raise(found, verdicts["score"] * (verdicts["step"] >= place.step - 1), PEERS)
        n_values = 1.0 if scorer.averages else grouping.sum(counts[grouping.cells])[is_off]
        found.expected[is_off] = verdicts["implied"][is_off] * n_values
    _raise_to_flags(found, scorer, place, grouping)
    is_listed &= (grouping.indices != FORGOTTEN).all(axis=1)
    return Judged(*(column[is_listed] for column in found))


def _raise(found: Judged, scores: np.ndarray, reason: int) -> np.ndarray:
    """Take the scores for another reason where they are higher, and return where that is."""
    is_higher = scores > found.score
    found.score[is_higher] = scores[is_higher]
    found.reason[is_higher] = reason
    return is_higher


def _judge_readings(
    scorer: Scorer, learner: Learner, place: Place, counts: np.ndarray, sums: np.ndarray, modes: list[int]
) -> tuple[Grouping, Judged, np.ndarray]:
    """Judge the means of the cells that have been read. A return to the usual level is not strange.

    `counts` and `sums` are by series. The last result tells which groups are worth listing.
    """
    outlook = Outlook(learner, learner.means, place)
    grouping = Grouping(scorer.series, outlook.cells[counts[outlook.cells] > 0], modes)
    means = ratio(sums, counts, 0.0)
    near, usual = (
        Moments(np.where(outlook.is_known, moments.mean, means), moments.variance)
        for moments in (outlook.forecast(0), outlook.usual(0))
    )
    expected, variance = grouping.average(near, outlook.track.correlation)
    observed = grouping.average(Moments(means, near.variance), 0.0).mean
    distance = np.minimum(np.abs(observed - expected), np.abs(observed - grouping.average(usual, 0.0).mean))
    spread = np.sqrt(variance)
    size = np.maximum(np.abs(observed), np.abs(expected))
    spread = np.where(spread > SLACK * size, spread, FLAT_SPREAD * size + MIN_SCALE)
    score = with_tail(distance / spread, scorer.values.tail(scorer.learner.means))
    found = Judged(grouping.indices, observed, expected, score, np.full(len(score), VALUE))
    return grouping, found, np.ones(len(score), bool)


def _judge_amounts(
    scorer: Scorer, learner: Learner, place: Place, counts: np.ndarray, sums: np.ndarray, modes: list[int]
) -> tuple[Grouping, Judged, np.ndarray]:
    """Do as `_judge_readings` for the number of each group's rows, their sum and their partners."""
    outlook = Outlook(learner, learner.main_track(), place)
    grouping = Grouping(scorer.series, outlook.cells, modes)
    n_rows = grouping.sum(counts[grouping.cells])
    observed = grouping.sum(sums[grouping.cells])
    rows = Outlook(learner, learner.rows, place) if scorer.has_values else outlook
    usual = _usual(rows, grouping, n_rows)
    is_listed = (n_rows > 0) | (usual.mean >= LITTLE)
    tail = scorer.rates.tail(grouping.kind, scorer.n_ticks())
    score = _judge_counts(n_rows, usual, rows.dispersions(grouping.series, usual.mean), tail)
    expected = grouping.total(outlook.forecast(0)).mean
    found = Judged(grouping.indices, observed, expected, score, np.full(len(score), RATE))
    if scorer.has_values:
        usual = _usual(outlook, grouping, observed)
        value_tail = scorer.values.tail(scorer.learner.means)
        _raise(found, _judge_sums(outlook, grouping, observed, usual, tail, value_tail), VALUE)
    # What is beyond the limit is measured against what was usual before it began.
    np.copyto(found.expected, usual.mean, where=found.score > LIMIT)
    if CELL < grouping.kind <= scorer.series.n_modes:
        _raise(found, _judge_mixes(scorer, place, grouping) * (n_rows > 0), MIX)
    return grouping, found, is_listed


def _usual(outlook: Outlook, grouping: Grouping, observed: np.ndarray) -> Moments:
    """Return what is usual for each group: the sum of its cells, or a regular total's own amount if that is nearer.

    The cells' small errors add up in a closed hour, and the total is slower to follow a change in a few of them.
    """
    by_series = outlook.usual(0)
    summed = grouping.total(by_series)
    is_regular = (grouping.series >= 0) & (outlook.track.shares.table["slot"][grouping.series] > 0)
    own = by_series.mean[grouping.series]
    is_nearer = is_regular & (np.abs(observed - own) < np.abs(observed - summed.mean))
    return Moments(np.where(is_nearer, own, summed.mean), summed.variance)


def _judge_counts(n_rows: np.ndarray, usual: Moments, clumps: np.ndarray, tail: float) -> np.ndarray:
    """Score numbers of rows. An excess may come in `clumps` of some size, even where nothing is due."""
    dispersion = np.maximum(ratio(usual.variance, usual.mean, 1.0), 1.0)
    clumps = np.maximum(clumps, dispersion)
    score = _score(n_rows, usual.mean, clumps, tail + clump_tail(usual.mean, clumps))
    is_short = n_rows < usual.mean
    score[is_short] = with_tail(shortfall(n_rows[is_short], usual.mean[is_short], dispersion[is_short]), tail)
    return score


def _raise_to_flags(found: Judged, scorer: Scorer, place: Place, grouping: Grouping) -> None:
    """A row may have stood out although the period as a whole does not. Observed and expected stay the period's."""
    flags = scorer.flags.kept()
    is_in_step_before = (flags["step"] == place.step - 1) & (flags["fraction"] > place.fraction)
    # The last place stands for no series.
    group_of = np.full(scorer.series.size + 1, -1)
    group_of[grouping.series] = np.arange(len(found.score))
    group_of[-1] = -1
    for flag in flags[((flags["step"] == place.step) | is_in_step_before) & (group_of[flags["series"]] >= 0)]:
        group = group_of[flag["series"]]
        if flag["score"] > found.score[group]:
            found.score[group] = flag["score"]
            found.reason[group] = flag["reason"]


def _verdicts(track: Track, positions: np.ndarray) -> np.ndarray:
    """Return what their peers make of some series. One that is not judged has a score of 0."""
    slots = track.shares.table["slot"][positions] - 1
    is_judged = (positions > 0) & (slots > 0) & (slots < track.peers.capacity)
    verdicts = np.zeros(len(positions), track.peers.verdicts.dtype)
    verdicts[is_judged] = track.peers.verdicts[slots[is_judged]]
    return verdicts


def _judge_mixes(scorer: Scorer, place: Place, grouping: Grouping) -> np.ndarray:
    """Score the partners of labels in their latest step, and with the one before if the period has some of that."""
    mixes = scorer.partners.mixes[grouping.series]
    is_straddling = (scorer.visits["step"][grouping.series] == place.step) & (place.elapsed < 1.0 - LITTLE)
    z = np.zeros(len(mixes))
    for share in 0.0, is_straddling:
        n_partners = mixes["n_partners"] + share * mixes["n_partners_before"]
        surprise = mixes["surprise"] + share * mixes["surprise_before"]
        z = np.maximum(z, ratio(surprise, np.sqrt(mixes["variance"] * n_partners), 0.0))
    return with_tail(z, scorer.partners.tail(grouping.kind, scorer.n_ticks()))


def _cells_of(table: Series, indices: np.ndarray) -> np.ndarray:
    """Return the cell of each row, or the one that it has joined since it was forgotten, or -1."""
    positions = table.find(indices)
    lost = np.flatnonzero(positions < 0)
    cells = table.indices[table.cells()]
    for is_forgotten in (
        np.unique(cells[(cells == FORGOTTEN).any(axis=1)] == FORGOTTEN, axis=0) if len(lost) else ()
    ):
        positions[lost] = table.find(np.where(is_forgotten, FORGOTTEN, indices[lost]))
        lost = lost[positions[lost] < 0]
    return positions


def _score(amounts: np.ndarray, means: np.ndarray, dispersions: np.ndarray, tails: np.ndarray) -> np.ndarray:
    return with_tail(surprise(amounts, means, dispersions, LITTLE), tails)


def _judge_sums(
    outlook: Outlook, grouping: Grouping, observed: np.ndarray, usual: Moments, tail: float, value_tail: float
) -> np.ndarray:
    """Score sums like counts of clumps. An excess has the tail of the values too."""
    size = np.maximum(np.abs(usual.mean), np.abs(observed))
    least = np.maximum((LITTLE * FLAT_SPREAD) ** 2 * size, MIN_SCALE)
    dispersion = np.maximum(ratio(usual.variance, np.abs(usual.mean), 0.0), least)
    dispersion = np.maximum(dispersion, outlook.dispersions(grouping.series, np.abs(usual.mean)))
    if not outlook.track.shares.table["has_fractions"][0]:
        dispersion = np.maximum(dispersion, 1.0)
    tails = tail + value_tail * (observed > usual.mean)
    score = _score(np.abs(observed), np.abs(usual.mean), dispersion, tails)
    is_signed = (grouping.sum(outlook.is_signed[grouping.cells]) > 0) | (observed < 0)
    z = np.abs(observed - usual.mean) / np.sqrt(np.maximum(usual.variance, least * size) + MIN_SCALE**3)
    # One that has no slot is judged by its rows alone.
    is_regular = (
        grouping.sum(outlook.track.shares.table["slot"][grouping.cells]) + (grouping.kind != CELL) > 0
    )
    return np.where(is_signed, with_tail(z, tail + value_tail), score) * is_regular
