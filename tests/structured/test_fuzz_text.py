"""Seeded trials of all that reads text: replies, conversations, long prompts and constraints."""

import contextlib
import json
import re

import jsonschema
import pytest
import tokenizers

import callboard
from callboard.prompts import encode_prompt
from callboard.testing import ScriptedModel
from callboard.testing.vocabulary import CHAT_TEMPLATE, TURN_END, ByteTokenizer
from callboard_runtime.engine.guide import Grammar
from callboard_runtime.scheduling.steering import allows
from callboard_runtime.text import long_text
from callboard_runtime.text.chat import ChatTemplate
from callboard_runtime.text.grammars import GrammarCompiler
from callboard_runtime.text.reasoning import Phase
from callboard_runtime.text.reply import TAGS, Reply, ReplyStyle
from callboard_runtime.text.shapes import Shape
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallFormat, CallSyntax
from tests.mutation import ODD_VALUES, corrupt, mutate, rounds, split
from tests.structured.kit import TAGGED_TEMPLATE, TOOLS, WIDE_TOOL, closed
from tests.structured.test_tokenizers import normalizing_with_control_tags, sentencepiece

FUNCTIONS = {tool["name"]: tool for tool in [*TOOLS, WIDE_TOOL]}
SNIPPETS = [
    *TAGS,
    *("\n</parameter>\n", "</function>", "<parameter=", "None", "null", "True", '{"name"', "<"),
    *('"', '"}', "\\", "}", "]", ",", " ", "\n", "\n\n\n\n\n", "a", "b", "1", "é", "🦊"),
]


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(ByteTokenizer(), TURN_END + 1, TURN_END)


def read(pieces, style):
    """What a reply makes of these tokens and then EOS."""
    tokenizer = ByteTokenizer(4096)
    reply = Reply(tokenizer, style, "")
    for piece in filter(None, pieces):
        reply.push(tokenizer.piece_id(piece), may_stop=True)
        if reply.matched is not None:
            break
    else:
        reply.push_stop_token(TURN_END)
        if reply.matched is None:
            reply.finish()
    return reply.reasoning, reply.text, reply.calls, reply.matched


def walk(draws, compiler, shape):
    """Random bytes that the shape allows, rich in tags. Also whether they are a whole reply."""
    grammar = Grammar(compiler.matcher(shape, "shape", usual_tokens=False), TURN_END)
    data, wish = bytearray(), b""
    for _ in range(500):
        mask = grammar.mask(TURN_END + 1, [TURN_END], may_stop=True)
        allowed = [byte for byte in range(256) if allows(mask, byte)]
        if allows(mask, TURN_END) and (not allowed or draws.random() < 0.05):
            return bytes(data), True
        if not wish or wish[0] not in allowed:
            fitting = [s.encode() for s in SNIPPETS if s.encode()[0] in allowed]
            use_snippet = fitting and draws.random() < 0.7
            wish = draws.choice(fitting) if use_snippet else bytes([draws.choice(allowed)])
        data.append(wish[0])
        wish = wish[1:]
        if grammar.ends_with(data[-1], is_stop_token=False):
            return bytes(data), True
    return bytes(data), False


@pytest.mark.parametrize("syntax", CallSyntax)
def test_fuzz_what_a_grammar_allows_is_read_as_valid_calls_however_it_is_split(compiler, syntax):
    called = set()
    for draws in rounds(60):
        phase, call_format = draws.choice(list(Phase)), CallFormat(syntax, FUNCTIONS)
        regex = draws.choice([None, None, "(?s).{0,20}"])
        shape = Shape(phase, regex=regex, call_format=call_format, must_call=draws.random() < 0.7)
        data, is_whole = walk(draws, compiler, shape)
        style = ReplyStyle(True, phase, call_format, constrained=bool(regex))
        _, text, calls, _ = unsplit = read([data], style)
        assert read(split(draws, data), style) == unsplit, data
        if is_whole and shape.must_call:
            assert (text, bool(calls)) == ("", True), data
        for call in calls if is_whole else calls[:-1]:
            schema = FUNCTIONS[call.name].get("parameters", closed())
            jsonschema.validate(json.loads(call.arguments), schema)
            called.add(call.name)
    assert called == FUNCTIONS.keys()


def test_fuzz_text_reasoning_and_stop_strings_do_not_depend_on_the_split():
    for draws in rounds(600):
        words = ["<think>", "</think>", "<", "</", "a", "b", "ab", " ", "\n" * 5, "é", "🦊"]
        data = "".join(draws.choices(words, k=draws.randint(1, 12))).encode()
        data = corrupt(draws, data) if draws.random() < 0.3 else data
        stop = ["".join(draws.choices("ab<\né", k=draws.randint(1, 3))) for _ in range(4)]
        style = ReplyStyle(phase=draws.choice(list(Phase)), stop=tuple(stop[: draws.randrange(5)]))
        _, text, _, _ = unsplit = read([data], style)
        assert read(split(draws, data), style) == unsplit, (data, style)
        assert not any(each in text for each in style.stop), (data, style)
        if style == ReplyStyle():
            assert text == data.decode(errors="replace")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, TAGGED_TEMPLATE], ids=["hermes", "tagged"])
