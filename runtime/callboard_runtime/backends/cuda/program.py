"""All of a runner's device memory, and the tapes that compute in it."""

from collections.abc import Callable, Iterator
from itertools import product

from torch import Tensor

from callboard_runtime.backends.cuda.attention import AttentionRecorder
from callboard_runtime.backends.cuda.batch import Batch, words_before_pages
from callboard_runtime.backends.cuda.kernels.records import OUTPUT_WORDS
from callboard_runtime.backends.cuda.lane import Lane
from callboard_runtime.backends.cuda.ops import RecordingOps
from callboard_runtime.backends.cuda.outputs import Stages
from callboard_runtime.backends.cuda.pages import Pages
from callboard_runtime.backends.cuda.products import FEW_ROWS, SOME_ROWS, triton_product
from callboard_runtime.backends.cuda.sampler import Sampler
from callboard_runtime.backends.cuda.sizes import Shape, bucket, output_bucket
from callboard_runtime.backends.cuda.tape import Launch, Tape
from callboard_runtime.backends.cuda.transfers import Upload
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.models.decoder import Decoder

SPARE_WORDS = 2**18
"""The room that an upload starts with for page tables or for steering."""


class Program:
    def __init__(
        self,
        lane: Lane,
        decoder: Decoder[TorchLinear, Tensor],
        settings: RunnerSettings,
        before_moving: Callable[[], None],
    ) -> None:
        config, rows = decoder.config, bucket(settings.limits.max_batch_tokens)
        self.group = config.heads // config.kv_heads
        self.deterministic = bool(settings.deterministic)
        self.pages = Pages.of_keys(lane, config, decoder.final_norm.dtype, settings.limits)
        self.slots = Pages.of_states(lane, config, settings.limits)
        self.sampler = Sampler(lane, config.vocab_size, rows)
        tables = words_before_pages(Shape(rows, rows, True, True, True, True, True), self.group)
        self.batch_upload = Upload(lane, tables + SPARE_WORDS, before_moving)
        self.outputs_upload = Upload(lane, rows * OUTPUT_WORDS.value + SPARE_WORDS, before_moving)
        self._decoder, self._processors = decoder, lane.processors
        self._workspace = Workspace(lane.device, rows)
        self._has_states = config.delta_net is not None
        shape = Shape(rows, rows, False, True, False, self._has_states)
        self._states = self._record_forward(shape)[1]

    def forward(self, shape: Shape) -> Tape:
        return self._record_forward(shape)[0]

    def head(self, first: int, rows: int) -> Launch:
        """Ours in every mode: it gives float32, where cuBLAS through torch would round."""
        states, logits = self._states[first : first + rows], self.sampler.logits[:rows]
        return triton_product(states, self._decoder.head, logits, deterministic=self.deterministic)

    def head_and_sampler(self, first: int, rows: int, stages: Stages) -> Tape:
        sampling = self.sampler.record(self.outputs_upload.words, first, rows, stages)
        return [self.head(first, rows), *sampling]

    def slices(self, outputs: int) -> list[tuple[int, int]]:
        """The first output and the bucket of each slice in which logits are reduced."""
        size = self.sampler.slice
        return [(first, bucket(min(size, outputs - first))) for first in range(0, outputs, size)]

    def every_kernel(self, has_adapters: bool = False) -> Iterator[Launch]:
        """Launches that between them need every kernel and every buffer that such a tick can."""
        most = self._workspace.max_rows
        counts = {min(most, bucket(rows)) for rows in (1, FEW_ROWS + 1, SOME_ROWS + 1)}
        narrow = not self.deterministic
        tape: Tape = []
        for rows, splits_keys in product(counts, {False, narrow}):
            blocks = (narrow, True, splits_keys)
            outputs = output_bucket(rows, rows)
            tape += self.forward(Shape(rows, outputs, *blocks, self._has_states, has_adapters))
            tape += self.head_and_sampler(*self.slices(rows)[0], Stages(True, True, True))
        distinct = {step.variant: step for step in tape if isinstance(step, Launch)}
        return iter(distinct.values())

    def _record_forward(self, shape: Shape) -> tuple[Tape, Tensor]:
        batch = Batch.within(self.batch_upload.words, shape, self.group)
        attention = AttentionRecorder(batch, self.pages.cache, self._workspace, self._processors)
        results = self.sampler.results.words
        ops = RecordingOps(
            batch, results, attention, self._workspace, self.deterministic, self.slots.cache
        )
        return ops.tape, self._decoder.forward(ops)
