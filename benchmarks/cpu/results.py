"""Everything that a run found, and the JSON file that keeps it."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cpu.processor import description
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
    """One contest: a model in one format, on which the engines are started once."""

    model: str
    shape: ModelShape
    settings: Settings
    repeats: int
    workloads: list[Workload]
    engines: dict[str, EngineResults]
    machine_samples: list[Machine] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The engines that were left out for want of a program or a file."""
    row_seconds: float | None = None
    """If given, a row is not repeated once the engines that would repeat it have had this long."""
    weight_bytes: int | None = None
    """The size of the files of weights that callboard loads."""
    bare_import_bytes: int | None = None
    processor: str = field(default_factory=description)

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
    def has_failures(self) -> bool:
        return any(engine.failure for engine in self.engines.values())

    @property
    def machine(self) -> Machine:
        """The best that the machine did at any point of the run."""
        return Machine(
            max(sample.read_bytes_per_second for sample in self.machine_samples),
            max(sample.flops for sample in self.machine_samples),
        )


def save(contests: list[Results], path: Path) -> None:
    # Moved into place, so that an interruption leaves the earlier file whole.
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(list(map(asdict, contests)), indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> list[Results]:
    return [Results.from_json(each) for each in json.loads(path.read_text())]
