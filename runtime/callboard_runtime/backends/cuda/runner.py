"""The GPU back end as the engine sees it."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import attrs
import torch
import triton
from torch import Tensor

from callboard_runtime.backends.cuda import memory
from callboard_runtime.backends.cuda.adapters import PackedAdapter, pack_adapter
from callboard_runtime.backends.cuda.batch import encode_batch
from callboard_runtime.backends.cuda.gpu_lane import GpuLane, release_cached_memory
from callboard_runtime.backends.cuda.graphs import Graphs
from callboard_runtime.backends.cuda.kernels.records import load_float
from callboard_runtime.backends.cuda.lane import InterpreterLane, Lane
from callboard_runtime.backends.cuda.outputs import decode_results, encode_outputs
from callboard_runtime.backends.cuda.program import Program
from callboard_runtime.backends.cuda.sampler import ALTERNATIVES_SIZE, RESULT_SIZE
from callboard_runtime.backends.page_bytes import PageRows, read_pages, write_pages
from callboard_runtime.backends.reference_weights import TorchLinear, TorchPacker
from callboard_runtime.backends.tunable import TunableNetwork
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.errors import InvalidRequest, ModelError
from callboard_runtime.models.adapters import LowRank
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.decoder import Decoder, load_decoder
from callboard_runtime.models.weights import Tensors
from callboard_runtime.scheduling.plan import Plan, Sampled
from callboard_runtime.scheduling.steering import Steering


class CudaNetwork(TunableNetwork[TorchLinear, Tensor]):
    _device: torch.device

    def __init__(
        self, config: DecoderConfig, tensors: Tensors, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self._dtype = _usable_device(device, dtype), dtype
        packer, decoder = self._new_packer(), None
        # The error is raised outside the handler, so that no traceback keeps the weights alive.
        with suppress(torch.OutOfMemoryError):
            decoder = load_decoder(config, tensors, packer)
        if decoder is None:
            needed = memory.in_mebibytes(memory.weight_bytes(config, dtype))
            raise self._out_of_memory(f"the weights need {needed} unless they are quantised")
        self._finish_copies()
        self._decoder, self._weight_bytes = decoder, packer.bytes_packed

    def footprint(self) -> Footprint:
        free = memory.free_bytes(self._device)
        return memory.gpu_footprint(self._decoder.config, self._dtype, self._weight_bytes, free)

    def open_runner(self, settings: RunnerSettings) -> "CudaRunner":
        if settings.threads is not None:
            raise InvalidRequest("threads: the cuda back end computes on the GPU, not on threads")
        lane = GpuLane(self._device) if self._device.type == "cuda" else InterpreterLane()
        with ExitStack() as on_failure, suppress(torch.OutOfMemoryError):
            on_failure.callback(lane.close)
            runner = CudaRunner(lane, self._decoder, settings)
            on_failure.pop_all()
            return runner
        limits = settings.limits
        cache = limits.pages * memory.page_bytes(self._decoder.config, self._dtype)
        cache += limits.states * self._decoder.config.recurrent_bytes
        raise self._out_of_memory(
            f"beside {memory.in_mebibytes(self._weight_bytes)} of weights, the cache needs "
            f"{memory.in_mebibytes(cache)} (kv_cache_bytes) and there must be room for the "
            f"buffers of {limits.max_batch_tokens} rows (max_batch_tokens)"
        )

    def with_weights(
        self, source: str | os.PathLike[str] | Mapping[str, Any], quantize: str | None
    ) -> Self:
        with suppress(torch.OutOfMemoryError):
            twin = super().with_weights(source, quantize)
            self._finish_copies()
            return twin
        raise self._out_of_memory("the new weights need room beside the old ones")

    def _new_packer(self) -> TorchPacker:
        return TorchPacker(self._device, self._dtype)

    def _pack_adapter(self, pairs: Sequence[LowRank | None]) -> PackedAdapter:
        with suppress(torch.OutOfMemoryError):
            packed = pack_adapter(pairs, self._device, self._dtype)
            self._finish_copies()
            return packed
        raise self._out_of_memory("the adapter does not fit")

    def _finish_copies(self) -> None:
        if self._device.type == "cuda":  # Runners read the weights on other streams.
            torch.cuda.current_stream(self._device).synchronize()

    def _out_of_memory(self, need: str) -> ModelError:
        if self._device.type == "cuda":
            release_cached_memory()
        free = memory.in_mebibytes(memory.free_bytes(self._device))
        return ModelError(f"out of memory on {self._device}, which has {free} free: {need}")


@attrs.frozen
class _Tick:
    wait: Callable[[], None]
    read: Callable[[], Sampled]


class CudaRunner:
    def __init__(
        self, lane: Lane, decoder: Decoder[TorchLinear, Tensor], settings: RunnerSettings
    ) -> None:
        self._lane, self._graphs = lane, Graphs(lane)
        self._vocab_size = decoder.config.vocab_size
        self._plan = Plan()
        self._ticks: deque[_Tick] = deque()
        with lane.active():
            self._program = Program(lane, decoder, settings, self._graphs.clear)
            self._one_row = lane.pinned(self._vocab_size, torch.float32)
            for launch in self._program.every_kernel():
                launch.load()

    def launch(self, plan: Plan) -> None:
        program, self._plan = self._program, plan
        shape, upload = encode_batch(plan, program.group, program.deterministic)
        with self._lane.active():
            if plan.copies:
                program.pages.copy(plan.copies)
            if plan.state_copies:
                program.slots.copy(plan.state_copies)
            program.batch_upload.send(upload)
            self._graphs.run(shape, partial(program.forward, shape))

    def logits(self, output: int) -> Tensor:
        program, lane = self._program, self._lane
        with lane.active():
            lane.run([program.head(output, 1)])
            lane.copy(self._one_row, program.sampler.logits, self._one_row.nbytes)
            lane.mark()()
        return self._one_row.clone()

    def sample(self, steering: dict[int, Steering]) -> None:
        program, plan = self._program, self._plan
        sampler, slices = program.sampler, program.slices(plan.outputs)
        outputs = encode_outputs(plan, steering, sum(slices[-1]), self._vocab_size)
        with self._lane.active():
            program.outputs_upload.send(outputs.upload)
            for first, rows in slices:
                key = (first, rows, outputs.stages)
                self._graphs.run(key, partial(program.head_and_sampler, *key))
            results, alternatives = sampler.results.fetch(plan.outputs * RESULT_SIZE), None
            if outputs.alternatives:
                alternatives = sampler.alternatives.fetch(plan.outputs * ALTERNATIVES_SIZE)
            read = partial(decode_results, results, alternatives, outputs.alternatives)
            self._ticks.append(_Tick(self._lane.mark(), read))

    def collect(self) -> Sampled:
        tick = self._ticks.popleft()
        tick.wait()
        return tick.read()

    def read_pages(self, pages: Sequence[int]) -> PageRows:
        with self._lane.active():
            return read_pages(self._program.pages.cache.transpose(0, 1), pages)

    def write_pages(self, pages: Sequence[int], rows: PageRows) -> None:
        with self._lane.active():
            write_pages(self._program.pages.cache.transpose(0, 1), pages, rows)

    def close(self) -> None:
        if not hasattr(self, "_program"):
            return
        # After a fault the device answers every call with it, and the caller has heard it once.
        with suppress(RuntimeError), self._lane.active():
            self._graphs.clear()
        self._ticks.clear()
        del self._program, self._one_row
        with suppress(RuntimeError):
            self._lane.close()


def _usable_device(device: torch.device, dtype: torch.dtype) -> torch.device:
    """The device with its index, since other threads have other current devices."""
    is_interpreted = not isinstance(load_float, triton.JITFunction)
    if device.type == "cpu" and is_interpreted:
        if dtype not in (torch.float16, torch.float32):
            raise ModelError(f"dtype: Triton's interpreter takes float16 or float32, not {dtype}")
        return device
    if device.type != "cuda" or is_interpreted:
        raise ModelError(
            f"device: the cuda back end cannot run on {device}. It needs an NVIDIA GPU without "
            "TRITON_INTERPRET, or a CPU with TRITON_INTERPRET=1 set before Triton is imported"
        )
    if dtype not in (torch.bfloat16, torch.float16):
        raise ModelError(f"dtype: the cuda back end takes bfloat16 or float16, not {dtype}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ModelError(f"device: torch sees {torch.cuda.device_count()} GPUs, so not {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    if (capability := torch.cuda.get_device_capability(index)) < (8, 0):
        raise ModelError(
            f"device: {device} has compute capability {capability[0]}.{capability[1]}, and the "
            'cuda back end needs 8.0. Use device="cpu", or backend="reference"'
        )
    return torch.device("cuda", index)
