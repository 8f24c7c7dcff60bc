"""The figures of a contest, as the report and the chart show them."""

import statistics
from dataclasses import dataclass

from benchmarks.cpu.engines import PEERS
from benchmarks.cpu.results import Results
from benchmarks.measurement import Measurement
from benchmarks.roofline import decode_limit_of_file, least_seconds
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Row:
    label: str
    workload: Workload
    repeats: dict[str, list[float]]
    """Each engine's seconds for a start, and otherwise its tokens a second."""
    limit: float | None

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.repeats.items()}

    @property
    def speed_up(self) -> float | None:
        """callboard's, over the fastest peer."""
        ours = self.medians.get("callboard")
        peers = [value for name, value in self.medians.items() if name in PEERS]
        if ours is None or not peers:
            return None
        return min(peers) / ours if self.workload.is_a_start else ours / max(peers)

    def written(self, value: float) -> str:
        if self.workload.is_a_start:
            return f"{value:.2f} s"
        return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def rows_of(contest: Results) -> list[Row]:
    """A workload has a row for each phase that it reports, once some engine has run it."""
    rows = []
    for workload in contest.workloads:
        phases: dict[str, dict[str, list[float]]] = {}
        for name, engine in contest.engines.items():
            for run in engine.runs.get(workload.name, []):
                figures = {"": run.seconds} if workload.is_a_start else run.rates(workload)
                for phase, figure in figures.items():
                    phases.setdefault(phase, {}).setdefault(name, []).append(figure)
        limits = _limits(workload, contest)
        rows += [
            Row(f"{contest.model} {workload.name} {phase}".strip(), workload, by, limits.get(phase))
            for phase, by in phases.items()
        ]
    return rows


def _limits(workload: Workload, contest: Results) -> dict[str, float]:
    """By phase, for those phases whose bound follows from the machine's measured rates."""
    shape, machine = contest.shape, contest.machine
    if workload.is_a_start or workload.arrivals_per_second or shape.has_experts:
        return {}
    if not contest.settings.loads_gguf:
        prefill, decode = least_seconds(workload, shape, machine)
        return Measurement(prefill + decode, [], first_token=prefill).rates(workload)
    # The peak of integer arithmetic depends on the format and the method, so only reads bound this.
    if workload.splits_phases and shape.tied_embeddings and contest.weight_bytes:
        return {"decode": decode_limit_of_file(workload, shape, machine, contest.weight_bytes)}
    return {}
