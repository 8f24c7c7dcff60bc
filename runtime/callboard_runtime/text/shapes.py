"""Writes what a reply must look like as an llguidance grammar.

One grammar covers the whole reply, reasoning and tool calls included. So a token that spans two of
those parts needs no special care. It has to part them exactly where `Reply` does.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import llguidance

from callboard_runtime.text import reasoning, tools
from callboard_runtime.text.grammar_limits import check_grammar, check_schema, check_size
from callboard_runtime.text.markers import GAP, SPACE
from callboard_runtime.text.parameters import (
    FUNCTION_END,
    NULL_WORDS,
    VALUE_END,
    Parameter,
    parameters_of,
)
from callboard_runtime.text.reasoning import Phase
from callboard_runtime.text.tools import CallFormat, CallSyntax

Refer: TypeAlias = Callable[[dict[str, Any]], str]
"""Adds a grammar of its own, and returns the name that a rule can use for it."""

_ANYTHING = "/(?s:.*)/"
_END_OF_VALUE = json.dumps(VALUE_END + "\n")
_REFERENCE_ELSEWHERE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": SPACE, "lenient": False}


@attrs.frozen
class Shape:
    """What a request asks of its replies."""

    phase: Phase = Phase.ANSWER
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    call_format: CallFormat | None = None
    must_call: bool = False
    single_call: bool = False

    @property
    def constrains_answer(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)


def write_grammar(shape: Shape, usual_tokens: bool) -> str:
    """With `usual_tokens`, text that has no alternative comes as the tokenizer would cut it."""
    parts: list[dict[str, Any]] = []

    def refer(part: dict[str, Any]) -> str:
        parts.append({"name": f"part{len(parts)}", **part})
        return f"@{parts[-1]['name']}"

    answer = refer(_answer_part(shape)) if shape.constrains_answer else None
    if shape.call_format:
        syntax = shape.call_format.syntax
        write_answer = _llama_rules if syntax is CallSyntax.LLAMA3 else _rules_among_text
        write_call = _tagged_call_rules if syntax is CallSyntax.TAGGED else _json_call_rules
        rules = [*write_answer(shape, answer), *write_call(shape.call_format, refer)]
    else:
        rules = [f"answer: {answer}"]
    options = f"%llguidance {json.dumps({'no_forcing': not usual_tokens})}"
    lark = "\n".join([options, *_reasoning_rules(shape.phase), *rules])
    grammars = [{"name": "reply", "lark_grammar": lark}, *parts]
    source = json.dumps({"grammars": grammars}, allow_nan=False, default=_as_dict)
    check_size(source)
    return source


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"a {type(value).__name__} has no place in JSON")
    return dict(value)


def _answer_part(shape: Shape) -> dict[str, Any]:
    if shape.regex is not None:
        if (len(shape.regex) - len(shape.regex.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")  # llguidance would drop that.
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(shape.regex, 'd')}/"}
    if shape.grammar is not None:
        return {"lark_grammar": _as_lark(shape.grammar)}
    return _schema_part(shape.json_schema or {})


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    if schema["type"] != "object":
        raise ValueError(f"the parameters of {function['name']} must be of type 'object'")
    return schema


def _schema_part(schema: Mapping[str, Any]) -> dict[str, Any]:
    check_schema(schema)
    return {"json_schema": {**schema, "x-guidance": _JSON_STYLE}}


def _as_lark(grammar: str) -> str:
    """llguidance's Lark as it is, and llama.cpp's GBNF converted."""
    from llguidance.gbnf_to_lark import any_to_lark

    check_grammar(grammar)
    try:
        lark = any_to_lark(grammar)
    except Exception as error:  # The converter raises plain `Exception`s.
        raise ValueError(f"it is neither Lark with a start rule nor GBNF: {error}") from None
    if re.search(r"(?m)^[ \t]*[\w?!-]+[ \t]*\[[^\n\[]*\btemperature\s*=", lark):
        raise ValueError("a rule cannot set its own temperature")
    return lark


def _text_without(tag: str) -> str:
    return f"{_ANYTHING} & ~({_ANYTHING} {_literal(tag)} {_ANYTHING})"


def _reasoning_rules(phase: Phase) -> list[str]:
    if phase is Phase.ANSWER:
        return ["start: answer"]
    # The gap is inside the lexeme so that it takes all the whitespace that the splitter drops.
    thoughts = f'THOUGHTS: ({_text_without(reasoning.CLOSE)}) "{reasoning.CLOSE}" /{GAP}/'
    if phase is Phase.REASONING:
        return ["start: THOUGHTS answer", thoughts]
    opening = f'opening[lazy]: /{GAP}/ "{reasoning.OPEN}"'
    return ["start: (opening THOUGHTS)? answer", opening, thoughts]


def _json_call_rules(call_format: CallFormat, refer: Refer) -> list[str]:
    word = "parameters" if call_format.syntax is CallSyntax.LLAMA3 else "arguments"
    key = f'/{GAP},{GAP}"{word}"{GAP}:{GAP}/'
    calls = (
        f'"\\"{name}\\"" {key} {refer(_schema_part(_arguments_schema(function)))}'
        for name, function in call_format.functions.items()
    )
    return [f"call: /{tools.CALL_START}/ /{GAP}:{GAP}/ ({' | '.join(calls)}) /{GAP}\\}}/"]


def _tagged_call_rules(call_format: CallFormat, refer: Refer) -> list[str]:
    calls, bare_texts = [], dict[str, str]()
    for name, function in call_format.functions.items():
        check_schema(schema := _arguments_schema(function))
        items = [_literal(f"<function={name}>\n")]
        for key, parameter in parameters_of(function).items():
            if parameter.text is None:
                value = _json_value(parameter, schema, refer)
            else:  # Only a terminal can intersect patterns, and a terminal needs a name.
                value = bare_texts.setdefault(_bare_text(parameter), f"BARE{len(bare_texts)}")
            tag = _literal(f"<parameter={key}>\n")
            items.append(f"({tag} {value}){'' if parameter.required else '?'}")
        calls.append(" ".join(items))
    call = f'call: /{GAP}/ ({" | ".join(calls)}) "{FUNCTION_END}"'
    return [call, *(f"{name}: {text}" for text, name in bare_texts.items())]


def _json_value(parameter: Parameter, root: dict[str, Any], refer: Refer) -> str:
    schema = {"allOf": [parameter.schema]}
    if '"$ref"' in json.dumps(schema, default=_as_dict):
        schema |= {key: root[key] for key in ("$defs", "definitions") if key in root}
    if _REFERENCE_ELSEWHERE.search(json.dumps(schema, default=_as_dict)):
        raise ValueError("with this model, a $ref must point into $defs or definitions")
    values = [refer(_schema_part(schema))]
    values += ['"True"', '"False"'] * ("boolean" in parameter.types)
    values += ['"None"'] * ("null" in parameter.types)
    return f"({' | '.join(values)}) {_END_OF_VALUE}"


def _bare_text(parameter: Parameter) -> str:
    schema, patterns = parameter.text or {}, [_text_without(VALUE_END)]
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
    if not (literals := [_literal(value) for value in listed if isinstance(value, str)]):
        raise ValueError("the enum or const of a string must hold a string")
    return f"({' | '.join(literals)})"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _rules_among_text(shape: Shape, answer: str | None) -> list[str]:
    body = f'body: call /{GAP}/ "{tools.CLOSE}"'
    if not shape.must_call and not answer:
        lead = f'lead[lazy]: {_ANYTHING} "{tools.OPEN}"'
        calls = "lead body |" if shape.single_call else "(lead body)*"
        return [f"answer: {calls} {_ANYTHING}", lead, body]
    more = "" if shape.single_call else f' (/{GAP}/ "{tools.OPEN}" body)*'
    otherwise = "" if shape.must_call else f" | {answer}"
    return [f"answer: tag body{more}{otherwise}", f'tag[lazy]: "{tools.OPEN}"', body]


def _llama_rules(shape: Shape, answer: str | None) -> list[str]:
    tag, body = f'tag[lazy]: "{tools.PYTHON_TAG}"', "body: call"
    if answer:  # It may be JSON too, and then only the tag can tell a call from it.
        return ["answer: tag body" + ("" if shape.must_call else f" | {answer}"), tag, body]
    if shape.must_call:
        return ["answer: tag? body", tag, body]
    text = f"TEXT: {_text_without(tools.PYTHON_TAG)} & ~/{tools.CALL_START}(?s:.*)/"
    return ["answer: tag? body | TEXT", tag, body, text]
