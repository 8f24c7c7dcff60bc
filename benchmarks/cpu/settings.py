"""What every worker is told about the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    model_folder: str
    vocabulary_size: int
    context_tokens: int
    """Enough for the longest sequence of the run."""
    threads: int
    loop: str
    llama_bench: str | None
    gguf: str | None
    vllm_python: str | None
    vllm_eager: bool
