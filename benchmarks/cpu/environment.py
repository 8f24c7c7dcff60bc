"""The Python and the environment variables that an engine's process starts with."""

import os
import sys
from pathlib import Path

from benchmarks.cpu.processor import AVX2_FEATURES
from benchmarks.cpu.settings import Settings

IN_THEIR_OWN_PYTHON = ("vllm", "openvino")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in AVX2_FEATURES),
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def python_for(engine: str, settings: Settings) -> str:
    if engine in IN_THEIR_OWN_PYTHON:
        return str(settings.peer_folder.program(engine))
    return sys.executable


def environment_for(engine: str, settings: Settings) -> dict[str, str]:
    variables = {**os.environ, **OFFLINE}
    if settings.avx2:
        variables |= ONLY_AVX2
    if settings.avx2 and engine == "vllm":
        variables["PYTHONPATH"] = str(Path(__file__).resolve().with_name("hide_avx512"))
        # A model that was compiled for the whole processor must not be found again.
        variables["VLLM_CACHE_ROOT"] = str(Path.home() / ".cache" / "vllm-avx2")
    return variables
