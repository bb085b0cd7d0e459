"""A growing Poisson model. A slice's record is the counts that each component has been given in it."""

from dataclasses import dataclass
from itertools import starmap

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._core.kinds import POISSON
from tensorly_stream._numerics.tolerances import NEGLIGIBLE
from tensorly_stream.als.algebra import multiply, pad
from tensorly_stream.incremental.ledger import Ledger
from tensorly_stream.incremental.model import Settings
from tensorly_stream.losses import engine
from tensorly_stream.losses.cells import Cells, spans
from tensorly_stream.losses.merging import merging
from tensorly_stream.losses.poisson import PoissonFit, learn_strengths, random_shares
from tensorly_stream.losses.scores import gain
from tensorly_stream.losses.shares import Scales, cell_sums

# The sweeps in which spare components look for what is new in a batch, and those that place a new slice.
_SPARE_SWEEPS, _PLACING_SWEEPS = 15, 50
# The share of the new counts that is handed out at random, before the old components have had their say.
_START = 0.05


@dataclass(frozen=True)
class CountLedger(Ledger):
    """In a review, the new cells get spare components too.

    One that differs more from all others than two old ones do from each other takes the place that merging those
    two sets free.
    """

    kind = POISSON

    @staticmethod
    def record_size(settings: Settings) -> int:
        return settings.rank

    @staticmethod
    def shared_shapes(settings: Settings, order: int) -> dict[str, tuple[tuple[int, ...], float | None]]:
        return {"weights": ((settings.rank,), 0), "weights_age": ((), 0), "strengths": ((order,), NEGLIGIBLE)}

    @property
    def _weights(self) -> np.ndarray:
        return self.shared["weights"] * np.exp(self.shared["weights_age"] - self.age)

    def _sums(self, used: list[np.ndarray], width: int) -> np.ndarray:
        return pad(
            np.concatenate([np.multiply(*self.read(mode, rows)) for mode, rows in enumerate(used)]), width
        )

    def _known_rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        return self._solved(mode, np.multiply(*self.read(mode, rows)))

    def _solved(self, mode: int, sums: np.ndarray) -> np.ndarray:
        return Scales.of(self._weights, self.shared["strengths"]).rows(mode, sums)

    def _written(self, sums: np.ndarray, fit: PoissonFit) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        rank = self.settings.rank
        shared = {
            "weights": fit.weights[:rank],
            "weights_age": np.array(self.age),
            "strengths": fit.strengths,
        }
        return sums[:, :rank], shared

    def _first(self, fit: PoissonFit, cells: Cells) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return self._written(fit.sums, fit)

    def _next(
        self, cells: Cells, rng: np.random.Generator, review: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        settings, rank, strengths = self.settings, self.settings.rank, self.shared["strengths"]
        places, size = spans(cells.used), padded(rank + rank // 2 + 1) if review else rank
        past = self._sums(cells.used, padded(size)), pad(self._weights[None], padded(size))[0]
        start = _START * random_shares(cells, size, rng)
        if review:
            trial = PoissonFit(places, start, size, strengths, past)
            for _ in range(_SPARE_SWEEPS):
                trial.sweep(cells)
            everywhere, held = spans(self.all_rows()), self.among_all(cells.used)
            sums = self._sums(self.all_rows(), padded(size))
            sums[held] = trial.sums
            mix = merging(sums, everywhere, size, rank)
            sums, past = multiply(sums, mix), (past[0] @ mix, past[1] @ mix)
            # A spare component that was merged away would only blur an old one.
            start = np.where(past[1] > 0, start @ mix, trial.shares @ mix)
        fit = PoissonFit(places, start, rank, strengths, past)
        engine.converge(fit, cells, settings.most_sweeps, settings.fine_tol)
        if not review:
            return self._written(fit.sums, fit)
        sums[held] = fit.sums
        learn_strengths(fit.strengths, sums, everywhere, fit.weights)
        return self._written(sums, fit)

    def score(self, cells: Cells) -> float:
        column_sums = np.array(
            [self.rows(mode, rows).sum(axis=0) for mode, rows in enumerate(self.all_rows())]
        )
        return gain(cells, list(starmap(self.rows, enumerate(cells.used))), column_sums)

    def _placed(self, cells: Cells, mode: int) -> np.ndarray:
        rows = pad(np.concatenate(list(starmap(self.rows, enumerate(cells.used)))))
        span, rank = spans(cells.used)[mode], self.settings.rank
        rows[span, :rank] = self._solved(mode, self._weights[None])
        for _ in range(_PLACING_SWEEPS):
            rows[span, :rank] = self._solved(mode, cells.total(cell_sums, rows)[0][span, :rank])
        return rows[span, :rank]
