"""What only a real GPU can show: real shapes, graphs, a busy host program and memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_harness import (
    DEVICE,
    assert_matches_reference,
    cuda_network,
    job,
    needs_gpu,
    plan_of,
    prompt,
    run,
    segment,
    tick,
    tiny_config,
)

from callboard_runtime.backends.cuda.driver import Driver
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.errors import ModelError
from callboard_runtime.scheduling.plan import PAGE_SIZE, Sampling
from callboard_runtime.scheduling.scheduler import Limits

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:no CUDA graph")]

WIDE = tiny_config(
    vocab_size=32_000,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)
ROOMY = {"pages": 512, "rows": 512}


@pytest.fixture(scope="module")
def network():
    return cuda_network(WIDE, torch.bfloat16)


def crowd():
    return [job(prompt(length), 12) for length in (1, 30, 200, 700, 1500)]


def generate_and_check(network):
    jobs = crowd()
    outcomes, plans = run(network, jobs, **ROOMY)
    assert_matches_reference(WIDE, jobs, outcomes, torch.bfloat16)
    return plans


def test_ticks_are_graph_replays_at_a_real_width(network, monkeypatch):
    replays, replay = [], Driver.replay
    monkeypatch.setattr(Driver, "replay", lambda *a: replays.append(1) or replay(*a))
    plans = generate_and_check(network)
    assert len(replays) > len(plans) / 2  # The first tick of each shape runs step by step.


def test_deterministic_bits_at_a_real_width(network):
    def subject():
        return job(prompt(600), 12, sampling=Sampling(temperature=0.8, top_p=0.9, seed=1))

    alone = run(network, [subject()], deterministic=True, **ROOMY)[0][0]
    crowded = run(network, [*crowd(), subject()], deterministic=True, pages=512, rows=300)[0][-1]
    assert crowded == alone


@pytest.mark.parametrize("runtimes", [1, 2])
def test_the_host_program_draws_multiplies_and_allocates_meanwhile(network, runtimes):
    done = threading.Event()

    def host():
        size = 64
        while not done.is_set():
            x = torch.randn(size := size % 2000 + 61, 256, device=DEVICE)
            assert (x @ x.T).diagonal().min().item() > 0

    with ThreadPoolExecutor() as threads:
        hosting = threads.submit(host)
        try:
            list(threads.map(generate_and_check, [network] * runtimes))
        finally:
            done.set()
        hosting.result()


def test_ticks_go_on_while_the_host_program_captures_a_graph(network):
    def one_tick():
        return engine.submit(tick, runner, plan_of(segment(prompt(9), 0, [0]))).result()

    with ThreadPoolExecutor(1) as engine:
        runner = engine.submit(network.open_runner, RunnerSettings(Limits(1, 0, 1, 16))).result()
        before = one_tick()
        graph, x = torch.cuda.CUDAGraph(), torch.zeros(1, device=DEVICE)
        with torch.cuda.graph(graph):
            x += 1
            during = one_tick()
        engine.submit(runner.close).result()
    graph.replay()
    assert (during, x.item()) == (before, 1)


def test_pages_past_32_bit_offsets_give_the_same_bits_after_a_trip_to_the_host(network):
    pages = 2**31 // (2 * WIDE.kv_heads * PAGE_SIZE * WIDE.head_dim) + 4
    runner = network.open_runner(RunnerSettings(Limits(pages, 1, 1, 32)))

    def two_ticks(first):
        prefill = plan_of(segment(prompt(20), 0, [first, first + 1]))
        trip = [(first, pages), (pages, first + 2)]
        decode = plan_of(segment([5], 20, [first + 2, first + 1]), copies=trip)
        return tick(runner, prefill), tick(runner, decode)

    assert two_ticks(pages - 3) == two_ticks(0)
    runner.close()


def test_closing_gives_the_memory_back(network):
    def reserved_after_a_run():
        run(network, crowd(), pages=2**14, rows=512)  # A cache of 2 GiB.
        return torch.cuda.memory_reserved(DEVICE)

    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(DEVICE)
    first = reserved_after_a_run()
    assert first - before <= 2**26  # torch keeps cuBLAS's workspace.
    assert reserved_after_a_run() <= first


def test_a_cache_larger_than_the_card_is_a_clear_error(network):
    pages = torch.cuda.mem_get_info(DEVICE)[1] // network.footprint().page_bytes + 1
    with pytest.raises(ModelError, match=r"MiB free.*MiB \(kv_cache_bytes\)"):
        network.open_runner(RunnerSettings(Limits(pages, 0, 1, 1)))
    generate_and_check(network)
