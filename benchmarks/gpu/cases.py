"""What is timed on which model."""

import random
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.gpu.models import CONFIGS, TINY
from benchmarks.roofline import BYTES_PER_VALUE, ModelShape
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    workload: Workload
    shortest: int | None = None
    """If given, each prompt's and each output's length is uniform from this to the workload's."""
    repeats: int = 3

    @property
    def output_lengths(self) -> list[int]:
        return self._lengths("outputs", self.workload.output_tokens)

    @property
    def prompt_lengths(self) -> list[int]:
        return self._lengths("prompts", self.workload.prompt_tokens)

    def prompts(self, seed: int) -> list[list[int]]:
        """Of the same lengths for every seed, but with new tokens, so that no cache has them."""
        whole = self.workload.prompts(self.config["vocab_size"], seed)
        return [prompt[:length] for prompt, length in zip(whole, self.prompt_lengths, strict=True)]

    def bytes_to_read(self) -> int:
        """The least that decoding reads: the weights once a pass, and a context for each token."""
        shape = ModelShape.from_config(self.config)
        weights = (shape.layer_weights + shape.head_weights) * max(self.output_lengths)
        lengths = zip(self.prompt_lengths, self.output_lengths, strict=True)
        contexts = sum(sum(range(prompt + 1, prompt + output)) for prompt, output in lengths)
        return (weights + contexts * shape.cached_per_token) * BYTES_PER_VALUE

    def _lengths(self, purpose: str, longest: int) -> list[int]:
        draws = random.Random(purpose)
        shortest = self.shortest or longest
        return [draws.randint(shortest, longest) for _ in range(self.workload.requests)]


_SOLO = Workload("solo", requests=1, own_tokens=32, output_tokens=128)
_BATCH = Workload("batch", requests=256, own_tokens=1024, output_tokens=1024, temperature=0.6)

CASES = {
    "llama-3.2-1b": Case(CONFIGS["llama-3.2-1b"], _SOLO),
    "qwen3-0.6b": Case(CONFIGS["qwen3-0.6b"], _BATCH, shortest=100, repeats=1),
    "llama-3.1-8b": Case(CONFIGS["llama-3.1-8b"], _SOLO),
}
TINY_CASES = {
    "tiny-solo": Case(TINY, replace(_SOLO, own_tokens=8, output_tokens=3), repeats=2),
    "tiny-batch": Case(
        TINY, replace(_BATCH, requests=3, own_tokens=9, output_tokens=4), shortest=2, repeats=1
    ),
}
