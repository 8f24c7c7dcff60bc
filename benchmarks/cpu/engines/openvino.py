"""OpenVINO GenAI's `ContinuousBatchingPipeline`, stepped by hand so that each token is seen."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.workloads import Workload

# Importing openvino sends a usage report, unless it fails to import this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
import openvino_genai  # noqa: E402

CACHE_GIGABYTES = 1
BATCH_TOKENS = 4096
"""Prompts are read a little faster than with the default of 256."""


class OpenVino(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pipelines: dict[bool, Any] = {}
        self._request_ids = itertools.count()

    def version(self) -> str:
        return f"GenAI {openvino_genai.__version__.partition('-')[0]}"

    def supports(self, workload: Workload) -> bool:
        return replace(workload, top_p=1.0).is_plain

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        caches_prefixes = workload.shared_tokens > 0
        pipeline = self._pipeline(caches_prefixes)
        waiting = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        handles = []

        def submit() -> None:
            number = next(self._request_ids)
            handles.append(pipeline.add_request(number, waiting.pop(), _options(workload, number)))

        timeline = Timeline()
        if caches_prefixes:
            # A request finds only what is cached when it is added, so one has to go ahead.
            submit()
            while not handles[0].can_read():
                pipeline.step()
        while waiting:
            submit()
        while True:
            for number, handle in enumerate(handles):
                while handle.can_read():
                    for choice, output in handle.read().items():
                        timeline.record((number, choice), len(output.generated_ids))
            if not pipeline.has_non_finished_requests():
                break
            pipeline.step()
        run = timeline.finish("prefix caching, one request ahead" if caches_prefixes else "")
        # It hands over several choices only when they are done, so their latencies are unknown.
        return Measurement(run.seconds, run.output_lengths) if workload.choices > 1 else run

    def _pipeline(self, caches_prefixes: bool) -> Any:
        """Prefix caching costs time where nothing is shared, and a pipeline cannot switch it."""
        if caches_prefixes not in self._pipelines:
            scheduler = openvino_genai.SchedulerConfig()
            scheduler.cache_size = CACHE_GIGABYTES
            scheduler.max_num_batched_tokens = BATCH_TOKENS
            scheduler.enable_prefix_caching = caches_prefixes
            properties = {"INFERENCE_NUM_THREADS": self.settings.threads}
            if self.settings.avx2:
                properties["INFERENCE_PRECISION_HINT"] = "f32"
            folder = Path(str(self.settings.openvino_model)).parent
            self._pipelines[caches_prefixes] = openvino_genai.ContinuousBatchingPipeline(
                folder, scheduler, "CPU", properties
            )
        return self._pipelines[caches_prefixes]


def _options(workload: Workload, seed: int) -> Any:
    options = openvino_genai.GenerationConfig()
    options.max_new_tokens = workload.output_tokens
    options.ignore_eos = True
    if workload.temperature > 0:
        options.do_sample = True
        options.temperature = workload.temperature
        options.top_p = workload.top_p
        options.num_return_sequences = workload.choices
        options.rng_seed = seed
    return options
