import json

import anyio
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from callboard.testing import ScriptedModel
from tests.service.harness import CHAT, LOCAL_ONLY, OLD_API, client_settings, error_of, serving
from tests.support import user

pytestmark = pytest.mark.anyio

HI = {"model": "scripted", "messages": user("hi")}
CALL = '<tool_call>{"name": "Add", "arguments": {"a": 1, "b": 2}}</tool_call>'


class Add(pydantic.BaseModel):
    a: int
    b: int


TOOLS = [openai.pydantic_function_tool(Add)]


async def test_whole_and_streamed_answers_fit_openais_types_and_agree():
    async with serving(ScriptedModel("a", "four", "ninebytes")) as service:
        fields = {"n": 3, "logprobs": True, "top_logprobs": 2}
        whole = ChatCompletion.model_validate((await service.ask(CHAT, **fields)).json())
        *events, done = await service.events(CHAT, **fields)
    chunks = [ChatCompletionChunk.model_validate(event) for event in events]
    assert done == "[DONE]"
    assert len({chunk.id for chunk in chunks}) == 1
    assert [choice.message.content for choice in whole.choices] == ["a", "four", "ninebytes"]
    assert whole.usage.completion_tokens == 2 + 5 + 10
    assert whole.usage.prompt_tokens == len("_user\nhi__assistant\n")
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert [p.delta.role for p in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + ["stop"]
        assert "".join(p.delta.content or "" for p in parts) == choice.message.content
        entries = [entry for p in parts if p.logprobs for entry in p.logprobs.content]
        assert entries == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in entries} == {2}


async def test_async_parse_and_stream_helpers():
    async with serving(ScriptedModel('{"a": 1, "b": 2}')) as service:
        chat = service.client.chat.completions
        parsed = await chat.parse(**HI, response_format=Add)
        async with chat.stream(**HI, response_format=Add) as stream:
            streamed = await stream.get_final_completion()
    assert parsed.choices[0].message.parsed == streamed.choices[0].message.parsed == Add(a=1, b=2)


@OLD_API
async def test_the_sync_client_on_every_route():
    def use(port):
        http = openai.DefaultHttpxClient(**LOCAL_ONLY)
        with openai.OpenAI(**client_settings(port), http_client=http) as client:
            [model] = client.models.list()
            assert client.models.retrieve(model.id).id == "scripted"
            chat, asked = client.chat.completions, {"model": model.id, "input": "hi"}
            yield chat.parse(**HI, response_format=Add).choices[0].message.parsed
            with chat.stream(**HI, response_format=Add) as stream:
                yield stream.get_final_completion().choices[0].message.parsed
            yield client.responses.parse(**asked, text_format=Add).output_parsed
            with client.responses.stream(**asked, text_format=Add) as stream:
                yield stream.get_final_response().output_parsed
            chunks = client.completions.create(model=model.id, prompt="hi", stream=True)
            yield Add.model_validate_json("".join(chunk.choices[0].text for chunk in chunks))

    async with serving(ScriptedModel('{"a": 1, "b": 2}')) as service:
        assert await anyio.to_thread.run_sync(list, use(service.port)) == [Add(a=1, b=2)] * 5


async def test_response_format_constrains_the_model():
    brief = {"max_tokens": 1, "thinking": False}
    async with serving(ScriptedModel("not JSON")) as service:
        response = await service.ask(CHAT, response_format={"type": "json_object"}, **brief)
        plain = await service.ask(CHAT, response_format={"type": "text"}, **brief)
    assert response.json()["choices"][0]["message"]["content"] == "{"
    assert plain.json()["choices"][0]["message"]["content"] == "n"


async def test_a_tool_call_goes_out_as_a_string_and_comes_back_as_an_object():
    model = ScriptedModel(CALL + CALL)
    async with serving(model) as service:
        chat = service.client.chat.completions
        [choice] = (await chat.create(**HI, tools=TOOLS)).choices
        async with chat.stream(**HI, tools=TOOLS) as stream:
            [streamed] = (await stream.get_final_completion()).choices
        model.script("3")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "3"}
        await chat.create(
            model="scripted", messages=[*user("hi"), choice.message, result], tools=TOOLS
        )
    assert (choice.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert choice.message.content is None
    for message in (choice.message, streamed.message):
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("Add", '{"a": 1, "b": 2}')] * 2
        assert len({call.id for call in message.tool_calls}) == 2
    assert '"arguments": {"a": 1, "b": 2}' in model.prompts[-1]


