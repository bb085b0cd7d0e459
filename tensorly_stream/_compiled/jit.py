"""How kernels are compiled.

Compiled code neither allocates nor counts references: Python owns all storage. That takes numba's private option
``_nrt``; with reference counts, every call that passes an array would pay for two atomic operations.

Kernels are made of LLVM instructions that Python cannot run, so they are compiled even under ``NUMBA_DISABLE_JIT``.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from tensorly_stream._compiled.cache import DigestCache
from tensorly_stream._compiled.pipeline import CompactCompiler, EntryCompiler, InnerCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

#: Whether kernels have 32 vector registers of eight lanes.
HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())

#: Converts an integer inside a kernel, where ``int`` would leave an unsigned one unsigned.
signed = cast(Callable[[Any], int], np.int64)


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(
        Function, _dispatcher(_Inner, function, InnerCompiler, no_cpython_wrapper=True, forceinline=False)
    )


def inlined(function: Function) -> Function:
    """Compile a `kernel` that is always expanded in its callers, so its vectors stay in registers."""
    return cast(
        Function, _dispatcher(_Inner, function, InnerCompiler, no_cpython_wrapper=True, forceinline=True)
    )


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    It should return scalars only: Ctrl-C during a call that returns arrays becomes a ``SystemError``.
    """
    return _entry(function, EntryCompiler)


def compact_entry(function: Function) -> Function:
    """Compile an `entry` in less time, for large code whose loops are short or have explicit vectors."""
    return _entry(function, CompactCompiler)


def _entry(function: Function, pipeline: type) -> Function:
    dispatcher = _dispatcher(CPUDispatcher, function, pipeline, nogil=True)
    dispatcher.compile = _compiling()(dispatcher.compile)
    with suppress(RuntimeError):  # No folder is writable.
        dispatcher._cache = DigestCache(function)
    return cast(Function, dispatcher)


class _Inner(CPUDispatcher):
    """Has no wrapper for Python, which therefore runs the function as it is written."""

    def __call__(self, *args: Any) -> Any:
        return self.py_func(*args)


def _dispatcher(kind: type, function: Callable[..., Any], pipeline: type, **options: Any) -> Any:
    """Do what ``numba.njit`` does unless it is disabled."""
    options = {"nopython": True, "boundscheck": None, **OPTIONS, **options}
    return kind(function, locals={}, targetoptions=options, pipeline_class=pipeline)


@contextmanager
def _compiling() -> Iterator[None]:
    """Let numba compile its own helpers, and pause the collector, which would search millions of new objects."""
    with global_compiler_lock:
        was_collecting = gc.isenabled()
        was_disabled = numba.config.DISABLE_JIT
        try:
            gc.disable()
            numba.config.DISABLE_JIT = False
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled
            if was_collecting:
                gc.enable()
