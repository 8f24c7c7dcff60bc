import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from callboard.testing import ScriptedModel
from tests.service.harness import RESPONSES, serving
from tests.service.test_chat import CALL, Add

pytestmark = pytest.mark.anyio

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": "Add", "parameters": Add.model_json_schema(), "strict": True}]
EVERYTHING = {"tools": TOOLS, "reasoning": {"effort": "high"}}


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


async def test_events_fit_openais_types_and_build_the_whole_response():
    async with serving(ScriptedModel(f"hmm</think>Adding.{CALL}{CALL}")) as service:
        whole = (await service.ask(RESPONSES, **EVERYTHING)).json()
        raw = await service.events(RESPONSES, **EVERYTHING)
    response, events = Response.model_validate(whole), list(map(EVENT.validate_python, raw))
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert [item.type for item in response.output] == kinds
    assert (response.output[0].content[0].text, response.output_text) == ("hmm", "Adding.")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert without_ids(raw[-1]["response"]["output"]) == without_ids(whole["output"])
    joined = [
        "".join(e["delta"] for e in raw if "delta" in e and e["output_index"] == i)
        for i in range(4)
    ]
    assert joined == ["hmm", "Adding.", *['{"a": 1, "b": 2}'] * 2]


@pytest.mark.parametrize("interval", [1, 7, 45])
async def test_text_after_a_call_does_not_split_the_call(interval):
    async with serving(ScriptedModel(f"{CALL}Done.")) as service:
        events = await service.events(RESPONSES, tools=TOOLS, stream_interval=interval)
    call, message = events[-1]["response"]["output"]
    assert (call["arguments"], message["content"][0]["text"]) == ('{"a": 1, "b": 2}', "Done.")


async def test_output_goes_back_in_as_one_assistants_turn():
    model = ScriptedModel(f"hmm</think>Adding.{CALL}", "</think>3")
    async with serving(model) as service:
        asked = {"model": "scripted", "instructions": "Be brief.", **EVERYTHING}
        history = [{"role": "user", "content": [{"type": "input_text", "text": "1+2?"}]}]
        async with service.client.responses.stream(**asked, input=history) as stream:
            history += (await stream.get_final_response()).output
        history += [{"type": "function_call_output", "call_id": history[-1].call_id, "output": "3"}]
        assert (await service.client.responses.create(**asked, input=history)).output_text == "3"
    assert model.prompts[1].split("<|start|>")[2:] == [
        "system\nBe brief.<|end|>",
        "user\n1+2?<|end|>",
        f"assistant\nAdding.{CALL}<|end|>",
        "tool\n3<|end|>",
        "assistant\n<think>",
    ]


async def test_parse_helper():
    async with serving(ScriptedModel('{"a": 1, "b": 2}')) as service:
        response = await service.client.responses.parse(
            model="scripted", input="hi", text_format=Add
        )
    assert response.output_parsed == Add(a=1, b=2)


async def test_a_cut_response_is_incomplete_and_has_logprobs():
    async with serving(ScriptedModel()) as service:
        events = await service.events(RESPONSES, max_output_tokens=3, top_logprobs=2)
    last = EVENT.validate_python(events[-1])
    assert (last.type, last.response.output_text) == ("response.incomplete", "Hel")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [entry.token for entry in last.response.output[0].content[0].logprobs] == [*"Hel"]
