"""vLLM's offline engine in bf16, stepped by hand so that each token's arrival is seen."""

import itertools

import vllm
from vllm.sampling_params import RequestOutputKind

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.workloads import Workload


class Vllm(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._llm = vllm.LLM(
            settings.model_folder,
            dtype="bfloat16",
            max_model_len=settings.context_tokens,
            enable_prefix_caching=True,
            enforce_eager=settings.vllm_eager,
        )
        self._request_ids = map(str, itertools.count())

    def version(self) -> str:
        return f"{vllm.__version__} {'eager' if self.settings.vllm_eager else 'compiled'}"

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        engine = self._llm.llm_engine
        # No seed and no text: both would slow vLLM down, and the workloads need neither.
        options = vllm.SamplingParams(
            n=workload.choices,
            max_tokens=workload.output_tokens,
            temperature=workload.temperature,
            top_p=workload.top_p,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        timeline = Timeline()
        for prompt in prompts:
            engine.add_request(next(self._request_ids), {"prompt_token_ids": prompt}, options)
        while engine.has_unfinished_requests():
            for request in engine.step():
                for choice in request.outputs:
                    timeline.record((request.request_id, choice.index), len(choice.token_ids))
        return timeline.finish()
