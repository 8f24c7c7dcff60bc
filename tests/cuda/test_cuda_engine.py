"""The runner under the real scheduler and engine: buckets, overlap, copies and determinism."""

import gc
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
from cuda_harness import (
    DEVICE,
    DTYPES,
    EXACT,
    ON_GPU,
    TOLERANCE,
    RandomTensors,
    assert_matches_reference,
    cuda_network,
    job,
    noise,
    open_lane,
    plan_of,
    prompt,
    reference_network,
    run,
    segment,
    tick,
    tiny_config,
)

from callboard_runtime.backends.cuda import memory, pages, program, sampler
from callboard_runtime.backends.cuda.batch import encode_batch
from callboard_runtime.backends.cuda.graphs import CAPTURE_ATTEMPTS, Graphs
from callboard_runtime.backends.cuda.outputs import Stages
from callboard_runtime.backends.cuda.runner import CudaNetwork
from callboard_runtime.backends.cuda.sizes import bucket, output_bucket
from callboard_runtime.backends.cuda.tape import Launch
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.errors import InvalidRequest, ModelError
from callboard_runtime.scheduling.plan import Sampling
from callboard_runtime.scheduling.reports import AbortCode
from callboard_runtime.scheduling.scheduler import Limits
from callboard_runtime.scheduling.steering import Steering
from callboard_runtime.scheduling.window import SinkWindow

ONE_LAYER = tiny_config(num_hidden_layers=1)
SETTINGS = RunnerSettings(Limits(8, 0, 4, 32))


def each_segment(plans):
    return [each for plan in plans for each in plan.segments]


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (tiny_config(), DTYPES[1]),
        (
            tiny_config(
                model_type="qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1
            ),
            DTYPES[0],
        ),
    ],
    ids=["qk-norm", "biases-and-sliding"],
)
def test_mixed_ticks_overlap_and_feed_their_tokens_on(config, dtype):
    jobs = [
        job(prompt(3), 5),
        job(prompt(45), 3, sampling=Sampling(temperature=1.0, seed=3)),
        job(prompt(7), 2, choices=2),
    ]
    outcomes, plans = run(cuda_network(config, dtype), jobs, rows=24)
    assert_matches_reference(config, jobs, outcomes, dtype)
    assert any(plan.copies for plan in plans)
    assert any(plan.rows < bucket(plan.rows) for plan in plans)
    assert any(each.tokens[0] < ~0 for each in each_segment(plans))


def test_a_tape_is_recorded_once_for_each_shape(monkeypatch):
    runner, recorded = cuda_network(ONE_LAYER).open_runner(SETTINGS), []
    forward = program.Program.forward
    monkeypatch.setattr(program.Program, "forward", lambda *a: recorded.append(a) or forward(*a))
    reference = reference_network(ONE_LAYER).open_runner(SETTINGS)
    for start, rows in [(0, 4), (4, 3), (7, 1), (8, 4)]:
        plan = plan_of(segment(prompt(rows, start), start, [2], targets=[9], draws=0))
        actual, expected = (tick(each, plan).logprobs for each in (runner, reference))
        assert actual == pytest.approx(expected, abs=TOLERANCE[EXACT])
    assert [shape.rows for _, shape in recorded] == [4, 1]
    runner.close()


def test_a_prompt_is_scored_in_slices(monkeypatch):
    monkeypatch.setattr(sampler, "LOGITS_SLICE", 16)
    jobs = [job(prompt(37), 1, score_from=0)]
    outcomes, _ = run(cuda_network(ONE_LAYER), jobs)
    assert len(outcomes[0].scores) == 36
    assert_matches_reference(ONE_LAYER, jobs, outcomes)


