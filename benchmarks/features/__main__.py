"""Prints the table on standard output and progress on standard error."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks.checkpoints import model_shape
from benchmarks.cpu.arguments import add_contest_options, names, program
from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.engines import INTERFACES
from benchmarks.cpu.limits import measure_machine
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.features.cases import (
    ADAPTERS,
    CONTEXT_TOKENS,
    FEATURES,
    MODELS,
    SHARING_A_START,
    workload_for,
)
from benchmarks.features.files import GGUF_TYPES, ModelFiles
from benchmarks.features.report import report
from benchmarks.roofline import Machine

ENGINE_OF = {interface: engine for engine, interface in INTERFACES.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.features",
        description="Time each feature through each interface, beside the peers on this CPU.",
    )
    add = parser.add_argument
    add("--models", type=names(MODELS), default=list(MODELS), help=",".join(MODELS))
    add("--features", type=names(FEATURES), help=",".join(FEATURES))
    add("--interfaces", type=names(ENGINE_OF), help=",".join(ENGINE_OF))
    add(
        "--in-full",
        type=names(MODELS),
        default=["135M"],
        metavar="MODELS",
        help="the others get one start of vLLM and, unless asked, trio alone and no int8 (135M)",
    )
    add_contest_options(parser, repeats=1)
    add("--llama-convert", type=program, metavar="PATH", help="runs convert_hf_to_gguf.py")
    add("--llama-quantize", type=program, metavar="PATH", help="llama.cpp's llama-quantize")
    add(
        "--folder",
        type=Path,
        default=Path.home() / ".cache" / "callboard-benchmarks",
        help="keeps the checkpoints that are made, 9 GB in all (default: %(default)s)",
    )
    arguments = parser.parse_args()
    llama_programs = arguments.llama_bench, arguments.llama_convert, arguments.llama_quantize
    if any(llama_programs) and not all(llama_programs):
        parser.error("--llama-bench, --llama-convert and --llama-quantize go together")
    return arguments


def contests_for(name: str, arguments: argparse.Namespace) -> Iterator[Results]:
    """One for each way in which the engines have to be started."""
    model, in_full = MODELS[name], name in arguments.in_full
    files = ModelFiles(model, arguments.folder.resolve() / name)
    checkpoint = files.checkpoint()
    shape = model_shape(checkpoint)
    starts: dict[str, list[str]] = {}
    interfaces = arguments.interfaces or (ENGINE_OF if in_full else ["trio"])
    for feature in arguments.features or [f for f in FEATURES if in_full or f != "int8"]:
        starts.setdefault("plain" if feature in SHARING_A_START else feature, []).append(feature)
    for start, features in starts.items():
        quantize, gguf = start if start in GGUF_TYPES else None, None
        engines = [ENGINE_OF[each] for each in interfaces]
        if arguments.vllm_python and not quantize and (in_full or start == "plain"):
            engines.append("vllm")
        if arguments.llama_bench and (quantize or start == "plain"):
            engines.append("llama.cpp")
            gguf = str(files.gguf(quantize, arguments.llama_convert, arguments.llama_quantize))
        settings = Settings(
            model_folder=str(checkpoint),
            vocabulary_size=shape.vocabulary_size,
            context_tokens=CONTEXT_TOKENS,
            speculate=start == "speculation",
            quantize=quantize,
            adapter_folders=[str(files.adapter())] * ADAPTERS if start == "adapters" else [],
            llama_bench=arguments.llama_bench,
            gguf=gguf,
            vllm_python=arguments.vllm_python,
            vllm_eager=arguments.vllm_eager,
        )
        yield Results(
            model=name,
            shape=shape,
            settings=settings,
            repeats=arguments.repeats,
            workloads=[workload_for(f, size, model) for f in features for size in model.sizes],
            engines={engine: EngineResults() for engine in engines},
        )


def main() -> int:
    arguments = parse_arguments()
    contests = [contest for name in arguments.models for contest in contests_for(name, arguments)]
    samples: list[Machine] = []

    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(list(map(asdict, contests)), indent=1) + "\n")

    for contest in contests:
        print(f"{contest.model}:", file=sys.stderr)
        samples.append(measure_machine(contest.settings.threads))
        contest.machine_samples = samples  # One list, so that all rows have the same limits.
        for _ in run_contest(contest):
            save()
    samples.append(measure_machine(contests[0].settings.threads))
    save()
    print(report(contests))
    return int(any(contest.has_failures for contest in contests))


if __name__ == "__main__":
    sys.exit(main())
