import dataclasses
import json
import re
import threading
from types import MappingProxyType

import anyio
import llguidance
import pydantic
import pytest

import callboard
from callboard.testing import ScriptedModel
from tests.structured.kit import BOOLEAN, FixedDrafter, closed, reply_to
from tests.support import assert_clean, gather

pytestmark = pytest.mark.anyio
both_loops = pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
EOS = 257


@both_loops
@pytest.mark.parametrize(
    ("options", "script", "text"),
    [
        ({"json_object": True}, '{"a": [1, {}]} and more', '{"a": [1, {}]}'),
        ({"json_schema": BOOLEAN}, "maybe", "false"),
        ({"json_schema": '{"const": 7}'}, "8", "7"),
        ({"json_schema": MappingProxyType({"const": MappingProxyType({})})}, "x", "{}"),
        ({"regex": "[0-9]{3}"}, "4x2999", "402"),
        ({"regex": r"^a/b\n$"}, "a/b\nc", "a/b\n"),
        ({"regex": r"\d"}, "٣", "0"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))))", "((x))"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, "a7bc", "a7b"),
    ],
)
async def test_a_grammars_end_ends_the_request(options, script, text, anyio_backend):
    choice = (await reply_to(script, prompt="?", **options)).choices[0]
    assert (choice.text, choice.finish_reason, choice.matched) == (text, "stop", None)
    assert choice.token_ids == list(text.encode())


class Point(pydantic.BaseModel):
    x: int


@dataclasses.dataclass
class PlainPoint:
    x: int


@pytest.mark.parametrize("kind", [Point, PlainPoint])
async def test_a_class_stands_for_its_schema(kind):
    assert (await reply_to('{"y":4}', json_schema=kind)).text == '{"x":4}'


@pytest.mark.parametrize("schema", [{}, {"x-guidance": {"whitespace_pattern": " +"}}])
async def test_whitespace_between_json_tokens_is_bounded(schema, tiny_model):
    async with callboard.open_runtime(tiny_model) as runtime:
        schema = closed(a={"const": [1, 2]}) | schema
        result = await runtime.generate(
            "?", json_schema=schema, logit_bias={32: 99}, max_tokens=200
        )
    assert result.text == (" " * 8).join(["{", '"a"', ":", "[", "1", ",", "2", "]", "}"])


@pytest.mark.parametrize(
    ("options", "script", "text", "reason", "matched"),
    [
        ({"regex": "a*"}, "", "", "stop", EOS),
        ({"regex": "a{0}", "ignore_eos": True}, "aa", "", "stop", None),
        ({"regex": "a+"}, "aa", "aa", "stop", EOS),
        ({"regex": "a{3,}"}, "a", "aaa", "stop", EOS),
        ({"regex": "a+", "min_tokens": 3}, "a", "aaa", "stop", EOS),
        ({"regex": "ab", "min_tokens": 5}, "ab", "ab", "stop", None),
        ({"regex": "a+", "ignore_eos": True, "max_tokens": 4}, "a", "aaaa", "length", None),
        ({"regex": "ab", "ignore_eos": True}, "ab", "ab", "stop", None),
        ({"regex": "ab", "max_tokens": 2}, "ab", "ab", "stop", None),
        ({"regex": "ab", "stop": "b"}, "ab", "ab", "stop", None),
        ({"regex": "abc", "stop": "b"}, "abc", "a", "stop", "b"),
        ({"regex": "a{2,}", "stop_token_ids": [59]}, "a;;", "aa", "stop", 59),
        ({"regex": "a;", "stop_token_ids": [59]}, "a;", "a;", "stop", None),
        ({"regex": "[a;]+", "stop_token_ids": [59], "min_tokens": 2}, ";;;", "aa", "stop", 59),
        ({"regex": "[a-c]{2}", "allowed_token_ids": [98, 100]}, "ad", "bb", "stop", None),
        ({"regex": "[ab]{2}", "bad_words": ["aa"]}, "aa", "ab", "stop", None),
    ],
)
async def test_constraints_meet_the_other_options(options, script, text, reason, matched):
    choice = (await reply_to(script, prompt="?", **options)).choices[0]
    assert (choice.text, choice.finish_reason, choice.matched) == (text, reason, matched)


