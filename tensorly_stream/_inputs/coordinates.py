"""The names and coordinates of an ``xarray.DataArray``, and the alignment of later arrays by them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._core.backend import to_numpy
from tensorly_stream._core.checks import show
from tensorly_stream._inputs.tensors import is_sparse, is_xarray

# Two numbers are one coordinate if they differ by less than this share of the largest, as after a trip through float32,
_FLOAT32_ERROR = 1e-6
# and by less than this share of the smallest step between coordinates.
_NEAR = 0.01


def unnamed(mode: int) -> str:
    """Return what a mode without a name is called."""
    return f"mode {mode}"


class Coordinates(NamedTuple):
    """Each mode's name and labels. A mode whose labels are None goes by position."""

    names: list[Hashable]
    indexes: list[pd.Index | None]

    @classmethod
    def of(cls, X: Any) -> "Coordinates":
        """Return those of a DataArray."""
        indexes = X.indexes
        return cls(
            list(X.dims), [indexes[name].to_flat_index() if name in indexes else None for name in X.dims]
        )

    def replacing(self, mode: int, index: pd.Index | None) -> "Coordinates":
        """Return these coordinates with other labels for one mode."""
        return Coordinates(self.names, [*self.indexes[:mode], index, *self.indexes[mode + 1 :]])

    def export(self) -> dict[str, Any]:
        """Return what `restore` needs."""
        labels = [None if index is None else index.tolist() for index in self.indexes]
        return {"names": list(self.names), "labels": labels}

    @classmethod
    def restore(cls, saved: dict[str, Any], shape: tuple[int, ...]) -> "Coordinates":
        """Rebuild the exported coordinates of a tensor of this shape."""
        for _, labels, size in zip(saved["names"], saved["labels"], shape, strict=True):
            if labels is not None and len(labels) != size:
                raise ValueError("the coordinates do not go with the factors")
        indexes = [None if part is None else pd.Index(part, tupleize_cols=False) for part in saved["labels"]]
        return cls(list(saved["names"]), indexes)


class Labelled(NamedTuple):
    """A DataArray taken apart."""

    tensor: Any
    #: None, or 1 where a cell is observed.
    mask: Any
    coordinates: Coordinates

    @classmethod
    def of(cls, X: Any, mask: Any, names: list[Hashable]) -> "Labelled":
        """Put the dimensions of `X` in the order of `names`. One that it lacks gets a single slice."""
        mask = mask_like(X, mask)
        if mask is not None and tuple(np.shape(mask)) != X.shape:
            raise ValueError(
                f"mask has shape {np.shape(mask)}, but X has shape {X.shape}; they must be equal."
            )
        absent = [name for name in names if name not in X.dims]
        foreign = [name for name in X.dims if name not in names]
        # A lone first slice could not name its own mode.
        if len(foreign) == len(absent) == 1 and absent[0] == unnamed(names.index(absent[0])):
            X = X.rename({foreign.pop(): absent.pop()})
        if foreign or len(absent) > 1:
            raise ValueError(
                f"X has the dimensions {list(X.dims)}, but the model has {names}. Name them alike."
            )
        if absent:
            X = X.expand_dims(absent[0])
            mask = None if mask is None else mask[None]
        axes = X.get_axis_num(names)
        given = Coordinates.of(X)
        return cls(
            (X.data if is_sparse(X.data) else X.to_numpy()).transpose(axes),
            None if mask is None else mask.transpose(axes),
            Coordinates(names, [given.indexes[axis] for axis in axes]),
        )

    def snapped(self, known: Coordinates) -> "Labelled":
        """Take coordinates that differ from the `known` ones only by rounding for those."""
        indexes = list(map(_snapped, self.coordinates.indexes, known.indexes))
        return self._replace(coordinates=self.coordinates._replace(indexes=indexes))

    def aligned(self, known: Coordinates, free: int | None, if_lacking: str) -> "Labelled":
        """Put the slices of all modes but `free` in the order of the `known` labels, with new labels last.

        A known label that the array lacks gets a slice that is "hidden" by the mask or "zero", or is "refused".
        """
        result = self.snapped(known)
        for mode, (wanted, given) in enumerate(zip(known.indexes, result.coordinates.indexes, strict=True)):
            if mode != free and wanted is not None and given is not None and not given.equals(wanted):
                result = result._reindexed(mode, wanted, given, if_lacking)
        return result

    def _reindexed(self, mode: int, known: pd.Index, given: pd.Index, if_lacking: str) -> "Labelled":
        name = self.coordinates.names[mode]
        for index in known, given:
            if index.has_duplicates:
                raise ValueError(
                    f"The coordinates of {name!r} differ from the model's, and cannot be aligned with them since "
                    f"{show(index[index.duplicated()][0])} occurs twice. Make them equal, or each label unique."
                )
        wanted = known.append(given[known.get_indexer(given) < 0])
        positions = given.get_indexer(wanted)
        is_given = positions >= 0
        if not is_given.all() and (if_lacking == "refused" or not is_given[: len(known)].any()):
            raise ValueError(
                f"X lacks {np.count_nonzero(~is_given):,} of the model's {len(known):,} coordinates of {name!r}, "
                f"such as {show(wanted[~is_given][0])}. If its slices are new along {name!r}, pass only those that "
                "the model lacks. Otherwise bring it to the model's coordinates, with X.interp or X.reindex."
            )
        rows = (*[slice(None)] * mode, np.maximum(positions, 0))
        tensor = self.tensor[rows]
        mask = None if self.mask is None else self.mask[rows]
        if not is_given.all():
            flags = is_given.reshape([-1] + [1] * (tensor.ndim - 1 - mode))
            if if_lacking == "zero":
                tensor = tensor * flags
            else:
                mask = np.broadcast_to(flags, tensor.shape) if mask is None else mask * flags
        return Labelled(tensor, mask, self.coordinates.replacing(mode, wanted))


