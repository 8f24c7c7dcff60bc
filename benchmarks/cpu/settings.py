"""What every worker is told about the run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.cpu.peer_folder import PeerFolder


@dataclass(frozen=True)
class Settings:
    model_folder: str
    vocabulary_size: int
    context_tokens: int
    """Enough for the longest sequence of the run."""
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    speculate: bool = False
    """Random prompts make a model loop, which flatters speculation."""
    quantize: str | None = None
    adapter_folders: Sequence[str] = ()
    """Requests take these in turn."""
    gguf: str | None = None
    loads_gguf: bool = False
    """Whether callboard loads llama.cpp's file, and not the model's folder."""
    openvino_model: str | None = None
    peers: str | None = None
    peer_dtype: str = "bfloat16"
    """What torch multiplies matrices fastest in, for vLLM and transformers."""
    vllm_eager: bool = False
    avx2: bool = False
    """Whether every engine is cut down to AVX2."""

    @property
    def source(self) -> str:
        """What callboard loads."""
        return str(self.gguf) if self.loads_gguf else self.model_folder

    @property
    def peer_folder(self) -> PeerFolder:
        return PeerFolder(self.peers, self.avx2)
