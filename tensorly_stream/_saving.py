"""Loading a saved estimator of either kind."""

import io
import os
from typing import Any

from tensorly_stream._core.archive import blaming, read_archive, read_content, write_content
from tensorly_stream._core.estimator import Estimator
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.incremental.estimator import IncrementalParafac


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` wrote. It goes on exactly as the saved one would have.

    The file holds no pickle, so loading it runs no code from it.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    ContinuousCP or IncrementalParafac

    Raises
    ------
    ValueError
        If the file is damaged, edited, not a saved model, or in a newer format.
    """
    return _rebuilt(read_archive(path), path)


def to_bytes(model: Estimator) -> bytes:
    """Return the file that `save` would write."""
    write_content(file := io.BytesIO(), model._content())
    return file.getvalue()


def from_bytes(data: bytes, name: str) -> Any:
    """Return what `load` would for a file of this content and name."""
    return _rebuilt(read_content(io.BytesIO(data), name), name)


def _rebuilt(content: dict[str, Any], path: str | os.PathLike[str]) -> Any:
    with blaming(path):
        cls: Any = {cls.__name__: cls for cls in (ContinuousCP, IncrementalParafac)}[content["estimator"]]
        model = cls.__new__(cls)
        model.__setstate__(content)
    return model
