"""transformers' `generate`, with all requests in one batch."""

from dataclasses import replace

import torch
import transformers

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.workloads import START, Workload


class Transformers(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        torch.set_num_threads(settings.threads)
        self._models: dict[str, transformers.PreTrainedModel] = {}

    def version(self) -> str:
        return transformers.__version__

    def supports(self, workload: Workload) -> bool:
        return replace(workload, top_p=1.0).is_plain

    @torch.inference_mode()
    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        rows = torch.tensor(prompts).repeat_interleave(workload.choices, dim=0)
        sampling = {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        dtype = self._dtype_for(workload)
        model = self._model(dtype)
        timeline = Timeline()
        cache = _prefill_common_tokens(model, workload, rows)
        model.generate(
            rows,
            attention_mask=torch.ones_like(rows),
            past_key_values=cache,
            max_new_tokens=workload.output_tokens,
            do_sample=workload.temperature > 0,
            streamer=_TimingStreamer(timeline),
            **(sampling if workload.temperature > 0 else {}),
        )
        remark = "" if cache is None else ", common prompt computed once"
        return timeline.finish(f"in {dtype}{remark}")

    def _dtype_for(self, workload: Workload) -> str:
        """Even emulated bf16 is the faster where reading the weights takes most of the time."""
        is_short = workload.prompt_tokens <= max(workload.output_tokens, START.prompt_tokens)
        return "bfloat16" if workload.sequences == 1 and is_short else self.settings.peer_dtype

    def _model(self, dtype: str) -> transformers.PreTrainedModel:
        if dtype not in self._models:
            self._models[dtype] = transformers.AutoModelForCausalLM.from_pretrained(
                self.settings.model_folder, dtype=getattr(torch, dtype)
            )
            # A blank configuration has no stop token, and none of the checkpoint's penalties.
            self._models[dtype].generation_config = transformers.GenerationConfig()
        return self._models[dtype]


def _prefill_common_tokens(
    model: transformers.PreTrainedModel, workload: Workload, rows: torch.Tensor
) -> transformers.Cache | None:
    """`generate` finds no common prefix itself, but a careful user can hand it one."""
    common = workload.prompt_tokens - 1 if workload.requests == 1 else workload.shared_tokens
    if workload.sequences == 1 or common == 0:
        return None
    cache = model(rows[:1, :common], use_cache=True, logits_to_keep=1).past_key_values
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
