"""llama.cpp and its fork ik_llama.cpp, through `llama-batched-bench` and by that program's clock.

The program makes up its own tokens and never samples. It shares all of a prompt or none of it, so
a partly shared prompt is run as wholly shared. Both are in these peers' favour.
"""

import itertools
import re
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace

from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.workloads import START, Workload

TRIAL_OUTPUT_TOKENS = 6
TRIAL_PROMPTS = 4
FLASH_ATTENTION, PLAIN_ATTENTION = ["-fa", "on"], ["-fa", "off"]
WARM_UP_TOKENS = 16
HEADING = "n_kv_max ="
"""The program prints this straight after its warm-up, which is one pass over that many tokens."""


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float
    decode_seconds: float
    decode_steps: int
    sequences: int

    @classmethod
    def from_output(cls, output: str) -> "Timing":
        """Read the Markdown table, which is the one format that both programs have."""
        row = re.search(r"^\|( *\d+ \|.*)\|$", output, re.MULTILINE)
        if row is None:
            raise RuntimeError(f"llama-batched-bench printed no result:\n{output}")
        _, steps, sequences, _, prefill, _, decode, *_ = row[1].split("|")
        return cls(float(prefill), float(decode), int(steps), int(sequences))


class LlamaCpp(Engine):
    name = "llama.cpp"
    constant_flags: tuple[str, ...] = ()

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._fastest_flags: dict[Workload, list[str]] = {}

    def version(self) -> str:
        return " ".join(["llama-batched-bench", *self.constant_flags])

    def supports(self, workload: Workload) -> bool:
        # The program only decodes, so such a row would repeat a plain one.
        return workload.is_plain

    def warm_up(self, workload: Workload) -> None:
        """Choose the flags by a short trial of each. The program warms itself up."""
        trial = replace(workload, output_tokens=min(workload.output_tokens, TRIAL_OUTPUT_TOKENS))
        if not _shares_prompt(workload):
            trial = replace(trial, requests=min(workload.requests, TRIAL_PROMPTS))

        def projected_seconds(flags: list[str]) -> float:
            timing, _ = self._time(trial, flags)
            step_seconds = timing.decode_seconds / max(timing.decode_steps, 1)
            return timing.prefill_seconds + step_seconds * (workload.output_tokens - 1)

        choices = self._flags_to_try(workload)
        fastest = min(choices, key=projected_seconds) if len(choices) > 1 else choices[0]
        self._fastest_flags[workload] = fastest

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        flags = self._fastest_flags[workload]
        timing, _ = self._time(workload, flags)
        remark = ", whole prompt shared" if workload.shared_tokens else ""
        return Measurement(
            seconds=timing.prefill_seconds + timing.decode_seconds,
            output_lengths=[1 + timing.decode_steps] * timing.sequences,
            first_token=timing.prefill_seconds,
            settings=f"`{' '.join(flags)}`{remark}",
        )

    def first_token(self, prompt: list[int]) -> float:
        """The warm-up cannot be turned off, but it is as long as the prompt and stands for it."""
        _, seconds_to_heading = self._time(START, [])
        return seconds_to_heading

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024

    def _flags_to_try(self, workload: Workload) -> list[list[str]]:
        # One cache for all sequences pays only where they share a prompt.
        caches = [["-pps"], ["-pps", "-kvu"]] if _shares_prompt(workload) else [[]]
        return [kind + cache for kind in (FLASH_ATTENTION, PLAIN_ATTENTION) for cache in caches]

    def _holds_one_prompt(self, flags: list[str]) -> bool:
        return "-kvu" in flags

    def _time(self, workload: Workload, flags: list[str]) -> tuple[Timing, float]:
        """The program's own figures, and the seconds from before it existed to its heading."""
        prompts_held = 1 if self._holds_one_prompt(flags) else workload.sequences
        context = (
            prompts_held * workload.prompt_tokens + workload.sequences * workload.output_tokens
        )
        values = {
            "-m": self.settings.gguf,
            "-t": self.settings.threads,
            "-c": max(context, WARM_UP_TOKENS),
            "-npp": workload.prompt_tokens,
            "-ntg": workload.output_tokens - 1,  # The prompt's own pass gives the first token.
            "-npl": workload.sequences,
        }
        program = self.settings.peer_folder.program(self.name)
        command = [program, *itertools.chain(*values.items()), *self.constant_flags, *flags]
        lines = _timed_lines(list(map(str, command)))
        timing = Timing.from_output("".join(line for _, line in lines))
        return timing, next(seconds for seconds, line in lines if HEADING in line)


class IkLlamaCpp(LlamaCpp):
    name = "ik_llama.cpp"
    constant_flags = ("-rtr",)  # Repacks the weights for its fastest kernels as it loads them.

    def _flags_to_try(self, workload: Workload) -> list[list[str]]:
        if workload.sequences == 1:
            return [FLASH_ATTENTION, PLAIN_ATTENTION]
        # Its flash attention fails an assertion on a batch of sequences.
        return [PLAIN_ATTENTION + (["-pps"] if _shares_prompt(workload) else [])]

    def _holds_one_prompt(self, flags: list[str]) -> bool:
        return "-pps" in flags  # It always has one cache for all sequences.


def _timed_lines(command: list[str]) -> list[tuple[float, str]]:
    """All that a program prints, each line with the seconds from before the program started."""
    # ik_llama.cpp leaves a log in its working folder.
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            assert process.stdout
            return [(time.perf_counter() - start, line) for line in process.stdout]


def _shares_prompt(workload: Workload) -> bool:
    return workload.shared_tokens > 0 or (workload.requests == 1 and workload.choices > 1)
