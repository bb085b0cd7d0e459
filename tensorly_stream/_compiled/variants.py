"""Kernels that are compiled once for each value of some constants, such as the width of a row."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.lanes import LANES

Kernel = Callable[..., Any]


def entry_for(*constants: int) -> Callable[[Kernel], Kernel]:
    """Compile an `entry` that closes over `constants`. They go into its name, by which the disk cache knows it."""

    def compile_(function: Kernel) -> Kernel:
        function.__qualname__ = "_".join(map(str, [function.__name__, *constants]))
        return entry(function)

    return compile_


@cache
def strips(width: int, widest: int = 32) -> list[tuple[int, int]]:
    """Cut rows into ``(column, width)`` strips, so that a few compiled widths serve every rank."""
    parts = np.array_split(np.arange(0, width, LANES), -(-width // widest))
    return [(int(part[0]), min(LANES * len(part), width - int(part[0]))) for part in parts]
