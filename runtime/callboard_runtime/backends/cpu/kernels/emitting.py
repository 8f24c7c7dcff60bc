"""Small tools for writing LLVM instructions: addresses, loops, and tiles of registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import attrs
from llvmlite import ir
from numba.core import cgutils

from callboard_runtime.backends.cpu.kernels.isa import ISA

Builder: TypeAlias = Any
Ir: TypeAlias = Any
"""An LLVM value."""
Cell: TypeAlias = tuple[int, int]
"""A register of a tile's sums: its row, and its place along the columns."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
CACHE_LINE = 64
REGISTER_BYTES = 4 * ISA.lanes


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()


def register_of(lane: Any) -> Any:
    """The type of a vector that fills one register."""
    lane_bytes = {F32: 4, BFLOAT: 2}.get(lane) or lane.width // 8
    return ir.VectorType(lane, REGISTER_BYTES // lane_bytes)


def filled(kind: Any, number: float) -> Ir:
    return kind([number] * kind.count)


def call(builder: Builder, name: str, returns: Any, *arguments: Ir) -> Ir:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: Builder, first: Ir, second: Ir, lanes: list[int]) -> Ir:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Builder, scalar: Ir, lanes: int = ISA.lanes) -> Ir:
    empty = ir.VectorType(scalar.type, lanes)(None)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)


def emit_fma(builder: Builder, a: Ir, b: Ir, c: Ir) -> Ir:
    if ISA.is_portable:
        return builder.fadd(builder.fmul(a, b), c)
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


@attrs.frozen
class Address:
    """A place in memory. Offsets count bytes, and are Python integers or LLVM values."""

    builder: Builder
    pointer: Ir

    def __add__(self, offset: int | Ir) -> "Address":
        return Address(self.builder, self.builder.gep(self.pointer, [_i64(offset)]))

    def plus(self, index: int | Ir, stride: int | Ir) -> "Address":
        offset = self.builder.mul(_i64(index), _i64(stride))
        return Address(self.builder, self.builder.gep(self.pointer, [offset]))

    def load(self, kind: Any) -> Ir:
        return self.builder.load(self.builder.bitcast(self.pointer, kind.as_pointer()), align=1)

    def store(self, value: Ir) -> None:
        at = self.builder.bitcast(self.pointer, value.type.as_pointer())
        self.builder.store(value, at, align=1)

    def load_broadcast(self, lane: Any) -> Ir:
        return broadcast(self.builder, self.load(lane))

    def load_halves(self, lanes: int) -> Ir:
        """Read float16s as float32s."""
        builder = self.builder
        floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
        if not ISA.is_portable:
            return builder.fpext(self.load(ir.VectorType(ir.HalfType(), lanes)), floats)
        # Multiplying corrects the exponent's bias, also for subnormal numbers.
        halves = builder.sext(self.load(ir.VectorType(I16, lanes)), words)
        small = builder.and_(builder.shl(halves, filled(words, 13)), filled(words, ~0x70000000))
        return builder.fmul(builder.bitcast(small, floats), filled(floats, 2.0**112))

    def prefetch(self, level: int, to_write: bool = False) -> None:
        """Start loading a line into a level of the cache. Any address is safe."""
        hints = I32(int(to_write)), I32(4 - level), I32(1)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.pointer, *hints)


@attrs.define
class Cursor:
    """An address that moves while loops run."""

    _builder: Builder
    _cell: Ir

    @classmethod
    def at(cls, start: Address) -> "Cursor":
        return cls(start.builder, cgutils.alloca_once_value(start.builder, start.pointer))

    def advance(self, offset: int | Ir) -> Address:
        """Return where it was."""
        address = Address(self._builder, self._builder.load(self._cell))
        self._builder.store((address + offset).pointer, self._cell)
        return address


def _i64(number: int | Ir) -> Ir:
    return I64(number) if isinstance(number, int) else number


@contextmanager
def loop(builder: Builder, first: int | Ir, end: int | Ir, stride: int = 1) -> Iterator[Ir]:
    """A loop that runs at least once, and that LLVM does not unroll."""
    before, body = builder.block, builder.append_basic_block("loop")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(_i64(first), before)
    yield index
    following, after = builder.add(index, I64(stride)), builder.append_basic_block("after")
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, _i64(end)), body, after)
    branch.set_metadata("llvm.loop", _not_unrolled(builder.module))
    builder.position_at_end(after)


def _not_unrolled(module: Any) -> Any:
    """A loop's hints are a node whose first operand is itself."""
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    return node


def emit_for_each_count(
    builder: Builder, rows: Ir, counts: range, emit: Callable[[int], None]
) -> None:
    """Emit a version for each number of rows, since a tile's sums have to be registers."""
    done = builder.append_basic_block("done")
    cases = builder.switch(rows, done)
    for count in counts:
        block = builder.append_basic_block(f"rows{count}")
        cases.add_case(I64(count), block)
        builder.position_at_end(block)
        emit(count)
        builder.branch(done)
    builder.position_at_end(done)


def emit_outer_product(
    builder: Builder,
    sums: dict[Cell, Ir],
    left: Callable[[int], Any],
    right: Callable[[int], Any],
    multiply_add: Callable[[Any, Any, Ir], Ir],
) -> None:
    """Update each of `sums` from its row's `left` and its columns' `right`.

    The side that has fewer operands is held in registers, and the other passes through one.
    """
    rows, vectors = (sorted({cell[axis] for cell in sums}) for axis in (0, 1))
    if len(vectors) <= len(rows):
        rights = {vector: right(vector) for vector in vectors}
        for row in rows:
            operand = left(row)
            for vector in vectors:
                updated = multiply_add(operand, rights[vector], sums[row, vector])
                sums[row, vector] = pinned(builder, updated, operand)
    else:
        lefts = {row: left(row) for row in rows}
        for vector in vectors:
            operand = right(vector)
            for row in rows:
                updated = multiply_add(lefts[row], operand, sums[row, vector])
                sums[row, vector] = pinned(builder, updated, operand)


def pinned(builder: Builder, register: Ir, *kept: Ir) -> Ir:
    """The same register, computed in its turn. LLVM would otherwise load ahead, and spill.

    Operands that are `kept` until then cannot be overwritten with it, so a sum stays where it is.
    """
    if ISA.register_class is None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return register
    kind = ir.FunctionType(register.type, [each.type for each in (register, *kept)])
    constraints = ",".join([f"={ISA.register_class}", "0", *(ISA.register_class for _ in kept)])
    return builder.asm(kind, "", constraints, [register, *kept], side_effect=True)
