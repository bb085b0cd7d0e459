"""numba's compiler, without the work that kernels do not need. That shortens the wait at a first call.

Kernels count no references and have no closures or array expressions, so the passes for those are left out. And
numba spells out ``array[i, j]`` or a loop in some sixty instructions, which Python must build and LLVM then remove.
"""

import copy
import operator
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import cgutils, typed_passes, untyped_passes
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower

from tensorly_stream._compiled.linking import CompactProgram, Fragment, Program

_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,
)


def field_of(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
    """Return a field of one of numba's structures, such as the ``shape`` of an array."""
    return builder.extract_value(value, context.data_model_manager[kind].get_field_position(name))


def with_fields(context: Any, builder: Any, kind: Any, **fields: Any) -> Any:
    """Return a structure with these fields, and zeros in the others."""
    value = context.get_constant_null(kind)
    for name, field in fields.items():
        value = builder.insert_value(value, field, context.data_model_manager[kind].get_field_position(name))
    return value


class _Lower(Lower):
    """Spells out loops over a range, and single items of C-ordered arrays, as a C compiler would."""

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        own = self.typeof(expression.value.name) if expression.op in ("getiter", "iternext") else None
        if not isinstance(own, types.RangeType | types.RangeIteratorType):
            return super().lower_expr(kind, expression)
        builder = self.builder
        field = partial(field_of, self.context, builder, own, self.loadvar(expression.value.name))
        if isinstance(own, types.RangeType):
            counter = cgutils.alloca_once_value(builder, field("start"))
            return with_fields(
                self.context, builder, kind, iter=counter, stop=field("stop"), step=field("step")
            )
        counter = field("iter")
        number = builder.load(counter)
        stop = field("stop")
        step = field("step")
        builder.store(builder.add(number, step, flags=["nsw"]), counter)
        rises = builder.icmp_signed(">", step, step.type(0))
        is_inside = builder.select(rises, *(builder.icmp_signed(sign, number, stop) for sign in "<>"))
        return with_fields(self.context, builder, kind, first=number, second=is_inside)

    def lower_getitem(self, kind: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_getitem(kind, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        return self.context.cast(
            self.builder, self.context.unpack_value(self.builder, dtype, address), dtype, kind
        )

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        self.context.pack_value(self.builder, dtype, self._cast_var(value, dtype), address)

    def lower_binop(self, kind: Any, expression: Any, function: Any) -> Any:
        """Remember the signature, for which numba would search up to four more times."""
        if function in (operator.pow, operator.ipow):  # These have special code for a constant.
            return super().lower_binop(kind, expression, function)
        signature = self.fndesc.calltypes[expression]
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        typer = _remembering(self.context.typing_context)
        function = typer.resolve_value_type(function)
        build = self.context.get_function(function, typer.resolve_function_type(function, signature.args, {}))
        return self.context.cast(self.builder, build(self.builder, operands), signature.return_type, kind)

    def alloca_lltype(self, name: str, kind: Any, datamodel: Any = None) -> Any:
        """Make room for a variable, without describing it to a debugger."""
        return cgutils.alloca_once(self.builder, kind, name=name)

    def _address(self, array: Any, index: Any) -> Any:
        """Point at ``array[index]`` if that is one item, and otherwise return None."""
        context = self.context
        builder = self.builder
        kind = self.typeof(array.name)
        if (
            not (isinstance(kind, types.Array) and kind.layout == "C" and kind.aligned)
            or context.enable_boundscheck
        ):
            return None
        index_kind = self.typeof(index.name)
        is_tuple = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if is_tuple else [index_kind]
        if len(kinds) != kind.ndim or not all(isinstance(own, types.Integer) for own in kinds):
            return None
        value = self.loadvar(array.name)
        indices = self.loadvar(index.name)
        shape = field_of(context, builder, kind, value, "shape")
        offset = None
        for axis, own in enumerate(cgutils.unpack_tuple(builder, indices) if is_tuple else [indices]):
            length = builder.extract_value(shape, axis)
            own = context.cast(builder, own, kinds[axis], types.intp)
            if kinds[axis].signed and getattr(kinds[axis], "literal_value", -1) < 0:
                own = builder.select(
                    builder.icmp_signed("<", own, own.type(0)), builder.add(own, length), own
                )
            offset = builder.add(builder.mul(offset, length), own) if axis else own
        return builder.gep(field_of(context, builder, kind, value, "data"), [offset])


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "tensorly_stream_lowering"
    lowering_class = _Lower


@cache
def _remembering(context: Any) -> Any:
    """Return a typing context that resolves each call once, not at each place and in each round of inference."""
    resolved = cache(lambda function, args: context.resolve_function_type(function, args, {}))

    def resolve(function: Any, args: Any, keywords: Any) -> Any:
        if keywords or not all(isinstance(kind, types.Type) for kind in args):
            return context.resolve_function_type(function, args, keywords)
        return resolved(function, tuple(args))

    twin = copy.copy(context)
    twin.resolve_function_type = resolve
    return twin


class _Compiler(Compiler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.typingctx = _remembering(self.state.typingctx)

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class EntryCompiler(_Compiler):
    """The ``pipeline_class`` of a function that Python calls."""

    library_class = Program

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library = self.library_class(self.state.targetctx.codegen(), "entry")
        self.state.library.enable_object_caching()


class CompactCompiler(EntryCompiler):
    library_class = CompactProgram


class InnerCompiler(_Compiler):
    """The ``pipeline_class`` of a function that Python never calls."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        context = self.state.targetctx = self.state.targetctx.subtarget()
        self.state.library = Fragment(context.codegen(), "kernel")
        # Any distinct built-in will do: it is only the key by which callers find the library.
        context.get_executable = lambda *args: object().__sizeof__
