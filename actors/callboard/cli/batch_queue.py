"""Runs a batch file's lines together, and hands their records on in order."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import anyio
import attrs

import callboard
from callboard.cli.batch_files import Line
from callboard.cli.batch_records import answer

MAX_UNANSWERED = 1024
MAX_UNWRITTEN = 8192
"""How far the others can get past one slow line."""
MAX_UNWRITTEN_BYTES = 32 * 2**20
"""Of input."""


@attrs.define
class _Slot:
    line: Line
    fields: dict[str, Any] | None = None


class BatchQueue:
    def __init__(
        self,
        runtime: callboard.Runtime,
        defaults: dict[str, Any],
        write: Callable[[Line, dict[str, Any]], None],
    ) -> None:
        self._runtime, self._defaults, self._write = runtime, defaults, write
        self._unwritten: deque[_Slot] = deque()
        self._unanswered = self._bytes = 0
        self._answered = anyio.Event()

    async def run(self, lines: Iterable[Line]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for line in lines:
                    while self._is_full():
                        self._answered = anyio.Event()
                        await self._answered.wait()
                    self._unwritten.append(slot := _Slot(line))
                    self._unanswered += 1
                    self._bytes += len(line.content or b"")
                    tasks.start_soon(self._answer, slot)
        except* (callboard.CallboardError, OSError) as group:
            raise group.exceptions[0] from None

    def _is_full(self) -> bool:
        return (
            self._unanswered >= MAX_UNANSWERED
            or len(self._unwritten) >= MAX_UNWRITTEN
            or self._bytes >= MAX_UNWRITTEN_BYTES
        )

    async def _answer(self, slot: _Slot) -> None:
        slot.fields = await answer(self._runtime, slot.line.content, self._defaults)
        self._unanswered -= 1
        while self._unwritten and (fields := self._unwritten[0].fields) is not None:
            head = self._unwritten[0]
            head.fields = None  # If the write fails, nothing may be written after it.
            self._write(head.line, fields)
            self._unwritten.popleft()
            self._bytes -= len(head.line.content or b"")
        self._answered.set()
