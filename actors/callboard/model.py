"""Loading a model."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypedDict, Unpack

from callboard.checks import apply_checks, checks_of, flag, instance
from callboard.driver import Driver, ThreadDriver
from callboard.errors import InvalidRequest, ModelError
from callboard.options import DEFAULTS, check_options
from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import Network
from callboard_runtime.parts import ModelInfo, ModelParts


class LoadSettings(TypedDict, total=False):
    device: Annotated[Any, str]
    dtype: Annotated[Any, str]
    backend: Annotated[str | None, instance(str, "'cpu', 'cuda' or 'reference'")]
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
            raise ModelError(f"generation_config.json: {error}") from None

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
    """Load a checkpoint from a folder, or from the Hugging Face hub by its name.

    This blocks. In async code, give the source to `open_runtime`, which loads it in a thread.

    Raises `ModelError` if the checkpoint is missing or damaged, or asks for arithmetic that
    callboard would not reproduce.
    """
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model's source is a name or a path, not {type(source).__name__}")
    checked = apply_checks(settings, _CHECKS, "setting")
    from callboard_runtime.loading import load_checkpoint  # It imports torch.

    return Model(*load_checkpoint(source, **checked))
