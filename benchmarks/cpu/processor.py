"""Says which processor this is, and what it can do."""

import platform
import re
from pathlib import Path

import llvmlite.binding

AVX2_FEATURES = (
    *("64bit", "cmov", "cx8", "cx16", "fxsr", "mmx", "sahf", "popcnt", "crc32", "xsave"),
    *("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"),
    *("bmi", "bmi2", "lzcnt", "movbe"),
)
"""What every processor with AVX2 has: the x86-64-v3 level, in LLVM's names."""
BF16_FEATURES = {"avx512bf16", "amx-bf16", "bf16"}


def features(avx2: bool = False) -> set[str]:
    """Those of this processor, or those that are left when it is cut down to AVX2."""
    found = {name for name, has in llvmlite.binding.get_host_cpu_features().items() if has}
    return found.intersection(AVX2_FEATURES) if avx2 else found


def fastest_dtype(avx2: bool = False) -> str:
    """torch emulates bf16 where there are no instructions for it, which is slower than float32."""
    return "bfloat16" if features(avx2) & BF16_FEATURES else "float32"


def description() -> str:
    """A virtual machine's brand can be as vague as "AMD EPYC", so it does not stand alone."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    details = [llvmlite.binding.get_host_cpu_name()]
    if "cpu family" in fields:
        details.append(f"family {fields['cpu family']}, model {fields['model']}")
    found = features()
    if "avx512f" in found:
        details.append("AVX-512 with BF16" if "avx512bf16" in found else "AVX-512 without BF16")
    else:
        details.append("AVX2, no AVX-512" if "avx2" in found else "no AVX2 or AVX-512")
    return f"{fields.get('model name', platform.machine())} ({', '.join(details)})"
