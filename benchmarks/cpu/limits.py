"""Measures how fast this machine can read memory and multiply floating-point numbers."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from benchmarks.cpu import processor
from benchmarks.roofline import Machine

ATTEMPTS = 4
BUFFER_BYTES = 512 << 20  # Far more than the caches of a few cores hold.
STREAM_WORDS = 64
ACCUMULATORS = 15  # Independent chains, enough to hide the instruction's latency.
ROUNDS = 20_000_000
MULTIPLY_ADDS = {
    "fma": ("vfmadd231ps", "ymm", 8),
    "avx512f": ("vfmadd231ps", "zmm", 16),
    "avx512bf16": ("vdpbf16ps", "zmm", 32),
}
"""By the feature that it needs: an instruction, its registers, and the products that it sums."""
MATRIX_SIDE = 1536


def measure_machine(threads: int, avx2: bool = False) -> Machine:
    """The best of several attempts and methods, since noise only ever slows a probe down."""
    features = processor.features(avx2)
    with ThreadPoolExecutor(threads) as pool:
        flops = [
            _instruction_flops(pool, threads, *MULTIPLY_ADDS[feature])
            for feature in features & MULTIPLY_ADDS.keys()
        ]
        if not flops or "amx-bf16" in features:
            flops.append(_matrix_product_flops(threads))
        return Machine(_read_bytes_per_second(pool, threads), max(flops))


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
    readers = [np.max, *(functools.partial(_read, streams=streams) for streams in (2, 4, 8))]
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
    import torch  # Most processors are measured without it.

    torch.set_num_threads(threads)

    def flops(dtype: torch.dtype, side: int) -> float:
        matrix = torch.ones(side, side, dtype=dtype)
        return 2 * side**3 / _best_seconds(lambda: matrix @ matrix)

    # Emulated bf16 can be so slow that the large product would take minutes.
    dtype = max(torch.bfloat16, torch.float32, key=lambda dtype: flops(dtype, MATRIX_SIDE // 4))
    return flops(dtype, MATRIX_SIDE)


def _instruction_flops(
    pool: ThreadPoolExecutor, threads: int, instruction: str, register: str, products: int
) -> float:
    """One instruction on registers alone, which no real kernel can beat."""
    spin = _spinner(instruction, register)
    seconds = _best_seconds(lambda: list(pool.map(spin, [ROUNDS] * threads)))
    return threads * ROUNDS * ACCUMULATORS * 2 * products / seconds


@functools.cache
def _spinner(instruction: str, register: str) -> Callable[[int], None]:
    """Assembly, because a compiler would drop arithmetic whose result nobody reads."""
    llvmlite.binding.initialize_native_asmparser()
    *sums, factor = (f"%{register}{number}" for number in range(ACCUMULATORS + 1))
    one_round = _assembly("\n".join(f"{instruction} {factor}, {factor}, {each}" for each in sums))
    clear = _assembly("vzeroall")  # Whatever the registers held could be denormal, and slow.

    @numba.njit(nogil=True)
    def spin(rounds: int) -> None:
        clear()
        for _ in range(rounds):
            one_round()
        clear()

    return spin


def _assembly(code: str) -> Callable[[], None]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        clobbers = ",".join(f"~{{xmm{number}}}" for number in range(ACCUMULATORS + 1))
        builder.asm(ir.FunctionType(ir.VoidType(), []), code, clobbers, [], side_effect=True)
        return context.get_dummy_value()

    return intrinsic(lambda typing_context: (numba.void(), generate))
