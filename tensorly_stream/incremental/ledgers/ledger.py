"""How the Poisson and the missing-cells models grow.

Both solve a row from *sums* over its cells, but sums that were taken at early factors cannot be corrected later. So
the latest entries are kept in a `EntryStore`, and a batch gets one of three treatments, by how much is new:

======== ============================== ====================================================================
Update   Any batch                      Sweeps over its cells alone; the sums stand for all earlier ones
Review   A tenth of the store is new    Sweeps over the store from the factors as they are; patterns may come
Fit      The store has grown by half    A static fit of the store, from scratch
======== ============================== ====================================================================

So over time, an entry costs a fixed number of sweeps. Entries that the store has no room for, on a cluster too,
are *retired*: only their sums remain. A model that has any is never fitted from scratch again.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._core.kinds import MISSING
from tensorly_stream.incremental.ledgers import files
from tensorly_stream.incremental.ledgers.files import Arrays, Saved
from tensorly_stream.incremental.ledgers.records import Records, Write, by_mode, take_rows
from tensorly_stream.incremental.ledgers.store import EntryStore
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models import engine
from tensorly_stream.models.cells import Cells, PackedCells, spans
from tensorly_stream.models.progress import Sweeper
from tensorly_stream.models.squared.algebra import hadamard, normalize
from tensorly_stream.models.squared.options import Init

#: The most entries that the store holds after a review.
STORE_SIZE = 2**20
# What is new, as shares of the store added up over the batches, when a review and when a fit is due.
_REVIEW_AT = 0.1
_FIT_AT = 0.4
# What a call costs whatever its size, in cells. A store of a few times this is reviewed in every call.
_CALL = 256
# The least share of a window that a call counts as new.
_LEAST_NEWS = 0.01


class Learnt(NamedTuple):
    """What sweeps have found. Rows are stacked, and laid out as in `Records`."""

    means: np.ndarray
    sums: np.ndarray
    shared: dict[str, np.ndarray]
    errors: list[float]


@dataclass(frozen=True)
class Ledger(ABC):
    """A record for each slice, a few small arrays that belong to the whole model, and the latest entries."""

    kind: ClassVar[str]

    settings: Settings
    shape: tuple[int, ...]
    records: list[Records]
    #: Empty until there has been a cell.
    shared: dict[str, np.ndarray]
    store: EntryStore
    #: The component that each column of the factors shows. It keeps a pattern in its place when a fit starts anew.
    columns: np.ndarray
    #: For each mode, the part of the sums that comes from retired entries. Empty while there are none.
    retired: list[Records] = field(default_factory=list)
    #: The factors of the fixed modes.
    fixed: dict[int, np.ndarray] = field(default_factory=dict)
    #: With `n_updates`, it seeds each update, so a refused call uses up no random numbers.
    seed: int = 0
    n_updates: int = 0
    #: Minus the log of what forgetting has left of the first values.
    age: float = 0.0
    #: What has been new since the last review, and since the last fit.
    unreviewed: float = 0.0
    unfitted: float = 0.0
    #: The relative error after each sweep of the last call, over the cells that it swept.
    errors: tuple[float, ...] = ()

    @staticmethod
    @abstractmethod
    def widths(rank: int) -> tuple[int, int]:
        """Return the lengths of a record's means and of its sums."""

    @abstractmethod
    def score(self, cells: Cells) -> float:
        """Return how well the model accounts for held-out cells."""

    @abstractmethod
    def _known_rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Return factor rows in the model's own order of components, once there has been a cell."""

    @abstractmethod
    def _products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        """Return all such rows times a vector."""

    @abstractmethod
    def _placed(self, cells: Cells, mode: int) -> np.ndarray:
        """Return rows in that order for the used slices of `mode`, taken as new ones."""

    @abstractmethod
    def _of_factors(self, factors: Sequence[np.ndarray]) -> Learnt:
        """Return all rows of a model that has seen just these factors' tensor."""

    @abstractmethod
    def _of_fit(self, fit: Any, cells: Cells, errors: list[float]) -> Learnt:
        """Return the rows `cells.used` of a finished static fit."""

    @abstractmethod
    def _update(self, cells: Cells, rng: np.random.Generator) -> Learnt:
        """Return the rows `cells.used` after these further cells."""

    @abstractmethod
    def _review(self, cells: Cells, rng: np.random.Generator, is_thorough: bool) -> tuple[Learnt, np.ndarray]:
        """Fit the retired sums and these cells. Return all rows, and the retired sums under the new components."""

    @abstractmethod
    def _sums_of(self, cells: Cells) -> np.ndarray:
        """Return what cells add to the sums of the rows `cells.used`, under the model as it is."""

    def _is_swamped_by(self, cells: PackedCells) -> bool:
        """Tell whether these cells outweigh all earlier ones, however few they are."""
        return False

    @classmethod
    def record_size(cls, settings: Settings) -> int:
        """Return how many numbers are kept for a slice."""
        return sum(cls.widths(settings.rank))

    @classmethod
    def empty(cls, settings: Settings, order: int) -> Self:
        """Return the model of a tensor without slices."""
        records = [Records.zeros(0, *cls.widths(settings.rank))] * order
        return cls(settings, (0,) * order, records, {}, EntryStore.empty(order), np.arange(settings.rank))

    @classmethod
    def of_factors(cls, settings: Settings, factors: Sequence[np.ndarray], rng: np.random.Generator) -> Self:
        """Return the model whose past is the tensor of these factors."""
        model = replace(
            cls.empty(settings, len(factors)),
            shape=tuple(map(len, factors)),
            fixed=engine.fixed_factors(factors, settings.options),
            seed=int(rng.integers(2**62)),
            unreviewed=_REVIEW_AT,
        )
        return model._with_all(model._of_factors(factors))._all_retired()

    @property
    def scales(self) -> np.ndarray:
        """The weights that go with `rows`."""
        return np.ones(self.settings.rank)

    @property
    def row_size(self) -> int:
        """How many numbers are kept for a slice."""
        return self.record_size(self.settings)

    def rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Return rows of a factor, not normalised. Those past the end are as of a slice without cells."""
        if mode in self.fixed:
            return take_rows(self.fixed[mode], rows)
        if not self.shared:
            return np.zeros((len(rows), self.settings.rank))
        return self._known_rows(mode, rows)[:, self.columns]

    def products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        """Return a whole factor times a vector, without a copy of its rows."""
        if mode in self.fixed or not self.shared:
            return self.rows(mode, np.arange(self.shape[mode])) @ vector
        return self._products(mode, vector[np.argsort(self.columns)])

    @cached_property
    def norms(self) -> list[np.ndarray]:
        """The norms of each factor's columns."""
        return [np.linalg.norm(factor, axis=0) for factor in self._factors()]

    def project(self, cells: Cells, mode: int, n_slices: int, first: int = 0) -> np.ndarray:
        """Return rows of the normalised factor for the slices of `mode` from `first` on, with all else as it is."""
        out = self.rows(mode, np.full(n_slices, self.shape[mode]))
        if self.shared and len(cells.used[mode]):
            out[cells.used[mode] - first] = self._placed(cells, mode)[:, self.columns]
        return np.divide(out, self.norms[mode], out=np.zeros_like(out), where=self.norms[mode] > 0)

    def step(
        self,
        cells: Cells,
        shape: tuple[int, ...],
        init: Init = "random",
        rng: np.random.Generator | None = None,
    ) -> tuple[Self, list[Write]]:
        """Return the next model, and the writes that make it valid. Only the first call has `init` and `rng`."""
        cells = cells.nearby(STORE_SIZE)
        model = replace(
            self,
            shape=shape,
            records=[records.with_room(size) for records, size in zip(self.records, shape, strict=True)],
            fixed=self.fixed or engine.fixed_factors(init, self.settings.options),
            n_updates=self.n_updates + 1,
            age=self.age - math.log(self.settings.forgetting),
            errors=(),
        )
        if rng is None:
            return model._taking(cells, self._rng())
        if len(cells.used[0]):
            model = model._fitted(cells, init, rng, is_first=True)._keeping(cells)
        return replace(model, seed=int(rng.integers(2**62))), []

    def refit(self, cells: Cells, shape: tuple[int, ...], kept: Sequence[np.ndarray]) -> Self:
        """Fit a window's cells alone. ``kept[mode][row]`` is the row's index until now, or -1 for a new slice."""
        news = max(_LEAST_NEWS, *(float(np.mean(rows < 0)) for rows in kept if len(rows)))
        model = replace(
            self,
            shape=shape,
            records=[records.taken(rows) for records, rows in zip(self.records, kept, strict=True)],
            retired=[],
            n_updates=self.n_updates + 1,
            unreviewed=self.unreviewed + news,
            unfitted=self.unfitted + news,
            errors=(),
        )
        if not len(cells.used[0]):
            return replace(
                model,
                records=[Records.zeros(size, *self.widths(self.settings.rank)) for size in shape],
                shared={},
            )
        if model._is_fit_due():
            return model._fitted(cells, model._restart(), self._rng())
        return model._reviewed(cells, self._rng(), is_thorough=model.unreviewed >= _REVIEW_AT)

    def _taking(self, cells: Cells, rng: np.random.Generator) -> tuple[Self, list[Write]]:
        """Give a batch its treatment."""
        if not len(cells.used[0]):
            return self, []
        if not self.shared:
            return self._fitted(cells, self._restart(), rng)._keeping(cells), []
        if not isinstance(cells, PackedCells):
            return self._all_retired()._reviewed(cells, rng)._all_retired(), []
        n_new = len(cells.values)
        n_old = max(self.store.n_entries, 1)
        model = replace(
            self,
            store=self.store.plus(cells, self.age),
            unreviewed=self.unreviewed + (n_new + _CALL) / (n_old + sum(self.shape)),
            unfitted=self.unfitted + n_new / n_old + self._is_swamped_by(cells),
        )
        if not model._is_fit_due() and model.unreviewed < _REVIEW_AT:
            return model._updated(cells, rng)
        model = replace(model, store=model.store.without_faded(self.age))
        held = model.store.cells(self.shape, self.kind == MISSING, self.age)
        model = (
            model._fitted(held, self._restart(), rng) if model._is_fit_due() else model._reviewed(held, rng)
        )
        return model._trimmed(), []

    def _is_fit_due(self) -> bool:
        return not self.shared or (self.unfitted >= _FIT_AT and not self.retired and not self.fixed)

    def _restart(self) -> Init:
        """Return the start of a fit other than the first."""
        if not self.fixed:
            return "random"
        return [
            self.fixed.get(mode, np.ones((size, self.settings.rank))) for mode, size in enumerate(self.shape)
        ]

    def _fitted(self, cells: Cells, init: Init, rng: np.random.Generator, is_first: bool = False) -> Self:
        """Return the static fit of these cells. The user's callback and progress bar follow only the first."""
        options = self.settings.options
        if not is_first:
            options = replace(options, n_iter_max=self.settings.most_sweeps, callback=None, verbose=False)
        fit = engine.start(cells, self.settings.rank, init, options, rng, return_errors=is_first)
        errors = engine.improve(fit, cells, self.shape, options, self.fixed, return_errors=True)
        learnt = self._of_fit(fit, cells, errors)
        whole = learnt._replace(
            means=self._spread(learnt.means, cells), sums=self._spread(learnt.sums, cells)
        )
        model = replace(
            self._with_all(whole), columns=np.arange(self.settings.rank), unreviewed=0.0, unfitted=0.0
        )
        if not self.shared:
            return model
        pairs = zip(normalize(self._factors())[1], normalize(model._factors())[1], strict=True)
        likeness = np.abs(hadamard([np.einsum("ir,is->rs", old, new) for old, new in pairs]))
        return replace(model, columns=linear_sum_assignment(likeness, maximize=True)[1])

    def _reviewed(self, cells: Cells, rng: np.random.Generator, is_thorough: bool = True) -> Self:
        learnt, retired = self._review(cells, rng, is_thorough)
        model = replace(self._with_all(learnt), unreviewed=0.0 if is_thorough else self.unreviewed)
        return model._with_retired(retired) if self.retired else model

    def _updated(self, cells: Cells, rng: np.random.Generator) -> tuple[Self, list[Write]]:
        learnt = self._update(cells, rng)
        changes = zip(
            self.records, cells.used, by_mode(learnt.means, learnt.sums, cells.used, self.age), strict=True
        )
        writes = [write for records, rows, new in changes for write in records.writes(rows, new)]
        return replace(self, shared=learnt.shared, errors=tuple(learnt.errors)), writes

    def _keeping(self, cells: Cells) -> Self:
        """Put the first cells into the store. A window's are kept by the estimator."""
        if self.settings.window is not None:
            return self
        if not isinstance(cells, PackedCells):
            return self._all_retired()
        return replace(self, store=self.store.plus(cells, self.age))._trimmed()

    def _trimmed(self) -> Self:
        """Retire the oldest entries, if the store has too many."""
        if self.store.n_entries <= STORE_SIZE:
            return self
        oldest, latest = self.store.split(STORE_SIZE)
        cells = oldest.cells(self.shape, self.kind == MISSING, self.age)
        retired = self._retired_sums() + self._spread(self._sums_of(cells), cells)
        return replace(self._with_retired(retired), store=latest)

    def _all_retired(self) -> Self:
        return replace(
            self._with_retired(self._sums(self.all_rows())), store=EntryStore.empty(len(self.shape))
        )

    def _with_all(self, learnt: Learnt) -> Self:
        records = by_mode(learnt.means, learnt.sums, self.all_rows(), self.age)
        return replace(self, records=records, shared=learnt.shared, errors=tuple(learnt.errors))

    def _with_retired(self, sums: np.ndarray) -> Self:
        return replace(self, retired=by_mode(np.zeros((len(sums), 0)), sums, self.all_rows(), self.age))

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.n_updates])

    def _converge(self, fit: Sweeper, cells: Cells, is_thorough: bool) -> list[float]:
        """Sweep as long as a fit does, or else as an update. Return the errors."""
        settings = self.settings
        tol = settings.options.tol if is_thorough else settings.fine_tol
        options = replace(
            settings.options, n_iter_max=settings.most_sweeps, tol=tol, callback=None, verbose=False
        )
        return engine.improve(fit, cells, self.shape, options, self.fixed, return_errors=True)

    def _factors(self) -> list[np.ndarray]:
        return [self.rows(mode, rows) for mode, rows in enumerate(self.all_rows())]

    def _sums(self, used: Sequence[np.ndarray]) -> np.ndarray:
        """Return some rows' sums, stacked."""
        return np.concatenate(
            [own.faded_sums(rows, self.age) for own, rows in zip(self.records, used, strict=True)]
        )

    def _retired_sums(self) -> np.ndarray:
        """Return all rows' retired sums, stacked."""
        if not self.retired:
            return np.zeros((sum(self.shape), self.records[0].sums.shape[1]))
        pairs = zip(self.retired, self.all_rows(), strict=True)
        return np.concatenate([own.faded_sums(rows, self.age) for own, rows in pairs])

    def all_rows(self) -> list[np.ndarray]:
        """Return each mode's indices."""
        return [np.arange(size) for size in self.shape]

    def _among_all(self, cells: Cells) -> np.ndarray:
        """Return where the rows `cells.used` lie among all rows, stacked."""
        places = zip(spans(self.all_rows()), cells.used, strict=True)
        return np.concatenate([span.start + rows for span, rows in places])

    def _spread(self, rows: np.ndarray, cells: Cells) -> np.ndarray:
        """Return all rows, stacked, with zeros for those that are not among `cells.used`."""
        if len(rows) == sum(self.shape):
            return rows
        whole = np.zeros((sum(self.shape), rows.shape[1]))
        whole[self._among_all(cells)] = rows
        return whole

    @staticmethod
    @abstractmethod
    def saved_sums(rank: int) -> dict[str, Saved]:
        """Return the parts of a record's sums, by the names that they are saved under."""

    @staticmethod
    @abstractmethod
    def saved_shared(rank: int, order: int) -> dict[str, tuple[tuple[int, ...], float | None]]:
        """Return the shape and the least value of each shared array."""

    @classmethod
    @abstractmethod
    def from_format_2(
        cls, settings: Settings, order: int, arrays: Arrays
    ) -> tuple[list[Records], dict[str, np.ndarray]]:
        """Return the records and the shared arrays of a file of format 2 that has had a cell."""

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save."""
        return files.export(self)

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Arrays) -> Self:
        """Rebuild an exported model, trusting none of it."""
        return files.restore(cls, meta, arrays)
