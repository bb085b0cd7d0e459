"""The options of a fit, which have the names and meanings of TensorLy's ``parafac``, and their one checker."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from tensorly_stream._core import backend
from tensorly_stream._core.backend import from_cp, to_cp
from tensorly_stream._core.checks import (
    check_choice,
    check_flag,
    check_int,
    check_real,
    check_tol,
    is_number,
    show,
)
from tensorly_stream._core.kinds import MISSING, POISSON, SQUARED
from tensorly_stream.models.algebra import normalize

INITS = ("svd", "random")
#: One of `INITS`, or whole factors.
Init = str | Sequence[np.ndarray]
#: TensorLy's default tolerance.
USUAL_TOL = 1e-8

# Arguments of TensorLy's decompositions that have no counterpart here, and what to do instead.
_INSTEAD = {
    "svd": "init='svd' uses a random sketch; for another start, pass a CPTensor as init",
    "svd_mask_repeats": "the start for missing cells needs no setting; leave it out",
    "orthogonalise": "linesearch=True gets through slow stretches; for an orthogonal start, use init='svd'",
    "cvg_criterion": "tol bounds the change of the relative error; for another rule, return True from callback",
    "sparsity": "to leave outlying cells out of the fit, pass a mask that is 0 there",
    "sparsity_coefficients": "use non_negative=True for sparse factors, or l2_reg for small ones",
    "nn_modes": "pass the list of modes as non_negative",
    "exact": "for a closer fit, lower tol and raise n_iter_max",
}
_MODELS = {POISSON: "loss='poisson'", MISSING: "missing cells (absent='missing', a mask or NaN)"}


@dataclass(frozen=True)
class Options:
    """Checked options. Modes are numbers, which may be negative until `for_order` has been called."""

    n_iter_max: int = 100
    #: The least change of the relative error that is worth another sweep. None leaves that to the model.
    tol: float | None = None
    #: True for all modes, False for none, or some modes.
    non_negative: bool | tuple[int, ...] = False
    fixed_modes: tuple[int, ...] = ()
    l2_reg: float = 0.0
    linesearch: bool = True
    normalize_factors: bool = True
    verbose: bool = False
    #: The user's function of a CPTensor and its relative error. Fits reach it through `is_stopped`.
    callback: Callable[[Any, float], Any] | None = None
    #: The precision of the CPTensors that are handed out.
    dtype: str = "float64"
    #: The model, one of `_core.kinds`.
    kind: str = SQUARED

    def for_order(self, order: int) -> "Options":
        """Check the modes against a tensor's order, and count them from 0. A list of all or none becomes a flag."""
        non_negative = self.non_negative
        if isinstance(non_negative, tuple):
            listed = _from_zero(non_negative, "non_negative", order)
            non_negative = listed if 0 < len(listed) < order else bool(listed)
        if isinstance(non_negative, tuple) and self.kind == MISSING:
            _refuse(self.kind, "non_negative for only some modes", "Pass True or False.")
        fixed_modes = _from_zero(self.fixed_modes, "fixed_modes", order)
        return replace(self, non_negative=non_negative, fixed_modes=fixed_modes)

    def is_non_negative(self, mode: int) -> bool:
        """Tell whether a mode's factor may have no negative entry."""
        if self.kind == POISSON:
            return True
        return mode in self.non_negative if isinstance(self.non_negative, tuple) else self.non_negative

    def non_negative_modes(self, order: int) -> list[int]:
        """Return the modes that are non-negative."""
        return [mode for mode in range(order) if self.is_non_negative(mode)]

    def free_modes(self, order: int) -> list[int]:
        """Return the modes that a sweep solves for."""
        return [mode for mode in range(order) if mode not in self.fixed_modes]

    def fixed_factors(self, init: Init) -> dict[int, np.ndarray]:
        """Return the factors of `init` that are to stay as they are, by mode."""
        return {} if isinstance(init, str) else {mode: init[mode] for mode in self.fixed_modes}

    def result(self, factors: Sequence[np.ndarray]) -> Any:
        """Return whole factors as the CPTensor that the user gets."""
        if self.normalize_factors:
            return to_cp(*normalize(factors), self.dtype)
        return to_cp(np.ones(factors[0].shape[1]), factors, self.dtype)

    def is_stopped(self, factors: Sequence[np.ndarray], error: float) -> bool:
        """Show whole factors and their relative error to the `callback`, and tell whether it ends the fit."""
        assert self.callback is not None
        answer = self.callback(self.result(factors), error)
        return answer is True or answer is np.True_


