"""Measures how fast this machine can read memory and multiply in bf16."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from benchmarks.roofline import Machine

ATTEMPTS = 4
BUFFER_BYTES = 512 << 20  # Far more than the caches of a few cores hold.
STREAM_WORDS = 64
ACCUMULATORS = 15  # Independent chains, enough to hide the instruction's latency.
FLOPS_PER_DOT_PRODUCT = 64  # 32 pairs of bf16, multiplied and added.
MATRIX_SIDE = 1536


def measure_machine(threads: int) -> Machine:
    """The best of several attempts and methods, since noise only ever slows a probe down."""
    with ThreadPoolExecutor(threads) as pool:
        flops = _matrix_product_flops(threads)
        if llvmlite.binding.get_host_cpu_features().get("avx512bf16"):
            flops = max(flops, _dot_product_flops(pool, threads))
        return Machine(_read_bytes_per_second(pool, threads), flops)


def _best_seconds(work: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(ATTEMPTS))


def _read_bytes_per_second(pool: ThreadPoolExecutor, threads: int) -> float:
    # Ones, because untouched pages of zeros are all the same page.
    shares = np.array_split(np.ones(BUFFER_BYTES // 8, np.uint64), threads)

    def seconds(read: Callable[[np.ndarray], object]) -> float:
        return _best_seconds(lambda: list(pool.map(read, shares)))

    # One stream may keep too few loads in flight to fill a core's path to memory.
    readers = [np.max, *(partial(_read, streams=streams) for streams in (2, 4))]
    return BUFFER_BYTES / min(map(seconds, readers))


@numba.njit(nogil=True)
def _read(words: np.ndarray, streams: int) -> int:
    length = len(words) // streams
    total = np.uint64(0)
    for offset in range(0, length - STREAM_WORDS + 1, STREAM_WORDS):
        for stream in range(streams):
            start = np.uint64(stream * length + offset)  # Unsigned: no check for wrapping round.
            for word in range(STREAM_WORDS):
                total ^= words[start + np.uint64(word)]
    return total


def _matrix_product_flops(threads: int) -> float:
    """torch's own kernels, which know AMX and Arm. Without bf16 hardware, float32 is faster."""
    torch.set_num_threads(threads)

    def flops(dtype: torch.dtype, side: int) -> float:
        matrix = torch.ones(side, side, dtype=dtype)
        return 2 * side**3 / _best_seconds(lambda: matrix @ matrix)

    # Emulated bf16 can be so slow that the large product would take minutes.
    dtype = max(torch.bfloat16, torch.float32, key=lambda dtype: flops(dtype, MATRIX_SIDE // 4))
    return flops(dtype, MATRIX_SIDE)


def _dot_product_flops(pool: ThreadPoolExecutor, threads: int) -> float:
    """The AVX-512 bf16 instruction on registers alone, which no real kernel can beat."""
    llvmlite.binding.initialize_native_asmparser()
    rounds = 20_000_000
    seconds = _best_seconds(lambda: list(pool.map(_spin_dot_products, [rounds] * threads)))
    return threads * rounds * ACCUMULATORS * FLOPS_PER_DOT_PRODUCT / seconds


@intrinsic
def _dot_product_round(typing_context: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        # Assembly, because a compiler would drop arithmetic whose result nobody reads.
        registers = [f"zmm{number}" for number in range(ACCUMULATORS)]
        code = "\n".join(f"vdpbf16ps %zmm15, %zmm15, %{register}" for register in registers)
        clobbers = ",".join(f"~{{{register}}}" for register in registers)
        builder.asm(ir.FunctionType(ir.VoidType(), []), code, clobbers, [], side_effect=True)
        return context.get_dummy_value()

    return numba.void(), generate


@numba.njit(nogil=True)
def _spin_dot_products(rounds: int) -> None:
    for _ in range(rounds):
        _dot_product_round()
