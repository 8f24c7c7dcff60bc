"""Prints the report on standard output and progress on standard error."""

import json
import sys
from dataclasses import asdict

from benchmarks.checkpoints import model_folder, model_shape
from benchmarks.cpu.arguments import parse_arguments
from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.limits import measure_machine
from benchmarks.cpu.memory import bare_import_bytes
from benchmarks.cpu.report import report
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.workloads import CPU_WORKLOADS, STARTUP


def main() -> int:
    arguments = parse_arguments()
    folder = model_folder(arguments.model)
    shape = model_shape(folder)
    settings = Settings(
        model_folder=str(folder),
        vocabulary_size=shape.vocabulary_size,
        # From all workloads, so that choosing some changes nothing about how they run.
        context_tokens=max(each.context_tokens for each in CPU_WORKLOADS.values()),
        llama_bench=arguments.llama_bench,
        gguf=arguments.gguf,
        vllm_python=arguments.vllm_python,
        vllm_eager=arguments.vllm_eager,
    )
    results = Results(
        model=arguments.model,
        shape=shape,
        settings=settings,
        repeats=arguments.repeats,
        workloads=[CPU_WORKLOADS[name] for name in arguments.workloads if name != STARTUP.name],
        engines={name: EngineResults() for name in arguments.engines},
        machine_samples=[measure_machine(settings.threads)],
        bare_import_bytes=bare_import_bytes(),
    )

    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(asdict(results), indent=1) + "\n")

    for _ in run_contest(results, time_startup=STARTUP.name in arguments.workloads):
        results.machine_samples.append(measure_machine(settings.threads))
        save()
    save()
    print(report(results))
    return int(results.has_failures)


if __name__ == "__main__":
    sys.exit(main())
