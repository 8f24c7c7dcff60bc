"""The models that are timed, and the rows that a default run has for each of their formats."""

from dataclasses import dataclass

from benchmarks.cpu.engines import PEERS

UNQUANTISED = "bf16"


@dataclass(frozen=True)
class Model:
    hub_name: str
    prefix: str
    """What the names of its files in the peers' folder start with."""
    peers: tuple[str, ...]
    workloads: dict[str, tuple[str, ...]]
    """By the format of the weights, as GGUF names it."""


MODELS = {
    "135M": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        prefix="",
        peers=tuple(PEERS),
        workloads={
            "bf16": (
                "solo",
                "batch",
                "sampled",
                "prefill",
                "prefix",
                "choices",
                "start",
                "compile",
            ),
            "Q8_0": ("solo", "batch", "prefill"),
            "Q4_0": ("solo", "batch", "prefill"),
        },
    ),
    "1.7B": Model(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        prefix="1.7B-",
        peers=("llama.cpp", "ik_llama.cpp"),
        workloads={"Q4_K_M": ("chat", "start", "compile"), "bf16": ("chat", "start")},
    ),
}
FORMATS = list(dict.fromkeys(name for model in MODELS.values() for name in model.workloads))
