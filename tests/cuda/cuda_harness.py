"""Tiny random models, and ways to run them on the cuda and the reference back ends."""

import random
import zlib
from array import array
from collections import defaultdict, deque

import attrs
import pytest
import torch

from callboard_runtime.backends.cuda.gpu_lane import GpuLane
from callboard_runtime.backends.cuda.lane import InterpreterLane
from callboard_runtime.backends.cuda.runner import CudaNetwork
from callboard_runtime.backends.reference import ReferenceNetwork
from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.models.config import parse_config
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import Plan, Sampling, Segment
from callboard_runtime.scheduling.reports import Advanced, Failed, Scored
from callboard_runtime.scheduling.scheduler import Limits, Scheduler

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPES = [torch.float16, torch.bfloat16 if ON_GPU else torch.float32]
EXACT = torch.float16 if ON_GPU else torch.float32
"""The most exact type that the back end takes here."""
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")


def tiny_config(**changes):
    written = {
        "model_type": "qwen3",
        "vocab_size": 200,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    return parse_config(written | changes)


class RandomTensors:
    """The same for the same name, and exact in every dtype."""

    def __contains__(self, name):
        return False

    def read(self, name, *shape):
        values = noise(*shape, seed=zlib.crc32(name.encode()))
        if "norm" in name:
            values = 1 + values / 4
        elif "embed" not in name:
            values /= shape[-1] ** 0.5
        return values.bfloat16().float()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def prompt(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(1, 200), k=length)


def open_lane():
    return GpuLane(DEVICE) if ON_GPU else InterpreterLane()


def run_tape(lane, tape):
    if ON_GPU:  # The test filled the tape's buffers on another stream.
        torch.cuda.synchronize()
    with lane.active():
        lane.run(tape)
        lane.mark()()


def cuda_network(config, dtype=EXACT, tensors=None):
    return CudaNetwork(config, tensors or RandomTensors(), DEVICE, dtype)


def reference_network(config):
    return ReferenceNetwork(config, RandomTensors(), torch.device("cpu"), torch.float32)


def job(tokens, max_tokens=1, *, choices=1, guide=None, sampling=None, **settings):
    made = Job(tokens, max_tokens, **settings)
    for _ in range(choices):
        made.add_choice(sampling or Sampling(), guide)
    return made


def segment(tokens, start=0, pages=(), *, skipped=0, targets=(), draws=1, **settings):
    sequence = job([], **settings).sequences[0]
    return Segment(sequence, start, tokens, array("i", pages), skipped, 0, list(targets), draws)


def plan_of(*segments, copies=()):
    plan = Plan(list(segments), list(copies))
    for each in segments:
        each.first_output = plan.outputs
        plan.rows += len(each.tokens)
        plan.outputs += each.outputs
    return plan


def tick(runner, plan):
    runner.launch(plan)
    runner.sample({})
    return runner.collect()


@attrs.define
class Outcome:
    tokens: list = attrs.Factory(list)
    logprobs: list = attrs.Factory(list)
    scores: list = attrs.Factory(list)
    failure: object = None


def run(network, jobs, *, pages=64, host_pages=0, rows=64, deterministic=None, drafter=None):
    """Run jobs with two ticks in flight where the plans allow. Return outcomes and plans."""
    limits = Limits(pages, host_pages, 16, rows)
    scheduler = Scheduler(limits, drafter)
    engine = Engine(lambda: network.open_runner(RunnerSettings(limits, None, deterministic)))
    for each in jobs:
        scheduler.add(each)
    outcomes, plans, flying = defaultdict(Outcome), [], deque()
    while True:
        while len(flying) < 2 and all(plan.predictable for plan in flying):
            if not (plan := scheduler.schedule()):
                break
            engine.launch(plan)
            flying.append(plan)
        if not flying:
            break
        plans.append(flying.popleft())
        scheduler.accept(attrs.evolve(plans[-1], segments=plans[-1].segments[:]), engine.collect())
        engine.steer()
        for report in scheduler.take_reports():
            outcome = outcomes[report.job]
            if isinstance(report, Advanced) and report.index == 0:
                outcome.tokens += report.tokens
                outcome.logprobs += report.logprobs
            elif isinstance(report, Scored):
                outcome.scores += report.logprobs
            elif isinstance(report, Failed):
                outcome.failure = report
    engine.close()
    return [outcomes[each] for each in jobs], plans


def assert_matches_reference(config, jobs, outcomes, dtype=EXACT):
    """Have the reference score what was generated, so that a near tie cannot part the two."""
    reference = reference_network(config)
    for original, outcome in zip(jobs, outcomes, strict=True):
        assert len(outcome.tokens) == original.max_tokens
        scoring = job(original.prompt + outcome.tokens, 0, score_from=0, window=original.window)
        (expected,), _ = run(reference, [scoring], pages=128, rows=512)
        actual = outcome.scores + outcome.logprobs
        assert actual == pytest.approx(expected.scores[-len(actual) :], abs=TOLERANCE[dtype])
