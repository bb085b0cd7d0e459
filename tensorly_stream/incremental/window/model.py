"""The default model of a window: ALS on the slices that it holds, from the factors of the last call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tensorly_stream._core.archive import take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.kinds import SQUARED
from tensorly_stream._core.limits import MAX_MODES
from tensorly_stream.incremental.components import balanced, upright_signs
from tensorly_stream.incremental.rows import take_rows
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.incremental.window.slices import HeldSlices
from tensorly_stream.incremental.window.sliding import Watch, follow
from tensorly_stream.models.algebra import inner, pad, reciprocal
from tensorly_stream.models.options import Init
from tensorly_stream.models.sources import opened
from tensorly_stream.models.squared.loop import ALS, Tensor
from tensorly_stream.models.squared.static import decompose


@dataclass(frozen=True)
class WindowModel:
    """Factor ``n`` is ``units[n] * lengths[n]``. Arrays are padded."""

    kind: ClassVar[str] = SQUARED

    settings: Settings
    #: For each mode, unit-norm or zero columns.
    units: list[np.ndarray]
    #: The norms of the columns, a row for each mode. Only `l2_reg` cares how they share the weights.
    lengths: np.ndarray
    #: With `n_updates`, it seeds each update.
    seed: int
    n_updates: int
    watch: Watch
    errors: tuple[float, ...] = ()

    @classmethod
    def fitted(
        cls, settings: Settings, tensor: Tensor, shape: Sequence[int], init: Init, rng: np.random.Generator
    ) -> Self:
        """Decompose `tensor` just as `sparse_parafac` does."""
        factors, errors = decompose(tensor, shape, settings.rank, init, settings.options, rng)
        units, lengths = _split([pad(factor) for factor in factors])
        watch = Watch(residual=errors[-1] ** 2 * tensor.squared_norm if errors else 0.0)
        return cls(settings, units, lengths, int(rng.integers(2**62)), 1, watch, tuple(errors))

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each mode."""
        return tuple(map(len, self.units))

    @cached_property
    def scales(self) -> np.ndarray:
        """The weights that go with `rows`."""
        return self.lengths.prod(axis=0)

    @property
    def grams(self) -> list[np.ndarray]:
        """The Gram matrices of the `rows`."""
        return [inner(unit, unit) for unit in self.units]

    @property
    def row_size(self) -> int:
        """How many numbers are kept for a slice, beside its entries."""
        return self.settings.rank

    def rows(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Return rows of a factor. Those past the end are zero."""
        return take_rows(self.units[mode], rows)

    def products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        """Return a factor times a vector of `rank` numbers."""
        return self.units[mode][:, : len(vector)] @ vector

    def refit(self, slices: HeldSlices, n_gone: int) -> Self:
        """Fit the window, which has lost its first `n_gone` slices since the last call, and may have gained some."""
        try:
            with np.errstate(over="raise", invalid="raise"):
                return self._followed(slices, n_gone)
        except FloatingPointError:  # The old factors are no start for values of such another magnitude.
            return self._anew(slices)

    def _followed(self, slices: HeldSlices, n_gone: int) -> Self:
        """Go on from the present factors."""
        settings = self.settings
        time = slices.mode
        tensor = slices.tensor()
        shape = slices.shape
        # The tensor has the window's mode first, and so has ALS. `at` is a mode's position there.
        modes = [time, *(mode for mode in range(len(shape)) if mode != time)]
        free = [at for at, mode in enumerate(modes) if mode not in settings.fixed_modes]
        non_negative = [at for at, mode in enumerate(modes) if settings.options.is_non_negative(mode)]
        factors = list(map(np.multiply, self.units, balanced(self.lengths, settings.fixed_modes)))
        factors[time] = factors[time][n_gone:]
        start = [take_rows(factors[mode], used) for mode, used in zip(modes, tensor.used, strict=True)]
        als = ALS(tensor, start, settings.rank, non_negative, l2_reg=settings.options.l2_reg)
        als.measure(free[1:])
        for mode in settings.fixed_modes:  # Their rows count where there is no entry, too.
            als.grams[modes.index(mode)] = inner(factors[mode], factors[mode])
        for at in free:  # Rows of slices without entries stay zero.
            factors[modes[at]] = np.zeros((shape[modes[at]], start[0].shape[1]))
        errors: tuple[float, ...] = ()
        watch = Watch()
        if tensor.squared_norm:
            swept, watch = follow(als, free, settings, self.watch, [self.seed, self.n_updates])
            errors = tuple(abs(residual / tensor.squared_norm) ** 0.5 for residual in swept.residuals)
            for at in free:
                factors[modes[at]][tensor.used[at]] = swept.als.factors[at]
        units, lengths = _split(factors)
        signed = [modes[at] for at in free if at not in non_negative]
        signs = upright_signs({mode: units[mode] for mode in signed[1:]}, (signed or modes)[0], lengths.shape)
        if signs is not None:
            units = list(map(np.multiply, units, signs))
        return type(self)(settings, units, lengths, self.seed, self.n_updates + 1, watch, errors)

    def _anew(self, slices: HeldSlices) -> Self:
        """Start from random factors, but for the fixed ones."""
        settings = self.settings
        rng = np.random.default_rng([self.seed, self.n_updates])
        init = [rng.random((size, settings.rank)) for size in slices.shape]
        for mode in settings.fixed_modes:
            init[mode] = (self.units[mode] * self.lengths[mode])[:, : settings.rank]
        with opened(slices.data(), None, settings.rank, any_scale=True) as (tensor, shape, _):
            return self.fitted(settings.silenced(), tensor, shape, init, rng)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what to save, without padding."""
        rank = self.settings.rank
        meta = {
            "order": len(self.units),
            "seed": self.seed,
            "n_updates": self.n_updates,
            **self.watch._asdict(),
        }
        arrays = {f"mode{mode}_factor": unit[:, :rank] for mode, unit in enumerate(self.units)}
        return meta | {"settings": self.settings.export()}, arrays | {"column_norms": self.lengths[:, :rank]}

    @classmethod
    def restore(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild an exported model, trusting none of it."""
        order = check_int(meta["order"], "order", 2, MAX_MODES)
        settings = Settings.restore(meta["settings"], order, SQUARED)
        names = [f"mode{mode}_factor" for mode in range(order)]
        return cls(
            settings,
            [pad(take_array(arrays, name, np.float64, (None, settings.rank), -2, 2)) for name in names],
            pad(take_array(arrays, "column_norms", np.float64, (order, settings.rank), 0)),
            check_int(meta["seed"], "seed", 0),
            check_int(meta["n_updates"], "n_updates", 0),
            Watch(*(check_real(meta[name], name, -np.inf) for name in Watch._fields)),
        )


def _split(factors: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return unit-norm or zero columns, and the norms."""
    lengths = np.sqrt([np.einsum("ir,ir->r", factor, factor) for factor in factors])
    return [factor * scale for factor, scale in zip(factors, reciprocal(lengths), strict=True)], lengths
