"""At temperature 1.5 a small model strays wherever a mask lets it."""

import json
import re

import jsonschema
import pytest

import callboard
from tests.structured.kit import BOOLEAN, closed
from tests.support import gather, user

pytestmark = pytest.mark.anyio

WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def array(items, **bounds):
    return {"type": "array", "items": items, "maxItems": 3, **bounds}


SCHEMAS = [
    BOOLEAN,
    WORD,
    {"type": "null"},
    {"type": "integer", "minimum": -40, "maximum": -3},
    {"type": "integer", "exclusiveMinimum": 99, "exclusiveMaximum": 1000, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "maximum": 0.75},
    {"type": ["boolean", "null"]},
    {"type": "string", "minLength": 5, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": "ab", "maxLength": 6},
    *({"type": "string", "format": name} for name in ("date", "uuid", "ipv4")),
    {"enum": ["red", "reddish", 3, None, [1], {"a": 2}]},
    {"enum": ['say "hi"', "back\\slash", "two\nlines", "naïve 🦊"]},
    {"const": {"deep": [1, {"er": None}]}},
    array(DIGIT, minItems=2),
    array(WORD),
    array(array(BOOLEAN, maxItems=2), minItems=1),
    array(closed(id=DIGIT), minItems=1),
    {"type": "array", "prefixItems": [DIGIT, WORD, BOOLEAN], "items": False, "minItems": 3},
    closed(),
    closed(name=WORD, age=DIGIT),
    closed(outer=closed(inner=closed(leaf=BOOLEAN))),
    closed(**{"a b": DIGIT, 'q"': BOOLEAN, "é": BOOLEAN, "": DIGIT}),
    closed(a=DIGIT, b=BOOLEAN, c=WORD) | {"required": ["b"]},
    closed(a=DIGIT, b=DIGIT) | {"required": []},
    closed() | {"patternProperties": {"^k[0-9]$": BOOLEAN}, "maxProperties": 2},
    {"anyOf": [DIGIT, WORD, closed(x=BOOLEAN)]},
    {"oneOf": [closed(kind={"const": "cat"}, lives=DIGIT), closed(kind={"const": "dog"})]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    closed(start={"$ref": "#/$defs/p"}, end={"$ref": "#/$defs/p"}) | {"$defs": {"p": DIGIT}},
    closed(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    closed(tags=array({"enum": ["x", "y"]}), note={"anyOf": [WORD, {"type": "null"}]}),
]
PATTERNS = [
    r"[0-9]{3}",
    r"yes|no|not sure",
    r"\d{4}-\d{2}-\d{2}",
    r"\(\d{3}\) \d{3}-\d{4}",
    r"#[0-9a-f]{6}",
    r"[a-z]{1,8}@[a-z]{2,6}\.(com|org)",
    r"-?(0|[1-9]\d{0,3})(\.\d{1,2})?",
    r"[A-Z][a-z]{2,8}( [a-z]{1,6}){2}\.",
    r"(ab){2,4}c?",
    r"(- [a-z]{2,6}\n){2}",
    r" {2}indented",
    r"[^aeiou]{6}",
    r"(?s).{5}",
    r"(?i)hello world",
    r"[\u03b1-\u03c9]{4}",
    r"[一-龥]{2}。",
    r"[🦊🐙]{2}",
    r"/[a-z]{1,5}/\\",
    r"a{0,3}",
    r"(([01]\d|2[0-3]):[0-5]\d)",
    r"<b>[a-z ]{1,9}</b>",
    r"\s\S\s",
]


async def test_every_finished_answer_validates(smol):
    constraints = [{"json_schema": s} for s in SCHEMAS] + [{"regex": p} for p in PATTERNS]
    async with callboard.open_runtime(smol) as runtime:
        results = await gather(
            *(
                runtime.generate(user("Go on."), temperature=1.5, seed=i, max_tokens=80, **options)
                for i, options in enumerate(constraints)
            )
        )
    finished = [result for result in results if result.finish_reason == "stop"]
    for result in finished:
        if pattern := result.options.get("regex"):
            assert re.fullmatch(pattern, result.text), (pattern, result.text)
        else:
            jsonschema.validate(
                json.loads(result.text),
                result.options["json_schema"],
                format_checker=jsonschema.FormatChecker(),
            )
    assert len(finished) > 50


async def test_quoting_takes_far_fewer_passes_and_changes_no_bit(smol):
    prompt = user(
        "Repeat this text exactly:\n\nThe ferry leaves the north pier at seven, calls at both "
        "islands, and is back before noon unless the fog keeps it in the outer harbour."
    )
    outcomes = []
    for speculate in (False, True):
        async with callboard.open_runtime(smol, speculate=speculate) as runtime:
            result = await runtime.generate(prompt, temperature=0, max_tokens=32, logprobs=2)
            outcomes.append((result.choices, runtime.statistics().forward_passes))
    (plain, plain_passes), (drafted, drafted_passes) = outcomes
    assert drafted == plain
    assert drafted_passes * 2 < plain_passes
