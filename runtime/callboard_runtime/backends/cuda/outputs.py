"""A plan's outputs as the one upload that the sampler reads, and its results as a `Sampled`."""

import math
import struct
from functools import lru_cache

import attrs

from callboard_runtime.backends.cuda.kernels.records import (
    KIND,
    LOGITS_AT,
    OUTPUT_WORDS,
    RESULT_WORDS,
    Kind,
)
from callboard_runtime.backends.cuda.transfers import WORD_BYTES
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS, Plan, Sampled, Sampling
from callboard_runtime.scheduling.steering import Steering

_PLACE = struct.Struct("=3i")
_SAMPLING = struct.Struct("=2i3fQ24x")
_OUTPUT_BYTES: int = OUTPUT_WORDS.value * WORD_BYTES
_RESULT_WORDS: int = RESULT_WORDS.value
_SHARPEST = 1e30
"""Keeps 1 / temperature finite and above 0 in float32."""


@attrs.frozen
class Stages:
    """The sampler's optional stages, each of which runs only in ticks that need it."""

    steering: bool
    top_k: bool
    top_p: bool


@attrs.frozen
class Outputs:
    upload: bytearray
    """A record for each output, then padding records, then the steering."""
    stages: Stages
    alternatives: dict[int, int]
    """How many each output wants, if any."""


def encode_outputs(
    plan: Plan, steering: dict[int, Steering], records: int, vocab_size: int
) -> Outputs:
    parts: list[bytes] = []
    alternatives: dict[int, int] = {}
    any_top_k = any_top_p = False
    scored, drawn = Kind.SCORED.value, Kind.DRAWN.value
    for segment in plan.segments:
        sampling = segment.sequence.sampling
        packed, top_k, top_p = _pack_sampling(sampling, vocab_size)
        for output, position, target in segment.each_output():
            parts += (_PLACE.pack(drawn if target < 0 else scored, target, position), packed)
            if sampling.top_logprobs:
                alternatives[output] = min(sampling.top_logprobs, vocab_size)
        if segment.draws:
            any_top_k, any_top_p = any_top_k or top_k, any_top_p or top_p
    upload = bytearray(b"".join(parts).ljust(records * _OUTPUT_BYTES, b"\0"))
    steered = [_add_steering(upload, output, step) for output, step in steering.items()]
    return Outputs(upload, Stages(any(steered), any_top_k, any_top_p), alternatives)


def decode_results(
    results: memoryview, alternatives: memoryview | None, counts: dict[int, int]
) -> Sampled:
    sampled = Sampled(*_tokens_and_logprobs(results))
    if alternatives is not None:
        size = _RESULT_WORDS * WORD_BYTES
        for output, count in counts.items():
            listed = alternatives[output * MAX_TOP_LOGPROBS * size :][: count * size]
            sampled.alternatives[output] = list(zip(*_tokens_and_logprobs(listed), strict=True))
    return sampled


def _tokens_and_logprobs(results: memoryview) -> tuple[list[int], list[float]]:
    return results.cast("i").tolist()[::_RESULT_WORDS], list(results.cast("f"))[1::_RESULT_WORDS]


@lru_cache(maxsize=4096)
def _pack_sampling(sampling: Sampling, vocab_size: int) -> tuple[bytes, bool, bool]:
    """The rest of an unsteered record, and whether it needs top-k and top-p."""
    sharpness, top_k, top_p = 0.0, 0, 1.0
    if sampling.temperature:
        sharpness = min(max(1 / sampling.temperature, 1 / _SHARPEST), _SHARPEST)
        top_k, top_p = sampling.top_k if 0 < sampling.top_k < vocab_size else 0, sampling.top_p
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    listed, seed = min(sampling.top_logprobs, vocab_size), sampling.seed % 2**64
    return _SAMPLING.pack(listed, top_k, top_p, log_min_p, sharpness, seed), top_k > 0, top_p < 1


def _add_steering(upload: bytearray, output: int, steering: Steering) -> bool:
    """Return whether there was any."""

    def append(*parts: bytes) -> int:
        start = len(upload) // WORD_BYTES
        upload.extend(b"".join(parts))
        return start

    logits_at = 0 if steering.logits is None else append(steering.logits.numpy().tobytes())
    mask_at = 0 if steering.mask is None else append(steering.mask)
    edits_at = count = 0
    if (edits := steering.edits) and (count := len(edits.tokens)):
        edits_at = append(edits.tokens.tobytes(), edits.scales.tobytes(), edits.shifts.tobytes())
    if not (logits_at or mask_at or edits_at):
        return False
    record = output * _OUTPUT_BYTES
    struct.pack_into("=i", upload, record + KIND.value * WORD_BYTES, Kind.STEERED)
    fields = (logits_at, mask_at, edits_at, count)
    struct.pack_into("=4i", upload, record + LOGITS_AT.value * WORD_BYTES, *fields)
    return True
