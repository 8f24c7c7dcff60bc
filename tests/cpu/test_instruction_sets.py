"""Choosing an instruction set, and the kernels' tests on each one that this processor can run."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from callboard_runtime.backends.cpu.kernels.isa import INSTRUCTION_SETS, ISA, TARGET, choose

OTHER_X86_SETS = [
    name for name, each in INSTRUCTION_SETS.items() if "neon" not in name and each != ISA
]


@pytest.mark.parametrize(
    ("triple", "processor", "features", "name"),
    [
        ("arm64-apple-darwin", "apple-m1", "", "neon-dot"),
        ("arm64-apple-darwin", "apple-m2", "", "neon-bf16"),
        ("aarch64-linux-gnu", "cortex-a72", "+neon,+crc", "neon"),
        ("aarch64-linux-gnu", "cortex-a76", "+neon,+crc", "neon-dot"),
        ("aarch64-linux-gnu", "neoverse-v2", "+neon,+sve,+sve2", "neon-bf16"),
        ("aarch64-linux-gnu", "generic", "+neon,+dotprod", "neon-dot"),
        ("x86_64-linux-gnu", "alderlake", "+avx2,+fma,+f16c,+avxvnni,-avx512f", "avx-vnni"),
        ("x86_64-linux-gnu", "ivybridge", "+avx,+f16c,-avx2", "portable"),
        ("riscv64-linux-gnu", "generic", "", "portable"),
    ],
)
def test_a_processor_gets_the_best_set_that_it_has(triple, processor, features, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert choose(triple, processor, features).name == name


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's")
@pytest.mark.parametrize("name", OTHER_X86_SETS)
def test_the_kernels_on_another_x86_set(name):
    """One that the processor lacks is only compiled. `emulation` can run it."""
    features = [f"+{feature}" for feature in sorted(INSTRUCTION_SETS[name].features | {"sse2"})]
    assert choose(TARGET[0], "x86-64", ",".join(features)).name == name
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", folder / "test_matmuls.py"]
    if set(features) <= set(TARGET[2].split(",")):
        command.append(folder / "test_decoder.py")
    else:
        command += ["-k", "machine_code"]
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(features)}
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
