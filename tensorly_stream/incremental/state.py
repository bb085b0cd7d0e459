"""All that a fitted `IncrementalParafac` knows, and its saved form."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_int
from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED
from tensorly_stream._inputs.coordinates import Coordinates, unnamed
from tensorly_stream._inputs.labels import Labels
from tensorly_stream._inputs.tensors import Schema, new_schema
from tensorly_stream.incremental.components import balanced
from tensorly_stream.incremental.ledgers.counts import CountLedger
from tensorly_stream.incremental.ledgers.ledger import Ledger
from tensorly_stream.incremental.ledgers.observations import ObservationLedger
from tensorly_stream.incremental.patterns import PatternNumbers
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.incremental.window.model import WindowModel
from tensorly_stream.incremental.window.slices import HeldSlices
from tensorly_stream.models.algebra import normalize, reciprocal

AnyModel = GrowingModel | WindowModel | Ledger


def model_class(kind: str, has_window: bool) -> Any:
    """Return the class of the models of this kind."""
    if kind == SQUARED:
        return WindowModel if has_window else GrowingModel
    return {POISSON: CountLedger, MISSING: ObservationLedger}[kind]


@dataclass(frozen=True)
class FittedState:
    """A model, and what the estimator keeps beside it. Each call makes a new one."""

    model: AnyModel
    patterns: PatternNumbers
    #: For a model of tables: every label so far, those that have left a window included.
    schema: Schema | None = None
    #: For a model of DataArrays.
    coordinates: Coordinates | None = None
    #: With a window.
    slices: HeldSlices | None = None
    #: With fixed modes: the norms of the columns of `init`, a row for each mode.
    init_norms: np.ndarray | None = None
    n_batches: int = 0
    #: The relative error after each sweep of the last call.
    errors: tuple[float, ...] = ()

    @property
    def settings(self) -> Settings:
        """The parameters that were in force at the last call."""
        return self.model.settings

    @property
    def names(self) -> list[Hashable]:
        """The names of the modes, if the data gave any."""
        source = self.schema or self.coordinates
        return source.names if source else []

    @cached_property
    def row_schema(self) -> Schema | None:
        """How to read a table that names the model's cells, if those have labels."""
        if self.schema is None:
            if self.coordinates is None:
                return None
            for name, index in zip(*self.coordinates, strict=True):
                if index is not None and index.has_duplicates:
                    raise ValueError(
                        f"Labels cannot name the model's cells, since {name!r} has one of them twice."
                    )
            return Schema(
                [Labels.restore({"name": name, "values": list(rows)}) for name, rows in self.axes()], None
            )
        if self.slices is None:
            return self.schema
        *others, times = self.schema.labels
        held = Labels(times.name)
        held.extend(times.values[self.slices.n_dropped :])
        return Schema([*others, held], self.schema.value)

    def axes(self) -> list[tuple[Hashable, Sequence[Any]]]:
        """Return each mode's name and the labels of its rows. Without labels, slices are counted from the first."""
        if self.schema is not None:
            assert self.row_schema is not None
            return [(labels.name, labels.values) for labels in self.row_schema.labels]
        axes: list[tuple[Hashable, Sequence[Any]]] = []
        for mode, size in enumerate(self.model.shape):
            first = self.slices.n_dropped if self.slices and mode == self.slices.mode else 0
            index = self.coordinates.indexes[mode] if self.coordinates else None
            name = self.names[mode] if self.coordinates else unnamed(mode)
            axes.append((name, range(first, first + size) if index is None else index.tolist()))
        return axes

    def cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weights, and factors with unit-norm columns."""
        model = self.model
        rank = self.settings.rank
        norms, factors = normalize(
            [model.rows(m, np.arange(size))[:, :rank] for m, size in enumerate(model.shape)]
        )
        return model.scales[:rank] * norms, factors

    def column_norms(self) -> np.ndarray:
        """Return the norms (modes x rank) of the columns that the user gets.

        Without `normalize_factors`, fixed modes have those of `init`, and the others share the rest of the weights.
        """
        fixed = list(self.settings.fixed_modes)
        norms = np.ones((len(self.model.shape), self.settings.rank))
        if self.settings.options.normalize_factors:
            return norms
        if self.init_norms is not None:
            norms[fixed] = self.init_norms[fixed]
        free = self.settings.options.free_modes(len(norms))
        norms[free[:1]] = self.cp()[0] * reciprocal(norms.prod(axis=0))
        return balanced(norms, fixed)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save."""
        meta, arrays = self.model.export()
        meta["n_batches"] = self.n_batches
        meta["errors"] = list(map(float, self.errors))
        for name, part in ("patterns", self.patterns), ("window", self.slices):
            if part is not None:
                meta[name], more = part.export()
                arrays |= more
        if self.schema is not None:
            meta["labels"] = [labels.export() for labels in self.schema.labels]
            meta["value"] = self.schema.value
        if self.coordinates is not None:
            meta["coordinates"] = self.coordinates.export()
        if self.init_norms is not None:
            arrays["init_norms"] = self.init_norms
        return meta, arrays

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild an exported state, trusting none of it. Formats 1 and 2 have only the model and its labels."""
        model = model_class(meta.get("kind", SQUARED), "window" in meta).restore(meta, arrays)
        shape = model.shape
        rank = model.settings.rank
        require(
            ("window" in meta) == (model.settings.window is not None),
            "the window does not go with the settings",
        )
        slices = HeldSlices.restore(meta["window"], arrays, shape) if "window" in meta else None
        if "patterns" in meta:
            patterns = PatternNumbers.restore(meta["patterns"], arrays, shape, rank)
        else:
            patterns = PatternNumbers.empty(rank).followed(model.rows, shape, len(shape) - 1, ())
        has_norms = bool(model.settings.fixed_modes)
        return cls(
            model,
            patterns,
            _restore_schema(meta, shape, slices) if "labels" in meta else None,
            Coordinates.restore(meta["coordinates"], shape) if "coordinates" in meta else None,
            slices,
            take_array(arrays, "init_norms", np.float64, (len(shape), rank), 0) if has_norms else None,
            check_int(meta.get("n_batches", model.n_updates), "n_batches", 0),
            tuple(map(float, meta.get("errors", ()))),
        )


def _restore_schema(meta: Mapping[str, Any], shape: tuple[int, ...], slices: HeldSlices | None) -> Schema:
    schema = Schema([Labels.restore(saved) for saved in meta["labels"]], meta["value"])
    new_schema(schema.names, schema.value)
    n_dropped = slices.n_dropped if slices else 0
    sizes = tuple(map(len, schema.labels))
    require(sizes == (*shape[:-1], shape[-1] + n_dropped), "the labels do not go with the factors")
    return schema