def aligned_with(cp: Any, X: Any, mask: Any) -> tuple[Any, Any]:
    """Return a DataArray and its mask in the order of a decomposition's frames, if those name its dimensions."""
    if not (
        is_xarray(X) and isinstance(cp, tuple | list) and all(isinstance(f, pd.DataFrame) for f in cp[-1])
    ):
        return X, mask
    names = [frame.index.name for frame in cp[-1]]
    if set(names) != set(X.dims):
        return X, mask
    indexes = [None if isinstance(frame.index, pd.RangeIndex) else frame.index for frame in cp[-1]]
    return Labelled.of(X, mask, names).aligned(Coordinates(names, indexes), None, "refused")[:2]


def _snapped(given: pd.Index | None, known: pd.Index | None) -> pd.Index | None:
    if given is None or known is None or len(known) < 2 or given.equals(known):
        return given
    if {given.dtype.kind, known.dtype.kind} not in ({"f"}, {"f", "i"}):
        return given
    grid = np.unique(known.dropna().to_numpy(np.float64))
    if len(grid) < 2:
        return given
    values = given.to_numpy(np.float64)
    tolerance = min(_FLOAT32_ERROR * np.abs(grid).max(), _NEAR * np.diff(grid).min())
    nearest = pd.Index(grid).get_indexer(pd.Index(values), "nearest", tolerance=tolerance)
    return (
        pd.Index(np.where(nearest >= 0, grid[nearest], values))
        if (grid[nearest] != values)[nearest >= 0].any()
        else given
    )


def mask_like(X: Any, mask: Any) -> Any:
    """Return a mask as a sparse or a NumPy array. If both are DataArrays, it is first aligned with `X`."""
    if is_xarray(mask) and is_xarray(X):
        if not set(mask.dims) <= set(X.dims):
            raise ValueError(f"mask has the dimensions {list(mask.dims)}, but X has {list(X.dims)}.")
        try:
            differing = {
                name: index
                for name, index in X.indexes.items()
                if name in mask.dims and name in mask.indexes and not index.equals(mask.indexes[name])
            }
            mask = mask.sel(differing).broadcast_like(X).transpose(*X.dims)
        except KeyError:
            raise ValueError("mask lacks some coordinates of X; give both the same ones.") from None
    if is_xarray(mask):
        mask = mask.data
    return mask if mask is None or is_sparse(mask) else to_numpy(mask)
