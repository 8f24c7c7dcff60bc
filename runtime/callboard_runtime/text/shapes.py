"""Writes what a reply must look like as an llguidance grammar.

One grammar covers the whole reply, reasoning and tool calls included. So a token that spans two of
those parts needs no special care. It has to part them exactly where `Reply` does.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs
import llguidance

from callboard_runtime.text import reasoning, tools
from callboard_runtime.text.call_rules import call_rules
from callboard_runtime.text.grammar_limits import check_grammar, check_size
from callboard_runtime.text.lark import ANYTHING, as_dict, schema_part, text_without
from callboard_runtime.text.markers import GAP
from callboard_runtime.text.reasoning import Phase
from callboard_runtime.text.tools import CallFormat, CallSyntax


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
        rules = [*write_answer(shape, answer), *call_rules(shape.call_format, refer)]
    else:
        rules = [f"answer: {answer}"]
    options = f"%llguidance {json.dumps({'no_forcing': not usual_tokens})}"
    lark = "\n".join([options, *_reasoning_rules(shape.phase), *rules])
    grammars = [{"name": "reply", "lark_grammar": lark}, *parts]
    source = json.dumps({"grammars": grammars}, allow_nan=False, default=as_dict)
    check_size(source)
    return source


def _answer_part(shape: Shape) -> dict[str, Any]:
    if shape.regex is not None:
        if (len(shape.regex) - len(shape.regex.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")  # llguidance would drop that.
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(shape.regex, 'd')}/"}
    if shape.grammar is not None:
        return {"lark_grammar": _as_lark(shape.grammar)}
    return schema_part(shape.json_schema or {})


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


def _reasoning_rules(phase: Phase) -> list[str]:
    if phase is Phase.ANSWER:
        return ["start: answer"]
    # The gap is inside the lexeme so that it takes all the whitespace that the splitter drops.
    thoughts = f'THOUGHTS: ({text_without(reasoning.CLOSE)}) "{reasoning.CLOSE}" /{GAP}/'
    if phase is Phase.REASONING:
        return ["start: THOUGHTS answer", thoughts]
    opening = f'opening[lazy]: /{GAP}/ "{reasoning.OPEN}"'
    return ["start: (opening THOUGHTS)? answer", opening, thoughts]


def _rules_among_text(shape: Shape, answer: str | None) -> list[str]:
    body = f'body: call /{GAP}/ "{tools.CLOSE}"'
    if not shape.must_call and not answer:
        lead = f'lead[lazy]: {ANYTHING} "{tools.OPEN}"'
        calls = "lead body |" if shape.single_call else "(lead body)*"
        return [f"answer: {calls} {ANYTHING}", lead, body]
    more = "" if shape.single_call else f' (/{GAP}/ "{tools.OPEN}" body)*'
    otherwise = "" if shape.must_call else f" | {answer}"
    return [f"answer: tag body{more}{otherwise}", f'tag[lazy]: "{tools.OPEN}"', body]


def _llama_rules(shape: Shape, answer: str | None) -> list[str]:
    tag, body = f'tag[lazy]: "{tools.PYTHON_TAG}"', "body: call"
    if answer:  # It may be JSON too, and then only the tag can tell a call from it.
        return ["answer: tag body" + ("" if shape.must_call else f" | {answer}"), tag, body]
    if shape.must_call:
        return ["answer: tag? body", tag, body]
    text = f"TEXT: {text_without(tools.PYTHON_TAG)} & ~/{tools.CALL_START}(?s:.*)/"
    return ["answer: tag? body | TEXT", tag, body, text]
