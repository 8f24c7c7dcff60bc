"""Builds a model's parts from a checkpoint, on the back end that suits its device."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from callboard_runtime.engine.runner import Network
from callboard_runtime.errors import ModelError
from callboard_runtime.models.bounds import check_cap, planned_sizes, verify_digests
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.finding import find_source
from callboard_runtime.models.progress import progress_bar
from callboard_runtime.models.quantize import Quantizing
from callboard_runtime.models.safetensors_folder import weight_files
from callboard_runtime.models.sources import Checkpoint, open_checkpoint
from callboard_runtime.models.weights import Tensors
from callboard_runtime.parts import ModelInfo, ModelParts, assemble
from callboard_runtime.placement import Placement, place
from callboard_runtime.scheduling.plan import PAGE_SIZE, pages_for

if TYPE_CHECKING:
    import torch

_HARMLESS_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq")
_STATE = "one sequence's cache at the full context_length"
_UNSTATED_CONTEXT = 2048


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    local_files_only: bool = False,
    sha256: str | Mapping[str, str] | None = None,
    max_weight_bytes: int | None = None,
    max_state_bytes: int | None = None,
    context_length: int | None = None,
    quantize: str | None = None,
    device: object = None,
    dtype: object = None,
    backend: str | None = None,
) -> tuple[ModelParts, Network]:
    path = find_source(source, revision, local_files_only)
    if sha256 is not None:
        verify_digests(sha256, weight_files(path))
    checkpoint = open_checkpoint(path, backend)
    config, tensors = checkpoint.config, checkpoint.tensors
    placement = place(tensors.stored_dtype(), device, dtype, backend if config else "transformers")
    formats = _plan_weights(checkpoint, placement, quantize)
    check_cap("max_weight_bytes", max_weight_bytes, "the weights", formats.total())
    check_state = partial(check_cap, "max_state_bytes", max_state_bytes, _STATE)

    if config is None:
        network, info = _load_foreign(path, placement, context_length, check_state)
    else:
        config = attrs.evolve(
            config, context_length=_context(config.context_length, context_length)
        )
        check_state(_state_bytes(config, placement.dtype))
        with progress_bar(f"Loading {source}") as tensors.on_read:
            network, info = _load_decoder(config, tensors, placement, quantize)
        if unused := sorted(n for n in tensors.unread if not n.endswith(_HARMLESS_TENSORS)):
            name = tensors.headers[unused[0]].stored_name
            raise ModelError(f"the config leaves no place for the checkpoint's tensor {name}")
    check_cap("max_weight_bytes", max_weight_bytes, "the weights once packed", info.weight_bytes)
    info = attrs.evolve(
        info,
        name=str(source),
        path=str(path),
        weight_formats=tuple(name for name, _ in formats.most_common()),
        parameters=sum(header.values for header in checkpoint.counted_headers().values()),
    )
    eos_ids = frozenset(id_ for id_ in checkpoint.eos_ids if id_ < info.vocab_size)
    text = checkpoint.text
    return assemble(info, text.tokenizer, text.chat, eos_ids, checkpoint.defaults), network


def build_network(
    name: str,
    config: DecoderConfig,
    tensors: Tensors,
    *,
    quantize: str | None = None,
    **placement: Any,
) -> tuple[Network, ModelInfo]:
    """From tensors that are in no file."""
    chosen = place(tensors.stored_dtype(), **placement)
    network, info = _load_decoder(config, tensors, chosen, quantize)
    return network, attrs.evolve(info, name=name)


def _plan_weights(
    checkpoint: Checkpoint, placement: Placement, quantize: str | None
) -> Counter[str]:
    """The bytes that the weights will take, by format."""
    headers = checkpoint.counted_headers()
    if quantize and checkpoint.config is None:
        raise ModelError("quantize: a model that runs through transformers cannot be quantised")
    if quantize and (kinds := {header.format for header in headers.values() if header.layout}):
        raise ModelError(f"quantize: the file is quantised already, as {', '.join(sorted(kinds))}")
    keeps_halves = placement.backend == "cpu" and placement.dtype == np.float32
    formats: Counter[str] = Counter()
    for name, size in planned_sizes(headers, placement.dtype, quantize, keeps_halves):
        formats[name] += size
    return formats


def _context(own: int, asked: int | None) -> int:
    if asked is not None and asked > own:
        raise ModelError(f"context_length={asked} is more than the model's own {own}")
    return asked or own


def _state_bytes(config: DecoderConfig, dtype: np.dtype[Any]) -> int:
    token_bytes = config.cached_values_per_token * dtype.itemsize
    return _slots(config.context_length) * token_bytes + config.recurrent_bytes


def _slots(context_length: int) -> int:
    return pages_for(context_length) * PAGE_SIZE


def _load_decoder(
    config: DecoderConfig, tensors: Tensors, placement: Placement, quantize: str | None
) -> tuple[Network, ModelInfo]:
    network = _open_backend(config, Quantizing(tensors, quantize), placement)
    return network, _describe(
        network,
        placement,
        architecture=config.family,
        vocab_size=config.vocab_size,
        context_length=config.context_length,
        state_bytes=_state_bytes(config, placement.dtype),
        quantize=quantize,
    )


def _open_backend(config: DecoderConfig, tensors: Tensors, placement: Placement) -> Network:
    # Imported late, since each brings torch or a compiler that the others do not need.
    if placement.backend == "cpu":
        from callboard_runtime.backends.cpu.runner import CpuNetwork

        return CpuNetwork(config, tensors, placement.dtype)
    if placement.backend == "cuda":
        from callboard_runtime.backends.cuda.runner import CudaNetwork

        return CudaNetwork(config, tensors, *_for_torch(placement))
    from callboard_runtime.backends.reference import ReferenceNetwork

    return ReferenceNetwork(config, tensors, *_for_torch(placement))


def _for_torch(placement: Placement) -> tuple["torch.device", "torch.dtype"]:
    import torch  # The back end that asks has imported it already.

    return torch.device(placement.device), getattr(torch, placement.dtype.name)


def _load_foreign(
    folder: Path,
    placement: Placement,
    context_length: int | None,
    check_state: Callable[[int], None],
) -> tuple[Network, ModelInfo]:
    if find_spec("transformers") is None:
        raise ModelError(
            f"{folder} has an architecture that runs only through transformers; "
            "install callboard's `transformers` extra"
        )
    from callboard_runtime.backends.foreign.model import ForeignConfig
    from callboard_runtime.backends.foreign.runner import ForeignNetwork

    config = ForeignConfig.read(folder)
    own = config.context_length or context_length or _UNSTATED_CONTEXT
    context_length = _context(own, context_length)
    device, dtype = _for_torch(placement)
    state_bytes = _slots(context_length) * config.token_bytes(dtype)
    check_state(state_bytes)
    network = ForeignNetwork(config, device, dtype, context_length)
    return network, _describe(
        network,
        placement,
        architecture=config.family,
        vocab_size=network.vocab_size,
        context_length=context_length,
        state_bytes=state_bytes,
        paged=network.is_paged,
    )


def _describe(network: Network, placement: Placement, **facts: Any) -> ModelInfo:
    return ModelInfo(
        name="",
        backend=placement.backend,
        device=placement.device,
        dtype=placement.dtype.name,
        weight_bytes=network.footprint().weight_bytes,
        **facts,
    )
