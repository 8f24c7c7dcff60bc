"""Everything that a run found, in a form that `dataclasses.asdict` turns into JSON."""

import statistics
from dataclasses import dataclass, field

from benchmarks.measurement import Measurement
from benchmarks.roofline import Machine, ModelShape
from benchmarks.workloads import Workload


@dataclass
class EngineResults:
    version: str = ""
    runs: dict[str, list[Measurement]] = field(default_factory=dict)
    """The repeats of each workload, by its name."""
    startup_seconds: list[float] = field(default_factory=list)
    first_token_peak_bytes: int | None = None
    peak_bytes: int | None = None
    failure: str | None = None

    def median(self, workload: Workload, figure: str) -> float | None:
        """The median over repeats of one field of `Measurement`."""
        values = [getattr(run, figure) for run in self.runs.get(workload.name, [])]
        return statistics.median(values) if values and None not in values else None

    def tokens_per_second(self, workload: Workload) -> float | None:
        seconds = self.median(workload, "seconds")
        return None if seconds is None else workload.counted_tokens / seconds


@dataclass
class Results:
    model: str
    shape: ModelShape
    processor: str
    threads: int
    repeats: int
    workloads: list[Workload]
    engines: dict[str, EngineResults]
    machine_samples: list[Machine] = field(default_factory=list)
    bare_import_bytes: int | None = None

    @property
    def machine(self) -> Machine:
        """The best that the machine did at any point of the run."""
        return Machine(
            max(sample.read_bytes_per_second for sample in self.machine_samples),
            max(sample.flops for sample in self.machine_samples),
        )
