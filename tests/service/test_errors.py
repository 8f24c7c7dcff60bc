import json

import anyio
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from callboard.testing import NOT_FINITE, ScriptedModel
from tests.service.harness import (
    ASKS,
    CHAT,
    COMPLETIONS,
    ENDLESS,
    OLD_API,
    RESPONSES,
    error_of,
    serving,
)
from tests.support import assert_clean, until, user

pytestmark = pytest.mark.anyio

ADMIN = {"authorization": "Bearer admin"}
AS_JSON = {"content-type": "application/json"}
REFUSED = {
    CHAT: [
        {"temperature": "hot"},
        {"temprature": 1},
        {"stream": "yes"},
        {"messages": []},
        {"messages": [1, 2]},
        {"messages": [{"role": "assistant", "content": "", "audio": {"id": "a"}}]},
        {"logits_processor": "os.system"},
        {"adapter": "/tmp/adapter"},
        {"logit_bias": {"word": 1}},
        {"logit_bias": {"4096": 1}},
        {"stop_token_ids": [-1]},
        {"window": {"budget": 64}},
        {"window": "wide"},
        {"cache_salt": 1},
        {"prompt_logprobs_from": 0},
        {"max_completion_tokens": -1},
        {"top_logprobs": 2},
        {"top_logprobs": 99, "logprobs": True},
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}},
        {"reasoning_effort": "extreme"},
        {"thinking": False, "reasoning_effort": "high"},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}},
        {"stream_options": {"include_obfuscation": True}},
        {"store": True},
        {"modalities": ["audio"]},
        {"audio": {"voice": "alloy"}},
        {"prediction": {"type": "content", "content": "x"}},
        {"functions": [{"name": "f"}]},
        {"web_search_options": {}},
        {"service_tier": "priority"},
        {"verbosity": "low"},
        {"n": 257},
        {"stop": ["x"] * 257},
    ],
    COMPLETIONS: [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [4096]},
        {"prompt": [True]},
        {"prompt": user("hi")},
        {"prompt": "x" * 9000},
        {"prompt": ["x"] * 513, "n": 2},
        {"prompt": ["x"] * 1000, "allowed_token_ids": [1] * 5000},
        {"echo": True, "prompt": "x" * 1000, "n": 256, "logprobs": 20},
        {"suffix": "end"},
        {"best_of": 2},
        {"logprobs": True},
    ],
    RESPONSES: [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"truncation": "auto"},
        {"n": 2},
        {"include": ["web_search_call.results"]},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": user([{"type": "input_file", "filename": "a.pdf"}])},
        {"reasoning": {"summary": "detailed"}},
        {"text": {"format": {"type": "json_schema"}}},
        {"max_output_tokens": -1},
        {"max_tool_calls": 1},
    ],
}


@pytest.mark.parametrize("route", ASKS)
async def test_what_cannot_be_honoured_is_refused_by_name_before_any_event(route):
    async with serving(ScriptedModel()) as service:
        for fields in REFUSED[route]:
            name = next(iter(fields))
            error = error_of(await service.ask(route, **{"stream": True} | fields), 400)
            assert error["param"] == name, error
            assert name in error["message"]
        await assert_clean(service.runtime)


@pytest.mark.parametrize("route", ASKS)
async def test_no_value_of_the_wrong_type_is_a_server_error(route):
    names = {name for rows in REFUSED.values() for row in rows for name in row}
    names |= {"model", "metadata", "instructions", "seed", "label", "json_schema", "regex"}
    odd = (-1, "\ud800", [[]], {"type": []}, [{"type": {}, "role": "user", "content": "\ud800"}])
    async with serving(ScriptedModel("")) as service:
        for name in sorted(names):
            for value in odd:
                body = json.dumps({"max_tokens": 1} | ASKS[route] | {name: value})
                response = await service.http.post(route, content=body, headers=AS_JSON)
                assert response.status_code in (200, 400, 404), body


async def test_unknown_models_routes_and_methods():
    async with serving(ScriptedModel(), model_name="org/name") as service:
        assert (await service.http.get("/v1/models/org/name")).json()["id"] == "org/name"
        assert error_of(await service.ask(CHAT, model="gpt"), 404)["code"] == "model_not_found"
        error_of(await service.http.post("/v1/embeddings", json={}), 404)
        error_of(await service.http.get(CHAT), 405)


