"""The tensors in a folder's safetensors files. No pickle is ever read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.config_keys import read_json
from callboard_runtime.models.names import text_name
from callboard_runtime.models.stored import Header, StoredTensors

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_INDEX = "model.safetensors.index.json"


class SafetensorsFolder(StoredTensors):
    """The tensors of one file or of several shards."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        headers: dict[str, Header] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                for stored in file.keys():  # noqa: SIM118  It is not a mapping.
                    if (name := text_name(stored)) is None:
                        continue
                    if name in headers:
                        raise ModelError(f"the checkpoint has the tensor {name} twice")
                    part = file.get_slice(stored)
                    shape, kind = tuple(part.get_shape()), part.get_dtype()
                    headers[name] = Header(stored, shape, kind, _FLOATS.get(kind))
                    self._files[name] = path
        super().__init__(headers)

    def _load(self, name: str) -> torch.Tensor:
        if self.headers[name].dtype is None:
            raise self._unsupported(name)
        # Opened for each tensor, since the pages of a mapped file count as ours until it closes.
        with _open(self._files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(self.headers[name].stored_name)
        return tensor


def weight_files(folder: Path) -> list[Path]:
    """A file stands for itself."""
    if folder.is_file():
        return [folder]
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (folder / _INDEX).exists():
        raise ModelError(
            f"{folder} has no model.safetensors; other formats are not read, "
            "but for a GGUF file that is named by its own path"
        )
    shards = read_json(folder / _INDEX).get("weight_map")
    names = shards.values() if isinstance(shards, dict) else ()
    if not names or any(Path(str(name)).name != name for name in names):
        raise ModelError(f"{folder / _INDEX} must map tensors to files in the same folder")
    return [folder / name for name in sorted(set(names))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with as_model_error(f"{path} is missing or damaged"), safe_open(path, framework="pt") as file:
        yield file
