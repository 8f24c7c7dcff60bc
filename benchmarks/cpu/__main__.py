"""Prints the report on standard output and progress on standard error."""

import json
import os
import platform
import re
import sys
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.cpu.arguments import parse_arguments
from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.report import report
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.roofline import ModelShape
from benchmarks.workloads import CPU_WORKLOADS, STARTUP


def model_folder(model: str) -> Path:
    """Every engine gets a folder, so that no start-up time includes the network."""
    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=patterns))


def processor_name() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def main() -> int:
    arguments = parse_arguments()
    folder = model_folder(arguments.model)
    shape = ModelShape.from_config(json.loads((folder / "config.json").read_text()))
    workloads = [CPU_WORKLOADS[name] for name in arguments.workloads if name != STARTUP.name]
    settings = Settings(
        model_folder=str(folder),
        vocabulary_size=shape.vocabulary_size,
        # From all workloads, so that choosing some changes nothing about how they run.
        context_tokens=max(each.context_tokens for each in CPU_WORKLOADS.values()),
        threads=len(os.sched_getaffinity(0)),
        loop=arguments.loop,
        llama_bench=arguments.llama_bench,
        gguf=arguments.gguf,
        vllm_python=arguments.vllm_python,
        vllm_eager=arguments.vllm_eager,
    )
    results = Results(
        model=arguments.model,
        shape=shape,
        processor=processor_name(),
        threads=settings.threads,
        repeats=arguments.repeats,
        workloads=workloads,
        engines={name: EngineResults() for name in arguments.engines},
    )
    run_contest(results, settings, time_startup=STARTUP.name in arguments.workloads)
    print(report(results))
    if arguments.json:
        arguments.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
    return 1 if any(engine.failure for engine in results.engines.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
