"""Makes the checkpoints, adapters and GGUF files that the cases need, and keeps them."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.checkpoints import model_folder
from benchmarks.features.cases import Model
from benchmarks.gpu.models import CONFIGS, write_checkpoint

ADAPTER_RANK = 16
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class ModelFiles:
    model: Model
    folder: Path

    def checkpoint(self) -> Path:
        hub, shape = model_folder(self.model.hub_name), self.model.random_shape
        if shape is None:
            return hub

        def write(path: Path) -> None:
            path.mkdir()
            write_checkpoint(path, CONFIGS[shape], torch.device("cpu"), torch.bfloat16)
            for file in hub.glob("tokenizer*.json"):
                shutil.copyfile(file, path / file.name)

        return self._kept("checkpoint", write)

    def adapter(self) -> Path:
        """On every projection of every layer, with random weights."""

        def write(path: Path) -> None:
            import peft
            import transformers

            base = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint())
            torch.manual_seed(0)
            lora = peft.LoraConfig(
                r=ADAPTER_RANK, target_modules="all-linear", init_lora_weights=False
            )
            peft.get_peft_model(base, lora).save_pretrained(path, save_embedding_layers=False)

        return self._kept("adapter", write)

    def gguf(self, quantize: str | None, converter: str, quantizer: str) -> Path:
        def convert(path: Path) -> None:
            _run(converter, self.checkpoint(), "--outtype", "bf16", "--outfile", path)

        whole = self._kept("bf16.gguf", convert)
        if quantize is None:
            return whole
        kind = GGUF_TYPES[quantize]
        return self._kept(f"{kind}.gguf", lambda path: _run(quantizer, whole, path, kind))

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            # Moved into place, so that an interrupted run leaves nothing half written.
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                write(Path(scratch, name))
                Path(scratch, name).rename(path)
        return path


def _run(*arguments: object) -> None:
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stderr}")
