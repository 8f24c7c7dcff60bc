"""Loads a transformers model from safetensors, running no code from the checkpoint."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor

from callboard_runtime.errors import ModelError

_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_quietly = threading.Lock()


@attrs.frozen
class ForeignConfig:
    folder: Path
    whole: Any

    @classmethod
    def read(cls, folder: Path) -> "ForeignConfig":
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
        except Exception as error:  # transformers raises many unrelated types.
            raise ModelError(f"config.json: transformers cannot read it: {error}") from error
        causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if type(config) not in causal or getattr(config, "is_encoder_decoder", False):
            raise ModelError(f"config.json: model_type {config.model_type!r} is not a causal LM")
        if getattr(config, "quantization_config", None):
            raise ModelError("config.json: quantization_config is not supported")
        return cls(folder, config)

    @property
    def family(self) -> str:
        return str(self.whole.model_type)

    @property
    def text(self) -> Any:
        return self.whole.get_text_config()

    def number(self, *keys: str) -> int:
        """The first of these that the config has, or 0."""
        values = (getattr(self.text, key, None) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    @property
    def context_length(self) -> int:
        """0 if it states none."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Beyond this it turns every position differently, and cached keys would be wrong.
            return int(rope["original_max_position_embeddings"])
        return self.number("max_position_embeddings", "max_seq_len", "context_length")

    def token_bytes(self, dtype: torch.dtype) -> int:
        """What a token's keys and values take, going by the usual names of sizes."""
        if not (heads := self.number("num_attention_heads")):
            return 0
        head_dim = self.number("head_dim") or self.number("hidden_size") // heads
        per_layer = 2 * (self.number("num_key_value_heads") or heads) * head_dim
        return self.number("num_hidden_layers") * per_layer * dtype.itemsize


class ForeignModel:
    def __init__(self, config: ForeignConfig, device: torch.device, dtype: torch.dtype) -> None:
        load: Any = transformers.AutoModelForCausalLM.from_pretrained
        settings = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
        try:
            with _no_progress_bars():
                module, report = load(config.folder, **settings, **_SAFELY)
            self.module: Any = module.to(device).eval()
        except Exception as error:
            raise ModelError(f"transformers cannot load {config.folder}: {error}") from error
        if missing := sorted(report["missing_keys"]):  # transformers would leave them random.
            raise ModelError(f"the checkpoint has no tensor named {missing[0]}")
        self.config, self.device, self.dtype = config, device, dtype
        self._takes = set(inspect.signature(self.module.forward).parameters)
        self._keeps_logits = "logits_to_keep" in self._takes

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.module.parameters())

    def row(self, values: list[int]) -> Tensor:
        return torch.tensor([values], dtype=torch.int64, device=self.device)

    @torch.no_grad()
    def run(
        self, tokens: list[int], wanted: list[int], **inputs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """The float32 logits of the `wanted` rows, and the inputs that go on from here."""
        rows = self.row(wanted)[0]
        if self._keeps_logits:
            inputs["logits_to_keep"] = rows
        returned = self.module(input_ids=self.row(tokens), return_dict=True, **inputs)
        logits = returned.logits[0] if self._keeps_logits else returned.logits[0, rows]
        return logits.float(), self._cache_in(returned)

    def _cache_in(self, returned: Any) -> dict[str, Any]:
        caches = [returned[name] for name in _CACHE_NAMES if name in returned]
        names = [name for name in _CACHE_NAMES if name in self._takes]
        return dict(zip(names[:1], caches, strict=False))


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Its bars draw whether or not there is a terminal, and leave a thread behind."""
    logging: Any = transformers.utils.logging
    with _quietly:
        previous = logging.set_tqdm_hook(lambda _, items, __: logging.EmptyTqdm(*items))
        try:
            yield
        finally:
            logging.set_tqdm_hook(previous)
