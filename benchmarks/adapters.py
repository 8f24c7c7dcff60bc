"""Times LoRA adapters and weight updates: `python -m benchmarks.adapters`.

Runs with and without adapters alternate, since a machine's speed drifts. Rates are output tokens a
second with the prefill included, and a cost is the median over those pairs.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import anyio
import peft
import torch
import transformers

import callboard
from benchmarks.markdown import table
from benchmarks.streaming import requests_for, stream_all
from benchmarks.workloads import CPU_WORKLOADS, Workload


def write_adapter(folder: Path, model: transformers.PreTrainedModel, rank: int) -> None:
    """On every projection of every layer, with random weights."""
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.unload()


async def rate(
    runtime: callboard.Runtime, workload: Workload, adapters: list[callboard.Adapter], seed: int
) -> float:
    requests = requests_for(workload, workload.prompts(runtime.model.info.vocab_size, seed))
    for index, (_, options) in enumerate(requests):
        options["adapter"] = adapters[index % len(adapters)] if adapters else None
    measurement = await stream_all(runtime, requests)
    measurement.check(workload)
    return workload.counted_tokens / measurement.seconds


async def compare(
    runtime: callboard.Runtime, workload: Workload, adapters: list[callboard.Adapter], rounds: int
) -> list[str]:
    await rate(runtime, replace(workload, output_tokens=2), adapters, seed=-1)
    plain, adapted = [], []
    for seed in range(rounds):
        for rates, used in [(plain, []), (adapted, adapters)][:: 1 if seed % 2 else -1]:
            rates.append(await rate(runtime, workload, used, seed))
    cost = statistics.median(a / b - 1 for a, b in zip(plain, adapted, strict=True))
    medians = [f"{statistics.median(rates):,.0f}" for rates in (plain, adapted)]
    return [workload.name, str(min(len(adapters), workload.requests)), *medians, f"{cost:.1%}"]


async def main(arguments: argparse.Namespace) -> None:
    trained = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    torch.manual_seed(0)
    settings = {"speculate": False, "prefix_cache": False, "quantize": arguments.quantize}
    async with callboard.open_runtime(arguments.model, **settings) as runtime:
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(Path(folder), trained, arguments.rank)
            # Each load has its own copy in memory, which is all that the time depends on.
            adapters = [await runtime.load_adapter(folder) for _ in range(arguments.adapters)]
        rows = [
            await compare(runtime, CPU_WORKLOADS[name], adapters, arguments.rounds)
            for name in ("batch", "solo")
        ]
        print(table(["Workload", "Adapters", "Without", "With", "Extra time"], rows))
        start = time.perf_counter()
        await runtime.update_weights(trained.state_dict())
        print(f"\nAn update of all weights from memory took {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    anyio.run(main, parser.parse_args())
