"""A case's results as Markdown."""

import statistics

from benchmarks.gpu.cases import Case
from benchmarks.gpu.contest import Outcome
from benchmarks.markdown import cell, table
from benchmarks.measurement import Measurement

MILLISECOND = 1e-3
_HEADER = ["Engine", "Tokens/s", "Of bandwidth", "To faster peer", "First token", "Median gap"]


def report(name: str, case: Case, outcome: Outcome, bytes_per_second: float) -> str:
    typical = {engine: _median_run(runs) for engine, runs in outcome.runs.items()}
    peers = [_rate(run) for engine, run in typical.items() if engine.startswith("transformers")]
    best_peer = max(peers, default=0)

    def row(engine: str, run: Measurement) -> list[str]:
        is_whole = sum(run.output_lengths) == sum(case.output_lengths)
        read_rate = case.bytes_to_read() / run.seconds if is_whole else None
        return [
            engine,
            cell(_rate(run), "{:,.0f}"),
            cell(read_rate, "{:.0%}", unit=bytes_per_second),
            cell(_rate(run), "{:.2f}x", unit=best_peer) if best_peer else "",
            cell(run.first_token, "{:,.1f} ms", MILLISECOND),
            cell(run.median_gap, "{:,.2f} ms", MILLISECOND),
        ]

    notes = [f"- {engine}: {run.settings}." for engine, run in typical.items() if run.settings]
    notes += [f"- {engine}: **{why}**." for engine, why in outcome.failures.items()]
    plain, exact = typical.get("callboard"), typical.get("callboard, deterministic")
    if plain and exact:
        notes.append(f"- Determinism adds {exact.seconds / plain.seconds - 1:.0%} to the time.")
    heading = (
        f"## {name}\n\nRequests: {case.workload.requests}. Tokens in: {sum(case.prompt_lengths):,}."
        f" Tokens out: {sum(case.output_lengths):,}. Median of {case.repeats}, after a warm-up."
    )
    rows = [row(engine, run) for engine, run in typical.items()]
    return "\n\n".join([heading, table(_HEADER, rows), "\n".join(notes)])


def _rate(run: Measurement) -> float:
    return sum(run.output_lengths) / run.seconds


def _median_run(runs: list[Measurement]) -> Measurement:
    return runs[list(map(_rate, runs)).index(statistics.median_high(map(_rate, runs)))]
