"""The tensors in a folder's safetensors files. No pickle is ever read."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.config_keys import read_json
from callboard_runtime.models.names import text_name
from callboard_runtime.models.open_file import OpenFile
from callboard_runtime.models.raw import BFLOAT16, Encoding, RawMatrix
from callboard_runtime.models.stored import Header, StoredTensors

_FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
}
_LENGTH_BYTES = 8
_INDEX = "model.safetensors.index.json"


class SafetensorsFolder(StoredTensors):
    """The tensors of one file or of several shards."""

    def __init__(self, folder: Path) -> None:
        self._places: dict[str, tuple[OpenFile, int]] = {}
        headers: dict[str, Header] = {}
        for path in weight_files(folder):
            with as_model_error(f"{path} is missing or damaged"):
                file, start, entries = _open(path)
                for stored, entry in sorted(entries.items()):
                    if (name := text_name(stored)) is None:
                        continue
                    if name in headers:
                        raise ModelError(f"the checkpoint has the tensor {name} twice")
                    shape, kind = tuple(entry["shape"]), entry["dtype"]
                    headers[name] = Header(stored, shape, kind, _FLOATS.get(kind))
                    self._places[name] = file, start + entry["data_offsets"][0]
        super().__init__(headers)

    def _load(self, name: str) -> RawMatrix:
        header = self.headers[name]
        if header.dtype is None:
            raise self._unsupported(name)
        encoding = Encoding.plain(header.dtype)
        return RawMatrix.in_file(encoding, header.matrix_shape, *self._places[name])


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


def _open(path: Path) -> tuple[OpenFile, int, dict[str, Any]]:
    """The file, the offset at which its data starts, and its header's entry for each tensor."""
    # The library checks the header against the file, but does not tell where the tensors lie.
    with safe_open(path, framework="numpy"):
        file = OpenFile(path)
    length = np.empty(_LENGTH_BYTES, np.uint8)
    file.read_into(0, length)
    header = np.empty(int.from_bytes(length.data, "little"), np.uint8)
    file.read_into(_LENGTH_BYTES, header)
    entries = json.loads(header.tobytes())
    entries.pop("__metadata__", None)
    return file, _LENGTH_BYTES + len(header), entries
