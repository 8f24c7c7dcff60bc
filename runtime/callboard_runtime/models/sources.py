"""Opens a folder or a GGUF file as one kind of thing, reading no weights yet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config import DecoderConfig, parse_config
from callboard_runtime.models.config_keys import read_json
from callboard_runtime.models.families import FAMILIES, text_config
from callboard_runtime.models.gguf.config import read_config, read_sampling_defaults
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.tensors import GgufTensors
from callboard_runtime.models.gguf.vocabulary import read_text
from callboard_runtime.models.safetensors_folder import SafetensorsFolder
from callboard_runtime.models.stored import Header, StoredTensors
from callboard_runtime.models.text_files import TextFiles, read_text_files

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@attrs.frozen
class Checkpoint:
    config: DecoderConfig | None
    """None for a model that is left to transformers."""
    tensors: StoredTensors
    text: TextFiles
    eos_ids: frozenset[int]
    defaults: Mapping[str, Any]

    def counted_headers(self) -> dict[str, Header]:
        """Without a stored copy of a tied head, which is not held twice."""
        tied = self.config is not None and self.config.tied_head
        headers = self.tensors.headers.items()
        return {name: each for name, each in headers if not (tied and name == "lm_head.weight")}


def open_checkpoint(path: Path, backend: str | None = None) -> Checkpoint:
    return _open_folder(path, backend) if path.is_dir() else _open_gguf(path, backend)


def _open_folder(folder: Path, backend: str | None) -> Checkpoint:
    written = read_json(folder / "config.json", required=True)
    family = written.get("model_type")
    is_foreign = backend is None and isinstance(family, str) and family not in FAMILIES
    config = None if is_foreign or backend == "transformers" else parse_config(written)
    generation = read_json(folder / "generation_config.json")
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if key in generation}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    text = read_text_files(folder)
    listed = [each.get("eos_token_id") for each in (written, text_config(written), generation)]
    eos_ids = _eos_ids(*listed, *text.eos_ids)
    return Checkpoint(config, SafetensorsFolder(folder), text, eos_ids, defaults)


def _open_gguf(path: Path, backend: str | None) -> Checkpoint:
    if backend == "transformers":
        raise ModelError("backend: transformers runs folders of safetensors, and not GGUF files")
    file = GgufFile(path)
    config = read_config(file)
    if (tokens := len(file.get("tokenizer.ggml.tokens", list, []))) > config.vocab_size:
        raise ModelError(f"{path} has {tokens} tokens, and embeddings for {config.vocab_size}")
    text, tensors = read_text(file), GgufTensors(file, config)
    defaults = read_sampling_defaults(file)
    file.metadata.clear()  # Its vocabulary would otherwise take memory while the weights load.
    return Checkpoint(config, tensors, text, _eos_ids(*text.eos_ids), defaults)


def _eos_ids(*sources: Any) -> frozenset[int]:
    ids = [id_ for source in sources for id_ in (source if isinstance(source, list) else [source])]
    if any(id_ is not None and type(id_) is not int for id_ in ids):
        raise ModelError(f"eos_token_id must be an integer or a list of them, not {ids!r}")
    return frozenset(id_ for id_ in ids if id_ is not None and id_ >= 0)
