"""Feeds the predictive model, and keeps it level with the engine."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.calls import compiled_for
from tensorly_stream._compiled.lanes import aligned_zeros
from tensorly_stream._core.checks import check_real
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_CYCLES
from tensorly_stream._inputs.times import Timeline
from tensorly_stream.continuous.scoring import room, storage
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.kernel import ADVANCE, DONE, FULL, REWIND, Predictor, Rows, run
from tensorly_stream.continuous.scoring.values import LAST_STEP

_PREFIX = "scorer."
# Further equal values would teach a track nothing more.
_ENOUGH_ONES = 1000
_NO_RESULTS = np.empty((0, 0))


@cache
def _kernel() -> Callable[[Predictor], int]:
    return compiled_for(run, Predictor)


class Scorer:
    """Takes each row that has entered the engine.

    Rows are first offered, and then taken as far as the engine has got. If an exception comes between the two,
    the offer stands, and the next `catch_up` takes them.
    """

    def __init__(
        self, timeline: Timeline, cycles: list[float], n_modes: int, has_values: bool, averages: bool = False
    ) -> None:
        self.cycles, self._timeline = cycles, timeline
        self.predictor = Predictor(Calendar(timeline, cycles), n_modes, has_values, averages)
        room.start_tables(self.predictor)
        one = np.zeros((1, 2), np.int64), np.zeros((1, n_modes), np.uint32), np.zeros(1)
        self.predictor.rows = self._one = _rows(*one, _NO_RESULTS)
        self._views: Any = [array.reshape(-1).data for array in (*one, self.predictor.result)]
        #: The engine's count of arrivals before the rows on offer, if there are any, and their number.
        self._offer: tuple[int, int] | None = None

    @property
    def explanation(self) -> np.ndarray:
        """The score of the latest row, with the columns that explain it."""
        return self.predictor.result

    def offer(
        self,
        n_arrivals: int,
        times: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        results: np.ndarray | None,
    ) -> None:
        """Name the rows that are about to enter, and where to write their scores or explanations."""
        self.catch_up(n_arrivals)
        self.predictor.rows = _rows(times, indices, values, _NO_RESULTS if results is None else results)
        self._offer = n_arrivals, len(times)

    def catch_up(self, n_arrivals: int) -> float:
        """Take those of the rows on offer that have entered, and return the last score."""
        if self._offer is not None:
            predictor, (first, n_rows) = self.predictor, self._offer
            rows = predictor.rows
            rows.size = min(max(n_arrivals - first, 0), n_rows)
            while (status := _kernel()(predictor)) != DONE:
                if status == FULL:
                    room.make_room(predictor)
            self._offer = None
        if self.predictor.rows is not self._one:  # `Shortcut` writes its row there.
            self.predictor.rows = self._one
        return self._views[3][0]

    def learn(self, times: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Take rows that the engine is not given now."""
        self.offer(0, times, indices, values, None)
        self.catch_up(len(times))

    def go_to(self, clock: tuple[int, int], *, rewind: bool = False) -> None:
        """Let time pass, or put the clock back."""
        times = self._views[0]
        (times[0], times[1]), self.predictor.rows = clock, self._one
        self._one.size = REWIND if rewind else ADVANCE
        _kernel()(self.predictor)

    def take_values(self, n_ones: int) -> None:
        """Follow values from now on, after `n_ones` rows that each counted as 1. What was learnt of rates stays."""
        predictor, n_rows = self.predictor, min(n_ones, _ENOUGH_ONES)
        model = Scorer(self._timeline, [], 1, True)
        model.learn(np.zeros((n_rows, 2), np.int64), np.zeros((n_rows, 1), np.uint32), np.ones(n_rows))
        series, slots, learnt = predictor.series, predictor.slots, model.predictor
        tracks = aligned_zeros((len(series.rows), learnt.series.tracks.shape[1]))
        tracks[: series.size] = learnt.series.tracks[1]
        tracks[: series.size, LAST_STEP] = predictor.step
        means = np.zeros((len(slots.means), learnt.slots.means.shape[1]))
        with uninterrupted():
            series.tracks, slots.means, predictor.has_values = tracks, means, True
            predictor.amounts.every[:] = learnt.amounts.every

    def forget(self, mode: int, indices: np.ndarray) -> None:
        """Forget some labels, whose indices new ones will take."""
        room.forget(self.predictor.series, mode, indices)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta, arrays = storage.export(self.predictor)
        return {"cycles": self.cycles, "has_values": bool(self.predictor.has_values), **meta}, {
            _PREFIX + name: array for name, array in arrays.items()
        }

    @classmethod
    def restore(
        cls,
        meta: dict[str, Any],
        arrays: dict[str, np.ndarray],
        timeline: Timeline,
        sizes: list[int],
        has_values: bool,
        averages: bool,
    ) -> "Scorer":
        """Rebuild what `export` gave, trusting none of it."""
        cycles = [
            check_real(length, "a cycle", 1.0, np.finfo(float).max, above_low=True)
            for length in meta["cycles"]
        ]
        if len(cycles) > MAX_CYCLES or cycles != sorted(set(cycles)):
            raise ValueError("the cycles are not those of a season")
        scorer = cls(timeline, cycles, len(sizes), has_values or bool(meta.get("has_values")), averages)
        own = {
            name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)
        }
        storage.restore(scorer.predictor, meta, own, sizes)
        return scorer


def _rows(times: np.ndarray, indices: np.ndarray, values: np.ndarray, results: np.ndarray) -> Rows:
    rows = Rows()
    rows.times, rows.values = np.ascontiguousarray(times), np.ascontiguousarray(values)
    rows.indices, rows.results = np.ascontiguousarray(indices, np.uint32), results
    return rows
