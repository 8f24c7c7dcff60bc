"""One tick's plan and results, in the form that the kernels read and write."""

from array import array
from collections.abc import Iterator

import numpy as np

from callboard_runtime.backends.adapted_rows import adapted_rows
from callboard_runtime.backends.cpu.kernels.native import dtype_of
from callboard_runtime.backends.cpu.kernels.records import (
    GROUP_ROWS,
    NO_LIMIT,
    AdapterGroup,
    Output,
    QueryBlock,
    Result,
    Run,
    Table,
    Tick,
)
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory
from callboard_runtime.backends.noise import noise_key
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS, PAGE_SIZE, Plan, Sampled, Segment
from callboard_runtime.scheduling.steering import Steering


class TickBuffers:
    """A runner has two of these, and uses them in turn."""

    def __init__(self, max_rows: int) -> None:
        arena = Arena(mapping_bytes=0, huge_pages=False)
        self._header = arena.zeros(1, dtype_of(Tick))
        self._blocks = arena.zeros(max_rows, dtype_of(QueryBlock))
        self._outputs = arena.zeros(max_rows, dtype_of(Output))
        self._results = arena.zeros(max_rows, dtype_of(Result))
        top_logprobs = arena.zeros(max_rows * MAX_TOP_LOGPROBS, dtype_of(Result))
        self._top_logprobs = top_logprobs.reshape(max_rows, -1)
        self.address = address(self._header)
        self._blocks_at, self._outputs_at = address(self._blocks), address(self._outputs)
        self._results_at, self._top_logprobs_at = address(self._results), address(top_logprobs)
        self._plan = Plan()
        self._borrowed: list[object] = []
        """What the kernels know only by its address."""
        self.mark = 0

    @property
    def outputs(self) -> int:
        return self._plan.outputs

    def write_rows(self, plan: Plan, previous: "TickBuffers") -> None:
        tokens, pages = array("i"), array("i")
        blocks: list[QueryBlock] = []
        for segment in plan.segments:
            blocks += _blocks_of(segment, len(tokens), len(pages))
            tokens.fromlist(segment.tokens)
            pages += segment.pages
        copies = array("i", [page for pair in plan.copies for page in pair])
        self._plan, self._borrowed = plan, [tokens, pages, copies]
        self._blocks[: len(blocks)] = blocks
        self._write_outputs()
        tick = Tick(
            rows=plan.rows,
            tokens=tokens.buffer_info()[0],
            pages=pages.buffer_info()[0],
            blocks=Table(self._blocks_at, len(blocks)),
            page_copies=Table(copies.buffer_info()[0], len(plan.copies)),
            outputs=self._outputs_at,
            results=self._results_at,
            top_logprobs=self._top_logprobs_at,
            previous_results=previous._results_at,
        )
        if plan.has_adapters:
            groups, output_groups = map(self._adapter_groups, (False, True))
            tick = tick._replace(adapter_groups=groups, output_adapter_groups=output_groups)
        if plan.segments[0].state:
            state_copies = self._lend(np.array(plan.state_copies, np.int32))
            tick = tick._replace(runs=self._runs(), state_copies=state_copies)
        self._header[0] = tick

    def _adapter_groups(self, on_outputs: bool) -> Table:
        groups = [
            AdapterGroup(
                address(lora.weights.factors),
                len(rows),
                (rows * GROUP_ROWS)[:GROUP_ROWS],
                lora.scale,
            )
            for lora, rows in adapted_rows(self._plan, GROUP_ROWS, on_outputs)
        ]
        return self._lend(in_memory(groups))

    def _runs(self) -> Table:
        runs, row = [], 0
        for segment in self._plan.segments:
            assert segment.state
            runs.append(Run(row, len(segment.tokens), segment.start, *segment.state.words()))
            row += len(segment.tokens)
        return self._lend(in_memory(runs))

    def _lend(self, table: Array) -> Table:
        self._borrowed.append(table)
        return Table(address(table), len(table))

    def _write_outputs(self) -> None:
        outputs, row = [], 0
        for segment in self._plan.segments:
            sampling = segment.sequence.sampling
            for _, position, target in segment.each_output():
                key = noise_key(sampling.seed, position) if sampling.temperature else 0
                outputs.append(
                    Output(
                        row + position - segment.start,
                        target,
                        key - (key >> 63 << 64),
                        sampling.top_k,
                        sampling.top_logprobs,
                        sampling.temperature,
                        sampling.top_p,
                        sampling.min_p,
                    )
                )
            row += len(segment.tokens)
        self._outputs[: len(outputs)] = outputs

    def write_steering(self, steering: dict[int, Steering]) -> None:
        self._borrowed.append(steering)
        for index, step in steering.items():
            output = self._outputs[index]
            if step.mask is not None:
                output["mask"] = address(np.frombuffer(step.mask, np.uint8))
            if step.logits is not None:
                output["logits"] = step.logits.data_ptr()
            if edits := step.edits:
                output["edit_tokens"], output["edit_count"] = edits.tokens.buffer_info()
                output["scales"] = edits.scales.buffer_info()[0]
                output["shifts"] = edits.shifts.buffer_info()[0]

    def read_results(self) -> Sampled:
        results = self._results[: self.outputs]
        sampled = Sampled(results["token"].tolist(), results["logprob"].tolist())
        for segment in self._plan.segments:
            if count := segment.sequence.sampling.top_logprobs:
                for output, _, _ in segment.each_output():
                    sampled.alternatives[output] = self._top_logprobs[output, :count].tolist()
        self._plan, self._borrowed = Plan(), []
        return sampled


def _blocks_of(segment: Segment, first_row: int, table: int) -> Iterator[QueryBlock]:
    window = segment.sequence.job.window
    sinks, budget = (window.sinks, window.budget) if window else (0, NO_LIMIT)
    position, end = segment.start, segment.start + len(segment.tokens)
    while position < end:
        stop = min(end, position - position % PAGE_SIZE + PAGE_SIZE)
        if position < budget < stop:
            stop = budget
        row, has_outputs = first_row + position - segment.start, stop > end - segment.outputs
        yield QueryBlock(
            row, stop - position, position, table, segment.skipped, sinks, budget, has_outputs
        )
        position = stop
