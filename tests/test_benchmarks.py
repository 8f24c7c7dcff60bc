"""The benchmarks credit only work that was done, and time it from the right moment."""

import json
import statistics
from dataclasses import asdict, replace

import pytest

import callboard
from benchmarks import measurement
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.settings import Settings
from benchmarks.features.cases import FEATURES, MODELS, workload_for
from benchmarks.features.report import report
from benchmarks.gpu.models import CONFIGS
from benchmarks.measurement import Measurement, Timeline
from benchmarks.roofline import Machine, ModelShape, tokens_per_second_limit
from benchmarks.streaming import requests_for, stream_all
from benchmarks.traffic import Visit
from benchmarks.workloads import CPU_WORKLOADS, Workload
from callboard.testing import ScriptedModel

SHAPE = ModelShape.from_config(CONFIGS["llama-3.2-1b"])
MACHINE = Machine(read_bytes_per_second=50e9, flops=1e12)
PAIR = Workload("pair", requests=2, own_tokens=5, output_tokens=3)


@pytest.mark.parametrize("name", ["light", "heavy"])
def test_a_poisson_load_has_its_stated_rate_lengths_and_cancels(name):
    workload = CPU_WORKLOADS[name]
    visits = workload.visits
    prompts = [len(prompt) for prompt in workload.prompts(1000, seed=0)]
    assert visits == workload.visits
    assert 18 < visits[-1].arrival_seconds < 20
    assert prompts == [visit.prompt_tokens for visit in visits]
    assert statistics.median(prompts) == workload.own_tokens
    assert max(prompts) > 9 * workload.own_tokens
    assert sum(0 < visit.read_tokens < visit.output_tokens for visit in visits) == len(visits) / 5


def test_a_timeline_counts_from_arrival_and_stops_crediting_at_a_cancel(monkeypatch):
    monkeypatch.setattr(measurement.time, "perf_counter", iter([100, 107, 109, 115, 120]).__next__)
    visit = Visit(arrival_seconds=5, prompt_tokens=1, output_tokens=9, read_tokens=4)
    timeline = Timeline()
    cancels = [timeline.record("a", tokens, visit) for tokens in (1, 1, 5)]
    run = timeline.finish()
    monkeypatch.undo()
    assert cancels == [False, False, True]
    assert (run.seconds, run.output_lengths, run.first_token, run.p99_gap) == (20, [4], 2, 3)


@pytest.mark.anyio
async def test_a_poisson_load_runs_to_the_lengths_that_it_is_credited_with():
    workload = replace(CPU_WORKLOADS["light"], own_tokens=8, arrivals_per_second=1e9)
    requests = requests_for(workload, workload.prompts(100, seed=0))
    async with callboard.open_runtime(ScriptedModel([" word"] * 400)) as runtime:
        run = await stream_all(runtime, requests, workload.visits)
    assert sum(run.output_lengths) == workload.counted_tokens
    assert workload.counted_tokens < sum(visit.output_tokens for visit in workload.visits)


@pytest.mark.parametrize(
    ("feature", "done", "short"),
    [
        ({}, {}, {"output_lengths": [3, 2]}),
        ({"choices": 2}, {"output_lengths": [3] * 4}, {}),
        ({"scores_prompt": True}, {"scored_tokens": 8}, {"scored_tokens": 7}),
        (
            {"constrained": True},
            {"constrained_texts": ['{"title":"A', '{ "title": "B']},
            {"constrained_texts": ['{"title":"A', "Once upon"]},
        ),
        (
            {"constrained": True},
            {"constrained_texts": ["{", "{\n\t"]},
            {"constrained_texts": ["{", "\n\t"]},
        ),
    ],
)
def test_a_run_that_did_less_is_refused(feature, done, short):
    workload, run = replace(PAIR, **feature), Measurement(1.0, [3, 3])
    replace(run, **done).check(workload)
    with pytest.raises(ValueError, match="pair needs"):
        replace(run, **short).check(workload)


def test_the_limit_of_one_request_follows_the_bits_of_its_weights():
    solo = Workload("solo", requests=1, own_tokens=1, output_tokens=9)
    whole, int8 = (tokens_per_second_limit(solo, SHAPE, MACHINE, each) for each in (None, "int8"))
    packed_bytes = SHAPE.weight_bytes * 12 / 16
    assert whole == pytest.approx(MACHINE.read_bytes_per_second / packed_bytes, rel=1e-3)
    assert int8 / whole == pytest.approx(12 / 8.5, rel=1e-3)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_every_case_asks_for_the_tokens_that_it_counts(model):
    for workload in (workload_for(f, size, model) for f in FEATURES for size in model.sizes):
        _, options = requests_for(workload, workload.prompts(100, seed=0))[0]
        assert options["max_tokens"] * workload.turns == workload.output_tokens


def features_contest():
    plain, sessions = (workload_for(f, "small", MODELS["135M"]) for f in ("plain", "sessions"))

    def engine(rates, unsupported=()):
        runs = {w.name: [Measurement(w.counted_tokens / rate, [])] for w, rate in rates.items()}
        return EngineResults(runs=runs, unsupported=list(unsupported))

    engines = {
        "callboard": engine({plain: 200, sessions: 180}),
        "callboard-batch": engine({plain: 150}, [sessions.name]),
        "vllm": engine({plain: 80, sessions: 60}),
        "llama.cpp": engine({plain: 100}, [sessions.name]),
    }
    settings = Settings("folder", 100, 1024, adapter_folders=[])
    return Results("135M", SHAPE, settings, 1, [plain, sessions], engines, [MACHINE])


def test_the_table_sets_our_slowest_interface_beside_the_fastest_peer():
    lines = [line for line in report([features_contest()]).splitlines() if "| 135M" in line]
    rows = [[cell.strip() for cell in line.split("|")] for line in lines]
    assert [[*row[3:9], row[10]] for row in rows] == [
        ["200", "", "", "150", "80", "100", "1.50x"],
        ["180", "", "", "none", "60", "100†", "1.80x"],
    ]


def test_results_come_back_from_their_json():
    results = features_contest()
    assert Results.from_json(json.loads(json.dumps(asdict(results)))) == results
