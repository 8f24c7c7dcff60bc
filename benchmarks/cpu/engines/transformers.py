"""transformers' `generate` in bf16, with all requests in one batch."""

from dataclasses import replace

import torch
import transformers

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.workloads import Workload


class Transformers(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        torch.set_num_threads(settings.threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            settings.model_folder, dtype=torch.bfloat16
        )
        # A blank configuration has no stop token, and none of the checkpoint's penalties.
        self._model.generation_config = transformers.GenerationConfig()

    def version(self) -> str:
        return transformers.__version__

    def supports(self, workload: Workload) -> bool:
        return replace(workload, top_p=1.0).is_plain

    @torch.inference_mode()
    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        rows = torch.tensor(prompts).repeat_interleave(workload.choices, dim=0)
        sampling = {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        timeline = Timeline()
        cache = self._prefill_common_tokens(workload, rows)
        self._model.generate(
            rows,
            attention_mask=torch.ones_like(rows),
            past_key_values=cache,
            max_new_tokens=workload.output_tokens,
            do_sample=workload.temperature > 0,
            streamer=_TimingStreamer(timeline),
            **(sampling if workload.temperature > 0 else {}),
        )
        return timeline.finish("" if cache is None else "common prompt computed once")

    def _prefill_common_tokens(
        self, workload: Workload, rows: torch.Tensor
    ) -> transformers.Cache | None:
        """`generate` finds no common prefix itself, but a careful user can hand it one."""
        common = workload.prompt_tokens - 1 if workload.requests == 1 else workload.shared_tokens
        if workload.sequences == 1 or common == 0:
            return None
        cache = self._model(rows[:1, :common], use_cache=True, logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(workload.sequences)
        return cache


class _TimingStreamer:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._prompt_seen = False

    def put(self, token_ids: torch.Tensor) -> None:
        if self._prompt_seen:
            for row in range(len(token_ids)):
                self._timeline.record(row, 1)
        self._prompt_seen = True

    def end(self) -> None:
        pass
