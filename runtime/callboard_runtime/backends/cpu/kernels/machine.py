"""What the processor that Numba compiles for can do."""

from numba.core import codegen, config

_written = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {name[1:] for name in _written.split(",") if name.startswith("+")}

IS_X86 = "sse2" in _FEATURES
HAS_BF16_DOT = "avx512bf16" in _FEATURES
HAS_FMA = not IS_X86 or "fma" in _FEATURES
HAS_AVX512 = "avx512f" in _FEATURES
ACCUMULATORS = 24 if HAS_AVX512 else 5
"""How many vectors of 16 sums fit in registers, beside what they are multiplied with."""
HAS_HALF_FLOATS = not IS_X86 or "f16c" in _FEATURES
BYTE_DOT_LANES = 16 if "avx512vnni" in _FEATURES else 8 if "avxvnni" in _FEATURES else 0
"""How many sums one dot product of bytes adds to, if there is such an instruction."""
