"""How a choice ends, and what its text is."""

import pytest

import callboard
from callboard import Finished, open_runtime
from callboard.testing import ScriptedModel
from tests.support import assert_clean, deltas_of, read_events, text_of

pytestmark = pytest.mark.anyio

EOS = 257


async def run(script, **options):
    """The choice, once its streamed and unstreamed forms are seen to agree."""
    async with open_runtime(ScriptedModel(script)) as runtime:
        choice = (await runtime.generate("x", **options)).choices[0]
        async with runtime.stream("x", **options) as request:
            events = await read_events(request)
        await assert_clean(runtime)
    assert text_of(events) == choice.text
    assert [t for delta in deltas_of(events) for t in delta.token_ids] == choice.token_ids
    finishes = [event for event in events if isinstance(event, Finished)]
    assert finishes == events[-1:] == [Finished(0, choice.finish_reason, choice.matched)]
    assert len(choice.logprobs) == len(choice.token_ids)
    return choice


@pytest.mark.parametrize(
    ("script", "options", "text", "tokens", "reason", "matched"),
    [
        (["ok E", "N", "D!", "more"], {"stop": "END"}, "ok ", 3, "stop", "END"),
        (["ok E", "N"], {"stop": "END"}, "ok EN", 3, "stop", EOS),
        (["!END"], {"stop": "END"}, "!", 1, "stop", "END"),
        ("aaab.", {"stop": ["aab", "zz"]}, "a", 4, "stop", "aab"),
        (["one two"], {"stop": ["two", "one"]}, "", 1, "stop", "one"),
        ("ab E", {"stop": "END", "max_tokens": 4}, "ab E", 4, "length", None),
        ("abEND", {"stop": "END", "max_tokens": 5}, "ab", 5, "stop", "END"),
        ("ab", {"max_tokens": 3}, "ab", 3, "length", None),
        ("ab.c", {"stop_token_ids": [ord(".")]}, "ab", 3, "stop", ord(".")),
        ("ab.c", {"stop_token_ids": [ord(".")], "stop": "b."}, "a", 3, "stop", "b."),
        ("ab.c", {"stop_token_ids": [ord(".")], "stop": "bx"}, "ab", 3, "stop", ord(".")),
        (
            "a.",
            {"stop_token_ids": [ord(".")], "ignore_eos": True, "max_tokens": 5},
            "a.a.",
            5,
            "length",
            None,
        ),
        ("a.b.c", {"stop": ".", "min_tokens": 3}, "a.b", 4, "stop", "."),
        ("abc", {"max_tokens": 0}, "", 0, "length", None),
        ([b"\xf0", b"\x9f", b"\xa6", b"\x8a"], {"max_tokens": 2}, "\ufffd", 2, "length", None),
        ([b"\xff", "a"], {}, "\ufffda", 3, "stop", EOS),
    ],
)
async def test_endings(script, options, text, tokens, reason, matched):
    choice = await run(script, **options)
    assert (choice.text, len(choice.token_ids)) == (text, tokens)
    assert (choice.finish_reason, choice.matched) == (reason, matched)


