"""Chooses the back end, the device and the type that a model computes with."""

import ctypes
import sys
from typing import Any

import attrs
import numpy as np

from callboard_runtime.errors import ModelError
from callboard_runtime.models.raw import BFLOAT16

_DTYPES = {
    "cpu": ("float32", "bfloat16"),
    "cuda": ("bfloat16", "float16"),
    "reference": ("float32", "bfloat16", "float16"),
    "transformers": ("float32", "bfloat16", "float16"),
}
"""What each back end computes in. The first serves a checkpoint stored as none of them."""


@attrs.frozen
class Placement:
    backend: str
    device: str
    """As torch spells it, such as "cpu" or "cuda:0"."""
    dtype: np.dtype[Any]


def place(
    stored: str, device: object = None, dtype: object = None, backend: str | None = None
) -> Placement:
    chosen = _choose_device(device, backend)
    kind = chosen.partition(":")[0]
    if backend == "cpu" and kind != "cpu":
        raise ModelError(f"the cpu back end cannot run on device {device!r}")
    backend = backend or (kind if kind in _DTYPES else "reference")
    name = _choose_dtype(dtype, stored, backend, kind)
    return Placement(backend, chosen, BFLOAT16 if name == "bfloat16" else np.dtype(name))


def _choose_device(asked: object, backend: str | None) -> str:
    if backend is not None and backend not in _DTYPES:
        raise ModelError(f"backend must be one of {', '.join(_DTYPES)}, not {backend!r}")
    if asked is None:
        asked = "cuda" if backend == "cuda" or (backend != "cpu" and _has_nvidia_gpu()) else "cpu"
    if str(asked) == "cpu":
        return "cpu"
    import torch  # It takes over a second, and the cpu back end does not need it.

    try:
        return str(torch.empty(0, device=str(asked)).device)
    except Exception as error:  # Each kind of device fails in its own way.
        raise ModelError(f"device {asked!r} is not available: {error}") from error


def _has_nvidia_gpu() -> bool:
    if sys.modules.get("torch") is None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:  # Without the driver there is no GPU, and no need to wait for torch.
            return False
    import torch

    return torch.version.cuda is not None and torch.cuda.is_available()


def _choose_dtype(asked: object, stored: str, backend: str, device_kind: str) -> str:
    # On a CPU the Triton kernels run in an interpreter, which has no bfloat16.
    interpreted = backend == "cuda" and device_kind == "cpu"
    supported = ("float32", "float16") if interpreted else _DTYPES[backend]
    if asked in (None, "auto"):
        return stored if stored in supported else supported[0]
    if (name := str(asked).removeprefix("torch.")) not in supported:
        raise ModelError(f"dtype must be {' or '.join(supported)} on {backend}, not {asked!r}")
    return name
