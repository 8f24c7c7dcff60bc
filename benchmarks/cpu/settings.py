"""What every worker is told about the run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field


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
    llama_bench: str | None = None
    gguf: str | None = None
    vllm_python: str | None = None
    vllm_eager: bool = False
