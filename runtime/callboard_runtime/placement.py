"""Chooses the back end, the device and the type that a model computes with."""

import attrs
import torch

from callboard_runtime.errors import ModelError

_DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),
    "cuda": (torch.bfloat16, torch.float16),
    "reference": (torch.float32, torch.bfloat16, torch.float16),
    "transformers": (torch.float32, torch.bfloat16, torch.float16),
}
"""What each back end computes in. The first serves a checkpoint stored as none of them."""


@attrs.frozen
class Placement:
    backend: str
    device: torch.device
    dtype: torch.dtype


def place(
    stored: torch.dtype, device: object = None, dtype: object = None, backend: str | None = None
) -> Placement:
    chosen = _choose_device(device, backend)
    backend = backend or (chosen.type if chosen.type in _DTYPES else "reference")
    return Placement(backend, chosen, _choose_dtype(dtype, stored, backend, chosen))


def _choose_device(asked: object, backend: str | None) -> torch.device:
    if backend is not None and backend not in _DTYPES:
        raise ModelError(f"backend must be one of {', '.join(_DTYPES)}, not {backend!r}")
    if asked is None:
        has_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
        asked = "cuda" if backend == "cuda" or (has_nvidia and backend != "cpu") else "cpu"
    try:
        device = torch.empty(0, device=str(asked)).device
    except Exception as error:  # Each kind of device fails in its own way.
        raise ModelError(f"device {asked!r} is not available: {error}") from error
    if backend == "cpu" and device.type != "cpu":
        raise ModelError(f"the cpu back end cannot run on device {asked!r}")
    return device


def _choose_dtype(
    asked: object, stored: torch.dtype, backend: str, device: torch.device
) -> torch.dtype:
    # On a CPU the Triton kernels run in an interpreter, which has no bfloat16.
    interpreted = backend == "cuda" and device.type == "cpu"
    supported = (torch.float32, torch.float16) if interpreted else _DTYPES[backend]
    if asked in (None, "auto"):
        return stored if stored in supported else supported[0]
    by_name = {name_of(dtype): dtype for dtype in supported}
    if name_of(asked) not in by_name:
        raise ModelError(f"dtype must be {' or '.join(by_name)} on {backend}, not {asked!r}")
    return by_name[name_of(asked)]


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
