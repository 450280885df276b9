"""Numba's compiler, less all that a kernel has no use for.

Left to itself, Numba optimises each helper and makes machine code for it, and then does both again
for the caller. Here a helper stays plain LLVM code, and the whole kernel is optimised once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba.core import codegen, compiler, registry, types, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import models, register_model

# These serve closures, `with`, `raise`, arrays and `literal_unroll`, or only write annotations.
_IDLE_PASSES = {
    "AnnotateTypes",
    "FindLiterallyCalls",
    "InlineClosureLikes",
    "InlineInlinables",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "RewriteDynamicRaises",
    "RewriteSemanticConstants",
    "WithLifting",
}


class _ShortPipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [x for x in manager.passes if x[0].__name__ not in _IDLE_PASSES]
        manager.finalize()
        return [manager]


class _KnownFunction(types.Function):  # type: ignore[misc]
    """Numba would search all overloads again for each `+`, several times a line."""

    def get_call_type(self, context: Any, kinds: Any, keywords: Any) -> Any:
        if keywords:
            return super().get_call_type(context, kinds, keywords)
        found, key = self.__dict__.setdefault("found", {}), tuple(kinds)
        if key not in found:
            found[key] = super().get_call_type(context, kinds, keywords)
        return found[key]


register_model(_KnownFunction)(models.OpaqueModel)


class _KernelTyping(typing.Context):  # type: ignore[misc]
    def resolve_value_type(self, value: Any) -> Any:
        return self._remembering(super().resolve_value_type(value))

    def resolve_function_type(self, function: Any, kinds: Any, keywords: Any) -> Any:
        function = self._remembering(self._lookup_global(function) or function)
        return super().resolve_function_type(function, kinds, keywords)

    @staticmethod
    def _remembering(kind: Any) -> Any:
        return _known(kind) if type(kind) is types.Function else kind


@cache
def _known(function: Any) -> _KnownFunction:
    return _KnownFunction(function.templates)


@cache
def _contexts() -> tuple[Any, Any]:
    typing_context = _KernelTyping()
    target = registry.cpu_target.target_context.subtarget(typing_context=typing_context)
    return typing_context, target


class _KernelCode(codegen.CPUCodeLibrary):  # type: ignore[misc]
    """Linked and optimised, but never loaded: `compile_kernel` makes the machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCode(_KernelCode):
    def _optimize_final_module(self) -> None:
        """Its caller does that."""


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_function(function: Callable[..., Any], kinds: tuple[Any, ...], is_helper: bool) -> Any:
    """Numba's `CompileResult`. NUMBA_DISABLE_JIT has no say: kernels cannot run as Python."""
    (typing_context, target), flags = _contexts(), compiler.Flags()
    # Without Numba's runtime and wrappers the machine code stands alone, and loads without Numba.
    flags.nrt = flags.boundscheck = False
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_compile = True
    flags.error_model, flags.forceinline, flags.enable_ssa = "numpy", is_helper, True
    code = (_HelperCode if is_helper else _KernelCode)(target.codegen(), "kernel")
    compiled = compiler.compile_extra(
        typing_context, target, function, kinds, None, flags, {},
        library=code, pipeline_class=_ShortPipeline,
    )  # fmt: skip
    code.finalize()
    return compiled


@cache
def compile_helper(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    return compile_function(function, kinds, is_helper=True)
