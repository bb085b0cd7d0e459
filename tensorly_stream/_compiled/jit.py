"""How kernels are compiled.

Compiled code neither allocates nor counts references: Python owns all storage. That takes numba's private option
``_nrt``; with reference counts, every call that passes an array would pay for two atomic operations.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from tensorly_stream._compiled.cache import DigestCache
from tensorly_stream._compiled.linking import InnerCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER = {**OPTIONS, "no_cpython_wrapper": True, "pipeline_class": InnerCompiler}

#: Whether kernels have 32 vector registers of eight lanes.
HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())

#: Converts an integer inside a kernel, where ``int`` would leave an unsigned one unsigned.
signed = cast(Callable[[Any], int], np.int64)


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, numba.njit(forceinline=False, **_INNER)(function))


def inlined(function: Function) -> Function:
    """Compile a `kernel` that is always expanded in its callers, so its vectors stay in registers."""
    return cast(Function, numba.njit(forceinline=True, **_INNER)(function))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects, which the collector would search for cycles again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    It should return scalars only: Ctrl-C during a call that returns arrays becomes a ``SystemError``.
    """
    dispatcher = numba.njit(nogil=True, **OPTIONS)(function)
    dispatcher.compile = _collector_paused()(dispatcher.compile)
    with suppress(RuntimeError):  # No folder is writable.
        dispatcher._cache = DigestCache(function)
    return cast(Function, dispatcher)
