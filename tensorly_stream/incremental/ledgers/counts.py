"""A growing Poisson model. A slice's sums are the counts that each component has been given in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._core.archive import take_array
from tensorly_stream._core.kinds import POISSON
from tensorly_stream._numerics.tolerances import NEGLIGIBLE
from tensorly_stream.incremental.ledgers.files import SavedArrays, SumsPart
from tensorly_stream.incremental.ledgers.ledger import Learnt, Ledger
from tensorly_stream.incremental.ledgers.records import Records
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models.algebra import multiply, pad, reciprocal
from tensorly_stream.models.cells import Cells, PackedCells, spans
from tensorly_stream.models.poisson.fit import EarlierCounts, PoissonFit, learn_strengths, random_shares
from tensorly_stream.models.poisson.merging import merging
from tensorly_stream.models.poisson.shares import Scales, cell_sums
from tensorly_stream.models.scores import gain

# The sweeps in which spare components look for what is new, and those that place a new slice.
_SPARE_SWEEPS = 15
_PLACING_SWEEPS = 20
# A review has at least this many spare components for each of the model's.
_SPARE_SHARE = 0.25
# The share of the counts that is handed out at random, before the old components have had their say.
_START = 0.02


@dataclass(frozen=True)
class CountLedger(Ledger):
    """See `Ledger` for the methods without a description.

    A thorough review adds spare components, sweeps, and merges back to the rank. So a spare one that differs more from
    all others than two old ones do from each other takes the place that merging those two sets free.
    """

    kind = POISSON

    @staticmethod
    def widths(rank: int) -> tuple[int, int]:
        return 0, rank

    def score(self, cells: Cells) -> float:
        column_sums = np.array([factor.sum(axis=0) for factor in self.factors()])
        return gain(cells, [self.rows(mode, rows) for mode, rows in enumerate(cells.used)], column_sums)

    @property
    def _weights(self) -> np.ndarray:
        return self.shared["weights"] * np.exp(self.shared["weights_age"] - self.age)

    def _solved(self, mode: int, sums: np.ndarray) -> np.ndarray:
        return Scales.of(self._weights, self.shared["strengths"], self.fixed).rows(mode, sums)

    def _known_rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        if mode in self.fixed:
            return take_rows(self.fixed[mode], rows)
        return self._solved(mode, self.records[mode].faded_sums(rows, self.age))

    def _products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        records = self.records[mode]
        size = self.shape[mode]
        products = records.sums[:size] @ (self._solved(mode, np.eye(len(vector))) @ vector)
        return products * np.exp(records.ages[:size] - self.age) if self.age else products

    def _stacked_rows(self, cells: Cells) -> np.ndarray:
        return pad(np.concatenate([self._known_rows(mode, rows) for mode, rows in enumerate(cells.used)]))

    def sums_of(self, cells: Cells) -> np.ndarray:
        return cells.total(cell_sums, self._stacked_rows(cells))[0][:, : self.settings.rank]

    def _placed(self, cells: Cells, mode: int) -> np.ndarray:
        rank = self.settings.rank
        rows = self._stacked_rows(cells)
        span = spans(cells.used)[mode]
        rows[span, :rank] = self._solved(mode, self._weights[None])
        for _ in range(_PLACING_SWEEPS):
            rows[span, :rank] = self._solved(mode, cells.total(cell_sums, rows)[0][span, :rank])
        return rows[span, :rank]

    def is_swamped_by(self, cells: PackedCells) -> bool:
        return bool(cells.values.sum() > self._weights.sum())

    def _learnt(
        self, sums: np.ndarray, weights: np.ndarray, strengths: np.ndarray, errors: list[float]
    ) -> Learnt:
        rank = self.settings.rank
        shared = {"weights": weights[:rank].copy(), "weights_age": np.array(self.age), "strengths": strengths}
        return Learnt(np.zeros((len(sums), 0)), sums[:, :rank].copy(), shared, errors)

    def learnt_from_factors(self, factors: Sequence[np.ndarray]) -> Learnt:
        totals = [factor.sum(axis=0) for factor in factors]
        weights = np.prod(totals, axis=0)
        sums = [factor * (weights * reciprocal(total)) for factor, total in zip(factors, totals, strict=True)]
        return self._learnt(np.concatenate(sums), weights, np.full(len(factors), NEGLIGIBLE), [])

    def learnt_from_fit(self, fit: PoissonFit, cells: Cells, errors: list[float]) -> Learnt:
        # A fit that its callback has stopped early may still have spare components.
        fit.merge(self.settings.rank)
        return self._learnt(fit.sums, fit.weights, fit.strengths, errors)

    def update(self, cells: Cells, rng: np.random.Generator) -> Learnt:
        rank = self.settings.rank
        past = EarlierCounts(pad(self.sums(cells.used)), pad(self._weights[None])[0])
        fit = self._fit(cells, self._random_shares(cells, rank, rng), rank, past)
        errors = self._converge(fit, cells, is_thorough=False)
        return self._learnt(fit.sums, fit.weights, fit.strengths, errors)

    def review(self, cells: Cells, rng: np.random.Generator, is_thorough: bool) -> tuple[Learnt, np.ndarray]:
        rank = self.settings.rank
        has_spares = is_thorough and not self.fixed
        size = padded(rank + 1 + int(_SPARE_SHARE * rank)) if has_spares else rank
        everywhere = spans(self.all_rows())
        at_hand = self._among_all(cells)
        retired = pad(self.retired_sums(), padded(size))
        shares = self._random_shares(cells, size, rng)
        shares[:, :rank] += np.maximum(self.sums(cells.used) - retired[at_hand, :rank], 0.0)

        def fit_from(shares: np.ndarray, size: int) -> PoissonFit:
            return self._fit(
                cells, shares, size, EarlierCounts(retired[at_hand], retired[everywhere[0]].sum(axis=0))
            )

        if has_spares:
            trial = fit_from(shares, size)
            for _ in range(_SPARE_SWEEPS):
                trial.sweep(cells)
            mix = merging(retired + self.spread(trial.shares, cells), everywhere, size, rank)
            shares = multiply(trial.shares, mix)
            retired = multiply(retired, mix)
        fit = fit_from(shares, rank)
        errors = self._converge(fit, cells, is_thorough)
        sums = retired + self.spread(fit.shares, cells)
        learn_strengths(fit.strengths, sums, everywhere, fit.weights)
        return self._learnt(sums, fit.weights, fit.strengths, errors), retired[:, :rank]

    def _fit(self, cells: Cells, shares: np.ndarray, size: int, past: EarlierCounts) -> PoissonFit:
        return PoissonFit(cells.used, shares, size, self.shared["strengths"], past, self.fixed)

    def _random_shares(self, cells: Cells, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return a start for new rows and for spare components.

        An old component's part never outweighs its past, or one huge count would take over them all.
        """
        shares = _START * random_shares(cells, size, rng)
        drawn = shares[: len(cells.used[0])].sum(axis=0)
        weights = pad(self._weights[None], shares.shape[1])[0]
        is_swamped = (weights > 0) & (weights < drawn)
        shares[:, is_swamped] *= weights[is_swamped] / drawn[is_swamped]
        return shares

    @staticmethod
    def saved_sums(rank: int) -> dict[str, SumsPart]:
        return {"counts": SumsPart(slice(rank), 0)}

    @staticmethod
    def saved_shared(rank: int, order: int) -> dict[str, tuple[tuple[int, ...], float | None]]:
        return {"weights": ((rank,), 0), "weights_age": ((), 0), "strengths": ((order,), NEGLIGIBLE)}

    @classmethod
    def from_format_2(
        cls, settings: Settings, order: int, arrays: SavedArrays
    ) -> tuple[list[Records], dict[str, np.ndarray]]:
        """A record there has the counts of the `rank` components, those of a finer summary of them, and its age."""
        rank = settings.rank
        n_both = rank + settings.summary_rank
        records = []
        for mode in range(order):
            old = take_array(arrays, f"mode{mode}_records", np.float64, (None, n_both + 1), 0)
            records.append(Records(np.zeros((len(old), 0)), old[:, :rank].copy(), old[:, -1].copy()))
        forms = cls.saved_shared(n_both, order)
        shared = {name: take_array(arrays, name, np.float64, *form) for name, form in forms.items()}
        return records, shared | {"weights": shared["weights"][:rank].copy()}
