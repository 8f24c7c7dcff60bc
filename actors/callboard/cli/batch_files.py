"""The two files of `callboard batch`, and how to tell which input lines the output has answered.

Every record begins with its input line's number and digest. So the output is its own journal: it
can be continued exactly when its records match the input's first lines, one for one.
"""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import attrs

from callboard.errors import CallboardError
from callboard.wire import MAX_REQUEST_BYTES


@attrs.frozen
class Line:
    number: int
    content: bytes | None
    """None if it is too long."""
    digest: str

    @property
    def opening(self) -> bytes:
        return f'{{"line": {self.number}, "digest": "{self.digest}", '.encode()

    def record(self, fields: dict[str, Any]) -> bytes:
        rest = json.dumps(fields, ensure_ascii=False, allow_nan=False).removeprefix("{")
        for separator in "\x85\u2028\u2029":  # `splitlines` would break the record at these.
            rest = rest.replace(separator, f"\\u{ord(separator):04x}")
        return self.opening + rest.encode(errors="backslashreplace") + b"\n"


def open_input(path: Path) -> TextIO:
    _require_regular(path)
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def read_lines(file: TextIO, run: str) -> Iterator[Line]:
    """The lines that are not blank. `run` names whatever else the answers depend on."""
    file.seek(0)
    number = 0
    while text := file.readline(MAX_REQUEST_BYTES + 1):
        number += 1
        content = text.strip().encode(errors="surrogateescape")
        too_long = len(content) > MAX_REQUEST_BYTES
        while len(text) > MAX_REQUEST_BYTES and not text.endswith("\n"):
            too_long, text = True, file.readline(MAX_REQUEST_BYTES + 1)
        if content or too_long:
            digest = hashlib.sha256(run.encode() + b"\n" + content).hexdigest()[:16]
            yield Line(number, None if too_long else content, digest)


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    _require_regular(path)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CallboardError(f"another run is writing {path}") from None
        yield file


def _require_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise CallboardError(f"{path} must be a regular file, since a run may have to reread it")


@attrs.define
class Tally:
    done: int = 0
    failed: int = 0


def resume(output: BinaryIO, lines: Iterator[Line]) -> tuple[Tally, list[Line]]:
    """Take from `lines` those that have records, and cut off a record that a kill left unfinished.

    Return what is done, and the line of that record if there was one. Nothing is changed unless the
    whole file is the beginning of this run's output.
    """
    output.seek(0)
    tally = Tally()
    while first := output.read(1):
        if tally.done and first in b"\r\n":  # An editor may have added blank lines.
            continue
        start = output.seek(-1, 1)
        line = next(lines, None)
        if line is None:
            raise _foreign(output, f"its line {tally.done + 1} answers no line of the input")
        head = output.read(len(line.opening))
        if not line.opening.startswith(head):
            raise _foreign(output, f"its line {tally.done + 1} is not for input line {line.number}")
        record = head + output.readline()
        if not record.endswith(b"\n"):
            output.truncate(start)
            return tally, [line]
        try:
            tally.failed += "error" in json.loads(record.decode())
        except (ValueError, RecursionError):
            raise _foreign(output, f"its line {tally.done + 1} is damaged") from None
        tally.done += 1
    return tally, []


def _foreign(output: BinaryIO, reason: str) -> CallboardError:
    return CallboardError(
        f"{output.name} is not the output of this input, model and options: {reason}. "
        "It was left as it is; choose another output file"
    )
