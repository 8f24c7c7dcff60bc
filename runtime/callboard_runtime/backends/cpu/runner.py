"""The CPU back end as the engine sees it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from callboard_runtime.backends.cpu.adapters import PackedAdapter, pack_adapter
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.records import Precision
from callboard_runtime.backends.cpu.memory import Array
from callboard_runtime.backends.cpu.packer import PanelPacker
from callboard_runtime.backends.cpu.tape import LOGITS_SLICE, Tape
from callboard_runtime.backends.cpu.thread_pool import ThreadPool, default_threads
from callboard_runtime.backends.cpu.ticks import TickBuffers
from callboard_runtime.backends.cpu.weights import PackedMatrix
from callboard_runtime.backends.footprint import host_footprint
from callboard_runtime.backends.tunable import TunableNetwork
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.errors import ModelError
from callboard_runtime.models.adapters import LowRank
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.decoder import Decoder, load_decoder
from callboard_runtime.models.weights import Tensors
from callboard_runtime.scheduling.plan import Plan, Sampled
from callboard_runtime.scheduling.steering import Steering


def precision_for(dtype: np.dtype[Any]) -> Precision:
    """Activations are rounded to bfloat16 only where an instruction multiplies those."""
    single, bfloat = np.dtype(np.float32), np.dtype(np.uint16)
    if dtype == single:
        return Precision(single, single)
    return Precision(bfloat, bfloat if ISA.bfloat_dot else single)


class CpuNetwork(TunableNetwork[PackedMatrix, Array]):
    def __init__(self, config: DecoderConfig, tensors: Tensors, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        packer = self._new_packer()
        self._decoder = load_decoder(config, tensors, packer)
        self._precision = precision_for(dtype)
        self._footprint = host_footprint(config, dtype.itemsize, packer.arena.bytes_used)

    def footprint(self) -> Footprint:
        return self._footprint

    def open_runner(self, settings: RunnerSettings) -> "CpuRunner":
        return CpuRunner(self._decoder, self._precision, settings)

    def _new_packer(self) -> PanelPacker:
        return PanelPacker(self._dtype)

    def _pack_adapter(self, pairs: Sequence[LowRank | None]) -> PackedAdapter:
        return pack_adapter(pairs, self._precision)


class CpuRunner:
    def __init__(
        self, decoder: Decoder[PackedMatrix, Array], precision: Precision, settings: RunnerSettings
    ) -> None:
        limits = settings.limits
        max_rows, pages = limits.max_batch_tokens, limits.pages + limits.host_pages
        try:
            self._tape = Tape(
                decoder, precision, max_rows, pages, limits.states + limits.host_states
            )
        except (OSError, OverflowError) as error:
            raise ModelError(
                f"cannot reserve memory for {pages} pages (kv_cache_bytes) and for "
                f"{max_rows} rows (max_batch_tokens): {error}"
            ) from error
        self._vocab_size = decoder.config.vocab_size
        self._newest, self._other = TickBuffers(max_rows), TickBuffers(max_rows)
        self._in_flight: deque[TickBuffers] = deque()
        slices = max_rows // LOGITS_SLICE + 1
        tasks_per_tick = self._tape.most_ops + slices * len(self._tape.head_and_sampler)
        threads = settings.threads or default_threads()
        self._threads = ThreadPool(threads, 2 * tasks_per_tick + 1, self._tape.scratch_floats)

    def launch(self, plan: Plan) -> None:
        self._newest, self._other = self._other, self._newest
        self._newest.write_rows(plan, previous=self._other)
        ops = self._tape.adapted_forward if plan.has_adapters else self._tape.forward
        self._threads.publish(ops, self._newest.address, 0, plan.outputs)
        self._in_flight.append(self._newest)

    def logits(self, output: int) -> Any:
        import torch  # A logits processor takes a tensor, and nothing else here needs torch.

        head = self._tape.head_and_sampler[:-1]
        self._threads.finish(self._threads.publish(head, self._newest.address, output, 1))
        return torch.from_numpy(self._tape.logits[0, : self._vocab_size].copy())

    def sample(self, steering: dict[int, Steering]) -> None:
        tick = self._newest
        tick.write_steering(steering)
        for first in range(0, tick.outputs, LOGITS_SLICE):
            count = min(LOGITS_SLICE, tick.outputs - first)
            tick.mark = self._threads.publish(
                self._tape.head_and_sampler, tick.address, first, count
            )

    def collect(self) -> Sampled:
        tick = self._in_flight.popleft()
        self._threads.finish(tick.mark)
        return tick.read_results()

    def read_pages(self, pages: Sequence[int]) -> Array:
        return self._tape.pages[list(pages)]

    def write_pages(self, pages: Sequence[int], rows: Array) -> None:
        self._tape.pages[list(pages)] = rows.reshape(len(pages), self._tape.pages.shape[1])

    def close(self) -> None:
        self._threads.close()
        del self._tape
