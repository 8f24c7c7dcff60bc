"""All of a loaded model but its weights: what checking and reading requests takes."""

import threading
from collections.abc import Mapping
from typing import Any

import attrs

from callboard_runtime.errors import InvalidRequest
from callboard_runtime.text.chat import ChatTemplate
from callboard_runtime.text.grammars import GrammarCompiler
from callboard_runtime.text.tokenizer import Tokenizer


@attrs.frozen
class ModelInfo:
    """What was loaded, and where."""

    name: str
    architecture: str
    backend: str
    device: str
    dtype: str
    vocab_size: int
    context_length: int
    weight_bytes: int
    path: str | None = None
    """The folder or the file that was read."""
    parameters: int = 0
    weight_formats: tuple[str, ...] = ()
    """How the weights are held in memory, the largest share first: `("Q4_K", "Q6_K", ...)`."""
    quantize: str | None = None
    state_bytes: int = 0
    """What one sequence takes at the full context."""
    paged: bool = True
    """False for a transformers model that runs each sequence alone, on a cache of its own."""
    eos_token_ids: frozenset[int] = frozenset()
    has_tokenizer: bool = False
    has_chat_template: bool = False


@attrs.define(eq=False)
class ModelParts:
    info: ModelInfo
    tokenizer: Tokenizer | None
    chat: ChatTemplate | None
    defaults: Mapping[str, Any]
    """The checkpoint's own values for options."""
    _grammars: GrammarCompiler | None = attrs.field(init=False, default=None)
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(
                f"{purpose} needs a tokenizer, and the model has no tokenizer.json"
            )
        return self.tokenizer

    def has_vocabulary_of(self, other: "ModelParts") -> bool:
        if self.info.vocab_size != other.info.vocab_size:
            return False
        if self.tokenizer is None or other.tokenizer is None:
            return True
        mine, theirs = self.tokenizer.token_bytes, other.tokenizer.token_bytes
        return all(mine(token) == theirs(token) for token in range(0, self.info.vocab_size, 17))

    @property
    def grammars(self) -> GrammarCompiler:
        """Built on first use, since reading the whole vocabulary takes a while."""
        with self._lock:
            if self._grammars is None:
                tokenizer, eos_ids = self.require_tokenizer("a constraint"), self.info.eos_token_ids
                if not eos_ids:
                    raise InvalidRequest("a constraint needs an EOS token, and the model has none")
                self._grammars = GrammarCompiler(tokenizer, self.info.vocab_size, min(eos_ids))
            return self._grammars

    def vocabulary_changed(self) -> None:
        self._grammars = None


def assemble(
    info: ModelInfo,
    tokenizer: Tokenizer | None,
    chat: ChatTemplate | None,
    eos_ids: frozenset[int],
    defaults: Mapping[str, Any],
) -> ModelParts:
    """Complete a network's `info` from the model's text side."""
    info = attrs.evolve(
        info,
        eos_token_ids=eos_ids,
        has_tokenizer=tokenizer is not None,
        has_chat_template=chat is not None,
    )
    return ModelParts(info, tokenizer, chat, defaults)