def test_long_contexts_split_their_keys_beside_a_prefill():
    jobs = [job(prompt(260), 3), job(prompt(290), 3)]
    outcomes, plans = run(cuda_network(ONE_LAYER), jobs, rows=280)
    shapes = [encode_batch(plan, 2, deterministic=False)[0] for plan in plans]
    assert {shape.has_wide_blocks for shape in shapes if shape.splits_keys} == {False, True}
    assert_matches_reference(ONE_LAYER, jobs, outcomes)


def test_a_window_drops_pages():
    jobs = [job(prompt(70), 2, window=SinkWindow(4, 20))]
    outcomes, plans = run(cuda_network(tiny_config()), jobs, rows=32)
    assert each_segment(plans)[-1].skipped
    assert_matches_reference(tiny_config(), jobs, outcomes)


def test_retraction_moves_pages_to_the_host_and_back():
    jobs = [job(prompt(16, seed), 20) for seed in range(2)]
    outcomes, plans = run(cuda_network(ONE_LAYER), jobs, pages=5, host_pages=4)
    copies = [copy for plan in plans for copy in plan.copies]
    assert {(source >= 5, to >= 5) for source, to in copies} == {(False, True), (True, False)}
    assert_matches_reference(ONE_LAYER, jobs, outcomes)


def test_copies_chain_in_order_and_pin_only_the_chunks_that_they_touch(monkeypatch):
    config, lane, pinned = tiny_config(), open_lane(), []
    monkeypatch.setattr(pages, "HOST_CHUNK_BYTES", 2 * memory.page_bytes(config, EXACT))
    pin = lane.pinned
    monkeypatch.setattr(lane, "pinned", lambda *a: pinned.append(pin(*a)) or pinned[-1])
    with lane.active():
        store = pages.Pages.of_keys(lane, config, EXACT, Limits(3, 101, 1, 1))
        before = noise(*store.cache.shape).to(EXACT)
        store.cache.copy_(before)
        store.copy([(0, 103), (1, 0), (2, 4), (103, 1), (1, 2), (4, 3), (3, 1)])
        lane.mark()()
        assert torch.equal(store.cache.cpu(), before[:, [1, 2, 0]])
    assert sum(chunk.nbytes for chunk in pinned) == 3 * memory.page_bytes(config, EXACT)
    lane.close()


class LeastLikely:
    def steer(self, drafts, logits):
        self.seen = logits()
        return [Steering(logits=-self.seen)]

    def advance(self, tokens):
        assert tokens == [self.seen.argmin()]


def test_a_guide_reads_and_replaces_logits_while_the_uploads_outgrow_their_buffers(monkeypatch):
    monkeypatch.setattr(program, "SPARE_WORDS", 0)
    config = tiny_config(num_hidden_layers=1, vocab_size=500)
    jobs = [job(prompt(2), 5), job(prompt(5), 2, guide=LeastLikely())]
    outcomes, _ = run(cuda_network(config), jobs, rows=2)
    assert outcomes[1].failure is None
    assert max(outcomes[1].logprobs) < -math.log(500) < min(outcomes[0].logprobs)
    assert_matches_reference(config, jobs, outcomes)


def test_page_tables_outgrow_their_buffer_with_a_tick_in_flight(monkeypatch):
    monkeypatch.setattr(program, "SPARE_WORDS", 0)
    settings, results = RunnerSettings(Limits(2, 0, 1, 1)), []
    for network in (cuda_network(ONE_LAYER), reference_network(ONE_LAYER)):
        runner = network.open_runner(settings)
        for plan in (plan_of(segment([5], 0, [1])), plan_of(segment([~0], 1, [1] + [0] * 99))):
            runner.launch(plan)
            runner.sample({})
        logprobs = runner.collect().logprobs + runner.collect().logprobs
        # The first tick's shape again, whose graph read the buffer that has been replaced.
        results.append(logprobs + tick(runner, plan_of(segment([9], 2, [1]))).logprobs)
        runner.close()
    assert results[0] == pytest.approx(results[1], abs=TOLERANCE[EXACT])


