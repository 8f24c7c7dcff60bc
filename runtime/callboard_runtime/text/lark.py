"""Pieces of llguidance's grammars."""

import json
from collections.abc import Mapping
from typing import Any

from callboard_runtime.text.grammar_limits import check_schema
from callboard_runtime.text.markers import SPACE

ANYTHING = "/(?s:.*)/"
_JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": SPACE, "lenient": False}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(tag: str) -> str:
    return f"{ANYTHING} & ~({ANYTHING} {literal(tag)} {ANYTHING})"


def schema_part(schema: Mapping[str, Any]) -> dict[str, Any]:
    check_schema(schema)
    return {"json_schema": {**schema, "x-guidance": _JSON_STYLE}}


def as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"a {type(value).__name__} has no place in JSON")
    return dict(value)
