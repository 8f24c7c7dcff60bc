import json
import tracemalloc

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import callboard
from callboard.asgi import create_app
from callboard.testing import ScriptedModel
from callboard.wire import MAX_DEPTH, parse_object
from tests.service.harness import CHAT, COMPLETIONS, connect, error_of, raw_post, serving

pytestmark = pytest.mark.anyio

AS_JSON = {"content-type": "application/json"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def cached_tokens(service, headers=None, **fields):
    response = await service.ask(COMPLETIONS, headers, prompt="secret " * 20, **fields)
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_with_a_key_every_route_but_health_needs_it():
    apps = []
    async with serving(
        ScriptedModel(), wrap=lambda app: apps.append(app) or app, api_keys="key", admin_key="admin"
    ) as service:
        for route in apps[0].routes:
            method = max(route.methods - {"HEAD"})
            for headers in ({}, bearer("k"), {"authorization": "Basic key"}):
                response = await service.http.request(method, route.path, headers=headers)
                assert response.status_code == (200 if route.path == "/health" else 401)
        assert (await service.ask(CHAT, bearer("key"))).status_code == 200
        error_of(await service.http.post("/admin/reset", headers=bearer("key")), 401)


async def test_admin_routes_exist_only_with_an_admin_key():
    for settings, status in (({}, 404), ({"admin_key": "admin"}, 401)):
        async with serving(ScriptedModel(), **settings) as service:
            for action in ("pause", "resume", "reset"):
                error_of(await service.http.post(f"/admin/{action}"), status)


async def test_a_key_that_would_guard_nothing_is_refused(scripted_runtime):
    for keys in ({"api_keys": [""]}, {"admin_key": ""}, {"api_keys": ["k"], "admin_key": "k"}):
        with pytest.raises(callboard.InvalidRequest, match="key"):
            create_app(scripted_runtime, **keys)


async def test_keys_share_no_prefix_cache_whatever_salt_they_send():
    async with serving(ScriptedModel(), api_keys=["ann", "bob"]) as service:
        await service.runtime.generate("secret " * 20, cache_salt="host")
        for salt in (None, "", "ann", "host"):
            assert not await cached_tokens(service, bearer("ann"), cache_salt=salt)
            assert await cached_tokens(service, bearer("ann"), cache_salt=salt)
            assert not await cached_tokens(service, bearer("bob"), cache_salt=salt)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_host_can_name_its_callers(is_async):
    def tenant(request):
        return request.headers["x-tenant"]

    async def tenant_later(request):
        return tenant(request)

    async with serving(ScriptedModel(), cache_salt=tenant_later if is_async else tenant) as service:
        assert not await cached_tokens(service, {"x-tenant": "ab"})
        assert await cached_tokens(service, {"x-tenant": "ab"})
        assert not await cached_tokens(service, {"x-tenant": "a"}, cache_salt="b")


async def test_a_page_from_another_origin_is_refused():
    friend = "http://localhost:3000"
    async with serving(ScriptedModel(), allowed_origins=[friend]) as service:
        for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
            assert (
                error_of(await service.ask(CHAT, {"origin": origin}), 403)["code"] == "bad_origin"
            )
        form = {"content": '{"prompt": "hi"}', "headers": {"content-type": "text/plain"}}
        error_of(await service.http.post(COMPLETIONS, **form), 415)
        assert not service.runtime.statistics().requests

        own = await service.ask(CHAT, {"origin": f"http://127.0.0.1:{service.port}"})
        asking = {"origin": friend, "access-control-request-method": "POST"}
        preflight = await service.http.options(CHAT, headers=asking)
        for response in (preflight, await service.ask(CHAT, {"origin": friend})):
            assert response.status_code == own.status_code == 200
            assert response.headers["access-control-allow-origin"] == friend


async def test_a_name_that_was_pointed_at_this_machine_is_refused():
    async def status(host, **headers):
        headers |= {"host": host, "origin": f"http://{host}"}
        return (await service.ask(CHAT, headers)).status_code

    async with serving(ScriptedModel(), allowed_hosts=["LLM.test"]) as service:
        for host in ("other.test:8000", "localhost.other.test", "127.0.0.1.other.test", "[::1"):
            assert await status(host) == 403
        for host in ("localhost", "127.0.0.1:8000", "[::1]:8000", "llm.test:8000"):
            assert await status(host) == 200
    async with serving(ScriptedModel(), api_keys=["key"]) as service:
        assert await status("other.test", **bearer("key")) == 200


async def test_it_mounts_in_a_hosts_app_and_works_without_a_socket(scripted_runtime):
    host = Starlette(routes=[Mount("/llm", create_app(scripted_runtime))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host)) as http:
        response = await http.post("http://test/llm/v1/completions", json={"prompt": "hi"})
    assert response.json()["choices"][0]["text"] == "Hello!"


async def test_a_large_body_is_refused_before_it_has_been_sent():
    async with (
        serving(ScriptedModel()) as service,
        await connect(service.port, raw_post(CHAT, {}, length=10**12)) as stream,
    ):
        answer = b""
        with anyio.fail_after(30):
            while b"body_too_large" not in answer:
                answer += await stream.receive()
        assert answer.startswith(b"HTTP/1.1 413")


async def test_a_client_that_sends_all_of_a_refused_body_still_gets_the_reason():
    async def chunks():
        for _ in range(64):
            yield b" " * 2**16

    async with serving(ScriptedModel(), max_body_bytes=2**17) as service:
        for route, status in ((CHAT, 413), ("/nowhere", 404)):
            for content in (chunks(), b" " * 2**22):
                error_of(await service.http.post(route, content=content, headers=AS_JSON), status)


async def test_text_that_the_context_does_not_limit_has_a_limit_of_its_own():
    prompt = "x" * 2**20
    async with serving(ScriptedModel()) as service:
        error_of(await service.http.post("/tokenize", json={"prompt": prompt}), 413)
        for lifted in ({"truncate_prompt_tokens": 9}, {"window": {}, "max_tokens": 1}):
            error_of(await service.ask(COMPLETIONS, prompt=prompt, **lifted), 413)


async def test_a_body_that_is_not_a_json_object_is_400():
    bodies = (b"{", b"[]", b'{"temperature": NaN}', b"\xff", "{}".encode("utf-16"), b"9" * 9999)
    async with serving(ScriptedModel()) as service:
        for body in (*bodies, b'{"metadata": {"a": 1e999}}', b"[" * 10**6):
            error = error_of(await service.http.post(CHAT, content=body, headers=AS_JSON), 400)
            assert "JSON" in error["message"]


@pytest.mark.parametrize(
    ("item", "limit"), [(b"{},", "values"), (b"[[]],", "lists"), (b'"ab",', "strings")]
)
def test_json_that_would_swell_is_refused_in_bounded_memory(item, limit):
    body = b'{"a": [' + item * (2**23 // len(item) - 9) + b"0]}"
    tracemalloc.start()
    try:
        with pytest.raises(callboard.InvalidRequest, match=limit):
            parse_object(body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * len(body)


def test_only_brackets_outside_strings_count_as_nesting():
    value = {"a": ["[" * 999, '\\"{' * 999, "\\", "", '"', "]"]}
    for _ in range(MAX_DEPTH - 2):
        value = {"]\\": value}
    assert parse_object(json.dumps(value).encode()) == value
    with pytest.raises(callboard.InvalidRequest, match="nested"):
        parse_object(json.dumps({"one more": value}).encode())
