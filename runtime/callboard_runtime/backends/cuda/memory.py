"""Default sizes for a model on a GPU, and what is said when it does not fit."""

import os

import torch

from callboard_runtime.backends.cuda.gpu_lane import free_gpu_bytes
from callboard_runtime.backends.reference_weights import TorchPacker
from callboard_runtime.engine.runner import Footprint
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.decoder import load_decoder
from callboard_runtime.scheduling.plan import PAGE_SIZE, pages_for

_MIB, _GIB = 2**20, 2**30
_MAX_RUNNING = 256


def free_bytes(device: torch.device) -> int:
    return free_gpu_bytes(device) if device.type == "cuda" else _GIB


def page_bytes(config: DecoderConfig, dtype: torch.dtype) -> int:
    return PAGE_SIZE * config.cached_values_per_token * dtype.itemsize


def gpu_footprint(config: DecoderConfig, dtype: torch.dtype, weights: int, free: int) -> Footprint:
    """Half of what is free goes to the cache. Buffers and the host's own models share the rest."""
    page = page_bytes(config, dtype)
    most_useful = _MAX_RUNNING * (
        pages_for(config.context_length) * page + 2 * config.recurrent_bytes
    )
    cache = max(page + config.recurrent_bytes, min(free // 2, most_useful))
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Footprint(
        page_bytes=page,
        weight_bytes=weights,
        kv_cache_bytes=cache,
        host_cache_bytes=min(cache, 4 * _GIB, host_memory // 8),
        max_running=_MAX_RUNNING,
        max_batch_tokens=2048,
        free_rows=128,
        recurrent_bytes=config.recurrent_bytes,
    )


def weight_bytes(config: DecoderConfig, dtype: torch.dtype) -> int:
    """What a model would take, without loading it."""
    packer = TorchPacker(torch.device("meta"), dtype)
    load_decoder(config, ShapesOnly(), packer)
    return packer.bytes_packed


def in_mebibytes(size: int) -> str:
    return f"{size / _MIB:,.1f} MiB"


class ShapesOnly:
    """A checkpoint whose tensors have no memory."""

    def __contains__(self, name: str) -> bool:
        return False

    def stored_dtype(self) -> str:
        return "float32"

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device="meta")
