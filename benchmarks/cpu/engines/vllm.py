"""vLLM's offline engine in bf16, stepped by hand so that each token's arrival is seen."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import vllm
from vllm.sampling_params import RequestOutputKind

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.traffic import Visit
from benchmarks.workloads import Workload

IDLE_SECONDS = 0.002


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
        visits = {next(self._request_ids): visit for visit in workload.visits}
        socket = threading.Lock()

        def submit_all() -> None:
            for (name, visit), prompt in zip(visits.items(), prompts, strict=True):
                if wait := timeline.seconds_until(visit):
                    time.sleep(wait)
                with socket:
                    options = _options(workload, visit)
                    engine.add_request(name, {"prompt_token_ids": prompt}, options)

        timeline = Timeline()
        # From a thread, because `step` blocks: a request held back by it would miss a step.
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(submit_all)
            while not submitting.done() or engine.has_unfinished_requests():
                if not engine.has_unfinished_requests():
                    time.sleep(IDLE_SECONDS)
                    continue
                for request in engine.step():
                    name = request.request_id
                    for choice in request.outputs:
                        tokens = len(choice.token_ids)
                        if timeline.record((name, choice.index), tokens, visits[name]):
                            with socket:
                                engine.abort_request([name])
            submitting.result()
        return timeline.finish()


def _options(workload: Workload, visit: Visit) -> vllm.SamplingParams:
    # No seed and no text: both would slow vLLM down, and the workloads need neither.
    return vllm.SamplingParams(
        n=workload.choices,
        max_tokens=visit.output_tokens,
        temperature=workload.temperature,
        top_p=workload.top_p,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
