"""Turns the command line into contests that are yet to run: one for each model and format."""

import argparse
from pathlib import Path

from benchmarks.checkpoints import model_folder, model_shape
from benchmarks.cpu import processor
from benchmarks.cpu.arguments import USUAL_REPEATS
from benchmarks.cpu.engines import INTERFACES
from benchmarks.cpu.models import MODELS, UNQUANTISED
from benchmarks.cpu.peer_folder import PeerFolder
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.workloads import CPU_WORKLOADS

ROW_SECONDS = 20.0
"""A row that takes longer evens out its own noise, and is repeated only on request."""
ONLY_UNQUANTISED = ("vllm", "transformers")


def plan_contest(name: str, weight_format: str, arguments: argparse.Namespace) -> Results:
    model, peers = MODELS[name], PeerFolder(arguments.peers)
    folder = model_folder(model.hub_name)
    shape = model_shape(folder)
    chosen = arguments.rows[name, weight_format]
    workloads = [CPU_WORKLOADS[each].scaled(arguments.scale) for each in chosen]
    settings = Settings(
        model_folder=str(folder),
        vocabulary_size=shape.vocabulary_size,
        # From all workloads, so that choosing some changes nothing about how they run.
        context_tokens=max(each.context_tokens for each in [*CPU_WORKLOADS.values(), *workloads]),
        gguf=peers.gguf(model.prefix, weight_format),
        loads_gguf=weight_format != UNQUANTISED,
        openvino_model=peers.openvino_model(model.prefix, weight_format),
        peers=arguments.peers,
        peer_dtype=processor.fastest_dtype(arguments.avx2),
        vllm_eager=arguments.vllm_eager,
        avx2=arguments.avx2,
    )
    entrants = [
        engine
        for engine in arguments.engines or ["callboard", *model.peers]
        if engine in INTERFACES or engine in model.peers
        if not (settings.loads_gguf and engine in ONLY_UNQUANTISED)
    ]
    missing = [engine for engine in entrants if not _is_at_hand(engine, settings)]
    return Results(
        model=f"{name} {weight_format}",
        shape=shape,
        settings=settings,
        repeats=arguments.repeats or USUAL_REPEATS,
        workloads=workloads,
        engines={engine: EngineResults() for engine in entrants if engine not in missing},
        missing=missing,
        row_seconds=None if arguments.repeats else ROW_SECONDS,
        weight_bytes=_weight_bytes(Path(settings.source)),
    )


def _is_at_hand(engine: str, settings: Settings) -> bool:
    if engine in INTERFACES or engine == "transformers":
        return not settings.loads_gguf or settings.gguf is not None
    weights = {"vllm": settings.model_folder, "openvino": settings.openvino_model}
    return bool(settings.peer_folder.program(engine) and weights.get(engine, settings.gguf))


def _weight_bytes(source: Path) -> int:
    files = [source] if source.is_file() else source.glob("*.safetensors")
    return sum(file.stat().st_size for file in files)
