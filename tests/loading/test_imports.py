"""Reading a checkpoint waits for no slow import that it does not need."""

import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type

from tests.loading.gguf_files import byte_level_metadata, save_random_gguf
from tests.loading.test_fuzz_files import small_tokenizer

READ_EVERYTHING = """
import ctypes, sys
from pathlib import Path

import callboard.cli
import callboard_runtime.backends.tunable
import callboard_runtime.loading
from callboard_runtime.models.decoder import load_decoder
from callboard_runtime.models.raw import as_raw, in_one_encoding
from callboard_runtime.models.sources import open_checkpoint
from callboard_runtime.models.updates import open_update
from callboard_runtime.placement import place

class Reader:
    def matrix(self, *parts):
        return [each.read() for each in in_one_encoding([as_raw(part.weight) for part in parts])]

    gated_matrix = matrix

    def vector(self, weight):
        return weight

def no_driver(name):
    raise OSError(name)

checkpoint = open_checkpoint(Path(sys.argv[1]))
decoder = load_decoder(checkpoint.config, checkpoint.tensors, Reader())
update = open_update(sys.argv[1], decoder.stock.shapes, "cpu", None)
load_decoder(checkpoint.config, update, Reader(), decoder)
ctypes.CDLL = no_driver
print(place(checkpoint.tensors.stored_dtype()).backend, len(checkpoint.tensors.unread))
print(*{"gguf", "huggingface_hub", "structlog", "torch"} & sys.modules.keys())
"""


@pytest.mark.parametrize("name", ["model.gguf", "original"])
def test_reading_a_checkpoint_imports_nothing_slow(tmp_path, name):
    # Layouts are mixed in one matrix, as in a Q4_K_M file, and with plain floats in another.
    kinds = {"attn_v": Type.Q6_K, "ffn_up": Type.BF16}
    save_random_gguf(
        tmp_path,
        kind=lambda tensor: kinds.get(tensor.split(".")[-2], Type.Q4_K),
        metadata=byte_level_metadata(small_tokenizer(), "smollm"),
        attention_bias=True,
    )
    command = [sys.executable, "-W", "error", "-c", READ_EVERYTHING, tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["cpu", "0"], "")
