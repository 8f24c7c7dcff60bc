"""A run's results as Markdown."""

import statistics

from benchmarks.cpu.engines import PEERS
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.markdown import cell, table
from benchmarks.roofline import tokens_per_second_limit
from benchmarks.workloads import Workload

MEBIBYTE = 1 << 20
MILLISECOND = 1e-3


def report(results: Results) -> str:
    sections = [_heading(results)]
    if results.at_once:
        sections += [
            "Tokens a second: output tokens with prefill included, or prompt tokens for `prefill`.",
            _throughput(results),
            "Milliseconds to the first token / median gap between tokens / p99 gap.",
            _latency(results),
        ]
    if results.arriving:
        sections += [
            "Poisson arrivals with mixed lengths and cancels. Times are in milliseconds.",
            _under_load(results),
        ]
    sections += ["Start-up and peak resident memory.", _footprint(results), _notes(results)]
    return "\n\n".join(sections)


def _heading(results: Results) -> str:
    return f"{results.model} in bf16 on {machine_sentences(results)}"


def machine_sentences(results: Results) -> str:
    machine = results.machine
    slowest_reads = min(sample.read_bytes_per_second for sample in results.machine_samples)
    return (
        f"{results.settings.threads} threads of {results.processor}, "
        f"median of {results.repeats}. The limits come from the best rates of this run: "
        f"{machine.flops / 1e9:,.0f} GFLOP/s and {machine.read_bytes_per_second / 1e9:.0f} GB/s "
        f"of reads (down to {slowest_reads / 1e9:.0f} at times), with a bf16 weight in 12 bits."
    )


def _throughput(results: Results) -> str:
    def row(workload: Workload) -> list[str]:
        rates = {name: each.tokens_per_second(workload) for name, each in results.engines.items()}
        limit = tokens_per_second_limit(workload, results.shape, results.machine)
        ours = rates.get("callboard")
        peers = [rate for name, rate in rates.items() if rate and name in PEERS]
        return [
            f"`{workload.name}`",
            *(cell(rate, "{:,.0f}") for rate in [*rates.values(), limit]),
            cell(ours, "{:.2f}x", unit=max(peers)) if peers else "",
            cell(ours, "{:.0%}", unit=limit),
        ]

    header = ["Workload", *results.engines, "Limit", "To fastest peer", "Of limit"]
    return table(header, map(row, results.at_once))


def _latency(results: Results) -> str:
    def figures(engine: EngineResults, workload: Workload) -> str:
        templates = {"first_token": "{:,.0f}", "median_gap": "{:,.1f}", "p99_gap": "{:,.1f}"}
        cells = [
            cell(engine.median(workload, figure), template, MILLISECOND)
            for figure, template in templates.items()
        ]
        return " / ".join(filter(None, cells))

    rows = [
        [f"`{workload.name}`", *(figures(engine, workload) for engine in results.engines.values())]
        for workload in results.at_once
    ]
    return table(["Workload", *results.engines], rows)


def _under_load(results: Results) -> str:
    figures = {
        "First token": "first_token",
        "p99 first token": "p99_first_token",
        "Gap": "median_gap",
        "p99 gap": "p99_gap",
    }
    rows = [
        [
            f"`{workload.name}`, {workload.arrivals_per_second:g} a second: {name}",
            *(cell(engine.median(workload, f), "{:,.1f}", MILLISECOND) for f in figures.values()),
            cell(engine.tokens_per_second(workload), "{:,.0f}"),
        ]
        for workload in results.arriving
        for name, engine in results.engines.items()
        if workload.name in engine.runs
    ]
    return table(["Load", *figures, "Tokens/s"], rows)


def _footprint(results: Results) -> str:
    def row(name: str, engine: EngineResults) -> list[str]:
        starts = engine.startup_seconds
        return [
            name,
            cell(statistics.median(starts) if starts else None, "{:.2f} s"),
            cell(engine.first_token_peak_bytes, "{:,.0f} MiB", MEBIBYTE),
            cell(engine.peak_bytes, "{:,.0f} MiB", MEBIBYTE),
        ]

    header = ["Engine", "Process start to first token", "Peak by first token", "Peak in the run"]
    return table(header, (row(name, engine) for name, engine in results.engines.items()))


def _notes(results: Results) -> str:
    notes = [f"The weights take {results.shape.weight_bytes / MEBIBYTE:,.0f} MiB."]
    if results.bare_import_bytes:
        size = results.bare_import_bytes / MEBIBYTE
        notes.append(f"Importing torch, numba and tokenizers alone takes {size:,.0f} MiB.")
    for name, engine in results.engines.items():
        remarks = [engine.version, "**failed**" if engine.failure else ""]
        once = [f"`{workload}`" for workload, runs in engine.runs.items() if len(runs) == 1]
        once += ["start-up"] if len(engine.startup_seconds) == 1 else []
        if once and results.repeats > 1:
            remarks.append(f"timed once: {', '.join(once)}")
        remarks += [
            f"`{workload}` with {runs[0].settings}"
            for workload, runs in engine.runs.items()
            if runs and runs[0].settings
        ]
        notes.append(f"{name}: {'; '.join(filter(None, remarks))}.")
    return "\n".join(f"- {note}" for note in notes)
