import pytest

import callboard
from tests.structured.kit import BOOLEAN, FixedDrafter, reply_to

pytestmark = pytest.mark.anyio
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("thinking", "script", "reasoning", "text"),
    [
        (None, "\n<think>\nHm, so.\n</think>\n\nYes.", "Hm, so.", "Yes."),
        (None, [" <th", "ink>a</thi", "nk> b"], "a", "b"),
        (None, " <thin ice", "", " <thin ice"),
        (None, "<thi", "", "<thi"),
        (None, "No <think>tag</think>", "", "No <think>tag</think>"),
        (True, "a </thin b</think>c</think>", "a </thin b", "c</think>"),
        (True, "never closed </th", "never closed </th", ""),
        (True, "a" + " " * 10 + "</think>" + " " * 10 + "b", "a  ", "  b"),
        (False, "<think>a</think>", "", "<think>a</think>"),
    ],
)
async def test_reasoning_arrives_apart_from_the_answer(thinking, script, reasoning, text):
    result = await reply_to(script, thinking=thinking)
    assert (result.reasoning, result.text) == (reasoning, text)


@pytest.mark.parametrize("drafting", [False, True])
@pytest.mark.parametrize(
    ("thinking", "script", "reasoning"),
    [
        (False, "tXXX and more", ""),
        (None, "tXXX and more", ""),
        (None, "<think>{not JSON</think>\ntXXX and more", "{not JSON"),
        (True, "{not JSON</think>\ntXXX and more", "{not JSON"),
        (True, ["{not JSON</th", "ink>\ntr", "X", "X", "!"], "{not JSON"),
    ],
)
async def test_a_constraint_binds_the_answer_only(
    thinking, script, reasoning, drafting, monkeypatch
):
    result = await reply_to(script, thinking=thinking, json_schema=BOOLEAN)
    if drafting:
        tokens = [*result.token_ids, 33]
        FixedDrafter(lambda sequence, drawn: tokens[drawn:]).install(monkeypatch)
        result = await reply_to(script, thinking=thinking, json_schema=BOOLEAN)
        assert result.usage.accepted_tokens >= len(result.token_ids) * 0.5
    assert (result.reasoning, result.text, result.finish_reason) == (reasoning, "true", "stop")


async def test_an_answer_keeps_the_whitespace_that_its_pattern_needs():
    assert (await reply_to("a</think> b", thinking=True, regex=" b")).text == " b"


async def test_a_constrained_reply_cannot_end_while_it_reasons():
    result = await reply_to("a", thinking=True, json_schema=BOOLEAN, max_tokens=9)
    assert result.finish_reason == "length"


async def test_stop_strings_are_not_sought_in_reasoning():
    result = await reply_to("a.b</think>c.d", thinking=True, stop=".")
    assert (result.reasoning, result.text) == ("a.b", "c")
    choice = (await reply_to("a <;", thinking=True, stop=";", stop_token_ids=[59])).choices[0]
    assert (choice.reasoning, choice.matched) == ("a <", 59)


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]"}])
@pytest.mark.parametrize(
    ("thinking", "script", "budget", "reasoning"),
    [
        (True, "abc########z", 3, "abc"),
        (True, "########z", 0, ""),
        (None, "<think>ab########z", 2, "ab"),
        (True, "ab</think>z", 50, "ab"),
        (None, "z", 0, ""),
        (True, "a🦊########z", 2, "a🦊"),
        (True, "a </t#####z", 5, "a"),
    ],
)
async def test_a_budget_closes_the_block(thinking, script, budget, reasoning, constraint):
    result = await reply_to(script, thinking=thinking, reasoning_budget=budget, **constraint)
    assert (result.reasoning, result.text) == (reasoning, "z")


async def test_a_budget_waits_only_so_long_for_a_character():
    result = await reply_to([b"\xf0"] * 12 + ["z"], thinking=True, reasoning_budget=1)
    assert (result.reasoning, result.text) == ("\ufffd" * 4, "z")


@pytest.mark.parametrize("options", [{"thinking": True}, {"reasoning_budget": 5}])
async def test_a_model_that_does_not_reason_is_refused_by_name(options):
    with pytest.raises(callboard.InvalidRequest, match=f"{min(options)}.*scripted"):
        await reply_to("", template=PLAIN_TEMPLATE, **options)
