"""Hints to the compiler and the processor, for use inside kernels. They change no result."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT = ir.IntType(32)


def _prefetch(typer: Any, array: Any, row: Any, column: Any) -> Any:
    """Start fetching the cache line of ``array[row, column]``, which need not exist. A vector has no column."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        own = context.make_array(array)(context, builder, args[0])
        indices = [
            context.cast(builder, args[at], signature.args[at], types.intp) for at in (1, 2)[: array.ndim]
        ]
        address = builder.bitcast(
            cgutils.get_item_pointer(context, builder, array, own, indices), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.none(array, row, column), build


def _keep_rolled(typer: Any) -> Any:
    """Keep the enclosing loop from being unrolled: each short run would end in several mispredictions."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.none(), build


prefetch: Callable[..., None] = intrinsic(_prefetch)
keep_rolled: Callable[..., None] = intrinsic(_keep_rolled)
