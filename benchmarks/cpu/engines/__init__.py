"""One module for each engine. A worker imports only its own, in that engine's Python."""

from abc import ABC, abstractmethod

from benchmarks.cpu.memory import process_group_peak_bytes
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.workloads import START, Workload

ENGINES = {
    "callboard": "benchmarks.cpu.engines.callboard:OnTrio",
    "callboard-asyncio": "benchmarks.cpu.engines.callboard:OnAsyncio",
    "callboard-http": "benchmarks.cpu.engines.callboard_commands:OverHttp",
    "callboard-batch": "benchmarks.cpu.engines.callboard_commands:ThroughFiles",
    "llama.cpp": "benchmarks.cpu.engines.llama_cpp:LlamaCpp",
    "ik_llama.cpp": "benchmarks.cpu.engines.llama_cpp:IkLlamaCpp",
    "openvino": "benchmarks.cpu.engines.openvino:OpenVino",
    "vllm": "benchmarks.cpu.engines.vllm:Vllm",
    "transformers": "benchmarks.cpu.engines.transformers:Transformers",
}
INTERFACES = {
    "callboard": "trio",
    "callboard-asyncio": "asyncio",
    "callboard-http": "HTTP",
    "callboard-batch": "batch",
}
PEERS = {
    "llama.cpp": "llama.cpp",
    "ik_llama.cpp": "ik_llama.cpp",
    "openvino": "OpenVINO",
    "vllm": "vLLM",
    "transformers": "transformers",
}
"""The engines that are callboard and those that are not, with their names in a report."""

WARM_UP_SEED = -1


class Engine(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement: ...

    def supports(self, workload: Workload) -> bool:
        return True

    def warm_up(self, workload: Workload) -> None:
        short = workload.shortened()
        self.run(short, short.prompts(self.settings.vocabulary_size, WARM_UP_SEED))

    def first_token(self, prompt: list[int]) -> float | None:
        """An engine that is a program apart from its worker returns that program's seconds."""
        self.run(START, [prompt]).check(START)
        return None

    def peak_bytes(self) -> int:
        return process_group_peak_bytes()

    def close(self) -> None:  # noqa: B027 - most engines need no more than their process's exit
        pass
