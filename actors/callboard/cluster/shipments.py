"""Adapters and weight updates in Ray's object store.

A replica that restarts gets the same bytes again, whatever has become of the caller's files.
"""

import os
import pickle
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors

from callboard.cluster.connection import connection
from callboard.driver import run_abandonable
from callboard.errors import ModelError


@attrs.frozen
class _Folder:
    files: dict[str, Any]


@attrs.frozen(eq=False)
class Shipment:
    content: Any
    """Ray's reference, which a replica's method receives as the value."""
    names: frozenset[str] | None
    """Of its tensors. None for a source that each replica fetches from the hub."""


def ship(source: object) -> Shipment:
    """This blocks."""
    try:
        if isinstance(source, Mapping):
            return Shipment(connection.put(dict(source)), frozenset(source))
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"weights cannot be read from {type(source).__name__}")
        if not (folder := Path(source).expanduser()).is_dir():
            return Shipment(connection.put(source), None)
        tensors = list(folder.glob("*.safetensors"))
        files = {p.name: np.fromfile(p, np.uint8) for p in (*tensors, *folder.glob("*.json"))}
        names = frozenset(name for path in tensors for name in _tensor_names(path))
        return Shipment(connection.put(_Folder(files)), names)
    except (OSError, TypeError, pickle.PicklingError, safetensors.SafetensorError) as error:
        raise ModelError(f"cannot send the weights to the replicas: {error}") from error


def _tensor_names(path: Path) -> list[str]:
    with safetensors.safe_open(path, "numpy") as file:
        return list(file.keys())


@asynccontextmanager
async def unpacked(content: Any) -> AsyncIterator[Any]:
    """A shipment's content as a source that the runtime can read."""
    if not isinstance(content, _Folder):
        yield content
        return
    with tempfile.TemporaryDirectory(prefix="callboard-") as folder:
        for name, data in content.files.items():
            await run_abandonable(partial(data.tofile, Path(folder, name)))
        yield folder
