"""callboard beside llama.cpp on the same GGUF files: speed, and perplexity on a text.

python -m benchmarks.quantized speed --llama-bin DIR Q8_0.gguf Q4_0.gguf
python -m benchmarks.quantized perplexity --llama-bin DIR --text FILE Q4_0.gguf FOLDER:int4
"""

import argparse
import math
import os
import re
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import anyio

import callboard
from benchmarks.cpu.engines.callboard import Callboard
from benchmarks.cpu.engines.llama_cpp import LlamaCpp
from benchmarks.cpu.settings import Settings
from benchmarks.markdown import cell, table
from benchmarks.workloads import CPU_WORKLOADS

CHUNK = 512
"""llama-perplexity cuts a text into such chunks, and scores the second half of each."""


def speeds(path: str, arguments: argparse.Namespace) -> Iterator[list[str]]:
    vocabulary = callboard.load_model(path, device="cpu").info.vocab_size
    bench = str(arguments.llama_bin / "llama-batched-bench")
    settings = Settings(path, vocabulary, CHUNK, arguments.threads, "trio", bench, path, None, True)
    engines = Callboard(settings), LlamaCpp(settings)
    for name in arguments.workloads.split(","):
        workload = CPU_WORKLOADS[name]
        rates: list[list[float]] = [[] for _ in engines]
        for engine in engines:
            engine.warm_up(workload)
        for seed in range(arguments.rounds):  # They take turns, since machines drift.
            for engine, measured in zip(engines, rates, strict=True):
                run = engine.run(workload, workload.prompts(vocabulary, seed))
                run.check(workload)
                measured.append(workload.counted_tokens / run.seconds)
        ours, theirs = map(statistics.median, rates)
        yield [
            f"{Path(path).name} {name}",
            f"{ours:,.0f}",
            f"{theirs:,.0f}",
            f"{ours / theirs:.2f}",
        ]
    for engine in engines:
        engine.close()


def perplexities(source: str, arguments: argparse.Namespace) -> Iterator[list[str]]:
    path, _, quantize = source.partition(":")
    model = callboard.load_model(path, device="cpu", quantize=quantize or None)
    ours = anyio.run(our_perplexity, model, arguments)
    theirs = their_perplexity(path, arguments) if path.endswith(".gguf") else None
    label = f"{Path(source).name}, {model.info.weight_bytes / 1e6:,.0f} MB"
    yield [label, f"{ours:.3f}", cell(theirs, "{:.3f}"), cell(theirs and ours / theirs, "{:.4f}")]


async def our_perplexity(model: callboard.Model, arguments: argparse.Namespace) -> float:
    logprobs = []
    async with callboard.open_runtime(model, threads=arguments.threads) as runtime:
        opening = (await runtime.tokenize("a"))[:-1]  # BOS, which then begins every chunk
        tokens = await runtime.tokenize(await anyio.Path(arguments.text).read_text())
        for index in range(min(arguments.chunks, len(tokens) // CHUNK)):
            chunk = [*opening, *tokens[index * CHUNK + len(opening) : (index + 1) * CHUNK]]
            result = await runtime.generate(chunk, max_tokens=0, prompt_logprobs_from=CHUNK // 2)
            logprobs += result.prompt_logprobs[1:]
    return math.exp(-statistics.fmean(logprobs))


def their_perplexity(path: str, arguments: argparse.Namespace) -> float:
    command = [arguments.llama_bin / "llama-perplexity", "-m", path, "-f", arguments.text]
    command += ["-c", CHUNK, "--chunks", arguments.chunks, "-t", arguments.threads, "--no-escape"]
    output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)
    if (found := re.search(r"Final estimate: PPL = ([\d.]+)", output)) is None:
        raise RuntimeError(f"llama-perplexity printed no result: {output!r}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "perplexity"])
    parser.add_argument("models", nargs="+", help="GGUF files; for perplexity, any SOURCE[:int8]")
    parser.add_argument("--llama-bin", type=Path, required=True, help="llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--workloads", default="solo,batch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, help="what perplexity is measured on")
    parser.add_argument("--chunks", type=int, default=20, help=f"of {CHUNK} tokens")
    arguments = parser.parse_args()
    if arguments.measure == "perplexity" and arguments.text is None:
        parser.error("perplexity needs --text")
    measure = speeds if arguments.measure == "speed" else perplexities
    rows = [row for model in arguments.models for row in measure(model, arguments)]
    print(table([arguments.measure, "callboard", "llama.cpp", "ratio"], rows))


if __name__ == "__main__":
    main()
