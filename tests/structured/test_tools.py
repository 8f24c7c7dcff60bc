import json

import attrs
import jsonschema
import pytest

import callboard
from callboard.testing import ScriptedModel
from callboard.testing.vocabulary import CHAT_TEMPLATE
from callboard_runtime.text.tools import CallSyntax
from tests.structured.kit import (
    LLAMA_TEMPLATE,
    QUESTION,
    TAGGED_TEMPLATE,
    TOOLS,
    WIDE_TOOL,
    calls_of,
    closed,
    hermes_call,
    llama_call,
    reply_to,
    tagged_call,
)
from tests.support import deltas_of, read_events

pytestmark = pytest.mark.anyio
both_formats = pytest.mark.parametrize(
    ("template", "call"),
    [(CHAT_TEMPLATE, hermes_call), (LLAMA_TEMPLATE, llama_call)],
    ids=["hermes", "llama"],
)
COUNT = ("count", '{"n":3}')


@both_formats
@pytest.mark.parametrize(
    "wanted",
    [COUNT, ("count_all", "{}"), ("say", '{"s":"</tool_call>"}'), ("say", r'{"s":"é}\"{\\"}')],
)
async def test_a_call_is_the_same_however_it_is_split(template, call, wanted):
    data = call(*wanted).encode()
    scripts = [[data], list(data), *([data[:i], data[i:]] for i in range(1, len(data)))]
    async with callboard.open_runtime(ScriptedModel(*scripts, chat_template=template)) as runtime:
        for script in scripts:
            async with runtime.stream(QUESTION, tools=TOOLS, max_tokens=200) as request:
                deltas = deltas_of(await read_events(request))
                result = await request.result()
            assert len(result.token_ids) <= len(script) + 1
            assert (calls_of(result), result.text, result.finish_reason) == ([wanted], "", "stop")
            fragments = [fragment for delta in deltas for fragment in delta.tool_calls]
            assert "".join(fragment.arguments for fragment in fragments) == wanted[1]
            assert {(f.index, f.id, f.name) for f in fragments} == {
                (0, result.tool_calls[0].id, wanted[0])
            }


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_arguments_stream_before_the_call_is_whole(anyio_backend):
    first, colon, rest = hermes_call(*COUNT).rpartition(":")
    model = ScriptedModel([first, colon, rest], manual=True)
    async with (
        callboard.open_runtime(model) as runtime,
        runtime.stream(QUESTION, tools=TOOLS) as request,
    ):
        await model.step(2)
        (fragment,) = (await anext(aiter(request))).tool_calls
    assert (fragment.name, fragment.arguments) == ("count", '{"n":')


async def test_text_and_several_calls_share_an_answer():
    script = f"a < b.\n{hermes_call(*COUNT)}\n{hermes_call('count_all', '{}')}\n Done <tool"
    result = await reply_to(script, tools=TOOLS)
    assert result.text == "a < b.Done <tool"
    assert calls_of(result) == [COUNT, ("count_all", "{}")]
    assert len({call.id for call in result.tool_calls}) == 2


@both_formats
@pytest.mark.parametrize("text", ["", " Hello\n", '{"named": 1}', '{"nam', "<|py"])
async def test_an_answer_without_a_call_is_left_alone(template, call, text):
    result = await reply_to(text, template=template, tools=TOOLS)
    assert (result.text, result.tool_calls) == (text, [])


@both_formats
async def test_a_call_that_has_begun_follows_its_tools_schema(template, call):
    result = await reply_to(call("cXXXX", '{"x":y}'), template=template, tools=TOOLS)
    assert calls_of(result) == [("count", '{"n":0}')]


async def test_llamas_tag_begins_a_call():
    script = "<|python_tag|>" + llama_call(*COUNT)
    result = await reply_to(script, template=LLAMA_TEMPLATE, tools=TOOLS)
    assert (result.text, calls_of(result)) == ("", [COUNT])


@both_formats
async def test_calls_are_not_sought_in_reasoning(template, call):
    script = f"{call('wrong', '[]')}</think>\n\n{call(*COUNT)}"
    result = await reply_to(script, template=template, tools=TOOLS, thinking=True)
    assert (result.reasoning, result.text, calls_of(result)) == (call("wrong", "[]"), "", [COUNT])


