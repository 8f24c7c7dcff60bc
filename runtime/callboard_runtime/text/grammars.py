"""Compiles what a reply must look like into an llguidance matcher.

One grammar covers the whole reply, reasoning and tool calls included. So a token that spans two of
those parts needs no special care.
"""

import json
import threading
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import attrs
import llguidance

from callboard_runtime.errors import InvalidRequest
from callboard_runtime.text import reasoning, tools
from callboard_runtime.text.reasoning import Phase
from callboard_runtime.text.reply import TAGS
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallFormat

MAX_GRAMMAR_BYTES = 2**20
_SPACE = r"[ \t\r\n]{1,8}"
_GAP = r"[ \t\r\n]{0,8}"
_ANYTHING = "/(?s:.*)/"
_JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": _SPACE, "lenient": False}


@attrs.frozen
class Shape:
    """What a request asks of its replies."""

    phase: Phase = Phase.ANSWER
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    call_format: CallFormat | None = None
    functions: tuple[Mapping[str, Any], ...] = ()
    min_calls: int = 0
    single_call: bool = False

    @property
    def constrains_answer(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)


class GrammarCompiler:
    """One for each model. Safe to use from any number of threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token: int) -> None:
        self.eos_token = eos_token
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._compile = lru_cache(maxsize=64)(self._compile_anew)

    def matcher(self, shape: Shape, option: str) -> llguidance.LLMatcher:
        """A matcher of its own for the caller, or an `InvalidRequest` that names `option`."""
        try:
            source = _write_grammar(shape, self._tokenizer.id_of("<|python_tag|>"))
            if len(source) > MAX_GRAMMAR_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
            compiled = self._compile(source)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(f"{option}: {str(error).strip():.600}") from None
        with self._lock:
            return compiled.deep_copy()

    def _compile_anew(self, source: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        if warnings := matcher.get_grammar_warnings():
            raise ValueError(f"it cannot be enforced in full: {warnings[0]}")
        trial = matcher.deep_copy()
        if not any(trial.compute_bitmask()) or trial.is_error():
            raise ValueError(trial.get_error() or "nothing can match it")
        return matcher

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self.eos_token)
        slices = llguidance.LLTokenizer.json_slices()
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), slices=slices)


class _Vocabulary:
    """Our own bytes for each token, so that a grammar and a reply read tokens alike."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        controls = {id_ for text, id_ in tokenizer.control_tokens.items() if text not in TAGS}
        self.special_token_ids = sorted(id_ for id_ in controls | {eos_token} if id_ < size)

    def __call__(self, text: str | bytes) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text can be encoded")  # That is how llguidance asks.
        return self._tokenizer.encode_as_text(text)


def _write_grammar(shape: Shape, python_tag: int | None) -> str:
    rules = [f"SPACE: /{_SPACE}/"]
    parts: list[dict[str, Any]] = []

    def refer(**part: Any) -> str:
        parts.append({"name": f"part{len(parts)}", **part})
        return f"@{parts[-1]['name']}"

    def refer_to_schema(schema: Mapping[str, Any]) -> str:
        return refer(json_schema={**schema, "x-guidance": _JSON_STYLE})

    answers = []
    if shape.json_schema is not None:
        answers.append(refer_to_schema(shape.json_schema))
    elif shape.regex is not None:
        answers.append(refer(lark_grammar=f"start: /{llguidance.regex_to_lark(shape.regex, '')}/"))
    elif shape.grammar is not None:
        answers.append(refer(lark_grammar=_as_lark(shape.grammar)))
    if shape.call_format:
        calls = []
        for function in shape.functions:
            schema = function.get("parameters") or {"additionalProperties": False}
            arguments = refer_to_schema({**schema, "type": "object"})
            name, key = json.dumps(f'"{function["name"]}"'), shape.call_format.value
            calls.append(f'{name} /{_GAP},{_GAP}"{key}"{_GAP}:{_GAP}/ {arguments}')
        rules.append(f"named: /{_GAP}:{_GAP}/ ({' | '.join(calls)}) /{_GAP}\\}}/")
        answers = ([] if shape.min_calls else answers) + [_write_calls(shape, rules, python_tag)]
    rules.append(f"answer: {' | '.join(answers)}")

    rules.append(f'thoughts[lazy]: {_ANYTHING} "{reasoning.CLOSE}"')
    rules.append(f'opening[lazy]: /{_GAP}/ "{reasoning.OPEN}"')
    start = {
        Phase.ANSWER: "answer",
        Phase.REASONING: "thoughts SPACE? answer",
        Phase.UNDECIDED: "(opening thoughts SPACE?)? answer",
    }[shape.phase]
    whole = {"name": "reply", "lark_grammar": "\n".join([f"start: {start}", *rules])}
    return json.dumps({"grammars": [whole, *parts]}, allow_nan=False)


def _write_calls(shape: Shape, rules: list[str], python_tag: int | None) -> str:
    """Add the rules for a call, and return the expression for an answer that may hold calls."""
    may_be_free = not shape.min_calls and not shape.constrains_answer
    if shape.call_format is CallFormat.LLAMA3:
        tag = "" if python_tag is None else f"<[{python_tag}]>? "
        rules.append(f'call: {tag}/{_GAP}\\{{{_GAP}"name"/ named')
        rules.append(f"TEXT: {_ANYTHING} & ~/{tools.LLAMA_OPENING}(?s:.*)/")
        return "call | TEXT" if may_be_free else "call"
    rules.append(f'body: /{_GAP}\\{{{_GAP}"name"/ named SPACE? "{tools.CLOSE}"')
    if may_be_free:
        rules.append(f'lead[lazy]: {_ANYTHING} "{tools.OPEN}"')
        return f"(lead body)* {_ANYTHING}"
    call = f'SPACE? "{tools.OPEN}" body'
    return call if shape.single_call else f"({call})+"


def _as_lark(grammar: str) -> str:
    """llguidance's Lark as it is, and llama.cpp's GBNF converted."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain `Exception`s.
        raise ValueError(f"it is neither Lark with a start rule nor GBNF: {error}") from None
