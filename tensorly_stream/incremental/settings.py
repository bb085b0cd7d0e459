"""The checked parameters of `IncrementalParafac`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tensorly_stream._compiled.lanes import padded
from tensorly_stream._core.archive import require
from tensorly_stream._core.checks import check_choice, check_int, check_rank, check_real, check_tol
from tensorly_stream._core.kinds import MISSING, check_kind, check_solver
from tensorly_stream._core.limits import MAX_LABELS, MAX_RANK
from tensorly_stream.models.options import USUAL_TOL, Options, check_options

# The parameters that `sparse_parafac` has too. Files of earlier formats lack some.
_SAVED_OPTIONS = (
    "n_iter_max",
    "tol",
    "non_negative",
    "fixed_modes",
    "l2_reg",
    "linesearch",
    "normalize_factors",
)
_OPTIONS = *_SAVED_OPTIONS, "verbose", "callback"
_OWN = "rank", "solver", "summary_rank", "forgetting", "update_tol", "loss", "absent", "window"
# The parameters that hold from one `fit` to the next.
_LASTING = (
    "rank",
    "loss",
    "absent",
    "window",
    "fixed_modes",
    "solver",
    "summary_rank",
    "non_negative",
    "l2_reg",
)


@dataclass(frozen=True)
class Settings:
    """The parameters that were in force at the last update."""

    rank: int
    solver: str
    #: The number of components kept. That is `rank` for "inparten2", for a window, and with fixed modes.
    summary_rank: int
    forgetting: float
    update_tol: float
    loss: str
    absent: str
    window: int | None
    options: Options
    #: Whether the user has left `summary_rank` to the model, which may then raise it.
    may_widen: bool = field(default=False, compare=False)

    @classmethod
    def check(
        cls,
        params: Mapping[str, Any],
        names: Sequence[Hashable] = (),
        has_gaps: bool = False,
        dtype: str = "float64",
    ) -> Self:
        """Return the settings for an estimator's parameters. Call `for_order` once the order is known.

        `names` are those of the modes, and `has_gaps` tells that the data itself marks cells as missing.
        """
        rank = check_rank(params["rank"])
        solver = check_choice(params["solver"], "solver", ("summary", "inparten2"))
        loss = params.get("loss", "squared")
        absent = params.get("absent", "zero")
        kind = check_kind(loss, absent, has_gaps)
        check_solver(kind, solver, "summary")
        given = {name: params[name] for name in _OPTIONS if name in params}
        options = check_options(kind, names, dtype=dtype, **given)
        forgetting = check_real(params["forgetting"], "forgetting", 0.0, 1.0, above_low=True)
        window = params.get("window")
        if window is not None:
            window = check_int(window, "window", 1, MAX_LABELS)
            if forgetting != 1:
                raise ValueError("window and forgetting are two ways to let the past go: pass only one.")
        if solver == "inparten2" and (window or options.fixed_modes):
            name = "window" if window else "fixed_modes"
            raise ValueError(f"solver='inparten2' cannot be combined with {name}. Use solver='summary'.")
        kept = params["summary_rank"]
        kept = padded(2 * rank) if kept is None else check_int(kept, "summary_rank", rank, 4 * MAX_RANK)
        if solver == "inparten2" or window or options.fixed_modes:
            kept = rank
        update_tol = check_tol(params["update_tol"], "update_tol")
        may_widen = params["summary_rank"] is None and kept > rank
        return cls(rank, solver, kept, forgetting, update_tol, loss, absent, window, options, may_widen)

    def for_order(self, order: int) -> Self:
        """Check the options that name modes against a tensor's order."""
        return replace(self, options=self.options.for_order(order))

    def silenced(self) -> Self:
        """Return the settings for a fit that the user is not to see."""
        return replace(self, options=replace(self.options, callback=None, verbose=False))

    def lasting(self) -> dict[str, Any]:
        """Return the parameters that only a new `fit` can change."""
        return {name: getattr(self if name in _OWN else self.options, name) for name in _LASTING}

    def export(self) -> dict[str, Any]:
        """Return what to save."""
        saved = {name: getattr(self, name) for name in _OWN}
        saved |= {name: getattr(self.options, name) for name in _SAVED_OPTIONS}
        return saved | {"tol": "auto" if self.options.tol is None else self.options.tol}

    @classmethod
    def restore(cls, saved: Mapping[str, Any], order: int, kind: str) -> Self:
        """Rebuild the exported settings of a model of this kind."""
        settings = cls.check(saved, has_gaps=kind == MISSING).for_order(order)
        require(settings.options.kind == kind, "the settings do not go with the model")
        return settings

    @property
    def non_negative(self) -> bool | tuple[int, ...]:
        """True for all modes, False for none, or some modes."""
        return self.options.non_negative

    @property
    def fixed_modes(self) -> tuple[int, ...]:
        """The modes whose factors stay as `init` has them."""
        return self.options.fixed_modes

    @property
    def n_iter_max(self) -> int:
        """The most sweeps of a fit."""
        return self.options.n_iter_max

    @property
    def tol(self) -> float:
        """The tolerance of a fit that has no rule of its own."""
        return USUAL_TOL if self.options.tol is None else self.options.tol

    @property
    def most_sweeps(self) -> int:
        """The most sweeps of an update, which makes one even where `n_iter_max` is 0."""
        return max(self.n_iter_max, 1)

    @property
    def fine_tol(self) -> float:
        """The tolerance of a window's sweeps, and of the smaller fits that an update or a `fit` relies on."""
        return self.update_tol / 30
