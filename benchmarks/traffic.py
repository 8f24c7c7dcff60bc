"""Requests that come and go as on a chat service. Peers import this: standard library only."""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist

PROMPT_SPREAD, LONGEST_PROMPT = 1.0, 10
OUTPUT_SPREAD, LONGEST_OUTPUT = 0.7, 4
"""The standard deviation of a length's logarithm, and the longest length in medians."""
CANCELLED_SHARE = 0.2


@dataclass(frozen=True)
class Visit:
    """One request: when it comes, what it asks for, and how much of the answer it stays for."""

    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    read_tokens: int

    def cancels_after(self, tokens: int) -> bool:
        return self.read_tokens <= tokens < self.output_tokens


def poisson_visits(
    count: int, per_second: float, median_prompt: int, median_output: int
) -> list[Visit]:
    """The same visits on every call, in order of arrival."""
    draws = random.Random(0)
    # Given their number, the arrivals of a Poisson process are uniform over its duration.
    arrivals = sorted(draws.uniform(0, count / per_second) for _ in range(count))
    prompts = _log_normal_lengths(count, median_prompt, PROMPT_SPREAD, LONGEST_PROMPT, draws)
    outputs = _log_normal_lengths(count, median_output, OUTPUT_SPREAD, LONGEST_OUTPUT, draws)
    reads = list(outputs)
    for number in draws.sample(range(count), round(CANCELLED_SHARE * count)):
        reads[number] = draws.randrange(1, outputs[number])
    return [Visit(*fields) for fields in zip(arrivals, prompts, outputs, reads, strict=True)]


def _log_normal_lengths(
    count: int, median: int, spread: float, longest: int, draws: random.Random
) -> list[int]:
    """Evenly spaced quantiles, since a few dozen free draws can miss the long tail."""
    logarithms = (NormalDist(0, spread).inv_cdf((rank + 0.5) / count) for rank in range(count))
    lengths = [max(2, round(median * min(math.exp(each), longest))) for each in logarithms]
    draws.shuffle(lengths)
    return lengths
