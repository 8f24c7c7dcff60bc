"""Prints the table on standard output and progress on standard error."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.checkpoints import model_shape
from benchmarks.cpu.arguments import add_contest_options, names
from benchmarks.cpu.engines import INTERFACES
from benchmarks.cpu.peer_folder import PeerFolder
from benchmarks.cpu.processor import fastest_dtype
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.series import run_series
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
    add(
        "--folder",
        type=Path,
        default=Path.home() / ".cache" / "callboard-benchmarks",
        help="keeps the checkpoints that are made, 9 GB in all (default: %(default)s)",
    )
    return parser.parse_args()


def contests_for(name: str, arguments: argparse.Namespace) -> Iterator[Results]:
    """One for each way in which the engines have to be started."""
    model, in_full = MODELS[name], name in arguments.in_full
    files = ModelFiles(model, arguments.folder.resolve() / name)
    checkpoint = files.checkpoint()
    shape = model_shape(checkpoint)
    peers = PeerFolder(arguments.peers)
    gguf_tools = peers.converter(), peers.quantizer()
    at_hand = {
        "vllm": peers.program("vllm"),
        "llama.cpp": peers.program("llama.cpp") and all(gguf_tools),
    }
    starts: dict[str, list[str]] = {}
    interfaces = arguments.interfaces or (ENGINE_OF if in_full else ["trio"])
    for feature in arguments.features or [f for f in FEATURES if in_full or f != "int8"]:
        starts.setdefault("plain" if feature in SHARING_A_START else feature, []).append(feature)
    for start, features in starts.items():
        quantize, gguf = start if start in GGUF_TYPES else None, None
        engines = [ENGINE_OF[each] for each in interfaces]
        if at_hand["vllm"] and not quantize and (in_full or start == "plain"):
            engines.append("vllm")
        if at_hand["llama.cpp"] and (quantize or start == "plain"):
            engines.append("llama.cpp")
            gguf = str(files.gguf(quantize, *gguf_tools))
        settings = Settings(
            model_folder=str(checkpoint),
            vocabulary_size=shape.vocabulary_size,
            context_tokens=CONTEXT_TOKENS,
            speculate=start == "speculation",
            quantize=quantize,
            adapter_folders=[str(files.adapter())] * ADAPTERS if start == "adapters" else [],
            gguf=gguf,
            peers=arguments.peers,
            peer_dtype=fastest_dtype(),
            vllm_eager=arguments.vllm_eager,
        )
        yield Results(
            model=name,
            shape=shape,
            settings=settings,
            repeats=arguments.repeats,
            workloads=[workload_for(f, size, model) for f in features for size in model.sizes],
            engines={engine: EngineResults() for engine in engines},
            missing=[peer for peer, found in at_hand.items() if not found],
        )


def main() -> int:
    arguments = parse_arguments()
    contests = [contest for name in arguments.models for contest in contests_for(name, arguments)]
    succeeded = run_series(contests, arguments.json)
    print(report(contests))
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
