"""Random weights, for models that need the right shape and no sense."""

import zlib

import attrs
import torch


@attrs.frozen
class RandomTensors:
    """Each tensor depends on the seed and on its name alone. torch's own generator is not used."""

    seed: int

    def __contains__(self, name: str) -> bool:
        return False

    def stored_dtype(self) -> str:
        return "bfloat16"

    def read(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        noise = torch.randn(shape, generator=generator)
        values = noise * 2 / shape[1] ** 0.5 if len(shape) == 2 else 1 + noise / 10
        return values.bfloat16()
