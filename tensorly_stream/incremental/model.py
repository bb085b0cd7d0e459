"""All that a fitted `IncrementalParafac` knows."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import (
    check_choice,
    check_flag,
    check_int,
    check_rank,
    check_real,
    check_tol,
)
from tensorly_stream._core.kinds import SQUARED, check_kind, check_solver
from tensorly_stream._core.limits import MAX_MODES, MAX_RANK
from tensorly_stream.incremental.factor import Factor


@dataclass(frozen=True)
class Settings:
    """The checked parameters that were in force at the last update."""

    rank: int
    solver: str
    #: The number of components kept. That is `rank` for "inparten2".
    summary_rank: int
    forgetting: float
    non_negative: bool
    n_iter_max: int
    tol: float
    update_tol: float
    loss: str
    absent: str

    @property
    def most_sweeps(self) -> int:
        """The most sweeps of an update, which makes one even where `n_iter_max` is 0."""
        return max(self.n_iter_max, 1)

    @property
    def fine_tol(self) -> float:
        """The tolerance of the smaller fits that an update or a `fit` relies on."""
        return self.update_tol / 30

    @classmethod
    def check(cls, params: Mapping[str, Any]) -> Self:
        """Return the settings for an estimator's parameters, or for saved settings."""
        rank = check_rank(params["rank"])
        solver = check_choice(params["solver"], "solver", ("summary", "inparten2"))
        loss, absent = params.get("loss", "squared"), params.get("absent", "zero")  # Format 1 has neither.
        check_solver(check_kind(loss, absent), solver, "summary")
        kept = params["summary_rank"]
        kept = padded(2 * rank) if kept is None else check_int(kept, "summary_rank", rank, 4 * MAX_RANK)
        return cls(
            rank,
            solver,
            kept if solver == "summary" else rank,
            check_real(params["forgetting"], "forgetting", 0.0, 1.0, above_low=True),
            check_flag(params["non_negative"], "non_negative"),
            check_int(params["n_iter_max"], "n_iter_max", 0),
            check_tol(params["tol"]),
            check_tol(params["update_tol"], "update_tol"),
            loss,
            absent,
        )


class View(NamedTuple):
    """The public model: its factors are the kept ones times `mixes`, and have unit-norm or zero columns."""

    weights: np.ndarray
    mixes: list[np.ndarray]


class Outliers(NamedTuple):
    """The few cells that dwarf all others, and the model of everything else."""

    #: A row of indices for each.
    cells: np.ndarray
    #: The values as they were sent, and what forgetting has left of them.
    sent: np.ndarray
    values: np.ndarray
    clean: "Model"


@dataclass(frozen=True)
class Model:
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

    @classmethod
    def empty(cls, settings: Settings, order: int) -> Self:
        """Return the model of a tensor without slices."""
        kept, shown = padded(settings.summary_rank), padded(settings.rank)
        view = View(np.zeros(shown), [np.zeros((kept, shown))] * order)
        return cls(settings, np.zeros(kept), [Factor.empty(kept) for _ in range(order)], view, 0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each mode."""
        return tuple(factor.size for factor in self.factors)

    @property
    def scales(self) -> np.ndarray:
        """The weights that go with `rows`."""
        return self.view.weights

    @property
    def row_size(self) -> int:
        """How many numbers are kept for a slice."""
        return self.settings.summary_rank

    def copy(self) -> Self:
        """Return a model that no step from this one spoils."""
        return dataclasses.replace(self, factors=[factor.copy() for factor in self.factors])

    def rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Return rows of a public factor. Those past the end are zero."""
        return self.factors[mode].take(rows, self.view.mixes[mode])

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save, without padding."""
        rank, kept = self.settings.rank, self.settings.summary_rank
        arrays = {"weights": self.weights[:kept], "view_weights": self.view.weights[:rank]}
        for mode, (factor, mix) in enumerate(zip(self.factors, self.view.mixes, strict=True)):
            named = factor.export(kept) | {"view": mix[:kept, :rank]}
            arrays |= {f"mode{mode}_{name}": array for name, array in named.items()}
        meta: dict[str, Any] = {"order": len(self.factors), "seed": self.seed, "n_updates": self.n_updates}
        meta |= {"peak": self.peak, "settings": dataclasses.asdict(self.settings)}
        if self.outliers is not None:
            cells, sent, values, clean = self.outliers
            meta["clean"], named = clean.export()
            arrays |= {f"clean_{name}": array for name, array in named.items()}
            arrays |= {"outlier_indices": cells, "outlier_sent": sent, "outlier_values": values}
        return meta, arrays

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild an exported model, trusting none of it."""
        settings = Settings.check(meta["settings"])
        rank, kept = settings.rank, settings.summary_rank
        modes = range(check_int(meta["order"], "order", 2, MAX_MODES))

        def read(name: str, shape: Sequence[int], low: float | None = None) -> np.ndarray:
            array = take_array(arrays, name, np.float64, tuple(shape), low)
            return np.pad(array, [(0, padded(size) - size) for size in shape])

        model = cls(
            settings,
            read("weights", [kept], 0),
            [Factor.restore(arrays, f"mode{mode}_", kept) for mode in modes],
            View(read("view_weights", [rank], 0), [read(f"mode{mode}_view", [kept, rank]) for mode in modes]),
            check_int(meta["seed"], "seed", 0),
            check_int(meta["n_updates"], "n_updates", 0),
            check_real(meta.get("peak", 0.0), "peak", 0.0, np.inf),  # Format 1 has none.
        )
        if "clean" not in meta:
            return model
        named = {name.removeprefix("clean_"): arrays[name] for name in arrays if name.startswith("clean_")}
        clean = cls.restore(meta["clean"], named)
        cells = take_array(arrays, "outlier_indices", np.int64, (None, len(modes)), 0)
        if (clean.shape, clean.settings) != (model.shape, settings) or (cells >= model.shape).any():
            raise ValueError("the outliers do not go with the factors")
        sent = take_array(arrays, "outlier_sent", np.float64, (len(cells),))
        values = take_array(arrays, "outlier_values", np.float64, (len(cells),))
        return dataclasses.replace(model, outliers=Outliers(cells, sent, values, clean))
