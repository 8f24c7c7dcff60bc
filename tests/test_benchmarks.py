"""The benchmarks credit only work that was done, and time it from the right moment."""

import statistics
import subprocess
import sys
from dataclasses import replace

import pytest

import callboard
from benchmarks import measurement
from benchmarks.cpu import plan, processor
from benchmarks.cpu.arguments import parse_arguments
from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.environment import environment_for
from benchmarks.cpu.report import report as contest_report
from benchmarks.cpu.results import EngineResults, Results, load, save
from benchmarks.cpu.rows import rows_of
from benchmarks.cpu.settings import Settings
from benchmarks.cpu.turns import engines_due
from benchmarks.cpu.worker_handle import REPOSITORY
from benchmarks.features.cases import FEATURES, MODELS, workload_for
from benchmarks.features.report import report
from benchmarks.gpu.models import CONFIGS
from benchmarks.measurement import Measurement, Timeline
from benchmarks.roofline import Machine, ModelShape, tokens_per_second_limit
from benchmarks.streaming import requests_for, stream_all
from benchmarks.traffic import Visit
from benchmarks.workloads import CPU_WORKLOADS, START, Workload
from callboard.testing import ScriptedModel

SHAPE = ModelShape.from_config(CONFIGS["llama-3.2-1b"])
MACHINE = Machine(read_bytes_per_second=50e9, flops=1e12)
PAIR = Workload("pair", requests=2, own_tokens=5, output_tokens=3)
CHAT = Workload("chat", requests=1, own_tokens=100, output_tokens=11, splits_phases=True)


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


def test_results_come_back_from_their_json(tmp_path):
    save([features_contest()], tmp_path / "results.json")
    assert load(tmp_path / "results.json") == [features_contest()]


def contest_of(workload, runs, **settings):
    """`runs` has each engine's seconds in all and seconds to the first token."""
    engines = {
        name: EngineResults(runs={workload.name: [Measurement(seconds, [], first_token)]})
        for name, (seconds, first_token) in runs.items()
    }
    settings = Settings("folder", 100, 1024, **settings)
    return Results("1B Q4_0", SHAPE, settings, 3, [workload], engines, [MACHINE])


def test_each_phase_is_set_beside_its_own_fastest_peer_and_only_reads_limit_a_quantised_model():
    runs = {"callboard": (1.25, 1), "llama.cpp": (4.5, 4), "ik_llama.cpp": (4, 2)}
    contest = replace(contest_of(CHAT, runs, loads_gguf=True), weight_bytes=10**9)
    prefill, decode = rows_of(contest)
    assert (prefill.medians["callboard"], prefill.speed_up, prefill.limit) == (100, 2, None)
    assert (decode.medians["callboard"], decode.speed_up) == (40, 2)
    assert 49 < decode.limit < 50


def test_a_start_that_takes_longer_is_a_speed_up_below_one():
    runs = {"callboard": (4, None), "llama.cpp": (1, None), "vllm": (60, None)}
    (row,) = rows_of(contest_of(START, runs))
    assert row.speed_up == 0.25


def test_a_peer_repeats_only_if_it_is_near_the_lead_in_some_phase_and_the_row_has_time():
    runs = {"callboard": (9, 8), "llama.cpp": (5, 4), "ik_llama.cpp": (3, 1), "vllm": (4, 2)}
    contest = contest_of(CHAT, runs)
    due = ["callboard", "llama.cpp", "ik_llama.cpp"]
    assert engines_due(CHAT, 1, contest) == due
    assert engines_due(CHAT, 1, replace(contest, row_seconds=18)) == due
    assert engines_due(CHAT, 1, replace(contest, row_seconds=16)) == []


