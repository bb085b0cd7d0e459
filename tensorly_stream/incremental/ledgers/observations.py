"""A growing model of the observed cells alone. A slice's sums are its normal equations, and what sets its level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._numerics.randomness import Random
from tensorly_stream._numerics.tolerances import VANISHED
from tensorly_stream.incremental.ledgers.files import SavedArrays, SumsPart
from tensorly_stream.incremental.ledgers.ledger import Learnt, Ledger
from tensorly_stream.incremental.ledgers.records import Records
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models.algebra import hadamard, reciprocal
from tensorly_stream.models.cells import Cells, spans
from tensorly_stream.models.missing.fit import MissingFit
from tensorly_stream.models.missing.posterior import CERTAIN, FREE, HELD, Posterior
from tensorly_stream.models.missing.priors import SHARED
from tensorly_stream.models.missing.sums import ERROR, N_CELLS, line_of, n_pairs, row_length
from tensorly_stream.models.scores import negative_rmse

# The noise variance of a past that is given as factors, as a share of its mean square.
_GIVEN_NOISE = 0.01


@dataclass(frozen=True)
class ObservationLedger(Ledger):
    """See `Ledger` for the methods without a description, and `models.missing` for the model."""

    kind = MISSING

    @staticmethod
    def widths(rank: int) -> tuple[int, int]:
        return rank, row_length(rank)

    def score(self, cells: Cells) -> float:
        return negative_rmse(
            cells, np.concatenate([self.rows(mode, rows) for mode, rows in enumerate(cells.used)])
        )

    @property
    def misfit(self) -> float:
        """The noise variance of a typical cell. The relative error would also follow how strong the patterns are."""
        return float(np.prod(self.shared["noise_errors"] / self.shared["noise_cells"]))

    def _known_rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        if mode in self.fixed:
            return take_rows(self.fixed[mode], rows)
        means = take_rows(self.records[mode].means, rows)
        return np.where(self._is_seen(mode, rows)[:, None], means, self.shared["centres"][mode])

    def _is_seen(self, mode: int, rows: np.ndarray) -> np.ndarray:
        return take_rows(self.records[mode].sums[:, N_CELLS], rows) > 0

    def _products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        records = self.records[mode]
        products = records.means[: self.shape[mode]] @ vector
        zeros = np.flatnonzero(products == 0)  # The slices without cells are among these.
        products[zeros] = self._known_rows(mode, zeros) @ vector
        return products

    def sums_of(self, cells: Cells) -> np.ndarray:
        return self._resumed(cells.used, self.sums(cells.used), self.rng()).sums(cells)

    def _placed(self, cells: Cells, mode: int) -> np.ndarray:
        fit = self._resumed(cells.used, self.sums(cells.used), self.rng())
        for other, rows in enumerate(cells.used):
            if (
                other != mode and other not in self.fixed
            ):  # A cell with another unknown label counts for nothing.
                fit.posterior.sent[fit.spans[other]][~self._is_seen(other, rows)] = 0.0
        return fit.place(cells, mode)

    def learnt_from_factors(self, factors: Sequence[np.ndarray]) -> Learnt:
        rank = self.settings.rank
        grams = [factor.T @ factor for factor in factors]
        noises = np.ones(len(factors))
        noises[-1] = max(_GIVEN_NOISE * hadamard(grams).sum() / np.prod(self.shape, dtype=float), VANISHED)
        parts = []
        for mode, factor in enumerate(factors):
            gram = hadamard([own / noise for own, noise in zip(grams, noises, strict=True)], mode)
            sums = np.zeros((len(factor), row_length(rank)))
            sums[:, : n_pairs(rank)] = gram[np.tril_indices(rank)]
            sums[:, line_of(rank)] = factor @ gram
            # As one cell, so that the real ones decide the noise.
            sums[:, ERROR] = noises[mode]
            sums[:, N_CELLS] = 1.0
            parts.append(sums)
        alive = (hadamard(grams).diagonal() > VANISHED).astype(float)
        shared = {
            "alive": alive,
            "centres": np.array([factor.mean(axis=0) for factor in factors]) * alive,
            "covariances": np.array([np.diag(np.square(factor).mean(axis=0) * alive) for factor in factors]),
            "noise_cells": np.full(len(factors), SHARED),
            "noise_errors": SHARED * noises,
            "shares_noise": np.array(1.0),
            "n_cells": np.array(np.prod(self.shape, dtype=float)),
        }
        return Learnt(np.concatenate(factors) * alive, np.concatenate(parts), shared, [])

    def learnt_from_fit(self, fit: MissingFit, cells: Cells, errors: list[float]) -> Learnt:
        fit.widen()
        return Learnt(fit.rows(), fit.sums(cells), _shared(fit), errors)

    def update(self, cells: Cells, rng: np.random.Generator) -> Learnt:
        past = self.sums(cells.used)
        fit = self._resumed(cells.used, past, rng)
        fit.past = past
        errors = self._converge(fit, cells, is_thorough=False)
        return Learnt(fit.rows(), past + fit.sums(cells), self.shared, errors)

    def review(self, cells: Cells, rng: np.random.Generator, is_thorough: bool) -> tuple[Learnt, np.ndarray]:
        retired = self.retired_sums()
        at_hand = self._among_all(cells)
        fit = self._resumed(cells.used, self.sums(cells.used), rng)
        fit.learns = True
        if self.retired:
            fit.past = retired[at_hand]
            fit.posterior.scouts.is_immortal = True
        else:
            fit.balance()
        if is_thorough:
            fit.scout()
        errors = self._converge(fit, cells, is_thorough)
        sums = retired + self.spread(fit.sums(cells), cells)
        if not self.retired:
            return Learnt(self.spread(fit.rows(), cells), sums, _shared(fit), errors), retired
        # The sweeps have learnt the priors from the rows at hand alone.
        means = np.concatenate([self._known_rows(mode, rows) for mode, rows in enumerate(self.all_rows())])
        means[at_hand] = fit.rows()
        is_seen = sums[:, N_CELLS] > 0
        means[~is_seen] = 0.0
        used = [np.flatnonzero(is_seen[span]) for span in spans(self.all_rows())]
        whole = _recalled(self.settings, used, means[is_seen], sums[is_seen], _shared(fit), rng, learns=True)
        return Learnt(means, sums, _shared(whole), errors), retired

    def _resumed(self, used: Sequence[np.ndarray], sums: np.ndarray, rng: np.random.Generator) -> MissingFit:
        """Return a fit of the rows `used`, which have these sums. The modes with the most new rows go first."""
        means = np.concatenate([self._known_rows(mode, rows) for mode, rows in enumerate(used)])
        fit = _recalled(self.settings, used, means, sums, self.shared, rng, learns=False)
        fit.modes.sort(key=lambda mode: np.mean(sums[fit.spans[mode], N_CELLS] > 0))
        return fit

    @staticmethod
    def saved_sums(rank: int) -> dict[str, SumsPart]:
        return {
            "grams": SumsPart(slice(n_pairs(rank)), None),
            "targets": SumsPart(line_of(rank), None),
            "errors": SumsPart(ERROR, 0),
            "counts": SumsPart(N_CELLS, 0),
        }

    @staticmethod
    def saved_shared(rank: int, order: int) -> dict[str, tuple[tuple[int, ...], float | None]]:
        return {
            "alive": ((rank,), 0),
            "centres": ((order, rank), None),
            "covariances": ((order, rank, rank), None),
            "noise_cells": ((order,), VANISHED),
            "noise_errors": ((order,), math.ulp(0.0)),
            "shares_noise": ((), 0),
            "n_cells": ((), 0),
        }

    @classmethod
    def from_format_2(
        cls, settings: Settings, order: int, arrays: SavedArrays
    ) -> tuple[list[Records], dict[str, np.ndarray]]:
        rank = settings.rank
        noise_cells, noise_errors = take_array(
            arrays, "noise_priors", np.float64, (order, 2), VANISHED
        ).T.copy()
        renamed = {
            **arrays,
            "noise_cells": noise_cells,
            "noise_errors": noise_errors,
            "shares_noise": np.array(0.0),
        }
        forms = cls.saved_shared(rank, order)
        shared = {name: take_array(renamed, name, np.float64, *form) for name, form in forms.items()}
        shared["centres"] = shared["centres"] * shared["alive"]
        return [_records_of_format_2(arrays, mode, shared) for mode in range(order)], shared


def _records_of_format_2(arrays: SavedArrays, mode: int, shared: dict[str, np.ndarray]) -> Records:
    """Convert a mode's records. There, `G` has no variances, and its diagonal with them stands apart."""
    alive = shared["alive"]
    rank = len(alive)
    lengths = {"level": 1, "means": rank, "variances": rank, "gram": n_pairs(rank), "target": rank}
    lengths |= {"square": 1, "diagonal": rank, "count": 1, "age": 1}
    table = take_array(arrays, f"mode{mode}_records", np.float64, (None, sum(lengths.values())))
    old = dict(zip(lengths, np.hsplit(table, np.cumsum(list(lengths.values()))[:-1]), strict=True))
    lines, columns = np.tril_indices(rank)
    gram = old["gram"].copy()
    gram[:, lines == columns] = old["diagonal"]
    level = old["level"][:, 0]
    count = old["count"][:, 0] * (level > 0)
    error = (shared["noise_cells"][mode] + count) * reciprocal(level) - shared["noise_errors"][mode]
    sums = np.zeros((len(table), row_length(rank)))
    sums[:, : n_pairs(rank)] = gram * alive[lines] * alive[columns]
    sums[:, line_of(rank)] = old["target"] * alive
    sums[:, ERROR] = np.maximum(error, 0.0)
    sums[:, N_CELLS] = count
    return Records(old["means"] * alive, sums, old["age"][:, 0].copy())


