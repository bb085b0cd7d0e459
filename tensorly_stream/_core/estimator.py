"""What both estimators share: scikit-learn's protocol, the views of the factors, pickling and saving."""

import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from tensorly.cp_tensor import CPTensor

from tensorly_stream._core.archive import write_archive
from tensorly_stream._core.backend import to_cp
from tensorly_stream._core.checks import check_choice, check_int, show
from tensorly_stream._core.locks import new_lock
from tensorly_stream._core.results import result_table

NO_ROWS = "X has no rows. Pass some, or call partial_fit, which waits for them."


class NotFittedError(ValueError, AttributeError):
    """A model was read before it had seen data. As in scikit-learn, ``hasattr`` then answers False."""


class Estimator(ABC):
    """Base of the estimators.

    A subclass's constructor stores each parameter under its own name and does nothing else, so any
    other attribute needs a default on the class. Its public methods hold ``self._lock``; the hooks
    below are always called with it held.
    """

    #: Whether the last mode is a window of periods, and so has no labels worth listing.
    _ends_with_window: ClassVar[bool] = False
    #: The precision of the tensors that it hands to a backend; see `backend.dtype_of`.
    _dtype = "float64"
    _lock: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._lock = new_lock()
        return self

    @abstractmethod
    def fit(self, X: Any, y: None = None) -> Self:
        """Forget everything and decompose `X`."""

    @abstractmethod
    def _is_fitted(self) -> bool:
        """Tell whether there is state to read and to save."""

    @abstractmethod
    def _cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weights and the factors, with unit-norm columns. Views will do."""

    @abstractmethod
    def _axes(self) -> list[tuple[Hashable, Sequence[Any]]]:
        """Return each mode's name and the labels of its rows; a ``range`` where it has none."""

    @abstractmethod
    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the fitted state as `meta` and numeric `arrays`, for pickle and for `save`.

        `meta` is a new tree of dicts with text keys, lists and whatever `codec.encode` takes. The arrays
        may be views. `set_params` may have been called since the fit, so include the settings in force.
        """

    @abstractmethod
    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Take over exported state, trusting none of it: see `archive.take_array`.

        The parameters are set already. `load` reports any exception as a damaged file.
        """

    @abstractmethod
    def _frame_attrs(self) -> dict[Any, Any]:
        """Return what `metrics` must know to compare `to_frames` with a table."""

    def _recent(self, activity: np.ndarray) -> np.ndarray:
        """Return the last column of `describe`, given the components' activity in each slice of the last mode."""
        total = activity.sum(axis=0)
        return activity[-1:].sum(axis=0) * len(activity) / np.where(total > 0, total, 1)

    def _pattern_numbers(self) -> np.ndarray | None:
        """Return the number of the pattern that each component holds."""
        return None

    def _handed_out(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weights and the factors as the user gets them."""
        return self._cp()

    def _status(self) -> str:
        """Say in a few words how far a fitted model has got, for `repr`."""
        return "shape " + " x ".join(f"{len(labels):,}" for _, labels in self._axes())

    def _require_fitted(self) -> None:
        if not self._is_fitted():
            # Whoever catches scikit-learn's own has imported it, which would take us a second.
            raise getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", NotFittedError)(
                f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit with some data first."
            )

    @property
    def decomposition_(self) -> CPTensor:
        """A fresh CPTensor in the active backend, with unit-norm columns and the scale in its weights."""
        with self._lock:
            self._require_fitted()
            return to_cp(*self._handed_out(), self._dtype)

    def fit_transform(self, X: Any, y: None = None) -> CPTensor:
        """Call `fit` and return `decomposition_`."""
        with self._lock:
            return self.fit(X).decomposition_

    def to_frames(self) -> tuple[np.ndarray, list[pd.DataFrame]]:
        """Return the decomposition with its labels, as TLViz takes it.

        Returns
        -------
        weights : ndarray of shape (rank,)
        factors : list of DataFrame
            One per mode, with a row per label and a column per component.
        """
        with self._lock:
            self._require_fitted()
            weights, factors = self._handed_out()
            frames = [
                pd.DataFrame(factor, pd.Index(labels, name=name, tupleize_cols=False), copy=True)
                for factor, (name, labels) in zip(factors, self._axes(), strict=True)
            ]
            frames[-1].attrs = self._frame_attrs()
            return weights.copy(), frames

    def describe(self, top: int = 3) -> pd.DataFrame:
        """Say what each component is.

        Parameters
        ----------
        top : int, default 3
            How many leading labels to list for each mode.

        Returns
        -------
        DataFrame
            One row per component, the heaviest first, indexed by its position in the factors. ``weight``
            is its norm. Each mode's column lists the labels with the largest loadings, leaving out those
            under a twentieth of the first or of the opposite sign. ``recent`` is its activity in the last
            slice of the last mode, such as the latest period, over its mean activity: 1 is as usual, and 0
            is silent. Once `ContinuousCP` has seen two turns of a season, it is the traffic in the component's
            cells over what is usual there at this time. ``pattern`` is a number that stays with a pattern while it
            lasts, and is never used for another, whereas a position is.
        """
        top = check_int(top, "top")
        with self._lock:
            self._require_fitted()
            weights, factors = self._cp()
            modes = list(zip(factors, self._axes(), strict=True))
            leading = [
                (name, [[labels[row] for row in _members(column, top)] for column in factor.T.copy()])
                for factor, (name, labels) in (modes[:-1] if self._ends_with_window else modes)
            ]
            results = [
                ("weight", weights.copy()),
                ("recent", self._recent(np.abs(factors[-1]) * (weights != 0))),
            ]
            if (numbers := self._pattern_numbers()) is not None:
                results.append(("pattern", numbers.copy()))
        table = result_table(leading, results, at=1).rename_axis("component")
        return table.take(np.argsort(-weights, kind="stable"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `tensorly_stream.load` reads.

        An existing file is replaced only once the new one is complete and on disk.

        Parameters
        ----------
        path : str or path
        """
        if self._lock._is_owned():
            raise RuntimeError(
                "save was called in the middle of another call of this model, as a signal handler would, and the "
                "file might not be whole. Let the handler raise, for example with sys.exit(), and save in a "
                "finally block."
            )
        write_archive(path, self._content())

    def _content(self) -> dict[str, Any]:
        return {"estimator": self._saved_name(), **self.__getstate__()}

    @classmethod
    def _saved_name(cls) -> str:
        """A user's subclass is saved as the estimator that it extends."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("tensorly_stream."))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            meta, arrays = self._export() if self._is_fitted() else (None, {})
            # Copies, because they are written out after the lock has been released.
            arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
            return {"params": self.get_params(), "meta": meta, "arrays": arrays, "dtype": self._dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state["params"])  # type: ignore[misc]
        self._dtype = check_choice(state.get("dtype", "float64"), "dtype", ("float32", "float64"))
        if state["meta"] is not None:
            self._restore(state["meta"], state["arrays"])

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle's oldest protocols would not call __new__, which makes the lock.
        return Estimator.__new__, (type(self),), self.__getstate__()

    @classmethod
    @cache
    def _defaults(cls) -> dict[str, Any]:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters by name."""
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change parameters and return the estimator.

        A fitted model follows the change at its next update, or says which call the change needs.
        """
        known = self._defaults()
        for name in params:
            if name not in known:
                raise ValueError(
                    f"{type(self).__name__} has no parameter {name!r}; it has {', '.join(known)}."
                )
        with self._lock:
            for name, value in params.items():
                setattr(self, name, value)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        with self._lock:
            return self._is_fitted()

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        is_table = self.get_params()["modes"] is not None
        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags() if hasattr(self, "transform") else None,
            input_tags=InputTags(
                categorical=is_table, string=is_table, sparse=not is_table, three_d_array=not is_table
            ),
        )

    def __repr__(self) -> str:
        defaults = self._defaults()
        with self._lock:
            changed = [
                f"{name}={show(value)}"
                for name, value in self.get_params().items()
                if type(value) is not type(defaults[name]) or value != defaults[name]
            ]
            status = f"  # {self._status()}" if self._is_fitted() else ""
        return f"{type(self).__name__}({', '.join(changed)}){status}"


def _members(loadings: np.ndarray, top: int) -> list[int]:
    """A label that pulls against the leading one is what a component is not about."""
    sign = -1 if loadings.max(initial=0.0) < -loadings.min(initial=0.0) else 1
    return leading_rows(np.maximum(sign * loadings, 0), top)


def leading_rows(loadings: np.ndarray, top: int) -> list[int]:
    """Return up to `top` rows by falling magnitude, leaving out those under a twentieth of the first."""
    size = np.abs(loadings)
    rows = np.flatnonzero(size > size.max(initial=0.0) / 20)
    return rows[np.argsort(-size[rows], kind="stable")[:top]].tolist()
