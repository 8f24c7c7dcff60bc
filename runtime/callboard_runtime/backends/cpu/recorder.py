"""The buffers and the records that a tape is made of."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np
import numpy.typing as npt

from callboard_runtime.backends.cpu.kernels.compiling import operation_address
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
from callboard_runtime.backends.cpu.kernels.matmul import Matmul
from callboard_runtime.backends.cpu.kernels.native import Pointer
from callboard_runtime.backends.cpu.kernels.records import Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.kernels.work_queue import Op, Split
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory, round_up

Record = TypeVar("Record", bound=NamedTuple)
Spec = TypeVar("Spec", bound=Hashable)
_EACH_ROW = Split()


@attrs.frozen(eq=False)
class Activations:
    """Their buffer goes back to the recorder when the model lets go of them."""

    buffer: Array  # [rows, stride]
    width: int
    on_outputs: bool

    @property
    def rows(self) -> Rows:
        return Rows(address(self.buffer), self.buffer.shape[1])


@attrs.frozen
class Recorded:
    operation: Callable[..., None]
    record: Any
    spec: Hashable
    split: Split
    on_outputs: bool


class Recorder:
    """It keeps two lists of ops, so that a tick without adapters pays nothing for them."""

    def __init__(self, max_rows: int) -> None:
        self.plain: list[Recorded] = []
        self.adapted: list[Recorded] = []
        self.max_rows = max_rows
        self._open = [self.plain, self.adapted]
        self._arena = Arena()
        self._memory: list[Array] = []
        self._spare: defaultdict[tuple[int, np.dtype[Any]], list[Array]] = defaultdict(list)

    def record(
        self,
        operation: Callable[[Record, Tick, Share, Pointer, Spec], None],
        record: Record,
        spec: Spec,
        split: Split = _EACH_ROW,
        on_outputs: bool = False,
    ) -> None:
        """The operation is compiled for `spec` when its list is assembled."""
        for ops in self._open:
            ops.append(Recorded(operation, record, spec, split, on_outputs))

    @contextmanager
    def only(self, *lists: list[Recorded]) -> Iterator[None]:
        before, self._open = self._open, list(lists)
        yield
        self._open = before

    def activations(self, width: int, dtype: npt.DTypeLike, on_outputs: bool) -> Activations:
        # The extra line keeps rows of a power-of-two width out of each other's cache sets.
        stride = round_up(width, PANEL) + 2 * LANES
        spare = self._spare[width, np.dtype(dtype)]
        buffer = spare.pop() if spare else self.allocate(self.max_rows, stride, dtype)
        activations = Activations(buffer, width, on_outputs)
        weakref.finalize(activations, spare.append, buffer)
        return activations

    def allocate(self, rows: int, stride: int, dtype: npt.DTypeLike) -> Array:
        buffer = self._arena.zeros(rows * stride, dtype).reshape(rows, stride)
        self._memory.append(buffer)
        return buffer

    def keep(self, table: Array) -> int:
        """The address of an array, which from now on lives as long as the ops."""
        self._memory.append(table)
        return address(table)

    def assemble(self, recorded: list[Recorded]) -> Array:
        matrices = [each.record.weights for each in recorded if isinstance(each.record, Matmul)]
        following = iter(matrices[1:] + matrices[:1])
        ops = []
        for each in recorded:
            record = each.record
            if isinstance(record, Matmul):
                record = record._replace(following=next(following))
            kernel = operation_address(each.operation, each.spec)
            ops.append(Op(kernel, self._place(record), each.on_outputs, each.split))
        return in_memory(ops)

    def _place(self, record: NamedTuple) -> int:
        """In the order of the tape, so that the processor's own prefetching finds the next."""
        written = in_memory([record])
        placed = self._arena.zeros(1, written.dtype)
        placed[:] = written
        return self.keep(placed)
