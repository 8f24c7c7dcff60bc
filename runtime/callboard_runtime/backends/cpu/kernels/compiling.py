"""How Python functions become kernels. This is where Numba's internals are used most.

Each operation of a tape is compiled by itself, for one `spec`, when a model first needs it, and is
cached on disk. So nobody waits for the compiler to build what they will not run.
"""

import functools
import hashlib
import types as python_types
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import numba
from numba.core import cgutils, codegen, compiler, imputils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from callboard_runtime.backends.cpu.kernels.isa import ISA, TARGET
from callboard_runtime.backends.cpu.kernels.native import PointerType, Value, primitive, record_type
from callboard_runtime.models.progress import progress_bar

Function = TypeVar("Function", bound=Callable[..., Any])


class _SpecType(types.Type):  # type: ignore[misc]
    """A Python object that a kernel is compiled for. Its attributes are constants there."""

    def __init__(self, spec: Hashable) -> None:
        self.spec = spec
        super().__init__(f"spec_{_digest(repr(spec))}")


register_model(_SpecType)(models.OpaqueModel)


@infer_getattr
class _SpecAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _SpecType

    def generic_resolve(self, kind: _SpecType, name: str) -> Any:
        return numba.typeof(getattr(kind.spec, name))


@lower_getattr_generic(_SpecType)  # type: ignore[untyped-decorator]
def _spec_attribute(context: Any, builder: Any, kind: _SpecType, value: Any, name: str) -> Any:
    constant = getattr(kind.spec, name)
    result = numba.typeof(constant)
    lowered = context.get_constant_generic(builder, result, constant)
    return imputils.impl_ret_untracked(context, builder, result, lowered)


class _LinkedOnly(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Numba would optimise and assemble a helper by itself, and again in each of its callers."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _helper(function: Function, inline: bool) -> Function:
    @functools.cache
    def compile_for(kinds: tuple[Any, ...]) -> Any:
        flags, context = compiler.Flags(), cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.no_rewrites, flags.error_model, flags.forceinline = True, "numpy", inline
        library = _LinkedOnly(context.codegen(), function.__name__)
        typing = cpu_target.typing_context
        return compiler.compile_extra(typing, context, function, kinds, None, flags, {}, library)

    def define(typing_context: Any, *kinds: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))
        compiled = compile_for(kinds)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([compiled.library])
            values = cgutils.unpack_tuple(builder, arguments[0])
            return context.call_internal(builder, compiled.fndesc, compiled.signature, values)

        return compiled.signature.return_type(types.StarArgTuple.from_types(kinds)), generate

    define.__name__, define.__doc__ = function.__name__, function.__doc__
    return cast(Function, intrinsic(define))


def kernel(function: Function) -> Function:
    """Make a function one that compiled code can call, with positional arguments."""
    return _helper(function, inline=False)


def inlined(function: Function) -> Function:
    """A kernel that is always compiled into its callers, so that vectors stay in registers."""
    return _helper(function, inline=True)


def entry_point(*, release_gil: bool) -> Callable[[Function], Function]:
    """Make a function of integers one that Python can call. Its first call compiles it."""

    def decorate(function: Function) -> Function:
        @functools.cache
        def compiled() -> Any:
            signature = (types.int64,) * function.__code__.co_argcount
            return _compile(function, signature, nogil=release_gil).entry_point

        return cast(Function, functools.wraps(function)(lambda *words: compiled()(*words)))

    return decorate


@functools.cache
def compile_operation(function: Callable[..., None], spec: Hashable) -> Any:
    """An operation takes its own record, the tick, a share of the work, scratch and `spec`."""
    records = map(record_type, list(get_type_hints(function).values())[:3])
    signature = (*records, PointerType(types.float32), _SpecType(spec))
    return _compile(function, signature, no_cpython_wrapper=True)


@functools.cache
def operation_address(function: Callable[..., None], spec: Hashable) -> int:
    """Compile an operation, or load it, for `call_operation`."""
    compiled = compile_operation(function, spec)
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@primitive(types.void)
def call_operation(builder: Any, address: Value, *pointers: Value) -> None:
    """Takes the addresses of all that the operation does, but for `spec`, which has none."""
    convention, kinds = address.context.call_conv, [types.voidptr] * (len(pointers) + 1)
    function_type = convention.get_function_type(types.none, kinds)
    function = builder.inttoptr(address.integer, function_type.as_pointer())
    arguments = [*(each.address.pointer for each in pointers), cgutils.voidptr_t(None)]
    convention.call_function(builder, function, types.none, kinds, arguments)


@functools.cache
def _compile(function: Any, signature: tuple[Any, ...], **options: bool) -> Any:
    # Numba's cache would notice only a change to the function's own file, and processes that
    # add different signatures to one index can mix them up. So each version has its own name.
    version = python_types.FunctionType(function.__code__, function.__globals__)
    version.__qualname__ += "_" + _digest(repr((_source_digest(), TARGET, ISA, signature)))
    options |= {"cache": True, "no_cfunc_wrapper": True, "no_rewrites": True, "_nrt": False}
    with global_compiler_lock:
        dispatcher = numba.njit(error_model="numpy", pipeline_class=_Announced, **options)(version)
        dispatcher.compile(signature)
    return dispatcher.overloads[signature]


class _Announced(compiler.Compiler):  # type: ignore[misc]
    """Numba comes here only for what is not in its cache."""

    def compile_extra(self, function: Any) -> Any:
        with progress_bar(f"Compiling {function.__name__} for {ISA.name}, on this run only"):
            return super().compile_extra(function)


@functools.cache
def _source_digest() -> str:
    kernels = Path(__file__).parent
    with_constants = ["backends/noise", "scheduling/plan", "models/ops", "models/layout"]
    paths = [*kernels.glob("*.py"), *(kernels.parents[2] / f"{name}.py" for name in with_constants)]
    return _digest("".join(path.read_text("utf-8") for path in sorted(paths)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
