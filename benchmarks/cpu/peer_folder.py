"""Finds things in the folder of peers, whose layout this package's docstring gives."""

from dataclasses import dataclass
from pathlib import Path

OPENVINO_FORMATS = {"bf16": "fp16", "Q8_0": "int8", "Q4_0": "int4", "Q4_K_M": "int4"}
"""The export whose weights are as wide."""


@dataclass(frozen=True)
class PeerFolder:
    """Each method gives a path, or None if there is nothing at it."""

    path: str | None
    avx2: bool = False

    def program(self, engine: str) -> str | None:
        build = "-avx2" if self.avx2 else ""
        places = {
            "llama.cpp": f"llama{build}/bin/llama-batched-bench",
            "ik_llama.cpp": f"ik{build}/bin/llama-batched-bench",
            "vllm": "vllm-python",
            "openvino": "ov/bin/python",
        }
        return self._find(places[engine])

    def gguf(self, prefix: str, weight_format: str) -> str | None:
        return self._find(f"gguf/{prefix}{weight_format}.gguf")

    def openvino_model(self, prefix: str, weight_format: str) -> str | None:
        return self._find(f"{prefix}ov-{OPENVINO_FORMATS[weight_format]}/openvino_model.xml")

    def converter(self) -> str | None:
        return self._find("convert")

    def quantizer(self) -> str | None:
        return self._find("llama/bin/llama-quantize")

    def _find(self, name: str) -> str | None:
        if self.path and (found := Path(self.path, name)).exists():
            return str(found)
        return None
