"""Everything that a run found, in a form that `dataclasses.asdict` turns into JSON."""

import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.roofline import Machine, ModelShape
from benchmarks.workloads import Workload


@dataclass
class EngineResults:
    version: str = ""
    runs: dict[str, list[Measurement]] = field(default_factory=dict)
    """The repeats of each workload, by its name."""
    unsupported: list[str] = field(default_factory=list)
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


def _processor_name() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


@dataclass
class Results:
    model: str
    shape: ModelShape
    settings: Settings
    repeats: int
    workloads: list[Workload]
    engines: dict[str, EngineResults]
    machine_samples: list[Machine] = field(default_factory=list)
    bare_import_bytes: int | None = None
    processor: str = field(default_factory=_processor_name)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Results":
        def engine(fields: dict[str, Any]) -> EngineResults:
            runs = {name: [Measurement(**r) for r in each] for name, each in fields["runs"].items()}
            return EngineResults(**fields | {"runs": runs})

        nested = {
            "shape": ModelShape(**fields["shape"]),
            "settings": Settings(**fields["settings"]),
            "workloads": [Workload(**each) for each in fields["workloads"]],
            "engines": {name: engine(each) for name, each in fields["engines"].items()},
            "machine_samples": [Machine(**each) for each in fields["machine_samples"]],
        }
        return cls(**fields | nested)

    @property
    def at_once(self) -> list[Workload]:
        return [each for each in self.workloads if not each.arrivals_per_second]

    @property
    def arriving(self) -> list[Workload]:
        return [each for each in self.workloads if each.arrivals_per_second]

    @property
    def has_failures(self) -> bool:
        return any(engine.failure for engine in self.engines.values())

    @property
    def machine(self) -> Machine:
        """The best that the machine did at any point of the run."""
        return Machine(
            max(sample.read_bytes_per_second for sample in self.machine_samples),
            max(sample.flops for sample in self.machine_samples),
        )
