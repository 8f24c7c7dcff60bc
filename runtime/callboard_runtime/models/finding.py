"""Finds a checkpoint's folder or file, and downloads it if it is on the hub."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from callboard_runtime.errors import ModelError

_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "model*.safetensors",
]


def find_source(source: str | os.PathLike[str], revision: str | None, local_only: bool) -> Path:
    """A folder or a GGUF file. On the hub, a file is named `owner/repository/file.gguf`."""
    if os.path.isfile(path := _local_path(source)):
        if revision is not None:
            raise ModelError(f"revision applies to a hub name, and {source} is a file")
        return path
    if not str(source).lower().endswith(".gguf") or os.path.isdir(path):
        return find_folder(source, revision, local_only)
    if not _may_be_on_hub(source) or len(path.parts) < 3:
        raise ModelError(f"{source} is not a file, nor of the form owner/repository/file.gguf")
    repository, name = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    found = find_folder(repository, revision, local_only, [glob.escape(name)]) / name
    if not found.is_file():
        raise ModelError(f"{repository} has no file named {name}")
    return found


def _local_path(source: str | os.PathLike[str]) -> Path:
    """`os.path` is used here because pathlib raises for a name that no file could have."""
    return Path(os.path.expanduser(source))


def _may_be_on_hub(source: str | os.PathLike[str]) -> TypeGuard[str]:
    return isinstance(source, str) and not source.startswith((".", "/", "~"))


def find_folder(
    source: str | os.PathLike[str],
    revision: str | None,
    local_only: bool,
    patterns: Sequence[str] = _HUB_FILES,
) -> Path:
    """The folder that `source` names, downloaded first if it names a model on the hub."""
    if os.path.isdir(path := _local_path(source)):
        if revision is not None:
            raise ModelError(f"revision applies to a hub name, and {source} is a folder")
        return path
    if os.path.exists(path) or not _may_be_on_hub(source):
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
