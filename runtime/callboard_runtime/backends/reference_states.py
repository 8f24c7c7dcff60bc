"""The gated delta rule in plain torch, a token at a time."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.models.ops import UNIT_EPS, DeltaRule
from callboard_runtime.scheduling.plan import Segment


def recur(segment: Segment, x: Tensor, rule: DeltaRule[Tensor], slots: Tensor) -> Tensor:
    """`x` is a segment's rows, and `slots` is the layer's [slots, value_heads, head_values]."""
    net, use = rule.sizes, segment.state
    assert use is not None
    heads, key_dim, value_dim = net.value_heads, net.key_dim, net.value_dim

    def by_head(channels: Tensor) -> Tensor:
        """[n, channels] as [n, heads, 2 * key_dim + value_dim]."""
        keys = net.key_heads * key_dim
        *shared, values = channels.split_with_sizes([keys, keys, heads * value_dim], -1)
        group = heads // net.key_heads
        spread = [part.view(len(part), -1, key_dim).repeat_interleave(group, 1) for part in shared]
        return torch.cat([*spread, values.view(len(values), heads, -1)], -1)

    qkv, z, b, a = x.split_with_sizes([net.channels, heads * value_dim, heads, heads], -1)
    weights = by_head(rule.convolution.float().view(net.taps, -1)).transpose(0, 1)
    decays = torch.exp(rule.rates.float() * functional.softplus(a + rule.step_biases.float()))
    state = slots[use.slot].clone() if segment.start else torch.zeros_like(slots[use.slot])
    recent = state[:, : -key_dim * value_dim].view(heads, net.taps, -1)
    matrix = state[:, -key_dim * value_dim :].view(heads, key_dim, value_dim)
    outputs = []
    for row, channels in enumerate(by_head(qkv)):
        recent.copy_(torch.cat([recent[:, 1:], channels[:, None]], 1))
        convolved = functional.silu((recent * weights).sum(1))
        query, key, value = convolved.split_with_sizes([key_dim, key_dim, value_dim], -1)
        query, key = _unit(query)[..., None] / math.sqrt(key_dim), _unit(key)[..., None]
        matrix *= decays[row, :, None, None]
        matrix += key * (b[row, :, None].sigmoid() * (value - (key * matrix).sum(1)))[:, None]
        outputs.append((query * matrix).sum(1))
        for rows, slot in (*use.saves, (use.rows, use.slot)):
            if rows == row + 1:
                slots[slot] = state
    normed = functional.rms_norm(torch.stack(outputs), [value_dim], rule.norm.float(), rule.eps)
    return normed.flatten(1) * functional.silu(z)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
