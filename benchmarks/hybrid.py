"""Times Qwen3.5-0.8B's shape beside transformers on the CPU: `python -m benchmarks.hybrid`.

The weights are random, in bfloat16. The engines take turns, since a machine's speed drifts. Rates
are output tokens a second with the prefill included.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.processor import fastest_dtype
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.gpu.models import write_checkpoint
from benchmarks.markdown import cell, table
from benchmarks.roofline import ModelShape
from benchmarks.workloads import CPU_WORKLOADS, Workload

_NAMES = ("solo", "batch", "prefill")
CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
}


def row(workload: Workload, results: Results) -> list[str]:
    ours, theirs = (engine.tokens_per_second(workload) for engine in results.engines.values())
    return [
        workload.name,
        workload.sizes,
        *(cell(rate, "{:,.1f}") for rate in (ours, theirs)),
        cell(theirs and ours and ours / theirs, "{:.2f}"),
    ]


def main(arguments: argparse.Namespace, folder: Path) -> int:
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(folder, CONFIG, torch.device("cpu"), torch.bfloat16)
    workloads = [
        replace(each, output_tokens=min(each.output_tokens, arguments.output_tokens))
        for each in map(CPU_WORKLOADS.__getitem__, arguments.workloads)
    ]
    context_tokens = max(each.context_tokens for each in workloads)
    results = Results(
        model=CONFIG["model_type"],
        shape=ModelShape.from_config(CONFIG),
        settings=Settings(
            str(folder.resolve()), CONFIG["vocab_size"], context_tokens, peer_dtype=fastest_dtype()
        ),
        repeats=arguments.rounds,
        workloads=workloads,
        engines={name: EngineResults() for name in ("callboard", "transformers")},
    )
    run_contest(results)
    rows = [row(workload, results) for workload in workloads]
    print(table(["Workload", "Requests, in / out", *results.engines, "Ratio"], rows))
    return int(results.has_failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--output-tokens", type=int, default=128, help="at most, for a shorter run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint for later runs")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parsed, parsed.folder or Path(temporary)))
