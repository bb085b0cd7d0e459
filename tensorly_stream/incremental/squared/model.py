"""The default model of a tensor that grows: a CP model that stands for all entries so far.

It keeps ``[[weights; S_1, ..., S_N]]``, the *summary*, whose factors are (size of mode n x summary_rank). The user sees
its *view* ``[[view.weights; S_1 @ mix_1, ..., S_N @ mix_N]]``, whose mixes are (summary_rank x rank).
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.kinds import SQUARED
from tensorly_stream._core.limits import MAX_MODES
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.factor import Factor
from tensorly_stream.models.algebra import inner, pad


class View(NamedTuple):
    """The public model. Its factors have unit-norm or zero columns, and are the kept ones times `mixes`."""

    weights: np.ndarray
    #: Of shape (order, kept components, shown components).
    mixes: np.ndarray
    #: The factors that are held row by row instead; see `view.modes_to_hold`. Rows past their end are zero.
    held: Mapping[int, np.ndarray] = {}


class Outliers(NamedTuple):
    """The few cells that dwarf all others, and the model of everything else."""

    #: A row of indices for each.
    cells: np.ndarray
    #: The values as they were sent, and what forgetting has left of them.
    sent: np.ndarray
    values: np.ndarray
    clean: "GrowingModel"


@dataclass(frozen=True)
class GrowingModel:
    """A CP model with unit-norm or zero columns that stands for all entries so far. Arrays are padded."""

    kind: ClassVar[str] = SQUARED

    settings: Settings
    weights: np.ndarray
    factors: list[Factor]
    view: View
    #: With `n_updates`, it seeds each update, so a refused call uses up no random numbers.
    seed: int
    n_updates: int
    #: The largest magnitude that one call has added to a cell, outliers apart.
    peak: float = 0.0
    outliers: Outliers | None = None
    #: The squared norm of all that the kept components have left out, and that is gone for good.
    unexplained: float = 0.0
    #: The public model's relative error after each sweep of the last step.
    errors: tuple[float, ...] = ()

    @classmethod
    def empty(cls, settings: Settings, order: int) -> Self:
        """Return the model of a tensor without slices."""
        kept = padded(settings.summary_rank)
        shown = padded(settings.rank)
        view = View(np.zeros(shown), np.zeros((order, kept, shown)))
        return cls(settings, np.zeros(kept), [Factor.empty(kept) for _ in range(order)], view, 0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each mode."""
        return tuple([factor.size for factor in self.factors])

    @property
    def scales(self) -> np.ndarray:
        """The weights that go with `rows`."""
        return self.view.weights

    @property
    def grams(self) -> list[np.ndarray]:
        """The Gram matrices of the public factors."""
        held = self.view.held
        return [
            inner(held[mode], held[mode]) if mode in held else mix.T @ factor.gram @ mix
            for mode, (mix, factor) in enumerate(zip(self.view.mixes, self.factors, strict=True))
        ]

    @property
    def next_seed(self) -> tuple[int, int]:
        """What decides the random numbers of the next update."""
        return self.seed, self.n_updates

    @property
    def row_size(self) -> int:
        """How many numbers are kept for a slice."""
        return self.settings.summary_rank

    def copy(self) -> Self:
        """Return a model that no step from this one spoils."""
        return dataclasses.replace(self, factors=[factor.copy() for factor in self.factors])

    def rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Return rows of a public factor. Those past the end are zero."""
        if mode in self.view.held:
            return take_rows(self.view.held[mode], rows)
        return self.factors[mode].take(rows, self.view.mixes[mode])

    def products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        """Return a public factor times a vector of `rank` numbers."""
        if mode in self.view.held:
            return self.view.held[mode][:, : len(vector)] @ vector
        return self.factors[mode].products(self.view.mixes[mode][:, : len(vector)] @ vector)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save, without padding."""
        rank = self.settings.rank
        kept = self.settings.summary_rank
        arrays = {"weights": self.weights[:kept], "view_weights": self.view.weights[:rank]}
        for mode, (factor, mix) in enumerate(zip(self.factors, self.view.mixes, strict=True)):
            named = factor.export(kept) | {"view": mix[:kept, :rank]}
            arrays |= {f"mode{mode}_{name}": array for name, array in named.items()}
        arrays |= {f"mode{mode}_view_rows": rows[:, :rank] for mode, rows in self.view.held.items()}
        meta: dict[str, Any] = {"order": len(self.factors), "seed": self.seed, "n_updates": self.n_updates}
        meta |= {"peak": self.peak, "unexplained": self.unexplained, "settings": self.settings.export()}
        if self.outliers is not None:
            cells, sent, values, clean = self.outliers
            meta["clean"], named = clean.export()
            arrays |= {f"clean_{name}": array for name, array in named.items()}
            arrays |= {"outlier_indices": cells, "outlier_sent": sent, "outlier_values": values}
        return meta, arrays

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild an exported model, trusting none of it."""
        modes = range(check_int(meta["order"], "order", 2, MAX_MODES))
        settings = Settings.restore(meta["settings"], len(modes), SQUARED)
        rank = settings.rank
        kept = settings.summary_rank

        def read(name: str, shape: Sequence[int], low: float | None = None) -> np.ndarray:
            array = take_array(arrays, name, np.float64, tuple(shape), low)
            return np.pad(array, [(0, padded(size) - size) for size in shape])

        held = {
            mode: pad(take_array(arrays, name, np.float64, (None, rank), -2, 2))
            for mode in modes
            if (name := f"mode{mode}_view_rows") in arrays
        }
        mixes = np.array([read(f"mode{mode}_view", [kept, rank]) for mode in modes])
        model = cls(
            settings,
            read("weights", [kept], 0),
            [Factor.restore(arrays, f"mode{mode}_", kept) for mode in modes],
            View(read("view_weights", [rank], 0), mixes, held),
            check_int(meta["seed"], "seed", 0),
            check_int(meta["n_updates"], "n_updates", 0),
            check_real(meta.get("peak", 0.0), "peak"),  # Format 1 has none.
            unexplained=check_real(meta.get("unexplained", 0.0), "unexplained"),  # Nor has format 2 this.
        )
        require(
            all(len(rows) <= model.shape[mode] for mode, rows in held.items()),
            "the public factors do not go with the kept ones",
        )
        if "clean" not in meta:
            return model
        named = {name.removeprefix("clean_"): arrays[name] for name in arrays if name.startswith("clean_")}
        clean = cls.restore(meta["clean"], named)
        cells = take_array(arrays, "outlier_indices", np.int64, (None, len(modes)), 0)
        is_alike = clean.shape == model.shape and clean.settings == settings
        require(is_alike and (cells < model.shape).all(), "the outliers do not go with the factors")
        sent = take_array(arrays, "outlier_sent", np.float64, (len(cells),))
        values = take_array(arrays, "outlier_values", np.float64, (len(cells),))
        return dataclasses.replace(model, outliers=Outliers(cells, sent, values, clean))
