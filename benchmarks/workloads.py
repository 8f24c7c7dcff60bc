"""What is timed, as plain data. Peers import this from their own Python: standard library only."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from benchmarks.traffic import Visit, poisson_visits

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 40},
        "level": {"enum": ["beginner", "intermediate", "expert"]},
        "minutes": {"type": "integer", "minimum": 1, "maximum": 90},
        # More than a timed run can finish, so that it runs to its length.
        "points": {
            "type": "array",
            "minItems": 20,
            "items": {
                "type": "object",
                "properties": {"text": {"type": "string"}, "certain": {"type": "boolean"}},
                "required": ["text", "certain"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["title", "level", "minutes", "points"],
    "additionalProperties": False,
}
SCHEMA_OPENING = '{"title":"'


@dataclass(frozen=True)
class Workload:
    """Requests that run to their length, whatever they produce."""

    name: str
    requests: int
    own_tokens: int
    """Prompt tokens that no other request has."""
    output_tokens: int
    shared_tokens: int = 0
    """Prompt tokens that every request starts with."""
    choices: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    counts_prompt: bool = False
    """Whether the rate is of prompt tokens and not of output tokens."""
    arrivals_per_second: float | None = None
    """If given, requests arrive at random, the lengths are medians, and some are cancelled."""
    text: Literal["random", "prose", "quotation"] = "random"
    """What prompts are: random ids, passages of real text, or requests to quote such passages."""
    scores_prompt: bool = False
    constrained: bool = False
    """Whether the output follows `SCHEMA`."""
    window_tokens: int | None = None
    turns: int = 1
    """Above one, a request is a conversation, whose turns share its prompt and output equally."""
    splits_phases: bool = False
    """Whether prefill and decode each have a rate. That needs a single sequence."""
    is_a_start: bool = False
    """Whether it is the first request of a new process, timed from before that process exists."""

    @property
    def visits(self) -> list[Visit]:
        lengths = self.prompt_tokens, self.output_tokens
        if self.arrivals_per_second:
            return poisson_visits(self.requests, self.arrivals_per_second, *lengths)
        return [Visit(0.0, *lengths, read_tokens=self.output_tokens)] * self.requests

    @property
    def context_tokens(self) -> int:
        return max(visit.prompt_tokens + visit.output_tokens for visit in self.visits)

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    @property
    def sequences(self) -> int:
        return self.requests * self.choices

    @property
    def counted_tokens(self) -> int:
        if self.counts_prompt:
            return self.requests * self.prompt_tokens
        return self.choices * sum(visit.read_tokens for visit in self.visits)

    @property
    def sizes(self) -> str:
        choices = f" with n={self.choices}" if self.choices > 1 else ""
        shared = f"{self.shared_tokens} shared + " if self.shared_tokens else ""
        return f"{self.requests}{choices}, {shared}{self.own_tokens} / {self.output_tokens}"

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than sequences that start together and draw tokens."""
        extras = self.arrivals_per_second, self.scores_prompt, self.constrained, self.window_tokens
        return self.top_p == 1 and self.turns == 1 and not any(extras)

    def split_into_turns(self, prompt: list[int]) -> list[list[int]]:
        ends = [len(prompt) * turn // self.turns for turn in range(self.turns + 1)]
        return [prompt[start:end] for start, end in pairwise(ends)]

    def scaled(self, factor: float) -> "Workload":
        """With other lengths, but of the same kind: what decodes still does, and nothing else."""

        def scale(tokens: int) -> int:
            return max(2, round(tokens * factor)) if tokens > 1 else tokens

        if self.is_a_start:
            return self
        return replace(
            self,
            own_tokens=scale(self.own_tokens),
            shared_tokens=scale(self.shared_tokens),
            output_tokens=scale(self.output_tokens),
        )

    def shortened(self) -> "Workload":
        """The same batch width and sampling on few tokens, to warm an engine up."""
        return replace(
            self,
            own_tokens=min(self.own_tokens, max(8, 256 // self.requests)),
            shared_tokens=min(self.shared_tokens, 128),
            output_tokens=min(self.output_tokens, 4),
            arrivals_per_second=None,
        )

    def prompts(self, vocabulary_size: int, seed: int) -> list[list[int]]:
        """Random token ids, the same for every engine and new for each workload and seed."""
        draws = random.Random(f"{self.name}/{seed}")
        # Special tokens live at one end of a vocabulary or the other.
        margin = vocabulary_size // 20
        ordinary = range(margin, vocabulary_size - margin)
        shared = draws.choices(ordinary, k=self.shared_tokens)
        own_lengths = (visit.prompt_tokens - self.shared_tokens for visit in self.visits)
        return [shared + draws.choices(ordinary, k=length) for length in own_lengths]


_BATCH = Workload("batch", requests=32, own_tokens=128, output_tokens=128)
START = Workload("start", requests=1, own_tokens=16, output_tokens=1, is_a_start=True)
FIRST_COMPILE = replace(START, name="compile")
"""A start that finds none of callboard's kernels compiled."""

CPU_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("solo", requests=1, own_tokens=128, output_tokens=128),
        _BATCH,
        replace(_BATCH, name="sampled", temperature=0.8, top_p=0.95),
        Workload("prefill", requests=1, own_tokens=2048, output_tokens=1, counts_prompt=True),
        Workload("prefix", requests=32, shared_tokens=1024, own_tokens=32, output_tokens=64),
        Workload(
            "choices", requests=1, own_tokens=512, output_tokens=128, choices=8, temperature=0.8
        ),
        Workload("chat", requests=1, own_tokens=280, output_tokens=37, splits_phases=True),
        START,
        FIRST_COMPILE,
        # 20 seconds each, at about 40% and 75% of what vLLM sustains on two AVX-512 cores.
        Workload("light", requests=40, own_tokens=160, output_tokens=80, arrivals_per_second=2.0),
        Workload("heavy", requests=75, own_tokens=160, output_tokens=80, arrivals_per_second=3.75),
    )
}
