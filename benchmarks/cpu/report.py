"""A run's results as Markdown. To print them again: `python -m benchmarks.cpu.report FILE`."""

import argparse
from pathlib import Path

from benchmarks.cpu.engines import ENGINES, PEERS
from benchmarks.cpu.results import EngineResults, Results, load
from benchmarks.cpu.rows import Row, rows_of
from benchmarks.markdown import cell, table
from benchmarks.workloads import START, Workload

MEBIBYTE = 1 << 20
MILLISECOND = 1e-3
LATENCIES = {
    "First token": "first_token",
    "p99 first token": "p99_first_token",
    "Gap": "median_gap",
    "p99 gap": "p99_gap",
}
LEGEND = """\
Rates are output tokens a second with prefill included, prompt tokens for a prefill, and tokens
after the first for a decode. `start` is the time from before the process exists to the first token,
and `compile` is that with no compiled kernels. The speed-up is over the fastest peer."""


def report(contests: list[Results], all_latencies: bool = False) -> str:
    engines = [name for name in ENGINES if any(name in each.engines for each in contests)]
    sections = [
        f"On {machine_sentences(contests[0])}",
        LEGEND,
        _speeds(contests, engines),
        _latencies(contests, all_latencies),
        _memory(contests, engines),
        "\n".join(f"- {note}" for note in _notes(contests, engines)),
    ]
    return "\n\n".join(filter(None, sections))


def machine_sentences(results: Results) -> str:
    machine, settings = results.machine, results.settings
    slowest_reads = min(sample.read_bytes_per_second for sample in results.machine_samples)
    cut = ", with every engine cut down to AVX2" if settings.avx2 else ""
    return (
        f"{settings.threads} threads of {results.processor}{cut}, "
        f"median of up to {results.repeats}. The limits come from the best rates of this run: "
        f"{machine.flops / 1e9:,.0f} GFLOP/s and {machine.read_bytes_per_second / 1e9:.0f} GB/s "
        f"of reads (down to {slowest_reads / 1e9:.0f} at times), with a bf16 weight in 12 bits."
    )


def _speeds(contests: list[Results], engines: list[str]) -> str:
    def figure(row: Row, name: str, contest: Results) -> str:
        if name not in row.repeats:
            return ""
        is_single = len(row.repeats[name]) == 1 and contest.repeats > 1
        return row.written(row.medians[name]) + ("*" if is_single else "")

    lines = [
        [
            row.label,
            row.workload.sizes,
            *(figure(row, name, contest) for name in engines),
            cell(row.speed_up, "{:.2f}x"),
            row.written(row.limit) if row.limit else "",
        ]
        for contest in contests
        for row in rows_of(contest)
    ]
    return table(["Row", "Requests, in / out", *_titles(engines), "Speed-up", "Limit"], lines)


def _latencies(contests: list[Results], of_all_rows: bool) -> str:
    """They are the point of the rows whose requests arrive at random, so those always have them."""

    def cells(engine: EngineResults, workload: Workload) -> list[str]:
        medians = (engine.median(workload, figure) for figure in LATENCIES.values())
        return [cell(median, "{:,.1f}", MILLISECOND) for median in medians]

    lines = [
        [f"{contest.model} {workload.name}: {PEERS.get(name, name)}", *figures]
        for contest in contests
        for workload in contest.workloads
        if workload.arrivals_per_second or (of_all_rows and not workload.is_a_start)
        for name, engine in contest.engines.items()
        if any(figures := cells(engine, workload))
    ]
    return table(["Milliseconds", *LATENCIES], lines) if lines else ""


def _memory(contests: list[Results], engines: list[str]) -> str:
    def line(contest: Results) -> list[str]:
        peaks = {name: each.median(START, "peak_bytes") for name, each in contest.engines.items()}
        imports, weights = contest.bare_import_bytes, contest.weight_bytes
        ours = peaks.get("callboard")
        sizes = [*map(peaks.get, engines), imports, weights]
        beyond_imports = (ours - imports) / weights if ours and imports and weights else None
        return [
            contest.model,
            *(cell(size, "{:,.0f}", MEBIBYTE) for size in sizes),
            cell(beyond_imports, "{:.2f}x"),
        ]

    lines = [line(contest) for contest in contests if START in contest.workloads]
    header = ["Peak MiB by the first token", *_titles(engines), "Our imports", "Weights"]
    return table([*header, "(Ours - imports) / weights"], lines) if lines else ""


def _notes(contests: list[Results], engines: list[str]) -> list[str]:
    notes = ["A figure with * was timed once."] if contests[0].repeats > 1 else []
    if contests[0].settings.peer_dtype == "float32" and {"vllm", "transformers"} & set(engines):
        notes.append("There are no bf16 instructions, so vLLM and transformers mostly use float32.")
    notes += [f"{PEERS.get(name, name)}: {_remarks(name, contests)}." for name in engines]
    notes += [
        f"Left out of {contest.model}, for want of a program or a file in the peers' folder: "
        f"{', '.join(_titles(contest.missing))}."
        for contest in contests
        if contest.missing
    ]
    return notes


def _remarks(name: str, contests: list[Results]) -> str:
    entered = {each.model: each.engines[name] for each in contests if name in each.engines}
    rows_by_choice: dict[str, list[str]] = {}
    for model, engine in entered.items():
        for workload, (first_run, *_) in engine.runs.items():
            if first_run.settings:
                rows_by_choice.setdefault(first_run.settings, []).append(f"{model} {workload}")
    remarks = [
        *dict.fromkeys(engine.version for engine in entered.values()),
        *(f"**failed** on {model}" for model, engine in entered.items() if engine.failure),
        *(f"{choice} ({', '.join(rows)})" for choice, rows in rows_by_choice.items()),
    ]
    return "; ".join(filter(None, remarks)) or "no remarks"


def _titles(engines: list[str]) -> list[str]:
    return [PEERS.get(name, name) for name in engines]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what benchmarks.cpu wrote with --json")
    parser.add_argument("--latencies", action="store_true", help="give them for every row")
    arguments = parser.parse_args()
    print(report(load(arguments.results), arguments.latencies))
