"""What one call brings, as a table or as a plain tensor whose modes are the model's."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_flag, show
from tensorly_stream._core.kinds import MISSING
from tensorly_stream._inputs.coordinates import Coordinates, Labelled, unnamed
from tensorly_stream._inputs.gaps import marks_gaps, read_observed, refuse_mask
from tensorly_stream._inputs.tables import is_table
from tensorly_stream._inputs.tensors import Entries, is_spark, is_xarray, read_tensor
from tensorly_stream.incremental.growth import check_mode
from tensorly_stream.incremental.state import FittedState


class FitCall(NamedTuple):
    """The arguments of `fit` or `partial_fit`."""

    X: Any
    mask: Any = None
    #: The mode after whose slices `X` goes. It is a checked number once the model's order is known.
    append: Any = None
    accumulate: bool = False
    #: For a model of DataArrays: its labels with those of this call.
    coordinates: Coordinates | None = None

    @classmethod
    def check(cls, X: Any, mask: Any, append: Hashable | None, accumulate: Any, is_table: bool) -> "FitCall":
        """Refuse arguments that do not go together."""
        accumulate = check_flag(accumulate, "accumulate")
        if append is not None and accumulate:
            raise ValueError(
                "Appended slices hold no cell already seen: pass append or accumulate, not both."
            )
        if append is not None and is_table:
            raise ValueError("append is for tensors. Leave it out: a table's labels say where its rows go.")
        if is_table:
            refuse_mask(mask)
        return cls(X, mask, append, accumulate)

    @property
    def has_gaps(self) -> bool:
        """Whether the data itself can mark cells as missing."""
        return self.mask is not None or marks_gaps(self.X)

    def for_new_model(self, order: int | None) -> "FitCall":
        """Take the names and the labels of a DataArray. The model's `order` may be known from `init`."""
        if not is_xarray(self.X):
            return self
        names = list(self.X.dims)
        append = self.append
        if isinstance(append, str):
            names += [append] * (append not in names)
            append = names.index(append)
        elif append is not None and (append == len(names) if order is None else order == len(names) + 1):
            # X is one slice. Cutting it out of a larger array has left its label behind.
            append = check_mode(append, "append", len(names) + 1)
            scalars = [name for name, coordinate in self.X.coords.items() if coordinate.ndim == 0]
            names.insert(append, scalars[0] if len(scalars) == 1 else unnamed(append))
        X, mask, coordinates = Labelled.of(self.X, self.mask, names)
        return FitCall(X, mask, append, self.accumulate, coordinates)

    def for_model(self, state: FittedState, sample_mode: Hashable | None) -> "FitCall":
        """Find the mode to append along, if any, and align a DataArray with the model's labels."""
        known = state.coordinates
        shape = state.model.shape
        append = None if self.append is None else check_mode(self.append, "append", len(shape), state.names)
        labelled = None
        if known is not None and is_xarray(self.X):
            labelled = Labelled.of(self.X, self.mask, known.names).snapped(known)
            if append is None and not self.accumulate:
                append = only_new_mode(known, labelled.coordinates)
        if append is None and not self.accumulate and sample_mode is not None and state.schema is None:
            mode = check_mode(sample_mode, "sample_mode", len(shape), state.names)
            append = mode if _has_only_samples(*(labelled or self)[:2], state, mode) else None
        if known is None or labelled is None:
            return self._replace(append=append, coordinates=known)
        if_lacking = "hidden" if state.model.kind == MISSING else "zero" if self.accumulate else "refused"
        X, mask, given = labelled.aligned(known, append, if_lacking)
        indexes = list(known.indexes)
        for mode, (old, new) in enumerate(zip(known.indexes, given.indexes, strict=True)):
            if old is not None and new is not None:
                indexes[mode] = _stacked(old, new, known.names[mode]) if mode == append else new
        return FitCall(X, mask, append, self.accumulate, Coordinates(known.names, indexes))

    def coordinates_for(
        self, shape: tuple[int, ...], window_mode: int = 0, n_gone: int = 0
    ) -> Coordinates | None:
        """Return the labels of a model that has grown to `shape`, and then lost a window's first slices."""
        if self.coordinates is None:
            return None
        names, indexes = self.coordinates
        for name, index, size in zip(names, indexes, shape, strict=True):
            if index is not None and len(index) != size:
                raise ValueError(
                    f"X has new slices of {name!r}, but no labels for them. Pass a DataArray with coordinates for "
                    f"{name!r}, as the earlier ones had."
                )
        times = indexes[window_mode]
        return self.coordinates.replacing(window_mode, None if times is None else times[n_gone:])


def _has_only_samples(X: Any, mask: Any, state: FittedState, mode: int) -> bool:
    """Tell whether a tensor is further samples. One of the grown shape has nothing in the block seen so far."""
    old = state.model.shape
    if is_table(X) or is_spark(X):
        return False
    given = tuple(np.shape(X))
    others = old[:mode] + old[mode + 1 :]
    if given != others and given[:mode] + given[mode + 1 :] != others:
        return False
    if given == others or given[mode] < old[mode] or state.slices is not None:
        return True
    entries = read_observed(X, None, mask) if state.model.kind == MISSING else Entries.of(read_tensor(X))
    return bool((entries.indices[mode] < old[mode]).any())


def _stacked(old: pd.Index, new: pd.Index, name: Hashable) -> pd.Index:
    """Return the labels after new slices. Where labels have told slices apart so far, one must not come again."""
    is_known = new.isin(old)
    if old.is_unique and is_known.any():
        raise ValueError(
            f"X has the slice {show(new[is_known][0])} of {name!r}, which the model has already. Leave it out, or pass "
            "accumulate=True to add to it. If these coordinates do not tell slices apart, drop them from all arrays."
        )
    return old.append(new)


def only_new_mode(known: Coordinates, given: Coordinates) -> int | None:
    """Return the mode that has only new labels, if there is just one."""
    modes = [
        mode
        for mode, (old, new) in enumerate(zip(known.indexes, given.indexes, strict=True))
        if old is not None and new is not None and not new.equals(old) and not np.any(new.isin(old))
    ]
    return modes[0] if len(modes) == 1 else None
