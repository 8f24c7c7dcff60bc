"""Typed pointers, atomics and waiting: what kernels need that Numba lacks."""

import functools
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from callboard_runtime.backends.cpu.kernels.machine import IS_X86

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer: TypeAlias = Any
"""Supports `p[i]`, `p[i] = x` and `p + n`, counted in elements."""
Record: TypeAlias = Any
Element: TypeAlias = Any
"""A value that stands for its type."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
CACHE_LINE = 64
HUGE_PAGE = 2 * 2**20
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile a function for other kernels to call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel that is always compiled into its callers, so that vectors stay in registers."""
    return cast(
        Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    )


def entry_point(*, release_gil: bool) -> Callable[[Function], Function]:
    """Compile a function for Python to call, and cache it on disk with all the kernels it uses."""

    def decorate(function: Function) -> Function:
        # Numba would notice only a change to the function's own file. Its name is in the key too.
        function.__qualname__ += f"_{_source_digest()}"
        return cast(Function, numba.njit(cache=True, nogil=release_gil, **_OPTIONS)(function))

    return decorate


@functools.cache
def _source_digest() -> str:
    kernels = Path(__file__).parent
    constants = [kernels.parents[1] / "noise.py", kernels.parents[2] / "scheduling" / "plan.py"]
    sources = b"".join(path.read_bytes() for path in sorted(kernels.glob("*.py")) + constants)
    return hashlib.sha256(sources).hexdigest()[:16]


def primitive(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM instructions into one that kernels can call.

    It is given the IR builder and its arguments as `Value`s. `returns` is a Numba type, or a
    function from the arguments' types to one.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            unpacked = cgutils.unpack_tuple(builder, arguments[0])
            values = [
                Value(context, *pair) for pair in zip(unpacked, signature.args[0], strict=True)
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        def define(typing_context: Any, *kinds: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            result = returns if isinstance(returns, types.Type) else returns(*kinds)
            return result(types.StarArgTuple.from_types(kinds)), generate

        define.__name__, define.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(define)

    return decorate


class Value:
    """An argument of a primitive: its LLVM value and its Numba type."""

    def __init__(self, context: Any, value: Any, kind: Any) -> None:
        self.context, self.ir, self.kind = context, value, kind

    def to(self, builder: Any, kind: Any) -> Any:
        return self.context.cast(builder, self.ir, self.kind, kind)

    def integer(self, builder: Any) -> Any:
        return self.to(builder, types.int64)

    @property
    def points_to_bfloat(self) -> bool:
        return bool(self.kind.element == types.uint16)


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


# Pointers


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.element).get_data_type().as_pointer())


def _element_of(like: Any) -> Any:
    if isinstance(like, PointerType):
        return like.element
    return like.dtype if isinstance(like, types.DTypeSpec) else like


@primitive(lambda address, like: PointerType(_element_of(like)))
def pointer(builder: Any, address: Value, like: Value) -> Any:
    """Cast an address or a pointer. `like` is a dtype, an example value or another pointer."""
    kind = address.context.get_value_type(PointerType(_element_of(like.kind)))
    if isinstance(address.kind, PointerType):
        return builder.bitcast(address.ir, kind)
    return builder.inttoptr(address.integer(builder), kind)


@primitive(types.int64)
def address_of(builder: Any, target: Value) -> Any:
    return builder.ptrtoint(target.ir, I64)


@primitive(types.int64)
def size_of(builder: Any, like: Value) -> Any:
    return I64(_element_of(like.kind).bitwidth // 8)


def _element_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(arguments[0], [index], inbounds=True)


def _is_indexing(target: Any, index: Any) -> bool:
    return isinstance(target, PointerType) and isinstance(index, types.Integer)


def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    at = _element_address(context, builder, signature, arguments)
    return context.unpack_value(builder, signature.return_type, at)


def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    element = signature.args[0].element
    value = context.cast(builder, arguments[2], signature.args[2], element)
    context.pack_value(
        builder, element, value, _element_address(context, builder, signature, arguments)
    )
    return context.get_dummy_value()


def overload_operator(function: Any, typer: Any, operands: list[Any], lower: Any) -> None:
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *operands)(lower)


for _addition in (operator.add, operator.iadd):
    overload_operator(
        _addition,
        lambda target, index: target if _is_indexing(target, index) else None,
        [PointerType, types.Integer],
        _element_address,
    )
overload_operator(
    operator.getitem,
    lambda target, index: target.element if _is_indexing(target, index) else None,
    [PointerType, types.Integer],
    _get_item,
)
overload_operator(
    operator.setitem,
    lambda target, index, value: types.void if _is_indexing(target, index) else None,
    [PointerType, types.Integer, types.Any],
    _set_item,
)


@primitive(types.void)
def copy_bytes(builder: Any, target: Value, source: Value, count: Value) -> None:
    ends = (builder.inttoptr(end.integer(builder), I8.as_pointer()) for end in (target, source))
    cgutils.raw_memmove(builder, *ends, count.integer(builder), 1)


def emit_prefetch(builder: Any, address: Any, level: int, to_write: bool = False) -> None:
    line = builder.inttoptr(address, I8.as_pointer())
    call(
        builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(4 - level), I32(1)
    )


@primitive(types.void)
def prefetch(builder: Any, address: Value) -> None:
    """Start loading a line into the second-level cache. Any address is safe."""
    emit_prefetch(builder, address.integer(builder), level=2)


@primitive(types.void)
def prefetch_to_write(builder: Any, target: Value) -> None:
    """A store that misses the cache would hold up all those behind it."""
    emit_prefetch(builder, builder.ptrtoint(target.ir, I64), level=1, to_write=True)


# Threads


@primitive(types.int64)
def atomic_load(builder: Any, counter: Value) -> Any:
    return builder.load_atomic(counter.ir, "acquire", 8)


@primitive(types.void)
def atomic_store(builder: Any, counter: Value, value: Value) -> None:
    builder.store_atomic(value.integer(builder), counter.ir, "release", 8)


@primitive(types.int64)
def atomic_add(builder: Any, counter: Value, amount: Value) -> Any:
    """Return the sum."""
    step = amount.integer(builder)
    return builder.add(builder.atomic_rmw("add", counter.ir, step, "seq_cst"), step)


@primitive(types.int64)
def atomic_max(builder: Any, counter: Value, value: Value) -> Any:
    """Return what was there before."""
    return builder.atomic_rmw("max", counter.ir, value.integer(builder), "seq_cst")


@primitive(types.void)
def spin(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(builder: Any) -> None:
    call(builder, "sched_yield", I32)


@primitive(types.void)
def sleep(builder: Any, microseconds: Value) -> None:
    call(builder, "usleep", I32, microseconds.to(builder, types.int32))
