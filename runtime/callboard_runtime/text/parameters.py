"""A tool's arguments as tagged parameters, which is how Qwen3.5 and Qwen3-Coder write them.

    <parameter=city>
    Paris
    </parameter>

A string stands there bare, so only the tool's schema can tell it from JSON. The grammar and the
reader both learn that from `parameters_of`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from callboard_runtime.text.markers import Scanner

VALUE_END, FUNCTION_END = "\n</parameter>", "</function>"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""The templates print these values as Python does, and so the models do."""
NULL_WORDS = ("None", "null")

_KEY = re.compile(r"<parameter=([^>]*)>\n")
_LONGEST_WORD = max(map(len, PYTHON_WORDS))
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef"}
_NOT_FOR_BARE_TEXT = {*_COMBINING, "pattern", "format"}
_ACROSS_PARAMETERS = {
    *_COMBINING,
    *("enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}


@attrs.frozen
class Parameter:
    required: bool
    schema: Any
    text: Mapping[str, Any] | None
    """The schema of a string that stands bare. Any other value is written as JSON."""
    types: frozenset[str]
    """Those that it is sure to take every value of."""


def parameters_of(function: Mapping[str, Any]) -> dict[str, Parameter]:
    """Raises `ValueError` if the schema cannot be enforced one parameter at a time."""
    schema, name = function.get("parameters") or {}, function["name"]
    if across := _ACROSS_PARAMETERS & schema.keys():
        raise ValueError(f"with this model, the parameters of {name} cannot use {min(across)}")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        raise ValueError(f"the properties of {name} must be an object, and required a list")
    parameters, needed = {}, set(required)
    for key in dict.fromkeys([*properties, *required]):
        if not isinstance(key, str) or ">" in key:
            raise ValueError(f"with this model, a parameter cannot be named {key!r:.80}")
        value = properties.get(key, schema.get("additionalProperties", True))
        if value is not False or key in needed:
            parameters[key] = _parameter(key in needed, value, schema)
    return parameters


def _parameter(required: bool, schema: Any, root: Mapping[str, Any]) -> Parameter:
    branches = _branches(schema, root)
    types = frozenset(b["type"] for b in branches if not {"enum", "const"} & b.keys())
    others = [branch for branch in branches if branch["type"] != "null"]
    is_string = [b["type"] for b in others] == ["string"]
    is_bare = is_string and _NOT_FOR_BARE_TEXT.isdisjoint(others[0])
    return Parameter(required, schema, others[0] if is_bare else None, types)


def _branches(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A schema as alternatives of one type each, or none if it is not as plain as that."""
    schema = _resolved(schema, root)
    if _keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list | tuple):
        members = [_resolved(member, root) for member in schema["anyOf"]]
    else:
        members = [schema]
    branches: list[Mapping[str, Any]] = []
    for member in members:
        if "type" not in (keywords := _keywords(member)) or keywords & _COMBINING:
            return []
        kinds = member["type"] if isinstance(member["type"], list | tuple) else [member["type"]]
        branches += ({**member, "type": kind} for kind in kinds)
    return branches


def _resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """Follows one reference to a definition, as pydantic writes for an enum."""
    if _keywords(schema) == {"$ref"} and isinstance(definitions := root.get("$defs"), Mapping):
        return definitions.get(str(schema["$ref"]).removeprefix("#/$defs/"), schema)
    return schema


def _keywords(schema: Any) -> set[str]:
    annotations = {"title", "description", "default", "examples"}
    return set(schema) - annotations if isinstance(schema, Mapping) else set()


class ParameterReader:
    """Turns one call's parameters into a JSON object as they arrive."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.done = False
        self._parameters = parameters
        self._separator = "{"
        self._pending = ""
        self._current: Parameter | None = None
        self._begun = False
        self._value_end = Scanner([VALUE_END])

    def feed(self, text: str) -> tuple[str, str]:
        """Take a first part of the text. Return the JSON that it makes certain, and the rest."""
        return self._in_value(self._current, text) if self._current else self._between(text)

    def _between(self, text: str) -> tuple[str, str]:
        text, self._pending = (self._pending + text).lstrip(), ""
        if text.startswith(FUNCTION_END):
            self.done = True
            return "{}" if self._separator == "{" else "}", text[len(FUNCTION_END) :]
        if not (key := _KEY.match(text)):
            self._pending = text
            return "", ""
        separator, self._separator = self._separator, ", "
        self._current, self._begun = self._parameters[key[1]], False
        return f"{separator}{_quoted(key[1])}: ", text[key.end() :]

    def _in_value(self, parameter: Parameter, text: str) -> tuple[str, str]:
        clear, ended, rest = self._value_end.feed(text)
        value, self._pending = self._pending + clear, ""
        if ended:
            self._current = None
        elif not self._begun and len(value) <= _LONGEST_WORD:
            self._pending = value
            return "", ""
        starts, self._begun = not self._begun, True
        if parameter.text is None:
            return PYTHON_WORDS.get(value, value) if starts else value, rest
        if starts and value in NULL_WORDS and "null" in parameter.types:
            return "null", rest
        return _quoted(value)[0 if starts else 1 : None if ended else -1], rest


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
