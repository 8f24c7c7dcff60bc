"""Finds a checkpoint's folder and reads its files. Safetensors only: no pickle, no remote code."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from callboard_runtime.errors import ModelError

_INDEX = "model.safetensors.index.json"
_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
    "model*.safetensors",
]


def find_folder(source: str | os.PathLike[str], revision: str | None, local_only: bool) -> Path:
    """The folder that `source` names, downloaded first if it names a model on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ModelError(f"revision applies to a hub name, and {source} is a folder")
        return path
    if path.exists() or not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise ModelError(f"{source} is not a folder")
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class TerminalOnly(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # Its monitor is a thread that never ends.

        def __init__(self, *args: Any, name: str | None = None, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": None, "leave": False, "delay": 1})

    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                local_files_only=local_only,
                allow_patterns=_HUB_FILES,
                tqdm_class=TerminalOnly,
            )
        )
    except Exception as error:  # The hub's client raises many unrelated types.
        raise ModelError(
            f"{source} is not a folder, and the hub did not have it: {error}"
        ) from error


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


class SafetensorsFolder:
    """The tensors of one file or of several shards."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.unread = set(self._files)
        self.on_read: Callable[[int, int], None] = lambda done, total: None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def stored_dtype(self) -> torch.dtype:
        """That of the embedding, which says more than the config's word for it."""
        name = "model.embed_tokens.weight"
        with _open(self._file_of(name)) as file:
            dtype: torch.dtype = file.get_slice(name)[:0].dtype
        return dtype

    def read(self, name: str, *shape: int) -> torch.Tensor:
        # Opened for each tensor, since the pages of a mapped file count as ours until it closes.
        with _open(self._file_of(name)) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}; config.json implies {shape}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(f"{name} is stored as {tensor.dtype}, which is not supported")
        self.unread.discard(name)
        self.on_read(len(self._files) - len(self.unread), len(self._files))
        return tensor

    def _file_of(self, name: str) -> Path:
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor named {name}")
        return self._files[name]


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (folder / _INDEX).exists():
        raise ModelError(f"{folder} has no model.safetensors; other formats are not read")
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(n)).name != n for n in shards.values()):
        raise ModelError(f"{folder / _INDEX} must map tensors to files in the same folder")
    return [folder / name for name in sorted(set(shards.values()))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is missing or damaged: {error}") from error


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total), which draws a bar only if stderr is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        task = progress.add_task(escape(label), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
