"""How kernels are compiled and cached.

Compiled code neither allocates nor counts references: Python owns all storage. It may call compiled
code of its own top-level folder and of ``_core`` only, since the cache key covers just those.
"""

import hashlib
import inspect
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

#: Converts an integer inside a kernel, where ``int`` would leave an unsigned one unsigned.
signed = cast(Callable[[Any], int], np.int64)


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=False, **OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a `kernel` that is always expanded in its callers, so its vectors stay in registers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function))


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    It should return scalars only: Ctrl-C during a call that returns arrays becomes a ``SystemError``.
    """
    # numba checks only the entry point's own file, so the name of the cache file vouches for the rest.
    depth = max(function.__module__.count(".") - 2, 0)
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parents[depth])
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, **OPTIONS)(function))
    except RuntimeError:  # No folder is writable.
        return cast(Function, numba.njit(nogil=True, **OPTIONS)(function))


@cache
def _digest(folder: Path) -> str:
    """Fingerprint what the compiled code of `folder` depends on."""
    digest = hashlib.sha256(b"checked" if numba.config.BOUNDSCHECK else b"unchecked")
    for path in sorted({*folder.rglob("*.py"), *Path(__file__).parent.glob("*.py")}):
        source = path.read_bytes()
        if re.search(rb"numba|_core\.(jit|lanes|state) import", source):
            digest.update(source)
    return digest.hexdigest()[:12]
