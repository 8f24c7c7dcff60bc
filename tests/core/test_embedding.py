"""The runtime is a guest in someone else's program."""

import gc
import logging
import random
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import anyio.from_thread
import psutil
import pytest
import structlog
import torch

import callboard
from callboard import open_runtime
from callboard.testing import ScriptedModel
from tests.support import SMOL, gather, save_random_checkpoint, until, user

pytestmark = pytest.mark.anyio

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("callboard")]


def global_state():
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        random.getstate(),
        torch.get_rng_state().tolist(),
        (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
        (logging.root.handlers.copy(), logging.root.level, structlog.is_configured()),
        (sys.getswitchinterval(), gc.get_threshold()),
        (psutil.Process().children(), psutil.Process().net_connections()),
    )


def test_it_runs_on_a_worker_thread_and_changes_nothing_global(tmp_path, anyio_backend):
    save_random_checkpoint(tmp_path)
    before = global_state()
    with (
        anyio.from_thread.start_blocking_portal(anyio_backend) as portal,
        portal.wrap_async_context_manager(open_runtime(tmp_path, device="cpu")) as runtime,
    ):
        assert portal.call(lambda: runtime.generate([1], max_tokens=5)).usage.output_tokens == 5
        assert global_state() == before


async def test_closing_gives_back_weights_cache_and_threads():
    process, kept, sizes = psutil.Process(), [], []
    for round_ in range(4):
        with anyio.CancelScope() as scope:
            async with open_runtime(SMOL, device="cpu") as runtime:
                model = weakref.ref(runtime.model)
                kept += [runtime, await runtime.generate("word " * 200, max_tokens=1)]
                open_size = process.memory_info().rss
                if round_ == 2:
                    async with runtime.stream("x", **ENDLESS) as request:
                        await anext(request)
                        scope.cancel()
                        await anyio.sleep_forever()
        assert not our_threads()
        assert model() is None
        sizes.append(process.memory_info().rss)
        assert sizes[-1] < open_size - 150 * 2**20
    assert sizes[-1] - sizes[1] < 150 * 2**20
    with pytest.raises(callboard.RuntimeClosed):
        await runtime.generate("x")


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)])
async def test_an_exception_from_the_body_comes_out_as_itself(tiny_model, error):
    with pytest.raises(type(error)) as caught:
        async with open_runtime(tiny_model) as runtime, runtime.stream("x", **ENDLESS):
            raise error
    assert caught.value is error
    assert not our_threads()


async def test_closing_aborts_requests_that_outlive_it(tiny_model):
    async with anyio.create_task_group() as outer:
        errors = []

        async def wait(awaitable):
            errors.extend(await gather(awaitable))

        async with open_runtime(tiny_model, max_running=1) as runtime:
            for _ in range(2):
                outer.start_soon(wait, runtime.generate([1], **ENDLESS))
            await until(lambda: runtime.statistics().forward_passes)
            outer.start_soon(wait, runtime.pause("wait"))
            await anyio.lowlevel.checkpoint()
    assert sorted(getattr(error, "code", 0) for error in errors) == [0, 522, 522]
    assert any(isinstance(error, callboard.RuntimeClosed) for error in errors)


async def test_two_runtimes_share_a_model_while_others_tokenize(smol):
    prompts = [user(f"Count from {n} upwards.") for n in range(8)] * 8
    options = {"max_tokens": 6, "temperature": 0}
    async with open_runtime(smol) as first, open_runtime(smol, prefix_cache=False) as second:
        solos = await gather(*(second.generate(prompt, **options) for prompt in prompts[:8]))
        work = [first.generate(prompt, **options) for prompt in prompts]
        results = await gather(*work, *map(second.tokenize, prompts))
    assert [result.choices for result in results[:64]] == [solo.choices for solo in solos] * 8
    assert results[64:] == [result.prompt_token_ids for result in results[:64]]


async def test_an_idle_runtime_uses_no_cpu(tiny_runtime):
    def cpu_seconds():
        ours = {thread.native_id for thread in our_threads()}
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours)

    await tiny_runtime.generate("x", max_tokens=50)
    await anyio.sleep(0.1)
    before = cpu_seconds()
    await anyio.sleep(0.3)
    assert cpu_seconds() - before < 0.03


