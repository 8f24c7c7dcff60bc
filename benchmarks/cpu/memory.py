"""Resident memory, as Linux reports it."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

CPU_PATH = "callboard, callboard_runtime.loading, callboard_runtime.backends.cpu.runner"


def process_group_peak_bytes() -> int:
    """The sum of the peaks in this process's group, since an engine may be several processes."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It ended after being listed.
            if os.getpgid(int(process.name)) == os.getpgrp():
                total += _status_bytes((process / "status").read_text(), "VmHWM")
    return total


def bare_import_bytes() -> int:
    """What a process takes that has imported callboard's CPU path, and has loaded nothing."""
    program = f"import {CPU_PATH}; print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", program], text=True)
    return _status_bytes(status, "VmRSS")


def _status_bytes(status: str, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", status)
    return int(found[1]) * 1024 if found else 0  # A zombie has no memory fields.
