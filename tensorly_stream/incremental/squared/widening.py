"""A wider summary for entries that come scattered over old slices.

The tensor so far is then a sample of the final one, with zeros in the cells that are yet to come. A small sample hides
the patterns behind its own noise, and what the summary leaves out of it is gone for good. More components
hold more of it.
"""

import math
from dataclasses import replace

import numpy as np

from tensorly_stream._compiled.lanes import padded
from tensorly_stream.incremental.squared.model import GrowingModel
from tensorly_stream.models.algebra import pad, squared_norm
from tensorly_stream.models.squared.dense import DenseTensor
from tensorly_stream.models.squared.loop import Tensor

_WIDE = 64
# A call below this share of the squared norm so far can lose little, however it is scattered.
_WEIGHTY = 0.01
# Rows in the order of time reach back into this many slices at most: the last, and for late ones that before it.
_LATEST = 2
# A model with more rows than this is not widened, for the memory that it would take.
_MOST_ROWS = 2**17


def ready_for(model: GrowingModel, tensor: Tensor) -> GrowingModel:
    """Return the model, with a wider summary if `tensor` calls for one and the user has not chosen its rank."""
    settings = model.settings
    if not settings.may_widen or settings.summary_rank >= _WIDE or isinstance(tensor, DenseTensor):
        return model
    shape = model.shape
    n_old = [int(used.searchsorted(size)) for used, size in zip(tensor.used, shape, strict=True)]
    is_scattered = n_old[-1] > _LATEST and all(
        2 * old > len(used) for old, used in zip(n_old, tensor.used, strict=True)
    )
    # A tensor's rank is at most the product of all its sizes but the largest.
    width = min(_WIDE, padded(math.prod(sorted(shape)[:-1])))
    if not is_scattered or width <= settings.summary_rank or sum(shape) > _MOST_ROWS:
        return model
    past = squared_norm(model.weights, [factor.gram for factor in model.factors])
    return _widened(model, width) if tensor.squared_norm >= _WEIGHTY * past else model


def _widened(model: GrowingModel, width: int) -> GrowingModel:
    """Return the same model with further components, which are zero."""
    mixes = np.pad(model.view.mixes, [(0, 0), (0, width - len(model.weights)), (0, 0)])
    outliers = model.outliers
    return replace(
        model,
        settings=replace(model.settings, summary_rank=width),
        weights=pad(model.weights[None], width)[0],
        factors=[factor.widened(width) for factor in model.factors],
        view=model.view._replace(mixes=mixes),
        outliers=outliers and outliers._replace(clean=_widened(outliers.clean, width)),
    )
