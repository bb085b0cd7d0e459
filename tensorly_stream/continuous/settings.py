"""The parameters of `ContinuousCP`, checked."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tensorly_stream._core import limits
from tensorly_stream._core.checks import (
    check_choice,
    check_flag,
    check_int,
    check_modes,
    check_rank,
    check_real,
    check_size,
    show,
)
from tensorly_stream._core.kinds import MISSING, check_kind
from tensorly_stream.continuous.solvers.paper.solver import NAMES

SOLVERS = ("refresh", *NAMES)
#: The default `max_gap`, as a share of the window. A row half a window ahead is far, with some room to spare.
DEFAULT_GAP = 0.4
MAX_IDLE_LABELS = 100_000


@dataclass
class Layout:
    """What the tensor is made of. It holds from one `fit` to the next."""

    rank: int
    n_periods: int
    modes: list[Hashable]
    time: Hashable
    value: Hashable | None
    shape: list[int] | None
    loss: str = "squared"
    absent: str = "zero"

    def __post_init__(self) -> None:
        self.rank = check_rank(self.rank)
        self.n_periods = check_int(self.n_periods, "n_periods", 1, limits.MAX_PERIODS)
        self.modes = check_modes(self.modes, 1, limits.MAX_MODES - 1)
        for name in "time", "value":
            column = getattr(self, name)
            if not isinstance(column, Hashable):
                raise TypeError(f"{name} must be the name of one column, not {show(column)}.")
        if self.time in self.modes:
            raise ValueError(
                f"Column {self.time!r} is the time column, so leave it out of modes; the time mode is added last."
            )
        if self.shape is not None:
            self.shape = self._check_shape(self.shape)
        self.kind = check_kind(self.loss, self.absent)
        #: Whether rows have values of their own, which `update` can give them without a column.
        self.has_values = self.value is not None or self.kind == MISSING

    def _check_shape(self, shape: Any) -> list[int]:
        if not hasattr(shape, "__len__") or len(shape) != len(self.modes):
            raise ValueError(
                f"shape must give one size for each of the {len(self.modes)} modes, leaving out time, "
                f"not {show(shape)}."
            )
        sizes = [check_int(size, "each size in shape") for size in shape]
        check_size(sizes, self.rank)
        return sizes


@dataclass
class Method:
    """How the factors are learnt. It holds from one `fit` or `refit` to the next."""

    solver: str
    effort: float
    n_samples: int
    clip: float | None
    non_negative: bool

    def __post_init__(self) -> None:
        self.solver = check_choice(self.solver, "solver", SOLVERS)
        self.effort = check_real(self.effort, "effort", limits.MIN_EFFORT, limits.MAX_EFFORT)
        self.n_samples = check_int(self.n_samples, "n_samples", 1, limits.MAX_SAMPLES)
        if self.clip is not None:
            self.clip = check_real(self.clip, "clip", 0.0, limits.MAX_VALUE, above_low=True)
        self.non_negative = check_flag(self.non_negative, "non_negative")
        if self.non_negative and self.solver in ("sns_mat", "sns_vec", "sns_rnd"):
            raise ValueError(
                f"solver={self.solver!r} solves without bounds, so it cannot keep non_negative=True. "
                "Use 'refresh', 'sns_vec+' or 'sns_rnd+'."
            )


@dataclass
class Policy:
    """What becomes of stray times and idle labels, and how a stream starts again. It may change at any call."""

    max_gap: Any = None
    max_idle: int = MAX_IDLE_LABELS
    init: Any = "random"
    random_state: Any = None
    season: Any = "auto"

    def __post_init__(self) -> None:
        is_unlimited = self.max_idle is None
        self.max_idle = limits.MAX_LABELS if is_unlimited else check_int(self.max_idle, "max_idle_labels", 0)
