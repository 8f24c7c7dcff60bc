"""Finds a checkpoint's folder and reads its files. No pickle, and no remote code."""

import glob
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

import torch
from safetensors import SafetensorError, safe_open

from callboard_runtime.errors import ModelError
from callboard_runtime.models.names import text_name
from callboard_runtime.models.stored import Header, StoredTensors

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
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


def find_source(source: str | os.PathLike[str], revision: str | None, local_only: bool) -> Path:
    """A folder or a GGUF file. On the hub, a file is named `owner/repository/file.gguf`."""
    if (path := Path(source).expanduser()).is_file():
        if revision is not None:
            raise ModelError(f"revision applies to a hub name, and {source} is a file")
        return path
    if not str(source).lower().endswith(".gguf") or path.is_dir():
        return find_folder(source, revision, local_only)
    if not _may_be_on_hub(source) or len(path.parts) < 3:
        raise ModelError(f"{source} is not a file, nor of the form owner/repository/file.gguf")
    repository, name = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    found = find_folder(repository, revision, local_only, [glob.escape(name)]) / name
    if not found.is_file():
        raise ModelError(f"{repository} has no file named {name}")
    return found


def _may_be_on_hub(source: str | os.PathLike[str]) -> TypeGuard[str]:
    return isinstance(source, str) and not source.startswith((".", "/", "~"))


def find_folder(
    source: str | os.PathLike[str],
    revision: str | None,
    local_only: bool,
    patterns: Sequence[str] = _HUB_FILES,
) -> Path:
    """The folder that `source` names, downloaded first if it names a model on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ModelError(f"revision applies to a hub name, and {source} is a folder")
        return path
    if path.exists() or not _may_be_on_hub(source):
        raise ModelError(f"{source} is not a folder")
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    bars: list[Any] = []

    class TerminalOnly(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # Its monitor is a thread that never ends.

        def __init__(self, *args: Any, name: str | None = None, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": None, "leave": False})
            bars.append(self)

    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                local_files_only=local_only,
                allow_patterns=list(patterns),
                tqdm_class=TerminalOnly,
            )
        )
    except Exception as error:  # The hub's client raises many unrelated types.
        raise ModelError(
            f"{source} is not a folder, and the hub did not have it: {error}"
        ) from error
    finally:
        for bar in reversed(bars):  # The hub leaves them open, and so on the screen.
            bar.close()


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