def check_options(
    kind: str,
    names: Sequence[Hashable] = (),
    *,
    n_iter_max: Any = 100,
    tol: Any = "auto",
    non_negative: Any = False,
    fixed_modes: Any = None,
    l2_reg: Any = 0.0,
    linesearch: Any = True,
    normalize_factors: Any = True,
    verbose: Any = 0,
    callback: Any = None,
    dtype: str = "float64",
) -> Options:
    """Return a user's options for one of the three models. `names` are those of the modes, if they have any."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of a CPTensor and its error, not {show(callback)}.")
    options = Options(
        n_iter_max=check_int(n_iter_max, "n_iter_max", 0),
        tol=None if isinstance(tol, str) and tol == "auto" else check_tol(tol),
        non_negative=_check_non_negative(non_negative, names),
        fixed_modes=() if fixed_modes is None else _check_mode_list(fixed_modes, "fixed_modes", names),
        l2_reg=check_real(l2_reg, "l2_reg", high=np.finfo(np.float64).max),
        linesearch=check_flag(linesearch, "linesearch"),
        normalize_factors=check_flag(normalize_factors, "normalize_factors"),
        verbose=bool(verbose),
        callback=callback,
        dtype=dtype,
        kind=kind,
    )
    if kind != SQUARED and options.l2_reg:
        _refuse(kind, "l2_reg", "This model learns its own regularisation, so leave it out.")
    return options


def _refuse(kind: str, name: str, remedy: str) -> None:
    """Refuse an option that the model for counts or for missing cells cannot obey."""
    raise ValueError(f"{name} cannot be combined with {_MODELS[kind]}. {remedy}")


def refuse_others(caller: str, arguments: Mapping[str, Any]) -> None:
    """Refuse arguments that `caller` does not have. For one of TensorLy's, say what to do instead."""
    for name in arguments:
        if name in _INSTEAD:
            raise TypeError(f"{caller} does not take TensorLy's {name!r}: {_INSTEAD[name]}.")
        raise TypeError(f"{caller} got an unexpected keyword argument {name!r}.")


def check_init(init: Any, shape: Sequence[int], rank: int, options: Options) -> Init:
    """Return the parameter `init` as a fit takes it. The weights of a CPTensor go into its last free factor."""
    if isinstance(init, str):
        word = check_choice(init, "init", INITS)
        if options.fixed_modes:
            raise ValueError(f"fixed_modes keeps factors of init, so init must be a CPTensor, not {word!r}.")
        return word
    backend.check_init(init, shape, rank)
    weights, factors = from_cp(init, "init")
    factors[max(options.free_modes(len(shape)), default=-1)] *= weights
    for mode, factor in enumerate(factors):
        if options.is_non_negative(mode) and (factor < 0).any():
            raise ValueError(
                f"init has negative numbers in mode {mode}, which is to be non-negative; pass a non-negative init."
            )
    return factors


def _check_non_negative(value: Any, names: Sequence[Hashable]) -> bool | tuple[int, ...]:
    if isinstance(value, Collection) and not isinstance(value, str):
        return _check_mode_list(value, "non_negative", names)
    try:
        return check_flag(value, "non_negative")
    except TypeError:
        raise TypeError(
            f"non_negative must be True or False, or a list of modes such as [0, 2], not {show(value)}."
        ) from None


def _check_mode_list(modes: Any, name: str, names: Sequence[Hashable]) -> tuple[int, ...]:
    """Return the numbers of modes that are listed by number or by name."""
    if isinstance(modes, str | Mapping) or not isinstance(modes, Collection):
        raise TypeError(f"{name} must be a list of modes such as [0, 2], not {show(modes)}.")
    numbers = []
    for mode in modes:
        if is_number(mode) and isinstance(mode, Integral):
            numbers.append(int(mode))
        elif isinstance(mode, Hashable) and not isinstance(mode, bool | np.bool_) and mode in names:
            numbers.append(list(names).index(mode))
        else:
            by_name = f" or by the names {list(names)}" if len(names) else ""
            raise ValueError(f"{name} must list modes by number{by_name}, but it holds {show(mode)}.")
    return tuple(numbers)


def _from_zero(modes: Sequence[int], name: str, order: int) -> tuple[int, ...]:
    for mode in modes:
        if not -order <= mode < order:
            raise ValueError(f"{name} names mode {mode}, but the modes are numbered from 0 to {order - 1}.")
    return tuple(sorted({mode % order for mode in modes}))
