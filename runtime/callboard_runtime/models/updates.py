"""New values for some of a loaded model's tensors."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from callboard_runtime.errors import ModelError
from callboard_runtime.models.decoder import EMBEDDING, HEAD
from callboard_runtime.models.finding import find_source
from callboard_runtime.models.names import text_name
from callboard_runtime.models.quantize import Quantizing
from callboard_runtime.models.safetensors_folder import SafetensorsFolder
from callboard_runtime.models.sources import open_checkpoint
from callboard_runtime.models.weights import Tensors

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


def open_update(
    source: str | os.PathLike[str] | Mapping[str, Any],
    shapes: Shapes,
    device: str,
    quantize: str | None,
) -> Tensors:
    if isinstance(source, Mapping):
        return Quantizing(TensorsInMemory(source, shapes, device), quantize)
    path = find_source(source, None, False)
    tensors = SafetensorsFolder(path) if path.is_dir() else open_checkpoint(path).tensors
    _check_shapes({name: header.shape for name, header in tensors.headers.items()}, shapes)
    return Quantizing(tensors, quantize)


def _check_shapes(given: Shapes, shapes: Shapes) -> None:
    expected = {HEAD: shapes[EMBEDDING], **shapes}
    used = [name for name in given if not name.endswith("rotary_emb.inv_freq")]
    if not used:
        raise ModelError("the update holds no tensor of the text model")
    if unknown := [name for name in used if name not in expected]:
        raise ModelError(f"the model has no tensor named {unknown[0]}")
    for name in used:
        if given[name] != expected[name]:
            raise ModelError(f"{name} has shape {given[name]}; the model's has {expected[name]}")


class TensorsInMemory:
    """A mapping like a module's `state_dict()`, checked against the model that it is meant for."""

    def __init__(self, given: Mapping[Any, Any], shapes: Shapes, device: str) -> None:
        self._device = device
        self._tensors: dict[str, Tensor] = {}
        for stored, tensor in given.items():
            if (name := text_name(str(stored))) is None:
                continue
            if name in self._tensors:
                raise ModelError(f"the update has {name} under two names")
            self._tensors[name] = _usable(name, tensor)
        _check_shapes({name: tuple(each.shape) for name, each in self._tensors.items()}, shapes)
        if HEAD in self and HEAD not in shapes:  # A tied head is the embedding by another name.
            self._tensors.setdefault(EMBEDDING, self._tensors[HEAD])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored_dtype(self) -> str:
        return str(next(iter(self._tensors.values())).dtype).removeprefix("torch.")

    def read(self, name: str, *shape: int) -> "Tensor":
        return self._tensors[name].detach().to(self._device).contiguous()


def _usable(name: str, tensor: object) -> "Tensor":
    import torch  # An update from files does not need it.

    if not isinstance(tensor, torch.Tensor):
        raise ModelError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if not tensor.is_floating_point() or tensor.is_meta or tensor.layout != torch.strided:
        raise ModelError(f"{name} must be a dense tensor of floating-point values")
    return tensor
