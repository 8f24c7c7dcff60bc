"""The buffers and the records that a tape is made of."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels.on_demand import compiled_address
from callboard_runtime.backends.cpu.kernels.records import OP, Kind
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up


@attrs.frozen(eq=False)
class Rows:
    """An activation. Its buffer goes back to the recorder when the model lets go of it."""

    buffer: Array  # [rows, stride]
    width: int
    on_outputs: bool

    def fields(self, role: str) -> dict[str, int]:
        return {role: address(self.buffer), f"{role}_stride": self.buffer.shape[1]}


class Recorder:
    """It keeps two lists of ops, so that a tick without adapters pays nothing for them."""

    def __init__(self, max_rows: int, operand: np.generic) -> None:
        self.plain: list[dict[str, Any]] = []
        self.adapted: list[dict[str, Any]] = []
        self._open = [self.plain, self.adapted]
        self._max_rows, self._operand = max_rows, operand
        self._arena = Arena()
        self._memory: list[Array] = []
        self._spare: defaultdict[tuple[int, np.dtype[np.generic]], list[Array]] = defaultdict(list)

    def record(self, kind: Kind, **fields: Any) -> None:
        """A `function` is an on-demand kernel, which is compiled when its list is assembled."""
        for ops in self._open:
            ops.append({"kind": kind, **fields})

    @contextmanager
    def only(self, *lists: list[dict[str, Any]]) -> Iterator[None]:
        before, self._open = self._open, list(lists)
        yield
        self._open = before

    def rows(self, width: int, like: np.generic, on_outputs: bool) -> Rows:
        # The extra line keeps rows of a power-of-two width out of each other's cache sets.
        stride = round_up(width, PANEL) + 2 * LANES
        spare = self._spare[width, like.dtype]
        buffer = spare.pop() if spare else self.allocate(self._max_rows, stride, like)
        rows = Rows(buffer, width, on_outputs)
        weakref.finalize(rows, spare.append, buffer)
        return rows

    def allocate(self, rows: int, stride: int, like: np.generic) -> Array:
        buffer = self._arena.zeros(rows * stride, like.dtype).reshape(rows, stride)
        self._memory.append(buffer)
        return buffer

    def keep(self, table: Array) -> int:
        """The address of an array, which from now on lives as long as the ops."""
        self._memory.append(table)
        return address(table)

    def assemble(self, recorded: list[dict[str, Any]]) -> Array:
        functions = {op["function"] for op in recorded if "function" in op}
        addresses = {function: compiled_address(function, self._operand) for function in functions}
        linked = (op | {"function": addresses.get(op.get("function"), 0)} for op in recorded)
        assert OP.names
        ops = np.array([tuple(op.get(name, 0) for name in OP.names) for op in linked], OP)
        matrices = np.flatnonzero(np.isin(ops["kind"], (Kind.LINEAR, Kind.GATED_LINEAR)))
        following = np.searchsorted(matrices, np.arange(len(ops)), side="right") % len(matrices)
        ops["next_product"] = address(ops) + matrices[following] * OP.itemsize
        return ops
