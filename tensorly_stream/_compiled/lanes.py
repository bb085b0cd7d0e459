"""Factor rows as SIMD vectors inside kernels.

A row is padded to a multiple of `LANES` numbers. ``load(matrix, row, column, 24)`` gives 24 of them as one
value that supports ``+``, ``-``, ``*`` and ``/`` (with another such value or a number) and stays in registers.
LLVM splits it into whatever vectors the processor has. The width must be a constant multiple of
`HALF`; a function that takes it as an argument is compiled once for each constant that it is given.

A matrix may also hold float32. `load` and `store` then convert, and `load_as_stored` does not.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from tensorly_stream._compiled.pipeline import field_of

LANES = 8
#: A vector may end in this many lanes, so that a kernel can leave out padding.
HALF = LANES // 2
_CACHE_LINE = 64
_HUGE_PAGE = 2**21
_INT = ir.IntType(32)


def padded(rank: int) -> int:
    """Return the row width that holds `rank` numbers."""
    return -(-rank // LANES) * LANES


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector straddles two.

    Large arrays fill whole huge pages, which NumPy asks for. That spares reads at random most address translations.
    """
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Like `aligned_zeros`, for an array that is written before it is read."""
    return _aligned(np.empty, shape, dtype)


def _aligned(
    allocate: Callable[..., np.ndarray], shape: int | tuple[int, ...], dtype: DTypeLike
) -> np.ndarray:
    n_bytes = math.prod(shape if isinstance(shape, tuple) else [shape]) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if n_bytes >= _HUGE_PAGE else _CACHE_LINE
    raw = allocate(n_bytes + -n_bytes % alignment + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -data_address(raw) % alignment)


def data_address(array: np.ndarray) -> int:
    """Return ``array.ctypes.data`` in a sixth of the time: in NumPy's C interface, it follows the object's header."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value


class Vector(types.Type):
    """The numba type of `width` lanes of float64 or float32."""

    def __init__(self, width: int, dtype: Any = types.float64) -> None:
        self.width = width
        self.dtype = dtype
        # Parts of one cache line, because LLVM takes a vector of 24 apart lane by lane when it crosses a branch.
        per_part = 8 * _CACHE_LINE // dtype.bitwidth
        self.parts = [_part(dtype, min(per_part, width - at)) for at in range(0, width, per_part)]
        super().__init__(f"Vector{width}x{dtype}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (self.width, self.dtype)


def _part(dtype: Any, count: int) -> Any:
    return ir.VectorType(ir.DoubleType() if dtype == types.float64 else ir.FloatType(), count)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.LiteralStructType(vector.parts))


