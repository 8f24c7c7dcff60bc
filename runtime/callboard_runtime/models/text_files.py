"""A checkpoint's text side: its tokenizer, its chat template and the tokens that end a reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import tokenizers

from callboard_runtime.errors import as_model_error
from callboard_runtime.models.config_keys import read_json
from callboard_runtime.models.tokenizer_json import parse_tokenizer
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
    templates = _read_templates(folder, settings.get("chat_template") or [])
    path = folder / "tokenizer.json"
    with as_model_error(f"cannot read {path}"):
        return TextFiles.of(parse_tokenizer(path.read_text("utf-8-sig")), templates, named_tokens)


def _read_templates(folder: Path, written: Any) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        with as_model_error(f"cannot read {path}"):
            return {"default": path.read_text("utf-8-sig")}
    if isinstance(written, str):
        return {"default": written}
    with as_model_error(f"{folder / 'tokenizer_config.json'}: chat_template"):
        templates = {entry["name"]: entry["template"] for entry in written}
        if not all(isinstance(template, str) for template in templates.values()):
            raise TypeError("a template must be text")
    return templates
