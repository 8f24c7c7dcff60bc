"""Runs the GPU tests."""

import subprocess
import sys
import time
from pathlib import Path

_TESTS = Path(__file__).parents[2] / "tests" / "cuda"


def run_tests(deadline: float) -> dict[str, str]:
    """How each file fared. They run side by side, since compiling takes most of their time."""
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--confcutdir={_TESTS}"]
    running = {
        path.name: subprocess.Popen([*command, str(path)], stdout=sys.stderr)
        for path in sorted(_TESTS.glob("test_*.py"))
    }
    verdicts = {}
    for name, process in running.items():
        try:
            failed = process.wait(max(0, deadline - time.monotonic()))
            verdicts[name] = "failed" if failed else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            verdicts[name] = "out of time"
    return verdicts