@pytest.mark.parametrize(
    ("name", "factor", "sizes"),
    [
        ("prefix", 0.75, "32, 768 shared + 24 / 48"),
        ("prefill", 3, "1, 6144 / 1"),
        ("chat", 0.001, "1, 2 / 2"),
        ("start", 3, "1, 16 / 1"),
    ],
)
def test_scaling_changes_the_lengths_but_not_the_kind_of_work(name, factor, sizes):
    assert CPU_WORKLOADS[name].scaled(factor).sizes == sizes


def test_options_choose_among_the_usual_rows_unless_they_name_both_models_and_workloads(capsys):
    chosen = parse_arguments(["--formats", "bf16", "--workloads", "solo,chat"])
    assert chosen.rows == {("135M", "bf16"): ["solo"], ("1.7B", "bf16"): ["chat"]}
    named = parse_arguments(["--models", "1.7B", "--formats", "bf16", "--workloads", "light"])
    assert named.rows == {("1.7B", "bf16"): ["light"]}
    with pytest.raises(SystemExit):
        parse_arguments(["--workloads", "solo,light"])
    assert "light is not a usual row" in capsys.readouterr().err


STAND_IN = """#!/bin/sh
echo "$@" >> "$0.calls"
touch llama.log
echo "main: n_kv_max = 256" >&2
case "$*" in *"-ntg 0"*) sleep 1 ;; esac
case "$*" in *"-fa off"*) prefill=2.000 ;; *) prefill=4.000 ;; esac
echo "|    PP |  TG | B | N_KV |   T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |"
echo "| ${8} | ${10} | ${12} | 0 | $prefill |      0.0 |  3.000 |     -nan | 0.0 |   0.0 |"
"""


def test_a_contest_takes_the_peers_in_the_folder_with_their_best_flags(tmp_path, monkeypatch):
    program = tmp_path / "ik/bin/llama-batched-bench"
    for file in (program, tmp_path / "gguf/1.7B-Q4_K_M.gguf"):
        file.parent.mkdir(parents=True)
        file.write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setattr(plan, "model_folder", lambda name: tmp_path)
    monkeypatch.setattr(plan, "model_shape", lambda folder: SHAPE)
    options = ["--peers", str(tmp_path), "--engines", "llama.cpp,ik_llama.cpp", "--repeats", "1"]
    contest = plan.plan_contest("1.7B", "Q4_K_M", parse_arguments(options))
    contest.machine_samples = [MACHINE]
    run_contest(contest)

    prefill, decode, start = (row.medians["ik_llama.cpp"] for row in rows_of(contest))
    assert (prefill, decode) == (280 / 2, 36 / 3)
    assert start < 1  # The clock stops after the warm-up pass, and not when the program ends.
    assert all("-rtr" in call for call in program.with_suffix(".calls").read_text().splitlines())
    assert not (REPOSITORY / "llama.log").exists()
    assert contest_report([contest]).endswith("in the peers' folder: llama.cpp.")


def test_our_worker_imports_nothing_slow_of_its_own():
    program = (
        "import sys, callboard; before = set(sys.modules);"
        "import benchmarks.cpu.worker, benchmarks.cpu.engines.callboard;"
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - before})"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert set(output.split()) - sys.stdlib_module_names <= {"benchmarks", "anyio", "sniffio"}


def test_cutting_down_to_avx2_hides_newer_instructions_from_numba_and_the_peers(monkeypatch):
    host = dict.fromkeys(["avx2", "fma", "avx512f", "avx512bf16"], True)
    monkeypatch.setattr(processor.llvmlite.binding, "get_host_cpu_features", lambda: host)
    assert (processor.fastest_dtype(), processor.fastest_dtype(avx2=True)) == (
        "bfloat16",
        "float32",
    )
    assert processor.features(avx2=True) == {"avx2", "fma"}
    variables = environment_for("callboard", Settings("folder", 100, 1024, avx2=True))
    assert {"+avx2", "+fma", "+f16c"} <= set(variables["NUMBA_CPU_FEATURES"].split(","))
    assert "avx512" not in variables["NUMBA_CPU_FEATURES"]
