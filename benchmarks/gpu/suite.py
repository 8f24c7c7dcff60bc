"""Runs the GPU tests."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

_TESTS = Path(__file__).parents[2] / "tests" / "cuda"
_SECONDS_TO_REPORT = 5


def run_tests(deadline: float) -> dict[str, str]:
    """How each file fared. They run side by side, since compiling takes most of their time."""
    paths = sorted(_TESTS.glob("test_*.py"))
    with ThreadPoolExecutor(len(paths)) as threads:
        verdicts = threads.map(partial(_run_file, deadline=deadline), paths)
        return {path.name: verdict for path, verdict in zip(paths, verdicts, strict=True)}


def _run_file(path: Path, deadline: float) -> str:
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--confcutdir={_TESTS}", str(path)]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            verdict = "failed" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
            process.send_signal(signal.SIGINT)  # Killed, pytest would not say what has failed.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_REPORT)
            process.kill()
        log.seek(0)
        sys.stderr.write(f"{path.name}: {verdict}\n{log.read()}\n")
    return verdict
