"""Scoring and drawing in plain torch: the definition that the tuned samplers are held to."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from callboard_runtime.backends.noise import LARGEST_UNIFORM, SCRAMBLE, noise_key
from callboard_runtime.scheduling.plan import Plan, Sampled, Sampling
from callboard_runtime.scheduling.steering import Steering

_WORD = 2**32 - 1


def sample_outputs(plan: Plan, rows: Iterator[Tensor], steering: dict[int, Steering]) -> Sampled:
    """Reduce each output's row of logits to a token and its logprob."""
    sampled = Sampled([], [])
    for segment in plan.segments:
        sampling = segment.sequence.sampling
        for output, position, target in segment.each_output():
            logits = next(rows).cpu()
            logprobs = logits.log_softmax(-1)
            token = None if logprobs.isnan().any() else target
            if token is not None and token < 0:
                token = draw(steer(logits, steering.get(output)), sampling, position)
            sampled.tokens.append(token or 0)
            sampled.logprobs.append(math.nan if token is None else logprobs[token].item())
            if sampling.top_logprobs:
                best = logits.argsort(descending=True, stable=True)[: sampling.top_logprobs]
                pairs = zip(best.tolist(), logprobs[best].tolist(), strict=True)
                sampled.alternatives[output] = list(pairs)
    return sampled


def steer(logits: Tensor, steering: Steering | None) -> Tensor:
    if steering is None:
        return logits
    logits = (logits if steering.logits is None else steering.logits).clone()
    if edits := steering.edits:
        tokens = torch.tensor(edits.tokens, dtype=torch.int64)
        scales = torch.tensor(edits.scales, dtype=torch.float32)
        shifts = torch.tensor(edits.shifts, dtype=torch.float32)
        old = logits[tokens]
        logits[tokens] = torch.where(old > 0, old / scales, old * scales) + shifts
    if steering.mask is not None:
        mask = torch.frombuffer(bytearray(steering.mask), dtype=torch.uint8)
        allowed = (mask[:, None] >> torch.arange(8)).flatten()[: len(logits)] & 1
        logits[allowed == 0] = -math.inf
    return logits


def draw(logits: Tensor, sampling: Sampling, position: int) -> int | None:
    """The token, or None if the logits allow none. Tied tokens pass or fail a filter together."""
    if not logits.max().isfinite():
        return None
    if sampling.temperature == 0:
        return int(logits.argmax())
    scaled = (logits.double() - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        scaled[scaled < scaled.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        descending = scaled.sort(descending=True).values
        short_of_p = int((descending.softmax(-1).cumsum(-1) < sampling.top_p).sum())
        scaled[scaled < descending[min(short_of_p, len(logits) - 1)]] = -math.inf
    scaled[scaled.exp() < sampling.min_p] = -math.inf
    return int((scaled - exponentials(sampling.seed, position, len(logits)).log()).argmax())


def exponentials(seed: int, position: int, vocab_size: int) -> Tensor:
    high, low = divmod(noise_key(seed, position), 2**32)
    bits = _scramble((_scramble(torch.arange(vocab_size) ^ low) + high) & _WORD)
    uniform = ((bits >> 1).double() + 0.5) / 2**31
    return -torch.log1p(-uniform.clamp(max=LARGEST_UNIFORM))


def _scramble(x: Tensor) -> Tensor:
    for shift, factor in SCRAMBLE:
        x = ((x ^ (x >> shift)) * factor) & _WORD
    return x
