"""A pytest plugin that runs the kernels of an x86 instruction set that the processor lacks.

    EMULATE=avx512-bf16 python -m pytest -p tests.cpu.emulation tests/cpu/test_{matmuls,decoder}.py

Widths, tiles and layouts are the set's own. Only its special instructions are replaced, by plain
arithmetic that follows Intel's description of them.
"""

import os

import attrs
from llvmlite import ir

from callboard_runtime.backends.cpu.kernels import isa

isa.ISA = attrs.evolve(isa.INSTRUCTION_SETS[os.environ["EMULATE"]], register_class=None)

from callboard_runtime.backends.cpu.kernels import emitting  # noqa: E402
from callboard_runtime.backends.cpu.kernels.emitting import F32, I8, I16, I32, filled  # noqa: E402

real_call = emitting.call


def sums_of_products(builder, first, second, lane, run):
    """Of each `run` of lanes, in 32 bits. Bytes of `first` are unsigned."""
    narrow = emitting.register_of(lane)
    wide = ir.VectorType(I32, narrow.count)
    widen_first = builder.zext if lane == I8 else builder.sext
    products = builder.mul(
        widen_first(builder.bitcast(first, narrow), wide),
        builder.sext(builder.bitcast(second, narrow), wide),
    )
    total = ir.VectorType(I32, narrow.count // run)(None)
    for start in range(run):
        lanes = list(range(start, narrow.count, run))
        total = builder.add(total, emitting.shuffle(builder, products, products, lanes))
    return total


def vpmaddubsw(builder, returns, unsigned, signed):
    sums = sums_of_products(builder, unsigned, signed, I8, 2)
    for name, bound in (("smax", -(2**15)), ("smin", 2**15 - 1)):
        intrinsic = f"llvm.{name}.v{sums.type.count}i32"
        sums = real_call(builder, intrinsic, sums.type, sums, filled(sums.type, bound))
    return builder.trunc(sums, returns)


def vpmaddwd(builder, returns, first, second):
    return sums_of_products(builder, first, second, I16, 2)


def vpdpbusd(builder, returns, sums, unsigned, signed):
    return builder.add(sums, sums_of_products(builder, unsigned, signed, I8, 4))


def vdpbf16ps(builder, returns, sums, first, second):
    words = emitting.register_of(I32)
    for take, operand in ((builder.and_, -0x10000), (builder.shl, 16)):
        halves = (
            take(builder.bitcast(each, words), filled(words, operand)) for each in (first, second)
        )
        floats = (builder.bitcast(half, emitting.register_of(F32)) for half in halves)
        sums = emitting.emit_fma(builder, *floats, sums)
    return sums


def vcvtneps2bf16(builder, returns, floats):
    words = ir.VectorType(I32, returns.count)
    bits = builder.bitcast(floats, words)
    odd = builder.and_(builder.lshr(bits, filled(words, 16)), filled(words, 1))
    rounded = builder.lshr(
        builder.add(builder.add(bits, odd), filled(words, 0x7FFF)), filled(words, 16)
    )
    return builder.bitcast(builder.trunc(rounded, ir.VectorType(I16, returns.count)), returns)


EMULATED = {
    "llvm.x86.avx512.pmaddubs.w.512": vpmaddubsw,
    "llvm.x86.avx512.pmaddw.d.512": vpmaddwd,
    "llvm.x86.avx512.vpdpbusd.256": vpdpbusd,
    "llvm.x86.avx512.vpdpbusd.512": vpdpbusd,
    "llvm.x86.avx512bf16.dpbf16ps.512": vdpbf16ps,
    "llvm.x86.avx512bf16.cvtneps2bf16.512": vcvtneps2bf16,
}


def call(builder, name, returns, *arguments):
    if name in EMULATED:
        return EMULATED[name](builder, returns, *arguments)
    return real_call(builder, name, returns, *arguments)


emitting.call = call


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "machine_code" not in item.name]