class Oracle:
    """Drafts a known continuation, with its last token wrong."""

    needs_last_token = True

    def __init__(self, tokens):
        self.tokens = tokens

    def propose(self, sequence, limit, batch):
        drafts = self.tokens[len(sequence.tokens) :][: min(limit, 2)]
        return [*drafts[:-1], (drafts[-1] + 1) % 200]

    def observe(self, sequence, drafted, accepted):
        assert accepted == drafted - 1

    def forget(self, sequence):
        pass


def dot_in_order(builder, a, b, total, *precision):
    """As on a GPU. NumPy's BLAS sums differently in different rows of a tile."""
    values = total.data.copy()
    for column, row in zip(a.data.T, b.data, strict=True):
        values += column.astype("float32")[:, None] * row
    return type(total)(values, total.dtype.scalar)


@pytest.mark.parametrize("dtype", DTYPES)
def test_deterministic_bits_depend_on_no_neighbour_chunk_prefix_hit_or_draft(dtype, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(
            "triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_in_order
        )
    config = tiny_config(hidden_size=80)
    network, tokens = cuda_network(config, dtype), prompt(70)

    def subject(**settings):
        return job(tokens, 4, sampling=Sampling(temperature=0.8, seed=5), **settings)

    def outcome(*jobs, **settings):
        outcomes, plans = run(network, jobs, deterministic=True, **settings)
        return outcomes[-1], plans

    alone, _ = outcome(subject(), rows=128)
    assert_matches_reference(config, [subject()], [alone], dtype)
    assert outcome(job(prompt(101), 3), subject(), rows=150)[0] == alone

    # Below its budget a window computes pages that other requests may share.
    windowed, later = job(tokens[:60], 1, window=SinkWindow(4, 50)), subject(may_draft=True)
    drafted, plans = outcome(windowed, later, rows=37, drafter=Oracle(tokens + alone.tokens))
    assert later.cached_tokens == 48
    assert any(each.draws > 1 for each in each_segment(plans))
    assert drafted == alone


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_poisoned_request_fails_alone_and_leaves_its_pages_harmless():
    class Poisoned(RandomTensors):
        def read(self, name, *shape):
            tensor = super().read(name, *shape)
            if "embed" in name:
                tensor[0] = math.nan
            return tensor

    network = cuda_network(ONE_LAYER, tensors=Poisoned())
    jobs = [job([0] * 9 + [5], 2), job(prompt(3), 2), job(prompt(2), 2)]
    outcomes, _ = run(network, jobs, pages=2)
    assert outcomes[0].failure.code == AbortCode.NUMERICAL
    assert_matches_reference(ONE_LAYER, jobs[1:], outcomes[1:])


def test_closing_frees_every_buffer_with_ticks_in_flight(monkeypatch):
    if not ON_GPU:  # The interpreter leaves its arguments in reference cycles.
        monkeypatch.setattr(Launch, "__call__", lambda launch: None)
    runner = cuda_network(ONE_LAYER).open_runner(SETTINGS)
    runner.launch(plan_of(segment([5], 0, [1])))
    runner.sample({})
    held = [runner._program.pages.cache, runner._program.sampler.logits]
    alive = [weakref.ref(tensor.untyped_storage()) for tensor in held]
    del held
    gc.disable()
    try:
        runner.close()
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
    runner.close()


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_tick_needs_a_kernel_or_a_buffer_that_opening_did_not_make(deterministic):
    settings = RunnerSettings(Limits(8, 0, 4, 300), None, deterministic)
    runner = cuda_network(ONE_LAYER).open_runner(settings)
    made = runner._program
    compiled, buffers = (
        {step.variant for step in made.every_kernel()},
        len(made._workspace._buffers),
    )
    for long, short, history in itertools.product((0, 12, 40, 200), (1, 3, 20, 100), (1, 30)):
        segments = [segment([1], 0, [0] * history) for _ in range(short)]
        plan = plan_of(*segments, *[segment([1] * long)] * bool(long))
        tape = made.forward(encode_batch(plan, made.group, deterministic)[0])
        tape += made.head_and_sampler(*made.slices(plan.outputs)[-1], Stages(True, False, True))
        assert {step.variant for step in tape if isinstance(step, Launch)} <= compiled
    assert len(made._workspace._buffers) == buffers
    runner.close()


def test_a_kernel_that_cannot_be_loaded_fails_the_opening_which_closes_its_lane(monkeypatch):
    compiled, lane = mock.MagicMock(), open_lane()
    compiled.__getitem__.side_effect = RuntimeError("no C compiler")
    lane.close()
    monkeypatch.setattr(Launch, "compile", lambda launch: compiled)
    with (
        mock.patch.object(
            type(lane), "close", autospec=True, side_effect=type(lane).close
        ) as close,
        pytest.raises(RuntimeError, match="no C compiler"),
    ):
        cuda_network(ONE_LAYER).open_runner(SETTINGS)
    close.assert_called_once()


def test_buckets_are_few_waste_little_and_hold_every_slice():
    sizes = range(1, 5000)
    assert len({bucket(rows) for rows in range(1, 2049)}) < 32
    assert all(rows <= bucket(rows) <= max(rows + 15, rows * 1.25) for rows in sizes)
    assert all(rows <= output_bucket(rows, rows) <= bucket(rows) for rows in sizes)
    for outputs in sizes:
        first = (outputs - 1) // sampler.LOGITS_SLICE * sampler.LOGITS_SLICE
        assert first + bucket(outputs - first) <= bucket(outputs)


def test_a_capture_that_keeps_failing_is_given_up_with_a_warning(monkeypatch):
    lane, attempts, steps = open_lane(), [], []
    monkeypatch.setattr(lane, "capture", attempts.append)
    graphs = Graphs(lane)
    with lane.active():
        with pytest.warns(RuntimeWarning, match="no CUDA graph"):  # noqa: PT031
            for _ in range(5):
                graphs.run("key", lambda: [lambda: steps.append(1)])
        lane.mark()()
    assert (len(attempts), len(steps)) == (CAPTURE_ATTEMPTS, 5)
    lane.close()


def test_the_default_cache_leaves_half_of_the_free_memory():
    config = tiny_config(max_position_embeddings=4096)
    page = memory.page_bytes(config, torch.float16)
    sizes = [memory.gpu_footprint(config, torch.float16, 0, free) for free in (0, 2**20, 2**40)]
    assert [size.kv_cache_bytes for size in sizes] == [page, 2**19, 256 * 256 * page]


def test_running_out_of_memory_gives_the_sizes(monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    config = tiny_config(vocab_size=2**16)
    network = cuda_network(config, torch.float16)
    weights = memory.in_mebibytes(network.footprint().weight_bytes)
    monkeypatch.setattr(program, "Sampler", exhausted)
    with pytest.raises(ModelError, match=rf"MiB free.*{weights}.*2\.0 MiB \(kv_cache_bytes\)"):
        network.open_runner(RunnerSettings(Limits(1024, 0, 1, 1)))
    monkeypatch.setattr(RandomTensors, "read", exhausted)
    with pytest.raises(ModelError, match=f"MiB free: the weights need {weights}"):
        cuda_network(config, torch.float16)


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(InvalidRequest, match=r"^threads"):
        cuda_network(ONE_LAYER).open_runner(RunnerSettings(SETTINGS.limits, threads=2))
    with pytest.raises(ModelError, match=r"^dtype"):
        CudaNetwork(ONE_LAYER, RandomTensors(), DEVICE, torch.float64)
    with pytest.raises(ModelError, match=r"^device"):
        CudaNetwork(ONE_LAYER, RandomTensors(), torch.device("cuda", 99), torch.float16)
