"""The rate that a machine's bandwidth and arithmetic allow a dense transformer."""

from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import Workload

BYTES_PER_VALUE = 2
WEIGHT_BITS = {None: (12, 12), "int8": (8.5, 8.5), "int4": (5, 8.5)}
"""In a layer and in the head, by `quantize`. On a CPU, bf16 weights are packed without loss."""
INT8_SPEED_UP = 2
"""An instruction multiplies twice as many int8 values as bf16 ones."""


@dataclass(frozen=True)
class Machine:
    read_bytes_per_second: float
    flops: float

    def seconds(self, *, values_read: float, multiply_adds: float) -> float:
        """Reading and computing can overlap, so the slower of the two sets the time."""
        return max(
            values_read * BYTES_PER_VALUE / self.read_bytes_per_second,
            2 * multiply_adds / self.flops,
        )


@dataclass(frozen=True)
class ModelShape:
    vocabulary_size: int
    layer_weights: int
    """Values in the matrices of all layers."""
    head_weights: int
    tied_embeddings: bool
    cached_per_token: int
    """Key and value entries of one token, over all layers."""
    multiply_adds_per_pair: int
    """The cost of one token attending to one other, over all layers."""
    has_experts: bool = False
    """If so, the counts of weights are those of a dense model, and give no limit."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelShape":
        """Read the `config.json` of a Llama-like model: grouped attention and a gated MLP."""
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        query_width = heads * head_size
        key_width = (config.get("num_key_value_heads") or heads) * head_size
        layer_width = 2 * query_width + 2 * key_width + 3 * config["intermediate_size"]
        return cls(
            vocabulary_size=config["vocab_size"],
            layer_weights=layers * hidden * layer_width,
            head_weights=hidden * config["vocab_size"],
            tied_embeddings=config.get("tie_word_embeddings", False),
            cached_per_token=layers * 2 * key_width,
            multiply_adds_per_pair=layers * 2 * query_width,
            has_experts=any(value for key, value in config.items() if key.endswith("_experts")),
        )

    @property
    def weight_bytes(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return (self.layer_weights + tables * self.head_weights) * BYTES_PER_VALUE


def tokens_per_second_limit(
    workload: Workload, model: ModelShape, machine: Machine, quantize: str | None = None
) -> float:
    return workload.counted_tokens / sum(least_seconds(workload, model, machine, quantize))


def decode_limit_of_file(
    workload: Workload, model: ModelShape, machine: Machine, file_bytes: int
) -> float:
    """The rate of one sequence, whose every token reads all of a file of weights and its cache."""
    mean_context = workload.prompt_tokens + workload.output_tokens / 2
    cache_bytes = mean_context * model.cached_per_token * BYTES_PER_VALUE
    return machine.read_bytes_per_second / (file_bytes + cache_bytes)


def least_seconds(
    workload: Workload, model: ModelShape, machine: Machine, quantize: str | None = None
) -> tuple[float, float]:
    """Prefill and decode in an engine that does only matrix products and attention, at full speed.

    It takes all prompts in one pass and then one pass a token, and it computes and reads
    whatever sequences have in common once.
    """
    layer_bits, head_bits = WEIGHT_BITS[quantize]
    weight_values = (layer_bits * model.layer_weights + head_bits * model.head_weights) / 16
    window = workload.window_tokens or workload.context_tokens

    def one_pass(*, rows: int, logit_rows: int, cached_tokens: int, pairs: int) -> float:
        multiply_adds = rows * model.layer_weights + logit_rows * model.head_weights
        products = machine.seconds(
            values_read=weight_values,
            multiply_adds=multiply_adds / (INT8_SPEED_UP if quantize else 1),
        )
        attention = machine.seconds(
            values_read=cached_tokens * model.cached_per_token,
            multiply_adds=pairs * model.multiply_adds_per_pair,
        )
        return products + attention

    distinct_prompt_tokens = workload.shared_tokens + workload.requests * workload.own_tokens
    shared_pairs = _causal_pairs(workload.shared_tokens, window)
    own_pairs = _causal_pairs(workload.prompt_tokens, window) - shared_pairs
    prefill = one_pass(
        rows=distinct_prompt_tokens,
        logit_rows=distinct_prompt_tokens if workload.scores_prompt else workload.requests,
        cached_tokens=distinct_prompt_tokens,
        pairs=shared_pairs + workload.requests * own_pairs,
    )
    decode = 0.0
    for produced in range(1, workload.output_tokens):
        pairs = workload.sequences * min(workload.prompt_tokens + produced, window)
        decode += one_pass(
            rows=workload.sequences,
            logit_rows=workload.sequences,
            cached_tokens=min(distinct_prompt_tokens + workload.sequences * produced, pairs),
            pairs=pairs,
        )
    return prefill, decode


def _causal_pairs(tokens: int, window: int) -> int:
    return sum(min(seen, window) for seen in range(1, tokens + 1))
