"""vLLM's offline engine, stepped by hand so that each token's arrival is seen."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import vllm
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.traffic import Visit
from benchmarks.workloads import SCHEMA, Workload

IDLE_SECONDS = 0.002
NGRAM_DRAFTS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}
"""As in vLLM's manual."""


@dataclass
class _Caller:
    visit: Visit
    turns: list[list[int]]
    """Those that are still to be sent."""
    adapter: LoRARequest | None
    messages: list[dict[str, str]] = field(default_factory=list)
    reply: list[int] = field(default_factory=list)

    def next_chat_prompt(self, tokenizer: Any) -> list[int]:
        """vLLM has no sessions, so all messages are sent again, and found in its prefix cache."""
        if self.messages:
            reply = tokenizer.decode(self.reply, skip_special_tokens=True)
            self.messages.append({"role": "assistant", "content": reply})
            self.reply.clear()
        self.messages.append({"role": "user", "content": tokenizer.decode(self.turns.pop(0))})
        return tokenizer.apply_chat_template(
            self.messages, add_generation_prompt=True, tokenize=True, return_dict=False
        )


class Vllm(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._adapters = [
            LoRARequest(str(number), number, folder)
            for number, folder in enumerate(settings.adapter_folders, start=1)
        ]
        self._llm = vllm.LLM(
            settings.model_folder,
            dtype=settings.peer_dtype,
            max_model_len=settings.context_tokens,
            enable_prefix_caching=True,
            enforce_eager=settings.vllm_eager,
            speculative_config=NGRAM_DRAFTS if settings.speculate else None,
            enable_lora=bool(self._adapters),
            max_loras=max(1, len(self._adapters)),
        )
        self._request_ids = map(str, itertools.count())

    def version(self) -> str:
        mode = "eager" if self.settings.vllm_eager else "compiled"
        return f"{vllm.__version__} in {self.settings.peer_dtype}, {mode}"

    def supports(self, workload: Workload) -> bool:
        return workload.window_tokens is None

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        engine, tokenizer = self._llm.llm_engine, self._llm.get_tokenizer()
        adapters = itertools.cycle(self._adapters or [None])
        callers = {
            next(self._request_ids): _Caller(visit, workload.split_into_turns(ids), next(adapters))
            for visit, ids in zip(workload.visits, prompts, strict=True)
        }
        sending = threading.Lock()

        def submit(name: str) -> None:
            caller = callers[name]
            options = _options(workload, caller.visit)
            with sending:
                chats = workload.turns > 1
                ids = caller.next_chat_prompt(tokenizer) if chats else caller.turns.pop()
                prompt = {"prompt_token_ids": ids}
                engine.add_request(name, prompt, options, lora_request=caller.adapter)

        def submit_all() -> None:
            for name, caller in callers.items():
                if wait := timeline.seconds_until(caller.visit):
                    time.sleep(wait)
                submit(name)

        def receive(output: vllm.RequestOutput) -> None:
            name, caller = output.request_id, callers[output.request_id]
            timeline.record_scores(output.prompt_logprobs)
            for choice in output.outputs:
                caller.reply += choice.token_ids
                if timeline.record((name, choice.index), len(choice.token_ids), caller.visit):
                    with sending:
                        engine.abort_request([name])
            if output.finished and caller.turns:
                submit(name)

        timeline = Timeline()
        # From a thread, because `step` blocks: a request held back by it would miss a step.
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(submit_all)
            while not submitting.done() or engine.has_unfinished_requests():
                if engine.has_unfinished_requests():
                    for output in engine.step():
                        receive(output)
                else:
                    time.sleep(IDLE_SECONDS)
            submitting.result()
        if workload.constrained:
            for name, caller in callers.items():
                timeline.constrained_texts[name] = tokenizer.decode(caller.reply)
        return timeline.finish()


def _options(workload: Workload, visit: Visit) -> vllm.SamplingParams:
    # No seed and no text: both would slow vLLM down, and the workloads need neither.
    return vllm.SamplingParams(
        n=workload.choices,
        max_tokens=visit.output_tokens // workload.turns,
        temperature=workload.temperature,
        top_p=workload.top_p,
        prompt_logprobs=0 if workload.scores_prompt else None,
        structured_outputs=StructuredOutputsParams(json=SCHEMA) if workload.constrained else None,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
