"""Tiny checkpoints of the newer families, written by transformers."""

import random

import pytest
import torch

from tests.support import oracle_logprobs, save_random_checkpoint

GEMMA = {
    "sliding_window": 9,
    "query_pre_attn_scalar": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
HYBRID = {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 70,
}
SETTINGS = {"gemma3_text": GEMMA, "qwen3_5_text": HYBRID}


def save_family(folder, family, **changes):
    oracle = save_random_checkpoint(folder, family, **SETTINGS.get(family, {}) | changes)
    with torch.no_grad():
        for name, parameter in oracle.named_parameters():
            if name.endswith("A_log"):  # From states that last hundreds of tokens to about one.
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
    oracle.save_pretrained(folder)
    return oracle


def tokens(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(1, 200), k=length)


async def assert_matches(runtime, oracle, prompt, *, tolerance=2e-4, max_tokens=6, **options):
    """The logprobs of a prompt, and of what is drawn after it, are the oracle's."""
    result = await runtime.generate(
        prompt, max_tokens=max_tokens, seed=1, prompt_logprobs_from=0, **options
    )
    ids = prompt + result.token_ids
    expected = oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert result.prompt_logprobs[1:] + result.logprobs == pytest.approx(expected, abs=tolerance)
    return result
