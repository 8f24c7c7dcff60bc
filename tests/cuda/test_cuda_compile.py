"""Every kernel compiles for Ampere and Hopper, into code that can be fast."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
MODELS = ["qwen3-0.6b", "odd", "quantized", "newer"]
KERNELS = {
    *("embed", "gather", "add_norm", "activate", "multiply"),
    *("locate", "rotate_and_store", "attend", "merge"),
    *("adapt", "recur", "gate_rows"),
    *("survey", "copy_allowed", "edit", "weigh", "choose", "race", "finish"),
}


@pytest.fixture(scope="module")
def compilers():
    """Both are started at once."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    started = {
        capability: subprocess.Popen(
            [sys.executable, HERE / "compile_kernels.py", str(capability), *MODELS],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for capability in (80, 90)
    }
    yield started
    for process in started.values():
        with process:
            process.kill()


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_spills_and_use_the_matrix_units(compilers, capability):
    kernels = [json.loads(line) for line in compilers[capability].stdout]
    assert compilers[capability].wait() == 0
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 99 * 1024, kernel
        assert kernel["stack_bytes"] <= 64, kernel  # A few words, and no tile.
        if kernel["kernel"] in ("multiply", "attend") and kernel["model"] != "odd":
            rows = kernel["constants"].get("ROWS") or kernel["constants"]["QUERIES"]
            expected = "wgmma" if capability == 90 and rows >= 64 else "mma.sync"
            assert (kernel["matrix_units"], kernel["prefetches"]) == (expected, True), kernel