@both_formats
async def test_tool_choice_none_makes_no_call(template, call):
    result = await reply_to(call(*COUNT), template=template, tools=TOOLS, tool_choice="none")
    assert (result.text, result.tool_calls) == (call(*COUNT), [])


@both_formats
@pytest.mark.parametrize(
    "choice", ["required", "say", {"type": "function", "function": {"name": "count_all"}}]
)
async def test_a_forced_call_is_valid_whatever_the_model_says(template, call, choice, tiny_model):
    chat = ScriptedModel(chat_template=template)._parts.chat
    model = callboard.Model(attrs.evolve(tiny_model._parts, chat=chat), tiny_model._network)
    options = {"tool_choice": choice, "thinking": False, "logit_bias": {257: 50}}
    async with callboard.open_runtime(model) as runtime:
        result = await runtime.generate(QUESTION, tools=TOOLS, n=8, seed=0, **options)
    schemas = {tool["name"]: tool.get("parameters", closed()) for tool in TOOLS}
    for each in result.choices:
        ((name, arguments),) = calls_of(each)
        assert (each.text, each.finish_reason) == ("", "stop")
        assert choice == "required" or name == result.options["tool_choice"]
        jsonschema.validate(json.loads(arguments), schemas[name])


async def test_a_named_tool_is_called_once_and_a_required_one_at_will():
    script = hermes_call(*COUNT) + "\n" + hermes_call(*COUNT)
    assert calls_of(await reply_to(script, tools=TOOLS, tool_choice="count")) == [COUNT]
    assert calls_of(await reply_to(script, tools=TOOLS, tool_choice="required")) == [COUNT] * 2


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_parallel_calls_can_be_ruled_out(choice):
    script = hermes_call(*COUNT) * 2
    result = await reply_to(script, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert (calls_of(result), result.text) == ([COUNT], "")


@pytest.mark.parametrize(
    ("template", "script"),
    [(CHAT_TEMPLATE, hermes_call(*COUNT)), (LLAMA_TEMPLATE, "<|python_tag|>" + llama_call(*COUNT))],
    ids=["hermes", "llama"],
)
async def test_beside_a_constraint_a_reply_is_an_answer_or_calls(template, script):
    options = {"template": template, "tools": TOOLS, "json_object": True}
    result = await reply_to(script, **options)
    assert (result.text, calls_of(result)) == ("", [COUNT])
    for answer in ('{"name": "<tool_call>"}', llama_call("count", "{}")):
        result = await reply_to(answer, **options)
        assert (result.text, result.tool_calls) == (answer, [])


async def test_whitespace_in_a_call_is_bounded(tiny_model):
    async with callboard.open_runtime(tiny_model) as runtime:
        result = await runtime.generate(
            QUESTION, tools=TOOLS, tool_choice="count", logit_bias={32: 99}, thinking=False
        )
        spelled = await runtime.detokenize(result.token_ids)
    assert result.finish_reason == "stop"
    assert " " * 8 in spelled
    assert " " * 9 not in spelled


async def test_parameters_may_refer_to_their_own_definitions():
    schema = closed(n={"$ref": "#/$defs/n"}) | {"$defs": {"n": {"const": 5}}}
    tools = [TOOLS[2], {"name": "count", "parameters": schema}]
    assert calls_of(await reply_to(hermes_call(*COUNT), tools=tools)) == [("count", '{"n":5}')]


async def test_a_call_that_is_cut_short_keeps_its_part():
    script = hermes_call(*COUNT)
    result = await reply_to(script, tools=TOOLS, max_tokens=script.index(":3"))
    assert (calls_of(result), result.finish_reason) == ([("count", '{"n"')], "length")


@pytest.mark.parametrize(
    ("script", "options", "text", "matched", "tokens"),
    [
        ("a\nb", {"stop": "\n"}, "a", "\n", 2),
        ("a <;", {"stop": "END"}, "a <;", 257, 5),
        ("E <;", {"stop": "E;", "stop_token_ids": [59]}, "E <", 59, 4),
        ("a <;", {"stop": "<;", "stop_token_ids": [59]}, "a ", "<;", 4),
        ("aE<", {"stop": "END", "max_tokens": 3}, "aE<", None, 3),
    ],
)
async def test_text_that_might_begin_a_call_still_meets_stop_strings(
    script, options, text, matched, tokens
):
    choice = (await reply_to(script, tools=TOOLS, **options)).choices[0]
    assert (choice.text, choice.matched, len(choice.token_ids)) == (text, matched, tokens)


async def test_a_call_goes_back_to_the_template_as_an_object():
    model = ScriptedModel(hermes_call(*COUNT), "Three.")
    async with callboard.open_runtime(model) as runtime:
        message = (await runtime.generate(QUESTION, tools=TOOLS)).choices[0].message
        (call,) = message["tool_calls"]
        assert call["function"]["arguments"] == COUNT[1]
        answer = {"role": "tool", "tool_call_id": call["id"], "content": "3"}
        await runtime.generate([*QUESTION, message | {"content": None}, answer], tools=TOOLS)
    assert '{"name": "count", "arguments": {"n": 3}}' in model.prompts[1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice='other'"),
        ({"tool_choice": "required"}, "tool_choice='required'"),
        ({"tools": [{"name": "f", "parameters": {"not": {}}}]}, "tools.*not"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "tools.*object"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "("}, "regex"),
        ({"tools": TOOLS, "template": "{{ messages[0].content }}"}, "tools.*scripted"),
    ],
)
async def test_bad_tools_are_refused_by_name(options, reason):
    with pytest.raises(callboard.InvalidRequest, match=reason):
        await reply_to("", **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, CallSyntax.HERMES),
        (LLAMA_TEMPLATE, CallSyntax.LLAMA3),
        ("{{ '<|start_header_id|>' + messages[0].content }}", None),
        ("{{ tools }} <tool_call><function=name><parameter=key>", CallSyntax.TAGGED),
        ("{{ tools }} <tool_call>name<arg_key>key</arg_key>", None),
        ("{{ tools }} <|start_header_id|> parameters <function=name>{...}</function>", None),
        ("{{ tools }} [TOOL_CALLS] parameters", None),
    ],
)
def test_only_known_formats_are_detected(template, expected):
    assert CallSyntax.of_template(template) is expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"text": "123"}, {}),
        ({"text": ""}, {}),
        ({"text": '\n "é"\\ </parameter></function></tool_call>\n', "maybe": "None yet"}, {}),
        ({"text": "None", "maybe": None, "unit": "None", "flag": False}, {}),
        ({"text": "True", "maybe": "null", "flag": "true"}, {"maybe": None, "flag": True}),
        ({"text": "a", "code": '"ab"', "a/b é": '["km"]'}, {"code": "ab", "a/b é": ["km"]}),
        ({"text": "a", "anything": '{"a": 1.5}'}, {"anything": {"a": 1.5}}),
    ],
)
async def test_tagged_parameters_arrive_as_json(written, meant):
    script = f"Look.\n\n{tagged_call('wide', written)}\n{tagged_call('count_all', {})}"
    result = await reply_to(script, template=TAGGED_TEMPLATE, tools=[*TOOLS, WIDE_TOOL])
    calls = [(name, json.loads(arguments)) for name, arguments in calls_of(result)]
    assert (result.text, calls) == ("Look.", [("wide", written | meant), ("count_all", {})])


async def test_a_tagged_call_goes_back_to_the_template_as_it_was_written():
    script = tagged_call("wide", {"text": "a\nb", "flag": True})
    model = ScriptedModel(script, chat_template=TAGGED_TEMPLATE)
    async with callboard.open_runtime(model) as runtime:
        result = await runtime.generate(QUESTION, tools=[WIDE_TOOL])
        await runtime.generate([*QUESTION, result.choices[0].message], max_tokens=1)
    assert script in model.prompts[1]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"minProperties": 1}, "minProperties"),
        (closed(**{"a>": {}}), "a>"),
        (closed(a=False), ""),
        (closed(a={"$ref": "#"}), "point into"),
    ],
)
async def test_what_tagged_parameters_cannot_keep_to_is_refused(schema, reason):
    with pytest.raises(callboard.InvalidRequest, match=f"tools.*{reason}"):
        await reply_to("", template=TAGGED_TEMPLATE, tools=[{"name": "f", "parameters": schema}])