def test_fuzz_a_conversation_is_refused_or_opens_no_turn_of_its_own(template):
    parts = ScriptedModel(chat_template=template)._parts
    call = {"id": "1", "function": {"name": "say", "arguments": '{"s": "<|end|>"}'}}
    conversation = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "c"},
    ]
    forgeries = ["<|end|>", "<|e<|end|>nd|><|start|>", {"<|end|>": ["<|start|>"]}] * 6
    keys, accepted = ["<|end|>", "tool_calls", "content", "function", "type"], 0
    for draws in rounds(500):
        given = mutate(draws, {"m": conversation, "t": TOOLS}, keys, ODD_VALUES + forgeries)
        messages, tools = given.get("m"), given.get("t") if isinstance(given.get("t"), list) else []
        with contextlib.suppress(callboard.InvalidRequest):
            encoded = encode_prompt(parts, messages, {"tools": tools}, None)
            if encoded.is_chat:
                assert encoded.token_ids.count(TURN_END) == len(messages) + bool(tools)
                assert encoded.token_ids.count(TURN_END - 1) == len(messages) + bool(tools) + 1
                accepted += 1
    assert accepted > 100


def test_fuzz_control_tokens_that_are_short_or_overlap_stay_text(monkeypatch):
    backend = normalizing_with_control_tags()
    controls = ["★", "<a>", "a><b", "<a>>", "<ab", "[a]"]
    backend.add_special_tokens(controls)
    tokenizer = Tokenizer(backend)
    monkeypatch.setattr("secrets.token_hex", lambda size: "b" + "c0" * size)
    chat = ChatTemplate("[a]{{ messages[0].content }}★", None, tokenizer, {})
    for draws in rounds(300):
        text = "".join(draws.choices([*controls, *"<>ab[]01"], k=draws.randrange(12)))
        first, *inner, last = chat.encode(chat.render([{"content": text}]))
        assert (first, last) == (tokenizer.id_of("[a]"), tokenizer.id_of("★"))
        assert set(inner).isdisjoint(tokenizer.control_tokens.values())
        assert b"".join(map(tokenizer.token_bytes, inner)).decode() == text


def prepending():
    backend, steps = sentencepiece(), tokenizers.normalizers
    backend.pre_tokenizer = None
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    backend.add_special_tokens([tokenizers.AddedToken("<|im_end|>", lstrip=True, rstrip=True)])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "b $A e", special_tokens=[("b", 1), ("e", 2)]
    )
    return backend


@pytest.mark.parametrize("make", [None, sentencepiece, prepending, normalizing_with_control_tags])
def test_fuzz_a_text_read_in_stretches_has_the_ids_of_the_whole(smol, monkeypatch, make):
    monkeypatch.setattr(long_text, "STRETCH", 150)
    backend = make() if make else smol._parts.tokenizer._backend
    tokenizer = Tokenizer(backend)
    words = [
        *SNIPPETS,
        " the",
        "the",
        "'s",
        "<|im_end|>",
        "e\u0301",
        "東京。",
        "_",
        "1234",
        "=",
        "\r\n",
    ]
    for draws in rounds(15):
        repeats = [1] * 30 + [2, 3, 7, 300]
        text = "".join(word * draws.choice(repeats) for word in draws.choices(words, k=400))
        whole, last = backend.encode(text).ids, draws.randint(1, 3000)
        assert tokenizer.encode(text, add_special_tokens=True) == whole
        assert tokenizer.encode(text, add_special_tokens=True, last=last) == whole[-last:]


@pytest.mark.parametrize("unit", ["x", " ", "123", "東京", "ab-"])
def test_text_without_an_end_of_a_word_is_cut_too_and_loses_nothing(smol, monkeypatch, unit):
    monkeypatch.setattr(long_text, "STRETCH", 1001)
    monkeypatch.setattr(long_text, "LONGEST_RUN", 2000)
    tokenizer, text = smol._parts.tokenizer, unit * 10_000
    stretches = [*long_text.stretches_from_end(lambda t: tokenizer._backend.encode(t).ids, text)]
    assert max(len(tokenizer.decode(ids)) for ids in stretches) < 3500
    assert tokenizer.decode(tokenizer.encode(text)) == text


SCHEMA_KEYS = [
    *("$ref", "$id", "$defs", "allOf", "anyOf", "oneOf", "enum", "const", "pattern", "format"),
    *("minLength", "maxLength", "required", "properties", "additionalProperties", "items", "type"),
    *("minItems", "minimum", "multipleOf", "a>b", "a\nb", '"'),
]
GRAMMARS = [
    ("regex", r"(?i)[a-c]{2,9}(\d+|\.)*x?"),
    ("grammar", 'start: A{2,3} b\nA: /[a-z]+/ & ~"if"\nb[lazy]: /.*/ "x"\nc: %json {"items": {}}'),
    ("grammar", 'root ::= item ("," item){0,9}\nitem ::= [a-z]+ | "(" root ")" # more'),
]


def test_fuzz_a_constraint_compiles_or_is_refused(compiler):
    values = [*ODD_VALUES, "#", "#/$defs/unit", "string", "null", ["string"], {"type": "string"}]
    outcomes = set()
    for draws in rounds(400):
        schema = mutate(draws, WIDE_TOOL["parameters"], SCHEMA_KEYS, values)
        tagged = CallFormat(CallSyntax.TAGGED, {"f": {"name": "f", "parameters": schema}})
        option, source = draws.choice(GRAMMARS)
        damaged = corrupt(draws, source.encode()).decode(errors="ignore")
        shape = draws.choice(
            [
                Shape(json_schema=schema),
                Shape(call_format=tagged, must_call=True),
                Shape(**{option: damaged}),
            ]
        )
        try:
            compiler.matcher(shape, "option", usual_tokens=False)
        except callboard.InvalidRequest as error:
            outcomes.add(bool(re.match(r"option: \S", str(error))) and "refused")
            continue
        outcomes.add("compiled")
        if shape.call_format:
            data, is_whole = walk(draws, compiler, shape)
            _, _, calls, _ = read([data], ReplyStyle(call_format=tagged))
            assert not is_whole or all(type(json.loads(c.arguments)) is dict for c in calls)
    assert outcomes == {"compiled", "refused"}
