"""Loading a model."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict, Unpack

from callboard.checks import Unfit, apply_checks, checks_of, flag, instance, integer
from callboard.driver import Driver, ThreadDriver
from callboard.errors import InvalidRequest, ModelError
from callboard.options import DEFAULTS, check_options
from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import Network
from callboard_runtime.parts import ModelInfo, ModelParts


def _quantization(value: Any) -> str:
    if value not in ("int8", "int4"):
        raise Unfit("'int8' or 'int4'")
    return str(value)


def _digests(value: Any) -> str | dict[str, str]:
    by_file = dict(value) if isinstance(value, Mapping) else {"": value}
    for name, digest in by_file.items():
        texts = isinstance(name, str) and isinstance(digest, str)
        if not texts or not re.fullmatch("[0-9a-fA-F]{64}", digest):
            raise Unfit("64 hexadecimal digits, or a mapping from file names to such")
    return value if isinstance(value, str) else by_file


class LoadSettings(TypedDict, total=False):
    device: Annotated[Any, str]
    dtype: Annotated[Any, str]
    backend: Annotated[str | None, instance(str, "'cpu', 'cuda', 'reference' or 'transformers'")]
    quantize: Annotated[str | None, _quantization]
    context_length: Annotated[int | None, integer(1)]
    max_weight_bytes: Annotated[int | None, integer(0)]
    max_state_bytes: Annotated[int | None, integer(0)]
    sha256: Annotated[str | Mapping[str, str] | None, _digests]
    revision: Annotated[str | None, instance(str, "a branch, a tag or a commit")]
    local_files_only: Annotated[bool | None, flag]


_CHECKS = checks_of(LoadSettings)


class Model:
    """Weights and a tokenizer. It never changes, so any runtimes and event loops can share it."""

    def __init__(
        self,
        parts: ModelParts,
        network: Network,
        driver: Callable[[Callable[[], Engine]], Driver] = ThreadDriver,
    ) -> None:
        self._parts = parts
        self._network = network
        self._new_driver = driver
        try:
            self._defaults = {**DEFAULTS, **check_options(parts.defaults)}
        except InvalidRequest as error:
            is_file = os.path.isfile(parts.info.path or "")
            origin = "general.sampling" if is_file else "generation_config.json"
            raise ModelError(f"{origin}: {error}") from None

    @property
    def info(self) -> ModelInfo:
        return self._parts.info

    def token_bytes(self, token_id: int) -> bytes:
        """What one token spells, which may be only part of a character."""
        return self._parts.require_tokenizer("token_bytes").token_bytes(token_id)

    def __repr__(self) -> str:
        info = self.info
        return f"<callboard.{type(self).__name__} {info.name}, {info.dtype} on {info.device}>"


def load_model(source: str | os.PathLike[str], **settings: Unpack[LoadSettings]) -> Model:
    """Load a checkpoint from a folder or a GGUF file, or from the Hugging Face hub.

    On the hub, a source is `owner/repository`, or `owner/repository/file.gguf`.

    This blocks. In async code, give the source to `open_runtime`, which loads it in a thread.

    Raises `ModelError` if the checkpoint is missing or damaged, asks for arithmetic that
    callboard would not reproduce, or fails `sha256`, `max_weight_bytes` or `max_state_bytes`.
    """
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model's source is a name or a path, not {type(source).__name__}")
    checked = apply_checks(settings, _CHECKS, "setting")
    from callboard_runtime.loading import load_checkpoint  # It imports NumPy.

    return Model(*load_checkpoint(source, **checked))
