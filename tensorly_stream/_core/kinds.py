"""The three models that the parameters `loss` and `absent` choose among."""

from typing import Any

from tensorly_stream._core.checks import check_choice

#: Squared error, with absent cells as zeros.
SQUARED = "squared"
#: The Poisson likelihood of counts.
POISSON = "poisson"
#: Squared error on the cells that have entries.
MISSING = "missing"

NO_OBSERVATION = "X has no observed cell: every value is NaN, masked or absent."


def check_kind(loss: Any, absent: Any, has_gaps: bool = False) -> str:
    """Return the model. `has_gaps` tells that the data itself marks cells as missing."""
    loss = check_choice(loss, "loss", ("squared", "poisson"))
    if check_choice(absent, "absent", ("zero", "missing")) == "zero" and not has_gaps:
        return loss
    if loss == "poisson":
        cause = "absent='missing'" if absent == "missing" else "a mask, a masked array or the fill value NaN"
        raise ValueError(
            f"loss='poisson' cannot be combined with {cause}: it reads a cell with no entry as a count of 0. "
            "For counts with gaps, use loss='squared' with absent='missing'."
        )
    return MISSING


def check_has_values(kind: str, has_values: bool) -> None:
    """Refuse to average rows that each count as 1."""
    if kind == MISSING and not has_values:
        raise ValueError(
            "absent='missing' needs value=, the column of ratings or readings: without it, every observed cell "
            "would be 1. To count rows, use loss='poisson'."
        )


def check_solver(kind: str, solver: str, default: str) -> None:
    """Refuse a paper's solver with a model that the paper does not have."""
    if kind != SQUARED and solver != default:
        option = "loss='poisson'" if kind == POISSON else "absent='missing'"
        raise ValueError(
            f"solver={solver!r} fits only squared error with absent cells as zeros, so it cannot be combined with "
            f"{option}. Use solver={default!r}."
        )