async def test_parallel_tool_calls_false_allows_one_call():
    async with serving(ScriptedModel(CALL + CALL)) as service:
        completion = await service.client.chat.completions.create(
            **HI, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
        )
    assert len(completion.choices[0].message.tool_calls) == 1


async def test_a_call_cut_short_ends_with_length():
    async with serving(ScriptedModel(CALL)) as service:
        [choice] = (await service.ask(CHAT, tools=TOOLS, max_tokens=46)).json()["choices"]
    assert choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "length"


async def test_reasoning_comes_apart_from_the_answer():
    model = ScriptedModel("hmm</think>yes")
    async with serving(model) as service:
        whole = (await service.ask(CHAT, reasoning_effort="high")).json()
        events = await service.events(CHAT, reasoning_effort="high")
        await service.ask(CHAT, reasoning_effort="none")
        low = (await service.ask(CHAT, reasoning_effort="low")).json()
    message, deltas = (
        whole["choices"][0]["message"],
        [e["choices"][0]["delta"] for e in events[:-1]],
    )
    assert (message["reasoning_content"], message["content"]) == ("hmm", "yes")
    assert 3 <= whole["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 11
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "hmm"
    assert model.prompts[2].endswith("<think></think>")
    assert low["options"]["reasoning_budget"] == 1024


async def test_text_parts_run_as_plain_strings_and_an_image_is_refused():
    model, roles = ScriptedModel(), ("system", "user", "tool")
    async with serving(model) as service:
        for content in ("hi", [{"type": "text", "text": "hi"}]):
            await service.ask(CHAT, messages=[{"role": r, "content": content} for r in roles])
        await service.ask(CHAT, messages=[{"role": "developer", "content": "hi"}])
        image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
        error = error_of(await service.ask(CHAT, messages=image), 400)
    assert model.prompts[0] == model.prompts[1]
    assert model.prompts[2].startswith("<|start|>system\nhi")
    assert "image_url" in error["message"]
    assert error["param"] == "messages"


@pytest.mark.parametrize("older", [{}, {"max_tokens": 9}, {"max_tokens": 1}])
async def test_max_completion_tokens_wins(older):
    async with serving(ScriptedModel("a long answer")) as service:
        answer = await service.client.chat.completions.create(
            **HI, max_completion_tokens=3, **older
        )
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (3, "length")


async def test_only_include_usage_adds_a_last_chunk():
    async with serving(ScriptedModel()) as service:
        for options in (None, {"include_usage": False}):
            *chunks, _ = await service.events(CHAT, stream_options=options)
            assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
        *chunks, last, done = await service.events(CHAT, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"], done) == ([], 7, "[DONE]")


async def test_logprobs_have_each_tokens_true_bytes():
    async with serving(ScriptedModel("🦊")) as service:
        [whole] = (await service.ask(CHAT, logprobs=True)).json()["choices"]
        [cut] = (await service.ask(CHAT, logprobs=True, max_tokens=2)).json()["choices"]
    assert whole["message"]["content"] == "🦊"
    assert [e["bytes"] for e in whole["logprobs"]["content"][:4]] == [[b] for b in "🦊".encode()]
    assert [e["token"] for e in cut["logprobs"]["content"]] == ["bytes:\\xf0", "bytes:\\x9f"]


async def test_model_text_cannot_forge_an_event():
    text = 'a\n\ndata: [DONE]\r\n\r\n\u2028"'
    async with serving(ScriptedModel([text])) as service:
        stream = await service.client.chat.completions.create(**HI, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == text


async def test_other_options_are_extra_fields():
    async with serving(ScriptedModel("abc")) as service:

        async def text(**options):
            answer = await service.client.chat.completions.create(**HI, extra_body=options)
            return answer.choices[0].message.content

        assert await text(regex="xyz", thinking=False) == "xyz"
        assert await text(stop_token_ids=[ord("c")]) == "ab"
        assert await text(window={"budget": 64}, max_tokens=2) == "ab"
        assert await text(user="ann", metadata={"a": "b"}, store=False, audio=None) == "abc"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_top_logprobs_are_json_under_a_filter_that_leaves_one_token(tiny_model):
    def refuse(constant):
        raise AssertionError(constant)

    async with serving(tiny_model) as service:
        for narrow in ({"top_k": 1}, {"regex": "a"}, {"logit_bias": {"97": 100}}):
            response = await service.ask(
                CHAT, logprobs=True, top_logprobs=5, max_tokens=1, **narrow
            )
            [choice] = json.loads(response.text, parse_constant=refuse)["choices"]
            assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 5
    assert choice["message"]["content"] == "a"
