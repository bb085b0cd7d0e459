"""What `fit_transform` returns."""

from typing import Any, NoReturn

from tensorly.cp_tensor import CPTensor


class Decomposition(CPTensor):
    """A CPTensor that says what to do when the next step of a ``Pipeline`` takes it for an array."""

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "fit_transform returned a CPTensor, which is not an array. For a row per sample, as a Pipeline "
            "needs, name the mode that holds the samples, as in IncrementalParafac(rank, sample_mode=0)."
        )