async def test_a_full_queue_is_429():
    model = ScriptedModel(manual=True)
    async with (
        serving(model, {"max_running": 1, "max_waiting": 0}) as service,
        service.runtime.stream("occupant"),
    ):
        for route in ASKS:
            response = await service.ask(route, stream=True)
            assert error_of(response, 429)["type"] == "rate_limit_error"
            assert response.headers["retry-after"] == "1"


async def test_a_timeout_in_the_queue_has_a_status_even_when_streamed():
    async with serving(ScriptedModel(manual=True)) as service:
        response = await service.ask(CHAT, stream=True, timeout=0.01)
    assert error_of(response, 503)["code"] == "aborted_522"
    assert response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("route", ASKS)
@OLD_API
async def test_an_abort_in_mid_stream_is_an_error_and_never_a_finish(route):
    async with serving(ScriptedModel(["a", "b", NOT_FINITE])) as service:
        events = await service.events(route)
        assert error_of(await service.ask(route), 500)["code"] == "aborted_523"
        client = service.client
        api = {CHAT: client.chat.completions, COMPLETIONS: client.completions}.get(route)
        stream = await (api or client.responses).create(
            model="scripted", stream=True, **ASKS[route]
        )
        with pytest.raises(openai.APIError) as raised:
            [event async for event in stream]
    assert raised.value.code == "aborted_523"
    if route == RESPONSES:
        assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    else:
        assert "error" in events[-1]
        assert {event["choices"][0]["finish_reason"] for event in events[:-1]} == {None}


@pytest.mark.parametrize("stream", [False, True])
async def test_constraints_that_leave_no_token_are_the_callers_fault(stream):
    async with serving(ScriptedModel()) as service:
        response = await service.ask(CHAT, stream=stream, regex="a", allowed_token_ids=[49])
    assert "no token" in error_of(response, 400)["message"]


async def test_health_tells_of_a_failed_engine_until_a_reset():
    model = ScriptedModel()
    async with serving(model, admin_key="admin") as service:
        assert (await service.http.get("/health")).status_code == 200
        model.fail_ticks(RuntimeError("/private/path"), times=4)
        for _ in ("the request that it fails under", "a later one"):
            response = await service.ask(CHAT, stream=True)
            assert error_of(response, 503)["code"] == "engine_failed"
            assert "private" not in response.text
        error_of(await service.http.get("/health"), 503)
        assert "callboard_healthy 0.0" in (await service.http.get("/metrics")).text
        await service.http.post("/admin/reset", headers=ADMIN)
        assert (await service.http.get("/health")).status_code == 200
        assert (await service.ask(CHAT)).status_code == 200


async def test_an_admin_can_abort_hold_and_resume():
    statuses = []

    async def ask(**fields):
        statuses.append((await service.ask(CHAT, **fields)).status_code)

    model = ScriptedModel(tick_seconds=0.002)
    async with serving(model, admin_key="admin") as service, anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: ask(**ENDLESS))
        await until(lambda: service.runtime.statistics().running)
        error_of(await service.http.post("/admin/pause", json={"mode": "x"}, headers=ADMIN), 400)
        await service.http.post("/admin/pause", json={"mode": "abort"}, headers=ADMIN)
        await until(lambda: statuses)
        tasks.start_soon(ask)
        await until(lambda: service.runtime.statistics().waiting)
        assert statuses == [503]
        await service.http.post("/admin/resume", headers=ADMIN)
    assert statuses == [503, 200]


async def test_metrics_count_what_happened():
    async with serving(ScriptedModel("abc")) as service:
        await service.ask(COMPLETIONS)
        await service.events(COMPLETIONS)
        await service.ask(COMPLETIONS, n=0)
        text = (await service.http.get("/metrics")).text
    samples = {
        (sample.name.removeprefix("callboard_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["http_responses_total", COMPLETIONS, "200"] == 2
    assert samples["http_responses_total", COMPLETIONS, "400"] == 1
    assert samples["usage_tokens_total", "output"] == samples["tokens_generated_total",] == 8
    assert samples["first_token_seconds_count",] == 2
    assert samples["running",] == 0
