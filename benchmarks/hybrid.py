"""Times Qwen3.5-0.8B's shape beside transformers on the CPU: `python -m benchmarks.hybrid`.

The weights are random, in bfloat16. The engines take turns, since a machine's speed drifts. Rates
are output tokens a second with the prefill included.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cpu.engines.callboard import Callboard
from benchmarks.cpu.engines.transformers import Transformers
from benchmarks.cpu.settings import Settings
from benchmarks.gpu.models import write_checkpoint
from benchmarks.markdown import table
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


def compare(engines: list[Callboard | Transformers], workload: Workload, rounds: int) -> list[str]:
    rates: list[list[float]] = [[] for _ in engines]
    for engine in engines:
        engine.warm_up(workload)
    for seed in range(rounds):
        for engine, own in zip(engines, rates, strict=True):
            measurement = engine.run(workload, workload.prompts(CONFIG["vocab_size"], seed))
            measurement.check(workload)
            own.append(workload.counted_tokens / measurement.seconds)
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*rates, strict=True))
    sizes = f"{workload.requests}, {workload.prompt_tokens} / {workload.output_tokens}"
    return [workload.name, sizes, *(f"{statistics.median(r):,.1f}" for r in rates), f"{ratio:.2f}"]


def main(arguments: argparse.Namespace, folder: Path) -> None:
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(folder, CONFIG, torch.device("cpu"), torch.bfloat16)
    settings = Settings(
        str(folder), CONFIG["vocab_size"], 2048, arguments.threads, "trio", *[None] * 3, False
    )
    with closing(Callboard(settings)) as ours:
        engines = [ours, Transformers(settings)]
        rows = []
        for workload in map(CPU_WORKLOADS.__getitem__, arguments.workloads):
            length = min(workload.output_tokens, arguments.output_tokens)
            rows.append(compare(engines, replace(workload, output_tokens=length), arguments.rounds))
    print(table(["Workload", "Requests, in / out", "callboard", "transformers", "Ratio"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--output-tokens", type=int, default=128, help="at most, for a shorter run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint for later runs")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(parsed, parsed.folder or Path(temporary))
