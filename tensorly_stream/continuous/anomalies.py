"""The strangest cells of the latest period, and the explanations of rows' scores."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import xlogy

from tensorly_stream.continuous.forecasts import labelled, modes_of
from tensorly_stream.continuous.scoring import outlook, results, totals
from tensorly_stream.continuous.scoring.constants import FLAT_SPREAD, LEAST_RATE, ROUNDING, SIGNIFICANT
from tensorly_stream.continuous.scoring.kernel import Predictor
from tensorly_stream.continuous.scoring.results import RATE, REASONS, VALUE
from tensorly_stream.continuous.scoring.room import halves
from tensorly_stream.continuous.scoring.tables import ALL, MASS, PEAK
from tensorly_stream.continuous.scoring.tails import clump_tail
from tensorly_stream.continuous.scoring.totals import Expectation, Groups, ratio
from tensorly_stream.continuous.scoring.track import COUNT, IS_SIGNED, LEVEL
from tensorly_stream.continuous.scoring.values import SPREAD
from tensorly_stream.continuous.stream import Stream

# Past this many series, only the cells that may be among the strangest are scored. A first guess at how high those
# score comes from this many cells for each that is wanted.
_MANY_SERIES, _SHORTLIST = 1 << 16, 200


def explained(rows: np.ndarray, modes: list[Any], index: Any) -> pd.DataFrame:
    """Return the table of ``partial_fit_score(explain=True)``, from the kernel's results."""
    is_scored = ~np.isnan(rows[:, results.SCORE])
    reasons, kinds = (
        np.where(is_scored, rows[:, column], -1).astype(np.int8) for column in (results.REASON, results.KIND)
    )
    by = np.fromiter([tuple(modes), *zip(modes), (), None], object)
    columns = {
        "score": rows[:, results.SCORE],
        "reason": pd.Categorical.from_codes(reasons, pd.Index(REASONS)),
        "by": by[kinds],
        "observed": np.where(is_scored, rows[:, results.OBSERVED], np.nan),
        "expected": np.where(is_scored, rows[:, results.EXPECTED], np.nan),
    }
    return pd.DataFrame(columns, index)


class _Period(NamedTuple):
    """What came in the latest period. For each cell: its rows, those of them in the clock's step, and their sum."""

    n_rows: np.ndarray
    n_second: np.ndarray
    sums: np.ndarray


class _Found(NamedTuple):
    """Groups of cells, the strangest first."""

    indices: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    score: np.ndarray
    reason: np.ndarray


