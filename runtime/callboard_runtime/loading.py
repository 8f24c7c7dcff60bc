"""Builds a model's parts from a checkpoint, on the back end that suits its device."""

import os
from pathlib import Path
from typing import Any

import tokenizers
import torch

from callboard_runtime.engine.runner import Network
from callboard_runtime.errors import ModelError
from callboard_runtime.models.checkpoint import (
    SafetensorsFolder,
    find_folder,
    progress_bar,
    read_json,
)
from callboard_runtime.models.config import DecoderConfig, parse_config
from callboard_runtime.models.weights import Tensors
from callboard_runtime.parts import ModelInfo, ModelParts, assemble
from callboard_runtime.text.chat import ChatTemplate
from callboard_runtime.text.tokenizer import Tokenizer

_DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),
    "cuda": (torch.bfloat16, torch.float16),
    "reference": (torch.float32, torch.bfloat16, torch.float16),
}
"""What each back end computes in. The first serves a checkpoint stored as none of them."""

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_HARMLESS_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq")


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    local_files_only: bool = False,
    **placement: Any,
) -> tuple[ModelParts, Network]:
    folder = find_folder(source, revision, local_files_only)
    written = read_json(folder / "config.json", required=True)
    config = parse_config(written)
    generation = read_json(folder / "generation_config.json")
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if key in generation}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    tokenizer, chat, named_tokens = _read_text_files(folder)
    eos = tokenizer.id_of(named_tokens.get("eos_token", "")) if tokenizer else None
    eos_ids = _eos_ids(config, written.get("eos_token_id"), generation.get("eos_token_id"), eos)

    tensors = SafetensorsFolder(folder)
    with progress_bar(f"Loading {source}") as tensors.on_read:
        network, info = build_network(str(source), config, tensors, **placement)
    if unused := sorted(name for name in tensors.unread if not name.endswith(_HARMLESS_TENSORS)):
        raise ModelError(f"config.json leaves no place for the checkpoint's tensor {unused[0]}")
    return assemble(info, tokenizer, chat, eos_ids, defaults), network


def build_network(
    name: str,
    config: DecoderConfig,
    tensors: Tensors,
    *,
    device: object = None,
    dtype: object = None,
    backend: str | None = None,
) -> tuple[Network, ModelInfo]:
    place = _choose_device(device, backend)
    backend = backend or (place.type if place.type in _DTYPES else "reference")
    precision = _choose_dtype(dtype, tensors.stored_dtype(), backend, place)
    network = _open_backend(backend, config, tensors, place, precision)
    return network, ModelInfo(
        name=name,
        architecture=config.family,
        backend=backend,
        device=str(place),
        dtype=_name_of(precision),
        vocab_size=config.vocab_size,
        context_length=config.context_length,
        weight_bytes=network.footprint().weight_bytes,
    )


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
    by_name = {_name_of(dtype): dtype for dtype in supported}
    if _name_of(asked) not in by_name:
        raise ModelError(f"dtype must be {' or '.join(by_name)} on {backend}, not {asked!r}")
    return by_name[_name_of(asked)]


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _open_backend(
    backend: str, config: DecoderConfig, tensors: Tensors, device: torch.device, dtype: torch.dtype
) -> Network:
    # Imported late, since each brings a compiler that the others do not need.
    if backend == "cpu":
        from callboard_runtime.backends.cpu.runner import CpuNetwork

        return CpuNetwork(config, tensors, dtype)
    if backend == "cuda":
        from callboard_runtime.backends.cuda.runner import CudaNetwork

        return CudaNetwork(config, tensors, device, dtype)
    from callboard_runtime.backends.reference import ReferenceNetwork

    return ReferenceNetwork(config, tensors, device, dtype)


def _eos_ids(config: DecoderConfig, *sources: Any) -> frozenset[int]:
    ids = [id_ for source in sources for id_ in (source if isinstance(source, list) else [source])]
    if any(id_ is not None and type(id_) is not int for id_ in ids):
        raise ModelError(f"eos_token_id must be an integer or a list of them, not {ids!r}")
    return frozenset(id_ for id_ in ids if id_ is not None and 0 <= id_ < config.vocab_size)


def _read_text_files(folder: Path) -> tuple[Tokenizer | None, ChatTemplate | None, dict[str, str]]:
    """The tokenizer, the chat template, and the tokens that have a role, such as `eos_token`."""
    if not (folder / "tokenizer.json").exists():
        return None, None, {}
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    spelled = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    named_tokens = {key: value for key, value in spelled.items() if isinstance(value, str)}
    path = folder / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        if (path := folder / "chat_template.jinja").exists():
            templates = {"default": path.read_text("utf-8-sig")}
        else:
            path = folder / "tokenizer_config.json"
            written = settings.get("chat_template") or []
            named = (
                [{"name": "default", "template": written}] if isinstance(written, str) else written
            )
            templates = {entry["name"]: entry["template"] for entry in named}
    except Exception as error:  # tokenizers raises plain `Exception`s.
        raise ModelError(f"cannot read {path}: {error}") from error
    tokenizer = Tokenizer(backend)
    if "default" not in templates:
        return tokenizer, None, named_tokens
    chat = ChatTemplate(templates["default"], templates.get("tool_use"), tokenizer, named_tokens)
    return tokenizer, chat, named_tokens
