"""transformers' two ways to generate."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.cases import Case
from benchmarks.gpu.machine import Target
from benchmarks.measurement import Measurement, Timeline

STATIC_BATCH = 64
"""A static cache for all 256 requests would take 60 GB, and a pass costs what the cache holds."""


class _Peer:
    def __init__(self, folder: Path, case: Case, target: Target) -> None:
        self._case, self._device = case, target.device
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=target.dtype)
        self._model = model.to(target.device)
        # A blank configuration has no stop token.
        self._model.generation_config = transformers.GenerationConfig()
        temperature = case.workload.temperature
        self._sampling: dict[str, Any] = {"do_sample": temperature > 0}
        if temperature:
            self._sampling |= {"temperature": temperature, "top_k": 0}


class Generate(_Peer):
    """`generate` with a static cache, for which it compiles the decoding step on a GPU."""

    name = "transformers, generate"

    def __init__(self, folder: Path, case: Case, target: Target) -> None:
        super().__init__(folder, case, target)
        for _ in range(2):  # It compiles in the first run, and records graphs in the second.
            self._generate(seed=0, stop_after=4)

    def run(self, deadline: float) -> Iterator[tuple[str, list[Measurement]]]:
        yield self.name, [self._generate(1 + seed) for seed in range(self._case.repeats)]

    def _generate(self, seed: int, stop_after: int = sys.maxsize) -> Measurement:
        prompts = self._case.prompts(seed)[:STATIC_BATCH]
        lengths, width = self._case.output_lengths[:STATIC_BATCH], max(map(len, prompts))
        rows = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=self._device)
        # Asking for fewer tokens would shrink the cache, and the timed runs would compile again.
        stop = transformers.MaxLengthCriteria(width + min(stop_after, max(lengths)))
        start = time.perf_counter()
        produced = self._model.generate(
            rows,
            attention_mask=(rows != 0).long(),  # No prompt has a token from the vocabulary's ends.
            max_new_tokens=max(lengths),
            cache_implementation="static",
            pad_token_id=0,
            stopping_criteria=transformers.StoppingCriteriaList([stop]),
            **self._sampling,
        ).cpu()
        seconds = time.perf_counter() - start
        is_partial = len(prompts) < self._case.workload.requests
        return Measurement(
            seconds,
            [min(length, produced.shape[1] - width) for length in lengths],
            settings=f"one batch of {len(prompts)} requests" if is_partial else "",
        )


class ContinuousBatching(_Peer):
    name = "transformers, continuous batching"

    def __init__(self, folder: Path, case: Case, target: Target) -> None:
        super().__init__(folder, case, target)
        # Left alone it sizes its cache to fill the device, which in tiny mode is the host.
        small = {"num_blocks": 16, "max_batch_tokens": 64} if target.tiny else {}
        self._batching = transformers.ContinuousBatchingConfig(**small)

    def run(self, deadline: float) -> Iterator[tuple[str, list[Measurement]]]:
        case = self._case
        generation = transformers.GenerationConfig(eos_token_id=-1, **self._sampling)
        with self._model.continuous_batching_context_manager(
            generation_config=generation, continuous_batching_config=self._batching, timeout=5
        ) as manager:
            self._serve(manager, 0, case.output_lengths[:1], deadline)
            seeds = range(1, 1 + case.repeats)
            yield self.name, [self._serve(manager, s, case.output_lengths, deadline) for s in seeds]

    def _serve(self, manager: Any, seed: int, lengths: list[int], deadline: float) -> Measurement:
        prompts, timeline = self._case.prompts(seed), Timeline()
        received = {
            manager.add_request(prompt, max_new_tokens=length, streaming=True): 0
            for prompt, length in zip(prompts, lengths, strict=False)
        }
        unfinished = set(received)
        while unfinished:
            if time.monotonic() > deadline:
                return timeline.finish("cut short at its time limit")
            result = manager.get_result(timeout=1)
            if result is None and manager.is_running():
                continue
            if result is None or result.error:
                raise RuntimeError(f"continuous batching failed: {result and result.error}")
            name, count = result.request_id, len(result.generated_tokens)
            timeline.record(name, count - received[name])
            received[name] = count
            if result.is_finished():
                unfinished.discard(name)
        return timeline.finish()