async def test_a_loop_that_is_never_idle_does_not_starve_the_engine(tiny_runtime):
    async def stay_busy():
        while True:
            sum(range(5000))
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stay_busy)
        with anyio.fail_after(60):
            result = await tiny_runtime.generate(user("x"), max_tokens=200, ignore_eos=True)
        tasks.cancel_scope.cancel()
    assert len(result.token_ids) == 200


async def test_logs_reach_a_host_that_asks_and_hold_no_prompt(caplog):
    async def work():
        model = ScriptedModel("a secret reply")
        async with open_runtime(model) as runtime:
            model.fail_ticks(OSError("lost the device"))
            await runtime.generate("a secret prompt", label="job\n7")

    with caplog.at_level(logging.DEBUG, "callboard"):
        await work()
    assert r"label='job\n7'" in caplog.text
    assert "lost the device" in caplog.text
    try:
        with structlog.testing.capture_logs() as entries:
            await work()
    finally:
        structlog.reset_defaults()
    assert [e["output_tokens"] for e in entries if e["event"] == "request ended"] == [15]
    assert "secret" not in caplog.text + str(entries)


def run_python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_scripted_model_is_silent_and_needs_no_torch_and_no_thread():
    program = """
import sys, threading, anyio, callboard, callboard.testing
async def main():
    model = callboard.testing.ScriptedModel("ok")
    async with callboard.open_runtime(model) as runtime:
        model.fail_ticks(OSError())
        print((await runtime.generate("x")).text, threading.active_count())
anyio.run(main)
print(sorted({"torch", "numba", "transformers"} & set(sys.modules)))
"""
    assert run_python(program) == "ok 1\n[]\n"


def test_it_works_with_no_main_guard_and_in_a_daemon_process(tiny_model):
    program = """
import multiprocessing, sys, anyio, torch, callboard, callboard.testing
async def main():
    torch.ones(64, 64) @ torch.ones(64, 64)
    async with callboard.open_runtime(callboard.testing.tiny_model()) as runtime:
        result = await runtime.generate("x", max_tokens=3, ignore_eos=True)
        print(result.usage.output_tokens, flush=True)
child = multiprocessing.get_context("fork").Process(target=anyio.run, args=[main], daemon=True)
child.start()
child.join()
anyio.run(main)
print("transformers" in sys.modules)
"""
    assert run_python(program) == "3\n3\nFalse\n"


async def test_loading_tokenizing_and_ticks_stay_off_the_event_loop(monkeypatch):
    from callboard_runtime import loading
    from callboard_runtime.engine.engine import Engine
    from callboard_runtime.text.tokenizer import Tokenizer

    threads = {}

    def watch(owner, name):
        original = getattr(owner, name)

        def noting_its_thread(*arguments, **keywords):
            threads.setdefault(name, set()).add(threading.get_ident())
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noting_its_thread)

    for place in (loading, "load_checkpoint"), (Tokenizer, "encode"), (Engine, "collect"):
        watch(*place)
    async with open_runtime(SMOL, device="cpu") as runtime:
        await gather(*(runtime.generate(prompt, max_tokens=3) for prompt in ("x", user("x"))))
    assert [threading.get_ident() in seen for seen in threads.values()] == [False] * 3
    assert len(threads["collect"]) == 1


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_scoring_takes_no_memory_for_prompt_times_vocabulary(tmp_path, anyio_backend):
    sizes = {"vocab_size": 150_000, "hidden_size": 10, "max_position_embeddings": 8192}
    save_random_checkpoint(tmp_path, num_hidden_layers=1, **sizes)
    process = psutil.Process()
    async with open_runtime(tmp_path, device="cpu", max_batch_tokens=8192) as runtime:
        before = process.memory_info().rss
        result = await runtime.generate(range(8000), max_tokens=0, prompt_logprobs_from=0)
        # Buffers stay committed until the runtime closes, so this is the peak. Whole, it is 4.8 GB.
        assert process.memory_info().rss - before < 200 * 2**20
    assert len(result.prompt_logprobs) == 8000
