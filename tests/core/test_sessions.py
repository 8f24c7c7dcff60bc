import gc

import anyio
import pytest

import callboard
from callboard import InvalidRequest, SinkWindow, open_runtime
from callboard.testing import ScriptedModel
from tests.support import assert_clean, bits, gather, read_events, until, user

pytestmark = pytest.mark.anyio

LETTERS = {"max_tokens": 25, "allowed_token_ids": range(97, 123)}


async def test_a_later_turn_computes_only_what_is_new(tiny_model):
    async with open_runtime(tiny_model, prefix_cache=False, speculate=False) as runtime:
        async with runtime.session(system="Be brief.", seed=1) as session:
            first = await session.send("Hello there", **LETTERS)
            before, history = runtime.statistics().tokens_computed, session.messages
            second = await session.send("And then?", **LETTERS)
            shared = first.usage.prompt_tokens + 24  # The last token drawn was never computed.
            assert second.usage.cached_tokens == shared
            computed = runtime.statistics().tokens_computed - before
            assert computed == second.usage.prompt_tokens - shared + 24
            assert [m["role"] for m in session.messages] == ["system", *["user", "assistant"] * 2]
            assert session.messages[-1]["content"] == second.text
        cold = await runtime.generate(history + user("And then?"), seed=second.seed, **LETTERS)
        assert bits(cold) == bits(second)
        await assert_clean(runtime)


async def by_break(session):
    async with session.stream("Oops", **LETTERS) as turn:
        await anext(turn)
        await anyio.sleep(0.05)  # The engine finishes, but the caller never sees that.


async def by_exception(session):
    with pytest.raises(KeyError):  # noqa: PT012
        async with session.stream("Oops", **LETTERS) as turn:
            await read_events(turn)
            raise KeyError


async def by_abort(session):
    async with session.stream("Oops", **LETTERS) as turn:
        await anext(turn)
        turn.abort()
        await read_events(turn)


async def by_cancellation(session):
    with anyio.CancelScope() as scope:
        async with session.stream("Oops", **LETTERS) as turn:
            await anext(turn)
            scope.cancel()
            await read_events(turn)


async def by_deadline(session):
    with pytest.raises(callboard.Aborted):
        await session.send("Oops", timeout=0, ignore_eos=True)


async def by_refusal(session):
    with pytest.raises(InvalidRequest):
        await session.send("Oops", n=2)


@pytest.mark.parametrize(
    "fail", [by_break, by_exception, by_abort, by_cancellation, by_deadline, by_refusal]
)
async def test_a_failed_turn_leaves_no_trace(tiny_model, fail):
    async with open_runtime(tiny_model, prefix_cache=False) as runtime:
        control, session = runtime.session(seed=4), runtime.session(seed=4)
        await gather(control.send("One", **LETTERS), session.send("One", **LETTERS))
        held = runtime.statistics().pages_held
        await fail(session)
        assert session.messages == control.messages
        assert runtime.statistics().pages_held == held
        expected, got = await gather(control.send("Two", **LETTERS), session.send("Two", **LETTERS))
        assert (bits(got), got.usage.cached_tokens) == (
            bits(expected),
            expected.usage.cached_tokens,
        )


async def test_fork_shares_pages_and_reset_starts_over(tiny_model):
    async with open_runtime(tiny_model, prefix_cache=False) as runtime:
        session = runtime.session(messages=user("Opening"), seed=9)
        first = await session.send("One", **LETTERS)
        held = runtime.statistics().pages_held
        same, other = session.fork(), session.fork(seed=10)
        assert runtime.statistics().pages_held == held
        replies = await gather(*(s.send("Two", **LETTERS) for s in (session, same, other)))
        assert replies[0].text == replies[1].text != replies[2].text
        assert min(reply.usage.cached_tokens for reply in replies) > first.usage.prompt_tokens

        session.reset()
        assert session.messages == user("Opening")
        assert bits(await session.send("One", **LETTERS)) == bits(first)
        session.close()
        with pytest.raises(callboard.RuntimeClosed):
            await session.send("Three")
        del same, other
        gc.collect()
        await until(lambda: not runtime.statistics().pages_held)


async def test_prepare_counts_reserves_and_seals():
    async with open_runtime(ScriptedModel("ok", context_length=100)) as runtime:
        session, stranger = runtime.session(), runtime.session()
        with pytest.raises(InvalidRequest, match="cannot be reserved"):
            await session.prepare("Hi", max_tokens=90)
        turn = await session.prepare("Hi", max_tokens=10, thinking=False)
        assert turn.prompt_tokens == len(await runtime.tokenize(user("Hi"), thinking=False))
        assert runtime.statistics().forward_passes == 0
        for other in stranger, session.fork():
            with pytest.raises(InvalidRequest, match="another session"):
                await other.send(turn)
        with pytest.raises(InvalidRequest, match="thinking was sealed"):
            await session.send(turn, thinking=True)
        assert (await session.send(turn, temperature=0)).usage.prompt_tokens == turn.prompt_tokens
        with pytest.raises(InvalidRequest, match="changed"):
            await session.send(turn)


async def test_turns_run_one_at_a_time(scripted_runtime):
    session = scripted_runtime.session()
    results = await gather(session.send("a"), session.send("b"))
    assert [message["role"] for message in session.messages] == ["user", "assistant"] * 2
    assert len({result.seed for result in results}) == 2
    async with session.stream("c"):
        with pytest.raises(callboard.CallboardError, match="wait for itself"):
            await session.send("d")


async def test_an_idle_session_gives_up_its_pages():
    async with open_runtime(ScriptedModel("ok"), kv_cache_bytes=256) as runtime:
        session = runtime.session()
        await session.send("a" * 100)
        assert runtime.statistics().pages_held == 8
        await runtime.generate([1] * 250, max_tokens=2)
        assert runtime.statistics().pages_held == 0
        assert (await session.send("again")).text == "ok"


async def test_a_windowed_session_outgrows_the_context_at_a_constant_cost():
    # The reply's pieces are not how its text is tokenized, so each turn parts from the cache there.
    model = ScriptedModel(["a reply "] * 60, context_length=64)
    async with open_runtime(model) as runtime, runtime.session() as session:
        costs, held = [], []
        for _ in range(6):
            usage = (await session.send("go on", window=SinkWindow(4, 32))).usage
            costs.append(usage.prompt_tokens - usage.cached_tokens)
            held.append(runtime.statistics().pages_held)
        assert usage.prompt_tokens > 2000
        assert len(set(costs[1:])) == 1
        assert max(held) <= 2 * 4
