"""The strangest cells of the latest period, and the explanations of rows' scores."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import xlogy

from tensorly_stream.continuous.forecasts import labelled, modes_of
from tensorly_stream.continuous.scoring import kernel, outlook, totals
from tensorly_stream.continuous.scoring.constants import FLAT_SPREAD, LEAST_RATE, ROUNDING
from tensorly_stream.continuous.scoring.kernel import RATE, REASONS, VALUE
from tensorly_stream.continuous.scoring.totals import Expectation, Groups, ratio
from tensorly_stream.continuous.stream import Stream


def explained(results: np.ndarray, modes: list[Any], index: Any) -> pd.DataFrame:
    """Return the table of ``partial_fit_score(explain=True)``, from the kernel's results."""
    is_scored = ~np.isnan(results[:, kernel.SCORE])
    reasons, kinds = (
        np.where(is_scored, results[:, column], -1).astype(np.int8) for column in (kernel.REASON, kernel.KIND)
    )
    by = np.fromiter([tuple(modes), *zip(modes), (), None], object)
    columns = {
        "score": results[:, kernel.SCORE],
        "reason": pd.Categorical.from_codes(reasons, pd.Index(REASONS)),
        "by": by[kinds],
        "observed": np.where(is_scored, results[:, kernel.OBSERVED], np.nan),
        "expected": np.where(is_scored, results[:, kernel.EXPECTED], np.nan),
    }
    return pd.DataFrame(columns, index)


def strangest(stream: Stream, top: int, by: Any) -> pd.DataFrame:
    """Return the table of `ContinuousCP.anomalies`."""
    predictor, modes, clock = stream.feeder.predictor(), modes_of(stream, by), stream.engine.clock
    times, indices, values = stream.engine.records(since=stream.engine.layout.n_periods - 1)
    positions, cells, of_row = _cells(predictor, indices)
    groups = Groups(predictor, positions, cells, modes)
    expected = groups.expect(clock, 0)
    counts, sums = (np.bincount(of_row, weights, len(cells)).astype(float) for weights in (None, values))
    count, observed, forecast = groups.sum(counts), groups.sum(sums), expected.total

    scores = np.zeros((3, len(count)))
    scores[0] = expected.own.peak
    if not stream.averages:
        scores[1] = _score_counts(groups, expected, count, modes)
    due = counts
    if predictor.has_values:
        is_second = _is_in_clock_step(stream, times)
        due = np.where(is_second, expected.cells.second_value[of_row], expected.cells.first_value[of_row])
        due = np.bincount(of_row, np.where(positions[of_row] < 0, values, due), len(cells))
        scores[2] = _score_values(groups, expected, counts, sums, due)
    is_listed = (count > 0) | (expected.n_rows >= LEAST_RATE)
    if stream.averages:
        n_cells, is_listed = groups.sum((counts > 0).astype(float)), count > 0
        observed, forecast = (ratio(groups.sum(ratio(x, counts, 0.0)), n_cells, 0.0) for x in (sums, due))
    has_basis = predictor.shares.tick and (clock[0] - 1, clock[1]) >= (
        predictor.start_lap,
        predictor.start_phase,
    )
    score = scores.max(axis=0)
    best = _highest(score, np.flatnonzero(is_listed & bool(has_basis)), top)
    reasons = np.choose(scores[:, best].argmax(axis=0), [expected.own.reason[best].astype(int), RATE, VALUE])
    columns = {"observed": observed[best], "expected": forecast[best], "score": score[best]}
    reason = pd.Categorical.from_codes(reasons, pd.Index(REASONS))
    return labelled(stream, modes, groups.indices[best], [*columns.items(), ("reason", reason)])


def _cells(predictor: kernel.Predictor, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positions and indices of the cells that are remembered or have rows, and the cell of each row."""
    (positions, cells), found = totals.remembered(predictor), outlook.find(predictor, indices)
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
    return ago <= outlook.position_of(stream.feeder.predictor(), (lap, phase)) + ROUNDING


def _to_score(squares: np.ndarray, tail: Any) -> np.ndarray:
    return np.sqrt(np.log1p(np.maximum(squares, 0.0) * tail) / tail)


def _score_counts(groups: Groups, expected: Expectation, count: np.ndarray, modes: list[int]) -> np.ndarray:
    """Score an excess as rows are scored. A shortfall takes the negative binomial deviance, since a count that
    varies a lot still seldom stops.
    """
    tails, squares = groups.predictor.shares.tails, np.zeros(len(count))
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
    kind = 0 if groups.are_cells or len(modes) > 1 else 1 + modes[0] if modes else -1
    return _to_score(squares, tails[kind])


def _score_values(
    groups: Groups, expected: Expectation, counts: np.ndarray, sums: np.ndarray, due: np.ndarray
) -> np.ndarray:
    """Score the sum of the values that came against that of as many usual ones."""
    cells, sizes = expected.cells, ratio(np.maximum(np.abs(sums), np.abs(due)), counts, 0.0)
    deviations = np.where(cells.spread > ROUNDING * sizes, cells.spread, FLAT_SPREAD * sizes) * np.sqrt(
        counts
    )
    distances = ratio(
        np.abs(groups.sum(sums - due)),
        np.sqrt(groups.variance(deviations, groups.predictor.correlation)),
        0.0,
    )
    tail = ratio(groups.sum(cells.tail * deviations), groups.sum(deviations), 1.0)
    return _to_score(np.minimum(distances, 1 / ROUNDING) ** 2, np.where(tail > 0, tail, 1.0))


def _highest(scores: np.ndarray, among: np.ndarray, top: int) -> np.ndarray:
    if len(among) > top > 0:
        among = among[scores[among] >= np.partition(scores[among], -top)[-top]]
    return among[np.argsort(-scores[among], kind="stable")[:top]]
