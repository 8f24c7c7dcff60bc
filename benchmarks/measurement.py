"""What one run of a workload gives. Peers import this too: standard library only."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds, and None where an engine cannot tell."""

    seconds: float
    output_lengths: list[int]
    """Tokens produced for each sequence."""
    first_token: float | None = None
    """The median over sequences, from the start of the run."""
    median_gap: float | None = None
    p99_gap: float | None = None
    settings: str = ""
    """What the engine chose for this workload."""

    def check(self, workload: Workload) -> None:
        """Refuse a run that did other work than it is credited with."""
        if self.output_lengths != [workload.output_tokens] * workload.sequences:
            raise ValueError(
                f"{workload.name} needs {workload.sequences} sequences of "
                f"{workload.output_tokens} tokens, but their lengths were {self.output_lengths}"
            )


class Timeline:
    """Notes when each sequence's tokens reach the caller. Its clock starts when it is made."""

    def __init__(self) -> None:
        self._arrivals: defaultdict[Hashable, list[tuple[float, int]]] = defaultdict(list)
        self._start = time.perf_counter()

    def record(self, sequence: Hashable, tokens: int) -> None:
        if tokens:
            self._arrivals[sequence].append((time.perf_counter() - self._start, tokens))

    def finish(self, settings: str = "") -> Measurement:
        seconds = time.perf_counter() - self._start
        sequences = list(self._arrivals.values())
        firsts = [arrivals[0][0] for arrivals in sequences]
        gaps: list[float] = []
        for arrivals in sequences:
            for (earlier, _), (later, tokens) in pairwise(arrivals):
                # Tokens that arrive together share the wait, or merging would give gaps of zero.
                gaps += [(later - earlier) / tokens] * tokens
        gaps.sort()
        return Measurement(
            seconds=seconds,
            output_lengths=[sum(tokens for _, tokens in arrivals) for arrivals in sequences],
            first_token=statistics.median(firsts) if firsts else None,
            median_gap=statistics.median(gaps) if gaps else None,
            p99_gap=gaps[math.ceil(0.99 * len(gaps)) - 1] if gaps else None,
            settings=settings,
        )
