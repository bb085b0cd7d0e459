"""Any input, checked and packed as the data that a model is fitted to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tensorly_stream._core.checks import check_size
from tensorly_stream._core.kinds import MISSING, SQUARED
from tensorly_stream._inputs.gaps import read_observed, refuse_mask
from tensorly_stream._inputs.remote import Opened, Purpose, remote_reader
from tensorly_stream._inputs.tables import Table
from tensorly_stream._inputs.tensors import Entries, Schema, read_table, read_tensor, refuse_tensor
from tensorly_stream._inputs.values import check_scale
from tensorly_stream.models.cells import Cells, PackedCells
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.loop import Tensor
from tensorly_stream.models.squared.sparse import SparseTensor


@contextmanager
def opened(
    X: Any,
    schema: Schema | None,
    rank: int,
    kind: str = SQUARED,
    lone_slice: tuple[int, int] | None = None,
    mask: Any = None,
    *,
    as_cells: bool = False,
    any_scale: bool = False,
) -> Iterator[Opened]:
    """Check and pack `X`, a table if there is a `schema`. What it takes on a cluster is released after.

    The data is `Cells` for the two models with priors, or if asked for `as_cells`. Otherwise it is a `Tensor`, for
    which `any_scale` admits values that are all vanishingly small, for when they only add to larger ones.
    """
    as_cells = as_cells or kind != SQUARED
    purpose = Purpose(kind, as_cells, any_scale=kind != MISSING if as_cells else any_scale)
    with ExitStack() as cleanup:
        source = _read(X, schema, purpose, lone_slice, mask, cleanup)
        check_size(source.shape, rank)
        if isinstance(source.data, Entries | np.ndarray):
            source = source._replace(data=_packed(source.data, purpose))
        yield source


def _read(
    X: Any,
    schema: Schema | None,
    purpose: Purpose,
    lone_slice: tuple[int, int] | None,
    mask: Any,
    cleanup: ExitStack,
) -> Opened:
    kind = purpose.kind
    if schema is None:
        data = read_observed(X, lone_slice, mask) if kind == MISSING else read_tensor(X, lone_slice, kind)
        return Opened(data, data.shape, [])
    refuse_mask(mask)
    if reader := remote_reader(X):
        return reader.open_table(X, schema, purpose, cleanup)
    refuse_tensor(X, schema)
    entries, new_labels = read_table(Table(X), schema, kind)
    return Opened(entries, entries.shape, new_labels)


def _packed(data: Entries | np.ndarray, purpose: Purpose) -> Tensor | Cells:
    if not purpose.any_scale:
        check_scale(data if isinstance(data, np.ndarray) else data.values)
    if purpose.as_cells:
        return PackedCells(*Entries.of(data), average=purpose.kind == MISSING)
    return DenseTensor(data) if isinstance(data, np.ndarray) else SparseTensor(*data)
