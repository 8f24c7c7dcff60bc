"""A checkpoint's text side: its tokenizer, its chat template and the tokens that end a reply."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import tokenizers

from callboard_runtime.errors import ModelError
from callboard_runtime.models.checkpoint import read_json
from callboard_runtime.text.chat import ChatTemplate
from callboard_runtime.text.tokenizer import Tokenizer


@attrs.frozen
class TextFiles:
    tokenizer: Tokenizer | None = None
    chat: ChatTemplate | None = None
    eos_ids: tuple[int | None, ...] = ()

    @classmethod
    def of(
        cls,
        backend: tokenizers.Tokenizer,
        templates: dict[str, str],
        named_tokens: dict[str, str],
        endings: Sequence[str] = (),
    ) -> "TextFiles":
        """`named_tokens` have a role, such as `eos_token`. Any `endings` count as EOS too."""
        tokenizer, chat = Tokenizer(backend), None
        if source := templates.get("default"):
            chat = ChatTemplate(source, templates.get("tool_use"), tokenizer, named_tokens)
        eos = tokenizer.id_of(named_tokens.get("eos_token", ""))
        return cls(tokenizer, chat, (eos, *map(tokenizer.control_tokens.get, endings)))


def read_text_files(folder: Path) -> TextFiles:
    if not (folder / "tokenizer.json").exists():
        return TextFiles()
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
    return TextFiles.of(backend, templates, named_tokens)
