"""Starts callboard's commands as a user would."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import httpx


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "callboard", *map(str, arguments)]


@contextmanager
def serving(*flags: object) -> Iterator[tuple[int, int]]:
    """The process id and the port of `callboard serve`."""
    serve = command("serve", "--port", 0, *flags)
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if found := re.search(r":(\d+)/v1$", line):
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("callboard serve ended before it listened")
            yield process.pid, int(found[1])
        finally:
            process.terminate()
            process.communicate()


def client(port: int) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
