"""Two signs that a model's components are real: that other starts find them too, and that they do not interact."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._inputs.tensors import Entries
from tensorly_stream._numerics.tolerances import DEPENDENT
from tensorly_stream.models.algebra import cell_values, hadamard, normalize
from tensorly_stream.selection.trials import WholeFactors

# Core consistency is left out beyond this many multiply-adds, or numbers in the core.
_MOST_WORK = 2e9
_LARGEST_CORE = 2**20
# Numbers in the products of one block of entries.
_PRODUCTS_AT_ONCE = 2**20


def agreement(best: WholeFactors, others: Sequence[WholeFactors]) -> float:
    """Return the mean congruence of a fit's components with their likes in other fits: 1 if all are the same.

    The congruence of two components is the product over the modes of their columns' cosines. A component of weight 0
    is like no other.
    """
    matches = []
    for other in others:
        pairs = zip(_units(best), _units(other), strict=True)
        congruences = np.abs(hadamard([ours.T @ theirs for ours, theirs in pairs]))
        matches.append(congruences[linear_sum_assignment(congruences, maximize=True)].mean())
    return min(float(np.mean(matches)), 1.0)


def _units(factors: WholeFactors) -> WholeFactors:
    weights, units = normalize(factors)
    return [unit * (weights > 0) for unit in units]


def core_consistency(tensor: Entries | np.ndarray, factors: WholeFactors, has_gaps: bool) -> float:
    """Return ``100 (1 - ‖G - I‖² / rank)``, or NaN where that is too costly or says nothing.

    ``G = X x₁ A₁† x₂ A₂† ...`` is the Tucker core that best goes with the factors, each of which has an equal part
    of the weights. A CP model takes it to be the superdiagonal ``I`` (Bro and Kiers, 2003). With `has_gaps`, a cell
    without an entry has the value that the model gives it.
    """
    order = len(factors)
    rank = factors[0].shape[1]
    work = tensor.size * rank if isinstance(tensor, np.ndarray) else len(tensor.values) * rank**order
    if order < 3 or rank > min(tensor.shape) or rank**order > _LARGEST_CORE or work > _MOST_WORK:
        return math.nan
    weights, units = normalize(factors)
    inverses = [np.linalg.pinv(unit * weights ** (1 / order), DEPENDENT).T for unit in units]
    diagonal = (np.arange(rank),) * order
    if isinstance(tensor, np.ndarray):
        core = tensor
        for inverse in inverses:
            core = np.tensordot(core, inverse, (0, 0))
    elif has_gaps:
        residuals = tensor.values - cell_values(weights, units, tensor.indices)
        core = _core_of_entries(tensor._replace(values=residuals), inverses)
        core[diagonal] += weights > 0
    else:
        core = _core_of_entries(tensor, inverses)
    core[diagonal] -= 1
    return float(100 * (1 - np.square(core).sum() / rank))


def _core_of_entries(entries: Entries, inverses: WholeFactors) -> np.ndarray:
    order = len(inverses)
    rank = inverses[0].shape[1]
    core = np.zeros((rank ** (order - 1), rank))
    step = max(_PRODUCTS_AT_ONCE // len(core), 1)
    for first in range(0, len(entries.values), step):
        block = slice(first, first + step)
        *rows, last = (
            inverse[index[block]] for inverse, index in zip(inverses, entries.indices, strict=True)
        )
        products = entries.values[block, None]
        for part in rows:
            products = (products[:, :, None] * part[:, None]).reshape(len(part), -1)
        core += products.T @ last
    return core.reshape((rank,) * order)
