"""Grammars and replies have to read tokens alike, whatever the tokenizer's habits."""

import json
import re

import jsonschema
import pytest
import tokenizers

import callboard
from callboard.testing.vocabulary import CHAT_TEMPLATE
from callboard_runtime.loading import build_network
from callboard_runtime.models.config import parse_config
from callboard_runtime.models.random_tensors import RandomTensors
from callboard_runtime.parts import assemble
from callboard_runtime.text.chat import ChatTemplate
from callboard_runtime.text.reply import TAGS
from callboard_runtime.text.tokenizer import BYTE_OF_CHARACTER, Tokenizer
from tests.structured.kit import LLAMA_TEMPLATE, QUESTION, TOOLS, calls_of, closed
from tests.support import AWKWARD_SIZES

pytestmark = pytest.mark.anyio


def sentencepiece():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁the", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    steps += [tokenizers.decoders.Fuse(), tokenizers.decoders.Strip(" ", 1)]
    backend.decoder = tokenizers.decoders.Sequence(steps)
    return backend


def normalizing_with_control_tags():
    vocabulary = BYTE_OF_CHARACTER | {"th": 256, "the": 257}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h"), ("th", "e")]))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(TAGS))
    return backend


def model_with(backend, template=CHAT_TEMPLATE):
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = Tokenizer(backend)
    # The vocabulary is padded past the tokenizer's, to a whole number of a mask's words.
    config = parse_config({**AWKWARD_SIZES, "model_type": "llama", "vocab_size": 288})
    network, info = build_network("random", config, RandomTensors(0), device="cpu")
    chat = ChatTemplate(template, None, tokenizer, {})
    eos = frozenset({tokenizer.id_of("<|end|>")})
    return callboard.Model(assemble(info, tokenizer, chat, eos, {}), network)


@pytest.fixture(params=[sentencepiece, normalizing_with_control_tags])
async def runtime(request):
    async with callboard.open_runtime(model_with(request.param())) as runtime:
        yield runtime


@pytest.mark.parametrize("text", ["the the", " the", "e\u0301 and so", "<think>a", "<|end|> 🦊"])
async def test_a_pattern_is_spelled_exactly(runtime, text):
    pattern = text.replace("|", r"\|")
    result = await runtime.generate(QUESTION, regex=pattern, thinking=False, n=4, seed=0)
    assert {choice.text for choice in result.choices} == {text}


async def test_a_budget_and_a_forced_call_work(runtime):
    options = {"tools": TOOLS[1:2], "tool_choice": "count_all", "reasoning_budget": 5}
    result = await runtime.generate(QUESTION, thinking=True, n=4, seed=0, **options)
    for choice in result.choices:
        ((name, arguments),) = calls_of(choice)
        assert (name, "".join(arguments.split()), choice.text) == ("count_all", "{}", "")


async def test_fixed_text_comes_in_its_usual_tokens_unless_they_are_banned():
    backend = normalizing_with_control_tags()
    async with callboard.open_runtime(model_with(backend)) as runtime:
        usual = await runtime.generate("?", regex="<tool_call>the!the!", n=4, seed=0)
        spelled = await runtime.generate("?", regex="the!", allowed_token_ids=list(b"the!"))
        closed = await runtime.generate(QUESTION, thinking=True, reasoning_budget=0, max_tokens=1)
    for choice in usual.choices:
        assert choice.token_ids == backend.encode("<tool_call>the!the!").ids
    assert spelled.token_ids == list(b"the!")
    assert closed.token_ids == [backend.token_to_id("</think>")]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, LLAMA_TEMPLATE], ids=["hermes", "llama"])
@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("pattern", [None, r"(?s)\s?.{0,14}", r"\n(<think>|<tool_call>)?"])
async def test_a_model_that_scatters_tags_still_gives_valid_replies(template, thinking, pattern):
    """A grammar and a reply that disagreed on where a part begins would let a bad one through."""
    backend = normalizing_with_control_tags()
    model = model_with(backend, template)
    bias = dict.fromkeys([*map(backend.token_to_id, [*TAGS, "<|end|>"]), *b' \n"}'], 35)
    options = {"tools": TOOLS, "thinking": thinking, "regex": pattern, "logit_bias": bias}
    async with callboard.open_runtime(model) as runtime:
        result = await runtime.generate(
            QUESTION, n=64, temperature=10, seed=0, max_tokens=200, **options
        )
    finished = [choice for choice in result.choices if choice.finish_reason == "stop"]
    assert {bool(choice.tool_calls) for choice in finished} == {False, True}
    schemas = {tool["name"]: tool.get("parameters", closed()) for tool in TOOLS}
    for choice in finished:
        for name, arguments in calls_of(choice):
            jsonschema.validate(json.loads(arguments), schemas[name])
        if pattern:
            assert not choice.text if choice.tool_calls else re.fullmatch(pattern, choice.text)
