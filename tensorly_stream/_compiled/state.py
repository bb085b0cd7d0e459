"""Objects that Python and kernels share.

A `State` subclass declares its fields by annotation: ``int``, ``float``, an array kind from this module, or
another `State`. Kernels receive the object as one pointer, so a call costs the same however many arrays it
holds; a NamedTuple of twenty arrays costs more than a whole event. Unlike a jitclass, it can be cached. numba's
structref can be too, but it counts references, and Python needs a compiled function to read or write each field.
Kernels may assign numbers and write into arrays. Only Python replaces an array.
"""

import inspect
import struct
from functools import cache, reduce
from typing import Annotated, Any, ClassVar, get_args, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.extending import (
    NativeValue,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype, from_dtype

from tensorly_stream._compiled.cache import fingerprint
from tensorly_stream._compiled.jit import Function, inlined, kernel
from tensorly_stream._compiled.lanes import aligned_zeros, data_address
from tensorly_stream._compiled.pipeline import with_fields

Floats = Annotated[np.ndarray, types.float64[::1]]
Matrix = Annotated[np.ndarray, types.float64[:, ::1]]
SingleMatrix = Annotated[np.ndarray, types.float32[:, ::1]]
Ints = Annotated[np.ndarray, types.int64[::1]]
IntMatrix = Annotated[np.ndarray, types.int64[:, ::1]]
# Unsigned, so that indexing with them needs no test for negative values.
Id = Annotated[int, types.uint32]
Ids = Annotated[np.ndarray, types.uint32[::1]]
IdMatrix = Annotated[np.ndarray, types.uint32[:, ::1]]
Keys = Annotated[np.ndarray, types.uint64[::1]]

_NUMBERS = {int: types.int64, float: types.float64}
_WORD = ir.IntType(64)


def compiled(method: Function) -> Function:
    """Make a method of a `State` one that kernels call.

    Arguments annotated ``int`` or ``float`` are converted to those, so that it is compiled only once.
    """
    method.kernel = kernel(method)  # type: ignore[attr-defined]
    return method


def expanded(method: Function) -> Function:
    """Make a method `compiled`, and always expanded in its callers."""
    method.kernel = inlined(method)  # type: ignore[attr-defined]
    return method


def resized(array: np.ndarray, length: int, n_kept: int | None = None) -> np.ndarray:
    """Return `length` rows: the first `n_kept` of `array` (by default all), then zeros."""
    new = aligned_zeros((length, *array.shape[1:]), array.dtype)
    kept = array[:n_kept]
    new[: len(kept)] = kept
    return new


def is_oversized(n_used: int, capacity: int) -> bool:
    """Tell whether storage is large and mostly idle."""
    return capacity > max(16 * n_used, 4096)


def capacity_for(n_used: int, capacity: int) -> int:
    """Return the power of two to hold `n_used` items and a few more: `capacity`, unless full or mostly idle."""
    if n_used + 2 <= capacity and not is_oversized(n_used, capacity):
        return capacity
    return 1 << max(n_used + n_used // 4, 32).bit_length()


def _kind_of(cls: type, name: str, hint: Any, kinds: Any, allowed: str) -> Any:
    """Return numba's type for a field, which must be one of `kinds`."""
    kind = get_args(hint)[-1] if get_args(hint) else _NUMBERS.get(hint, getattr(hint, "_numba_type_", None))
    if not isinstance(kind, kinds):
        raise TypeError(f"{cls.__name__}.{name} must be annotated {allowed}, not {hint}. A flag is an int.")
    return kind


class Record:
    """Base class of a table's rows, whose fields are annotated ``int``, ``float`` or `Id`.

    A table is a structured array: kernels write ``table[i].mass``, and Python ``table["mass"]``. A `State` declares
    one as ``Annotated[np.ndarray, Share.table()]``.
    """

    dtype: ClassVar[np.dtype]

    def __init_subclass__(cls) -> None:
        hints = inspect.get_annotations(cls)
        kinds = {
            name: _kind_of(cls, name, hint, types.Number, "int, float or Id") for name, hint in hints.items()
        }
        cls.dtype = np.dtype([(name, as_dtype(kind)) for name, kind in kinds.items()], align=True)

    @classmethod
    def table(cls, ndim: int = 1) -> Any:
        """Return numba's type for a table."""
        return types.Array(from_dtype(cls.dtype), ndim, "C")

    @classmethod
    def zeros(cls, *shape: int) -> np.ndarray:
        return aligned_zeros(shape, cls.dtype)


class State:
    """Base class of shared objects. Numbers start at zero; arrays must be assigned before a kernel runs."""

    _fields: ClassVar[dict[str, tuple[int, Any]]]
    _n_words: ClassVar[int]
    _numba_type_: ClassVar["_StateType"]

    def __init_subclass__(cls) -> None:
        cls._numba_type_ = _StateType(cls)
        cls._fields = {}
        cls._n_words = 0
        for name, hint in get_type_hints(cls, include_extras=True).items():
            if name.startswith("_"):
                continue
            if hint in (int, float):
                field = _NUMBERS[hint]
                setattr(cls, name, _number("_ints" if hint is int else "_floats", cls._n_words))
            else:
                allowed = "int, float, an array kind such as Matrix, or a State"
                field = _kind_of(cls, name, hint, types.Array | _StateType, allowed)
                setattr(cls, name, _Reference(name, cls._n_words, field))
            cls._fields[name] = cls._n_words, field
            cls._n_words += 1 + getattr(field, "ndim", 0)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        words = np.zeros(cls._n_words, np.int64)
        view = words.data.cast("B")
        vars(self).update(_ints=view.cast("q"), _floats=view.cast("d"), _address=data_address(words))
        return self


def _number(view: str, slot: int) -> property:
    return property(
        lambda self: vars(self)[view][slot], lambda self, x: vars(self)[view].__setitem__(slot, x)
    )


class _Reference:
    """A field that holds an array or a `State`: kept alive in ``__dict__``, described in the words."""

    def __init__(self, name: str, slot: int, kind: Any) -> None:
        self.name = name
        self.offset = 8 * slot
        self.kind = kind
        self.write = struct.Struct(f"{1 + getattr(kind, 'ndim', 0)}q").pack_into
        self.form = (as_dtype(kind.dtype), kind.ndim, True) if isinstance(kind, types.Array) else None

    def __set__(self, state: Any, value: Any) -> None:
        if isinstance(value, State):
            words = [value._address]  # type: ignore[attr-defined]
        elif (value.dtype, value.ndim, value.flags.c_contiguous) == self.form:
            words = [data_address(value), *value.shape]
        else:
            raise TypeError(f"{self.name} must be {self.kind}")
        # Signals are handled only after a call, so Ctrl-C cannot separate these two.
        state.__dict__[self.name] = value
        self.write(state._ints, self.offset, *words)


class _StateType(types.Type):
    def __init__(self, cls: type[State]) -> None:
        self.cls = cls
        self.sources = fingerprint(cls.__module__)
        super().__init__(f"{cls.__module__}.{cls.__name__}")

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.cls, "_numba_type_")


@register_model(_StateType)
class _StateModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _StateType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StateType

    def generic_resolve(self, kind: _StateType, name: str) -> Any:
        if name in kind.cls._fields:
            return kind.cls._fields[name][1]
        method = getattr(kind.cls, name, None)
        return types.BoundFunction(_template(method), kind) if hasattr(method, "kernel") else None


@cache
def _template(method: Any) -> type:
    """Return what tells numba how to call a method."""
    callee = types.Dispatcher(method.kernel)
    hints = [parameter.annotation for parameter in inspect.signature(method).parameters.values()][1:]

    class Call(AbstractTemplate):
        key = method

        def generic(self, args: Any, kwargs: Any) -> Any:
            if kwargs or len(args) != len(hints):
                raise TypeError(
                    f"A kernel must pass {method.__qualname__} its {len(hints)} argument(s) by position. "
                    "Compiled methods have no defaults or keywords."
                )
            args = [_NUMBERS.get(hint) or types.unliteral(arg) for hint, arg in zip(hints, args, strict=True)]
            return callee.get_call_type(self.context, (self.this, *args), kwargs).as_method()

    @lower_builtin(method, _StateType, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        call = context.get_function(callee, signature)
        context.add_linking_libs(call.libs)
        return call(builder, args)

    return Call


def _pointer(builder: Any, state: Any, slot: int, pointee: Any) -> Any:
    return builder.bitcast(builder.gep(state, [_WORD(slot)]), pointee.as_pointer())


@lower_getattr_generic(_StateType)
def _get(context: Any, builder: Any, kind: _StateType, state: Any, name: str) -> Any:
    slot, field = kind.cls._fields[name]
    if isinstance(field, types.Number):
        return builder.load(_pointer(builder, state, slot, context.get_value_type(field)))

    def constant(offset: int, pointee: Any) -> Any:
        """Load a word that no kernel changes, which LLVM may therefore lift out of loops."""
        word = builder.load(_pointer(builder, state, slot + offset, pointee))
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
        return word

    if isinstance(field, _StateType):
        return constant(0, _WORD.as_pointer())
    shape = [constant(1 + axis, _WORD) for axis in range(field.ndim)]
    size = _WORD(field.dtype.bitwidth // 8)
    strides = [*(builder.mul(length, size) for length in shape[1:]), size]
    return with_fields(
        context,
        builder,
        field,
        nitems=reduce(builder.mul, shape),
        itemsize=size,
        data=constant(0, context.get_data_type(field.dtype).as_pointer()),
        shape=cgutils.pack_array(builder, shape),
        strides=cgutils.pack_array(builder, strides),
    )


@lower_setattr_generic(_StateType)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    slot, field = signature.args[0].cls._fields[name]
    value = context.cast(builder, args[1], signature.args[1], field)
    builder.store(value, _pointer(builder, args[0], slot, value.type))


@unbox(_StateType)
def _unbox(kind: _StateType, state: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(state, "_address")
    pointer = c.builder.bitcast(c.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(pointer)
