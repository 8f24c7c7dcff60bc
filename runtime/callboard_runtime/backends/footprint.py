"""Sizes and default settings for a model that computes in host memory."""

from callboard_runtime.engine.runner import Footprint
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.scheduling.plan import PAGE_SIZE, pages_for

GIB = 2**30


def host_footprint(config: DecoderConfig, value_bytes: int, weight_bytes: int) -> Footprint:
    page_bytes = PAGE_SIZE * config.cached_values_per_token * value_bytes
    one_context = pages_for(config.context_length) * page_bytes
    cache_bytes, recurrent_bytes = min(max(GIB, one_context), 4 * GIB), config.recurrent_bytes
    return Footprint(
        page_bytes=page_bytes,
        weight_bytes=weight_bytes,
        kv_cache_bytes=cache_bytes * (2 if recurrent_bytes else 1),  # States take up to half.
        host_cache_bytes=0,  # It would be the same memory, past the limit that the user gave.
        max_running=64,
        max_batch_tokens=256,
        free_rows=24,
        recurrent_bytes=recurrent_bytes,
    )