async def test_a_character_is_never_split():
    model = ScriptedModel("🦊", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x", logprobs=1) as request:
        deltas = []
        for _ in range(4):
            await model.step()
            deltas.append(await anext(request))
    assert [delta.text for delta in deltas] == ["", "", "", "🦊"]
    assert b"".join(model.token_bytes(delta.token_ids[0]) for delta in deltas) == "🦊".encode()


async def test_no_part_of_a_stop_string_survives_an_abort():
    model = ScriptedModel("ok END", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x", stop="END") as request:
        await model.step(5)
        request.abort()
        assert (await request.result()).text == "ok "


async def test_max_tokens_is_clamped_to_the_context():
    async with open_runtime(ScriptedModel("a" * 99, context_length=10)) as runtime:
        for asked in None, 50:
            result = await runtime.generate("xyz", max_tokens=asked)
            assert (result.text, result.finish_reason) == ("a" * 7, "length")
            assert result.options["max_tokens"] == 7


async def test_choices_end_apart_and_arrive_in_order():
    model = ScriptedModel("", "abc", "12345678", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("prompt", n=3) as request:
        await model.step()
        events = []
        for expected in [4, 2, 2, 3, 1, 1, 1, 1, 2]:
            await model.step()
            events += [await anext(request) for _ in range(expected)]
        result = await request.result()
    order = [event.index for event in events if isinstance(event, callboard.Delta)]
    assert order == [0, 1, 2, 1, 2, 1, 2, 1, 2, 2, 2, 2, 2, 2]
    assert [event.index for event in events if isinstance(event, Finished)] == [0, 1, 2]
    assert [choice.text for choice in result.choices] == ["", "abc", "12345678"]
    assert (result.usage.prompt_tokens, result.usage.output_tokens) == (6, 14)


async def test_a_stop_string_ends_one_choice_alone():
    async with open_runtime(ScriptedModel("a." + "b" * 200, "k" * 100 + ".r")) as runtime:
        result = await runtime.generate("x", n=2, stop=".")
        assert [choice.text for choice in result.choices] == ["a", "k" * 100]
        assert runtime.statistics().tokens_computed < 120  # Both running on would take 202.


async def test_stream_interval_publishes_at_token_one_and_every_kth_after():
    model = ScriptedModel("abcdefghi", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x", stream_interval=4) as request:
        texts = []
        for ticks in 1, 4, 4, 1:
            await model.step(ticks)
            texts.append((await anext(request)).text)
    assert texts == ["a", "bcde", "fghi", ""]


async def test_an_unstreamed_request_is_seldom_woken(monkeypatch):
    from callboard.request_actor import RequestActor

    wakes, read_mail = [], RequestActor.read_mail
    monkeypatch.setattr(RequestActor, "read_mail", lambda a: (wakes.append(a), read_mail(a)))
    async with open_runtime(ScriptedModel("a" * 180)) as runtime:
        await runtime.generate("x")
        assert len(wakes) == 5  # At tokens 1, 51, 101 and 151, and at the end.


async def test_deltas_merge_for_a_slow_reader(tiny_runtime):
    options = {"max_tokens": 200, "ignore_eos": True, "seed": 3, "logprobs": 2}
    async with tiny_runtime.stream("slow", **options) as request:
        first = await anext(request)
        whole = (await tiny_runtime.generate("slow", **options)).choices[0]
        deltas = deltas_of([first, *await read_events(request)])
    assert len(deltas) < 10
    assert text_of(deltas) == whole.text
    for field in "token_ids", "logprobs", "top_logprobs":
        assert [x for delta in deltas for x in getattr(delta, field)] == getattr(whole, field)


async def test_the_output_cap_aborts():
    async with open_runtime(ScriptedModel("a" * 500), max_output_bytes=70) as runtime:
        with pytest.raises(callboard.Aborted, match="max_output_bytes") as caught:
            await runtime.generate("x")
        assert (caught.value.code, len(caught.value.partial.text)) == (522, 71)
        windowed = await runtime.generate("x", window=callboard.SinkWindow(2, 32))
        assert len(windowed.text) == 500
        await assert_clean(runtime)


async def test_a_fault_in_one_request_actor_ends_that_request_alone(monkeypatch):
    from callboard_runtime.text.reply import Reply

    push = Reply.push

    def fragile(reply, token, may_stop):
        push(reply, token, may_stop) if token != ord("!") else 1 / 0

    monkeypatch.setattr(Reply, "push", fragile)
    async with open_runtime(ScriptedModel("bad!", "a good answer", "z")) as runtime:
        async with runtime.stream("x") as bad, runtime.stream("y") as good:
            with pytest.raises(callboard.Aborted) as caught:
                await bad.result()
            assert isinstance(caught.value.__cause__, ZeroDivisionError)
            assert (await good.result()).text == "a good answer"
        await assert_clean(runtime)