async def test_options_that_leave_no_token_abort_the_request():
    with pytest.raises(callboard.Aborted) as raised:
        await reply_to("ab", regex="ab", allowed_token_ids=[97])
    assert (raised.value.partial.text, raised.value.code) == ("a", 522)
    assert isinstance(raised.value.__cause__, callboard.InvalidRequest)


async def test_each_choice_follows_the_grammar_by_itself():
    model = ScriptedModel("a.", "aaa.", "x.")
    async with callboard.open_runtime(model) as runtime:
        result = await runtime.generate("?", regex=r"[a-c]+\.", n=3)
    assert [choice.text for choice in result.choices] == ["a.", "aaa.", "a."]


@pytest.mark.parametrize(
    ("drafts", "accepted"), [([*b"4x2"], 1), ([*b"412", EOS, *b"9"], 2)], ids=["illegal", "long"]
)
async def test_a_grammar_follows_accepted_drafts_only(drafts, accepted, monkeypatch):
    FixedDrafter(lambda sequence, drawn: [] if drawn else drafts).install(monkeypatch)
    result = await reply_to("4129", prompt=[1], regex="[0-9]{3}")
    assert (result.text, result.token_ids, result.finish_reason) == ("412", [*b"412"], "stop")
    assert (result.usage.draft_rounds, result.usage.accepted_tokens) == (1, accepted)


async def test_a_rejected_draft_may_lead_into_a_dead_end(monkeypatch):
    FixedDrafter(lambda sequence, drawn: b"" if drawn else b"xx").install(monkeypatch)
    grammar = 'start: "ab" | "x" never\nnever: never "y"'
    assert (await reply_to("ab", prompt=[1], grammar=grammar)).text == "ab"
    with pytest.raises(callboard.Aborted):
        await reply_to("xy", prompt=[1], grammar=grammar)


