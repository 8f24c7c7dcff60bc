"""Typed pointers, records, atomics and waiting: what kernels need that Numba lacks."""

import functools
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, get_origin, get_type_hints

import attrs
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from callboard_runtime.backends.cpu.kernels.emitting import I8, I32, I64, Address, Builder, Ir, call
from callboard_runtime.backends.cpu.kernels.isa import TARGET

Pointer: TypeAlias = Any
"""Supports `p[i]`, `p[i] = x` and `p + n`, counted in elements."""

HUGE_PAGE = 2 * 2**20
_FIELD_TYPES = {int: "i8", float: "f4", bool: "?"}


@functools.cache
def dtype_of(record: type) -> np.dtype[np.void]:
    """How a `NamedTuple` lies in memory. `Annotated` can give a field another NumPy type."""

    def field_type(hint: Any) -> Any:
        if get_origin(hint) is Annotated:
            return hint.__metadata__[0]
        return _FIELD_TYPES.get(hint) or dtype_of(hint)

    hints = get_type_hints(record, include_extras=True)
    return np.dtype([(name, field_type(hint)) for name, hint in hints.items()], align=True)


def record_type(record: type) -> Any:
    return numba.from_dtype(dtype_of(record))


@attrs.frozen
class Value:
    """An argument of a primitive: its LLVM value and its Numba type."""

    context: Any
    builder: Builder
    ir: Ir
    kind: Any

    def to(self, kind: Any) -> Ir:
        return self.context.cast(self.builder, self.ir, self.kind, kind)

    def field(self, name: str) -> "Value":
        """Of a named tuple."""
        index = self.kind.fields.index(name)
        value = self.builder.extract_value(self.ir, index)
        return attrs.evolve(self, ir=value, kind=self.kind[index])

    @property
    def integer(self) -> Ir:
        return self.to(types.int64)

    @property
    def address(self) -> Address:
        """Of a pointer, or of an integer that holds one."""
        builder = self.builder
        if isinstance(self.kind, PointerType):
            return Address(builder, builder.bitcast(self.ir, cgutils.voidptr_t))
        return Address(builder, builder.inttoptr(self.integer, cgutils.voidptr_t))

    @property
    def spec(self) -> Any:
        """The Python object, if this is what the kernel is being compiled for."""
        return self.kind.spec

    @property
    def points_to_bfloat(self) -> bool:
        return bool(self.kind.element == types.uint16)


def primitive(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM instructions into one that kernels can call.

    It is given the IR builder and its arguments as `Value`s. `returns` is a Numba type, or a
    function from the arguments' types to one.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, arguments: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
            result = emit(builder, *(Value(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if result is None else result

        def define(typing_context: Any, *kinds: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            result = returns if isinstance(returns, types.Type) else returns(*kinds)
            return result(types.StarArgTuple.from_types(kinds)), generate

        define.__name__, define.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(define)

    return decorate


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
    if isinstance(like, types.NamedTupleClass):
        return record_type(like.instance_class)
    return like.dtype


@primitive(lambda address, like: PointerType(_element_of(like)))
def pointer(builder: Builder, address: Value, like: Value) -> Ir:
    """Cast an address or a pointer. `like` is a NumPy type, a record's class or another pointer."""
    kind = address.context.get_value_type(PointerType(_element_of(like.kind)))
    return builder.bitcast(address.address.pointer, kind)


@primitive(types.int64)
def address_of(builder: Builder, target: Value) -> Ir:
    return builder.ptrtoint(target.ir, I64)


def _element_address(context: Any, builder: Builder, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(arguments[0], [index], inbounds=True)


def _is_indexing(target: Any, index: Any) -> bool:
    return isinstance(target, PointerType) and isinstance(index, types.Integer)


def _get_item(context: Any, builder: Builder, signature: Any, arguments: Any) -> Any:
    at = _element_address(context, builder, signature, arguments)
    return context.unpack_value(builder, signature.return_type, at)


def _set_item(context: Any, builder: Builder, signature: Any, arguments: Any) -> Any:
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
def copy_bytes(builder: Builder, target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memmove(builder, target.address.pointer, source.address.pointer, count.integer, 1)


@primitive(types.void)
def prefetch(builder: Builder, target: Value) -> None:
    target.address.prefetch(level=2)


@primitive(types.void)
def prefetch_to_write(builder: Builder, target: Value) -> None:
    """A store that misses the cache would hold up all those behind it."""
    target.address.prefetch(level=1, to_write=True)


@primitive(types.void)
def touch(builder: Builder, target: Value) -> None:
    """A write that changes nothing, even while another thread writes there."""
    builder.cmpxchg(target.address.pointer, I8(0), I8(0), "monotonic")


# Counts


@primitive(types.int64)
def divide(builder: Builder, count: Value, size: Value) -> Ir:
    """`count // size` for counts, without the branches that Python's negative numbers need."""
    return builder.udiv(count.integer, size.integer)


@primitive(types.int64)
def divide_up(builder: Builder, count: Value, size: Value) -> Ir:
    return builder.udiv(builder.add(count.integer, builder.sub(size.integer, I64(1))), size.integer)


# Threads


@primitive(types.int64)
def atomic_load(builder: Builder, counter: Value) -> Any:
    return builder.load_atomic(counter.ir, "acquire", 8)


@primitive(types.void)
def atomic_store(builder: Builder, counter: Value, value: Value) -> None:
    builder.store_atomic(value.integer, counter.ir, "release", 8)


@primitive(types.int64)
def atomic_add(builder: Builder, counter: Value, amount: Value) -> Any:
    """Return the sum."""
    step = amount.integer
    return builder.add(builder.atomic_rmw("add", counter.ir, step, "seq_cst"), step)


@primitive(types.int64)
def atomic_max(builder: Builder, counter: Value, value: Value) -> Any:
    """Return what was there before."""
    return builder.atomic_rmw("max", counter.ir, value.integer, "seq_cst")


@primitive(types.void)
def spin(builder: Builder) -> None:
    if TARGET[0].startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif TARGET[0].startswith(("aarch64", "arm64")):
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` does not wait at all.


@primitive(types.void)
def yield_core(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@primitive(types.void)
def sleep(builder: Builder, microseconds: Value) -> None:
    call(builder, "usleep", I32, microseconds.to(types.int32))
