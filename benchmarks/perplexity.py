"""Perplexity on a text, beside llama.cpp's on the same GGUF files.

python -m benchmarks.perplexity --llama-bin DIR --text FILE Q4_0.gguf FOLDER:int4
"""

import argparse
import math
import os
import re
import statistics
import subprocess
from pathlib import Path

import anyio

import callboard
from benchmarks.markdown import cell, table

CHUNK = 512
"""llama-perplexity cuts a text into such chunks, and scores the second half of each."""


def perplexities(source: str, arguments: argparse.Namespace) -> list[str]:
    path, _, quantize = source.partition(":")
    model = callboard.load_model(path, device="cpu", quantize=quantize or None)
    ours = anyio.run(our_perplexity, model, arguments)
    theirs = their_perplexity(path, arguments) if path.endswith(".gguf") else None
    label = f"{Path(source).name}, {model.info.weight_bytes / 1e6:,.0f} MB"
    return [label, f"{ours:.3f}", cell(theirs, "{:.3f}"), cell(theirs and ours / theirs, "{:.4f}")]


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
    parser.add_argument("models", nargs="+", help="GGUF files, or any SOURCE[:int8]")
    parser.add_argument("--llama-bin", type=Path, required=True, help="llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--text", type=Path, required=True, help="what perplexity is measured on")
    parser.add_argument("--chunks", type=int, default=20, help=f"of {CHUNK} tokens")
    arguments = parser.parse_args()
    rows = [perplexities(model, arguments) for model in arguments.models]
    print(table(["Perplexity", "callboard", "llama.cpp", "ratio"], rows))


if __name__ == "__main__":
    main()
