import os
import shutil
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

import callboard
from callboard.asgi import create_app
from callboard.testing import ScriptedModel
from examples import fastapi_service
from examples.websocket_chat import app as websocket_chat
from tests.service.harness import LOCAL_ONLY, connect, listening, raw_post
from tests.support import assert_clean, until

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.mark.anyio
async def test_fastapi_service():
    model = ScriptedModel('{"team": "billing", "urgent": true}', "Sorry.", tick_seconds=0.002)
    app, ticket = fastapi_service.build(model), {"text": "I was charged twice."}
    async with (
        listening(app) as port,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **LOCAL_ONLY) as http,
    ):
        assert (await http.post("/triage", json=ticket)).json()["team"] == "billing"
        assert (await http.post("/draft", json=ticket)).text == "Sorry."
        assert (await http.post("/draft", json={"text": "🦊" * 4000})).status_code == 400
        assert (await http.get("/openai/v1/models")).json()["data"][0]["id"] == "scripted"

        model.script("x" * 500)
        counts = app.state.runtime.statistics
        before = counts().tokens_generated
        async with await connect(port, raw_post("/draft", ticket)) as stream:
            await stream.receive()
        await until(lambda: not counts().running)
        assert counts().tokens_generated - before < 500
        await assert_clean(app.state.runtime)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium")
    if not path and "CI" not in os.environ:
        pytest.skip("chromium is not on PATH")
    assert path, "CI must install chromium"
    return path


@contextmanager
def browsing(chromium, model, *builders):
    """A page, a portal to trio, the runtime, and a port for each app."""
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal("trio"))

        def enter(manager):
            return stack.enter_context(portal.wrap_async_context_manager(manager))

        runtime = enter(callboard.open_runtime(model))
        ports = [enter(listening(build(runtime))) for build in builders]
        playwright = stack.enter_context(sync_playwright())
        browser = stack.enter_context(playwright.chromium.launch(executable_path=chromium))
        expect.set_options(timeout=30_000)
        yield browser.new_page(), portal, runtime, *ports


def test_the_chat_page_streams_pauses_and_stops(chromium):
    model = ScriptedModel([MARKUP], ["word "] * 5000, tick_seconds=0.02)
    with browsing(chromium, model, websocket_chat.build) as (page, portal, runtime, port):

        def say(text):
            page.get_by_label("Message").fill(text)
            press("Send")

        def press(name):
            page.get_by_role("button", name=name).click()

        def counts():
            return portal.call(runtime.statistics)

        page.goto(f"http://127.0.0.1:{port}/")
        answer, status = page.locator(".model").last, page.get_by_role("status")
        say("<i>first</i>")
        expect(answer).to_have_text(MARKUP)
        expect(page.locator("#log p *")).to_have_count(0)

        say("second")
        expect(answer).to_contain_text("word word")
        press("Pause")
        expect(status).to_have_text("Paused.")
        assert (counts().paused, counts().running) == (1, 0)
        so_far = answer.text_content()
        press("Resume")
        expect(answer).to_contain_text(so_far + "word")
        press("Stop")
        expect(status).to_contain_text("Stopped.")
        assert (counts().paused, counts().running) == (0, 0)

        model.script(["word "] * 5000)
        say("third")
        expect(answer).to_contain_text("word")
        assert "first" in model.prompts[-1]
        assert "second" not in model.prompts[-1]
        page.close()
        portal.call(until, lambda: not runtime.statistics().pages_held)


def test_a_page_from_another_origin_drives_neither_the_api_nor_the_chat(chromium):
    builders = (websocket_chat.build, websocket_chat.build, create_app)
    with browsing(chromium, ScriptedModel(), *builders) as (page, portal, runtime, own, chat, api):
        opens = """port => new Promise(resolve => {
            const socket = new WebSocket(`ws://127.0.0.1:${port}/talk`);
            socket.onopen = () => resolve(true);
            socket.onerror = () => resolve(false);
        })"""
        posts = """port => Promise.allSettled(["cors", "no-cors"].map(mode => fetch(
            `http://127.0.0.1:${port}/v1/completions`,
            {mode, method: "POST", headers: {"content-type": "application/json"},
             body: '{"prompt": "hi"}'},
        )))"""
        page.goto(f"http://127.0.0.1:{own}/")
        assert (page.evaluate(opens, own), page.evaluate(opens, chat)) == (True, False)
        page.evaluate(posts, api)
        assert portal.call(runtime.statistics).requests == 0
        page.goto(f"http://127.0.0.1:{api}/health")
        page.evaluate(posts, api)
        assert portal.call(runtime.statistics).requests > 0
