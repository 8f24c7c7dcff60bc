"""llama.cpp, through `llama-batched-bench` and by that program's own clock.

The program draws its own random tokens and never samples. It shares all of a prompt or none of
it, so a partly shared prompt is run as wholly shared. Both are in llama.cpp's favour.
"""

import itertools
import json
import re
import resource
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.workloads import Workload

TRIAL_OUTPUT_TOKENS = 9


@dataclass(frozen=True)
class _Timing:
    prefill_seconds: float
    decode_seconds: float
    decode_steps: int
    sequences: int


class LlamaCpp(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._fastest_flags: dict[Workload, list[str]] = {}

    def version(self) -> str:
        return Path(str(self.settings.gguf)).name

    def supports(self, workload: Workload) -> bool:
        # The program only decodes, so such a row would repeat a plain one.
        return workload.is_plain

    def warm_up(self, workload: Workload) -> None:
        """Choose the flags by a short trial of each. The program warms itself up."""
        trial = replace(workload, output_tokens=min(workload.output_tokens, TRIAL_OUTPUT_TOKENS))

        def projected_seconds(flags: list[str]) -> float:
            timing = self._time(trial, flags)
            step_seconds = timing.decode_seconds / max(timing.decode_steps, 1)
            return timing.prefill_seconds + step_seconds * (workload.output_tokens - 1)

        attention = [["-fa", "on"], ["-fa", "off"]]
        # One cache for all sequences pays only where they share a prompt.
        caches = [["-pps"], ["-pps", "-kvu"]] if _shares_prompt(workload) else [[]]
        candidates = [first + second for first, second in itertools.product(attention, caches)]
        self._fastest_flags[workload] = min(candidates, key=projected_seconds)

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        flags = self._fastest_flags.get(workload, [])
        timing = self._time(workload, flags)
        remark = ", whole prompt shared" if workload.shared_tokens else ""
        return Measurement(
            seconds=timing.prefill_seconds + timing.decode_seconds,
            output_lengths=[1 + timing.decode_steps] * timing.sequences,
            first_token=timing.prefill_seconds,
            settings=f"`{' '.join(flags)}`{remark}" if flags else "",
        )

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024

    def _time(self, workload: Workload, flags: list[str]) -> _Timing:
        prompts_held = 1 if "-kvu" in flags else workload.sequences
        values = {
            "-m": self.settings.gguf,
            "-t": self.settings.threads,
            "-c": prompts_held * workload.prompt_tokens
            + workload.sequences * workload.output_tokens,
            "-npp": workload.prompt_tokens,
            "-ntg": workload.output_tokens - 1,  # The prompt's own pass gives the first token.
            "-npl": workload.sequences,
            "--output-format": "jsonl",
        }
        command = [self.settings.llama_bench, *itertools.chain(*values.items()), *flags]
        output = subprocess.check_output(list(map(str, command)), text=True)
        line = re.search(r"^\{.*\}$", output, re.MULTILINE)
        if line is None:
            raise RuntimeError(f"llama-batched-bench printed no result: {output!r}")
        # With no decoding steps it prints a rate of 0/0, which is not JSON.
        row = json.loads(re.sub(r"-?\b(nan|inf)\b", "null", line[0]))
        return _Timing(row["t_pp"], row["t_tg"], decode_steps=row["tg"], sequences=row["pl"])


def _shares_prompt(workload: Workload) -> bool:
    return workload.shared_tokens > 0 or (workload.requests == 1 and workload.choices > 1)
