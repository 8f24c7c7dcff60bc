"""One tick's plan and results, in the form that the kernels read and write."""

from array import array

import numpy as np

from callboard_runtime.backends.adapted_rows import adapted_rows
from callboard_runtime.backends.cpu.kernels.records import (
    BLOCK,
    GROUP,
    GROUP_ROWS,
    NO_LIMIT,
    OUTPUT,
    RESULT,
    RUN,
    TICK,
)
from callboard_runtime.backends.cpu.memory import Arena, Array, address
from callboard_runtime.backends.noise import noise_key
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS, PAGE_SIZE, Plan, Sampled
from callboard_runtime.scheduling.steering import Steering

_UNSTEERED = (0,) * 6
_NO_TABLES = (0,) * 4


class TickBuffers:
    """A runner has two of these, and uses them in turn."""

    def __init__(self, max_rows: int) -> None:
        arena = Arena(mapping_bytes=0, huge_pages=False)
        self._header = arena.zeros(1, TICK)
        self._blocks = arena.zeros(max_rows, BLOCK)
        self._outputs = arena.zeros(max_rows, OUTPUT)
        self._results = arena.zeros(max_rows, RESULT)
        self._alternatives = arena.zeros(max_rows * MAX_TOP_LOGPROBS, RESULT).reshape(max_rows, -1)
        self.address = address(self._header)
        self._addresses = [
            address(part)
            for part in (self._blocks, self._outputs, self._results, self._alternatives)
        ]
        self._plan = Plan()
        self._borrowed: list[object] = []
        """What the kernels know only by its address."""
        self.mark = 0

    @property
    def outputs(self) -> int:
        return self._plan.outputs

    def write_rows(self, plan: Plan, previous: "TickBuffers") -> None:
        tokens, pages, blocks = array("i"), array("i"), []
        for segment in plan.segments:
            window = segment.sequence.job.window
            sinks, budget = (window.sinks, window.budget) if window else (0, NO_LIMIT)
            position, end = segment.start, segment.start + len(segment.tokens)
            while position < end:
                stop = min(end, position - position % PAGE_SIZE + PAGE_SIZE)
                if position < budget < stop:
                    stop = budget
                row = len(tokens) + position - segment.start
                place = row, stop - position, position, len(pages), segment.skipped
                blocks.append((*place, sinks, budget, stop > end - segment.outputs))
                position = stop
            tokens.fromlist(segment.tokens)
            pages += segment.pages
        copies = array("i", [page for pair in plan.copies for page in pair])
        self._plan, self._borrowed = plan, [tokens, pages, copies]
        self._blocks[: len(blocks)] = blocks
        self._write_outputs()
        self._header[0] = (
            plan.rows,
            len(blocks),
            len(plan.copies),
            *(part.buffer_info()[0] for part in (tokens, pages, copies)),
            *self._addresses,
            previous._addresses[2],
            *(self._adapter_tables() if plan.has_adapters else _NO_TABLES),
            *(self._state_tables() if plan.segments[0].state else _NO_TABLES),
        )

    def _adapter_tables(self) -> tuple[int, ...]:
        def groups(on_outputs: bool) -> Array:
            records = [
                (
                    address(lora.weights.pairs),
                    len(rows),
                    (rows * GROUP_ROWS)[:GROUP_ROWS],
                    lora.scale,
                )
                for lora, rows in adapted_rows(self._plan, GROUP_ROWS, on_outputs)
            ]
            return np.array(records, GROUP)

        return self._lend(groups(on_outputs=False), groups(on_outputs=True))

    def _state_tables(self) -> tuple[int, ...]:
        runs, row = [], 0
        for segment in self._plan.segments:
            assert segment.state
            runs.append((row, len(segment.tokens), segment.start, *segment.state.words()))
            row += len(segment.tokens)
        return self._lend(np.array(runs, RUN), np.array(self._plan.state_copies, np.int32))

    def _lend(self, *tables: Array) -> tuple[int, ...]:
        """Each one's address and length."""
        self._borrowed += tables
        return tuple(word for table in tables for word in (address(table), len(table)))

    def _write_outputs(self) -> None:
        outputs, row = [], 0
        for segment in self._plan.segments:
            sampling = segment.sequence.sampling
            for _, position, target in segment.each_output():
                key = noise_key(sampling.seed, position) if sampling.temperature else 0
                outputs.append(
                    (
                        row + position - segment.start,
                        target,
                        key - (key >> 63 << 64),
                        sampling.top_k,
                        sampling.top_logprobs,
                        *_UNSTEERED,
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
                    sampled.alternatives[output] = self._alternatives[output, :count].tolist()
        self._plan, self._borrowed = Plan(), []
        return sampled
