"""The process that holds one engine. It answers each line of JSON with another."""

import contextlib
import json
import os
import pkgutil
import sys
from dataclasses import asdict
from typing import Any

from benchmarks.cpu.engines import ENGINES, Engine
from benchmarks.cpu.settings import Settings
from benchmarks.workloads import Workload


def answer(engine: Engine, command: dict[str, Any]) -> Any:
    match command:
        case {"action": "version"}:
            return engine.version()
        case {"action": "first_token", "prompt": prompt}:
            return engine.first_token(prompt)
        case {"action": "peak_bytes"}:
            return engine.peak_bytes()
        case {"action": "prepare", "workload": fields}:
            workload = Workload(**fields)
            if supported := engine.supports(workload):
                engine.warm_up(workload)
            return supported
        case {"action": "run", "workload": fields, "prompts": prompts}:
            workload = Workload(**fields)
            measurement = engine.run(workload, prompts)
            measurement.check(workload)
            return asdict(measurement)
    raise ValueError(f"unknown command: {command}")


def main(name: str, settings_json: str) -> None:
    # Engines print as they please, so the replies get standard output to themselves.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine_class = pkgutil.resolve_name(ENGINES[name])
    with contextlib.closing(engine_class(Settings(**json.loads(settings_json)))) as engine:
        for line in sys.stdin:
            print(json.dumps(answer(engine, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
