"""What is timed on which model. The sizes are odd, so that no kernel's tile divides them."""

import math
from dataclasses import dataclass, replace

from benchmarks.workloads import Workload

SHARING_A_START = ("plain", "sampled", "choices", "scoring", "constraints", "windows", "sessions")
"""Any other feature is a setting of the engine, which has to start again for it."""
FEATURES = (*SHARING_A_START, "speculation", "adapters", "int8", "int4")
CONTEXT_TOKENS = 1024
ADAPTERS, CHOICES, TURNS = 4, 3, 3


@dataclass(frozen=True)
class Model:
    hub_name: str
    sizes: dict[str, tuple[int, int, int]]
    """Requests, prompt tokens and output tokens. Larger models get less, to take as long."""
    random_shape: str | None = None
    """If given, the weights are random in this shape, and only the tokenizer is the hub's."""


_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
MODELS = {
    "135M": Model(_SMOL.format("135M"), {"small": (1, 89, 57), "large": (19, 149, 51)}),
    "360M": Model(_SMOL.format("360M"), {"small": (1, 79, 39), "large": (11, 107, 33)}),
    "1B": Model(_SMOL.format("135M"), {"small": (1, 59, 21), "large": (5, 83, 15)}, "llama-3.2-1b"),
}


def workload_for(feature: str, size: str, model: Model) -> Workload:
    requests, prompt_tokens, output_tokens = model.sizes[size]
    plain = Workload(f"{feature}, {size}", requests, prompt_tokens, output_tokens, text="prose")
    match feature:
        case "sampled":
            return replace(plain, temperature=0.7, top_p=0.9)
        case "choices":
            fewer = math.ceil(requests / CHOICES)
            return replace(plain, requests=fewer, choices=CHOICES, temperature=0.7)
        case "scoring":
            longer = Workload(plain.name, math.ceil(requests / 4), 3 * prompt_tokens, 1)
            return replace(longer, text="prose", counts_prompt=True, scores_prompt=True)
        case "constraints":
            return replace(plain, constrained=True)
        case "windows":
            return replace(plain, window_tokens=prompt_tokens * 3 // 4)
        case "sessions":
            return replace(plain, turns=TURNS)
        case "speculation":
            return replace(plain, text="quotation")
    return plain


def plain_row_of(workload: Workload) -> str | None:
    """The name of the row that has the same sizes and no feature."""
    if workload.choices > 1 or workload.scores_prompt:
        return None
    return f"plain, {workload.name.rpartition(' ')[2]}"
