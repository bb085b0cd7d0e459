"""Loading a saved estimator of either kind."""

import os
from typing import Any

from tensorly_stream._core.archive import blaming, read_archive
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
    content = read_archive(path)
    with blaming(path):
        cls: Any = {cls.__name__: cls for cls in (ContinuousCP, IncrementalParafac)}[content["estimator"]]
        model = cls.__new__(cls)
        model.__setstate__(content)
    return model
