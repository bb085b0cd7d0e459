"""Optimises each kernel once for each entry point that runs it.

numba optimises each function together with copies of all that it calls and turns the lot into machine code, so a
kernel five calls deep is compiled five times. Only entry points are ever run. So an inner kernel stays a `Fragment`
of LLVM's intermediate code, and an entry point is a `Program` that links each of its fragments once.
"""

from functools import cache
from typing import Any

from llvmlite.binding import Linkage, parse_assembly
from numba.core.codegen import JITCodeLibrary


class Fragment(JITCodeLibrary):
    """The code of a function that Python never calls, without that of its callees."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """Return this function's code together with that of all its callees."""
        libraries = _callees(self, {self: None})
        whole = _linked([library._final_module for library in libraries if isinstance(library, Fragment)])
        for library in libraries:
            if not isinstance(library, Fragment):
                whole.link_in(library._get_module_for_linking(), preserve=True)
        for function in whole.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr  # LLVM may drop it once all calls to it are expanded.
        return whole


class Program(JITCodeLibrary):
    """The code of an entry point. It links its kernels as one, so that each comes once."""

    _linking_libraries: list[Any]
    _optimize_functions = Fragment._optimize_functions

    def finalize(self) -> None:
        libraries = self._linking_libraries
        kernels = Fragment(self._codegen, "kernels")
        kernels._linking_libraries = [library for library in libraries if isinstance(library, Fragment)]
        self._linking_libraries = [
            kernels,
            *(library for library in libraries if not isinstance(library, Fragment)),
        ]
        super().finalize()


class CompactProgram(Program):
    """A `Program` whose loops LLVM neither unrolls nor vectorises."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration and _can_mark_functions():
                function.add_function_attribute("optsize")
        super()._optimize_final_module()


@cache
def _can_mark_functions() -> bool:
    """Older llvmlite puts a function's attribute on its result, which LLVM refuses. It then compiles for longer."""
    module = parse_assembly("define i32 @f() { ret i32 0 }")
    module.get_function("f").add_function_attribute("optsize")
    return "optsize i32" not in str(module)


def _callees(library: Any, found: dict[Any, None]) -> dict[Any, None]:
    """Add all that a library needs to the ordered set `found`. Any library but a `Fragment` is whole."""
    for callee in library._linking_libraries:
        if callee not in found:
            found[callee] = None
            if isinstance(callee, Fragment):
                _callees(callee, found)
    return found


def _linked(modules: list[Any]) -> Any:
    """Return a new module with all of these. Linking takes time by the size of its target, so it goes by halves."""
    if len(modules) == 1:
        return modules[0].clone()
    half = len(modules) // 2
    whole = _linked(modules[:half])
    whole.link_in(_linked(modules[half:]))
    return whole
