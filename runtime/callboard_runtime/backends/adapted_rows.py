"""Sorts a tick's rows by adapter, so that a kernel reads an adapter once for several rows."""

from collections import defaultdict
from collections.abc import Iterator

from callboard_runtime.scheduling.plan import Lora, Plan


def adapted_rows(plan: Plan, size: int, on_outputs: bool) -> Iterator[tuple[Lora, list[int]]]:
    """Groups of up to `size` rows, or outputs, that share an adapter and its scale."""
    rows: defaultdict[Lora, list[int]] = defaultdict(list)
    first = 0
    for segment in plan.segments:
        end = first + (segment.outputs if on_outputs else len(segment.tokens))
        if segment.lora:
            rows[segment.lora] += range(first, end)
        first = end
    for lora, members in rows.items():
        for start in range(0, len(members), size):
            yield lora, members[start : start + size]
