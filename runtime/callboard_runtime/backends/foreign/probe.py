"""Finds out, by trying, whether a model is causal and whether it can run over the paged cache."""

from array import array
from contextlib import suppress

import torch
from torch import Tensor

from callboard_runtime.backends.eager import tokens_of
from callboard_runtime.backends.foreign.model import ForeignConfig, ForeignModel
from callboard_runtime.backends.foreign.paged import ATTENTION, PagedPasses
from callboard_runtime.errors import ModelError
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import Plan, Sampling, Segment

_TOKENS, _OTHERS = [5, 11, 7, 13, 17, 9], [19, 6, 14]
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_PAGED_LAYERS = {"full_attention", "sliding_attention"}


def check_causal(model: ForeignModel) -> Tensor:
    """Return its logits for the probe's tokens."""
    family, rows = model.config.family, list(range(len(_TOKENS)))
    try:
        logits = model.run(_TOKENS, rows, use_cache=False)[0]
        changed = model.run(_TOKENS[:3] + _OTHERS, rows, use_cache=False)[0]
    except Exception as error:  # A model is a program, and may fail in any way.
        raise ModelError(f"transformers cannot run {family} on tokens alone: {error}") from error
    if not logits.isfinite().all():
        raise ModelError(f"{family} gives logits that are not finite in {model.dtype}")
    if not _alike(changed[:3], logits[:3], _ROUNDING[model.dtype]):
        raise ModelError(f"config.json: this {family} model is not causal: it looks ahead")
    return logits


def switch_to_pages(model: ForeignModel, expected: Tensor) -> int | None:
    """The bytes of a page if the model gives the same logits over pages. Else it stays as it is."""
    module, config = model.module, model.config
    kinds = set(getattr(config.text, "layer_types", None) or ())
    if not module._supports_attention_backend or kinds - _PAGED_LAYERS:
        return None
    own = module.config._attn_implementation
    with suppress(Exception):
        module.set_attn_implementation(ATTENTION)
        passes = PagedPasses(model, pages=2)
        logits = _in_pieces(passes)
        if _alike(logits, expected, _ROUNDING[model.dtype]) and _knows_windows(passes, config):
            return passes.page_bytes
    module.set_attn_implementation(own)
    return None


def _in_pieces(passes: PagedPasses) -> Tensor:
    """Two ticks behind another sequence, which shows any mixing of rows outside attention."""
    job = Job([], 0)
    job.add_choice(Sampling())

    def segment(tokens: list[int], start: int, page: int, outputs: int) -> Segment:
        return Segment(job.sequences[0], start, tokens, array("i", [page]), 0, 0, [], outputs)

    first = Plan([segment(_OTHERS, 0, 0, 0), segment(_TOKENS[:4], 0, 1, 4)])
    second = Plan([segment(_TOKENS[4:], 4, 1, 2)])
    return torch.cat(
        [passes.logits(plan, tokens_of(plan.segments, [])) for plan in (first, second)]
    )


def _knows_windows(passes: PagedPasses, config: ForeignConfig) -> bool:
    """Some models put a window only in their mask, and the probe is too short to show that."""
    kinds = getattr(config.text, "layer_types", None) or ["sliding_attention"]
    slides = "sliding_attention" in kinds and config.number("sliding_window")
    return bool(passes.sliding_windows) and (not slides or any(passes.sliding_windows))


def _alike(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    centred = expected - expected.mean(-1, keepdim=True)
    return bool((actual - expected).std() <= tolerance * centred.std())
