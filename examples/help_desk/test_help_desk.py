"""Integration tests with pytest-trio, a mock clock and a scripted model."""

import pytest
import trio
import trio.testing
from help_desk import ANSWER_SECONDS, serve_client

from callboard.testing import ScriptedModel

pytestmark = pytest.mark.trio


@pytest.fixture
def scripted_model():
    """callboard's `scripted_runtime` fixture runs this. A token takes a second of mock time."""
    return ScriptedModel(tick_seconds=1)


@pytest.fixture
async def client(nursery, scripted_runtime):
    ours, theirs = trio.testing.lockstep_stream_pair()
    nursery.start_soon(serve_client, scripted_runtime, theirs)
    return ours


async def ask(client, question):
    await client.send_all(f"{question}\n".encode())
    reply = b""
    while not reply.endswith(b"\n"):
        reply += await client.receive_some()
    return reply.decode().strip()


async def test_it_answers_and_remembers(autojump_clock, client, scripted_model):
    scripted_model.script("Turn it off.", "Then on again.")
    assert await ask(client, "It is broken.") == "Turn it off."
    assert await ask(client, "And then?") == "Then on again."
    assert "Turn it off." in scripted_model.prompts[1]


async def test_a_slow_answer_is_cut_and_forgotten(autojump_clock, client, scripted_model):
    scripted_model.script("z" * 100, "Sorry.")
    assert (await ask(client, "Why?")).endswith("zzz [too slow]")
    assert trio.current_time() == ANSWER_SECONDS
    assert await ask(client, "Hello?") == "Sorry."
    assert "Why?" not in scripted_model.prompts[1]


async def test_a_client_that_leaves_stops_the_work(
    autojump_clock, client, scripted_model, scripted_runtime
):
    scripted_model.script("z" * 25)
    await client.send_all(b"Tell me everything.\n")
    assert await client.receive_some() == b"z"
    await client.aclose()
    await trio.sleep(60)
    await trio.testing.wait_all_tasks_blocked()
    assert scripted_runtime.statistics().forward_passes <= 4
    assert scripted_runtime.statistics().pages_held == 0


async def test_one_failed_tick_goes_unnoticed_and_many_do_not(
    autojump_clock, client, scripted_model
):
    scripted_model.script("All is well.")
    scripted_model.fail_ticks(OSError("lost the GPU"), after=3)
    assert await ask(client, "Status?") == "All is well."
    scripted_model.fail_ticks(OSError("lost the GPU"), times=10)
    assert await ask(client, "Status?") == "[unavailable]"
