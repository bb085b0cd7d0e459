"""What a growing Poisson or missing-cells model knows, and what each of the two has to supply.

Both solve a row from *sums* over its cells. `treatments` says how those are kept up to date.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorly_stream.incremental.ledgers import files
from tensorly_stream.incremental.ledgers.files import SavedArrays, SumsPart
from tensorly_stream.incremental.ledgers.records import Records
from tensorly_stream.incremental.ledgers.store import EntryStore
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models import engine
from tensorly_stream.models.cells import Cells, PackedCells, spans
from tensorly_stream.models.progress import SETTLING, Sweeper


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
    #: The relative error after the last sweep over all cells that are held.
    error: float = 0.0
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
    def learnt_from_factors(self, factors: Sequence[np.ndarray]) -> Learnt:
        """Return all rows of a model that has seen just these factors' tensor."""

    @abstractmethod
    def learnt_from_fit(self, fit: Any, cells: Cells, errors: list[float]) -> Learnt:
        """Return the rows `cells.used` of a finished static fit."""

    @abstractmethod
    def update(self, cells: Cells, rng: np.random.Generator) -> Learnt:
        """Return the rows `cells.used` after these further cells."""

    @abstractmethod
    def review(self, cells: Cells, rng: np.random.Generator, is_thorough: bool) -> tuple[Learnt, np.ndarray]:
        """Fit the retired sums and these cells. Return all rows, and the retired sums under the new components."""

    @abstractmethod
    def sums_of(self, cells: Cells) -> np.ndarray:
        """Return what cells add to the sums of the rows `cells.used`, under the model as it is."""

    def is_swamped_by(self, cells: PackedCells) -> bool:
        """Tell whether these cells outweigh all earlier ones, however few they are."""
        return False

    @property
    def misfit(self) -> float:
        """A squared error of the cells that are held, which stays level while no pattern changes."""
        return self.error**2

    @classmethod
    def record_size(cls, settings: Settings) -> int:
        """Return how many numbers are kept for a slice."""
        return sum(cls.widths(settings.rank))

    @classmethod
    def empty(cls, settings: Settings, order: int) -> Self:
        """Return the model of a tensor without slices."""
        records = [Records.zeros(0, *cls.widths(settings.rank))] * order
        return cls(settings, (0,) * order, records, {}, EntryStore.empty(order), np.arange(settings.rank))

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
        return [np.linalg.norm(factor, axis=0) for factor in self.factors()]

    def project(self, cells: Cells, mode: int, n_slices: int, first: int = 0) -> np.ndarray:
        """Return rows of the normalised factor for the slices of `mode` from `first` on, with all else as it is."""
        out = self.rows(mode, np.full(n_slices, self.shape[mode]))
        if self.shared and len(cells.used[mode]):
            out[cells.used[mode] - first] = self._placed(cells, mode)[:, self.columns]
        return np.divide(out, self.norms[mode], out=np.zeros_like(out), where=self.norms[mode] > 0)

    def rng(self) -> np.random.Generator:
        """Return the random numbers of the next update."""
        return np.random.default_rng([self.seed, self.n_updates])

    def _converge(self, fit: Sweeper, cells: Cells, is_thorough: bool) -> list[float]:
        """Sweep as long as a fit does, or else as an update. Return the errors."""
        settings = self.settings
        tol = settings.options.tol if is_thorough else settings.fine_tol
        options = replace(settings.silenced().options, n_iter_max=settings.most_sweeps, tol=tol)
        # Where a window's sweeps end too early, the next call goes on with the same cells.
        settling = SETTLING if is_thorough or settings.window is None else 1
        return engine.improve(
            fit, cells, self.shape, options, self.fixed, return_errors=True, settling=settling
        )

    def factors(self) -> list[np.ndarray]:
        """Return all `rows`."""
        return [self.rows(mode, rows) for mode, rows in enumerate(self.all_rows())]

    def sums(self, used: Sequence[np.ndarray]) -> np.ndarray:
        """Return some rows' sums, stacked."""
        return np.concatenate(
            [own.faded_sums(rows, self.age) for own, rows in zip(self.records, used, strict=True)]
        )

    def retired_sums(self) -> np.ndarray:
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

    def spread(self, rows: np.ndarray, cells: Cells) -> np.ndarray:
        """Return all rows, stacked, with zeros for those that are not among `cells.used`."""
        if len(rows) == sum(self.shape):
            return rows
        whole = np.zeros((sum(self.shape), rows.shape[1]))
        whole[self._among_all(cells)] = rows
        return whole

    @staticmethod
    @abstractmethod
    def saved_sums(rank: int) -> dict[str, SumsPart]:
        """Return the parts of a record's sums, by the names that they are saved under."""

    @staticmethod
    @abstractmethod
    def saved_shared(rank: int, order: int) -> dict[str, tuple[tuple[int, ...], float | None]]:
        """Return the shape and the least value of each shared array."""

    @classmethod
    @abstractmethod
    def from_format_2(
        cls, settings: Settings, order: int, arrays: SavedArrays
    ) -> tuple[list[Records], dict[str, np.ndarray]]:
        """Return the records and the shared arrays of a file of format 2 that has had a cell."""

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save."""
        return files.export(self)

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: SavedArrays) -> Self:
        """Rebuild an exported model, trusting none of it."""
        return files.restore(cls, meta, arrays)