def chain_of_references(length):
    links = {f"d{i}": closed(a={"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": BOOLEAN}, "$ref": "#/$defs/d0"}


def chain_of_rules(length):
    links = "".join(f'R{i}: "a" R{i + 1}?\n' for i in range(length))
    return f'start: R0\n{links}R{length}: "b"'


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def containing_itself():
    schema = {}
    schema["items"] = schema
    return schema


def flags(count):
    return {f"p{i}": BOOLEAN for i in range(count)}


TANGLE = {"allOf": [{"pattern": f"a{i}"} for i in range(20)]}
REFUSALS = [
    ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ("json_schema", {"not": BOOLEAN, "x-guidance": {"lenient": True}}, "not"),
    *(
        ("json_schema", {keyword: {}}, keyword)
        for keyword in ("if", "contains", "propertyNames", "dependentSchemas", "unevaluatedItems")
    ),
    ("json_schema", {"$dynamicRef": "#a"}, "$dynamicRef"),
    ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ("json_schema", {"type": "string", "format": "sonnet"}, "sonnet"),
    ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
    ("json_schema", {"$ref": "other.json"}, "other.json"),
    ("json_schema", {"$ref": "#"}, "nothing can match"),
    ("json_schema", {"const": float("nan")}, "JSON"),
    ("json_schema", {"const": {1, 2}}, "a set"),
    ("json_schema", {"const": "\ud800"}, ""),
    ("json_schema", {"const": "x" * 2**18}, "larger than"),
    ("json_schema", containing_itself(), "larger than"),
    ("json_schema", nested(500), "recursion"),
    ("json_schema", chain_of_references(1500), "too many"),
    ("json_schema", {"properties": flags(3000)}, "optional properties"),
    ("json_schema", TANGLE, "intersect"),
    ("json_schema", "{", "valid JSON"),
    ("regex", "(", "unclosed"),
    ("regex", "(?=a)a", "look-around"),
    ("regex", "a\\", "backslash"),
    ("regex", "\ud800", ""),
    ("regex", "(" * 9000 + ")" * 9000, ""),
    ("regex", "a?" * 2**18, "larger than"),
    ("grammar", "start: missing", "missing"),
    ("grammar", "just words", "neither"),
    ("grammar", "start: a\na[temperature=2]: /x/", "temperature"),
    ("grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "in full"),
    ("grammar", f"start: %json {json.dumps(TANGLE)}", "intersect"),
    ("grammar", "start: A\nA: " + " & ".join(f"/.*a{i}.*/" for i in range(20)), "intersect"),
    ("grammar", chain_of_rules(9000), "rules"),
]


@pytest.mark.parametrize(
    ("option", "value", "reason"), REFUSALS, ids=[f"{o}-{r}" for o, _, r in REFUSALS]
)
async def test_a_bad_constraint_is_refused_by_name_and_never_runs(option, value, reason):
    async with callboard.open_runtime(ScriptedModel()) as runtime:
        with pytest.raises(callboard.InvalidRequest, match=f"(?s)^{option}.*{re.escape(reason)}"):
            await runtime.generate("?", **{option: value})
        assert runtime.statistics().forward_passes == 0
        await assert_clean(runtime)


WIDE_SCHEMAS = [
    ({"properties": flags(1000)}, '{"p0":true,"p500":false,"p999":true}'),
    (closed(**flags(3000)), '{"p0":true,"p1":false,"p2":true,"p3":true'),
    (closed(a={"enum": list(range(20_000))}), '{"a":19999}'),
    (closed(a={"enum": [f"w{i * 7919}" for i in range(15_000)]}), '{"a":"w7919"}'),
    (closed(a={"enum": [[i] for i in range(10_000)]}), '{"a":[9999]}'),
    (closed(a={"anyOf": [{"required": [f"p{i}"]} for i in range(3000)]}), '{"a":{"p2999":1}}'),
]


@pytest.mark.parametrize(("schema", "answer"), WIDE_SCHEMAS, ids=[a for _, a in WIDE_SCHEMAS])
async def test_a_wide_schema_that_is_let_in_does_not_fail_midway(schema, answer):
    assert (await reply_to(answer, json_schema=schema, max_tokens=len(answer))).text == answer


async def test_two_constraints_are_refused():
    with pytest.raises(callboard.InvalidRequest, match="json_object and regex"):
        await reply_to("", json_object=True, regex="a")


@pytest.mark.parametrize(
    "options", [{"json_schema": chain_of_references(235)}, {"grammar": chain_of_rules(1190)}]
)
async def test_the_longest_chains_that_pass_fit_a_threads_stack(options, tiny_model):
    async with callboard.open_runtime(tiny_model) as runtime:
        assert (await runtime.generate("?", max_tokens=1, **options)).text in ("{", "a")


@both_loops
async def test_a_constraint_compiles_once_and_holds_nobody_up(
    tiny_model, monkeypatch, anyio_backend
):
    compile_, compiles, may_finish = llguidance.LLMatcher, [], threading.Event()

    def slow_compile(*arguments, **keywords):
        compiles.append(threading.current_thread())
        assert may_finish.wait(30)
        return compile_(*arguments, **keywords)

    async def neighbour():
        while not compiles:
            await anyio.lowlevel.checkpoint()
        await runtime.generate("?", max_tokens=3)
        may_finish.set()

    monkeypatch.setattr(llguidance, "LLMatcher", slow_compile)
    async with callboard.open_runtime(tiny_model) as runtime:
        first, _ = await gather(runtime.generate([1], regex=anyio_backend), neighbour())
        second = await runtime.generate([2], regex=anyio_backend)
    assert first.text == second.text == anyio_backend
    assert len(compiles) == 1