def _shared(fit: MissingFit) -> dict[str, np.ndarray]:
    """Return a fit's priors, with zeros for the lanes that are not alive."""
    posterior = fit.posterior
    priors = fit.posterior.priors
    rank = posterior.n_lanes
    alive = posterior.scouts.alive[0, :rank].copy()
    return {
        "alive": alive,
        "centres": fit.unseen_rows(),
        "covariances": priors.by_mode()[:, :rank, :rank] * alive * alive[:, None],
        "noise_cells": priors.noise_cells.copy(),
        "noise_errors": priors.noise_errors.copy(),
        "shares_noise": np.array(float(priors.shares_noise)),
        "n_cells": np.array(posterior.counts[fit.spans[0]].sum()),
    }


def _recalled(
    settings: Settings,
    used: Sequence[np.ndarray],
    means: np.ndarray,
    sums: np.ndarray,
    shared: dict[str, np.ndarray],
    rng: np.random.Generator,
    learns: bool,
) -> MissingFit:
    """Return a fit whose rows have these means, and the covariances and levels that follow from their sums."""
    rank = settings.rank
    posterior = Posterior(len(means), len(used), rank, rank, settings.non_negative is True, Random(rng))
    priors = posterior.priors
    posterior.means[:, :rank] = means
    posterior.n_cells = float(shared["n_cells"])
    posterior.scouts.alive[0, :rank] = shared["alive"] > 0
    priors.centres[:, :rank] = shared["centres"]
    priors.by_mode()[:, :rank, :rank] = shared["covariances"]
    priors.noise_cells[:] = shared["noise_cells"]
    priors.noise_errors[:] = shared["noise_errors"]
    priors.shares_noise = bool(shared["shares_noise"])
    squares = shared["centres"] ** 2 + shared["covariances"].diagonal(axis1=1, axis2=2)
    posterior.lead = int(squares.prod(axis=0).argmax())
    fit = MissingFit(used, posterior)
    fit.learns = learns
    for mode in range(len(used)):
        is_fixed = mode in settings.fixed_modes
        posterior.holds[mode] = CERTAIN if is_fixed else HELD
        fit.recall(sums, mode)
        posterior.holds[mode] = CERTAIN if is_fixed else FREE
    return fit
