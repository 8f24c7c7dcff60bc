"""The contests of a run as one Markdown table."""

from benchmarks.cpu.engines import INTERFACES, PEERS
from benchmarks.cpu.report import machine_sentences
from benchmarks.cpu.results import Results
from benchmarks.features.cases import plain_row_of
from benchmarks.markdown import cell, table
from benchmarks.roofline import tokens_per_second_limit
from benchmarks.workloads import Workload

RIVALS = ("vllm", "llama.cpp")
NOTES = """\
- Rates are output tokens a second with prefill included, or prompt tokens for scoring. The two last
  columns are for callboard's slowest interface in the row.
- "none": the interface does not offer the feature. An empty cell was not run.
- †: that peer's plain row, of the same sizes. vLLM has no windows, and is not run quantised.
  llama-batched-bench only decodes, and does not sample even for choices.
- vLLM does not compile a model that has adapters on a CPU.
- HTTP and vLLM have no sessions, so their clients send all messages again. The chat template's
  tokens come on top of a session's sizes.
- A batch file has a new process, so its rate includes first uses, such as a first schema's set-up.
- int8 and int4 are beside llama.cpp's Q8_0 and Q4_0.
- Speculation quotes a passage, and its limit is that of plain decoding. Random weights make a model
  loop, which flatters it."""


def report(contests: list[Results]) -> str:
    header = ["Case", "Requests, in / out", *INTERFACES.values(), *map(PEERS.__getitem__, RIVALS)]
    header += ["Limit", "To fastest peer", "Of limit"]
    rows = [
        _row(workload, contest, [each for each in contests if each.model == contest.model])
        for contest in contests
        for workload in contest.workloads
    ]
    notes = f"{NOTES}\n- vLLM computes in {contests[0].settings.peer_dtype}."
    if missing := dict.fromkeys(PEERS[name] for each in contests for name in each.missing):
        notes += f"\n- Not in the peers' folder: {', '.join(missing)}."
    return "\n\n".join([f"On {machine_sentences(contests[0])}", table(header, rows), notes])


def _row(workload: Workload, contest: Results, same_model: list[Results]) -> list[str]:
    ours = [_outcome(name, workload, contest) for name in INTERFACES]
    peers = [_peer_outcome(name, workload, contest, same_model) for name in RIVALS]
    slowest = min((rate for rate, _ in ours if rate), default=None)
    fastest_peer = max((rate for rate, _ in peers if rate), default=None)
    limit = tokens_per_second_limit(
        workload, contest.shape, contest.machine, contest.settings.quantize
    )
    return [
        f"{contest.model} {workload.name}",
        workload.sizes,
        *(cell(rate, "{:,.0f}") + remark for rate, remark in [*ours, *peers, (limit, "")]),
        cell(slowest, "{:.2f}x", unit=fastest_peer) if fastest_peer else "",
        cell(slowest, "{:.0%}", unit=limit),
    ]


def _outcome(name: str, workload: Workload, contest: Results) -> tuple[float | None, str]:
    """An engine's rate, or the reason that it has none."""
    if (engine := contest.engines.get(name)) is None:
        return None, ""
    if workload.name in engine.unsupported:
        return None, "none" if name in INTERFACES else ""
    rate = engine.tokens_per_second(workload)
    return rate, "**failed**" if engine.failure and rate is None else ""


def _peer_outcome(
    name: str, workload: Workload, contest: Results, same_model: list[Results]
) -> tuple[float | None, str]:
    rate, remark = _outcome(name, workload, contest)
    if rate or remark:
        return rate, remark
    for other in same_model:
        for plain in other.workloads:
            if plain.name == plain_row_of(workload) and (rate := _outcome(name, plain, other)[0]):
                return rate, "†"
    return None, ""
