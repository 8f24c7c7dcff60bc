"""Loading and generating on a CPU wait for no slow import that they do not need."""

import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type

from tests.loading.gguf_files import byte_level_metadata, save_random_gguf
from tests.loading.test_fuzz_files import small_tokenizer

GENERATE = """
import ctypes, sys

import anyio

import callboard.cli

class WithoutDriver(ctypes.CDLL):
    def __init__(self, name, *rest, **options):
        if "libcuda" in str(name):
            raise OSError(name)
        super().__init__(name, *rest, **options)

async def main():
    async with callboard.open_runtime(sys.argv[1]) as runtime:
        await runtime.update_weights(sys.argv[1])
        result = await runtime.generate([1, 2, 3], max_tokens=4, ignore_eos=True, logprobs=2)
        print(runtime.model.info.backend, len(result.token_ids))

ctypes.CDLL = WithoutDriver
anyio.run(main)
print(*{"gguf", "huggingface_hub", "structlog", "torch"} & sys.modules.keys())
"""


@pytest.mark.parametrize("name", ["model.gguf", "original"])
def test_generating_imports_nothing_slow(tmp_path, name):
    # Layouts are mixed in one matrix, as in a Q4_K_M file, and with plain floats in another.
    kinds = {"attn_v": Type.Q6_K, "ffn_up": Type.BF16}
    save_random_gguf(
        tmp_path,
        kind=lambda tensor: kinds.get(tensor.split(".")[-2], Type.Q4_K),
        metadata=byte_level_metadata(small_tokenizer(), "smollm"),
        attention_bias=True,
    )
    command = [sys.executable, "-W", "error", "-c", GENERATE, tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["cpu", "4"], "")
