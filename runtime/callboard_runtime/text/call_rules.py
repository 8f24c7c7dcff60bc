"""Writes the grammar of one tool call, from between its tags."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from callboard_runtime.text import tools
from callboard_runtime.text.grammar_limits import check_schema
from callboard_runtime.text.lark import as_dict, literal, schema_part, text_without
from callboard_runtime.text.markers import GAP
from callboard_runtime.text.parameters import (
    FUNCTION_END,
    NULL_WORDS,
    VALUE_END,
    Parameter,
    parameters_of,
)
from callboard_runtime.text.tools import CallFormat, CallSyntax

Refer: TypeAlias = Callable[[dict[str, Any]], str]
"""Adds a grammar of its own, and returns the name that a rule can use for it."""

_END_OF_VALUE = literal(VALUE_END + "\n")
_REFERENCE_ELSEWHERE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


def call_rules(call_format: CallFormat, refer: Refer) -> list[str]:
    """The rule `call`, and what it needs."""
    write = _tagged_call_rules if call_format.syntax is CallSyntax.TAGGED else _json_call_rules
    return write(call_format, refer)


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    if schema["type"] != "object":
        raise ValueError(f"the parameters of {function['name']} must be of type 'object'")
    return schema


def _json_call_rules(call_format: CallFormat, refer: Refer) -> list[str]:
    word = "parameters" if call_format.syntax is CallSyntax.LLAMA3 else "arguments"
    key = f'/{GAP},{GAP}"{word}"{GAP}:{GAP}/'
    calls = (
        f'"\\"{name}\\"" {key} {refer(schema_part(_arguments_schema(function)))}'
        for name, function in call_format.functions.items()
    )
    return [f"call: /{tools.CALL_START}/ /{GAP}:{GAP}/ ({' | '.join(calls)}) /{GAP}\\}}/"]


def _tagged_call_rules(call_format: CallFormat, refer: Refer) -> list[str]:
    calls, bare_texts = [], dict[str, str]()
    for name, function in call_format.functions.items():
        check_schema(schema := _arguments_schema(function))
        items = [literal(f"<function={name}>\n")]
        for key, parameter in parameters_of(function).items():
            if parameter.text is None:
                value = _json_value(parameter, schema, refer)
            else:  # Only a terminal can intersect patterns, and a terminal needs a name.
                value = bare_texts.setdefault(_bare_text(parameter), f"BARE{len(bare_texts)}")
            tag = literal(f"<parameter={key}>\n")
            items.append(f"({tag} {value}){'' if parameter.required else '?'}")
        calls.append(" ".join(items))
    call = f'call: /{GAP}/ ({" | ".join(calls)}) "{FUNCTION_END}"'
    return [call, *(f"{name}: {text}" for text, name in bare_texts.items())]


def _json_value(parameter: Parameter, root: dict[str, Any], refer: Refer) -> str:
    schema = {"allOf": [parameter.schema]}
    if '"$ref"' in json.dumps(schema, default=as_dict):
        schema |= {key: root[key] for key in ("$defs", "definitions") if key in root}
    if _REFERENCE_ELSEWHERE.search(json.dumps(schema, default=as_dict)):
        raise ValueError("with this model, a $ref must point into $defs or definitions")
    values = [refer(schema_part(schema))]
    values += ['"True"', '"False"'] * ("boolean" in parameter.types)
    values += ['"None"'] * ("null" in parameter.types)
    return f"({' | '.join(values)}) {_END_OF_VALUE}"


def _bare_text(parameter: Parameter) -> str:
    schema, patterns = parameter.text or {}, [text_without(VALUE_END)]
    if "minLength" in schema or "maxLength" in schema:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not re.fullmatch(r"\d+,\d*", lengths := f"{least},{most}"):
            raise ValueError("minLength and maxLength must be whole numbers")
        patterns.append(f"/(?s:.{{{lengths}}})/")
    if "enum" in schema:
        patterns.append(_one_of(schema["enum"]))
    if "const" in schema:
        patterns.append(_one_of([schema["const"]]))
    null = f" | {_one_of(NULL_WORDS)}" if "null" in parameter.types else ""
    return f"(({' & '.join(patterns)}){null}) {_END_OF_VALUE}"


def _one_of(values: Any) -> str:
    listed = values if isinstance(values, list | tuple) else ()
    if not (literals := [literal(value) for value in listed if isinstance(value, str)]):
        raise ValueError("the enum or const of a string must hold a string")
    return f"({' | '.join(literals)})"
