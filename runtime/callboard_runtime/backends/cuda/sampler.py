"""Records the launches that turn a slice of outputs' logits into results."""

import torch
from torch import Tensor

from callboard_runtime.backends.cuda.kernels.draws import finish, race
from callboard_runtime.backends.cuda.kernels.filters import DIGIT_BITS, DIGITS, choose, weigh
from callboard_runtime.backends.cuda.kernels.logits import survey
from callboard_runtime.backends.cuda.kernels.records import OUTPUT_WORDS, RESULT_WORDS
from callboard_runtime.backends.cuda.kernels.steering import copy_allowed, edit
from callboard_runtime.backends.cuda.lane import Lane
from callboard_runtime.backends.cuda.outputs import Stages
from callboard_runtime.backends.cuda.sizes import power_of_two, tiles
from callboard_runtime.backends.cuda.tape import Tape, launch
from callboard_runtime.backends.cuda.transfers import Download
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS

LOGITS_SLICE = 256
PART = 4096
RESULT_SIZE: int = RESULT_WORDS.value
ALTERNATIVES_SIZE = MAX_TOP_LOGPROBS * RESULT_SIZE


class Sampler:
    def __init__(self, lane: Lane, vocab_size: int, max_outputs: int) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=lane.device)

        self.slice = rows = min(LOGITS_SLICE, max_outputs)
        part = min(PART, power_of_two(vocab_size))
        self._parts = tiles(vocab_size, part)
        parts = power_of_two(self._parts)
        self._sizes = {"VOCAB": vocab_size, "SLICE": rows, "PART": part, "PARTS": parts}
        self.logits = empty(2 * rows, vocab_size)
        self.results = Download(lane, max_outputs * RESULT_SIZE)
        self.alternatives = Download(lane, max_outputs * ALTERNATIVES_SIZE)
        self._peaks, self._masses = empty(2 * rows, parts), empty(2 * rows, parts)
        self._floors, self._goals = empty(rows), empty(rows)
        self._ranks = empty(rows, dtype=torch.int64)
        self._weights = empty(rows, parts, DIGITS.value)
        self._scores, self._winners = empty(rows, parts), empty(rows, parts, dtype=torch.int32)

    def record(self, upload: Tensor, first: int, rows: int, stages: Stages) -> Tape:
        """For `rows` outputs from `first` on, whose logits will be the first rows of `logits`."""
        outputs = upload[first * OUTPUT_WORDS.value :]
        by_part, wide = (rows, self._parts), self._sizes | {"num_warps": 8}
        surveyed = (outputs, self.logits, self._peaks, self._masses)
        tape: Tape = [launch(survey, by_part, *surveyed, self._floors, 0, **wide)]
        if stages.steering:
            steered, line = (outputs, upload, self.logits), self._only("VOCAB", "SLICE")
            tape += [
                launch(copy_allowed, by_part, *steered, **line, **self._only("PART"), num_warps=8),
                launch(edit, (rows,), *steered, **line, EDITS=512),
                launch(survey, by_part, *surveyed, self._floors, 1, **wide),
            ]
        drawn = (outputs, self.logits, self._peaks, self._floors)
        for by_mass, is_needed in enumerate((stages.top_k, stages.top_p)):
            for shift in reversed(range(0, 32, DIGIT_BITS)) if is_needed else ():
                chosen = (outputs, self._weights, self._floors, self._ranks, self._goals)
                sizes = self._only("VOCAB", "PART", "PARTS")
                weighed = (*drawn, self._ranks, self._weights)
                tape += [
                    launch(weigh, by_part, *weighed, by_mass, shift, **wide),
                    launch(choose, (rows,), *chosen, by_mass, shift, **sizes),
                ]
        raced = (self._scores, self._winners)
        results = self.results.words[first * RESULT_SIZE :]
        alternatives = self.alternatives.words[first * ALTERNATIVES_SIZE :]
        return [
            *tape,
            launch(race, by_part, *drawn, *raced, **wide),
            launch(finish, (rows,), *surveyed, *raced, results, alternatives, **wide),
        ]

    def _only(self, *names: str) -> dict[str, int]:
        return {name: self._sizes[name] for name in names}
