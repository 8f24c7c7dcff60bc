"""Whatever a body holds, its answer is whole, well formed, and no fault of the server's."""

import json
from collections import Counter

import anyio
import httpx
import pytest

import callboard
from callboard.asgi import create_app
from callboard.testing import ScriptedModel
from tests.mutation import rounds
from tests.samples import CONVERSATION, FUNCTION, OPTIONS, SCHEMA, odd_bytes, odd_request
from tests.service.harness import ASKS, CHAT, COMPLETIONS, RESPONSES, events_in
from tests.support import assert_clean

pytestmark = pytest.mark.anyio

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "hi"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
    {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "c"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
]
OWN_FIELDS = {
    CHAT: [
        {"messages": CONVERSATION, "tools": TOOLS, "tool_choice": TOOLS[0]},
        {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 4, "metadata": {"a": "b"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"reasoning_effort": "low", "model": "scripted", "modalities": ["text"]},
    ],
    COMPLETIONS: [
        {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "max_tokens": 0},
        {"prompt": [1], "n": 2, "best_of": 2, "response_format": {"type": "json_object"}},
    ],
    RESPONSES: [
        {"input": ITEMS, "tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
        {"instructions": "Be brief.", "top_logprobs": 1, "max_output_tokens": 3, "include": []},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"reasoning": {"effort": "low", "summary": "auto"}, "parallel_tool_calls": False},
    ],
}
SAMPLES = {
    route: [ASKS[route] | more | stream for more in own * 2 + OPTIONS for stream in ({}, STREAM)]
    for route, own in OWN_FIELDS.items()
} | {
    "/tokenize": [{"prompt": "hi"}, {"messages": CONVERSATION, "tools": TOOLS, "thinking": True}],
    "/detokenize": [{"tokens": [1, 257]}, {"tokens": [], "model": "scripted"}],
    "/admin/pause": [{"mode": "keep"}, {"mode": "wait"}, {"mode": "abort"}],
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def check(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        last = events_in(response.text)[-1]
        if last == "[DONE]" or last.get("type") in ("response.completed", "response.incomplete"):
            return
        error = next(event["error"] for event in events_in(response.text) if "error" in event)
    elif (error := response.json().get("error")) is None:
        assert response.status_code == 200
        return
    assert error["type"] == "invalid_request_error" or error["message"].startswith("the timeout"), (
        error
    )


@pytest.mark.parametrize("route", SAMPLES)
async def test_fuzz_bodies(route):
    model = ScriptedModel('Hi<tool_call>{"name": "f", "arguments": {"n": 1}}', context_length=400)
    headers = {"content-type": "application/json", "authorization": "Bearer admin"}
    statuses = Counter()
    async with callboard.open_runtime(model) as runtime:
        transport = httpx.ASGITransport(create_app(runtime, admin_key="admin"))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            for draws in rounds(150):
                fields = odd_request(draws, SAMPLES[route])
                if route in ASKS and fields.get("max_tokens") not in (0, 1, 2, 3):
                    fields["max_tokens"] = 12 if draws.random() < 0.9 else 60
                body = json.dumps(fields).encode()
                body = odd_bytes(draws, body) if draws.random() < 0.15 else body
                try:
                    with anyio.fail_after(60):
                        response = await http.post(route, content=body, headers=headers)
                    check(response)
                except Exception as error:
                    error.add_note(f"The body was {body[:2000]}")
                    raise
                statuses[response.status_code] += 1
                runtime.resume()
        await assert_clean(runtime)
    assert min(statuses[200], statuses[400]) > statuses.total() / 10
