"""What one run of a workload gives. Peers import this too: standard library only."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from benchmarks.traffic import Visit
from benchmarks.workloads import SCHEMA_OPENING, Workload


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds, and None where an engine cannot tell."""

    seconds: float
    output_lengths: list[int]
    """Tokens produced for each sequence."""
    first_token: float | None = None
    """The median over sequences, from each one's arrival."""
    p99_first_token: float | None = None
    median_gap: float | None = None
    p99_gap: float | None = None
    settings: str = ""
    """What the engine chose for this workload."""
    scored_tokens: int = 0
    constrained_texts: list[str] = field(default_factory=list)
    peak_bytes: int | None = None
    """For a start, the most memory that was resident by then."""

    def rates(self, workload: Workload) -> dict[str, float]:
        """Tokens a second by the name of the phase, which is empty for a run as a whole."""
        if not workload.splits_phases:
            return {"": workload.counted_tokens / self.seconds}
        assert self.first_token is not None
        return {
            "prefill": workload.prompt_tokens / self.first_token,
            # The first token comes out of the prefill.
            "decode": (workload.output_tokens - 1) / (self.seconds - self.first_token),
        }

    def check(self, workload: Workload) -> None:
        """Refuse a run that did other work than it is credited with."""
        needed = sorted([visit.read_tokens for visit in workload.visits] * workload.choices)
        if (lengths := sorted(self.output_lengths)) != needed:
            raise ValueError(f"{workload.name} needs lengths of {needed}, but got {lengths}")
        # A prompt's first token has no logprob.
        scores = workload.requests * (workload.prompt_tokens - 1) if workload.scores_prompt else 0
        if self.scored_tokens != scores:
            raise ValueError(f"{workload.name} needs {scores} scores, but got {self.scored_tokens}")
        texts = self.constrained_texts
        opened = sum(map(_opens_schema, texts))
        if workload.constrained and opened != workload.sequences:
            raise ValueError(f"{workload.name} needs outputs in its schema, but got {texts}")


def _opens_schema(text: str) -> bool:
    """Where a grammar allows any white space, random weights can stop short of the first key."""
    opening = "".join(text.split())[: len(SCHEMA_OPENING)]
    return bool(opening) and SCHEMA_OPENING.startswith(opening)


class Timeline:
    """Notes when each sequence's tokens reach the caller. Its clock starts when it is made."""

    def __init__(self) -> None:
        self._deliveries: defaultdict[Hashable, list[tuple[float, int]]] = defaultdict(list)
        self._lengths: Counter[Hashable] = Counter()
        self._scored_tokens = 0
        self.constrained_texts: defaultdict[Hashable, str] = defaultdict(str)
        self._start = time.perf_counter()

    def seconds_until(self, visit: Visit) -> float:
        return max(0.0, self._start + visit.arrival_seconds - time.perf_counter())

    def record(self, sequence: Hashable, tokens: int, visit: Visit | None = None) -> bool:
        """Says whether the visit cancels now. Tokens past that point are not credited."""
        since = self._start
        if visit:
            # From when it was due, so that an engine which is slow to take a request pays for it.
            since += visit.arrival_seconds
            if visit.read_tokens < visit.output_tokens:
                tokens = min(tokens, visit.read_tokens - self._lengths[sequence])
        if tokens:
            self._deliveries[sequence].append((time.perf_counter() - since, tokens))
            self._lengths[sequence] += tokens
        return visit is not None and visit.cancels_after(self._lengths[sequence])

    def record_scores(self, prompt_logprobs: Sequence[object] | None) -> None:
        self._scored_tokens += sum(entry is not None for entry in prompt_logprobs or ())

    def finish(self, settings: str = "") -> Measurement:
        seconds = time.perf_counter() - self._start
        firsts = [deliveries[0][0] for deliveries in self._deliveries.values()]
        gaps: list[float] = []
        for deliveries in self._deliveries.values():
            for (earlier, _), (later, tokens) in pairwise(deliveries):
                # Tokens that arrive together share the wait, or merging would give gaps of zero.
                gaps += [(later - earlier) / tokens] * tokens
        return Measurement(
            seconds=seconds,
            output_lengths=list(self._lengths.values()),
            first_token=statistics.median(firsts) if firsts else None,
            p99_first_token=_p99(firsts),
            median_gap=statistics.median(gaps) if gaps else None,
            p99_gap=_p99(gaps),
            settings=settings,
            scored_tokens=self._scored_tokens,
            constrained_texts=list(self.constrained_texts.values()),
        )


def _p99(values: list[float]) -> float | None:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1] if values else None