def strangest(stream: Stream, top: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.anomalies`."""
    predictor, modes = stream.feeder.predictor(), modes_of(stream, by)
    times, indices, values = stream.engine.records(since=stream.engine.layout.n_periods - 1)
    is_large, kept = predictor.series.size > _MANY_SERIES, list(range(indices.shape[1]))
    # Totals of counts have series of their own, which spares adding up very many cells.
    if is_large and len(modes) <= 1 and not predictor.has_values:
        indices[:, np.setdiff1d(kept, modes)], kept = ALL, modes
    positions, cells, of_row = _cells(predictor, indices, kept)
    n_rows = np.bincount(of_row, minlength=len(cells)).astype(float)
    period = _Period(n_rows, n_rows, np.bincount(of_row, values, len(cells)).astype(float))
    if predictor.has_values:
        period = period._replace(n_second=np.bincount(of_row, _is_in_clock_step(stream, times), len(cells)))

    def among(rows: Any) -> _Found:
        groups = Groups(predictor, positions[rows], cells[rows], modes, are_series=len(modes) == len(kept))
        return _score(stream, groups, _Period(*(column[rows] for column in period)), top)

    rows: Any = slice(None)
    if is_large and len(modes) == cells.shape[1] and 0 < top < len(cells) // _SHORTLIST:
        ceilings = _ceilings(predictor, positions, period)
        first = among(np.argpartition(ceilings, -top * _SHORTLIST)[-top * _SHORTLIST :])
        rows = np.flatnonzero(ceilings >= (first.score[-1] if len(first.score) == top else 0.0))
    found = among(rows)
    reasons = pd.Categorical.from_codes(found.reason.astype(int), pd.Index(REASONS))
    return labelled(
        stream, modes, found.indices, [*zip(_Found._fields[1:], (*found[1:4], reasons), strict=True)]
    )


def _ceilings(predictor: Predictor, positions: np.ndarray, period: _Period) -> np.ndarray:
    """Return the most that each cell can score, if no more rows are due in it than it has had in all."""
    series, every, n_rows = predictor.series, predictor.amounts.every, period.n_rows
    mass, peaks = series.rows[: series.size, MASS][positions] + 1.0, np.zeros(series.size)
    for owners, visits in zip(*halves(predictor.visits), strict=True):
        peaks[owners] = np.maximum(peaks[owners], visits[:, PEAK])
    excess = n_rows * (np.log(np.maximum(n_rows, 1.0) / LEAST_RATE) - 1.0) + LEAST_RATE
    ceilings = np.maximum(np.sqrt(2.0 * np.maximum(mass, excess)), peaks[positions])
    if predictor.has_values:
        # A cell with too few values to judge by is measured against those of the stream.
        distances = ratio(np.abs(period.sums - every[LEVEL]), np.full(len(mass), every[SPREAD]), 0.0)
        is_young = (n_rows == 1) & (series.tracks[: series.size, COUNT][positions] <= 1)
        ceilings = np.maximum(ceilings, np.where(is_young, distances, np.where(n_rows > 0, np.inf, 0.0)))
    return ceilings


def _score(stream: Stream, groups: Groups, period: _Period, top: int) -> _Found:
    predictor, clock = groups.predictor, stream.engine.clock
    expected = groups.expect(outlook.place(predictor, clock), 0)
    score, reason, forecast = _compare(groups, expected, period, stream.averages)

    # The recent level follows a storm within hours. What lasts is measured against the forecast from before it.
    lasting = _compare(groups, groups.without_recent(expected), period, stream.averages)
    is_settled = (expected.own.is_settled > 0) & (lasting[1] == RATE)
    is_lasting = (lasting[0] > np.maximum(score, SIGNIFICANT)) & ~is_settled
    score, reason, forecast = np.where(is_lasting, lasting, (score, reason, forecast))
    is_peak = expected.own.peak > score
    score, reason = np.where(is_peak, (expected.own.peak, expected.own.reason), (score, reason))

    is_listed = groups.sum(period.n_rows) > 0
    if not stream.averages:
        is_listed |= np.maximum(expected.n_rows, is_lasting) >= LEAST_RATE
    since = predictor.start_lap + 1, predictor.start_phase
    best = _highest(score, np.flatnonzero(is_listed & (predictor.shares.tick > 0 and clock >= since)), top)
    observed = _mean(groups, period, period.sums) if stream.averages else groups.sum(period.sums)
    return _Found(*(column[best] for column in (groups.indices, observed, forecast, score, reason)))


def _compare(
    groups: Groups, expected: Expectation, period: _Period, averages: bool
) -> tuple[np.ndarray, ...]:
    """Return each group's score, its reason, and the sum or mean that was expected."""
    cells, due = expected.cells, period.n_rows
    rate = value = np.zeros(len(expected.total))
    if not averages:
        rate = _score_counts(groups, expected, groups.sum(period.n_rows))
    if groups.predictor.has_values:
        due = period.n_second * cells.second_value + (period.n_rows - period.n_second) * cells.first_value
        due = np.where(groups.positions < 0, period.sums, due)
        value = _score_values(groups, expected, period.n_rows, period.sums, due)
        if not averages and not groups.predictor.amounts.every[IS_SIGNED]:
            value = np.maximum(value, _score_fall(groups, expected, period))
    forecast = _mean(groups, period, due) if averages else expected.total
    return np.maximum(rate, value), np.where((value > rate) | averages, VALUE, RATE), forecast


def _mean(groups: Groups, period: _Period, sums: np.ndarray) -> np.ndarray:
    """Return the mean, over each group's cells with rows, of their means."""
    return ratio(groups.sum(ratio(sums, period.n_rows, 0.0)), groups.sum(np.sign(period.n_rows)), 0.0)


def _cells(
    predictor: Predictor, indices: np.ndarray, modes: list[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positions and indices of the cells that are remembered or have rows, and the cell of each row."""
    (positions, cells), found = totals.remembered(predictor, modes), outlook.find(predictor, indices)
    numbers = np.zeros(predictor.series.size, np.int64)
    numbers[positions] = np.arange(len(positions))
    of_row, unknown = numbers[found], np.flatnonzero(found < 0)
    codes, more = totals.factorize(indices[unknown].astype(np.uint32))
    of_row[unknown] = len(positions) + codes
    return np.append(positions, np.full(len(more), -1)), np.concatenate([cells, more]), of_row


def _is_in_clock_step(stream: Stream, times: np.ndarray) -> np.ndarray:
    timeline, (lap, phase) = stream.intake.timeline, stream.engine.clock
    phases = times[:, 1].copy().view(np.float64) if timeline.numeric else times[:, 1]
    ago = lap - times[:, 0] + timeline.share(phase) - phases / timeline.period
    return ago <= outlook.place(stream.feeder.predictor(), (lap, phase)).cut + ROUNDING


def _score_counts(groups: Groups, expected: Expectation, count: np.ndarray) -> np.ndarray:
    """Score an excess as rows are scored. A shortfall takes the negative binomial deviance, since a count that
    varies a lot still seldom stops.
    """
    squares = np.zeros(len(count))
    dispersion = np.maximum(expected.dispersion, 1.0 + ROUNDING)
    usual = np.where(expected.own.level > 0, expected.own.usual, groups.sum(expected.cells.usual))
    usual = np.maximum(usual, expected.n_rows) + LEAST_RATE * dispersion
    over, under = np.flatnonzero(count > usual), np.flatnonzero(count < expected.n_rows)
    seen, due = count[over], usual[over]
    squares[over] = 2.0 * (seen * np.log(seen / due) - seen + due) / dispersion[over]
    seen, due = count[under], expected.n_rows[under]
    shape = due / (dispersion[under] - 1.0)
    squares[under] = 2.0 * (
        xlogy(seen, seen / due) + (seen + shape) * np.log1p((due - seen) / (seen + shape))
    )
    tail = np.full(len(count), groups.predictor.shares.tails[groups.kind])
    tail[over] += clump_tail.py_func(usual[over], dispersion[over])  # type: ignore[attr-defined]
    scale = np.sqrt(tail)
    return np.arcsinh(scale * np.sqrt(np.maximum(squares, 0.0))) / scale


def _score_fall(groups: Groups, expected: Expectation, period: _Period) -> np.ndarray:
    """Score a shortfall of the sum, counted in typical rows, which joins the evidence of fewer and of smaller ones."""
    typical = ratio(expected.total, expected.n_rows, 0.0)
    count = np.clip(ratio(groups.sum(period.sums), typical, np.inf), 0.0, expected.n_rows)
    dispersion = ratio(groups.sum_variance(expected), expected.total * typical, 1.0)
    return _score_counts(groups, expected._replace(dispersion=dispersion), count)


def _score_values(
    groups: Groups, expected: Expectation, counts: np.ndarray, sums: np.ndarray, due: np.ndarray
) -> np.ndarray:
    """Score the sum of the values that came against that of as many usual ones."""
    cells, sizes = expected.cells, ratio(np.maximum(np.abs(sums), np.abs(due)), counts, 0.0)
    floors = sizes / np.maximum(1.0 / FLAT_SPREAD, cells.fineness * sizes)
    deviations = np.maximum(cells.spread, floors) * np.sqrt(counts)
    distances = ratio(
        np.abs(groups.sum(sums - due)),
        np.sqrt(groups.variance(deviations, groups.predictor.amounts.correlation)),
        0.0,
    )
    tail = ratio(groups.sum(cells.tail * deviations), groups.sum(deviations), 1.0)
    tail = np.where(tail > 0, tail, 1.0)
    return np.sqrt(np.log1p(np.minimum(distances, 1 / ROUNDING) ** 2 * tail) / tail)


def _highest(scores: np.ndarray, among: np.ndarray, top: int) -> np.ndarray:
    if len(among) > top > 0:
        among = among[scores[among] >= np.partition(scores[among], -top)[-top]]
    return among[np.argsort(-scores[among], kind="stable")[:top]]
