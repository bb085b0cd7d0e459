"""Tables that lie on a cluster. Their readers build on the models, so they are registered here and not imported."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tensorly_stream._inputs.tensors import Schema


class Opened(NamedTuple):
    """A checked input."""

    #: The model's source of sweeps. A `Reader` gives `Entries` instead, if they are few enough to bring here.
    data: Any
    shape: tuple[int, ...]
    #: Each mode's labels that the schema lacks, in the order of their rows.
    new_labels: list[list[Any]]


class Purpose(NamedTuple):
    """What an input is opened for."""

    #: The model, one of `_core.kinds`.
    kind: str
    #: Whether as `Cells`, and not as a `Tensor`.
    as_cells: bool
    #: Whether values that are all vanishingly small are admitted.
    any_scale: bool


class Reader(Protocol):
    """The functions of a registered module. They tell `cleanup` how to release what they put on the cluster."""

    def open_table(self, X: Any, schema: Schema, purpose: Purpose, cleanup: ExitStack) -> Opened:
        """Check `X`, and bring it here or pack it where it is."""

    def with_predictions(self, X: Any, schema: Schema, predict: Callable[[Any], np.ndarray]) -> Any:
        """Return `X` with a column of what `predict` gives for a local table of its modes."""


_modules: dict[Callable[[Any], bool], str] = {}


def register_reader(accepts: Callable[[Any], bool], module: str) -> None:
    """Name the `Reader` of the tables that `accepts` tells. It is imported when the first one comes."""
    _modules[accepts] = module


def remote_reader(X: Any) -> Reader | None:
    """Return the reader of a table on a cluster, or None for any other input."""
    for accepts, module in _modules.items():
        if accepts(X):
            return cast(Reader, import_module(module))
    return None
