"""What every back end does alike to load an adapter, or to take new weights."""

import abc
import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self

from callboard_runtime.engine.runner import LoadedAdapter
from callboard_runtime.models.adapters import LowRank, read_adapter
from callboard_runtime.models.decoder import Decoder, load_decoder
from callboard_runtime.models.stock import Matrix, Vector
from callboard_runtime.models.updates import open_update
from callboard_runtime.models.weights import Packer

if TYPE_CHECKING:
    import torch


class TunableNetwork(abc.ABC, Generic[Matrix, Vector]):
    _decoder: Decoder[Matrix, Vector]
    _device: "torch.device | str" = "cpu"

    @abc.abstractmethod
    def _new_packer(self) -> Packer[Matrix, Vector]: ...

    @abc.abstractmethod
    def _pack_adapter(self, pairs: Sequence[LowRank | None]) -> object:
        """In the form that this back end's runners take."""

    def load_adapter(self, source: str | os.PathLike[str]) -> LoadedAdapter:
        pairs = read_adapter(source, self._decoder.stock.parts)
        rank = max(len(pair.down) for pair in pairs if pair)
        return LoadedAdapter(self._pack_adapter(pairs), rank)

    def with_weights(
        self, source: str | os.PathLike[str] | Mapping[str, Any], quantize: str | None
    ) -> Self:
        decoder, twin = self._decoder, copy.copy(self)
        tensors = open_update(source, decoder.stock.shapes, str(self._device), quantize)
        twin._decoder = load_decoder(decoder.config, tensors, self._new_packer(), decoder)
        return twin