def _parts(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> list[Any]:
    """Return the parts of a vector, or of a number repeated in each lane."""
    if isinstance(kind, Vector):
        return cgutils.unpack_tuple(builder, value, len(vector.parts))
    number = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(vector.parts[0](ir.Undefined), number, _INT(0))
    return [_pick(builder, first, first, [0] * part.count) for part in vector.parts]


def _pick(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _addresses(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> list[Any]:
    """Point at each part from ``matrix[row, column]``, given as the first three arguments."""
    data, shape = (field_of(context, builder, signature.args[0], args[0], name) for name in ("data", "shape"))
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    n_rows, n_columns = cgutils.unpack_tuple(builder, shape)
    if context.enable_boundscheck:
        last = builder.add(column, column.type(vector.width - 1))
        for index, size in (row, n_rows), (column, n_columns), (last, n_columns):
            cgutils.do_boundscheck(context, builder, index, size)
    # Without this, LLVM halves vectors on processors where it prefers 256 bits.
    set.add(builder.function.attributes, '"min-legal-vector-width"="512"')
    start = builder.gep(builder.gep(data, [column]), [builder.mul(row, n_columns)])
    return [
        builder.bitcast(
            builder.gep(start, [_INT(vector.parts[0].count * at)]),
            _part(signature.args[0].dtype, part.count).as_pointer(),
        )
        for at, part in enumerate(vector.parts)
    ]


def _is_matrix(kind: Any) -> bool:
    is_floating = isinstance(kind, types.Array) and isinstance(kind.dtype, types.Float)
    return is_floating and (kind.ndim, kind.layout) == (2, "C")


def _loader(vector: Vector) -> Callable[..., Any]:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = signature.args[0].dtype
        addresses = _addresses(context, builder, signature, args, vector)
        parts = [builder.load(address, align=stored.bitwidth // 8) for address in addresses]
        if stored != vector.dtype:
            parts = list(map(builder.fpext, parts, vector.parts))
        return cgutils.pack_struct(builder, parts)

    return build


@intrinsic(prefer_literal=True)
def load(typer: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    """Return ``matrix[row, column : column + width]`` as float64."""
    if not (_is_matrix(matrix) and isinstance(width, types.IntegerLiteral)):
        return None
    vector = Vector(width.literal_value)
    return vector(matrix, row, column, width), _loader(vector)


@intrinsic(prefer_literal=True)
def load_as_stored(typer: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    """Like `load`, in the precision of `matrix`. Arithmetic on the result keeps that precision."""
    if not (_is_matrix(matrix) and isinstance(width, types.IntegerLiteral)):
        return None
    vector = Vector(width.literal_value, matrix.dtype)
    return vector(matrix, row, column, width), _loader(vector)


@intrinsic
def store(typer: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write `vector` to ``matrix[row, column:]``."""
    if not (_is_matrix(matrix) and isinstance(vector, Vector)):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for at, address in enumerate(_addresses(context, builder, signature, args, vector)):
            part = builder.extract_value(args[3], at)
            if matrix.dtype != vector.dtype:
                part = builder.fptrunc(part, _part(matrix.dtype, part.type.count))
            builder.store(part, address, align=matrix.dtype.bitwidth // 8)

    return types.none(matrix, row, column, vector), build


@intrinsic(prefer_literal=True)
def splat(typer: Any, number: Any, width: Any) -> Any:
    """Return `number` in each of `width` lanes."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(width.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_struct(builder, _parts(context, builder, args[0], number, vector))

    return vector(number, width), build


@intrinsic(prefer_literal=True)
def zeros_as_stored(typer: Any, matrix: Any, width: Any) -> Any:
    """Return `width` lanes of zeros in the precision of `matrix`."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(width.literal_value, matrix.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_struct(builder, [part(None) for part in vector.parts])

    return vector(matrix, width), build


@intrinsic
def total(typer: Any, vector: Any) -> Any:
    """Return the sum of the lanes, always added in the same order."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = reduce(builder.fadd, _parts(context, builder, args[0], vector, vector))
        for half in 4, 2, 1:
            value = builder.fadd(*(_pick(builder, value, value, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(value, _INT(0))

    return (types.float64(vector), build) if vector.width % LANES == 0 else None


@intrinsic
def multiply_add(typer: Any, number: Any, vector: Any, addend: Any) -> Any:
    """Return ``number * vector + addend``. Unlike those operators, this rounds alike wherever it is compiled."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            _parts(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)
        ]
        parts = []
        for part, *own in zip(vector.parts, *operands, strict=True):
            name = f"llvm.fmuladd.v{part.count}f{vector.dtype.bitwidth}"
            function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(part, [part] * 3), name)
            parts.append(builder.call(function, own))
        return cgutils.pack_struct(builder, parts)

    return vector(number, vector, addend), build


@intrinsic
def transposed(typer: Any, tile: Any) -> Any:
    """Transpose a tuple of `LANES` vectors of `LANES` lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.extract_value(args[0], (row, 0)) for row in range(LANES)]
        for bit in 1, 2, 4:
            # Swap this bit of the row number with the same bit of the lane number.
            low = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
            rows = [
                _pick(builder, rows[row & ~bit], rows[row | bit], [lane + (row & bit) for lane in low])
                for row in range(LANES)
            ]
        return context.make_tuple(builder, tile, [cgutils.pack_struct(builder, [row]) for row in rows])

    return tile(tile), build


def _lanewise(function: Callable[..., Any], build: Callable[[Any, Any, Any], Any]) -> None:
    """Teach numba `function` of two vectors, or of a vector and a number."""

    @type_callable(function)
    def result(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            vectors = {kind for kind in (left, right) if not isinstance(kind, types.Number)}
            return next(iter(vectors)) if [type(kind) for kind in vectors] == [Vector] else None

        return typer

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        operands = [_parts(context, builder, *pair, signature.return_type) for pair in pairs]
        return cgutils.pack_struct(builder, list(map(partial(build, builder), *operands)))

    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


def maximum(left: Any, right: Any) -> Any:
    """Return the larger value in each lane."""
    return np.maximum(left, right)


def minimum(left: Any, right: Any) -> Any:
    """Return the smaller value in each lane."""
    return np.minimum(left, right)


def flush(vector: Any, floor: Any) -> Any:
    """Return `vector` with zeros where its magnitude is at most `floor`."""
    return np.where(np.abs(vector) > floor, vector, 0.0)


def _flush(builder: Any, vector: Any, floor: Any) -> Any:
    name = f"llvm.fabs.v{vector.type.count}f{64 if vector.type.element == ir.DoubleType() else 32}"
    absolute = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector.type, [vector.type]), name
    )
    is_above = builder.fcmp_ordered(">", builder.call(absolute, [vector]), floor)
    return builder.select(is_above, vector, vector.type(None))


def _fusable(instruction: str, builder: Any, left: Any, right: Any) -> Any:
    # A product and a sum may fuse, but nothing is reordered, so results repeat bit for bit.
    return getattr(builder, instruction)(left, right, flags=["contract"])


for _name in "add", "sub", "mul":
    _lanewise(getattr(operator, _name), partial(_fusable, f"f{_name}"))
    _lanewise(getattr(operator, f"i{_name}"), partial(_fusable, f"f{_name}"))
_lanewise(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_lanewise(maximum, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_lanewise(minimum, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_lanewise(flush, _flush)
